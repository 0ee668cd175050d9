"""The public functions for loading and export. Each imports its dependencies when called."""

from collections.abc import Iterable
from typing import Any

from polymlp.activations import Activation
from polymlp.backend import Backend
from polymlp.errors import require_extra
from polymlp.layers.custom import Module
from polymlp.losses import Loss
from polymlp.network import Network, require_standard_methods
from polymlp.types import FilePath


def load(
    path: FilePath,
    backend: str | Backend = "auto",
    *,
    custom: Iterable[Activation | Loss | Module] = (),
    **options: Any,
) -> Any:
    """Return the network or estimator that `save` wrote. No code from the file is executed.

    Args:
        path: the model file.
        backend: a backend name or instance. It need not be the one that the model was trained on.
        custom: instances of the custom activations, losses and modules that the model uses.
        **options: options for the backend, such as `device`.
    """
    from polymlp.io import serializer

    try:
        return serializer.load(path, backend, custom, options)
    except (MemoryError, OverflowError) as error:
        reason = str(error) or "out of memory"
        raise ValueError(f"{path} is too large to load: {reason}") from None


def export_onnx(model: Any, path: FilePath, *, quantiles: Any = None) -> None:
    """Write `model` as an ONNX model with a dynamic batch size.

    The input is "X", with shape (samples, features). A tabular estimator instead has one input per
    used column, with shape (samples,): strings for categories, and otherwise float64. A classifier
    has the outputs "label" and "probabilities". Any other model has "output", and a
    `TabularRegressor` also has "quantiles".

    Args:
        model: a `Network`, or a fitted MLP or tabular estimator.
        path: the file to write.
        quantiles: for a `TabularRegressor`, the levels of that output, as in `predict_quantiles`.
            By default, they are 0.05, 0.5 and 0.95.
    """
    with require_extra("onnx"):
        from polymlp.io import onnx, onnx_tabular
    from polymlp.estimators.tabular.base import TabularEstimator
    from polymlp.estimators.tabular.regressor import TabularRegressor

    if quantiles is not None and not isinstance(model, TabularRegressor):
        raise ValueError(f"quantiles needs a TabularRegressor, not a {type(model).__name__}")
    if isinstance(model, TabularEstimator):
        onnx_tabular.export(model, path, quantiles)
    else:
        onnx.export(model, path)


def to_torch(network: Any) -> Any:
    """Return a differentiable `torch.nn.Sequential` with a copy of the parameters of `network`.

    It computes `predict`, or a classifier's `predict_proba`. An estimator's module includes the
    standardization, so it takes and returns raw units.

    Args:
        network: a `Network`, or a fitted `MLPClassifier` or `MLPRegressor`. Its layers and
            activations must have PyTorch equivalents.
    """
    with require_extra("torch"):
        from polymlp.io import pytorch

    if not isinstance(network, Network):
        from polymlp.io.torch_estimators import convert_estimator  # It loads scikit-learn.

        return convert_estimator(network)
    require_standard_methods(network)
    return pytorch.convert_to_sequential(network)


def from_torch(sequential: Any, **arguments: Any) -> Network:
    """Return a `Network` with a copy of the parameters of `sequential`.

    Args:
        sequential: a `torch.nn.Sequential` from `to_torch`, or one of `Linear`, `LayerNorm`,
            `Dropout` and `Embedding` modules. The first two may be followed by one activation.
        **arguments: arguments for `Network`, such as `backend`. The default `dtype` is float64 if
            any weight is float64, and otherwise float32.
    """
    with require_extra("torch"):
        from polymlp.io import pytorch

    layers, dtype = pytorch.convert_to_layers(sequential)
    return Network(layers, **{"dtype": dtype, **arguments})
