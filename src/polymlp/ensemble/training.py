"""Training an ensemble with the shared loop. One of its "epochs" is an evaluation interval."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polymlp.backend import Backend
from polymlp.ensemble.batches import MemberBatchSource
from polymlp.ensemble.config import EnsembleConfig
from polymlp.ensemble.importance import OutputShuffle, compute_importances
from polymlp.ensemble.initializers import initialize_parameters
from polymlp.ensemble.intervals import IntervalSchedule
from polymlp.ensemble.members import make_members
from polymlp.ensemble.model import Ensemble, Features
from polymlp.ensemble.modules import EmbeddingShape, get_dropout_modules, make_member_module
from polymlp.ensemble.optimizer import AveragedAdam
from polymlp.ensemble.selection import CheckpointSelector, OutOfFoldPredictions
from polymlp.ensemble.steps import MemberObjective
from polymlp.ensemble.tasks import Task
from polymlp.ensemble.validation import HeldOutRows, ValidationSet, Validator, list_held_out_rows
from polymlp.gradient_transforms import WeightDecay
from polymlp.state import TrainingState
from polymlp.system import require_memory
from polymlp.training.batch_layout import StepTable
from polymlp.training.distributed import LocalCommunicator
from polymlp.training.loop import Callback, run_training_loop
from polymlp.training.steps import TrainStep
from polymlp.training.trainer import EpochResult, Trainer
from polymlp.types import Array, Scalars

_OPTIMIZER = AveragedAdam(betas=(0.9, 0.99))
_BYTES_PER_INPUT_WEIGHT = 200  # An allowance for its channels, moments and copies.
_IMPORTANCE_ROW_FRACTION = 0.04  # Of the rows that the members trained on.
_FINAL_WORK_EVALUATIONS = 4  # The search for weights and calibration take about this many.
_NO_FOLD = -1


class TrainingResult(NamedTuple):
    ensemble: Ensemble
    predictions: list[OutOfFoldPredictions]
    """For each row of `ensemble.member_weights`."""


class EnsembleTrainer(Callback):
    """The members' parameters, as a `Trainable`, and the callback that evaluates and stops them.

    Args:
        folds: shape (1, rows). Each member trains on all rows outside one fold. With shape
            (2, rows), it holds out that fold of a second split too, which selects separate
            checkpoints for known entities.
        validation: if given, every member trains on all rows and is evaluated on these.
        deadline: the value of `time.monotonic` by which training must end.
    """

    dtype = "float32"

    def __init__(
        self,
        backend: Backend,
        config: EnsembleConfig,
        features: Features,
        task: Task,
        folds: Array,
        rng: np.random.Generator,
        validation: ValidationSet | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.backend, self._config, self._rng = backend, config, rng
        output_count = len(task.output_bias)
        row_width = sum(features.widths) + output_count
        weight_count = config.member_count * row_width * config.hidden_sizes[0]
        description = f"an ensemble with {row_width:,} inputs and outputs"
        require_memory(weight_count * _BYTES_PER_INPUT_WEIGHT, description)

        layer_sizes = *config.hidden_sizes, output_count
        numerical_count, indicator_count = features.widths
        shape = EmbeddingShape(numerical_count, config.channel_count, config.basis_count)
        self.module = make_member_module(shape, indicator_count, layer_sizes, config.activation)
        objective = MemberObjective(task.output_activation, task.loss)
        self.step = TrainStep(
            self.module, objective, (WeightDecay(),), AveragedAdam, device=backend.device
        )
        members = make_members(config, rng)
        self._improving_numbers = [member.number for member in members]
        self._trained_row_count, self._evaluation_seconds = 0, 0.0
        self._checkpoint = initialize_parameters(self.module, members, task.output_bias)
        self.schedule = IntervalSchedule(config.count_steps(features.n_rows), deadline)

        if validation:
            folds = np.full_like(folds, _NO_FOLD)
            splits = [[HeldOutRows(np.arange(len(validation.y)), members)]]
        else:
            validation = ValidationSet(features, task.y, task.weights)
            splits = [list_held_out_rows(split_folds, members) for split_folds in folds]
        validators = [Validator(backend, self.module, task, validation, rows) for rows in splits]
        self.selectors = [CheckpointSelector(validator, members) for validator in validators]
        self.validator = validators[0]
        with backend.current():
            self._parameters = list(map(backend.asarray, self._checkpoint.values()))
            self.source = MemberBatchSource(
                backend, features, task, folds, members, self.schedule, config.batch_size, rng
            )
        self.training_state = TrainingState(seed=0)  # All randomness comes from `rng`.

    def get_parameters(self) -> list[Array]:
        return self._parameters

    def set_state(self, parameters: list[Array], training_state: TrainingState) -> None:
        self._parameters, self.training_state = parameters, training_state

    def train(self, callbacks: Sequence[Callback] = ()) -> TrainingResult:
        """Return the weighted best checkpoints. `callbacks` run after each evaluation."""
        self.run_loop(sys.maxsize, [self, *callbacks])
        ensembles, predictions = [], []
        for selector in self.selectors:
            weights, split_predictions = selector.select_weights()
            ensembles.append(Ensemble(selector.best_parameters, self._config.activation, weights))
            predictions.append(split_predictions)
        return TrainingResult(Ensemble.join(ensembles), predictions)

    def run_loop(self, max_interval_count: int, callbacks: list[Callback]) -> None:
        # There is no divergence check: a member that diverges keeps its best checkpoint.
        trainer = Trainer(
            self.step, _OPTIMIZER, self.compute_scalars, self.source, LocalCommunicator(), None
        )
        with self.backend.current():
            run_training_loop(self, trainer, max_interval_count, callbacks)

    def compute_importances(
        self, ensemble: Ensemble, masks: list[Array], shuffles: Mapping[int, OutputShuffle]
    ) -> Array:
        """See `importance.compute_importances`. Its time is a small part of that of training."""
        row_budget = _IMPORTANCE_ROW_FRACTION * self._trained_row_count
        return compute_importances(self.validator, ensemble, masks, shuffles, row_budget, self._rng)

    def compute_scalars(self, state: TrainingState, steps: StepTable) -> Scalars:
        """The scalars that differ between members have shape (members, steps)."""
        members, t = self.source.members, state.step_count + steps.index + 1.0
        step_count = self.schedule.step_count
        rate_scale, regularization_scale = self._config.compute_schedule(t, step_count)
        rate = np.outer([member.kind.learning_rate for member in members], rate_scale)
        decay = np.outer([member.kind.weight_decay for member in members], regularization_scale)
        dropout_rate = np.outer([member.kind.dropout for member in members], regularization_scale)
        scalars = _OPTIMIZER.compute_step_scalars(rate, t)
        scalars |= {"1/n": 1 / steps.sample_count, "weight_decay": rate * decay}
        for dropout in get_dropout_modules(self.module):
            keys = [member.rng.integers(2**31, size=len(t), dtype=np.int32) for member in members]
            scalars |= dropout.make_scalars(dropout_rate, np.stack(keys))
        return scalars

    def on_epoch_end(self, result: EpochResult) -> bool:
        schedule, selectors, numbers = self.schedule, self.selectors, self._improving_numbers
        interval_rows = (schedule.stop - schedule.start) * self._config.batch_size
        self._trained_row_count += len(numbers) * interval_rows
        self._copy_averages(result.training_state.moments)
        start_time = time.monotonic()
        for selector in selectors:
            selector.record_checkpoint(self._checkpoint, numbers, schedule.stop)
        if schedule.start:  # The first evaluation includes compilation.
            self._evaluation_seconds = max(self._evaluation_seconds, time.monotonic() - start_time)
        self._improving_numbers = [
            number
            for number in numbers
            if not all(s.should_stop(number, schedule.stop, schedule.step_count) for s in selectors)
        ]
        reserved_seconds = _FINAL_WORK_EVALUATIONS * self._evaluation_seconds
        if not (self._improving_numbers and schedule.advance(reserved_seconds)):
            return True
        self._drop_stopped_members()
        return False

    def _copy_averages(self, moments: Sequence[Array]) -> None:
        names = [name for name, spec in self.step.parameter_specs.items() if spec.trainable]
        numbers = [member.number for member in self.source.members]
        for name, average in zip(names, moments[-len(names) :]):
            array = self._checkpoint[name].copy()  # The backend may share the initial values.
            array[numbers] = self.backend.to_numpy(average)
            self._checkpoint[name] = array

    def _drop_stopped_members(self) -> None:
        backend, members = self.backend, self.source.members
        is_improving = np.isin([member.number for member in members], self._improving_numbers)
        if np.mean(~is_improving) <= backend.max_idle_replica_fraction:
            return
        indices = np.flatnonzero(is_improving)
        device_indices = backend.asarray(indices.astype(np.int32))

        def select_members(array: Array) -> Array:
            return backend.xp.take(array, device_indices, axis=0)

        self.source.members = [members[index] for index in indices]
        self._parameters = list(map(select_members, self._parameters))
        self.training_state = self.training_state.convert_arrays(select_members)
