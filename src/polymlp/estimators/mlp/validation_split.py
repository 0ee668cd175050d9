"""The MLP estimators' split for early stopping, which keeps related rows on one side."""

import numpy as np

from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows
from polymlp.data.validation import iter_row_chunks
from polymlp.estimators.column_sampling import iter_columns
from polymlp.estimators.grouping.detection import find_row_groups
from polymlp.estimators.grouping.splitting import RandomGenerator, select_validation_rows
from polymlp.estimators.validation import ValidatedData, to_host
from polymlp.sparse import is_sparse
from polymlp.types import Array

_MAX_SEARCHED_COLUMNS = 32


def split_validation(
    backend: Backend,
    data: ValidatedData,
    classes: Array | None,
    fraction: float,
    rng: RandomGenerator,
) -> tuple[ValidatedData, ValidatedData]:
    """Return training and validation rows, stratified by the class codes `classes`, if given."""
    is_classification = classes is not None
    targets = classes if is_classification else data.y[:, 0].astype(float)
    groups = find_row_groups(_read_columns(backend, data.X), targets, is_classification).related
    is_validation = select_validation_rows(len(data.y), classes, groups, fraction, rng)
    training = data.take_rows(backend, np.flatnonzero(~is_validation))
    validation = data.take_rows(backend, np.flatnonzero(is_validation))
    return training, validation


def _read_columns(backend: Backend, X: Array) -> list[Array]:
    """Return the columns to search, and for a wider `X` a checksum that finds duplicates."""
    width = X.shape[1]
    column_count = min(width, _MAX_SEARCHED_COLUMNS)
    indices = np.linspace(0, width - 1, column_count).astype(int)
    if is_sparse(X):
        entry_counts = np.bincount(X.indices, minlength=width)
        indices = np.argsort(-entry_counts, kind="stable")[:column_count]
        columns = [X[:, [index]].toarray()[:, 0] for index in indices]
    elif isinstance(X, LazyRows) and X.row_indices is None:
        columns = [X.array[:, index] for index in indices]  # Views, since X may not fit in memory.
    else:
        columns = list(iter_columns(backend, X, indices))
    return [_compute_checksums(backend, X), *columns] if width > column_count else columns


def _compute_checksums(backend: Backend, X: Array) -> Array:
    factors = np.random.default_rng(0).uniform(1, 2, X.shape[1]) / (2 * X.shape[1])
    if is_sparse(X):
        return X @ factors
    chunks = (to_host(backend, chunk) for _, chunk in iter_row_chunks(X))
    # Not a matrix product, which can round equal rows differently.
    return np.concat([(chunk * factors).sum(axis=1) for chunk in chunks])
