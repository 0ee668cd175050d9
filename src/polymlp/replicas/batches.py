"""The inputs of a group's program calls: row orders, data and scalars with a replica axis."""

from typing import Any

import numpy as np

from polymlp.replicas.group import ReplicaGroup, stack_arrays
from polymlp.replicas.replica import Replica
from polymlp.runtime.program_cache import is_builtin
from polymlp.state import TrainingState
from polymlp.training.batch_layout import StepTable
from polymlp.training.batch_sources import BatchSource, RunCall
from polymlp.types import Array, Scalars

_MAX_CALL_LENGTH_FACTOR = 16  # A group's multi-epoch call relative to one network's, in total work.


class ReplicaSource(BatchSource):
    """Runs whole epochs in one call. The size of the group bounds the memory that this takes."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group, replicas = group, group.replicas
        self._source = replicas[0].inputs.source
        if replicas[0].allows_multi_epoch:
            max_count = self._source.max_epochs_per_call
            shared_count = _MAX_CALL_LENGTH_FACTOR * max_count // len(replicas)
            self.max_epochs_per_call = min(max_count, shared_count)

        self._stacked_data: dict[int, Array] = {}
        for index in range(len(self._source.data.arrays)):
            if len({replica.inputs.array_keys[index] for replica in replicas}) > 1:
                arrays = [replica.inputs.source.data.dense_arrays[index] for replica in replicas]
                self._stacked_data[index] = stack_arrays(group.backend, arrays)

    def run_epochs(self, state: TrainingState, epoch_count: int, run_call: RunCall) -> int:
        source, states = self._source, self._group.replica_states
        replica_count, row_count = len(states), source.data.row_count
        if len({(state.seed, state.epoch_count) for state in states}) == 1:
            states = states[:1]  # All have the same row order.
        batches, steps = source.make_whole_epochs(states, epoch_count)
        if batches.n_rows > epoch_count * row_count:
            batches.order = self._group.backend.xp.reshape(batches.order, (replica_count, -1))
        batches.data = [self._stacked_data.get(i, array) for i, array in enumerate(batches.data)]
        batches.replica_count, batches.replicated_data = replica_count, tuple(self._stacked_data)
        run_call(source.data, batches, steps)
        return row_count


class StackedScalars:
    """Computes each replica's scalars as its own fit does: at once, if only the rates differ."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        keys = list(map(_get_scalar_key, group.replicas, group.replica_states))
        self._differ_only_in_rate = keys.count(keys[0]) == len(keys)
        optimizers = [replica.config.stochastic_optimizer for replica in group.replicas]
        self._rates = _stack_values([float(optimizer.learning_rate) for optimizer in optimizers])

    def compute_scalars(self, _: TrainingState, steps: StepTable) -> Scalars:
        replicas, states = self._group.replicas, self._group.replica_states
        if self._differ_only_in_rate:
            compute_scalars: Any = replicas[0].trainer.compute_scalars
            return compute_scalars(states[0], steps, self._rates)
        tables = [r.trainer.compute_scalars(state, steps) for r, state in zip(replicas, states)]
        return {name: _stack_values([table[name] for table in tables]) for name in tables[0]}


def _get_scalar_key(replica: Replica, state: TrainingState) -> tuple[Any, ...]:
    """Return all that the replica's scalars depend on, but for a built-in optimizer's rate."""
    config = replica.config
    optimizer: Any = id(config.optimizer)
    if is_builtin(config.optimizer):
        optimizer = vars(config.optimizer) | {"learning_rate": None}
    settings = vars(config) | {"optimizer": optimizer, "schedule": id(config.schedule)}
    seed = state.seed if any(config.dropout_rates) else None
    return state.epoch_count, state.step_count, state.schedule, state.schedule_start, seed, settings


def _stack_values(values: list[Any]) -> Any:
    """Return the replicas' values of one scalar, each a number or an array with one per step."""
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    if not arrays and len(set(values)) == 1:
        return values[0]
    dtype = np.float64 if np.result_type(values[0]).kind == "f" else np.int32
    if 0 < len(arrays) < len(values):
        values = [np.broadcast_to(value, arrays[0].shape) for value in values]
    return np.array(values, dtype).reshape(len(values), -1)
