"""CUDA C++ expressions for the graph's elementwise operations and constants."""

import math
from typing import Any

import numpy as np

from polymlp.trace import ops
from polymlp.trace.ops import Operation

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    "int8": "signed char",
    "int16": "signed short",
    "int32": "signed int",
    "int64": "signed long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
}

# `Vector` is aligned so that the compiler accesses it with vector loads and stores.
# `maximum` and `minimum` propagate NaN, as in NumPy.
PRELUDE = """
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T elements[N]; };
template <class T> __device__ T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> __device__ T minimum(T a, T b) { return a > b || b != b ? b : a; }
__device__ inline unsigned short to_bfloat16(float x) {  // Rounds to nearest, ties to even.
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
"""

_TEMPLATES = {
    ops.ADD: "{0} + {1}",
    ops.SUBTRACT: "{0} - {1}",
    ops.MULTIPLY: "{0} * {1}",
    ops.DIVIDE: "{0} / {1}",
    ops.MAXIMUM: "maximum({0}, {1})",
    ops.MINIMUM: "minimum({0}, {1})",
    ops.NEGATIVE: "-{0}",
    ops.ABS: "{0} < 0 ? -{0} : {0}",
    ops.EQUAL: "{0} == {1}",
    ops.NOT_EQUAL: "{0} != {1}",
    ops.LESS: "{0} < {1}",
    ops.LESS_EQUAL: "{0} <= {1}",
    ops.GREATER: "{0} > {1}",
    ops.GREATER_EQUAL: "{0} >= {1}",
    ops.BITWISE_AND: "{0} & {1}",
    ops.BITWISE_OR: "{0} | {1}",
    ops.BITWISE_XOR: "{0} ^ {1}",
    ops.BITWISE_LEFT_SHIFT: "{0} << {1}",
    ops.BITWISE_RIGHT_SHIFT: "{0} >> {1}",
    ops.WHERE: "{0} ? {1} : {2}",
    ops.CAST: "({c_type}){0}",
    ops.TO_BFLOAT16: "to_bfloat16({0})",
}
"""The expression for each elementwise operation that is not a function of the C math library."""

_FLOAT_ABS_FUNCTIONS = {"float32": "fabsf", "float64": "fabs"}

# Signed overflow is undefined in C++, so these use unsigned arithmetic, which wraps.
_OVERFLOWING_OPS = {ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.BITWISE_LEFT_SHIFT}


def format_literal(value: Any, dtype: str) -> str:
    """Return a C++ expression of type `dtype` that equals `value`."""
    cast = f"({C_TYPES[dtype]})"
    if "float" not in dtype:
        return f"{cast}{int(value) % 2**64}ULL"
    if math.isfinite(value):
        return f"{cast}{float(value)!r}"
    bits = np.float64(value).view(np.int64)  # C++ has no literal for infinity or NaN.
    return f"{cast}__longlong_as_double({bits}LL)"


def format_operation(op: Operation, dtype: str, arguments: list[str]) -> str:
    """Return the C++ expression for `op`. The caller must assign it to a variable of `dtype`."""
    if op.is_c_function:
        return f"{op.get_c_name(dtype)}({', '.join(arguments)})"
    if op is ops.ABS and dtype in _FLOAT_ABS_FUNCTIONS:
        return f"{_FLOAT_ABS_FUNCTIONS[dtype]}({arguments[0]})"
    if op in _OVERFLOWING_OPS and "int" in dtype:
        unsigned_type = C_TYPES["uint64" if dtype == "int64" else "uint32"]
        arguments = [f"({unsigned_type}){argument}" for argument in arguments]
    return _TEMPLATES[op].format(*arguments, c_type=C_TYPES[dtype])
