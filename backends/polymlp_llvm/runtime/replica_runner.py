"""The native calls that run a program's steps for many replicas, each on its own workspace.

A *job* is a range of replicas. Threads take jobs from a queue, run some of their steps, and put the
unfinished ones back. That balances the load even if there are barely more replicas than threads.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from polymlp.programs import Batches
from polymlp.trace.arguments import get_address
from polymlp.trace.replication import (
    collect_replica_arguments,
    locate_order,
    locate_replicas,
    make_argument_blocks,
    pack_replica_scalars,
)
from polymlp.types import Array
from polymlp_llvm.codegen.driver import ArgumentHeader
from polymlp_llvm.runtime.thread_pool import map_parallel
from polymlp_llvm.schedule.plan import ExecutionPlan

_FIRST_STEP, _STOP_STEP = map(ArgumentHeader._fields.index, ("first_step", "stop_step"))


class ReplicaRunner:
    """The arguments of one call of a `CpuProgram` with replicas.

    Args:
        native_run: takes the address of some replicas' argument blocks, and their number.
        workspaces: shape (replicas, bytes).
    """

    def __init__(
        self,
        native_run: Callable[[int, int], None],
        plan: ExecutionPlan,
        workspaces: Array,
        batches: Batches,
        outputs: list[Array],
    ) -> None:
        self._native_run, self._plan, self._batches = native_run, plan, batches
        # Machine code has only the addresses of these two arrays, so they are kept alive here.
        self._scalars = pack_replica_scalars(batches)
        order = batches.order
        self._order = None if order is None else np.ascontiguousarray(order, np.int32)
        header = ArgumentHeader(
            workspace=locate_replicas(workspaces, True),
            row_count=batches.n_rows,
            rows_per_epoch=batches.n_rows // batches.epoch_count,
            steps_per_epoch=batches.n_steps // batches.epoch_count,
            stop_step=0,
            job_descriptor=0,
            worker_count=0,
            order=locate_order(self._order),
            scalars=locate_replicas(self._scalars, True),
        )
        words = [*header, *collect_replica_arguments(batches, outputs)]
        self._argument_blocks = make_argument_blocks(words, batches)

    def run_steps(self, initialize_workspaces: Callable[[slice], None]) -> None:
        """Run all steps. The thread that starts a job initializes it, which fills its cache."""
        replica_count, step_count = len(self._argument_blocks), self._batches.n_steps
        thread_count, replicas_per_job, steps_per_call = self._plan_jobs()
        starts = range(0, replica_count, replicas_per_job)
        jobs = deque((slice(start, start + replicas_per_job), 0) for start in starts)
        has_failed = False

        def run_jobs(_: int) -> None:
            nonlocal has_failed
            try:
                while not has_failed and (job := _try_pop(jobs)):
                    replicas, first_step = job
                    if not first_step:
                        initialize_workspaces(replicas)
                    stop_step = min(first_step + steps_per_call, step_count)
                    self._call_native(replicas, first_step, stop_step)
                    if stop_step < step_count:
                        jobs.append((replicas, stop_step))
            except BaseException:  # Such as Ctrl-C, which must stop the other threads too.
                has_failed = True
                raise

        map_parallel(run_jobs, range(thread_count), thread_count)

    def _plan_jobs(self) -> tuple[int, int, int]:
        """Return the thread count, the replicas per job, and the steps per native call."""
        options, batches = self._plan.options, self._batches
        tuning, replica_count = options.tuning, len(self._argument_blocks)
        replica_cycles = max(1, self._plan.cycles * batches.n_rows / batches.size)
        total_cycles = replica_count * replica_cycles
        useful_count = 1 + int(total_cycles / tuning.min_thread_cycles)
        thread_count = min(options.replica_thread_count, replica_count, useful_count)
        call_cycles = tuning.max_call_cycles
        if thread_count > 1:
            balanced_cycles = total_cycles / (thread_count * tuning.replica_jobs_per_thread)
            call_cycles = min(call_cycles, max(balanced_cycles, tuning.min_thread_cycles))
        replicas_per_call = call_cycles / replica_cycles
        steps_per_call = int(replicas_per_call * batches.n_steps) + 1
        return thread_count, max(1, int(replicas_per_call)), steps_per_call

    def _call_native(self, replicas: slice, first_step: int, stop_step: int) -> None:
        blocks = self._argument_blocks[replicas]
        blocks[:, _FIRST_STEP], blocks[:, _STOP_STEP] = first_step, stop_step
        self._native_run(get_address(blocks), len(blocks))


def _try_pop[T](queue: deque[T]) -> T | None:
    with suppress(IndexError):
        return queue.popleft()
    return None
