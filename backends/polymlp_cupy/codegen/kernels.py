"""CUDA C++ for one fused kernel: an optional reduction, followed by an elementwise epilogue."""

import itertools
import math
from contextlib import ExitStack

from polymlp.trace import ops
from polymlp.trace.evaluation import TileEvaluator, TileOffset
from polymlp.trace.graph import SAMPLES, Node, Operand, get_initial_value
from polymlp.trace.ops import Operation
from polymlp_cupy.codegen.expressions import C_TYPES, format_literal, format_operation
from polymlp_cupy.codegen.source import SourceBuilder, format_address, format_store_addresses
from polymlp_cupy.schedule.passes import get_chunk_length
from polymlp_cupy.schedule.plan import ExecutionPlan
from polymlp_cupy.schedule.tasks import Task
from polymlp_cupy.schedule.tiling import (
    WARP_SIZE,
    choose_tiling,
    count_block_tiles,
    get_vector_width,
)


class KernelEmitter(TileEvaluator[str]):
    """Emits the statements with which a thread block computes one block tile of a task.

    The enclosing C++ scope must define `workspace`, `batch_size`, `block_tile_index` and each
    `scalar_<index>` that the task uses. In a sample block, it must also define `first_sample`.
    The emitted variable `i<loop>` is the first index of the thread tile along a loop.
    """

    def __init__(self, source: SourceBuilder, plan: ExecutionPlan, task: Task) -> None:
        super().__init__(task.kernel)
        self.source = source
        self.plan = plan
        self._task = task
        self._first_sample = "first_sample" if task.per_sample else "0"

        self.problem = plan.build_tiling_problem(task)
        self._tiling = choose_tiling(self.problem, plan.config.tuning)
        self._thread_tile = self._tiling.thread_tile
        self.block_tile_count = math.prod(count_block_tiles(self.problem, self._tiling))

        # The lanes of a warp that split one thread tile's reduction, and the stride between them.
        self._split_lane_count = self._tiling.thread_counts[-1] if task.kernel.reduction else 1
        is_adjacent = self._tiling.has_adjacent_split_lanes
        self._lane_stride = 1 if is_adjacent else WARP_SIZE // self._split_lane_count

    def emit_block_tile(self) -> None:
        source, kernel = self.source, self.kernel
        source.emit_line(f"// {kernel.loop_extents}: {self._tiling}")
        self._emit_thread_indices()
        with source.open_scope("if (active)"):
            self.emit_thread_tile(self._list_result_offsets())

    def emit_thread_tile(self, result_offsets: list[TileOffset]) -> None:
        if len(result_offsets) <= self.plan.config.tuning.max_preloaded_tile_elements:
            self._emit_epilogue_loads(result_offsets)
        if self.kernel.reduction:
            self._emit_reduction(self.kernel.reduction, result_offsets)
        with self.source.open_scope("if (lane == 0)"):
            self.emit_epilogue(result_offsets)

    def _list_result_offsets(self) -> list[TileOffset]:
        """Return the offset of each result in the thread tile. It is 0 along reduction loops."""
        rank = self.problem.rank
        reduction_offsets = (0,) * (len(self._thread_tile) - rank)
        output_ranges = [range(side) for side in self._thread_tile[:rank]]
        return [offset + reduction_offsets for offset in itertools.product(*output_ranges)]

    def _emit_thread_indices(self) -> None:
        """Define `lane` (the index in a split reduction), `i<loop>` and `active` for the thread."""
        source, tiling, problem = self.source, self._tiling, self.problem
        lane_stride, lane_count = self._lane_stride, self._split_lane_count
        source.emit_line(f"const int lane = threadIdx.x / {lane_stride} % {lane_count};")
        source.emit_line(
            f"const int thread_tile_index = threadIdx.x % {lane_stride}"
            f" + threadIdx.x / {lane_stride * lane_count} * {lane_stride};"
        )

        # Without a tiled loop, the block tile is a single thread tile.
        active_conditions = ["true" if problem.tiled_loops else "!thread_tile_index"]
        block_tile_counts = count_block_tiles(problem, tiling)
        block_tile_stride = 1
        for loop in sorted(range(problem.rank), key=lambda loop: loop != tiling.fastest_loop):
            tile_index = f"block_tile_index / {block_tile_stride} % {block_tile_counts[loop]}"
            block_tile_stride *= block_tile_counts[loop]
            if loop in problem.tiled_loops:
                thread_count = tiling.thread_counts[loop]
                is_fastest = loop == tiling.fastest_loop
                thread_stride = 1 if is_fastest else tiling.thread_counts[tiling.fastest_loop or 0]
                thread_index = f"thread_tile_index / {thread_stride} % {thread_count}"
                tile_index += f" * {thread_count} + {thread_index}"
            if loop == problem.sample_loop:
                tile_stride, index_limit = 1, self._get_element_stride(loop)
            else:
                tile_stride, index_limit = self._thread_tile[loop], problem.extents[loop]
            source.emit_line(f"const int i{loop} = ({tile_index}) * {tile_stride};")
            active_conditions.append(f"i{loop} < {index_limit}")

        source.emit_line(f"const bool active = {' && '.join(active_conditions)};")
        if lane_count > 1:
            source.emit_line("const unsigned active_mask = __ballot_sync(~0u, active);")

    def _get_element_stride(self, loop: int) -> int:
        """Return the distance along `loop` between consecutive elements of a thread tile.

        Samples are interleaved between threads, so that adjacent threads access adjacent rows.
        """
        if loop == self.problem.sample_loop:
            return self.problem.extents[loop] // self._thread_tile[loop]
        return 1

    def _emit_epilogue_loads(self, result_offsets: list[TileOffset]) -> None:
        """Load the epilogue's operands early, so that their latency overlaps with the reduction."""
        for operand, offset in itertools.product(self.kernel.loads, result_offsets):
            if all(loop < self.problem.rank for loop in operand.loops):
                self.emit_value(operand, offset)

    def emit_epilogue(self, result_offsets: list[TileOffset]) -> None:
        # State is updated in place, so all results are computed before the first store.
        for result, offset in itertools.product(self.kernel.stores, result_offsets):
            self.emit_value(result, offset)
        for result in self.kernel.stores:
            self.emit_stores(result, result_offsets)

    def _emit_reduction(self, node: Node, result_offsets: list[TileOffset]) -> None:
        """Compute the reduction `node` at each of `result_offsets`, and cache the results."""
        source, c_type = self.source, C_TYPES[node.dtype]
        initial_value = format_literal(get_initial_value(node), node.dtype)
        accumulators = {
            offset: source.declare_variable(c_type, initial_value) for offset in result_offsets
        }

        inner_loop = len(self._thread_tile) - 1
        with ExitStack() as outer_scopes:
            for loop in range(self.problem.rank, inner_loop):
                header = f"for (int i{loop} = 0; i{loop} < {self.format_extent(loop)}; i{loop}++)"
                outer_scopes.enter_context(source.open_scope(header))

            if chunk_length := get_chunk_length(node):  # The chunk index is i0.
                start = f"i0 * {chunk_length}"
                stop = f"minimum(batch_size, (i0 + 1) * {chunk_length})"
            else:
                start, stop = "0", self.format_extent(inner_loop)

            # The main loop has the same trip count in every lane, which helps unrolling.
            # The remainder loop then processes single elements.
            width = self._thread_tile[inner_loop]
            stride = width * self._split_lane_count
            main_length = f"maximum({stop} - {start}, 0) / {stride} * {stride}"
            main_stop = source.declare_variable("const int", f"{start} + {main_length}")
            unroll_factor = self._tiling.unroll_factor
            self._emit_inner_loop(node, accumulators, start, main_stop, width, unroll_factor)
            self._emit_inner_loop(node, accumulators, main_stop, stop, 1, unroll_factor=width)

        # Combine the lanes of a split reduction with a butterfly exchange.
        for stage in range(self._split_lane_count.bit_length() - 1):
            lane_mask = self._lane_stride << stage
            for accumulator in accumulators.values():
                shuffle = f"__shfl_xor_sync(active_mask, {accumulator}, {lane_mask})"
                self._emit_accumulation(node, accumulator, source.declare_variable(c_type, shuffle))

        result = self.kernel.fused_nodes[0]
        for offset, accumulator in accumulators.items():
            self.cache_value(result, offset, accumulator)

    def format_extent(self, loop: int) -> str:
        extent = self.kernel.loop_extents[loop]
        return "batch_size" if extent is SAMPLES else str(extent)

    def _emit_inner_loop(
        self,
        node: Node,
        accumulators: dict[TileOffset, str],
        start: str,
        stop: str,
        width: int,
        unroll_factor: int,
    ) -> None:
        """Accumulate indices `start` to `stop`, with `width` indices per lane and iteration."""
        source = self.source
        # Variables that the loop body declares go out of scope after it.
        outer_value_cache = dict(self.value_cache)
        outer_thread_tile = self._thread_tile
        self._thread_tile = (*outer_thread_tile[:-1], width)

        index = f"i{len(outer_thread_tile) - 1}"
        stride = width * self._split_lane_count
        header = (
            f"for (int {index} = {start} + lane * {width}; {index} < {stop}; {index} += {stride})"
        )
        source.emit_line(f"#pragma unroll {unroll_factor}")
        with source.open_scope(header):
            for inner_offset in range(width):
                for result_offset, accumulator in accumulators.items():
                    element = self._emit_reduction_element(
                        node, (*result_offset[:-1], inner_offset)
                    )
                    self._emit_accumulation(node, accumulator, element)

        self.value_cache = outer_value_cache
        self._thread_tile = outer_thread_tile

    def _emit_reduction_element(self, node: Node, offset: TileOffset) -> str:
        """Return the value to accumulate: the operand, or the product of a contraction's two."""
        values = [self.emit_value(operand, offset) for operand in node.operands]
        if not node.op.is_contraction:
            return values[0]
        product = format_operation(ops.MULTIPLY, node.dtype, values)
        return self.source.declare_variable(C_TYPES[node.dtype], product)

    def _emit_accumulation(self, node: Node, accumulator: str, value: str) -> None:
        assert node.op.combiner
        combined = format_operation(node.op.combiner, node.dtype, [accumulator, value])
        self.source.emit_line(f"{accumulator} = {combined};")

    def emit_constant(self, value: float, dtype: str) -> str:
        return self.declare_value(dtype, format_literal(value, dtype))

    def emit_scalar(self, node: Node) -> str:
        scalar_index = self.plan.traced_graph.signature.get_scalar_index(node)
        return self.declare_value(node.dtype, f"scalar_{scalar_index}")

    def emit_iota(self, operand: Operand, offset: TileOffset) -> str:
        base_index = self._first_sample if operand.node.shape == (SAMPLES,) else "0"
        (index,) = self._format_indices(operand, offset)
        return self.declare_value(operand.node.dtype, f"{base_index} + {index}")

    def emit_elementwise(self, op: Operation, dtype: str, arguments: list[str]) -> str:
        return self.declare_value(dtype, format_operation(op, dtype, arguments))

    def declare_value(self, dtype: str, expression: str) -> str:
        return self.source.declare_variable(f"const {C_TYPES[dtype]}", expression)

    def emit_load(self, operand: Operand, offset: TileOffset) -> str:
        """Load the vector that contains `offset`, and cache all of its elements."""
        buffer = self.plan.get_buffer(operand.node)
        vector_type, vector_offsets = self._find_vector(operand, offset)
        indices = self._format_indices(operand, vector_offsets[0])
        is_shared = self._task.is_shared(buffer)
        address = format_address(buffer, indices, is_shared, self._first_sample)
        load = f"*({vector_type}*)({address})"
        vector = self.source.declare_variable(f"const {vector_type}", load)
        elements = [f"{vector}.elements[{index}]" for index in range(len(vector_offsets))]
        for element_offset, element in zip(vector_offsets, elements):
            self.cache_value(operand, element_offset, element)
        return elements[vector_offsets.index(offset)]

    def emit_stores(self, result: Operand, result_offsets: list[TileOffset]) -> None:
        buffer = self.plan.get_buffer(result.node)
        for offset in result_offsets:
            vector_type, vector_offsets = self._find_vector(result, offset)
            if offset != vector_offsets[0]:
                continue  # It was stored with the first element of its vector.
            values = [self.emit_value(result, element_offset) for element_offset in vector_offsets]
            vector = vector_type + "{{" + ", ".join(values) + "}}"
            indices = self._format_indices(result, offset)
            for address in format_store_addresses(buffer, indices, self._first_sample):
                self.source.emit_line(f"*({vector_type}*)({address}) = {vector};")

    def _find_vector(self, operand: Operand, offset: TileOffset) -> tuple[str, list[TileOffset]]:
        """Return the C++ type and the element offsets of the vector that contains `offset`."""
        vector_offsets = [offset]
        if operand.loops:
            contiguous_axis = self.plan.get_buffer(operand.node).axis_order[-1]
            loop = operand.loops[contiguous_axis]
            width = get_vector_width(self.problem, self._thread_tile, loop)
            start = offset[loop] // width * width
            vector_offsets = [
                (*offset[:loop], index, *offset[loop + 1 :])
                for index in range(start, start + width)
            ]
        return f"Vector<{C_TYPES[operand.node.dtype]}, {len(vector_offsets)}>", vector_offsets

    def _format_indices(self, operand: Operand, offset: TileOffset) -> list[str]:
        """Return a C++ expression for the index along each axis of `operand`."""
        return [
            f"i{loop} + {offset[loop] * self._get_element_stride(loop)}" for loop in operand.loops
        ]
