"""Evaluating members on the rows that they hold out."""

from typing import NamedTuple

import numpy as np

from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.ensemble.members import Member
from polymlp.ensemble.model import Features, iter_member_outputs, make_dataset
from polymlp.ensemble.tasks import Task
from polymlp.nn.module import NamedArrays, PureModule
from polymlp.types import Array


class ValidationSet(NamedTuple):
    features: Features
    y: Array
    """In the form of `Task.y`."""
    weights: Array


class HeldOutRows(NamedTuple):
    """Rows of a `ValidationSet`, and the members that did not train on them."""

    rows: Array
    members: list[Member]


def list_held_out_rows(folds: Array, members: list[Member]) -> list[HeldOutRows]:
    """Return an entry for each fold that some of `members` hold out. `folds` has shape (rows,)."""
    return [
        HeldOutRows(np.flatnonzero(folds == fold), [m for m in members if m.fold == fold])
        for fold in sorted({member.fold for member in members})
    ]


class Validator:
    """Computes the outputs and the errors of members on rows of `data`."""

    def __init__(
        self,
        backend: Backend,
        module: PureModule,
        task: Task,
        data: ValidationSet,
        held_out: list[HeldOutRows],
    ) -> None:
        self.backend, self._module, self.task, self.data = backend, module, task, data
        self.held_out = [subset for subset in held_out if len(subset.rows)]
        with backend.current():
            self._datasets = [
                make_dataset(backend, data.features.select_blocks(rows))
                for rows, _ in self.held_out
            ]

    def evaluate_members(
        self, parameters: NamedArrays, numbers: list[int]
    ) -> dict[int, tuple[Array, float]]:
        """Return the held-out outputs and the error of each member in `numbers` that has rows."""
        results = {}
        for (rows, members), dataset in zip(self.held_out, self._datasets):
            if selected := [member.number for member in members if member.number in numbers]:
                for number, z in zip(selected, self.compute_outputs(parameters, selected, dataset)):
                    results[number] = z, self.compute_error(z, rows)
        return results

    def compute_outputs(self, parameters: NamedArrays, numbers: list[int], data: Dataset) -> Array:
        """Return the logits of the members in `numbers`, with shape (members, rows, outputs)."""
        with self.backend.current():
            arrays = [self.backend.asarray(array[numbers]) for array in parameters.values()]
            return np.concat(list(iter_member_outputs(self._module, arrays, data)), axis=1)

    def compute_error(self, outputs: Array, rows: Array) -> float:
        """Return the weighted mean error of `outputs`, which are those for `rows`."""
        with np.errstate(all="ignore"):  # A member may have diverged.
            errors = self.task.compute_errors(outputs, self.data.y[rows])
        weights = self.data.weights[rows]
        return float(weights @ errors / weights.sum())
