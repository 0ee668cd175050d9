"""The loops of a task, each chunk's range of them, and the addresses of arrays inside them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

from polymlp.trace.evaluation import TileOffset
from polymlp.trace.graph import SAMPLES, Node, Operand, resolve_shape
from polymlp_llvm.codegen.builder import Function, Value
from polymlp_llvm.schedule.arithmetic import ceil_divide
from polymlp_llvm.schedule.buffers import Buffer, ComputeTask, Task
from polymlp_llvm.schedule.plan import ExecutionPlan
from polymlp_llvm.schedule.sparse import get_nonzero_count


class LoopSpec(NamedTuple):
    loop: int
    extent: Value | int
    step: int


class TaskFunction(NamedTuple):
    """The generated function of a task. Its parameters are, in order:

    1. A pointer for each of `buffers`, and a value for each of `scalars`.
    2. `sample_count`, `chunk_index` and `first_sample`. A per-sample task processes `sample_count`
       samples from `first_sample`. Any other task processes chunk `chunk_index` of its work, for a
       batch of `sample_count`.
    3. `nonfinite_flag`, if the task `writes_external`.
    4. The fields of `prefetch.RowSource`, if it has an `interleaved_prefetch`.
    5. The fields of `sparse.SparseArguments`, if it is a sparse matmul.
    """

    name: str
    buffers: list[Buffer]
    scalars: list[Node]


@contextmanager
def emit_loop_nest(
    plan: ExecutionPlan, task: Task, specs: list[LoopSpec], chunk_index: Value
) -> Iterator[dict[int, Value]]:
    """Emit nested loops over one chunk of `task`, and yield the index of each loop.

    The chunk is a slice of `task.split_loop` if there is one. Otherwise, unless the task is
    per-sample, it is a range of the tiles in iteration order.
    """
    function = chunk_index.function
    chunk_count = plan.config.partition_count * task.chunk_count
    splits_tiles = task.split_loop is None and not task.per_sample and chunk_count > 1
    indices = {}
    with ExitStack() as stack:
        if splits_tiles:
            trip_counts = [ceil_divide(cast(int, spec.extent), spec.step) for spec in specs]
            tile_count = math.prod(trip_counts)
            start_tile, stop_tile = emit_chunk_range(tile_count, 1, chunk_index, chunk_count)
            stack.enter_context(function.emit_if(start_tile < stop_tile))
        for depth, (loop, extent, step) in enumerate(specs):
            start: Value | int = 0
            stop = extent
            if loop == task.split_loop:
                start, stop = emit_chunk_range(extent, step, chunk_index, chunk_count)
                stack.enter_context(function.emit_if(start < stop))
            elif splits_tiles:
                inner_tiles = math.prod(trip_counts[depth + 1 :])
                start = start_tile.clamp_min(0) // inner_tiles * step
                stop = ((stop_tile + (inner_tiles - 1)) // inner_tiles * step).clamp_max(extent)
            indices[loop] = stack.enter_context(function.emit_loop(start, stop, step)).index
            if splits_tiles:  # Make the range relative to this iteration, for the inner loops.
                preceding_tiles = indices[loop] // step * inner_tiles
                start_tile -= preceding_tiles
                stop_tile -= preceding_tiles
        yield indices


def emit_chunk_range(
    extent: Value | int, step: Value | int, chunk_index: Value, chunk_count: int
) -> tuple[Value, Value]:
    """Return the start and stop of one of `chunk_count` even chunks of `range(0, extent, step)`."""
    trip_count = (chunk_index.function.as_value(extent) + (step - 1)) // step
    start = chunk_index * trip_count // chunk_count * step
    stop = (chunk_index + 1) * trip_count // chunk_count * step
    return start, stop


class LoopContext:
    """The current position in a kernel's loop nest, while its function is being emitted.

    Attributes:
        rank: The number of output loops. The loops from this index on are reduction loops.
        block_count: The number of blocks that one call of the function covers.
        indices: The index of each loop that has been entered.
        tile_addresses: A cache of the current tile's address in each array.
    """

    def __init__(self, function: Function, plan: ExecutionPlan, task: ComputeTask) -> None:
        self.function = function
        self.plan = plan
        self.config = plan.config
        self.tuning = plan.config.tuning
        self.task = task
        self.kernel = task.kernel
        self.vector_loop = task.tiling.vector_loop
        self.buffers = task.buffers
        self.rank = len(self.kernel.shape)
        self.extents = resolve_shape(self.kernel.loop_extents, self.config.block_size)
        loops = range(len(self.extents))
        self.steps = [task.tiling.get_step(loop, self.config.lanes) for loop in loops]
        self.uses_bfloat16 = any(buffer.paired_axis is not None for buffer in task.reads)
        if self.uses_bfloat16:
            self.steps[-1] *= 2
        self.is_sparse_update = self.kernel.is_sparse_update(self.config.padded_batch_size)
        self.block_count = 1 if task.per_sample else self.config.block_count
        unique_buffers = dict.fromkeys((*task.buffers.values(), *task.temporaries))
        self.pointers = {buffer: function.add_parameter("ptr") for buffer in unique_buffers}
        self.indices: dict[int, Value] = {}
        self.tile_addresses: dict[Operand, Value] = {}

    @property
    def vectorizes_output(self) -> bool:
        return self.vector_loop in range(self.rank)

    @property
    def loop_order(self) -> list[int]:
        """The output loops, outermost first.

        They follow memory order, unless a matmul's vector operand is too large to reread for each
        row. A short matmul with a large result keeps memory order, because its stores dominate.
        """
        tuning = self.tuning
        order = sorted(range(self.rank), key=lambda loop: loop == self.vector_loop)
        if self.kernel.is_contraction and self.vectorizes_output:
            operand_size = self.reduction_length * self.extents[order[-1]]
            operand_bytes = operand_size * self.task.reads[0].itemsize
            result_bytes = sum(buffer.size_bytes for buffer in self.task.writes)
            is_short = self.reduction_length <= tuning.max_short_matmul_terms
            is_store_bound = is_short and operand_bytes < tuning.l2_bytes < result_bytes
            if self.task.panel or (operand_bytes > tuning.l1_bytes and not is_store_bound):
                order.insert(max(0, self.rank - 2), order.pop())
        return order

    @property
    def reduction_length(self) -> int:
        """The number of terms that one call reduces into each result."""
        if nonzero_count := get_nonzero_count(self.kernel):
            return nonzero_count
        length = math.prod(self.extents[self.rank :])
        if SAMPLES in self.kernel.loop_extents[self.rank :]:
            length *= self.block_count
        if self.task.split_loop == self.rank:
            length //= self.config.partition_count
        return length

    def has_remainder(self, loop: int) -> bool:
        """Return whether the reduction `loop` is vectorized, and its last vector may be partial."""
        is_dynamic = self.kernel.loop_extents[loop] is SAMPLES
        is_uneven = is_dynamic or self.extents[loop] % self.config.lanes > 0
        return loop == self.vector_loop and is_uneven and not self.uses_bfloat16

    @property
    def main_loop_step(self) -> int:
        """The terms per iteration of a reduction's main loop, or 0 if it has no such loop.

        The main loop covers all but the last few terms. It needs no mask, and is unrolled if the
        tile is so small that loop overhead matters.
        """
        if not self.config.has_few_registers:
            return 0
        tuning, loop = self.tuning, len(self.extents) - 1
        if not self.vectorizes_output:
            is_long = self.extents[loop] > 2 * self.steps[loop]
            return self.steps[loop] if self.has_remainder(loop) and is_long else 0
        is_long = self.extents[loop] >= tuning.min_unrolled_iterations * tuning.unroll_terms
        is_costly = self.task.tiling.cycles > tuning.min_unrolled_kernel_cycles
        return tuning.unroll_terms if self.kernel.is_contraction and is_long and is_costly else 0

    def clamps_last_tile(self, loop: int) -> bool:
        """Return whether the last tile of `loop` is shifted back to stay in the caller's arrays."""
        if self.kernel.indexing:
            return False
        if loop != self.vector_loop:
            return self.plan.options.is_zero_copy
        indexes_external = any(
            buffer.is_external and loop in operand.loops for operand, buffer in self.buffers.items()
        )
        return indexes_external and self.extents[loop] >= self.steps[loop]

    def get_byte_stride(self, operand: Operand, loop: int) -> int:
        return self.buffers[operand].byte_strides[operand.loops.index(loop)]

    def emit_tile_address(self, operand: Operand) -> Value:
        buffer = self.buffers[operand]
        axis_indices = {
            operand.loops.index(loop): index
            for loop, index in self.indices.items()
            if loop in operand.loops
        }
        return emit_element_address(self.pointers[buffer], buffer, axis_indices)

    def emit_address(self, operand: Operand, offset: TileOffset) -> Value:
        if operand not in self.tile_addresses:
            self.tile_addresses[operand] = self.emit_tile_address(operand)
        byte_count = sum(
            offset[loop] * self.get_byte_stride(operand, loop) for loop in operand.loops
        )
        return self.tile_addresses[operand].offset(byte_count)

    def emit_replica_addresses(self, operand: Operand, offset: TileOffset) -> list[Value]:
        """Return one address per replica for a partial sum that is read, and otherwise only one."""
        buffer = self.buffers[operand]
        address = self.emit_address(operand, offset)
        reads_partial_sum = buffer.is_partial_sum and operand in self.kernel.loads
        count = buffer.replica_count if reads_partial_sum else 1
        return [address.offset(replica * buffer.replica_stride_bytes) for replica in range(count)]


def emit_element_address(base: Value, buffer: Buffer, axis_indices: dict[int, Value]) -> Value:
    """Return the address of an element of `buffer`. An axis not in `axis_indices` has index 0."""
    address = base
    for axis, index in axis_indices.items():
        address = address.offset(index * buffer.byte_strides[axis])
    return address
