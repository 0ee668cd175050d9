"""The base of execution plans: the tasks of a step in phases, and the location of each buffer.

A *phase* is a group of tasks between two barriers. Buffers in global memory are in one allocation,
the *workspace*.
"""

import math
from typing import NamedTuple

from polymlp.axes import replace_item
from polymlp.trace.graph import SAMPLES, Node, Operand, resolve_shape
from polymlp.trace.memory_planning import round_up
from polymlp.trace.ops import Cost
from polymlp.trace.program import TracedGraph
from polymlp.trace.scheduling import group_into_phases
from polymlp_cupy.schedule.passes import get_chunk_length
from polymlp_cupy.schedule.tasks import Buffer, Task, create_tasks
from polymlp_cupy.schedule.tiling import MemoryAccess, TilingProblem
from polymlp_cupy.schedule.tuning import TuningConfig

_ARGUMENT_BYTES = 8  # Arguments are int64.
_EXPENSIVE_COSTS = {Cost.DIVISION, Cost.SQUARE_ROOT, Cost.TRANSCENDENTAL}


class ScheduleConfig(NamedTuple):
    """Everything that a plan depends on, besides the traced step."""

    max_batch_size: int
    precision: str
    sm_count: int
    """The streaming multiprocessors that one replica can expect to use."""
    max_shared_bytes: int
    """The shared memory that one block may use, if it has an SM to itself."""
    tuning: TuningConfig
    replica_count: int = 1
    """Rounded down: the plan runs with any count."""


class ExecutionPlan:
    """The schedule of one traced step. A subclass allocates shared memory, and then the workspace.

    Args:
        nodes: those of `traced_graph`, after any rewrites.

    Attributes:
        phases: the tasks of each phase, in execution order.
        copied_buffers: the state and the constant tensors. They are copied in before the first
            step, and updated state is copied out after the last.
        samples_per_block: the samples that one block passes through the per-sample tasks.
        workspace_bytes: the size of the workspace.
    """

    samples_per_block: int
    workspace_bytes: int

    def __init__(
        self,
        traced_graph: TracedGraph,
        nodes: list[Node],
        config: ScheduleConfig,
        task_type: type[Task],
    ) -> None:
        self.traced_graph, self.config = traced_graph, config
        self.tasks, self._buffers = create_tasks(nodes, config.tuning, task_type)
        self.phases = group_into_phases(self.tasks)
        self.copied_buffers = [
            buffer for buffer in self._buffers.values() if buffer.node.op.is_persistent
        ]

    def get_buffer(self, node: Node) -> Buffer:
        """Return the buffer of `node`. Old and new state share one."""
        return self._buffers[node.storage_key]

    def build_tiling_problem(self, task: Task) -> TilingProblem:
        """Return the input of `choose_tiling` for a compute task."""
        kernel, config = task.kernel, self.config
        rank = len(kernel.shape)
        chunk_length = get_chunk_length(kernel.reduction)
        if kernel.per_sample:
            sample_count = self.samples_per_block
        else:
            sample_count = chunk_length or config.max_batch_size
        extents = resolve_shape(kernel.loop_extents, sample_count)
        if kernel.indexing:  # Its reduction loop cannot be split across lanes.
            extents = extents[:rank] + (1,) * (len(extents) - rank)
        if kernel.scatter:  # A thread then has several rows, which are interleaved.
            axis = kernel.scatter.indexed_loop
            row_length = math.prod(extents) // extents[axis]
            max_row_count = max(1, config.tuning.max_scatter_threads // row_length)
            extents = replace_item(extents, axis, min(extents[axis], max_row_count))

        # Loop 0 of a partial reduction is the chunk index, and a block handles only one chunk.
        tileable_loops = range(1 if chunk_length else 0, rank)
        longest_loops = sorted(tileable_loops, key=lambda loop: -extents[loop])

        def describe_access(operand: Operand, is_load: bool) -> MemoryAccess:
            buffer = self.get_buffer(operand.node)
            # A store writes every copy of the buffer, so it costs as much as the slowest.
            is_shared = task.is_shared(buffer) and (is_load or buffer.workspace_offset is None)
            is_in_reduction = is_load and any(loop >= rank for loop in operand.loops)
            loops = tuple(operand.loops[axis] for axis in buffer.axis_order)
            return MemoryAccess(loops, is_shared, is_in_reduction)

        loads = [describe_access(operand, is_load=True) for operand in kernel.loads]
        stores = [describe_access(operand, is_load=False) for operand in kernel.stores]
        epilogue_instructions = sum(
            config.tuning.expensive_op_instructions if op.cost in _EXPENSIVE_COSTS else 1
            for op in kernel.elementwise_ops
        )
        sample_blocks_per_sm = config.max_batch_size / self.samples_per_block / config.sm_count
        return TilingProblem(
            extents=extents,
            rank=rank,
            tiled_loops=tuple(longest_loops[:2]),
            sample_loop=kernel.shape.index(SAMPLES) if kernel.per_sample else None,
            accesses=(*loads, *stores),
            epilogue_instructions=epilogue_instructions,
            blocks_per_sm=(
                min(config.tuning.resident_blocks_per_sm, max(1, sample_blocks_per_sm))
                if task.per_sample
                else 1
            ),
            sm_count=config.sm_count,
            is_sequential=task.is_sequential,
            max_tile_side=1 if kernel.indexing else config.tuning.max_thread_tile_side_elements,
        )

    def _allocate_workspace(self, argument_count: int) -> int:
        """Assign a workspace offset to each buffer that a task cannot access in shared memory.

        The workspace starts with `argument_count` arguments, and 2 more for each copied buffer.
        Returns its size in bytes.
        """
        sample_count = round_up(self.config.max_batch_size, self.samples_per_block)
        alignment_bytes = self.config.tuning.buffer_alignment_bytes
        size_bytes = _ARGUMENT_BYTES * (argument_count + 2 * len(self.copied_buffers))
        for task in self.tasks:
            for buffer in task.accessed_buffers:
                if buffer.workspace_offset is None and not task.is_shared(buffer):
                    offset = round_up(size_bytes, alignment_bytes)
                    buffer.workspace_offset = offset
                    size_bytes = offset + buffer.compute_size_bytes(sample_count)
        return round_up(size_bytes, alignment_bytes)  # The next replica's workspace may follow.


def round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
