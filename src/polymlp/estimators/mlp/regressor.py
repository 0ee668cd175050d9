"""`MLPRegressor`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils.metaestimators import available_if

from polymlp import losses
from polymlp.activations import Activation
from polymlp.argument_checks import get_choice
from polymlp.backend import Backend
from polymlp.estimators.mlp.base import BaseMLP
from polymlp.estimators.mlp.parameters import check_supports_partial_fit
from polymlp.estimators.mlp.standardizer import TargetScaling
from polymlp.estimators.outliers import find_target_outliers
from polymlp.estimators.statistics import Statistics
from polymlp.estimators.validation import RawData, ValidatedData, check_regression_targets
from polymlp.steps import PredictStep
from polymlp.types import Array

_ROBUST_LOSS_TYPES = losses.AbsoluteError, losses.Huber, losses.Quantile
_LOSSES = losses.LOSSES | {"squared_error": losses.HalfSquaredError()}
del _LOSSES["cross_entropy"]


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A compiled replacement for scikit-learn's `MLPRegressor` that standardizes its data.

    The parameters that are not listed here have their scikit-learn meanings.

    Args:
        loss: "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma",
            "tweedie", or a `Loss` such as `losses.Tweedie(1.2)`.
        hidden_layer_sizes: the number of units in each hidden layer.
        activation: of the hidden layers; a scikit-learn or polymlp name, or an `Activation`.
        backend: a backend or its name. "auto" computes in the library of X, on its device.
        standardize: whether to scale the inputs and targets inside the model.
        dropout: the probability of dropping a hidden unit: one rate, or one per hidden layer.
        callbacks: called as `callback(estimator)` after each iteration. Returning True stops.
        delta: the error up to which the "huber" loss is quadratic, in standardized units.
        quantile: the level that the "quantile" loss estimates, between 0 and 1. With an
            increasing list, `predict` returns one column for each level, and they never cross.
    """

    loss: str | losses.Loss = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str | Activation = "relu"
    _: KW_ONLY
    delta: float = 1.0
    quantile: float | Sequence[float] = 0.5

    @available_if(check_supports_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch on these rows, and return the estimator.

        Args:
            X: shape (samples, features).
            y: shape (samples,) or (samples, outputs).
            sample_weight: shape (samples,); the relative importance of each row.
        """
        return self._fit(RawData(X, y, sample_weight), None, is_partial_fit=True)

    def predict(self, X: Any) -> Array:
        """Return predictions in the units of y, shape (samples,) or (samples, outputs).

        Args:
            X: shape (samples, features).
        """
        return self._compute_outputs(PredictStep, X)[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², averaged over the outputs. For several quantiles, their mean pinball D².

        Args:
            X: shape (samples, features).
            y: shape (samples,) or (samples, outputs).
            sample_weight: shape (samples,).
        """
        y, predictions, weights = self._get_metric_arguments(X, y, sample_weight)
        return self._compute_score(predictions, y, weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _get_loss(self) -> losses.Loss:
        if isinstance(self.loss, losses.Loss):
            return self.loss
        if isinstance(self.loss, tuple | list | int):
            raise ValueError(
                f"the first argument is the loss: did you mean hidden_layer_sizes={self.loss}?"
            )
        if self.loss == "huber":
            return losses.Huber(self.delta)
        if self.loss == "quantile":
            return losses.Quantile(self.quantile)
        return get_choice("loss", self.loss, _LOSSES)

    def _encode_targets(
        self, y: Array, reset: bool, allow_missing_classes: bool, classes: Any
    ) -> Array:
        y = check_regression_targets(y)
        loss = self._get_loss()
        out_activation = "exp" if isinstance(loss, losses.LogLinkLoss) else "identity"
        if (level_count := len(losses.get_quantile_levels(loss))) > 1:
            if y.shape[1] != 1:
                raise ValueError(f"several quantiles need a y with one column, not {y.shape[1]}")
            y, out_activation = y.repeat(level_count, axis=1), "sort"
        if reset:
            self.n_outputs_, self.out_activation_ = y.shape[1], out_activation
        elif out_activation != self.out_activation_:
            raise ValueError(
                "loss cannot change to or from 'poisson', 'gamma', 'tweedie' or several quantiles "
                f"when training resumes: it is now {loss!r}. Call fit with warm_start=False to "
                "reinitialize the model."
            )
        elif y.shape[1] != self.n_outputs_:
            source = "quantiles" if level_count > 1 else "columns"
            raise ValueError(f"y has {y.shape[1]} {source}, but the model has {self.n_outputs_}")
        if isinstance(loss, losses.LogLinkLoss):
            loss.check_minimum_target("y", y.min())
        return y

    def _drop_target_outliers(
        self, backend: Backend, data: ValidatedData, earlier: Statistics | None
    ) -> ValidatedData:
        """The true target of such a row is unknown, so no clipped value can replace it."""
        if not self.standardize or (earlier and self.standardizer_.y_scaling.contains(data.y)):
            return data
        is_outlier = find_target_outliers(data.y, earlier)
        if not is_outlier.any():
            return data
        inlier_rows = np.flatnonzero(~is_outlier.any(axis=1))
        if not inlier_rows.size:
            raise ValueError(
                f"every row of y holds a missing-value code such as {data.y[is_outlier][0]:g}: "
                "skip this batch"
            )
        return data.take_rows(backend, inlier_rows)

    def _get_target_scaling(self) -> TargetScaling:
        is_robust = isinstance(self._get_loss(), _ROBUST_LOSS_TYPES)
        return TargetScaling.ROBUST if is_robust else TargetScaling.STANDARD

    def _compute_baseline_loss(self, data: ValidatedData) -> float:
        _, y, weights = data
        logits = np.average(y, axis=0, weights=weights)
        if self.out_activation_ == "exp":
            logits = np.log(np.maximum(logits, 1e-300))
        logits = np.broadcast_to(logits, y.shape)
        activation = self.network_.layers[-1].activation
        row_losses, _ = self._get_loss().value_and_delta(np, activation, logits.T, y.T)
        return float(np.average(row_losses, weights=weights))

    def _compute_score(self, outputs: Array, y: Array, weights: Array | None) -> float:
        if self.out_activation_ != "sort":
            return float(r2_score(y, outputs, sample_weight=weights))
        target = np.reshape(y, (len(y), -1))[:, 0]  # The encoded y repeats it for each level.
        levels = losses.get_quantile_levels(self._get_loss())
        scores = [
            d2_pinball_score(target, column, sample_weight=weights, alpha=level)
            for level, column in zip(levels, outputs.T, strict=True)
        ]
        return float(np.mean(scores))
