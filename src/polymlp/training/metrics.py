"""Metrics: one value per sample, computed in the step beside the loss and averaged in the same way.

The outputs `a` and the targets `y` have shape (outputs, samples). Class labels are one-hot.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from array_api_compat import device as get_device

from polymlp.activations import Activation, Sigmoid, Softmax, unwrap_activation
from polymlp.argument_checks import get_choice
from polymlp.config_key import get_stable_name
from polymlp.losses import Loss, get_quantile_levels
from polymlp.types import Array, Namespace

type MetricFunction = Callable[[Namespace, Array, Array], Array]
"""`function(xp, a, y)` returns a number or a boolean for each sample, with shape (samples,)."""

type MetricsArgument = (
    str | MetricFunction | Iterable[str | MetricFunction] | Mapping[str, str | MetricFunction]
)

_MIN_PERCENTAGE_DENOMINATOR = 2.0**-52  # As in scikit-learn.


class Metric(NamedTuple):
    name: str
    function: MetricFunction


def compute_class_rank(xp: Namespace, a: Array, y: Array) -> Array:
    """Count the classes that precede the true one in order of decreasing a.

    Of equal values the first precedes the others, as in `argmax`.
    """
    classes = xp.arange(a.shape[0], dtype=a.dtype, device=get_device(a))[:, None]
    true_class = xp.min(xp.where(y == xp.max(y, axis=0), classes, xp.inf), axis=0)
    true_output = xp.sum(xp.where(classes == true_class, a, 0.0), axis=0)
    precedes = (a > true_output) | ((a == true_output) & (classes < true_class))
    return xp.sum(xp.astype(precedes, a.dtype), axis=0)


def compute_class_accuracy(xp: Namespace, a: Array, y: Array) -> Array:
    return compute_class_rank(xp, a, y) < 1


def compute_top_5_accuracy(xp: Namespace, a: Array, y: Array) -> Array:
    return compute_class_rank(xp, a, y) < 5


def match_labels(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.astype((a > 0.5) == (y > 0.5), a.dtype)


def compute_subset_accuracy(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.min(match_labels(xp, a, y), axis=0)


def compute_label_accuracy(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.mean(match_labels(xp, a, y), axis=0)


def compute_absolute_error(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.mean(xp.abs(a - y), axis=0)


def compute_squared_error(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.mean((a - y) ** 2, axis=0)


def compute_percentage_error(xp: Namespace, a: Array, y: Array) -> Array:
    return xp.mean(xp.abs(a - y) / xp.maximum(xp.abs(y), _MIN_PERCENTAGE_DENOMINATOR), axis=0)


def compute_coverage(xp: Namespace, a: Array, y: Array) -> Array:
    return (xp.min(a - y, axis=0) <= 0) & (xp.max(a - y, axis=0) >= 0)


# For each name, its function by the type of output that it is defined for.
_METRICS: dict[str, dict[str, MetricFunction]] = {
    "accuracy": {"softmax": compute_class_accuracy, "sigmoid": compute_subset_accuracy},
    "top_5_accuracy": {"softmax": compute_top_5_accuracy},
    "label_accuracy": {"sigmoid": compute_label_accuracy},
    "mean_absolute_error": dict.fromkeys(
        ("regression", "softmax", "sigmoid"), compute_absolute_error
    ),
    "mean_squared_error": dict.fromkeys(
        ("regression", "softmax", "sigmoid"), compute_squared_error
    ),
    "mean_absolute_percentage_error": dict.fromkeys(
        ("regression", "sigmoid"), compute_percentage_error
    ),
    "coverage": {"multi-quantile": compute_coverage},
}


def get_metrics(
    metrics: MetricsArgument | None, output: Activation, loss: Loss
) -> tuple[Metric, ...]:
    """Validate the `metrics` argument of `fit`, for a network whose last activation is `output`."""
    if metrics is None:
        return ()
    items: list[tuple[Any, Any]]
    if isinstance(metrics, Mapping):
        items = list(metrics.items())
    else:
        is_collection = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        values: Any = metrics if is_collection else [metrics]
        items = [(v if isinstance(v, str) else get_stable_name(v), v) for v in values]
    functions: dict[str, MetricFunction] = {}
    for name, value in items:
        if name in functions:
            raise ValueError(
                f"two metrics are named {name!r}: pass a dict from distinct names to metrics"
            )
        if callable(value) and not isinstance(value, type):
            functions[name] = _check_signature(name, value)
        else:
            functions[name] = _get_builtin_function(value, unwrap_activation(output), loss)
    return tuple(Metric(*item) for item in functions.items())


def _get_builtin_function(name: Any, output: Activation, loss: Loss) -> MetricFunction:
    functions = get_choice("metric", name, _METRICS)
    output_type = _get_output_type(output, loss)
    if output_type not in functions:
        raise ValueError(
            f"the metric {name!r} requires a {' or '.join(functions)} output, but this is a "
            f"{output_type} output: the last layer's activation is {output.name}"
        )
    return functions[output_type]


def _get_output_type(output: Activation, loss: Loss) -> str:
    if len(get_quantile_levels(loss)) > 1:
        return "multi-quantile"
    if isinstance(output, Softmax):
        return "softmax"
    return "sigmoid" if isinstance(output, Sigmoid) else "regression"


def _check_signature(name: str, function: Any) -> MetricFunction:
    signature = inspect.signature(function)
    try:
        signature.bind("xp", "a", "y")
    except TypeError:
        raise ValueError(
            f"the metric {name!r} must take (xp, a, y) and return one value per sample, "
            f"but it takes {signature}"
        ) from None
    return function
