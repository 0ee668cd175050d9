"""The identity of a schedule, activation, loss or optimizer: its name and its settings.

`load`, `warm_start`, MPI training and resumed schedules all compare these keys. A key does not
depend on memory addresses, hash seeds, file names or line numbers.
"""

import dataclasses
import dis
import inspect
import math
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_MAX_NESTING_DEPTH = 24
_MAX_VALUE_COUNT = 50_000  # Values encoded per setting.
_MAX_ITEM_COUNT = 10_000  # A longer sequence is sampled at even intervals.
_MAX_ARRAY_SIZE = 2**22  # An array with more elements is sampled at even intervals.
_MAX_LISTED_ARRAY_SIZE = 64  # A larger array is hashed.
_MAX_TEXT_LENGTH = 80  # Longer text is abbreviated with its hash.
_MAX_DECIMAL_INTEGER_BITS = 1024  # `repr` has a digit limit, so larger integers use `hex`.
_HASH_LENGTH = 16  # In hexadecimal digits.
_ARRAY_ELEMENTS_PER_VALUE = 1000  # Hashing this many counts as encoding one value.
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# Their class attributes are implementation details. A class from `exec` claims to be in builtins.
_LIBRARY_PACKAGES = sys.stdlib_module_names - {"builtins"} | {"polymlp", "numpy", "scipy"}
_BYTECODE_VERSION = sys.implementation.cache_tag


class Setting(NamedTuple):
    """The encoded value of one setting."""

    text: str
    code_hash: str
    """The hash of the function bodies in the value, or "" if it has none."""

    def __str__(self) -> str:
        return f"{self.text}#{self.code_hash}" if self.code_hash else self.text


@dataclass(frozen=True, repr=False)
class ConfigKey:
    """The name and the encoded settings of a component. Compare keys with `matches`."""

    name: str
    settings: Mapping[str, Setting | None]
    """None marks mutable state, such as a log or a counter, which matches any value."""
    bytecode_version: str = _BYTECODE_VERSION

    def matches(self, other: ConfigKey) -> bool:
        """Return whether `other` has the same name and settings, ignoring mutable state."""
        return self.name == other.name and not self.find_differences(other)

    def find_differences(self, other: ConfigKey) -> list[str]:
        """Return the names of the settings that `other` does not share."""
        if self.settings == other.settings:
            return []
        # Another Python version compiles the same source to other bytecode.
        compares_code = self.bytecode_version == other.bytecode_version
        differences = []
        for name in {**self.settings, **other.settings}:
            expected = self.settings.get(name, _ABSENT)
            actual = other.settings.get(name, _ABSENT)
            if expected is None or actual is None:
                continue
            has_other_code = compares_code and expected.code_hash != actual.code_hash
            if has_other_code or expected.text != actual.text:
                differences.append(name)
        return differences

    def exclude_changed_settings(self, later: ConfigKey) -> ConfigKey:
        """Return a key in which the settings that differ in `later` are marked as mutable state.

        `later` is a key of the same object, computed after this one.
        """
        changed_names = self.find_differences(later)
        if not changed_names:
            return self
        settings = {**self.settings, **dict.fromkeys(changed_names, None)}
        return ConfigKey(self.name, settings, self.bytecode_version)

    def __repr__(self) -> str:
        pairs = [f"{name}={value}" for name, value in self.settings.items() if value]
        return f"{self.name}({', '.join(pairs)})"


_ABSENT = Setting("<absent>", "")


def get_config_key(component: Any, excluded_names: Set[str] = frozenset()) -> ConfigKey:
    """Return the key of `component`, any function or instance, without the excluded settings."""
    settings = {}
    for name, value in sorted(_get_settings(component).items()):
        if name in excluded_names:
            continue
        encoder = _Encoder(ancestor_ids={id(component)})
        text = encoder.encode(value)
        code_hash = _hash_text(" ".join(encoder.code_hashes)) if encoder.code_hashes else ""
        settings[name] = Setting(text, code_hash)
    return ConfigKey(get_stable_name(component), settings)


def is_same_config(first: Any, second: Any) -> bool:
    """Return whether the components `first` and `second` have matching keys."""
    return first is second or get_config_key(first).matches(get_config_key(second))


def get_stable_name(component: Any) -> str:
    """Return the `stable_name` that a built-in class declares, or else the Python name."""
    if isinstance(component, partial):
        return get_stable_name(component.func)
    if isinstance(component, FunctionType | MethodType | np.ufunc) or inspect.isbuiltin(component):
        return component.__name__
    return vars(type(component)).get("stable_name", type(component).__name__)


