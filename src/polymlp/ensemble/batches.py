"""The members' batches. Each has its own order of rows, without those of its fold."""

import numpy as np

from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.ensemble.intervals import IntervalSchedule
from polymlp.ensemble.members import Member
from polymlp.ensemble.model import Features, make_dataset
from polymlp.ensemble.tasks import Task
from polymlp.programs import Batches
from polymlp.state import TrainingState
from polymlp.training.batch_layout import StepTable
from polymlp.training.batch_sources import BatchSource, RunCall
from polymlp.types import Array

_MAX_CHUNK_ELEMENTS = 2**23  # Of the inputs and targets that are on the device at once.
_MAX_ROWS_PER_CALL = 2**22  # Of all members together. It bounds their row orders.


class MemberBatchSource(BatchSource):
    """Runs the current interval of `schedule`. A long table is read in random chunks of rows.

    Args:
        folds: shape (splits, rows). A member omits the rows that are in its fold in any split.
        members: those that are training. The trainer replaces this attribute as they stop.
    """

    def __init__(
        self,
        backend: Backend,
        features: Features,
        task: Task,
        folds: Array,
        members: list[Member],
        schedule: IntervalSchedule,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._backend, self._features, self._task, self._folds = backend, features, task, folds
        self.members, self._schedule = members, schedule
        self._batch_size, self._rng = batch_size, rng
        self._pending_rows = np.empty(0, np.int32)
        numerical_count, indicator_count = features.widths
        row_width = 2 * numerical_count + indicator_count + len(task.output_bias)
        rows_per_call = _MAX_ROWS_PER_CALL // len(members)
        if features.n_rows * row_width <= _MAX_CHUNK_ELEMENTS:
            self.data = self.load_rows(np.arange(features.n_rows))
        else:
            rows_per_call = min(rows_per_call, _MAX_CHUNK_ELEMENTS // row_width)
        self._steps_per_call = max(1, rows_per_call // batch_size)

    def load_rows(self, rows: Array) -> Dataset:
        """Return the input blocks, the targets and the weights, as `MemberObjective` reads them."""
        blocks = [block[:, ...] for block in self._features.select_blocks(rows)]
        y, weights = self._task.expand_targets(self._task.y[rows]), self._task.weights[rows]
        return make_dataset(self._backend, blocks, y=y, sample_weight=weights.astype(np.float32))

    def run_epochs(self, state: TrainingState, epoch_count: int, run_call: RunCall) -> int:
        batch_size, interval_steps = self._batch_size, self._schedule.stop - self._schedule.start
        for first_step in range(0, interval_steps, self._steps_per_call):
            indices = np.arange(first_step, min(first_step + self._steps_per_call, interval_steps))
            row_count = len(indices) * batch_size
            data, folds = self.data, self._folds
            if data is None:
                rows = self._take_rows(row_count)
                data, folds = self.load_rows(rows), folds[:, rows]
            orders = np.stack([_draw_order(member, folds, row_count) for member in self.members])
            order = self._backend.asarray(orders)
            batches = Batches(data.dense_arrays, batch_size, order, replica_count=len(orders))
            run_call(data, batches, StepTable(indices, interval_steps, batch_size))
        return interval_steps * batch_size

    def _take_rows(self, count: int) -> Array:
        """Return the next `count` rows of consecutive shuffled passes."""
        row_count = self._features.n_rows
        pass_count = -(-(count - len(self._pending_rows)) // row_count)
        permutations = [self._rng.permutation(row_count) for _ in range(pass_count)]
        rows = np.concat([self._pending_rows, *permutations], dtype=np.int32)
        self._pending_rows = rows[count:]
        return rows[:count]


def _draw_order(member: Member, folds: Array, count: int) -> Array:
    """Return `count` row indices, from shuffled passes over the other folds' rows."""
    is_trained = (folds != member.fold).all(axis=0)
    rows = np.flatnonzero(is_trained if is_trained.any() else ~is_trained)  # As for a single row.
    passes = np.broadcast_to(rows, (-(-count // len(rows)), len(rows)))
    return member.rng.permuted(passes, axis=1).ravel()[:count].astype(np.int32)
