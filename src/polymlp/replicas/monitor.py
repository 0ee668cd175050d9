"""The losses and metrics of a group. Each value in its `Scores` is an array by replica."""

from collections import defaultdict
from itertools import repeat
from typing import Any

import numpy as np

from polymlp.data.dataset import Dataset
from polymlp.replicas.replica import Replica
from polymlp.training.history import Scores
from polymlp.training.monitor import Evaluator
from polymlp.types import Array


def split_scores(scores: Scores) -> list[Scores]:
    """Return each replica's part of a group's scores."""
    arrays: list[Any] = [scores.loss, *scores.metrics.values()]
    losses, *metrics = (array.tolist() for array in arrays)
    rows = zip(*metrics) if metrics else repeat(())
    return [Scores(loss, dict(zip(scores.metrics, row))) for loss, row in zip(losses, rows)]


class ReplicaMonitor:
    """A `Monitor` that raises nothing: a replica with a non-finite result gets a loss of NaN."""

    def __init__(self, replicas: list[Replica]) -> None:
        model = replicas[0].model
        self._backend, self._replica_count = model.backend, len(replicas)
        self._objective = replicas[0].config.make_objective(model)
        indices_by_data = defaultdict(list)
        for index, replica in enumerate(replicas):
            if replica.inputs.validation:
                indices_by_data[replica.inputs.validation].append(index)
        self._indices_by_data: dict[Dataset, list[int]] = indices_by_data
        # Datasets that are sparse or streamed need other programs.
        self._evaluators: dict[Any, Evaluator] = defaultdict(
            lambda: Evaluator(model, self._objective)
        )

    def check_epochs(
        self,
        parameters: list[Array],
        moments: list[Array],
        output_sums: list[Array],
        row_count: int,
        includes_validation: bool,
    ) -> tuple[list[Scores], Scores | None]:
        """As for `LossMonitor`, but each of `output_sums` has shape (replicas, epochs)."""
        backend, xp = self._backend, self._backend.xp
        sums = [xp.sum(a, axis=tuple(range(1, a.ndim))) for a in parameters + moments]
        checksums = backend.to_numpy(xp.sum(xp.stack(sums), axis=0))  # Finite if all elements are.
        totals = backend.to_numpy(xp.stack(output_sums)).astype(np.float64)
        validation_scores = self._compute_validation_scores(parameters)
        if validation_scores:
            checksums = checksums + validation_scores.loss
        totals[0, ~np.isfinite(checksums), -1] = np.nan
        scores = [self._objective.make_scores(t, row_count) for t in totals.transpose(2, 0, 1)]
        return scores, validation_scores

    def _compute_validation_scores(self, parameters: list[Array]) -> Scores | None:
        """Evaluate each distinct dataset in one call, with the replicas that have it."""
        if not self._indices_by_data:
            return None
        backend, xp = self._backend, self._backend.xp
        totals: Array = np.zeros((1 + len(self._objective.metrics), self._replica_count))
        row_counts: Array = np.empty(self._replica_count)
        for data, indices in self._indices_by_data.items():
            evaluator = self._evaluators[data.needs_scipy, data.input_transform]
            selected = self._select_replicas(parameters, indices)
            for outputs in evaluator.iter_outputs(data, selected, len(indices)):
                totals[:, indices] += backend.to_numpy(xp.sum(xp.stack(outputs), axis=-1))
            row_counts[indices] = data.row_count
        return self._objective.make_scores(totals, row_counts)

    def _select_replicas(self, arrays: list[Array], indices: list[int]) -> list[Array]:
        first, last = indices[0], indices[-1]
        if last - first + 1 == len(indices):
            return [array[first : last + 1, ...] for array in arrays]
        device_indices = self._backend.asarray(np.array(indices, np.int32))
        return [self._backend.xp.take(array, device_indices, axis=0) for array in arrays]
