"""scikit-learn's variants of Adam and SGD, and its learning rate schedules."""

from dataclasses import dataclass, field

from polymlp.estimators.mlp.solvers.interface import SolverConfig, SolverState
from polymlp.optimizers import SGD, Adam, mark_elementwise
from polymlp.schedules import Schedule
from polymlp.types import Array, Namespace, Scalars


@dataclass(frozen=True)
class SklearnAdam(Adam):
    """scikit-learn adds ε before the bias correction, where PyTorch adds it after."""

    stable_name = "SklearnAdam"

    def compute_step_scalars(self, rate: Array, t: Array) -> Scalars:
        return super().compute_step_scalars(rate, t) | {"ε": float(self.eps)}


@dataclass(frozen=True)
class SklearnSGD(SGD):
    """scikit-learn's momentum averages steps, where PyTorch's averages gradients."""

    stable_name = "SklearnSGD"

    @staticmethod
    @mark_elementwise
    def update(
        xp: Namespace, p: Array, g: Array, moments: list[Array], scalars: Scalars
    ) -> tuple[Array, list[Array]]:
        return SGD.update(xp, p, scalars["rate"] * g, moments, scalars | {"rate": 1.0})


@dataclass
class SklearnSchedule(Schedule):
    """A factor that depends on the solver's state, and so changes only between epochs."""

    stable_name = "SklearnSchedule"
    config: SolverConfig = field(repr=False)
    state: SolverState = field(repr=False)

    def __call__(self, epoch: Array) -> Array:
        if self.config.schedule == "invscaling":
            return (self.state.sample_count + 1.0) ** -self.config.power_t
        return self.state.learning_rate_scale
