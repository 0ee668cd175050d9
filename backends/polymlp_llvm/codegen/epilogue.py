"""The elementwise operations and the stores that end a kernel's tile."""

from polymlp.trace.evaluation import TileOffset
from polymlp_llvm.codegen.builder import Value
from polymlp_llvm.codegen.operations import emit_finite_check
from polymlp_llvm.codegen.tile_values import TileContext

_SPILL_SLOT_BYTES = 64  # Holds the widest vector.


def emit_epilogue(tile: TileContext, offsets: list[TileOffset], accumulators: list[Value]) -> None:
    """Emit the elementwise operations and the stores. Without a reduction, that is the kernel."""
    kernel = tile.kernel
    lanes = tile.config.lanes if tile.vectorizes_output else 1
    tile.start_region(accumulators[0].lanes if accumulators else lanes)
    for offset, accumulator in zip(offsets, accumulators):
        tile.cache_value(kernel.fused_nodes[0], offset, accumulator)
    external_results = []
    for offset in offsets:
        # State is updated in place, so all values are computed before the first is stored.
        values = [tile.emit_value(operand, offset) for operand in kernel.stores]
        for operand, value in zip(kernel.stores, values):
            address = tile.emit_address(operand, offset)
            if tile.buffers[operand].is_partial_sum and tile.task.per_sample:
                value += address.load(value.dtype, value.lanes)
            mask = tile.emit_bounds_mask(operand, offset)
            address.store(value, mask)
            if tile.buffers[operand].is_external:
                external_results.append(mask.select(value, 0) if mask else value)
    emit_finite_check(tile.nonfinite_flag, external_results)


def emit_epilogue_loop(
    tile: TileContext, offsets: list[TileOffset], accumulators: list[Value]
) -> None:
    """Spill `accumulators`, and emit the epilogue as a loop over the rows of the tile.

    That is far less code to compile, at the cost of one store and one load per accumulator.
    """
    tile_shape = tile.task.tiling.tile_shape
    dtype, lanes = accumulators[0].dtype, accumulators[0].lanes
    row_count = max(tile_shape)
    row_loop = tile_shape.index(row_count)
    row_step = tile.steps[row_loop] // row_count
    row_offsets = [offset for offset in offsets if offset[row_loop] == 0]
    spill_area = tile.function.allocate_stack(_SPILL_SLOT_BYTES * len(offsets))
    by_row = sorted(zip(offsets, accumulators), key=lambda pair: pair[0][row_loop])
    for slot, (_, accumulator) in enumerate(by_row):
        spill_area.offset(slot * _SPILL_SLOT_BYTES).store(accumulator)
    with tile.function.emit_loop(0, row_count) as row:
        tile.indices = tile.indices | {row_loop: tile.indices[row_loop] + row.index * row_step}
        row_address = spill_area.offset(row.index * (_SPILL_SLOT_BYTES * len(row_offsets)))
        row_accumulators = [
            row_address.offset(slot * _SPILL_SLOT_BYTES).load(dtype, lanes)
            for slot in range(len(row_offsets))
        ]
        emit_epilogue(tile, row_offsets, row_accumulators)
