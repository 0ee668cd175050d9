"""Validation of class labels: all strings or all numbers, and none missing."""

from typing import Any

import numpy as np

from polymlp.data.validation import check_finite
from polymlp.types import Array

# Missing values as text files store them. "None" and "unknown" can be real classes.
_MISSING_TOKENS = {"", "nan", "nat", "<na>", "n/a", "#n/a", "null", "?", "\\n", "n.a.", "--"}
_MISSING_TOKENS |= {"#value!", "#div/0!", "#ref!", "#name?", "#num!"}


def is_missing_value(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def find_missing_labels(y: Array) -> Array:
    """Return a mask of the missing labels, with the shape of `y`."""
    if y.dtype.kind not in "OUT":
        return y != y
    labels = y.ravel().tolist()
    distinct = set(labels)
    texts = {label for label in distinct if isinstance(label, str)}
    missing = {text for text in texts if text.strip().lower() in _MISSING_TOKENS}
    missing |= set(filter(is_missing_value, distinct - texts))
    # Among two-letter codes, "NA" is North America or Namibia.
    if not all(len(text) == 2 and text.isupper() for text in texts):
        missing.add("NA")
    # "-" is a class beside "+", or in a binary target.
    if "+" not in texts and len(texts) > 2:
        missing.add("-")
    return np.fromiter(map(missing.__contains__, labels), bool).reshape(y.shape)


def check_class_labels(y: Array, argument_name: str = "y") -> Array:
    """Return `y` as an array of numbers or of strings that scikit-learn accepts."""
    if not y.ndim:
        raise ValueError(f"{argument_name} must be a sequence of labels, not {y.item()!r}")
    if (is_missing := find_missing_labels(y)).any():
        index = tuple(np.argwhere(is_missing)[0].tolist())
        raise ValueError(
            f"{argument_name} has a missing label (NaN, None or a marker), {str(y[index])!r}, "
            f"in row {index[0]}: drop that row, or give its class another name"
        )
    if y.dtype.kind == "T":  # NumPy's variable-width strings, which scikit-learn rejects
        y = y.astype(object)
    if y.dtype == object and not any(isinstance(label, str) for label in y.flat):
        y = np.array(y.tolist())
    if y.dtype.kind == "f":
        check_finite(argument_name, y, "float64")
    if y.dtype == object and not all(isinstance(label, str) for label in y.flat):
        type_names = sorted({type(label).__name__ for label in y.flat})
        raise ValueError(
            f"Unknown label type: {argument_name} must hold only strings or only numbers, "
            f"but it holds {type_names}"
        )
    return y
