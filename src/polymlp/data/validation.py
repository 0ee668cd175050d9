"""Validation of input arrays.

In every function, `name` is the argument's name for error messages, and `dtype` is "float32" or
"float64". Arrays keep their dtype, strides and device where possible, because each batch is cast
when it is used.
"""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from polymlp.activations import Activation, Softmax
from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows, is_large
from polymlp.losses import CrossEntropy, LogLinkLoss, Loss, get_quantile_levels
from polymlp.sparse import SparseRows, check_sparse_structure, is_sparse
from polymlp.types import Array, Namespace

MAX_ROWS = 2**31 - 1  # Row indices are int32.
_MAX_FINITE_VALUES = {name: float(np.finfo(name).max) for name in ("float32", "float64")}
_FAST_PATH_DTYPES = {np.dtype(name) for name in ("float32", "float64", "int64")}
_MAX_FAST_PATH_LIST_LENGTH = 2**12
_CHUNK_ELEMENTS = 2**17  # Small enough that a chunk stays in cache between operations on it.
_PROBABILITY_SUM_TOLERANCE = 1e-3

# Values of NumPy's `dtype.kind`.
_REAL_KINDS = "biuf"
_INTEGRAL_KINDS = "biu"
_STRING_KINDS = "UST"


def is_device_array(backend: Backend, value: Any) -> bool:
    """Return whether `value` is an array of the backend's library, if that library is not NumPy."""
    library = type(value).__module__.partition(".")[0]
    return library == backend.arrays and library != "numpy"


def match_input_type(backend: Backend, input_value: Any, result: Array) -> Array:
    """Return `result` as a NumPy array, unless `input_value` was a device array."""
    return result if is_device_array(backend, input_value) else backend.to_numpy(result)


def check_numeric_array(backend: Backend, name: str, value: Any) -> Array:
    """Return `value` as a real-valued NumPy array, or as a device array if it already is one."""
    if is_device_array(backend, value):
        return _check_device_array(backend, name, value)
    if type(value) is not np.ndarray:
        value = to_ndarray(name, value)
    kind = value.dtype.kind
    if kind == "O":
        return _convert_object_array(name, value)
    if kind in _STRING_KINDS:
        raise ValueError(f"{name} must contain real numbers, not strings: encode the text first")
    if kind not in _REAL_KINDS:
        raise ValueError(f"{name} must contain real numbers, not {value.dtype}")
    return value if is_large(value) else to_supported_dtype(value)


def _check_device_array(backend: Backend, name: str, array: Array) -> Array:
    xp = backend.xp
    if xp.isdtype(array.dtype, "complex floating"):
        raise ValueError(f"{name} must contain real numbers, not {array.dtype}")
    is_half_precision = xp.isdtype(array.dtype, "real floating") and xp.finfo(array.dtype).bits < 32
    return backend.asarray(array, "float32" if is_half_precision else None)


def _convert_object_array(name: str, array: Array) -> Array:
    # `astype` would parse a string such as "1".
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"{name} must contain real numbers, not strings: encode the text first")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must contain real numbers, with none missing: {error}") from None


def try_as_ndarray(value: Any) -> Array | None:
    """Return `value` as a float or int64 array if that is cheap, or None. Values are unchecked."""
    if type(value) is np.ndarray:
        array = value
    elif type(value) in (list, tuple) and len(value) <= _MAX_FAST_PATH_LIST_LENGTH:
        try:
            array = np.array(value)
        except TypeError, ValueError, RuntimeError:
            return None
        if array.ndim > 1 and has_masked_rows(value):
            return None
    else:
        return None
    if array.dtype in _FAST_PATH_DTYPES:
        return array
    if array.dtype.kind in _INTEGRAL_KINDS and array.size <= _CHUNK_ELEMENTS:
        return array.astype(float)
    return None


def has_masked_rows(value: Any) -> bool:
    """Return whether `value` is a list or tuple with masked arrays, whose masks NumPy discards."""
    return isinstance(value, list | tuple) and np.ma.MaskedArray in map(type, value)


def to_supported_dtype(array: Array) -> Array:
    """Cast a host `array` to a dtype that every backend accepts. Device arrays are unchanged."""
    if get_namespace(array) is not np:
        return array
    return array.astype(_get_nearest_supported_dtype(array.dtype), copy=False)


def has_no_rows(value: Any) -> bool:
    """Return whether `value` is an array, a table or a collection of length 0."""
    if hasattr(value, "shape"):
        return tuple(value.shape[:1]) == (0,)
    return isinstance(value, Sized) and len(value) == 0


