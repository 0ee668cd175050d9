"""Code that only moves data: transposes, packing to bfloat16, and copies of rows in and out."""

from typing import NamedTuple

import numpy as np

from polymlp.trace.graph import SAMPLES, resolve_shape
from polymlp_llvm.codegen import bfloat16
from polymlp_llvm.codegen.builder import Function, Module, Value
from polymlp_llvm.codegen.loop_nest import (
    LoopSpec,
    TaskFunction,
    emit_element_address,
    emit_loop_nest,
)
from polymlp_llvm.codegen.operations import emit_finite_check
from polymlp_llvm.schedule.buffers import Buffer, Task
from polymlp_llvm.schedule.plan import ExecutionPlan

# The two buffers, then `sample_count`, `chunk_index` and `first_sample`: see `TaskFunction`.
_COPY_PARAMETERS = "ptr", "ptr", "int64", "int64", "int64"


class Row(NamedTuple):
    address: Value
    dtype: str
    stride_bytes: Value | int


def emit_transpose_function(module: Module, plan: ExecutionPlan, task: Task) -> TaskFunction:
    (source,), (copy,) = task.reads, task.writes
    function, lanes, shape = Function(module), plan.config.lanes, source.node.shape
    source_base, copy_base, sample_count, chunk_index, _ = function.add_parameters(
        *_COPY_PARAMETERS
    )
    swapped_axes = source.contiguous_axis, copy.contiguous_axis
    specs = []
    for axis, extent in enumerate(resolve_shape(shape, plan.config.block_size)):
        step = lanes if axis in swapped_axes else 1
        specs.append(LoopSpec(axis, sample_count if shape[axis] is SAMPLES else extent, step))
    specs.sort(key=lambda spec: -copy.element_strides[spec.loop])
    with emit_loop_nest(plan, task, specs, chunk_index) as indices:
        arguments = [
            emit_element_address(source_base, source, indices),
            function.as_value(source.byte_strides[copy.contiguous_axis]),
            emit_element_address(copy_base, copy, indices),
            function.as_value(copy.byte_strides[source.contiguous_axis]),
        ]
        function.emit_call(_emit_square_transpose(module, source.node.dtype, lanes), arguments)
    return TaskFunction(function.add_to_module(), [source, copy], [])


def _emit_square_transpose(module: Module, dtype: str, lanes: int) -> str:
    """Emit a function that transposes a `lanes` × `lanes` square, and return its name.

    On AVX2, shuffles across the halves of a vector are slow, so the loads exchange the halves.
    Each half of the vectors then holds a smaller square, and both are transposed at once.
    """
    function = Function(module)
    dtype = "int8" if dtype == "bool" else dtype
    source, source_stride, copy, copy_stride = function.add_parameters(*("ptr", "int64") * 2)
    side = lanes // 2 if module.vector_bytes == 32 else lanes
    with function.emit_loop(0, lanes, side) as column:
        first_row = source.offset(column.index * np.dtype(dtype).itemsize)
        rows = [first_row.offset(i * source_stride).load(dtype, side) for i in range(lanes)]
        if side < lanes:
            rows = [low.shuffle(high, range(lanes)) for low, high in zip(rows, rows[side:])]
        for i, row in enumerate(_transpose_registers(rows)):
            copy.offset((column.index + i) * copy_stride).store(row)
    return function.add_to_module()


def _transpose_registers(rows: list[Value]) -> list[Value]:
    """Interleaving row i with row i + side / 2, log₂(side) times, transposes a square."""
    side, lanes = len(rows), rows[0].lanes
    half = side // 2
    low_lanes = [lane for lane in range(lanes) if lane % side < half]
    low_indices = [lane + vector_start for lane in low_lanes for vector_start in (0, lanes)]
    high_indices = [index + half for index in low_indices]

    def interleave_rows(rows: list[Value]) -> list[Value]:
        pairs = zip(rows, rows[half:])
        return [a.shuffle(b, indices) for a, b in pairs for indices in (low_indices, high_indices)]

    if side == 4:  # A loop would run slower. For larger squares, unrolled code compiles slowly.
        return interleave_rows(interleave_rows(rows))
    with rows[0].function.emit_loop(0, half.bit_length(), carried=rows) as loop:
        loop.carried = interleave_rows(loop.carried)
    return loop.carried


