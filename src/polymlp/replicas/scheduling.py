"""Dividing replicas into groups that share a program and fit in memory, and running those."""

from contextlib import ExitStack
from itertools import batched
from typing import Any

from polymlp.replicas.batches import ReplicaSource, StackedScalars
from polymlp.replicas.group import ReplicaGroup
from polymlp.replicas.monitor import ReplicaMonitor
from polymlp.replicas.replica import Replica
from polymlp.system import get_memory_limit
from polymlp.training.distributed import LocalCommunicator
from polymlp.training.loop import run_training_loop
from polymlp.training.trainer import Trainer

_MAX_GROUP_REPLICAS = 1024
_MAX_GROUP_BYTES = 2**30
_MAX_GROUP_MEMORY_FRACTION = 1 / 8  # Of the host's or the container's memory.
_STATE_COPY_COUNT = 4  # The network's own, the last good and the new state, and the workspace.
_ARRAYS_PER_UNIT = 3  # z, a and δ.
_SCALAR_BYTES_PER_STEP = 256


def train_replicas(replicas: list[Replica]) -> None:
    """Train each replica until it finishes, stops or diverges. One group at a time uses memory."""
    for replica in replicas:
        if not replica.remaining_epoch_count:
            replica.finish()
    for similar_replicas in _partition(replicas):
        group_count = -(-len(similar_replicas) // _get_max_group_size(similar_replicas[0]))
        group_size = -(-len(similar_replicas) // group_count)
        for group in batched(similar_replicas, group_size, strict=False):
            if len(group) == 1:
                _train_single(*group)
            else:
                _train_group(list(group))
            for replica in group:
                replica.finish()


def _train_single(replica: Replica) -> None:
    with replica.record_divergence():
        epoch_count = replica.remaining_epoch_count
        run_training_loop(replica.model, replica.trainer, epoch_count, replica.callbacks)


def _train_group(replicas: list[Replica]) -> None:
    with ExitStack() as stack:
        for replica in replicas:
            for callback in replica.callbacks:
                stack.callback(callback.on_train_end)
        # A group ends when replicas leave it. The others then form a new one.
        groups = [replicas]
        while groups:
            members = groups.pop()
            _run_group(members)
            groups += _partition(members)


def _run_group(replicas: list[Replica]) -> None:
    first, group = replicas[0], ReplicaGroup(replicas)
    trainer = Trainer(
        first.trainer.step,
        first.config.stochastic_optimizer,
        StackedScalars(group).compute_scalars,
        ReplicaSource(group),
        LocalCommunicator(),
        ReplicaMonitor(replicas),
    )
    run_training_loop(group, trainer, first.remaining_epoch_count, [group])


def _partition(replicas: list[Replica]) -> list[list[Replica]]:
    """Return the replicas that have epochs left, divided by their group keys."""
    keys: list[Any] = []
    groups: list[list[Replica]] = []
    for replica in replicas:
        if not replica.remaining_epoch_count:
            continue
        key = replica.get_group_key()
        try:
            groups[keys.index(key)].append(replica)
        except ValueError:
            keys.append(key)
            groups.append([replica])
    return groups


def _get_max_group_size(replica: Replica) -> int:
    model, source = replica.model, replica.inputs.source
    if not source.data.dense_arrays:  # Sparse or streamed rows are prepared for one row order.
        return 1
    state_elements = model.parameter_count * (1 + replica.config.optimizer.n_moments)
    batch_elements = source.layout.batch_size * sum(model.sizes)
    # The row order, the sample weight, the loss, the metrics and the targets.
    row_elements = 3 + len(replica.config.metrics) + model.sizes[-1]
    validation = replica.inputs.validation
    row_count = source.data.row_count + (validation.row_count if validation else 0)
    replica_bytes = _SCALAR_BYTES_PER_STEP * source.layout.steps_per_epoch + model.get_byte_count(
        _STATE_COPY_COUNT * state_elements
        + _ARRAYS_PER_UNIT * batch_elements
        + row_count * row_elements
    )
    max_bytes = min(_MAX_GROUP_BYTES, _MAX_GROUP_MEMORY_FRACTION * get_memory_limit())
    return max(1, min(_MAX_GROUP_REPLICAS, int(max_bytes // replica_bytes)))
