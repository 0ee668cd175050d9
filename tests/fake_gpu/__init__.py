"""Runs the CuPy backend without a GPU. Only CuPy and cuBLAS are replaced.

backend   `CupyBackend` on the fakes
module    the `cupy` module: devices, memory and kernels
streams   streams, events and graphs
cublas    the cuBLAS library
kernels   compiles generated source with NVRTC, and with g++ to run it and to detect races
"""
