"""One progress bar for all networks. It counts the epochs of each, and shows the lowest loss."""

from dataclasses import dataclass

from polymlp.replicas.replica import Replica
from polymlp.training.history import History
from polymlp.training.loop import Callback
from polymlp.training.progress_bar import ProgressBar
from polymlp.training.trainer import EpochResult


class SharedProgress:
    """Adds a callback to each of `replicas`. `is_enabled` is as for `ProgressBar`."""

    def __init__(self, replicas: list[Replica], is_enabled: bool | None) -> None:
        total_count = sum(replica.remaining_epoch_count for replica in replicas)
        self._bar = ProgressBar(total_count, is_enabled)
        self._completed_count = 0
        self._best_history: History | None = None
        for replica in replicas:
            reporter = _Reporter(self, replica.history, replica.remaining_epoch_count)
            replica.callbacks.append(reporter)

    def add_epochs(self, count: int, history: History) -> None:
        self._completed_count += count
        best = self._best_history
        if history.loss and (best is None or history.loss[-1] < best.loss[-1]):
            self._best_history = history
        if self._best_history:
            self._bar.update(self._best_history, self._completed_count)

    def close(self) -> None:
        self._bar.close()


@dataclass
class _Reporter(Callback):
    progress: SharedProgress
    history: History
    epoch_count: int
    needs_epoch_states = False

    def on_epoch_end(self, result: EpochResult) -> bool:
        self.progress.add_epochs(len(result.training_scores), self.history)
        return False

    def on_train_end(self) -> None:
        if skipped_count := self.epoch_count - len(self.history.loss):
            self.progress.add_epochs(skipped_count, self.history)
