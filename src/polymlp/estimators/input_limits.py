"""Clipping and imputing feature values that are far outside the training range."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows
from polymlp.data.validation import is_device_array
from polymlp.estimators.rounding_noise import find_possible_noise_columns
from polymlp.estimators.statistics import Statistics
from polymlp.sparse import is_sparse, replace_arrays
from polymlp.types import Array

_BOUND_MARGIN = 0.25  # Of the inliers' range, so that a clipped outlier stays distinct from them.
_MAX_Z_SCORE = 50.0
# Fewer than training detects: each costs a comparison per cell, and 999 can be an extrapolation.
_SENTINELS = 9999.0, 99999.0, 999999.0, 9999999.0


@dataclass(frozen=True)
class InputLimits:
    """Per-column limits. Each array has shape (columns,)."""

    lower: Array
    """In raw units. Finite only where training had outliers on that side, as is `upper`."""
    upper: Array
    may_be_noise: Array
    """A mask of the columns in which any value beyond `_MAX_Z_SCORE` is imputed."""

    @classmethod
    def from_statistics(
        cls,
        statistics: Statistics,
        inlier_range: tuple[Array, Array] | None,
        previous: InputLimits | None,
        dtype: str,
    ) -> InputLimits:
        """Return limits that clip no inlier: `previous` itself, if it needs no change."""
        may_be_noise = find_possible_noise_columns(statistics, dtype)
        unlimited = np.full(len(may_be_noise), np.inf)
        lower, upper = -unlimited, unlimited
        if inlier_range or (previous and previous.has_bounds):
            old = previous or cls(lower, upper, may_be_noise)
            lowest, highest = inlier_range or (lower, upper)
            margin = _BOUND_MARGIN * statistics.maximum - _BOUND_MARGIN * statistics.minimum
            lower = -_update_upper_bound(-old.lower, -lowest, -statistics.minimum, margin)
            upper = _update_upper_bound(old.upper, highest, statistics.maximum, margin)
        elif previous and np.array_equal(previous.may_be_noise, may_be_noise):
            return previous
        limits = cls(lower, upper, may_be_noise)
        return previous if previous and previous.equals(limits) else limits

    @cached_property
    def has_bounds(self) -> bool:
        return bool(np.isfinite([self.lower, self.upper]).any())

    def impute(self, backend: Backend, X: Array, z_scores: Array) -> Array:
        """Return the dense `z_scores` of `X`, with 0 for distant sentinels and distant noise."""
        if isinstance(z_scores, np.ndarray):
            is_needed = has_distant_value(z_scores)
            return impute_distant_values(X, z_scores, self.may_be_noise) if is_needed else z_scores
        may_be_noise = backend.asarray(self.may_be_noise) if self.may_be_noise.any() else None
        xp = backend.xp if is_device_array(backend, X) else None
        return impute_distant_values(X, z_scores, may_be_noise, xp)

    def impute_entries(self, values: Array, z_scores: Array, column_indices: Array) -> Array:
        """As `impute`, for the stored entries of a sparse matrix."""
        return impute_distant_values(values, z_scores, self.may_be_noise.take(column_indices))

    def equals(self, other: InputLimits) -> bool:
        names = "lower", "upper", "may_be_noise"
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)


def has_distant_value(z_scores: Array) -> bool:
    """Return whether any magnitude in the host array `z_scores` exceeds `_MAX_Z_SCORE`."""
    return bool(max(z_scores.max(initial=0), -z_scores.min(initial=0)) > _MAX_Z_SCORE)


def clip_columns(backend: Backend, X: Array, lower: Array, upper: Array) -> Array:
    """Clip each column. Infinity becomes NaN, so that it is still reported.

    The implicit zeros of a sparse `X` are not clipped.
    """
    if isinstance(X, LazyRows):
        return replace(X, function=partial(clip_columns, backend, lower=lower, upper=upper))
    if is_sparse(X):
        entries = clip_columns(backend, X.data, lower.take(X.indices), upper.take(X.indices))
        return replace_arrays(X, data=entries)
    with np.errstate(over="ignore", invalid="ignore"):
        if is_device_array(backend, X):
            xp = backend.xp
            lower, upper = (xp.astype(backend.asarray(bound), X.dtype) for bound in (lower, upper))
        else:
            xp, dtype = np, np.promote_types(X.dtype, np.float32)
            lower, upper = lower.astype(dtype), upper.astype(dtype)
        return xp.minimum(xp.maximum(X, lower), upper) + 0 * X


def _update_upper_bound(bound: Array, inlier_limit: Array, maximum: Array, margin: Array) -> Array:
    """Set a bound where there is a first outlier, and raise one that the inliers have reached."""
    is_new = np.isinf(bound) & np.isfinite(inlier_limit)
    return np.where(is_new | (maximum > bound), maximum + margin, bound)


@np.errstate(invalid="ignore")
def impute_distant_values(
    X: Array, z_scores: Array, may_be_noise: Array | None, xp: Any = None
) -> Array:
    """Return `z_scores` with 0 for distant sentinels and noise. `xp` casts the mask, if needed."""
    magnitudes = abs(X)
    is_trusted = reduce(operator.and_, (magnitudes != sentinel for sentinel in _SENTINELS))
    if may_be_noise is not None:
        is_trusted = is_trusted & ~may_be_noise
    is_kept = is_trusted | (abs(z_scores) <= _MAX_Z_SCORE)
    # A product, unlike a selection, lets a non-finite value reach the output and be reported.
    return z_scores * (xp.astype(is_kept, z_scores.dtype) if xp else is_kept)
