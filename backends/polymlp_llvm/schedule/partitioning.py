"""Splits a step into one partition per thread, and a batch into blocks.

Writing a cache line that another core has read costs as much as thirty vector multiplications, so
the goal is to move little data between partitions. There are two strategies:

- Data parallel: each partition takes blocks of the batch through the whole network. The weights
  move between cores.
- Tensor parallel: each partition owns a slice of each large W, for its three matmuls and its
  update. The activations move instead, which is cheaper if layers are wide relative to the batch.
"""

import math
from dataclasses import replace

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel, fuse_kernels
from polymlp.trace.graph import SAMPLES, Node, Shape, resolve_shape
from polymlp.trace.memory_planning import round_up
from polymlp_llvm.schedule.arithmetic import ceil_divide, count_elements
from polymlp_llvm.schedule.chunking import count_sample_chunks, limit_block_size
from polymlp_llvm.schedule.config import ScheduleConfig
from polymlp_llvm.schedule.sparse import get_nonzero_count
from polymlp_llvm.schedule.tiling import list_candidate_tilings


def partition_step(
    nodes: list[Node], serial_config: ScheduleConfig, thread_count: int
) -> tuple[list[Kernel], ScheduleConfig]:
    """Return the fused kernels of the graph `nodes`, and the configuration to run them with.

    `serial_config` describes the whole batch as one block on one thread.
    """
    tuning, batch_size = serial_config.tuning, serial_config.block_size
    kernels = _fuse_for_cpu(nodes, partial_sums=set())
    updated_state = [node for node in nodes if node.op is ops.NEW_STATE]
    step_cycles = sum(
        min(tiling.cycles for tiling in list_candidate_tilings(kernel, serial_config))
        for kernel in kernels
    )
    min_cycles = tuning.min_partition_cycles
    if not updated_state:
        min_cycles *= tuning.read_only_partition_ratio
    partition_count = max(1, min(thread_count, int(step_cycles // min_cycles)))
    config = replace(serial_config, partition_count=partition_count)
    weights = updated_state or [node for node in nodes if node.op is ops.STATE]
    # A lookup table and its moments cannot be split as the weights of a matmul are.
    table_shapes = {node.operands[0].node.shape for node in nodes if node.op is ops.TAKE}
    weights = [node for node in weights if node.shape not in table_shapes]
    # Stacked matrices belong to many small networks, whose slices would need many barriers.
    is_stacked = not updated_state and any(len(node.shape) > 2 for node in weights)
    if (
        partition_count > 1
        and not is_stacked
        and not any(map(get_nonzero_count, kernels))
        and _has_wide_layers(weights, batch_size, config)
        and (updated_state or _has_small_batch(weights, config))
    ):
        return _partition_tensor_parallel(nodes, kernels, config)
    return _partition_data_parallel(nodes, kernels, config, step_cycles)


def _fuse_for_cpu(nodes: list[Node], partial_sums: set[Node]) -> list[Kernel]:
    def can_fuse_epilogue(reduction: Node, has_transcendental: bool) -> bool:
        # A polynomial for each register of a matmul's tile would spill, and compile slowly.
        would_spill = has_transcendental and reduction.op.is_contraction
        return reduction not in partial_sums and not would_spill

    return fuse_kernels(nodes, can_fuse_epilogue)


def _partition_data_parallel(
    nodes: list[Node], kernels: list[Kernel], config: ScheduleConfig, step_cycles: float
) -> tuple[list[Kernel], ScheduleConfig]:
    tuning, batch_size = config.tuning, config.block_size
    per_sample_kernels = [kernel for kernel in kernels if kernel.per_sample]
    max_block_size = _get_max_block_size(per_sample_kernels, config)
    active_partitions = max(1, min(config.partition_count, batch_size // tuning.min_block_samples))
    partition_size = ceil_divide(batch_size, active_partitions)
    is_inference = not any(node.op is ops.NEW_STATE for node in nodes)
    if is_inference and _should_use_tile_blocks(kernels, partition_size, config):
        max_block_size = tuning.tile_block_vectors * config.lanes
    elif not is_inference and config.partition_count > 1:
        max_block_size = limit_block_size(max_block_size, partition_size, config, step_cycles)
    block_size = _choose_block_size(partition_size, round_up(max_block_size, config.lanes), config)

    # Narrow tiles read one cache line from each page of a batch, so they gain more from summing
    # per block, unless many partitions would each need a replica of the sum for a few samples.
    amortizes_replicas = (
        config.partition_count <= tuning.max_narrow_tile_partial_sum_partitions
        or batch_size > tuning.max_block_samples
    )
    size_ratio = tuning.partial_sum_size_ratio
    if config.has_few_registers and amortizes_replicas:
        size_ratio = tuning.narrow_tile_partial_sum_size_ratio
    partial_sums = set[Node]()
    if block_size < batch_size:
        partial_sums = _choose_partial_sums(nodes, batch_size, size_ratio)
    if partial_sums:
        kernels = _fuse_for_cpu(nodes, partial_sums)

    block_count = ceil_divide(batch_size, block_size)
    config = replace(
        config, block_size=block_size, block_count=block_count, partial_sums=partial_sums
    )
    return kernels, replace(config, chunk_count=count_sample_chunks(config, step_cycles))


def _choose_block_size(partition_size: int, max_block_size: int, config: ScheduleConfig) -> int:
    """Return the size of equal blocks for `partition_size` samples, with little vector padding."""

    def estimate_cost(block_count: int) -> int:
        padded_size = round_up(ceil_divide(partition_size, block_count), config.lanes)
        return block_count * (padded_size + config.tuning.block_overhead_samples)

    min_block_count = ceil_divide(partition_size, max_block_size)
    block_count = min(range(min_block_count, 2 * min_block_count), key=estimate_cost)
    return ceil_divide(partition_size, block_count)


def _get_max_block_size(kernels: list[Kernel], config: ScheduleConfig) -> int:
    """A block of narrow layers must fit in L1; one of wide layers must amortize reading weights."""
    tuning = config.tuning
    layer_width = max((count_elements(kernel.shape) for kernel in kernels), default=1)
    for max_width, block_size in tuning.narrow_layer_block_samples:
        if layer_width <= max_width:
            return block_size
    weight_count = max(count_elements(kernel.loop_extents) for kernel in kernels)
    amortizing_size = weight_count // (tuning.weights_per_block_element * layer_width)
    amortizing_size = max(tuning.short_block_samples, amortizing_size)
    amortizing_size = min(tuning.wide_layer_block_samples, amortizing_size)
    cached_size = tuning.block_array_bytes // (layer_width * config.itemsize)
    return min(tuning.max_block_samples, max(amortizing_size, cached_size))


def _should_use_tile_blocks(
    kernels: list[Kernel], partition_size: int, config: ScheduleConfig
) -> bool:
    """Return whether inference should use blocks that are one narrow tile wide.

    Narrow tiles read all the weights for each tile of samples anyway, and such blocks leave the
    cache to the weights.
    """
    tuning = config.tuning
    row_bytes = _get_max_feature_extent(kernels) * config.itemsize
    return (
        config.has_few_registers
        and row_bytes > tuning.min_tile_block_row_bytes
        and partition_size >= tuning.min_tile_block_partition_vectors * config.lanes
        and not any(map(get_nonzero_count, kernels))
    )


def _get_max_feature_extent(kernels: list[Kernel]) -> int:
    """Return the extent of the longest loop in `kernels` that is not over samples."""
    shapes = [kernel.shape if kernel.indexing else kernel.loop_extents for kernel in kernels]
    return max(max(resolve_shape(shape, 0), default=0) for shape in shapes)


def _choose_partial_sums(nodes: list[Node], batch_size: int, size_ratio: float) -> set[Node]:
    """Return the sums over samples, such as δ @ xᵀ, smaller than `size_ratio` times their operands.

    Accumulated block by block, they read their operands from the local cache and not from another
    core's. A sum that later per-sample work depends on must be complete, and is excluded.
    """
    partial_sums = set[Node]()
    per_sample_inputs = set[Node]()
    for node in reversed(nodes):
        if node in per_sample_inputs or SAMPLES in node.loop_extents:
            per_sample_inputs.update(operand.node for operand in node.operands)
        is_sum_over_samples = node.op.combiner is ops.ADD and SAMPLES in node.reduced_shape
        if is_sum_over_samples and node not in per_sample_inputs:
            operand_size = sum(
                count_elements(operand.node.shape, batch_size) for operand in node.operands
            )
            # The CSC indices of a sparse input cover whole batches, not blocks.
            is_sparse = node.op is ops.SPARSE_MATMUL
            if count_elements(node.shape) < size_ratio * operand_size and not is_sparse:
                partial_sums.add(node)
    return partial_sums


def _has_wide_layers(weights: list[Node], batch_size: int, config: ScheduleConfig) -> bool:
    """Return whether `weights` far outnumber the activations that would move between slices."""
    tuning = config.tuning
    shapes = [resolve_shape(node.shape, 1) for node in weights if len(node.shape) == 2]
    matrix_shapes = [shape for shape in shapes if shape[1] > 1]  # A bias would count a layer twice.
    # Local activations cost too: they evict the cache, and each partition repeats their softmax.
    activation_cost = batch_size * sum(
        min(shape) + tuning.local_activation_cost_ratio * shape[0] for shape in matrix_shapes
    )
    weight_count = sum(map(math.prod, shapes))
    return (
        batch_size <= tuning.max_block_samples
        and weight_count > tuning.tensor_parallel_weight_ratio * activation_cost
    )


def _has_small_batch(weights: list[Node], config: ScheduleConfig) -> bool:
    """Return whether a partition would have too few samples to amortize reading all `weights`."""
    tuning = config.tuning
    weight_bytes = sum(count_elements(node.shape) for node in weights) * config.itemsize
    if weight_bytes < tuning.l2_bytes:
        min_vectors = tuning.min_cached_weights_sample_vectors
    else:
        min_vectors = tuning.min_uncached_weights_sample_vectors
    return config.block_size < config.partition_count * min_vectors * config.lanes


def _partition_tensor_parallel(
    nodes: list[Node], kernels: list[Kernel], config: ScheduleConfig
) -> tuple[list[Kernel], ScheduleConfig]:
    """The batch is one block. Every partition repeats the kernels that are not split."""
    min_slice_extent = config.tuning.min_slice_vectors * config.lanes
    max_slice_count = _get_max_feature_extent(kernels) // min_slice_extent
    config = replace(config, partition_count=max(1, min(config.partition_count, max_slice_count)))
    # A matmul that is split along its reduction loop, which follows the others, gives partial sums.
    partial_sums = {
        kernel.reduction
        for kernel in kernels
        if kernel.reduction and _find_weight_split_loop(kernel, config) == len(kernel.shape)
    }
    kernels = _fuse_for_cpu(nodes, partial_sums)
    split_loops = {}
    sliced_nodes = set[Node]()
    for kernel in kernels:
        loop = _find_weight_split_loop(kernel, config)
        activations = {operand.node for operand in kernel.loads if SAMPLES in operand.node.shape}
        if loop is None and activations and activations <= sliced_nodes:
            loop = choose_split_axis(kernel.shape, config)
        if kernel.reduction in partial_sums:
            split_loops[kernel] = len(kernel.shape)
        elif loop is not None and loop < len(kernel.shape) and not kernel.scatter:
            split_loops[kernel] = loop
            sliced_nodes.update(operand.node for operand in kernel.stores)
    return kernels, replace(config, partial_sums=partial_sums, split_loops=split_loops)


def _find_weight_split_loop(kernel: Kernel, config: ScheduleConfig) -> int | None:
    """Return the loop along which the weights that `kernel` multiplies or updates are split."""
    factors = kernel.reduction.operands if kernel.reduction and kernel.is_contraction else ()
    for node, loops in (*factors, *kernel.stores):
        if node.op.storage is ops.Storage.STATE:
            axis = choose_split_axis(node.shape, config)
            return None if axis is None else loops[axis]
    return None


def choose_split_axis(shape: Shape, config: ScheduleConfig) -> int | None:
    """Return the longest axis other than the samples, or None if its slices would be too small."""
    tuning = config.tuning
    extents = resolve_shape(shape, 0)
    max_extent = max(extents, default=0)
    max_slice_count = min(
        count_elements(shape, config.block_size) / tuning.min_slice_elements,
        max_extent / (tuning.min_slice_vectors * config.lanes),
    )
    return None if max_slice_count < config.partition_count else extents.index(max_extent)
