"""Reading and validating a user's source of (X, y) or (X, y, sample_weight) chunks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.data.validation import (
    check_finite,
    check_numeric_array,
    get_namespace,
    has_no_rows,
    is_device_array,
    normalize_sample_weights,
)
from polymlp.sparse import densify
from polymlp.types import Array

_REITERABLE_HINT = "pass a function that creates the generator, or an iterable such as a list"


def split_sample_weights(
    backend: Backend, name: str, value: Any, row_count: int, dtype: str
) -> tuple[Array, float]:
    """Return a part of the sample weights as weights with a mean of 1, and their original mean.

    They may all be 0, because other chunks or ranks can have all the weight.
    """
    weights = check_numeric_array(backend, name, value)
    xp = get_namespace(weights)
    mean = float(xp.sum(xp.abs(xp.astype(weights, xp.float64)) / row_count))
    weights = weights if mean else weights + 1  # Zeros alone cannot be normalized.
    return normalize_sample_weights(backend, name, weights, row_count, dtype), mean


def rescale_weights(
    weights: list[Array], relative_mean: float, row_count: int, dtype: str
) -> list[Array]:
    """Return a part's weights, zero or one array with a mean of 1, with the mean `relative_mean`.

    A part without weights gains them if another part's make its relative mean differ from 1.
    """
    if not weights and relative_mean != 1:
        weights = [np.ones(row_count, dtype)]
    return [array * relative_mean for array in weights]


class ChunkReader:
    """Iterating gives one pass over the source, as lists of finite NumPy arrays in `dtype`.

    Args:
        source: an iterable of chunks, or a function that returns one.
        check_samples: validates one chunk's X and y, given their names for error messages.
        allows_empty: whether a source without rows is valid.
    """

    def __init__(
        self,
        source: Any,
        backend: Backend,
        dtype: str,
        check_samples: Callable[[Sequence[str], Sequence[Any]], list[Array]],
        allows_empty: bool,
    ) -> None:
        if hasattr(source, "shape") or not (callable(source) or isinstance(source, Iterable)):
            raise ValueError(
                f"y is missing, and X is a {type(source).__name__}, not a source of (X, y) chunks"
            )
        self._source, self._backend, self._dtype = source, backend, dtype
        self._check_samples, self._allows_empty = check_samples, allows_empty
        self._started_pass: Iterator[tuple[list[Array], float]] | None = None
        self._expected_row_count: int | None = None
        self.global_mean_weight = 1.0
        """The divisor of the sample weights: their mean over all chunks and ranks."""

    def require_reiterable(self, reason: str) -> None:
        if isinstance(self._source, Generator):
            raise ValueError(
                f"a generator is exhausted after one pass, and {reason}: {_REITERABLE_HINT}"
            )

    def peek_has_weights(self) -> bool:
        """Read the first chunk, which the next pass reuses. Return whether it has weights."""
        chunks = self._read_chunks()
        first_chunk = next(chunks, None)
        self._started_pass = chain([first_chunk] if first_chunk else [], chunks)
        return first_chunk is not None and len(first_chunk[0]) == 3

    def compute_row_count_and_mean_weight(self) -> tuple[int, float]:
        """Make one pass. Return the number of rows, and the mean of their sample weights."""
        row_count, mean_weight = 0, 0.0
        for arrays, chunk_mean in self._start_pass():
            row_count += len(arrays[0])
            mean_weight += (chunk_mean - mean_weight) * (len(arrays[0]) / row_count)
        return row_count, mean_weight

    def require_row_count(self, row_count: int) -> None:
        """Make each later pass raise unless it has exactly `row_count` rows."""
        self._expected_row_count = row_count

    def __iter__(self) -> Iterator[list[Array]]:
        expected_count, row_count = self._expected_row_count, 0
        for (X, y, *weights), chunk_mean in self._start_pass():
            row_count += len(X)
            if expected_count is not None and row_count > expected_count:
                break
            relative_mean = chunk_mean / self.global_mean_weight
            yield [X, y, *rescale_weights(weights, relative_mean, len(X), self._dtype)]
        if expected_count not in (None, row_count):
            raise ValueError(
                f"with comm, the source must yield the same number of rows in every pass: it "
                f"yielded {expected_count} at first, and then a different number"
            )

    def _start_pass(self) -> Iterator[tuple[list[Array], float]]:
        started_pass, self._started_pass = self._started_pass, None
        return started_pass or self._read_chunks()

    def _read_chunks(self) -> Iterator[tuple[list[Array], float]]:
        """Yield each nonempty chunk with weights whose mean is 1, and the original mean."""
        first_arrays: list[Array] = []
        chunks = self._source if isinstance(self._source, Iterable) else self._source()
        for index, chunk in enumerate(chunks):
            if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
                raise ValueError(
                    "y is missing, so X must yield (X, y) or (X, y, sample_weight) chunks; "
                    f"item {index} has type {type(chunk).__name__}"
                )
            if all(map(has_no_rows, chunk[:2])):
                continue
            arrays, mean_weight = self._read_chunk(index, chunk)
            first_arrays = first_arrays or [array[:0].copy() for array in arrays]
            _require_same_form(index, arrays, first_arrays)
            yield arrays, mean_weight
        if not (first_arrays or self._allows_empty):
            raise ValueError(
                f"the source yielded no rows. If it can be read only once, {_REITERABLE_HINT}"
            )

    def _read_chunk(self, index: int, chunk: Sequence[Any]) -> tuple[list[Array], float]:
        names = [f"{name} of chunk {index}" for name in ("X", "y", "sample_weight")]
        arrays, mean_weight = self._check_samples(names[:2], chunk[:2]), 1.0
        if len(chunk) == 3 and chunk[2] is not None:
            weights, mean_weight = split_sample_weights(
                self._backend, names[2], chunk[2], arrays[0].shape[0], self._dtype
            )
            arrays.append(weights)
        return list(map(self._copy_to_host, names, arrays)), mean_weight

    def _copy_to_host(self, name: str, array: Array) -> Array:
        """Always copy, because a source may refill the same arrays."""
        check_finite(name, array, self._dtype)
        is_on_device = is_device_array(self._backend, array)
        array = self._backend.to_numpy(array) if is_on_device else densify(array)
        return np.array(array, self._dtype, order="C")


def _require_same_form(index: int, arrays: list[Array], first_arrays: list[Array]) -> None:
    if len(arrays) != len(first_arrays):
        raise ValueError(
            f"either every chunk or none must have sample_weight, and chunk {index} differs from "
            "the first"
        )
    if arrays[1].ndim != first_arrays[1].ndim:
        raise ValueError(
            "y must be class labels in every chunk or rows of probabilities in every chunk, and "
            f"chunk {index} differs from the first"
        )
