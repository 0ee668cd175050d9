"""Wakes the worker threads that join native calls. `codegen.fork_join` has the protocol."""

import ctypes
import os
import threading
import time
from functools import cache
from typing import Any

import numpy as np

from polymlp.system import get_thread_limit
from polymlp.trace.arguments import get_address
from polymlp.types import Array
from polymlp_llvm.codegen.builder import Module
from polymlp_llvm.codegen.fork_join import JOB_DESCRIPTOR_BYTES, emit_worker_loop
from polymlp_llvm.runtime.thread_pool import MAX_WORKER_COUNT, try_submit
from polymlp_llvm.schedule.config import CompileOptions
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import Target

_WORKER_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)

active_workers: set[tuple[int, int]] = set()
"""The `id` of the job descriptor and the thread index, for each polling or starting worker."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=active_workers.clear)


class JobDispatcher(threading.local):
    """Holds one job descriptor per calling thread."""

    def __init__(self) -> None:
        self.job_descriptor = np.zeros(JOB_DESCRIPTOR_BYTES, np.uint8)
        self._last_call_time = 0.0

    def wake_workers(self, options: CompileOptions, worker_count: int, job_cycles: float) -> None:
        """Wake up to `worker_count` workers, unless an isolated job would end before they start."""
        tuning = options.tuning
        previous_call_time = self._last_call_time
        self._last_call_time = time.perf_counter()
        is_burst = self._last_call_time - previous_call_time < tuning.burst_interval_seconds
        if not (is_burst or job_cycles > tuning.min_wake_cycles):
            return
        for thread_index in range(1, min(worker_count, MAX_WORKER_COUNT) + 1):
            is_active = (id(self.job_descriptor), thread_index) in active_workers
            if not is_active and len(active_workers) < MAX_WORKER_COUNT:
                # Only read when a thread must be woken, which is far slower than reading it.
                if options.checks_thread_limit and thread_index >= get_thread_limit():
                    return
                _start_worker(options.target, tuning, self.job_descriptor, thread_index)


dispatcher = JobDispatcher()


def _start_worker(
    target: Target, tuning: TuningConfig, job_descriptor: Array, thread_index: int
) -> None:
    worker_key = id(job_descriptor), thread_index

    def poll_jobs() -> None:
        run_worker = _compile_worker_loop(target, tuning)
        descriptor_address = get_address(job_descriptor)
        run_worker(descriptor_address, thread_index, tuning.max_idle_spins, tuning.max_busy_cycles)
        active_workers.discard(worker_key)
        # Run at most one more job, whose caller may have seen this worker as still active.
        run_worker(descriptor_address, thread_index, tuning.final_spins, 0)

    future = None
    try:
        active_workers.add(worker_key)
        future = try_submit(poll_jobs)
    finally:
        if not future:
            active_workers.discard(worker_key)


@cache
def _compile_worker_loop(target: Target, tuning: TuningConfig) -> Any:
    module = Module(target.vector_bytes)
    name = emit_worker_loop(module, target, tuning)
    return target.compile_function(str(module), name, _WORKER_PROTOTYPE)
