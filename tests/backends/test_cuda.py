"""The CUDA compiler, on an emulated device and, if one is available, on a GPU."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from backend_fixtures import BACKENDS, import_optional, make_emulated_backend
from ensemble_problems import RandomFeatures, assert_members_train_like_numpy, make_trainer
from problems import EXPRESSIONS, make_random_problem, run_expression
from sampled_conformance import SampledConformance

from polymlp import SGD, Adam, Network, PerNetwork, fit_networks, get_backend
from polymlp.programs import Batches
from polymlp.testing import Conformance
from polymlp.testing.conformance import (
    assert_close,
    assert_trains_like_numpy,
    flatten_parameters,
    make_classification_data,
)
from polymlp_cupy.schedule.tuning import TuningConfig

cupy = import_optional("cupy")
requires_gpu = pytest.mark.skipif("cupy" not in BACKENDS, reason="requires a GPU")

PHASED = TuningConfig(allows_resident_kernel=False)
RESIDENT = TuningConfig(launch_overhead_iterations=2**40)
CUBLAS = replace(PHASED, cublas_min_weight_elements=4, cublas_min_multiply_adds=200)
SPLIT = replace(PHASED, max_unsplit_reduction_samples=8, min_reduction_chunk_samples=2)
TUNING_CONFIGS = [PHASED, CUBLAS, SPLIT, RESIDENT]


def make_gpu_backend(**options):
    return get_backend("cupy", **options)


@pytest.fixture(
    params=[
        pytest.param(make_emulated_backend, id="emulated"),
        pytest.param(make_gpu_backend, id="gpu", marks=requires_gpu),
    ]
)
def make_backend(request):
    """A function that creates a compiling CUDA backend from keyword options."""
    return request.param


class TestEmulatedConformance(SampledConformance):
    @pytest.fixture
    def backend(self, request):
        """Another bit of the hash that selects the dtype selects the plan."""
        is_resident = zlib.crc32(request.node.name.encode()) & 2
        return make_emulated_backend(tuning=RESIDENT if is_resident else PHASED)


@requires_gpu
class TestPhasedConformanceOnGpu(Conformance):
    """By default, most of the suite's networks are small enough for the resident kernel."""

    @pytest.fixture
    def backend(self):
        return make_gpu_backend(tuning=PHASED)


@pytest.mark.parametrize("seed", range(8))
def test_random_problem_trains_like_numpy(make_backend, seed):
    options = {"tuning": TUNING_CONFIGS[seed % len(TUNING_CONFIGS)]}
    if make_backend is make_emulated_backend:
        options["device_options"] = {
            "sm_count": 132 if seed % 3 else 2,
            "max_shared_bytes": 2 * 10**5 if seed % 5 else 4000,
        }
    net, X, y, settings = make_random_problem(np.random.default_rng(seed), make_backend(**options))
    assert_trains_like_numpy(net, X, y, **settings)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_matches_numpy(make_backend, name):
    x = np.random.default_rng(0).standard_normal((19, 37))
    actual = run_expression(make_backend(), EXPRESSIONS[name], x)
    expected = run_expression(BACKENDS["numpy"], EXPRESSIONS[name], x)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_graph_replay_advances_batch_learning_rate_and_dropout_mask(make_backend):
    backend = make_backend(tuning=PHASED)
    net = Network.from_sizes([5, 9, 3], "tanh", "softmax", backend=backend, dtype="float64", seed=0)
    settings = {"batch_size": 2, "dropout": 0.3, "schedule": lambda epoch: 1 / (1 + epoch)}
    assert_trains_like_numpy(net, *make_classification_data([5, 3], 75), **settings)


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.parametrize("plan", ["resident", "phased", "uncompiled"])
def test_multi_epoch_calls_train_like_numpy(make_backend, plan, has_validation):
    tuning = RESIDENT if plan == "resident" else replace(PHASED, steps_per_graph=2)
    backend = make_backend(tuning=tuning, compiled=plan != "uncompiled")
    net = Network.from_sizes([5, 9, 3], "tanh", "softmax", backend=backend, dtype="float64", seed=0)
    X, y = make_classification_data([5, 3], 75)  # The last of five batches is short.
    options = {"validation": (X[:30], y[:30]), "patience": 9} if has_validation else {}
    assert_trains_like_numpy(net, X, y, optimizer=Adam(0.01), epochs=5, dropout=0.2, **options)


