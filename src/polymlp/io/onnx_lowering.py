"""Lowers a traced graph to ONNX nodes.

Each graph node becomes one ONNX tensor. Its sample axis, if it has one, is moved to the front.
"""

import sys

import numpy as np

from polymlp.axes import replace_item
from polymlp.io.onnx_builder import OnnxGraphBuilder
from polymlp.trace import ops
from polymlp.trace.graph import (
    SAMPLES,
    Node,
    Operand,
    Shape,
    UntraceableError,
    list_axes_samples_first,
    resolve_shape,
)
from polymlp.trace.ops import Kind
from polymlp.types import Array

UNSUPPORTED_OPS = {
    # An exported model is a function of its input: it has no updates, schedules or MPI ranks.
    *(ops.NEW_STATE, ops.SCALAR, ops.ALL_REDUCE_INPUT, ops.ALL_REDUCE_OUTPUT),
    # ONNX has no equivalent operator. Its BitShift takes only unsigned integers.
    *(ops.TRUNC, ops.ATAN2, ops.BITWISE_LEFT_SHIFT, ops.BITWISE_RIGHT_SHIFT),
}

_OPERATOR_TYPES = {
    ops.ADD: "Add",
    ops.SUBTRACT: "Sub",
    ops.MULTIPLY: "Mul",
    ops.DIVIDE: "Div",
    ops.MAXIMUM: "Max",
    ops.MINIMUM: "Min",
    ops.NEGATIVE: "Neg",
    ops.ABS: "Abs",
    ops.WHERE: "Where",
    ops.EQUAL: "Equal",
    ops.LESS: "Less",
    ops.LESS_EQUAL: "LessOrEqual",
    ops.GREATER: "Greater",
    ops.GREATER_EQUAL: "GreaterOrEqual",
    ops.FLOOR: "Floor",
    ops.CEIL: "Ceil",
    ops.SQRT: "Sqrt",
    ops.EXP: "Exp",
    ops.LOG: "Log",
    ops.POW: "Pow",
    ops.SIN: "Sin",
    ops.COS: "Cos",
    ops.TAN: "Tan",
    ops.ASIN: "Asin",
    ops.ACOS: "Acos",
    ops.ATAN: "Atan",
    ops.SINH: "Sinh",
    ops.COSH: "Cosh",
    ops.TANH: "Tanh",
    ops.ASINH: "Asinh",
    ops.ACOSH: "Acosh",
    ops.ATANH: "Atanh",
    ops.SUM: "ReduceSum",
    ops.MAX: "ReduceMax",
    ops.MIN: "ReduceMin",
    ops.CONTRACT: "ReduceSum",
}
"""The operations that map to one ONNX operator."""

# These operators take booleans. With the prefix "Bitwise", they take integers.
_LOGICAL_OPERATOR_TYPES = {ops.BITWISE_AND: "And", ops.BITWISE_OR: "Or", ops.BITWISE_XOR: "Xor"}

# ONNX Runtime's optimizer deletes these if a scalar operand equals 0 or 1 in float32.
_ELIMINATED_OPS = {ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE}


def lower_graph(
    builder: OnnxGraphBuilder, nodes: list[Node], state: list[Array], input_name: str
) -> list[str]:
    """Add `nodes` to `builder`, and return the tensor of each output, without axes of size 1.

    Args:
        nodes: a traced graph, in topological order.
        state: the NumPy values of its state arrays, which become constants.
        input_name: the tensor of its only batch input.

    Raises:
        UntraceableError: if ONNX cannot express the graph for a free number of rows.
    """
    lowering = _GraphLowering(builder, state, input_name)
    for node in nodes:
        _check_supported(node)
        lowering.tensors[node] = lowering.lower_node(node)
    return [lowering.tensors[node] for node in nodes if node.op is ops.OUTPUT]


def _check_supported(node: Node) -> None:
    if node.op in UNSUPPORTED_OPS:
        raise UntraceableError(node.op.name)
    is_sample_index = node.op is ops.IOTA and node.shape == (SAMPLES,)
    if SAMPLES in node.reduced_shape or is_sample_index:
        raise UntraceableError("an operation across samples")
    has_per_sample_operand = any(SAMPLES in operand.node.shape for operand in node.operands)
    if SAMPLES in node.shape and not (node.op is ops.BATCH_INPUT or has_per_sample_operand):
        raise UntraceableError("an activation that ignores its input")


