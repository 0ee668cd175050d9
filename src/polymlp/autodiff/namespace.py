"""The `xp` of a function that is being differentiated."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from polymlp.autodiff.elementwise import PARTIALS, PIECEWISE_CONSTANT_FUNCTIONS
from polymlp.autodiff.variable import (
    Pullback,
    Variable,
    apply_elementwise,
    apply_matmul,
    get_value,
    make_missing_rule_error,
    needs_gradient,
    sum_to_shape,
)
from polymlp.axes import count_terms, list_axes
from polymlp.scatter import scatter_add
from polymlp.types import Array, Namespace

_METADATA_NAMES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "float32", "float64"),
    *("e", "pi", "inf", "nan", "newaxis", "isdtype", "finfo", "iinfo"),
}


class DifferentiatingNamespace:
    """The functions of `xp`, on `Variable`s. One without a rule accepts only constants."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._xp, name)
        if name in _METADATA_NAMES:
            return attribute
        if name in PARTIALS:
            return partial(apply_elementwise, self._xp, name, attribute)
        if not callable(attribute):
            raise make_missing_rule_error(f"xp.{name}")
        return partial(self._apply_to_constants, name, attribute)

    def _apply_to_constants(self, name: str, function: Any, *args: Any, **options: Any) -> Variable:
        has_variable = any(map(needs_gradient, (*args, *options.values())))
        if has_variable and name not in PIECEWISE_CONSTANT_FUNCTIONS:
            raise make_missing_rule_error(f"xp.{name}")
        options = {key: get_value(value) for key, value in options.items()}
        return Variable(self._xp, function(*map(get_value, args), **options))

    # Creation and conversion

    def asarray(self, x: Any, dtype: Any = None, **options: Any) -> Variable:
        if isinstance(x, Variable):
            return x if dtype is None else self.astype(x, dtype)
        return Variable(self._xp, self._xp.asarray(x, dtype=dtype, **options))

    def astype(self, x: Any, dtype: Any, **options: Any) -> Variable:
        xp = self._xp
        result = xp.astype(get_value(x), dtype, **options)
        if not xp.isdtype(result.dtype, "real floating"):
            return Variable(xp, result)
        return Variable(xp, result, [(x, lambda g: xp.astype(g, x.dtype, copy=False))])

    def full_like(self, x: Any, fill_value: Any, **options: Any) -> Variable:
        return self.zeros_like(x, **options) + fill_value

    # Selection

    def where(self, condition: Any, a: Any, b: Any) -> Variable:
        xp, mask = self._xp, get_value(condition)
        operands: list[tuple[Any, Pullback]] = [
            (a, lambda g: sum_to_shape(xp, xp.where(mask, g, 0.0), a.shape)),
            (b, lambda g: sum_to_shape(xp, xp.where(mask, 0.0, g), b.shape)),
        ]
        return Variable(xp, xp.where(mask, get_value(a), get_value(b)), operands)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Variable:
        x = x if min is None else self.where(x <= min, min, x)
        return x if max is None else self.where(x >= max, max, x)

    def take(self, x: Any, indices: Any, axis: int | None = None) -> Variable:
        xp, indices = self._xp, get_value(indices)
        if axis is None and x.ndim != 1:
            return self.take(self.reshape(x, (-1,)), indices)
        (axis,) = list_axes(x, axis)

        def pull_back(g: Array) -> Array:
            """Scatter along the last axis of `indices`, and then sum over its other axes."""
            shape = (1,) * axis + (tuple(indices.shape) or (1,)) + (1,) * (x.ndim - axis - 1)
            last_axis = axis + max(indices.ndim - 1, 0)
            terms = g if indices.ndim else xp.expand_dims(g, axis=axis)
            totals = scatter_add(xp, terms, xp.reshape(indices, shape), x.shape[axis], last_axis)
            other_axes = tuple(range(axis, last_axis))
            return xp.sum(totals, axis=other_axes) if other_axes else totals

        return Variable(xp, xp.take(get_value(x), indices, axis=axis), [(x, pull_back)])

    def take_along_axis(self, x: Any, indices: Any, axis: int = -1) -> Variable:
        xp, indices = self._xp, get_value(indices)
        (axis,) = list_axes(x, axis)

        def pull_back(g: Array) -> Array:
            return sum_to_shape(xp, scatter_add(xp, g, indices, x.shape[axis], axis), x.shape)

        return Variable(xp, xp.take_along_axis(get_value(x), indices, axis=axis), [(x, pull_back)])

    # Shapes

    def reshape(self, x: Any, shape: Any) -> Variable:
        xp = self._xp
        result = xp.reshape(get_value(x), shape)
        return Variable(xp, result, [(x, lambda g: xp.reshape(g, x.shape))])

    def expand_dims(self, x: Any, axis: int = 0) -> Variable:
        return self.reshape(x, self._xp.expand_dims(get_value(x), axis=axis).shape)

    def squeeze(self, x: Any, axis: int) -> Variable:
        return self.reshape(x, self._xp.squeeze(get_value(x), axis=axis).shape)

    def broadcast_to(self, x: Any, shape: Any) -> Variable:
        xp = self._xp
        result = xp.broadcast_to(get_value(x), shape)
        return Variable(xp, result, [(x, lambda g: sum_to_shape(xp, g, x.shape))])

    def permute_dims(self, x: Any, axes: Sequence[int]) -> Variable:
        xp = self._xp
        inverse = tuple(sorted(range(x.ndim), key=lambda index: axes[index] % x.ndim))
        result = xp.permute_dims(get_value(x), axes)
        return Variable(xp, result, [(x, lambda g: xp.permute_dims(g, inverse))])

    def matrix_transpose(self, x: Any) -> Variable:
        return x.mT

    def concat(self, arrays: Sequence[Any], axis: int = 0) -> Variable:
        def select_part(start: int, stop: int, g: Array) -> Array:
            leading_slices = [slice(None)] * (axis % g.ndim)
            return g[*leading_slices, start:stop, ...]

        offsets = list(accumulate((x.shape[axis] for x in arrays), initial=0))
        pullbacks = (partial(select_part, *bounds) for bounds in pairwise(offsets))
        result = self._xp.concat([get_value(x) for x in arrays], axis=axis)
        return Variable(self._xp, result, list(zip(arrays, pullbacks)))

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Variable:
        return self.concat([self.expand_dims(x, axis) for x in arrays], axis)

    # Reductions

    def matmul(self, a: Any, b: Any) -> Variable:
        return apply_matmul(self._xp, a, b)

    def sum(self, x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Variable:
        xp = self._xp
        x = x if dtype is None else self.astype(x, dtype)
        total = xp.sum(get_value(x), axis=axis, keepdims=True)
        result = Variable(xp, total, [(x, lambda g: xp.broadcast_to(g, x.shape))])
        return result if keepdims else self._drop_axes(result, axis)

    def mean(self, x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
        return self.sum(x, axis, keepdims=keepdims) / count_terms(x, axis)

    def var(
        self, x: Any, axis: Any = None, *, correction: float = 0, keepdims: bool = False
    ) -> Variable:
        squares = self.square(x - self.mean(x, axis, keepdims=True))
        return self.sum(squares, axis, keepdims=keepdims) / (count_terms(x, axis) - correction)

    def std(self, x: Any, axis: Any = None, **options: Any) -> Variable:
        return self.sqrt(self.var(x, axis, **options))

    def max(self, x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
        return self._select_extreme(self._xp.max, x, axis, keepdims)

    def min(self, x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
        return self._select_extreme(self._xp.min, x, axis, keepdims)

    def _select_extreme(self, reduce: Any, x: Any, axis: Any, keepdims: bool) -> Variable:
        xp, values = self._xp, get_value(x)
        extreme = reduce(values, axis=axis, keepdims=True)

        def pull_back(g: Array) -> Array:
            """Equal extremes share the gradient."""
            is_extreme = xp.astype(values == extreme, g.dtype)
            return is_extreme * (g / xp.sum(is_extreme, axis=axis, keepdims=True))

        result = Variable(xp, extreme, [(x, pull_back)])
        return result if keepdims else self._drop_axes(result, axis)

    def _drop_axes(self, x: Variable, axis: Any) -> Variable:
        axes = list_axes(x, axis)
        return self.reshape(x, tuple(n for index, n in enumerate(x.shape) if index not in axes))
