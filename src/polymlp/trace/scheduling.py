"""Tasks, and their grouping into phases.

A *task* is a kernel, a copy or a library call, with the buffers that it reads and writes. A *phase*
is a group of tasks with no barrier between them.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import Node, StorageKey
from polymlp.trace.memory_planning import BaseBuffer

type TaskKind = Literal[
    "compute",  # A generated kernel.
    "cublas",  # A matmul in that library.
    "gather",  # Copies the rows of a batch from the caller's data to a buffer.
    "scatter",  # Copies rows from a buffer to the caller's output array.
    "transpose",  # Copies a buffer to one with another layout.
    "pack_bfloat16",  # Copies a buffer to one that holds pairs of bfloat16 values.
    "all_reduce",  # Calls `Batches.exchange` on the host.
]


@dataclass(eq=False)
class BaseTask[Buffer: BaseBuffer](ABC):
    """One unit of work in a step. Each backend's subclass adds its scheduling decisions."""

    kind: TaskKind
    reads: list[Buffer]
    writes: list[Buffer]

    @property
    @abstractmethod
    def per_sample(self) -> bool:
        """Whether a worker can run the whole task for some samples, independently of the rest."""

    @property
    def temporaries(self) -> list[Buffer]:
        """The buffers that are live only while this task runs."""
        return []

    @property
    def accessed_buffers(self) -> list[Buffer]:
        return [*self.reads, *self.writes, *self.temporaries]


class TaskListBuilder[Buffer: BaseBuffer, Task: BaseTask[Any]]:
    """Collects the tasks and buffers of a step, and creates its gathers and scatters.

    Args:
        make_buffer: creates the backend's buffer for a node, with the default layout.
        make_task: creates the backend's task from a kind, the reads and the writes.

    Attributes:
        tasks: the tasks in a valid execution order. The backend appends its own.
        buffers: the primary buffer of each array, which is the one that its producer writes.
    """

    def __init__(
        self,
        make_buffer: Callable[[Node], Buffer],
        make_task: Callable[[TaskKind, list[Buffer], list[Buffer]], Task],
    ) -> None:
        self._make_buffer = make_buffer
        self._make_task = make_task
        self.tasks: list[Task] = []
        self.buffers: dict[StorageKey, Buffer] = {}

    def get_or_add_buffer(self, node: Node) -> Buffer:
        """Return the primary buffer of `node`. The first use of a batch input adds its gather."""
        key = node.storage_key
        if key not in self.buffers:
            self.buffers[key] = self._make_buffer(node)
            if node.op is ops.BATCH_INPUT:
                self.tasks.append(self._make_task("gather", [], [self.buffers[key]]))
        return self.buffers[key]

    def add_scatters(self, kernel: Kernel, get_source: Callable[[Node], Buffer]) -> None:
        """Add a scatter from the buffer `get_source(node)` for each output that `kernel` stores."""
        for store in kernel.stores:
            if store.node.op is ops.OUTPUT:
                source = get_source(store.node)
                self.tasks.append(self._make_task("scatter", [source], []))


def group_into_phases[Task: BaseTask[Any]](
    tasks: Sequence[Task], replicates_per_sample_tasks: bool = False
) -> list[list[Task]]:
    """Group `tasks`, which are in a valid execution order, so that few barriers are needed.

    Within a phase, a worker runs all per-sample tasks in order on its samples, and any portion of
    each other task. A training step usually has two phases: one that is split by samples, and one
    that is split by parameters.

    Args:
        replicates_per_sample_tasks: whether every worker runs the per-sample tasks on the whole
            batch, so that any task can read their results without a barrier.
    """
    successors = _find_successors(tasks, replicates_per_sample_tasks)

    # Schedule each task as early as possible.
    phase_indices = [0] * len(tasks)
    for task_index in range(len(tasks)):
        for successor, barrier_count in successors[task_index].items():
            earliest_phase = phase_indices[task_index] + barrier_count
            phase_indices[successor] = max(phase_indices[successor], earliest_phase)

    # Then delay per-sample tasks until they are needed, so that their results are still in cache.
    for task_index in reversed(range(len(tasks))):
        if tasks[task_index].per_sample and successors[task_index]:
            phase_indices[task_index] = min(
                phase_indices[successor] - barrier_count
                for successor, barrier_count in successors[task_index].items()
            )

    phases: dict[int, list[Task]] = defaultdict(list)
    for task, phase_index in zip(tasks, phase_indices):
        phases[phase_index].append(task)
    return [phases[phase_index] for phase_index in sorted(phases)]


def _find_successors(
    tasks: Sequence[BaseTask[Any]], replicates_per_sample_tasks: bool
) -> list[dict[int, int]]:
    """For each task, map the index of each dependent task to the barriers between them: 0 or 1."""
    writers: dict[BaseBuffer, list[int]] = defaultdict(list)
    readers: dict[BaseBuffer, list[int]] = defaultdict(list)
    successors: list[dict[int, int]] = [{} for _ in tasks]
    for task_index, task in enumerate(tasks):
        producers = [writer for buffer in task.reads for writer in writers[buffer]]
        write_after_read = [reader for buffer in task.writes for reader in readers[buffer]]
        for predecessor in producers + write_after_read:
            reads_replica = replicates_per_sample_tasks and predecessor not in write_after_read
            is_worker_local = tasks[predecessor].per_sample and (task.per_sample or reads_replica)
            successors[predecessor][task_index] = 0 if is_worker_local else 1
        for buffer in task.reads:
            readers[buffer].append(task_index)
        for buffer in task.writes:
            writers[buffer].append(task_index)
    return successors
