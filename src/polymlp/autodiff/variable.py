"""Arrays that record how they were computed, and backpropagation through that record."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from polymlp.autodiff.elementwise import PARTIALS, Partial
from polymlp.axes import replace_item
from polymlp.types import Array, Namespace

type Pullback = Callable[[Array], Array]
"""Maps the gradient of a result to its contribution to the gradient of one operand."""

_creation_counter = count()
_REFLECTED_OPERATORS = {
    **{"add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__"},
    **{"divide": "__rtruediv__", "power": "__rpow__", "matmul": "__rmatmul__"},
    **{"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"},
}


def make_missing_rule_error(operation: str) -> NotImplementedError:
    return NotImplementedError(
        f"automatic differentiation has no rule for {operation}: use other functions of xp, "
        "or define the derivative yourself"
    )


def _make_operators(name: str, function: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the method for a differentiable binary operator, and its reflected form."""
    return (
        lambda self, other: apply_elementwise(self.xp, name, function, self, other),
        lambda self, other: apply_elementwise(self.xp, name, function, other, self),
    )


def _make_constant_operator(function: Callable[..., Any]) -> Any:
    return lambda self, *others: Variable(self.xp, function(self.value, *map(get_value, others)))


class Variable:
    """An array of `xp`, with a pullback for each operand that needs a gradient."""

    def __init__(
        self,
        xp: Namespace,
        value: Array,
        operands: Sequence[tuple[Any, Pullback]] = (),
        requires_gradient: bool = False,
    ) -> None:
        self.xp, self.value = xp, value
        self.operands = [(x, pullback) for x, pullback in operands if needs_gradient(x)]
        self.requires_gradient: bool = requires_gradient or bool(self.operands)
        self.creation_index = next(_creation_counter)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "device"):
            return getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise make_missing_rule_error(f"the array attribute {name}")

    __add__, __radd__ = _make_operators("add", operator.add)
    __sub__, __rsub__ = _make_operators("subtract", operator.sub)
    __mul__, __rmul__ = _make_operators("multiply", operator.mul)
    __truediv__, __rtruediv__ = _make_operators("divide", operator.truediv)
    __pow__, __rpow__ = _make_operators("pow", operator.pow)
    __lt__ = _make_constant_operator(operator.lt)
    __le__ = _make_constant_operator(operator.le)
    __gt__ = _make_constant_operator(operator.gt)
    __ge__ = _make_constant_operator(operator.ge)
    __eq__ = _make_constant_operator(operator.eq)
    __ne__ = _make_constant_operator(operator.ne)
    __and__ = _make_constant_operator(operator.and_)
    __or__ = _make_constant_operator(operator.or_)
    __xor__ = _make_constant_operator(operator.xor)
    __invert__ = _make_constant_operator(operator.invert)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy calls this for its own functions, and for `constant * variable` and the like."""
        reflected_name = _REFLECTED_OPERATORS.get(ufunc.__name__)
        if reflected_name and method == "__call__" and operands[-1] is self and not options:
            return getattr(self, reflected_name)(operands[0])
        raise make_missing_rule_error(f"numpy.{ufunc.__name__}")

    def __mod__(self, other: Any) -> Variable:
        raise make_missing_rule_error("the operator %")

    def __neg__(self) -> Variable:
        return apply_elementwise(self.xp, "negative", operator.neg, self)

    def __pos__(self) -> Variable:
        return self

    def __abs__(self) -> Variable:
        return apply_elementwise(self.xp, "abs", abs, self)

    def __matmul__(self, other: Any) -> Variable:
        return apply_matmul(self.xp, self, other)

    def __rmatmul__(self, other: Any) -> Variable:
        return apply_matmul(self.xp, other, self)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise make_missing_rule_error("conversion to a NumPy array")

    @property
    def mT(self) -> Variable:
        return Variable(self.xp, self.value.mT, [(self, lambda g: g.mT)])

    T = mT

    def __getitem__(self, key: Any) -> Variable:
        items = key if isinstance(key, tuple) else (key,)
        if not all(item is None or item is ... or isinstance(item, int | slice) for item in items):
            raise make_missing_rule_error("indexing with an array")
        pullback = partial(_scatter_gradient, self.xp, self.value, items)
        return Variable(self.xp, self.value[key], [(self, pullback)])


def get_value(x: Any) -> Any:
    return x.value if isinstance(x, Variable) else x


def needs_gradient(x: Any) -> bool:
    return isinstance(x, Variable) and x.requires_gradient


def apply_elementwise(
    xp: Namespace, name: str, function: Callable[..., Any], *operands: Any
) -> Variable:
    """Return `function(*operands)`, whose derivatives are `PARTIALS[name]`."""
    values = [get_value(operand) for operand in operands]
    result = function(*values)

    def pull_back(derivative: Partial, operand: Any, g: Array) -> Array:
        factor = derivative(xp, result, *values)
        is_one = isinstance(factor, float) and factor == 1
        return sum_to_shape(xp, g if is_one else g * factor, operand.shape)

    pairs = zip(operands, PARTIALS[name], strict=True)
    return Variable(xp, result, [(x, partial(pull_back, derivative, x)) for x, derivative in pairs])


def apply_matmul(xp: Namespace, left: Any, right: Any) -> Variable:
    left, right = (x if isinstance(x, Variable) else Variable(xp, x) for x in (left, right))
    if right.ndim == 1:
        return apply_matmul(xp, left, right[:, None])[..., 0]
    if left.ndim == 1:
        return apply_matmul(xp, left[None, :], right)[..., 0, :]
    A, B = left.value, right.value
    operands: list[tuple[Any, Pullback]] = [
        (left, lambda g: sum_to_shape(xp, g @ B.mT, A.shape)),
        (right, lambda g: sum_to_shape(xp, A.mT @ g, B.shape)),
    ]
    return Variable(xp, A @ B, operands)


def sum_to_shape(xp: Namespace, g: Array, shape: tuple[Any, ...]) -> Array:
    """Invert broadcasting: sum g over the axes along which an array of `shape` was repeated."""
    padded_shape = (1,) * (g.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, extent in enumerate(padded_shape) if extent != g.shape[axis])
    g = xp.sum(g, axis=axes, keepdims=True) if axes else g
    return g if g.ndim == len(shape) else xp.reshape(g, shape)


def _scatter_gradient(xp: Namespace, x: Array, items: tuple[Any, ...], g: Array) -> Array:
    """Return zeros like x, with g in the elements that the basic index `items` selects."""
    selections = [item for item in items if item is not None]
    position = selections.index(...) if ... in selections else len(selections)
    trailing = selections[position + 1 :]
    skipped_count = x.ndim - position - len(trailing)
    selections = [*selections[:position], *[slice(None)] * skipped_count, *trailing]
    selected_indices = {
        axis: _select_range(x.shape[axis], selection)
        for axis, selection in enumerate(selections)
        if selection != slice(None)
    }
    shape = [
        len(selected_indices[i]) if i in selected_indices else n for i, n in enumerate(x.shape)
    ]
    g = xp.reshape(g, tuple(shape))
    for axis, indices in selected_indices.items():
        g = _scatter_slice(xp, g, indices, x.shape[axis], axis)
    return g


def _scatter_slice(xp: Namespace, g: Array, indices: range, length: int, axis: int) -> Array:
    """Return zeros with `length` elements along `axis`, and g at `indices`."""
    device = getattr(g, "device", None)

    def make_zeros(count: int) -> Array:
        return xp.zeros(replace_item(tuple(g.shape), axis, count), dtype=g.dtype, device=device)

    if indices.step == 1:
        padding = make_zeros(indices.start), make_zeros(length - indices.start - len(indices))
        return xp.concat([padding[0], g, padding[1]], axis=axis)
    # Gather from g and an appended slice of zeros, because some arrays are immutable.
    sources = np.full(length, len(indices), np.int32)
    sources[indices] = np.arange(len(indices))
    padded = xp.concat([g, make_zeros(1)], axis=axis)
    return xp.take(padded, xp.asarray(sources, device=device), axis=axis)


def _select_range(length: int, selection: int | slice) -> range:
    indices = range(length)[selection]
    return indices if isinstance(indices, range) else range(indices, indices + 1)


def backpropagate(output: Variable, g: Array) -> dict[int, Array]:
    """Return the gradients of the inputs of `output`, by creation index, from its gradient g."""
    pending = {output.creation_index: (output, g)}
    input_gradients = {}
    while pending:
        # A variable is created after its operands, so the newest has its complete gradient.
        variable, g = pending.pop(max(pending))
        if not variable.operands:
            input_gradients[variable.creation_index] = g
        for operand, pullback in variable.operands:
            total = pullback(g)
            if operand.creation_index in pending:
                total = pending[operand.creation_index][1] + total
            pending[operand.creation_index] = operand, total
    return input_gradients
