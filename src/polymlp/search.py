"""A binary search without branches, which can be traced, and searches many sequences at once."""

import math
import operator
from collections.abc import Callable

import numpy as np

from polymlp.types import Array, Namespace


def search_sorted_rows(
    xp: Namespace, table: Array, x: Array, is_before: Callable[..., Array] = operator.le
) -> Array:
    """Return the index in `table.ravel()` of the last entry that `is_before` x, in each row.

    If there is no such entry, it is the row's first.

    Args:
        table: a NumPy array with shape (..., entries), sorted along its last axis.
        x: its shape broadcasts with (..., 1).
    """
    *row_shape, length = table.shape
    entries = table.reshape(-1)
    indices = length * np.arange(math.prod(row_shape)).reshape(*row_shape, 1)
    while length > 1:
        half = length // 2
        indices = indices + half * is_before(xp.take(entries, indices + half), x)
        length -= half
    return indices
