"""The `xp` of a function that is being traced: a subset of the array API standard."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from polymlp.axes import count_terms, list_axes
from polymlp.search import search_sorted_rows
from polymlp.trace import ops
from polymlp.trace.graph import Extent, Graph, UntraceableError
from polymlp.trace.indexing import get_static_extent, trace_concat, trace_scatter_add, trace_take
from polymlp.trace.tracer import (
    Tracer,
    as_tracer,
    find_elementwise_op,
    trace_elementwise,
    trace_matmul,
    trace_node,
    trace_output,
    trace_reduction,
)
from polymlp.trace.view import broadcast_shapes

_NUMPY_ATTRIBUTES = {
    *("bool", "int32", "int64", "float32", "float64", "finfo", "iinfo", "isdtype"),
    *("e", "pi", "inf", "nan", "newaxis"),
}


class UntraceableAttributeError(UntraceableError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and `getattr` with a default work on `xp`."""


class TracingNamespace:
    """Array API functions that add nodes to `graph`.

    The elementwise functions in the operation table need no method. The methods express the other
    functions as views, or in terms of operations in the table.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> Any:
        if name in _NUMPY_ATTRIBUTES:
            return getattr(np, name)
        if op := find_elementwise_op(name):
            return partial(trace_elementwise, self.graph, op)
        raise UntraceableAttributeError(f"xp.{name}")

    def exchange(self, arrays: list[Tracer]) -> list[Tracer]:
        """Return `arrays` after the all-reduce `Batches.exchange`. A step may call this once."""
        results = []
        for index, x in enumerate(arrays):
            attributes = ops.ArrayAttributes(index)
            result = trace_node(self.graph, ops.ALL_REDUCE_OUTPUT, x.shape, x.dtype, attributes)
            results.append(result)
            trace_output(self.graph, ops.ALL_REDUCE_INPUT, index, x, x.shape)
        return results

    # Creation

    def asarray(self, x: Any, dtype: Any = None, device: Any = None, copy: Any = None) -> Tracer:
        return as_tracer(self.graph, x, dtype)

    def astype(self, x: Any, dtype: Any, copy: bool = True, device: Any = None) -> Tracer:
        return as_tracer(self.graph, x, dtype)

    def arange(self, stop: Extent, *, dtype: Any = np.int64, device: Any = None) -> Tracer:
        if stop == 1:
            return as_tracer(self.graph, [0], dtype)
        indices = trace_node(self.graph, ops.IOTA, (stop,), np.int32)
        return as_tracer(self.graph, indices, dtype)

    def full(self, shape: Any, value: Any, dtype: Any = None, device: Any = None) -> Tracer:
        return self.broadcast_to(as_tracer(self.graph, value, dtype), shape)

    def zeros(self, shape: Any, dtype: Any = np.float64, device: Any = None) -> Tracer:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = np.float64, device: Any = None) -> Tracer:
        return self.full(shape, 1, dtype)

    def full_like(self, x: Tracer, value: Any, dtype: Any = None, device: Any = None) -> Tracer:
        return self.full(x.shape, value, dtype or x.dtype)

    def zeros_like(self, x: Tracer, dtype: Any = None, device: Any = None) -> Tracer:
        return self.full_like(x, 0, dtype)

    def ones_like(self, x: Tracer, dtype: Any = None, device: Any = None) -> Tracer:
        return self.full_like(x, 1, dtype)

    # Views

    def broadcast_to(self, x: Tracer, shape: Any) -> Tracer:
        requested_shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        result_shape = broadcast_shapes(x.shape, requested_shape)
        leading_axes = (None,) * (len(result_shape) - x.ndim)
        return Tracer(self.graph, x.node, result_shape, leading_axes + x.node_axes)

    def permute_dims(self, x: Tracer, axes: Any) -> Tracer:
        return x.select_axes(axes)

    def matrix_transpose(self, x: Tracer) -> Tracer:
        return x.mT

    def expand_dims(self, x: Tracer, axis: int = 0) -> Tracer:
        leading_slices = [slice(None)] * (axis % (x.ndim + 1))
        return x[*leading_slices, None]

    def squeeze(self, x: Tracer, axis: int) -> Tracer:
        leading_slices = [slice(None)] * (axis % x.ndim)
        return x[*leading_slices, 0]

    def reshape(self, x: Tracer, shape: Any) -> Tracer:
        """Insert or remove axes of size 1. Any other reshape is untraceable."""
        source_axes = [axis for axis, extent in enumerate(x.shape) if extent != 1]
        requested_extents = [extent for extent in shape if extent != 1]
        preserves_axes = len(requested_extents) == len(source_axes) and all(
            extent in (-1, x.shape[axis]) for extent, axis in zip(requested_extents, source_axes)
        )
        if not preserves_axes:
            raise UntraceableError("a reshape that splits or merges axes")
        return x.select_axes([None if extent == 1 else source_axes.pop(0) for extent in shape])

    # Indexing

    def concat(self, arrays: Sequence[Any], axis: int | None = 0) -> Tracer:
        if axis is None:
            raise UntraceableError("a concatenation that flattens its arrays")
        dtype = np.result_type(*(x.dtype for x in arrays))
        tracers = [as_tracer(self.graph, x, dtype) for x in arrays]
        return trace_concat(tracers, *list_axes(tracers[0], axis))

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Tracer:
        return self.concat([self.expand_dims(x, axis) for x in arrays], axis)

    def searchsorted(self, x1: Any, x2: Tracer, *, side: str = "left") -> Tracer:
        """`x1` must be a NumPy array. Unlike in NumPy, NaN precedes all its elements."""
        is_before = operator.lt if side == "left" else operator.le
        indices = search_sorted_rows(self, x1, x2, is_before)
        return indices + is_before(self.take(x1, indices), x2)

    def take_along_axis(self, x: Any, indices: Any, axis: int = -1) -> Tracer:
        """An index that is out of range reads the first or the last element."""
        x = self.asarray(x)
        (axis,) = list_axes(x, axis)
        indices = self._normalize_indices(indices, x.ndim, get_static_extent(x, axis))
        return trace_take(x, indices, axis)

    def take(self, x: Any, indices: Any, axis: int | None = None) -> Tracer:
        """As in NumPy, `indices` may have any rank. Its axes replace `axis`."""
        x, indices = self.asarray(x), self.asarray(indices)
        if axis is None and x.ndim != 1:
            raise UntraceableError("a take that flattens its array")
        (axis,) = list_axes(x, axis)
        # The indices become the axes that follow `axis`, which is then left with size 1.
        leading_slices = [slice(None)] * (axis + 1)
        expanded_x = x[*leading_slices, *[None] * indices.ndim]
        expanded_indices = indices[*[None] * (axis + 1), ..., *[None] * (x.ndim - axis - 1)]
        return self.squeeze(self.take_along_axis(expanded_x, expanded_indices, axis), axis)

    def scatter_along_axis(self, values: Tracer, indices: Any, length: int, axis: int) -> Tracer:
        """See `polymlp.scatter.scatter_add`."""
        indices = self._normalize_indices(indices, values.ndim, length)
        if length > 1 and values.shape[axis] != 1:
            return trace_scatter_add(values, indices, length, axis)
        # The graph has no axes of size 1, and a one-hot product then costs no more.
        positions = self.arange(length)[..., *[None] * (values.ndim - axis - 1)]
        terms = self.where(indices == positions, values, 0)
        return terms if length > 1 else self.sum(terms, axis, keepdims=True)

    def _normalize_indices(self, indices: Any, rank: int, length: int) -> Tracer:
        """Return `indices` as int32, with `length` added to the negative ones."""
        if indices.dtype.kind not in "iu" or indices.ndim != rank:
            raise ValueError(
                f"indices must be integers with {rank} axes, "
                f"not {indices.dtype} with shape {indices.shape}"
            )
        indices = self.asarray(indices, np.int32)
        return self.where(indices < 0, indices + length, indices)

    # Reductions

    def matmul(self, a: Any, b: Any) -> Tracer:
        return trace_matmul(self.graph, a, b)

    def sum(self, x: Tracer, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tracer:
        x = x if dtype is None else self.astype(x, dtype)
        x = x if x.dtype.kind == "f" else self.astype(x, np.int64)
        return trace_reduction(ops.SUM, [x], list_axes(x, axis), keepdims)

    def max(self, x: Tracer, axis: Any = None, keepdims: bool = False) -> Tracer:
        return trace_reduction(ops.MAX, [x], list_axes(x, axis), keepdims)

    def min(self, x: Tracer, axis: Any = None, keepdims: bool = False) -> Tracer:
        return trace_reduction(ops.MIN, [x], list_axes(x, axis), keepdims)

    def mean(self, x: Tracer, axis: Any = None, keepdims: bool = False) -> Tracer:
        return self.sum(x, axis, keepdims=keepdims) / count_terms(x, axis)

    def var(
        self, x: Tracer, axis: Any = None, *, correction: float = 0, keepdims: bool = False
    ) -> Tracer:
        deviations = x - self.mean(x, axis, keepdims=True)
        return self.sum(deviations**2, axis, keepdims=keepdims) / (
            count_terms(x, axis) - correction
        )

    def std(
        self, x: Tracer, axis: Any = None, *, correction: float = 0, keepdims: bool = False
    ) -> Tracer:
        return self.sqrt(self.var(x, axis, correction=correction, keepdims=keepdims))

    # Elementwise

    def pow(self, x: Any, y: Any) -> Tracer:
        return x**y

    def square(self, x: Tracer) -> Tracer:
        return x * x

    def reciprocal(self, x: Tracer) -> Tracer:
        return 1 / x

    def logical_and(self, x: Any, y: Any) -> Tracer:
        return self.astype(x, bool) & self.astype(y, bool)

    def logical_or(self, x: Any, y: Any) -> Tracer:
        return self.astype(x, bool) | self.astype(y, bool)

    def logical_xor(self, x: Any, y: Any) -> Tracer:
        return self.astype(x, bool) ^ self.astype(y, bool)

    def logical_not(self, x: Tracer) -> Tracer:
        return ~self.astype(x, bool)

    def isnan(self, x: Tracer) -> Any:
        return x != x

    def isfinite(self, x: Tracer) -> Tracer:
        return abs(x) < math.inf

    def sign(self, x: Tracer) -> Tracer:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def clip(self, x: Tracer, min: Any = None, max: Any = None) -> Tracer:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def log2(self, x: Tracer) -> Tracer:
        return self.log(x) / math.log(2)

    def log10(self, x: Tracer) -> Tracer:
        return self.log(x) / math.log(10)

    def logaddexp(self, x: Any, y: Any) -> Tracer:
        return self.maximum(x, y) + self.log1p(self.exp(-abs(x - y)))
