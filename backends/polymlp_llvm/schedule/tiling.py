"""Chooses each kernel's vector axis and register tile, with a model of their cost in cycles.

A vector is loaded along an axis that is contiguous in memory. If two kernels need one array to be
contiguous along different axes, it must be transposed between them, so all kernels are tiled in
one search.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import SAMPLES, Node, Operand, StorageKey, resolve_shape
from polymlp.trace.memory_planning import compute_live_ranges
from polymlp.trace.ops import Cost, Operation
from polymlp_llvm.schedule.arithmetic import ceil_divide, count_elements
from polymlp_llvm.schedule.config import ScheduleConfig
from polymlp_llvm.schedule.sparse import get_compressed_loop, get_nonzero_count
from polymlp_llvm.schedule.tables import list_packed_arrays
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import CACHE_LINE_BYTES

type Layout = tuple[StorageKey, int]
"""An array's storage key, and the axis along which the array is contiguous."""

_MAX_RANK = 8
_OPERAND_REGISTER_COUNT = 2  # Reserved for the operands of a matmul.


@dataclass(frozen=True)
class Tiling:
    vector_loop: int | None
    """The loop whose consecutive indices fill a vector. It may be a reduction loop."""
    tile_shape: tuple[int, ...]
    """For each output loop, the number of registers that are computed together."""
    cycles: float
    contiguous_reduction_loop: int | None = None
    """The reduction loop, if the operand without `vector_loop` must be contiguous along it."""

    def get_contiguous_axis(self, operand: Operand) -> int | None:
        """Return the axis of `operand` whose elements must be adjacent in memory, if any."""
        for loop in (self.vector_loop, self.contiguous_reduction_loop):
            if loop in operand.loops:
                return operand.loops.index(loop)
        return None

    def get_step(self, loop: int, lanes: int) -> int:
        """Return the number of indices by which `loop` advances per iteration."""
        register_count = self.tile_shape[loop] if loop < len(self.tile_shape) else 1
        return register_count * (lanes if loop == self.vector_loop else 1)


class _SearchState(NamedTuple):
    cycles: float
    tilings: tuple[Tiling, ...]


def iter_required_layouts(kernel: Kernel, tiling: Tiling) -> Iterator[Layout]:
    for operand in (*kernel.loads, *kernel.stores):
        axis = tiling.get_contiguous_axis(operand)
        if axis is not None:
            yield operand.node.storage_key, axis


def choose_tilings(
    kernels: list[Kernel], config: ScheduleConfig, fixed_arrays: set[StorageKey]
) -> list[Tiling]:
    """Return a tiling for each kernel, from a beam search over the layouts of the live arrays.

    `fixed_arrays` has the storage keys of the arrays that cannot be transposed.
    """
    operands = [operand for kernel in kernels for operand in (*kernel.loads, *kernel.stores)]
    nodes = {operand.node.storage_key: operand.node for operand in operands}
    accesses = [[*kernel.reads, *kernel.writes] for kernel in kernels]
    live_ranges = compute_live_ranges(accesses)
    transpose_cycles = {key: _estimate_transpose(node, config) for key, node in nodes.items()}
    transpose_cycles |= dict.fromkeys(fixed_arrays, math.inf)

    def estimate_transposes(required: set[Layout], available: frozenset[Layout]) -> float:
        # An array that has no layout yet is produced in the required one at no cost.
        return sum(
            transpose_cycles[key]
            for key, _ in required - available
            if any((key, axis) in available for axis in range(len(nodes[key].shape)))
        )

    beam = {_get_initial_layouts(kernels, nodes, config, fixed_arrays): _SearchState(0.0, ())}
    for index, kernel in enumerate(kernels):
        dead_arrays = [key for key in accesses[index] if live_ranges[key].last_use == index]
        dead_layouts = {(key, axis) for key in dead_arrays for axis in range(_MAX_RANK)}
        successors: dict[frozenset[Layout], _SearchState] = {}
        for tiling in list_candidate_tilings(kernel, config):
            required = set(iter_required_layouts(kernel, tiling))
            kernel_cycles = tiling.cycles + _estimate_host_transposes(kernel, tiling, config.tuning)
            for available, (cycles, tilings) in beam.items():
                cycles += kernel_cycles + estimate_transposes(required, available)
                live_layouts = (available | required) - dead_layouts
                if live_layouts not in successors or cycles < successors[live_layouts].cycles:
                    successors[live_layouts] = _SearchState(cycles, (*tilings, tiling))
        ranked = sorted(successors.items(), key=lambda item: item[1].cycles)
        beam = dict(ranked[: config.tuning.beam_width_states])
    return list(min(beam.values(), key=lambda state: state.cycles).tilings)


