"""The keys of a network's layers."""

from collections.abc import Iterable
from typing import Any

from polymlp.io.schema.custom import find_custom_function, get_key_fields
from polymlp.io.schema.record import Fields
from polymlp.layers.base import BaseLayer, copy_unbound
from polymlp.layers.builtin import Dropout, Embedding, FourierFeatures, LayerNorm, Residual
from polymlp.layers.custom import Module, get_module_key
from polymlp.layers.dense import Layer

# The keys of "arguments" and "parameters" are public names, so they cannot change either.
_LAYER_CLASSES: dict[str, type[BaseLayer]] = {
    "Layer": Layer,
    "LayerNorm": LayerNorm,
    "Dropout": Dropout,
    "Embedding": Embedding,
    "FourierFeatures": FourierFeatures,
}


def get_layer_fields(layer: BaseLayer) -> Fields:
    if isinstance(layer, Residual):
        return {"type": "Residual", "layers": [get_layer_fields(child) for child in layer.layers]}
    if isinstance(layer, Module):
        type_name, arguments = "custom", get_key_fields(get_module_key(layer))
    else:
        type_name = next(name for name, cls in _LAYER_CLASSES.items() if isinstance(layer, cls))
        arguments = {name: getattr(layer, name) for name in layer.argument_names}
    to_numpy = layer.backend.to_numpy
    return {
        "type": type_name,
        "arguments": arguments,
        "parameters": {name: to_numpy(getattr(layer, name)) for name in layer.parameter_names},
        "trainable": layer.trainable,
    }


def build_layer(fields: Fields, custom: Iterable[Any]) -> BaseLayer:
    if fields["type"] == "Residual":
        return Residual([build_layer(child, custom) for child in fields["layers"]])
    layer: BaseLayer
    if fields["type"] == "custom":
        layer = copy_unbound(find_custom_function(fields["arguments"], custom))
    else:
        layer = _LAYER_CLASSES[fields["type"]](**fields["arguments"])
    parameters = fields["parameters"]
    if list(parameters) != list(layer.parameter_names):
        raise ValueError(
            f"the saved {type(layer).__name__} has the parameters {list(parameters)}, "
            f"not {list(layer.parameter_names)}"
        )
    for name, value in parameters.items():
        setattr(layer, name, value)
    layer.trainable = fields["trainable"]
    return layer


def migrate_dense_layer(W: Any, b: Any, activation: Any) -> Fields:
    """Return the fields of a format 1 layer."""
    return {
        "type": "Layer",
        "arguments": {"n_out": len(W), "n_in": W.shape[1], "activation": activation},
        "parameters": {"W": W, "b": b},
        "trainable": True,
    }
