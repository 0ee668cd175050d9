"""Detecting outliers: a few values, such as 999999, that a wide gap separates from their column.

A heavy tail has no such gap, and a cluster of many distinct values is real data.
"""

from typing import Any, NamedTuple

import numpy as np

from polymlp.backend import Backend
from polymlp.estimators.column_sampling import iter_columns, sample_rows
from polymlp.estimators.statistics import Statistics, compute_statistics
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.sparse import is_sparse
from polymlp.types import Array

_HOST = NumpyBackend()
_MIN_VALUE_COUNT = 8  # Fewer nonzero values do not establish a range.
_MAX_DISTINCT_OUTLIERS = 5
_VALUES_PER_OUTLIER = 20  # At least, in a small column.
_Z_SCORE_SAFETY_FACTOR = 0.8
_SAMPLE_ROWS_PER_TRIMMED_ROW = 25  # On each side: twice the largest fraction of outliers.


class OutlierCriteria(NamedTuple):
    """Gaps are multiples of the range of the other values. A sentinel is a code such as -9999."""

    sentinels: Array
    """The magnitudes of the sentinels, sorted."""
    min_sentinel_gap: float
    max_sentinel_fraction: float
    min_gap: float
    max_fraction: float


def _make_sentinels(min_digit_count: int) -> Array:
    """Return 999, 999.9, 999.99, 9999 and so on, sorted, as float64 and float32 store them."""
    powers = 10.0 ** np.arange(min_digit_count, 10)
    sentinels = np.subtract.outer(powers, [1, 0.1, 0.01]).round(2)
    return np.setdiff1d([sentinels, sentinels.astype(np.float32)], powers)


FEATURE_CRITERIA = OutlierCriteria(
    sentinels=np.union1d(_make_sentinels(2), [1e6, 1e7, 1e8, 1e9, 2**31 - 1, 2**31, 2**32 - 1]),
    min_sentinel_gap=5,
    max_sentinel_fraction=0.5,
    min_gap=20,
    max_fraction=0.02,
)
# Stricter, because a target outlier loses its row, whereas a feature outlier is only clipped.
TARGET_CRITERIA = OutlierCriteria(
    sentinels=_make_sentinels(3),
    min_sentinel_gap=20,
    max_sentinel_fraction=0.2,
    min_gap=100,
    max_fraction=0,
)


def find_inlier_range(
    backend: Backend,
    X: Array,
    statistics: Statistics,
    earlier: Statistics | None,
    criteria: OutlierCriteria,
) -> tuple[Array, Array] | None:
    """Return each column's lowest and highest inlier, or None if `X` has no outlier.

    A side of a column that has no outlier gets an infinite limit.

    Args:
        X: shape (rows, columns).
        statistics: the unweighted statistics of `X`.
        earlier: those of earlier batches, whose range counts as inliers.
    """
    combined = earlier.merge(statistics) if earlier else statistics
    candidates = _select_candidate_columns(backend, X, statistics, combined, criteria)
    if not candidates.size:
        return None
    lower, upper = np.full(X.shape[1], -np.inf), np.full(X.shape[1], np.inf)
    for index, values in zip(candidates, iter_columns(backend, X, candidates)):
        known_inliers = [0.0] if np.count_nonzero(values) < X.shape[0] else []
        earlier_count = 0
        if earlier:
            known_inliers += [earlier.minimum[index], earlier.maximum[index]]
            earlier_count = round(earlier.row_count * earlier.nonzero_fraction[index])
        limits = _find_column_limits(values[values != 0], known_inliers, earlier_count, criteria)
        lower[index], upper[index] = limits
    return (lower, upper) if np.isfinite(np.concat([lower, upper])).any() else None


def find_target_outliers(
    y: Array, earlier: Statistics | None = None, criteria: OutlierCriteria = TARGET_CRITERIA
) -> Array:
    """Return a mask with the shape of `y`, (rows, targets). `earlier` is of earlier batches."""
    statistics = compute_statistics(_HOST, y)
    inlier_range = find_inlier_range(_HOST, y, statistics, earlier, criteria)
    if inlier_range is None:
        return np.zeros(y.shape, bool)
    return (y < inlier_range[0]) | (y > inlier_range[1])


def _is_sentinel(values: Array, criteria: OutlierCriteria) -> Array:
    magnitudes = np.abs(values)
    nearest = criteria.sentinels.take(criteria.sentinels.searchsorted(magnitudes), mode="clip")
    return nearest == magnitudes


