"""What all public layers share: parameters, `trainable`, manual steps and binding to a network."""

import copy
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from polymlp.argument_checks import check_boolean
from polymlp.backend import Backend, with_backend_context
from polymlp.data.validation import check_parameter, copy_to_device
from polymlp.manual_step import ManualStep
from polymlp.nn.module import NamedArrays, PureModule
from polymlp.overrides import is_write_protected, require_no_override
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.state import LayerState
from polymlp.types import Array


class Position(NamedTuple):
    """Where a layer is in its network. Its defaults and initial parameters may depend on that."""

    indices: tuple[int, ...] = ()
    """(1, 2) for `network.layers[1].layers[2]`."""
    is_last: bool = False
    """Whether it gives the output of the network or of a container."""
    column_shift: int = 0
    """For an embedding, the rows that earlier embeddings have inserted before its column."""


class Parameter:
    """An attribute that reads and assigns a layer's parameter of the same name."""

    def __init__(self, description: str) -> None:
        self.__doc__ = description

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: BaseLayer | None, owner: type | None = None) -> Array:
        return self if layer is None else layer._get_parameter(self.name)

    def __set__(self, layer: BaseLayer, value: Any) -> None:
        layer._set_parameter(self.name, value)


class BaseLayer(ABC):
    """A subclass makes its pure module and its initial parameters, or else has `children`."""

    n_out: int | None
    n_in: int | None
    """None if the layer takes any width."""
    argument_names: ClassVar[tuple[str, ...]]
    """The attributes that equal the constructor's arguments."""

    def __init__(
        self, parameter_names: Iterable[str] = (), children: Iterable[BaseLayer] = ()
    ) -> None:
        self.backend: Backend = NumpyBackend()
        self._children = tuple(children)
        self._state = LayerState(dict.fromkeys(parameter_names))
        self._position = Position()
        self._dtype: str | None = None  # Set when a network binds the layer.
        self._seed = secrets.randbits(64)  # For parameters that are read outside a network.
        self._drawn_values: NamedArrays = {}  # Copies of those, which show later edits.

    @abstractmethod
    def _make_module(self) -> PureModule: ...

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        return {}

    def __copy__(self) -> Self:
        """The copy shares the parameter arrays, and has its own saved activations."""
        layer = object.__new__(type(self))
        vars(layer).update(vars(self))
        vars(layer).pop("_manual_step", None)
        parameters = self._state.parameters if self._dtype else dict(self._state.parameters)
        layer._state = replace(self._state, parameters=parameters, saved=None)
        layer._children = tuple(map(copy.copy, self._children))
        return layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.argument_names and vars(self).get(name, value) != value:
            raise AttributeError(
                f"{name} is fixed, and compiled steps would ignore a new value: "
                f"create a new {type(self).__name__} instead"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.argument_names)
        return f"{type(self).__name__}({arguments})"

    def forward(self, x: Any) -> Array:
        """Return the outputs, with shape (outputs, samples).

        Args:
            x: shape (inputs, samples), or (inputs,) for one sample.
        """
        if self._children:
            require_standard_layers(iter_layers(self._children))
        return self._manual_step.run_forward(x, *self._get_arrays_and_dtype())

    def backward(self, g: Any, learning_rate: float) -> Array:
        """Take one gradient descent step, and return ∂L/∂x, with shape (inputs, samples).

        Args:
            g: ∂L/∂output for the latest `forward`, with shape (outputs, samples). The parameters'
                gradients are summed over the samples.
            learning_rate: the step size.
        """
        if self._children:
            require_standard_layers(iter_layers(self._children))
        _require_standard_parameters(self)
        return self._manual_step.run_backward(g, learning_rate, *self._get_arrays_and_dtype())

    @property
    def trainable(self) -> bool:
        """If False, training leaves the parameters unchanged. A container sets all its layers."""
        return get_trainable(self._children) if self._children else self._state.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._state.trainable = check_boolean("trainable", value)
        for child in self._children:
            child.trainable = value

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The attributes that are parameters. A container has none of its own."""
        return tuple(self._state.parameters)

    @cached_property
    def _manual_step(self) -> ManualStep:
        return ManualStep([self._update_state()], self.backend, self.n_in)

    def _update_state(self) -> LayerState:
        """Return the state, with modules for the current position."""
        self._state.module = self._make_module()
        self._state.children = tuple(child._update_state() for child in self._children)
        return self._state

    def _get_arrays_and_dtype(self) -> tuple[list[Array], str]:
        if self._dtype and not self._children:
            return [*self._state.parameters.values()], self._dtype
        layers = iter_layers([self])
        arrays = [layer._get_parameter(name) for layer in layers for name in layer.parameter_names]
        if self._dtype:
            return arrays, self._dtype
        # Outside a network, each parameter keeps the precision that it was given.
        dtype = arrays[0].dtype.name if arrays else "float64"
        return [array.astype(dtype, copy=False) for array in arrays], dtype

    def _get_parameter(self, name: str) -> Array:
        parameters = self._state.parameters
        if parameters[name] is None:
            drawn_values = self._initialize(np.random.default_rng(self._seed), "float32")
            self._drawn_values = {n: v for n, v in drawn_values.items() if parameters[n] is None}
            parameters |= {n: value.copy() for n, value in self._drawn_values.items()}
        return parameters[name]

    @with_backend_context
    def _set_parameter(self, name: str, value: Any) -> None:
        parameters = self._state.parameters
        if value is not None and value is parameters[name]:  # As in `layer.W -= step`.
            return
        shape = self._make_module().parameter_specs[name].shape
        array = check_parameter(self.backend, name, value, shape)
        # An unbound layer keeps float64 values, which a float64 network may need later.
        dtype = self._dtype or ("float32" if array.dtype == np.float32 else "float64")
        parameters[name] = copy_to_device(self.backend, name, array, dtype)
        self._drawn_values = {n: v for n, v in self._drawn_values.items() if n != name}

    def _get_user_values(self, protected_names: set[str]) -> NamedArrays:
        """Return the parameters that were trained, assigned or edited, as NumPy arrays."""
        values = {
            name: self.backend.to_numpy(parameter)
            for name, parameter in self._state.parameters.items()
            if parameter is not None
        }
        # Parameters that were only read are replaced by those of the network's seed.
        for name in self._drawn_values.keys() - protected_names:
            if np.array_equal(values[name], self._drawn_values[name]):
                del values[name]
        return values

    def _set_position(self, position: Position) -> None:
        self._position = position
        vars(self).pop("_manual_step", None)

    def _copy_for_network(self) -> Self:
        return copy.copy(self)

    def _bind(self, backend: Backend, dtype: str, seed: int, position: Position) -> Self:
        """Make this layer part of a network, or a copy of it if it already is."""
        parameters = self._state.parameters
        protected_names = {name for name, p in parameters.items() if is_write_protected(p)}
        if protected_names and backend.arrays != "numpy":
            name = min(protected_names)
            raise ValueError(
                f"{name} is read-only, which the {backend.name} backend cannot enforce: "
                f"set {name}.flags.writeable = True"
            )
        user_values = self._get_user_values(protected_names)
        bound = self._copy_for_network() if self._dtype else self
        bound._set_position(position)
        initial_values = {}
        if len(user_values) < len(parameters):
            layer_seed = np.random.SeedSequence(seed, spawn_key=(0, *position.indices))
            initial_values = bound._initialize(np.random.default_rng(layer_seed), dtype)
        arrays = {
            name: copy_to_device(backend, name, user_values[name], dtype)
            if name in user_values
            else backend.asarray(initial_values[name], dtype)
            for name in parameters
        }
        for name in protected_names:
            arrays[name].flags.writeable = False
        bound._state = replace(self._state, parameters=arrays, saved=None)
        bound._children = tuple(
            child._bind(backend, dtype, seed, child_position)
            for child, child_position in zip(
                self._children, list_positions(self._children, position)
            )
        )
        bound.backend, bound._dtype, bound._drawn_values = backend, dtype, {}
        return bound


def iter_layers(layers: Iterable[BaseLayer]) -> Iterator[BaseLayer]:
    """Yield each of `layers`, followed by the layers inside it."""
    for layer in layers:
        yield layer
        yield from iter_layers(layer._children)


def get_trainable(layers: Iterable[BaseLayer]) -> bool:
    """Return whether training would change any parameter in `layers`."""
    leaves = (layer for layer in iter_layers(layers) if layer.parameter_names)
    return any(leaf.trainable and leaf._make_module().is_trainable for leaf in leaves)


def list_positions(layers: tuple[BaseLayer, ...], parent: Position) -> list[Position]:
    """Return the position of each of `layers`. A trailing layer without a width is not the last."""
    last_index = max((i for i, layer in enumerate(layers) if layer.n_out), default=None)
    return [Position((*parent.indices, i), i == last_index) for i in range(len(layers))]


def bind_layers(
    layers: Iterable[BaseLayer], positions: list[Position], backend: Backend, dtype: str, seed: int
) -> tuple[tuple[BaseLayer, ...], list[LayerState]]:
    """Return the layers of a new network, and their states."""
    bound = tuple(layer._bind(backend, dtype, seed, p) for layer, p in zip(layers, positions))
    return bound, [layer._update_state() for layer in bound]


def copy_unbound[T: BaseLayer](layer: T) -> T:
    """Return a layer with the settings of `layer`, which is in no network and has no values yet."""
    result = copy.copy(layer)
    BaseLayer.__init__(result, layer.parameter_names)
    return result


def set_unbound_positions(layers: tuple[BaseLayer, ...]) -> None:
    """Give a new container's layers the defaults that they would have in a network."""
    for layer, position in zip(layers, list_positions(layers, Position())):
        if not layer._dtype:
            layer._set_position(position)


def count_parameters(layers: Iterable[BaseLayer]) -> int:
    modules = (layer._make_module() for layer in iter_layers(layers))
    return sum(module.parameter_count for module in modules)


_METHODS = {"forward": BaseLayer.forward, "backward": BaseLayer.backward}


def require_standard_layers(layers: Iterable[BaseLayer]) -> None:
    """Raise if one of `layers` overrides a method or a parameter that compiled steps bypass."""
    for layer in layers:
        require_no_override(layer, _METHODS)
        _require_standard_parameters(layer)


def _require_standard_parameters(layer: BaseLayer) -> None:
    cls = type(layer)
    if not cls.__module__.startswith("polymlp."):
        builtin_class = next(base for base in cls.__mro__ if base.__module__.startswith("polymlp."))
        originals = {n: p for n, p in vars(builtin_class).items() if isinstance(p, Parameter)}
        require_no_override(layer, originals)
