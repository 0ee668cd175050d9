"""The JAX backend. It runs the batches of an epoch as one jitted `jax.lax.scan`."""

from functools import partial
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.errors import BackendUnavailableError
from polymlp.programs import Program, StepFunction
from polymlp.randomness import permutation
from polymlp.types import Array
from polymlp.uncompiled import loop_over_replicas, with_eager_fallback

# JAX's name for each precision. Its own default on a GPU is TF32, so float32 must be explicit.
_MATMUL_PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}


class JaxBackend(Backend):
    """Computes on one JAX device.

    Args:
        device: an element of `jax.devices()`, or a name such as "gpu:1". The default is the first
            device of JAX's default platform.
        precision: the format to which float32 matmuls may round their operands.
    """

    name = "jax"
    arrays = "jaxlib"
    requirement = "polymlp[jax]"
    precisions = ("float32", "tf32", "bfloat16")
    max_idle_replica_fraction = 0.5

    def __init__(self, device: Any = None, precision: str = "float32") -> None:
        import jax

        self.set_precision(precision)
        self.xp = jax.numpy
        self._jax = jax
        device_name = device if isinstance(device, str | None) else _get_device_name(device)
        # `Backend.__reduce__` pickles these arguments, and a JAX device cannot be pickled.
        self._arguments = (device_name, precision), {}
        platform, _, index = (device_name or "").partition(":")
        try:
            self.device = jax.devices(platform or None)[int(index or 0)]
        except (RuntimeError, IndexError) as error:
            raise BackendUnavailableError(f"JAX cannot use {device!r}: {error}") from error

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        if not self._jax.config.jax_enable_x64:
            if dtype == "float64":
                raise ValueError(
                    "dtype='float64' requires JAX's x64 mode: first call "
                    "jax.config.update('jax_enable_x64', True), or set JAX_ENABLE_X64=1"
                )
            if dtype is None and array.dtype.itemsize == 8:
                dtype = "float32"  # JAX's own conversion would overflow large integers to 32 bits.
        with np.errstate(over="ignore"):  # Input validation reports infinite values later.
            if dtype:
                array = array.astype(dtype)
            return self._jax.device_put(array, self.device)

    def to_numpy(self, array: Array) -> Array:
        # Ctrl-C can interrupt `block_until_ready`, but not the wait inside `np.array`.
        return np.array(array.block_until_ready())

    def synchronize(self) -> None:
        self._jax.block_until_ready(self._jax.live_arrays(self.device.platform))

    def current(self) -> Any:
        return self._jax.default_matmul_precision(_MATMUL_PRECISIONS[self.precision])

    def permutation(self, n: int, key: int) -> Array:
        if self.device.platform == "cpu":  # NumPy is faster on the CPU.
            return super().permutation(n, key)
        return permutation(self.xp, self.device, n, key)

    def compile(self, step: StepFunction) -> Program:
        return self._compile_scan(step, super().compile(step))

    def compile_replicated(self, step: StepFunction) -> Program:
        return self._compile_scan(step, partial(loop_over_replicas, self.xp, super().compile(step)))

    def _compile_scan(self, step: StepFunction, eager_program: Program) -> Program:
        from polymlp_jax.program import ScanProgram

        error_type = self._jax.errors.JAXTypeError
        return with_eager_fallback(step, ScanProgram(step), eager_program, error_type)


def _get_device_name(device: Any) -> str:
    """Return "platform:index" for a JAX device."""
    index = device.client.devices().index(device)
    return f"{device.platform}:{index}"
