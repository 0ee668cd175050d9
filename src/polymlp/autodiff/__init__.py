"""Reverse-mode differentiation over `xp`, for users' functions that omit their derivative.

It calls only functions of the wrapped namespace, so it runs on every backend and can be traced.

elementwise   the partial derivatives of the elementwise functions
variable      an array that records how it was computed, and backpropagation through that record
namespace     the `xp` that a function receives while it is differentiated
"""

from collections.abc import Callable, Sequence

from polymlp.autodiff.namespace import DifferentiatingNamespace
from polymlp.autodiff.variable import Variable, backpropagate
from polymlp.types import Array, Namespace


def compute_vjp(
    xp: Namespace, function: Callable[..., Array], g: Array | None, x: Array, *constants: Array
) -> Array:
    """Return ∂L/∂x for `function(xp, x, *constants)`, from g = ∂L/∂output. None is all ones."""
    needs_gradient = [True, *[False] * len(constants)]
    return compute_vjps(xp, function, g, [x, *constants], needs_gradient)[0]


def compute_vjps(
    xp: Namespace,
    function: Callable[..., Array],
    g: Array | None,
    arguments: Sequence[Array],
    needs_gradient: Sequence[bool],
) -> list[Array | None]:
    """Return the gradient of each of `arguments` that needs one, and None for the others."""
    variables = [Variable(xp, x, (), flag) for x, flag in zip(arguments, needs_gradient)]
    output = function(DifferentiatingNamespace(xp), *variables)
    gradients = {}
    if isinstance(output, Variable) and output.requires_gradient:
        gradients = backpropagate(output, xp.ones_like(output.value) if g is None else g)
    for variable in variables:
        if variable.requires_gradient and variable.creation_index not in gradients:
            gradients[variable.creation_index] = xp.zeros_like(variable.value)
    return [gradients.get(variable.creation_index) for variable in variables]
