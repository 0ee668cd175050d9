"""The replica axis, which is added after a step has been traced for one replica.

Replicas never interact, so the axis is the outermost loop of every kernel, and no node of the graph
changes. Each replica has its own workspace and its own argument block. The blocks differ only in
the words that locate an array with the replica axis: the state, the outputs, and any of the row
order, the scalars and the data. Code for one replica therefore serves any number of them.
"""

from collections.abc import Sequence

import numpy as np

from polymlp.programs import Batches
from polymlp.trace.arguments import flatten_arguments, get_address
from polymlp.types import Array

type Word = int | Array
"""A word of the argument blocks: an int that all replicas share, or an array with one for each."""


def locate_replicas(array: Array, is_replicated: bool) -> Word:
    """Return the address of `array` or, if `is_replicated`, of each item along its first axis."""
    address = get_address(array)
    return address + array.strides[0] * np.arange(len(array)) if is_replicated else address


def locate_order(order: Array | None) -> Word:
    """Return the address of each replica's row order, or 0 for sequential rows."""
    return 0 if order is None else locate_replicas(order, order.ndim == 2)


def pack_replica_scalars(batches: Batches) -> Array:
    """Return a float64 table with one row per replica, which is as from `pack_scalars`."""
    ranges = _list_scalar_ranges(batches)
    table = np.empty((batches.replica_count or 1, ranges[-1].stop if ranges else 1))
    for indices, value in zip(ranges, batches.scalars.values()):
        table[:, indices.start : indices.stop] = value
    return table


def collect_replica_arguments(batches: Batches, outputs: list[Array]) -> list[Word]:
    """Return the words that follow the header, as `collect_arguments` does for one replica."""
    output_addresses = [locate_replicas(array, bool(batches.replica_count)) for array in outputs]
    data: list[tuple[Word, Word, Word]] = []
    for index, array in enumerate(batches.data):
        is_replicated = index in batches.replicated_data
        row_stride = array.strides[1 if is_replicated else 0]
        data.append((locate_replicas(array, is_replicated), row_stride, array.strides[-1]))
    scalars: list[tuple[Word, Word]] = [
        (indices.start, 1 if len(indices) > 1 else 0) for indices in _list_scalar_ranges(batches)
    ]
    return flatten_arguments(output_addresses, data, scalars)


def make_argument_blocks(words: Sequence[Word], batches: Batches) -> Array:
    """Return each replica's argument block, as int64 with shape (replicas, words)."""
    blocks = np.empty((batches.replica_count or 1, len(words)), np.int64)
    for index, word in enumerate(words):
        blocks[:, index] = word
    return blocks


def _list_scalar_ranges(batches: Batches) -> list[range]:
    """Return the columns of each scalar in the table: one per step, or one if it is constant."""
    ranges, start = [], 0
    for value in batches.scalars.values():
        length = value.shape[-1] if isinstance(value, np.ndarray) else 1
        ranges.append(range(start, start := start + length))
    return ranges
