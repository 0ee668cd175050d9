"""Vectorized exp, expm1, log, log1p, tanh, sin, cos and sqrt, accurate to a few ULPs."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from polymlp.trace import ops
from polymlp_llvm.codegen.builder import Value

_LN2 = math.log(2)
# ln 2 as a sum. The first term has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
# Approximates (exp r − 1 − r) / r² for |r| ≤ ½ ln 2. Chebyshev needs fewer terms than Taylor.
_EXP_COEFFICIENTS = {
    "float32": [0.5, 0.16666577, 0.041666465, 0.0083631756, 0.0013933644],
    "float64": [
        *(0.5000000000000001, 0.16666666666666669, 0.04166666666662416, 0.008333333333326136),
        *(1.3888888917198586e-3, 1.984126987480218e-4, 2.4801521319879713e-5),
        *(2.7557255423879862e-6, 2.7620076916090194e-7, 2.510520706462831e-8),
    ],
}
_PI = Fraction(math.pi) + Fraction(math.sin(math.pi))  # The second term is the first one's error.
_MAX_ANGLE_BITS = {"float32": 14, "float64": 26}  # Angles from 2 to this power use the C library.
_SINE_TERM_COUNTS = {"float32": 6, "float64": 11}  # Of the Taylor series, for |r| ≤ π / 2.
# Makes `fixupimm` return x itself for +∞, ±0 and subnormals, which are treated as 0.
_SQRT_FIXUP_TABLE = 0x10_01_00
_CURRENT_ROUNDING_MODE = 4


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return c₀ + c₁x + c₂x² + ..., by Horner's method."""
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _bitcast_to_integer(x: Value) -> Value:
    return x.convert("bitcast", x.dtype.replace("float", "int"))


def is_avx512_vector(x: Value) -> bool:
    return x.lanes * np.dtype(x.dtype).itemsize == 64 and x.function.module.vector_bytes == 64


def _call_avx512(name: str, x: Value, *others: Value, takes_rounding_mode: bool = False) -> Value:
    """Call the masked AVX-512 intrinsic `name` on all lanes."""
    function = x.function
    arguments = [x, *others, function.make_constant(-1, f"int{x.lanes}")]
    if takes_rounding_mode:
        arguments.append(function.make_constant(_CURRENT_ROUNDING_MODE, "int32"))
    suffix = "ps" if x.dtype == "float32" else "pd"
    return function.emit_call(f"llvm.x86.avx512.{name}.{suffix}.512", arguments, x.dtype, x.lanes)


def sqrt(x: Value) -> Value:
    """On AVX-512, avoid the divider, which would be the bottleneck of Adam.

    With r ≈ 1 / √x to 14 bits and the error e = (1 − x r²) / 2, √x = x r / √(1 − 2e).
    """
    if not is_avx512_vector(x):
        return x.call_intrinsic("sqrt")
    r = _call_avx512("rsqrt14", x, x)
    root = x * r
    e = 0.5 - root * (0.5 * r)
    correction = e if x.dtype == "float32" else e * _evaluate_polynomial(e, [1, 3 / 2, 5 / 2])
    root += root * correction
    table = _bitcast_to_integer(x).coerce(_SQRT_FIXUP_TABLE)
    no_exceptions = x.function.make_constant(0, "int32")
    return _call_avx512("mask.fixupimm", root, x, table, no_exceptions, takes_rounding_mode=True)


def _reduce_exp_range(x: Value, max_input: float | None = None) -> tuple[Value, Value]:
    """Return r and 2ⁿ⁻¹, where x = n ln 2 + r and |r| ≤ ½ ln 2. 2ⁿ itself could overflow."""
    info = np.finfo(x.dtype)
    x = x.clamp_max(max_input or (info.maxexp + 0.25) * _LN2)  # exp overflows to ∞ here.
    x = x.clamp_min(info.minexp * _LN2)  # exp underflows to 0 here.
    # Adding this constant leaves an integer in the low bits: the biased exponent of 2ⁿ⁻¹.
    rounding_bias = x.coerce(1.5 * 2.0**info.nmant - info.minexp)
    rounded = x * (1 / _LN2) + rounding_bias
    n = rounded - rounding_bias
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    half_scale = (_bitcast_to_integer(rounded) << info.nmant).convert("bitcast", x.dtype)
    return r, half_scale


def exp(x: Value) -> Value:
    r, half_scale = _reduce_exp_range(x)
    coefficients = [2 * coefficient for coefficient in (1, 1, *_EXP_COEFFICIENTS[x.dtype])]
    return _evaluate_polynomial(r, coefficients) * half_scale


