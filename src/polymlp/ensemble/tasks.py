"""Classification and regression tasks: an ensemble's targets, loss and error metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from scipy.special import logit

from polymlp.activations import Activation, Exp, Identity, Sigmoid, Softmax, softmax, softplus
from polymlp.losses import AbsoluteError, CrossEntropy, Loss
from polymlp.types import Array, Namespace

_LABEL_SMOOTHING = 0.03
_OUTPUTS_PER_TARGET = 10  # The mean, then the quantiles at 1/10, 2/10, ...
_QUANTILE_WEIGHT = 0.5  # Of all quantiles, relative to the mean. More makes the mean worse.
_MAX_ENCODING_TARGETS = 4
_NEGLIGIBLE_LOGIT = -50.0  # Its sigmoid is 0 to within rounding, but not subnormal in float32.
_MAX_LOG_RATIO = 30.0  # Of a prediction to the mean, so that squared gradients fit in float32.


class Task(Protocol):
    y: Array
    """Shape (rows, targets). With several targets, a gap is NaN, or −1 among class codes."""
    weights: Array
    is_classification: bool
    loss: Loss
    output_activation: Activation
    output_bias: Array
    """The initial logits."""
    encoding_targets: Array
    """Up to four centered values per row, which target encoding averages; 0 for a gap."""
    encoding_mask: Array
    """With the shape of `encoding_targets`: False for a gap."""

    def get_strata(self, groups: Array | None) -> Array:
        """Return each row's stratum for fold assignment. Rows with −1 are never held out."""

    def expand_targets(self, y: Array) -> Array:
        """Expand rows in the form of `self.y` to one column per output."""

    def compute_errors(self, outputs: Array, y: Array) -> Array:
        """Return the error of each row of `outputs`."""


