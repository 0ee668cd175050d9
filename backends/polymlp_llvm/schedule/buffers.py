"""Buffers, the tasks that use them, and the offset of each buffer in the workspace.

An array with a sample axis has one replica per block of samples, or per thread. Every axis is
padded to whole tiles, so kernels need no remainder loops. Padding is uninitialized, which is
harmless because reductions stop at the exact extents.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polymlp.trace.fusion import Kernel
from polymlp.trace.graph import Operand
from polymlp.trace.memory_planning import (
    BaseBuffer,
    FirstFitAllocator,
    LiveRange,
    compute_live_ranges,
    round_up,
)
from polymlp.trace.scheduling import BaseTask
from polymlp.types import Array
from polymlp_llvm.schedule.arithmetic import count_elements
from polymlp_llvm.schedule.config import ScheduleConfig
from polymlp_llvm.schedule.tiling import Tiling
from polymlp_llvm.schedule.tuning import TuningConfig
from polymlp_llvm.target import CACHE_LINE_BYTES


@dataclass(eq=False)
class Buffer(BaseBuffer):
    contiguous_axis: int
    padded_shape: list[int]
    element_strides: list[int] = field(default_factory=list)
    size_bytes: int = 0
    """The size of one replica."""
    offset_bytes: int = 0
    """The start of the first replica in the workspace."""
    replica_count: int = 1
    replica_stride_bytes: int = 0
    is_scratch: bool = False
    """Whether each thread has a private replica, which it reuses for one block after another."""
    is_partial_sum: bool = False
    """Whether each chunk accumulates some terms of this sum in its own replica."""
    is_external: bool = False
    """Whether this is the caller's memory, which has no padding."""
    has_packed_rows: bool = False
    """Whether this row-major matrix has all its padding at the end, where it overlaps no row."""
    paired_axis: int | None = None
    """The axis along which each 32-bit element holds two adjacent values in bfloat16."""
    gathered_column_count: int = 0
    """For an input buffer, the number of columns that a partition gathers."""

    @property
    def elements_per_sample(self) -> int:
        return count_elements(self.node.shape)

    @cached_property
    def byte_strides(self) -> list[int]:
        strides = [stride * self.itemsize for stride in self.element_strides]
        if self.paired_axis is not None:
            strides[self.paired_axis] //= 2
        return strides

    def get_view(self, memory: Array, start: int = 0) -> Array:
        """Return this buffer, which must have no sample axis, as a view of `memory`.

        The last axis of `memory` has a workspace's bytes from `start` on. Any other axis is kept.
        """
        shape: Any = memory.shape[:-1] + self.node.shape
        strides = (*memory.strides[:-1], *self.byte_strides)
        return np.ndarray(shape, self.node.dtype, memory, self.offset_bytes - start, strides)

    def pad_axis(self, axis: int, extent: int, multiple: int) -> None:
        if not self.is_external:
            self.padded_shape[axis] = max(self.padded_shape[axis], round_up(extent, multiple))

    def set_strides(self, tuning: TuningConfig) -> None:
        """Set `element_strides` and `size_bytes`, once `padded_shape` is final."""
        rank = len(self.padded_shape)
        aliasing_bytes = tuning.cache_aliasing_lines * CACHE_LINE_BYTES
        innermost_first = sorted(
            range(rank), key=lambda axis: (axis != self.contiguous_axis, -axis)
        )
        self.element_strides = [0] * rank
        stride = 1
        for axis in innermost_first:
            self.element_strides[axis] = stride
            extent = self.padded_shape[axis]
            stride *= extent // 2 if axis == self.paired_axis else extent
            is_long_row = axis == self.contiguous_axis and stride * self.itemsize >= aliasing_bytes
            if is_long_row and not self.is_external:
                # Whole cache lines, but not a stride that maps a column to only a few cache sets.
                row_bytes = round_up(stride * self.itemsize, CACHE_LINE_BYTES)
                if row_bytes % aliasing_bytes == 0:
                    row_bytes += CACHE_LINE_BYTES
                stride = row_bytes // self.itemsize
        if self.has_packed_rows:
            self.element_strides[0] = count_elements(self.node.shape[1:])
            stride = self.padded_shape[0] * self.element_strides[0] + self.padded_shape[1]
        self.size_bytes = round_up(stride * self.itemsize, CACHE_LINE_BYTES)


@dataclass(eq=False)
class Task(BaseTask[Buffer]):
    """A task and its distribution over threads. A kernel is a `ComputeTask`."""

    split_loop: int | None = field(default=None, kw_only=True)
    """In a tensor-parallel step, the loop that is split across partitions."""
    chunk_count: int = field(default=1, kw_only=True)
    """The number of chunks per partition in this task's phase."""

    @property
    def per_sample(self) -> bool:
        """Whether each partition runs the whole task on its own blocks."""
        if self.split_loop is not None:
            return False
        if not self.writes:
            return True
        return self.writes[0].per_sample or self.writes[0].is_partial_sum


