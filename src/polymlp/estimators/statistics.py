"""Weighted column statistics that do not overflow and can be merged across batches."""

from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.data.validation import iter_row_chunks
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.sparse import is_sparse
from polymlp.types import Array


@dataclass(frozen=True)
class Statistics:
    """The statistics of a matrix. Each array is float64 with shape (columns,), on the host."""

    row_count: int
    total_weight: float
    mean: Array
    std: Array
    nonzero_fraction: Array
    """The fraction of `total_weight` on nonzero entries."""
    minimum: Array
    maximum: Array

    def merge(self, other: Statistics) -> Statistics:
        """Return the statistics of the rows of both operands."""
        total_weight = self.total_weight + other.total_weight
        fraction = self.total_weight / total_weight
        other_fraction = other.total_weight / total_weight
        mean_difference = other.mean - self.mean
        # hypot avoids squares, which could overflow.
        within_std = np.hypot(fraction**0.5 * self.std, other_fraction**0.5 * other.std)
        between_std = (fraction * other_fraction) ** 0.5 * mean_difference
        nonzero_difference = other.nonzero_fraction - self.nonzero_fraction
        return Statistics(
            self.row_count + other.row_count,
            total_weight,
            self.mean + other_fraction * mean_difference,
            np.hypot(within_std, between_std),
            self.nonzero_fraction + other_fraction * nonzero_difference,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
        )


def compute_statistics(backend: Backend, X: Array, weights: Array | None = None) -> Statistics:
    """Return the statistics of the dense, CSR, lazy or device matrix `X`.

    `weights` is a positive host array with shape (rows,).
    """
    if is_sparse(X):
        return _compute_sparse_statistics(X, np.ones(X.shape[0]) if weights is None else weights)

    def compute_chunk_statistics(start: int, chunk: Array) -> Statistics:
        chunk_weights = None if weights is None else weights[start : start + chunk.shape[0]]
        return _compute_dense_statistics(backend, chunk, chunk_weights)

    return reduce(Statistics.merge, starmap(compute_chunk_statistics, iter_row_chunks(X)))


def _compute_dense_statistics(backend: Backend, X: Array, weights: Array | None) -> Statistics:
    row_count, is_on_host = X.shape[0], isinstance(X, np.ndarray)
    xp = NumpyBackend.xp if is_on_host else backend.xp
    total_weight = row_count if weights is None else weights.sum()
    row_fractions: Any = None
    if weights is not None:
        row_fractions = (weights / total_weight)[:, None]
        if not is_on_host:
            row_fractions = xp.astype(backend.asarray(row_fractions), X.dtype)

    def compute_mean(values: Array) -> Array:
        if row_fractions is None:
            return xp.sum(values, axis=0) / row_count
        return xp.sum(values * row_fractions, axis=0)

    # Deviations are measured from the first row, in units of the largest one. A constant column
    # is then exactly zero, a large offset costs no precision, and nothing overflows.
    origin = X[0, :]
    minimum, maximum = xp.min(X, axis=0), xp.max(X, axis=0)
    unit = xp.maximum(maximum - origin, origin - minimum)
    deviations = X - origin
    deviations /= xp.where(unit > 0, unit, 1.0)
    mean = compute_mean(deviations)
    deviations -= mean
    deviations *= deviations
    variance = compute_mean(deviations)
    nonzero_fraction = compute_mean(xp.astype(X != 0, X.dtype))

    # Stacked, so that there is one transfer from the device.
    results = xp.stack([origin, unit, mean, variance, nonzero_fraction, minimum, maximum])
    results = results if is_on_host else backend.to_numpy(results)
    origin, unit, mean, variance, nonzero_fraction, minimum, maximum = results.astype(np.float64)
    mean, std = origin + unit * mean, unit * np.sqrt(variance)
    return Statistics(row_count, float(total_weight), mean, std, nonzero_fraction, minimum, maximum)


def _compute_sparse_statistics(X: Any, weights: Array) -> Statistics:
    row_count, column_count = X.shape
    total_weight, is_nonzero = float(weights.sum()), X.data != 0

    def sum_by_column(entries: Array) -> Array:
        return np.bincount(X.indices, entries, column_count)

    has_no_zeros = sum_by_column(is_nonzero) == row_count
    minimum, maximum = np.where(has_no_zeros, np.inf, 0), np.where(has_no_zeros, -np.inf, 0)
    np.minimum.at(minimum, X.indices, X.data.astype(np.float64, copy=False))
    np.maximum.at(maximum, X.indices, X.data.astype(np.float64, copy=False))

    # Values are measured in units of the largest magnitude, so that squares cannot overflow.
    unit = np.maximum(np.maximum(-minimum, maximum), np.finfo(np.float64).tiny)
    values = X.data / unit[X.indices]
    entry_fractions = np.repeat(weights / total_weight, np.diff(X.indptr)) * is_nonzero
    nonzero_fraction = sum_by_column(entry_fractions)
    zero_fraction = np.where(has_no_zeros, 0, np.maximum(1 - nonzero_fraction, 0))
    mean = sum_by_column(entry_fractions * values)
    variance = sum_by_column(entry_fractions * (values - mean[X.indices]) ** 2)
    variance = variance + zero_fraction * mean**2
    # In a constant column, the only variance is the rounding error of the mean.
    rounding_variance = (row_count * np.finfo(np.float64).eps) ** 2
    variance[has_no_zeros & (variance < rounding_variance)] = 0
    mean, std = unit * mean, unit * np.sqrt(variance)
    return Statistics(row_count, total_weight, mean, std, nonzero_fraction, minimum, maximum)
