"""Learning-rate schedules.

A schedule maps the number of elapsed epochs, which can be fractional, to a factor that multiplies
the learning rate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.argument_checks import check_integer, check_real
from polymlp.types import Array


class Schedule(ABC):
    """A vectorized schedule. `fit` also accepts any function of one float, which is slower."""

    @abstractmethod
    def __call__(self, epoch: Array) -> Array:
        """Return the factor for each element of the NumPy array `epoch`, with the same shape."""


@dataclass(frozen=True)
class Cosine(Schedule):
    """Linear warmup from 0 to 1, then cosine decay to `floor`, restarting every `epochs` epochs.

    Args:
        epochs: the length of one cycle, including the warmup.
        warmup: the length of the warmup in epochs, below `epochs`.
        floor: the factor at the end of a cycle, in [0, 1).
    """

    stable_name = "Cosine"
    epochs: int
    warmup: float = 0.0
    floor: float = 0.0

    def __post_init__(self) -> None:
        epoch_count = check_integer("epochs", self.epochs)
        check_real("warmup", self.warmup, below=epoch_count)
        check_real("floor", self.floor, below=1)

    def __call__(self, epoch: Array) -> Array:
        t = epoch % self.epochs
        warmup_factor = t / (self.warmup or 1)
        angle = np.pi * (t - self.warmup) / (self.epochs - self.warmup)
        cosine_factor = (1 + np.cos(angle)) / 2
        decay_factor = self.floor + (1 - self.floor) * cosine_factor
        return np.where(t < self.warmup, warmup_factor, decay_factor)


@dataclass(frozen=True)
class Exponential(Schedule):
    """Continuous exponential decay, `factor ** epoch`.

    Args:
        factor: the ratio by which the learning rate changes per epoch.
    """

    stable_name = "Exponential"
    factor: float

    def __post_init__(self) -> None:
        check_real("factor", self.factor)

    def __call__(self, epoch: Array) -> Array:
        return self.factor**epoch


@dataclass(frozen=True)
class Staircase(Schedule):
    """Step decay, `factor ** (epoch // every)`.

    Args:
        every: the number of epochs between changes of the learning rate.
        factor: the ratio by which it changes each time.
    """

    stable_name = "Staircase"
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_integer("every", self.every)
        check_real("factor", self.factor)

    def __call__(self, epoch: Array) -> Array:
        return self.factor ** (epoch // self.every)


def evaluate_schedule(schedule: Callable[[Any], Any], time: Array) -> Array:
    """Return the unchecked float64 factor for each epoch in `time`."""
    if isinstance(schedule, Schedule):
        factors = schedule(time)
    else:
        factors = np.vectorize(schedule, otypes=[float])(time)
    return np.broadcast_to(factors, time.shape).astype(np.float64)
