"""A compiled step, which runs on a copy of the state and returns the new state."""

import ctypes

import numpy as np

from polymlp.programs import Batches
from polymlp.system import require_memory
from polymlp.trace import ops
from polymlp.trace.graph import resolve_shape
from polymlp.trace.program import TracedGraph
from polymlp.types import Array
from polymlp_llvm.codegen.builder import Module
from polymlp_llvm.codegen.driver import emit_replica_loop, emit_run_function
from polymlp_llvm.runtime.autotuner import ThreadingAutotuner
from polymlp_llvm.runtime.buffer_pool import acquire_buffer, make_allocator
from polymlp_llvm.runtime.replica_runner import ReplicaRunner
from polymlp_llvm.runtime.step_runner import StepRunner
from polymlp_llvm.runtime.thread_pool import map_parallel
from polymlp_llvm.schedule.config import CompileOptions, ScheduleConfig
from polymlp_llvm.schedule.plan import ExecutionPlan

_RUN_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_RUN_REPLICAS_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class CpuProgram:
    """Implements `polymlp.programs.Program`. It is thread-safe: each call has its own workspace."""

    def __init__(self, traced_graph: TracedGraph, options: CompileOptions) -> None:
        self.plan = plan = ExecutionPlan(traced_graph, options)
        require_memory(plan.workspace_bytes, f"a batch of {options.max_batch_size:,} rows")
        module = Module(options.target.vector_bytes)
        name, prototype = emit_run_function(module, plan), _RUN_PROTOTYPE
        if options.replica_thread_count:
            name, prototype = emit_replica_loop(module, plan, name), _RUN_REPLICAS_PROTOTYPE
        self._native_run = options.target.compile_function(str(module), name, prototype)

        buffers = plan.primary_buffers.values()
        self._state_buffers = [
            buffer for buffer in buffers if buffer.node.op.storage is ops.Storage.STATE
        ]
        self._constant_buffers = [
            buffer for buffer in buffers if buffer.node.op is ops.CONSTANT_TENSOR
        ]
        start = min((buffer.offset_bytes for buffer in plan.updated_buffers), default=0)
        size_bytes = sum(buffer.size_bytes for buffer in plan.updated_buffers)
        self._updated_range = slice(start, start + size_bytes)
        # Read-only weights stay in every core's cache, so inference always gains from threads.
        self._autotuner = None
        if plan.updated_buffers:
            step_seconds = plan.cycles / options.tuning.cycles_per_second
            self._autotuner = ThreadingAutotuner(step_seconds, options.tuning)

    def __call__(self, state: list[Array], batches: Batches) -> tuple[list[Array], list[Array]]:
        plan = self.plan
        outputs = [
            make_allocator(batches.replica_shape + resolve_shape(shape, batches.n_rows), dtype)()
            for shape, dtype in plan.traced_graph.outputs
        ]
        if batches.replica_count:
            return self._run_replicas(state, batches, outputs), outputs
        workspace = acquire_buffer(plan.workspace_bytes)
        self._initialize_workspace(workspace, state)
        runner = StepRunner(self._native_run, plan, self._autotuner, workspace, batches, outputs)
        updated_memory = workspace[self._updated_range]
        if batches.returns_epoch_states:
            epoch_count = batches.epoch_count
            steps_per_epoch = batches.n_steps // epoch_count
            shape = epoch_count, len(updated_memory)
            state_memory = make_allocator(shape, updated_memory.dtype)()
            for epoch in range(epoch_count):
                runner.run_steps(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch)
                state_memory[epoch] = updated_memory
        else:
            runner.run_steps(0, batches.n_steps)
            # A view avoids a copy, but keeps the whole workspace alive.
            is_mostly_state = 2 * len(updated_memory) > plan.workspace_bytes
            state_memory = updated_memory if is_mostly_state else updated_memory.copy()
        start = self._updated_range.start
        return self._make_state_views(state, state_memory, start, state_memory.shape[:-1]), outputs

    def _run_replicas(
        self, state: list[Array], batches: Batches, outputs: list[Array]
    ) -> list[Array]:
        """Return the new state, as views of the replicas' workspaces."""
        replica_count, size_bytes = len(state[0]), self.plan.workspace_bytes
        memory = acquire_buffer(replica_count * size_bytes)[: replica_count * size_bytes]
        workspaces = memory.reshape(replica_count, size_bytes)

        def initialize_workspaces(replicas: slice) -> None:
            self._initialize_workspace(workspaces[replicas], [array[replicas] for array in state])

        runner = ReplicaRunner(self._native_run, self.plan, workspaces, batches, outputs)
        runner.run_steps(initialize_workspaces)
        return self._make_state_views(state, workspaces, 0, ())

    def _initialize_workspace(self, workspace: Array, state: list[Array]) -> None:
        copies = [
            (buffer.get_view(workspace), state[buffer.node.array_index])
            for buffer in self._state_buffers
        ]
        _copy_arrays(copies, self.plan.config)
        for buffer in self._constant_buffers:
            buffer.get_view(workspace)[...] = buffer.node.get_constant_tensor()

    def _make_state_views(
        self, old_state: list[Array], memory: Array, start: int, epoch_shape: tuple[int, ...]
    ) -> list[Array]:
        """Return the new state as views of `memory`: see `Buffer.get_view`."""
        new_state = list(old_state)
        for buffer in self.plan.updated_buffers:
            index = buffer.node.array_index
            view = buffer.get_view(memory, start)
            new_state[index] = view.reshape(epoch_shape + old_state[index].shape)
        return new_state


def _copy_arrays(copies: list[tuple[Array, Array]], config: ScheduleConfig) -> None:
    """Copy each `(destination, source)` pair, and large ones in parallel blocks.

    A source may have additional axes of size 1.
    """
    block_bytes, min_block_rows = config.tuning.copy_block_bytes, config.tuning.min_copy_block_rows
    block_copies = []
    for destination, source in copies:
        source = source.reshape(destination.shape)
        if destination.nbytes <= block_bytes:
            destination[...] = source
            continue
        if destination.strides[0] < destination.strides[-1]:
            destination, source = destination.T, source.T
        block_rows = max(min_block_rows, len(destination) * block_bytes // destination.nbytes)
        for start in range(0, len(destination), block_rows):
            rows = slice(start, start + block_rows)
            block_copies.append((destination[rows], source[rows]))
    if block_copies:
        map_parallel(lambda pair: np.copyto(*pair), block_copies, config.partition_count)
