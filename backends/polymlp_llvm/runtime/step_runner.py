"""The native calls that run a program's steps on one workspace."""

import struct
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polymlp.programs import Batches
from polymlp.trace.arguments import collect_arguments, get_address, pack_scalars
from polymlp.types import Array
from polymlp_llvm.codegen.driver import ArgumentHeader
from polymlp_llvm.runtime.autotuner import ThreadingAutotuner
from polymlp_llvm.runtime.sparse import CompressedIndices
from polymlp_llvm.runtime.work_stealing import dispatcher
from polymlp_llvm.schedule.arithmetic import ceil_divide
from polymlp_llvm.schedule.plan import ExecutionPlan


class StepRunner:
    """The arguments of one call of a `CpuProgram`, which may take several native calls."""

    def __init__(
        self,
        native_run: Callable[[bytes], None],
        plan: ExecutionPlan,
        autotuner: ThreadingAutotuner | None,
        workspace: Array,
        batches: Batches,
        outputs: list[Array],
    ) -> None:
        self._native_run = native_run
        self._plan = plan
        self._autotuner = autotuner
        self._workspace = workspace
        self._batches = batches
        self._outputs = outputs
        # Machine code has only the addresses of these two arrays, so they are kept alive here.
        self._scalars = pack_scalars(batches)
        order = batches.order
        self._order = None if order is None else np.ascontiguousarray(order, np.int32)
        row_count, epoch_count = batches.n_rows, batches.epoch_count
        self._constant_fields = {
            "workspace": get_address(workspace),
            "row_count": row_count,
            "rows_per_epoch": row_count // epoch_count,
            "steps_per_epoch": batches.n_steps // epoch_count,
            "job_descriptor": get_address(dispatcher.job_descriptor),
            "order": 0 if order is None else get_address(self._order),
            "scalars": get_address(self._scalars),
        }
        self._is_sparse = plan.options.nonzeros_per_row > 0
        self._array_words = [] if self._is_sparse else collect_arguments(batches, outputs)

    def run_steps(self, start: int, stop: int) -> None:
        batches = self._batches
        steps_per_call = self._count_steps_per_call()
        for first_step in range(start, stop, steps_per_call):
            stop_step = min(first_step + steps_per_call, stop)
            if self._is_sparse:
                indices = self._build_sparse_indices(first_step, stop_step)
                sparse_batches = replace(batches, data=[indices.descriptor, *batches.data[1:]])
                self._array_words = collect_arguments(sparse_batches, self._outputs)
            self._call_native(first_step, stop_step)
            if self._plan.all_reduce_buffers:
                self._run_all_reduce()
                self._call_native(first_step, stop_step, is_after_all_reduce=True)

    def _count_steps_per_call(self) -> int:
        plan, tuning = self._plan, self._plan.options.tuning
        if plan.all_reduce_buffers:
            return 1
        step_count = int(tuning.max_call_cycles * plan.config.partition_count / plan.cycles) or 1
        if self._is_sparse:  # The CSC indices have one list per feature and step.
            feature_count = self._batches.data[0].shape[1]
            return min(step_count, ceil_divide(tuning.max_sparse_index_lists, feature_count))
        return step_count

    def _call_native(
        self, first_step: int, stop_step: int, is_after_all_reduce: bool = False
    ) -> None:
        plan, batches = self._plan, self._batches
        full_batch_count = min(stop_step - first_step, batches.n_rows / batches.size)
        cycles = plan.cycles * full_batch_count
        useful_worker_count = int(cycles / plan.options.tuning.min_thread_cycles)
        worker_count = min(plan.config.partition_count - 1, useful_worker_count)
        autotuner = self._autotuner if worker_count else None
        start_time = time.perf_counter()
        if autotuner and not autotuner.should_use_threads():
            worker_count = 0
        if worker_count:
            dispatcher.wake_workers(plan.options, worker_count, cycles)
        header = ArgumentHeader(
            first_step=first_step,
            stop_step=stop_step,
            worker_count=worker_count,
            is_after_all_reduce=is_after_all_reduce,
            **self._constant_fields,
        )
        word_count = len(header) + len(self._array_words)
        self._native_run(struct.pack(f"{word_count}q", *header, *self._array_words))
        if autotuner:
            step_seconds = (time.perf_counter() - start_time) / full_batch_count
            autotuner.record_timing(worker_count > 0, step_seconds)

    def _run_all_reduce(self) -> None:
        buffers = self._plan.all_reduce_buffers
        last_buffer = buffers[-1]
        # The buffers are at the start of the workspace, followed by one element for the caller.
        message_bytes = last_buffer.offset_bytes + last_buffer.size_bytes + last_buffer.itemsize
        message = self._workspace[:message_bytes].view(last_buffer.node.dtype)
        assert self._batches.exchange
        self._batches.exchange([buffer.get_view(self._workspace) for buffer in buffers], message)

    def _build_sparse_indices(self, first_step: int, stop_step: int) -> CompressedIndices:
        plan, batches = self._plan, self._batches
        positions = slice(first_step * batches.size, min(stop_step * batches.size, batches.n_rows))
        rows = positions if batches.order is None else batches.order[positions]
        X = batches.data[0][rows, ...].matrix
        dtype = plan.traced_graph.signature.state[0].dtype
        return CompressedIndices(X, dtype, batches.size if plan.needs_csc_indices else None)
