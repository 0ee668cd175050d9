"""Searching for the columns whose values identify an entity, such as a customer."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from polymlp.estimators.grouping.measures import (
    MIN_GROUP_COUNT,
    MIN_LEAK,
    MIN_Z_SCORE,
    TargetMetric,
    compute_ranks,
)
from polymlp.types import Array

_MAX_CANDIDATE_COLUMNS = 48
_MAX_COLLISION_RATE = 0.9  # A nearly constant column identifies nothing.
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 20, 1500
_MAX_KEY_COLUMNS = 8
# A single column with fewer levels is an ordinary category, unless it nearly determines the target.
_MIN_IDENTIFIER_LEVELS = 48
_MIN_CLASSIFICATION_CATEGORY_LEAK, _MIN_REGRESSION_CATEGORY_LEAK = 0.85, 0.995
# Lift is how many times more often a key's columns agree than independent columns would.
_MIN_LIFT, _SUFFICIENT_LIFT, _CERTAIN_LIFT = 8, 50, 100
# The fraction of a key's row pairs that agree on another column, corrected for chance.
_MIN_AGREEMENT, _STATIC_AGREEMENT, _EXACT_AGREEMENT = 0.03, 0.7, 0.99
_MAX_UNDERIVED_CORRELATION = 0.95
_MIN_CERTAIN_FRACTION = 0.25  # Of the rows, that repeat an earlier row's entity.
_MIN_EXPECTED_CELL_COUNT = 2  # In the chi-squared test.
_MAX_VERIFIED_KEYS, _MAX_NEIGHBOR_QUERIES = 8, 500
_MIN_NEIGHBOR_MARGIN = MIN_LEAK / 2


class _Key(NamedTuple):
    """Columns whose values may identify entities."""

    column_indices: list[int]
    order: Array
    """The sample's rows, sorted by those columns."""
    is_same: Array
    """Whether each row in `order` has the same values as the next."""
    is_certain: bool
    """Whether other columns are so exactly static that the targets need not be consulted."""


def find_entity_key(
    codes: Array, collision_rates: Array, categorical: Collection[int], metric: TargetMetric
) -> list[int]:
    """Return the indices of the columns that identify the entity with the largest leak, if any.

    Args:
        codes: shape (rows, columns); each value's index among its column's sorted values.
        collision_rates: shape (columns,).
        categorical: the indices of the categorical columns.
        metric: for the targets of these rows.
    """
    candidates = _select_candidate_columns(collision_rates)
    candidate_codes, candidate_rates = codes[:, candidates], collision_rates[candidates]
    leaks = []
    for first_column in range(len(candidates)):
        for key in _iter_keys(candidate_codes, candidate_rates, first_column):
            if leak := _measure_leak(key, metric, _get_leak_threshold(key, metric)):
                leaks.append((leak, key))

    leaks.sort(key=lambda pair: -pair[0])
    for _, key in leaks[:_MAX_VERIFIED_KEYS]:
        indices = candidates[key.column_indices].tolist()
        # A false positive costs little for a categorical column, which is still a feature.
        is_category = len(indices) == 1 and indices[0] in categorical
        if key.is_certain or is_category or _outperforms_nearest_neighbors(key, codes, metric):
            return indices
    return []


def _select_candidate_columns(collision_rates: Array) -> Array:
    candidates = np.flatnonzero((collision_rates > 0) & (collision_rates < _MAX_COLLISION_RATE))
    candidates = candidates[np.argsort(collision_rates[candidates], kind="stable")]
    if len(candidates) <= _MAX_CANDIDATE_COLUMNS:
        return candidates
    # Keep both ends: identifiers have many distinct values, and static columns tend to have few.
    end_count = _MAX_CANDIDATE_COLUMNS // 2
    return np.concat([candidates[:end_count], candidates[-end_count:]])


def _get_leak_threshold(key: _Key, metric: TargetMetric) -> float:
    if len(key.column_indices) > 1 or (~key.is_same).sum() >= _MIN_IDENTIFIER_LEVELS:
        return MIN_LEAK
    if metric.is_classification:
        return _MIN_CLASSIFICATION_CATEGORY_LEAK
    return _MIN_REGRESSION_CATEGORY_LEAK