def is_supported_dtype(dtype: Any) -> bool:
    """Return whether every backend accepts the numeric NumPy `dtype` without conversion."""
    return _get_nearest_supported_dtype(dtype) == dtype


def _get_nearest_supported_dtype(dtype: Any) -> Any:
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype.newbyteorder("=")


def is_large_matrix(value: Any) -> bool:
    """Return whether `value` is an unmasked, real-valued host matrix that is too large to copy."""
    is_large_array = is_large(value) and not isinstance(value, np.ma.MaskedArray)
    return is_large_array and value.ndim == 2 and value.dtype.kind in _REAL_KINDS


def to_ndarray(name: str, value: Any) -> Array:
    """Return `value` as a NumPy array of any dtype. Reject sparse, masked and ragged input."""
    if is_sparse(value):
        raise ValueError(f"{name} is sparse, but a dense array is required: pass {name}.toarray()")
    parts = value if has_masked_rows(value) else [value]
    if any(isinstance(part, np.ndarray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{name} has masked (missing) values: fill them or drop their rows")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be converted to a rectangular array: {error}") from None


def get_namespace(array: Array) -> Namespace:
    """Return the array API namespace of `array`, which is NumPy itself for a host array."""
    return np if isinstance(array, np.ndarray | LazyRows) else array_namespace(array)


def iter_row_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Yield cache-sized chunks of the rows of `array`, each as (first row index, chunk)."""
    row_count = array.shape[0]
    if get_namespace(array) is np:
        column_count = array.shape[1] if array.ndim > 1 else 1
        rows_per_chunk = max(1, _CHUNK_ELEMENTS // column_count)
    else:
        rows_per_chunk = row_count  # Reading each chunk's result would synchronize the device.
    for start in range(0, row_count, rows_per_chunk):
        stop = min(start + rows_per_chunk, row_count)
        yield start, array[start:stop, ...]


def check_finite(name: str, array: Array, dtype: str, first_row: int = 0) -> None:
    """Raise a ValueError unless every element of `array` is finite after a cast to `dtype`.

    The message gives the first invalid element's index, with `first_row` added to its row.
    """
    if isinstance(array, SparseRows):
        _check_sparse_finite(name, array.matrix, dtype)
        return
    xp = get_namespace(array)
    # On the host, `dtype.kind` and the `all` method are faster than the array API functions.
    is_floating = array.dtype.kind == "f" if xp is np else xp.isdtype(array.dtype, "real floating")
    if not is_floating:
        return
    limit = min(_MAX_FINITE_VALUES[dtype], float(xp.finfo(array.dtype).max))
    for start, chunk in iter_row_chunks(array):
        is_finite = xp.abs(chunk) <= limit
        if is_finite.all() if xp is np else xp.all(is_finite):
            continue
        index = [int(axis_indices[0]) for axis_indices in xp.nonzero(~is_finite)]
        description = _describe_nonfinite_value(float(chunk[tuple(index)]), dtype)
        index[0] += first_row + start
        raise ValueError(f"{name} contains {description} at {index}")


def _check_sparse_finite(name: str, matrix: Any, dtype: str) -> None:
    is_finite = np.abs(matrix.data) <= np.finfo(dtype).max
    if is_finite.all():
        return
    first_invalid_entry = np.argmin(is_finite)
    row = int(np.searchsorted(matrix.indptr, first_invalid_entry, "right")) - 1
    check_finite(name, matrix[row : row + 1].toarray(), dtype, first_row=row)


def _describe_nonfinite_value(value: float, dtype: str) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "infinity"
    return f"{value:g}, too large for {dtype},"


def check_column_batch(backend: Backend, name: str, value: Any, height: int, dtype: str) -> Array:
    """Return a finite device copy of `value` with shape (height, samples), for `forward`.

    A flat `value` is one sample.
    """
    x = check_numeric_array(backend, name, value)
    if x.ndim < 2:
        x = get_namespace(x).reshape(x, (-1, 1))
    if x.ndim > 2 or x.shape[0] != height or x.shape[1] == 0:
        is_transposed = x.ndim == 2 and x.shape[0] != height and x.shape[1] == height
        hint = "; for samples as rows, use predict" if is_transposed else ""
        raise ValueError(
            f"{name} must have shape ({height}, samples), with at least one sample, "
            f"not {tuple(x.shape)}{hint}"
        )
    return copy_to_device(backend, name, x, dtype)


def check_output_gradient(
    backend: Backend, value: Any, shape: tuple[int, ...], dtype: str
) -> Array:
    """Return a finite device copy of `value`, which is ∂L/∂a for outputs a with `shape`."""
    gradient = check_parameter(backend, "the gradient", value, shape)
    return copy_to_device(backend, "the gradient", gradient, dtype)


def check_parameter(backend: Backend, name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Return `value` as a matrix with `shape`. A single row or column can be given flat."""
    array = check_numeric_array(backend, name, value)
    if array.ndim < 2 and 1 in shape and math.prod(array.shape) == math.prod(shape):
        array = get_namespace(array).reshape(array, shape)
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(array.shape)}")
    return array