def get_format_1_schedule_name(schedule: Any) -> str:
    """Return the string, mostly without settings, by which format 1 identified a schedule."""
    if code := getattr(schedule, "__code__", None):
        return code.co_qualname
    return repr(schedule) if dataclasses.is_dataclass(schedule) else type(schedule).__qualname__


def _get_settings(component: Any) -> dict[str, Any]:
    """Return the values that determine what `component` computes, by name."""
    cls = type(component)
    if "stable_name" in vars(cls):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        return {field.name: getattr(component, field.name) for field in fields if field.repr}
    if isinstance(component, partial):
        keywords = {f"partial.{name}": value for name, value in component.keywords.items()}
        return _get_settings(component.func) | keywords | {"partial.*args": component.args}
    if isinstance(component, MethodType):
        return _get_settings(component.__func__) | {"self": component.__self__}
    if isinstance(component, FunctionType):
        code = component.__code__
        namespace = component.__globals__
        global_names = _find_global_names(code)
        global_values = {name: namespace[name] for name in global_names if name in namespace}
        attributes = {f".{name}": value for name, value in _drop_dunders(vars(component)).items()}
        return global_values | attributes | _get_captured_values(component) | {"<body>": code}
    return _get_class_settings(cls) | _get_instance_settings(component)


@lru_cache(maxsize=256)
def _find_global_names(code: CodeType) -> tuple[str, ...]:
    """Return the global names that `code` reads. `co_names` would include attribute names."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _find_global_names(constant)
    return tuple(names)


def _get_captured_values(function: FunctionType) -> dict[str, Any]:
    """Return the default arguments and closure variables of `function`."""
    code = function.__code__
    parameter_names = code.co_varnames[: code.co_argcount]
    values = dict(zip(reversed(parameter_names), reversed(function.__defaults__ or ())))
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return _drop_dunders(values)


def _get_class_settings(cls: type) -> dict[str, Any]:
    """Return class attributes and the values that methods capture. Method bodies are excluded."""
    settings: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        package = str(base.__module__).partition(".")[0]
        is_extension_type = base.__flags__ & _IMMUTABLE_TYPE_FLAG
        if is_extension_type or package in _LIBRARY_PACKAGES:
            continue
        for name, attribute in vars(base).items():
            if name == "_abc_impl" or (name.startswith("__") and name != "__call__"):
                continue
            value = attribute.__func__ if isinstance(attribute, staticmethod) else attribute
            if isinstance(value, FunctionType) and value.__name__ == name:
                for variable_name, captured_value in _get_captured_values(value).items():
                    settings[f"{name}.{variable_name}"] = captured_value
            elif isinstance(value, FunctionType | partial) or not hasattr(type(value), "__get__"):
                settings[name] = value
    return settings


def _get_instance_settings(instance: Any) -> dict[str, Any]:
    """Return the state that `pickle` would store, which covers slots and extension types."""
    cls: Any = type(instance)
    arguments: Any = ()
    try:
        has_default_reduce = cls.__reduce__ is object.__reduce__
        if has_default_reduce or isinstance(reduced := instance.__reduce__(), str):
            state = instance.__getstate__()
        else:
            arguments = reduced[1]
            state = reduced[2] if len(reduced) > 2 else None
    except Exception:  # Not picklable, such as a file or a lock. The exception type varies.
        state = getattr(instance, "__dict__", None)
    settings = {"*args": arguments} if arguments else {}
    # With slots, the state is a pair of dicts.
    for index, part in enumerate(state if isinstance(state, tuple | list) else [state]):
        if isinstance(part, dict):
            settings |= _drop_dunders({str(name): value for name, value in part.items()})
        elif part is not None:
            settings[f"state[{index}]"] = part
    return {
        name: value
        for name, value in settings.items()
        if not isinstance(getattr(cls, name, None), cached_property)
    }


def _drop_dunders(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if name == "__wrapped__" or not name.startswith("__")
    }


@dataclass
class _Encoder:
    """Converts one setting to text, in bounded time."""

    ancestor_ids: set[int]
    remaining_count: int = _MAX_VALUE_COUNT
    code_hashes: list[str] = dataclasses.field(default_factory=list)

    def encode(self, value: Any) -> str:
        self.remaining_count -= 1
        is_cycle = id(value) in self.ancestor_ids
        if is_cycle or self.remaining_count < 0 or len(self.ancestor_ids) > _MAX_NESTING_DEPTH:
            return "..."
        self.ancestor_ids.add(id(value))
        text = self._encode_by_type(value)
        self.ancestor_ids.remove(id(value))
        if len(text) > _MAX_TEXT_LENGTH:
            return f"{text[: _MAX_TEXT_LENGTH // 2]}...#{_hash_text(text)}"
        return text

    def _encode_by_type(self, value: Any) -> str:
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # 2.0 and 2 are the same setting.
        if isinstance(value, int) and value.bit_length() > _MAX_DECIMAL_INTEGER_BITS:
            return hex(value)
        if value is None or isinstance(value, int | float | complex | str | bytes | range | Enum):
            return repr(value)
        if isinstance(value, list | tuple | deque):
            return self._encode_sequence(value)
        if isinstance(value, Mapping):
            return self._encode_unordered(value.items(), len(value))
        if isinstance(value, Set):
            return self._encode_unordered(value, len(value))
        if isinstance(value, CodeType):
            self.code_hashes.append(_hash_code(value))
            return "<code>"
        if isinstance(value, ModuleType | type) or _is_importable(value):
            return value.__name__  # Only the name, so that a library upgrade changes no key.
        if hasattr(type(value), "tolist") and hasattr(value, "shape"):
            return self._encode_array(value)
        settings = sorted(_get_settings(value).items())
        pairs = [f"{name}={self.encode(setting)}" for name, setting in settings]
        return f"{get_stable_name(value)}({', '.join(pairs)})"

    def _encode_sequence(self, sequence: Any) -> str:
        stride = len(sequence) // _MAX_ITEM_COUNT + 1
        items = list(sequence)[::stride] if isinstance(sequence, deque) else sequence[::stride]
        texts = [self.encode(item) for item in items]
        length_suffix = f" of {len(sequence)}" if stride > 1 else ""
        return f"[{', '.join(texts)}]{length_suffix}"

    def _encode_unordered(self, items: Iterable[Any], item_count: int) -> str:
        """The result must not depend on the iteration order, which varies between processes."""
        if item_count > _MAX_ITEM_COUNT:
            return f"{{{item_count} items}}"
        start = len(self.code_hashes)
        encoded = []
        for item in items:
            encoded.append((self.encode(item), self.code_hashes[start:]))
            del self.code_hashes[start:]
        if self.remaining_count < 0:
            return f"{{{item_count} items}}"
        encoded.sort()
        self.code_hashes += [code_hash for _, code_hashes in encoded for code_hash in code_hashes]
        return f"{{{', '.join(text for text, _ in encoded)}}}"

    def _encode_array(self, array: Any) -> str:
        shape = tuple(array.shape)
        size = math.prod(shape)
        is_numpy = isinstance(array, np.ndarray)
        if size <= _MAX_LISTED_ARRAY_SIZE:
            return self.encode(array.tolist())  # The same for any library, device and dtype.
        if not is_numpy and size > _MAX_ARRAY_SIZE:
            return f"array{shape}"
        elements = np.asarray(array if is_numpy else array.tolist()).flat
        if elements.base.dtype.hasobject:
            items = elements[:: size // _MAX_ITEM_COUNT + 1].tolist()
            return f"array{shape}{self.encode(items)}"
        sample = elements[:: size // _MAX_ARRAY_SIZE + 1]
        self.remaining_count -= sample.size // _ARRAY_ELEMENTS_PER_VALUE
        return f"array{shape}#{sha256(sample.tobytes()).hexdigest()[:_HASH_LENGTH]}"


def _is_importable(value: Any) -> bool:
    """Return whether `value` is a function that its module and name identify."""
    if not isinstance(value, FunctionType):
        return False
    module = sys.modules.get(value.__module__)
    return getattr(module, value.__qualname__, None) is value


@lru_cache(maxsize=256)
def _hash_code(code: CodeType) -> str:
    has_docstring = bool(code.co_flags & inspect.CO_HAS_DOCSTRING)
    encoder = _Encoder(ancestor_ids=set())
    constants = encoder.encode(code.co_consts[has_docstring:])
    return _hash_text(repr((code.co_code, code.co_names, constants, encoder.code_hashes)))


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace")).hexdigest()[:_HASH_LENGTH]
