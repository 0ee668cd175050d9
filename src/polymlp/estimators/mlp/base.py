"""`BaseMLP`: the parameters, fitted attributes and methods of both MLP estimators."""

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from polymlp.argument_checks import get_dtype_name
from polymlp.backend import Backend
from polymlp.data.table_conversion import convert_targets
from polymlp.data.validation import is_device_array
from polymlp.estimators.mlp.architecture import build_network, check_same_architecture
from polymlp.estimators.mlp.coefficients import (
    Weights,
    WriteThroughList,
    check_coefficients,
    compute_raw_weights,
    set_raw_weights,
)
from polymlp.estimators.mlp.parameters import check_parameters, make_solver_config
from polymlp.estimators.mlp.prediction import get_predictor
from polymlp.estimators.mlp.solvers.interface import SolverInputs, SolverState
from polymlp.estimators.mlp.solvers.lbfgs import LbfgsSolver
from polymlp.estimators.mlp.solvers.stochastic import StochasticSolver
from polymlp.estimators.mlp.standardizer import MIN_STABLE_ROWS, Standardizer, TargetScaling
from polymlp.estimators.mlp.validation_split import split_validation
from polymlp.estimators.rollback import restore_attributes_on_error
from polymlp.estimators.scaling import Scaling
from polymlp.estimators.statistics import Statistics
from polymlp.estimators.validation import (
    RawData,
    ValidatedData,
    check_feature_matrix,
    check_has_network,
    check_training_data,
    to_host,
    try_as_feature_matrix,
)
from polymlp.io import serializer
from polymlp.losses import Loss
from polymlp.model import ARGUMENT_NAMES
from polymlp.network import Network, get_model
from polymlp.runtime.registry import get_backend_for_array
from polymlp.steps import HiddenStep, LogitsStep, PredictStep
from polymlp.training.config import check_dropout_rates
from polymlp.training.gradients import FullBatchLoss
from polymlp.training.objective import SupervisedObjective
from polymlp.types import Array, FilePath


def _make_state_property(field_name: str, doc: str) -> property:
    """Return a scikit-learn attribute that reads and writes a field of `solver_state_`."""

    def get_field(estimator: BaseMLP) -> Any:
        check_has_network(estimator)
        return getattr(estimator.solver_state_, field_name)

    def set_field(estimator: BaseMLP, value: Any) -> None:
        setattr(estimator.solver_state_, field_name, value)

    return property(get_field, set_field, doc=doc)


