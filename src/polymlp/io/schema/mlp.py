"""The keys of `MLPClassifier` and `MLPRegressor`."""

from functools import partial

from polymlp.io.schema.record import Fields, Migration, Record, map_same_names

# `backend` and `callbacks` belong to the running program, and are not saved.
_ARGUMENTS = map_same_names(
    *("hidden_layer_sizes", "activation", "solver", "alpha", "batch_size", "learning_rate"),
    *("learning_rate_init", "power_t", "max_iter", "shuffle", "random_state", "tol", "verbose"),
    *("warm_start", "momentum", "nesterovs_momentum", "early_stopping", "validation_fraction"),
    *("beta_1", "beta_2", "epsilon", "n_iter_no_change", "max_fun", "standardize", "dropout"),
)
_FITTED = {
    "network": "network_",
    "standardizer": "standardizer_",
    "solver_state": "solver_state_",
    "classes": "host_classes_",
    "column_labels": "column_labels_",
    "target_names": "target_names_",
    "feature_names_in": "feature_names_in_",
    "n_features_in": "n_features_in_",
    "n_outputs": "n_outputs_",
    "n_layers": "n_layers_",
    "out_activation": "out_activation_",
}
_SCALING_KEYS = "x_scaling", "y_scaling", "x_statistics", "y_statistics"
# The key in `SolverState` for each of the estimator's keys in format 1.
_SOLVER_STATE_KEYS = {
    "n_iter": "iteration_count",
    "t": "sample_count",
    "lowest_loss": "lowest_monitored_loss",
    "rate_factor": "learning_rate_scale",
    "trained": "has_trained_weights",
} | map_same_names(
    *("loss", "loss_curve", "best_loss", "validation_loss_curve", "validation_scores"),
    *("best_validation_score", "no_improvement_count"),
)

RECORDS = {
    "MLPClassifier": Record(
        "polymlp.estimators.mlp.classifier:MLPClassifier",
        _ARGUMENTS | map_same_names("class_weight"),
        _FITTED,
    ),
    "MLPRegressor": Record(
        "polymlp.estimators.mlp.regressor:MLPRegressor",
        map_same_names("loss", "delta", "quantile") | _ARGUMENTS,
        _FITTED,
    ),
    "Standardizer": Record(
        "polymlp.estimators.mlp.standardizer:Standardizer",
        map_same_names("is_enabled", "has_log_link", *_SCALING_KEYS),
    ),
    "SolverState": Record(
        "polymlp.estimators.mlp.solvers.interface:SolverState",
        map_same_names(*_SOLVER_STATE_KEYS.values()),
    ),
    "Scaling": Record(
        "polymlp.estimators.scaling:Scaling", map_same_names("offset", "scale", "limits")
    ),
    "InputLimits": Record(
        "polymlp.estimators.input_limits:InputLimits",
        map_same_names("lower", "upper", "may_be_noise"),
    ),
    "Statistics": Record(
        "polymlp.estimators.statistics:Statistics",
        map_same_names("mean", "std", "minimum", "maximum")
        | {"rows": "row_count", "weight": "total_weight", "nonzero": "nonzero_fraction"},
    ),
}


def _migrate_estimator(kind: str, fields: Fields) -> tuple[str, Fields]:
    """Format 1 kept the standardizer's and the solver's state on the estimator itself."""
    fitted = fields["fitted"]
    _, _, is_standardized = fitted.pop("built")
    standardizer = {key: fitted.pop(key) for key in _SCALING_KEYS}
    standardizer["is_enabled"] = is_standardized
    standardizer["has_log_link"] = fitted["out_activation"] == "exp"
    state = {new: fitted.pop(old) for old, new in _SOLVER_STATE_KEYS.items() if old in fitted}
    fitted["standardizer"] = RECORDS["Standardizer"].build_instance(standardizer)
    fitted["solver_state"] = RECORDS["SolverState"].build_instance(state)
    fitted["column_labels"] = fitted["target_names"] = None
    return kind, fields


def _migrate_statistics(fields: Fields) -> tuple[str, Fields]:
    # Format 1 has no extremes. They only serve to recognize outliers in later batches.
    max_deviation = 5 * fields["std"]
    minimum, maximum = fields["mean"] - max_deviation, fields["mean"] + max_deviation
    return "Statistics", fields | {"minimum": minimum, "maximum": maximum}


MIGRATIONS: dict[str, Migration] = {
    kind: partial(_migrate_estimator, kind) for kind in ("MLPClassifier", "MLPRegressor")
} | {"Statistics": _migrate_statistics}
