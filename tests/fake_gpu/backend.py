"""`CupyBackend`, on the fake `cupy` module and the fake cuBLAS library."""

from functools import cache, partial
from unittest import mock

from fake_gpu.module import FakeCupy
from polymlp_cupy import CupyBackend
from polymlp_cupy.runtime import cublas
from polymlp_cupy.runtime.device import Gpu

get_shared_cupy = cache(FakeCupy)  # So that tests share compiled programs.


class CudaOnCpu(CupyBackend):
    """Takes a `FakeCupy`, or uses a shared one with the options `device_options`."""

    name = "cuda-on-cpu"

    def __init__(self, cupy=None, device_options=(), **options):
        self.cupy = cupy or get_shared_cupy(**dict(device_options))
        super().__init__(**options)
        self.gpu.create_cublas_handles = partial(create_cublas_handles, self.gpu)
        self.gpu.acquire_workspace = partial(acquire_poisoned_workspace, self.gpu)

    def _import_namespaces(self):
        return self.cupy, self.cupy


def create_cublas_handles(gpu):
    with mock.patch.object(cublas, "load_library", lambda: gpu.xp.cublas):
        Gpu.create_cublas_handles(gpu)


def acquire_poisoned_workspace(gpu, size_bytes, arguments):
    """Each call finds its workspace full of NaN, and ending at a guard page."""
    if gpu._workspace is not None:
        gpu._compute_stream.synchronize()
        gpu._workspace[:] = 0xFF
        if gpu._workspace.nbytes > len(arguments) * size_bytes:
            gpu._workspace = None
    return Gpu.acquire_workspace(gpu, size_bytes, arguments)
