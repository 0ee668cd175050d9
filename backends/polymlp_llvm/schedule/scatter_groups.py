"""Divides the rows of a scatter-add's result into groups, whose sums fit in the cache.

Only one chunk adds to a group, in the order of the terms. The result therefore does not depend on
the number of threads, and the sums for a large table are never in memory all at once.
"""

import math

from polymlp.trace.graph import resolve_shape
from polymlp.trace.memory_planning import round_up
from polymlp_llvm.schedule.arithmetic import ceil_divide
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, ScatterGroups
from polymlp_llvm.schedule.config import ScheduleConfig
from polymlp_llvm.schedule.tables import list_packed_arrays


def choose_scatter_groups(
    task: ComputeTask, config: ScheduleConfig, scatter_index: int
) -> ScatterGroups | None:
    """Return the groups of the step's scatter-add number `scatter_index`; None for other tasks."""
    node, tiling = task.kernel.scatter, task.tiling
    if node is None:
        return None
    axis, index_loops = node.indexed_loop, node.operands[1].loops
    extents = resolve_shape(node.shape, config.block_size)
    # The loops along which the indices vary enclose the loop over groups.
    shape = [1 if loop in index_loops else extent for loop, extent in enumerate(extents)]
    is_sparse_update = task.kernel.is_sparse_update(config.padded_batch_size)
    if is_sparse_update:
        group_count = config.partition_count  # It accesses only a few of the accumulators.
    else:
        size = math.prod(shape)
        group_count = ceil_divide(size * config.itemsize, config.tuning.scatter_group_bytes)
        if size > config.lanes * config.padded_batch_size:  # Another pass then costs little.
            group_count = round_up(group_count, config.partition_count)
    shape[axis] = round_up(ceil_divide(extents[axis], group_count), config.lanes)
    contiguous_axis = len(shape) - 1 if tiling.vector_loop is None else tiling.vector_loop
    row_length = shape[contiguous_axis]
    shape[contiguous_axis] = round_up(row_length, config.get_row_lanes(row_length))
    has_packed_rows = bool(list_packed_arrays(task.kernel, config)) and not is_sparse_update
    accumulators = Buffer(node, contiguous_axis, shape, has_packed_rows=has_packed_rows)
    return ScatterGroups(shape[axis], accumulators, scatter_index)
