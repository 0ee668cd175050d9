"""SciPy's sparse matrices, with the part of the array API that a first layer's input needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.types import Array

# Up to this size, SciPy's setup cost dominates a subtraction, and NumPy is several times faster.
_MAX_NUMPY_SUBTRACTION_ENTRIES = 20_000
_MAX_SPARSE_DENSITY = 1 / 8  # Above this fraction of stored entries, dense products are faster.
_MIN_ACTIVE_WIDTH_EXPONENT = 2  # Active columns are padded to a power of 16, at least 256.
_UNSIGNED_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class SparseRows:
    """A well-formed CSR matrix, or its transpose."""

    matrix: Any
    transposed: bool = False
    ndim = 2
    __array_ufunc__ = None  # Makes NumPy defer `W @ x` to `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:: -1 if self.transposed else 1]

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    @property
    def nbytes(self) -> int:
        """The size of the equivalent dense array."""
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def mT(self) -> SparseRows:
        return SparseRows(self.matrix, not self.transposed)

    def astype(self, dtype: Any, copy: bool = True) -> SparseRows:
        return SparseRows(self.matrix.astype(dtype, copy=copy), self.transposed)

    def __getitem__(self, key: tuple[Any, ...]) -> SparseRows:
        rows = key[0]
        if isinstance(rows, slice) and rows == slice(0, self.shape[0]):
            return self  # SciPy would copy the matrix.
        return SparseRows(self.matrix[rows])

    def __rmatmul__(self, dense: Array) -> Array:
        transpose = self.matrix if self.transposed else self.matrix.T
        return (transpose @ dense.T).T


def exceeds_density_threshold(matrix: Any) -> bool:
    """Return whether `matrix` stores so many entries that dense products are faster."""
    row_count, column_count = matrix.shape
    return matrix.nnz > _MAX_SPARSE_DENSITY * row_count * column_count or column_count == 1


def is_sparse(value: Any) -> bool:
    """Return whether `value` is a SciPy sparse array or matrix, without importing SciPy."""
    return hasattr(type(value), "nnz")  # On an instance, this could be a frame's column.


def check_sparse_structure(name: str, value: Any) -> None:
    """Raise if a compressed matrix has out-of-range indices, which SciPy accepts but crashes on."""
    if not is_sparse(value) or (layout := value.format) not in ("csr", "csc", "bsr"):
        return
    indptr = value.indptr
    indices = value.indices[: indptr.item(-1)]
    index_limit = value.shape[0 if layout == "csc" else -1]
    if layout == "bsr":
        index_limit //= value.blocksize[1]
    # As an unsigned integer, a negative index exceeds the limit too.
    unsigned = indices.view(_UNSIGNED_DTYPES[indices.itemsize])
    is_out_of_range = indices.size and unsigned.item(unsigned.argmax()) >= index_limit
    if len(indptr) == 2:  # For one row, NumPy's calls would be a tenth of a prediction's time.
        is_descending = indptr.item(1) < indptr.item(0)
    else:
        is_descending = np.count_nonzero(indptr[1:] < indptr[:-1]) > 0
    if is_out_of_range or is_descending:
        raise ValueError(f"{name} is a malformed sparse matrix: check its indices and indptr")


def replace_arrays(matrix: Any, **arrays: Array) -> Any:
    """Return a shallow copy of `matrix` with another `data`, `indices` or `indptr`.

    This bypasses SciPy's constructor, which takes longer than a one-row prediction.
    """
    result = object.__new__(type(matrix))
    vars(result).update(vars(matrix), **arrays)
    return result


def subtract_offset(matrix: Any, offset: Array, column_indices: Array) -> Any:
    """Subtract `offset`, shape (columns,), from each row of the canonical CSR `matrix`.

    `column_indices` lists the nonzero entries of `offset` in ascending order.
    """
    if not len(column_indices):
        return matrix
    row_count, matrix_type = matrix.shape[0], type(matrix)
    if matrix.nnz + row_count * len(column_indices) > _MAX_NUMPY_SUBTRACTION_ENTRIES:
        return matrix - matrix_type(np.ones((row_count, 1))) @ matrix_type(offset[None])
    insert_zeros = _insert_explicit_zeros_in_row if row_count == 1 else _insert_explicit_zeros
    data, indices, indptr = insert_zeros(matrix, column_indices)
    data = data - offset.take(indices)
    result = replace_arrays(matrix, data=data, indices=indices, indptr=indptr)
    result.has_sorted_indices = result.has_canonical_format = False
    return result


def _insert_explicit_zeros(matrix: Any, column_indices: Array) -> tuple[Array, Array, Array]:
    """Return the CSR arrays with the implicit zeros of `column_indices` appended to each row."""
    row_count, entry_count = matrix.shape[0], matrix.nnz
    old_indices, row_ends = matrix.indices[:entry_count], matrix.indptr[1:]

    # Find the (row, column) pairs that have no stored entry.
    positions = column_indices.searchsorted(old_indices)
    (stored_entries,) = (column_indices.take(positions, mode="clip") == old_indices).nonzero()
    is_implicit = np.ones((row_count, len(column_indices)), bool)
    is_implicit[row_ends.searchsorted(stored_entries, "right"), positions[stored_entries]] = False
    zero_rows, zero_positions = is_implicit.nonzero()

    zero_entries = row_ends[zero_rows] + np.arange(len(zero_rows))
    is_old = np.ones(entry_count + len(zero_rows), bool)
    is_old[zero_entries] = False
    data = np.zeros(len(is_old), matrix.dtype)
    data[is_old] = matrix.data[:entry_count]
    indices = np.empty(len(is_old), old_indices.dtype)
    indices[is_old] = old_indices
    indices[zero_entries] = column_indices[zero_positions]
    indptr = matrix.indptr + zero_rows.searchsorted(np.arange(row_count + 1))
    return data, indices, indptr.astype(matrix.indptr.dtype)


def _insert_explicit_zeros_in_row(row: Any, column_indices: Array) -> tuple[Array, Array, Array]:
    """As `_insert_explicit_zeros` for one row, which saves a third of a prediction's time."""
    old_indices = row.indices[: row.indptr.item(1)]
    starts = old_indices.searchsorted(column_indices)
    is_implicit = starts == old_indices.searchsorted(column_indices, "right")
    indices = np.concat([old_indices, column_indices[is_implicit]], dtype=old_indices.dtype)
    data = np.zeros(len(indices), row.dtype)
    data[: len(old_indices)] = row.data[: len(old_indices)]
    return data, indices, np.array([0, len(data)], old_indices.dtype)


def select_active_columns(W: Array, X: SparseRows) -> tuple[Array, SparseRows]:
    """Return a column-major `W` and rows with the same product as the arguments.

    If `W` is row-major and `X` has few entries, only the columns that they refer to are copied.
    """
    matrix, entry_count = X.matrix, X.matrix.nnz
    # Padding to a power of 16 lets a few compiled programs serve every entry count.
    exponent = math.ceil(entry_count.bit_length() / 4)
    width = 16 ** max(_MIN_ACTIVE_WIDTH_EXPONENT, exponent)
    if W.flags.f_contiguous or width >= W.shape[1]:
        return np.asfortranarray(W), X
    active_columns = np.zeros((len(W), width), W.dtype, order="F")
    active_columns[:, :entry_count] = W[:, matrix.indices[:entry_count]]
    renumbered = matrix.data[:entry_count], np.arange(entry_count), matrix.indptr
    return active_columns, SparseRows(type(matrix)(renumbered, (X.shape[0], width)))


def densify(array: Array) -> Array:
    """Return `SparseRows` as a dense array, and any other array unchanged."""
    return array.matrix.toarray() if isinstance(array, SparseRows) else array
