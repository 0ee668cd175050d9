"""Compiles the generated source and runs it on a GPU.

compilation    the entry point: compiles and verifies a step, and falls back if either fails
verification   compares a program with NumPy on one batch
program        a compiled step, which builds the arguments of a call
launchers      launches kernels, replays CUDA graphs and calls the all-reduce
matmuls        the cuBLAS calls of a task
cublas         ctypes bindings for matmuls that can be captured in a CUDA graph
device         opens a GPU, and owns its workspace, streams and cuBLAS handles
uploads        copies large host arrays through pinned buffers
epochs         multi-epoch calls for an uncompiled program
"""
