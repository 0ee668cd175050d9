"""The graph's elementwise operations and reductions, on LLVM values."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from polymlp.trace import ops
from polymlp.trace.ops import Operation
from polymlp_llvm.codegen import vector_math
from polymlp_llvm.codegen.builder import Value

type _BinaryOperation = Callable[[Value, Value], Value]


def _with_nan_propagation(clamp: _BinaryOperation) -> _BinaryOperation:
    """Return `clamp` extended to propagate a NaN in its second operand too."""

    def emit_clamp(a: Value, b: Value) -> Value:
        result = clamp(a, b)
        is_literal = not b.name.startswith("%")
        if is_literal or not b.is_float:
            return result
        return b.not_equal(b).select(b, result)

    return emit_clamp


def _negate(x: Value) -> Value:
    return x.function.emit_value(f"fneg {x}", x.dtype, x.lanes) if x.is_float else 0 - x


_LOWERINGS: dict[Operation, Callable[..., Value]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.DIVIDE: operator.truediv,
    ops.NEGATIVE: _negate,
    ops.ABS: lambda x: x.call_intrinsic("fabs") if x.is_float else x.clamp_min(0 - x),
    ops.MAXIMUM: _with_nan_propagation(Value.clamp_min),
    ops.MINIMUM: _with_nan_propagation(Value.clamp_max),
    ops.EQUAL: Value.equal,
    ops.NOT_EQUAL: Value.not_equal,
    ops.LESS: operator.lt,
    ops.LESS_EQUAL: operator.le,
    ops.GREATER: operator.gt,
    ops.GREATER_EQUAL: operator.ge,
    ops.BITWISE_AND: operator.and_,
    ops.BITWISE_OR: operator.or_,
    ops.BITWISE_XOR: operator.xor,
    ops.BITWISE_LEFT_SHIFT: operator.lshift,
    ops.BITWISE_RIGHT_SHIFT: operator.rshift,
    ops.WHERE: Value.select,
    ops.FLOOR: lambda x: x.call_intrinsic("floor"),
    ops.CEIL: lambda x: x.call_intrinsic("ceil"),
    ops.TRUNC: lambda x: x.call_intrinsic("trunc"),
    ops.SQRT: vector_math.sqrt,
    ops.EXP: vector_math.exp,
    ops.EXPM1: vector_math.expm1,
    ops.LOG: vector_math.log,
    ops.LOG1P: vector_math.log1p,
    ops.TANH: vector_math.tanh,
    ops.SIN: vector_math.sin,
    ops.COS: vector_math.cos,
}
"""The vector code for each elementwise operation. Other C functions are called once per lane."""


def emit_elementwise(op: Operation, dtype: str, arguments: list[Value]) -> Value:
    """Apply `op` to `arguments`. `dtype` is that of the result."""
    if op is ops.CAST:
        return arguments[0].cast(dtype)
    if op.is_c_function and op not in _LOWERINGS:
        return _emit_c_calls(op.get_c_name(dtype), arguments)
    return _LOWERINGS[op](*arguments)


def _emit_c_calls(function_name: str, arguments: list[Value]) -> Value:
    result = arguments[0]
    for lane in range(result.lanes):
        scalars = [argument.extract_lane(lane) for argument in arguments]
        lane_result = result.function.emit_call(function_name, scalars, result.dtype)
        result = result.insert_lane(lane, lane_result)
    return result


def emit_finite_check(nonfinite_flag: Value | None, values: list[Value]) -> None:
    """Store 1 at `nonfinite_flag`, unless it is None, if any of `values` is NaN or infinite."""
    if nonfinite_flag:
        function = nonfinite_flag.function
        zero_or_nan = reduce(operator.add, (value - value for value in values))
        with function.emit_if(zero_or_nan.not_equal(zero_or_nan).any()):
            nonfinite_flag.store_release(function.as_value(1))


def accumulate_term(reduction_op: Operation, accumulator: Value, term: Value) -> Value:
    assert reduction_op.combiner
    return _LOWERINGS[reduction_op.combiner](accumulator, term)


def reduce_lanes(reduction_op: Operation, vectors: list[Value]) -> list[Value]:
    """Return the horizontal reduction of each of `vectors`, as scalars.

    Each round halves the lanes of two vectors and merges them into one vector.
    """
    function, dtype, lanes = vectors[0].function, vectors[0].dtype, vectors[0].lanes
    result_count = len(vectors)
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        indices = [lane + lanes if lane & distance else lane for lane in range(lanes)]
        partner_indices = [index ^ distance for index in indices]
        vectors = [
            accumulate_term(reduction_op, a.shuffle(b, indices), a.shuffle(b, partner_indices))
            for a, b in zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        ]
    # Loading a lane from the stack is faster than extracting it.
    itemsize = np.dtype(dtype).itemsize
    spill_area = function.allocate_stack(len(vectors) * lanes * itemsize)
    for index, vector in enumerate(vectors):
        spill_area.offset(index * lanes * itemsize).store(vector)
    return [spill_area.offset(index * itemsize).load(dtype) for index in range(result_count)]
