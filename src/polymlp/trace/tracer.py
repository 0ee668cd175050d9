"""The array type of a function that is being traced. Operations on it add nodes to a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from polymlp.trace import ops
from polymlp.trace.graph import SAMPLES, Extent, Graph, Operand, Shape, UntraceableError
from polymlp.trace.indexing import get_static_extent, trace_slice
from polymlp.trace.ops import Attributes, DtypeRule, Operation
from polymlp.trace.view import View, broadcast_shapes, number_kept_axes

_EXPANDED_EXPONENTS = (1, 2, 3, 4)  # These powers are traced as multiplications.


def _make_operator(op: Operation, is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(self: Tracer, *other: Any) -> Tracer:
        arguments = (*other, self) if is_reflected else (self, *other)
        return trace_elementwise(self.graph, op, *arguments)

    return apply_operator


def _make_unsupported_method(description: str) -> Callable[..., Any]:
    def raise_untraceable(self: Tracer, *args: Any, **kwargs: Any) -> NoReturn:
        raise UntraceableError(description)

    return raise_untraceable


class Tracer(View):
    """A view with the operators and attributes of an array."""

    device = None

    @property
    def dtype(self) -> Any:
        return np.dtype(self.node.dtype)

    @property
    def mT(self) -> Tracer:
        if self.ndim < 2:
            raise ValueError(f"mT requires at least 2 axes, but the shape is {self.shape}")
        return self.select_axes([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    @property
    def T(self) -> Tracer:
        return self.select_axes(range(self.ndim)[::-1])

    def __getitem__(self, key: Any) -> Tracer:
        """Index with None, `...`, integers and slices. The sample axis takes only `:`."""
        items = list(key) if isinstance(key, tuple) else [key]
        if not any(item is Ellipsis for item in items):
            items.append(Ellipsis)
        indexed_axis_count = sum(item is not None and item is not Ellipsis for item in items)
        result = self
        selected_axes: list[int | None] = []
        remaining_axes = iter(range(self.ndim))
        for item in items:
            if item is None:
                selected_axes.append(None)
            elif item is Ellipsis:
                ellipsis_length = self.ndim - indexed_axis_count
                selected_axes += [next(remaining_axes) for _ in range(ellipsis_length)]
            elif isinstance(item, slice):
                selected_axes.append(axis := next(remaining_axes))
                if item != slice(None):
                    result = trace_slice(result, axis, range(get_static_extent(self, axis))[item])
            elif type(item) is int or isinstance(item, np.integer):
                axis = next(remaining_axes)
                index = range(get_static_extent(self, axis))[item]
                result = trace_slice(result, axis, range(index, index + 1))
            else:
                raise UntraceableError("indexing with an array")
        return result.select_axes(selected_axes)

    def __matmul__(self, other: Any) -> Tracer:
        return trace_matmul(self.graph, self, other)

    def __rmatmul__(self, other: Any) -> Tracer:
        return trace_matmul(self.graph, other, self)

    def __pow__(self, exponent: Any) -> Tracer:
        if isinstance(exponent, int | float) and exponent in _EXPANDED_EXPONENTS:
            return self if exponent == 1 else self * self ** (exponent - 1)
        return trace_elementwise(self.graph, ops.POW, self, exponent)

    def __invert__(self) -> Tracer:
        all_bits = True if self.dtype == bool else -1
        return self ^ all_bits

    def __pos__(self) -> Tracer:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Tracer:
        """Trace a call such as `np.exp(z)`, or an operator with a NumPy array on its left."""
        if method == "__call__" and not options:
            if ufunc is np.matmul:
                return trace_matmul(self.graph, *args)
            if op := find_elementwise_op(ufunc.__name__):
                return trace_elementwise(self.graph, op, *args)
        raise UntraceableError(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Any, *args: Any) -> NoReturn:
        raise UntraceableError(f"numpy.{function.__name__}")

    __add__ = _make_operator(ops.ADD)
    __radd__ = _make_operator(ops.ADD, is_reflected=True)
    __sub__ = _make_operator(ops.SUBTRACT)
    __rsub__ = _make_operator(ops.SUBTRACT, is_reflected=True)
    __mul__ = _make_operator(ops.MULTIPLY)
    __rmul__ = _make_operator(ops.MULTIPLY, is_reflected=True)
    __truediv__ = _make_operator(ops.DIVIDE)
    __rtruediv__ = _make_operator(ops.DIVIDE, is_reflected=True)
    __rpow__ = _make_operator(ops.POW, is_reflected=True)
    __neg__ = _make_operator(ops.NEGATIVE)
    __abs__ = _make_operator(ops.ABS)
    __and__ = __rand__ = _make_operator(ops.BITWISE_AND)
    __or__ = __ror__ = _make_operator(ops.BITWISE_OR)
    __xor__ = __rxor__ = _make_operator(ops.BITWISE_XOR)
    __lshift__ = _make_operator(ops.BITWISE_LEFT_SHIFT)
    __rshift__ = _make_operator(ops.BITWISE_RIGHT_SHIFT)
    __lt__ = _make_operator(ops.LESS)
    __le__ = _make_operator(ops.LESS_EQUAL)
    __gt__ = _make_operator(ops.GREATER)
    __ge__ = _make_operator(ops.GREATER_EQUAL)
    __eq__ = _make_operator(ops.EQUAL)
    __ne__ = _make_operator(ops.NOT_EQUAL)
    __bool__ = _make_unsupported_method("a Python condition on an array's value")
    __float__ = __int__ = _make_unsupported_method("conversion of an array to a Python number")
    __array__ = _make_unsupported_method("conversion to a NumPy array")
    __setitem__ = _make_unsupported_method("assignment to part of an array")


def find_elementwise_op(function_name: str) -> Operation | None:
    """Return the operation that the array API function `function_name` is traced to, if any."""
    op = ops.OPERATIONS.get(function_name)
    return op if op and op.dtype_rule else None


def trace_node(
    graph: Graph,
    op: Operation,
    shape: Shape,
    dtype: Any,
    attributes: Attributes = None,
    operands: Sequence[Operand] = (),
    reduced_shape: Sequence[Extent] = (),
) -> Tracer:
    """Add a node without the axes of size 1 in `shape`, and return a view of it that has them."""
    node_shape = [extent for extent in shape if extent != 1]
    node = graph.add_node(op, node_shape, np.dtype(dtype).name, operands, reduced_shape, attributes)
    node_axes = number_kept_axes([extent != 1 for extent in shape])
    return Tracer(graph, node, shape, node_axes)


def trace_output(
    graph: Graph, op: Operation, array_index: int, value: Tracer, shape: Shape
) -> None:
    """Add a node of kind `OUTPUT` that stores `value`, broadcast to `shape`."""
    loops = number_kept_axes([extent != 1 for extent in shape])
    attributes = ops.ArrayAttributes(array_index)
    trace_node(graph, op, shape, value.dtype, attributes, [value.to_operand(loops)])


def as_tracer(graph: Graph, value: Any, dtype: Any = None) -> Tracer:
    """Convert a tracer, a number or a constant array to a tracer, and cast it to any `dtype`."""
    if not isinstance(value, Tracer):
        return _trace_constant(graph, np.asarray(value, dtype))
    if dtype is None or value.dtype == dtype:
        return value
    node, dtype_name = value.node, np.dtype(dtype).name
    # A gather performs one cast at no cost. A second cast must see the rounding of the first.
    if node.op is ops.BATCH_INPUT and node not in graph.cast_batch_inputs:
        cast_node = graph.add_node(node.op, node.shape, dtype_name, attributes=node.attributes)
        graph.cast_batch_inputs.add(cast_node)
    else:
        cast_node = graph.add_node(ops.CAST, node.shape, dtype_name, [node.identity_operand])
    return Tracer(graph, cast_node, value.shape, value.node_axes)


def trace_elementwise(graph: Graph, op: Operation, *arguments: Any) -> Tracer:
    """Apply `op` to tracers, numbers or constant arrays, with type promotion and broadcasting."""
    tracers = []
    if op is ops.WHERE:  # The condition does not take part in type promotion.
        tracers.append(as_tracer(graph, arguments[0], bool))
        arguments = arguments[1:]
    operand_dtype = _choose_operand_dtype(op, arguments)
    tracers += [as_tracer(graph, argument, operand_dtype) for argument in arguments]
    shape = broadcast_shapes(*(tracer.shape for tracer in tracers))

    # The node has only the axes along which an operand varies.
    is_varying = [
        any(tracer.ndim >= -axis and tracer.node_axes[axis] is not None for tracer in tracers)
        for axis in range(-len(shape), 0)
    ]
    node_shape = [extent for extent, is_kept in zip(shape, is_varying) if is_kept]
    loops = number_kept_axes(is_varying)
    operands = [tracer.to_operand(loops) for tracer in tracers]
    result_dtype = "bool" if op.dtype_rule is DtypeRule.COMPARISON else operand_dtype.name
    node = graph.add_node(op, node_shape, result_dtype, operands)
    return Tracer(graph, node, shape, loops)


def trace_reduction(
    op: Operation, tracers: Sequence[Tracer], axes: Sequence[int], keepdims: bool
) -> Tracer:
    """Reduce one tracer, or the product of two, over `axes` of their broadcast shape."""
    graph, dtype = tracers[0].graph, tracers[0].dtype
    shape = broadcast_shapes(*(tracer.shape for tracer in tracers))
    if dtype.kind not in "if":
        raise UntraceableError(f"{op} on {dtype}")
    all_axes = range(len(shape))
    reduced_axes = sorted(all_axes[axis] for axis in axes)
    kept_axes = [axis for axis in all_axes if axis not in reduced_axes]
    reduced_shape = [shape[axis] for axis in reduced_axes if shape[axis] != 1]
    if reduced_shape:
        loop_axes = [axis for axis in (*kept_axes, *reduced_axes) if shape[axis] != 1]
        loops = [loop_axes.index(axis) if axis in loop_axes else None for axis in all_axes]
        operands = [tracer.to_operand(loops) for tracer in tracers]
        result_shape = tuple(1 if axis in reduced_axes else shape[axis] for axis in all_axes)
        result = trace_node(graph, op, result_shape, dtype, None, operands, reduced_shape)
    elif op.is_contraction:
        result = tracers[0] * tracers[1]
    else:
        result = tracers[0]
    return result if keepdims else result.select_axes(kept_axes)


def trace_matmul(graph: Graph, left: Any, right: Any) -> Tracer:
    dtype = _promote_dtypes((left, right))
    left = as_tracer(graph, left, dtype)
    right = as_tracer(graph, right, dtype)
    right_inner_axis = -min(right.ndim, 2)
    if left.shape[-1] != right.shape[right_inner_axis]:
        raise ValueError(f"matmul got incompatible shapes {left.shape} and {right.shape}")
    # Align the operands so that they broadcast to (..., rows, columns, inner).
    if right.ndim > 1:
        right = right.mT
        if left.ndim > 1:
            left = left[..., None, :]
            right = right[..., None, :, :]
    return trace_reduction(ops.CONTRACT, [left, right], [-1], keepdims=False)


def _trace_constant(graph: Graph, array: Any) -> Tracer:
    if array.size == 1:
        constant = ops.ConstantAttributes(array.item())
        return trace_node(graph, ops.CONSTANT, array.shape, array.dtype, constant)
    tensor = ops.TensorAttributes(array.tobytes())
    return trace_node(graph, ops.CONSTANT_TENSOR, array.shape, array.dtype, tensor)


def _choose_operand_dtype(op: Operation, arguments: Sequence[Any]) -> Any:
    dtype = _promote_dtypes(arguments)
    if op.dtype_rule is DtypeRule.FLOATING and dtype.kind != "f":
        return np.dtype(np.float64)
    supported_kinds = "if" if op.dtype_rule is DtypeRule.NUMERIC else "bif"
    if dtype.kind not in supported_kinds:
        raise UntraceableError(f"{op} on {dtype}")
    return dtype


def _promote_dtypes(values: Sequence[Any]) -> Any:
    """Apply NumPy's type promotion, in which all scalars adopt the dtype of the arrays."""
    promoted_values = []
    for value in values:
        if value is SAMPLES:
            raise UntraceableError("arithmetic on the number of samples")
        if isinstance(value, Tracer):
            value = value.dtype
        elif isinstance(value, np.generic):
            value = value.item()
        promoted_values.append(value)
    return np.result_type(*promoted_values)
