import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model

from polymlp import Perceptron

BINARY_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def test_perceptron_learns_logical_and():
    perceptron = Perceptron(2).fit(BINARY_INPUTS, [0, 0, 0, 1])
    assert perceptron.predict(BINARY_INPUTS).tolist() == [0, 0, 0, 1]


def test_perceptron_warns_on_xor():
    with pytest.warns(UserWarning, match="linearly separable"):
        Perceptron(2).fit(BINARY_INPUTS, [0, 1, 1, 0], epochs=20)


def test_perceptron_rejects_labels_other_than_0_and_1():
    with pytest.raises(ValueError, match="0 and 1, not -1"):
        Perceptron(2).fit(BINARY_INPUTS, [-1, -1, -1, 1])


def test_perceptron_rejects_sparse_input():
    with pytest.raises(ValueError, match="toarray"):
        Perceptron(2).fit(scipy.sparse.csr_array(np.eye(2)), [0, 1])


def test_perceptron_weights_match_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    y = (X.sum(axis=1) + rng.normal(0, 0.1, 1000) > 0).astype(int)
    y[0] = 1  # At W = 0, scikit-learn counts either label as misclassified.
    reference = linear_model.Perceptron(max_iter=3, tol=None, shuffle=False).fit(X, y)
    with pytest.warns(UserWarning, match="did not converge in 3 epochs"):
        perceptron = Perceptron(5).fit(X, y, epochs=3)
    np.testing.assert_allclose(perceptron.W, reference.coef_)
    np.testing.assert_allclose(perceptron.b[0], reference.intercept_)
