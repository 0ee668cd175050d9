"""Launching the generated functions for one call, directly or as CUDA graphs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from polymlp.programs import Batches, Exchange
from polymlp.trace.graph import resolve_shape
from polymlp.types import Array
from polymlp_cupy.codegen.module import CudaModule, LaunchConfig
from polymlp_cupy.codegen.phased import PhasedModule
from polymlp_cupy.codegen.resident import ResidentModule
from polymlp_cupy.runtime.cublas import CublasHandle
from polymlp_cupy.runtime.device import Gpu, Workspaces
from polymlp_cupy.runtime.matmuls import iter_matmul_launchers
from polymlp_cupy.schedule.tasks import Buffer, Task


class Launcher[Module: CudaModule[Any]](ABC):
    """Compiles `module`, and runs it."""

    def __init__(self, gpu: Gpu, module: Module) -> None:
        self._gpu, self.module = gpu, module
        shared_bytes = {launch.function_name: launch.shared_bytes for launch in module.launches}
        self._kernels = gpu.compile_module(module.source_code, shared_bytes)

    @abstractmethod
    def launch_call(self, workspaces: Workspaces, batches: Batches) -> None:
        """Enqueue all the work of a call, whose arguments are in `workspaces`."""

    def _launch_kernel(
        self,
        launch: LaunchConfig,
        workspaces: Workspaces,
        step_offset: int = 0,
        batch_size: int = 0,
        handle: CublasHandle | None = None,
    ) -> None:
        """Launch a generated function. `handle`, which `launch_concurrently` passes, is unused."""
        block_count = launch.fixed_block_count
        if launch.has_sample_blocks:
            block_count += math.ceil(batch_size / self.module.plan.samples_per_block)
        if block_count == 0:
            return
        kernel = self._kernels[launch.function_name]
        thread_count = self._gpu.tuning.threads_per_block
        arguments = np.uint64(workspaces.address), np.int32(step_offset), np.int32(batch_size)
        grid = block_count, workspaces.replica_count
        kernel(grid, (thread_count,), arguments, shared_mem=launch.shared_bytes)


class ResidentLauncher(Launcher[ResidentModule]):
    def launch_call(self, workspaces: Workspaces, batches: Batches) -> None:
        (launch,) = self.module.launches
        self._launch_kernel(launch, workspaces)


class PhasedLauncher(Launcher[PhasedModule]):
    def __init__(self, gpu: Gpu, module: PhasedModule) -> None:
        super().__init__(gpu, module)
        task_kinds = {task.kind for task in module.plan.tasks}
        if "cublas" in task_kinds:
            gpu.create_cublas_handles()
        self._has_all_reduce = "all_reduce" in task_kinds
        self._graphs: dict[tuple[int, int, int], Callable[[], None]] = {}

    def launch_call(self, workspaces: Workspaces, batches: Batches) -> None:
        self._launch_kernel(self.module.copy_in, workspaces)
        for epoch in range(batches.epoch_count):
            self._launch_epoch(workspaces, batches)
            if batches.returns_epoch_states:
                self._launch_kernel(self.module.copy_out, workspaces, step_offset=epoch)
        if not batches.returns_epoch_states:
            self._launch_kernel(self.module.copy_out, workspaces)

    def _launch_epoch(self, workspaces: Workspaces, batches: Batches) -> None:
        row_count = batches.n_rows // batches.epoch_count
        if self._has_all_reduce:  # A graph cannot return to Python.
            self._launch_and_advance(workspaces, row_count, batches.exchange)
            return
        rows_per_graph = self._gpu.tuning.steps_per_graph * batches.size
        replay_count, remaining_row_count = divmod(row_count, rows_per_graph)
        for _ in range(replay_count):
            self._replay_graph(workspaces, rows_per_graph)
        if batches.epoch_count == 1:  # These steps do not repeat, so a capture would gain nothing.
            self._launch_steps(workspaces, remaining_row_count)
        elif remaining_row_count:
            self._replay_graph(workspaces, remaining_row_count)

    def _launch_and_advance(
        self, workspaces: Workspaces, row_count: int, exchange: Exchange | None = None
    ) -> None:
        """Launch the steps for the next `row_count` rows, and then advance the counters."""
        self._launch_steps(workspaces, row_count, exchange)
        step_count = math.ceil(row_count / self.module.plan.config.max_batch_size)
        self._launch_kernel(self.module.advance_counters, workspaces, step_count, row_count)

    def _replay_graph(self, workspaces: Workspaces, row_count: int) -> None:
        key = workspaces.address, workspaces.replica_count, row_count  # Its launches contain these.
        if key not in self._graphs:
            if len(self._graphs) == self._gpu.tuning.max_cached_graphs:
                self._graphs.clear()
            launch_contents = partial(self._launch_and_advance, workspaces, row_count)
            self._graphs[key] = self._gpu.capture_graph(launch_contents)
        self._graphs[key]()

    def _launch_steps(
        self, workspaces: Workspaces, row_count: int, exchange: Exchange | None = None
    ) -> None:
        plan = self.module.plan
        for step_offset, first_row in enumerate(range(0, row_count, plan.config.max_batch_size)):
            batch_size = min(plan.config.max_batch_size, row_count - first_row)
            for launch, tasks in zip(self.module.phases, plan.phases):
                launchers: list[Callable[[CublasHandle], None]] = []
                for task in tasks:
                    if task.kind == "cublas":
                        launchers += iter_matmul_launchers(plan, task, workspaces, batch_size)
                    elif task.kind == "all_reduce":
                        assert exchange
                        self._run_all_reduce(task, workspaces, exchange)
                if launch is not None:
                    arguments = launch, workspaces, step_offset, batch_size
                    launchers.append(partial(self._launch_kernel, *arguments))
                if launchers:
                    self._gpu.launch_concurrently(launchers)

    def _run_all_reduce(self, task: Task, workspaces: Workspaces, exchange: Exchange) -> None:
        gradients = [_view_buffer(workspaces.memory, buffer) for buffer in task.reads]
        totals = exchange(list(map(self._gpu.xp.ascontiguousarray, gradients)))
        for gradient, total in zip(gradients, totals):
            gradient[...] = total


def _view_buffer(memory: Array, buffer: Buffer) -> Array:
    """Return `buffer`, which has no sample axis, as an array without its padding."""
    shape, strides = resolve_shape(buffer.node.shape, 1), buffer.compute_strides()
    elements = memory[buffer.workspace_offset :][: buffer.compute_size_bytes(1)]
    inner_extents = [outer // inner for outer, inner in pairwise(strides)]
    padded = elements.view(buffer.node.dtype).reshape(-1, *inner_extents)
    return padded[tuple(map(slice, shape or (1,)))]
