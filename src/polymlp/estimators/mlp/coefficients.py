"""`coefs_` and `intercepts_`: the network's weights as they apply to raw data."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from polymlp.estimators.scaling import Scaling
from polymlp.network import Network
from polymlp.types import Array

type Weights = list[tuple[Array, Array]]
"""Each layer's W, shape (outputs, inputs), and b, shape (outputs,), on the host in float64."""


class WriteThroughList(list[Array]):
    """Read-only copies of the arrays in the property `name` of `estimator`.

    Assigning an item sets that property. Any other edit would be lost, so it raises.
    """

    def __init__(self, estimator: Any, name: str, arrays: list[Array]) -> None:
        super().__init__(array.astype(estimator.network_.dtype) for array in arrays)
        self._estimator, self._name = estimator, name
        for array in self:
            array.flags.writeable = False

    def __setitem__(self, index: Any, value: Any) -> None:
        arrays = list(getattr(self._estimator, self._name))
        arrays[index] = value
        setattr(self._estimator, self._name, arrays)
        super().__setitem__(slice(None), getattr(self._estimator, self._name))

    def _reject_edit(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the items of {self._name} cannot be added, removed or reordered")

    append = extend = insert = pop = remove = clear = reverse = sort = _reject_edit
    __delitem__ = __iadd__ = __imul__ = _reject_edit

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def check_coefficients(
    network: Network, coefs: Sequence[Any], intercepts: Sequence[Any]
) -> Weights:
    """Return weights for `network`, from `coefs` and `intercepts` in scikit-learn's layout."""
    expected = [(layer.n_in, layer.n_out) for layer in network.layers]
    if (actual := list(map(np.shape, coefs))) != expected:
        raise ValueError(f"coefs_ must have the shapes {expected}, not {actual}")
    expected_sizes = [(layer.n_out,) for layer in network.layers]
    if (actual := list(map(np.shape, intercepts))) != expected_sizes:
        raise ValueError(f"intercepts_ must have the shapes {expected_sizes}, not {actual}")
    return [(np.asarray(W, float).T, np.asarray(b, float)) for W, b in zip(coefs, intercepts)]


def compute_raw_weights(network: Network, x_scaling: Scaling, logit_scaling: Scaling) -> Weights:
    """Return the weights for raw inputs and logits, where `network` has standardized ones."""
    weights = []
    for layer in network.layers:
        W, b = (network.backend.to_numpy(array).astype(float) for array in (layer.W, layer.b))
        weights.append((W, b[:, 0]))

    W, b = weights[0]
    W = W / x_scaling.scale
    weights[0] = W, b - W @ x_scaling.offset
    W, b = weights[-1]
    weights[-1] = W * logit_scaling.scale[:, None], b * logit_scaling.scale + logit_scaling.offset
    return weights


def set_raw_weights(
    network: Network, weights: Weights, x_scaling: Scaling, logit_scaling: Scaling
) -> None:
    """The inverse of `compute_raw_weights`. Masked columns must have zero weights."""
    weights = list(weights)
    W, b = weights[-1]
    weights[-1] = W / logit_scaling.scale[:, None], (b - logit_scaling.offset) / logit_scaling.scale
    W, b = weights[0]
    finite_scale = np.where(np.isinf(x_scaling.scale), 0, x_scaling.scale)
    weights[0] = W * finite_scale, b + W @ x_scaling.offset

    limit = np.finfo(network.dtype).max
    if not all((np.abs(array) <= limit).all() for pair in weights for array in pair):
        raise ValueError(f"coefs_ and intercepts_ must be finite in {network.dtype}")
    for layer, (W, b) in zip(network.layers, weights):
        layer.W, layer.b = W, b
