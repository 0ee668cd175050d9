"""The arguments of `fit_networks` that `Network.fit` lacks: networks, and per-network values."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from polymlp.activations import unwrap_activation
from polymlp.config_key import get_config_key
from polymlp.layers.custom import get_module_key
from polymlp.model import Model
from polymlp.network import Network, get_model
from polymlp.nn.custom import CustomModule
from polymlp.optimizers import Adam, Optimizer
from polymlp.types import FilePath


class PerNetwork:
    """Marks an argument of `fit_networks` as having one value for each network.

    Args:
        values: in the order of the networks. An array gives its items along the first axis.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        is_table = isinstance(values, Mapping) or hasattr(values, "columns")
        if is_table or isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(
                f"PerNetwork takes a list with one value per network, not a {type(values).__name__}"
            )
        self.values = tuple(values)

    def __repr__(self) -> str:
        return f"PerNetwork({list(self.values)!r})"


def expand_argument(name: str, value: Any, network_count: int) -> tuple[Any, ...]:
    """Return each network's value of the argument `name`."""
    if not isinstance(value, PerNetwork):
        return (value,) * network_count
    if len(value.values) != network_count:
        raise ValueError(
            f"{name} needs one value for each of the {network_count} networks, "
            f"and has {len(value.values)}"
        )
    return value.values


def expand_validation(validation: Any, network_count: int) -> tuple[Any, ...]:
    """`PerNetwork` may wrap the whole tuple, or any of its items."""
    if isinstance(validation, tuple | list) and validation:
        items = (expand_argument("validation", item, network_count) for item in validation)
        return tuple(zip(*items))
    return expand_argument("validation", validation, network_count)


def expand_optimizers(optimizer: Any, network_count: int) -> tuple[Optimizer, ...]:
    if isinstance(optimizer, list | tuple):
        optimizer = PerNetwork(optimizer)
    value = Adam() if optimizer is None else optimizer
    optimizers = expand_argument("optimizer", value, network_count)
    for index, item in enumerate(optimizers):
        if not isinstance(item, Optimizer):
            raise ValueError(
                f"fit_networks cannot use the optimizer {item!r}: pass Adam(...), SGD(...) or "
                "Muon(...), or a list with one for each network"
            )
        if type(item) is not type(optimizers[0]):
            raise ValueError(
                f"the optimizers must be of one class, but optimizer[0] is {optimizers[0]!r} and "
                f"optimizer[{index}] is {item!r}"
            )
    return optimizers


def require_shared(**arguments: Any) -> None:
    for name, value in arguments.items():
        if isinstance(value, PerNetwork):
            hint = ". To exclude rows from a network, give them a sample_weight of 0"
            raise ValueError(f"all networks must share {name}{hint if name == 'X' else ''}")


def require_distinct_paths(paths: Iterable[FilePath | None]) -> None:
    counts = Counter(os.path.realpath(path) for path in paths if path is not None)
    for path, count in counts.items():
        if count > 1:
            raise ValueError(
                f"{count} networks have checkpoint={path!r}: pass a PerNetwork of distinct paths"
            )


def check_networks(networks: Iterable[Network]) -> list[Network]:
    """Return `networks` as a list. They must be distinct, and alike in all but their state."""
    items: list[Any] = list(networks) if isinstance(networks, Iterable) else []
    if not items or not all(isinstance(item, Network) for item in items):
        raise ValueError(f"networks must be a list of at least one Network, not {networks!r:.200}")
    first, owners = items[0], dict[int, int]()
    expected_layers = describe_layers(get_model(first))
    for index, network in enumerate(items):
        # `copy.copy` gives another network with the same layers.
        if (owner := owners.setdefault(id(get_model(network)), index)) != index:
            raise ValueError(f"networks[{owner}] and networks[{index}] are the same network")
        if network.dtype != first.dtype or not _is_same_backend(network, first):
            raise ValueError(
                "the networks must share a backend, a device, a precision and a dtype, but "
                f"networks[0] has {first.backend} and {first.dtype}, and networks[{index}] has "
                f"{network.backend} and {network.dtype}"
            )
        if describe_layers(get_model(network)) != expected_layers:
            raise ValueError(
                f"the networks must share an architecture, but networks[0] is {first!r}\n"
                f"and networks[{index}] is {network!r}\n"
                "Your own layers and activations must also be instances of the same classes"
            )
    return items


def _is_same_backend(network: Network, other: Network) -> bool:
    first, second = network.backend, other.backend
    if type(first) is not type(second):
        return False
    return (first.device, first.precision) == (second.device, second.precision)


def describe_layers(model: Model) -> list[Any]:
    """Return a value that is equal for two models if their layers compute the same function."""
    return [(name, _describe_module(leaf.module)) for name, leaf in model.leaves.items()]


def _describe_module(module: Any) -> Any:
    if module.is_immutable:
        return module
    # Each network has its own instance of a user's class, so the settings are compared.
    if isinstance(module, CustomModule):
        layer = module.with_parameters({})
        return type(layer), get_module_key(layer), module.specs
    f = unwrap_activation(module.f)
    return replace(module, f=type(f)), get_config_key(f)


@contextmanager
def name_network_in_errors(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.add_note(f"This concerns networks[{index}]. Per-network values need PerNetwork.")
        raise
