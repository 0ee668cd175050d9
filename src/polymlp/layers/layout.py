"""A network's widths and layer positions, which its embeddings affect."""

from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from polymlp.layers.base import BaseLayer, Position, iter_layers, list_positions
from polymlp.layers.builtin import Dropout, Embedding, Residual
from polymlp.layers.composition import get_end_widths


class Layout(NamedTuple):
    sizes: list[int]
    """The input width, then that of each computed array. The last is the output width."""
    positions: list[Position]
    level_counts: dict[int, int]
    """The number of valid codes, for each column of X that has an embedding."""


def plan_layout(layers: tuple[BaseLayer, ...], dtype: str) -> Layout:
    """Return the layout of a network of `layers`. Raise if they do not fit together."""
    if isinstance(layers[-1], Dropout):
        raise ValueError("a network cannot end with Dropout, which would zero its predictions")
    embeddings: list[Any] = list(takewhile(lambda layer: isinstance(layer, Embedding), layers))
    other_layers = layers[len(embeddings) :]
    if any(isinstance(layer, Embedding) for layer in other_layers):
        raise ValueError("an Embedding reads a column of X, so it must precede all other layers")

    added_width = sum(embedding.n_out - 1 for embedding in embeddings)
    embedded_width, _ = get_end_widths(layers)
    if embedded_width is None:
        last_column = max((embedding.column for embedding in embeddings), default=0)
        embedded_width = last_column + 1 + added_width
    input_width = embedded_width - added_width
    level_counts = _check_embeddings(embeddings, input_width, embedded_width, dtype)

    positions = list_positions(layers, Position())
    for index, embedding in enumerate(embeddings):
        shift = sum(e.n_out - 1 for e in embeddings[:index] if e.column < embedding.column)
        positions[index] = positions[index]._replace(column_shift=shift)
    leaves = [layer for layer in iter_layers(other_layers) if not isinstance(layer, Residual)]
    sizes = [input_width, *([embedded_width] if embeddings else [])]
    sizes += [layer.n_out for layer in leaves if layer.n_out]
    return Layout(sizes, positions, level_counts)


def _check_embeddings(
    embeddings: list[Embedding], input_width: int, embedded_width: int, dtype: str
) -> dict[int, int]:
    level_counts: dict[int, int] = {}
    for embedding in embeddings:
        if embedding.column >= input_width:
            raise ValueError(
                f"{embedding!r} is outside X: the next layer takes {embedded_width} inputs, which "
                f"leaves {max(input_width, 0)} columns. Its n_in must be the number of columns "
                "plus n_out − 1 for each embedding"
            )
        if embedding.column in level_counts:
            raise ValueError(f"column {embedding.column} has two embeddings")
        max_level_count = min(2 ** (np.finfo(dtype).nmant + 1) - 1, np.iinfo(np.int32).max)
        if embedding.n_levels > max_level_count:
            raise ValueError(
                f"{embedding!r} has too many levels: the limit in {dtype} is {max_level_count:,}"
            )
        level_counts[embedding.column] = embedding.n_levels
    return level_counts
