"""A uniform sample of a stream's rows, to detect a loss that sorted chunks make misleading."""

import numpy as np

from polymlp.types import Array

_MIN_ROW_COUNT = 256
_MAX_ROW_COUNT = 4096
_MAX_SAMPLE_BYTES = 2**24
_MAX_SORTED_DISTANCE_RATIO = 0.95  # Between adjacent targets, relative to random pairs.
_MAX_LOSS_RATIO = 1.25  # Of the final weights on the sample, relative to the reported loss.
_MIN_RELEVANT_GAP = 0.05  # Relative to the loss on shuffled targets.
_MIN_GAP_STANDARD_ERRORS = 2


class StreamSample:
    """A reservoir sample: the rows with the lowest random priorities, in stream order."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._priorities = np.empty(0)
        self.arrays: list[Array] = []
        """The sampled rows of X, y and any sample weights. It is empty until `add_rows` runs."""

    def add_rows(self, *arrays: Array) -> None:
        """Add the stream's next rows. `arrays` are X, y and any weights, as NumPy arrays."""
        row_count = len(arrays[0])
        row_bytes = sum(array.nbytes for array in arrays) // row_count
        capacity = min(max(_MAX_SAMPLE_BYTES // row_bytes, _MIN_ROW_COUNT), _MAX_ROW_COUNT)
        old_count = len(self._priorities)
        priorities = np.concat([self._priorities, self._rng.random(row_count)])
        last_index = min(capacity, len(priorities)) - 1
        max_priority = np.partition(priorities, last_index)[last_index]
        is_kept = priorities <= max_priority
        self._priorities = priorities[is_kept]
        new_arrays = [array[is_kept[old_count:]] for array in arrays]
        if not self.arrays:
            self.arrays = new_arrays
            return
        old_arrays = [array[is_kept[:old_count]] for array in self.arrays]
        self.arrays = [np.concat(pair) for pair in zip(old_arrays, new_arrays)]

    def shuffle_targets(self) -> Array:
        """Return a copy of the sampled targets in random order."""
        return self._rng.permutation(self.arrays[1])

    def has_sorted_targets(self) -> bool:
        """Return whether, in any column, adjacent targets are closer together than random pairs."""
        adjacent_distance = _sum_adjacent_distances(self.arrays[1])
        random_distance = _sum_adjacent_distances(self.shuffle_targets())
        return bool(np.any(adjacent_distance < _MAX_SORTED_DISTANCE_RATIO * random_distance))


def _sum_adjacent_distances(y: Array) -> Array:
    return np.abs(np.diff(y, axis=0)).sum(axis=0, dtype=np.float64)


def require_representative_loss(reported_loss: float, losses: Array, shuffled_loss: float) -> None:
    """Raise a ValueError if the mean of `losses` significantly exceeds `reported_loss`.

    Args:
        reported_loss: the running mean of the loss over the epoch.
        losses: the loss of each sampled row for the epoch's final weights, with shape (rows,).
        shuffled_loss: their mean loss with shuffled targets, which sets the scale of the gap.
    """
    sample_loss = float(losses.mean())
    standard_error = float(losses.std()) / len(losses) ** 0.5
    gap = sample_loss - reported_loss
    min_gap = max(_MIN_GAP_STANDARD_ERRORS * standard_error, _MIN_RELEVANT_GAP * shuffled_loss)
    if gap > min_gap and sample_loss > _MAX_LOSS_RATIO * reported_loss:
        raise ValueError(
            "the chunks are sorted or grouped by y, so the network fits only the latest rows: the "
            f"epoch's running loss is {reported_loss:.3g}, but its final weights have a loss of "
            f"{sample_loss:.3g} on a sample of all rows. The epoch is discarded. Shuffle the rows "
            "across chunks, yield short chunks in random order, or pass memory-mapped X and y"
        )