def _get_initial_layouts(
    kernels: list[Kernel],
    nodes: dict[StorageKey, Node],
    config: ScheduleConfig,
    fixed_arrays: set[StorageKey],
) -> frozenset[Layout]:
    """Return the layouts that are decided before the search."""
    written_arrays = {key for kernel in kernels for key in kernel.writes}
    # Inputs and outputs are row-major, as they are in the caller's memory.
    layouts = {
        (key, len(node.shape) - 1)
        for key, node in nodes.items()
        if node.op is ops.OUTPUT
        or key not in written_arrays
        or (key in fixed_arrays and not node.reduced_shape)
    }
    layouts |= {(key, 1) for kernel in kernels for key in list_packed_arrays(kernel, config)}
    # Sliced weights take the layout that suits their update, where false sharing costs most.
    for kernel in config.split_loops:
        if not (kernel.per_sample or config.has_unpadded_weights):
            best = min(list_candidate_tilings(kernel, config), key=lambda tiling: tiling.cycles)
            required = iter_required_layouts(kernel, best)
            layouts |= {(key, axis) for key, axis in required if key in kernel.writes}
    return frozenset(layouts)


def _estimate_host_transposes(kernel: Kernel, tiling: Tiling, tuning: TuningConfig) -> float:
    """Return the cycles per step to copy in the state that `tiling` does not store row-major."""
    element_count = sum(
        count_elements(node.shape)
        for node, loops in kernel.stores
        if node.op is ops.NEW_STATE and loops and loops[-1] != tiling.vector_loop
    )
    return tuning.host_transpose_cycles_per_element * element_count


def _estimate_transpose(node: Node, config: ScheduleConfig) -> float:
    """Return the cycles per step to transpose `node`."""
    tuning, lanes = config.tuning, config.lanes
    extents = resolve_shape(node.shape, config.block_size)
    squares_per_matrix = math.prod(ceil_divide(extent, lanes) for extent in extents[-2:])
    square_count = squares_per_matrix * math.prod(extents[:-2])
    cycles = square_count * lanes * (1 + math.log2(lanes) / 2) + tuning.task_overhead_cycles
    if SAMPLES in node.shape:
        return config.block_count * cycles
    # Threads must wait for the copy, which also moves the array between cores once more.
    if config.is_tensor_parallel and node.op.storage is ops.Storage.STATE:
        return tuning.tensor_parallel_transpose_factor * cycles + tuning.barrier_cycles
    if config.partition_count == 1:
        return cycles
    return tuning.data_parallel_transpose_factor * cycles + tuning.barrier_cycles


