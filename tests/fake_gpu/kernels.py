"""Compiles generated source with NVRTC as a check, and with g++ for execution."""

import atexit
import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from cupy.cuda.compiler import CompileException
from cupy_backends.cuda.libs import nvrtc

SOURCE_DIRECTORY = Path(__file__).parent
COMPILER = ["g++", "-fPIC", "-pipe", "-w"]
SANITIZERS = [
    "-fsanitize=alignment,thread",
    "-fsanitize-undefined-trap-on-error",
    "--param=tsan-instrument-func-entry-exit=0",
]
# By the `Status` of races.h.
LAUNCH_ERRORS = {
    1: "wrote beyond its shared memory",
    2: "has a race between blocks",
    3: "has a race between warps",
}


def compile_with_nvrtc(source_code, compute_capability, options):
    """Return the compiler's log."""
    options = [f"-arch=sm_{compute_capability}", *options]
    program = nvrtc.createProgram(source_code, "step.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise CompileException(log, source_code, "step.cu", options) from None
    finally:
        nvrtc.destroyProgram(program)


@cache
def build_runtime():
    """Return a directory with blocks.so, and builtins.h precompiled."""
    temporary = tempfile.TemporaryDirectory()
    atexit.register(temporary.cleanup)
    directory = Path(temporary.name)
    header = "-xc++-header", SOURCE_DIRECTORY / "builtins.h", "-o", directory / "builtins.h.gch"
    subprocess.run([*COMPILER, *SANITIZERS, *header], check=True)
    # A fortified longjmp refuses to switch stacks.
    options = "-O2", "-U_FORTIFY_SOURCE", "-shared", "-o", directory / "blocks.so"
    subprocess.run([*COMPILER, *options, SOURCE_DIRECTORY / "blocks.cpp"], check=True)
    return directory


@cache
def load_runtime():
    return ctypes.PyDLL(build_runtime() / "blocks.so")  # The GIL protects its global state.


def compile_for_host(source_code):
    runtime_directory = build_runtime()
    with tempfile.TemporaryDirectory() as output_directory:
        library_path = Path(output_directory) / "step.so"
        inputs = "-include", runtime_directory / "builtins.h", "-xc++", "-", "-xnone"
        libraries = "-nodefaultlibs", runtime_directory / "blocks.so", "-lm", "-lc"
        command = [*COMPILER, *SANITIZERS, "-shared", "-o", library_path, *inputs, *libraries]
        subprocess.run(command, input=source_code.encode(), check=True, capture_output=True)
        return ctypes.CDLL(library_path)


def compile_library(source_code, compute_capability, options):
    # NVRTC's code would never run, and generating it takes over ten times as long as checking it.
    options = [*options, "--fdevice-syntax-only", "--minimal"]
    compile_with_nvrtc(source_code, compute_capability, options)
    return compile_for_host(source_code)


def run_kernel(function, grid, block, shared_bytes, arguments):
    workspace_address, step_offset, batch_size = map(int, arguments)
    kernel_arguments = ctypes.c_void_p(workspace_address), step_offset, batch_size
    status = load_runtime().launch_kernel(function, *grid, *block, shared_bytes, *kernel_arguments)
    assert not status, f"{function.__name__} {LAUNCH_ERRORS[status]}"
