"""The thresholds and cost-model constants of the LLVM backend.

A name ends with its unit. A `_ratio` or `_factor` has no unit. Cycles are estimates of the cost
model, not measurements. The values affect speed, and results only through the order of summation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any


# Part of the program cache's key on every call, so it is hashed by identity and not by field.
@dataclass(frozen=True, eq=False)
class TuningConfig:
    # Hardware assumptions.
    l1_bytes: int = 24 * 1024  # The part of the cache that a kernel can rely on; likewise for L2.
    l2_bytes: int = 400 * 1024
    l1_ways: int = 8
    cycles_per_second: float = 3e9
    max_few_registers: int = 16  # x86 without AVX-512, where tiles are small and masks are slow.

    # Cost model of a kernel.
    beam_width_states: int = 48
    add_latency_cycles: float = 4  # Two additions can start per cycle.
    simple_operation_cycles: float = 0.5
    divide_cycles: float = 5.0
    sqrt_cycles: float = 7.0
    transcendental_cycles: float = 12.0
    task_overhead_cycles: float = 10
    tile_overhead_cycles: float = 8
    operand_load_cycles: float = 0.1  # Breaks ties in favor of tiles with less cache traffic.
    l2_line_cycles: float = 2
    cached_broadcast_cycles: float = 0.65  # The operand fits in L2.
    uncached_broadcast_cycles: float = 1.0
    shared_line_write_cycles: float = 40  # To write a line that another core has read.
    hardware_prefetch_lines: int = 12  # Read by the CPU past the end of a slice.
    barrier_cycles: float = 2000
    host_transpose_cycles_per_element: float = 0.1  # Amortized over the steps of a call.
    data_parallel_transpose_factor: float = 4
    tensor_parallel_transpose_factor: float = 16
    bfloat16_dot_product_factor: float = 1.4  # For a matmul vectorized along its reduction.
    strided_matmul_factor: float = 1.2  # If each term reads a new cache line of an operand.
    min_strided_terms: int = 192  # That factor applies from this reduction length
    min_strided_side_elements: int = 32  # and this height and width of the result.
    max_reduction_tile_registers: int = 12  # For reductions other than matmuls.
    max_long_epilogue_registers: int = 12  # Lets a tile's reduction overlap the last epilogue.
    max_unrolled_sample_vectors: int = 4
    indexing_cycles: float = 2  # To move one vector or scalar in a take or a concatenation.
    scatter_term_cycles: float = 4  # To add one vector or scalar, and to take it beforehand.

    # Partitions.
    min_partition_cycles: float = 20_000  # Per step, to amortize moving data between cores.
    read_only_partition_ratio: float = 1 / 3  # Of that minimum, if no weights are updated.
    tensor_parallel_weight_ratio: float = 4  # Of weights to activations that cross cores.
    local_activation_cost_ratio: float = 1 / 4  # Relative to an activation that crosses cores.
    min_slice_elements: int = 256
    min_slice_vectors: int = 2
    min_cached_weights_sample_vectors: float = 0.6  # Per partition, for data-parallel inference
    min_uncached_weights_sample_vectors: float = 4  # with weights that fit in L2, or do not.

    # Blocks.
    min_block_samples: int = 8
    short_block_samples: int = 32
    wide_layer_block_samples: int = 96
    max_block_samples: int = 256
    narrow_layer_block_samples: tuple[tuple[int, int], ...] = ((64, 64), (256, 128))
    """Pairs of a maximum layer width and the block size that keeps such layers in L1."""
    block_overhead_samples: int = 4
    block_array_bytes: int = 2**18  # Of a block's widest array; a few of them should fit in L2.
    weights_per_block_element: int = 3  # With fewer, a longer block evicts more than it saves.
    tile_block_vectors: int = 2  # The block size that equals the width of one narrow tile.
    min_tile_block_row_bytes: int = 512  # For shorter rows, such blocks cost more than they save.
    min_tile_block_partition_vectors: int = 8
    block_multiple_samples: int = 16  # Blocks of a short batch shrink to a multiple of this.
    partial_sum_size_ratio: float = 0.4  # The maximum size of the sum relative to its operands.
    narrow_tile_partial_sum_size_ratio: float = 0.8
    max_narrow_tile_partial_sum_partitions: int = 2

    # Chunks.
    max_partition_chunks: int = 16
    target_partition_chunks: int = 4  # Fewer rarely balance the load.
    min_chunk_cycles: float = 15_000
    min_short_block_cycles: float = 100_000
    min_cycles_per_partial_sum_vector: float = 50
    max_partial_sum_replicas: int = 64  # Over all partitions, as is the next.
    max_partial_sum_bytes: int = 2**23

    # Buffers.
    cache_aliasing_lines: int = 8  # Rows with such a stride use an eighth of the L1 sets.
    false_sharing_padding_lines: int = 65  # Each core prefetches past the end of its own memory.
    min_bfloat16_extent_elements: int = 32
    scatter_group_bytes: int = 2**17  # Of the accumulators for one pass over a scatter's indices.
    min_panel_column_tiles: int = 16
    min_panel_terms: int = 48
    min_panel_operand_bytes: int = 400 * 1024 // 3

    # Loops.
    max_short_matmul_terms: int = 128
    unroll_terms: int = 4
    min_unrolled_iterations: int = 4
    min_unrolled_kernel_cycles: float = 200_000  # To amortize the longer compilation.
    min_long_reduction_terms: int = 32  # From here a reduction takes far longer than its epilogue.
    max_unrolled_epilogue_operations: int = 100  # Over a whole tile.

    # Prefetching.
    stream_prefetch_bytes: int = 2048  # The distance for a kernel that reads memory in order.
    min_tile_prefetch_lines: int = 2
    sparse_prefetch_nonzeros: int = 8
    min_zero_copy_prefetch_rows: int = 64  # Per partition; with fewer, no next block is likely.
    min_segmented_row_lines: int = 8  # A shorter row is prefetched whole.
    max_burst_prefetch_lines: int = 128  # More at once would stall the core.
    max_tile_prefetch_segments: int = 4
    target_prefetching_tile_ratio: float = 0.85

    # Running a program.
    max_call_cycles: float = 2e8  # Per thread. Python handles Ctrl-C between native calls.
    min_thread_cycles: float = 5e5  # Per call, to amortize moving the state to a thread's cache.
    max_sparse_index_lists: int = 2**21  # Built for one native call.

    # Replicas.
    replica_jobs_per_thread: int = 8  # So that the threads finish at nearly the same time.
    min_thread_shuffled_rows: int = 2**17
    min_threaded_replica_elements: int = 2**27
    """State elements times rows. A shorter call does not repay compiling for several threads."""

    # Compiled calls.
    max_serial_call_bytes: float = 1e6  # Bytes of weights times rows.
    weight_read_cost_rows: int = 4  # Reading the weights takes as long as this many rows.
    max_call_multiplications: float = 1e9  # Beyond, copying weights into the best layout is faster.
    max_call_rows: int = 2**14
    multiplications_per_copied_element: int = 100  # The batched path copies an embedding's table.
    call_batch_rows: int = 64  # The maximum per thread.
    max_dot_product_call_rows: int = 8
    small_call_batch_rows: int = 16
    max_small_call_rows: int = 112

    # Worker threads.
    yield_interval_spins: int = 128
    max_idle_spins: int = 2**15  # About 1 ms of polling before an idle worker sleeps.
    final_spins: int = 128  # After a worker deregisters, for a job published during that race.
    max_busy_cycles: int = 3 * 10**8  # A worker then returns to Python, so fork and exit proceed.
    min_wake_cycles: float = 5e5
    burst_interval_seconds: float = 1e-3  # Calls this close together predict more calls.

    # Online choice between serial and parallel execution.
    clear_speedup_time_ratio: float = 0.8  # Of parallel to serial time; below it, never retry.
    min_reliable_estimate_seconds: float = 1e-4
    parallel_warmup_calls: tuple[int, ...] = (1, 2, 3, 5)
    """Call numbers that always use threads: two run on cold memory, one may meet a load spike."""
    retry_interval_calls: int = 10
    max_timing_growth_factor: float = 1.25  # Limits the effect of one slow call.

    # Buffer pool.
    max_pool_bytes: int = 2**30
    max_pool_memory_ratio: float = 1 / 8  # Of the host's or the container's memory.
    pool_retention_ratio: float = 1 / 4  # Of the pool's capacity, after a request misses.
    max_pool_buffers: int = 16
    max_pool_oversize_factor: float = 1.25
    max_malloc_bytes: int = 2**18  # malloc reuses allocations up to this size by itself.
    copy_block_bytes: int = 2**20
    min_copy_block_rows: int = 16


_active_tuning = TuningConfig()


def get_tuning() -> TuningConfig:
    return _active_tuning


@contextmanager
def override_tuning(**changes: Any) -> Iterator[None]:
    """Replace fields of the configuration, in all threads, for the duration of a `with` block.

    Tests use this to force a code path. Overrides nest. A compiled call keeps the configuration
    that it was created with, so create the model inside the block.
    """
    global _active_tuning
    previous_tuning = _active_tuning
    _active_tuning = replace(previous_tuning, **changes)
    try:
        yield
    finally:
        _active_tuning = previous_tuning
