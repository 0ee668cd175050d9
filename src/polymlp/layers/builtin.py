"""The public handles on the built-in modules other than `Layer`. `nn/` has their equations."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from polymlp.activations import Activation, Identity, get_activation, wrap_custom_activation
from polymlp.argument_checks import check_integer, check_real
from polymlp.layers.base import BaseLayer, Parameter, set_unbound_positions
from polymlp.layers.composition import check_layer_list, get_end_widths
from polymlp.layers.dense import format_activation
from polymlp.nn import containers, dropout, embedding, fourier, normalization
from polymlp.nn.module import NamedArrays, PureModule
from polymlp.system import require_memory

_DEFAULT_EPSILON = 1e-5  # As in PyTorch.


class Residual(BaseLayer):
    """A skip connection: x + layers(x).

    Args:
        layers: from input to output. Together they must preserve the width.
    """

    argument_names = ("layers",)

    def __init__(self, layers: Iterable[BaseLayer] | BaseLayer) -> None:
        children = check_layer_list(layers, "a Residual")
        if any(isinstance(child, Embedding) for child in children):
            raise ValueError("an Embedding must be at the start of a network, not in a Residual")
        super().__init__(children=children)
        self.n_in, self.n_out = get_end_widths(children)
        if self.n_in != self.n_out:
            raise ValueError(
                f"a Residual adds its input to its output, so their widths must be equal, but its "
                f"layers take {self.n_in} inputs and have {self.n_out} outputs"
            )
        set_unbound_positions(children)

    @property
    def layers(self) -> tuple[Any, ...]:
        """The layers inside the skip connection."""
        return self._children

    def __repr__(self) -> str:
        return f"Residual({format_layers(self.layers)})"

    def _make_module(self) -> PureModule:
        return containers.Residual(())  # `LayerState.make_module` adds the children.


class LayerNorm(BaseLayer):
    """Standardizes each sample over its units: f(scale * (x − mean) / √(variance + eps) + shift).

    Args:
        n: the number of units.
        activation: f, as a name or an `Activation`.
        eps: added to the variance.
    """

    argument_names = "n", "activation", "eps"
    scale = Parameter("The learned factors, (n, 1). They start at 1.")
    shift = Parameter("The learned offsets, (n, 1). They start at 0.")

    def __init__(
        self, n: int, activation: str | Activation = "identity", eps: float = _DEFAULT_EPSILON
    ) -> None:
        super().__init__(("scale", "shift"))
        self.n = self.n_in = self.n_out = check_integer("n", n)
        require_memory(8 * self.n, f"LayerNorm({n})")
        self.activation = get_activation(activation)
        self.eps = check_real("eps", eps)
        if self.eps < 1e-30:
            raise ValueError("eps must be at least 1e-30, or a constant sample would give 0 / 0")

    def __repr__(self) -> str:
        arguments = [str(self.n)]
        if self.activation != Identity():
            arguments.append(f"activation={format_activation(self.activation)}")
        if self.eps != _DEFAULT_EPSILON:
            arguments.append(f"eps={self.eps}")
        return f"LayerNorm({', '.join(arguments)})"

    def _make_module(self) -> PureModule:
        return normalization.LayerNorm(self.n, wrap_custom_activation(self.activation), self.eps)

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        return {"scale": np.ones((self.n, 1), dtype), "shift": np.zeros((self.n, 1), dtype)}


class Dropout(BaseLayer):
    """In `fit`, zeroes random units and divides the others by 1 − rate. Elsewhere it does nothing.

    Args:
        rate: the probability of dropping a unit, from 0 up to but excluding 1.
    """

    argument_names = ("rate",)
    n_in = n_out = None

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def rate(self) -> float:
        """The probability of dropping a unit. A new value applies from the next epoch."""
        return self._state.dropout_rate

    @rate.setter
    def rate(self, value: float) -> None:
        self._state.dropout_rate = check_real("rate", value, below=1)

    def _make_module(self) -> PureModule:
        return dropout.Dropout(".".join(map(str, self._position.indices)))


class Embedding(BaseLayer):
    """Replaces one input column, an integer code, with learned values. Embeddings come first.

    Args:
        n_out: the number of values that replace the code.
        n_levels: the number of different codes, which are 0 to `n_levels - 1`.
        column: the index of the code in the columns of X, whatever other embeddings precede it.
    """

    n_out: int
    argument_names = "n_out", "n_levels", "column"
    n_in = None
    W = Parameter("The values of each code, (n_levels, n_out). They start standard normal.")

    def __init__(self, n_out: int, n_levels: int, column: int) -> None:
        super().__init__(("W",))
        self.n_out = check_integer("n_out", n_out)
        self.n_levels = check_integer("n_levels", n_levels)
        self.column = check_integer("column", column, minimum=0)
        require_memory(4 * self.n_out * self.n_levels, repr(self))

    def _make_module(self) -> PureModule:
        column = self.column + self._position.column_shift
        return embedding.Embedding(self.n_out, self.n_levels, column)

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        values = rng.standard_normal((self.n_levels, self.n_out), np.float32)
        return {"W": values.astype(dtype, copy=False)}


class FourierFeatures(BaseLayer):
    """Sines and cosines of a fixed random projection: sin(2π B @ x), then cos(2π B @ x).

    Args:
        n_out: the number of outputs, which must be even.
        n_in: the number of inputs.
        scale: the standard deviation of B, in cycles per unit of x.
    """

    n_out: int
    n_in: int
    argument_names = "n_out", "n_in", "scale"
    B = Parameter("The frequencies, (n_out / 2, n_in). Training never changes them.")

    def __init__(self, n_out: int, n_in: int, scale: float = 1.0) -> None:
        super().__init__(("B",))
        self.n_out = check_integer("n_out", n_out)
        self.n_in = check_integer("n_in", n_in)
        self.scale = check_real("scale", scale)
        if self.n_out % 2:
            raise ValueError(f"n_out must be even, for a sine and a cosine each, not {n_out}")
        if not self.scale:
            raise ValueError("scale must be above 0, or the outputs would be constant")
        require_memory(4 * self.n_out * self.n_in, repr(self))

    def _make_module(self) -> PureModule:
        return fourier.FourierFeatures(self.n_out // 2, self.n_in)

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        return {"B": rng.normal(0, self.scale, (self.n_out // 2, self.n_in)).astype(dtype)}


def format_layers(layers: Iterable[BaseLayer]) -> str:
    lines = "".join(f"{layer!r},\n" for layer in layers)
    return f"[\n{textwrap.indent(lines, '    ')}]"
