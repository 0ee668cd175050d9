"""Compiled calls, against the same calls on the NumPy backend."""

import copy
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from backend_fixtures import get_llvm_cpu_names
from problems import (
    allocate_with_guard_page,
    copy_every_strided_operand,
    make_random_problem,
    pack_every_panel,
    tune_llvm,
)

from polymlp import DivergenceError, MLPClassifier, MLPRegressor, Network, get_backend
from polymlp.data import table_conversion
from polymlp.estimators.mlp.prediction import get_predictor
from polymlp.inference import try_compiled_call
from polymlp.network import get_model
from polymlp.runtime import program_cache
from polymlp.runtime.program_cache import CallCache
from polymlp.steps import HiddenStep, PredictStep
from polymlp.testing.conformance import assert_close, flatten_parameters
from polymlp_llvm.runtime import compiled_call

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def allocate_guarded_array(shape, dtype):
    return np.ndarray(
        shape, dtype, allocate_with_guard_page(int(np.prod(shape)) * np.dtype(dtype).itemsize, True)
    )


@pytest.fixture(autouse=True)
def _compile_on_first_call(monkeypatch):
    monkeypatch.setattr(program_cache, "_BREAK_EVEN_CALL_COUNT", 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("seed", range(14))
def test_random_networks_stay_within_array_bounds(monkeypatch, request, seed):
    monkeypatch.setattr(
        compiled_call,
        "make_allocator",
        lambda shape, dtype: lambda: allocate_guarded_array(shape, dtype),
    )
    tune_llvm(
        request,
        max_serial_call_bytes=4e5 if seed % 5 == 0 else 400,
        min_partition_cycles=100,
        tensor_parallel_weight_ratio=0,
        min_slice_elements=1,
        min_unrolled_kernel_cycles=0 if seed % 7 < 3 else np.inf,
    )
    if seed % 11 < 6:
        pack_every_panel(request)
    if seed % 3 == 1:
        copy_every_strided_operand(request)
    rng, cpu_names = np.random.default_rng(seed), get_llvm_cpu_names()
    backend = get_backend("llvm", cpu=cpu_names[seed % len(cpu_names)], threads=1 + seed % 4)
    net, X, y, options = make_random_problem(rng, backend)
    for parameters in (layer._state.parameters for layer in net.layers):
        for name, value in parameters.items():
            parameters[name] = allocate_guarded_array(value.shape, value.dtype)
            parameters[name][...] = value
    reference, X = net.to("numpy"), X.astype(rng.choice(["f4", "f8", "i8"]))
    for n in (1, 7, 37, 900):
        rows = allocate_guarded_array(X[:n].shape, X.dtype)
        rows[...] = X[:n]
        assert_close(
            try_compiled_call(get_model(net), PredictStep, rows, get_model(net).calls)[0],
            reference.predict(rows),
            net.dtype,
        )
    if len(net.layers) > 1:
        a = rows.T
        for layer, hidden in zip(
            reference.layers, try_compiled_call(get_model(net), HiddenStep, rows, CallCache())
        ):
            assert_close(hidden.T, a := layer.forward(a), net.dtype)
    x = X[: rng.choice([1, 1, 5, 100])].T.copy()
    for _ in range(3):
        outputs = [model.forward(x) for model in (net, reference)]
        assert_close(*outputs, net.dtype)
        g = rng.normal(size=outputs[0].shape)
        assert_close(*(model.backward(g, 1e-3) for model in (net, reference)), net.dtype)
    assert_close(flatten_parameters(net), flatten_parameters(reference), net.dtype)
    assert len(net._manual_step.calls) == 2
    assert x.shape[1] > 1 or all(net._manual_step.calls.values())
    n, sample_weight = x.shape[1], options["sample_weight"]
    batch = X[:n], y[:n].astype("f8"), None, None if sample_weight is None else sample_weight[:n]
    gradients = (
        np.concat(sum(model.gradients(*batch), ()), axis=None) for model in (net, reference)
    )
    assert_close(*gradients, net.dtype)
    assert len(get_model(net).calls) == 2


@pytest.mark.parametrize("threads", [2, 3])
def test_short_last_batch_includes_every_row(threads):
    net = Network.from_sizes([90, 70, 9], "tanh", seed=0, threads=threads)
    reference, rng = net.to("numpy"), np.random.default_rng(0)
    for n in [*range(64 * threads, 128 * threads + 2), 20_001]:
        X = rng.standard_normal((n, 90), np.float32)  # fresh, so that old results cannot pass
        assert_close(net.predict(X), reference.predict(X), net.dtype)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("seed", range(16))
def test_sparse_rows_match_dense_rows(request, seed):
    tune_llvm(request, max_serial_call_bytes=1000, min_partition_cycles=100)
    rng, cpu_names = np.random.default_rng(seed), get_llvm_cpu_names()
    backend = get_backend("llvm", cpu=cpu_names[seed % len(cpu_names)], threads=1 + seed % 3)
    sizes = [300, rng.choice([1, 7, 32, 256, 555]), 5, 3][: 2 + seed % 3]
    dtype = ["float32", "float64"][seed % 2]
    net = Network.from_sizes(sizes, "tanh", backend=backend, dtype=dtype, seed=0)
    reference, parameters = net.to("numpy"), net.layers[0]._state.parameters
    if seed % 4 < 2:
        parameters["W"] = allocate_guarded_array(sizes[:2], net.dtype).T
        parameters["W"][...] = reference.layers[0].W
    dense = rng.integers(1, 4, (170, 300)) * (rng.random((170, 300)) < 0.02)
    dense[[0, 77, 169]] = 0
    for n in (1, 3, 170):
        X = scipy.sparse.csr_array(dense[:n].astype(rng.choice(["f4", "f8", "i2"])))
        indices = allocate_guarded_array((X.nnz + 1,), rng.choice(["i4", "i4", "i8"]))[1:]
        indices[...], X.indices = X.indices, indices
        results = (
            np.hstack([model.predict(rows), model.logits(rows), *model.hidden(rows)])
            for model, rows in ((net, X), (reference, dense[:n]))
        )
        assert_close(*results, net.dtype)
    assert_close(
        try_compiled_call(get_model(net), PredictStep, dense, get_model(net).calls)[0],
        reference.predict(dense),
        dtype,
    )
    assert all(get_model(net).calls.values())
    X = X.astype(float)
    X.data[X.indptr[120]] = np.inf
    with pytest.raises(ValueError, match=r"X contains infinity at \[12"):
        net.predict(X)


def test_per_layer_forward_and_backward_are_compiled():
    net = Network.from_sizes([5, 4, 3], "tanh", dtype="float64", seed=0)
    reference, x = net.to("numpy"), np.linspace(-1, 1, 10).reshape(5, 2)
    for _ in range(3):
        first, second = net.layers
        first.backward(second.backward(second.forward(first.forward(x)), 0.1), 0.1)
        reference.backward(reference.forward(x), 0.1)
    assert_close(flatten_parameters(net), flatten_parameters(reference), "float64")
    assert all(len(layer._manual_step.calls) == 2 for layer in net.layers)
    assert not Network(net.layers).layers[0]._manual_step.calls


@pytest.mark.parametrize("argument", ["X", "y"])
def test_compiled_gradients_report_nonfinite_data(argument):
    net, rows = Network.from_sizes([3, 4, 1], "tanh"), {"X": np.ones((6, 3)), "y": np.ones((6, 1))}
    net.gradients(**rows, loss="huber")
    assert [*map(bool, get_model(net).calls.values())] == [True]
    rows[argument][2, 0] = np.inf
    with pytest.raises(ValueError, match=f"{argument} contains infinity"):
        net.gradients(**rows, loss="huber")


def test_gradients_compile_immediately_only_for_first_shape(monkeypatch):
    monkeypatch.setattr(program_cache, "_BREAK_EVEN_CALL_COUNT", 1000)
    net = Network.from_sizes([3, 4, 1], "tanh")
    for n in (20_000, 6, 7, 8):
        net.gradients(np.ones((n, 3)), np.ones(n))
    assert [key[-2][0] for key in get_model(net).calls] == [(6, 3)]


def test_narrow_network_compiles_gradients_for_many_rows():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((9001, 3)), rng.integers(0, 2, 9001)
    net = Network.from_sizes([3, 5, 2], "tanh", "softmax", seed=0)
    actual = net.gradients(X, y)
    assert [*map(bool, get_model(net).calls.values())] == [True]
    for actual_pair, expected_pair in zip(actual, net.to("numpy").gradients(X, y)):
        np.testing.assert_allclose(np.hstack(actual_pair), np.hstack(expected_pair), atol=1e-6)


def test_compiled_call_sees_parameter_edits():
    net = Network.from_sizes([2, 2])
    layer = net.layers[0]
    layer.W, layer.b = np.eye(2), [0, 0]
    assert net.predict([1, 2]).tolist() == [[1, 2]]
    layer.W[0, 1] = 1
    assert net.predict([1, 2]).tolist() == [[3, 2]]
    layer.W = np.asfortranarray([[0, 5], [1, 0]])
    for model in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert model.predict([1, 2]).tolist() == [[10, 1]]
        assert model.predict(np.array([1, 0, 2])[::2]).tolist() == [[10, 1]]


def test_compiled_call_falls_back_to_report_invalid_values():
    net = Network.from_sizes([2, 3, 1], "tanh", seed=0)
    for _ in range(2):
        net.backward(net.forward([1.0, 2.0]).astype(float), 0.1)
    before = flatten_parameters(net)
    for call in (net.predict, net.forward):
        with pytest.raises(ValueError, match="infinity"):
            call([1.0, np.inf])
    with pytest.raises(ValueError, match="NaN"):
        net.backward(np.array([[np.nan]]), 0.1)
    with pytest.raises(DivergenceError):
        net.backward(np.array([[1e30]]), 1e20)
    assert np.array_equal(flatten_parameters(net), before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("task", ["two classes", "three classes", "huge targets"])
def test_estimator_single_rows_match_batch(task, dtype):
    X = (np.random.default_rng(0).normal(size=(40, 3)) * [1, 1e3, 0] + 50).astype(dtype)
    y = 1e9 + X[:, 0].astype(float) if "huge" in task else np.arange(40) % (2 + ("three" in task))
    model = (MLPRegressor if "huge" in task else MLPClassifier)(max_iter=3).fit(X, y)
    predict = getattr(model, "predict_proba", model.predict)
    for _ in range(2):
        row_by_row = np.concatenate([predict(row[None]) for row in X])
        for rows in (
            X,
            np.asfortranarray(X),
            X.astype(object),
        ):  # objects are not compiled
            np.testing.assert_allclose(row_by_row, predict(rows), rtol=0, atol=1e-5)
        model.partial_fit(X + 9, y)
    with pytest.raises(ValueError, match="NaN"):
        predict(X[:1] * np.nan)
    model.fit(pd.DataFrame(X, columns=list("abc")), y)
    with pytest.warns(UserWarning, match="feature names"):
        predict(X[:1])


@pytest.mark.parametrize("library", [pd, pl])
def test_frame_names_are_checked_after_compilation(library, monkeypatch):
    monkeypatch.setattr(table_conversion, "_MAX_UNCHECKED_CELLS", 3)
    rng = np.random.default_rng(0)
    X = library.DataFrame({"a": rng.normal(size=60), "b": rng.integers(0, 900, 60)})
    model = MLPClassifier(max_iter=30).fit(X, np.where(np.asarray(X["a"]) > 0, "yes", "no"))
    labels, logits = model.predict(X), model.logits(X)
    for i in range(60):
        assert model.predict(X[i : i + 1]) == labels[i]
        np.testing.assert_allclose(model.logits(X[i : i + 2]), logits[i : i + 2], atol=1e-5)
    with pytest.raises(ValueError, match="same order"):
        model.predict(X[["b", "a"]])
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(X[["b", "a"]], labels)


@pytest.mark.parametrize("n", [1, 12, 100, 3000, 20_000])
def test_nonfinite_row_is_detected_on_any_thread(n):
    net = Network.from_sizes([400, 400, 37], "tanh", seed=0, threads=3)
    X = np.zeros((n, 400), np.float32)
    for row in {0, n // 2, n - 1}:
        X[row, -1] = np.inf
        with pytest.raises(ValueError, match="infinity"):
            net.predict(X)
        X[row, -1] = 0
    net.layers[0].b += 9
    net.layers[-1].W[-1] = 1e37
    with pytest.raises(OverflowError):
        net.predict(X)


@pytest.mark.parametrize("length", [1, 3, 16, 37])
def test_call_returns_none_if_any_result_is_nonfinite(length):
    ones = np.ones(length, np.float32)
    call = get_backend("llvm").compile_call(lambda xp, arrays: [2 * arrays[0]], [ones])
    np.testing.assert_array_equal(call(ones)[0], 2 * ones)
    for overflowing in ones + 3e38 * np.eye(length, dtype=np.float32):
        assert call(overflowing) is None


@pytest.mark.parametrize("shape", [(3, 5), (13, 37), (70, 19)])
def test_threaded_product_returns_none_if_any_element_overflows(request, shape):
    tune_llvm(request, min_partition_cycles=10)
    a, b = (np.ones((n, 9), np.float32) for n in shape)
    call = get_backend("llvm", threads=2).compile_call(lambda xp, ab: [ab[0] @ ab[1].mT], [a, b])
    np.testing.assert_array_equal(call(a, b)[0], a @ b.T)
    for i, j in np.ndindex(shape):
        a[i] = b[j] = 1e30
        assert call(a, b) is None
        a[i] = b[j] = 1


@pytest.mark.parametrize("fitted_on", [np.asarray, scipy.sparse.csr_array])
def test_estimator_short_sparse_row_matches_batch(fitted_on):
    rng = np.random.default_rng(0)
    X = rng.normal(5, 1, (400, 90)) * (rng.random((400, 90)) < 0.04)
    X[:, 0], X[3] = rng.normal(50, 1, 400), 0  # a column that is centered, and an empty row
    model = MLPClassifier(max_iter=3, random_state=0).fit(fitted_on(X), np.arange(400) % 3)
    rows = [model.predict_proba(scipy.sparse.csr_array(row[None])) for row in X[:30]]
    assert_close(np.vstack(rows), model.predict_proba(scipy.sparse.csr_array(X))[:30], "float64")
    assert any(get_predictor(model).compiled_calls.values())


@pytest.mark.parametrize("centered", [[], [0], [2, 700, 1999]])
def test_estimator_wide_sparse_rows_match_dense_rows(centered):
    rng = np.random.default_rng(0)
    X = rng.normal(5, 1, (200, 2000)) * (rng.random((200, 2000)) < 0.01)
    X[:, centered] = rng.normal(50, 1, (200, len(centered))) * (
        rng.random((200, len(centered))) < 0.7
    )
    X[[3, 19]] = 0
    rows = scipy.sparse.csr_array(X)
    model = MLPRegressor(max_iter=3, random_state=0).fit(rows, np.arange(200) * 10.0)
    expected = model.predict(X)
    for part in (slice(0, 1), slice(3, 4), slice(3, 12), slice(10, 20), slice(0, 200)):
        assert_close(model.predict(rows[part]), expected[part], "float64")

    row = rows[5:6]
    halves = np.tile(row.data / 2, 2), np.tile(row.indices, 2), 2 * row.indptr
    assert_close(model.predict(scipy.sparse.csr_array(halves, row.shape)), expected[5:6], "float64")
    row.data[-1] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        model.predict(row)
    with pytest.raises(ValueError, match="features"):
        model.predict(rows[:1, :1999])
    for array, invalid in (("indices", 2000), ("indices", -1), ("indptr", -1)):
        row = rows[5:6]
        getattr(row, array)[-1] = invalid
        with pytest.raises(ValueError, match="malformed sparse"):
            model.predict(row)
    csc_row = rows[5:6].tocsc()
    assert_close(model.predict(csc_row), expected[5:6], "float64")
    csc_row.indices[-1] = 1
    with pytest.raises(ValueError, match="malformed sparse"):
        model.predict(csc_row)


INPUT_FORMATS = {
    "list": np.ndarray.tolist,
    "uint8": lambda X: X.astype("u1"),
    "big-endian int32": lambda X: X.astype(">i4"),
    "bool": lambda X: X.astype(bool),
    "sparse counts": lambda X: scipy.sparse.csr_matrix(X.astype(int)),
    "sparse by columns": scipy.sparse.csc_array,
    "sparse coordinates": scipy.sparse.coo_matrix,
    "sparse flags": lambda X: scipy.sparse.csr_array(X.astype(bool)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("convert", INPUT_FORMATS.values(), ids=INPUT_FORMATS)
def test_common_row_formats_use_fast_path(monkeypatch, convert, dtype):
    X = (np.random.default_rng(0).random((60, 1500)) < 0.02).astype(dtype)
    model = MLPClassifier(max_iter=2, random_state=0).fit(X, np.arange(60) % 3)
    expected = model.predict_proba(X)
    for row in X[:30]:
        model.predict_proba(convert(row[None]))
    monkeypatch.delattr("polymlp.estimators.validation.validate_data")
    monkeypatch.delattr("polymlp.inference.run_batches")
    assert_close(np.vstack([model.predict_proba(convert(row[None])) for row in X]), expected, dtype)


@pytest.mark.parametrize("max_unchecked_cells", [3, 20_000])
def test_mixed_dtype_frame_is_converted_or_rejected(monkeypatch, max_unchecked_cells):
    monkeypatch.setattr(table_conversion, "_MAX_UNCHECKED_CELLS", max_unchecked_cells)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=40), "b": np.arange(40), "c": rng.random(40) < 0.5})
    model = MLPRegressor(max_iter=3, random_state=0).fit(X, X["a"])
    expected = model.predict(X.astype(float))
    for i in range(30):
        assert_close(model.predict(X[i : i + 5]), expected[i : i + 5], "float64")
    for invalid in ("text", None, pd.NA, pd.Timestamp(0)):
        with pytest.raises((ValueError, TypeError), match=r"text|NaN|NAType|Timestamp"):
            model.predict(X[:2].assign(b=pd.Series([1, invalid], dtype=object)))


@pytest.mark.parametrize("rows", [[1.0, 2.0], [], [[]], [[1.0, 2.0], [3.0]], [[1.0]], [["a", "b"]]])
def test_invalid_list_is_rejected_after_compilation(rows):
    model = MLPRegressor().partial_fit(np.eye(2), [0, 1])
    for _ in range(30):
        model.predict([[1.0, 2.0]])
    with pytest.raises(ValueError, match=r"2D|0 feature|inhomogeneous|1 features|string"):
        model.predict(rows)


@pytest.mark.parametrize("entry", [True, np.uint8(200)])
def test_duplicate_sparse_entries_are_summed_after_compilation(entry):
    model = MLPRegressor().partial_fit(np.eye(6), range(6))
    row = scipy.sparse.csr_array(([entry, entry], [4, 4], [0, 2]), shape=(1, 6))
    expected = model.predict(2.0 * entry * np.eye(6)[4:5])
    for _ in range(30):
        assert_close(model.predict(row), expected, "float64")


def test_subnormal_inputs_give_same_result_after_compilation():
    X = np.random.default_rng(0).normal(size=(50, 3))
    subnormal = (1e-37 * X).astype("float32")
    model = MLPRegressor(max_iter=3, random_state=0).fit(subnormal, X[:, 0])
    first, *_, last = (model.predict(subnormal) for _ in range(30))
    assert_close(last, first, "float32")
