"""The loop over the non-zeros in one row of a CSR matrix, or one column of a CSC matrix."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import resolve_shape
from polymlp_llvm.codegen import numpy_abi
from polymlp_llvm.codegen.builder import Function, Loop, Value
from polymlp_llvm.schedule.sparse import get_compressed_loop

DESCRIPTOR = struct.Struct("3Pq")
"""The `id` of the arrays `indptr` (int64), `indices` (int32) and `data`, then `len(data) - 1`.

The CSC descriptor, if there is one, directly follows the CSR descriptor.
"""


class SparseArguments(NamedTuple):
    descriptor: Value
    indptr_offset: Value
    """The position in `indptr` that corresponds to index 0 of the compressed loop."""
    index_offset: Value
    """The value in `indices` that corresponds to index 0 of the reduction loop."""


class Nonzero(NamedTuple):
    value: Value
    dense_index: Value
    """The index along the reduction axis of the dense operand."""
    lookahead_index: Value
    """The `dense_index` of a later non-zero, for prefetching."""


def add_sparse_parameters(function: Function) -> SparseArguments:
    return SparseArguments(*function.add_parameters("ptr", "int64", "int64"))


def emit_sparse_arguments(
    kernel: Kernel, descriptor: Value, batch_index: Value, batch_size: int, first_sample: Value
) -> SparseArguments:
    """Return the arguments of `kernel` for batch `batch_index` of those in the CSR `descriptor`."""
    if kernel.per_sample:
        first_row = batch_index * batch_size + first_sample
        return SparseArguments(descriptor, first_row, descriptor.function.as_value(0))
    feature_count = resolve_shape(kernel.shape, 1)[get_compressed_loop(kernel)]
    csc_descriptor = descriptor.offset(DESCRIPTOR.size)
    return SparseArguments(csc_descriptor, batch_index * feature_count, batch_index * batch_size)


@contextmanager
def emit_nonzero_loop(
    arguments: SparseArguments, list_index: Value, accumulators: list[Value], lookahead: int
) -> Iterator[tuple[Loop, Nonzero]]:
    """Loop over the non-zeros of row or column `list_index`, carrying `accumulators`."""
    descriptor, indptr_offset, index_offset = arguments
    dtype = accumulators[0].dtype
    *arrays, last_position = (
        descriptor.offset(8 * field).load(field_type)
        for field, field_type in enumerate(("ptr", "ptr", "ptr", "int64"))
    )
    indptr, indices, data = map(numpy_abi.load_data_pointer, arrays)
    start, stop = (
        indptr.offset((indptr_offset + list_index + end) * 8).load("int64") for end in (0, 1)
    )

    def load_index(position: Value) -> Value:
        return indices.offset(position * 4).load("int32").cast("int64") - index_offset

    function = descriptor.function
    with function.emit_loop(start, stop, carried=accumulators, may_be_empty=True) as loop:
        value = data.offset(loop.index * np.dtype(dtype).itemsize).load(dtype)
        dense_index = load_index(loop.index)
        lookahead_index = load_index((loop.index + lookahead).clamp_max(last_position))
        yield loop, Nonzero(value, dense_index, lookahead_index)
