"""Compares the generated code with the NumPy backend. Guard pages catch out-of-bounds accesses."""

import sys
from concurrent.futures import ThreadPoolExecutor

import bfloat16_on_cpu
import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.sparse
from backend_fixtures import get_llvm_cpu_names, import_optional
from problems import (
    EXPRESSIONS,
    allocate_with_guard_page,
    copy_every_strided_operand,
    make_random_problem,
    pack_every_panel,
    run_expression,
    tune_llvm,
)

from polymlp import Activation, BackendUnavailableError, Network, get_backend
from polymlp.programs import Batches
from polymlp.testing.conformance import (
    assert_close,
    assert_trains_like_numpy,
    flatten_parameters,
    make_classification_data,
)
from polymlp_llvm import LlvmBackend
from polymlp_llvm.codegen.builder import Module
from polymlp_llvm.codegen.driver import emit_run_function
from polymlp_llvm.runtime import program
from polymlp_llvm.runtime.autotuner import ThreadingAutotuner
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.schedule.tuning import TuningConfig, get_tuning, override_tuning
from polymlp_llvm.target import Target


@pytest.fixture
def _small_chunks(request):
    tune_llvm(
        request,
        min_thread_cycles=1,
        min_partition_cycles=100,
        min_chunk_cycles=1,
        short_block_samples=1,
        min_short_block_cycles=1,
        min_cycles_per_partial_sum_vector=1,
    )


def use_guarded_workspaces(monkeypatch, align_to_end):
    monkeypatch.setattr(
        program, "acquire_buffer", lambda size: allocate_with_guard_page(size, align_to_end)
    )


def use_nan_filled_workspaces(monkeypatch):
    monkeypatch.setattr(program, "acquire_buffer", lambda size: np.full(size, 0xFF, np.uint8))


def make_guarded_copy(array, rng):
    stride = rng.choice([1, 1, 2, -1])
    shape = (*array.shape[:-1], (array.shape[-1] - 1) * abs(stride) + 1)
    memory = allocate_with_guard_page(np.prod(shape) * array.itemsize, rng.integers(2))
    copy = np.ndarray(shape, array.dtype, memory, order=rng.choice(["C", "C", "F"]))[..., ::stride]
    copy[...] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="requires mprotect")
@pytest.mark.parametrize("level", get_llvm_cpu_names())
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("_small_chunks")
def test_random_problems_stay_in_bounds(monkeypatch, request, level, seed):
    rng = np.random.default_rng([seed, len(level or "")])
    use_guarded_workspaces(monkeypatch, align_to_end=seed % 2)
    tune_llvm(
        request,
        tensor_parallel_weight_ratio=0 if seed % 3 else np.inf,
        min_slice_elements=1,
        min_unrolled_kernel_cycles=0 if seed % 4 < 2 else np.inf,
    )
    if seed % 5 < 3:
        pack_every_panel(request)
    if seed % 7 < 3:
        copy_every_strided_operand(request)
    backend = get_backend("llvm", cpu=level, threads=int(rng.integers(1, 5)))
    net, X, y, settings = make_random_problem(rng, backend)
    assert_trains_like_numpy(net, make_guarded_copy(X, rng), make_guarded_copy(y, rng), **settings)


@pytest.mark.skipif(sys.platform == "win32", reason="requires mprotect")
@pytest.mark.filterwarnings("error:running uncompiled")
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.usefixtures("_small_chunks")
def test_random_sparse_problems_stay_in_bounds(monkeypatch, request, seed):
    rng, levels = np.random.default_rng(seed), get_llvm_cpu_names()
    use_guarded_workspaces(monkeypatch, align_to_end=seed % 2)
    tune_llvm(request, max_sparse_index_lists=rng.choice([1, 500, 10**6]))
    backend = get_backend("llvm", cpu=levels[seed % len(levels)], threads=int(rng.integers(1, 5)))
    net, X, y, settings = make_random_problem(rng, backend)
    X = scipy.sparse.csr_array(X * (rng.random(X.shape) < rng.choice([0, 0.01, 0.1, 0.1])))
    if settings["validation"]:
        settings["validation"] = X[:70], y[:70]
    reference = net.to("numpy")
    gradients = (
        np.concat(sum(network.gradients(rows, y), ()), axis=None)
        for network, rows in ((net, X), (reference, X.toarray()))
    )
    assert_close(*gradients, net.dtype)
    assert_trains_like_numpy(net, X, y, **settings)


