"""The dense layer, forward and backward."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polymlp.activations import Activation, is_builtin_activation
from polymlp.equations import affine, input_gradient, parameter_gradients
from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace


class DenseActivations(NamedTuple):
    x: Array
    z: Array
    a: Array


@dataclass(frozen=True)
class Dense(PureModule):
    """a = f(W @ x + b), from x with shape (n_in, samples) to a with shape (n_out, samples)."""

    n_out: int
    n_in: int
    f: Activation
    trainable: bool = True

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        return {
            "W": ParameterSpec((self.n_out, self.n_in), self.trainable, is_dense_weight=True),
            "b": ParameterSpec((self.n_out, 1), self.trainable, weight_decay_scale=0.0),
        }

    @property
    def reveals_nonfinite_input(self) -> bool:
        return self.trainable

    @property
    def is_immutable(self) -> bool:
        return is_builtin_activation(self.f)

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, DenseActivations]:
        z = affine(parameters["W"], parameters["b"], x)  # W @ x + b
        a = self.f(xp, z)
        return a, DenseActivations(x, z, a)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: DenseActivations,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        x, z, a = saved
        δ = self.f.delta(xp, g, z, a)  # g * f'(z)
        dx = input_gradient(parameters["W"], δ) if needs_input_gradient else None  # Wᵀ @ δ
        if not self.trainable:
            return dx, {}
        dW, db = parameter_gradients(xp, δ, x)  # δ @ xᵀ and Σ δ
        return dx, {"W": dW, "b": db}
