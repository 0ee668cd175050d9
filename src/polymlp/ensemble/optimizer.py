"""Adam with a running average of the parameters, which is what an ensemble predicts with."""

from dataclasses import dataclass

from polymlp.optimizers import Adam, mark_elementwise
from polymlp.types import Array, Namespace, Scalars


@dataclass(frozen=True)
class AveragedAdam(Adam):
    """The third moment averages roughly the last 1 / `averaging_rate` of the steps so far.

    That removes the noise of a high learning rate, so training can stop after any step.
    """

    averaging_rate: float = 8

    @property
    def n_moments(self) -> int:
        return 3

    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        step_weight = self.averaging_rate / (t - 1 + self.averaging_rate)
        return super().compute_step_scalars(rate, t) | {"step_weight": step_weight}

    @staticmethod
    @mark_elementwise
    def update(
        xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        m, v, average = moments
        p, (m, v) = Adam.update(xp, p, g, [m, v], scalars)
        average += scalars["step_weight"] * (p - average)
        return p, [m, v, average]
