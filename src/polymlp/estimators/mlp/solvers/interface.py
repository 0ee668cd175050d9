"""The configuration, inputs and state that every solver takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from polymlp.data.validation import NormalizedWeights
from polymlp.estimators.validation import ValidatedData
from polymlp.losses import Loss
from polymlp.optimizers import Optimizer
from polymlp.types import Array


@dataclass(frozen=True)
class SolverConfig:
    """The validated parameters of one `fit` or `partial_fit`, under scikit-learn's names."""

    optimizer: Optimizer | None
    """None for L-BFGS."""
    schedule: str
    """ "constant", "invscaling" or "adaptive"."""
    learning_rate_init: float
    power_t: float
    batch_size: int | None
    """None for "auto"."""
    max_iter: int
    max_fun: int
    tol: float
    n_iter_no_change: float
    early_stopping: bool
    shuffle: bool
    dropout: Any
    verbose: bool
    callback: Callable[[], bool] | None
    """Called after each iteration. True stops the solver."""
    is_incremental: bool
    """Whether the caller runs one epoch per call, so that convergence cannot be assessed."""


@dataclass(frozen=True)
class SolverInputs:
    """Standardized data, and the objective to minimize on it."""

    training: ValidatedData
    """The mean of its weights is about 1."""
    validation: ValidatedData | None
    loss: Loss
    l2: float
    """The penalty is l2 ‖W‖² / 2 on the summed loss of each batch."""
    reported_loss_scale: float
    """The factor from `loss` to scikit-learn's, which averages squared error over outputs."""
    is_standardized: bool
    has_standardized_targets: bool
    compute_baseline_loss: Callable[[ValidatedData], float]
    """Returns the loss of the best constant prediction."""
    compute_score: Callable[[Array, Array, Array | None], float]
    """Returns the accuracy or R² of (outputs, y, weights), which are on the host."""

    @property
    def row_count(self) -> int:
        return len(self.training.y)

    @property
    def weights(self) -> NormalizedWeights | None:
        weights = self.training.weights
        return None if weights is None else NormalizedWeights(weights)


@dataclass
class SolverState:
    """The progress of training, which the solvers update and later calls resume from."""

    iteration_count: int = 0
    """In the latest call."""
    sample_count: int = 0
    """Summed over all epochs."""
    loss: float = math.nan
    loss_curve: list[float] = field(default_factory=list)
    best_loss: float | None = None
    validation_loss_curve: list[float] | None = None
    validation_scores: list[float] | None = None
    best_validation_score: float | None = None
    lowest_monitored_loss: float = math.inf
    """The validation loss with early stopping, and otherwise the training loss."""
    no_improvement_count: int = 0
    learning_rate_scale: float = 1.0
    """The factor of the "adaptive" schedule."""
    has_trained_weights: bool = False
    """Whether `fit` or an assignment set the weights, so that rescaling must preserve them."""

    def reset_early_stopping(self) -> None:
        self.lowest_monitored_loss = math.inf
        self.no_improvement_count = 0
        self.learning_rate_scale = 1.0
        self.best_validation_score = None

    def record_iteration(self, loss: float, verbose: bool) -> None:
        self.loss = loss
        self.loss_curve.append(loss)
        self.iteration_count += 1
        if verbose:
            print(f"Iteration {self.iteration_count}, loss = {loss:.8f}")

    def record_validation(self, loss: float, score: float, verbose: bool) -> None:
        if self.validation_scores is None or self.validation_loss_curve is None:
            self.validation_scores, self.validation_loss_curve = [], []
        self.validation_loss_curve.append(loss)
        self.validation_scores.append(score)
        if self.best_validation_score is None or score > self.best_validation_score:
            self.best_validation_score = score
        if verbose:
            print(f"Validation score: {score:f}, loss = {loss:.8f}")
