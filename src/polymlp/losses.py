"""Loss functions, each beside its derivative.

`xp` is the array API namespace. The logits `z`, the outputs `a` and the targets `y` have shape
(outputs, samples). Σ is the sum over the outputs, which gives one loss per sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from array_api_compat import device as get_device

from polymlp.activations import Activation, Exp, Identity, Sigmoid, Softmax, Sort, softmax, softplus
from polymlp.argument_checks import check_positive, check_real, get_choice
from polymlp.autodiff import compute_vjp
from polymlp.types import Array, Namespace

_MIN_POSITIVE_OUTPUT = 1e-30  # Keeps log a and 1 / a finite in float32.
_SOFTMAX_SUM_TOLERANCE = 1e-4


class Loss:
    """A loss function L(a, y) of the outputs `a` and the targets `y`.

    To define one, subclass this and implement `__call__(xp, a, y)` with the functions of the array
    API namespace `xp`. `a` and `y` have shape (outputs, samples), and `__call__` returns the loss
    of each sample, with shape (samples,). Unless you also implement `derivative`, it comes from
    automatic differentiation.
    """

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        """Return the loss of each sample, with shape (samples,)."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, xp, a, y)")

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        """Return ∂L/∂a for each sample, with the shape of `a`.

        Args:
            xp: the array API namespace.
            a: the outputs, with shape (outputs, samples).
            y: the targets, with the same shape.
        """
        return compute_vjp(xp, self, None, a, y)

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        """Return the losses, with shape (samples,), and δ = ∂L/∂z, with the shape of `z`.

        Args:
            xp: the array API namespace.
            f: the activation of the last layer.
            z: the logits, which are its pre-activations, with shape (outputs, samples).
            y: the targets, with the same shape.
        """
        a = f(xp, z)
        g = xp.astype(self.derivative(xp, a, y), z.dtype, copy=False)
        losses = xp.astype(self(xp, a, y), z.dtype, copy=False)
        return losses, f.delta(xp, g, z, a)

    def __init_subclass__(cls) -> None:
        """Restore the generic `value_and_delta` in a subclass that redefines the formula.

        An override such as that of `CrossEntropy` calls neither `__call__` nor `derivative`, so a
        subclass that inherited it would silently train with the formula of its base class.
        """
        attributes = vars(cls)
        redefines_formula = "__call__" in attributes or "derivative" in attributes
        if redefines_formula and "value_and_delta" not in attributes:
            cls.value_and_delta = Loss.value_and_delta  # type: ignore[method-assign]


@dataclass(frozen=True)
class SquaredError(Loss):
    """L = Σ (a − y)²."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sum((a - y) ** 2, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        return 2 * (a - y)


@dataclass(frozen=True)
class HalfSquaredError(Loss):
    """L = Σ (a − y)² / 2."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sum((a - y) ** 2, axis=0) / 2

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        return a - y


