"""Software prefetching. It affects only speed, never a result."""

from collections.abc import Iterator
from typing import NamedTuple

from polymlp.trace import ops
from polymlp.trace.evaluation import TileOffset, make_element_key
from polymlp.trace.graph import SAMPLES, Operand
from polymlp_llvm.codegen.builder import Cursor, Function, Module, Value
from polymlp_llvm.codegen.data_movement import emit_row_address
from polymlp_llvm.codegen.loop_nest import LoopContext
from polymlp_llvm.codegen.tile_values import TileContext
from polymlp_llvm.schedule.arithmetic import ceil_divide
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import CACHE_LINE_BYTES


class RowSource(NamedTuple):
    """The location of the input rows to prefetch. Positions are indices into `order`."""

    data: Value
    row_stride: Value
    order: Value
    first_position: Value
    max_position: Value

    def emit_address(self, position: Value) -> Value:
        clamped_position = position.clamp_max(self.max_position)
        return emit_row_address(self.data, self.row_stride, self.order, clamped_position)


def add_row_parameters(function: Function) -> RowSource:
    return RowSource(*function.add_parameters("ptr", "int64", "ptr", "int64", "int64"))


def _may_miss_cache(context: LoopContext, operand: Operand) -> bool:
    """Return whether `operand` may be in another core's cache, or is too large for the local L2."""
    buffer, l2_bytes = context.buffers[operand], context.tuning.l2_bytes
    if buffer.is_scratch or buffer.is_external:
        return buffer.size_bytes > l2_bytes
    return context.config.partition_count > 1 or buffer.size_bytes * buffer.replica_count > l2_bytes


def prefetch_epilogue(
    context: LoopContext, offsets: list[TileOffset], has_long_reduction: bool
) -> None:
    """Prefetch the arrays that the epilogue reads or writes, at the start of a tile."""
    if _prefetches_per_block(context):
        return
    for operand in _iter_uncached_epilogue_operands(context):
        distance = _get_prefetch_distance(context, operand, has_long_reduction)
        if distance is not None:
            _prefetch_tile(context, operand, offsets, distance)


def prefetch_epilogue_per_block(tile: TileContext, offsets: list[TileOffset]) -> None:
    """Prefetch the same arrays a few rows per block, where all at once would stall the matmul."""
    if not _prefetches_per_block(tile):
        return
    row_loop = 1 if tile.vector_loop == 0 else 0
    tile_height = tile.steps[row_loop]
    rows_per_block = ceil_divide(tile_height, tile.block_count)
    block_index = tile.first_sample // tile.config.block_size
    first_row = (block_index * rows_per_block).clamp_max(tile_height - rows_per_block)
    row_offsets = [offset for offset in offsets if offset[row_loop] < rows_per_block]
    for operand in _iter_uncached_epilogue_operands(tile):
        distance: Value | int = 0
        if row_loop in operand.loops:
            distance = first_row * tile.get_byte_stride(operand, row_loop)
        _prefetch_tile(tile, operand, row_offsets, distance)


def _prefetches_per_block(context: LoopContext) -> bool:
    has_narrow_tiles = context.config.has_narrow_tiles(context.kernel, context.vector_loop)
    reduces_samples = context.kernel.loop_extents[-1:] == (SAMPLES,)
    return has_narrow_tiles and reduces_samples and context.block_count > 1


def _iter_uncached_epilogue_operands(context: LoopContext) -> Iterator[Operand]:
    for operand in dict.fromkeys((*context.kernel.loads, *context.kernel.stores)):
        is_in_epilogue = all(loop < context.rank for loop in operand.loops)
        is_vectorized = context.vector_loop in operand.loops
        is_overwrite = operand.node.op is ops.NEW_STATE  # It has the address of the old state.
        is_candidate = is_in_epilogue and is_vectorized and not is_overwrite
        if is_candidate and _may_miss_cache(context, operand):
            yield operand


def _prefetch_tile(
    context: LoopContext, operand: Operand, offsets: list[TileOffset], distance_bytes: Value | int
) -> None:
    is_written = context.buffers[operand] in context.task.writes
    distinct_offsets = {make_element_key(operand, offset): offset for offset in offsets}.values()
    for offset in distinct_offsets:
        for address in context.emit_replica_addresses(operand, offset):
            address.offset(distance_bytes).prefetch(cache_level=2, for_write=is_written)


def _get_prefetch_distance(
    context: LoopContext, operand: Operand, has_long_reduction: bool
) -> int | None:
    """Return the bytes ahead of the current tile at which to prefetch `operand`, or None not to."""
    kernel, tuning, inner_loop = context.kernel, context.tuning, context.loop_order[-1]
    if not context.task.per_sample:
        if not kernel.reduction:
            return tuning.stream_prefetch_bytes
        exceeds_l2 = context.buffers[operand].size_bytes > tuning.l2_bytes
        if kernel.is_contraction and inner_loop in operand.loops and exceeds_l2:
            tile_bytes = context.steps[inner_loop] * context.get_byte_stride(operand, inner_loop)
            return max(tuning.min_tile_prefetch_lines * CACHE_LINE_BYTES, tile_bytes)
    # The current tile's own lines arrive while a long matmul runs.
    return 0 if kernel.is_contraction and has_long_reduction else None


