"""Uploads of large host arrays, which overlap with the computation that is already enqueued."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.trace.arguments import get_address
from polymlp.types import Array
from polymlp_cupy.schedule.tuning import TuningConfig


def wait_until_done(stream_or_event: Any) -> None:
    """Poll, because Ctrl-C cannot interrupt a blocking CUDA call."""
    while not stream_or_event.done:
        time.sleep(0)


@dataclass
class _StagingBuffer:
    host: Array
    """Pinned bytes, from which the GPU can copy asynchronously."""
    device: Array
    released: Any
    """An event that follows the last use of both arrays."""


class Uploader:
    """Copies an array in chunks: to pinned memory, to a device buffer, and then to the result.

    The memory pool may give the result a block that enqueued kernels still use, so only the
    caller's stream can write it. The slow copy goes to a buffer of our own, on another stream.
    """

    def __init__(self, cupy: Any, device: Any, tuning: TuningConfig) -> None:
        self._cupy, self._device, self._tuning = cupy, device, tuning
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._buffers = deque[_StagingBuffer]()
        self._lock = threading.Lock()

    def upload(self, array: np.ndarray, dtype: str | None) -> Array:
        """Return `array` on the device. The caller may modify it as soon as this returns."""
        cupy, tuning = self._cupy, self._tuning
        if array.nbytes <= tuning.max_direct_upload_bytes:
            return cupy.asarray(array, dtype)
        result_dtype = np.dtype(dtype or array.dtype).newbyteorder("=")
        self._check_free_memory(array.size * result_dtype.itemsize)
        result = cupy.empty(array.shape, result_dtype)
        with self._lock:
            self._copy_rows(array, result)
        return result

    def _copy_rows(self, source: np.ndarray, destination: Array) -> None:
        rows_per_chunk = self._tuning.staging_buffer_bytes * len(source) // destination.nbytes
        if rows_per_chunk == 0:
            for index, row in enumerate(source):
                self._copy_rows(row, destination[index])
            return
        for start in range(0, len(source), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            self._copy_chunk(source[rows], destination[rows])

    def _copy_chunk(self, source: np.ndarray, destination: Array) -> None:
        runtime, size_bytes = self._cupy.cuda.runtime, destination.nbytes
        caller_stream = self._cupy.cuda.get_current_stream()
        buffer = self._acquire_buffer()
        buffer.host[:size_bytes].view(destination.dtype).reshape(source.shape)[...] = source
        host, device, result = map(get_address, (buffer.host, buffer.device, destination))
        try:
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(device, host, size_bytes, kind, self._stream.ptr)
            caller_stream.wait_event(self._stream.record())
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(result, device, size_bytes, kind, caller_stream.ptr)
        finally:
            buffer.released = caller_stream.record()

    def _acquire_buffer(self) -> _StagingBuffer:
        """Return the buffer that has been unused for longest, once the device has released it."""
        cupy, size_bytes = self._cupy, self._tuning.staging_buffer_bytes
        if len(self._buffers) < self._tuning.staging_buffer_count:
            host = np.frombuffer(cupy.cuda.alloc_pinned_memory(size_bytes), np.uint8, size_bytes)
            device = cupy.empty(size_bytes, np.uint8)
            allocated = cupy.cuda.get_current_stream().record()
            self._buffers.appendleft(_StagingBuffer(host, device, allocated))
        self._buffers.rotate(-1)
        wait_until_done(self._buffers[-1].released)
        return self._buffers[-1]

    def _check_free_memory(self, upload_bytes: int) -> None:
        """Raise MemoryError if the upload would leave too little device memory for computation."""
        max_fraction = self._tuning.max_upload_memory_fraction
        unallocated_bytes = self._device.mem_info[0]
        free_bytes = unallocated_bytes + self._cupy.get_default_memory_pool().free_bytes()
        if upload_bytes > max_fraction * free_bytes:
            raise MemoryError(
                f"an array of {upload_bytes / 1e9:.2f} GB exceeds {max_fraction:.0%} of the "
                f"{free_bytes / 1e9:.2f} GB of free memory on GPU {self._device.id}"
            )
