"""Layer normalization, forward and backward."""

from dataclasses import dataclass
from typing import NamedTuple

from polymlp.activations import Activation, is_builtin_activation
from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace


class LayerNormActivations(NamedTuple):
    u: Array
    inverse_std: Array
    z: Array
    a: Array


@dataclass(frozen=True)
class LayerNorm(PureModule):
    """a = f(scale * u + shift), where u is x standardized over the `n` units of each sample."""

    n: int
    f: Activation
    eps: float
    trainable: bool = True

    @property
    def parameter_specs(self) -> ParameterSpecs:
        spec = ParameterSpec((self.n, 1), trainable=self.trainable, weight_decay_scale=0.0)
        return {"scale": spec, "shift": spec}

    @property
    def is_immutable(self) -> bool:
        return is_builtin_activation(self.f)

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, LayerNormActivations]:
        centered = x - xp.mean(x, axis=0, keepdims=True)
        variance = xp.mean(centered * centered, axis=0, keepdims=True)
        # An overflowing variance would silently give u = 0. The last term makes it NaN.
        inverse_std = 1 / xp.sqrt(variance + self.eps) + 0 * variance
        u = centered * inverse_std
        z = parameters["scale"] * u + parameters["shift"]
        a = self.f(xp, z)
        return a, LayerNormActivations(u, inverse_std, z, a)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: LayerNormActivations,
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        u, inverse_std, z, a = saved
        δ = self.f.delta(xp, g, z, a)
        gradients = {}
        if self.trainable:
            gradients["scale"] = xp.sum(δ * u, axis=1, keepdims=True)
            gradients["shift"] = xp.sum(δ, axis=1, keepdims=True)
        if not needs_input_gradient:
            return None, gradients
        du = δ * parameters["scale"]
        through_mean = xp.mean(du, axis=0, keepdims=True)
        through_variance = u * xp.mean(du * u, axis=0, keepdims=True)
        return inverse_std * (du - through_mean - through_variance), gradients
