"""The tasks of a step, and the buffers that they read and write.

A buffer's axes are padded to whole thread tiles. The padding holds arbitrary values, which no
result depends on because reductions use the exact extents.
"""

from dataclasses import dataclass, field

from polymlp.trace import ops
from polymlp.trace.fusion import Kernel, fuse_kernels
from polymlp.trace.graph import SAMPLES, Node, StorageKey, list_axes_samples_first, resolve_shape
from polymlp.trace.memory_planning import BaseBuffer, round_up
from polymlp.trace.scheduling import BaseTask, TaskListBuilder
from polymlp_cupy.schedule.tuning import TuningConfig

_VECTOR_ALIGNMENT_BYTES = 16  # The widest load or store requires it.


@dataclass(eq=False)
class Buffer(BaseBuffer):
    """The memory of a graph node: in the workspace, in shared memory, or in both.

    The layout is row-major, with the sample axis (if any) moved to the front.
    """

    tuning: TuningConfig
    workspace_offset: int | None = None
    """In bytes. None if the buffer is not in the workspace."""
    shared_offset: int | None = None
    """In bytes. None if the buffer is not in shared memory."""
    shared_launch: int | None = None
    """The index of the launch during which `shared_offset` is valid."""

    @property
    def axis_order(self) -> list[int]:
        """The node's axes, from the outermost in memory to the contiguous one."""
        return list_axes_samples_first(self.node.shape)

    def compute_strides(self, is_shared: bool = False) -> list[int]:
        """Return the stride of each axis in elements, in shared memory or in the workspace."""
        extents = resolve_shape(self.node.shape, 1)
        strides = [0] * len(extents)
        stride = 1
        for axis in reversed(self.axis_order):
            strides[axis] = stride
            stride *= self._pad_extent(extents[axis])
            if is_shared and strides[axis] == 1:
                stride += self.tuning.shared_row_padding_elements
        return strides

    def compute_size_bytes(self, sample_count: int, is_shared: bool = False) -> int:
        """Return the padded size, for a sample axis of length `sample_count`."""
        element_count = 1
        if shape := self.node.shape:
            first_extent = resolve_shape(shape, 1)[0]
            row_count = sample_count if self.per_sample else self._pad_extent(first_extent)
            row_stride = self.compute_strides(is_shared)[self.axis_order[0]]
            element_count = row_count * row_stride
        size_bytes = element_count * self.itemsize
        return round_up(size_bytes, _VECTOR_ALIGNMENT_BYTES)

    def _pad_extent(self, extent: int) -> int:
        return round_up(extent, self.tuning.max_thread_tile_side_elements)


@dataclass(eq=False)
class Task(BaseTask[Buffer]):
    """A task of kind "compute", "cublas", "gather", "scatter" or "all_reduce"."""

    kernel: Kernel = field(default_factory=lambda: Kernel((SAMPLES,)))
    """For a gather or a scatter, an empty per-sample kernel."""
    launch_index: int = 0
    """Among the launches of one step."""

    @property
    def is_generated(self) -> bool:
        """Whether it is part of the generated source."""
        return self.kind not in ("cublas", "all_reduce")

    @property
    def per_sample(self) -> bool:
        """Whether the task runs in the sample blocks."""
        return self.kernel.per_sample and self.is_generated

    @property
    def is_sequential(self) -> bool:
        """Whether one block computes all of its block tiles, one after another."""
        return self.per_sample

    def is_shared(self, buffer: Buffer) -> bool:
        """Return whether this task finds `buffer` in shared memory."""
        return buffer.shared_launch == self.launch_index


def create_tasks(
    nodes: list[Node], tuning: TuningConfig, task_type: type[Task]
) -> tuple[list[Task], dict[StorageKey, Buffer]]:
    """Return the tasks that compute `nodes`, with all gathers first, and their buffers."""
    builder = TaskListBuilder(lambda node: Buffer(node, tuning), task_type)
    pending_gradients = [node for node in nodes if node.op is ops.ALL_REDUCE_INPUT]
    pending_gradients.sort(key=lambda node: node.array_index)
    for kernel in fuse_kernels(nodes, _can_fuse_epilogue):
        if pending_gradients and any(node.op is ops.ALL_REDUCE_OUTPUT for node, _ in kernel.loads):
            gradients = list(map(builder.get_or_add_buffer, pending_gradients))
            builder.tasks.append(task_type("all_reduce", gradients, gradients))
            pending_gradients = []
        reads = [builder.get_or_add_buffer(operand.node) for operand in kernel.loads]
        writes = [builder.get_or_add_buffer(operand.node) for operand in kernel.stores]
        if kernel.scatter and kernel.fused_nodes[0] not in kernel.stores:
            writes.append(builder.get_or_add_buffer(kernel.scatter))  # It accumulates in memory.
        for operand, buffer in zip(kernel.stores, writes):
            buffer.node = operand.node  # For updated state, `NEW_STATE` replaces `STATE`.
        is_cublas = kernel.reduction is not None and kernel.reduction.op is ops.CUBLAS_MATMUL
        builder.tasks.append(task_type("cublas" if is_cublas else "compute", reads, writes, kernel))
        builder.add_scatters(kernel, builder.get_or_add_buffer)
    tasks = sorted(builder.tasks, key=lambda task: task.kind != "gather")
    return tasks, builder.buffers


def _can_fuse_epilogue(reduction: Node, has_transcendental: bool) -> bool:
    """Elementwise operations can follow any reduction that is generated code."""
    return reduction.op is not ops.CUBLAS_MATMUL
