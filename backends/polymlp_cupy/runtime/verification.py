"""Comparing a compiled program with the NumPy backend, on one batch."""

from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from polymlp.programs import Batches, Program, StepFunction
from polymlp.runtime.numpy_backend import NumpyNamespace
from polymlp.types import Array, Namespace
from polymlp.uncompiled import run_uncompiled

_MAX_ROWS = 4096  # An inference batch can be the whole table. This many exercise split reductions.
_MAX_PERTURBED_RUNS = 3
_SENSITIVITY_FACTOR = 4  # The error may be this many times the effect of a perturbation.
_MAX_SCALAR_NOISE = 1e-6  # It only has to change the rounding.
_MIN_OUTLIER_COUNT = 3
_STORAGE_ULPS = 4  # The rounding of the state itself, which can exceed that of a small update.
_FUNCTIONS_WITH_DEVICE = {
    *("arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}


class Accuracy(NamedTuple):
    tolerance: float
    """Relative to the norm of an output, or of the change in a state array."""
    noise: float
    """A relative perturbation of the state, at least as large as the format's rounding."""
    outlier_fraction: float = 0
    """Of an array's elements, that may differ by any amount: rounding flips some signs."""


_ACCURACIES = {
    "float64": Accuracy(1e-8, 1e-12),
    "float32": Accuracy(1e-3, 1e-5),
    "tf32": Accuracy(1e-2, 1e-3, outlier_fraction=0.02),
    "bfloat16": Accuracy(3e-2, 4e-3, outlier_fraction=0.05),
}


class MismatchError(Exception):
    """The compiled program does not compute the step."""


class HostNamespace(NumpyNamespace):
    """NumPy, for a step that passes a GPU as `device`."""

    @staticmethod
    def astype(x: Array, dtype: Any, copy: bool = True, device: Any = None) -> Array:
        return x.astype(dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        if name in _FUNCTIONS_WITH_DEVICE:
            return lambda *args, device=None, **options: value(*args, **options)
        return value


class _LocalExchange:
    """An all-reduce over one rank. The other ranks do not take part in a verification."""

    colocated_rank_count = 1

    def __call__(self, arrays: list[Array], region: Array | None = None) -> list[Array]:
        return arrays


def verify_program(
    xp: Namespace,
    program: Program,
    step: StepFunction,
    precision: str,
    state: list[Array],
    batches: Batches,
) -> bool:
    """Raise `MismatchError` if `program` and `step` differ on the first batch of the last replica.

    Returns False if NumPy's results are not finite, in which case nothing was compared.

    NumPy computes the second of two steps on that batch, because the first may find the moments
    at 0. The program runs them as two calls, and again as one, which involves its loop over steps.
    """
    batch = _select_first_batch(xp, batches)
    replica_index = (batch.replica_count - 1,) if batch.replica_count else ()

    def download_replica(arrays: list[Array]) -> list[Array]:
        return [xp.asnumpy(array[*replica_index, ...]) for array in arrays]

    warm_state, _ = program(state, batch)
    host_state = download_replica(warm_state)
    if _are_finite(host_state):
        two_epochs = replace(batch, order=xp.tile(batch.order, 2), epoch_count=2)
        calls = [(warm_state, batch), (state, two_epochs)]
    else:
        host_state, calls = download_replica(state), [(state, batch)]
    all_results = []
    for new_state, outputs in starmap(program, calls):
        last_outputs = [output[-batch.n_rows :] for output in download_replica(outputs)]
        all_results.append(download_replica(new_state) + last_outputs)

    replica = batch.select_replica(*replica_index) if replica_index else batch
    data = [xp.asnumpy(array[replica.order]) for array in replica.data]
    accuracy = _ACCURACIES["float64" if state[0].dtype == np.float64 else precision]
    with np.errstate(all="ignore"):
        host_batch = replace(replica, data=data, order=None)
        return _compare_results(all_results, step, host_state, host_batch, accuracy)


def _compare_results(
    all_results: list[list[Array]],
    step: StepFunction,
    state: list[Array],
    batch: Batches,
    accuracy: Accuracy,
) -> bool:
    """Compare each of `all_results`, a new state and outputs, with `step` on the host.

    Some results are ill-conditioned, such as Adam's update for a gradient near 0. So an error
    above the tolerance is compared with the effect of perturbing the inputs.
    """
    expected = _compute_host_changes(step, state, batch)
    if not _are_finite(expected):
        return False

    def measure_distances(changes: list[Array]) -> Array:
        differences = [a - b for a, b in zip(changes, expected, strict=True)]
        return _measure_norms([_remove_outliers(values, accuracy) for values in differences])

    errors = np.max([measure_distances(_subtract_state(r, state)) for r in all_results], axis=0)
    limits = accuracy.tolerance * _measure_norms(expected) + _measure_rounding(all_results[0])
    is_match, rng = errors <= limits, np.random.default_rng(0)
    for _ in range(_MAX_PERTURBED_RUNS):
        if not is_match.all():
            changes = _compute_host_changes(step, *_perturb_inputs(state, batch, accuracy, rng))
            is_match |= errors <= limits + _SENSITIVITY_FACTOR * measure_distances(changes)
    if is_match.all():
        return True
    index = int(is_match.argmin())
    name = f"state array {index}" if index < len(state) else f"output {index - len(state)}"
    raise MismatchError(
        f"{name} differs from NumPy's by {errors[index]:.3g}, with tolerance {limits[index]:.3g}"
    )


def _select_first_batch(xp: Namespace, batches: Batches) -> Batches:
    row_count = min(batches.size, batches.n_rows // batches.epoch_count, _MAX_ROWS)
    order = xp.arange(row_count, dtype=np.int32) if batches.order is None else batches.order
    return replace(
        batches,
        order=order[..., :row_count],
        scalars={k: v[..., :1] if np.ndim(v) else v for k, v in batches.scalars.items()},
        exchange=_LocalExchange(),
        epoch_count=1,
        returns_epoch_states=False,
    )


def _are_finite(arrays: list[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _compute_host_changes(step: StepFunction, state: list[Array], batch: Batches) -> list[Array]:
    xp: Any = HostNamespace()
    xp.exchange = batch.exchange
    new_state, outputs = run_uncompiled(xp, step, state, batch)
    return _subtract_state([*new_state, *outputs], state)


def _subtract_state(results: list[Array], state: list[Array]) -> list[Array]:
    """Return the change in each state array, followed by the outputs."""
    return [new - old for new, old in zip(results, state)] + results[len(state) :]


def _perturb_inputs(
    state: list[Array], batch: Batches, accuracy: Accuracy, rng: np.random.Generator
) -> tuple[list[Array], Batches]:
    """Shrink each float slightly. The data is unchanged, because it may hold codes."""

    def perturb(value: Array, noise: float) -> Array:
        dtype = np.result_type(value)
        if dtype.kind != "f":
            return value
        return (value * (1 - noise * rng.random(np.shape(value)))).astype(dtype)

    scalar_noise = min(accuracy.noise, _MAX_SCALAR_NOISE)
    scalars = {name: perturb(value, scalar_noise) for name, value in batch.scalars.items()}
    return [perturb(array, accuracy.noise) for array in state], replace(batch, scalars=scalars)


def _measure_norms(arrays: list[Array]) -> Array:
    return np.array([np.linalg.norm(np.ravel(array).astype(float)) for array in arrays])


def _remove_outliers(differences: Array, accuracy: Accuracy) -> Array:
    if not (accuracy.outlier_fraction and _are_finite([differences])):
        return differences
    count = max(_MIN_OUTLIER_COUNT, int(accuracy.outlier_fraction * differences.size))
    return np.sort(np.abs(differences), axis=None)[:-count]


def _measure_rounding(results: list[Array]) -> Array:
    """Return the error from storing each result, on a GPU that flushes subnormal numbers to 0."""
    limits = np.finfo(results[0].dtype)
    sizes = np.array([result.size for result in results])
    norms = np.nan_to_num(_measure_norms(results), posinf=0)
    return _STORAGE_ULPS * float(limits.eps) * norms + float(limits.smallest_normal) * sizes
