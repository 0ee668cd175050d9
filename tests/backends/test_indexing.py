"""Slices, concatenations, takes and scatter-adds, on every backend and in ONNX."""

from itertools import chain

import numpy as np
import pytest
from backend_fixtures import BACKENDS, get_llvm_cpu_names, import_optional, make_emulated_backend
from problems import allocate_with_guard_page, tune_llvm

from polymlp import SGD, Adam, get_backend
from polymlp.activations import Identity
from polymlp.autodiff import compute_vjp
from polymlp.losses import SquaredError
from polymlp.nn.containers import Sequential
from polymlp.nn.dense import Dense
from polymlp.nn.embedding import Embedding
from polymlp.nn.module import Context
from polymlp.programs import Batches
from polymlp.scatter import scatter_add
from polymlp.trace import ops
from polymlp.trace.program import Signature, trace_call, trace_step
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import TrainStep
from polymlp_cupy.schedule.tuning import TuningConfig
from polymlp_llvm.runtime import program

pytestmark = pytest.mark.filterwarnings("error:running uncompiled")

RNG = np.random.default_rng(0)
W = RNG.normal(size=(19, 19))
X = RNG.uniform(0, 1, (37, 19))


def rearrange(xp, x, W):
    """From x, (19, samples), to an array with that shape."""
    joined = xp.concat([x[:9, :] * x[10:, :], W[3:4, 2:3] + x[7:8, :], x[17::-2, :]], axis=0)
    shuffled = xp.take_along_axis(joined, xp.astype(x * 37 - 19, xp.int64), axis=0)
    return (W[:2, :, None] * W @ shuffled)[1, ...]


def look_up(xp, x, W):
    indices = xp.astype(x * 37 - 19, xp.int64)
    return xp.take(W, indices[0, :], axis=0).mT * xp.take(W[5, :], indices)


def apply_all(xp, arrays):
    W, x = arrays[0], arrays[1].mT
    stacked = xp.stack([look_up(xp, x, W), rearrange(xp, x, W)], axis=1)
    return [xp.max(stacked, axis=1).mT, compute_vjp(xp, rearrange, x, x, W).mT]


@pytest.fixture
def compiling_backend(request, monkeypatch):
    name = request.param
    if name == "cuda":
        return make_emulated_backend(tuning=TuningConfig(max_scatter_threads=64))
    tune_llvm(
        request,
        min_thread_cycles=1,
        min_partition_cycles=100,
        min_chunk_cycles=1,
        scatter_group_bytes=512,
    )
    monkeypatch.setattr(program, "acquire_buffer", lambda size: allocate_with_guard_page(size, 1))
    return get_backend("llvm", cpu=name, threads=3 if name else 2)


@pytest.mark.parametrize("compiling_backend", [None, "cuda"], indirect=True)
def test_indexing_and_its_gradients_compile(compiling_backend):
    def step(xp, state, batch, scalars):
        (W,), x = state, batch[0].mT
        dW = compute_vjp(xp, lambda xp, W, x: look_up(xp, x, W), x, W, x)
        return [W - 1e-2 * dW], [rearrange(xp, x, W).mT, compute_vjp(xp, rearrange, x, x, W).mT]

    actual, expected = (
        backend.compile(step)([W], Batches([X], 25))
        for backend in (compiling_backend, BACKENDS["numpy"])
    )
    for actual_array, expected_array in zip(chain(*actual), chain(*expected), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-10)


def test_indexing_and_batched_matmul_export_to_onnx():
    onnx, onnxruntime = import_optional("onnx"), import_optional("onnxruntime")
    from polymlp.io.onnx_builder import OnnxGraphBuilder
    from polymlp.io.onnx_lowering import lower_graph

    builder, arrays = OnnxGraphBuilder(), [W.astype("f"), X.astype("f")]
    nodes = trace_call(apply_all, arrays, has_batch=True).nodes
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
        for names in (["X"], lower_graph(builder, nodes, arrays[:1], "X"))
    )
    graph = onnx.helper.make_graph(builder.nodes, "test", inputs, outputs, builder.initializers)
    opset = onnx.helper.make_opsetid("", 18)
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8)
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": arrays[1]})
    np.testing.assert_allclose(actual, apply_all(np, arrays), atol=1e-3)
    assert sum(node.op_type == "MatMul" for node in builder.nodes) == 2