class _GraphLowering:
    """Lowers one node at a time. `tensors` must already have the tensor of each operand."""

    def __init__(self, builder: OnnxGraphBuilder, state: list[Array], input_name: str) -> None:
        self._builder = builder
        self._state = state
        self._input_name = input_name
        self.tensors: dict[Node, str] = {}

    def lower_node(self, node: Node) -> str:
        if node.op.kind is Kind.REDUCTION:
            return self._lower_reduction(node)
        if node.op is ops.TAKE:
            return self._lower_take(node)
        if node.op is ops.CONCAT:
            return self._lower_concat(node)
        if node.op is ops.SCATTER_ADD:
            return self._lower_scatter_add(node)
        if not node.operands:
            return self._lower_leaf(node)
        loops = list_axes_samples_first(node.shape)
        arguments = [self._align_operand(operand, loops) for operand in node.operands]
        if node.op in _ELIMINATED_OPS:
            self._expand_near_identities(node, arguments)
        return self._lower_elementwise(node, arguments)

    def _lower_leaf(self, node: Node) -> str:
        builder = self._builder
        shape = resolve_shape(node.shape, 0)
        match node.op:
            case ops.BATCH_INPUT:
                reshaped_input = builder.add_reshape(self._input_name, node.shape)
                return builder.add_cast(reshaped_input, node.dtype)
            case ops.STATE:
                value = self._state[node.array_index].reshape(shape)
            case ops.CONSTANT_TENSOR:
                value = node.get_constant_tensor()
            case ops.IOTA:
                value = np.arange(*shape)
            case _:
                value = node.get_attributes(ops.ConstantAttributes).value
        return builder.add_constant(value, node.dtype)

    def _lower_elementwise(self, node: Node, arguments: list[str]) -> str:
        builder = self._builder
        match node.op:
            case ops.CAST | ops.OUTPUT:
                return builder.add_cast(arguments[0], node.dtype)
            case ops.EXPM1:
                exponential = builder.add_node("Exp", *arguments)
                return builder.add_node("Sub", exponential, builder.add_constant(1, node.dtype))
            case ops.LOG1P:
                shifted = builder.add_node("Add", *arguments, builder.add_constant(1, node.dtype))
                return builder.add_node("Log", shifted)
            case ops.NOT_EQUAL:
                return builder.add_node("Not", builder.add_node("Equal", *arguments))
            case op if op in _LOGICAL_OPERATOR_TYPES:
                prefix = "" if node.dtype == "bool" else "Bitwise"
                return builder.add_node(prefix + _LOGICAL_OPERATOR_TYPES[op], *arguments)
            case op:
                return builder.add_node(_OPERATOR_TYPES[op], *arguments)

    def _lower_reduction(self, node: Node) -> str:
        builder = self._builder
        output_loops = list_axes_samples_first(node.shape)
        reduction_loops = list(range(len(node.shape), len(node.loop_extents)))
        if node.op.is_contraction and (product := self._lower_matmul(node)):
            return product

        loops = output_loops + reduction_loops
        arguments = [self._align_operand(operand, loops) for operand in node.operands]
        elements = builder.add_node("Mul", *arguments) if node.op.is_contraction else arguments[0]
        # An operand may be broadcast along a reduction loop, and then counts once per iteration.
        if len({loop for operand in node.operands for loop in operand.loops}) < len(loops):
            extents = resolve_shape(node.loop_extents, 1)
            full_shape = builder.add_constant([extents[loop] for loop in loops], np.int64)
            elements = builder.add_node("Expand", elements, full_shape)
        axes = builder.add_constant(reduction_loops, np.int64)
        return builder.add_node(_OPERATOR_TYPES[node.op], elements, axes, keepdims=0)

    def _lower_matmul(self, node: Node) -> str | None:
        """Return the contraction `node` as a MatMul with any batch axes, or None if it is not."""
        output_loops, inner_loop = list_axes_samples_first(node.shape), len(node.shape)
        left, right = node.operands
        if len(node.reduced_shape) > 1 or not {inner_loop} <= set(left.loops) & set(right.loops):
            return None
        left_loops = [loop for loop in output_loops if loop not in right.loops]
        right_loops = [loop for loop in output_loops if loop not in left.loops]
        if not (left_loops and right_loops and set(left_loops).isdisjoint(right_loops)):
            return None
        extents = resolve_shape(node.shape, sys.maxsize)  # The longest loops make the matrices.
        row_loop = max(left_loops, key=extents.__getitem__)
        column_loop = max(right_loops, key=extents.__getitem__)
        if output_loops.index(row_loop) > output_loops.index(column_loop):
            left, right, row_loop, column_loop = right, left, column_loop, row_loop
        batch_loops = [loop for loop in output_loops if loop not in (row_loop, column_loop)]
        left_matrices = self._align_operand(left, [*batch_loops, row_loop, inner_loop])
        right_matrices = self._align_operand(right, [*batch_loops, inner_loop, column_loop])
        product = self._builder.add_node("MatMul", left_matrices, right_matrices)
        return self._transpose(product, [*batch_loops, row_loop, column_loop], output_loops)

    def _lower_take(self, node: Node) -> str:
        builder, (source, indices) = self._builder, node.operands
        output_loops, source_loop = list_axes_samples_first(node.shape), len(node.shape)
        index_loops = [loop for loop in output_loops if loop not in source.loops]
        row_loops = [loop for loop in output_loops if loop not in indices.loops]
        batch_loops = [loop for loop in output_loops if loop not in (*index_loops, *row_loops)]

        start, step = node.get_attributes(ops.TakeAttributes)
        (length,) = resolve_shape(node.reduced_shape, 0)
        positions = self._align_operand(indices, [*batch_loops, *index_loops])
        positions = builder.add_cast(positions, np.int64)
        for operator_type, number in ("Mul", step), ("Add", start), ("Max", 0), ("Min", length - 1):
            constant = builder.add_constant(number, np.int64)
            positions = builder.add_node(operator_type, positions, constant)
        positions = builder.add_node("Unsqueeze", positions, builder.add_constant([-1], np.int64))

        table = self._align_operand(source, [*batch_loops, source_loop, *row_loops])
        rows = builder.add_node("GatherND", table, positions, batch_dims=len(batch_loops))
        return self._transpose(rows, [*batch_loops, *index_loops, *row_loops], output_loops)

    def _lower_concat(self, node: Node) -> str:
        loops, axis = list_axes_samples_first(node.shape), node.indexed_loop
        lengths = node.get_attributes(ops.ConcatAttributes).lengths
        parts = [
            self._expand_operand(operand, loops, replace_item(node.shape, axis, length))
            for operand, length in zip(node.operands, lengths)
        ]
        return self._builder.add_node("Concat", *parts, axis=loops.index(axis))

    def _lower_scatter_add(self, node: Node) -> str:
        builder, loops = self._builder, list_axes_samples_first(node.shape)
        axis = loops.index(node.indexed_loop)
        term_loops = list(replace_item(tuple(loops), axis, len(loops)))
        terms, indices = (
            self._expand_operand(operand, term_loops, node.loop_extents)
            for operand in node.operands
        )
        zeros = self._expand(builder.add_constant(0, node.dtype), loops, node.shape)
        return builder.add_node(
            "ScatterElements", zeros, indices, terms, axis=axis, reduction="add"
        )

    def _expand_operand(self, operand: Operand, loops: list[int], extents: Shape) -> str:
        """Like `_align_operand`, but the tensor has the whole extent of each loop."""
        tensor = self._align_operand(operand, loops)
        return tensor if len(operand.loops) == len(loops) else self._expand(tensor, loops, extents)

    def _expand(self, tensor: str, loops: list[int], extents: Shape) -> str:
        """Broadcast `tensor` to the `extents` of `loops`. Only the first may be over samples."""
        builder = self._builder
        static_extents = [extents[loop] for loop in loops if extents[loop] is not SAMPLES]
        shape = builder.add_constant(static_extents, np.int64)
        if len(static_extents) < len(loops):
            sample_count = builder.add_node("Shape", self._input_name, end=1)
            shape = builder.add_node("Concat", sample_count, shape, axis=0)
        return builder.add_node("Expand", tensor, shape)

    def _transpose(self, tensor: str, loops: list[int], new_loops: list[int]) -> str:
        """Reorder the axes of `tensor`, which are those of `loops`, to `new_loops`."""
        if loops == new_loops:
            return tensor
        permutation = [loops.index(loop) for loop in new_loops]
        return self._builder.add_node("Transpose", tensor, perm=permutation)

    def _align_operand(self, operand: Operand, loops: list[int]) -> str:
        """Return a tensor of `operand` that broadcasts to one axis per loop in `loops`."""
        builder, tensor = self._builder, self.tensors[operand.node]
        tensor_axes = list_axes_samples_first(operand.node.shape)
        target_axes = [loops.index(operand.loops[axis]) for axis in tensor_axes]
        tensor = self._transpose(tensor, target_axes, sorted(target_axes))
        # Broadcasting adds the leading axes, so the others are inserted by negative index.
        rank = len(loops)
        first_axis = min(target_axes, default=rank)
        missing_axes = [axis - rank for axis in range(first_axis, rank) if axis not in target_axes]
        if missing_axes:
            axes = builder.add_constant(missing_axes, np.int64)
            tensor = builder.add_node("Unsqueeze", tensor, axes)
        return tensor

    def _expand_near_identities(self, node: Node, arguments: list[str]) -> None:
        """Replace each scalar in `arguments` that only rounds to 0 or 1 with a full tensor.

        ONNX Runtime's optimizer would otherwise delete the node, such as a subtraction of 1e-60.
        """
        builder = self._builder
        for index, operand in enumerate(node.operands):
            if _is_near_identity(operand.node):
                other_shape = builder.add_node("Shape", arguments[1 - index])
                arguments[index] = builder.add_node("Expand", arguments[index], other_shape)


def _is_near_identity(node: Node) -> bool:
    """Return whether `node` is a constant that is neither 0 nor 1, except in float32."""
    if node.op is not ops.CONSTANT:
        return False
    value = node.get_attributes(ops.ConstantAttributes).value
    is_small = abs(value) < 2  # A large value could overflow in the cast.
    return value not in (0, 1) and is_small and float(np.float32(value)) in (0, 1)
