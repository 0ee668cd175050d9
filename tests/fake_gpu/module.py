"""A stand-in for the `cupy` module, whose device arrays are NumPy arrays.

backends/test_cuda_host.py checks each signature here against CuPy's.
"""

import ctypes
import math
from functools import cached_property, partial
from types import SimpleNamespace

import cupy
import numpy as np
from problems import allocate_with_guard_page

from fake_gpu import kernels
from fake_gpu.cublas import FakeCublas
from fake_gpu.streams import Stream
from polymlp_cupy.runtime.verification import HostNamespace

DEFAULT_MAX_SHARED_BYTES = 48 * 1024  # A kernel must opt in to more.


class Device:
    cupy = None  # Each `FakeCupy` has a subclass that sets it.

    def __init__(self, device=0):
        self.id = device

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": self.cupy.sm_count,
            "MaxSharedMemoryPerBlockOptin": self.cupy.max_shared_bytes,
        }

    @property
    def compute_capability(self):
        return self.cupy.compute_capability

    @property
    def mem_info(self):
        return self.cupy.memory_bytes, self.cupy.memory_bytes

    def synchronize(self):
        for stream in self.cupy.streams.values():
            stream.synchronize()


class RawKernel:
    max_dynamic_shared_size_bytes = DEFAULT_MAX_SHARED_BYTES

    def __init__(self, cupy, function):
        self.cupy, self.function = cupy, function

    def __call__(self, grid, block, args, *, shared_mem=0):
        # CuPy passes each argument's bytes without conversion, so the dtypes must be exact.
        assert [argument.dtype for argument in args] == [np.uint64, np.int32, np.int32]
        assert shared_mem <= min(self.max_dynamic_shared_size_bytes, self.cupy.max_shared_bytes)

        def run_kernel():
            self.cupy.launch_count += 1
            kernels.run_kernel(self.function, grid, block, shared_mem, args)

        self.cupy.get_current_stream().enqueue_kernel(run_kernel)


class RawModule:
    cupy = None

    def __init__(self, *, code, options):
        self.source_code, self.compiler_options = self.cupy.edit_source(code), options

    @cached_property
    def library(self):
        capability = self.cupy.compute_capability
        return kernels.compile_library(self.source_code, capability, self.compiler_options)

    def get_function(self, name):
        return RawKernel(self.cupy, self.library[name])


class Runtime:
    CUDARuntimeError = cupy.cuda.runtime.CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToDevice = 1, 3

    def __init__(self, cupy):
        self.cupy = cupy

    def driverGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return 1

    def getDeviceProperties(self, device):
        return {"name": b"Emulated GPU"}

    def memcpyAsync(self, dst, src, size, kind, stream):
        if kind == self.memcpyHostToDevice:
            assert src in self.cupy.pinned_addresses, "a copy from pageable memory would block"
        self.cupy.streams[stream].enqueue(partial(ctypes.memmove, dst, src, size))


class MemoryPool:
    def free_bytes(self):
        return 0


class FakeCupy:
    """Any function that is not defined here is NumPy's, and first runs the current stream's work.

    Args:
        memory_bytes: the largest allocation.
        edit_source: changes generated source before it is compiled, to plant a fault.
    """

    __version__ = cupy.__version__

    def __init__(
        self,
        sm_count=8,
        max_shared_bytes=99 * 1024,
        compute_capability="90",
        memory_bytes=2**32,
        edit_source=str,
    ):
        self.sm_count, self.max_shared_bytes = sm_count, max_shared_bytes
        self.compute_capability, self.memory_bytes = compute_capability, memory_bytes
        self.edit_source = edit_source
        self.launch_count = self.replay_count = 0
        self.version = 0  # Counts the default stream's allocations, which kernels must follow.
        self.streams, self.pinned_addresses = {}, set()
        self.cublas = FakeCublas(self)

        def bind_class(base):
            return type(base.__name__, (base,), {"cupy": self})

        self.RawModule = bind_class(RawModule)
        self.cuda = SimpleNamespace(
            Device=bind_class(Device),
            Stream=bind_class(Stream),
            runtime=Runtime(self),
            compiler=cupy.cuda.compiler,
            get_current_stream=self.get_current_stream,
            alloc_pinned_memory=self.alloc_pinned_memory,
        )
        self.stream_stack = [self.cuda.Stream(null=True)]

    def __getattr__(self, name):
        value = getattr(HostNamespace(), name)
        self.get_current_stream().synchronize()
        return value

    def get_current_stream(self):
        return self.stream_stack[-1]

    def get_default_memory_pool(self):
        return MemoryPool()

    def alloc_pinned_memory(self, size):
        memory = np.empty(size, np.uint8)
        self.pinned_addresses.add(memory.ctypes.data)
        return memory.data

    def record_allocation(self, size_bytes):
        stream = self.get_current_stream()
        assert not stream.queue.capture, "a graph would not keep this allocation alive"
        if size_bytes > self.memory_bytes:
            raise cupy.cuda.memory.OutOfMemoryError(size_bytes, 0)
        if stream.ptr == 0:
            stream.queue.version = self.version = self.version + 1

    def empty(self, shape, dtype=float, **options):
        """The floats are NaN. Bytes, as in a workspace, are followed by a guard page."""
        size_bytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        self.record_allocation(size_bytes)
        if dtype is np.uint8:
            return allocate_with_guard_page(size_bytes, at_end=True)
        return np.full(size_bytes, 0xFF, np.uint8).view(dtype).reshape(shape)

    def asarray(self, a, dtype=None, **options):
        self.record_allocation(0)
        return HostNamespace().asarray(a, dtype, **options)

    def ones(self, shape, **options):
        """The backend's first call, for which CuPy compiles a kernel."""
        kernels.compile_with_nvrtc("__global__ void fill() {}", self.compute_capability, [])
        return HostNamespace().ones(shape, **options)

    def asnumpy(self, a):
        self.get_current_stream().synchronize()
        return np.array(a)