@dataclass(frozen=True)
class MaskedLoss(Loss):
    """`loss`, without the outputs whose target is NaN. They and their targets are replaced by 0."""

    loss: Loss
    zero_logit: float = 0.0
    """The logit for which the output is 0."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        is_observed = y == y
        return self.loss(xp, xp.where(is_observed, a, 0.0), xp.where(is_observed, y, 0.0))

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        is_observed = y == y
        z, y = xp.where(is_observed, z, self.zero_logit), xp.where(is_observed, y, 0.0)
        losses, δ = self.loss.value_and_delta(xp, f, z, y)
        return losses, xp.where(is_observed, δ, 0.0)


class ClassificationTask:
    """Class labels, smoothed toward the class priors.

    One target has a softmax. Several have a sigmoid for each class of each.
    """

    is_classification = True

    def __init__(self, codes: Array, class_counts: list[int], weights: Array) -> None:
        self.y, self.weights, self._class_counts = codes, weights, class_counts
        is_observed = codes >= 0
        self.loss: Loss = CrossEntropy()
        if not is_observed.all():
            self.loss = MaskedLoss(self.loss, _NEGLIGIBLE_LOGIT)
        self.output_activation: Activation = Softmax() if len(class_counts) == 1 else Sigmoid()
        self._first_columns = np.cumsum([0, *class_counts[:-1]])
        column_targets = np.repeat(np.arange(len(class_counts)), class_counts)
        gap_column = len(column_targets)
        self._columns = np.where(is_observed, codes + self._first_columns, gap_column)
        totals = np.bincount(self._columns.ravel(), np.repeat(weights, len(class_counts)))
        priors = totals[:gap_column] / (weights @ is_observed)[column_targets]
        self._smoothing_targets = (_LABEL_SMOOTHING * priors).astype(np.float32)
        self.log_priors = np.log(priors.clip(1e-12))
        self.output_bias = (
            self.log_priors if len(class_counts) == 1 else logit(priors.clip(1e-12, 0.999))
        )
        encoded_count = min(_MAX_ENCODING_TARGETS, len(priors) - 1)
        frequent_columns = np.argsort(-priors, kind="stable")[:encoded_count]
        frequent_targets = column_targets[frequent_columns]
        self.encoding_mask = is_observed[:, frequent_targets]
        has_class = self._columns[:, frequent_targets] == frequent_columns
        self.encoding_targets = (has_class - priors[frequent_columns]) * self.encoding_mask

    def get_strata(self, groups: Array | None) -> Array:
        # A member that held out the only group of a class would never see that class.
        groups = np.arange(len(self.y)) if groups is None else groups
        pairs = np.unique(self._columns * len(groups) + groups[:, None])
        has_one_group = np.bincount(pairs // len(groups)) == 1
        is_needed = (has_one_group[self._columns] & (self.y >= 0)).any(axis=1)
        return np.where(is_needed, -1, self._columns[:, 0])

    @staticmethod
    def split_logits(outputs: Array, class_counts: list[int], xp: Namespace = np) -> list[Array]:
        """Return, for each target, the logits whose softmax gives its probabilities."""
        if len(class_counts) == 1:
            return [outputs]
        log_p = -softplus(xp, -outputs)  # log σ
        boundaries = accumulate(class_counts, initial=0)
        return [log_p[:, start:stop] for start, stop in pairwise(boundaries)]

    def expand_targets(self, y: Array) -> Array:
        smoothed = np.tile(self._smoothing_targets, (len(y), 1))
        columns = np.maximum(y, 0) + self._first_columns
        smoothed[np.arange(len(y))[:, None], columns] += 1 - _LABEL_SMOOTHING
        if (is_gap := y < 0).any():
            smoothed[np.repeat(is_gap, self._class_counts, axis=1)] = np.nan
        return smoothed

    def compute_errors(self, outputs: Array, y: Array) -> Array:
        """The log loss, summed over the targets."""
        errors = np.zeros(len(y))
        for z, codes in zip(self.split_logits(outputs, self._class_counts), y.T):
            # NumPy reduces a short axis slowly if it is the innermost.
            _, shifted, total = softmax(np, np.ascontiguousarray(z.T))
            log_p = shifted[codes, np.arange(len(y))] - np.log(total).ravel()
            errors -= np.where(codes < 0, 0, log_p)
        return errors


@dataclass(frozen=True)
class SinhDeviance(Loss):
    """For y = asinh u: minimal where sinh a is the mean of u, and relative where u is large.

    This is the quasi-likelihood whose variance is cosh² a. Far from 0 it is the gamma deviance.
    """

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        a = self._clip(xp, a)
        angle = 2 * xp.atan(xp.sinh((a - y) / 2) / xp.cosh((a + y) / 2))  # ∫ 1 / cosh, y to a
        return xp.sum(xp.log(xp.cosh(a) / xp.cosh(y)) - xp.sinh(y) * angle, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        a = self._clip(xp, a)
        return (xp.sinh(a) - xp.sinh(y)) / xp.cosh(a)

    @staticmethod
    def _clip(xp: Namespace, a: Array) -> Array:
        return xp.minimum(xp.maximum(a, -40.0), 40.0)  # Otherwise cosh could overflow.


@dataclass(frozen=True)
class LogDeviance(Loss):
    """A Poisson, gamma or Tweedie `loss`, for `a` and `y` that are logarithms in `unit`s.

    For a small `unit`, this approaches half the squared error.
    """

    loss: Loss
    unit: float

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        losses, _ = self._compute_from_logarithms(xp, a, y)
        return losses / self.unit**2

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        _, δ = self._compute_from_logarithms(xp, a, y)
        return δ / self.unit

    def _compute_from_logarithms(self, xp: Namespace, a: Array, y: Array) -> tuple[Array, Array]:
        z = xp.minimum(xp.maximum(self.unit * a, -_MAX_LOG_RATIO), _MAX_LOG_RATIO)
        return self.loss.value_and_delta(xp, Exp(), z, xp.exp(self.unit * y))


@dataclass(frozen=True)
class MeanAndQuantiles(Loss):
    """`mean_loss` for each target's first output, and the pinball loss for the rest."""

    mean_loss: Loss
    nonzero_fraction: float = 1.0
    """If most targets are 0, so are the deciles. The levels then move up, to the others."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        is_quantile, mean_a, mean_y = self._mask_quantiles(xp, a, y)
        pinball = xp.where(is_quantile, self._compute_pinball_slopes(xp, a, y) * (a - y), 0.0)
        return xp.sum(pinball, axis=0) + self.mean_loss(xp, mean_a, mean_y)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        is_quantile, mean_a, mean_y = self._mask_quantiles(xp, a, y)
        pinball = self._compute_pinball_slopes(xp, a, y)
        return xp.where(is_quantile, pinball, self.mean_loss.derivative(xp, mean_a, mean_y))

    def compute_levels(self, xp: Namespace, a: Array) -> Array:
        """Return the quantile level of each output in `a`, or 0 for a mean; shape (outputs, 1)."""
        index = xp.arange(a.shape[0], dtype=a.dtype, device=getattr(a, "device", None))[:, None]
        rank = index - _OUTPUTS_PER_TARGET * xp.floor((index + 0.5) / _OUTPUTS_PER_TARGET)
        deciles = rank / _OUTPUTS_PER_TARGET
        if self.nonzero_fraction == 1:
            return deciles
        # The fraction above a level shrinks by a factor from 1, for the first, to the whole one.
        exponent = (rank - 1) / (_OUTPUTS_PER_TARGET - 2)
        factor = xp.exp(math.log(self.nonzero_fraction) * exponent)
        return xp.where(rank > 0, 1 - (1 - deciles) * factor, 0.0)

    def _mask_quantiles(self, xp: Namespace, a: Array, y: Array) -> tuple[Array, Array, Array]:
        """Return their mask, and `a` and `y` with 0 there, which adds nothing to `mean_loss`."""
        is_quantile = self.compute_levels(xp, a) > 0
        return is_quantile, xp.where(is_quantile, 0.0, a), xp.where(is_quantile, 0.0, y)

    def _compute_pinball_slopes(self, xp: Namespace, a: Array, y: Array) -> Array:
        weight = _QUANTILE_WEIGHT / (_OUTPUTS_PER_TARGET - 1)
        return weight * (xp.astype(a > y, a.dtype) - self.compute_levels(xp, a))


class RegressionTask:
    """Transformed targets, each with one output for its mean or median, and some for quantiles.

    Args:
        y: standardized targets or, for `SinhDeviance`, the asinh of scaled targets.
        weights: shape (rows,).
        loss: its `mean_loss` is `HalfSquaredError`, `AbsoluteError`, or a deviance of this module.
        to_mean_units: for `LogDeviance`, converts `y` to its logarithms.
    """

    is_classification = False
    QUANTILE_COUNT = _OUTPUTS_PER_TARGET - 1

    def __init__(
        self,
        y: Array,
        weights: Array,
        loss: MeanAndQuantiles,
        to_mean_units: Callable[[Array], Array] | None = None,
    ) -> None:
        self.y, self.weights, self._to_mean_units = y, weights, to_mean_units
        self._masked_loss = MaskedLoss(loss)
        self.loss: Loss = self._masked_loss if np.isnan(y).any() else loss
        self.output_activation: Activation = Identity()
        encoded = y[:, :_MAX_ENCODING_TARGETS]
        self.encoding_mask = ~np.isnan(encoded)
        self.encoding_targets = np.nan_to_num(encoded - _average_observed(encoded, weights))

        levels = loss.compute_levels(np, np.empty(_OUTPUTS_PER_TARGET))[:, 0]
        output_bias = np.nanquantile(y, levels, axis=0)
        match loss.mean_loss:
            case SinhDeviance():
                output_bias[0] = np.asinh(_average_observed(np.sinh(y), weights))
            case AbsoluteError():
                output_bias[0] = np.nanmedian(y, axis=0)
            case _:
                output_bias[0] = 0
        self.output_bias = output_bias.T.ravel()

    def get_strata(self, groups: Array | None) -> Array:
        return np.unique(self.y[:, 0], return_inverse=True)[1]

    @staticmethod
    def select_means(outputs: Array) -> Array:
        """Return the outputs that estimate the means, with shape (rows, targets)."""
        return outputs[:, ::_OUTPUTS_PER_TARGET]

    @staticmethod
    def select_quantiles(xp: Namespace, outputs: Array) -> Array:
        """Return the other outputs, with shape (rows, targets, `QUANTILE_COUNT`)."""
        indices = np.arange(outputs.shape[1]).reshape(-1, _OUTPUTS_PER_TARGET)
        return xp.take(outputs, indices[:, 1:], axis=1)

    def expand_targets(self, y: Array) -> Array:
        targets = np.repeat(y.astype(np.float32), _OUTPUTS_PER_TARGET, axis=1)
        if self._to_mean_units:
            self.select_means(targets)[:] = self._to_mean_units(y)
        return targets

    def compute_errors(self, outputs: Array, y: Array) -> Array:
        return self._masked_loss(np, outputs.T, self.expand_targets(y).T)


def _average_observed(y: Array, weights: Array) -> Array:
    """Return the weighted mean of each column of `y`, without its gaps."""
    return (weights @ np.nan_to_num(y)) / (weights @ ~np.isnan(y))
