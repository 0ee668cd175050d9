"""Keeping each member's best checkpoint, stopping members, and weighting their kinds."""

from typing import NamedTuple

import numpy as np

from polymlp.ensemble.members import Member
from polymlp.ensemble.validation import Validator
from polymlp.errors import DivergenceError
from polymlp.nn.module import NamedArrays
from polymlp.types import Array

# A member stops after this many times the steps at which its error last fell by this fraction.
_STOPPING_STEP_RATIO, _MIN_IMPROVEMENT = 1.9, 0.005
_MIN_STOPPING_PROGRESS = 0.1  # The error can be flat until an interaction is found.
_GREEDY_ROUNDS_PER_KIND = 3
_GREEDY_SAMPLE_OUTPUTS, _MIN_GREEDY_SAMPLE_ROWS = 2**15, 1000  # These bound the search's time.


class OutOfFoldPredictions(NamedTuple):
    """Row indices into the evaluated data, with the outputs of members that held them out."""

    rows: Array
    outputs: Array


class CheckpointSelector:
    """Tracks the checkpoints of `members`. Its arrays are on the host, and indexed by number."""

    def __init__(self, validator: Validator, members: list[Member]) -> None:
        self._validator = validator
        self._kind_indices = np.array([member.kind_index for member in members])
        self._best_scores = np.full(len(members), np.inf)
        # Those of each member's last improvement by `_MIN_IMPROVEMENT`.
        self._reference_scores = np.full(len(members), np.inf)
        self._reference_steps = np.zeros(len(members))
        self._best_outputs: dict[int, Array] = {}
        self._latest_errors = np.full(len(members), np.nan)
        self.best_parameters: NamedArrays = {}
        self.mean_errors: list[float] = []
        """At each evaluation, the mean of the members' latest held-out errors, or NaN."""

    def record_checkpoint(self, parameters: NamedArrays, numbers: list[int], step: int) -> None:
        """Evaluate the members in `numbers`, and keep the `parameters` of those that improved."""
        results = self._validator.evaluate_members(parameters, numbers)
        errors = self._latest_errors
        for number, (_, error) in results.items():
            errors[number] = error if np.isfinite(error) else errors[number]
        self.mean_errors.append(_average_finite(errors) if results else np.nan)
        if not self.best_parameters:
            self.best_parameters = {name: array.copy() for name, array in parameters.items()}
        for number in numbers:
            # A member without held-out rows follows the others.
            outputs, error = results.get(number, (None, 0.0))
            # One fold is noisy, so the mean error of the member's kind counts equally.
            is_same_kind = self._kind_indices == self._kind_indices[number]
            score = error + _average_finite(errors[is_same_kind])
            if self._reference_scores[number] - score > _MIN_IMPROVEMENT * score:
                self._reference_scores[number], self._reference_steps[number] = score, step
            if score <= self._best_scores[number]:
                self._best_scores[number], self._best_outputs[number] = score, outputs
                for name, array in parameters.items():
                    self.best_parameters[name][number] = array[number]

    def should_stop(self, number: int, step: int, step_count: int) -> bool:
        has_stalled = step >= _STOPPING_STEP_RATIO * self._reference_steps[number]
        return bool(has_stalled and step >= _MIN_STOPPING_PROGRESS * step_count)

    def select_weights(self) -> tuple[Array, OutOfFoldPredictions]:
        """Return the weights, (1, members), and the out-of-fold outputs that they give.

        Each kind is selected once. Each round then selects one again: the kind that gives the
        lowest held-out error.
        """
        is_finite = all(np.isfinite(array).all() for array in self.best_parameters.values())
        if not (is_finite and np.isfinite(self._best_scores).all()):
            raise DivergenceError("training diverged: the weights are not finite")
        member_counts = np.bincount(self._kind_indices)
        counts = np.ones(len(member_counts))
        rows, kind_outputs = self._collect_outputs(len(counts))

        sample_size = max(_MIN_GREEDY_SAMPLE_ROWS, _GREEDY_SAMPLE_OUTPUTS // kind_outputs.shape[-1])
        sample = np.random.default_rng(0).permutation(len(rows))[:sample_size]
        sample_outputs = kind_outputs[:, sample].astype(np.float32)

        def compute_error(counts: Array) -> float:
            outputs = np.tensordot(np.float32(counts / counts.sum()), sample_outputs, 1)
            return self._validator.compute_error(outputs, rows[sample])

        for _ in range(_GREEDY_ROUNDS_PER_KIND * len(counts) if len(rows) else 0):
            counts = min(counts + np.eye(len(counts)), key=compute_error)
        kind_weights = counts / counts.sum()
        predictions = OutOfFoldPredictions(rows, np.tensordot(kind_weights, kind_outputs, 1))
        return (kind_weights / member_counts)[None, self._kind_indices], predictions

    def _collect_outputs(self, kind_count: int) -> tuple[Array, Array]:
        """Return all held-out rows, and each kind's mean outputs, (kinds, rows, outputs)."""
        rows = [np.empty(0, int)]
        outputs: list[Array] = [np.empty((kind_count, 0, len(self._validator.task.output_bias)))]
        for subset in self._validator.held_out:
            member_outputs = np.array([self._best_outputs[m.number] for m in subset.members])
            kinds = np.array([member.kind_index for member in subset.members])
            rows.append(subset.rows)
            outputs.append([member_outputs[kinds == k].mean(axis=0) for k in range(kind_count)])
        return np.concat(rows), np.concat(outputs, axis=1)


def _average_finite(errors: Array) -> float:
    finite_errors = errors[np.isfinite(errors)]
    return float(finite_errors.mean()) if len(finite_errors) else 0.0
