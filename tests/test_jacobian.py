"""Jacobians against central differences of the public prediction methods."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from polymlp import MLPClassifier, MLPRegressor, Network

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SCALES = np.array([1e-3, 1.0, 1e3, 1.0])
Z = np.random.default_rng(0).normal(size=(200, 4)) * [1, 1, 1, 0]  # The last column is constant.
X = (Z + 3) * SCALES


def compute_central_differences(predict, rows, scales):
    columns = []
    for step in 1e-5 * np.diag(scales):
        change = predict(rows + step) - predict(rows - step)
        columns.append(change.reshape(len(rows), -1) / (2 * step.sum()))
    return np.stack(columns, axis=-1)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (MLPRegressor(), 50 * Z[:, 0]),
        (MLPRegressor(), Z[:, :2] * [1, 100] + 7),
        (MLPRegressor("gamma"), 30 * np.exp(Z[:, 0] / 2)),
        (MLPClassifier(), Z[:, 0] > 0),
        (MLPClassifier(), Z[:, :3].argmax(axis=1)),
        (MLPClassifier(), Z[:, :2] > 0),
    ],
)
def test_estimator_jacobian_is_in_raw_units(estimator, y):
    model = estimator.set_params(hidden_layer_sizes=8, activation="tanh", max_iter=5).fit(X, y)
    predict = getattr(model, "predict_proba", model.predict)
    rows = X[:6].copy()
    rows[0, 1] = 999_999  # Standardization clips or imputes it.
    expected = compute_central_differences(predict, rows, SCALES) * SCALES
    actual = model.compute_jacobian(rows) * SCALES
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_estimator_jacobian_stays_on_the_device(backend):
    model = MLPRegressor(hidden_layer_sizes=8, max_iter=1, backend=backend).fit(X, Z[:, 0])
    actual = backend.to_numpy(model.compute_jacobian(backend.asarray(X[:3])))
    np.testing.assert_allclose(actual, model.compute_jacobian(X[:3]), rtol=1e-9)


def test_network_jacobian_takes_tables_and_sparse_rows():
    network = Network.from_sizes([4, 8, 2], "tanh", dtype="float64", seed=0)
    frame = pd.DataFrame(Z, columns=list("abcd"))
    network.fit(frame, Z[:, :2], epochs=1)
    expected = compute_central_differences(network.predict, Z, np.ones(4))
    for rows in (frame[list("dcba")], scipy.sparse.csr_array(Z)):
        np.testing.assert_allclose(network.compute_jacobian(rows), expected, atol=1e-8)


def test_jacobian_reports_nonfinite_input():
    network = Network.from_sizes([2, 8, 2], "tanh", seed=0)
    with pytest.raises(ValueError, match=r"X contains infinity at \[1, 0\]"):
        network.compute_jacobian([[0, 0], [np.inf, 0]])


def test_oversized_jacobian_raises_before_computing():
    network = Network.from_sizes([2000, 1, 2000], seed=0)
    with pytest.raises(MemoryError, match="Jacobian of shape"):
        network.compute_jacobian(np.broadcast_to(np.float32(0), (10**6, 2000)))