def list_candidate_tilings(kernel: Kernel, config: ScheduleConfig) -> list[Tiling]:
    """Return the cheapest tiling of `kernel` for each choice of the vector loop."""
    tuning, rank = config.tuning, len(kernel.shape)
    split_loop = config.split_loops.get(kernel)
    extents = list(resolve_shape(kernel.loop_extents, config.block_size))
    call_count = config.block_count if SAMPLES in kernel.loop_extents else 1
    if split_loop is not None:
        extents[split_loop] = ceil_divide(extents[split_loop], config.partition_count)
        call_count = config.partition_count
    memory_cycles = len(kernel.loads + kernel.stores) / 2
    elementwise_cycles = _estimate_operations(kernel.elementwise_ops, tuning) + memory_cycles
    if not extents:
        return [Tiling(None, (), elementwise_cycles)]
    if kernel.indexing:
        return _list_indexing_tilings(kernel, kernel.indexing, config, elementwise_cycles)
    if nonzero_count := get_nonzero_count(kernel):
        return [_tile_sparse_matmul(kernel, config, elementwise_cycles + nonzero_count)]

    candidates = []
    for vector_loop in range(len(extents)):
        trip_counts = extents.copy()
        trip_counts[vector_loop] = ceil_divide(extents[vector_loop], config.lanes)
        vector_count = trip_counts[vector_loop]
        result_count = math.prod(trip_counts[:rank])
        tile_shape = [1] * rank
        cycles = result_count * elementwise_cycles
        if kernel.reduction:
            tile_shape, cycles = _tile_reduction(
                kernel, config, vector_loop, trip_counts, elementwise_cycles
            )
        elif (
            kernel.loop_extents[vector_loop] is SAMPLES
            and vector_count <= tuning.max_unrolled_sample_vectors
        ):
            tile_shape[vector_loop] = vector_count
        if vector_loop == split_loop and vector_loop < rank:
            # False sharing: the CPU prefetches past the end of a slice, into the next partition's.
            row_count = result_count / vector_count
            shared_line_count = row_count * min(vector_count, tuning.hardware_prefetch_lines)
            cycles += shared_line_count * len(kernel.stores) * tuning.shared_line_write_cycles
        step_cycles = call_count * (cycles + tuning.task_overhead_cycles)
        tiling = Tiling(vector_loop, tuple(tile_shape), step_cycles)
        candidates += _list_stride_variants(kernel, config, tiling, extents)
    return candidates


