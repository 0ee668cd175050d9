"""The values of a kernel's nodes over one register tile, each loaded or computed once."""

from polymlp.trace.evaluation import TileEvaluator, TileOffset
from polymlp.trace.graph import SAMPLES, Node, Operand
from polymlp.trace.ops import Operation
from polymlp_llvm.codegen.builder import Function, Value
from polymlp_llvm.codegen.loop_nest import LoopContext, LoopSpec
from polymlp_llvm.codegen.operations import emit_elementwise
from polymlp_llvm.schedule.buffers import ComputeTask
from polymlp_llvm.schedule.plan import ExecutionPlan


class TileContext(LoopContext, TileEvaluator[Value]):
    """A loop context with the parameters of `TaskFunction` and a cache of the emitted values.

    Attributes:
        remainder_mask: The valid lanes, where a vector can extend past the end of a reduction.
        packed_column: A stack slot with the first column of the slice that is in the panel.
    """

    def __init__(self, function: Function, plan: ExecutionPlan, task: ComputeTask) -> None:
        LoopContext.__init__(self, function, plan, task)
        TileEvaluator.__init__(self, task.kernel)
        self.scalars = {node: function.add_parameter(node.dtype) for node in self.kernel.scalars}
        self.sample_count = function.add_parameter("int64")
        self.chunk_index = function.add_parameter("int64")
        self.first_sample = function.add_parameter("int64")
        self.nonfinite_flag = function.add_parameter("ptr") if task.writes_external else None
        self.lanes = 1
        self.remainder_mask: Value | None = None
        if task.panel:
            self.packed_column = function.allocate_stack(8)
            self.packed_column.store(function.as_value(-1))

    def make_loop_spec(self, loop: int) -> LoopSpec:
        extent, step = self.extents[loop], self.steps[loop]
        # If one tile covers a whole block, the run-time sample count is irrelevant.
        is_dynamic = self.kernel.loop_extents[loop] is SAMPLES and step < extent
        return LoopSpec(loop, self.sample_count if is_dynamic else extent, step)

    def start_region(self, lanes: int) -> None:
        """Start straight-line code on vectors of `lanes` elements, with empty caches."""
        self.lanes = lanes
        self.value_cache = {}
        self.tile_addresses = {}

    def emit_load(self, operand: Operand, offset: TileOffset) -> Value:
        """Load a vector, or broadcast one element. A partial sum is the sum of its replicas."""
        varies_by_lane = self.vector_loop in operand.loops
        loaded_lanes = self.lanes if varies_by_lane else 1
        mask = self.emit_bounds_mask(operand, offset)
        first_replica, *other_replicas = (
            address.load(operand.node.dtype, loaded_lanes, mask)
            for address in self.emit_replica_addresses(operand, offset)
        )
        value = sum(other_replicas, first_replica)
        return value if varies_by_lane else value.splat(self.lanes)

    def emit_constant(self, value: float, dtype: str) -> Value:
        return self.function.make_constant(value, dtype, self.lanes)

    def emit_scalar(self, node: Node) -> Value:
        return self.scalars[node].splat(self.lanes)

    def emit_iota(self, operand: Operand, offset: TileOffset) -> Value:
        (loop,) = operand.loops
        index = self.indices[loop] + offset[loop]
        if operand.node.shape == (SAMPLES,):
            index += self.first_sample
        indices = index.cast("int32").splat(self.lanes)
        if loop == self.vector_loop:
            indices += self.function.make_lane_indices(self.lanes)
        return indices

    def emit_elementwise(self, op: Operation, dtype: str, arguments: list[Value]) -> Value:
        return emit_elementwise(op, dtype, arguments)

    def emit_bounds_mask(self, operand: Operand, offset: TileOffset) -> Value | None:
        """Return the lanes inside an unpadded row, or None if the access needs no mask."""
        loop, buffer = self.vector_loop, self.buffers[operand]
        is_unpadded = buffer.is_external or (buffer.has_packed_rows and self.is_sparse_update)
        if loop is None or loop not in operand.loops or not is_unpadded:
            return None
        if loop >= self.rank:
            return self.remainder_mask
        if self.clamps_last_tile(loop) or self.extents[loop] % self.steps[loop] == 0:
            return None
        remaining_count = self.extents[loop] - offset[loop] - self.indices[loop]
        return self.function.emit_prefix_mask(remaining_count, self.lanes)
