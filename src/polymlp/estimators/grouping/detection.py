"""Grouping a table's rows by duplicates, entities and runs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from polymlp.estimators.grouping.entities import find_entity_key
from polymlp.estimators.grouping.measures import (
    MIN_GROUP_COUNT,
    TargetMetric,
    compute_collision_rate,
    factorize,
)
from polymlp.estimators.grouping.runs import find_runs
from polymlp.types import Array

_SAMPLE_ROWS = 10_000  # For the entity search. Their codes fit int16, which sorts fast.
_MIN_ROWS = 2 * MIN_GROUP_COUNT
_MIN_DUPLICATE_LIFT = 2  # The collision rate of whole rows, relative to independent columns.
_MAX_MERGED_GROUP_FRACTION = 1 / 8  # Of the rows.
_MAX_GROUPS_PER_ROW = 1 / 2  # A grouping with more groups leaves most rows unrelated.
_MAX_ENTITIES_PER_ROW = 0.8  # With more, too few rows repeat an entity to validate on.


class RowGroups(NamedTuple):
    """Groupings with shape (rows,). None means that every row is its own group."""

    related: Array | None
    duplicates: Array | None
    entity_key: Sequence[int] = ()
    """The indices of the columns that together identify an entity, if there are any."""
    has_repeated_entities: bool = False
    """Whether many rows repeat an entity, in an order that has no meaning."""


def find_row_groups(
    columns: Sequence[Array], y: Array, is_classification: bool, categorical: Collection[int] = ()
) -> RowGroups:
    """Group the rows of a table. The result does not depend on any seed.

    Args:
        columns: numeric arrays, each with shape (rows,).
        y: shape (rows,); numbers or class codes.
        is_classification: whether `y` holds class codes.
        categorical: the indices of the `columns` that hold category codes.
    """
    if len(y) < _MIN_ROWS or not columns:
        return RowGroups(None, None)
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(y))[:_SAMPLE_ROWS]
    codes = np.stack([factorize(column[rows]) for column in columns], axis=1, dtype=np.int16)
    collision_rates = np.array([compute_collision_rate(column_codes) for column_codes in codes.T])

    duplicates = _find_duplicates(columns, y, float(collision_rates.prod()))
    related, entity_count = duplicates, len(y)
    sample_metric = TargetMetric(y[rows], is_classification)
    if key := find_entity_key(codes, collision_rates, categorical, sample_metric):
        entities = _split_large_groups(_label_equal_rows([columns[index] for index in key]))
        related, entity_count = _merge_groupings(related, entities), int(entities.max()) + 1
    runs = find_runs(columns, TargetMetric(y, is_classification), rng)
    has_repeated_entities = runs is None and entity_count <= _MAX_ENTITIES_PER_ROW * len(y)
    return RowGroups(_merge_groupings(related, runs), duplicates, key, has_repeated_entities)


def _find_duplicates(columns: Sequence[Array], y: Array, expected_rate: float) -> Array | None:
    """Return None if rows repeat only by chance, as with a few discrete columns."""
    labels = _split_large_groups(_label_equal_rows([y, *columns]))
    return labels if compute_collision_rate(labels) > _MIN_DUPLICATE_LIFT * expected_rate else None


def _label_equal_rows(columns: Sequence[Array]) -> Array:
    labels = np.zeros(len(columns[0]), np.int64)
    rows = np.arange(len(labels))  # Those that equal another row in the columns so far.
    for column in columns:
        subgroups = factorize(labels[rows] * len(labels) + factorize(column[rows]))
        is_repeated = np.bincount(subgroups)[subgroups] > 1
        labels[rows] = np.where(is_repeated, subgroups, -1 - rows)
        rows = rows[is_repeated]
    return factorize(labels)


def _split_large_groups(labels: Array) -> Array:
    """Ungroup the rows that share a very common value, such as a missing one."""
    is_large = np.bincount(labels)[labels] > len(labels) / MIN_GROUP_COUNT
    unique_labels = -1 - np.arange(len(labels))
    return factorize(np.where(is_large, unique_labels, labels))


def _merge_groupings(first: Array | None, second: Array | None) -> Array | None:
    """Join groups that share a row, unless that would connect much of the table."""
    if first is None or second is None:
        return second if first is None else first
    # A bipartite graph of the groups, with one edge per row.
    row_count = len(first)
    edges = coo_array((np.ones(row_count), (first, row_count + second)), (2 * row_count,) * 2)
    _, components = connected_components(edges, directed=False)
    merged = factorize(components[first])
    largest_group = max(int(np.bincount(labels).max()) for labels in (first, second))
    if np.bincount(merged).max() <= max(largest_group, _MAX_MERGED_GROUP_FRACTION * row_count):
        return merged
    return first if first.max() < _MAX_GROUPS_PER_ROW * row_count else second
