"""`TabularRegressor`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from polymlp.data.tables import ColumnName
from polymlp.data.validation import check_numeric_array
from polymlp.ensemble import RegressionTask, Task
from polymlp.estimators.tabular.base import EncodedTable, OutputShuffles, TabularEstimator
from polymlp.estimators.tabular.encoding import ParsedColumn
from polymlp.estimators.tabular.heads.chunks import compute_in_chunks
from polymlp.estimators.tabular.heads.regression import remove_trends
from polymlp.estimators.tabular.regression_targets import (
    find_outlier_rows,
    fit_head_and_task,
    fit_link,
    get_regression_loss,
    get_variance_power,
    reweight_rows,
)
from polymlp.estimators.tabular.training_data import (
    check_no_empty_target,
    check_no_total_row,
    parse_numerical_targets,
)
from polymlp.estimators.tabular.trend import fit_trends
from polymlp.losses import LogLinkLoss, Loss
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.types import Array

DEFAULT_QUANTILES = (0.05, 0.5, 0.95)
_HOST = NumpyBackend()


@dataclass(eq=False, repr=False)
class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of multilayer perceptrons that predicts numbers from the rows of a raw table.

    Args:
        effort: trades time for accuracy. Fitting takes about this many times as long as by default.
        categorical: the names or indices of columns to treat as categories, whatever they hold.
        random_state: an integer seed, a `RandomState`, or None.
        backend: a name from `available_backends()`, "auto", or a `Backend`.
        time_limit: the seconds that `fit` may take. It then returns the best model so far.
        callbacks: called as `callback(estimator)` after each entry of `validation_loss_curve_`.
            Returning True stops training.
        verbose: whether to show a progress bar. By default, only a long interactive fit does.
        loss: "squared_error", "absolute_error", "poisson", "gamma", "tweedie", or an instance of
            one of these, such as `losses.Tweedie(1.2)`. `predict` estimates the median with
            "absolute_error", and otherwise the mean, which is positive with the last three.
    """

    _: KW_ONLY
    loss: str | Loss = "squared_error"

    def predict(self, X: Any) -> Array:
        """Return the means, or the medians for that `loss`; shape (rows,) or (rows, targets).

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
        """
        outputs, values, _ = self._compute_outputs(X)
        y = compute_in_chunks(self.head_.compute_predictions, len(outputs), outputs, values)
        return _squeeze_single_target(y)

    def predict_quantiles(self, X: Any, quantiles: Any = DEFAULT_QUANTILES) -> Array:
        """Return calibrated quantiles of the targets, which never cross.

        The result has the shape of `predict`, followed by that of `quantiles`.

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
            quantiles: a level between 0 and 1, or a sequence of them.
        """
        levels = check_quantile_levels(quantiles)
        outputs, values, is_known = self._compute_outputs(X)
        formula = partial(self.head_.compute_quantiles, levels=tuple(levels.ravel().tolist()))
        y = compute_in_chunks(formula, len(outputs), outputs, values, is_known)
        return _squeeze_single_target(y if levels.ndim else y[..., 0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the targets. With several, the gaps in `y` are left out.

        Args:
            X: a table with the training columns, in any form that `fit` accepts.
            y: shape (rows,) or (rows, targets).
            sample_weight: shape (rows,).
        """
        predictions = self.predict(X)
        y = parse_numerical_targets(np.asarray(self._order_targets(y)))
        if not (is_gap := np.isnan(y)).any():
            return float(r2_score(y, predictions, sample_weight=sample_weight))
        if y.shape != predictions.shape:
            raise ValueError(f"y must have shape {predictions.shape}, not {y.shape}")
        check_no_empty_target(is_gap, self.target_names_)
        weights = np.asarray(1 if sample_weight is None else sample_weight) * ~is_gap.T
        scores = [
            r2_score(target, predicted, sample_weight=target_weights)
            for target, predicted, target_weights in zip(np.nan_to_num(y).T, predictions.T, weights)
        ]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _parse_targets(self, y: Array) -> Array:
        y = parse_numerical_targets(y)
        if isinstance(loss := get_regression_loss(self.loss), LogLinkLoss):
            loss.check_minimum_target("y", float(np.nanmin(y)))
        return y

    def _find_target_outliers(self, y: Array) -> Array:
        return find_outlier_rows(y, get_regression_loss(self.loss))

    def _fit_task(self, y: Array, weights: Array) -> RegressionTask:
        check_no_empty_target(np.isnan(y), self.target_names_)
        loss = get_regression_loss(self.loss)
        self.head_, task = fit_head_and_task(y, weights, loss, fit_link(y, loss), [], {})
        return task

    def _refit_task(
        self, task: Task, y: Array, columns: list[ParsedColumn], groups: Array | None
    ) -> RegressionTask:
        check_no_total_row(y, columns)
        loss, link = get_regression_loss(self.loss), self.head_.link
        power = get_variance_power(loss)
        trend_targets = link.to_trend_scale(y) if link and power is None else y
        trends = fit_trends(columns, trend_targets, task.weights, groups, bool(link), power)
        values = {column.name: column.values for column in columns}
        self.head_, new_task = fit_head_and_task(y, task.weights, loss, link, trends, values)
        return new_task

    def _encode_targets(self, y: Array, weights: Array, table: EncodedTable) -> tuple[Array, Array]:
        head = self.head_
        if y.shape[1] != (target_count := head.bounds.shape[1]):
            raise ValueError(f"y has {y.shape[1]} columns, and training had {target_count}")
        effects = head.trend_effects.compute_on_host(table.values, len(y))
        encoded = head.encode_targets(remove_trends(head.link, y, effects))
        return encoded, reweight_rows(weights, get_regression_loss(self.loss), effects)

    def _make_output_shuffles(self, values: Mapping[ColumnName, Array]) -> OutputShuffles:
        names = [trend.name for trend in self.head_.trends if trend.slopes.any()]
        return {name: partial(self.head_.shuffle_trend, name, values[name]) for name in names}


def check_quantile_levels(quantiles: Any) -> Array:
    """Return the argument `quantiles` as a scalar or a vector of levels."""
    levels = check_numeric_array(_HOST, "quantiles", quantiles)
    flat_levels = levels.ravel().tolist()
    if levels.ndim > 1 or not (flat_levels and all(0 < level < 1 for level in flat_levels)):
        raise ValueError(f"quantiles must lie between 0 and 1, not {quantiles!r}")
    return levels


def _squeeze_single_target(y: Array) -> Array:
    return y[:, 0] if y.shape[1] == 1 else y
