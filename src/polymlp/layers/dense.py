"""`Layer`: the public handle on a dense module. `nn/dense.py` has its equations."""

import numpy as np

from polymlp.activations import (
    Activation,
    Identity,
    LeakyReLU,
    get_activation,
    is_builtin_activation,
    wrap_custom_activation,
)
from polymlp.argument_checks import check_integer
from polymlp.config_key import get_config_key
from polymlp.layers.base import BaseLayer, Parameter, Position
from polymlp.nn.dense import Dense
from polymlp.nn.initializers import initialize_parameters
from polymlp.nn.module import NamedArrays
from polymlp.system import require_memory


class Layer(BaseLayer):
    """A dense layer: a = f(W @ x + b).

    Args:
        n_out: the number of outputs, which is the number of rows of W and b.
        n_in: the number of inputs, which is the number of columns of W.
        activation: f, as a name or an `Activation`. None is leaky ReLU, or the identity if this is
            the last layer of a network or of a `Residual`.
    """

    n_out: int
    n_in: int
    argument_names = "n_out", "n_in", "activation"
    W = Parameter("The weights, (n_out, n_in). Assignment copies values; in-place edits apply too.")
    b = Parameter("The biases, (n_out, 1). A flat sequence may be assigned.")

    def __init__(self, n_out: int, n_in: int, activation: str | Activation | None = None) -> None:
        super().__init__(("W", "b"))
        self.n_out = check_integer("n_out", n_out)
        self.n_in = check_integer("n_in", n_in)
        require_memory(4 * self.n_out * self.n_in, f"Layer({n_out}, {n_in})")
        self._activation = None if activation is None else get_activation(activation)

    def __init_subclass__(cls) -> None:
        if cls.activation is not Layer.activation:
            raise TypeError(
                f"{cls.__name__} overrides activation, which compiled steps would read only once: "
                "pass the activation to Layer.__init__ instead"
            )

    @property
    def activation(self) -> Activation:
        return self._activation or (Identity() if self._position.is_last else LeakyReLU())

    def __repr__(self) -> str:
        return f"Layer({self.n_out}, {self.n_in}, activation={format_activation(self.activation)})"

    def _set_position(self, position: Position) -> None:
        if self._dtype:  # The weights from the previous network depend on the activation.
            self._activation = self.activation
        super()._set_position(position)

    def _make_module(self) -> Dense:
        return Dense(self.n_out, self.n_in, wrap_custom_activation(self.activation))

    def _initialize(self, rng: np.random.Generator, dtype: str) -> NamedArrays:
        is_first, is_last = self._position.indices == (0,), self._position.is_last
        shape = self.n_out, self.n_in
        W, b = initialize_parameters(rng, shape, self.activation, is_first, is_last, dtype)
        return {"W": W, "b": b}


def format_activation(activation: Activation) -> str:
    if type(activation) is LeakyReLU and activation != LeakyReLU():
        return f"activations.{activation!r}"
    return repr(
        activation.name if is_builtin_activation(activation) else get_config_key(activation)
    )
