"""Validation of the constructor's arguments that the classifier and the regressor share."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from polymlp.argument_checks import (
    check_boolean,
    check_callbacks,
    check_integer,
    check_positive,
    check_real,
    get_choice,
    run_callbacks,
)
from polymlp.estimators.mlp.solvers.interface import SolverConfig
from polymlp.estimators.mlp.solvers.update_rules import SklearnAdam, SklearnSGD
from polymlp.optimizers import Optimizer

_SOLVERS = dict.fromkeys(("adam", "sgd", "lbfgs"))
_SCHEDULES = dict.fromkeys(("constant", "invscaling", "adaptive"))
_FIT_CALLER_STACKLEVEL = 4  # Above `check_parameters`, `BaseMLP._fit` and the public method.


def check_parameters(estimator: Any) -> None:
    """Raise for an invalid parameter of `estimator`, and warn about one that has no effect."""
    get_choice("solver", estimator.solver, _SOLVERS)
    get_choice("learning_rate", estimator.learning_rate, _SCHEDULES)
    for name in ("alpha", "power_t", "tol"):
        check_real(name, getattr(estimator, name))
    for name in ("learning_rate_init", "epsilon"):
        check_positive(name, getattr(estimator, name))
    for name in ("momentum", "validation_fraction", "beta_1", "beta_2"):
        check_real(name, getattr(estimator, name), below=1)
    check_integer("max_iter", estimator.max_iter)
    check_integer("max_fun", estimator.max_fun)
    if estimator.batch_size != "auto":
        check_integer("batch_size", estimator.batch_size)
    if estimator.n_iter_no_change != math.inf:
        check_integer("n_iter_no_change", estimator.n_iter_no_change)
    for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "standardize"):
        check_boolean(name, getattr(estimator, name))
    if isinstance(estimator.callbacks, Iterator):
        raise ValueError("callbacks are needed at every epoch: pass a list, not an iterator")
    check_callbacks(estimator.callbacks)

    if estimator.learning_rate != "constant" and estimator.solver != "sgd":
        message = f"learning_rate={estimator.learning_rate!r} has an effect only with solver='sgd'"
        warnings.warn(message, stacklevel=_FIT_CALLER_STACKLEVEL)
    if estimator.early_stopping and estimator.solver == "lbfgs":
        message = "early_stopping has no effect with solver='lbfgs'"
        warnings.warn(message, stacklevel=_FIT_CALLER_STACKLEVEL)


def make_solver_config(estimator: Any, is_partial_fit: bool) -> SolverConfig:
    """Return the solver's view of the parameters of `estimator`, which must be valid."""
    callbacks = check_callbacks(estimator.callbacks)
    return SolverConfig(
        optimizer=_make_optimizer(estimator),
        schedule=estimator.learning_rate if estimator.solver == "sgd" else "constant",
        learning_rate_init=estimator.learning_rate_init,
        power_t=estimator.power_t,
        batch_size=None if estimator.batch_size == "auto" else estimator.batch_size,
        max_iter=1 if is_partial_fit else estimator.max_iter,
        max_fun=estimator.max_fun,
        tol=estimator.tol,
        n_iter_no_change=estimator.n_iter_no_change,
        early_stopping=estimator.early_stopping and not is_partial_fit,
        shuffle=estimator.shuffle,
        dropout=estimator.dropout,
        verbose=bool(estimator.verbose),
        callback=partial(run_callbacks, callbacks, estimator) if callbacks else None,
        is_incremental=is_partial_fit or (estimator.warm_start and estimator.max_iter == 1),
    )


def _make_optimizer(estimator: Any) -> Optimizer | None:
    if estimator.solver == "adam":
        betas = estimator.beta_1, estimator.beta_2
        return SklearnAdam(estimator.learning_rate_init, betas, estimator.epsilon)
    if estimator.solver == "sgd":
        nesterov = bool(estimator.nesterovs_momentum and estimator.momentum)
        return SklearnSGD(estimator.learning_rate_init, estimator.momentum, nesterov)
    return None


def check_supports_partial_fit(estimator: Any) -> bool:
    """The condition for scikit-learn's `available_if`."""
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'")
    return True
