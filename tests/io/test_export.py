"""Export to ONNX, and conversion to and from PyTorch."""

import numpy as np
import onnx
import pytest
from backend_fixtures import import_optional
from problems import EXPRESSIONS

import polymlp
from polymlp import Activation, MLPClassifier, MLPRegressor, Network
from polymlp.activations import ACTIVATIONS, LeakyReLU
from polymlp.testing.conformance import SIZES, Snake, assert_close, make_classification_data

onnxruntime = import_optional("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, y = make_classification_data(SIZES)


@pytest.fixture
def run_onnx(tmp_path):
    """Return a function that exports `model` and returns ONNX Runtime's outputs for `rows`."""

    def export_and_run(model, rows):
        path = tmp_path / "model.onnx"
        polymlp.export_onnx(model, path)
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path).run(None, {"X": rows})

    return export_and_run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, Snake()])
def test_onnx_runtime_matches_predict(run_onnx, activation, dtype):
    for sizes, row_count in ((SIZES, 45), ((1, 1, 4, 1), 1)):
        network = Network.from_sizes(
            sizes, activation, activation, backend="numpy", dtype=dtype, seed=0
        )
        rows = 5 * X[:row_count, : sizes[0]].astype(dtype)
        assert_close(run_onnx(network, rows)[0], network.predict(rows), dtype)


def make_expression_network(name):
    """Return a network whose hidden activation is `EXPRESSIONS[name]`."""
    W = np.random.default_rng(0).standard_normal((19, 19)).astype("float32")

    class Expression(Activation):
        def __call__(self, xp, z):
            return EXPRESSIONS[name](xp, z, xp.asarray(W))

    return Network.from_sizes([5, 19, 2], Expression(), backend="numpy", seed=0)


@pytest.mark.parametrize(
    "name", [name for name in EXPRESSIONS if not name.startswith(("over", "constant"))]
)
def test_traceable_activation_is_exported(run_onnx, name):
    network = make_expression_network(name)
    assert_close(run_onnx(network, X.astype("float32"))[0], network.predict(X), "float32")


def test_export_rejects_batch_reduction_and_constant_output(run_onnx):
    with pytest.raises(ValueError, match="across samples"):
        run_onnx(make_expression_network("over the batch"), X)
    with pytest.raises(ValueError, match="ignores its input"):
        run_onnx(make_expression_network("constant"), X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("labels", [np.array(["a", "é", "c"])[y], y > 0, 7 * y, 0 * y, X > 0])
def test_exported_classifier_includes_scaling_and_labels(run_onnx, labels, dtype):
    rows = np.c_[1e3 * X + 500, np.ones(len(X))].astype(dtype)
    model = MLPClassifier(max_iter=30, random_state=0).fit(rows, labels)
    label, probabilities = run_onnx(model, rows)
    assert label.tolist() == model.predict(rows).tolist()
    assert_close(probabilities, model.predict_proba(rows), dtype)


@pytest.mark.parametrize(("loss", "target"), [("poisson", 50 * y), ("huber", 1e4 * X[:, :2])])
def test_exported_regressor_predicts_in_target_units(run_onnx, loss, target):
    model = MLPRegressor(loss, max_iter=30).fit(X + 9, target)
    assert_close(run_onnx(model, X + 9)[0], model.predict(X + 9), "float64")


STANDARDIZED = (X - X.mean(axis=0)) / X.std(axis=0)
FLOAT64_RANGES = [(1.7e12, 1), (0, 1e-200), (0, 1e200), (3e-60, 1e-62), (0, 1 + 1e-8)]


@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), *FLOAT64_RANGES])
def test_export_matches_predict_for_any_target_range(run_onnx, offset, scale, dtype, column_count):
    rows = X.astype(dtype)
    targets = offset + scale * STANDARDIZED[:, :column_count]
    model = MLPRegressor(max_iter=3, backend="numpy").fit(rows, targets.squeeze())
    (actual,) = run_onnx(model, rows)
    expected = model.predict(rows)
    assert actual.dtype == expected.dtype
    tolerance = 100 * float(np.finfo(dtype).eps) * scale
    np.testing.assert_allclose(actual, expected, rtol=1e-15, atol=tolerance)


@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [("float64", *value_range) for value_range in FLOAT64_RANGES]
    + [("float32", 1e6, 1), ("float32", 0, 1e-42), ("float32", 0, 1e36)],
)
def test_export_matches_predict_for_any_input_range(run_onnx, dtype, offset, scale, column_count):
    rows = (offset + scale * STANDARDIZED[:, :column_count]).astype(dtype)
    model = MLPRegressor(max_iter=3, backend="numpy").fit(rows, X[:, 0])
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        run_onnx(model, rows)[0], model.predict(rows), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("labels", [y, y > 0, X > 0])
def test_exported_labels_match_predict_where_probabilities_tie(run_onnx, labels):
    rows = X.astype("float32")
    model = MLPClassifier(max_iter=3, backend="numpy").fit(rows, labels)
    output_layer = model.network_.layers[-1]
    output_layer.W = 1e-12 * output_layer.W
    output_layer.b = 0 * output_layer.b
    assert np.ptp(model.predict_proba(rows)) == 0
    assert run_onnx(model, rows)[0].tolist() == model.predict(rows).tolist()


@pytest.mark.parametrize("labels", [y.astype("uint8"), y.astype("float32"), y + 2**60, y > 0])
def test_exported_labels_keep_their_dtype(run_onnx, labels):
    model = MLPClassifier(max_iter=3, backend="numpy").fit(X, labels)
    np.testing.assert_array_equal(run_onnx(model, X)[0], model.predict(X), strict=True)


def test_export_rejects_labels_without_an_onnx_type(run_onnx):
    model = MLPClassifier(max_iter=3, backend="numpy").fit(X, y.astype("datetime64[D]"))
    with pytest.raises(ValueError, match="labels of dtype datetime64"):
        run_onnx(model, X)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, LeakyReLU(0.3)])
def test_pytorch_round_trip_preserves_predictions(activation):
    torch = import_optional("torch")
    network = Network.from_sizes(
        SIZES, activation, "softmax", backend="numpy", dtype="float64", seed=0
    )
    sequential = polymlp.to_torch(network)
    assert_close(sequential(torch.tensor(X)).detach().numpy(), network.predict(X), "float64")
    converted = polymlp.from_torch(sequential, backend="numpy")
    assert np.array_equal(converted.predict(X), network.predict(X))


def test_from_torch_accepts_dropout_and_missing_bias():
    torch = import_optional("torch")
    nn = torch.nn
    rows = X.astype("float32")
    sequential = nn.Sequential(
        nn.Linear(5, 4, bias=False), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2)
    )
    expected = sequential.eval()(torch.tensor(rows)).detach().numpy()
    assert_close(polymlp.from_torch(sequential).predict(rows), expected, "float32")


def test_from_torch_rejects_unsupported_module():
    nn = import_optional("torch").nn
    for module in (nn.GELU(), nn.BatchNorm1d(2), nn.Softmax(dim=0)):
        with pytest.raises(ValueError, match=type(module).__name__):
            polymlp.from_torch(nn.Sequential(nn.Linear(5, 2), module))


def test_onnx_clips_outliers_as_predict_does(run_onnx):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = X.sum(axis=1)
    X[0, 0] = 999999
    model = MLPRegressor(random_state=0).fit(X, y)
    rows = np.array([[500.0, 1], [0, 999999], [0, 0]])
    np.testing.assert_allclose(run_onnx(model, rows)[0], model.predict(rows), atol=1e-9)
    assert np.abs(model.predict(rows)).max() < 10
