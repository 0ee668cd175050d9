"""Array sizes that suit an uncompiled update: small arrays are joined, and large ones are split."""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from polymlp.types import Array, Namespace

_MAX_JOINED_ELEMENTS = 2**15  # Copying a larger array costs more than updating it separately.
_BLOCK_ELEMENTS = 2**15
_MAX_UNBLOCKED_ELEMENTS = 2**17


def get_cache_blocks(array: Array) -> list[tuple[slice, ...]]:
    """Return indices that split a large NumPy matrix into cache-sized blocks; otherwise []."""
    if type(array) is not np.ndarray or array.size <= _MAX_UNBLOCKED_ELEMENTS or array.ndim != 2:
        return []
    outer_axis = int(array.strides[1] > array.strides[0])
    length = max(1, _BLOCK_ELEMENTS // array.shape[1 - outer_axis])
    leading_slices = (slice(None),) * outer_axis
    starts = range(0, array.shape[outer_axis], length)
    return [(*leading_slices, slice(start, start + length)) for start in starts]


def split_flat_array(xp: Namespace, vector: Array, shapes: Iterable[Sequence[int]]) -> list[Array]:
    """Return consecutive parts of `vector` with `shapes`, as views where the library has them."""
    parts, stop = [], 0
    for shape in shapes:
        start, stop = stop, stop + math.prod(shape)
        parts.append(xp.reshape(vector[start:stop], shape))
    return parts


class Packing:
    """Joins the small arrays that have the same key into one flat array.

    Args:
        shapes: the shape of each array.
        keys: one per array. An array whose key is None is never joined.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], keys: Sequence[Hashable]) -> None:
        groups: dict[Hashable, list[int]] = {}
        for index, (shape, key) in enumerate(zip(shapes, keys)):
            is_joined = key is not None and math.prod(shape) <= _MAX_JOINED_ELEMENTS
            groups.setdefault((key,) if is_joined else index, []).append(index)
        self.groups = list(groups.values())
        """For each packed array, the indices of the arrays in it."""
        locations = {}
        for group_index, group in enumerate(self.groups):
            stop = 0
            for index in group:
                start, stop = stop, stop + math.prod(shapes[index])
                span = slice(start, stop) if len(group) > 1 else None
                locations[index] = group_index, span, tuple(shapes[index])
        self._locations = [locations[index] for index in range(len(shapes))]

    def pack(self, xp: Namespace, arrays: list[Array]) -> list[Array]:
        return [
            xp.concat([arrays[index] for index in group], axis=None)
            if len(group) > 1
            else arrays[group[0]]
            for group in self.groups
        ]

    def unpack(self, xp: Namespace, packed: list[Array]) -> list[Array]:
        """Invert `pack`. The results are views where the array library has them."""
        return [
            xp.reshape(packed[group_index][span], shape) if span else packed[group_index]
            for group_index, span, shape in self._locations
        ]