def _get_max_outlier_count(value_count: Any, criteria: OutlierCriteria) -> Any:
    """For outliers that are not sentinels: 1 of 20 values, and at least 5 from 100 on."""
    base_count = np.clip(value_count // _VALUES_PER_OUTLIER, 1, _MAX_DISTINCT_OUTLIERS)
    return np.maximum(base_count, np.floor(criteria.max_fraction * value_count))


@np.errstate(all="ignore")
def _select_candidate_columns(
    backend: Backend, X: Array, latest: Statistics, combined: Statistics, criteria: OutlierCriteria
) -> Array:
    """Rule out most columns from their statistics, which is much faster than sorting them."""
    extremes = np.array([latest.minimum, latest.maximum])
    value_count = np.round(combined.row_count * combined.nonzero_fraction)
    has_range = (value_count >= _MIN_VALUE_COUNT) & (combined.std > 0)
    has_sentinel = has_range & _is_sentinel(extremes, criteria).any(axis=0)
    if X.shape[0] < _MIN_VALUE_COUNT:
        return np.flatnonzero(has_sentinel)

    # Outliers that are a fraction p of the values lie about sqrt(1 / p) deviations out, or more.
    max_count = _get_max_outlier_count(value_count, criteria)
    max_deviation = np.abs(extremes - combined.mean).max(axis=0)
    z_score = max_deviation / combined.std * np.sqrt(combined.nonzero_fraction)
    min_z_score = _Z_SCORE_SAFETY_FACTOR * np.sqrt(value_count / max_count - 1)
    may_have_gap = has_range & (z_score > min_z_score)
    if may_have_gap.any():
        max_inlier_range = (combined.maximum - combined.minimum) / criteria.min_gap
        if is_sparse(X):
            # Where 0 is an inlier, no inlier's magnitude exceeds their range.
            is_distant = np.abs(X.data) > max_inlier_range.take(X.indices)
            distant_count = np.bincount(X.indices, is_distant, X.shape[1])
            has_no_zeros = np.bincount(X.indices, X.data != 0, X.shape[1]) == X.shape[0]
            may_have_gap &= has_no_zeros | (distant_count <= max_count)
        else:
            indices = np.flatnonzero(may_have_gap)
            central_range = _compute_central_range(sample_rows(backend, X, indices))
            may_have_gap[indices] = central_range < max_inlier_range[indices]
    return np.flatnonzero(has_sentinel | may_have_gap)


def _compute_central_range(sample: Array) -> Array:
    """Return a lower bound of each column's inlier range, by trimming both tails."""
    row_count = len(sample)
    min_trim_count = min(_MAX_DISTINCT_OUTLIERS, row_count // 4)
    trim_count = max(min_trim_count, row_count // _SAMPLE_ROWS_PER_TRIMMED_ROW)
    sample = np.sort(sample, axis=0)
    return sample[-1 - trim_count] - sample[trim_count]


@np.errstate(over="ignore")
def _find_column_limits(
    values: Array, known_inliers: list[float], earlier_count: int, criteria: OutlierCriteria
) -> tuple[float, float]:
    """Split the sorted `values` into tails and inliers, with the largest tails that are valid."""
    distinct, counts = np.unique(values, return_counts=True)
    size = len(distinct)
    tail_sizes = np.arange(min(_MAX_DISTINCT_OUTLIERS, size) + 1)
    # Split i keeps distinct[starts[i]:stops[i]].
    starts, upper_sizes = np.nonzero(np.add.outer(tail_sizes, tail_sizes) <= tail_sizes[-1])
    stops = size - upper_sizes
    is_empty = starts == stops
    lowest = np.where(is_empty, np.inf, distinct.take(starts, mode="clip"))
    highest = np.where(is_empty, -np.inf, distinct.take(stops - 1, mode="clip"))
    lowest = np.minimum(lowest, min(known_inliers, default=np.inf))
    highest = np.maximum(highest, max(known_inliers, default=-np.inf))
    inlier_range = np.where(highest > lowest, highest - lowest, np.nan)

    # From here on, an array has a row per split and a column per value that may be in a tail.
    indices = np.union1d(tail_sizes[:-1], size - 1 - tail_sizes[:-1])
    tail_values, tail_counts = distinct[indices], counts[indices]
    is_outlier = (indices < starts[:, None]) | (indices >= stops[:, None])
    distances = np.maximum(lowest[:, None] - tail_values, tail_values - highest[:, None])
    gaps = distances / inlier_range[:, None]
    # The heavier the tail of the inliers, the wider a gap that chance can produce.
    quartile_range = distinct[3 * (size - 1) // 4] - distinct[(size - 1) // 4] if size else 0
    tail_weight = (inlier_range / (quartile_range or np.inf)) ** 2
    min_gap = np.maximum(criteria.min_gap, tail_weight)[:, None]
    is_sentinel = _is_sentinel(tail_values, criteria)
    is_isolated = gaps > np.where(is_sentinel, criteria.min_sentinel_gap, min_gap)

    sentinel_count = (is_outlier & is_sentinel) @ tail_counts
    other_count = (is_outlier & ~is_sentinel) @ tail_counts
    value_count = earlier_count + len(values)
    # Other values are compared within their own batch, since a shift of a whole batch is drift.
    has_evidence = len(values) >= _MIN_VALUE_COUNT
    is_valid = (is_isolated | ~is_outlier).all(axis=1)
    is_valid &= sentinel_count < criteria.max_sentinel_fraction * value_count
    is_valid &= other_count <= has_evidence * _get_max_outlier_count(len(values), criteria)
    best = np.argmax(is_valid * is_outlier.sum(axis=1))
    outliers = tail_values[is_outlier[best]]
    return (
        lowest[best] if (outliers < lowest[best]).any() else -np.inf,
        highest[best] if (outliers > highest[best]).any() else np.inf,
    )
