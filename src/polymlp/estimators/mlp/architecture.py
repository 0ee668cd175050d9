"""Building an estimator's network, and checking that a warm start keeps its architecture."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from polymlp.activations import Activation, get_activation
from polymlp.argument_checks import check_integer
from polymlp.backend import Backend
from polymlp.config_key import get_config_key, is_same_config
from polymlp.layers.dense import Layer
from polymlp.network import Network


def build_network(
    estimator: Any, backend: Backend, dtype: str, rng: np.random.RandomState
) -> Network:
    """Return a network for `estimator`, with the Glorot weights that scikit-learn would draw."""
    hidden_sizes = _check_hidden_sizes(estimator.hidden_layer_sizes)
    sizes = [estimator.n_features_in_, *hidden_sizes, estimator.n_outputs_]
    activations = [estimator.activation] * len(hidden_sizes) + [estimator.out_activation_]
    glorot_factor = 2 if _resolve_activation(estimator.activation).name == "sigmoid" else 6
    layers = []
    for (n_in, n_out), activation in zip(pairwise(sizes), activations):
        layer = Layer(n_out, n_in, _resolve_activation(activation))
        bound = math.sqrt(glorot_factor / (n_in + n_out))
        layer.W = np.ascontiguousarray(rng.uniform(-bound, bound, (n_in, n_out)).T)
        layer.b = rng.uniform(-bound, bound, n_out)
        layers.append(layer)
    return Network(layers, backend, dtype, seed=rng.randint(2**31))


def check_same_architecture(estimator: Any) -> None:
    """Raise if the parameters of the fitted `estimator` no longer describe its model."""
    hidden_layers = estimator.network_.layers[:-1]
    fitted_sizes = tuple(layer.n_out for layer in hidden_layers)
    sizes = _check_hidden_sizes(estimator.hidden_layer_sizes)
    if sizes != fitted_sizes:
        raise _make_change_error("hidden_layer_sizes", fitted_sizes, sizes)
    activation = _resolve_activation(estimator.activation)
    for layer in hidden_layers:
        if not is_same_config(layer.activation, activation):
            keys = get_config_key(layer.activation), get_config_key(activation)
            raise _make_change_error("activation", *keys)
    is_standardized = estimator.standardizer_.is_enabled
    if estimator.standardize != is_standardized:
        raise _make_change_error("standardize", is_standardized, estimator.standardize)


def _make_change_error(name: str, fitted_value: Any, new_value: Any) -> ValueError:
    return ValueError(
        f"{name} cannot change from {fitted_value} to {new_value} when training resumes. "
        "Call fit with warm_start=False to reinitialize the model."
    )


def _check_hidden_sizes(sizes: Any) -> tuple[int, ...]:
    sizes = sizes if hasattr(sizes, "__iter__") else [sizes]
    return tuple(check_integer("each of hidden_layer_sizes", size) for size in sizes)


def _resolve_activation(activation: str | Activation) -> Activation:
    return get_activation("sigmoid" if activation == "logistic" else activation)
