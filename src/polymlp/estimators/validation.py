"""Validation of an estimator's X, y and sample weights, by scikit-learn's conventions."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows
from polymlp.data.table_conversion import (
    check_not_temporal,
    convert_targets,
    convert_to_matrix,
    get_target_names,
)
from polymlp.data.tables import is_series, read_table
from polymlp.data.validation import (
    check_finite,
    check_numeric_array,
    has_masked_rows,
    is_device_array,
    is_large_matrix,
    normalize_sample_weights,
    to_ndarray,
    try_as_ndarray,
)
from polymlp.estimators.feature_names import convert_matched_columns, record_columns
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.sparse import SparseRows, check_sparse_structure, is_sparse, replace_arrays
from polymlp.types import Array

_HOST = NumpyBackend()
_FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)  # Others are cast to the first.
_UNLABELED_TYPES = np.ndarray, list, tuple


class RawData(NamedTuple):
    """The arguments of `fit`, as the user passed them."""

    X: Any
    y: Any
    weights: Any


class ValidatedData(NamedTuple):
    """Finite float features on their original device, with targets and weights on the host."""

    X: Array
    y: Array
    weights: Array | None

    def take_rows(self, backend: Backend, row_indices: Array) -> ValidatedData:
        """Return the rows `row_indices`."""
        if is_device_array(backend, self.X):
            X = backend.xp.take(self.X, backend.asarray(row_indices, "int32"), axis=0)
        elif isinstance(self.X, LazyRows):
            X = self.X.take(row_indices)
        else:
            X = self.X[row_indices]
        weights = None if self.weights is None else self.weights[row_indices]
        return ValidatedData(X, self.y[row_indices], weights)

    def drop_zero_weight_rows(self, backend: Backend) -> ValidatedData:
        """Remove the rows of weight 0, so that they affect no statistic, split or batch."""
        if self.weights is None or self.weights.all():
            return self
        if not self.weights.any():
            raise ValueError("the sample and class weights are all zero")
        return self.take_rows(backend, np.flatnonzero(self.weights))


def check_has_network(estimator: Any) -> None:
    """As `check_is_fitted` for an MLP estimator, but fast enough for a one-row prediction."""
    if not hasattr(estimator, "network_"):
        check_is_fitted(estimator)


def check_training_data(
    estimator: Any, backend: Backend, data: RawData, reset: bool
) -> ValidatedData:
    """Validate `data`. With `reset`, record its columns in `estimator`; otherwise match them."""
    if data.X is None:
        raise ValueError("X is None")
    X = to_lazy_if_large(check_feature_matrix(estimator, backend, data.X, reset))
    check_finite("X", SparseRows(X) if is_sparse(X) else X, "float64")
    y = data.y
    if reset:
        estimator.target_names_ = get_target_names(y)
    else:
        y = convert_targets(y, estimator.target_names_)
    y, weights = check_targets_and_weights(estimator, backend, tuple(X.shape), y, data.weights)
    if y.shape[1:] == (1,):
        y = column_or_1d(y, warn=True)
    return ValidatedData(X, y, weights)


def try_as_feature_matrix(estimator: Any, X: Any) -> Array | None:
    """Return an array or nested list that evidently suits the fitted `estimator`, or else None.

    This is the fast path of prediction. It does not copy a float array.
    """
    if type(X) not in _UNLABELED_TYPES or hasattr(estimator, "feature_names_in_"):
        return None
    if type(X) is not np.ndarray and X and type(X[0]) not in _UNLABELED_TYPES:
        return None  # NumPy would discard the labels of a series or a named tuple.
    X = try_as_ndarray(X)
    is_valid = X is not None and X.shape[1:] == (estimator.n_features_in_,) and X.size
    return X if is_valid else None


def check_feature_matrix(estimator: Any, backend: Backend, X: Any, reset: bool) -> Array:
    """Return `X` with shape (samples, features). Its values are not checked.

    The result is a dense array or a canonical CSR matrix. It is float32 or float64, unless it is
    too large to copy. With `reset`, its columns are recorded in `estimator`; otherwise they are
    matched to the recorded ones.
    """
    if reset:
        estimator.column_labels_ = None
    if is_sparse(X):
        X = _convert_to_csr(X)
    elif is_device_array(backend, X):
        with backend.current():
            return _check_device_matrix(estimator, backend, X, reset)
    elif (matrix := _try_convert_table(estimator, X, reset)) is not None:
        return matrix

    is_array = type(X) is np.ndarray or is_sparse(X)
    is_float_matrix = is_array and X.dtype in _FLOAT_DTYPES and X.ndim == 2 and 0 not in X.shape
    if is_float_matrix or is_large_matrix(X):
        # scikit-learn's checks would copy a large array, and take longer than a small batch does.
        has_other_width = not reset and X.shape[1] != estimator.n_features_in_
        if has_other_width or hasattr(estimator, "feature_names_in_"):
            validate_data(estimator, X, reset=reset, skip_check_array=True)
        if reset:
            estimator.n_features_in_ = X.shape[1]
        return X

    if isinstance(X, _UNLABELED_TYPES):
        check_not_temporal("X", X)
    if isinstance(X, np.ma.MaskedArray) or has_masked_rows(X):
        X = check_numeric_array(backend, "X", X)  # scikit-learn would ignore the mask.
    return validate_data(
        estimator, X, reset=reset, accept_sparse="csr", dtype=_FLOAT_DTYPES, ensure_all_finite=False
    )


def to_lazy_if_large(X: Array) -> Array:
    """Wrap a large host array, so that it is cast and scaled one batch at a time."""
    if not is_large_matrix(X):
        return X
    return LazyRows(np.asarray(X), np.dtype(np.float32 if X.dtype.char == "f" else np.float64))


def _convert_to_csr(X: Any) -> Any:
    check_sparse_structure("X", X)
    if X.ndim != 2:  # scikit-learn reports this.
        return X
    if X.format != "csr":
        X = X.tocsr()
        check_sparse_structure("X", X)
    if X.dtype.kind in "biu":
        # Cast before duplicate entries are summed, which could overflow.
        X = replace_arrays(X, data=X.data.astype(np.float64))
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _check_device_matrix(estimator: Any, backend: Backend, X: Any, reset: bool) -> Array:
    X = check_numeric_array(backend, "X", X)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"X must have shape (samples, features), not {tuple(X.shape)}")
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return X if X.dtype == backend.xp.float64 else backend.asarray(X, "float32")


def _try_convert_table(estimator: Any, X: Any, reset: bool) -> Array | None:
    if estimator.column_labels_ and is_series(X):
        X = [X]  # Its integer index holds column labels.
    if (table := read_table("X", X)) is None:
        return None
    if reset:
        matrix = convert_to_matrix("X", table)
        record_columns(estimator, table)
    else:
        matrix = convert_matched_columns(estimator, table)
    if not matrix.size:
        raise ValueError(f"X is empty: it has shape {matrix.shape}")
    return matrix


def check_targets_and_weights(
    estimator: Any, backend: Backend, x_shape: tuple[int, ...], y: Any, weights: Any
) -> tuple[Array, Array | None]:
    """Return `y` and `weights` as host arrays with one row per row of an X of `x_shape`."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    y = to_dense_targets(convert_targets(to_host(backend, y)))
    if y.ndim not in (1, 2) or len(y) != x_shape[0] or not y.size:
        raise ValueError(
            f"inconsistent numbers of samples: X has shape {x_shape}, and y has shape {y.shape}"
        )
    if y.dtype.kind == "c":
        raise ValueError("Complex data not supported, in y")
    if weights is None:
        return y, None

    weights = check_numeric_array(backend, "sample_weight", to_host(backend, weights))
    weights = weights.astype(np.float64)
    if weights.ndim == 0:
        weights = np.full(len(y), weights)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have shape ({len(y)},), not {weights.shape}")
    # Called for its checks: the estimators normalize the weights themselves.
    normalize_sample_weights(backend, "sample_weight", weights, len(y), "float64")
    return y, weights


def to_dense_targets(y: Any) -> Array:
    """Return the dense or sparse `y` as a NumPy array."""
    check_sparse_structure("y", y)
    return y.toarray() if is_sparse(y) else to_ndarray("y", y)


def check_regression_targets(y: Array) -> Array:
    """Return `y` as finite float64 with shape (samples, targets)."""
    y = check_numeric_array(_HOST, "y", y)
    y = y.astype(np.float64, copy=False).reshape(len(y), -1)
    check_finite("y", y, "float64")
    return y


def to_host(backend: Backend, value: Any) -> Any:
    """Return a device array of `backend` as a NumPy array, and any other `value` unchanged."""
    return backend.to_numpy(value) if is_device_array(backend, value) else value
