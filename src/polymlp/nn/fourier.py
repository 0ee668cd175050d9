"""Random Fourier features, forward and backward."""

import math
from dataclasses import dataclass

from polymlp.nn.module import Context, NamedArrays, ParameterSpec, ParameterSpecs, PureModule
from polymlp.types import Array, Namespace


@dataclass(frozen=True)
class FourierFeatures(PureModule):
    """sin(2π B @ x), followed by cos(2π B @ x). B is never trained."""

    frequency_count: int
    n_in: int

    @property
    def parameter_specs(self) -> ParameterSpecs:
        return {"B": ParameterSpec((self.frequency_count, self.n_in), trainable=False)}

    def forward(
        self, xp: Namespace, parameters: NamedArrays, x: Array, context: Context
    ) -> tuple[Array, tuple[Array, Array]]:
        θ = math.tau * (parameters["B"] @ x)
        sines, cosines = xp.sin(θ), xp.cos(θ)
        return xp.concat([sines, cosines], axis=0), (sines, cosines)

    def backward(
        self,
        xp: Namespace,
        parameters: NamedArrays,
        saved: tuple[Array, Array],
        g: Array,
        needs_input_gradient: bool,
    ) -> tuple[Array | None, NamedArrays]:
        if not needs_input_gradient:
            return None, {}
        sines, cosines = saved
        g_sines, g_cosines = g[: self.frequency_count, :], g[self.frequency_count :, :]
        dθ = g_sines * cosines - g_cosines * sines
        return parameters["B"].mT @ (math.tau * dθ), {}
