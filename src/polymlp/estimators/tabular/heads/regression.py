"""Means and quantiles in the units of the targets, from the outputs of a `RegressionTask`."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from polymlp.data.tables import ColumnName
from polymlp.ensemble import RegressionTask
from polymlp.estimators.scaling import Scaling, standardize, unstandardize
from polymlp.estimators.tabular.heads import quantiles
from polymlp.estimators.tabular.heads.extrapolation import (
    ColumnValues,
    TrendEffects,
    TrendVariances,
)
from polymlp.estimators.tabular.heads.link import LogLink, SinhLink
from polymlp.estimators.tabular.trend import Trend
from polymlp.types import Array, Namespace

_MAX_LOG_VARIANCE = 4.0  # Of a trend that is a factor.
_MAX_CACHED_LEVEL_SETS = 16


@dataclass(frozen=True, eq=False)
class RegressionHead:
    """Targets are detrended by `trends`, transformed by `link`, and standardized by `scaling`.

    The methods invert these steps. `outputs` has shape (rows, outputs), and `values` has at least
    the columns `column_names`. Internally, the targets are the last axis.
    """

    trends: list[Trend]
    link: SinhLink | None
    scaling: Scaling
    mean_link: LogLink | None
    """If set, it replaces `link` and `scaling` for the outputs that estimate the means."""
    transformed_range: Array
    """Shape (2, targets): the least and the greatest training target, before `scaling`."""
    bounds: Array
    """Shape (2, targets): the limits of a prediction."""
    calibrations: Array
    """Shape (2, targets, levels): the results of `fit_calibration` for new and known entities."""

    @property
    def column_names(self) -> list[ColumnName]:
        """The columns that have a trend."""
        return list(dict.fromkeys(trend.name for trend in self.trends))

    def compute_predictions(self, xp: Namespace, outputs: Array, values: ColumnValues) -> Array:
        """Return the result of `predict`, with shape (rows, targets)."""
        means = RegressionTask.select_means(outputs)
        if self.mean_link:
            detrended = xp.minimum(self.mean_link.invert(xp, means), self._detrended_maximum)
        else:
            detrended = self._invert_link(xp, self._unscale(xp, means))
        return self._add_trends(xp, detrended, values)

    def compute_quantiles(
        self,
        xp: Namespace,
        outputs: Array,
        values: ColumnValues,
        has_known_entity: Array,
        levels: tuple[float, ...],
    ) -> Array:
        """Return the quantiles at `levels`, with shape (rows, targets, levels).

        `has_known_entity` is boolean, with shape (rows,). It selects each row's calibration.
        """
        table = _make_level_table(self, levels)
        gap_weights = xp.take(table.gap_weights, xp.astype(has_known_entity, xp.int64), axis=0)
        quantile_outputs = RegressionTask.select_quantiles(xp, outputs)
        standardized = quantiles.compute_values(xp, quantile_outputs, gap_weights)
        transformed = self._unscale(xp, xp.permute_dims(standardized, (2, 0, 1)))
        median = transformed[:1]

        # The noise and the error of extrapolating are independent, so their variances add.
        noise = (transformed[1:] - median) / self.scaling.scale
        trend_variances = self._trend_variances.compute(xp, values)
        if self.link:
            trend_variances = xp.minimum(trend_variances, _MAX_LOG_VARIANCE / self.scaling.scale**2)
        distances = xp.sqrt(noise * noise + table.squared_z_scores * trend_variances)
        transformed = median + table.signed_scales * distances
        y = self._add_trends(xp, self._invert_link(xp, transformed), values)
        return xp.permute_dims(y, (1, 2, 0))

    def encode_targets(self, detrended: Array) -> Array:
        """Return the results of `remove_trends` in the units of the quantile outputs."""
        transformed = self.link.apply(detrended) if self.link else detrended
        return standardize(transformed, self.scaling.offset, self.scaling.scale)

    def shuffle_trend(
        self, name: ColumnName, column: Array, outputs: Array, rows: Array, source_rows: Array
    ) -> Array:
        """Return `outputs` of `rows`, changed as if the trend of `column` read `source_rows`."""
        effects = TrendEffects([trend for trend in self.trends if trend.name == name])
        own_effect, shuffled_effect = (
            effects.compute_on_host({name: column[indices]}, len(rows))
            for indices in (rows, source_rows)
        )
        # Each target's outputs go to the first axis, where the mean is the first.
        z = outputs.reshape(len(rows), len(self.scaling.scale), -1).transpose(2, 0, 1)
        detrended = self._invert_link(np, unstandardize(z, self.scaling.offset, self.scaling.scale))
        if self.mean_link:
            detrended[0] = self.mean_link.invert(np, z[0])
        detrended = remove_trends(self.link, detrended, own_effect - shuffled_effect)
        z = self.encode_targets(detrended)
        if self.mean_link:
            z[0] = self.mean_link.apply(detrended[0])
        return z.transpose(1, 2, 0).reshape(outputs.shape)

    def convert_to_mean_units(self, encoded: Array) -> Array:
        """Return the results of `encode_targets` in the units of `mean_link`."""
        assert self.mean_link
        transformed = unstandardize(encoded, self.scaling.offset, self.scaling.scale)
        return self.mean_link.apply(self._invert_link(np, transformed))

    def fit_calibration(self, outputs: Array, y: Array, weights: Array) -> Array:
        """Return the position among the quantile outputs of each level, (targets, levels)."""
        quantile_outputs = RegressionTask.select_quantiles(np, outputs.astype(np.float64))
        return quantiles.fit_calibration(quantile_outputs, y, weights)

    @cached_property
    def trend_effects(self) -> TrendEffects:
        return TrendEffects(self.trends)

    @cached_property
    def _trend_variances(self) -> TrendVariances:
        return TrendVariances(self.trends, self.scaling.scale)

    @cached_property
    def _detrended_maximum(self) -> Array:
        return self._invert_link(np, self.transformed_range[1])

    def _unscale(self, xp: Namespace, standardized: Array) -> Array:
        transformed = unstandardize(standardized, self.scaling.offset, self.scaling.scale)
        return _clip(xp, transformed, self.transformed_range)

    def _invert_link(self, xp: Namespace, transformed: Array) -> Array:
        return self.link.invert(xp, transformed) if self.link else transformed

    def _add_trends(self, xp: Namespace, detrended: Array, values: ColumnValues) -> Array:
        y = detrended
        if not self.trend_effects.is_empty:
            effects = self.trend_effects.compute(xp, values)
            y = self.link.add_trend(xp, y, effects) if self.link else y + effects
        return _clip(xp, y, self.bounds)


def remove_trends(link: SinhLink | None, y: Array, effects: Array) -> Array:
    """Return `y`, (rows, targets), without the `effects` of the trends."""
    return link.add_trend(np, y, -effects) if link else y - effects


class LevelTable(NamedTuple):
    """The constants of `compute_quantiles`. They broadcast to (levels, rows, targets)."""

    gap_weights: Array
    """Shape (2, targets, 1 + levels, gaps). The median comes first."""
    squared_z_scores: Array
    signed_scales: Array


@lru_cache(_MAX_CACHED_LEVEL_SETS)
def _make_level_table(head: RegressionHead, levels: tuple[float, ...]) -> LevelTable:
    gap_count = RegressionTask.QUANTILE_COUNT - 1
    gap_weights = quantiles.compute_gap_weights(head.calibrations, [0.5, *levels], gap_count)
    z_scores = ndtri(levels)[:, None, None]
    return LevelTable(gap_weights, z_scores**2, np.sign(z_scores) * head.scaling.scale)


def _clip(xp: Namespace, x: Array, limits: Array) -> Array:
    return xp.minimum(xp.maximum(x, limits[0]), limits[1])  # Several times faster than `np.clip`.