@dataclass(frozen=True)
class AbsoluteError(Loss):
    """L = Σ |a − y|."""

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sum(xp.abs(a - y), axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sign(a - y)


@dataclass(frozen=True)
class Huber(Loss):
    """L = Σ (a − y)² / 2 where |a − y| ≤ `delta`, continued linearly for larger errors.

    Args:
        delta: the absolute error at which the loss becomes linear. It must be positive.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_positive("delta", self.delta)

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        slope = self.derivative(xp, a, y)
        return xp.sum(slope * (a - y - slope / 2), axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        delta = float(self.delta)
        return xp.minimum(xp.maximum(a - y, -delta), delta)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, L = Σ max(q·(y − a), (1 − q)·(a − y)).

    Args:
        quantile: q, strictly between 0 and 1. The loss is minimal when this fraction of the targets
            is below the output. An increasing list such as [0.1, 0.5, 0.9] estimates several
            quantiles of one target, with one output each. The output activation "sort" keeps
            them from crossing.
    """

    quantile: float | Sequence[float] = 0.5

    def __post_init__(self) -> None:
        is_sequence = np.ndim(self.quantile) > 0
        values: Any = self.quantile if is_sequence else [self.quantile]
        levels = tuple(check_real("quantile", value, below=1) for value in values)
        if not levels or 0 in levels:
            raise ValueError(f"quantile must be above 0, not {self.quantile!r}")
        if any(lower >= upper for lower, upper in pairwise(levels)):
            raise ValueError(f"the quantiles must be in increasing order, not {list(levels)}")
        if is_sequence:
            object.__setattr__(self, "quantile", levels)  # So that the loss is hashable.

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        return xp.sum(self.derivative(xp, a, y) * (a - y), axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        if not isinstance(self.quantile, Sequence):
            return xp.astype(a > y, a.dtype) - float(self.quantile)
        q = xp.asarray(self.quantile, dtype=a.dtype, device=get_device(a))
        return xp.astype(a > y, a.dtype) - q[:, None]

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        # Each logit learns its own quantile. Through the sort, the outputs could swap roles from
        # one region of the inputs to the next, and would then meet at the boundaries.
        return super().value_and_delta(xp, Identity() if type(f) is Sort else f, z, y)


def get_quantile_levels(loss: Loss) -> tuple[float, ...]:
    """Return the level of each output if `loss` was given a list of quantiles, and otherwise ()."""
    if isinstance(loss, Quantile) and isinstance(loss.quantile, tuple):
        return loss.quantile
    return ()


def _clip_to_positive(xp: Namespace, a: Array) -> Array:
    return xp.where(a < _MIN_POSITIVE_OUTPUT, _MIN_POSITIVE_OUTPUT, a)


def _get_complement_targets(xp: Namespace, a: Array, y: Array) -> Array:
    """Return the weight of log(1 − a): 1 − y for sigmoid outputs, and 0 for a softmax."""
    if a.shape[0] == 1:
        return 1 - y
    is_softmax = xp.abs(xp.sum(a, axis=0, keepdims=True) - 1) < _SOFTMAX_SUM_TOLERANCE
    return xp.where(is_softmax, 0.0, 1 - y)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """L = −Σ y log a for softmax outputs, and −Σ [y log a + (1 − y) log(1 − a)] for sigmoids.

    Training computes it from the logits z, because log a is −∞ once a rounds to 0.

    `__call__` and `derivative` receive only the outputs a. They treat a sample as a softmax output
    if it has several values that sum to 1, and otherwise as independent sigmoid outputs.
    """

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        complement = _get_complement_targets(xp, a, y)
        log_a = xp.log(_clip_to_positive(xp, a))
        log_complement = xp.log(_clip_to_positive(xp, 1 - a))
        return -xp.sum(y * log_a + complement * log_complement, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        complement = _get_complement_targets(xp, a, y)
        return complement / _clip_to_positive(xp, 1 - a) - y / _clip_to_positive(xp, a)

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        if isinstance(f, Softmax):
            a, shifted, total = softmax(xp, z)
            negative_log_a = xp.log(total) - shifted
            return xp.sum(y * negative_log_a, axis=0), a - y
        # With a = σ(z), −log a = softplus(−z), and −log(1 − a) = softplus(z).
        losses = xp.sum(y * softplus(xp, -z) + (1 - y) * softplus(xp, z), axis=0)
        a = f(xp, z)
        return losses, a - y


class LogLinkLoss(Loss):
    """The base of the losses for an exp output, whose targets are not negative."""

    allows_zero_targets = True

    def check_minimum_target(self, argument_name: str, minimum: float) -> None:
        """Raise if `minimum`, the smallest target, is outside this loss's domain."""
        if minimum < 0 or (minimum == 0 and not self.allows_zero_targets):
            bound = "at least 0" if self.allows_zero_targets else "above 0"
            loss_name = type(self).__name__.lower()
            raise ValueError(
                f"{argument_name} must be {bound} for the {loss_name} loss, not {minimum:g}"
            )


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """Half the Poisson deviance, L = Σ [y log(y / a) − y + a], for an exp output.

    Training computes it from the logits z = log a.
    """

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        log_ratio = xp.log(xp.where(y > 0, y, 1.0)) - xp.log(_clip_to_positive(xp, a))
        return xp.sum(y * log_ratio - y + a, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        return 1 - y / _clip_to_positive(xp, a)

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        a = f(xp, z)
        log_y = xp.log(xp.where(y > 0, y, 1.0))  # y log y is 0 at y = 0.
        return xp.sum(y * (log_y - z) - y + a, axis=0), a - y


@dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """Half the gamma deviance, L = Σ [log(a / y) + y / a − 1], for an exp output and y > 0.

    Training computes it from the logits z = log a.
    """

    allows_zero_targets = False

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        ratio = y / _clip_to_positive(xp, a)
        return xp.sum(ratio - xp.log(ratio) - 1, axis=0)

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        a = _clip_to_positive(xp, a)
        return (1 - y / a) / a

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        log_ratio = xp.log(y) - z
        ratio = xp.exp(log_ratio)  # y / a
        return xp.sum(ratio - log_ratio - 1, axis=0), 1 - ratio


@dataclass(frozen=True)
class Tweedie(LogLinkLoss):
    """Half the Tweedie deviance, for an exp output and targets that are 0 or positive.

    L = Σ [y²⁻ᵖ / ((1 − p)(2 − p)) − y a¹⁻ᵖ / (1 − p) + a²⁻ᵖ / (2 − p)]. Training computes it from
    the logits z = log a.

    Args:
        power: p, strictly between 1 (the Poisson loss) and 2 (the gamma loss).
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        if not 1 < check_real("power", self.power) < 2:
            raise ValueError(
                f"power must be strictly between 1 and 2, not {self.power!r}. "
                "For 1 use the poisson loss, and for 2 the gamma loss"
            )

    def __call__(self, xp: Namespace, a: Array, y: Array) -> Array:
        losses, _ = self._compute_from_logits(xp, xp.log(_clip_to_positive(xp, a)), y)
        return losses

    def derivative(self, xp: Namespace, a: Array, y: Array) -> Array:
        a = _clip_to_positive(xp, a)
        _, δ = self._compute_from_logits(xp, xp.log(a), y)
        return δ / a

    def value_and_delta(
        self, xp: Namespace, f: Activation, z: Array, y: Array
    ) -> tuple[Array, Array]:
        return self._compute_from_logits(xp, z, y)

    def _compute_from_logits(self, xp: Namespace, z: Array, y: Array) -> tuple[Array, Array]:
        p = float(self.power)
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        target_term = xp.where(y > 0, xp.exp((2 - p) * log_y), 0.0)  # y²⁻ᵖ
        mixed_term = xp.where(y > 0, xp.exp(log_y + (1 - p) * z), 0.0)  # y a¹⁻ᵖ
        output_term = xp.exp((2 - p) * z)  # a²⁻ᵖ
        deviance = target_term / ((1 - p) * (2 - p)) - mixed_term / (1 - p) + output_term / (2 - p)
        return xp.sum(deviance, axis=0), output_term - mixed_term


LOSSES: dict[str, Loss] = {
    "squared_error": SquaredError(),
    "cross_entropy": CrossEntropy(),
    "absolute_error": AbsoluteError(),
    "huber": Huber(),
    "quantile": Quantile(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "tweedie": Tweedie(),
}


def get_loss(loss: str | Loss | None, output: Activation, n_out: int) -> Loss:
    """Return the `Loss` that `loss` specifies, after checking that it suits the last layer.

    Args:
        loss: a name in `LOSSES` or an instance. None selects cross-entropy for a softmax or sigmoid
            output, and squared error otherwise.
        output: the activation of the last layer.
        n_out: the number of outputs.
    """
    # The type must match exactly, because a subclass can compute a different function.
    outputs_probabilities = type(output) in (Softmax, Sigmoid)
    if loss is None:
        loss = "cross_entropy" if outputs_probabilities else "squared_error"
    if not isinstance(loss, Loss):
        loss = get_choice("loss", loss, LOSSES)
    if isinstance(loss, CrossEntropy) and not outputs_probabilities:
        raise ValueError(
            "cross_entropy requires a softmax or sigmoid output, "
            f"but the last layer's activation is {output.name}"
        )
    if isinstance(loss, LogLinkLoss) and type(output) is not Exp:
        raise ValueError(
            f"{type(loss).__name__.lower()} requires an exp output, "
            f"but the last layer's activation is {output.name}"
        )
    if (levels := get_quantile_levels(loss)) and len(levels) != n_out:
        raise ValueError(
            f"the quantiles {list(levels)} need one output each, but the network has {n_out}"
        )
    if isinstance(output, Softmax) and n_out == 1:
        raise ValueError("softmax over one output is always 1: use sigmoid, or two outputs")
    return loss