@dataclass(eq=False, repr=False)
class BaseMLP(BaseEstimator):  # type: ignore[misc]
    """The shared part of `MLPClassifier` and `MLPRegressor`, which document the parameters.

    A fitted estimator has scikit-learn's attributes, and:

    network_         the `Network`, which takes standardized inputs and gives standardized outputs
    standardizer_    the `Standardizer` between raw data and that network
    solver_state_    the `SolverState` behind `n_iter_`, `loss_curve_` and the like
    column_labels_   the column labels of X as strings if they were of another type, or None
    target_names_    the column names of y if it was a table, or None
    """

    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    backend: str | Backend = "auto"
    standardize: bool = True
    dropout: Any = 0.0
    callbacks: Any = None

    # Whether the last fit was on device arrays, under scikit-learn's array API dispatch.
    _uses_array_api = False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the model, from new weights unless `warm_start` is set, and return it.

        Invalid data raises a ValueError and leaves a fitted model unchanged.

        Args:
            X: shape (samples, features); an array, a sparse matrix or a table of numbers.
            y: shape (samples,), or (samples, outputs) for several targets or binary labels.
            sample_weight: shape (samples,); the relative importance of each row.
            X_val: shape (validation samples, features). With `y_val`, it is scored after each
                epoch, and `early_stopping` uses it instead of a split of `X`.
            y_val: the targets of `X_val`, in the form of `y`.
            sample_weight_val: shape (validation samples,).
        """
        validation = RawData(X_val, y_val, sample_weight_val)
        has_validation = any(value is not None for value in validation)
        return self._fit(RawData(X, y, sample_weight), validation if has_validation else None)

    def logits(self, X: Any) -> Array:
        """Return the outputs before their activation, in raw units, shape (samples, outputs).

        Args:
            X: shape (samples, features).
        """
        (logits,) = self._compute_outputs(LogitsStep, X)
        scaling = self.standardizer_.logit_scaling
        return scaling.inverse_transform(self.network_.backend, logits, self.network_.dtype)

    def hidden(self, X: Any) -> list[Array]:
        """Return the activations of each hidden layer, each with shape (samples, units).

        Args:
            X: shape (samples, features).
        """
        check_has_network(self)
        return self._compute_outputs(HiddenStep, X) if len(self.network_.layers) > 1 else []

    def compute_jacobian(self, X: Any) -> Array:
        """Return the derivatives with respect to the raw X, shape (samples, outputs, features).

        They are those of a regressor's `predict`, or of a classifier's `predict_proba`.

        Args:
            X: shape (samples, features).
        """
        predictor = get_predictor(self)
        matrix = check_feature_matrix(self, self.network_.backend, X, reset=False)
        return predictor.compute_jacobian(matrix)

    def save(self, path: FilePath) -> None:
        """Write the fitted estimator to a safetensors file, which `polymlp.load` reads.

        Args:
            path: the file to create or replace.
        """
        check_has_network(self)
        serializer.save(self, path)

    @classmethod
    def from_sklearn(cls, model: Any, **parameters: Any) -> Self:
        """Return an estimator with the parameters and weights of a scikit-learn MLP.

        Args:
            model: a fitted scikit-learn estimator with the same class name.
            **parameters: override those of `model`. `standardize` defaults to False, because
                `model` was trained on raw data.
        """
        check_is_fitted(model)
        class_names = {base.__name__ for base in cls.__mro__} & {"MLPClassifier", "MLPRegressor"}
        if class_names.isdisjoint(base.__name__ for base in type(model).__mro__):
            raise ValueError(f"{cls.__name__} cannot be made from a {type(model).__name__}")
        converted = cls(**model.get_params() | {"standardize": False} | parameters)
        converted._get_loss()  # Raises for an unknown loss.
        check_parameters(converted)
        for name in ("n_features_in_", "feature_names_in_", "classes_", "n_outputs_"):
            if hasattr(model, name):
                setattr(converted, name, getattr(model, name))
        converted.out_activation_ = model.out_activation_
        converted.column_labels_ = converted.target_names_ = None
        backend = get_backend_for_array(converted.backend, None)
        rng = check_random_state(converted.random_state)
        converted._initialize(backend, model.coefs_[0].dtype.name, rng)
        converted._set_coefficients(model.coefs_, model.intercepts_)
        converted.n_iter_, converted.t_, converted.loss_ = model.n_iter_, model.t_, model.loss_
        converted.loss_curve_ = list(getattr(model, "loss_curve_", ()))
        return converted

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights for raw inputs and outputs, shape (inputs, outputs)."""
        return WriteThroughList(self, "coefs_", [W.T for W, _ in self._compute_raw_weights()])

    @coefs_.setter
    def coefs_(self, coefs: Sequence[Any]) -> None:
        self._set_coefficients(coefs, [b for _, b in self._compute_raw_weights()])

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases for raw inputs and outputs, shape (outputs,)."""
        return WriteThroughList(self, "intercepts_", [b for _, b in self._compute_raw_weights()])

    @intercepts_.setter
    def intercepts_(self, intercepts: Sequence[Any]) -> None:
        self._set_coefficients([W.T for W, _ in self._compute_raw_weights()], intercepts)

    n_iter_ = _make_state_property("iteration_count", "The number of iterations in the last call.")
    t_ = _make_state_property("sample_count", "The number of rows that Adam or SGD has trained on.")
    loss_ = _make_state_property("loss", "The last training loss, with its L2 penalty.")
    loss_curve_ = _make_state_property("loss_curve", "The training loss of each iteration.")
    best_loss_ = _make_state_property(
        "best_loss", "The lowest training loss. None with `early_stopping` or L-BFGS."
    )
    validation_loss_curve_ = _make_state_property(
        "validation_loss_curve", "The validation loss of each epoch. None without validation data."
    )
    validation_scores_ = _make_state_property(
        "validation_scores", "The validation accuracy or R² of each epoch, or None."
    )
    best_validation_score_ = _make_state_property(
        "best_validation_score", "The highest validation score of the last `fit`, or None."
    )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # Hooks for subclasses.

    def _get_loss(self) -> Loss:
        raise NotImplementedError

    def _encode_targets(
        self, y: Array, reset: bool, allow_missing_classes: bool, classes: Any
    ) -> Array:
        """Return `y` as the network takes it, unscaled. With `reset`, also set the outputs.

        `classes` is the argument of a classifier's `partial_fit`, or None.
        """
        raise NotImplementedError

    def _compute_baseline_loss(self, data: ValidatedData) -> float:
        """Return the loss of the best constant prediction."""
        raise NotImplementedError

    def _compute_score(self, outputs: Array, y: Array, weights: Array | None) -> float:
        """Return the validation score of the network's `outputs` for the encoded `y`."""
        raise NotImplementedError

    def _get_target_scaling(self) -> TargetScaling:
        return TargetScaling.NONE

    def _get_class_codes(self, y: Array) -> Array | None:
        """Return the class index of each row of the encoded `y`, if a row has one class."""
        return None

    def _apply_class_weights(self, data: ValidatedData, is_subset: bool) -> ValidatedData:
        return data

    def _drop_target_outliers(
        self, backend: Backend, data: ValidatedData, earlier: Statistics | None
    ) -> ValidatedData:
        return data

    # Training.

    def _fit(
        self,
        data: RawData,
        validation: RawData | None,
        is_partial_fit: bool = False,
        classes: Any = None,
    ) -> Self:
        loss = self._get_loss()
        check_parameters(self)
        if self.solver == "lbfgs" and (validation or np.any(self.dropout)):
            raise ValueError("dropout and X_val need solver='adam' or 'sgd', not 'lbfgs'")
        config = make_solver_config(self, is_partial_fit)
        backend = get_backend_for_array(self.backend, data.X)
        reset = not (self.__sklearn_is_fitted__() and (self.warm_start or is_partial_fit))

        # Invalid input must not change a fitted model, whose weights rescaling may rewrite.
        snapshot = None if reset else get_model(self.network_).take_snapshot()
        try:
            with restore_attributes_on_error(self), backend.current():
                inputs = self._prepare_fit(
                    backend, loss, data, validation, classes, reset, is_partial_fit
                )
        except BaseException:
            if snapshot:
                get_model(self.network_).restore_snapshot(snapshot)
            raise

        state = self.solver_state_
        state.iteration_count = 0
        if not is_partial_fit:
            state.reset_early_stopping()
            state.has_trained_weights = True
        solver_type = LbfgsSolver if self.solver == "lbfgs" else StochasticSolver
        if warning := solver_type(self.network_, inputs, config, state).run():
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        return self

    def _prepare_fit(
        self,
        backend: Backend,
        loss: Loss,
        raw_data: RawData,
        raw_validation: RawData | None,
        classes: Any,
        reset: bool,
        is_partial_fit: bool,
    ) -> SolverInputs:
        """Validate, split and standardize the data, and create or adapt the network."""
        earlier = self.standardizer_.y_statistics if is_partial_fit and not reset else None
        data = self._read_data(backend, raw_data, reset, is_partial_fit, classes, earlier)
        validation = None
        if raw_validation:
            validation = self._read_data(backend, raw_validation, reset=False, is_subset=True)
        self.__dict__.pop("_uses_array_api", None)  # It is not saved, so is set only if needed.
        if is_device_array(backend, raw_data.X):
            self._uses_array_api = get_config()["array_api_dispatch"]

        # Seeding takes longer than a small batch, so a later `partial_fit` skips it.
        rng: Any = check_random_state(self.random_state) if reset or not is_partial_fit else None
        if reset:
            self._initialize(backend, get_dtype_name(data.X.dtype), rng)
        else:
            self._resume(backend, is_partial_fit)
        # `Network.fit` checks this too, but too late for a rollback.
        check_dropout_rates(self.dropout, self.n_layers_ - 2)
        if self.early_stopping and not (validation or is_partial_fit or self.solver == "lbfgs"):
            codes = self._get_class_codes(data.y)
            data, validation = split_validation(backend, data, codes, self.validation_fraction, rng)

        network = self.network_
        standardizer = self._fit_standardizer(data, reset, is_partial_fit)
        self.standardizer_: Standardizer = standardizer
        return SolverInputs(
            training=standardizer.transform(network, data, standardizer.mean_weight),
            validation=standardizer.transform(network, validation) if validation else None,
            loss=loss,
            l2=self.alpha / standardizer.mean_weight,
            reported_loss_scale=1 / self.n_outputs_ if self.loss == "squared_error" else 1,
            is_standardized=standardizer.is_enabled,
            has_standardized_targets=standardizer.y_statistics is not None,
            compute_baseline_loss=self._compute_baseline_loss,
            compute_score=self._compute_score,
        )

    def _read_data(
        self,
        backend: Backend,
        raw_data: RawData,
        reset: bool,
        is_subset: bool,
        classes: Any = None,
        earlier_targets: Statistics | None = None,
    ) -> ValidatedData:
        """Return the usable rows with encoded targets. A subset is a batch or a validation set."""
        X, y, weights = check_training_data(self, backend, raw_data, reset)
        y = self._encode_targets(y, reset, is_subset, classes)
        data = self._apply_class_weights(ValidatedData(X, y, weights), is_subset)
        data = data.drop_zero_weight_rows(backend)
        return self._drop_target_outliers(backend, data, earlier_targets)

    def _initialize(self, backend: Backend, dtype: str, rng: Any) -> None:
        self.network_: Network = build_network(self, backend, dtype, rng)
        self.n_layers_ = len(self.network_.layers) + 1
        self.solver_state_ = SolverState()
        self.standardizer_ = Standardizer(
            is_enabled=bool(self.standardize),
            has_log_link=self.out_activation_ == "exp",
            x_scaling=Scaling.make_identity(self.n_features_in_),
            y_scaling=Scaling.make_identity(self.n_outputs_),
        )

    def _resume(self, backend: Backend, is_partial_fit: bool) -> None:
        check_same_architecture(self)
        if self.network_.backend is not backend:
            self.network_ = self.network_.to(backend)
        if not is_partial_fit:  # A warm start keeps only the weights and their scaling.
            self.standardizer_ = replace(self.standardizer_, x_statistics=None, y_statistics=None)
            get_model(self.network_).reset_optimizer_state()

    def _fit_standardizer(
        self, data: ValidatedData, reset: bool, is_partial_fit: bool
    ) -> Standardizer:
        network, state = self.network_, self.solver_state_
        target_scaling = self._get_target_scaling()
        if reset:
            return self.standardizer_.fit(network, data, target_scaling)

        def should_keep_predictions(current: Standardizer) -> bool:
            if not (state.has_trained_weights or state.sample_count >= MIN_STABLE_ROWS):
                return False
            return is_partial_fit or self._outperforms_baseline(current.transform(network, data))

        return self.standardizer_.update(network, data, target_scaling, should_keep_predictions)

    def _outperforms_baseline(self, data: ValidatedData) -> bool:
        model, loss = get_model(self.network_), self._get_loss()
        dataset = model.make_dataset(ARGUMENT_NAMES, data, loss)
        objective = SupervisedObjective(model.output_activation, loss)
        with np.errstate(all="ignore"):
            scores, _ = FullBatchLoss(model, dataset, objective)(model.get_parameters())
        return scores.loss < self._compute_baseline_loss(data)

    # Using the fitted model.

    def _compute_outputs(self, step_type: type[PredictStep], X: Any) -> list[Array]:
        predictor = get_predictor(self)
        if (matrix := try_as_feature_matrix(self, X)) is None:
            matrix = check_feature_matrix(self, self.network_.backend, X, reset=False)
        return predictor.compute_outputs(step_type, matrix)

    def _get_metric_arguments(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Return `y`, the predictions for `X`, and `sample_weight`, all on the host."""
        predictions = self.predict(X)
        backend = self.network_.backend
        y = convert_targets(to_host(backend, y), self.target_names_)
        return y, to_host(backend, predictions), to_host(backend, sample_weight)

    def _compute_raw_weights(self) -> Weights:
        check_has_network(self)
        scalings = self.standardizer_.x_scaling, self.standardizer_.logit_scaling
        return compute_raw_weights(self.network_, *scalings)

    def _set_coefficients(self, coefs: Sequence[Any], intercepts: Sequence[Any]) -> None:
        weights = check_coefficients(self.network_, coefs, intercepts)
        standardizer = self.standardizer_.unmask_columns(weights)
        set_raw_weights(self.network_, weights, standardizer.x_scaling, standardizer.logit_scaling)
        self.standardizer_ = standardizer
        self.solver_state_.has_trained_weights = True
