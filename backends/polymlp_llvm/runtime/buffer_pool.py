"""A pool of large allocations, which avoids the page faults of fresh memory."""

import math
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from polymlp.system import get_memory_limit
from polymlp.trace.arguments import get_address
from polymlp.types import Array
from polymlp_llvm.schedule.tuning import get_tuning
from polymlp_llvm.target import CACHE_LINE_BYTES

_MEMORY_LIMIT_BYTES = get_memory_limit()
free_buffers: dict[int, Array] = {}
"""The pooled memory by `id`, in order of release."""


def acquire_buffer(size_bytes: int) -> Array:
    """Return at least `size_bytes` bytes, aligned to a cache line.

    The memory returns to the pool when its last view is garbage collected.
    """
    memory = _pop_or_allocate(size_bytes + CACHE_LINE_BYTES)
    # Views of `handle` have it as their base, and not `memory`, so it dies with the last of them.
    handle = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(handle, _release_buffer, memory).atexit = False
    return handle[-get_address(handle) % CACHE_LINE_BYTES :]


def make_allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Array]:
    """Return a function that allocates an uninitialized array, from the pool if it is large."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes <= get_tuning().max_malloc_bytes:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, acquire_buffer(size_bytes))


def _get_capacity_bytes() -> float:
    tuning = get_tuning()
    return min(tuning.max_pool_bytes, tuning.max_pool_memory_ratio * _MEMORY_LIMIT_BYTES)


def _pop_or_allocate(size_bytes: int) -> Array:
    tuning = get_tuning()
    max_bytes = tuning.max_pool_oversize_factor * size_bytes
    # The most recently released buffer is the most likely to be in cache.
    for key, memory in reversed(free_buffers.copy().items()):
        # Another thread may have popped it since the copy.
        if size_bytes <= memory.nbytes <= max_bytes and free_buffers.pop(key, None) is not None:
            return memory
    _evict_buffers(tuning.pool_retention_ratio * _get_capacity_bytes())
    return np.empty(size_bytes, np.uint8)


def _release_buffer(memory: Array) -> None:
    capacity_bytes = _get_capacity_bytes()
    if memory.nbytes <= capacity_bytes:
        free_buffers[id(memory)] = memory
        _evict_buffers(capacity_bytes)


def _evict_buffers(max_bytes: float) -> None:
    """Free the oldest buffers until the pool is within `max_bytes` and `max_pool_buffers`."""
    max_count = get_tuning().max_pool_buffers
    total_bytes = 0
    for newer_count, (key, memory) in enumerate(reversed(free_buffers.copy().items())):
        total_bytes += memory.nbytes
        if total_bytes > max_bytes or newer_count >= max_count:
            free_buffers.pop(key, None)