def copy_to_device(backend: Backend, name: str, array: Array, dtype: str) -> Array:
    """Check that `array` is finite, and return a device copy that shares no memory with it."""
    xp = get_namespace(array)
    check_finite(name, array, dtype)
    copy = xp.astype(array, getattr(xp, dtype), copy=True)
    return backend.asarray(copy, dtype)


def check_features(backend: Backend, name: str, value: Any, n_in: int) -> Array:
    """Return `value` as a dense array, `LazyRows` or `SparseRows` with shape (samples, n_in).

    Its elements are not checked. To save a pass over the data, callers run `check_finite` only
    after a computation has given a non-finite result.
    """
    X: Array
    if is_sparse(value) and value.ndim == 2 and value.dtype.kind in _REAL_KINDS:
        X = _convert_sparse_matrix(name, value)
    elif isinstance(value, LazyRows | SparseRows):
        X = value
    else:
        X = check_numeric_array(backend, name, value)
    if 0 in X.shape:
        raise ValueError(f"{name} is empty: its shape is {tuple(X.shape)}")
    if X.ndim == 1 and n_in in (1, X.shape[0]):  # One feature, or one sample.
        X = get_namespace(X).reshape(X, (-1, n_in))
    if X.ndim != 2 or X.shape[1] != n_in:
        is_transposed = X.ndim == 2 and X.shape[0] == n_in
        hint = "; samples are rows here, and columns only in forward" if is_transposed else ""
        raise ValueError(f"{name} must have shape (samples, {n_in}), not {tuple(X.shape)}{hint}")
    if X.shape[0] > MAX_ROWS:
        raise ValueError(f"{name} has {X.shape[0]:,} rows, but the limit is {MAX_ROWS:,}")
    return X


def check_codes(name: str, X: Array, level_counts: Mapping[int, int], row_term: str) -> None:
    """Raise unless each column of X in `level_counts` has only integers from 0 to its count − 1.

    `row_term` is what the error message calls a row of X.
    """
    if not level_counts:
        return
    columns = list(level_counts)
    if max(columns) >= X.shape[1]:
        raise ValueError(f"{name} has {X.shape[1]} inputs, so it has no column {max(columns)}")
    if isinstance(X, SparseRows):
        X, columns = X.matrix[:, columns].toarray(), list(range(len(columns)))
    xp = get_namespace(X)
    for start, chunk in iter_row_chunks(X):
        for index, (column, level_count) in zip(columns, level_counts.items()):
            codes = chunk[:, index]
            if not xp.isdtype(codes.dtype, "real floating") or codes.dtype == np.float16:
                codes = xp.astype(codes, xp.float32)
            is_valid = (codes >= 0) & (codes < level_count) & (xp.floor(codes) == codes)
            if not xp.all(is_valid):
                row = int(xp.nonzero(~is_valid)[0][0])
                raise ValueError(
                    f"{row_term} {start + row} of {name} has the code {float(codes[row]):.17g} in "
                    f"column {column}, but its Embedding takes only integers in the range 0 to "
                    f"{level_count - 1}"
                )


def _convert_sparse_matrix(name: str, matrix: Any) -> SparseRows:
    check_sparse_structure(name, matrix)
    rows = SparseRows(matrix.tocsr())
    if rows.matrix is not matrix:
        # The first check covers only compressed formats, but any can have out-of-range indices.
        check_sparse_structure(name, rows.matrix)
    if matrix.dtype.kind != "f" and not rows.matrix.has_canonical_format:
        return rows.astype(np.float64)  # The sum of duplicate integer entries could overflow.
    return rows


