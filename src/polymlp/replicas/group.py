"""A group of replicas as one model for the training loop."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polymlp.backend import Backend
from polymlp.replicas.monitor import split_scores
from polymlp.replicas.replica import Replica
from polymlp.state import TrainingState
from polymlp.training.loop import Callback
from polymlp.training.trainer import EpochResult
from polymlp.types import Array

_MAX_DELIVERY_INTERVAL_SECONDS = 1.0  # For the progress bar. Results do not depend on it.


def stack_arrays(backend: Backend, arrays: Sequence[Array]) -> Array:
    if not backend.stacks_on_host:
        return backend.xp.stack(arrays)
    is_on_host = backend.arrays == "numpy"
    return backend.asarray(np.array(arrays if is_on_host else [*map(backend.to_numpy, arrays)]))


def _upload_arrays(backend: Backend, arrays: list[Array]) -> list[Array]:
    is_on_device = backend.arrays == "numpy" or not backend.stacks_on_host
    return arrays if is_on_device else [*map(backend.asarray, arrays)]


def _download_arrays(backend: Backend, arrays: Sequence[Array]) -> Sequence[Array]:
    return [*map(backend.to_numpy, arrays)] if backend.stacks_on_host else arrays


class ReplicaGroup(Callback):
    """The stacked state of `replicas`, as a `Trainable`, and the callback that delivers it to them.

    A delivery copies each network's state, so it happens only if a callback needs that state, if a
    replica leaves, or at the end.

    Attributes:
        training_state: its counts start from 0 when the group is formed.
    """

    needs_epoch_states = False  # If a replica needs them, the source runs one epoch per call.

    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        self.backend, self.dtype = replicas[0].model.backend, replicas[0].model.dtype
        parameters, states = zip(*(r.trainer.get_initial_state(r.model) for r in replicas))
        self._parameters = self._stack_lists(parameters)
        moments = self._stack_lists([state.moments for state in states])
        self.training_state = replace(states[0], moments=moments, epoch_count=0, step_count=0)
        self._initial_states: Sequence[TrainingState] = states
        self._replica_states: Sequence[TrainingState] | None = states
        self._active_replicas = dict(enumerate(replicas))
        self._last_result: EpochResult | None = None
        self._last_delivery_time = time.monotonic()

    def _stack_lists(self, lists: Sequence[Sequence[Array]]) -> list[Array]:
        return [stack_arrays(self.backend, arrays) for arrays in zip(*lists)]

    def get_parameters(self) -> list[Array]:
        return self._parameters

    def set_state(self, parameters: list[Array], training_state: TrainingState) -> None:
        self._parameters, self.training_state = parameters, training_state
        self._replica_states = None

    @property
    def replica_states(self) -> Sequence[TrainingState]:
        """Each replica's training state for the next call. Its moments are not up to date."""
        if self._replica_states is None:
            indices = range(len(self.replicas))
            self._replica_states = [self._get_state(i, self.training_state, ()) for i in indices]
        return self._replica_states

    def _get_state(
        self, index: int, group_state: TrainingState, moments: Sequence[Array]
    ) -> TrainingState:
        state = self._initial_states[index]
        return replace(
            state,
            moments=moments,
            epoch_count=state.epoch_count + group_state.epoch_count,
            step_count=state.step_count + group_state.step_count,
        )

    def on_epoch_end(self, result: EpochResult) -> bool:
        """Return True if the remaining replicas should form a new group."""
        replicas, first = self._active_replicas, self.replicas[0]
        scores = list(zip(*map(split_scores, result.training_scores)))
        diverged_indices = [
            index
            for index, replica in replicas.items()
            if not replica.monitor.are_losses_bounded(scores[index])
        ]
        self._remove_diverged(diverged_indices, len(result.training_scores))

        self._last_result = result
        for index, replica in replicas.items():
            replica.pending_scores += scores[index]
        is_due = time.monotonic() - self._last_delivery_time > _MAX_DELIVERY_INTERVAL_SECONDS
        if first.needs_epoch_states or is_due:
            self._deliver_results(list(replicas))
        idle_fraction = 1 - len(replicas) / len(self.replicas)
        return first.may_modify_model or idle_fraction > self.backend.max_idle_replica_fraction

    def on_train_end(self) -> None:
        # Otherwise only an exception leaves results pending, and no user's callback may follow it.
        if not self.replicas[0].needs_epoch_states:
            self._deliver_results(list(self._active_replicas))

    def _remove_diverged(self, indices: list[int], epoch_count: int) -> None:
        """Leave these replicas with their state from before a call of `epoch_count` epochs."""
        self._deliver_results(indices)
        for index in indices:
            replica = self.replicas[index]
            self._active_replicas.pop(index, None)
            if epoch_count > 1:  # It repeats these epochs one at a time, to find the last good one.
                replica.allows_multi_epoch = False
                continue
            with replica.record_divergence():
                replica.monitor.raise_divergence()

    def _deliver_results(self, indices: list[int]) -> None:
        """Apply the last good result to those of these replicas that do not have it yet."""
        result, backend = self._last_result, self.backend
        indices = [index for index in indices if self.replicas[index].pending_scores]
        if not (result and indices):
            return
        self._last_delivery_time = time.monotonic()
        group_state, validation_scores = result.training_state, result.validation_scores
        stacked_parameters = _download_arrays(backend, result.parameters)
        stacked_moments = _download_arrays(backend, group_state.moments)
        validation = split_scores(validation_scores) if validation_scores else None
        for index in indices:
            replica = self.replicas[index]
            parameters = _upload_arrays(backend, [array[index] for array in stacked_parameters])
            # Copies, because a view would keep the states of all the replicas alive.
            moments = _upload_arrays(backend, [array[index].copy() for array in stacked_moments])
            state = self._get_state(index, group_state, moments)
            scores = replica.pending_scores, validation[index] if validation else None
            replica.apply_result(EpochResult(parameters, state, *scores))
            if not replica.remaining_epoch_count:
                del self._active_replicas[index]
