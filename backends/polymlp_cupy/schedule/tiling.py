"""Map the loops of a fused kernel onto the threads of a block, by search over a cost model.

Each thread computes a small *thread tile* of results in registers. The thread tiles of one block
form a *block tile*. If there are too few thread tiles to occupy the block, the reduction is split:
several lanes of a warp each reduce a part of it, then combine their results with warp shuffles.

Loops are identified by index: first the output loops, then the reduction loops.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from polymlp_cupy.schedule.tuning import TuningConfig

WARP_SIZE = 32
MAX_VECTOR_ELEMENTS = 4  # The widest load or store is 16 bytes: 4 float32 values.


class MemoryAccess(NamedTuple):
    """A load or store of one buffer by a kernel."""

    loops: tuple[int, ...]
    """The loop that indexes each axis of the buffer, in memory order: the last is contiguous."""
    is_shared: bool
    """Whether it accesses shared memory rather than global memory."""
    is_in_reduction: bool


class TilingProblem(NamedTuple):
    """The properties of a kernel that determine its tiling."""

    extents: tuple[int, ...]
    """The iteration count of each loop."""
    rank: int
    """The number of output loops."""
    tiled_loops: tuple[int, ...]
    """The output loops, at most 2, that are distributed over threads."""
    sample_loop: int | None
    """The loop over a block's samples in a per-sample task. None in any other."""
    accesses: tuple[MemoryAccess, ...]
    epilogue_instructions: int
    """The cost of the elementwise operations, per result."""
    blocks_per_sm: float
    """The blocks that run concurrently on an SM. Applies if `is_sequential`."""
    sm_count: int
    """Applies otherwise."""
    is_sequential: bool
    """Whether one block computes all block tiles."""
    max_tile_side: int
    """The maximum elements of a thread tile along one loop."""

    @property
    def split_loop(self) -> int | None:
        """The innermost reduction loop, which lanes may split. None without a reduction."""
        return len(self.extents) - 1 if len(self.extents) > self.rank else None


class Tiling(NamedTuple):
    thread_tile: tuple[int, ...]
    """For each loop, the number of indices that a thread processes together."""
    thread_counts: tuple[int, ...]
    """For each loop, the number of threads. It is 1 for all reduction loops but the innermost."""
    fastest_loop: int | None
    """The output loop along which consecutive thread tiles are adjacent."""
    has_adjacent_split_lanes: bool
    """Whether the lanes that split the reduction of one thread tile are consecutive."""
    unroll_factor: int


def count_block_tiles(problem: TilingProblem, tiling: Tiling) -> list[int]:
    """Return the number of block tiles along each output loop."""
    return [
        math.ceil(problem.extents[loop] / (tiling.thread_tile[loop] * tiling.thread_counts[loop]))
        for loop in range(problem.rank)
    ]


def get_vector_width(problem: TilingProblem, thread_tile: tuple[int, ...], loop: int) -> int:
    """Return the elements per load or store, for a buffer that is contiguous along `loop`."""
    if loop == problem.sample_loop:
        return 1  # A thread's samples are interleaved with those of other threads.
    return min(thread_tile[loop], MAX_VECTOR_ELEMENTS)


@lru_cache(maxsize=1024)
def choose_tiling(problem: TilingProblem, tuning: TuningConfig) -> Tiling:
    """Return the candidate tiling with the lowest estimated cycle count."""

    def estimate_cycles(tiling: Tiling) -> float:
        return _estimate_cycles(problem, tiling, tuning)

    best_tiling = min(_generate_candidates(problem, tuning), key=estimate_cycles)
    memory_cost = _estimate_memory_cost(problem, best_tiling, tuning)
    return best_tiling._replace(unroll_factor=_choose_unroll_factor(memory_cost, tuning))


def _generate_candidates(problem: TilingProblem, tuning: TuningConfig) -> Iterator[Tiling]:
    """Yield the tilings to compare. Their `unroll_factor` is chosen after the search."""
    extents, split_loop = problem.extents, problem.split_loop
    split_loop_extent = 1 if split_loop is None else extents[split_loop]
    tile_sides = _list_powers_of_2(problem.max_tile_side)
    sides_by_loop = [
        [side for side in tile_sides if side < 2 * extents[loop]] for loop in problem.tiled_loops
    ]
    can_vectorize_reduction = any(access.loops[-1:] == (split_loop,) for access in problem.accesses)
    reduction_widths = [1, MAX_VECTOR_ELEMENTS] if can_vectorize_reduction else [1]

    for output_tile, reduction_width, split_lane_count in itertools.product(
        itertools.product(*sides_by_loop), reduction_widths, _list_powers_of_2(WARP_SIZE)
    ):
        if split_lane_count * reduction_width > split_loop_extent:
            continue
        if math.prod(output_tile) > tuning.max_thread_tile_elements:
            continue
        sides = dict(zip((*problem.tiled_loops, split_loop), (*output_tile, reduction_width)))
        thread_tile = _expand_to_all_loops(problem, sides)
        yield from _generate_thread_layouts(problem, thread_tile, split_lane_count, tuning)


