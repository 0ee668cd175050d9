"""Thresholds and cost-model constants of the CuPy backend."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class TuningConfig:
    """Performance parameters. The cost model has not been calibrated on hardware.

    Tests and benchmarks select a code path by passing a modified configuration:
    `get_backend("cupy", tuning=TuningConfig(cublas_min_multiply_adds=200))`.
    The fields are not public API. "SM" stands for streaming multiprocessor.
    """

    # Assignment of matmuls to cuBLAS. The weight count is the product of the two fixed extents.
    cublas_min_weight_elements: int = 2**14
    cublas_min_multiply_adds: int = 2**26
    """A matmul uses cuBLAS if it reaches both minimums, the second on a batch of all replicas."""
    cublas_forced_weight_elements: int = 2**18
    """From this size, a per-sample matmul always uses cuBLAS: each block would read all weights."""

    # Reductions over the batch.
    max_unsplit_reduction_samples: int = 2048
    """A longer reduction is split into chunks, which run in separate blocks."""
    min_reduction_chunk_samples: int = 512
    max_reduction_chunk_count: int = 128
    max_scatter_threads: int = 2**15
    """Each thread of a scatter-add reads all the indices, and adds the terms of its own rows."""

    # Thread blocks and memory layout.
    threads_per_block: int = 256
    max_samples_per_block: int = 64
    min_blocks_per_sm: int = 2
    """Limits the shared memory of a block, so that this number of blocks fits on an SM."""
    buffer_alignment_bytes: int = 256
    shared_row_padding_elements: int = 4
    """Added to each row in shared memory, so that consecutive rows start in different banks."""

    # Limits of the generated code.
    max_thread_tile_side_elements: int = 8
    """A power of 2. Buffer axes are padded to a multiple of it."""
    max_thread_tile_elements: int = 32
    max_preloaded_tile_elements: int = 16
    """Up to this tile size, the epilogue's operands are loaded before the reduction."""
    max_unrolled_iterations: int = 8
    max_loads_in_flight: int = 16
    """Per thread. A reduction loop is unrolled until it has this number of loads."""
    max_row_copy_elements_per_thread: int = 8
    """Per iteration of a gather or scatter loop."""
    state_copy_elements_per_thread: int = 8

    # Cost model for tilings.
    global_latency_cycles: int = 300
    shared_latency_cycles: int = 30
    shuffle_latency_cycles: int = 25
    tile_overhead_cycles: int = 150
    tile_overhead_instructions: int = 30
    loop_overhead_instructions: int = 2
    shuffle_instructions: int = 2
    expensive_op_instructions: int = 12
    """For a division, a square root or a transcendental function. Other operations count as 1."""
    issued_instructions_per_cycle: int = 4
    l2_elements_per_cycle: int = 10
    resident_blocks_per_sm: int = 3
    """The number of blocks whose latencies can overlap on one SM."""
    strided_global_load_factor: float = 1.5
    """Multiplies the L1 cycles of a global access if adjacent lanes use different rows."""
    launch_contention_factor: int = 2
    """Multiplies a task's block count, because other tasks run in the same launch."""

    # The resident kernel.
    allows_resident_kernel: bool = True
    launch_overhead_iterations: int = 2**19
    """The multiply-adds that one block completes in the time of a step's launches, about 5 µs."""
    resident_efficiency_ratio: int = 3
    """The throughput of an SM with weights in shared memory, relative to global memory."""
    max_prefetched_elements_per_thread: int = 16
    """Of one batch input. They stay in registers for most of a step."""

    # Replicas.
    replica_count_base: int = 4
    """A replica's share of the SMs follows the replica count, rounded down to a power of this."""

    # Runtime.
    steps_per_graph: int = 16
    max_cached_graphs: int = 4
    """Per program."""
    stream_count: int = 3
    cublas_workspace_bytes: int = 2**25
    """Per stream."""
    max_direct_upload_bytes: int = 2**20
    """A larger host array is compared with the free memory, and goes through staging buffers."""
    staging_buffer_bytes: int = 2**24
    staging_buffer_count: int = 3
    max_upload_memory_fraction: float = 0.7
    """The fraction of free device memory that one upload may use. The rest is for computation."""


DEFAULT_TUNING = TuningConfig()
