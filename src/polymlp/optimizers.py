"""Update rules. An optimizer only describes one; the network keeps its state.

The updates use `*=` and `+=`, which save memory where arrays are mutable and rebind elsewhere.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from polymlp.argument_checks import check_boolean, check_integer, check_real
from polymlp.types import Array, Namespace, Scalars

type UpdateRule = Callable[
    [Namespace, Array, Array, list[Array], Scalars], tuple[Array, list[Array]]
]
"""A function like `Optimizer.update`."""

# Muon's constants, as in PyTorch.
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_MIN_MOMENTUM_NORM = 1e-7
_ADAM_UPDATE_RMS = 0.2  # Typical, in units of the learning rate.

_ELEMENTWISE_UPDATES: set[Callable[..., Any]] = set()


def mark_elementwise[Update: Callable[..., Any]](update: Update) -> Update:
    """Declare that an `update` is elementwise, and modifies p and the moments in place.

    Uncompiled steps may then apply it to joined arrays or to blocks of one, which is faster.
    """
    _ELEMENTWISE_UPDATES.add(update)
    return update


def is_elementwise(update: Callable[..., Any]) -> bool:
    return update in _ELEMENTWISE_UPDATES


@dataclass(frozen=True)
class Optimizer(ABC):
    """A built-in subclass declares `stable_name`, which identifies its state in saved files."""

    learning_rate: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    """Decoupled: each step first shrinks W, never b, by 1 − rate × weight_decay."""

    def __post_init__(self) -> None:
        check_real("learning_rate", self.learning_rate)
        check_real("weight_decay", self.weight_decay)

    @property
    @abstractmethod
    def n_moments(self) -> int:
        """The number of running averages per parameter."""

    @abstractmethod
    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        """Return the scalars that `update` needs at steps t = 1, 2, ..., computed on the host.

        `rate` is the scheduled learning rate. The update must be proportional to the scalar "rate".
        """

    @staticmethod
    @abstractmethod
    def update(
        xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        """Return parameter p and its moments after one step with gradient g."""

    @classmethod
    def get_hidden_matrix_update(cls) -> UpdateRule:
        """Return the update for the W of each dense layer but the first and the last."""
        return cls.update


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's formulas for momentum.

    Args:
        learning_rate: the step size.
        momentum: the decay of the velocity, from 0 up to but excluding 1.
        nesterov: whether to use Nesterov momentum.
        weight_decay: each step first multiplies W, never b, by 1 − learning rate × weight_decay.
    """

    stable_name = "SGD"
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("momentum", self.momentum, below=1)
        if check_boolean("nesterov", self.nesterov) and not self.momentum:
            raise ValueError("nesterov=True needs a momentum above 0")

    @property
    def n_moments(self) -> int:
        return 1 if self.momentum else 0

    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        lookahead = {"lookahead": float(self.momentum)} if self.nesterov else {}
        return {"rate": rate, "momentum": float(self.momentum), **lookahead}

    @staticmethod
    @mark_elementwise
    def update(
        xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        if moments:
            (velocity,) = moments
            velocity *= scalars["momentum"]
            velocity += g
            g = g + scalars["lookahead"] * velocity if "lookahead" in scalars else velocity
            moments = [velocity]
        p -= scalars["rate"] * g
        return p, moments


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with PyTorch's formulas and defaults. With `weight_decay`, it is AdamW.

    Args:
        learning_rate: the step size.
        betas: the decay rates of the first and second moments of the gradient.
        eps: added to the denominator of the update.
        weight_decay: each step first multiplies W, never b, by 1 − learning rate × weight_decay.
    """

    stable_name = "Adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.shape(self.betas) != (2,):
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), not {self.betas!r}")
        for beta in self.betas:
            check_real("each of betas", beta, below=1)
        object.__setattr__(self, "betas", tuple(self.betas))  # so that equal settings are equal
        if check_real("eps", self.eps) < 1e-30:
            raise ValueError("eps must be at least 1e-30, or a zero gradient would give 0 / 0")

    @property
    def n_moments(self) -> int:
        return 2

    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        # m̂ / (√v̂ + ε), with both bias corrections moved out of the arrays and into rate and ε.
        β1, β2 = map(float, self.betas)
        β2_root = np.sqrt(_compute_bias_correction(β2, t))
        return {
            "rate": rate * β2_root / _compute_bias_correction(β1, t),
            "ε": self.eps * β2_root,
            "β1": β1,
            "β2": β2,
            "1-β1": 1 - β1,  # subtracted here, in float64
            "1-β2": 1 - β2,
        }

    @staticmethod
    @mark_elementwise
    def update(
        xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        m, v = moments
        m *= scalars["β1"]
        m += scalars["1-β1"] * g
        v *= scalars["β2"]
        v += scalars["1-β2"] * g * g
        p -= m / (xp.sqrt(v) + scalars["ε"]) * scalars["rate"]
        return p, [m, v]


@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon on the W of each dense layer but the first and the last, and Adam on all the rest.

    Muon steps along the orthogonalized momentum. The formulas are those of PyTorch's `Muon` with
    `adjust_lr_fn="match_rms_adamw"`, so that one learning rate suits both rules.

    Args:
        learning_rate: the step size.
        momentum: the decay of Muon's mean gradient, from 0 up to but excluding 1.
        nesterov: whether Muon uses Nesterov momentum.
        betas: Adam's decay rates.
        eps: added to the denominator of Adam's update.
        weight_decay: each step first multiplies W, never b, by 1 − learning rate × weight_decay.
    """

    stable_name = "Muon"
    learning_rate: float = 0.01
    momentum: float = 0.95
    nesterov: bool = True
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("momentum", self.momentum, below=1)
        check_boolean("nesterov", self.nesterov)
        object.__setattr__(self, "betas", self._make_adam().betas)

    def _make_adam(self) -> Adam:
        return Adam(self.learning_rate, self.betas, self.eps)

    @property
    def n_moments(self) -> int:
        return 2  # For Adam. A hidden matrix leaves its second at 0.

    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        scalars = self._make_adam().compute_step_scalars(1.0, t)
        bias_correction, μ = scalars["rate"], float(self.momentum)
        return scalars | {
            "rate": rate * bias_correction,
            "1/bias_correction": 1 / bias_correction,  # It applies only to Adam.
            "1-μ": 1 - μ,
            "lookahead": 1 - μ if self.nesterov else 0.0,
        }

    update = staticmethod(Adam.update)

    @classmethod
    def get_hidden_matrix_update(cls) -> UpdateRule:
        return cls.update_hidden_matrix

    @staticmethod
    def update_hidden_matrix(
        xp: Namespace, W: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        m, unused = moments
        m += scalars["1-μ"] * (g - m)
        direction = orthogonalize(xp, m + scalars["lookahead"] * (g - m))
        # The elements of an orthogonal matrix have an RMS of 1 / √max(shape).
        scale = _ADAM_UPDATE_RMS * math.sqrt(max(W.shape))
        W -= scalars["rate"] * scalars["1/bias_correction"] * scale * direction
        return W, [m, unused]


def orthogonalize(xp: Namespace, G: Array) -> Array:
    """Return about U @ Vᵀ for G = U @ S @ Vᵀ: Newton-Schulz steps move each of S toward 1."""
    if G.shape[0] > G.shape[1]:  # The smaller Gram matrix gives the same result.
        return orthogonalize(xp, G.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    norm = xp.sqrt(xp.sum(G * G))
    X = G / xp.maximum(norm, _MIN_MOMENTUM_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        A = X @ X.mT
        B = b * A + c * (A @ A)
        X = a * X + B @ X
    return X


@dataclass(frozen=True, kw_only=True)
class LBFGS:
    """Limited-memory BFGS: a quasi-Newton method on all the rows at once, with a line search.

    It has no learning rate, and ignores `batch_size` and `shuffle`. The fit ends early once the
    gradient is within `tolerance`, or no step lowers the loss in the network's dtype.

    Args:
        iterations_per_epoch: each iteration takes one pass over the data, or occasionally more.
        history_size: the number of past iterations from which the curvature is estimated.
        tolerance: the largest magnitude of a gradient element that counts as converged.
    """

    stable_name = "LBFGS"
    iterations_per_epoch: int = 20
    history_size: int = 10
    tolerance: float = 1e-7

    def __post_init__(self) -> None:
        check_integer("iterations_per_epoch", self.iterations_per_epoch)
        check_integer("history_size", self.history_size)
        check_real("tolerance", self.tolerance)

    @property
    def n_moments(self) -> int:
        return 2 * int(self.history_size)  # The changes of the parameter and of its gradient.


def _compute_bias_correction(β: float, t: Array) -> Array:
    """1 − βᵗ, without computing a βᵗ that is too small to matter: underflow is slow."""
    return 1 - np.exp(np.maximum(t * np.log(max(β, 1e-300)), -50.0))
