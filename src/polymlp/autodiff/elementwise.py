"""The partial derivatives of the elementwise functions. At kinks they follow PyTorch."""

import math
from collections.abc import Callable
from typing import Any

from polymlp.types import Array, Namespace

type Partial = Callable[..., Any]
"""`partial(xp, y, *operands)` is the derivative of y = f(*operands) for one operand."""


def _differentiate_base(xp: Namespace, y: Array, base: Array, exponent: Any) -> Any:
    if isinstance(exponent, int | float):
        return exponent * base ** (exponent - 1) if exponent else 0.0
    return xp.where(exponent == 0, 0.0, exponent * base ** (exponent - 1))


def _differentiate_exponent(xp: Namespace, y: Array, base: Any, exponent: Array) -> Any:
    if isinstance(base, int | float):
        return y * math.log(base) if base else 0.0
    return y * xp.log(xp.where(base == 0, 1.0, base))


def _differentiate_selection(xp: Namespace, y: Array, selected: Array, other: Any) -> Array:
    """For `maximum` and `minimum`. Equal operands share the gradient."""
    return xp.astype(y == selected, y.dtype) * (1 - 0.5 * xp.astype(y == other, y.dtype))


_SELECTION = _differentiate_selection, lambda xp, y, a, b: _differentiate_selection(xp, y, b, a)

PARTIALS: dict[str, tuple[Partial, ...]] = {
    "positive": (lambda xp, y, x: 1.0,),
    "negative": (lambda xp, y, x: -1.0,),
    "abs": (lambda xp, y, x: xp.sign(x),),
    "square": (lambda xp, y, x: 2 * x,),
    "sqrt": (lambda xp, y, x: 0.5 / y,),
    "reciprocal": (lambda xp, y, x: -y * y,),
    "exp": (lambda xp, y, x: y,),
    "expm1": (lambda xp, y, x: y + 1,),
    "log": (lambda xp, y, x: 1 / x,),
    "log1p": (lambda xp, y, x: 1 / (1 + x),),
    "log2": (lambda xp, y, x: 1 / (x * math.log(2)),),
    "log10": (lambda xp, y, x: 1 / (x * math.log(10)),),
    "sin": (lambda xp, y, x: xp.cos(x),),
    "cos": (lambda xp, y, x: -xp.sin(x),),
    "tan": (lambda xp, y, x: 1 + y * y,),
    "sinh": (lambda xp, y, x: xp.cosh(x),),
    "cosh": (lambda xp, y, x: xp.sinh(x),),
    "tanh": (lambda xp, y, x: 1 - y * y,),
    "asin": (lambda xp, y, x: 1 / xp.sqrt(1 - x * x),),
    "acos": (lambda xp, y, x: -1 / xp.sqrt(1 - x * x),),
    "atan": (lambda xp, y, x: 1 / (1 + x * x),),
    "asinh": (lambda xp, y, x: 1 / xp.sqrt(x * x + 1),),
    "acosh": (lambda xp, y, x: 1 / xp.sqrt(x * x - 1),),
    "atanh": (lambda xp, y, x: 1 / (1 - x * x),),
    "add": (lambda xp, y, a, b: 1.0, lambda xp, y, a, b: 1.0),
    "subtract": (lambda xp, y, a, b: 1.0, lambda xp, y, a, b: -1.0),
    "multiply": (lambda xp, y, a, b: b, lambda xp, y, a, b: a),
    "divide": (lambda xp, y, a, b: 1 / b, lambda xp, y, a, b: -y / b),
    "pow": (_differentiate_base, _differentiate_exponent),
    "maximum": _SELECTION,
    "minimum": _SELECTION,
    "logaddexp": (lambda xp, y, a, b: xp.exp(a - y), lambda xp, y, a, b: xp.exp(b - y)),
}

PIECEWISE_CONSTANT_FUNCTIONS = {
    *("sign", "signbit", "floor", "ceil", "round", "trunc", "argmax", "argmin"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("isfinite", "isinf", "isnan", "all", "any", "zeros_like", "ones_like"),
}
"""Their derivative is 0 wherever it exists."""
