"""The backends that tests run on: all that are available, and one that enforces the standard."""

import importlib
import os
import platform
import shutil

import pytest
from strict_backend import StrictBackend

import polymlp

# CI lists the modules that must be installed, so that their tests fail instead of being skipped.
REQUIRED = os.environ.get("POLYMLP_REQUIRE", "").split()
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compilation dominates the JAX tests' time.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def import_optional(module_name):
    """Import and return a module. If it is missing and not in `REQUIRED`, skip the test."""
    if module_name in REQUIRED:
        return importlib.import_module(module_name)
    return pytest.importorskip(module_name)


def make_emulated_backend(**options):
    """Return a `CudaOnCpu`, or skip the test if it cannot run."""
    import_optional("cupy")
    if "cupy" not in REQUIRED and not shutil.which("g++"):
        pytest.skip("requires g++")
    from fake_gpu.backend import CudaOnCpu

    return CudaOnCpu(**options)


def get_llvm_cpu_names():
    """Return None for the host CPU, then the AVX2 and 128-bit targets that it can execute."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return [None]
    has_avx2 = polymlp.get_backend("llvm").target.vector_bytes > 16
    return [None, "x86-64-v3", "x86-64"] if has_avx2 else [None, "x86-64"]


BACKENDS = {name: polymlp.get_backend(name) for name in polymlp.available_backends()}
if "cupy" in BACKENDS:
    BACKENDS["cupy-uncompiled"] = polymlp.get_backend("cupy", compiled=False)
if "torch" in BACKENDS and importlib.import_module("torch").cuda.is_available():
    BACKENDS["torch-cuda"] = polymlp.get_backend("torch", device="cuda")
BACKENDS["strict"] = StrictBackend()
