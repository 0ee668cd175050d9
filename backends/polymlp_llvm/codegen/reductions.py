"""The inner loops of a kernel, which keep a tile of accumulators in registers."""

from contextlib import ExitStack

from polymlp.trace.evaluation import TileOffset
from polymlp.trace.graph import SAMPLES, Node, get_initial_value
from polymlp_llvm.codegen import bfloat16, operations, prefetch
from polymlp_llvm.codegen.builder import Cursor, Loop, Value
from polymlp_llvm.codegen.loop_nest import emit_chunk_range, emit_element_address
from polymlp_llvm.codegen.sparse import SparseArguments, emit_nonzero_loop
from polymlp_llvm.codegen.tile_values import TileContext
from polymlp_llvm.schedule.buffers import Panel
from polymlp_llvm.schedule.sparse import get_compressed_loop


def emit_dense_reduction(
    tile: TileContext, node: Node, offsets: list[TileOffset], row_cursors: list[Cursor]
) -> list[Value]:
    """Return the result of the reduction `node` at each of `offsets`.

    The inner loop also prefetches input rows at `row_cursors`.
    """
    saved_pointers = tile.pointers
    if tile.task.panel:
        _emit_panel_packing(tile, tile.task.panel)
    identity = get_initial_value(node)
    initial_value = tile.function.make_constant(identity, node.dtype, tile.config.lanes)
    accumulators = [initial_value] * len(offsets)
    with ExitStack() as stack:
        outer_loops, start, stop = enter_outer_loops(tile, stack, accumulators)
        if outer_loops:
            accumulators = outer_loops[-1].carried
        prefetch.prefetch_epilogue_per_block(tile, offsets)
        if main_step := tile.main_loop_step:
            main_stop = stop - (stop - start) % main_step
            main_range = start, main_stop, main_step
            accumulators = _emit_inner_loop(
                tile, node, offsets, accumulators, main_range, row_cursors, is_main_loop=True
            )
            start = main_stop
            row_cursors = []
        last_range = start, stop, tile.steps[-1]
        accumulators = _emit_inner_loop(tile, node, offsets, accumulators, last_range, row_cursors)
        for loop in outer_loops:
            loop.carried = accumulators
    tile.pointers = saved_pointers
    if tile.vectorizes_output:
        return accumulators
    return operations.reduce_lanes(node.op, accumulators)


