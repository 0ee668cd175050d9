"""Splits each partition into chunks, which a fast core can steal from a slow one.

Cores differ in speed by design, or because they share hardware with other work. Chunks are fixed
at compile time, so results do not depend on which thread runs which chunk.
"""

from polymlp_llvm.schedule.arithmetic import ceil_divide, count_elements
from polymlp_llvm.schedule.buffers import ComputeTask, Task
from polymlp_llvm.schedule.config import ScheduleConfig


def limit_block_size(
    max_block_size: int, partition_size: int, config: ScheduleConfig, step_cycles: float
) -> int:
    """Lower `max_block_size` so that `partition_size` samples give enough blocks to steal.

    `config.block_size` is still the size of the whole batch.
    """
    tuning = config.tuning
    block_size = ceil_divide(partition_size, tuning.target_partition_chunks)
    block_cycles = block_size * step_cycles / config.block_size
    if block_size < tuning.short_block_samples or block_cycles < tuning.min_short_block_cycles:
        return max_block_size
    # bfloat16 needs long matmuls, and narrow tiles already reread the weights too often.
    if config.uses_bfloat16 or config.has_few_registers:
        return max_block_size
    return min(max_block_size, block_size)


def count_sample_chunks(config: ScheduleConfig, step_cycles: float) -> int:
    """Return the chunks per partition for per-sample tasks. Each replicates the partial sums."""
    tuning = config.tuning
    max_total_chunks = config.block_count
    sum_size = sum(count_elements(node.shape) for node in config.partial_sums)
    if sum_size:
        max_replicas = tuning.max_partial_sum_bytes // (sum_size * config.itemsize)
        max_total_chunks = min(max_total_chunks, tuning.max_partial_sum_replicas, max_replicas)
    replica_cycles = tuning.min_cycles_per_partial_sum_vector * sum_size / config.lanes
    min_cycles = max(tuning.min_chunk_cycles, replica_cycles)
    max_count = max_total_chunks // config.partition_count
    return _count_chunks(config, step_cycles, min_cycles, max_count)


def count_phase_chunks(phase: list[Task], config: ScheduleConfig) -> int:
    """Return the chunks per partition. Per-sample tasks use only the first `config.chunk_count`."""
    if config.is_tensor_parallel:
        return 1  # A slice of W must stay in one core's cache.
    tuning = config.tuning
    batch_tasks = [task for task in phase if not task.per_sample]
    cycles = sum(task.tiling.cycles for task in batch_tasks if isinstance(task, ComputeTask))
    count = _count_chunks(config, cycles, tuning.min_chunk_cycles, tuning.max_partition_chunks)
    return count if len(batch_tasks) == len(phase) else max(count, config.chunk_count)


def _count_chunks(config: ScheduleConfig, cycles: float, min_cycles: float, max_count: int) -> int:
    if config.partition_count == 1:
        return 1
    count = int(cycles / config.partition_count / min_cycles)
    return max(1, min(config.tuning.max_partition_chunks, max_count, count))
