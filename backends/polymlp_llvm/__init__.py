"""The LLVM backend: computes on NumPy arrays, and compiles steps to machine code for the CPU.

A traced graph passes through three packages. Each imports only those above it in this list, and
its `__init__.py` lists its modules.

target     the CPU's vector width and registers, and the JIT compiler
schedule   decides threading, tiling and memory layout, and returns an `ExecutionPlan`
codegen    emits LLVM IR for that plan
runtime    compiles the IR and calls it, with worker threads and pooled memory

Terms used throughout:

step       the computation on one batch of at most `max_batch_size` rows
block      a range of the batch's samples whose activations fit in cache
kernel     one fused loop nest: at most one reduction, then an elementwise epilogue
tile       the part of a kernel's result that is held in registers
task       a kernel or a copy
phase      a group of tasks with no barrier between them
partition  one thread's portion of a phase
chunk      a portion of a partition, which an idle thread can steal

All of these are fixed at compile time. Only the assignment of chunks to threads is dynamic.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from polymlp.errors import BackendUnavailableError
from polymlp.programs import Batches, Call, Formula, Program, StepFunction, StepResult
from polymlp.randomness import MAX_SORTED_ROWS
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.sparse import SparseRows
from polymlp.system import get_cpu_count, get_thread_limit, register_thread_pool
from polymlp.types import Array
from polymlp.uncompiled import loop_over_replicas

if TYPE_CHECKING:
    from polymlp_llvm.schedule.config import CompileOptions


class LlvmBackend(NumpyBackend):
    """Compiles for the host CPU, or for the older x86-64 level that `cpu` specifies.

    `threads` is the maximum number of threads. The default is every core that the process may use.
    """

    name = "llvm"
    priority = 10
    requirement = "llvmlite==0.50.*"
    precisions = ("float32", "bfloat16")
    compiles_sparse = supports_multi_epoch = True

    def __init__(
        self,
        device: str = "cpu",
        precision: str = "float32",
        threads: int | None = None,
        cpu: str | None = None,
    ) -> None:
        from polymlp.argument_checks import check_integer
        from polymlp_llvm.codegen.numpy_abi import is_layout_supported

        register_thread_pool("llvmlite")
        try:
            from polymlp_llvm.target import Target
        except OSError as error:  # llvmlite is installed, but its shared library does not load.
            raise ImportError(str(error)) from error

        super().__init__(device, precision)
        self.threads = None if threads is None else check_integer("threads", threads)
        self.target = Target.from_cpu_name(cpu)
        # Compiled calls and sparse matmuls read NumPy's array struct from machine code.
        self._can_read_arrays = is_layout_supported()
        self.compiles_sparse = self._can_read_arrays  # type: ignore[misc]
        if precision == "bfloat16" and not self.target.has_bfloat16:
            raise BackendUnavailableError("precision='bfloat16' needs a CPU that has AVX512-BF16")

    def permutation(self, n: int, key: int) -> Array:
        from polymlp_llvm.codegen.permutation import compile_permutation

        if n <= MAX_SORTED_ROWS:
            return super().permutation(n, key)
        return compile_permutation(self.target)(n, key)

    def concatenate_permutations(self, n: int, keys: Array) -> Array:
        """In NumPy, shuffling for many small networks would take as long as training them."""
        from polymlp_llvm.codegen.permutation import compile_sorted_permutations
        from polymlp_llvm.runtime.thread_pool import map_parallel
        from polymlp_llvm.schedule.tuning import get_tuning

        shuffle_rows = partial(super().concatenate_permutations, n)
        part_count = min(len(keys), n * len(keys) // get_tuning().min_thread_shuffled_rows)
        if part_count < 2:
            return shuffle_rows(keys)
        if n <= MAX_SORTED_ROWS:
            shuffle_rows = partial(compile_sorted_permutations(self.target), n)
        parts = np.array_split(keys, part_count)
        return np.concat(map_parallel(shuffle_rows, parts, self.threads or get_thread_limit()))

    def compile(self, step: StepFunction) -> Program:
        return self._trace(step, super().compile(step), self._make_options)

    def compile_replicated(self, step: StepFunction) -> Program:
        """Threads take whole replicas, so none waits for another and weights stay in one cache."""
        from polymlp_llvm.runtime.thread_pool import map_parallel

        uncompiled = super().compile(step)

        def make_serial_options(batches: Batches) -> CompileOptions:
            options = self._make_options(batches)
            return options._replace(thread_count=1, replica_thread_count=options.thread_count)

        uncompiled_loop = partial(loop_over_replicas, self.xp, uncompiled)
        native_loop = self._trace(step, uncompiled_loop, make_serial_options)

        @cache
        def get_threaded_program(thread_count: int) -> Program:
            def make_options(batches: Batches) -> CompileOptions:
                return self._make_options(batches)._replace(thread_count=thread_count)

            return self._trace(step, uncompiled, make_options)

        def run_replicas(state: list[Array], batches: Batches) -> StepResult:
            thread_count = self._get_thread_count(batches)
            threads_per_replica = _count_threads_per_replica(thread_count, state, batches)
            # The native loop cannot build the index arrays of sparse rows.
            if threads_per_replica == 1 and not isinstance(batches.data[0], SparseRows):
                return native_loop(state, batches)
            program = get_threaded_program(threads_per_replica)
            map_function = partial(map_parallel, thread_count=thread_count)
            return loop_over_replicas(self.xp, program, state, batches, map_function)

        return run_replicas

    @staticmethod
    def _trace(
        step: StepFunction, uncompiled: Program, make_options: Callable[[Batches], CompileOptions]
    ) -> Program:
        from polymlp.trace.program import traced
        from polymlp_llvm.runtime.program import CpuProgram

        return traced(step, make_options, CpuProgram, uncompiled)

    def _make_options(self, batches: Batches) -> CompileOptions:
        from polymlp_llvm.schedule.config import CompileOptions
        from polymlp_llvm.schedule.tuning import get_tuning

        return CompileOptions(
            self.target,
            get_tuning(),
            thread_count=self._get_thread_count(batches),
            max_batch_size=batches.size,
            is_row_contiguous=tuple(
                _is_row_contiguous(array[0] if index in batches.replicated_data else array)
                for index, array in enumerate(batches.data)
            ),
            precision=self.precision,
            nonzeros_per_row=_estimate_nonzeros_per_row(batches.data[0]),
        )

    def compile_call(
        self, formula: Formula, examples: list[Array], rows: bool = False
    ) -> Call | None:
        from polymlp.trace.graph import UntraceableError
        from polymlp.trace.program import trace_call
        from polymlp_llvm.runtime.compiled_call import compile_batched_call, compile_static_call
        from polymlp_llvm.schedule.config import CompileOptions
        from polymlp_llvm.schedule.tuning import get_tuning

        if not self._can_read_arrays:
            return None
        options = CompileOptions(
            self.target,
            get_tuning(),
            # The caller caches the result, so a temporary thread limit is applied at run time.
            thread_count=self.threads or get_cpu_count(),
            checks_thread_limit=self.threads is None,
            max_batch_size=1,
            is_row_contiguous=(True,) if rows else (),
            is_zero_copy=True,
            nonzeros_per_row=_estimate_nonzeros_per_row(examples[-1]),
        )
        compile_graph = compile_batched_call if rows else compile_static_call
        try:
            return compile_graph(trace_call(formula, examples, has_batch=rows), options)
        except UntraceableError:
            return None

    def _get_thread_count(self, batches: Batches) -> int:
        """Return `threads`, or else the available cores divided among the host's MPI ranks."""
        local_rank_count = batches.exchange.colocated_rank_count if batches.exchange else 1
        return self.threads or max(1, get_thread_limit() // local_rank_count)


def _count_threads_per_replica(thread_count: int, state: list[Array], batches: Batches) -> int:
    """Return a power of 2, so that few programs are compiled as replicas stop."""
    from polymlp_llvm.schedule.tuning import get_tuning

    replica_count = len(state[0])
    if thread_count < 2 * replica_count:
        return 1
    element_count = sum(array.size for array in state) // replica_count * batches.n_rows
    if element_count < get_tuning().min_threaded_replica_elements:
        return 1
    return 1 << ((thread_count // replica_count).bit_length() - 1)


def _is_row_contiguous(data: Array) -> bool:
    return not isinstance(data, SparseRows) and (data.ndim == 1 or data.strides[1] == data.itemsize)


def _estimate_nonzeros_per_row(data: Array) -> int:
    """Return the mean rounded to a power of 4, so that few programs are compiled; 0 if dense."""
    if not isinstance(data, SparseRows):
        return 0
    mean_count = data.matrix.nnz // data.shape[0]
    return 4 ** (mean_count.bit_length() // 2)
