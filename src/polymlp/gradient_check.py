"""Hand-written derivatives against central differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polymlp.data.validation import is_device_array
from polymlp.losses import Loss
from polymlp.model import ARGUMENT_NAMES
from polymlp.network import Network, get_column_order, get_model, require_standard_methods
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.training.objective import SupervisedObjective
from polymlp.training.steps import EvaluateStep
from polymlp.types import Array

_MAX_CHECKED_ENTRIES = 200  # of each array
_STEP_SIZES = (1e-6, 1e-4, 1e-8)  # rounding error needs a large one, a nearby kink a small one
_TOLERANCE = 1e-7


def check_gradients(
    network: Network, X: Any, y: Any, loss: str | Loss | None = None, sample_weight: Any = None
) -> float:
    """The largest relative error of `network.gradients` against central differences.

    It works on a float64 copy, where correct derivatives give less than 1e-6. Each error is
    relative to the largest gradient in its layer, or to the smallest that rounding can resolve.

    Args:
        X: shape (samples, inputs).
        y: as for `Network.fit`, and so are `loss` and `sample_weight`.
    """
    require_standard_methods(network)
    backend = network.backend
    copy = network.to(NumpyBackend(), "float64")
    copy.trainable = True
    model = get_model(copy)
    parameters = model.get_parameters()
    for parameter in parameters:  # The copy keeps a read-only flag.
        parameter.flags.writeable = True
    host_values = [
        backend.to_numpy(value) if is_device_array(backend, value) else value
        for value in (X, y, sample_weight)
    ]
    X, y, sample_weight = get_column_order(copy).match_rows(ARGUMENT_NAMES, host_values)
    gradients = copy.gradients(X, y, loss, sample_weight)

    loss = model.get_loss(loss)
    step = model.make_step(EvaluateStep, SupervisedObjective(model.output_activation, loss))
    batch = model.check_samples(ARGUMENT_NAMES, (X, y, sample_weight), loss)

    def compute_losses() -> Array:
        _, (losses,) = step(np, parameters, batch, {})
        return losses

    leaves = [leaf for leaf in model.leaves.values() if leaf.parameters]
    groups = [
        list(zip(leaf.parameters.values(), layer_gradients))
        for leaf, layer_gradients in zip(leaves, gradients)
        if leaf.is_updated
    ]
    return compute_max_relative_error(compute_losses, groups)


def compute_max_relative_error(
    compute_losses: Callable[[], Array], groups: list[list[tuple[Array, Array]]]
) -> float:
    """`groups` lists (parameter, gradient) pairs by layer. Parameters are perturbed in place."""

    def compute_central_difference(
        parameter: Array, index: int, step_size: float
    ) -> tuple[float, float]:
        """The central difference, and the least error that rounding can leave in one."""
        original, losses = parameter.flat[index], []
        for value in (original + step_size, original - step_size):
            parameter.flat[index] = value
            losses.append(compute_losses())
        parameter.flat[index] = original
        rounding = 4 * np.finfo(float).eps * np.abs(losses).mean()
        return np.mean(losses[0] - losses[1]) / (2 * step_size), rounding / max(_STEP_SIZES)

    rng, errors = np.random.default_rng(0), [0.0]
    for group in groups:
        max_gradient = max(1e-12, *(np.abs(gradient).max() for _, gradient in group))
        for parameter, gradient in group:
            for index in rng.choice(
                parameter.size, min(parameter.size, _MAX_CHECKED_ENTRIES), replace=False
            ):
                error = np.inf
                for step_size in _STEP_SIZES:
                    estimate, rounding_error = compute_central_difference(
                        parameter, index, step_size
                    )
                    scale = max(max_gradient, abs(estimate), rounding_error / _TOLERANCE)
                    relative_error = abs(estimate - gradient.flat[index]) / scale
                    error = min(error, relative_error)  # a NaN leaves it infinite
                    if error < _TOLERANCE:
                        break
                errors.append(error)
    return float(max(errors))
