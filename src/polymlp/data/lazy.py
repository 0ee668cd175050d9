"""Host arrays too large to copy, whose rows are selected, transformed or generated on access."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polymlp.sparse import densify
from polymlp.types import Array, Namespace

_MAX_COPIED_BYTES = 2**24


def is_mapped(array: Any) -> bool:
    """Whether `array` is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def is_large(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes > _MAX_COPIED_BYTES


@dataclass(frozen=True)
class LazyRows:
    """`function(array[row_indices].astype(dtype))`. Indexing computes only the requested rows."""

    array: Array
    dtype: Any
    row_indices: Array | None = None
    """None selects every row."""
    function: Callable[[Array], Array] | None = None
    """It must be elementwise and traceable."""

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.array if self.row_indices is None else self.row_indices
        return rows.shape[0], *self.array.shape[1:]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take(self, rows: Array) -> LazyRows:
        return replace(self, row_indices=self._resolve_rows(rows))

    def apply_transform(self, xp: Namespace, rows: Array) -> Array:
        """Cast and transform `rows`, which were read from `array`."""
        rows = xp.astype(rows, self.dtype, copy=False)
        return self.function(rows) if self.function else rows

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        rows = self.array[self._resolve_rows(key[0]), ...]
        return self.apply_transform(np, densify(rows))

    def _resolve_rows(self, rows: Any) -> Any:
        return rows if self.row_indices is None else self.row_indices[rows]


@dataclass(frozen=True)
class GeneratedRows:
    """The float32 matrix `generate(row_indices)`, which is much larger than its source."""

    generate: Callable[[Array], Array]
    row_indices: Array
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_indices), self.width

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(np.float32).itemsize

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        return np.ascontiguousarray(self.generate(self.row_indices[key[0]]), np.float32)
