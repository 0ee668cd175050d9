"""Rosenblatt's perceptron: one unit, a step function, and the perceptron rule."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from polymlp.argument_checks import check_integer, check_real
from polymlp.data.column_order import ColumnNames, ColumnOrder
from polymlp.data.validation import (
    check_features,
    check_numeric_array,
    check_parameter,
    copy_to_device,
)
from polymlp.equations import affine
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.types import Array

_HOST_BACKEND = NumpyBackend()
_ROWS_PER_BLOCK = 64  # Rows are classified in blocks, because most of them cause no update.


class Perceptron:
    """A binary classifier that outputs 1 where W @ x + b > 0, and 0 otherwise.

    `W` has shape (1, n_in) and `b` has shape (1, 1). Both are initialized to 0 and can be assigned.

    Args:
        n_in: the number of input features.
    """

    feature_names: ColumnNames = None
    """The column names of X in `fit`, by which later tables are matched. None matches by index."""

    def __init__(self, n_in: int) -> None:
        self.n_in = check_integer("n_in", n_in)
        self.W = np.zeros(self.n_in)
        self.b = 0

    @property
    def W(self) -> Array:
        return self._W

    @W.setter
    def W(self, value: Any) -> None:
        self._W = _check_matrix("W", value, (1, self.n_in))

    @property
    def b(self) -> Array:
        return self._b

    @b.setter
    def b(self, value: Any) -> None:
        self._b = _check_matrix("b", value, (1, 1))

    def predict(self, X: Any) -> Array:
        """Return labels 0 and 1 with shape (samples,), for `X` with shape (samples, n_in)."""
        X = ColumnOrder(self.n_in, self.feature_names).match_features("X", X)
        return self._compute_outputs(self._check_rows(X).T)

    def fit(self, X: Any, y: Any, epochs: int = 1000, learning_rate: float = 1.0) -> Self:
        """Apply the perceptron rule until no row is misclassified, or warn after `epochs`.

        Args:
            X: the features, with shape (samples, n_in).
            y: the labels, 0 or 1, with shape (samples,).
            epochs: the maximum number of passes over the rows, in order.
            learning_rate: the factor that multiplies each update, (y − ŷ) x.
        """
        column_order = ColumnOrder(self.n_in, self.feature_names)
        X, y = column_order.match_rows(("X", "y"), (X, y))
        X = self._check_rows(X)
        step_size = check_real("learning_rate", learning_rate)
        y = _check_matrix("y", y, (len(X), 1))[:, 0]
        invalid_labels = y[~np.isin(y, (0, 1))]
        if len(invalid_labels):
            raise ValueError(f"y must contain only the labels 0 and 1, not {invalid_labels[0]:g}")
        epoch_count = check_integer("epochs", epochs)
        self.feature_names = column_order.feature_names
        for _ in range(epoch_count):
            for x, error in self._iter_misclassified(X, y):
                self._W += step_size * error * x
                self._b += step_size * error
            if np.array_equal(self._compute_outputs(X.T), y):
                return self
        warnings.warn(
            f"the perceptron did not converge in {epochs} epochs: the classes may not be linearly "
            "separable, in which case they require a Network with a hidden layer",
            stacklevel=2,
        )
        return self

    def __repr__(self) -> str:
        return f"Perceptron({self.n_in})"

    def _iter_misclassified(self, X: Array, y: Array) -> Iterator[tuple[Array, float]]:
        """Yield each row that the current weights misclassify, with its y − ŷ."""
        start = 0
        while start < len(X):
            rows = slice(start, start + _ROWS_PER_BLOCK)
            errors = y[rows] - self._compute_outputs(X[rows].T)
            (misclassified,) = errors.nonzero()
            if len(misclassified) == 0:
                start += _ROWS_PER_BLOCK
                continue
            offset = misclassified.item(0)
            yield X[start + offset], errors.item(offset)
            # The caller has updated the weights, so the remaining errors of this block are stale.
            start += offset + 1

    def _compute_outputs(self, x: Array) -> Array:
        z = affine(self.W, self.b, x)
        return (z[0] > 0).astype(int)

    def _check_rows(self, X: Any) -> Array:
        X = check_numeric_array(
            _HOST_BACKEND, "X", X
        )  # Unlike `check_features`, it rejects sparse input.
        X = check_features(_HOST_BACKEND, "X", X, self.n_in)
        return copy_to_device(_HOST_BACKEND, "X", X, "float64")


def _check_matrix(name: str, value: Any, shape: tuple[int, int]) -> Array:
    matrix = check_parameter(_HOST_BACKEND, name, value, shape)
    return copy_to_device(_HOST_BACKEND, name, matrix, "float64")
