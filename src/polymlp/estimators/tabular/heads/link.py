"""The scales on which a skewed target, or the mean of a nonnegative one, is learned."""

from dataclasses import dataclass

import numpy as np

from polymlp.types import Array, Namespace

# A target is skewed if its magnitudes exceed both: squared error would then ignore the small ones.
_MIN_MEAN_TO_MEDIAN = 2
_MIN_DEVIATION_TO_LOWER_QUARTILE = 8
_MAX_DYNAMIC_RANGE = 1e10  # Keeps sinh and its gradients well within float32.
_MAX_EXPONENT = 30.0
_LINEAR_RANGE_QUANTILE = 0.05
_MIN_OPPOSITE_SIGN_FRACTION = 0.01
_MIN_RATIO = 1e-30  # Of a target to its mean. It stands for 0, and has a logarithm in float32.


@dataclass(frozen=True)
class SinhLink:
    """t = asinh((y − offset) / scale), which is linear near the offset and logarithmic far away."""

    offset: Array
    scale: Array
    is_skewed: Array
    """For each target. A skewed one has offset 0, and its trends are factors."""

    @classmethod
    def fit(cls, y: Array) -> SinhLink | None:
        """Return None unless a column of `y` is skewed. Any others are only standardized."""
        scales = [_find_linear_range(column) for column in map(drop_gaps, y.T)]
        if not any(scales):
            return None
        is_skewed = np.array(scales) > 0
        offset = np.where(is_skewed, 0, np.nanmedian(y, axis=0))
        deviation = 2 * np.nanmean(np.abs(y - offset), axis=0)
        scale = np.where(is_skewed, scales, np.where(deviation > 0, deviation, 1))
        return cls(offset, scale, is_skewed)

    @classmethod
    def fit_nonnegative(cls, y: Array) -> SinhLink:
        """Treat every column of `y` as skewed. Each must have a positive value."""
        positives = [column[column > 0] for column in y.T]
        low = np.array([np.quantile(values, _LINEAR_RANGE_QUANTILE) for values in positives])
        scale = np.maximum(low, np.nanmax(y, axis=0) / _MAX_DYNAMIC_RANGE)
        return cls(np.zeros(len(scale)), scale, np.ones(len(scale), bool))

    def apply(self, y: Array) -> Array:
        return np.asinh((y - self.offset) / self.scale)

    def invert(self, xp: Namespace, t: Array) -> Array:
        exponential = compute_bounded_exp(xp, t)
        sinh = (exponential - 1.0 / exponential) * 0.5
        return sinh * self.scale + self.offset

    def to_trend_scale(self, y: Array) -> Array:
        """Return `y` on the scale where trends add."""
        return np.where(self.is_skewed, np.abs(self.apply(y)), (y - self.offset) / self.scale)

    def add_trend(self, xp: Namespace, y: Array, trend: Array) -> Array:
        """Apply `trend` as a factor or an offset. Either is linear, so it commutes with a mean."""
        return xp.where(self.is_skewed, y * compute_bounded_exp(xp, trend), y + trend * self.scale)


@dataclass(frozen=True)
class LogLink:
    """a = log(y / mean) / unit, with one of `means` for each target."""

    means: Array
    unit: float

    def apply(self, y: Array) -> Array:
        return np.log(np.maximum(y / self.means, _MIN_RATIO)) / self.unit

    def invert(self, xp: Namespace, a: Array) -> Array:
        return compute_bounded_exp(xp, a * self.unit) * self.means


def drop_gaps(values: Array) -> Array:
    return values[~np.isnan(values)]


def compute_bounded_exp(xp: Namespace, x: Array) -> Array:
    """Return exp x, with `x` clipped so that the result is positive and cannot overflow."""
    return xp.exp(xp.minimum(xp.maximum(x, -_MAX_EXPONENT), _MAX_EXPONENT))


def _find_linear_range(y: Array) -> float:
    """Return the magnitude below which only absolute error matters; 0 if `y` is not skewed."""
    y = y[y != 0]
    if not len(y):
        return 0.0
    unit = np.abs(y).max()  # So that squares cannot overflow.
    magnitudes = np.abs(y) / unit
    low, lower_quartile, median = np.quantile(magnitudes, [_LINEAR_RANGE_QUANTILE, 0.25, 0.5])
    if magnitudes.mean() <= _MIN_MEAN_TO_MEDIAN * median:
        return 0.0
    if magnitudes.std() <= _MIN_DEVIATION_TO_LOWER_QUARTILE * lower_quartile:
        return 0.0
    # Values of the rarer sign show the size of the noise around zero.
    opposite = min(magnitudes[y < 0], magnitudes[y > 0], key=len)
    noise = np.median(opposite) if len(opposite) > _MIN_OPPOSITE_SIGN_FRACTION * len(y) else 0
    return float(unit * max(low, noise, 1 / _MAX_DYNAMIC_RANGE))
