"""Reads the C structs of Python tuples and NumPy arrays from machine code, given their `id`.

Getting an array's address in Python takes longer than running a small network, so the machine code
reads it from the struct, as a C extension would.
"""

import ctypes
from collections.abc import Iterator
from functools import cache
from itertools import count

import numpy as np

from polymlp_llvm.codegen.builder import Value

_TUPLE_ITEMS_OFFSET = tuple.__basicsize__
_DATA_OFFSET = object.__basicsize__
_SHAPE_OFFSET = _DATA_OFFSET + 2 * 8
_FLAGS_OFFSET = _DATA_OFFSET + 6 * 8
_C_CONTIGUOUS_FLAG = 1


@cache
def is_layout_supported() -> bool:
    """Return whether the offsets above are correct for this Python and this NumPy."""
    contiguous = np.empty((3, 5))
    arrays = contiguous, contiguous[1:, ::2], contiguous.T
    items_address = id(arrays) + _TUPLE_ITEMS_OFFSET
    return all(
        _read_word(items_address + 8 * index) == id(array) and _has_expected_layout(array)
        for index, array in enumerate(arrays)
    )


def _has_expected_layout(array: np.ndarray) -> bool:
    flags = ctypes.c_int32.from_address(id(array) + _FLAGS_OFFSET).value
    shape_address = _read_word(id(array) + _SHAPE_OFFSET)
    strides_address = _read_word(id(array) + _SHAPE_OFFSET + 8)
    return (
        _read_word(id(array) + _DATA_OFFSET) == array.ctypes.data
        and flags == array.flags.num
        and bool(flags & _C_CONTIGUOUS_FLAG) == array.flags.c_contiguous
        # NumPy allocates the strides after the shape. This validates the pointer before it is read.
        and strides_address - shape_address == 8 * array.ndim
        and _read_word(shape_address) == len(array)
    )


def _read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def iter_tuple_items(tuple_object: Value) -> Iterator[Value]:
    """Emit a load for each item on demand. The iterator is infinite: the caller knows the size."""
    return (tuple_object.offset(offset).load("ptr") for offset in count(_TUPLE_ITEMS_OFFSET, 8))


def load_data_pointer(array: Value) -> Value:
    return array.offset(_DATA_OFFSET).load("ptr")


def load_length(array: Value) -> Value:
    return array.offset(_SHAPE_OFFSET).load("ptr").load("int64")


def is_noncontiguous(array: Value) -> Value:
    return (array.offset(_FLAGS_OFFSET).load("int32") & _C_CONTIGUOUS_FLAG).equal(0)
