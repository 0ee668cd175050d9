"""Generates CUDA C++ from an execution plan. Does not access a device.

expressions   elementwise operations and literals
source        the line buffer, and pointer expressions for buffers
arguments     where a function finds its arguments
copies        copies between the caller's arrays and buffers
kernels       the body of one fused kernel
indexing      the body of a take, a concatenation or a scatter-add
module        the base of a translation unit, and the launch configuration of a function
phased        the translation unit with one function per phase
resident      the translation unit that runs a whole call in one block
"""
