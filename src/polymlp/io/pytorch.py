"""Conversion between a `Network` and a `torch.nn.Sequential`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from polymlp.activations import Activation, LeakyReLU, get_activation
from polymlp.io import torch_modules
from polymlp.layers.base import BaseLayer
from polymlp.layers.builtin import Dropout, Embedding, FourierFeatures, LayerNorm, Residual
from polymlp.layers.dense import Layer
from polymlp.network import Network

# The equivalent PyTorch class and its constructor arguments, by activation name.
_ACTIVATION_MODULES: dict[str, tuple[Any, dict[str, Any]]] = {
    "identity": (nn.Identity, {}),
    "relu": (nn.ReLU, {}),
    "leaky_relu": (nn.LeakyReLU, {}),
    "sigmoid": (nn.Sigmoid, {}),
    "tanh": (nn.Tanh, {}),
    "softmax": (nn.Softmax, {"dim": -1}),
    "silu": (nn.SiLU, {}),
    "gelu": (nn.GELU, {"approximate": "tanh"}),
    "selu": (nn.SELU, {}),
    "mish": (nn.Mish, {}),
    "softplus": (nn.Softplus, {"beta": 1.0, "threshold": 20.0}),
    "sine": (torch_modules.Sine, {}),
    "exp": (torch_modules.Exp, {}),
    "sort": (torch_modules.Sort, {}),
}


def convert_to_sequential(network: Network) -> Any:
    """Return a `torch.nn.Sequential` in evaluation mode, with a copy of the parameters."""
    embeddings = [layer for layer in network.layers if isinstance(layer, Embedding)]
    modules = list(_iter_modules(network.layers[len(embeddings) :]))
    if embeddings:
        tables = {
            layer.column: nn.Embedding.from_pretrained(
                _copy_tensor(layer, "W"), not layer.trainable
            )
            for layer in embeddings
        }
        modules.insert(0, torch_modules.ColumnEmbeddings(tables))
    return nn.Sequential(*modules).eval()


def _iter_modules(layers: Sequence[BaseLayer]) -> Iterator[Any]:
    for layer in layers:
        match layer:
            case Layer():
                # The meta device skips initialization, which would advance PyTorch's generator.
                linear = nn.Linear(layer.n_in, layer.n_out, device="meta")
                yield _assign_parameters(linear, layer, _copy_tensor(layer, "W"), "b")
            case LayerNorm():
                norm = nn.LayerNorm(layer.n, layer.eps)
                yield _assign_parameters(norm, layer, _copy_tensor(layer, "scale")[:, 0], "shift")
            case Dropout():
                yield nn.Dropout(layer.rate)
            case Residual():
                yield torch_modules.Residual(nn.Sequential(*_iter_modules(layer.layers)))
            case FourierFeatures():
                yield torch_modules.FourierFeatures(_copy_tensor(layer, "B"), layer.scale)
            case _:
                raise ValueError(f"PyTorch has no module for the layer {layer!r}")
        if isinstance(layer, Layer | LayerNorm):
            activation_module = _make_activation_module(layer.activation)
            if not isinstance(activation_module, nn.Identity):
                yield activation_module


def _assign_parameters(module: Any, layer: BaseLayer, weight: Any, bias_name: str) -> Any:
    module.weight = nn.Parameter(weight, layer.trainable)
    module.bias = nn.Parameter(_copy_tensor(layer, bias_name)[:, 0], layer.trainable)
    return module


def _copy_tensor(layer: BaseLayer, name: str) -> Any:
    return torch.tensor(layer.backend.to_numpy(getattr(layer, name)))


def convert_to_layers(sequential: Any) -> tuple[list[BaseLayer], str]:
    """Return the layers that are equivalent to `sequential`, and the name of its dtype."""
    if not isinstance(sequential, nn.Sequential):
        raise ValueError(f"expected a torch.nn.Sequential, not a {type(sequential).__name__}")
    layers = _make_layers(sequential)
    while layers and isinstance(layers[-1], Dropout):
        layers.pop()
    has_float64 = any(p.dtype == torch.float64 for p in sequential.state_dict().values())
    return layers, "float64" if has_float64 else "float32"


def _make_layers(sequential: Any) -> list[BaseLayer]:
    modules: list[Any] = []
    activations: dict[int, str | Activation] = {}  # By index in `modules`.
    for module in _iter_flattened(sequential):
        if not (activation := _find_activation(module)):
            modules.append(module)
            continue
        index = max((i for i, m in enumerate(modules) if type(m) is not nn.Dropout), default=-1)
        takes_activation = index >= 0 and type(modules[index]) in (nn.Linear, nn.LayerNorm)
        if not takes_activation or index in activations:
            raise ValueError(f"{module} must directly follow a Linear or a LayerNorm")
        activations[index] = activation
    return [
        layer
        for index, module in enumerate(modules)
        for layer in _convert_module(module, activations.get(index, "identity"))
    ]


def _iter_flattened(sequential: Any) -> Iterator[Any]:
    for module in sequential:
        if type(module) is nn.Sequential:
            yield from _iter_flattened(module)
        elif type(module) is not nn.Identity:
            yield module


def _convert_module(module: Any, activation: str | Activation) -> list[BaseLayer]:
    module_type = type(module)  # A subclass may compute anything.
    if module_type is nn.Linear:
        layer = Layer(module.out_features, module.in_features, activation)
        return [_copy_parameters(layer, W=module.weight, b=module.bias)]
    if (
        module_type is nn.LayerNorm
        and len(module.normalized_shape) == 1
        and module.weight is not None
    ):
        norm = LayerNorm(module.normalized_shape[0], activation, module.eps)
        return [_copy_parameters(norm, scale=module.weight, shift=module.bias)]
    if module_type is nn.Dropout:
        return [Dropout(module.p)]
    if module_type is torch_modules.Residual:
        return [Residual(_make_layers(module.layers))]
    if module_type is torch_modules.FourierFeatures:
        frequency_count, n_in = module.B.shape
        features = FourierFeatures(2 * frequency_count, n_in, module.scale)
        return [_copy_parameters(features, B=module.B)]
    if module_type is torch_modules.ColumnEmbeddings:
        return [_make_embedding(table, int(column)) for column, table in module.tables.items()]
    if module_type is nn.Embedding and module.max_norm is None:
        return [_make_embedding(module, column=0)]
    raise ValueError(f"polymlp has no layer that computes {module}")


def _make_embedding(table: Any, column: int) -> BaseLayer:
    embedding = Embedding(table.embedding_dim, table.num_embeddings, column)
    return _copy_parameters(embedding, W=table.weight)


def _copy_parameters(layer: BaseLayer, **tensors: Any) -> BaseLayer:
    """A tensor that is None is an absent bias. The layer is frozen if all the others are."""
    for name, tensor in tensors.items():
        values = torch.zeros(layer.n_out) if tensor is None else tensor
        setattr(layer, name, values.detach().cpu().double().numpy())
    layer.trainable = any(t is not None and t.requires_grad for t in tensors.values())
    return layer


def _make_activation_module(activation: Activation) -> Any:
    name = activation.name
    # A custom activation can have the name of a built-in one.
    if name not in _ACTIVATION_MODULES or type(activation) is not type(get_activation(name)):
        raise ValueError(f"PyTorch has no module for the activation {name}")
    if isinstance(activation, LeakyReLU):
        return nn.LeakyReLU(activation.slope)
    module_class, arguments = _ACTIVATION_MODULES[name]
    return module_class(**arguments)


def _find_activation(module: Any) -> str | Activation | None:
    if type(module) is nn.LeakyReLU:
        return LeakyReLU(module.negative_slope)
    if type(module) is nn.Softmax and module.dim in (1, None):
        return "softmax"
    for name, (module_class, arguments) in _ACTIVATION_MODULES.items():
        if type(module) is not module_class:
            continue
        if all(getattr(module, key) == value for key, value in arguments.items()):
            return name
    return None
