"""The base class of backends: an array library, a device, and a way to compile steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any, ClassVar, cast

import numpy as np

from polymlp.argument_checks import get_choice
from polymlp.programs import Call, Formula, Program, StepFunction
from polymlp.randomness import MAX_SORTED_ROWS, LazyPermutation, compute_permutations, permutation
from polymlp.types import Array, Namespace
from polymlp.uncompiled import loop_over_replicas, run_uncompiled


class Backend:
    """The base of every backend. A subclass sets `xp` and `device`; the rest has defaults.

    Import the array library in `__init__`, so that listing the plugins stays fast.
    """

    name: ClassVar[str]
    arrays: ClassVar[str]
    """The top-level module of the array type that this backend computes on."""
    priority: ClassVar[int] = 0
    """Among the backends for one kind of array, "auto" takes the highest that can run."""
    requirement: ClassVar[str | None] = None
    """What to `pip install` when `__init__` raises ImportError."""
    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    """The formats that it can round the operands of float32 matrix products to."""
    batch_elements: ClassVar[int] = 2**21
    """The activations to compute per batch in inference, where the user sets no batch size."""
    compiles_sparse: ClassVar[bool] = False
    """Whether `compile` and `compile_call` take `SparseRows` as the inputs."""
    supports_multi_epoch: ClassVar[bool] = False
    """Whether its compiled programs follow `Batches.epoch_count` and `returns_epoch_states`."""
    max_idle_replica_fraction: ClassVar[float] = 0.0
    """The fraction of replicas that may keep running after their networks have stopped. Above 0
    if each new replica count needs a compilation."""
    stacks_on_host: ClassVar[bool] = True
    """Whether replicas' arrays are stacked and split on the host, as suits a library that compiles
    an operation for each shape. If False, device arrays need NumPy's indexing and `copy`."""

    xp: Namespace
    device: Any
    precision = "float32"

    def set_precision(self, precision: str) -> None:
        """Validate the `precision` option against `precisions`, and store it. For `__init__`."""
        self.precision = get_choice(
            f"{self.name} precision", precision, {p: p for p in self.precisions}
        )

    @staticmethod
    def device_of(array: Array) -> Any:
        """Return the `device` option that selects the device of `array`, one of this backend's."""
        return array.device

    def asarray(self, array: Array, dtype: str | None = None) -> Array:
        """Return `array`, NumPy's or this backend's, on the device. It may share memory."""
        return self.xp.asarray(array, dtype=dtype and getattr(self.xp, dtype), device=self.device)

    def to_numpy(self, array: Array) -> Array:
        """Wait until `array` is computed, and return it on the host. It may share memory."""
        return np.from_dlpack(array, device="cpu")

    def synchronize(self) -> None:
        """Wait until the device is idle."""

    def current(self) -> AbstractContextManager[Any]:
        """Return a context in which the array library computes on this backend's device."""
        return nullcontext()

    def permutation(self, n: int, key: int) -> Array:
        """`polymlp.randomness.permutation` on the device. Override it to compute it there."""
        if n > MAX_SORTED_ROWS:
            return LazyPermutation(n, key, self.asarray)[:]
        return self.asarray(permutation(np, "cpu", n, key))

    def concatenate_permutations(self, n: int, keys: Array) -> Array:
        """Return the `permutation` for each of the NumPy uint64 `keys`, as one flat array."""
        if n <= MAX_SORTED_ROWS:
            return self.asarray(compute_permutations(n, keys).ravel())
        return self.xp.concat([self.permutation(n, key) for key in keys.tolist()])

    def compile(self, step: StepFunction) -> Program:
        """Return a program that runs `step` on a sequence of batches. By default, uncompiled."""
        return partial(run_uncompiled, self.xp, step)

    def compile_replicated(self, step: StepFunction) -> Program:
        """Return a program that runs `step` for each replica: see `Batches.replica_count`.

        By default, it is a loop over the program from `compile`.
        """
        return partial(loop_over_replicas, self.xp, self.compile(step))

    def compile_call(
        self, formula: Formula, examples: list[Array], rows: bool = False
    ) -> Call | None:
        """Return `formula` as a low-latency function of NumPy arrays, or None if unsupported.

        Args:
            formula: a traceable function of `xp` and a list of arrays.
            examples: arrays with the shapes and dtypes of the inputs.
            rows: whether the last input and the results may have any number of rows above 0.
        """
        return None

    def __repr__(self) -> str:
        return f"<{self.name} backend on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A namespace cannot be pickled, so a copy is constructed from the same options.
        args, options = self._arguments
        return partial(type(self), **options), args

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        backend = super().__new__(cls)
        backend._arguments = args, options
        return backend


def with_backend_context[Method: Callable[..., Any]](method: Method) -> Method:
    """Make a method run inside `self.backend.current()`."""

    @wraps(method)
    def wrapper(self: Any, *args: Any, **options: Any) -> Any:
        with self.backend.current():
            return method(self, *args, **options)

    return cast(Method, wrapper)
