"""Compiles plans to machine code, and runs that code from Python.

program        runs a step over many batches, on a copy of the state in a workspace
step_runner    the native calls of one such run
replica_runner those of a run with replicas, each of which takes one thread
compiled_call  runs a small function directly on the caller's arrays, with no copies
sparse         builds the index arrays of a sparse input
work_stealing  wakes the worker threads that join native calls
thread_pool    owns those threads
autotuner      measures whether a program is faster with them
buffer_pool    reuses large allocations
"""
