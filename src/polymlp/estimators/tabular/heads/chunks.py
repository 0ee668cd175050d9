"""Evaluating a formula with NumPy a chunk of rows at a time, so that its temporaries stay small."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.types import Array

_ROWS_PER_CHUNK = 2048


def compute_in_chunks(formula: Callable[..., Array], row_count: int, *arguments: Any) -> Array:
    """Return `formula(xp, *arguments)`, for arrays or mappings of arrays with `row_count` rows."""
    xp = NumpyBackend.xp
    if row_count <= _ROWS_PER_CHUNK:
        return formula(xp, *arguments)
    results = []
    for start in range(0, row_count, _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        results.append(formula(xp, *(_select_rows(argument, rows) for argument in arguments)))
    return np.concat(results)


def _select_rows(argument: Any, rows: slice) -> Any:
    if isinstance(argument, Mapping):
        return {name: array[rows] for name, array in argument.items()}
    return argument[rows]
