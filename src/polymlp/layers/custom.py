"""`Module`: the base class of users' own layers."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from polymlp.argument_checks import check_integer
from polymlp.config_key import ConfigKey, get_config_key
from polymlp.data.validation import check_finite
from polymlp.layers.base import BaseLayer
from polymlp.nn.custom import CustomModule
from polymlp.nn.module import NamedArrays, ParameterSpec, PureModule
from polymlp.system import require_memory
from polymlp.types import Array, Namespace

type Initializer = Callable[[np.random.Generator, tuple[int, ...]], Any]


class Module(BaseLayer):
    """The base class of your own layers.

    Call `Module.__init__` and `add_parameter` in your `__init__`, and implement `compute_output`.
    Unless you also implement `compute_gradients`, they come from automatic differentiation.

    Args:
        n_out: the number of outputs.
        n_in: the number of inputs.
    """

    n_out: int
    n_in: int
    argument_names = "n_out", "n_in"

    def __init__(self, n_out: int, n_in: int) -> None:
        super().__init__()
        self.n_out = check_integer("n_out", n_out)
        self.n_in = check_integer("n_in", n_in)
        self._specs: dict[str, ParameterSpec] = {}
        self._initializers: dict[str, Any] = {}

    def __init_subclass__(cls) -> None:
        for name, replacement in ("forward", "compute_output"), ("backward", "compute_gradients"):
            if getattr(cls, name) is not getattr(Module, name):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, which compiled steps would not call: "
                    f"define {replacement} instead"
                )

    def add_parameter(
        self, name: str, shape: tuple[int, ...], initializer: Any | Initializer = 0.0
    ) -> None:
        """Declare a parameter, which is then the attribute `name`.

        Args:
            name: an identifier that is not yet an attribute.
            shape: use (n, 1) for one value per unit. Weight decay and `l2` apply to a parameter
                only if at least two of its axes are longer than 1.
            initializer: the initial values, as a number, an array, or a `function(rng, shape)` that
                draws them from a NumPy generator, which the network's seed determines.
        """
        if "_state" not in vars(self):
            raise RuntimeError("call super().__init__(n_out, n_in) before add_parameter")
        if self._dtype or self._drawn_values:
            raise RuntimeError("add_parameter must be called before any parameter is used")
        if not (isinstance(name, str) and name.isidentifier()) or hasattr(type(self), name):
            raise ValueError(f"{name!r} cannot name a parameter: it must be a new identifier")
        if name in vars(self) or name in self._specs:
            raise ValueError(f"{type(self).__name__} already has an attribute {name}")
        if not (isinstance(shape, tuple | list) and shape):
            raise ValueError(f"the shape of {name} must be a tuple such as (3, 1), not {shape!r}")
        shape = tuple(check_integer(f"each extent of {name}", extent) for extent in shape)
        require_memory(4 * math.prod(shape), f"{name} with shape {shape}")
        is_matrix = sum(extent > 1 for extent in shape) > 1
        self._specs[name] = ParameterSpec(shape, weight_decay_scale=float(is_matrix))
        self._initializers[name] = initializer
        self._state.parameters[name] = None

    def compute_output(self, xp: Namespace, x: Array) -> Array:
        """Return the output, with shape (n_out, samples).

        Args:
            xp: the array API namespace.
            x: the input, with shape (n_in, samples).
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_output(self, xp, x)")

    def compute_gradients(
        self, xp: Namespace, x: Array, y: Array, g: Array
    ) -> tuple[Array, NamedArrays]:
        """Optional: return ∂L/∂x, and each parameter's gradient by name, summed over the samples.

        Args:
            xp: the array API namespace.
            x: the input, with shape (n_in, samples).
            y: the output, with shape (n_out, samples).
            g: ∂L/∂y, with the shape of `y`.
        """
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_specs", ()):
            return self._get_parameter(name)
        hint = "" if "_state" in vars(self) else ": call super().__init__(n_out, n_in) first"
        raise AttributeError(f"{type(self).__name__} has no attribute {name}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_specs", ()):
            self._set_parameter(name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A lambda cannot be pickled, and a network's layer needs no initial values.
        return vars(self) | ({"_initializers": {}} if self._dtype else {})

    def __repr__(self) -> str:
        return repr(get_module_key(self))

    def _make_module(self) -> PureModule:
        for name, value in _get_user_attributes(self).items():
            items = value.values() if isinstance(value, Mapping) else value
            items = items if isinstance(value, Mapping | list | tuple) else [value]
            if any(isinstance(item, BaseLayer) for item in items):
                raise ValueError(
                    f"{type(self).__name__}.{name} holds a layer, whose parameters would not be "
                    "trained: declare them with add_parameter instead"
                )
        return CustomModule(type(self).__name__, self.n_out, self._specs, self._with_parameters)

    def _copy_for_network(self) -> Self:
        layer = copy.copy(self)
        vars(layer).update(copy.deepcopy(_get_user_attributes(self), {id(self): layer}))
        return layer

    def _with_parameters(self, parameters: NamedArrays) -> Self:
        layer = copy.copy(self)
        layer._state = replace(self._state, parameters=parameters)
        return layer

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        initial_values = {}
        for name, initializer in self._initializers.items():
            shape, description = self._specs[name].shape, f"the initial value of {name}"
            values = np.asarray(initializer(rng, shape) if callable(initializer) else initializer)
            if values.shape not in ((), shape):
                raise ValueError(f"{description} must have shape {shape}, not {values.shape}")
            values = np.full(shape, values, np.float64)
            check_finite(description, values, dtype)
            initial_values[name] = values.astype(dtype)
        return initial_values


_BASE_ATTRIBUTES = {*vars(Module(1, 1)), "_manual_step"} - {*Module.argument_names}


def _get_user_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES}


def get_module_key(module: Module) -> ConfigKey:
    """Return the identity of `module`: its class and settings, without its parameters or state."""
    return get_config_key(module, excluded_names=_BASE_ATTRIBUTES)
