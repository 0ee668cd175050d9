"""The CPU to compile for, and the JIT compiler."""

import ctypes
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from polymlp.argument_checks import get_choice
from polymlp.errors import BackendUnavailableError

CACHE_LINE_BYTES = 64
YIELD_SYMBOL = "polymlp_yield"
"""The function that machine code calls to yield its core to other threads."""

# For the signatures of masked loads and stores. pip enforces it only on platforms with wheels.
_MIN_LLVM_VERSION = 22

# The values of the `cpu` option, each with a feature that the host must have to run its code.
_X86_LEVEL_FEATURES = {
    "x86-64": "+sse2",
    "x86-64-v2": "+sse4.2",
    "x86-64-v3": "+avx2",
    "x86-64-v4": "+avx512f",
}

_loaded_functions: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}
"""Each compiled function, with the engine and the context that own its code, by the engine's id."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int

    @classmethod
    def from_cpu_name(cls, cpu: str | None) -> Target:
        """Return the target for the x86-64 level `cpu`, or for the host if `cpu` is None."""
        if llvm.llvm_version_info[0] < _MIN_LLVM_VERSION:
            raise ImportError(f"llvmlite has an LLVM older than version {_MIN_LLVM_VERSION}")
        _check_executable_memory()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        features = llvm.get_host_cpu_features().flatten()
        enabled = set(features.split(","))
        if cpu is None:
            cpu = llvm.get_host_cpu_name()
        else:
            levels = {name: flag for name, flag in _X86_LEVEL_FEATURES.items() if flag in enabled}
            enabled = {get_choice("cpu", cpu, levels)}
            features = ""
        if "+avx512f" in enabled:
            vector_bytes = 64
        elif enabled & {"+avx", "+avx2"}:
            vector_bytes = 32
        else:
            vector_bytes = 16
        register_count = 32 if vector_bytes == 64 or _is_arm(triple) else 16
        return cls(triple, cpu, features, vector_bytes, register_count)

    @property
    def has_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @property
    def architecture(self) -> str:
        if _is_arm(self.triple):
            return "arm"
        return "x86" if "x86_64" in self.triple else "other"

    def create_machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def compile_function(self, source: str, name: str, prototype: Any) -> Any:
        """Compile the LLVM IR in `source`, and return its function `name` as a ctypes `prototype`.

        Calling the function releases the GIL.
        """
        _check_executable_memory()  # A process can lose the permission after it starts.
        _free_unused_code()
        context = llvm.create_context()
        module = llvm.parse_assembly(source, context)
        module.triple = self.triple
        module.verify()
        engine = llvm.create_mcjit_compiler(module, self.create_machine())
        engine.finalize_object()
        function = prototype(engine.get_function_address(name))
        _loaded_functions[id(engine)] = weakref.ref(function), engine, context
        return function


def _free_unused_code() -> None:
    """Free the code of functions that were garbage collected.

    A finalizer would take milliseconds, and Python discards a Ctrl-C that arrives during one.
    """
    for key, (function_ref, engine, context) in _loaded_functions.copy().items():
        # Of several threads that find the same entry, only one succeeds in popping it.
        if function_ref() is None and _loaded_functions.pop(key, None) is not None:
            engine.close()
            context.close()


def _is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def _check_executable_memory() -> None:
    """Without this check, the first call of compiled code is a segmentation fault."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise BackendUnavailableError(
            "the llvm backend cannot run: this process is not allowed to allocate executable "
            f'memory ({os.strerror(error.errno or 0)}). Use backend="numpy"'
        ) from error


if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
llvm.add_symbol(YIELD_SYMBOL, ctypes.cast(_yield_function, ctypes.c_void_p).value)
