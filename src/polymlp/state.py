"""The state of a model: the arrays of each layer, and what training keeps between epochs."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polymlp.config_key import ConfigKey, get_stable_name
from polymlp.nn.containers import Sequential
from polymlp.nn.module import ParameterSpecs, PureModule
from polymlp.optimizers import LBFGS, Optimizer
from polymlp.types import Array, Namespace


@dataclass(slots=True, eq=False)
class LayerState:
    """One layer's module, with the arrays that it is applied to."""

    parameters: dict[str, Array]
    """In the order of `module.parameter_specs`."""
    module: PureModule = Sequential(())  # noqa: RUF009
    """As if it were trainable. A container's module has no children here."""
    children: tuple[LayerState, ...] = ()
    trainable: bool = True
    dropout_rate: float = 0.0
    input_names: tuple[Any, ...] | None = None
    """For a network's first layer, the columns of X. They follow it into another network."""
    output_names: tuple[Any, ...] | None = None
    """For a network's last layer, the columns of y."""
    saved: list[Array] | None = None
    """x, z and a from the latest manual forward pass."""

    @property
    def is_updated(self) -> bool:
        """Whether training changes `parameters`."""
        return self.trainable and self.module.is_trainable

    def make_module(self) -> PureModule:
        """Return the module with its children, and with the current `trainable` flags."""
        module: Any = self.module
        if self.children:
            return replace(module, children=name_modules(c.make_module() for c in self.children))
        is_frozen = module.is_trainable and not self.trainable
        return replace(module, trainable=False) if is_frozen else module

    def overwrite_parameters(self, values: Iterator[Array]) -> None:
        """Copy the next `values` into the parameters, so that users' references stay valid."""
        parameters = self.parameters
        for name, value in zip(parameters, values):
            try:
                parameters[name][...] = value
            except TypeError, ValueError:  # A JAX array, or a read-only NumPy array.
                parameters[name] = value

    def convert_to_column_major(self, name: str) -> None:
        """Change a NumPy parameter's memory order, unless the user holds a reference to it."""
        if self.parameters[name].base is not None:  # A user's view would not keep it alive.
            return
        reference = weakref.ref(self.parameters[name])
        self.parameters[name] = np.asfortranarray(self.parameters[name])
        if (original := reference()) is not None:
            self.parameters[name] = original


def name_modules(modules: Iterable[PureModule]) -> tuple[tuple[str, PureModule], ...]:
    """Return the children of a container, named by their indices."""
    return tuple((str(index), module) for index, module in enumerate(modules))


def list_leaves(layers: Sequence[LayerState], prefix: str = "") -> dict[str, LayerState]:
    """Return the layers that are not containers, in order. "1.2" names `layers[1].layers[2]`."""
    leaves: dict[str, LayerState] = {}
    for index, layer in enumerate(layers):
        name = f"{prefix}{index}"
        leaves |= list_leaves(layer.children, f"{name}.") if layer.children else {name: layer}
    return leaves


@dataclass(frozen=True)
class TrainingState:
    """Everything that is needed to resume training exactly."""

    seed: int
    epoch_count: int = 0
    """The epochs of all fits. With `seed`, it determines the next row order and dropout masks."""
    optimizer: tuple[str, int] | None = None
    """The optimizer's stable name, and its number of moments per parameter."""
    moments: Sequence[Array] = ()
    """The first moment of every trainable parameter, then the second. Never modified in place."""
    frozen_names: tuple[str, ...] = ()
    """The parameters that have no moments."""
    step_count: int = 0
    """The steps that this kind of optimizer has taken."""
    schedule: ConfigKey | str | None = None
    """A string is the name of a user's schedule in a format 1 file."""
    schedule_start: int = 0
    """The epoch count at the schedule's time 0."""
    end_epoch: int = 0
    """The latest fit's target epoch count. It exceeds `epoch_count` if the fit was interrupted."""
    early_stop: tuple[int, float] | None = None
    """In the last checkpoint of a fit with `patience`: the epochs since the best, and its loss."""

    def reset_if_optimizer_changed(
        self,
        optimizer: Optimizer | LBFGS,
        xp: Namespace,
        specs: ParameterSpecs,
        parameters: list[Array],
    ) -> TrainingState:
        """Return this state, with the moments of the parameters that `specs` says are trainable.

        They are all zero if `optimizer` is of another kind, or if a parameter was unfrozen: the
        moments share one step count, which Adam's bias correction depends on.
        """
        kind = get_stable_name(optimizer), optimizer.n_moments
        frozen_names = tuple([name for name, spec in specs.items() if not spec.trainable])
        if (kind, frozen_names) == (self.optimizer, self.frozen_names):
            return self
        if kind == self.optimizer and set(frozen_names) > set(self.frozen_names):
            names = [name for name in specs if name not in self.frozen_names] * optimizer.n_moments
            moments = [m for name, m in zip(names, self.moments) if name not in frozen_names]
            return replace(self, moments=moments, frozen_names=frozen_names)
        trainable = [p for p, spec in zip(parameters, specs.values()) if spec.trainable]
        moments = [xp.zeros_like(p) for p in trainable * optimizer.n_moments]
        return replace(
            self, optimizer=kind, moments=moments, frozen_names=frozen_names, step_count=0
        )

    def convert_arrays(self, convert: Callable[[Array], Array]) -> TrainingState:
        return replace(self, moments=[convert(moment) for moment in self.moments])


@dataclass(frozen=True)
class Snapshot:
    """A copy of a model's parameters, with its training state at that time."""

    parameters: list[Array]
    training_state: TrainingState

    def convert_arrays(self, convert: Callable[[Array], Array]) -> Snapshot:
        parameters = [convert(parameter) for parameter in self.parameters]
        return Snapshot(parameters, self.training_state.convert_arrays(convert))


@dataclass(frozen=True)
class BestEpoch:
    """The best epoch so far of an unfinished fit with `patience`. Checkpoints include it."""

    snapshot: Snapshot
    validation_loss: float

    def convert_arrays(self, convert: Callable[[Array], Array]) -> BestEpoch:
        return BestEpoch(self.snapshot.convert_arrays(convert), self.validation_loss)
