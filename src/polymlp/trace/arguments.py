"""The argument block: the int64 words from which generated code locates its arrays and scalars.

After a header that the backend defines, the block contains:

1. for each output, its address;
2. for each data array, its address, and its row and column strides in bytes;
3. for each scalar, its start index in the table from `pack_scalars`, and its stride per step.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from polymlp.programs import Batches
from polymlp.trace.program import TracedGraph
from polymlp.types import Array

_WORDS_PER_DATA_ARRAY = 3
_WORDS_PER_SCALAR = 2


class ArgumentLayout:
    """The index of each word in the argument block of `traced_graph`.

    Attributes:
        word_count: the length of the block, including the header.
    """

    def __init__(self, traced_graph: TracedGraph, header_word_count: int) -> None:
        signature = traced_graph.signature
        self._outputs_start = header_word_count
        self._data_start = self._outputs_start + len(traced_graph.outputs)
        self._scalars_start = self._data_start + _WORDS_PER_DATA_ARRAY * len(signature.batch)
        self.word_count = self._scalars_start + _WORDS_PER_SCALAR * len(signature.scalars)

    def locate_output(self, output_index: int) -> int:
        """Return the index of the output's address."""
        return self._outputs_start + output_index

    def locate_data(self, data_index: int) -> range:
        """Return the indices of the data array's address, row stride and column stride."""
        start = self._data_start + _WORDS_PER_DATA_ARRAY * data_index
        return range(start, start + _WORDS_PER_DATA_ARRAY)

    def locate_scalar(self, scalar_index: int) -> range:
        """Return the indices of the scalar's start index and stride."""
        start = self._scalars_start + _WORDS_PER_SCALAR * scalar_index
        return range(start, start + _WORDS_PER_SCALAR)


def flatten_arguments[Word](
    outputs: list[Word], data: list[tuple[Word, Word, Word]], scalars: list[tuple[Word, Word]]
) -> list[Word]:
    """Return the words that follow the header, in the order of `ArgumentLayout`."""
    return [*outputs, *chain(*data, *scalars)]


def collect_arguments(batches: Batches, outputs: list[Array]) -> list[int]:
    """Return the words that follow the header, for a call on `batches` that writes `outputs`."""
    output_addresses = [get_address(output) for output in outputs]
    data = [(get_address(array), array.strides[0], array.strides[-1]) for array in batches.data]
    scalars = []
    start_index = 0
    for values in _list_scalar_values(batches):
        stride = 1 if len(values) > 1 else 0
        scalars.append((start_index, stride))
        start_index += len(values)
    return flatten_arguments(output_addresses, data, scalars)


def pack_scalars(batches: Batches) -> Array:
    """Concatenate the values of all scalars as float64, which represents any int32 exactly."""
    padding = [0.0]  # Keeps the table from being empty.
    return np.concatenate([*_list_scalar_values(batches), padding], dtype=np.float64)


def _list_scalar_values(batches: Batches) -> list[Sequence[float] | Array]:
    """Return the values of each scalar: one per step, or only one if it is constant."""
    values = batches.scalars.values()
    return [value if isinstance(value, np.ndarray) else [value] for value in values]


def get_address(array: Array) -> int:
    """Return the address of the first element of a NumPy array or a CUDA array."""
    is_on_host = isinstance(array, np.ndarray)
    interface = array.__array_interface__ if is_on_host else array.__cuda_array_interface__
    return interface["data"][0]
