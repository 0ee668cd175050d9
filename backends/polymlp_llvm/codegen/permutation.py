"""Compiles the row shuffle, which in NumPy takes as long as an epoch of a small network."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from polymlp.randomness import (
    compute_shuffled_indices,
    get_grid_arguments,
    hash_indices,
    split_keys,
    unhash_indices,
)
from polymlp.trace.arguments import get_address
from polymlp.types import Array
from polymlp_llvm.codegen.builder import Function, Module
from polymlp_llvm.target import Target

_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int32] * 4)
_HASH_PROTOTYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)


@cache
def compile_permutation(target: Target) -> Callable[[int, int], Array]:
    """Return a function of `(row_count, key)` that returns the shuffled row indices."""
    module = Module(target.vector_bytes)
    lanes = target.vector_bytes // 4
    function = Function(module)
    output, *grid_parameters = function.add_parameters("ptr", *["int32"] * 4)
    grid_vectors = [parameter.splat(lanes) for parameter in grid_parameters]
    with function.emit_loop(0, grid_parameters[0].cast("int64"), lanes) as loop:
        indices = loop.index.cast("int32").splat(lanes) + function.make_lane_indices(lanes)
        output.offset(loop.index * 4).store(compute_shuffled_indices(indices, *grid_vectors))
    name = function.add_to_module()
    fill_order = target.compile_function(str(module), name, _PROTOTYPE)

    def make_permutation(row_count: int, key: int) -> Array:
        order = np.empty(row_count + lanes, np.int32)  # The last vector is stored whole.
        fill_order(get_address(order), *get_grid_arguments(row_count, key))
        return order[:row_count]

    return make_permutation


@cache
def compile_sorted_permutations(target: Target) -> Callable[[int, Array], Array]:
    """Return `randomness.compute_permutations` with a flat result. Only the sort stays in NumPy."""
    hash_rows = _compile_row_hash(target, hash_indices)
    unhash_rows = _compile_row_hash(target, unhash_indices)
    lanes = target.vector_bytes // 4

    def make_permutations(row_count: int, keys: Array) -> Array:
        strides, inverse_strides, offsets = split_keys(keys)
        size = len(keys) * row_count
        indices = np.arange(row_count + lanes, dtype=np.int32)
        hashes, orders = np.empty((2, size + lanes), np.int32)  # The last vector is stored whole.
        hash_rows(*map(get_address, (hashes, indices, strides, offsets)), len(keys), row_count, 0)
        hashes[:size].reshape(len(keys), row_count).sort()
        addresses = map(get_address, (orders, hashes, inverse_strides, offsets))
        unhash_rows(*addresses, len(keys), row_count, row_count)
        return orders[:size]

    return make_permutations


def _compile_row_hash(target: Target, hash_function: Callable[..., Any]) -> Callable[..., None]:
    """Compile `output[k, i] = hash_function(source[k, i], strides[k], offsets[k])`."""
    module = Module(target.vector_bytes)
    lanes = target.vector_bytes // 4
    function = Function(module)
    output, source, *key_parts = function.add_parameters(*["ptr"] * 4)
    key_count, row_count, source_stride = function.add_parameters(*["int64"] * 3)
    with function.emit_loop(0, key_count) as key:
        stride, offset = (p.offset(key.index * 4).load("int32").splat(lanes) for p in key_parts)
        with function.emit_loop(0, row_count, lanes) as row:
            values = source.offset((key.index * source_stride + row.index) * 4).load("int32", lanes)
            results = hash_function(values, stride, offset)
            output.offset((key.index * row_count + row.index) * 4).store(results)
    name = function.add_to_module()
    return target.compile_function(str(module), name, _HASH_PROTOTYPE)
