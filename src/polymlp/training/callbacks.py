"""The callbacks of `Network.fit`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polymlp.argument_checks import run_callbacks
from polymlp.model import Model
from polymlp.state import BestEpoch
from polymlp.training.distributed import Communicator
from polymlp.training.history import History
from polymlp.training.loop import Callback
from polymlp.training.monitor import LossMonitor
from polymlp.training.progress_bar import ProgressBar
from polymlp.training.schedule_clock import ScheduleClock
from polymlp.training.trainer import EpochResult
from polymlp.types import Array

_SAME_LOSS_TOLERANCE = 1e-5  # Relative. It allows for another backend, dtype or rank count.


class FitRecorder(Callback):
    """Records the losses in `history`, and in the training state what resuming this fit needs.

    Args:
        on_first_epoch: called once the first epoch has succeeded.
    """

    needs_epoch_states = False

    def __init__(
        self, model: Model, clock: ScheduleClock, end_epoch: int, on_first_epoch: Callable[[], None]
    ) -> None:
        self.history = History()
        self._model, self._clock, self._end_epoch = model, clock, end_epoch
        self._on_first_epoch = on_first_epoch
        self._initial_epoch_count = model.training_state.epoch_count

    def on_epoch_end(self, result: EpochResult) -> bool:
        self._update_training_state()
        if not self.history.loss:
            self._on_first_epoch()
        for scores in result.training_scores:
            self.history.record(scores, result.validation_scores)
        return False

    def on_train_end(self) -> None:
        if self._model.training_state.epoch_count != self._initial_epoch_count:
            self.record_resume_state()

    def record_resume_state(self) -> None:
        """Also recompute the schedule's key, which is too slow to do after every epoch."""
        self._clock.exclude_mutable_state()
        self._update_training_state()

    def _update_training_state(self) -> None:
        state, clock = self._model.training_state, self._clock
        actual = state.schedule, state.schedule_start, state.end_epoch, state.early_stop
        if actual != (clock.key, clock.start_epoch, self._end_epoch, None):
            self._model.training_state = replace(
                state,
                schedule=clock.key,
                schedule_start=clock.start_epoch,
                end_epoch=self._end_epoch,
                early_stop=None,
            )


class EarlyStopping(Callback):
    """Stops after `patience` epochs without a lower validation loss, and restores the best epoch.

    With `patience=None`, it only discards the best epoch that an interrupted fit left behind.
    """

    def __init__(self, model: Model, patience: int | None, monitor: LossMonitor) -> None:
        self._model, self._patience, self._monitor = model, patience, monitor
        self.needs_epoch_states = monitor.has_validation
        self._has_trained = False
        best = model.best_epoch if patience else None
        is_resumable = best and self._matches_validation_loss(
            best.snapshot.parameters, best.validation_loss
        )
        self.best_epoch = best if is_resumable else None

    def on_epoch_end(self, result: EpochResult) -> bool:
        scores, best = result.validation_scores, self.best_epoch
        if self._patience and scores and (best is None or scores.loss < best.validation_loss):
            self.best_epoch = BestEpoch(self._model.take_snapshot(), scores.loss)
        self._model.best_epoch = self.best_epoch
        self._has_trained = True
        return self.should_stop()

    def on_train_end(self) -> None:
        if self._has_trained:
            self.restore_best_epoch()

    def restore_best_epoch(self) -> None:
        if self.best_epoch:
            self._model.restore_snapshot(self.best_epoch.snapshot)
            self._model.best_epoch = None

    def count_epochs_since_best(self) -> int:
        assert self.best_epoch
        best_epoch_count = self.best_epoch.snapshot.training_state.epoch_count
        return self._model.training_state.epoch_count - best_epoch_count

    def should_stop(self) -> bool:
        if self.best_epoch is None or self._patience is None:
            return False
        return self.count_epochs_since_best() >= self._patience

    def has_already_stopped(self, end_epoch: int) -> bool:
        """Whether the model is the last checkpoint of this same fit, which stopped early."""
        state = self._model.training_state
        if not (self._patience and state.early_stop and state.end_epoch == end_epoch):
            return False
        epochs_since_best, loss = state.early_stop
        parameters = self._model.get_parameters()
        return epochs_since_best >= self._patience and self._matches_validation_loss(
            parameters, loss
        )

    def _matches_validation_loss(self, parameters: list[Array], expected_loss: float) -> bool:
        """Whether the validation data and the loss are still those that gave `expected_loss`."""
        loss = self._monitor.compute_validation_scores(parameters).loss
        return math.isclose(loss, expected_loss, rel_tol=_SAME_LOSS_TOLERANCE)


@dataclass
class Checkpoint(Callback):
    recorder: FitRecorder
    save: Callable[[], None]

    def on_epoch_end(self, result: EpochResult) -> bool:
        self.recorder.record_resume_state()
        self.save()
        return False


@dataclass
class ProgressReporter(Callback):
    bar: ProgressBar
    history: History
    needs_epoch_states = False

    def on_epoch_end(self, result: EpochResult) -> bool:
        self.bar.update(self.history)
        return False

    def on_train_end(self) -> None:
        self.bar.close()


@dataclass(frozen=True)
class ReadOnlyCallback:
    """Marks a function for `Network.fit(callbacks=...)` as one that never modifies the network."""

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class UserCallbacks(Callback):
    """Calls each of `functions` with `arguments`. If one returns True, all ranks stop.

    Args:
        check_model: raises if the functions have left the model in a state that cannot be trained.
    """

    def __init__(
        self,
        model: Model,
        functions: list[Callable[..., Any]],
        arguments: Sequence[Any],
        check_model: Callable[[], None],
        communicator: Communicator,
    ) -> None:
        self._model, self._functions, self._arguments = model, functions, arguments
        self._check_model, self._communicator = check_model, communicator
        self.needs_epoch_states = bool(functions)
        may_modify_here = not all(isinstance(f, ReadOnlyCallback) for f in functions)
        self.may_modify_model = any(communicator.all_gather(may_modify_here))

    def on_epoch_end(self, result: EpochResult) -> bool:
        model, communicator = self._model, self._communicator
        should_stop = any(communicator.all_gather(run_callbacks(self._functions, *self._arguments)))
        if self.may_modify_model:
            if communicator.exchange:
                parameters = communicator.broadcast(model.get_parameters())
                model.set_state(parameters, model.training_state)
            if not should_stop:
                self._check_model()
        return should_stop
