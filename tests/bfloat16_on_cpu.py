"""Emulates the AVX512-BF16 instructions in portable IR, so that any CPU can run bfloat16 code."""

from dataclasses import replace

from polymlp_llvm.codegen import vector_math
from polymlp_llvm.codegen.builder import Function
from polymlp_llvm.target import Target


def emulate_cvtne2ps2bf16(high, low):
    bits = low.shuffle(high, range(32)).convert("bitcast", "int32")
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return nearest_even.cast("int16").convert("bitcast", "bfloat16")


def emulate_dpbf16ps(accumulator, *factors):
    a, b = (factor.convert("bitcast", "int16").cast("int32") << 16 for factor in factors)
    products = a.convert("bitcast", "float32") * b.convert("bitcast", "float32")
    odd, even = (products.shuffle(products, range(start, 32, 2)) for start in (1, 0))
    return accumulator + odd + even


EMULATED_INTRINSICS = {
    "llvm.x86.avx512bf16.cvtne2ps2bf16.512": emulate_cvtne2ps2bf16,
    "llvm.x86.avx512bf16.dpbf16ps.512": emulate_dpbf16ps,
}


def emulate_bfloat16(monkeypatch):
    """Make the host report AVX512-BF16. LLVM splits the 512-bit vectors to fit the real CPU."""
    target = replace(Target.from_cpu_name(None), vector_bytes=64, register_count=32)
    emit_call = Function.emit_call

    def emit_call_or_emulation(function, name, arguments, *result_type):
        if name in EMULATED_INTRINSICS:
            return EMULATED_INTRINSICS[name](*arguments)
        return emit_call(function, name, arguments, *result_type)

    monkeypatch.setattr(Function, "emit_call", emit_call_or_emulation)
    monkeypatch.setattr(Target, "from_cpu_name", lambda cpu: target)
    monkeypatch.setattr(Target, "has_bfloat16", True)
    monkeypatch.setattr(vector_math, "is_avx512_vector", lambda x: False)
