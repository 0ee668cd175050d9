"""One call of `Network.fit`: assembling the trainer and the callbacks, and running the loop."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from polymlp.config_key import get_config_key
from polymlp.data.column_order import ColumnNames, ColumnOrder
from polymlp.data.dataset import Dataset
from polymlp.filesystem import check_output_path
from polymlp.model import Model
from polymlp.optimizers import LBFGS
from polymlp.training.batch_sources import ArraySource, BatchSource
from polymlp.training.callbacks import (
    Checkpoint,
    EarlyStopping,
    FitRecorder,
    ProgressReporter,
    UserCallbacks,
)
from polymlp.training.config import TrainingConfig
from polymlp.training.distributed import Communicator
from polymlp.training.history import History
from polymlp.training.inputs import InputReader
from polymlp.training.lbfgs_trainer import LbfgsTrainer
from polymlp.training.loop import Callback, EpochRunner, run_training_loop
from polymlp.training.monitor import LossMonitor
from polymlp.training.progress_bar import ProgressBar
from polymlp.training.schedule_clock import ScheduleClock
from polymlp.training.trainer import Trainer
from polymlp.types import FilePath


class NetworkHandle(Protocol):
    """What a fit needs of the public `Network`."""

    feature_names: ColumnNames
    target_names: ColumnNames

    @property
    def layers(self) -> Sequence[object]: ...

    def save(self, path: FilePath) -> None: ...


class PreparedFit(NamedTuple):
    """The arguments of the training loop, and what surrounds it."""

    history: History
    monitor: LossMonitor
    trainer: EpochRunner | None = None
    """None if no epoch is left to run."""
    callbacks: Sequence[Callback] = ()
    finish: Callable[[], None] = lambda: None
    """To be called after the loop, unless that raises."""


@dataclass
class Fit:
    """The arguments of one fit, other than its data. `Network.fit` documents them."""

    network: NetworkHandle
    model: Model
    config: TrainingConfig
    communicator: Communicator
    user_callbacks: list[Callable[..., Any]]
    check_trainable: Callable[[], None]
    checkpoint: FilePath | None
    progress: bool | None

    def run(self, samples: Sequence[Any], validation: Sequence[Any] | None) -> History:
        """Train on `samples`, which is (X, y, sample_weight)."""
        network, model, config = self.network, self.model, self.config
        self.check_arguments(validation)
        is_partial_batch = samples[1] is None or self.communicator.exchange
        if is_partial_batch and isinstance(config.optimizer, LBFGS):
            raise ValueError(
                "LBFGS needs X and y as arrays in one process: it supports neither chunks nor comm"
            )
        column_order = ColumnOrder(model.sizes[0], network.feature_names, network.target_names)
        reader = InputReader(model, config, column_order, self.communicator)
        source = reader.make_source(*samples)
        validation_data = reader.read_validation(validation)
        fit = self.prepare(source, validation_data, validation is not None, reader.column_order)
        if fit.trainer:
            run_training_loop(model, fit.trainer, config.epoch_count, fit.callbacks)
        fit.finish()
        return fit.history

    def prepare(
        self,
        source: BatchSource,
        validation: Dataset | None,
        has_validation: bool,
        column_order: ColumnOrder,
    ) -> PreparedFit:
        """Assemble the trainer and the callbacks. `LossMonitor` describes the arguments."""
        model, config, communicator = self.model, self.config, self.communicator
        monitor = LossMonitor(
            model,
            config.make_objective(model),
            None if isinstance(config.optimizer, LBFGS) else config.optimizer.learning_rate,
            source,
            validation,
            has_validation,
            communicator,
        )
        if communicator.exchange:
            self._broadcast_state()

        initial_state = model.training_state
        end_epoch = initial_state.epoch_count + config.epoch_count
        clock = ScheduleClock.from_state(config.schedule, initial_state)
        adopt_names = partial(self._adopt_column_names, column_order)
        recorder = FitRecorder(model, clock, end_epoch, adopt_names)
        early_stopping = EarlyStopping(model, config.patience, monitor)
        if early_stopping.has_already_stopped(end_epoch):
            return PreparedFit(recorder.history, monitor)

        finish = partial(self._mark_finished, early_stopping)
        if config.epoch_count and not early_stopping.should_stop():
            # The rest of an interrupted fit follows its schedule, even at a rate of 0.
            if end_epoch != initial_state.end_epoch:
                clock.require_unfinished(initial_state.epoch_count, config.epoch_count)
            trainer = self._make_trainer(source, monitor, clock)
            callbacks = self._make_callbacks(recorder, early_stopping, trainer)
            return PreparedFit(recorder.history, monitor, trainer, callbacks, finish)
        # The resumed fit had only its final restore left to do.
        early_stopping.restore_best_epoch()
        if config.epoch_count:
            recorder.record_resume_state()
        return PreparedFit(recorder.history, monitor, finish=finish)

    def _make_trainer(
        self, source: BatchSource, monitor: LossMonitor, clock: ScheduleClock
    ) -> EpochRunner:
        model, config, communicator = self.model, self.config, self.communicator
        if isinstance(config.optimizer, LBFGS):
            assert isinstance(source, ArraySource)
            make_objective = partial(config.make_flat_objective, model, source.data)
            return LbfgsTrainer(config.optimizer, make_objective, monitor)
        step = config.make_train_step(model, communicator.exchange)
        compute_scalars = partial(config.compute_scalars, clock.start_epoch)
        return Trainer(step, config.optimizer, compute_scalars, source, communicator, monitor)

    def _make_callbacks(
        self, recorder: FitRecorder, early_stopping: EarlyStopping, trainer: EpochRunner
    ) -> list[Callback]:
        """The order matters: a checkpoint includes the best epoch, and precedes users' edits."""
        callbacks: list[Callback] = [recorder, early_stopping]
        if self.checkpoint is not None:
            callbacks.append(Checkpoint(recorder, self._save_checkpoint))
        if self.progress is not False and self.communicator.rank == 0:
            bar = ProgressBar(self.config.epoch_count, self.progress)
            callbacks.append(ProgressReporter(bar, recorder.history))
        if any(self.communicator.all_gather(bool(self.user_callbacks))):
            arguments = self.network, recorder.history
            callbacks.append(
                UserCallbacks(
                    self.model,
                    self.user_callbacks,
                    arguments,
                    partial(self._apply_model_edits, trainer),
                    self.communicator,
                )
            )
        return callbacks

    def _apply_model_edits(self, trainer: EpochRunner) -> None:
        """Validate the model after a user's callback, which may also have frozen a layer."""
        self.check_trainable()
        if self.communicator.exchange:
            self._require_same_layers()
        specs = self.model.module.parameter_specs
        if isinstance(trainer, Trainer) and trainer.step.parameter_specs != specs:
            step = self.config.make_train_step(self.model, self.communicator.exchange)
            trainer.replace_step(step)

    def check_arguments(self, validation: Any) -> None:
        is_tuple = isinstance(validation, tuple | list) and len(validation) in (2, 3)
        if validation is not None and not is_tuple:
            raise ValueError("validation must be (X, y) or (X, y, sample_weight)")
        if self.config.patience is not None and validation is None:
            raise ValueError("patience monitors the validation loss: pass validation=(X, y) too")
        if self.checkpoint is not None and self.communicator.rank == 0:
            os.stat(os.path.dirname(self.checkpoint) or ".")  # Fail before training, not after.
            check_output_path(self.checkpoint)
        if self.communicator.exchange:
            self._require_same_settings(validation is not None)

    def _require_same_settings(self, has_validation: bool) -> None:
        config = self.config
        self._require_same_layers()
        local = {
            "loss": get_config_key(config.loss),
            "metrics": [metric.name for metric in config.metrics],
            "optimizer": get_config_key(config.optimizer),
            "batch_size": config.batch_size,
            "shuffle": config.shuffle,
            "dropout": config.dropout_rates,
            "l2": config.l2,
            "max_grad_norm": config.max_grad_norm,
            "schedule": None if config.schedule is None else get_config_key(config.schedule),
            "epochs": config.epoch_count,
            "patience": config.patience,
            "validation": "some" if has_validation else "none",
        }
        self._require_same_values(local)

    def _require_same_layers(self) -> None:
        leaves = self.model.leaves
        layers = [self.model.dtype, *map(repr, self.network.layers)]
        frozen_names = [name for name, leaf in leaves.items() if not leaf.trainable]
        self._require_same_values({"network": layers, "frozen layers": frozen_names})

    def _require_same_values(self, local: dict[str, Any]) -> None:
        expected = self.communicator.all_gather(local)[0]
        for name in local:
            if local[name] != expected[name]:
                raise ValueError(
                    f"every rank needs the same {name}: rank 0 has {expected[name]}, "
                    f"and rank {self.communicator.rank} has {local[name]}"
                )

    def _broadcast_state(self) -> None:
        """Give every rank the parameters, the training state and the best epoch of rank 0."""
        model, communicator, backend = self.model, self.communicator, self.model.backend
        parameters = model.get_parameters()
        state = model.training_state.reset_if_optimizer_changed(
            self.config.optimizer, backend.xp, model.module.parameter_specs, parameters
        )
        parameters = communicator.broadcast(parameters)
        moments = communicator.broadcast([*state.moments])
        state = communicator.all_gather(replace(state, moments=()))[0]
        model.set_state(parameters, replace(state, moments=moments))
        best = model.best_epoch if communicator.rank == 0 else None
        best = communicator.all_gather(best and best.convert_arrays(backend.to_numpy))[0]
        model.best_epoch = best and best.convert_arrays(backend.asarray)

    def _adopt_column_names(self, column_order: ColumnOrder) -> None:
        self.network.feature_names = column_order.feature_names
        self.network.target_names = column_order.target_names

    def _mark_finished(self, early_stopping: EarlyStopping) -> None:
        """Record that no epochs are left to resume. The last checkpoint also says why."""
        model, state = self.model, self.model.training_state
        if best := early_stopping.best_epoch:
            early_stop = early_stopping.count_epochs_since_best(), best.validation_loss
            model.training_state = replace(state, early_stop=early_stop)
            self._save_checkpoint()
        if best or state.end_epoch > state.epoch_count:
            model.training_state = replace(state, end_epoch=state.epoch_count, early_stop=None)

    def _save_checkpoint(self) -> None:
        if self.checkpoint is not None and self.communicator.rank == 0:
            self.network.save(self.checkpoint)
