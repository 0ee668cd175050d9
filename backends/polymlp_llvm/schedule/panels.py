"""Chooses the matmuls that pack an operand into a panel, as BLAS libraries do.

All tiles in one column of the result read the same narrow slice of the vector operand. In its
source buffer that slice has one cache line per row, so it spans many pages and maps to few cache
sets. A panel is a contiguous copy of it.
"""

import math

from polymlp.trace.graph import SAMPLES, resolve_shape
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, Panel
from polymlp_llvm.schedule.config import ScheduleConfig


def choose_panel(task: ComputeTask, config: ScheduleConfig) -> Panel | None:
    """Return a panel if `task` is a large matmul in narrow tiles, and otherwise None."""
    tuning, kernel, vector_loop = config.tuning, task.kernel, task.tiling.vector_loop
    if vector_loop is None or not config.has_narrow_tiles(kernel, vector_loop):
        return None
    # Only activations are packed. Weights are rarely in cache, and are prefetched incrementally.
    match [operand for operand in kernel.loads if set(operand.loops) == {vector_loop, 2}]:
        case [operand] if SAMPLES in operand.node.shape:
            if task.buffers[operand].is_partial_sum:
                return None
        case _:
            return None

    extents = list(resolve_shape(kernel.loop_extents, config.block_size))
    if kernel.loop_extents[2] is SAMPLES and not task.per_sample:
        extents[2] *= config.block_count
    tile_width = task.tiling.get_step(vector_loop, config.lanes)
    panel_shape = [tile_width if loop == vector_loop else extents[2] for loop in operand.loops]
    if task.split_loop is not None:
        extents[task.split_loop] //= config.partition_count  # The tests below are per partition.
    width, height, reduction_length = extents[vector_loop], extents[1 - vector_loop], extents[2]
    tile_height = task.tiling.tile_shape[1 - vector_loop]
    amortizes_copy = (
        height >= tuning.min_panel_column_tiles * tile_height
        and reduction_length >= tuning.min_panel_terms
        and width >= 2 * tile_width
    )
    is_large = width * reduction_length * config.itemsize > tuning.min_panel_operand_bytes
    fits_in_l2 = math.prod(panel_shape) * config.itemsize <= tuning.l2_bytes
    if amortizes_copy and is_large and fits_in_l2:
        return Panel(operand, Buffer(operand.node, operand.loops.index(vector_loop), panel_shape))
    return None
