"""Checks on a sequence of layers, in a network or in a container."""

from collections.abc import Iterable
from itertools import pairwise

from polymlp.layers.base import BaseLayer, iter_layers


def check_layer_list(layers: Iterable[BaseLayer] | BaseLayer, owner: str) -> tuple[BaseLayer, ...]:
    """Return `layers` as a tuple. `owner` is "a network" or "a Residual", for error messages."""
    items = (layers,) if isinstance(layers, BaseLayer) else tuple(layers)
    if not items or not all(isinstance(item, BaseLayer) for item in items):
        raise ValueError(f"{owner} needs a list of Layers; for a list of widths, use from_sizes")
    all_layers = list(iter_layers(items))
    if len(set(map(id, all_layers))) < len(all_layers):
        raise ValueError("the same Layer object appears twice: create one for each position")
    return items


def get_end_widths(layers: tuple[BaseLayer, ...]) -> tuple[int | None, int | None]:
    """Return the inputs and outputs of the layers that have a fixed width, which must all match."""
    sized = [(index, layer) for index, layer in enumerate(layers) if layer.n_in]
    for (first_index, first), (second_index, second) in pairwise(sized):
        if first.n_out != second.n_in:
            raise ValueError(
                f"layer {first_index} has {first.n_out} outputs but layer {second_index} takes "
                f"{second.n_in} inputs. The order is Layer(n_out, n_in), the shape of W, "
                "which is the reverse of PyTorch's"
            )
    return (sized[0][1].n_in, sized[-1][1].n_out) if sized else (None, None)
