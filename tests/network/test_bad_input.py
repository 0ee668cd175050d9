"""Invalid arguments raise an error that names the cause, and leave the network unchanged."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from polymlp import SGD, Adam, DivergenceError, Layer, Loss, MLPRegressor, Network, TabularRegressor
from polymlp.activations import Tanh
from polymlp.testing.conformance import flatten_parameters, make_classification_data

X, y = make_classification_data([4, 3], 10)


class ScalarLoss(Loss):
    """An invalid loss: it returns a scalar instead of one value per sample."""

    def __call__(self, xp, a, y):
        return xp.sum(a - y)

    def derivative(self, xp, a, y):
        return a - y


def set_parameter(network, name, value):
    setattr(network.layers[0], name, value)


INVALID_CALLS = [
    (lambda network: network.fit(X[:, :3], y), r"\(samples, 4\), not \(10, 3\)"),
    (lambda network: network.fit(X, y[:9]), "each of 10 samples"),
    (lambda network: network.fit(X[:0], y[:0]), "empty"),
    (lambda network: network.fit(X, y + 1), "label 3, out of range"),
    (lambda network: network.fit(X, y - 1), "label -1, out of range"),
    (lambda network: network.fit(X, y / 2), "integer labels"),
    (lambda network: network.fit(X, np.where(y, y, np.nan)), "y contains NaN"),
    (lambda network: network.fit(X, y.astype(str)), "text"),
    (lambda network: network.fit(X, np.ones((10, 3))), "sum to 1"),
    (lambda network: network.fit(X, 2 * np.eye(3)[y]), "range 0 to 1"),
    (lambda network: Network.from_sizes([4, 3]).fit(X, y), "class labels require"),
    (
        lambda network: network.fit(X, np.full((10, 3), np.inf), "squared_error"),
        "y contains infinity",
    ),
    (lambda network: network.fit(X * 1e40, y), "too large for float32"),
    (lambda network: network.fit(X + 0j, y), "real numbers"),
    (lambda network: network.fit([[1, 2, 3, 4], [1]], [0, 1]), "rectangular"),
    (lambda network: network.fit([[1, 2, 3, None]], [0]), "NaN|missing"),
    (lambda network: network.fit(np.ma.masked_less(X, 0), y), "masked"),
    (lambda network: network.predict([X[0], *np.ma.masked_less(X, 0)]), "masked"),
    (lambda network: MLPRegressor().fit([*np.ma.masked_less(X, 0)], y), "masked"),
    (lambda network: Network.from_sizes([4, 1]).fit(X, y, dropout=0.1), "this network has none"),
    (
        lambda network: network.fit(scipy.sparse.csr_array(np.where(X > 1.2, np.inf, X)), y),
        r"infinity at \[1, 2\]",
    ),
    (lambda network: network.fit(X, y, "mse"), "unknown loss 'mse'.*squared_error"),
    (lambda network: network.fit(X, np.eye(3)[y], ScalarLoss()), "one loss per sample"),
    (lambda network: network.fit(X, y, optimizer="adam"), r"Adam\(...\)"),
    (lambda network: network.fit(X, y, epochs=2.5), "epochs"),
    (lambda network: network.fit(X, y, batch_size=0), "batch_size"),
    (lambda network: network.fit(X, y, dropout=1), "dropout"),
    (lambda network: network.fit(X, y, dropout=[0.1, 0.1]), "1 hidden"),
    (lambda network: network.fit(X, y, patience=2), "validation="),
    (lambda network: network.fit(X, y, validation=X), "validation must be"),
    (lambda network: network.fit(X, y, validation=(X, y + 1)), "validation y"),
    (lambda network: network.fit(X, y, sample_weight=-y), "negative"),
    (lambda network: network.fit(X, y, sample_weight=0 * y), "all zero"),
    (lambda network: network.fit(X, y, schedule=lambda epoch: -1), "schedule"),
    (lambda network: network.predict(X.T), "forward"),
    (lambda network: network.forward(X), "predict"),
    (lambda network: network.forward([1, 2, np.nan, 4]), "NaN"),
    (lambda network: network.gradients(X * np.inf, y), "infinity"),
    (lambda network: network.backward(network.forward(X.T).T, 0.1), r"shape \(3, 10\)"),
    (lambda network: network.backward(network.forward(X.T), -1), "learning_rate"),
    (lambda network: set_parameter(network, "W", np.ones((4, 5))), r"shape \(5, 4\)"),
    (lambda network: set_parameter(network, "b", [np.nan] * 5), "NaN"),
    (lambda network: Network([Layer(4, 5), Layer(5, 3)]), r"Layer\(n_out, n_in\)"),
    (lambda network: Network([Layer(2, 2)] * 2), "twice"),
    (lambda network: Network([4, 3]), "from_sizes"),
    (lambda network: Network(network.layers, backend="gpu"), "unknown backend.*llvm"),
    (lambda network: Network(network.layers, dtype="float16"), "float32"),
    (lambda network: Network(network.layers, seed=-1), "seed"),
    (lambda network: Network.from_sizes([4, 3]).fit(X, y, "cross_entropy"), "softmax or sigmoid"),
    (lambda network: Network.from_sizes([4, 1], output="softmax").fit(X, 0 * y), "always 1"),
    (lambda network: Layer(0, 2), "n_out"),
    (lambda network: Layer(2, 2, "swish"), "unknown activation.*silu"),
    (lambda network: Layer(2, 2, Tanh), r"Tanh\(\)"),
    (lambda network: Adam(np.nan), "learning_rate"),
    (lambda network: Adam(betas=(0.9, 1)), "betas"),
    (lambda network: SGD(nesterov=True), "momentum"),
]


@pytest.fixture
def network():
    """Yield a network, and assert afterward that its parameters are unchanged."""
    network = Network.from_sizes([4, 5, 3], "relu", "softmax", seed=0)
    initial_parameters = flatten_parameters(network)
    yield network
    assert np.array_equal(flatten_parameters(network), initial_parameters)


@pytest.mark.parametrize(
    ("call", "cause"), INVALID_CALLS, ids=[cause for _, cause in INVALID_CALLS]
)
def test_invalid_call_raises_error_that_names_cause(network, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(network)


def test_backward_requires_forward(network):
    with pytest.raises(RuntimeError, match="before forward"):
        network.backward([1, 1, 1], 0.1)


def test_overflow_in_backward_raises_without_update(network):
    network.forward(X[0])
    with pytest.raises(DivergenceError):
        network.backward([1e30, 0, 0], 1e30)


def test_predict_reports_index_of_nan_weight():
    network = Network.from_sizes([4, 3])
    network.layers[0].W[1, 2] = np.nan
    with pytest.raises(ValueError, match=r"layers\[0\].W contains NaN at \[1, 2\]"):
        network.predict(X)


def test_oversized_network_or_batch_raises_memory_error():
    with pytest.raises(MemoryError, match="GB"):
        Network.from_sizes([10**7, 10**7])
    with pytest.raises(MemoryError, match="GB"):
        Network.from_sizes([20_000] * 10_000)
    rows = np.broadcast_to(np.float32(1), (10**8, 1))
    with pytest.raises(MemoryError, match="batches of 100,000,000"):
        Network.from_sizes([1, 10**5, 1]).fit(rows, rows, batch_size=10**8)


@pytest.mark.parametrize("dtype", [">f8", np.float16, np.longdouble, object, np.int8, np.uint64])
def test_input_dtype_does_not_change_predictions(network, dtype):
    integers = np.abs(X * 3).astype(int)
    assert np.array_equal(network.predict(integers.astype(dtype)), network.predict(integers))


def test_layers_attribute_is_read_only(network):
    with pytest.raises(AttributeError, match="new Network"):
        network.layers = network.layers[:-1]


def test_fit_rejects_string_shuffle():
    with pytest.raises(ValueError, match="shuffle must be True or False"):
        Network.from_sizes([1, 1]).fit([[1]], [1], shuffle="False")


@pytest.mark.parametrize(("loss", "target"), [("quantile", np.nan), ("huber", np.inf)])
def test_loss_with_bounded_derivative_rejects_nonfinite_target(loss, target):
    with pytest.raises(ValueError, match=r"y .*(NaN|infinity)"):
        Network.from_sizes([1, 1]).gradients([[1], [2]], [1, target], loss)


def test_missing_checkpoint_directory_raises_before_training(tmp_path):
    network = Network.from_sizes([2, 1])
    with pytest.raises(FileNotFoundError, match="absent"):
        network.fit([[0, 1]], [1], checkpoint=tmp_path / "absent" / "model")
    assert network.epochs_trained == 0


def test_sgd_rejects_string_nesterov():
    with pytest.raises(ValueError, match="nesterov must be True or False"):
        SGD(0.1, 0.9, "no")


@pytest.mark.parametrize(
    ("indices", "indptr"), [([3, 200], [0, 1, 2]), ([-1, 0], [0, 1, 2]), ([0, 1], [0, 9, 2])]
)
@pytest.mark.parametrize("class_name", ["csr_array", "csc_matrix", "bsr_array"])
def test_sparse_matrix_with_out_of_range_indices_is_rejected(indices, indptr, class_name):
    values = np.ones((2, 1, 1) if "bsr" in class_name else 2)
    matrix = getattr(scipy.sparse, class_name)((values, indices, indptr), shape=(2, 2))
    model = MLPRegressor().partial_fit(np.eye(2), [0, 1])
    calls = [
        Network.from_sizes([2, 2]).predict,
        model.predict,
        lambda X: model.fit(X, [0, 1]),
        lambda y: model.fit(np.eye(2), y),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="malformed sparse"):
            call(matrix)


def test_frame_with_column_named_nnz_is_not_treated_as_sparse():
    frame = pd.DataFrame(X, columns=["nnz", "b", "c", "d"])
    reference_frame = frame.rename(columns={"nnz": "a"})
    network = Network.from_sizes([4, 3], seed=0)
    assert np.array_equal(network.predict(frame), network.predict(reference_frame))
    for model in (MLPRegressor(random_state=0), TabularRegressor(random_state=0, effort=0.05)):
        expected = model.fit(reference_frame, y).predict(reference_frame)
        assert np.array_equal(model.fit(frame, y).predict(frame), expected)
