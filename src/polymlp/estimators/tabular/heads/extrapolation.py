"""The effect of the trends on each row, and its variance.

Both are linear in simple functions of a row's position in some intervals of the columns, so that
all the trends are evaluated at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from polymlp.data.tables import ColumnName
from polymlp.estimators.tabular.heads.chunks import compute_in_chunks
from polymlp.estimators.tabular.trend import Trend, compute_logarithm
from polymlp.types import Array, Namespace

type ColumnValues = Mapping[ColumnName, Array]
"""Parsed columns, each with shape (rows,), and NaN where missing."""

_MAX_DISTANCE = 10.0  # In training ranges. A value further out is a sentinel such as 999999.


class Interval(NamedTuple):
    """The position is 0 at `start`, and 1 at twice `half_width` from it. Halves cannot overflow."""

    trend: Trend
    start: float
    half_width: float


class Ramp(NamedTuple):
    """Adds `slopes` times the position, up to `cap`; but nothing beyond `max_position`."""

    interval: Interval
    slopes: Array
    cap: float
    max_position: float


class IntervalTable:
    """Computes each row's position in each of `intervals`."""

    def __init__(self, intervals: Sequence[Interval]) -> None:
        trends = {interval.trend.name: interval.trend for interval in intervals}
        indices = {name: index for index, name in enumerate(trends)}
        self._names = list(trends)
        self._column_indices = np.array([indices[each.trend.name] for each in intervals], int)
        self._is_logarithmic = np.array([[trend.is_logarithmic] for trend in trends.values()])
        self._has_logarithm = bool(self._is_logarithmic.any())
        self._half_starts = np.array([[each.start / 2] for each in intervals])
        self._half_widths = np.array([[each.half_width] for each in intervals])

    @np.errstate(over="ignore")
    def compute_positions(self, xp: Namespace, values: ColumnValues) -> Array:
        """Return shape (intervals, rows), with NaN where a value is missing."""
        columns = xp.concat([values[name][None] for name in self._names])
        if self._has_logarithm:
            columns = xp.where(self._is_logarithmic, compute_logarithm(xp, columns), columns)
        half_values = xp.take(columns * 0.5, self._column_indices, axis=0)
        return (half_values - self._half_starts) / self._half_widths


class TrendEffects:
    """The sum of `trends`: piecewise linear in the training range, and linear beyond it."""

    def __init__(self, trends: Sequence[Trend]) -> None:
        ramps = [ramp for trend in trends for ramp in _iter_ramps(trend)]
        self.is_empty = not ramps
        self._intervals = IntervalTable([ramp.interval for ramp in ramps])
        self._slopes = np.transpose([ramp.slopes for ramp in ramps])
        self._caps = np.array([[ramp.cap] for ramp in ramps])
        self._max_positions = np.array([[ramp.max_position] for ramp in ramps])
        # A trend's first ramp also adds its effect at the first knot, unless the value is missing.
        self._intercepts = np.zeros(self._slopes.shape)
        for index, ramp in enumerate(ramps):
            if index == 0 or ramp.interval.trend is not ramps[index - 1].interval.trend:
                self._intercepts[:, index] = ramp.interval.trend.inner_effects[0]
        self._has_intercepts = bool(self._intercepts.any())

    def compute(self, xp: Namespace, values: ColumnValues) -> Array:
        """Return shape (rows, targets). It requires that `is_empty` is False."""
        positions = self._intervals.compute_positions(xp, values)
        is_active = (positions > 0.0) & (positions <= self._max_positions)
        effects = self._slopes @ xp.where(is_active, xp.minimum(positions, self._caps), 0.0)
        if self._has_intercepts:
            effects = effects + self._intercepts @ xp.astype(positions == positions, xp.float64)
        return effects.mT

    def compute_on_host(self, values: ColumnValues, row_count: int) -> Array:
        """As `compute`, for NumPy arrays of any length; a scalar 0 if no trend has an effect."""
        return 0.0 if self.is_empty else compute_in_chunks(self.compute, row_count, values)


class TrendVariances:
    """The variance of `TrendEffects`, in the square of each target's unit, to avoid overflow."""

    def __init__(self, trends: Sequence[Trend], units: Array) -> None:
        self._is_empty = not trends
        self._intervals = IntervalTable([tail for trend in trends for tail in _get_tails(trend)])

        def square_and_stack(arrays: list[Array]) -> Array:
            return np.square(np.reshape(arrays, (-1, len(units))) / units).T

        self._of_slope = square_and_stack([trend.slope_deviations for trend in trends])
        self._of_curvature = square_and_stack([trend.curvatures / 2 for trend in trends])
        self._of_sentinel = square_and_stack([trend.slopes * _MAX_DISTANCE for trend in trends])

    def compute(self, xp: Namespace, values: ColumnValues) -> Array:
        """Return shape (rows, targets), or a scalar 0 if there is no trend."""
        if self._is_empty:
            return 0.0
        distances = self._intervals.compute_positions(xp, values)
        is_sentinel = xp.astype(distances > _MAX_DISTANCE, xp.float64)
        distances = xp.where(distances > 0.0, xp.minimum(distances, _MAX_DISTANCE), 0.0)
        squares = distances * distances
        variances = self._of_slope @ squares + self._of_curvature @ (squares * squares)
        return (variances + self._of_sentinel @ is_sentinel).mT


def _get_tails(trend: Trend) -> tuple[Interval, Interval]:
    """Return the intervals in which a position is the distance below and above the range."""
    low, high = trend.knots[[0, -1]]
    half_range = high / 2 - low / 2
    return Interval(trend, low, -half_range), Interval(trend, high, half_range)


def _iter_ramps(trend: Trend) -> Iterator[Ramp]:
    if trend.inner_effects.any():
        segment_rises = np.diff(trend.inner_effects, axis=0)
        for (start, stop), rises in zip(pairwise(trend.knots), segment_rises):
            yield Ramp(Interval(trend, start, stop / 2 - start / 2), rises, 1.0, np.inf)
    for tail, slopes, direction in zip(_get_tails(trend), trend.slopes, (-1, 1)):
        if slopes.any():
            yield Ramp(tail, direction * slopes, _MAX_DISTANCE, _MAX_DISTANCE)
