"""Builds the CSR and CSC index arrays that sparse matmuls read."""

from typing import Any

import numpy as np

from polymlp.types import Array
from polymlp_llvm.codegen.sparse import DESCRIPTOR
from polymlp_llvm.schedule.arithmetic import ceil_divide


class CompressedIndices:
    """The arrays of the CSR matrix `X`, and also its per-batch CSC arrays if given `batch_size`.

    Machine code receives `descriptor` in place of `X`. It is an empty array with the length of `X`,
    whose data pointer addresses the descriptors. This object must outlive the native call.
    """

    def __init__(self, X: Any, dtype: Any, batch_size: int | None = None) -> None:
        self._arrays: list[Array] = []  # Keeps alive what the descriptors point to.
        matrices = [X, _convert_to_batched_csc(X, batch_size)] if batch_size else [X]
        descriptors = b""
        for matrix in matrices:
            indptr = np.ascontiguousarray(matrix.indptr, np.int64)
            indices = np.ascontiguousarray(matrix.indices, np.int32)
            data = np.ascontiguousarray(_cast_values(matrix.data, dtype))
            self._arrays += indptr, indices, data
            descriptors += DESCRIPTOR.pack(id(indptr), id(indices), id(data), len(data) - 1)
        self.descriptor: Array = np.ndarray((X.shape[0], 0), float, descriptors)


def _cast_values(values: Array, dtype: Any) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):  # The caller reports non-finite values.
        return values.astype(dtype)


def _convert_to_batched_csc(X: Any, batch_size: int) -> Any:
    """Return a block-diagonal CSC matrix in which each batch of `X` has its own columns."""
    row_count, column_count = X.shape
    row_shifts = np.arange(row_count) // batch_size * column_count
    indices = X.indices[: X.nnz] + np.repeat(row_shifts, np.diff(X.indptr))
    shape = row_count, ceil_divide(row_count, batch_size) * column_count
    return type(X)((X.data[: X.nnz], indices, X.indptr), shape).tocsc()
