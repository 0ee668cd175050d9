"""The trainer of a fit with `LBFGS`. An epoch is several iterations on all the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from polymlp.optimizers import LBFGS
from polymlp.state import TrainingState
from polymlp.training.lbfgs import CurvaturePair, FlatObjective, Minimizer
from polymlp.training.monitor import LossMonitor
from polymlp.training.trainer import EpochResult, Trainable
from polymlp.types import Array, Namespace


class LbfgsTrainer:
    """The moments of its training state are s and y of each curvature pair, followed by zeros.

    Args:
        make_objective: returns the objective for the model as it is at that time.
    """

    def __init__(
        self, optimizer: LBFGS, make_objective: Callable[[], FlatObjective], monitor: LossMonitor
    ) -> None:
        self._optimizer, self._make_objective, self._monitor = optimizer, make_objective, monitor
        self._is_stale = True

    def discard_programs(self) -> None:
        """Start the next epoch from the model again, which a callback may have changed."""
        self._is_stale = True
        self._monitor.evaluator.discard_program()

    def iter_epochs(
        self, model: Trainable, epoch_count: int, allows_multi_epoch: bool, needs_epoch_states: bool
    ) -> Iterator[EpochResult]:
        """Yield the result of each epoch, up to `epoch_count` or until the loss has converged."""
        optimizer, xp = self._optimizer, model.backend.xp
        for _ in range(epoch_count):
            with np.errstate(all="ignore"):
                if self._is_stale:
                    objective, self._is_stale = self._make_objective(), False
                    minimizer = self._start_minimizer(model, objective)
                iteration_count = self._run_iterations(minimizer)
            parameters = objective.get_parameters(minimizer.point.x)
            state = self._get_state(model, objective)
            state = replace(
                state,
                moments=self._convert_to_moments(xp, objective, minimizer),
                epoch_count=state.epoch_count + 1,
                step_count=state.step_count + iteration_count,
            )
            validation_scores = self._monitor.check_validation(parameters)
            yield EpochResult(parameters, state, [minimizer.point.scores], validation_scores)
            if iteration_count < optimizer.iterations_per_epoch:
                return

    def _get_state(self, model: Trainable, objective: FlatObjective) -> TrainingState:
        return model.training_state.reset_if_optimizer_changed(
            self._optimizer, model.backend.xp, objective.specs, model.get_parameters()
        )

    def _start_minimizer(self, model: Trainable, objective: FlatObjective) -> Minimizer:
        optimizer, xp, x = self._optimizer, model.backend.xp, objective.initial_vector
        state = self._get_state(model, objective)
        pairs = _convert_to_pairs(objective, state.moments, optimizer.n_moments)
        minimizer = Minimizer(xp, objective, x, optimizer.history_size, pairs)
        if not math.isfinite(minimizer.point.value + minimizer.compute_max_gradient()):
            self._monitor.raise_divergence()  # No later point can be like this.
        return minimizer

    def _run_iterations(self, minimizer: Minimizer) -> int:
        """Run one epoch, and return its number of iterations."""
        for count in range(self._optimizer.iterations_per_epoch):
            has_converged = minimizer.compute_max_gradient() <= self._optimizer.tolerance
            if has_converged or not minimizer.try_iteration():
                return count
        return self._optimizer.iterations_per_epoch

    def _convert_to_moments(
        self, xp: Namespace, objective: FlatObjective, minimizer: Minimizer
    ) -> list[Array]:
        vectors = [vector for s, y, _ in minimizer.pairs for vector in (s, y)]
        moments = [array for vector in vectors for array in objective.unflatten(vector)]
        if unused_count := self._optimizer.n_moments - len(vectors):
            moments += objective.unflatten(xp.zeros_like(minimizer.point.x)) * unused_count
        return moments


def _convert_to_pairs(
    objective: FlatObjective, moments: Sequence[Array], vector_count: int
) -> list[CurvaturePair]:
    vectors = map(objective.flatten, batched(moments, len(moments) // vector_count, strict=True))
    pairs = [CurvaturePair.from_changes(s, y) for s, y in batched(vectors, 2, strict=True)]
    return [pair for pair in pairs if pair.curvature > 0]
