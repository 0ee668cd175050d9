"""The resources that a GPU's programs share: a workspace, streams and cuBLAS handles."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from polymlp.errors import BackendUnavailableError
from polymlp.trace.arguments import get_address
from polymlp.types import Array
from polymlp_cupy.runtime.cublas import CublasHandle
from polymlp_cupy.runtime.uploads import Uploader, wait_until_done
from polymlp_cupy.schedule.tuning import TuningConfig

_CUDA_ERROR_INSUFFICIENT_DRIVER = 35


class Workspaces(NamedTuple):
    """One workspace per replica, consecutive in the bytes `memory`, which start at `address`."""

    memory: Array
    address: int
    replica_count: int


class Gpu:
    """A CUDA device. Programs run on it one at a time, so they share one workspace.

    Attributes:
        xp: the `cupy` module.
        tuning: the configuration of all programs that are compiled for this object.
        sm_count: the number of streaming multiprocessors.
        max_shared_bytes: the shared memory that one block may use.
        description: the device and the versions of its software, for a bug report.
    """

    def __init__(self, cupy: Any, device: Any, tuning: TuningConfig) -> None:
        self.xp = cupy
        self.tuning = tuning
        self.sm_count: int = device.attributes["MultiProcessorCount"]
        self.max_shared_bytes: int = device.attributes["MaxSharedMemoryPerBlockOptin"]
        runtime = cupy.cuda.runtime
        self.description = (
            f"CuPy {cupy.__version__}, {runtime.getDeviceProperties(device.id)['name'].decode()} "
            f"(sm_{device.compute_capability}), CUDA driver {runtime.driverGetVersion()}"
        )

        self._device_index = device.id
        self._lock = threading.Lock()
        with cupy.cuda.Device(device.id):
            self._streams = [
                cupy.cuda.Stream(non_blocking=True) for _ in range(tuning.stream_count)
            ]
            self.uploader = Uploader(cupy, device, tuning)
        self._compute_stream = self._streams[0]
        self._workspace: Array = None
        self._cublas_handles: list[CublasHandle] = []
        self._cublas_workspaces: list[Array] = []  # Keeps the memory of the handles allocated.

    def download(self, array: Array) -> Array:
        """Wait until `array` is computed, and return it on the host."""
        wait_until_done(self.xp.cuda.get_current_stream())
        return self.xp.asnumpy(array)

    def compile_module(self, source_code: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        """Compile `source_code` with NVRTC, and return its kernels by function name.

        `shared_bytes` maps the name of each function to the dynamic shared memory that it needs.
        """
        module = self.xp.RawModule(code=source_code, options=("--std=c++17",))
        kernels = {name: module.get_function(name) for name in shared_bytes}
        for name, size_bytes in shared_bytes.items():
            kernels[name].max_dynamic_shared_size_bytes = size_bytes
        return kernels

    @contextmanager
    def acquire_workspace(self, size_bytes: int, arguments: Array) -> Iterator[Workspaces]:
        """Lock `size_bytes` of workspace per replica.

        `arguments` is int64 with shape (replicas, words). Each workspace starts with one row.
        Inside the `with` block, the compute stream is current. Events order its work after the work
        that the caller's stream already has, and before any that follows. The host does not block.
        """
        caller_stream = self.xp.cuda.get_current_stream()
        compute_stream = self._compute_stream
        with self._lock:
            total_bytes = len(arguments) * size_bytes
            if self._workspace is None or self._workspace.nbytes < total_bytes:
                self._reallocate_workspace(total_bytes)
            compute_stream.wait_event(caller_stream.record())
            try:
                with compute_stream:
                    workspaces = self._workspace[:total_bytes].reshape(-1, size_bytes)
                    blocks = self.xp.asarray(arguments.view(np.uint8))
                    workspaces[:, : blocks.shape[1]] = blocks
                    yield Workspaces(self._workspace, get_address(self._workspace), len(arguments))
            finally:
                caller_stream.wait_event(compute_stream.record())

    def _reallocate_workspace(self, size_bytes: int) -> None:
        self._compute_stream.synchronize()  # Enqueued kernels may still use the old workspace.
        self._workspace = None  # Free it first, to lower the peak usage.
        try:
            self._workspace = self.xp.empty(size_bytes, np.uint8)
        except MemoryError as error:
            raise MemoryError(
                f"GPU {self._device_index} cannot allocate {size_bytes / 1e9:.2f} GB for this "
                "network and one batch: reduce batch_size or the layer sizes"
            ) from error

    def create_cublas_handles(self) -> None:
        """Create a cuBLAS handle for each stream that does not have one yet."""
        size_bytes = self.tuning.cublas_workspace_bytes
        with self._lock:
            for stream in self._streams[len(self._cublas_handles) :]:
                workspace = self.xp.empty(size_bytes, np.uint8)
                handle = CublasHandle(stream.ptr, get_address(workspace), size_bytes)
                self._cublas_workspaces.append(workspace)
                self._cublas_handles.append(handle)

    def launch_concurrently(self, launchers: Sequence[Callable[[Any], None]]) -> None:
        """Call `launchers`, which must be independent, on the streams in round-robin order.

        Each receives the cuBLAS handle of its stream, or None if no handles have been created.
        The other streams fork from the compute stream and join it afterward.
        """
        compute_stream, *side_streams = self._streams[: len(launchers)]
        for stream in side_streams:
            stream.wait_event(compute_stream.record())
        for launcher_index, launcher in enumerate(launchers):
            stream_index = launcher_index % len(self._streams)
            handle = self._cublas_handles[stream_index] if self._cublas_handles else None
            with self._streams[stream_index]:
                launcher(handle)
        for stream in side_streams:
            compute_stream.wait_event(stream.record())

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches of `enqueue_work` as a CUDA graph. Return its replay function."""
        self._compute_stream.begin_capture()
        try:
            enqueue_work()
        except BaseException:
            with suppress(Exception):  # An unfinished capture fails too, and would hide the cause.
                self._compute_stream.end_capture()
            raise
        return self._compute_stream.end_capture().launch


