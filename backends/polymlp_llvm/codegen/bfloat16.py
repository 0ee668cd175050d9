"""Matmuls with bfloat16 operands and float32 accumulators, in AVX512-BF16 instructions.

The dot-product instruction takes two consecutive terms of the reduction in each 32-bit lane, so
each operand is first copied into a buffer whose `paired_axis` is the reduction axis.
"""

from polymlp_llvm.codegen.builder import Value

_LANES = 16


def round_and_concatenate(low: Value, high: Value) -> Value:
    """Return two float32 vectors as one bfloat16 vector."""
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    return low.function.emit_call(name, [high, low], "bfloat16", 2 * _LANES)


def round_and_interleave(even: Value, odd: Value) -> Value:
    rounded = round_and_concatenate(even, odd)
    indices = [lane + half for lane in range(_LANES) for half in (0, _LANES)]
    return rounded.shuffle(rounded, indices)


def accumulate_products(accumulator: Value, *factors: Value) -> Value:
    """Add two products to each lane. Each 32-bit lane of the two `factors` holds a pair."""
    function = accumulator.function
    pairs = [
        function.emit_value(f"bitcast {factor} to <{2 * _LANES} x bfloat>", "bfloat16", 2 * _LANES)
        for factor in factors
    ]
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return function.emit_call(name, [accumulator, *pairs], "float32", _LANES)
