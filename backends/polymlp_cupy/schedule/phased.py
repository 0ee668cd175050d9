"""The plan that spreads each step over the whole GPU.

Each phase is one kernel launch, plus any cuBLAS matmuls that run concurrently with it. The launch
has two types of thread blocks:

- A *sample block* runs all per-sample tasks of the phase on a few samples. It passes intermediate
  results from task to task in shared memory.
- Any other block computes one block tile of a task that is not per-sample, such as a weight update.
"""

import math

from polymlp.trace.memory_planning import FirstFitAllocator, compute_live_ranges
from polymlp.trace.program import TracedGraph
from polymlp_cupy.schedule.passes import rewrite_for_gpu
from polymlp_cupy.schedule.plan import ExecutionPlan, ScheduleConfig, round_up_to_power_of_2
from polymlp_cupy.schedule.tasks import Task


class PhasedPlan(ExecutionPlan):
    """One launch per phase.

    Attributes:
        shared_bytes: the shared memory per block, for each phase.
    """

    def __init__(
        self, traced_graph: TracedGraph, config: ScheduleConfig, argument_count: int
    ) -> None:
        tuning, batch_size = config.tuning, config.max_batch_size
        nodes = rewrite_for_gpu(
            traced_graph.nodes, batch_size, config.replica_count, config.precision, tuning
        )
        super().__init__(traced_graph, nodes, config, Task)
        for phase_index, tasks in enumerate(self.phases):
            for task in tasks:
                task.launch_index = phase_index
        samples_per_sm = round_up_to_power_of_2(math.ceil(batch_size / config.sm_count))
        self.samples_per_block = min(tuning.max_samples_per_block, samples_per_sm)
        self.shared_bytes = list(map(self._allocate_shared_memory, self.phases))
        self.workspace_bytes = self._allocate_workspace(argument_count)

    def _allocate_shared_memory(self, phase: list[Task]) -> int:
        """Assign shared memory to the buffers that a sample block writes and then reads.

        A buffer that does not fit remains in the workspace. Returns the peak usage in bytes.
        """
        tasks = [task for task in phase if task.per_sample]
        live_ranges = compute_live_ranges(task.accessed_buffers for task in tasks)
        capacity_bytes = self.config.max_shared_bytes // self.config.tuning.min_blocks_per_sm
        allocator = FirstFitAllocator(capacity_bytes)
        for task_index, task in enumerate(tasks):
            for buffer in task.writes:
                has_later_reader = live_ranges[buffer].last_use > task_index
                if not has_later_reader:
                    continue
                size_bytes = buffer.compute_size_bytes(self.samples_per_block, is_shared=True)
                buffer.shared_offset = allocator.allocate_range(size_bytes, live_ranges[buffer])
                if buffer.shared_offset is not None:
                    buffer.shared_launch = task.launch_index
        return allocator.peak_bytes