class RowPrefetch(NamedTuple):
    """A range of the rows that a partition will gather for its next block."""

    input_buffer: Buffer
    first_row: int
    row_count: int


class Panel(NamedTuple):
    """A matmul operand, and the buffer into which each of its slices is packed."""

    operand: Operand
    buffer: Buffer


class ScatterGroups(NamedTuple):
    """How a scatter-add divides its indexed axis. Each group makes one pass over the indices."""

    length: int
    accumulators: Buffer
    """The sums for one group."""
    scatter_index: int
    """Its number among the step's scatter-adds. It shifts the chunks, to balance small tables."""


@dataclass(eq=False)
class ComputeTask(Task):
    kernel: Kernel
    tiling: Tiling
    buffers: dict[Operand, Buffer]
    panel: Panel | None = None
    scatter_groups: ScatterGroups | None = None
    interleaved_prefetch: RowPrefetch | None = None
    """Issued incrementally inside the reduction loop."""
    trailing_prefetches: list[RowPrefetch] = field(default_factory=list)
    """Issued all at once after the kernel."""

    @property
    def writes_external(self) -> bool:
        """Whether it writes to the caller's memory, and must therefore flag non-finite results."""
        return any(buffer.is_external for buffer in self.writes)

    @property
    def temporaries(self) -> list[Buffer]:
        if self.scatter_groups:
            return [self.scatter_groups.accumulators]
        return [self.panel.buffer] if self.panel else []


class _Region(NamedTuple):
    """The key of a range of the workspace. Its buffers are adjacent, and replicated together."""

    is_scratch: bool
    is_partial_sum: bool
    is_updated_state: bool
    replica_count: int


def allocate_buffers(
    phases: list[list[Task]],
    all_reduce_buffers: list[Buffer],
    updated_buffers: list[Buffer],
    config: ScheduleConfig,
) -> int:
    """Set the strides, replicas and offset of every buffer. Return the workspace size in bytes."""
    tasks = [task for phase in phases for task in phase]
    phase_indices = [index for index, phase in enumerate(phases) for _ in phase]
    live_ranges = compute_live_ranges(task.accessed_buffers for task in tasks)

    regions: dict[_Region, list[Buffer]] = defaultdict(list)
    # The all-reduce buffers come first, so that the message starts at offset 0.
    for buffer in dict.fromkeys([*all_reduce_buffers, *live_ranges]):
        first_use, last_use = live_ranges[buffer]
        is_recomputed = config.is_tensor_parallel and tasks[first_use].per_sample
        is_phase_local = phase_indices[first_use] == phase_indices[last_use]
        is_local = buffer.per_sample and (is_recomputed or is_phase_local)
        buffer.is_scratch = is_local or buffer in tasks[first_use].temporaries
        buffer.replica_count = _count_replicas(buffer, config)
        buffer.set_strides(config.tuning)
        if not buffer.is_external:
            is_updated = buffer in updated_buffers
            key = buffer.is_scratch, buffer.is_partial_sum, is_updated, buffer.replica_count
            regions[_Region(*key)].append(buffer)

    padding_lines = config.tuning.false_sharing_padding_lines if config.partition_count > 1 else 0
    region_start = 0
    for region, buffers in regions.items():
        if region.is_scratch:
            region_bytes = _allocate_with_reuse(buffers, live_ranges)
        else:
            region_bytes = _allocate_consecutively(buffers, all_reduce_buffers)
        replica_stride = region_bytes + padding_lines * CACHE_LINE_BYTES
        for buffer in buffers:
            buffer.offset_bytes += region_start
            buffer.replica_stride_bytes = replica_stride
        region_start += region.replica_count * replica_stride
    return region_start


def _allocate_with_reuse(buffers: list[Buffer], live_ranges: dict[Buffer, LiveRange]) -> int:
    """Set each buffer's offset within its region, and return the size of the region in bytes."""
    allocator = FirstFitAllocator()
    for buffer in buffers:
        offset_bytes = allocator.allocate_range(buffer.size_bytes, live_ranges[buffer])
        assert offset_bytes is not None  # The capacity is unlimited.
        buffer.offset_bytes = offset_bytes
    return allocator.peak_bytes


def _allocate_consecutively(buffers: list[Buffer], all_reduce_buffers: list[Buffer]) -> int:
    """Like `_allocate_with_reuse`, but no two buffers overlap."""
    size_bytes = 0
    for buffer in buffers:
        buffer.offset_bytes = size_bytes
        size_bytes += buffer.size_bytes
        if all_reduce_buffers and buffer is all_reduce_buffers[-1]:
            size_bytes += CACHE_LINE_BYTES  # The caller appends one element to the message.
    return size_bytes


def _count_replicas(buffer: Buffer, config: ScheduleConfig) -> int:
    if buffer.is_scratch or (buffer.is_partial_sum and config.is_tensor_parallel):
        return config.partition_count
    if buffer.is_partial_sum:
        return min(config.partition_count * config.chunk_count, config.block_count)
    return config.block_count if buffer.per_sample else 1
