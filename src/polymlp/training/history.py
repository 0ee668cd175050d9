"""The losses and metrics of one fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polymlp.plotting import plot_history


class Scores(NamedTuple):
    """Weighted means over the training rows of one epoch, or over the validation rows."""

    loss: float
    metrics: Mapping[str, float]


@dataclass
class History:
    """The losses of one call of `fit`: weighted means, without weight decay or the L2 penalty."""

    loss: list[float] = field(default_factory=list)
    """For each epoch, the mean of its batches' losses during training, with dropout applied."""
    validation_loss: list[float] = field(default_factory=list)
    """After each epoch; empty without validation data."""
    best_epoch: int | None = None
    """The index of the lowest validation loss."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """For each name in the `metrics` of `fit`, one value per epoch, computed as `loss` is."""
    validation_metrics: dict[str, list[float]] = field(default_factory=dict)
    """The same after each epoch, on the validation rows; empty without validation data."""
    diverged: bool = False
    """Whether `fit_networks` stopped this network because it diverged. `fit` raises instead."""

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss curves, on new Matplotlib axes or on `ax`, and return the axes."""
        return plot_history(self, ax)

    def record(self, training: Scores, validation: Scores | None) -> None:
        self.loss.append(training.loss)
        if training.metrics:
            _append_metrics(self.metrics, training)
        if validation is not None:
            if self.best_epoch is None or validation.loss < self.validation_loss[self.best_epoch]:
                self.best_epoch = len(self.validation_loss)
            self.validation_loss.append(validation.loss)
            _append_metrics(self.validation_metrics, validation)


def _append_metrics(curves: dict[str, list[float]], scores: Scores) -> None:
    for name, value in scores.metrics.items():
        curves.setdefault(name, []).append(value)