def _tile_reduction(
    kernel: Kernel,
    config: ScheduleConfig,
    vector_loop: int,
    trip_counts: list[int],
    elementwise_cycles: float,
) -> tuple[list[int], float]:
    """Return the tile shape and the cycles per call for a kernel that has a reduction.

    `trip_counts` has the extent of each loop, counted in vectors for `vector_loop`.
    """
    tuning, rank = config.tuning, len(kernel.shape)
    vectorizes_reduction = vector_loop >= rank
    # Two output loops are tiled: the vector loop if it is one, and the longest of the others.
    by_priority = sorted(range(rank), key=lambda loop: (loop != vector_loop, -trip_counts[loop]))
    tiled_loops = by_priority[:2]
    if vectorizes_reduction:
        tiled_loops.sort(reverse=True)  # The operand of the inner loop is the one that is streamed.
    width, height = [trip_counts[loop] for loop in tiled_loops] + [1] * (2 - len(tiled_loops))
    reduction_length = math.prod(trip_counts[rank:])

    if kernel.is_contraction:
        register_budget = config.register_count - _OPERAND_REGISTER_COUNT
        term_cycles = 0.0
    else:
        register_budget = min(config.register_count // 2, tuning.max_reduction_tile_registers)
        operand_cycles = _estimate_operations(kernel.inner_loop_ops, tuning)
        term_cycles = tuning.simple_operation_cycles + operand_cycles
    if elementwise_cycles > reduction_length:
        register_budget = min(register_budget, tuning.max_long_epilogue_registers)
    horizontal_sum_cycles = math.log2(config.lanes) / 2 if vectorizes_reduction else 0
    # Broadcasts limit narrow tiles, which read the same elements many times.
    broadcast_cycles = 0.0
    if config.has_few_registers and width > 1 and not vectorizes_reduction:
        exceeds_l2 = reduction_length * height * config.itemsize > tuning.l2_bytes
        broadcast_cycles = (
            tuning.uncached_broadcast_cycles if exceeds_l2 else tuning.cached_broadcast_cycles
        )

    matrix_cycles, *register_counts = _choose_register_tile(
        tuning,
        width,
        height,
        reduction_length,
        register_budget,
        term_cycles,
        epilogue_cycles=elementwise_cycles + horizontal_sum_cycles,
        broadcast_cycles=broadcast_cycles,
        vectorizes_reduction=vectorizes_reduction,
        max_side=tuning.l1_ways if config.has_unpadded_weights else register_budget,
    )
    tile_shape = [1] * rank
    for loop, register_count in zip(tiled_loops, register_counts):
        tile_shape[loop] = register_count
    cycles = matrix_cycles * math.prod(trip_counts[:rank]) / (width * height)
    if config.uses_bfloat16 and vectorizes_reduction and kernel.is_contraction:
        cycles *= tuning.bfloat16_dot_product_factor
    return tile_shape, cycles


def _list_stride_variants(
    kernel: Kernel, config: ScheduleConfig, tiling: Tiling, extents: list[int]
) -> list[Tiling]:
    """Return `tiling`, or its two variants if strided reads of an operand would slow it down.

    A long matmul in narrow tiles stalls on an operand that has a new cache line for each term. One
    variant accepts that cost. The other requires the broadcast operand to be contiguous along the
    reduction.
    """
    tuning, vector_loop = config.tuning, tiling.vector_loop
    if vector_loop is None or not config.has_narrow_tiles(kernel, vector_loop):
        return [tiling]
    width, height, reduction_length = extents[vector_loop], extents[1 - vector_loop], extents[2]
    if kernel.loop_extents[2] is SAMPLES and kernel.reduction not in config.partial_sums:
        reduction_length *= config.block_count
    is_short = reduction_length < tuning.min_strided_terms
    if is_short or min(width, height) < tuning.min_strided_side_elements:
        return [tiling]
    vectorizes_weights = kernel.per_sample and kernel.loop_extents[vector_loop] is not SAMPLES
    if vectorizes_weights and width * reduction_length * config.itemsize > tuning.l2_bytes:
        # Weights are never packed into a panel, so both variants read them strided.
        tiling = replace(tiling, cycles=tuning.strided_matmul_factor * tiling.cycles)
    return [
        replace(tiling, contiguous_reduction_loop=2),
        replace(tiling, cycles=tuning.strided_matmul_factor * tiling.cycles),
    ]


def _list_indexing_tilings(
    kernel: Kernel, node: Node, config: ScheduleConfig, elementwise_cycles: float
) -> list[Tiling]:
    """Return tiles of one register: a scalar, or a vector whose elements are adjacent in memory."""
    tuning, rank = config.tuning, len(kernel.shape)
    extents = resolve_shape(kernel.shape, config.block_size)
    is_sparse_update = kernel.is_sparse_update(config.padded_batch_size)
    scalar_loops = set() if node.op is ops.CONCAT else set(node.operands[1].loops)
    if is_sparse_update:
        scalar_loops.add(node.indexed_loop)
    if node.sliced_loop is not None and node.get_attributes(ops.TakeAttributes).step == 1:
        scalar_loops.clear()

    vector_loops = [*(loop for loop in range(rank) if loop not in scalar_loops), None]
    has_packed_rows = bool(list_packed_arrays(kernel, config))

    candidates = []
    for vector_loop in [1] if has_packed_rows else vector_loops:
        trip_counts = list(extents)
        if vector_loop is not None:
            trip_counts[vector_loop] = ceil_divide(extents[vector_loop], config.lanes)
        if node.op is ops.CONCAT and vector_loop == node.indexed_loop:
            lengths = node.get_attributes(ops.ConcatAttributes).lengths
            trip_counts[vector_loop] = sum(ceil_divide(length, config.lanes) for length in lengths)
        result_count = math.prod(trip_counts)
        if node.op is ops.SCATTER_ADD:
            row_length = result_count / trip_counts[node.indexed_loop]
            term_count = row_length * count_elements(node.reduced_shape, config.padded_batch_size)
            result_count = math.prod(extents) // config.lanes if has_packed_rows else result_count
            cycles = elementwise_cycles * (term_count if is_sparse_update else result_count)
            cycles += tuning.scatter_term_cycles * term_count
        else:  # A concatenation computes each element from only one of its operands.
            operand_count = len(node.operands) if node.op is ops.CONCAT else 1
            cycles = result_count * (tuning.indexing_cycles + elementwise_cycles / operand_count)
        call_count = config.block_count if kernel.per_sample else 1
        step_cycles = call_count * (cycles + tuning.task_overhead_cycles)
        loads_slice_vectors = vector_loop is not None and vector_loop == node.sliced_loop
        source_loop = rank if loads_slice_vectors else None
        candidates.append(Tiling(vector_loop, (1,) * rank, step_cycles, source_loop))
    return candidates


def _tile_sparse_matmul(kernel: Kernel, config: ScheduleConfig, cycles_per_vector: float) -> Tiling:
    """Return a tile of one compressed row or column by as many units as fit in the registers."""
    extents = resolve_shape(kernel.shape, config.block_size)
    compressed_loop = get_compressed_loop(kernel)
    call_count = config.block_count if kernel.per_sample else 1
    cycles = cycles_per_vector * extents[compressed_loop] * call_count
    if len(extents) == 1:
        return Tiling(None, (1,), cycles)
    vector_loop = 1 - compressed_loop
    vector_count = ceil_divide(extents[vector_loop], config.lanes)
    tile_count = ceil_divide(vector_count, config.register_count // 2)
    tile_width = ceil_divide(vector_count, tile_count)
    tile_shape = (tile_width, 1) if vector_loop == 0 else (1, tile_width)
    return Tiling(vector_loop, tile_shape, cycles * vector_count)


def _estimate_operations(operations: list[Operation], tuning: TuningConfig) -> float:
    """Return the cycles to apply each of the elementwise `operations` to one vector."""
    cycles = {
        Cost.DIVISION: tuning.divide_cycles,
        Cost.SQUARE_ROOT: tuning.sqrt_cycles,
        Cost.TRANSCENDENTAL: tuning.transcendental_cycles,
    }
    return sum(cycles.get(op.cost, tuning.simple_operation_cycles) for op in operations)


@lru_cache(maxsize=4096)
def _choose_register_tile(
    tuning: TuningConfig,
    width: int,
    height: int,
    reduction_length: int,
    register_budget: int,
    term_cycles: float,
    epilogue_cycles: float,
    broadcast_cycles: float,
    vectorizes_reduction: bool,
    max_side: int,
) -> tuple[float, int, int]:
    """Return the total cycles, columns and rows of the best tile for a `width` × `height` result.

    `term_cycles` is 0 for a matmul. A partial tile costs as much as a whole one, because buffers
    are padded to whole tiles.
    """
    l1_lines = tuning.l1_bytes // CACHE_LINE_BYTES

    def estimate_cycles(columns: int, rows: int) -> float:
        accumulator_count = rows * columns
        if term_cycles:
            iteration_cycles = accumulator_count * term_cycles
        else:  # Two multiply-adds and two loads can start per cycle.
            load_cycles = (rows + columns) / 2
            iteration_cycles = max(accumulator_count / 2, load_cycles, rows * broadcast_cycles)
        reused_vectors = width if vectorizes_reduction else columns  # Per term, by later tiles.
        if reused_vectors * reduction_length > l1_lines:
            rows_miss_l1 = vectorizes_reduction and rows * reduction_length > l1_lines
            missed_lines = columns + rows if rows_miss_l1 else columns
            iteration_cycles = max(iteration_cycles, tuning.l2_line_cycles * missed_lines)
        iteration_cycles = max(iteration_cycles, tuning.add_latency_cycles)
        iteration_cycles += tuning.operand_load_cycles * (rows + 2 * columns)
        tile_cycles = reduction_length * iteration_cycles + accumulator_count * epilogue_cycles
        tile_cycles += tuning.tile_overhead_cycles
        return tile_cycles * ceil_divide(width, columns) * ceil_divide(height, rows)

    return min(
        (estimate_cycles(columns, rows), columns, rows)
        for columns in range(1, min(width, max_side, register_budget // 2) + 1)
        for rows in range(1, min(height, max_side, register_budget // columns - 1) + 1)
    )
