"""The contract between polymlp and a backend: steps, batches and programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from polymlp.packing import Packing
from polymlp.types import Array, Namespace, Scalars

type StepResult = tuple[list[Array], list[Array]]
"""The new state, and outputs with one row per sample."""

type StepFunction = Callable[[Namespace, list[Array], list[Array], Scalars], StepResult]


class Exchange(Protocol):
    """The all-reduce of a data-parallel fit."""

    colocated_rank_count: int
    """The ranks that share this process's cores, including this one."""

    def __call__(self, arrays: list[Array], region: Array | None = None) -> list[Array]:
        """Return each array summed over the ranks. NumPy arrays are overwritten.

        Nothing is copied if all the arrays are views of the flat buffer `region`, at the same
        offsets on every rank, and its last element is unused.
        """


class Step(ABC):
    """The computation for one batch, as a function over an array API namespace."""

    @abstractmethod
    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult: ...

    @property
    def is_immutable(self) -> bool:
        """Whether the step is hashable and equal steps always compute the same function."""
        return False

    @property
    def exchange(self) -> Exchange | None:
        """The all-reduce that the step calls, through `xp.exchange` if `xp` has that function."""
        return None

    @property
    def fallback_reasons(self) -> list[str]:
        """Why compilation failed. A model's steps share one list, so that it warns only once."""
        return []

    def packed(self, state: list[Array]) -> tuple[StepFunction, Packing] | None:
        """Return the step for uncompiled execution on packed state, which it updates in place.

        None means that the step leaves `state` unchanged, and runs as it is.
        """
        return None


@dataclass(frozen=True)
class _FunctionStep(Step):
    function: StepFunction

    def __call__(
        self, xp: Namespace, state: list[Array], batch: list[Array], scalars: Scalars
    ) -> StepResult:
        return self.function(xp, state, batch, scalars)


def as_step(function: StepFunction) -> Step:
    """Return `function` if it is a `Step`, or else a `Step` that calls it."""
    return function if isinstance(function, Step) else _FunctionStep(function)


@dataclass(slots=True)
class Batches:
    """The input of one program call: a sequence of batches."""

    data: list[Array]
    """Arrays on the device, with one row per sample."""
    size: int
    """The rows per batch. The last batch of an epoch may have fewer."""
    order: Array | None = None
    """The row indices to read, as int32 on the device. None is every row in sequence."""
    scalars: Scalars = field(default_factory=dict)
    """Python floats and ints, or NumPy float64 and int32 arrays with one value per step."""
    exchange: Exchange | None = None
    """The function that code compiled from `xp.exchange(arrays)` must call."""
    epoch_count: int = 1
    """The epochs of equal length that `order` concatenates. See `Backend.supports_multi_epoch`."""
    returns_epoch_states: bool = False
    """Whether each new state array gains a first axis, with its value after each epoch."""
    replica_count: int | None = None
    """For a program from `Backend.compile_replicated`: the length of a first axis that all state
    arrays and outputs have. `order` has that axis if it is 2-D. So does a 2-D scalar, whose shape
    is (replicas, steps) or (replicas, 1). `exchange` and `returns_epoch_states` are not set."""
    replicated_data: tuple[int, ...] = ()
    """The indices of the data arrays that have the replica axis too. Array 0 never has."""

    @property
    def replica_shape(self) -> tuple[int, ...]:
        return () if self.replica_count is None else (self.replica_count,)

    @property
    def n_rows(self) -> int:
        """The rows that one replica reads."""
        return self.data[0].shape[0] if self.order is None else self.order.shape[-1]

    @property
    def n_steps(self) -> int:
        return self.epoch_count * -(-self.n_rows // (self.epoch_count * self.size))

    def select_replica(self, index: int) -> Batches:
        """Return the batches of one replica, without the replica axis."""
        data, order = list(self.data), self.order
        for data_index in self.replicated_data:
            data[data_index] = data[data_index][index, ...]
        if order is not None and order.ndim == 2:
            order = order[index, :]
        scalars = dict(self.scalars)
        for name, value in scalars.items():
            if has_replica_axis(value):
                scalars[name] = value[index] if value.shape[1] > 1 else value[index].item()
        return replace(
            self, data=data, order=order, scalars=scalars, replica_count=None, replicated_data=()
        )


def has_replica_axis(scalar: Any) -> bool:
    """Whether this value in `Batches.scalars` differs between replicas."""
    return getattr(scalar, "ndim", 0) == 2


Program = Callable[[list[Array], Batches], tuple[list[Array], list[Array]]]
"""`program(state, batches)` returns the final state and each output's rows, in `order`.

It does not modify its arguments, so a call that fails or is interrupted loses nothing.
"""

Formula = Callable[[Namespace, list[Array]], list[Array]]
"""`formula(xp, arrays)` is a traceable function, for `Backend.compile_call`."""

Call = Callable[..., list[Array] | None]
"""`call(*arrays)` returns a formula's results, or None if it cannot run or one is not finite."""