@pytest.mark.parametrize("level", get_llvm_cpu_names())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_math_is_accurate_over_the_full_range(level, dtype):
    info, names = np.finfo(dtype), ["exp", "expm1", "tanh", "log", "log1p", "sqrt", "sin", "cos"]
    x = np.concatenate([np.geomspace(info.tiny * 4, info.max / 4, 3000), np.linspace(0, 750, 9000)])
    x = np.concatenate([x, np.linspace(750, 2e4, 3000)])
    x = np.concatenate([x, -x, [np.inf, -np.inf, np.nan, -1]]).astype(dtype)
    for name in names:
        backend = get_backend("llvm", cpu=level)
        actual = run_expression(backend, lambda xp, x, W, f=name: getattr(xp, f)(x), x[None])
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(actual[0], expected, rtol=4 * info.eps, atol=2 * info.tiny)


@pytest.mark.parametrize("level", get_llvm_cpu_names())
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_matches_numpy(monkeypatch, name, level):
    use_nan_filled_workspaces(monkeypatch)
    x = np.random.default_rng(0).standard_normal((19, 37))
    actual = run_expression(get_backend("llvm", cpu=level), EXPRESSIONS[name], x)
    expected = run_expression(get_backend("numpy"), EXPRESSIONS[name], x)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_untraceable_activation_trains_with_one_warning():
    class Clipped(Activation):
        def __call__(self, xp, z):
            return z.clip(-1, 1) + 0 * xp.cumulative_sum(z, axis=0)

        def derivative(self, xp, z, a):
            return xp.astype(xp.abs(z) < 1, z.dtype)

    net = Network.from_sizes([4, 5, 3], Clipped(), "softmax", seed=0)
    reference, (X, y) = net.to("numpy"), make_classification_data([4, 3])
    with pytest.warns(UserWarning, match="uncompiled.*clip") as caught:
        net.fit(X, y, validation=(X, y))
    reference.fit(X, y)
    net.predict(X)
    assert len(caught) == 1
    assert np.array_equal(flatten_parameters(net), flatten_parameters(reference))


def test_mutated_activation_is_retraced():
    class Scaled(Activation):
        factor = 2

        def __call__(self, xp, z):
            return self.factor * z

    net = Network.from_sizes([1, 1], output=Scaled())
    initial_prediction = net.predict([1])
    Scaled.factor = 4
    assert net.predict([1]) == 2 * initial_prediction


@pytest.mark.parametrize("batch_size", [128, 1900])
def test_results_are_independent_of_thread_scheduling(request, batch_size):
    def fit_and_predict(_):
        net = Network.from_sizes([64, 256, 256, 3], "relu", "softmax", seed=0, threads=3)
        net.fit(
            *make_classification_data([64, 3], 2000), epochs=2, batch_size=batch_size, dropout=0.1
        )
        return np.concat(
            [flatten_parameters(net), net.predict(make_classification_data([64, 3], 9000)[0])],
            axis=None,
        )

    with ThreadPoolExecutor(3) as pool:
        concurrent_results = list(pool.map(fit_and_predict, range(3)))
    tune_llvm(request, min_thread_cycles=np.inf)
    assert all(np.array_equal(result, fit_and_predict(0)) for result in concurrent_results)


def test_autotuner_retries_threads_after_slow_warmup():
    autotuner = ThreadingAutotuner(1.0, TuningConfig())
    serial_seconds = 2
    decisions = []
    for parallel_seconds in [5] * 3 + [1] * 6:
        uses_threads = autotuner.should_use_threads()
        autotuner.record_timing(uses_threads, parallel_seconds if uses_threads else serial_seconds)
        decisions.append(uses_threads)
    assert decisions.count(False) == 1


def test_tuning_override_applies_to_cached_program_and_is_restored(monkeypatch):
    partition_counts = []
    run_program = program.CpuProgram.__call__

    def record_and_run(self, state, batches):
        partition_counts.append(self.plan.config.partition_count)
        return run_program(self, state, batches)

    monkeypatch.setattr(program.CpuProgram, "__call__", record_and_run)
    backend, x = LlvmBackend(threads=2), np.ones((19, 37))
    default_tuning = get_tuning()
    run_expression(backend, EXPRESSIONS["residual"], x)
    with override_tuning(min_partition_cycles=1):
        run_expression(backend, EXPRESSIONS["residual"], x)
    assert partition_counts == [1, 2]
    assert get_tuning() is default_tuning


