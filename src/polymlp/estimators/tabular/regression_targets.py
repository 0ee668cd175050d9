"""From a regressor's targets and `loss` to its task, and to the head that inverts the steps."""

from typing import Any

import numpy as np

from polymlp import losses
from polymlp.argument_checks import get_choice
from polymlp.ensemble import RegressionTask
from polymlp.ensemble.tasks import LogDeviance, MeanAndQuantiles, SinhDeviance
from polymlp.estimators.outliers import TARGET_CRITERIA, find_target_outliers
from polymlp.estimators.scaling import Scaling
from polymlp.estimators.statistics import Statistics, compute_statistics
from polymlp.estimators.tabular.heads import RegressionHead
from polymlp.estimators.tabular.heads.extrapolation import ColumnValues, TrendEffects
from polymlp.estimators.tabular.heads.link import LogLink, SinhLink, compute_bounded_exp
from polymlp.estimators.tabular.heads.quantiles import make_prior_calibration
from polymlp.estimators.tabular.heads.regression import remove_trends
from polymlp.estimators.tabular.trend import Trend
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.types import Array

_LOSS_NAMES = "squared_error", "absolute_error", "poisson", "gamma", "tweedie"
_LOSSES = {name: losses.LOSSES[name] for name in _LOSS_NAMES}
_LOSS_TYPES = {losses.HalfSquaredError, *map(type, _LOSSES.values())}
_SENTINEL_CRITERIA = TARGET_CRITERIA._replace(min_gap=np.inf)
_MIN_LOG_UNIT = 2**-6  # Below it, float32 cannot resolve the deviance.
_MIN_NONZERO_FRACTION = 2**-7


def get_regression_loss(loss: Any) -> losses.Loss:
    """Return the `Loss` that the `loss` argument of `TabularRegressor` specifies."""
    return loss if type(loss) in _LOSS_TYPES else get_choice("loss", loss, _LOSSES)


def get_variance_power(loss: losses.Loss) -> float | None:
    """Return p if `loss` has a log link, and a variance proportional to meanᵖ; otherwise None."""
    match loss:
        case losses.Poisson():
            return 1.0
        case losses.Tweedie():
            return float(loss.power)
        case losses.Gamma():
            return 2.0
    return None


def find_outlier_rows(y: Array, loss: losses.Loss) -> Array:
    """Return a mask of the rows with an outlier. A log link keeps all but sentinels, as claims."""
    criteria = _SENTINEL_CRITERIA if isinstance(loss, losses.LogLinkLoss) else TARGET_CRITERIA
    is_outlier = np.zeros(len(y), bool)
    for column in y.T:
        if (is_observed := ~np.isnan(column)).any():
            observed = column[is_observed, None]
            is_outlier[is_observed] |= find_target_outliers(observed, None, criteria)[:, 0]
    return is_outlier


def fit_link(y: Array, loss: losses.Loss) -> SinhLink | None:
    """Return the scale on which the quantiles of `y` are learned, or None for a linear one."""
    if not isinstance(loss, losses.LogLinkLoss):
        return SinhLink.fit(y)
    if not (y > 0).any(axis=0).all():
        loss_name = type(loss).__name__.lower()
        raise ValueError(f"y is 0 in every row, and the {loss_name} loss needs a positive mean")
    return SinhLink.fit_nonnegative(y)


def fit_head_and_task(
    y: Array,
    weights: Array,
    loss: losses.Loss,
    link: SinhLink | None,
    trends: list[Trend],
    values: ColumnValues,
) -> tuple[RegressionHead, RegressionTask]:
    """Return an uncalibrated head, and the task whose outputs it takes."""
    effects = TrendEffects(trends).compute_on_host(values, len(y))
    detrended, weights = remove_trends(link, y, effects), reweight_rows(weights, loss, effects)
    transformed = link.apply(detrended) if link else detrended
    scaling, mean_link = _fit_scaling(transformed, weights), None
    if isinstance(loss, losses.LogLinkLoss):
        mean_link = _fit_log_link(detrended, weights)
        nonzero_fraction = ((y > 0).sum(axis=0) / (y >= 0).sum(axis=0)).max()
        task_loss = MeanAndQuantiles(
            LogDeviance(loss, mean_link.unit),
            _round_to_power_of_two(nonzero_fraction, _MIN_NONZERO_FRACTION),
        )
    elif isinstance(loss, losses.AbsoluteError):  # A median commutes with the link.
        task_loss = MeanAndQuantiles(loss)
    elif link:
        scaling = Scaling.make_identity(y.shape[1])  # This loss needs the link's units.
        task_loss = MeanAndQuantiles(SinhDeviance())
    else:
        task_loss = MeanAndQuantiles(losses.HalfSquaredError())

    transformed_range = np.stack([np.nanmin(transformed, axis=0), np.nanmax(transformed, axis=0)])
    calibrations = np.stack([make_prior_calibration(y.shape[1])] * 2)
    head = RegressionHead(
        trends, link, scaling, mean_link, transformed_range, _find_bounds(y), calibrations
    )
    to_mean_units = head.convert_to_mean_units if mean_link else None
    return head, RegressionTask(head.encode_targets(detrended), weights, task_loss, to_mean_units)


def reweight_rows(weights: Array, loss: losses.Loss, effects: Array) -> Array:
    """Return the weights for which `loss` is the same on the detrended targets as on the raw ones.

    Dividing a target and its mean by a factor f divides their deviance by f²⁻ᵖ.
    """
    power = get_variance_power(loss)
    if power is None or not np.ndim(effects):
        return weights
    weights = weights * compute_bounded_exp(np, (2 - power) * effects).mean(axis=1)
    return weights / weights.mean()


def _compute_target_statistics(y: Array, weights: Array) -> list[Statistics]:
    return [
        compute_statistics(NumpyBackend(), column[is_observed, None], weights[is_observed])
        for column, is_observed in zip(y.T, ~np.isnan(y.T))
    ]


def _fit_scaling(y: Array, weights: Array) -> Scaling:
    statistics = _compute_target_statistics(y, weights)
    parts = [Scaling.from_target_statistics(each, is_centered=True) for each in statistics]
    offsets, scales = [part.offset for part in parts], [part.scale for part in parts]
    return Scaling(np.concat(offsets), np.concat(scales))


def _fit_log_link(y: Array, weights: Array) -> LogLink:
    """The unit is about the standard deviation of log y, if that is small, and otherwise 1."""
    statistics = _compute_target_statistics(y, weights)
    variation = max((each.std / each.mean).item() for each in statistics)
    means = np.concat([each.mean for each in statistics])
    return LogLink(means, _round_to_power_of_two(variation, _MIN_LOG_UNIT))


def _round_to_power_of_two(value: float, minimum: float) -> float:
    """Clip to [`minimum`, 1] first. Similar tables can then share a compiled program."""
    return float(2 ** np.round(np.log2(np.clip(value, minimum, 1))))


def _find_bounds(y: Array) -> Array:
    """Beyond the training range, nonnegative targets stay so, and fractions stay at most 1."""
    is_nonnegative = np.nanmin(y, axis=0) >= 0
    is_fraction = is_nonnegative & (np.nanmax(y, axis=0) == 1)
    return np.where([is_nonnegative, is_fraction], [[0], [1]], [[-np.inf], [np.inf]])
