"""Rejecting customizations of a `Layer` or a `Network` that compiled steps would ignore."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polymlp.state import LayerState
from polymlp.types import Array


def require_no_override(instance: Any, originals: Mapping[str, Any]) -> None:
    """Raise if `instance` or its class replaces any of the attributes in `originals`."""
    for name, original in originals.items():
        if getattr(type(instance), name) is not original or name in instance.__dict__:
            raise ValueError(
                f"{type(instance).__name__}.{name} is overridden, and this operation would ignore "
                "the override: a Network computes f(W @ x + b) from the stored parameters. Use a "
                "custom Module, Activation or Loss, or call each layer's forward and backward"
            )


def is_write_protected(array: Array) -> bool:
    """Whether the user cleared `writeable`. A buffer from joblib or pickle does not count."""
    if type(array) is not np.ndarray or array.flags.writeable:
        return False
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is None


def require_writable(leaves: Mapping[str, LayerState]) -> None:
    """Raise if a trainable parameter is read-only. `leaves` is the result of `list_leaves`."""
    for layer_name, layer in leaves.items():
        for name, parameter in layer.parameters.items():
            if is_write_protected(parameter) and layer.is_updated:
                raise ValueError(
                    f"{name} of layer {layer_name} is read-only, but training would update it: "
                    f"set {name}.flags.writeable = True, or the layer's trainable = False"
                )
