"""The statistics and thresholds that the searches for related rows share."""

import numpy as np

from polymlp.types import Array

MIN_GROUP_COUNT = 16  # So no duplicate or entity has more than 1/16 of the rows.
MIN_Z_SCORE = 4
MIN_LEAK = 0.1  # The fraction of the target's variance that only the group explains.
_TARGET_BIN_COUNT = 20


def factorize(values: Array) -> Array:
    """Return the index of each of `values` among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def compute_collision_rate(labels: Array) -> float:
    """Return the probability that two different rows have the same label."""
    counts = np.bincount(labels).astype(float)
    return float(counts @ (counts - 1) / (len(labels) * (len(labels) - 1)))


def compute_ranks(values: Array) -> Array:
    """Return ranks from 0 to 1, with ties at their mean."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    distinct_ranks = (counts.cumsum() - counts / 2) / len(values)
    return distinct_ranks[codes]


class TargetMetric:
    """The distance between the targets of two rows, scaled so that its mean over all pairs is 1."""

    def __init__(self, y: Array, is_classification: bool) -> None:
        self.is_classification = is_classification
        if is_classification:
            self._values = self.bins = factorize(y)
            self._mean_distance = 1 - compute_collision_rate(self._values)
        else:
            self._values = compute_ranks(y)
            self.bins = (self._values * _TARGET_BIN_COUNT).astype(int)
            self._mean_distance = 2 * self._values.var()

    def compute_distances(self, rows: Array, other_rows: Array) -> Array:
        """Return the distance for each pair of indices in `rows` and `other_rows`."""
        differences = self._values[rows] - self._values[other_rows]
        distances = differences != 0 if self.is_classification else differences**2
        return distances / max(self._mean_distance, 1e-12)