def test_subnormals_are_flushed_inside_the_call_only():
    tiny = np.full((1, 1), 1e-40, np.float32)
    assert run_expression(get_backend("llvm"), lambda xp, x, W: x * 3, tiny) == 0
    assert (tiny * 3).view(np.int32) > 0


def compile_step_to_assembly(monkeypatch, target, precision="float32"):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assembly = []

    class CrossCompiledProgram(program.CpuProgram):
        def __init__(self, traced_graph, options):
            super().__init__(traced_graph, options)
            module = Module(target.vector_bytes)
            options = options._replace(target=target, precision=precision)
            emit_run_function(module, ExecutionPlan(traced_graph, options))
            parsed_module = llvm.parse_assembly(str(module))
            assembly.append(target.create_machine().emit_assembly(parsed_module))

    monkeypatch.setattr(program, "CpuProgram", CrossCompiledProgram)
    net = Network.from_sizes([64, 256, 3], "gelu", "softmax", backend=LlvmBackend(threads=7))
    net.fit(*make_classification_data([64, 3], 300), epochs=1, batch_size=300, dropout=0.1)
    return assembly[0]


def test_code_for_arm_compiles(monkeypatch):
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)
    assembly = compile_step_to_assembly(monkeypatch, arm)
    assert "fmla" in assembly
    assert "FPCR" in assembly


def test_code_for_avx512_compiles(monkeypatch):
    zen4 = Target("x86_64-unknown-linux-gnu", "znver4", "", 64, 32)
    assembly = compile_step_to_assembly(monkeypatch, zen4, "bfloat16")
    for instruction in ("vdpbf16ps", "vcvtne2ps2bf16", "vrsqrt14ps"):
        assert instruction in assembly


@pytest.fixture
def _bfloat16(monkeypatch):
    """Tests that use this must construct `LlvmBackend`: `get_backend` would cache the emulation."""
    if not Target.from_cpu_name(None).has_bfloat16:
        bfloat16_on_cpu.emulate_bfloat16(monkeypatch)


@pytest.mark.usefixtures("_bfloat16")
@pytest.mark.parametrize("seed", range(8))
def test_bfloat16_matmuls_round_only_their_operands(monkeypatch, seed):
    use_guarded_workspaces(monkeypatch, align_to_end=seed % 2)
    torch, rng = import_optional("torch"), np.random.default_rng(seed)
    n_out, n_in, size = rng.integers(100, 400, 3).tolist()
    W, x, δ = (rng.standard_normal(s, "f") for s in ((n_out, n_in), (size, n_in), (size, n_out)))

    def step(xp, state, batch, scalars):
        x, δ = (rows.mT for rows in batch)
        return [state[0], δ @ x.mT], [(state[0] @ x).mT, (state[0].mT @ δ).mT]

    run = LlvmBackend(precision="bfloat16", threads=1 + seed % 3).compile(step)
    (_, dW), (z, g) = run([W, W], Batches([x, δ], size + seed))
    W, x, δ = (torch.tensor(a).bfloat16().double().numpy() for a in (W, x, δ))
    for actual, expected in ((dW, δ.T @ x), (z, x @ W.T), (g, δ @ W)):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.usefixtures("_bfloat16")
def test_bfloat16_training_approximates_float32():
    sizes = [70, 130, 65, 3]
    nets = [
        Network.from_sizes(sizes, "tanh", "softmax", seed=0, backend=LlvmBackend(precision=p))
        for p in ("float32", "bfloat16")
    ]
    float32_loss, bfloat16_loss = (
        net.fit(*make_classification_data(sizes, 501), batch_size=200).loss for net in nets
    )
    assert float32_loss != bfloat16_loss
    np.testing.assert_allclose(bfloat16_loss, float32_loss, rtol=0.01)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.usefixtures("_bfloat16", "_small_chunks")
def test_plans_for_avx512_train_like_numpy(monkeypatch, seed):
    use_nan_filled_workspaces(monkeypatch)
    backend = LlvmBackend(threads=1 + seed % 4)
    net, X, y, settings = make_random_problem(np.random.default_rng(seed), backend)
    assert_trains_like_numpy(net, X, y, **settings)


def test_bfloat16_raises_on_unsupported_cpu():
    with pytest.raises(BackendUnavailableError, match="AVX512-BF16"):
        get_backend("llvm", precision="bfloat16", cpu=get_llvm_cpu_names()[-1])
