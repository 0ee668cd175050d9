"""The affine transform that standardizes the columns of a matrix."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from polymlp.backend import Backend
from polymlp.data.lazy import LazyRows
from polymlp.data.validation import is_device_array
from polymlp.estimators.input_limits import InputLimits, clip_columns, has_distant_value
from polymlp.estimators.statistics import Statistics, compute_statistics
from polymlp.sparse import is_sparse, replace_arrays, subtract_offset
from polymlp.types import Array

_MIN_CENTERED_NONZERO_FRACTION = 0.25  # A sparser column keeps its zeros.
_MAX_IGNORED_DRIFT = 0.25  # In units of the scale.
_MAX_IN_RANGE_DEVIATION = 5  # From the offset, in units of the scale.
_MIN_RANGE_CHECK_ROWS = 16  # Fewer rows do not show a column's typical value.
_RANGE_CHECK_SAMPLE_BYTES = 2**24
_MIN_FLOAT32_SCALE, _MAX_FLOAT32_SCALE = 1e-30, 1e30
_MAX_FLOAT32_OFFSET = 1e4  # In units of the scale.


def standardize(x: Array, offset: Array, scale: Array) -> Array:
    """Return the z-scores of `x`. The arrays can be those of any library, or tracers."""
    return (x - offset) / scale


def unstandardize(z_scores: Array, offset: Array, scale: Array) -> Array:
    """The inverse of `standardize`."""
    return z_scores * scale + offset


@dataclass(frozen=True)
class Scaling:
    """(x − offset) / scale, each with shape (columns,). An infinite scale masks a column."""

    offset: Array
    scale: Array
    limits: InputLimits | None = None
    """None for targets, and for inputs in format 1 files."""

    @classmethod
    def make_identity(cls, column_count: int) -> Scaling:
        return cls(np.zeros(column_count), np.ones(column_count))

    @classmethod
    def from_feature_statistics(
        cls, statistics: Statistics, dtype: str, is_noise: Array
    ) -> Scaling:
        """Scale to mean 0 and variance 1, and mask constant columns and those in `is_noise`.

        A mostly zero column instead gets nonzero values of about 1. Its variance would make them
        huge, and centering it would fill a sparse matrix.
        """
        is_mostly_zero = statistics.nonzero_fraction < _MIN_CENTERED_NONZERO_FRACTION
        rms = np.hypot(statistics.mean, statistics.std)
        nonzero_rms = rms / np.sqrt(np.maximum(statistics.nonzero_fraction, 1e-300))
        scale = np.where(is_mostly_zero, nonzero_rms, statistics.std)
        is_used = _find_varying_columns(statistics, dtype) & ~is_noise
        offset = np.where(is_mostly_zero, 0, statistics.mean)
        # An offset that `dtype` represents exactly gives the same result in both precisions.
        return cls(offset.astype(dtype).astype(np.float64), np.where(is_used, scale, np.inf))

    @classmethod
    def from_target_statistics(cls, statistics: Statistics, is_centered: bool) -> Scaling:
        """Scale to mean 0 and variance 1 if `is_centered`, and otherwise to mean 1."""
        magnitude = np.where(statistics.mean != 0, np.abs(statistics.mean), 1)
        if not is_centered:
            return cls(np.zeros_like(magnitude), magnitude)
        is_varying = _find_varying_columns(statistics, "float64")
        return cls(statistics.mean, np.where(is_varying, statistics.std, np.minimum(magnitude, 1)))

    def contains(self, X: Array) -> bool:
        """Return whether `X` is a host matrix with every value in this scaling's range."""
        if is_sparse(X):
            X = subtract_offset(X, self.offset, self._centered_columns)
            return bool((np.abs(X.data) <= self._max_deviation.take(X.indices)).all())
        if type(X) is not np.ndarray:
            return False
        return bool((np.abs(X - self.offset) <= self._max_deviation).all())

    @cached_property
    def fits_float32(self) -> bool:
        """Whether float32 resolves raw values to a thousandth of the scale."""
        is_in_range = (self.scale > _MIN_FLOAT32_SCALE) & (self.scale < _MAX_FLOAT32_SCALE)
        has_small_offset = np.abs(self.offset) / _MAX_FLOAT32_OFFSET < self.scale
        return bool((is_in_range & has_small_offset).all())

    @cached_property
    def has_subnormal_scale(self) -> bool:
        """Whether raw values may be subnormal, which compiled code flushes to 0."""
        return bool((self.scale < _MIN_FLOAT32_SCALE).any())

    @cached_property
    def _centered_columns(self) -> Array:
        return np.flatnonzero(self.offset)

    @cached_property
    def _centered_bounds(self) -> tuple[Array, Array]:
        assert self.limits
        return self.limits.lower - self.offset, self.limits.upper - self.offset

    @cached_property
    def _max_deviation(self) -> Array:
        return np.where(np.isinf(self.scale), 0, _MAX_IN_RANGE_DEVIATION * self.scale)

    def update_if_drifted(self, new: Scaling) -> Scaling:
        """Take from `new` the columns that differ substantially. Return `self` if none does."""
        with np.errstate(invalid="ignore"):
            drift = np.maximum(abs(self.scale - new.scale), abs(self.offset - new.offset))
            return self._replace_columns(drift > _MAX_IGNORED_DRIFT * new.scale, new)

    def update_out_of_range(self, backend: Backend, X: Array, dtype: str, new: Scaling) -> Scaling:
        """Take from `new` the masked columns, and those where most of `X` is out of range.

        A few outliers change nothing. Return `self` if no column changes.
        """
        is_stale = np.isinf(self.scale)
        if isinstance(X, LazyRows):
            step = min(X.nbytes // _RANGE_CHECK_SAMPLE_BYTES, X.shape[0] // _MIN_RANGE_CHECK_ROWS)
            X = X[:: max(1, step), ...]
        if X.shape[0] >= _MIN_RANGE_CHECK_ROWS:
            is_outside = abs(self.transform(backend, X, dtype)) > _MAX_IN_RANGE_DEVIATION
            if is_device_array(backend, is_outside):
                indicators = backend.xp.astype(is_outside, X.dtype)
            else:
                indicators = is_outside.astype(X.dtype)
            outside_fraction = compute_statistics(backend, indicators).nonzero_fraction
            nonzero_fraction = compute_statistics(backend, X).nonzero_fraction
            has_evidence = outside_fraction * X.shape[0] >= _MIN_RANGE_CHECK_ROWS / 2
            is_stale |= has_evidence & (outside_fraction > nonzero_fraction / 2)
        return self._replace_columns(is_stale & np.isfinite(new.scale), new)

    def _replace_columns(self, is_replaced: Array, new: Scaling) -> Scaling:
        if not is_replaced.any():
            return self
        offset = np.where(is_replaced, new.offset, self.offset)
        scale = np.where(is_replaced, new.scale, self.scale)
        return Scaling(offset, scale, self.limits)

    def transform(self, backend: Backend, X: Array, dtype: str) -> Array:
        """Return a standardized copy of `X`; if dense, in the wider of its dtype and `dtype`."""
        if isinstance(X, LazyRows):
            return replace(X, function=partial(self.transform, backend, dtype=dtype))
        if is_sparse(X):
            return self._transform_sparse(backend, X, dtype)
        if self.limits and self.limits.has_bounds:
            X = clip_columns(backend, X, self.limits.lower, self.limits.upper)
        with np.errstate(over="ignore", invalid="ignore"):  # The network reports non-finite values.
            if isinstance(X, np.ndarray):
                result_dtype = np.promote_types(X.dtype, dtype)
                z_scores = np.subtract(X, self.offset.astype(result_dtype), order="C")
                z_scores /= self.scale.astype(result_dtype)
            else:
                z_scores = standardize(X, *self._convert_arrays(backend, dtype))
        return self.limits.impute(backend, X, z_scores) if self.limits else z_scores

    def inverse_transform(self, backend: Backend, y: Array, dtype: str) -> Array:
        """Return the dense standardized `y` in raw units."""
        if isinstance(y, np.ndarray):
            return unstandardize(y, self.offset.astype(dtype), self.scale.astype(dtype))
        return unstandardize(y, *self._convert_arrays(backend, dtype))

    def _convert_arrays(self, backend: Backend, dtype: str) -> tuple[Array, Array]:
        return backend.asarray(self.offset, dtype), backend.asarray(self.scale, dtype)

    def _transform_sparse(self, backend: Backend, X: Any, dtype: str) -> Any:
        limits = self.limits
        X = subtract_offset(X, self.offset, self._centered_columns)
        # After the shift, since a centered column's implicit zeros may be out of bounds too.
        if limits and limits.has_bounds:
            X = clip_columns(backend, X, *self._centered_bounds)
        z_scores = X.data / self.scale.take(X.indices)
        if limits and has_distant_value(z_scores):
            # float32 discards the rounding error of the shift.
            with np.errstate(over="ignore"):
                values = (X.data + self.offset.take(X.indices)).astype(np.float32)
            z_scores = limits.impute_entries(values, z_scores, X.indices)
        return replace_arrays(X, data=z_scores.astype(dtype, copy=False))


def _find_varying_columns(statistics: Statistics, dtype: str) -> Array:
    """Return a mask of the columns that vary by more than the rounding error of `dtype`."""
    return statistics.std > np.finfo(dtype).eps * np.abs(statistics.mean)