def check_targets(
    backend: Backend, name: str, value: Any, shape: tuple[int, int], f: Activation, loss: Loss
) -> Array:
    """Return the targets `value`, as class labels with shape (samples,) or an array with `shape`.

    `shape` is (samples, n_out). The output activation `f` must be a softmax for class labels, and
    `loss` determines the valid range of other targets.
    """
    y = check_numeric_array(backend, name, value)
    xp = get_namespace(y)
    row_count, n_out = shape
    if y.ndim == 1 and row_count == 1 and y.shape[0] == n_out:  # The targets of one sample.
        y = xp.reshape(y, shape)
    if y.ndim not in (1, 2) or y.shape[0] != row_count:
        raise ValueError(
            f"{name} must have a row for each of {row_count} samples, "
            f"but its shape is {tuple(y.shape)}"
        )
    is_single_column = y.ndim == 1 or y.shape[1] == 1
    is_softmax = isinstance(f, Softmax)
    if is_single_column and is_softmax:
        labels = xp.reshape(y, (row_count,))
        _check_class_labels(xp, name, labels, n_out)
        return labels
    if is_single_column:
        y = xp.reshape(y, (row_count, 1))
    if y.shape[1] != n_out and not (is_single_column and get_quantile_levels(loss)):
        hint = "; class labels require a softmax output" if is_single_column else ""
        raise ValueError(
            f"{name} must have shape {shape} like the outputs, not {tuple(y.shape)}{hint}"
        )
    if isinstance(loss, CrossEntropy):
        _check_probability_range(xp, name, y)
        if is_softmax:
            _check_rows_sum_to_one(xp, name, y)
    if isinstance(loss, LogLinkLoss):
        minimum, _ = _compute_range(xp, name, y)
        loss.check_minimum_target(name, minimum)
    return y


def _compute_range(xp: Namespace, name: str, array: Array) -> tuple[float, float]:
    """Return lower and upper bounds of `array`. Raise a ValueError if it is not finite."""
    if xp.isdtype(array.dtype, "bool"):
        return 0, 1
    minimum = float(xp.min(array))
    maximum = float(xp.max(array))
    if not math.isfinite(minimum + maximum):
        check_finite(name, array, "float64")
    return minimum, maximum


def _check_class_labels(xp: Namespace, name: str, labels: Array, class_count: int) -> None:
    minimum, maximum = _compute_range(xp, name, labels)
    if minimum < 0 or maximum >= class_count:
        invalid_label = minimum if minimum < 0 else maximum
        raise ValueError(
            f"{name} has the label {invalid_label:g}, out of range: "
            f"the labels for {class_count} outputs are 0 to {class_count - 1}"
        )
    if not xp.isdtype(labels.dtype, "real floating"):
        return
    for _, chunk in iter_row_chunks(labels):
        if xp.any(chunk != xp.floor(chunk)):
            raise ValueError(f"{name} must contain integer labels, or rows of probabilities")


def _check_probability_range(xp: Namespace, name: str, y: Array) -> None:
    minimum, maximum = _compute_range(xp, name, y)
    if minimum < 0 or maximum > 1:
        raise ValueError(
            f"cross_entropy requires {name} in the range 0 to 1, not {minimum:g} to {maximum:g}"
        )


def _check_rows_sum_to_one(xp: Namespace, name: str, y: Array) -> None:
    for _, chunk in iter_row_chunks(y):
        row_sums = xp.sum(xp.astype(chunk, xp.float32), axis=1)
        if xp.any(xp.abs(row_sums - 1) > _PROBABILITY_SUM_TOLERANCE):
            raise ValueError(
                f"each row of {name} must sum to 1 for a softmax output; "
                "for several labels per sample, use a sigmoid output"
            )


class NormalizedWeights(NamedTuple):
    """Validated host weights that must not be rescaled: they were normalized over more rows."""

    weights: Array


def normalize_sample_weights(backend: Backend, name: str, value: Any, n: int, dtype: str) -> Array:
    """Return the weights `value` of `n` samples with shape (n,), scaled to a mean of 1.

    The mean is over all rows, so that a weight has the same effect at any batch size.
    """
    if isinstance(value, NormalizedWeights):
        return value.weights.astype(dtype)
    weights = check_numeric_array(backend, name, value)
    xp = get_namespace(weights)
    if tuple(weights.shape) not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} must have one weight for each of {n} samples, "
            f"but its shape is {tuple(weights.shape)}"
        )
    result_dtype = getattr(xp, dtype)
    if not xp.isdtype(weights.dtype, "real floating"):
        weights = xp.astype(weights, result_dtype)
    weights = xp.reshape(weights, (n,))
    minimum, maximum = _compute_range(xp, name, weights)
    if minimum < 0:
        raise ValueError(f"{name} has negative weights: its minimum is {minimum:g}")
    if maximum == 0:
        raise ValueError(f"{name} is all zero")
    # Dividing by the maximum first prevents overflow in the cast and in the mean.
    chunks = (chunk / maximum for _, chunk in iter_row_chunks(weights))
    weights = xp.concat([xp.astype(chunk, result_dtype) for chunk in chunks])
    weights /= xp.mean(weights)
    return weights
