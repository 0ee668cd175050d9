"""The plan that keeps a small network in one block's shared memory, for a whole call.

One launch runs every step. The barrier between phases is `__syncthreads`, and each replica is one
block.
"""

import math
from dataclasses import dataclass

from polymlp.trace import ops
from polymlp.trace.graph import resolve_shape
from polymlp.trace.memory_planning import FirstFitAllocator, compute_live_ranges, round_up
from polymlp.trace.program import TracedGraph
from polymlp_cupy.schedule.plan import ExecutionPlan, ScheduleConfig, round_up_to_power_of_2
from polymlp_cupy.schedule.tasks import Buffer, Task


@dataclass(eq=False)
class _ResidentTask(Task):
    @property
    def per_sample(self) -> bool:
        """False, so that each dependency starts a phase and independent tasks share a barrier."""
        return False

    @property
    def is_sequential(self) -> bool:
        return True


class ResidentPlan(ExecutionPlan):
    """Activations are in shared memory, followed by as much of the state as fits.

    Attributes:
        shared_bytes: the shared memory of the block.
    """

    def __init__(
        self, traced_graph: TracedGraph, config: ScheduleConfig, argument_count: int
    ) -> None:
        super().__init__(traced_graph, traced_graph.nodes, config, _ResidentTask)
        batch_size, tile_side = config.max_batch_size, config.tuning.max_thread_tile_side_elements
        # Every thread tile must divide it.
        self.samples_per_block = min(
            round_up_to_power_of_2(batch_size), round_up(batch_size, tile_side)
        )
        self.shared_bytes = self._allocate_temporaries()
        self._allocate_state()
        self.workspace_bytes = self._allocate_workspace(argument_count)

    def _allocate_temporaries(self) -> int:
        """Return the peak usage in bytes. Buffers reuse memory only across a barrier."""
        accesses = ([b for task in tasks for b in task.accessed_buffers] for tasks in self.phases)
        allocator = FirstFitAllocator()
        for buffer, live_range in compute_live_ranges(accesses).items():
            if not buffer.node.op.is_persistent:
                offset = allocator.allocate_range(self._measure_bytes(buffer), live_range)
                buffer.shared_offset, buffer.shared_launch = offset, 0
        return allocator.peak_bytes

    def _allocate_state(self) -> None:
        """The weights must be in shared memory. Moments are read once a step, so they need not."""
        weights = {b for task in self.tasks if task.kernel.per_sample for b in task.reads}
        for buffer in sorted(self.copied_buffers, key=lambda buffer: buffer not in weights):
            stop_bytes = self.shared_bytes + self._measure_bytes(buffer)
            if buffer in weights or stop_bytes <= self.config.max_shared_bytes:
                buffer.shared_offset, buffer.shared_launch = self.shared_bytes, 0
                self.shared_bytes = stop_bytes

    def _measure_bytes(self, buffer: Buffer) -> int:
        return buffer.compute_size_bytes(self.samples_per_block, is_shared=True)

    def count_iterations(self) -> int:
        """Return the iterations of all loop nests in one step, which are mostly multiply-adds."""
        kernels = [task.kernel for task in self.tasks]
        shapes = [k.loop_extents if k.reduction or k.scatter else k.shape for k in kernels]
        return sum(math.prod(resolve_shape(s, self.config.max_batch_size)) for s in shapes)


def try_plan_resident(
    traced_graph: TracedGraph, config: ScheduleConfig, argument_count: int
) -> ResidentPlan | None:
    """Return the plan if it fits in shared memory and should be faster than a `PhasedPlan`."""
    tuning, operations = config.tuning, {node.op for node in traced_graph.nodes}
    # Steps that update nothing are independent, so one block should not run them in sequence.
    is_training = ops.NEW_STATE in operations
    if not (tuning.allows_resident_kernel and is_training) or ops.ALL_REDUCE_INPUT in operations:
        return None
    plan = ResidentPlan(traced_graph, config, argument_count)
    # The fraction of the block's time that spreading the step over its share of SMs would save.
    parallel_gain = 1 - tuning.resident_efficiency_ratio / config.sm_count
    is_faster = parallel_gain * plan.count_iterations() <= tuning.launch_overhead_iterations
    return plan if is_faster and plan.shared_bytes <= config.max_shared_bytes else None
