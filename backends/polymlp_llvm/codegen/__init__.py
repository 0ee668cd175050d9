"""Emits LLVM IR for an `ExecutionPlan`.

builder        a small builder of textual IR, whose values overload Python's operators
operations     the graph's elementwise operations; `vector_math` has exp, log, sin and others
bfloat16       the AVX512-BF16 instructions
loop_nest      the loops of a task, and the addresses of arrays inside them
tile_values    loads or computes each value of a register tile once
reductions     the inner loops, which keep a tile of accumulators in registers
sparse         the inner loop of a sparse matmul
prefetch       software prefetching
epilogue       the elementwise operations and the stores that end a tile
indexing       the loops of a take, a concatenation or a scatter-add
kernels        one function per fused kernel
data_movement  gathers, scatters, transposes and conversions to bfloat16
fork_join      the work-stealing protocol between threads
driver         the loop over steps and phases, which calls all the other functions
call_entry     the entry point of a compiled call; `numpy_abi` reads its NumPy arguments
permutation    the shuffled order of the rows
"""
