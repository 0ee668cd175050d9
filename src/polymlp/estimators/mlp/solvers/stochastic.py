"""Adam and SGD, with scikit-learn's bookkeeping and stopping rule."""

import math

from polymlp.errors import DivergenceError
from polymlp.estimators.mlp.solvers.convergence import get_baseline_warning, get_max_iter_warning
from polymlp.estimators.mlp.solvers.interface import SolverConfig, SolverInputs, SolverState
from polymlp.estimators.mlp.solvers.update_rules import SklearnSchedule, SklearnSGD
from polymlp.estimators.validation import to_host
from polymlp.network import Network, get_model
from polymlp.training.callbacks import ReadOnlyCallback
from polymlp.training.history import History

_MAX_AUTO_BATCH_SIZE = 200
_DIVERGENCE_LOSS = 1e4  # In standardized units, where a constant prediction scores about 1.
# With standardized targets a good fit has a small loss, so below this loss `tol` shrinks with it.
_FULL_TOLERANCE_LOSS, _MIN_TOLERANCE_SCALE = 0.1, 0.01
_ADAPTIVE_DIVISOR, _MIN_ADAPTIVE_LEARNING_RATE = 5, 1e-6


class StochasticSolver:
    """Runs `Network.fit`, as whose callback it updates `state` and decides when to stop."""

    def __init__(
        self, network: Network, inputs: SolverInputs, config: SolverConfig, state: SolverState
    ) -> None:
        self._network, self._inputs, self._config, self._state = network, inputs, config, state
        self._batch_size = config.batch_size or min(_MAX_AUTO_BATCH_SIZE, inputs.row_count)
        self._has_stopped = False
        self._model = get_model(network)
        self._squared_norm = self._compute_squared_norm()
        # SGD can diverge with a finite loss. An epoch's loss verifies the state before it.
        may_diverge = isinstance(config.optimizer, SklearnSGD)
        snapshot = self._model.take_snapshot() if may_diverge else None
        self._verified_snapshot = self._unverified_snapshot = snapshot

    def run(self) -> str | None:
        """Train the network, and return the text of a `ConvergenceWarning` if one is due."""
        try:
            losses = self._fit_network().loss
        except DivergenceError as error:
            if self._verified_snapshot:
                self._model.restore_snapshot(self._verified_snapshot)
            alternative = "" if self._inputs.is_standardized else ", or set standardize=True"
            raise DivergenceError(
                f"training diverged after {self._state.iteration_count} epochs, and the last good "
                "weights are kept. Lower the learning rate, "
                f"learning_rate_init={self._config.learning_rate_init:g}{alternative}"
            ) from error
        if self._config.is_incremental:
            return None
        baseline_loss = self._inputs.compute_baseline_loss(self._inputs.training)
        warning = get_baseline_warning(losses[-1], baseline_loss)
        if warning or self._has_stopped:
            return warning
        return get_max_iter_warning(losses, baseline_loss)

    def _fit_network(self) -> History:
        inputs, config = self._inputs, self._config
        schedule = None if config.schedule == "constant" else SklearnSchedule(config, self._state)
        return self._network.fit(
            inputs.training.X,
            inputs.training.y,
            inputs.loss,
            config.optimizer,
            config.max_iter,
            self._batch_size,
            shuffle=config.shuffle,
            sample_weight=inputs.weights,
            validation=inputs.validation,
            # This never stops the fit, but restores the best epoch's weights.
            patience=config.max_iter if config.early_stopping else None,
            dropout=config.dropout,
            l2=inputs.l2,
            schedule=schedule,
            callbacks=self if config.callback else ReadOnlyCallback(self),
            progress=False if config.verbose else None,
        )

    def __call__(self, network: Network, history: History) -> bool:
        """Record the epoch that has just ended, and return whether to stop."""
        inputs, config, state = self._inputs, self._config, self._state
        if self._verified_snapshot:
            self._check_divergence(history.loss)
        loss = inputs.reported_loss_scale * history.loss[-1] + self._estimate_penalty()
        state.record_iteration(loss, config.verbose)
        state.sample_count += inputs.row_count
        monitored_loss = loss
        if inputs.validation:
            X, y, weights = inputs.validation
            score = inputs.compute_score(to_host(network.backend, network.predict(X)), y, weights)
            validation_loss = inputs.reported_loss_scale * history.validation_loss[-1]
            state.record_validation(validation_loss, score, config.verbose)
            if config.early_stopping:
                monitored_loss = validation_loss
        self._track_improvement(monitored_loss)
        is_stop_requested = bool(config.callback and config.callback())
        self._has_stopped = is_stop_requested or self._apply_stopping_rule()
        return self._has_stopped

    def _check_divergence(self, losses: list[float]) -> None:
        inputs = self._inputs
        if inputs.is_standardized and losses[-1] > _DIVERGENCE_LOSS:
            if losses[-1] > _DIVERGENCE_LOSS * inputs.compute_baseline_loss(inputs.training):
                raise DivergenceError(f"the loss reached {losses[-1]:.3g}")
        elif losses[-1] <= losses[0]:
            self._verified_snapshot = self._unverified_snapshot
        self._unverified_snapshot = self._model.take_snapshot()

    def _compute_squared_norm(self) -> float:
        if not self._inputs.l2:
            return 0
        xp = self._network.backend.xp
        return float(sum(xp.sum(layer.W * layer.W) for layer in self._network.layers))

    def _estimate_penalty(self) -> float:
        """Return the last epoch's L2 penalty per row, assuming that ‖W‖² changed linearly."""
        initial_norm = self._squared_norm
        self._squared_norm = self._compute_squared_norm()
        step_count = math.ceil(self._inputs.row_count / self._batch_size)
        norm_change = self._squared_norm - initial_norm
        norm_sum = step_count * initial_norm + (step_count - 1) / 2 * norm_change
        return self._inputs.l2 * norm_sum / 2 / self._inputs.row_count

    def _track_improvement(self, loss: float) -> None:
        state, tolerance = self._state, self._config.tol
        if self._inputs.has_standardized_targets:
            tolerance *= min(max(loss / _FULL_TOLERANCE_LOSS, _MIN_TOLERANCE_SCALE), 1)
        if loss > state.lowest_monitored_loss - tolerance:
            state.no_improvement_count += 1
        else:
            state.no_improvement_count = 0
        state.lowest_monitored_loss = min(state.lowest_monitored_loss, loss)
        state.best_loss = None if self._config.early_stopping else state.lowest_monitored_loss

    def _apply_stopping_rule(self) -> bool:
        """Return whether to stop. The "adaptive" schedule first lowers the learning rate."""
        config, state = self._config, self._state
        if state.no_improvement_count <= config.n_iter_no_change:
            return False
        learning_rate = state.learning_rate_scale * config.learning_rate_init
        should_stop = config.schedule != "adaptive" or learning_rate <= _MIN_ADAPTIVE_LEARNING_RATE
        if not should_stop:
            state.learning_rate_scale /= _ADAPTIVE_DIVISOR
            state.no_improvement_count = 0
        if config.verbose:
            print(
                f"The loss fell by less than tol for {config.n_iter_no_change} epochs:",
                "stopping."
                if should_stop
                else f"dividing the learning rate by {_ADAPTIVE_DIVISOR}.",
            )
        return should_stop
