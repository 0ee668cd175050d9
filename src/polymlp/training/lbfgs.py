"""L-BFGS on the full batch, for `Network.fit` and the MLP estimators.

The iterates are those of SciPy's L-BFGS-B without bounds. All vectors stay on the device.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

from polymlp.data.dataset import Dataset
from polymlp.model import Model
from polymlp.packing import split_flat_array
from polymlp.training.gradients import RepeatedFullBatchLoss
from polymlp.training.history import Scores
from polymlp.training.line_search import Trial, search_line
from polymlp.training.objective import SupervisedObjective
from polymlp.types import Array, Namespace

_MIN_CURVATURE_RATIO = 2.0**-52  # Of s·y to the decrease that the gradient predicts.


class Point(NamedTuple):
    x: Array
    value: float
    gradient: Array
    scores: Scores
    """The metrics, and the loss without the penalty."""


class FlatObjective:
    """The mean loss on `data`, as a function of one vector of all the trainable parameters.

    Args:
        l2: the penalty l2 ‖W‖² / 2 is added to the summed loss.
    """

    def __init__(
        self, model: Model, data: Dataset, objective: SupervisedObjective, l2: float
    ) -> None:
        self._xp, self._loss = model.backend.xp, RepeatedFullBatchLoss(model, data, objective)
        self._parameters = model.get_parameters()
        self.specs = model.module.parameter_specs
        specs = self.specs.values()
        self._is_trainable = [spec.trainable for spec in specs]
        self._shapes = [spec.shape for spec in specs if spec.trainable]
        self.initial_vector = self.flatten(compress(self._parameters, self._is_trainable))
        self._penalty_factors = None
        if l2:
            factors = [
                self._xp.full_like(p, spec.weight_decay_scale * l2 / data.row_count)
                for p, spec in zip(self._parameters, specs)
            ]
            self._penalty_factors = self.flatten(compress(factors, self._is_trainable))

    def __call__(self, x: Array) -> Point:
        scores, gradients = self._loss(self.get_parameters(x))
        value, gradient = scores.loss, self.flatten(gradients)
        if self._penalty_factors is not None:
            penalty_gradient = self._penalty_factors * x
            value += float(penalty_gradient @ x) / 2
            gradient += penalty_gradient
        return Point(x, value, gradient, scores)

    def flatten(self, arrays: Iterable[Array]) -> Array:
        """Return a new vector, from one array for each trainable parameter."""
        return self._xp.concat(list(arrays), axis=None)

    def unflatten(self, vector: Array) -> list[Array]:
        return split_flat_array(self._xp, vector, self._shapes)

    def get_parameters(self, x: Array) -> list[Array]:
        """Return all the model's parameters at `x`, including the frozen ones."""
        arrays = iter(self.unflatten(x))
        pairs = zip(self._parameters, self._is_trainable)
        return [next(arrays) if is_trainable else p for p, is_trainable in pairs]


class CurvaturePair(NamedTuple):
    """The change s of x, and the change y of the gradient, in one iteration."""

    s: Array
    y: Array
    curvature: float
    """s·y"""

    @classmethod
    def from_changes(cls, s: Array, y: Array) -> CurvaturePair:
        return cls(s, y, float(s @ y))


class Minimizer:
    """Minimizes `objective` from `x`, one iteration at a time.

    Args:
        history_size: the number of curvature pairs to keep.
        pairs: those of earlier iterations, the oldest first.
    """

    def __init__(
        self,
        xp: Namespace,
        objective: Callable[[Array], Point],
        x: Array,
        history_size: int,
        pairs: Iterable[CurvaturePair] = (),
    ) -> None:
        self._xp, self._objective = xp, objective
        self.point = objective(x)
        self.pairs = deque(pairs, history_size)
        self.evaluation_count = 1

    def compute_max_gradient(self) -> float:
        """Return the largest magnitude in the gradient. It is NaN if any element is."""
        return float(self._xp.max(abs(self.point.gradient)))

    def try_iteration(self) -> bool:
        """Move to a lower value. Return False, and change nothing, if none can be found."""
        if self.pairs and self._try_line_search(self._compute_direction(), 1.0, False):
            return True
        gradient = self.point.gradient
        if not 0 < (scale := self.compute_max_gradient()) < math.inf:
            return False
        direction = gradient / -scale  # So that its norm cannot overflow.
        return self._try_line_search(direction, float(direction @ direction) ** -0.5, True)

    def _compute_direction(self) -> Array:
        """Return −H @ gradient, for the inverse Hessian H that the pairs estimate."""
        q = -self.point.gradient
        alphas = []
        for s, y, curvature in reversed(self.pairs):
            α = float(s @ q) / curvature
            q -= α * y
            alphas.append(α)
        _, y, curvature = self.pairs[-1]
        q *= curvature / (y @ y)
        for s, y, curvature in self.pairs:
            β = float(y @ q) / curvature
            q += (alphas.pop() - β) * s
        return q

    def _try_line_search(self, direction: Array, first_step: float, is_restart: bool) -> bool:
        start = self.point
        slope = float(start.gradient @ direction)
        if not slope < 0:
            return False
        points = {}

        def evaluate(step: float) -> Trial:
            point = points[step] = self._objective(start.x + step * direction)
            self.evaluation_count += 1
            return Trial(step, point.value, float(point.gradient @ direction))

        step, value, _ = search_line(evaluate, Trial(0.0, start.value, slope), first_step)
        if not value < start.value:
            return False
        self.point = end = points[step]
        if is_restart:
            self.pairs.clear()
        pair = CurvaturePair.from_changes(end.x - start.x, end.gradient - start.gradient)
        if _MIN_CURVATURE_RATIO * step * -slope < pair.curvature < math.inf:
            self.pairs.append(pair)
        return True