def prefetch_next_tile(context: LoopContext, operand: Operand) -> None:
    """Inside the inner loop of a matmul, prefetch the next tile's rows of `operand`."""
    reduction_loop = len(context.extents) - 1
    output_loops = [loop for loop in operand.loops if loop < context.rank]
    is_streamed = reduction_loop in operand.loops and context.vector_loop != reduction_loop
    if not (output_loops and is_streamed and _may_miss_cache(context, operand)):
        return
    buffer = context.buffers[operand]
    row_loop, inner_loop = output_loops[-1], context.loop_order[-1]
    height = context.steps[row_loop]
    term_stride = context.get_byte_stride(operand, reduction_loop)
    address = context.emit_address(operand, (0,) * len(context.extents))
    has_adjacent_rows = operand.loops[buffer.contiguous_axis] == row_loop
    # Tiles that share a slice of the operand divide up the next slice: by line and unrolled term.
    shares_slice = has_adjacent_rows and inner_loop != row_loop
    tile_index = context.indices[inner_loop] // context.steps[inner_loop]
    if shares_slice and context.main_loop_step:
        address = address.offset(tile_index % context.main_loop_step * term_stride)
    if context.vector_loop == row_loop:
        if shares_slice and buffer.size_bytes > context.tuning.l2_bytes:
            vector_count = context.task.tiling.tile_shape[row_loop]
            vector_bytes = height * buffer.itemsize // vector_count
            vector_index = tile_index % vector_count + vector_count
            address.offset(vector_index * vector_bytes).prefetch(cache_level=2)
    elif has_adjacent_rows:
        address.offset(CACHE_LINE_BYTES + height * buffer.itemsize).prefetch(cache_level=2)
    else:
        # The next rows follow these in memory, so a pointer `height` times as fast covers them all.
        next_tile_bytes = height * context.get_byte_stride(operand, row_loop)
        extra_bytes = context.indices[reduction_loop] * ((height - 1) * term_stride)
        address.offset(next_tile_bytes).offset(extra_bytes).prefetch(cache_level=2)


def prefetch_weight_column(
    context: LoopContext, W: Operand, offsets: list[TileOffset], column_distance: Value
) -> None:
    """Prefetch the column `column_distance` ahead. A sparse row reads `W` in no regular pattern."""
    if context.task.per_sample and _may_miss_cache(context, W):
        distance_bytes = column_distance * context.get_byte_stride(W, context.rank)
        for offset in offsets:
            context.emit_address(W, offset).offset(distance_bytes).prefetch()


def emit_row_cursors(context: LoopContext, source: RowSource | None) -> list[Cursor]:
    """Return a cursor for each segment of an input row that the current tile prefetches.

    A cursor's stride is in bytes per term of the reduction.
    """
    task, partition_count = context.task, context.config.partition_count
    row_prefetch = task.interleaved_prefetch
    if not (source and row_prefetch):
        return []
    tile_index = context.function.as_value(0)
    tile_count = 1
    for loop in reversed(context.loop_order):
        slice_count = partition_count if loop == task.split_loop else 1
        trip_count = ceil_divide(context.extents[loop], context.steps[loop] * slice_count)
        tile_index += context.indices[loop] // context.steps[loop] % trip_count * tile_count
        tile_count *= trip_count
    if task.split_loop is None and not task.per_sample:  # Each partition has a range of the tiles.
        tile_count = ceil_divide(tile_count, partition_count)
        tile_index %= tile_count

    segments_per_tile, segments_per_row = _choose_row_segments(
        tile_count, row_prefetch.row_count, context.tuning
    )
    row_bytes = context.plan.get_gathered_row_bytes(row_prefetch.input_buffer)
    segment_bytes = ceil_divide(row_bytes, segments_per_row)
    bytes_per_term = ceil_divide(segment_bytes, context.reduction_length)
    cursors = []
    for tile_segment in range(segments_per_tile):
        segment = tile_index * segments_per_tile + tile_segment
        row = source.emit_address(source.first_position + segment // segments_per_row)
        cursors.append((row.offset(segment % segments_per_row * segment_bytes), bytes_per_term))
    return cursors


def _choose_row_segments(tile_count: int, row_count: int, tuning: TuningConfig) -> tuple[int, int]:
    """Return the segments per tile and per row with which few tiles have nothing to prefetch.

    For 30 tiles and 20 rows, whole rows would leave a third of the tiles idle. The result is
    (2, 3): each tile prefetches two thirds of a row.
    """

    def compute_utilization(segments_per_tile: int) -> float:
        capacity = tile_count * segments_per_tile
        used_count = capacity // row_count * row_count
        return min(tuning.target_prefetching_tile_ratio, used_count / capacity)

    candidates = range(1, tuning.max_tile_prefetch_segments + 1)
    segments_per_tile = max(candidates, key=compute_utilization)
    return segments_per_tile, max(1, tile_count * segments_per_tile // row_count)


def emit_row_prefetch_function(module: Module, row_bytes: int) -> str:
    """Emit `prefetch_rows(*row_source, row_count)`, and return its name."""
    function = Function(module)
    source = add_row_parameters(function)
    row_count = function.add_parameter("int64")
    with function.emit_loop(source.first_position, source.first_position + row_count) as position:
        row = source.emit_address(position.index)
        with function.emit_loop(0, row_bytes, CACHE_LINE_BYTES) as line:
            row.offset(line.index).prefetch(cache_level=2)
        if row_bytes > 8:  # An unaligned row may end in one more cache line.
            row.offset(row_bytes - 1).prefetch(cache_level=2)
    return function.add_to_module()
