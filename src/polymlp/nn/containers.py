"""Modules composed of other modules. Parameter W of the child "0" is named "0.W"."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polymlp.nn.module import Context, NamedArrays, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace


@dataclass(frozen=True)
class Sequential(PureModule):
    """Applies each child to the output of the previous one. It saves a list, one item per child."""

    children: tuple[tuple[str, PureModule], ...]
    """(name, module) pairs."""

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        return {
            f"{child_name}.{name}": spec
            for child_name, child in self.children
            for name, spec in child.parameter_specs.items()
        }

    @cached_property
    def is_immutable(self) -> bool:
        return all(child.is_immutable for _, child in self.children)

    @cached_property
    def _children_with_names(self) -> list[tuple[PureModule, list[tuple[str, str]]]]:
        """Each child, with the (local, qualified) names of its parameters."""
        return [
            (child, [(name, f"{child_name}.{name}") for name in child.parameter_specs])
            for child_name, child in self.children
        ]

    @property
    def reveals_nonfinite_input(self) -> bool:
        _, first_child = self.children[0]
        return first_child.reveals_nonfinite_input

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Any, context: Context
    ) -> tuple[Array, list[Any]]:
        outputs, saved = self.compute_outputs(xp, parameters, x, context)
        return outputs[-1], saved

    def compute_outputs(
        self, xp: Namespace, parameters: NamedArrays, x: Any, context: Context
    ) -> tuple[list[Array], list[Any]]:
        """Return the output of each child, and what each saves."""
        outputs, saved = [], []
        for child, names in self._children_with_names:
            child_parameters = {local: parameters[qualified] for local, qualified in names}
            x, child_saved = child.forward(xp, child_parameters, x, context)
            outputs.append(x)
            saved.append(child_saved)
        return outputs, saved

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: list[Any],
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        gradients = {}
        first_index = 0 if needs_input_gradient else self._first_trainable_index
        for index in reversed(range(first_index, len(saved))):
            child, names = self._children_with_names[index]
            child_parameters = {local: parameters[qualified] for local, qualified in names}
            g, child_gradients = child.backward(
                xp, child_parameters, saved[index], g, needs_input_gradient or index > first_index
            )
            for local, qualified in names:
                if local in child_gradients:
                    gradients[qualified] = child_gradients[local]
        return g, gradients

    @cached_property
    def _first_trainable_index(self) -> int:
        flags = [child.is_trainable for _, child in self.children]
        return [*flags, True].index(True)


class Residual(Sequential):
    """y = x + children(x)."""

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Any, context: Context
    ) -> tuple[Array, list[Any]]:
        branch, saved = super().forward(xp, parameters, x, context)
        return x + branch, saved

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: list[Any],
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        d_branch, gradients = super().backward(xp, parameters, saved, g, needs_input_gradient)
        return g + d_branch if needs_input_gradient else None, gradients