def test_scatter_add_is_the_transpose_of_take(backend):
    rng = np.random.default_rng(1)
    values, indices = rng.normal(size=(2, 7, 3)), rng.choice([-1, 1, 1, 2], (2, 7, 1))
    one_hot = np.eye(5)[np.broadcast_to(indices, values.shape)]
    arrays = backend.asarray(values, "float64"), backend.asarray(indices, "int32")
    actual = backend.to_numpy(scatter_add(backend.xp, *arrays, length=5, axis=1))
    np.testing.assert_allclose(actual, np.einsum("bsd,bsdl->bld", values, one_hot), atol=1e-12)


def make_embedding_step(embeddings, input_count, optimizer_type):
    width = input_count + sum(embedding.n_out - 1 for embedding in embeddings)
    children = [*embeddings, Dense(1, width, Identity())]
    module = Sequential(tuple((str(index), child) for index, child in enumerate(children)))
    objective = SupervisedObjective(Identity(), SquaredError())
    return TrainStep(module, objective, (), optimizer_type, device="cpu")


@pytest.mark.parametrize(
    ("compiling_backend", "optimizer"),
    [(None, Adam()), (get_llvm_cpu_names()[-1], SGD()), ("cuda", SGD())],
    indirect=["compiling_backend"],
)
def test_embeddings_train_like_pytorch(compiling_backend, optimizer):
    torch, rng = import_optional("torch"), np.random.default_rng(2)
    embeddings = [Embedding(19, 50, 1), Embedding(2, 70, 20), Embedding(1, 3, 22)]
    step = make_embedding_step(embeddings, 4, type(optimizer))
    parameters = [rng.normal(size=spec.shape) for spec in step.parameter_specs.values()]
    rows = np.stack([X[:, 0], *(rng.integers(n, size=37) for n in (50, 70, 3))], axis=1)
    scalars = optimizer.compute_step_scalars(0.1, np.arange(1.0, 3)) | {"1/n": 1.0}
    moments = [np.zeros_like(p) for p in parameters] * optimizer.n_moments
    batches = Batches([rows, X[:, 1:2]], 20, scalars=scalars)
    state, _ = compiling_backend.compile(step)(parameters + moments, batches)

    *tables, A, b = tensors = [torch.tensor(p, requires_grad=True) for p in parameters]
    torch_optimizer = getattr(torch.optim, type(optimizer).__name__)(tensors, lr=0.1)
    for x, y in zip(torch.tensor(rows).split(20), torch.tensor(X[:, 1:2]).split(20)):
        vectors = [table[x[:, column].long()] for column, table in enumerate(tables, 1)]
        torch_optimizer.zero_grad()
        ((torch.cat([x[:, :1], *vectors], 1) @ A.T + b - y) ** 2).sum().backward()
        torch_optimizer.step()
    for actual, expected in zip(state, tensors):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-9, atol=1e-12)


def test_invalid_code_gives_nan_in_a_compiled_call():
    def embed(xp, arrays):
        table, rows = arrays
        return [Embedding(19, 19, 0).forward(xp, {"W": table}, rows.mT, Context("cpu", {}))[0].mT]

    rows = np.array([[18], [19], [-1], [0.5], [np.nan], [1e30]])
    assert np.isnan(embed(np, [W, rows])[0][1:]).all()
    call = get_backend("llvm").compile_call(embed, [W, rows], rows=True)
    assert np.array_equal(call(W, rows[:1])[0], W[18:])
    assert all(call(W, row[None]) is None for row in rows[1:])  # None reports a NaN.


def test_sequence_of_embeddings_traces_to_one_concatenation():
    step = make_embedding_step([Embedding(4, 9, 4 * index) for index in range(30)], 32, SGD)
    state = [np.zeros(spec.shape) for spec in step.parameter_specs.values()]
    batches = Batches([np.zeros((1, 32)), np.zeros((1, 1))], 1, scalars={"rate": 1.0, "1/n": 1.0})
    nodes = trace_step(step, Signature.from_arguments(state, batches)).nodes
    assert sum(node.op is ops.CONCAT for node in nodes) == 1
