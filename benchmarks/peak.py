"""Measure the CPU's peak float32 throughput, with register-only multiply-adds on every core."""

import ctypes
import timeit
from concurrent.futures import ThreadPoolExecutor

from polymlp.system import get_thread_limit
from polymlp_llvm.codegen.builder import Function, Module
from polymlp_llvm.target import Target

ACCUMULATOR_COUNT = 12
ITERATION_COUNT = 10**7


def measure_peak_gigaflops():
    target = Target.from_cpu_name(None)
    core_count = get_thread_limit()
    lane_count = target.vector_bytes // 4
    function = Function(Module(target.vector_bytes))
    memory = function.add_parameter("ptr")
    x, *accumulators = (
        memory.offset(64 * i).load("float32", lane_count) for i in range(1 + ACCUMULATOR_COUNT)
    )
    with function.emit_loop(0, ITERATION_COUNT, carried=accumulators) as loop:
        loop.carried = [accumulator * x + x for accumulator in loop.carried]
    memory.store(sum(loop.carried))
    name = function.add_to_module()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    kernel = target.compile_function(str(function.module), name, prototype)
    buffers = [ctypes.create_string_buffer(64 * (1 + ACCUMULATOR_COUNT)) for _ in range(core_count)]
    with ThreadPoolExecutor(core_count) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(kernel, buffers)), number=1, repeat=20))
    return 2 * ACCUMULATOR_COUNT * ITERATION_COUNT * lane_count * core_count / seconds / 1e9


if __name__ == "__main__":
    print(f"{measure_peak_gigaflops():.0f} GFLOP/s")