def _generate_thread_layouts(
    problem: TilingProblem,
    thread_tile: tuple[int, ...],
    split_lane_count: int,
    tuning: TuningConfig,
) -> Iterator[Tiling]:
    """Yield a tiling for each way to distribute a block's threads over the tiled loops."""
    tiles_per_block = tuning.threads_per_block // split_lane_count
    # The order of the lanes matters only if a warp has several tiles, each with several lanes.
    lane_orders = (True, False) if 1 < split_lane_count < WARP_SIZE else (True,)
    loop_orders = itertools.permutations(problem.tiled_loops) if problem.tiled_loops else [(None,)]
    for fastest_loop, *slower_loops in loop_orders:
        fastest_thread_counts = [tiles_per_block]
        if slower_loops and fastest_loop is not None:
            tile_count = math.ceil(problem.extents[fastest_loop] / thread_tile[fastest_loop])
            fastest_thread_counts = _list_powers_of_2(min(tiles_per_block, 2 * tile_count - 1))
        for fastest_thread_count in fastest_thread_counts:
            counts: dict[int | None, int] = {
                fastest_loop: fastest_thread_count,
                **dict.fromkeys(slower_loops, tiles_per_block // fastest_thread_count),
                problem.split_loop: split_lane_count,
            }
            thread_counts = _expand_to_all_loops(problem, counts)
            for is_adjacent in lane_orders:
                yield Tiling(thread_tile, thread_counts, fastest_loop, is_adjacent, unroll_factor=1)


def _expand_to_all_loops(problem: TilingProblem, counts: dict[int | None, int]) -> tuple[int, ...]:
    """Return `counts[loop]` for each loop, or 1 if it is missing. The key None is ignored."""
    return tuple([counts.get(loop, 1) for loop in range(len(problem.extents))])


def _list_powers_of_2(maximum: int) -> list[int]:
    return [1 << exponent for exponent in range(maximum.bit_length())]


class _MemoryCost(NamedTuple):
    """Accesses per thread and L1 cycles per warp: in one reduction iteration, and afterward."""

    reduction_load_count: int
    reduction_l1_cycles: float
    epilogue_access_count: int
    epilogue_l1_cycles: float
    load_latency_cycles: int
    """Of the slowest load in the reduction."""
    l2_elements: int
    """The global memory elements that a block tile reads per reduction index."""
    active_warp_count: int
    """The warps of a block that have results to compute."""


def _estimate_memory_cost(
    problem: TilingProblem, tiling: Tiling, tuning: TuningConfig
) -> _MemoryCost:
    extents, split_loop = problem.extents, problem.split_loop
    thread_tile, thread_counts = tiling.thread_tile, tiling.thread_counts
    split_lane_count = 1 if split_loop is None else thread_counts[split_loop]
    lane_counts, active_warp_count = _distribute_lanes(problem, tiling, split_lane_count)
    are_lanes_along_reduction = split_lane_count > 1 and tiling.has_adjacent_split_lanes
    adjacent_lane_loop = split_loop if are_lanes_along_reduction else tiling.fastest_loop

    reduction_load_count = epilogue_access_count = l2_elements = 0
    reduction_l1_cycles = epilogue_l1_cycles = 0.0
    load_latency_cycles = tuning.shared_latency_cycles
    for loops, is_shared, is_in_reduction in problem.accesses:
        if not loops:
            continue
        row_loops, contiguous_loop = loops[:-1], loops[-1]
        vector_width = get_vector_width(problem, thread_tile, contiguous_loop)
        access_count = math.prod([thread_tile[loop] for loop in loops]) // vector_width

        # One access by a warp touches `row_count` rows, and `row_length` elements of each.
        row_count = math.prod([lane_counts[loop] for loop in row_loops])
        row_length = lane_counts[contiguous_loop]
        if contiguous_loop != problem.sample_loop:
            row_length *= thread_tile[contiguous_loop]
        if is_shared:
            transaction_count = row_count * row_length / WARP_SIZE
        else:
            transaction_count = row_count * math.ceil(row_length / WARP_SIZE)
        if adjacent_lane_loop in row_loops:
            # The hardware serves a vector load for a few adjacent lanes at a time.
            transaction_count = max(transaction_count, min(vector_width, row_count))
            if not is_shared:
                transaction_count *= tuning.strided_global_load_factor
        l1_cycles = access_count * max(transaction_count, vector_width / 2, 1)

        if is_in_reduction:
            reduction_load_count += access_count
            reduction_l1_cycles += l1_cycles
        else:
            epilogue_access_count += access_count
            epilogue_l1_cycles += l1_cycles
        if is_in_reduction and not is_shared:
            load_latency_cycles = tuning.global_latency_cycles
            block_tile_sides = [
                min(extents[loop], thread_tile[loop] * thread_counts[loop])
                for loop in loops
                if loop < problem.rank
            ]
            l2_elements += math.prod(block_tile_sides)
    return _MemoryCost(
        reduction_load_count,
        reduction_l1_cycles,
        epilogue_access_count,
        epilogue_l1_cycles,
        load_latency_cycles,
        l2_elements,
        active_warp_count,
    )


def _distribute_lanes(
    problem: TilingProblem, tiling: Tiling, split_lane_count: int
) -> tuple[list[int], int]:
    """Return the lanes of one warp along each loop, and the number of active warps in a block."""
    lane_counts = list(tiling.thread_counts)
    remaining_lane_count = WARP_SIZE // split_lane_count
    active_warp_count = 1
    for loop in sorted(problem.tiled_loops, key=lambda loop: loop != tiling.fastest_loop):
        thread_count = tiling.thread_counts[loop]
        lane_counts[loop] = min(remaining_lane_count, thread_count)
        remaining_lane_count //= lane_counts[loop]
        tile_count = math.ceil(problem.extents[loop] / tiling.thread_tile[loop])
        active_warp_count *= math.ceil(min(thread_count, tile_count) / lane_counts[loop])
    return lane_counts, active_warp_count


def _choose_unroll_factor(memory_cost: _MemoryCost, tuning: TuningConfig) -> int:
    iteration_count = tuning.max_loads_in_flight // max(memory_cost.reduction_load_count, 1)
    return max(1, min(tuning.max_unrolled_iterations, iteration_count))


def _estimate_cycles(problem: TilingProblem, tiling: Tiling, tuning: TuningConfig) -> float:
    """Estimate the kernel's duration as a throughput term plus a latency term."""
    memory_cost = _estimate_memory_cost(problem, tiling, tuning)
    split_loop = problem.split_loop
    if split_loop is None:
        split_lane_count, reduction_width, reduction_length = 1, 1, 0
    else:
        split_lane_count = tiling.thread_counts[split_loop]
        reduction_width = tiling.thread_tile[split_loop]
        reduction_length = math.prod(problem.extents[problem.rank :])

    # The instructions of one thread, for one thread tile.
    result_count = math.prod(tiling.thread_tile[: problem.rank])
    main_iterations, remainder = divmod(reduction_length, split_lane_count * reduction_width)
    remainder_iterations = math.ceil(remainder / split_lane_count)
    iteration_count = main_iterations + remainder_iterations
    shuffle_stage_count = math.log2(split_lane_count)
    shuffle_count = result_count * shuffle_stage_count
    instructions_per_iteration = (
        result_count * reduction_width
        + memory_cost.reduction_load_count
        + tuning.loop_overhead_instructions
    )
    instruction_count = (
        iteration_count * instructions_per_iteration
        + shuffle_count * tuning.shuffle_instructions
        + result_count * problem.epilogue_instructions
        + memory_cost.epilogue_access_count
        + tuning.tile_overhead_instructions
    )

    # The throughput of a block tile is limited by either instruction issue or the L1 cache.
    issue_cycles = instruction_count / tuning.issued_instructions_per_cycle
    l1_cycles = (
        iteration_count * memory_cost.reduction_l1_cycles
        + memory_cost.epilogue_l1_cycles
        + shuffle_count
    )
    throughput_cycles = memory_cost.active_warp_count * max(issue_cycles, l1_cycles)

    # The loads of an unrolled iteration overlap, so they stall the thread only once.
    unroll_factor = _choose_unroll_factor(memory_cost, tuning)
    stall_count = math.ceil(main_iterations / unroll_factor) + remainder_iterations
    latency_cycles = (
        stall_count * memory_cost.load_latency_cycles
        + shuffle_stage_count * tuning.shuffle_latency_cycles
        + instruction_count
        + tuning.tile_overhead_cycles
    )

    block_tile_count = math.prod(count_block_tiles(problem, tiling))
    if problem.is_sequential:
        # One block computes all block tiles in sequence. Other blocks on its SM hide its latency.
        return block_tile_count * (throughput_cycles + latency_cycles / problem.blocks_per_sm)

    # Each block tile has its own block, and the blocks run in waves of one per SM.
    l2_cycles = memory_cost.l2_elements * reduction_length / tuning.l2_elements_per_cycle
    throughput_cycles = max(throughput_cycles, l2_cycles)
    wave_count = tuning.launch_contention_factor * block_tile_count / problem.sm_count
    latency_wave_count = wave_count / tuning.resident_blocks_per_sm
    return throughput_cycles * max(1, wave_count) + latency_cycles * max(1, latency_wave_count)
