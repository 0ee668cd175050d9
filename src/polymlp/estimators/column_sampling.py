"""Copying parts of a dense, sparse, lazy or device matrix to the host, in float64."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from polymlp.backend import Backend
from polymlp.data.validation import iter_row_chunks
from polymlp.sparse import is_sparse
from polymlp.types import Array

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 64, 1024
_ROWS_PER_SAMPLED_ROW = 64
_MAX_COPIED_CELLS = 2**22


def sample_rows(backend: Backend, X: Array, column_indices: Array) -> Array:
    """Return evenly spaced rows of the columns `column_indices`."""
    sample_size = min(max(X.shape[0] // _ROWS_PER_SAMPLED_ROW, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    step = max(1, X.shape[0] // sample_size)
    if is_sparse(X):
        return X[::step][:, column_indices].toarray().astype(np.float64)
    return _copy_columns(backend, X[::step, ...], column_indices)


def iter_columns(backend: Backend, X: Array, column_indices: Array) -> Iterator[Array]:
    """Yield each column's values. Those of a sparse column omit its implicit zeros."""
    if is_sparse(X):
        columns = X[:, column_indices].tocsc().astype(np.float64)
        yield from (columns.data[start:stop] for start, stop in pairwise(columns.indptr))
        return
    # Several columns per pass, because each pass reads all of a memory-mapped file.
    group_size = max(1, _MAX_COPIED_CELLS // X.shape[0])
    for start in range(0, len(column_indices), group_size):
        group = column_indices[start : start + group_size]
        chunks = [_copy_columns(backend, chunk, group) for _, chunk in iter_row_chunks(X)]
        yield from np.concat(chunks).T


def _copy_columns(backend: Backend, X: Array, column_indices: Array) -> Array:
    if isinstance(X, np.ndarray):
        return X[:, column_indices].astype(np.float64, copy=False)
    columns = backend.xp.take(X, backend.asarray(column_indices, "int32"), axis=1)
    return backend.to_numpy(columns).astype(np.float64, copy=False)
