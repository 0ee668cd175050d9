"""L-BFGS on the full batch, with the stopping rule that scikit-learn gets from SciPy."""

import numpy as np

from polymlp.estimators.mlp.solvers.convergence import get_baseline_warning
from polymlp.estimators.mlp.solvers.interface import SolverConfig, SolverInputs, SolverState
from polymlp.model import ARGUMENT_NAMES
from polymlp.network import Network, get_model, require_trainable
from polymlp.training.lbfgs import FlatObjective, Minimizer, Point
from polymlp.training.objective import SupervisedObjective

_HISTORY_SIZE = 10
_MIN_RELATIVE_DECREASE = 1e7 * 2.0**-52


class LbfgsSolver:
    """Runs the minimizer of `Network.fit`, and updates `state` after each iteration."""

    def __init__(
        self, network: Network, inputs: SolverInputs, config: SolverConfig, state: SolverState
    ) -> None:
        self._inputs, self._config, self._state = inputs, config, state
        self._model = get_model(network)
        require_trainable(network)
        # The stopping rule compares losses that differ by less than float32 resolves.
        is_on_host = network.backend.arrays == "numpy"
        model = get_model(network.to(network.backend, "float64") if is_on_host else network)
        X, y, _ = inputs.training
        with network.backend.current():
            data = model.make_dataset(ARGUMENT_NAMES, (X, y, inputs.weights), inputs.loss)
            objective = SupervisedObjective(model.output_activation, inputs.loss)
            self._objective = FlatObjective(model, data, objective, inputs.l2)

    def run(self) -> str | None:
        """Train the network, and return the text of a `ConvergenceWarning` if one is due."""
        inputs, config, objective = self._inputs, self._config, self._objective
        backend = self._model.backend
        with backend.current(), np.errstate(all="ignore"):
            minimizer = Minimizer(backend.xp, objective, objective.initial_vector, _HISTORY_SIZE)
            try:
                has_reached_limit = self._run_iterations(minimizer)
            finally:
                self._write_parameters(minimizer.point)
        self._state.loss = self._get_reported_loss(minimizer.point)
        baseline_loss = inputs.compute_baseline_loss(inputs.training)
        warning = get_baseline_warning(minimizer.point.scores.loss, baseline_loss)
        if warning or not has_reached_limit:
            return warning
        return (
            f"L-BFGS had not converged at max_iter={config.max_iter} or max_fun={config.max_fun}."
        )

    def _run_iterations(self, minimizer: Minimizer) -> bool:
        """Return whether it stopped at `max_iter` or `max_fun`."""
        config, state = self._config, self._state
        while minimizer.compute_max_gradient() > config.tol:
            previous_value = minimizer.point.value
            if not minimizer.try_iteration():
                break
            point = minimizer.point
            state.record_iteration(self._get_reported_loss(point), config.verbose)
            if config.callback:
                self._write_parameters(point)
                if config.callback():
                    break
            has_exceeded_max_fun = minimizer.evaluation_count > config.max_fun
            if state.iteration_count >= config.max_iter or has_exceeded_max_fun:
                return True
            scale = max(abs(previous_value), abs(point.value), 1)
            if previous_value - point.value <= _MIN_RELATIVE_DECREASE * scale:
                break
        return False

    def _get_reported_loss(self, point: Point) -> float:
        return point.value - (1 - self._inputs.reported_loss_scale) * point.scores.loss

    def _write_parameters(self, point: Point) -> None:
        self._model.set_state(self._objective.get_parameters(point.x), self._model.training_state)