def emit_sparse_reduction(
    tile: TileContext, node: Node, offsets: list[TileOffset], arguments: SparseArguments
) -> list[Value]:
    """Return the result of the sparse matmul `node` at each of `offsets`."""
    dense_operand = node.operands[0]
    saved_pointers = tile.pointers
    tile.start_region(1 if tile.vector_loop is None else tile.config.lanes)
    list_index = tile.indices[get_compressed_loop(tile.kernel)]
    zeros = [tile.function.make_constant(0, node.dtype, tile.lanes)] * len(offsets)
    lookahead = tile.tuning.sparse_prefetch_nonzeros
    with emit_nonzero_loop(arguments, list_index, zeros, lookahead) as (loop, nonzero):
        index = nonzero.dense_index
        if tile.block_count > 1:
            _select_block(tile, index // tile.config.block_size)
            index %= tile.config.block_size
        tile.indices[tile.rank] = index
        prefetch_distance = nonzero.lookahead_index - index
        prefetch.prefetch_weight_column(tile, dense_operand, offsets, prefetch_distance)
        factor = nonzero.value.splat(tile.lanes)
        loop.carried = [
            accumulator + tile.emit_value(dense_operand, offset) * factor
            for offset, accumulator in zip(offsets, loop.carried)
        ]
    tile.pointers = saved_pointers
    return loop.carried


def _emit_panel_packing(tile: TileContext, panel: Panel) -> None:
    """Redirect reads of `panel.operand` to the panel, which each column's first tile fills."""
    function, (operand, buffer) = tile.function, panel
    source = tile.buffers[operand]
    vector_loop = operand.loops[buffer.contiguous_axis]
    column, width = tile.indices[vector_loop], tile.steps[vector_loop]
    # The panel's pointer is biased, so that the operand's own indices address it.
    biased_pointer = tile.pointers[buffer].offset(column * -buffer.itemsize)
    pointers = tile.pointers | {buffer: biased_pointer}
    tile.pointers = pointers
    is_new_column = tile.packed_column.load("int64").not_equal(column)
    with function.emit_if(is_new_column), ExitStack() as stack:
        tile.packed_column.store(column)
        _, start, stop = enter_outer_loops(tile, stack, [])
        tile.indices[tile.rank] = stack.enter_context(function.emit_loop(start, stop)).index
        axis_indices = {axis: tile.indices[loop] for axis, loop in enumerate(operand.loops)}
        source_address = emit_element_address(tile.pointers[source], source, axis_indices)
        panel_address = emit_element_address(tile.pointers[buffer], buffer, axis_indices)
        panel_address.store(source_address.load(operand.node.dtype, width))
        source_address.offset(width * buffer.itemsize).prefetch(cache_level=2)  # The next column.
    tile.pointers = pointers
    tile.buffers = tile.buffers | {operand: buffer}


def enter_outer_loops(
    tile: TileContext, stack: ExitStack, accumulators: list[Value]
) -> tuple[list[Loop], Value | int, Value | int]:
    """Enter all reduction loops but the innermost. Return them, and its start and stop."""
    function, config = tile.function, tile.config
    outer_loops: list[Loop] = []

    def enter_loop(start: Value | int, stop: Value | int, step: int) -> Value:
        carried = outer_loops[-1].carried if outer_loops else accumulators
        outer_loops.append(stack.enter_context(function.emit_loop(start, stop, step, carried)))
        return outer_loops[-1].index

    for loop in range(tile.rank, len(tile.extents)):
        start: Value | int = 0
        stop: Value | int = tile.extents[loop]
        step = tile.steps[loop]
        if tile.kernel.loop_extents[loop] is SAMPLES:
            stop = tile.sample_count
            if tile.block_count > 1:
                tile.first_sample = enter_loop(0, tile.sample_count, config.block_size)
                stop = (tile.sample_count - tile.first_sample).clamp_max(config.block_size)
                _select_block(tile, tile.first_sample // config.block_size)
        if loop == tile.task.split_loop:
            start, stop = emit_chunk_range(stop, step, tile.chunk_index, config.partition_count)
            stop = stop.clamp_max(tile.extents[loop])
        if loop < len(tile.extents) - 1:
            tile.indices[loop] = enter_loop(start, stop, step)
            _update_remainder_mask(tile, loop, stop)
    return outer_loops, start, stop


def _select_block(tile: TileContext, block_index: Value) -> None:
    """Advance the pointers of the per-sample buffers to their replicas for `block_index`."""
    strides = {buffer: buffer.replica_stride_bytes for buffer in tile.pointers if buffer.per_sample}
    if tile.task.panel:  # A panel holds the slices of all blocks consecutively.
        panel = tile.task.panel.buffer
        strides[panel] = tile.config.block_size * panel.byte_strides[1 - panel.contiguous_axis]
    tile.pointers = tile.pointers | {
        buffer: tile.pointers[buffer].offset(block_index * stride)
        for buffer, stride in strides.items()
    }


def _update_remainder_mask(tile: TileContext, loop: int, stop: Value | int) -> None:
    if tile.has_remainder(loop):
        remaining_count = tile.function.as_value(stop) - tile.indices[loop]
        tile.remainder_mask = tile.function.emit_prefix_mask(remaining_count, tile.config.lanes)


def _emit_inner_loop(
    tile: TileContext,
    node: Node,
    offsets: list[TileOffset],
    accumulators: list[Value],
    loop_range: tuple[Value | int, Value | int, int],
    row_cursors: list[Cursor],
    is_main_loop: bool = False,
) -> list[Value]:
    """Emit the innermost reduction loop over `(start, stop, step)`, and return the accumulators."""
    function, inner_loop = tile.function, len(tile.extents) - 1
    start, stop, step = loop_range
    if isinstance(start, int) and start == stop:
        return accumulators
    tile.indices[inner_loop] = function.as_value(start)
    streamed_operands = [operand for operand in tile.kernel.loads if inner_loop in operand.loops]
    operand_cursors = [
        (tile.emit_tile_address(operand), tile.get_byte_stride(operand, inner_loop))
        for operand in streamed_operands
    ]
    cursors = [(pointer, stride * step) for pointer, stride in operand_cursors + row_cursors]
    may_be_empty = bool(tile.main_loop_step) and isinstance(stop, Value)
    with function.emit_loop(start, stop, step, accumulators, cursors, may_be_empty) as loop:
        tile.indices[inner_loop] = loop.index
        if not is_main_loop:
            _update_remainder_mask(tile, inner_loop, stop)
        tile.start_region(tile.config.lanes)
        tile.tile_addresses = dict(zip(streamed_operands, loop.cursors))
        for operand in node.operands:
            if tile.kernel.is_contraction and operand in tile.loads:
                prefetch.prefetch_next_tile(tile, operand)
        for row_pointer in loop.cursors[len(streamed_operands) :]:
            row_pointer.prefetch(cache_level=2)
        for term_offset in range(0, step, tile.steps[inner_loop]):
            loop.carried = [
                _emit_accumulation(tile, node, (*offset[:-1], term_offset), accumulator)
                for offset, accumulator in zip(offsets, loop.carried)
            ]
    return loop.carried


def _emit_accumulation(
    tile: TileContext, node: Node, offset: TileOffset, accumulator: Value
) -> Value:
    """Return `accumulator` combined with the term of the reduction `node` at `offset`."""
    values = [tile.emit_value(operand, offset) for operand in node.operands]
    if tile.uses_bfloat16:
        result = bfloat16.accumulate_products(accumulator, *values)
    else:
        term = values[0] * values[1] if node.op.is_contraction else values[0]
        result = operations.accumulate_term(node.op, accumulator, term)
    if tile.remainder_mask is None:
        return result
    return tile.remainder_mask.select(result, accumulator)
