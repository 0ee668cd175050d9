"""Running a step without compiling it. This defines what a compiled program must compute."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from polymlp.programs import Batches, Program, StepFunction, StepResult, as_step
from polymlp.types import Array, Namespace, Scalars

_MAX_GATHERED_ELEMENTS = 2**15


def run_uncompiled(
    xp: Namespace, step: StepFunction, state: list[Array], batches: Batches
) -> StepResult:
    """Call `step` on each batch. Return the final state and the concatenated outputs."""
    packing = None
    if packed_step := as_step(step).packed(state):
        step, packing = packed_step
        state = [xp.asarray(array, copy=True) for array in packing.pack(xp, state)]
    step_outputs = []
    with np.errstate(all="ignore"):  # The caller checks for NaN, and reports its cause.
        for batch, scalars in zip(_iter_batches(xp, batches), _iter_scalars(batches, state[0])):
            state, outputs = step(xp, state, batch, scalars)
            step_outputs.append(outputs)
    if packing:
        state = packing.unpack(xp, state)
    return state, [xp.concat(output) for output in zip(*step_outputs)]


def loop_over_replicas(
    xp: Namespace,
    program: Program,
    state: list[Array],
    batches: Batches,
    map_function: Callable[..., Iterable[StepResult]] = map,
) -> StepResult:
    """Call `program` once per replica, through `map_function`, and stack the results."""
    replica_states = [[array[i, ...] for array in state] for i in range(state[0].shape[0])]

    def run_replica(index: int) -> StepResult:
        return program(replica_states[index], batches.select_replica(index))

    new_states, outputs = zip(*map_function(run_replica, range(len(replica_states))))
    new_state = [
        array if new_arrays[0] is first_replica else xp.stack(new_arrays)
        for array, first_replica, new_arrays in zip(state, replica_states[0], zip(*new_states))
    ]
    return new_state, [xp.stack(output) for output in zip(*outputs)]


def _iter_batches(xp: Namespace, batches: Batches) -> Iterator[list[Array]]:
    """Gather several small batches at a time, because a slice costs less than a `take`."""
    row_count, batch_size, order = batches.n_rows, batches.size, batches.order
    batch_elements = batch_size * math.prod(batches.data[0].shape[1:])
    chunk_size = batch_size * max(1, _MAX_GATHERED_ELEMENTS // batch_elements)
    for chunk_start in range(0, row_count, chunk_size):
        chunk_length = min(chunk_size, row_count - chunk_start)
        rows = slice(chunk_start, chunk_start + chunk_length)
        if order is None:
            chunk = [array[rows, ...] for array in batches.data]
        else:
            chunk = [xp.take(array, order[rows], axis=0) for array in batches.data]
        if chunk_length <= batch_size:
            yield chunk
            continue
        for start in range(0, chunk_length, batch_size):
            index = slice(start, min(start + batch_size, chunk_length)), ...
            yield [array[index] for array in chunk]


def _iter_scalars(batches: Batches, parameter: Array) -> Iterator[Scalars]:
    """Yield each step's scalars, in the form that is fastest with arrays like `parameter`."""
    columns: list[Iterable[Any]] = []
    for value in batches.scalars.values():
        is_per_step = isinstance(value, np.ndarray)
        if isinstance(parameter, np.ndarray) and np.result_type(value).kind == "f":
            value = np.asarray(value, parameter.dtype)  # 0-d arrays are faster than Python floats.
            columns.append(np.nditer(value) if is_per_step else repeat(value))
        else:
            columns.append(value.tolist() if is_per_step else repeat(value))
    return (dict(zip(batches.scalars, values)) for values in zip(*columns, repeat(None)))


def with_eager_fallback(
    step: StepFunction, compiled: Program, uncompiled: Program, error_type: type[Exception]
) -> Program:
    """Return a program that runs `compiled` until that raises `error_type`, then `uncompiled`.

    It warns once for all the steps that share `step.fallback_reasons`.
    """
    fallback_reasons = as_step(step).fallback_reasons
    uses_fallback = False

    def run_program(state: list[Array], batches: Batches) -> StepResult:
        nonlocal uses_fallback
        if uses_fallback:
            return uncompiled(state, batches)
        try:
            return compiled(state, batches)
        except error_type as error:
            reason = str(error).partition("\n")[0]
        try:
            result = uncompiled(state, batches)  # A bug in the user's function raises here.
        except Exception as error:  # So does any call after a kernel has corrupted a GPU's context.
            error.add_note(f"This ran uncompiled: cannot compile {reason}")
            raise
        uses_fallback = True
        if not fallback_reasons:
            fallback_reasons.append(reason)
            message = f"running uncompiled, which is slower: cannot compile {reason}"
            warnings.warn(message, stacklevel=1)
        return result

    return run_program
