"""The source for a `PhasedPlan`: one `__global__` function per phase, and three utilities."""

import math

from polymlp.trace import ops
from polymlp.trace.arguments import ArgumentLayout
from polymlp.trace.graph import resolve_shape
from polymlp_cupy.codegen.arguments import format_header_field
from polymlp_cupy.codegen.module import CudaModule, LaunchConfig
from polymlp_cupy.schedule.phased import PhasedPlan
from polymlp_cupy.schedule.tasks import Task


class PhasedModule(CudaModule[PhasedPlan]):
    """The functions of a step that takes several launches.

    Attributes:
        phases: the launch of each phase, or None for a phase without generated code. It runs the
            step that is `step_offset` full batches beyond the header's counters.
        copy_in: copies the state and the constant tensors into the workspace.
        copy_out: copies the updated state out, to index `step_offset` of any epoch axis.
        advance_counters: adds `step_offset` steps and `batch_size` rows to the header's counters.
    """

    def __init__(self, plan: PhasedPlan, argument_layout: ArgumentLayout) -> None:
        super().__init__(plan, argument_layout)
        self.phases = [self._emit_phase(phase_index) for phase_index in range(len(plan.phases))]
        self.copy_in = self._emit_state_copies("copy_in", is_copy_out=False)
        self.copy_out = self._emit_state_copies("copy_out", is_copy_out=True)
        self.advance_counters = self._emit_advance_counters()
        utilities = self.copy_in, self.copy_out, self.advance_counters
        self.launches = [*filter(None, self.phases), *utilities]

    def _emit_phase(self, phase_index: int) -> LaunchConfig | None:
        source, plan = self._source, self.plan
        tasks = [task for task in plan.phases[phase_index] if task.is_generated]
        if not tasks:
            return None
        per_sample_tasks = [task for task in tasks if task.per_sample]
        other_tasks = [task for task in tasks if not task.per_sample]

        function_name = f"phase{phase_index}"
        with self._open_function(function_name):
            completed_steps = format_header_field("completed_steps")
            source.emit_line(f"const long long step = {completed_steps} + step_offset;")
            self._emit_scalar_loads(tasks)
            fixed_block_count = self._emit_fixed_blocks(other_tasks)
            if per_sample_tasks:
                self._emit_sample_block(per_sample_tasks, fixed_block_count)
        return LaunchConfig(
            function_name,
            fixed_block_count,
            has_sample_blocks=bool(per_sample_tasks),
            shared_bytes=plan.shared_bytes[phase_index],
        )

    def _emit_fixed_blocks(self, tasks: list[Task]) -> int:
        """Assign one block to each block tile of `tasks`, and return the number of blocks."""
        source = self._source
        emitters = [self._make_emitter(task) for task in tasks]
        # Matmuls take longest, so they get the lowest block indices and start first.
        emitters.sort(key=lambda emitter: not emitter.kernel.is_contraction)
        block_count = 0
        for emitter in emitters:
            first_block = block_count
            block_count += emitter.block_tile_count
            with source.open_scope(f"if (blockIdx.x < {block_count})"):
                source.emit_line(f"const int block_tile_index = blockIdx.x - {first_block};")
                emitter.emit_block_tile()
                source.emit_line("return;")
        return block_count

    def _emit_sample_block(self, tasks: list[Task], first_block: int) -> None:
        """Run the per-sample `tasks` in sequence, in each block from index `first_block` on."""
        source, plan = self._source, self.plan
        first_sample = f"(blockIdx.x - {first_block}) * {plan.samples_per_block}"
        sample_count = f"minimum(batch_size - first_sample, {plan.samples_per_block})"
        completed_rows = format_header_field("completed_rows")
        batch_offset = f"{completed_rows} + step_offset * {plan.config.max_batch_size}LL"
        source.emit_line(f"const int first_sample = {first_sample};")
        source.emit_line(f"const int sample_count = {sample_count};")
        source.emit_line(f"const long long order_offset = {batch_offset} + first_sample;")

        for task_index, task in enumerate(tasks):
            # Gathers come first and depend on no other task, so they need no barrier.
            if task_index > 0 and task.kind != "gather":
                source.emit_line("__syncthreads();")
            self._emit_sequential_task(task)

    def _emit_state_copies(self, function_name: str, is_copy_out: bool) -> LaunchConfig:
        """Emit a function in which each copied buffer has its own blocks."""
        thread_count = self._tuning.threads_per_block
        elements_per_block = thread_count * self._tuning.state_copy_elements_per_thread
        epoch_index, first_block = "step_offset" if is_copy_out else None, 0
        with self._open_function(function_name):
            for index, buffer in enumerate(self.plan.copied_buffers):
                if is_copy_out and buffer.node.op is not ops.NEW_STATE:
                    continue
                element_count = math.prod(resolve_shape(buffer.node.shape, 1))
                block_count = math.ceil(element_count / elements_per_block)
                first_element = f"(blockIdx.x - {first_block}) * {thread_count} + threadIdx.x"
                first_block += block_count
                with self._source.open_scope(f"if (blockIdx.x < {first_block})"):
                    self._copies.emit_state_copy(index, first_element, block_count, epoch_index)
                    self._source.emit_line("return;")
        return LaunchConfig(function_name, first_block)

    def _emit_advance_counters(self) -> LaunchConfig:
        source, function_name = self._source, "advance_counters"
        with self._open_function(function_name), source.open_scope("if (threadIdx.x == 0)"):
            source.emit_line(f"{format_header_field('completed_steps')} += step_offset;")
            source.emit_line(f"{format_header_field('completed_rows')} += batch_size;")
        return LaunchConfig(function_name, fixed_block_count=1)
