"""Buffers, their live ranges, and the reuse of memory between buffers that are never both live."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polymlp.trace.graph import SAMPLES, Node


@dataclass(eq=False)
class BaseBuffer:
    """The memory of a stored node. Each backend's subclass adds the layout and the location."""

    node: Node

    @property
    def per_sample(self) -> bool:
        return SAMPLES in self.node.shape

    @property
    def itemsize(self) -> int:
        return np.dtype(self.node.dtype).itemsize


class LiveRange(NamedTuple):
    """The indices of the first and the last task that access a buffer."""

    first_use: int
    last_use: int


def compute_live_ranges[Key: Hashable](accesses: Iterable[Iterable[Key]]) -> dict[Key, LiveRange]:
    """Return the live range of each buffer, in order of first use.

    `accesses` has, for each task in execution order, the buffers that it reads or writes.
    """
    first_uses: dict[Key, int] = {}
    last_uses: dict[Key, int] = {}
    for task_index, buffers in enumerate(accesses):
        for buffer in buffers:
            first_uses.setdefault(buffer, task_index)
            last_uses[buffer] = task_index
    return {buffer: LiveRange(first, last_uses[buffer]) for buffer, first in first_uses.items()}


class _Allocation(NamedTuple):
    start_bytes: int
    stop_bytes: int
    last_use: int


class FirstFitAllocator:
    """Assigns each buffer the lowest offset that is free during its live range.

    That keeps the total small, and a dead buffer's memory is likely to be in cache. Buffers must
    be allocated in order of first use.

    Attributes:
        peak_bytes: the size of the memory that holds all allocations so far.
    """

    def __init__(self, capacity_bytes: float = math.inf) -> None:
        self._capacity_bytes = capacity_bytes
        self._allocations: list[_Allocation] = []
        self.peak_bytes = 0

    def allocate_range(self, size_bytes: int, live_range: LiveRange) -> int | None:
        """Reserve `size_bytes` and return their offset, or None if they exceed the capacity."""
        self._allocations = sorted(
            allocation
            for allocation in self._allocations
            if allocation.last_use >= live_range.first_use
        )
        start_bytes = 0
        for allocation in self._allocations:
            if start_bytes + size_bytes <= allocation.start_bytes:
                break
            start_bytes = allocation.stop_bytes
        stop_bytes = start_bytes + size_bytes
        if stop_bytes > self._capacity_bytes:
            return None
        self._allocations.append(_Allocation(start_bytes, stop_bytes, live_range.last_use))
        self.peak_bytes = max(self.peak_bytes, stop_bytes)
        return start_bytes


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
