"""A user's layer as a pure module. It validates the layer's results, and differentiates it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from polymlp.autodiff import compute_vjps
from polymlp.nn.module import Context, NamedArrays, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace


@dataclass(frozen=True, eq=False)
class CustomModule(PureModule):
    name: str
    n_out: int
    specs: ParameterSpecs
    with_parameters: Callable[[NamedArrays], Any]
    """Returns a copy of the user's `Module` whose parameter attributes are these arrays."""
    trainable: bool = True

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        return {name: replace(spec, trainable=self.trainable) for name, spec in self.specs.items()}

    @property
    def is_immutable(self) -> bool:
        return False

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, tuple[Array, Array]]:
        y = self.with_parameters(parameters).compute_output(xp, x)
        self._check_shape("compute_output", "the output", y, (self.n_out, x.shape[1]))
        y = xp.astype(y, x.dtype, copy=False)
        return y, (x, y)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: tuple[Array, Array],
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        x, y = saved
        names = list(self.specs) if self.trainable else []
        results = self.with_parameters(parameters).compute_gradients(xp, x, y, g)
        if results is NotImplemented:
            results = self._differentiate(xp, parameters, x, g, names, needs_input_gradient)
        is_pair = isinstance(results, tuple) and len(results) == 2
        if not (is_pair and isinstance(results[1], dict)):
            raise ValueError(
                f"{self.name}.compute_gradients must return (∂L/∂x, {{parameter name: gradient}})"
            )
        dx, returned_gradients = results
        gradients = {}
        for name in names:
            gradient, shape = returned_gradients.get(name), self.specs[name].shape
            self._check_shape("compute_gradients", f"the gradient of {name}", gradient, shape)
            # A copy, because it will be overwritten, and may be a view or another's gradient too.
            gradients[name] = xp.astype(gradient, x.dtype, copy=True)
        if not needs_input_gradient:
            return None, gradients
        self._check_shape("compute_gradients", "∂L/∂x", dx, x.shape)
        return xp.astype(dx, x.dtype, copy=False), gradients

    def _differentiate(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        x: Array,
        g: Array,
        names: list[str],
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        def compute_output(xp: Namespace, x: Array, *values: Array) -> Array:
            layer = self.with_parameters(dict(zip(parameters, values)))
            return layer.compute_output(xp, x)

        needs_gradient = [needs_input_gradient, *(name in names for name in parameters)]
        arguments = [x, *parameters.values()]
        dx, *gradients = compute_vjps(xp, compute_output, g, arguments, needs_gradient)
        return dx, dict(zip(parameters, gradients))

    def _check_shape(self, method: str, description: str, value: Any, expected: Any) -> None:
        shape = getattr(value, "shape", None)
        if shape is None or tuple(shape) != tuple(expected):
            raise ValueError(
                f"{self.name}.{method} must return {description} with shape {tuple(expected)}, "
                f"not {shape}"
            )
