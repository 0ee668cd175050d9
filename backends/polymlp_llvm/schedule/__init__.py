"""Decides how a traced graph runs on the CPU. The result is an `ExecutionPlan`; no IR is emitted.

tuning          every threshold and cost-model constant of the backend
config          the compile options, and the decisions that apply to a whole step
arithmetic      integer arithmetic on shapes
sparse          rewrites matmuls whose input is a sparse matrix
partitioning    splits a step across threads, and a batch into blocks
chunking        splits each partition into chunks for work stealing
tables          finds the lookup tables whose rows are not padded
tiling          chooses each kernel's vector axis and register tile with a cost model
buffers         the buffer and task types, and each buffer's offset in the workspace
panels          chooses the matmuls that pack an operand before they read it
scatter_groups  divides the result of a scatter-add into groups of rows
gathering       chooses the input columns to gather, and the kernels that prefetch input rows
plan            combines all of these into the tasks and phases of one step
"""