def _iter_keys(codes: Array, collision_rates: Array, first_column: int) -> Iterator[_Key]:
    """Yield `first_column` by itself, and then with any static columns.

    Columns are added while rows that agree on the key agree on them too. Each removes pairs that
    agreed by chance, so the agreement on a static column approaches 1.
    """
    indices, order = [first_column], np.argsort(codes[:, first_column], kind="stable")
    is_same = np.diff(codes[order, first_column]) == 0
    lift, exact_lift, has_static_column = 1.0, 1.0, False
    while len(indices) < _MAX_KEY_COLUMNS:
        if len(pairs := np.flatnonzero(is_same)) < _MIN_PAIR_COUNT:
            return
        if len(indices) == 1:
            yield _Key(indices, order, is_same, is_certain=False)
        pairs = pairs[:: 1 + len(pairs) // _MAX_PAIR_COUNT]
        is_equal = codes[order[pairs]] == codes[order[pairs + 1]]
        agreement = np.count_nonzero(is_equal, axis=0) / len(pairs)
        excess = (agreement - collision_rates) / (1 - collision_rates)
        standard_error = np.sqrt(collision_rates / (1 - collision_rates) / len(pairs))
        excess[excess <= MIN_Z_SCORE * standard_error] = 0
        excess[indices] = 0
        labels = np.cumulative_sum(~is_same, dtype=np.int16, include_initial=True)
        best = int(excess.argmax())
        if excess[best] < (_MIN_AGREEMENT if lift < _SUFFICIENT_LIFT else _STATIC_AGREEMENT):
            if (dependent := _find_dependent_column(labels, codes, order, indices)) is None:
                break
            best = dependent
        indices = [*indices, best]
        lift *= agreement[best] / collision_rates[best]
        if excess[best] >= _EXACT_AGREEMENT:
            # A derived column, such as a charge computed from a duration, is not new evidence.
            correlation = np.corrcoef(codes[:, first_column], codes[:, best])[0, 1]
            if abs(correlation) <= _MAX_UNDERIVED_CORRELATION:
                exact_lift /= collision_rates[best]
        has_static_column |= excess[best] >= _STATIC_AGREEMENT
        order = order[np.lexsort([codes[order, best], labels])]
        is_same = is_same & (np.diff(codes[order, best]) == 0)
    if lift >= _MIN_LIFT and has_static_column:
        is_certain = exact_lift >= _CERTAIN_LIFT and is_same.mean() >= _MIN_CERTAIN_FRACTION
        yield _Key(indices, order, is_same, is_certain)


def _find_dependent_column(labels: Array, codes: Array, order: Array, key: list[int]) -> int | None:
    """Return the column that a chi-squared test finds least independent of `labels`, if any.

    While groups are large, few of their pairs are of one entity, and this test has more power.
    """
    label_counts = np.bincount(labels)
    best, best_score = None, float(MIN_Z_SCORE)
    for index, level_count in enumerate(codes.max(axis=0) + 1):
        cell_count = len(label_counts) * int(level_count)
        if index in key or cell_count > len(labels):
            continue
        cells = labels.astype(int) * level_count + codes[order, index]
        table = np.bincount(cells, minlength=cell_count).reshape(-1, level_count)
        expected = np.outer(label_counts, table.sum(axis=0)) / len(labels)
        is_testable = expected >= _MIN_EXPECTED_CELL_COUNT
        residuals = np.square(table - expected)[is_testable] / expected[is_testable]
        score = (residuals - 1).sum() / np.sqrt(2 * len(residuals) + 1)
        if score > best_score:
            best, best_score = index, score
    return best


def _outperforms_nearest_neighbors(key: _Key, codes: Array, metric: TargetMetric) -> bool:
    """Return whether a row's group predicts its target better than its nearest neighbor does."""
    points = np.stack([compute_ranks(column) for column in codes[key.order].T], axis=1)
    labels = np.cumulative_sum(~key.is_same, include_initial=True)
    queries = np.flatnonzero(key.is_same)
    queries = queries[:: 1 + len(queries) // _MAX_NEIGHBOR_QUERIES]
    distances = np.square(points).sum(axis=1) - 2 * points[queries] @ points.T
    distances[labels[queries, None] == labels] = np.inf
    neighbors = key.order[distances.argmin(axis=1)]
    within = metric.compute_distances(key.order[queries], key.order[queries + 1])
    between = metric.compute_distances(key.order[queries], neighbors)
    return bool(within.mean() + _MIN_NEIGHBOR_MARGIN < between.mean())


def _measure_leak(key: _Key, metric: TargetMetric, threshold: float) -> float:
    """Return how much closer the targets are within groups than between neighboring groups.

    Neighbors are the baseline, because an ordinary feature makes them similar too. The result is
    summed over the rows, and is 0 if its mean is below `threshold` or could be chance.
    """
    is_same = key.is_same
    distances = metric.compute_distances(key.order[:-1], key.order[1:])
    boundaries = distances[~is_same]
    group_indices = np.cumsum(~is_same)[is_same]
    pair_counts = np.bincount(group_indices, minlength=len(boundaries) + 1)
    is_counted = (pair_counts > 0) & (pair_counts < len(is_same) / MIN_GROUP_COUNT)
    group_count, counted_pairs = is_counted.sum(), pair_counts[is_counted].sum()
    if group_count < MIN_GROUP_COUNT or 2 * counted_pairs < is_same.sum():
        return 0.0
    within_sums = np.bincount(group_indices, distances[is_same], len(pair_counts))
    within = within_sums[is_counted] / pair_counts[is_counted]
    boundaries = np.pad(boundaries, 1, "edge")
    between = (boundaries[:-1] + boundaries[1:])[is_counted] / 2
    gaps = between - within
    standard_error = gaps.std() / np.sqrt(group_count)
    # Among few groups, neighbors can be more alike than random rows by chance.
    min_gap = max(MIN_LEAK, threshold * min(between.mean(), 1), MIN_Z_SCORE * standard_error)
    is_leak = gaps.mean() >= min_gap and within.mean() <= 1 - threshold
    if not (is_leak or key.is_certain):
        return 0.0
    return float(max(gaps.mean(), MIN_LEAK) * counted_pairs)
