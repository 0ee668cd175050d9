"""Reading the `class_weight` of `TabularClassifier`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polymlp.argument_checks import check_real
from polymlp.data.tables import MAX_REPORTED_NAMES
from polymlp.types import Array


def compute_log_weights(
    class_weight: Any, target_classes: list[Array], log_priors: list[Array]
) -> list[Array]:
    """Return the logarithm of each class's weight, up to a constant, for each target.

    Args:
        class_weight: None, "balanced", a dict by label, or a list with one dict per target.
        target_classes: the labels of each target.
        log_priors: the logarithms of their weighted frequencies.
    """
    if isinstance(class_weight, str) and class_weight == "balanced":
        return [-log_prior for log_prior in log_priors]
    target_count = len(target_classes)
    if class_weight is None:
        class_weight = [{}] * target_count
    mappings = class_weight if isinstance(class_weight, list | tuple) else [class_weight]
    if len(mappings) != target_count or not all(isinstance(item, Mapping) for item in mappings):
        expected = (
            "a dict" if target_count == 1 else f"a list of {target_count} dicts, one per target"
        )
        raise ValueError(
            f"class_weight must be None, 'balanced' or {expected}, not {class_weight!r}"
        )
    return list(map(_read_log_weights, mappings, target_classes))


def _read_log_weights(mapping: Mapping[Any, Any], classes: Array) -> Array:
    labels = list(classes) if classes.dtype.kind in "mM" else classes.tolist()
    known_labels = set(labels)
    if unknown := [label for label in mapping if label not in known_labels]:
        raise ValueError(
            f"class_weight has labels that y lacks: {unknown[:MAX_REPORTED_NAMES]}. "
            f"The labels of y include {labels[:MAX_REPORTED_NAMES]}"
        )
    weights = [check_real(f"class_weight[{label!r}]", mapping.get(label, 1)) for label in labels]
    if not any(weights):
        raise ValueError(f"class_weight gives every class a weight of 0: {mapping!r}")
    with np.errstate(divide="ignore"):
        return np.log(weights)
