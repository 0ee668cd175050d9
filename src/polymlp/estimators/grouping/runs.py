"""Detecting runs: adjacent rows that are far more alike than other rows with a similar target."""

from collections.abc import Sequence

import numpy as np

from polymlp.estimators.grouping.measures import MIN_LEAK, MIN_Z_SCORE, TargetMetric, compute_ranks
from polymlp.estimators.grouping.splitting import shuffle_within_strata
from polymlp.types import Array

_BLOCK_COUNT = 40
_MIN_BLOCK_ROWS = 2
_MIN_AUTOCORRELATION = 0.5
_MIN_SMOOTH_COLUMNS = 2
# A cut is clear if its jump exceeds this fraction of a high quantile of the cuts' jumps.
_MIN_CLEAR_JUMP_FRACTION, _REFERENCE_JUMP_QUANTILE = 1 / 3, 0.9
_MIN_CLEAR_BLOCK_COUNT = 5  # So no block between clear cuts has more than 1/5 of the rows.


def find_runs(
    columns: Sequence[Array], metric: TargetMetric, rng: np.random.Generator
) -> Array | None:
    """Return a grouping into blocks of adjacent rows, or None if the row order has no meaning."""
    row_count = len(columns[0])
    if row_count < _MIN_BLOCK_ROWS * _BLOCK_COUNT:
        return None
    distances = metric.compute_distances(np.arange(row_count - 1), np.arange(1, row_count))
    min_similarity = max(MIN_LEAK, MIN_Z_SCORE * distances.std() / row_count**0.5)
    if 1 - distances.mean() < min_similarity:
        return None
    # Sorting by the target also makes adjacent rows alike, so compare within its bins.
    jumps = _compute_jumps(columns, shuffle_within_strata(metric.bins, rng))
    if jumps is None:
        return None
    return np.searchsorted(_select_cuts(jumps), np.arange(row_count)).astype(np.int32)


def _compute_jumps(columns: Sequence[Array], baseline_order: Array) -> Array | None:
    """Return how much the autocorrelated columns change after each row, if there are enough."""
    jumps, smooth_column_count = np.zeros(len(baseline_order) - 1), 0
    for column in columns:
        ranks = compute_ranks(column)
        steps = np.diff(ranks)
        baseline = np.square(np.diff(ranks[baseline_order])).mean()
        if np.square(steps).mean() < (1 - _MIN_AUTOCORRELATION) * baseline:
            jumps += np.square(steps) / baseline
            smooth_column_count += steps.min() < 0 < steps.max()  # A sort key is not evidence.
    return jumps if smooth_column_count >= _MIN_SMOOTH_COLUMNS else None


def _select_cuts(jumps: Array) -> Array:
    """Return the last row of each block: the largest jump in each of `_BLOCK_COUNT` windows."""
    row_count = len(jumps) + 1
    window_edges = np.linspace(0, len(jumps), _BLOCK_COUNT + 1).astype(int)
    windows = np.split(jumps, window_edges[1:-1])
    cuts = window_edges[:-1] + [window.argmax() for window in windows]
    # If entities are longer than a window, some windows have no boundary to cut at.
    reference_jump = np.quantile(jumps[cuts], _REFERENCE_JUMP_QUANTILE)
    clear_cuts = cuts[jumps[cuts] > _MIN_CLEAR_JUMP_FRACTION * reference_jump]
    max_block_rows = np.diff([0, *clear_cuts, row_count]).max()
    return clear_cuts if max_block_rows <= row_count / _MIN_CLEAR_BLOCK_COUNT else cuts
