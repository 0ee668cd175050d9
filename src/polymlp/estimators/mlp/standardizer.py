"""The scaling of an MLP estimator's inputs and targets, and when it is updated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from polymlp.estimators.input_limits import InputLimits, clip_columns
from polymlp.estimators.mlp.coefficients import Weights, compute_raw_weights, set_raw_weights
from polymlp.estimators.outliers import FEATURE_CRITERIA, find_inlier_range
from polymlp.estimators.rounding_noise import find_noise_columns
from polymlp.estimators.scaling import Scaling
from polymlp.estimators.statistics import Statistics, compute_statistics
from polymlp.estimators.validation import ValidatedData
from polymlp.network import Network
from polymlp.types import Array

MIN_STABLE_ROWS = 1000  # After this many rows, the statistics and the weights are worth keeping.
_MAX_ROBUST_DEVIATION = 10  # From the median, in median absolute deviations.


class TargetScaling(Enum):
    """How the scaling of the targets is computed."""

    NONE = auto()
    STANDARD = auto()
    ROBUST = auto()
    """From clipped targets. Otherwise outliers would set the scale and defeat a robust loss."""


@dataclass(frozen=True)
class Standardizer:
    """The scalings around a network, and the statistics of the rows that they come from."""

    is_enabled: bool
    """If False, the scalings are the identity, and only the row weights are normalized."""
    has_log_link: bool
    """Whether the output activation is exp, for which targets cannot be centered."""
    x_scaling: Scaling
    y_scaling: Scaling
    x_statistics: Statistics | None = None
    y_statistics: Statistics | None = None
    """None if targets are not scaled."""

    @property
    def logit_scaling(self) -> Scaling:
        if self.has_log_link:  # A factor on exp(z) is an offset on z.
            return Scaling(np.log(self.y_scaling.scale), np.ones_like(self.y_scaling.scale))
        return self.y_scaling

    @property
    def mean_weight(self) -> float:
        """The mean sample weight of the rows in the statistics."""
        assert self.x_statistics
        return self.x_statistics.total_weight / self.x_statistics.row_count

    def transform(
        self, network: Network, data: ValidatedData, mean_weight: float = 1
    ) -> ValidatedData:
        """Return `data` in the units of `network`, with its weights divided by `mean_weight`."""
        X, y, weights = data
        if self.is_enabled:
            X = self.x_scaling.transform(network.backend, X, network.dtype)
        if self.y_statistics:
            y = self.y_scaling.transform(network.backend, y, network.dtype)
        if weights is None and mean_weight != 1:
            weights = np.ones(len(y))
        return ValidatedData(X, y, None if weights is None else weights / mean_weight)

    def unmask_columns(self, weights: Weights) -> Standardizer:
        """Return a standardizer that passes each masked column with a nonzero raw weight."""
        first_W, scaling, limits = weights[0][0], self.x_scaling, self.x_scaling.limits
        is_unmasked = np.isinf(scaling.scale) & first_W.any(axis=0)
        if limits:
            limits = replace(limits, may_be_noise=limits.may_be_noise & ~is_unmasked)
        scale = np.where(is_unmasked, 1, scaling.scale)
        return replace(self, x_scaling=Scaling(scaling.offset, scale, limits))

    def fit(
        self, network: Network, data: ValidatedData, target_scaling: TargetScaling
    ) -> Standardizer:
        """Return the standardizer for the new `network`, from its first `data`."""
        observed = self._add_statistics(network, data, target_scaling)
        return observed.fit_scalings(network, data.X) if self.is_enabled else observed

    def update(
        self,
        network: Network,
        data: ValidatedData,
        target_scaling: TargetScaling,
        should_keep_predictions: Callable[[Standardizer], bool],
    ) -> Standardizer:
        """Return the standardizer after more `data`, and adapt the weights of `network` to it.

        If the statistics have drifted, `should_keep_predictions` is called with the current
        scalings. If it returns True, only out-of-range columns are rescaled, and the weights are
        rewritten to compensate. Otherwise every drifted column is, and the weights stay.
        """
        if self._is_stable_for(data):
            return self._count_rows(data)
        current = self._add_statistics(network, data, target_scaling)
        if not self.is_enabled:
            return current
        fitted = current.fit_scalings(network, data.X)
        x_scaling = current.x_scaling.update_if_drifted(fitted.x_scaling)
        y_scaling = current.y_scaling.update_if_drifted(fitted.y_scaling)
        if x_scaling is current.x_scaling and y_scaling is current.y_scaling:
            return current
        drifted = replace(current, x_scaling=x_scaling, y_scaling=y_scaling)
        if should_keep_predictions(current):
            return current.rescale_out_of_range(network, data, drifted)
        return drifted

    def _is_stable_for(self, data: ValidatedData) -> bool:
        """Return whether `data` cannot change the scalings."""
        if not self.x_statistics or self.x_statistics.row_count < MIN_STABLE_ROWS:
            return False
        if not self.x_scaling.contains(data.X):
            return False
        return not self.y_statistics or self.y_scaling.contains(data.y)

    def _count_rows(self, data: ValidatedData) -> Standardizer:
        assert self.x_statistics
        row_count = len(data.y)
        weight = row_count if data.weights is None else data.weights.sum()
        statistics = replace(
            self.x_statistics,
            row_count=self.x_statistics.row_count + row_count,
            total_weight=self.x_statistics.total_weight + weight,
        )
        return replace(self, x_statistics=statistics)

    def _add_statistics(
        self, network: Network, data: ValidatedData, target_scaling: TargetScaling
    ) -> Standardizer:
        """Return a standardizer with `data` in its statistics and input limits."""
        backend, (X, y, weights) = network.backend, data
        statistics = compute_statistics(backend, X, weights)
        if not self.is_enabled:
            return replace(self, x_statistics=_merge_statistics(self.x_statistics, statistics))

        # A heavily weighted outlier would mask itself.
        unweighted = statistics if weights is None else compute_statistics(backend, X)
        inlier_range = find_inlier_range(
            backend, X, unweighted, self.x_statistics, FEATURE_CRITERIA
        )
        if inlier_range:
            clipped = clip_columns(backend, X, *inlier_range)
            statistics = compute_statistics(backend, clipped, weights)
        x_statistics = _merge_statistics(self.x_statistics, statistics)
        x_scaling = self.x_scaling
        limits = InputLimits.from_statistics(
            x_statistics, inlier_range, x_scaling.limits, network.dtype
        )
        if limits is not x_scaling.limits:  # A new object invalidates the compiled predictions.
            x_scaling = replace(x_scaling, limits=limits)

        y_statistics = None
        if target_scaling is not TargetScaling.NONE:
            y = _clip_outliers(y) if target_scaling is TargetScaling.ROBUST else y
            y_statistics = _merge_statistics(
                self.y_statistics, compute_statistics(backend, y, weights)
            )
        return replace(
            self, x_scaling=x_scaling, x_statistics=x_statistics, y_statistics=y_statistics
        )

    def fit_scalings(self, network: Network, X: Array) -> Standardizer:
        """Return a standardizer whose scalings match the statistics exactly."""
        assert self.x_statistics
        is_noise = find_noise_columns(network.backend, X, self.x_statistics)
        x_scaling = Scaling.from_feature_statistics(self.x_statistics, network.dtype, is_noise)
        x_scaling = replace(x_scaling, limits=self.x_scaling.limits)
        y_scaling = self.y_scaling
        if self.y_statistics:
            is_centered = not self.has_log_link
            y_scaling = Scaling.from_target_statistics(self.y_statistics, is_centered)
        return replace(self, x_scaling=x_scaling, y_scaling=y_scaling)

    def rescale_out_of_range(
        self, network: Network, data: ValidatedData, drifted: Standardizer
    ) -> Standardizer:
        """Take from `drifted` the columns that `data` exceeds, and rewrite the weights to match."""
        backend, dtype = network.backend, network.dtype
        x_scaling = self.x_scaling.update_out_of_range(backend, data.X, dtype, drifted.x_scaling)
        y_scaling = self.y_scaling
        if self.y_statistics:
            y_scaling = y_scaling.update_out_of_range(backend, data.y, dtype, drifted.y_scaling)
        if x_scaling is self.x_scaling and y_scaling is self.y_scaling:
            return self
        rescaled = replace(self, x_scaling=x_scaling, y_scaling=y_scaling)
        weights = compute_raw_weights(network, self.x_scaling, self.logit_scaling)
        set_raw_weights(network, weights, rescaled.x_scaling, rescaled.logit_scaling)
        return rescaled


def _merge_statistics(earlier: Statistics | None, latest: Statistics) -> Statistics:
    return earlier.merge(latest) if earlier else latest


def _clip_outliers(y: Array) -> Array:
    median = np.median(y, axis=0)
    max_deviation = _MAX_ROBUST_DEVIATION * np.median(np.abs(y - median), axis=0)
    max_deviation[max_deviation == 0] = np.inf
    return np.clip(y, median - max_deviation, median + max_deviation)
