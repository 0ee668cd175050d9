"""The declaration of how one class is stored."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

type Fields = dict[str, Any]
"""Deserialized values by their key in the file."""
type Migration = Callable[[Fields], tuple[str, Fields]]
"""Converts the fields of a format 1 object to the current format's kind and fields."""


@dataclass(frozen=True)
class Record:
    """Maps file keys to Python names. A rename in the code changes only the values here."""

    class_path: str
    """The class, as "module:Class". It is imported on demand, because scikit-learn loads slowly."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The constructor argument, and attribute of the same name, for each key."""
    fitted: Mapping[str, str] = field(default_factory=dict)
    """An estimator's attribute for each key of its "fitted" dictionary."""

    def get_fields(self, instance: Any) -> Fields:
        """Return the values to store for `instance`, by file key."""
        fields = {key: getattr(instance, name) for key, name in self.arguments.items()}
        if self.fitted:
            state = vars(instance)
            fields["fitted"] = {
                key: state[name] for key, name in self.fitted.items() if name in state
            }
        return fields

    def build_instance(self, fields: Fields) -> Any:
        """Return the instance for which `get_fields` gave `fields`."""
        fitted = fields.pop("fitted", {})
        arguments = {self.arguments[key]: value for key, value in fields.items()}
        cls = pkgutil.resolve_name(self.class_path)
        instance = cls(**arguments)
        vars(instance).update({self.fitted[key]: value for key, value in fitted.items()})
        return instance


def map_same_names(*keys: str) -> dict[str, str]:
    """Return the identity mapping of `keys`, for file keys that equal their Python names."""
    return {key: key for key in keys}


def rename_keys(fields: Fields, new_keys: Mapping[str, str]) -> Fields:
    """Return `fields` with each key that is in `new_keys` replaced by its value there."""
    return {new_keys.get(key, key): value for key, value in fields.items()}
