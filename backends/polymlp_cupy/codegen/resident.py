"""The source for a `ResidentPlan`: one function that loops over all epochs and steps of a call."""

import math
from typing import NamedTuple

from polymlp.trace import ops
from polymlp.trace.arguments import ArgumentLayout
from polymlp_cupy.codegen.arguments import format_header_field
from polymlp_cupy.codegen.copies import format_row_index, get_row_length
from polymlp_cupy.codegen.module import CudaModule, LaunchConfig
from polymlp_cupy.schedule.resident import ResidentPlan
from polymlp_cupy.schedule.tasks import Buffer, Task

_FUNCTION_NAME = "run_epochs"


class _PrefetchedElement(NamedTuple):
    """An element of the next batch, which a thread holds in a register."""

    buffer: Buffer
    element: str
    variable: str


class ResidentModule(CudaModule[ResidentPlan]):
    """A prefetch has three parts, a phase apart, so that no thread waits for global memory.

    A step first stores the registers that hold its batch, and loads the row indices of the next
    batch. After the second phase, it loads those rows into the registers.
    """

    def __init__(self, plan: ResidentPlan, argument_layout: ArgumentLayout) -> None:
        super().__init__(plan, argument_layout)
        source = self._source
        with self._open_function(_FUNCTION_NAME):
            for name in "rows_per_epoch", "epoch_count", "returns_epoch_states":
                source.emit_line(f"const int {name} = {format_header_field(name)};")
            self._prefetched = self._declare_prefetched_elements()
            self._emit_prefetch(self._emit_row_loads("0"))
            self._emit_state_copies(epoch_index=None)
            source.emit_line("int step = 0;")
            with source.open_scope("for (int epoch = 0; epoch < epoch_count; epoch++)"):
                self._emit_epoch()
                with source.open_scope("if (returns_epoch_states || epoch == epoch_count - 1)"):
                    self._emit_state_copies(epoch_index="returns_epoch_states * epoch")
        self.launches = [LaunchConfig(_FUNCTION_NAME, 1, shared_bytes=plan.shared_bytes)]

    def _emit_state_copies(self, epoch_index: str | None) -> None:
        for index, buffer in enumerate(self.plan.copied_buffers):
            if epoch_index is None or buffer.node.op is ops.NEW_STATE:
                self._copies.emit_state_copy(index, "threadIdx.x", 1, epoch_index)
        self._source.emit_line("__syncthreads();")

    def _emit_epoch(self) -> None:
        source, size = self._source, self.plan.config.max_batch_size
        with source.open_scope(f"for (int row = 0; row < rows_per_epoch; row += {size}, step++)"):
            source.emit_line(f"const int batch_size = minimum(rows_per_epoch - row, {size});")
            source.emit_line("const int first_sample = 0, sample_count = batch_size;")
            source.emit_line("const long long order_offset = epoch * rows_per_epoch + row;")
            self._emit_scalar_loads(self.plan.tasks)
            self._emit_prefetched_stores()
            next_rows = self._emit_row_loads("(int)order_offset + batch_size")
            first_phases, other_phases = self.plan.phases[:2], self.plan.phases[2:]
            self._emit_phases(first_phases)
            self._emit_prefetch(next_rows)
            self._emit_phases(other_phases)

    def _emit_phases(self, phases: list[list[Task]]) -> None:
        prefetched_buffers = {prefetched.buffer for prefetched in self._prefetched}
        for tasks in phases:
            for task in tasks:
                if prefetched_buffers.isdisjoint(task.writes):
                    self._emit_sequential_task(task)
            self._source.emit_line("__syncthreads();")

    def _declare_prefetched_elements(self) -> list[_PrefetchedElement]:
        """Inputs with too many elements per thread are left to an ordinary gather."""
        thread_count, prefetched = self._tuning.threads_per_block, []
        for buffer in (task.writes[0] for task in self.plan.tasks if task.kind == "gather"):
            element_count = self.plan.config.max_batch_size * get_row_length(buffer)
            elements_per_thread = math.ceil(element_count / thread_count)
            if elements_per_thread > self._tuning.max_prefetched_elements_per_thread:
                continue
            for start in range(0, element_count, thread_count):
                variable = self._source.declare_variable(self._copies.get_input_type(buffer), "0")
                element = f"((int)threadIdx.x + {start})"
                prefetched.append(_PrefetchedElement(buffer, element, variable))
        return prefetched

    def _emit_row_loads(self, order_offset: str) -> list[str]:
        """Return a variable with the row of each prefetched element, clamped to the call's rows."""
        rows = []
        for buffer, element, _ in self._prefetched:
            position = f"{order_offset} + {element} / {get_row_length(buffer)}"
            clamped_position = f"minimum({position}, epoch_count * rows_per_epoch - 1)"
            rows.append(self._source.declare_variable("int", format_row_index(clamped_position)))
        return rows

    def _emit_prefetch(self, rows: list[str]) -> None:
        for (buffer, element, variable), row in zip(self._prefetched, rows):
            load = self._copies.format_batch_element(buffer, row, element)
            self._source.emit_line(f"{variable} = {load};")

    def _emit_prefetched_stores(self) -> None:
        for buffer, element, variable in self._prefetched:
            with self._source.open_scope(f"if ({element} < batch_size * {get_row_length(buffer)})"):
                self._copies.emit_gathered_store(buffer, element, variable)
