"""The keys that identify a user's activation, loss, module or schedule. Code is not saved."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from polymlp.activations import Activation
from polymlp.config_key import ConfigKey, Setting, get_config_key
from polymlp.io.schema.record import Fields
from polymlp.layers.custom import Module, get_module_key
from polymlp.losses import Loss


def get_key_fields(key: ConfigKey) -> Fields:
    settings = {name: setting and list(setting) for name, setting in key.settings.items()}
    return {"name": key.name, "settings": settings, "bytecode_version": key.bytecode_version}


def build_key(fields: Fields) -> ConfigKey:
    settings = {name: pair and Setting(*pair) for name, pair in fields["settings"].items()}
    return ConfigKey(fields["name"], settings, fields["bytecode_version"])


def find_custom_function(fields: Fields, custom: Iterable[Any]) -> Any:
    """Return the item of `custom` that the fields of a "custom" object identify."""
    functions = [
        function for function in custom if isinstance(function, Activation | Loss | Module)
    ]
    hint = ""
    if "settings" in fields:
        expected = build_key(fields)
        example = repr(expected)
        for function in functions:
            key = (
                get_module_key(function)
                if isinstance(function, Module)
                else get_config_key(function)
            )
            if expected.matches(key):
                return function
            if key.name == expected.name:
                hint = f". The given {key} differs in {', '.join(expected.find_differences(key))}"
    else:
        name = fields["name"]
        example = name if name.endswith(")") else name + "()"
        for function in functions:
            if _get_format_1_function_name(function) == name:
                return function
    raise ValueError(
        f"this model uses a custom function, {example}: pass it, as in "
        f"polymlp.load(path, custom=[{example}]){hint}"
    )


def _get_format_1_function_name(function: object) -> str:
    """Return the class name with the scalar attributes: "Snake" or "Snake(period=2)"."""
    scalar = bool | int | float | str | np.number
    settings = [f"{k}={v}" for k, v in sorted(vars(function).items()) if isinstance(v, scalar)]
    return type(function).__name__ + (f"({', '.join(settings)})" if settings else "")
