"""Conversion between a model and a JSON document with tensors.

Deserialization can create only the types that this module and `schema` name.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.activations import Activation
from polymlp.backend import Backend
from polymlp.config_key import get_config_key
from polymlp.io import container
from polymlp.io.schema import KINDS_BY_CLASS_PATH, MIGRATIONS, RECORDS
from polymlp.io.schema.custom import find_custom_function, get_key_fields
from polymlp.io.schema.network import (
    build_network,
    get_network_fields,
)
from polymlp.losses import Loss
from polymlp.network import Network
from polymlp.runtime.registry import get_backend
from polymlp.types import Array, FilePath


def save(model: Any, path: FilePath) -> None:
    """Write `model`, a `Network` or a fitted estimator, to `path`."""
    tensors: dict[str, Array] = {}
    document = _serialize(model, "model", tensors)
    container.write_container(path, document, tensors)


def load(path: FilePath, backend: str | Backend, custom: Iterable[Any], options: Any) -> Any:
    """Return the model in the file at `path`. The arguments are those of `polymlp.load`."""
    document, tensors, version = container.read_container(path)
    deserializer = _Deserializer(tensors, version, get_backend(backend, **options), list(custom))
    try:
        model = deserializer.deserialize(document)
        if not isinstance(model, Network):
            is_fitted = hasattr(model, "network_") or hasattr(model, "ensemble_")
            if not is_fitted:
                raise LookupError("the document is neither a network nor a fitted estimator")
            model.backend = deserializer.backend if options else backend
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"{path} has been altered: its model is invalid ({error!r})") from None
    return model


def _serialize(value: Any, name: str, tensors: dict[str, Array]) -> Any:
    """Return `value` as JSON in which every object has a "kind". Arrays are added to `tensors`."""

    def make_object(kind: str, /, **fields: Any) -> Any:
        serialized = {
            key: _serialize(field, f"{name}.{key}", tensors) for key, field in fields.items()
        }
        return {"kind": kind} | serialized

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return make_object("float", text=str(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_serialize(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, tuple | range):
        return make_object("tuple", items=list(value))
    if isinstance(value, dict):
        return make_object("dict", items=[list(item) for item in value.items()])
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = value
        return make_object("tensor", name=name)
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        array_kind = "strings" if value.dtype.kind == "U" else "objects"
        return make_object(array_kind, items=value.tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return make_object("times", dtype=value.dtype.name, counts=value.astype(np.int64))
    if isinstance(value, Set) or hasattr(value, "to_list"):  # A selection of columns.
        return _serialize(list(value), name, tensors)
    if isinstance(value, np.random.RandomState):
        return make_object("RandomState", state=value.get_state())
    if isinstance(value, Network):
        return make_object("Network", **get_network_fields(value))
    class_path = f"{type(value).__module__}:{type(value).__qualname__}"
    if kind := KINDS_BY_CLASS_PATH.get(class_path):
        return make_object(kind, **RECORDS[kind].get_fields(value))
    if isinstance(value, Activation | Loss):
        return make_object("custom", **get_key_fields(get_config_key(value)))
    raise ValueError(f"{name} is a {type(value).__name__}, which cannot be saved")


@dataclass
class _Deserializer:
    tensors: dict[str, Array]
    version: int
    backend: Backend
    custom: list[Any]

    def deserialize(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.deserialize(item) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {key: self.deserialize(field) for key, field in value.items()}
        kind = fields.pop("kind")
        if self.version == 1 and kind in MIGRATIONS:
            kind, fields = MIGRATIONS[kind](fields)
        match kind:
            case "float":
                return float(fields["text"])
            case "tuple":
                return tuple(fields["items"])
            case "dict":
                return dict(fields["items"])
            case "tensor":
                # Each tensor is used once, so repeated references cannot multiply memory use.
                return self.tensors.pop(fields["name"])
            case "strings" | "objects":
                return np.array(fields["items"], str if kind == "strings" else object)
            case "times":
                return fields["counts"].astype(fields["dtype"])
            case "RandomState":
                random_state = np.random.RandomState()
                random_state.set_state(fields["state"])
                return random_state
            case "custom":
                return find_custom_function(fields, self.custom)
            case "Network":
                return build_network(fields, self.backend, self.custom)
        return RECORDS[kind].build_instance(fields)