def emit_bfloat16_pack_function(module: Module, plan: ExecutionPlan, task: Task) -> TaskFunction:
    """Round to bfloat16 pairs. An odd last element is paired with 0, as padding could be NaN."""
    (source,), (copy,) = task.reads, task.writes
    function, lanes, paired_axis = Function(module), plan.config.lanes, copy.paired_axis or 0
    source_base, copy_base, sample_count, chunk_index, _ = function.add_parameters(
        *_COPY_PARAMETERS
    )
    extents = [extent if isinstance(extent, int) else sample_count for extent in source.node.shape]
    specs = []
    for axis, extent in enumerate(extents):
        step = lanes if axis == copy.contiguous_axis else 1
        specs.append(LoopSpec(axis, extent, 2 * step if axis == paired_axis else step))
    specs.sort(key=lambda spec: -copy.element_strides[spec.loop])
    with emit_loop_nest(plan, task, specs, chunk_index) as indices:
        source_address = emit_element_address(source_base, source, indices)
        copy_address = emit_element_address(copy_base, copy, indices)
        remaining_count = function.as_value(extents[paired_axis]) - indices[paired_axis]
        if paired_axis == copy.contiguous_axis:
            halves = []
            for start in (0, lanes):
                mask = function.emit_prefix_mask(remaining_count - start, lanes)
                values = source_address.offset(4 * start).load("float32", lanes)
                halves.append(mask.select(values, 0))
            copy_address.store(bfloat16.round_and_concatenate(*halves))
        else:
            even = source_address.load("float32", lanes)
            odd = source_address.offset(source.byte_strides[paired_axis]).load("float32", lanes)
            odd = (remaining_count > 1).select(odd, 0)
            copy_address.store(bfloat16.round_and_interleave(even, odd))
    return TaskFunction(function.add_to_module(), [source, copy], [])


def emit_row_copy(
    source: Row, destination: Row, length: int, lanes: int, nonfinite_flag: Value | None = None
) -> None:
    """Copy and cast exactly `length` elements, up to `lanes` at a time."""
    function = source.address.function

    def emit_vector_copy(start: Value, count: int) -> None:
        values = source.address.offset(start * source.stride_bytes).load(source.dtype, count)
        values = values.cast(destination.dtype)
        destination.address.offset(start * destination.stride_bytes).store(values)
        emit_finite_check(nonfinite_flag, [values])

    copied_count = length - length % lanes
    if copied_count:
        with function.emit_loop(0, copied_count, lanes) as loop:
            emit_vector_copy(loop.index, lanes)
    # The remainder takes vectors of decreasing powers of two.
    for bit in reversed(range(lanes.bit_length())):
        count = 1 << bit
        if (length - copied_count) & count:
            emit_vector_copy(function.as_value(copied_count), count)
            copied_count += count


def emit_first_column(input_buffer: Buffer, partition: Value, partition_count: int) -> Value:
    """Return the first column that `partition` gathers. Its columns are centered on its slice."""
    width, gathered_count = input_buffer.elements_per_sample, input_buffer.gathered_column_count
    center = (2 * partition + 1) * width // (2 * partition_count)
    return (center - gathered_count // 2).clamp_min(0).clamp_max(width - gathered_count)


def emit_row_address(data: Value, row_stride: Value, order: Value, position: Value) -> Value:
    """Return the address of row `order[position]`, or of row `position` if `order` is null."""
    is_shuffled = order.convert("ptrtoint", "int64").not_equal(0)
    # To avoid a branch, a null `order` loads from the stack, and the result is discarded.
    index_address = is_shuffled.select(order.offset(position * 4), data.function.allocate_stack(4))
    shuffled_index = index_address.load("int32").cast("int64")
    return data.offset(is_shuffled.select(shuffled_index, position) * row_stride)
