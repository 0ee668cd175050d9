"""Multi-epoch calls for an uncompiled program, which may replace a compiled one at any time."""

from dataclasses import replace

from polymlp.programs import Batches, Program, StepResult
from polymlp.types import Array, Namespace


def loop_over_epochs(
    xp: Namespace, program: Program, state: list[Array], batches: Batches
) -> StepResult:
    """Call `program` once for each epoch of `batches`, and join the results."""
    if batches.epoch_count == 1 and not batches.returns_epoch_states:
        return program(state, batches)
    epoch_states, epoch_outputs = [], []
    for epoch in range(batches.epoch_count):
        state, outputs = program(state, _select_epoch(batches, epoch))
        epoch_outputs.append(outputs)
        if batches.returns_epoch_states:
            epoch_states.append(state)
    if epoch_states:
        state = [xp.stack(arrays) for arrays in zip(*epoch_states)]
    row_axis = len(batches.replica_shape)
    return state, [xp.concat(arrays, axis=row_axis) for arrays in zip(*epoch_outputs)]


def _select_epoch(batches: Batches, epoch: int) -> Batches:
    def select_part(value: Array) -> Array:
        """`value` is a constant, or has the rows or the steps of all epochs on its last axis."""
        length = getattr(value, "shape", ()) and value.shape[-1] // batches.epoch_count
        return value[..., epoch * length : (epoch + 1) * length] if length else value

    scalars = {name: select_part(value) for name, value in batches.scalars.items()}
    order = select_part(batches.order)
    return replace(batches, order=order, scalars=scalars, epoch_count=1, returns_epoch_states=False)