@pytest.mark.parametrize(
    ("tuning", "expected_launch_count", "expected_replay_count"),
    [
        (RESIDENT, 2, 0),  # The first epoch is a separate call.
        (PHASED, 3 * (2 * 32 + 2) + 2 * 2, 3 * 2),  # A replay adds one launch, and a call two.
    ],
    ids=["resident", "phased"],
)
def test_launch_count_of_a_small_network(tuning, expected_launch_count, expected_replay_count):
    backend = make_emulated_backend(tuning=tuning)
    net = Network.from_sizes([16, 32, 32, 2], "relu", "softmax", backend=backend)
    X, y = make_classification_data([16, 2], 32 * 8)
    net.fit(X[:8], y[:8], epochs=1, batch_size=8)  # This verifies the program.
    backend.cupy.launch_count = backend.cupy.replay_count = 0
    net.fit(X, y, epochs=3, batch_size=8)
    assert backend.cupy.launch_count == expected_launch_count
    assert backend.cupy.replay_count == expected_replay_count


def test_resident_kernel_leaves_moments_that_do_not_fit_in_global_memory():
    # The weights take 10 KB, and Adam's moments twice that.
    backend = make_emulated_backend(device_options={"max_shared_bytes": 24_000})
    net = Network.from_sizes([40, 40, 3], "tanh", "softmax", backend=backend, seed=0)
    X, y = make_classification_data([40, 3], 20)
    assert_trains_like_numpy(net, X, y, optimizer=Adam(0.01), batch_size=8)
    backend.cupy.launch_count = 0
    net.fit(X, y, optimizer=Adam(0.01), epochs=1, batch_size=8)
    assert backend.cupy.launch_count == 1


def test_validation_and_best_weights_stay_on_the_device(make_backend, monkeypatch):
    backend = make_backend(tuning=RESIDENT)
    net = Network.from_sizes([5, 9, 3], "tanh", "softmax", backend=backend, dtype="float64", seed=0)
    X, y = make_classification_data([5, 3], 75)
    sizes, download = [], backend.to_numpy
    monkeypatch.setattr(backend, "to_numpy", lambda a: sizes.append(a.size) or download(a))
    net.fit(
        X,
        y,
        None,
        Adam(0.01),
        epochs=5,
        batch_size=16,
        dropout=0.2,
        validation=(X[:30], y[:30]),
        patience=9,
    )
    assert max(sizes) < net.layers[0].W.size


@pytest.mark.parametrize("row_count", [5, 2048, 2049, 5000])
def test_device_permutations_match_the_host(make_backend, row_count):
    backend, keys = make_backend(), np.array([0, 2**31, 2**63 + 12345, 2**64 - 1], np.uint64)
    actual = backend.to_numpy(backend.concatenate_permutations(row_count, keys))
    np.testing.assert_array_equal(
        actual, BACKENDS["numpy"].concatenate_permutations(row_count, keys)
    )


@pytest.mark.parametrize(
    ("precision", "min_error", "max_error", "expected_gemm_types"),
    [
        ("float32", 0, 2e-6, (0, 68)),  # CUDA_R_32F, CUBLAS_COMPUTE_32F
        ("tf32", 2e-5, 2e-3, (0, 77)),  # CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32
        ("bfloat16", 5e-4, 2e-2, (14, 68)),  # CUDA_R_16BF, CUBLAS_COMPUTE_32F
    ],
)
def test_precision_determines_rounding_error(
    make_backend, precision, min_error, max_error, expected_gemm_types
):
    is_emulated = make_backend is make_emulated_backend
    backend = make_backend(precision=precision)
    net = Network.from_sizes([512, 512, 4], "tanh", backend=backend, seed=0)
    reference = net.to("numpy", "float64")
    initial_weights = flatten_parameters(net)
    X, _ = make_classification_data([512, 4], 300)
    if is_emulated:
        backend.cupy.cublas.gemm_types.clear()

    for network in (net, reference):
        network.fit(X, X[:, :4], optimizer=SGD(0.3), epochs=1, batch_size=256)

    update_norm = np.linalg.norm(flatten_parameters(reference) - initial_weights)
    relative_error = (
        np.linalg.norm(flatten_parameters(net) - flatten_parameters(reference)) / update_norm
    )
    if is_emulated:
        assert backend.cupy.cublas.gemm_types == {expected_gemm_types}
        if precision == "tf32":
            min_error = 0  # FakeCublas does not round to TF32.
    assert min_error <= relative_error < max_error


@pytest.fixture
def limit_memory():
    """A function that limits CuPy's memory pool to its current size plus `extra_bytes`."""
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield lambda extra_bytes: pool.set_limit(pool.total_bytes() + extra_bytes)
    pool.set_limit(0)


