"""Runs a step under `jax.jit`: a scan over the full batches, then any shorter last batch."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from polymlp.programs import Batches, StepFunction, as_step, has_replica_axis
from polymlp.types import Array, Scalars

_SCAN_UNROLL_STEPS = 4


class ScanProgram:
    """A `polymlp.programs.Program` that runs all batches in one jitted call, mapped over any
    replicas."""

    def __init__(self, step: StepFunction) -> None:
        self._xp = _ExchangeNamespace(step) if as_step(step).exchange else jnp
        self._run_batches = jax.jit(partial(_run_batches, self._xp, step), static_argnums=0)
        self._run_replicas = jax.jit(partial(_run_replicas, step), static_argnums=(0, 1))

    def __call__(self, state: list[Array], batches: Batches) -> tuple[list[Array], list[Array]]:
        per_step_scalars, constant_scalars = {}, {}
        for name, value in batches.scalars.items():
            if not isinstance(value, np.ndarray):
                constant_scalars[name] = value
            elif value.dtype.kind == "f":
                per_step_scalars[name] = value.astype(state[0].dtype)
            else:
                per_step_scalars[name] = value
        run_batches = self._run_batches
        if batches.replica_count:
            run_batches = partial(self._run_replicas, batches.replicated_data)
        updated_state, outputs = run_batches(
            batches.size, state, batches.data, batches.order, per_step_scalars, constant_scalars
        )
        if isinstance(self._xp, _ExchangeNamespace):
            self._xp.raise_deferred_error(updated_state)
        return updated_state or state, outputs


class _ExchangeNamespace:
    """`jax.numpy`, plus `exchange`: a host callback that runs the step's MPI all-reduce.

    An exception in the callback is stored, and raised again after the scan has finished.
    """

    def __init__(self, step: Any) -> None:
        self._step = step
        self._errors: list[BaseException] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def exchange(self, arrays: list[Array]) -> list[Array]:
        result_types = [jax.typeof(array) for array in arrays]
        return io_callback(self._exchange_on_host, result_types, arrays, ordered=True)

    def _exchange_on_host(self, arrays: list[Array]) -> list[Array]:
        if self._errors:
            return arrays
        try:
            return self._step.exchange([np.array(array) for array in arrays])
        except BaseException as error:
            self._errors.append(error)
            return arrays

    def raise_deferred_error(self, state: list[Array]) -> None:
        """Wait until `state` is computed, then raise the callback's exception, if there was one."""
        jax.block_until_ready(state)
        if self._errors:
            raise self._errors.pop()


def _run_replicas(
    step: StepFunction,
    replicated_data: tuple[int, ...],
    batch_size: int,
    state: list[Array],
    data: list[Array],
    order: Array | None,
    per_step_scalars: Scalars,
    constant_scalars: Scalars,
) -> tuple[list[Array], list[Array]]:
    """Map `_run_batches` over the first axis of the state, and of each input that has that axis."""

    def run_replica(
        state: list[Array], data: list[Array], order: Array | None, scalars: Scalars
    ) -> tuple[list[Array], list[Array]]:
        constants = {name: values[0] for name, values in scalars.items() if len(values) == 1}
        per_step = {name: values for name, values in scalars.items() if name not in constants}
        constants |= constant_scalars
        return _run_batches(jnp, step, batch_size, state, data, order, per_step, constants)

    data_axes = [0 if index in replicated_data else None for index in range(len(data))]
    order_axis = 0 if order is not None and order.ndim == 2 else None
    scalar_axes = {
        name: 0 if has_replica_axis(values) else None for name, values in per_step_scalars.items()
    }
    axes = 0, data_axes, order_axis, scalar_axes
    return jax.vmap(run_replica, axes)(state, data, order, per_step_scalars)


def _run_batches(
    xp: Any,
    step: StepFunction,
    batch_size: int,
    state: list[Array],
    data: list[Array],
    order: Array | None,
    per_step_scalars: Scalars,
    constant_scalars: Scalars,
) -> tuple[list[Array], list[Array]]:
    """Return the new state and the concatenated outputs.

    If `step` does not update the state, the returned state is empty, so that jit does not copy it.
    """
    updates_state = False

    def run_step(state: list[Array], step_inputs: Any) -> tuple[list[Array], list[Array]]:
        nonlocal updates_state
        row_indices, step_scalars = step_inputs
        batch = [
            array.at[row_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for array in data
        ]
        new_state, outputs = step(xp, state, batch, constant_scalars | step_scalars)
        updates_state = any(new is not old for new, old in zip(new_state, state))
        return new_state, outputs

    if order is None:
        order = jnp.arange(len(data[0]))
    full_batch_count, remaining_row_count = divmod(len(order), batch_size)
    scanned_row_count = full_batch_count * batch_size
    output_chunks = []
    if full_batch_count:
        row_indices = order[:scanned_row_count].reshape(full_batch_count, batch_size)
        scalars = {name: values[:full_batch_count] for name, values in per_step_scalars.items()}
        scan_inputs = row_indices, scalars
        state, outputs = jax.lax.scan(run_step, state, scan_inputs, unroll=_SCAN_UNROLL_STEPS)
        # The scan stacks each output as (batch, sample, ...), so merge the first two axes.
        outputs = [output.reshape(scanned_row_count, *output.shape[2:]) for output in outputs]
        output_chunks.append(outputs)
    if remaining_row_count:
        row_indices = order[scanned_row_count:]
        scalars = {name: values[-1] for name, values in per_step_scalars.items()}
        state, outputs = run_step(state, (row_indices, scalars))
        output_chunks.append(outputs)
    outputs = [jnp.concat(chunks) for chunks in zip(*output_chunks)]
    return state if updates_state else [], outputs