@cache
def open_gpu(cupy: Any, device_index: int, tuning: TuningConfig) -> Gpu:
    """Return the shared `Gpu` for `device_index`, after checking that CuPy can compute on it."""
    if not isinstance(device_index, int):
        raise ValueError(f"device must be an integer GPU index, such as 0, not {device_index!r}")
    device_count = _count_devices(cupy.cuda.runtime)
    if device_index not in range(device_count):
        raise _make_unavailable_error(
            f"no CUDA device has index {device_index}; the device count is {device_count}"
        )
    with cupy.cuda.Device(device_index) as device:
        try:
            cupy.ones((2, 2)) @ cupy.ones((2, 2))  # Requires both NVRTC and cuBLAS.
        except cupy.cuda.compiler.CompileException as error:
            message = str(error).strip().partition("\n")[0]
            raise _make_unavailable_error(
                f"CUDA cannot compile for this GPU, sm_{device.compute_capability} ({message}); "
                'for one older than sm_75, install "polymlp[gpu-cuda12]" instead'
            ) from error
        except RuntimeError as error:
            cause = f'{error}; pip install "polymlp[gpu]" for the CUDA libraries'
            raise _make_unavailable_error(cause) from error
        return Gpu(cupy, device, tuning)


def _count_devices(cuda_runtime: Any) -> int:
    """Return the number of CUDA devices. Raise BackendUnavailableError if CUDA cannot start."""
    if cuda_runtime.driverGetVersion() == 0:
        raise _make_unavailable_error("no NVIDIA driver is installed")
    try:
        return cuda_runtime.getDeviceCount()
    except cuda_runtime.CUDARuntimeError as error:
        cause = f"no CUDA device ({error})"
        if error.status == _CUDA_ERROR_INSUFFICIENT_DRIVER:
            cause = (
                'the NVIDIA driver is too old: update it, or install "polymlp[gpu-cuda12]" instead'
            )
        raise _make_unavailable_error(cause) from None


def _make_unavailable_error(cause: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"the cupy backend cannot run: {cause}")
