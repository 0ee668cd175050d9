"""Batch sources: what the trainer reads an epoch's batches from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from polymlp.data.dataset import Dataset
from polymlp.programs import Batches
from polymlp.randomness import derive_epoch_keys
from polymlp.state import TrainingState
from polymlp.training.batch_layout import BatchLayout, LocalLayout, StepTable
from polymlp.types import Array

type RunCall = Callable[[Dataset, Batches, StepTable], None]
"""Trains on the batches of one program call."""

# Upper bounds on one multi-epoch call, which then takes up to about 0.2 s.
_MAX_MULTIPLY_ADDS, _MAX_STEPS, _MAX_ROWS = 2 * 10**9, 2**14, 2**19
# The multiply-adds that take as long as one activation, and as one parameter's update.
_ACTIVATION_COST, _UPDATE_COST = 32, 32


class BatchSource(ABC):
    data: Dataset | None = None
    """All the rows, if the source has them."""
    max_epochs_per_call = 1
    """Above 1 if `run_epochs` can pass several epochs to one program call."""

    @abstractmethod
    def run_epochs(self, state: TrainingState, epoch_count: int, run_call: RunCall) -> int:
        """Pass the batches of the epochs that follow `state` to `run_call`, in order.

        Returns this process's rows per epoch. The source calls the trainer, instead of being
        iterated, so that it can read on one thread while another trains.
        """

    def check_finite(self) -> None:  # noqa: B027
        """Raise if the data contains NaN or infinity. Called after a non-finite result."""

    def check_epoch(self, parameters: list[Array], mean_loss: float) -> None:  # noqa: B027
        """Raise to discard the epoch that gave `parameters` and this process's `mean_loss`."""


def get_shuffle_key(state: TrainingState, epoch_offset: int = 0) -> int:
    return derive_epoch_keys(state.seed, state.epoch_count + epoch_offset, 1)[0]


class ArraySource(BatchSource):
    """Rows that can be indexed: in memory, on the device or memory-mapped.

    Args:
        row_count: the rows of `data`, or 0 if it has only the placeholder of an empty shard.
    """

    data: Dataset

    def __init__(self, data: Dataset, row_count: int, layout: BatchLayout, shuffle: bool) -> None:
        self.data, self._row_count, self.layout, self._shuffle = data, row_count, layout, shuffle

    def enable_multi_epoch(self, parameter_count: int, unit_count: int) -> None:
        """Set `max_epochs_per_call`. Python's work per epoch can exceed a short epoch's."""
        if not (self.data.supports_multi_epoch and isinstance(self.layout, LocalLayout)):
            return
        row_count, step_count = self._row_count, self.layout.steps_per_epoch
        row_cost = parameter_count + _ACTIVATION_COST * unit_count
        epoch_cost = row_count * row_cost + step_count * _UPDATE_COST * parameter_count
        self.max_epochs_per_call = min(
            _MAX_MULTIPLY_ADDS // epoch_cost, _MAX_STEPS // step_count, _MAX_ROWS // row_count
        )

    def run_epochs(self, state: TrainingState, epoch_count: int, run_call: RunCall) -> int:
        if epoch_count > 1:
            run_call(self.data, *self.make_whole_epochs([state], epoch_count))
        else:
            shuffle_key = get_shuffle_key(state) if self._shuffle else None
            for batches, steps in self.layout.iter_calls(self.data, 0, shuffle_key):
                run_call(self.data, batches, steps)
        return self._row_count

    def make_whole_epochs(
        self, states: Sequence[TrainingState], epoch_count: int
    ) -> tuple[Batches, StepTable]:
        """Return one call on dense, resident data. A shuffled order has each state's in turn."""
        layout = self.layout
        assert isinstance(layout, LocalLayout)
        step_count, shuffle_keys = layout.steps_per_epoch, None
        if self._shuffle and step_count > 1:
            keys = [get_shuffle_key(state, i) for state in states for i in range(epoch_count)]
            shuffle_keys = np.array(keys, np.uint64)
        batches = self.data.make_multi_epoch_batches(layout.batch_size, epoch_count, shuffle_keys)
        epoch_offsets, indices = np.divmod(np.arange(epoch_count * step_count), step_count)
        sample_counts = layout.count_samples(self._row_count, indices)
        return batches, StepTable(indices, step_count, sample_counts, epoch_count, epoch_offsets)

    def check_finite(self) -> None:
        self.data.check_finite()
