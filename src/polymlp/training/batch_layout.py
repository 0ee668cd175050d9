"""Which rows form each batch: in a single process, or on one rank of a data-parallel fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polymlp.data.dataset import Dataset
from polymlp.programs import Batches
from polymlp.training.distributed import Communicator
from polymlp.types import Array


class StepTable(NamedTuple):
    """The steps of one program call. Each array has one value per step."""

    index: Array
    """Within the step's epoch."""
    steps_per_epoch: int
    """0 for a stream whose rows were not counted."""
    sample_count: Array | int
    """The rows in the batch, on all ranks together."""
    epoch_count: int = 1
    epoch_offset: Array | int = 0
    """The step's epoch, counted from the first epoch of the call."""
    first_sample: Array | None = None
    """On an MPI rank, the position of its first row in the global batch."""


class BatchLayout(ABC):
    """Divides an epoch's rows into batches. The rows may arrive in several buffers.

    Args:
        total_row_count: the rows per epoch on all ranks together, or 0 if they were not counted.
    """

    def __init__(self, batch_size: int, total_row_count: int) -> None:
        self.batch_size, self.total_row_count = batch_size, total_row_count
        self.steps_per_epoch = -(-total_row_count // batch_size)

    @abstractmethod
    def count_whole_batches(self, first_step: int, row_count: int) -> tuple[int, int]:
        """Return how many batches `row_count` rows fill from `first_step` on, and their rows."""

    @abstractmethod
    def iter_calls(
        self, data: Dataset, first_step: int, shuffle_key: int | None
    ) -> Iterator[tuple[Batches, StepTable]]:
        """Yield the program calls that train on `data`, starting at the epoch's `first_step`."""


class LocalLayout(BatchLayout):
    """Every batch but the epoch's last has `batch_size` rows."""

    def count_whole_batches(self, first_step: int, row_count: int) -> tuple[int, int]:
        step_count = row_count // self.batch_size
        return step_count, step_count * self.batch_size

    def iter_calls(
        self, data: Dataset, first_step: int, shuffle_key: int | None
    ) -> Iterator[tuple[Batches, StepTable]]:
        order = None
        if shuffle_key is not None and data.row_count > self.batch_size:
            order = data.make_shuffled_order(shuffle_key + first_step)
        start = 0
        for batches in data.iter_batches(self.batch_size, order):
            indices = np.arange(start, start := start + batches.n_steps)
            sample_counts = self.count_samples(data.row_count, indices)
            yield batches, StepTable(first_step + indices, self.steps_per_epoch, sample_counts)

    def count_samples(self, row_count: int, step_indices: Array) -> Array | int:
        """Return the batch sizes of these steps over `row_count` rows; an int if all are full."""
        size = self.batch_size
        return np.minimum(row_count - step_indices * size, size) if row_count % size else size


class ShardLayout(BatchLayout):
    """This rank's part of each global batch, padded to one size with rows that the step masks.

    Args:
        row_counts: the rows per epoch of every rank.
    """

    def __init__(
        self, batch_size: int, row_counts: Sequence[int], communicator: Communicator
    ) -> None:
        super().__init__(batch_size, sum(row_counts))
        self._communicator, self._rank_count = communicator, len(row_counts)
        self._local_sizes, self._first_samples = compute_shard_batch_sizes(
            row_counts, batch_size, communicator.rank
        )
        self._padded_size = max(1, int(self._local_sizes.max()))
        self._rows_before_step = np.cumulative_sum(self._local_sizes, include_initial=True)

    def count_whole_batches(self, first_step: int, row_count: int) -> tuple[int, int]:
        first_row = self._rows_before_step[first_step]
        # This includes any following steps in which this rank has no rows.
        stop_step = self._rows_before_step.searchsorted(first_row + row_count, "right") - 1
        return int(stop_step - first_step), int(self._rows_before_step[stop_step] - first_row)

    def iter_calls(
        self, data: Dataset, first_step: int, shuffle_key: int | None
    ) -> Iterator[tuple[Batches, StepTable]]:
        backend, communicator = data.backend, self._communicator
        step_count, used_count = self.count_whole_batches(first_step, data.row_count)
        local_sizes = self._local_sizes[first_step : first_step + step_count]
        rows = np.arange(data.row_count)
        if shuffle_key is not None and len(local_sizes) > 1:
            key = shuffle_key + first_step * self._rank_count + communicator.rank
            rows = backend.to_numpy(data.make_shuffled_order(key)[: data.row_count])
        order = np.zeros((len(local_sizes), self._padded_size), np.int32)  # Padding is row 0.
        is_sample = np.arange(self._padded_size) < local_sizes[:, None]
        order[is_sample] = rows[:used_count]  # The placeholder of an empty shard is not used.

        if first_step == 0:
            communicator.expect_all_reduces(self.steps_per_epoch)
        start = first_step
        for batches in data.iter_batches(self._padded_size, backend.asarray(order.ravel())):
            indices = np.arange(start, start := start + batches.n_steps)
            batches.exchange = communicator.exchange
            batches.scalars = {"sample_count": self._local_sizes[indices].astype(np.int32)}
            remaining_counts = self.total_row_count - indices * self.batch_size
            steps = StepTable(
                indices,
                self.steps_per_epoch,
                sample_count=np.minimum(remaining_counts, self.batch_size),
                first_sample=self._first_samples[indices],
            )
            yield batches, steps


def compute_shard_batch_sizes(
    row_counts: Sequence[int], batch_size: int, rank: int
) -> tuple[Array, Array]:
    """Return, for each step, the rows that `rank` contributes and those that lower ranks do.

    All shards are consumed at the same relative rate, and every batch but the last is full.
    """
    remaining_total = sum(row_counts)
    # Cumulative row counts at each step boundary: over all ranks, and over the unassigned ranks.
    boundaries = np.minimum(np.arange(0, remaining_total + batch_size, batch_size), remaining_total)
    unassigned = boundaries
    for row_count in row_counts[: rank + 1]:
        lower_ranks = boundaries - unassigned
        # Python integers, because the product can overflow int64.
        local = (unassigned.astype(object) * row_count // max(remaining_total, 1)).astype(int)
        unassigned = unassigned - local
        remaining_total -= row_count
    return np.diff(local), np.diff(lower_ranks)