def _compute_half_expm1(r: Value, half_scale: Value) -> Value:
    expm1_r = r + r * r * _evaluate_polynomial(r, _EXP_COEFFICIENTS[r.dtype])
    return expm1_r * half_scale + (half_scale - 0.5)


def expm1(x: Value) -> Value:
    return 2 * _compute_half_expm1(*_reduce_exp_range(x))


def tanh(x: Value) -> Value:
    r, half_scale = _reduce_exp_range(2 * x, max_input=40)  # Beyond, tanh rounds to 1.
    half_expm1 = _compute_half_expm1(r, half_scale)
    return half_expm1 / (half_expm1 + 1)


def log(x: Value) -> Value:
    """x = 2ⁿm with m near 1, and log m = 2 atanh s with s = (m − 1) / (m + 1)."""
    info = np.finfo(x.dtype)
    min_mantissa = x.coerce(math.sqrt(0.5))
    exponent = (_bitcast_to_integer(x) - _bitcast_to_integer(min_mantissa)) >> info.nmant
    m = (_bitcast_to_integer(x) - (exponent << info.nmant)).convert("bitcast", x.dtype)
    n = exponent.cast("int32").cast(x.dtype)
    s = (m - 1) / (m + 1)
    term_count = 5 if info.bits == 32 else 11
    log_m = s * _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(term_count)])
    result = (x < math.inf).select(n * _LN2_HIGH + (n * _LN2_LOW + log_m), x)
    is_positive = x > 0
    return is_positive.select(result, x.equal(0).select(x.coerce(-math.inf), math.nan))


def log1p(x: Value) -> Value:
    u = x + 1  # The factor x / (u − 1) cancels the rounding error of this sum.
    returns_input = u.equal(1) | u.equal(math.inf)
    return returns_input.select(x, log(u) * (x / (u - 1)))


def sin(x: Value) -> Value:
    return _replace_large_angles(ops.SIN, x, _compute_sine(x, phase=0))


def cos(x: Value) -> Value:
    return _replace_large_angles(ops.COS, x, _compute_sine(x, phase=0.5))


def _compute_sine(x: Value, phase: float) -> Value:
    """sin(x + phase π) = (−1)ⁿ sin r, where x + phase π = n π + r and |r| ≤ π / 2."""
    info = np.finfo(x.dtype)
    rounding_bias = x.coerce(1.5 * 2.0**info.nmant)  # Adding it leaves n in the low bits.
    half_turns = x * (1 / math.pi)
    rounded = (half_turns + phase if phase else half_turns) + rounding_bias
    n = rounded - rounding_bias
    multiple = n - phase if phase else n
    r = x
    for part in _split_pi(info.nmant + 1 - _MAX_ANGLE_BITS[x.dtype]):
        r -= multiple * part

    degrees = range(3, 2 * _SINE_TERM_COUNTS[x.dtype], 2)
    coefficients = [(-1) ** (degree // 2) / math.factorial(degree) for degree in degrees]
    square = r * r
    sine = r + r * square * _evaluate_polynomial(square, coefficients)
    sign_bit = _bitcast_to_integer(rounded) << (info.bits - 1)
    return (_bitcast_to_integer(sine) ^ sign_bit).convert("bitcast", x.dtype)


def _split_pi(bit_count: int) -> list[float]:
    """Return four terms that sum to π. Three have `bit_count` bits, so products are exact."""
    parts, remainder = [], _PI
    for _ in range(3):
        mantissa, exponent = math.frexp(remainder)
        parts.append(math.ldexp(round(mantissa * 2**bit_count), exponent - bit_count))
        remainder -= Fraction(parts[-1])
    return [*parts, float(remainder)]


def _replace_large_angles(op: ops.Operation, x: Value, result: Value) -> Value:
    """Return `result`, but the C library's value in the lanes where x is too large for it."""
    function, itemsize = x.function, np.dtype(x.dtype).itemsize
    is_large = x.call_intrinsic("fabs") >= 2 ** _MAX_ANGLE_BITS[x.dtype]
    spill_area = function.allocate_stack(x.lanes * itemsize)
    spill_area.store(result)
    with function.emit_if(is_large.any()):
        spill_area.store(x)
        with function.emit_loop(0, x.lanes * itemsize, itemsize) as loop:
            lane = spill_area.offset(loop.index)
            lane.store(function.emit_call(op.get_c_name(x.dtype), [lane.load(x.dtype)], x.dtype))
        spill_area.store(is_large.select(spill_area.load(x.dtype, x.lanes), result))
    return spill_area.load(x.dtype, x.lanes)
