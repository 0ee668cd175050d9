"""The CuPy backend for NVIDIA GPUs. It compiles each step to CUDA C++.

A traced step passes through three subpackages. Each imports only from those listed before it.

schedule   decides which tasks run in each launch, where buffers are, and how loops are tiled
codegen    generates CUDA C++ from that plan
runtime    compiles the source, launches the kernels and cuBLAS calls, and captures CUDA graphs
"""

from functools import partial
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.programs import Program, StepFunction
from polymlp.randomness import compute_device_permutations, permutation
from polymlp.types import Array, Namespace
from polymlp.uncompiled import loop_over_replicas
from polymlp_cupy.runtime.epochs import loop_over_epochs
from polymlp_cupy.schedule.tuning import DEFAULT_TUNING, TuningConfig


class CupyBackend(Backend):
    """Computes on one NVIDIA GPU.

    Args:
        device: the index of the GPU, or a `cupy.cuda.Device`.
        precision: "tf32" or "bfloat16" rounds the operands of large float32 matmuls to that
            format. Neither works with `compiled=False`.
        compiled: whether to generate fused kernels, which are compared with NumPy on first use.
            If False, each array operation is a separate CuPy call.
        tuning: overrides internal thresholds, for tests and benchmarks.
    """

    name = "cupy"
    arrays = "cupy"
    requirement = "polymlp[gpu]"
    precisions = ("float32", "tf32", "bfloat16")
    batch_elements = 2**26
    supports_multi_epoch = True
    stacks_on_host = False

    def __init__(
        self,
        device: Any = 0,
        precision: str = "float32",
        compiled: bool = True,
        *,
        tuning: TuningConfig = DEFAULT_TUNING,
    ) -> None:
        cupy, self.xp = self._import_namespaces()

        from polymlp_cupy.runtime.device import open_gpu

        self.set_precision(precision)
        if precision != "float32" and not compiled:
            raise ValueError(f"precision={precision!r} requires compiled=True")
        device_index = getattr(device, "id", device)
        self.gpu = open_gpu(cupy, device_index, tuning)
        self.device = cupy.cuda.Device(device_index)
        self.compiled = compiled

    def _import_namespaces(self) -> tuple[Any, Namespace]:
        """Return `cupy` and its array API namespace."""
        import array_api_compat.cupy
        import cupy

        return cupy, array_api_compat.cupy

    @staticmethod
    def device_of(array: Array) -> int:
        return array.device.id

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        with self.current():
            if isinstance(array, np.ndarray):
                return self.gpu.uploader.upload(array, dtype)
            return self.gpu.xp.asarray(array, dtype)

    def to_numpy(self, array: Array) -> Array:
        return self.gpu.download(array)

    def synchronize(self) -> None:
        self.device.synchronize()

    def current(self) -> Any:
        # A Device stores the previous device on entry, so each `with` block needs its own instance.
        return type(self.device)(self.device.id)

    def permutation(self, n: int, key: int) -> Array:
        return permutation(self.xp, self.device, n, key)

    def concatenate_permutations(self, n: int, keys: Array) -> Array:
        return self.xp.reshape(compute_device_permutations(self.xp, self.device, n, keys), (-1,))

    def compile(self, step: StepFunction) -> Program:
        return self._compile_with_fallback(step, super().compile(step))

    def compile_replicated(self, step: StepFunction) -> Program:
        uncompiled = partial(loop_over_replicas, self.xp, super().compile(step))
        return self._compile_with_fallback(step, uncompiled)

    def _compile_with_fallback(self, step: StepFunction, uncompiled: Program) -> Program:
        from polymlp_cupy.runtime.compilation import compile_step

        fallback = partial(loop_over_epochs, self.xp, uncompiled)
        return compile_step(self.gpu, self.precision, step, fallback) if self.compiled else fallback
