"""The scatter-add: the derivative of a lookup, which the array API standard does not have."""

import math

from polymlp.axes import replace_item
from polymlp.types import Array, Namespace


def scatter_add(xp: Namespace, values: Array, indices: Array, length: int, axis: int) -> Array:
    """Return zeros with `length` elements along `axis`, to which `values` are added at `indices`.

    This is the transpose of `take_along_axis`. The order of the additions is the same in every run.
    A namespace may define `scatter_along_axis` to replace this function, or `scatter_rows` to
    replace only `_scatter_rows`.

    Args:
        values: the terms.
        indices: integers from `-length` to `length - 1`, with the rank of `values`. Each axis but
            `axis` may have size 1, and is then broadcast.
        axis: non-negative.
    """
    if hasattr(xp, "scatter_along_axis"):
        return xp.scatter_along_axis(values, indices, length, axis)
    indices = xp.where(indices < 0, indices + length, indices)

    # Each element of `indices` adds one row: the axes of `values` along which it is broadcast.
    row_axes = [each for each, size in enumerate(indices.shape) if size == 1 and each != axis]
    batch_axes = [each for each in range(values.ndim) if each not in (axis, *row_axes)]
    order = (*batch_axes, axis, *row_axes)
    batch_size = math.prod(values.shape[each] for each in batch_axes)
    device = getattr(indices, "device", None)  # JAX's tracers have none.
    offsets = length * xp.arange(batch_size, dtype=indices.dtype, device=device)
    row_indices = xp.reshape(xp.permute_dims(indices, order), (batch_size, -1)) + offsets[:, None]
    row_indices = xp.reshape(row_indices, (-1,))
    rows = xp.reshape(xp.permute_dims(values, order), (row_indices.shape[0], -1))

    if hasattr(xp, "scatter_rows"):
        totals = xp.scatter_rows(rows, row_indices, batch_size * length)
    else:
        totals = _scatter_rows(xp, rows, row_indices, batch_size * length)
    shape = replace_item(tuple(values.shape), axis, length)
    totals = xp.reshape(totals, tuple(shape[each] for each in order))
    return xp.permute_dims(totals, tuple(order.index(each) for each in range(values.ndim)))


def _scatter_rows(xp: Namespace, rows: Array, indices: Array, row_count: int) -> Array:
    """Return `row_count` rows, of which row i is the sum of the `rows` whose index is i.

    Libraries' own scatters use atomic additions on a GPU, whose order varies. This sorts the rows
    by index and computes a segmented prefix sum, which leaves each total in its segment's last row.
    """
    order = xp.argsort(indices, stable=True)
    indices, rows = xp.take(indices, order), xp.take(rows, order, axis=0)
    for exponent in range((indices.shape[0] - 1).bit_length()):
        distance = 2**exponent
        is_same_segment = indices[distance:] == indices[:-distance]
        earlier_terms = xp.where(is_same_segment[:, None], rows[:-distance, :], 0)
        rows = xp.concat([rows[:distance, :], rows[distance:, :] + earlier_terms], axis=0)

    all_indices = xp.arange(row_count, dtype=indices.dtype, device=getattr(rows, "device", None))
    last_rows = xp.clip(xp.searchsorted(indices, all_indices, side="right") - 1, min=0)
    has_terms = xp.take(indices, last_rows) == all_indices
    return xp.where(has_terms[:, None], xp.take(rows, last_rows, axis=0), 0)
