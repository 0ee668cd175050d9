"""Chooses the input columns that a partition gathers, and the kernels that prefetch input rows."""

from itertools import accumulate, pairwise

from polymlp_llvm.schedule.arithmetic import ceil_divide
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, RowPrefetch, Task
from polymlp_llvm.schedule.config import ScheduleConfig
from polymlp_llvm.target import CACHE_LINE_BYTES


def count_gathered_columns(input_buffer: Buffer, tasks: list[Task], config: ScheduleConfig) -> int:
    """Return the columns to gather per partition: all, unless each reads only its own slice."""
    column_count = input_buffer.elements_per_sample
    steps = []
    for task in tasks:
        if input_buffer not in task.reads:
            continue
        if not isinstance(task, ComputeTask) or task.split_loop is None:
            return column_count
        operands = [operand for operand, buffer in task.buffers.items() if buffer is input_buffer]
        if any(operand.loops[1:] != (task.split_loop,) for operand in operands):
            return column_count
        steps.append(task.tiling.get_step(task.split_loop, config.lanes))
    # A consumer rounds both ends of its slice to its loop step, so each moves by less than a step.
    slice_width = ceil_divide(column_count, config.partition_count)
    return min(column_count, slice_width + 2 * max(steps))


def assign_row_prefetches(
    input_buffer: Buffer, row_bytes: int, phases: list[list[Task]], config: ScheduleConfig
) -> None:
    """Make the kernels of one block prefetch the input rows of the next block.

    Shuffled rows miss the cache. Each kernel prefetches a number of rows in proportion to its
    cycles, which keeps the memory traffic even.
    """
    tuning = config.tuning
    tasks = [task for phase in phases for task in phase]
    if config.block_count > config.partition_count:
        # Between two blocks of a partition, only the per-sample tasks of the gather's phase run.
        (phase,) = (phase for phase in phases if any(input_buffer in t.writes for t in phase))
        tasks = [task for task in phase if task.per_sample]
    compute_tasks = [task for task in tasks if isinstance(task, ComputeTask)]
    elapsed_cycles = [0, *accumulate(task.tiling.cycles for task in compute_tasks)]
    total_cycles = elapsed_cycles[-1] or 1
    boundaries = [round(config.block_size * cycles / total_cycles) for cycles in elapsed_cycles]
    has_long_rows = row_bytes > tuning.min_segmented_row_lines * CACHE_LINE_BYTES
    max_burst_bytes = tuning.max_burst_prefetch_lines * CACHE_LINE_BYTES
    for task, (start, stop) in zip(compute_tasks, pairwise(boundaries)):
        prefetch = RowPrefetch(input_buffer, start, stop - start)
        would_stall = prefetch.row_count * row_bytes > max_burst_bytes
        is_matmul = task.kernel.is_contraction
        can_interleave = has_long_rows and is_matmul and not task.interleaved_prefetch
        if would_stall and can_interleave:
            task.interleaved_prefetch = prefetch
        elif prefetch.row_count:
            task.trailing_prefetches.append(prefetch)
