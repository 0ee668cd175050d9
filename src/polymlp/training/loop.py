"""The training loop. Networks, the MLP estimators and the tabular ensemble all run it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

from polymlp.training.trainer import EpochResult, Trainable


class EpochRunner(Protocol):
    """A `Trainer`, which documents these methods, or an `LbfgsTrainer`."""

    def iter_epochs(
        self, model: Trainable, epoch_count: int, allows_multi_epoch: bool, needs_epoch_states: bool
    ) -> Iterator[EpochResult]: ...

    def discard_programs(self) -> None: ...


class Callback:
    """A hook in the training loop. Users' functions are wrapped in `callbacks.UserCallbacks`."""

    needs_epoch_states = True
    """If False for all callbacks, one `on_epoch_end` may report several epochs."""
    may_modify_model = False
    """If True, each epoch is a separate program call, and custom functions are traced again."""

    def on_epoch_end(self, result: EpochResult) -> bool:
        """Called once the model has the state in `result`. Return True to stop training."""
        return False

    def on_train_end(self) -> None:
        """Called when the loop ends, also by an exception."""


def run_training_loop(
    model: Trainable, trainer: EpochRunner, epoch_count: int, callbacks: Sequence[Callback]
) -> None:
    """Train `model` for up to `epoch_count` epochs. An epoch that fails is not applied."""
    may_modify_model = any(callback.may_modify_model for callback in callbacks)
    needs_epoch_states = any(callback.needs_epoch_states for callback in callbacks)
    results = trainer.iter_epochs(model, epoch_count, not may_modify_model, needs_epoch_states)
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.on_train_end)  # They run in reverse order.
        for result in results:
            if apply_epoch(model, result, callbacks):
                break
            if may_modify_model:
                trainer.discard_programs()


def apply_epoch(model: Trainable, result: EpochResult, callbacks: Sequence[Callback]) -> bool:
    """Give `model` the state in `result`, and call every callback. Return True to stop training."""
    model.set_state(result.parameters, result.training_state)
    stop_requests = [callback.on_epoch_end(result) for callback in callbacks]
    return any(stop_requests)
