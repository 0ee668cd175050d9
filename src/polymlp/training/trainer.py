"""Running epochs as program calls. The trainer modifies nothing: the loop applies its results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from polymlp.backend import Backend
from polymlp.data.dataset import Dataset
from polymlp.optimizers import Optimizer
from polymlp.programs import Batches, Program
from polymlp.state import TrainingState
from polymlp.steps import compile_for_dataset
from polymlp.training.batch_layout import StepTable
from polymlp.training.batch_sources import BatchSource
from polymlp.training.distributed import Communicator
from polymlp.training.history import Scores
from polymlp.training.monitor import LossMonitor
from polymlp.training.steps import TrainStep
from polymlp.types import Array, Scalars

# Limits on a multi-epoch call that returns every epoch's state. An early stop wastes the rest of
# the call, so it is shorter, and grows with the number of completed epochs.
_INITIAL_EPOCHS_WITH_STATES = 8
_EPOCH_DIVISOR_WITH_STATES = 10
_MAX_EPOCH_STATE_BYTES = 2**23


class Trainable(Protocol):
    """What is trained: a `Model`, or replicas whose arrays are stacked along a first axis."""

    backend: Backend
    dtype: str
    training_state: TrainingState

    def get_parameters(self) -> list[Array]: ...

    def set_state(self, parameters: list[Array], training_state: TrainingState) -> None: ...


class Monitor(Protocol):
    """A `LossMonitor`, or its counterpart for replicas."""

    def check_epochs(
        self,
        parameters: list[Array],
        moments: list[Array],
        output_sums: list[Array],
        row_count: int,
        includes_validation: bool,
    ) -> tuple[list[Scores], Scores | None]: ...


class EpochResult(NamedTuple):
    """The result of one epoch, or of several if no callback needs the states between them."""

    parameters: list[Array]
    training_state: TrainingState
    training_scores: list[Scores]
    """One per epoch; empty without a `LossMonitor`."""
    validation_scores: Scores | None


class _CallResults(NamedTuple):
    arrays: list[Array]
    """The parameters, then the moments."""
    output_sums: list[Array]
    step_count: int
    row_count: int


class Trainer:
    """Runs `step` over the batches of `source`.

    Args:
        compute_scalars: returns the step's scalars, for the steps that follow a training state.
        monitor: computes the losses and checks for divergence. None if `step` outputs no losses.
    """

    def __init__(
        self,
        step: TrainStep,
        optimizer: Optimizer,
        compute_scalars: Callable[[TrainingState, StepTable], Scalars],
        source: BatchSource,
        communicator: Communicator,
        monitor: Monitor | None,
    ) -> None:
        self.step, self._optimizer, self.compute_scalars = step, optimizer, compute_scalars
        self._source, self._communicator, self._monitor = source, communicator, monitor
        self._program: Program | None = None

    def replace_step(self, step: TrainStep) -> None:
        self.step, self._program = step, None

    def discard_programs(self) -> None:
        """Trace the steps again, in case a user's activation or loss has changed."""
        self._program = None
        if isinstance(self._monitor, LossMonitor):
            self._monitor.evaluator.discard_program()

    def iter_epochs(
        self, model: Trainable, epoch_count: int, allows_multi_epoch: bool, needs_epoch_states: bool
    ) -> Iterator[EpochResult]:
        """Yield the results of `epoch_count` epochs. Each call starts from `model` as it is then.

        Several short epochs per call give the same results as one, bit for bit.
        """
        completed_count = 0
        while completed_count < epoch_count:
            count = 1
            # The first epoch shows whether the step compiles, and sets the divergence threshold.
            if allows_multi_epoch and completed_count and not self.step.fallback_reasons:
                max_count = self._get_max_epochs_per_call(
                    model, completed_count, needs_epoch_states
                )
                count = max(1, min(max_count, epoch_count - completed_count))
            returns_epoch_states = needs_epoch_states and count > 1
            try:
                if returns_epoch_states:
                    for result in self._run_with_epoch_states(model, count):
                        completed_count += 1
                        yield result
                else:
                    result = self._run(model, count)
                    completed_count += count
                    yield result
            except ValueError:
                if count == 1:
                    raise
                # Training diverged, or the schedule overflowed. One epoch per call finds where.
                allows_multi_epoch = False

    def _get_max_epochs_per_call(
        self, model: Trainable, completed_count: int, needs_epoch_states: bool
    ) -> int:
        max_count = self._source.max_epochs_per_call
        if not needs_epoch_states or max_count <= 1:
            return max_count
        arrays = *model.get_parameters(), *model.training_state.moments
        state_bytes = sum(math.prod(a.shape) for a in arrays) * np.dtype(model.dtype).itemsize
        return min(
            max_count // _EPOCH_DIVISOR_WITH_STATES,
            _MAX_EPOCH_STATE_BYTES // state_bytes,
            _INITIAL_EPOCHS_WITH_STATES + completed_count,
        )

    def _run(self, model: Trainable, epoch_count: int) -> EpochResult:
        """Run `epoch_count` epochs, and return the final state."""
        parameters, state = self.get_initial_state(model)
        scores: list[Scores] = []
        validation_scores = None
        with np.errstate(all="ignore"):
            results = self._call_programs(model.backend, parameters, state, epoch_count, False)
            parameters, moments = _split_state(results.arrays, len(parameters))
            if self._monitor:
                scores, validation_scores = self._monitor.check_epochs(
                    parameters, moments, results.output_sums, results.row_count, True
                )
        # Ranks with other shards or CPUs run other code, which may round an update differently.
        parameters = self._communicator.broadcast(parameters)
        state = _advance_state(state, moments, epoch_count, results.step_count)
        return EpochResult(parameters, state, scores, validation_scores)

    def _run_with_epoch_states(self, model: Trainable, epoch_count: int) -> Iterator[EpochResult]:
        """Run `epoch_count` epochs in one call, and yield the state after each."""
        monitor, xp = self._monitor, model.backend.xp
        assert isinstance(monitor, LossMonitor)
        parameters, state = self.get_initial_state(model)
        parameter_count = len(parameters)
        initial_arrays = *parameters, *state.moments

        def get_epoch_arrays(index: int) -> list[Array]:
            # An array that the step never updates has no epoch axis.
            pairs = zip(results.arrays, initial_arrays)
            return [new if new.ndim == old.ndim else new[index, ...] for new, old in pairs]

        with np.errstate(all="ignore"):
            results = self._call_programs(model.backend, parameters, state, epoch_count, True)
            final_arrays = _split_state(get_epoch_arrays(-1), parameter_count)
            epoch_scores, _ = monitor.check_epochs(
                *final_arrays, results.output_sums, results.row_count, False
            )
        steps_per_epoch = results.step_count // epoch_count
        for index, scores in enumerate(epoch_scores):
            # Copies, because a view would keep the states of all the epochs alive.
            arrays = [xp.asarray(array, copy=True) for array in get_epoch_arrays(index)]
            parameters, moments = _split_state(arrays, parameter_count)
            validation_scores = monitor.check_validation(parameters)
            epoch_state = _advance_state(state, moments, index + 1, (index + 1) * steps_per_epoch)
            yield EpochResult(parameters, epoch_state, [scores], validation_scores)

    def get_initial_state(self, model: Trainable) -> tuple[list[Array], TrainingState]:
        """Return the parameters, and the training state with this optimizer's moments."""
        parameters = model.get_parameters()
        return parameters, model.training_state.reset_if_optimizer_changed(
            self._optimizer, model.backend.xp, self.step.parameter_specs, parameters
        )

    def _call_programs(
        self,
        backend: Backend,
        parameters: list[Array],
        state: TrainingState,
        epoch_count: int,
        returns_epoch_states: bool,
    ) -> _CallResults:
        xp = backend.xp
        arrays, output_sums, step_count = [*parameters, *state.moments], [], 0

        def run_call(data: Dataset, batches: Batches, steps: StepTable) -> None:
            nonlocal arrays, step_count
            if self._program is None:
                self._program = compile_for_dataset(self.step, data, bool(batches.replica_count))
            batches.scalars = self.compute_scalars(state, steps) | batches.scalars
            batches.returns_epoch_states = returns_epoch_states
            arrays, outputs = self._program(arrays, batches)
            step_count += batches.n_steps
            if self._monitor:
                shape = *batches.replica_shape, epoch_count, -1
                for output in outputs:
                    output_sums.append(xp.sum(xp.reshape(output, shape), axis=-1))

        row_count = self._source.run_epochs(state, epoch_count, run_call)
        return _CallResults(arrays, output_sums, step_count, row_count)


def _split_state(arrays: list[Array], parameter_count: int) -> tuple[list[Array], list[Array]]:
    return arrays[:parameter_count], arrays[parameter_count:]


def _advance_state(
    state: TrainingState, moments: list[Array], epoch_count: int, step_count: int
) -> TrainingState:
    return replace(
        state,
        moments=moments,
        epoch_count=state.epoch_count + epoch_count,
        step_count=state.step_count + step_count,
    )
