"""Validation of arguments that are not arrays.

Each check returns the normalized value or raises a ValueError. `name` is the argument's name, for
the error message.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

_DTYPE_NAMES = {"float32": "float32", "float64": "float64"}


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int. It must be an integer, other than a bool, of at least `minimum`."""
    # Built-in types are listed first, because `isinstance` is slow for abstract base classes.
    is_integer = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    if not is_integer or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def check_real(name: str, value: Any, below: float = math.inf) -> float:
    """Return `value` as a float. It must be a real number, other than a bool, in [0, `below`)."""
    is_real = isinstance(value, (float, int, Real)) and not isinstance(value, bool)
    if not is_real or not 0 <= float(value) < below:
        upper_bound = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be a number, at least 0 and {upper_bound}, not {value!r}")
    return float(value)


def check_positive(name: str, value: Any, below: float = math.inf) -> float:
    """As `check_real`, but `value` must be above 0."""
    if isinstance(value, Real) and value <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return check_real(name, value, below)


def check_boolean(name: str, value: Any) -> bool:
    """Return `value` as a bool. It must be a Python or NumPy boolean, or the integer 0 or 1."""
    if not isinstance(value, (Integral, np.bool_)) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def get_choice[T](name: str, value: Any, choices: Mapping[str, T]) -> T:
    """Return `choices[value]`. For any other `value`, the error lists the keys of `choices`."""
    if isinstance(value, str) and value in choices:
        return choices[value]
    message = f"unknown {name} {value!r}: choose from {', '.join(choices)}"
    if isinstance(value, type):
        message += f"; to use that class, pass an instance, {value.__name__}()"
    raise ValueError(message)


def get_dtype_name(dtype: Any) -> str:
    """Return "float32" or "float64" for `dtype`, which is a name or any array library's dtype."""
    # `str` gives "torch.float32", for example.
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).split(".")[-1]
    return get_choice("dtype", name, _DTYPE_NAMES)


def check_callbacks(callbacks: Any) -> list[Callable[..., Any]]:
    """Return `callbacks` as a list. It is None, one callable or an iterable of callables."""
    if callbacks is None:
        return []
    is_iterable = isinstance(callbacks, Iterable) and not callable(callbacks)
    functions = list(callbacks) if is_iterable else [callbacks]
    if not all(map(callable, functions)):
        raise ValueError(f"a schedule or a callback must be callable, not {callbacks!r}")
    return functions


def run_callbacks(callbacks: list[Callable[..., Any]], *args: Any) -> bool:
    """Call each of `callbacks` with `args`. Return whether any of them returned exactly True."""
    results = [callback(*args) for callback in callbacks]
    return any(result is True or result is np.True_ for result in results)
