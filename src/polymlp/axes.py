"""Helpers for the axes and shapes of arrays, in code that may be traced or differentiated."""

import math

from polymlp.types import Array

type Axis = int | tuple[int, ...] | None


def list_axes(x: Array, axis: Axis) -> list[int]:
    """Return the non-negative axes of x that `axis` selects."""
    axes = range(x.ndim)
    if axis is None:
        return list(axes)
    return [axes[index] for index in (axis if isinstance(axis, tuple) else (axis,))]


def count_terms(x: Array, axis: Axis) -> int:
    """Return the number of elements of x that each result of the reduction combines."""
    return math.prod(x.shape[index] for index in list_axes(x, axis))


def replace_item[Item](items: tuple[Item, ...], axis: int, item: Item) -> tuple[Item, ...]:
    """Return `items`, such as a shape, with `item` at the non-negative index `axis`."""
    return (*items[:axis], item, *items[axis + 1 :])
