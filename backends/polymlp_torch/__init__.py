"""The PyTorch backend. It runs eagerly on any PyTorch device, including Apple and AMD GPUs."""

from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.errors import BackendUnavailableError
from polymlp.randomness import permutation
from polymlp.types import Array


class TorchBackend(Backend):
    """Computes on one PyTorch device.

    Args:
        device: a `torch.device`, or a name such as "cpu", "cuda", "cuda:1" or "mps".
        precision: only "float32" is supported. PyTorch's global TF32 settings apply.
    """

    name = "torch"
    arrays = "torch"
    requirement = "polymlp[torch]"

    def __init__(self, device: Any = "cpu", precision: str = "float32") -> None:
        import array_api_compat.torch
        import torch

        self.set_precision(precision)
        self.xp = array_api_compat.torch
        self._torch = torch
        try:
            # An allocation checks the device, and resolves "cuda" to a device with an index.
            self.device = torch.zeros(1, device=device).device
        except (AssertionError, RuntimeError) as error:
            raise BackendUnavailableError(f"PyTorch cannot use {device!r}: {error}") from error

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        if isinstance(array, np.ndarray):
            # PyTorch has no arithmetic for these unsigned dtypes, and no float64 on Apple GPUs.
            if dtype is None and array.dtype.name in ("uint16", "uint32", "uint64", "float64"):
                dtype = "float32" if self.device.type == "mps" else "float64"
            if not _can_share_memory(array):
                array = np.array(array)
            array = self._torch.from_numpy(array)
        torch_dtype = getattr(self._torch, dtype) if dtype else None
        try:
            return array.detach().to(self.device, torch_dtype)
        except self._torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def to_numpy(self, array: Array) -> Array:
        return array.numpy(force=True)

    def synchronize(self) -> None:
        self._torch.get_device_module(self.device).synchronize()

    def permutation(self, n: int, key: int) -> Array:
        if self.device.type == "cpu":  # NumPy is faster on the CPU.
            return super().permutation(n, key)
        return permutation(self.xp, self.device, n, key)


def _can_share_memory(array: Array) -> bool:
    """Return whether `torch.from_numpy` supports the flags and strides of a NumPy array."""
    if not array.flags.writeable:
        return False
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