@requires_gpu
def test_data_larger_than_gpu_memory_is_streamed(limit_memory):
    X, y = make_classification_data([256, 3], 300_000)
    net = Network.from_sizes(
        [256, 8, 3], "tanh", "softmax", backend="cupy", dtype="float64", seed=0
    )
    limit_memory(X.nbytes // 2)
    assert_trains_like_numpy(net, X, y, batch_size=1000, epochs=1)


@requires_gpu
def test_gpu_memory_error_preserves_weights(limit_memory):
    X, y = make_classification_data([4, 3], 400_000)
    net = Network.from_sizes([4, 2000, 3], "tanh", "softmax", backend="cupy", seed=0)
    initial_weights = flatten_parameters(net)
    limit_memory(2**27)
    with pytest.raises(MemoryError, match=r"GPU.*batch"):
        net.fit(X, y, batch_size=len(X))
    assert np.array_equal(flatten_parameters(net), initial_weights)
    # With 2,000 hidden units, a rate of 0.1 is unstable and amplifies rounding errors 1,000-fold.
    assert_trains_like_numpy(net, X[:100], y[:100], optimizer=SGD(0.003))


@requires_gpu
def test_concurrent_fits_on_separate_streams_match_sequential_fits():
    def train_network(width):
        with cupy.cuda.Stream(non_blocking=True):
            net = Network.from_sizes([5, width, 3], "tanh", "softmax", backend="cupy", seed=0)
            net.fit(*make_classification_data([5, 3], 2000), epochs=5, batch_size=8)
            return flatten_parameters(net)

    widths = [9, 300] * 4
    with ThreadPoolExecutor(4) as pool:
        concurrent_weights = list(pool.map(train_network, widths))
    for width, actual in zip(widths, concurrent_weights):
        assert np.array_equal(actual, train_network(width))


@requires_gpu
def test_invalid_device_error_includes_index():
    with pytest.raises(RuntimeError, match="no CUDA device has index 99"):
        Network.from_sizes([1, 1], backend="cupy", device=99)


def test_replicas_use_cublas_and_graphs_as_their_count_falls(make_backend):
    backend = make_backend(tuning=replace(CUBLAS, steps_per_graph=2))
    X, y = make_classification_data((9, 6), row_count=21)
    networks = [
        Network.from_sizes((9, 6), None, "softmax", backend=backend, seed=i) for i in range(3)
    ]
    references = [network.to("numpy") for network in networks]
    stops = PerNetwork([lambda *_: True, (), ()])
    fit_networks(networks, X, y, None, SGD(0.1), epochs=2, batch_size=8, callbacks=stops)
    for network, reference in zip(networks, references):
        reference.fit(X, y, None, SGD(0.1), epochs=network.epochs_trained, batch_size=8)
        assert_close(flatten_parameters(network), flatten_parameters(reference), "float32")
    assert [network.epochs_trained for network in networks] == [1, 2, 2]
    if make_backend is make_emulated_backend:
        assert 2 in backend.cupy.cublas.batch_counts


@pytest.mark.parametrize("tuning", [RESIDENT, CUBLAS], ids=["resident", "cublas"])
def test_ensemble_trains_like_numpy(make_backend, tuning):
    assert_members_train_like_numpy(make_backend(tuning=tuning), (3, 4), "classification")


@pytest.mark.parametrize("replica_count", [2, 5])
def test_batched_product_of_replicas_runs_in_cublas(make_backend, replica_count):
    def multiply(xp, state, batch, scalars):
        x = xp.permute_dims(state[1][:, :, None] * batch[0].mT[:, None, :], (1, 0, 2))
        return state, [xp.sum(xp.tanh(state[0] @ x), axis=0).mT]

    rng, backend = np.random.default_rng(0), make_backend(tuning=CUBLAS)
    state = [rng.normal(size=(replica_count, *shape)) for shape in [(3, 6, 7), (7, 3)]]
    X = rng.normal(size=(19, 7))

    def run_program(backend):
        batches = Batches([backend.asarray(X)], 8, replica_count=replica_count)
        _, (y,) = backend.compile_replicated(multiply)(list(map(backend.asarray, state)), batches)
        return backend.to_numpy(y)

    if make_backend is make_emulated_backend:
        backend.cupy.cublas.batch_counts.clear()
    np.testing.assert_allclose(run_program(backend), run_program(BACKENDS["numpy"]), atol=1e-12)
    if make_backend is make_emulated_backend:
        assert backend.cupy.cublas.batch_counts == {max(3, replica_count)}


def test_ensemble_predicts_like_numpy(make_backend):
    ensemble, _ = make_trainer(BACKENDS["numpy"], (3, 4), "classification").train()
    actual = ensemble.compute_outputs(make_backend(), RandomFeatures(3, 4))
    expected = ensemble.compute_outputs(BACKENDS["numpy"], RandomFeatures(3, 4))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
