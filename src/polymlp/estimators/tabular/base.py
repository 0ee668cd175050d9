"""`fit` and the encoding of a table, which the tabular classifier and regressor share."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from polymlp.argument_checks import check_callbacks, check_positive, run_callbacks
from polymlp.backend import Backend
from polymlp.data.table_conversion import convert_targets, get_target_names
from polymlp.data.tables import MAX_REPORTED_NAMES, Column, ColumnName
from polymlp.ensemble import EnsembleConfig, EnsembleTrainer, Task, ValidationSet
from polymlp.ensemble.importance import OutputShuffle
from polymlp.ensemble.selection import OutOfFoldPredictions
from polymlp.estimators.grouping.detection import RowGroups, find_row_groups
from polymlp.estimators.grouping.splitting import assign_stratified_folds
from polymlp.estimators.rollback import restore_attributes_on_error
from polymlp.estimators.tabular.columns import match_columns, read_columns, resolve_categorical
from polymlp.estimators.tabular.encoding import ParsedColumn
from polymlp.estimators.tabular.features import Features
from polymlp.estimators.tabular.prediction import EnsembleOutputs, get_predictor
from polymlp.estimators.tabular.table_encoder import TableEncoder
from polymlp.estimators.tabular.target_encoding import TargetEncodingData
from polymlp.estimators.tabular.training_data import find_empty_rows, parse_column, read_groups
from polymlp.estimators.validation import check_targets_and_weights
from polymlp.io import serializer
from polymlp.runtime.numpy_backend import NumpyBackend
from polymlp.runtime.registry import get_backend
from polymlp.training.callbacks import ProgressReporter
from polymlp.training.history import History
from polymlp.training.loop import Callback
from polymlp.training.progress_bar import ProgressBar
from polymlp.training.trainer import EpochResult
from polymlp.types import Array, FilePath

_MAX_EFFORT = 1000
_TRAINING_TIME_FRACTION = 0.97  # Of `time_limit`. The rest is for the importances.
# With less time than this, compilation could take all of it, so a few members run uncompiled.
_MIN_COMPILED_SECONDS, _MAX_UNCOMPILED_EFFORT = 2.5, 0.05
_ANONYMOUS_FRACTION = 1 / 3  # Of the training rows, whose identifiers are masked.
_MAX_UNVALIDATED_FRACTION = 0.5  # Of the rows, that detected groups may exclude from every fold.
_MIN_DISTINCT_ROWS_PER_ENTITY = 1.5
_MAX_EXAMPLE_LENGTH = 40  # Characters of free text in a warning.

type OutputShuffles = dict[ColumnName, OutputShuffle]


class EncodedTable(NamedTuple):
    features: Features
    values: dict[ColumnName, Array]
    """Each used column's parsed values."""


@dataclass(eq=False, repr=False)
class TabularEstimator(BaseEstimator):  # type: ignore[misc]
    """The shared part of `TabularClassifier` and `TabularRegressor`."""

    effort: float = 1.0
    _: KW_ONLY
    categorical: Any = None
    random_state: Any = None
    backend: str | Backend = "auto"
    time_limit: float | None = None
    callbacks: Any = None
    verbose: bool | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train on a raw table, and return the estimator.

        After an error or an interrupt, the estimator is unchanged.

        Args:
            X: shape (rows, columns); a data frame, an array, a list of rows or a dict of columns.
            y: shape (rows,), or (rows, targets). Several targets may have gaps: None or NaN.
            sample_weight: shape (rows,); the relative importance of each row.
            groups: shape (rows,). Rows with the same value are never split between training and
                validation. By default, related rows are detected.
            X_val: with `y_val`, the rows on which members are selected and predictions are
                calibrated. All of `X` is then trained on.
            y_val: the targets of `X_val`, in the form of `y`.
        """
        with restore_attributes_on_error(self):
            self._fit(X, y, sample_weight, groups, X_val, y_val)
        return self

    def save(self, path: FilePath) -> None:
        """Write the fitted estimator to a safetensors file, which `polymlp.load` reads.

        Args:
            path: the file to create or replace.
        """
        check_is_fitted(self)
        serializer.save(self, path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.target_tags.multi_output = True
        return tags

    # Hooks for subclasses.

    _config = EnsembleConfig()

    def _parse_targets(self, y: Array) -> Array:
        """Return the values of the raw `y`, which the other hooks receive."""
        return y

    def _find_target_outliers(self, y: Array) -> Array:
        """Return a mask of the rows whose target is a sentinel such as 999999."""
        return np.zeros(len(y), bool)

    def _fit_task(self, y: Array, weights: Array) -> Task:
        """Learn how these targets are encoded. This or `_refit_task` sets `head_`."""
        raise NotImplementedError

    def _refit_task(
        self, task: Task, y: Array, columns: list[ParsedColumn], groups: Array | None
    ) -> Task:
        """Revise that encoding, now that the columns are known."""
        return task

    def _encode_targets(self, y: Array, weights: Array, table: EncodedTable) -> tuple[Array, Array]:
        """Return the targets and the weights of other rows, in the form of the task's."""
        raise NotImplementedError

    def _make_output_shuffles(self, values: Mapping[ColumnName, Array]) -> OutputShuffles:
        """For the importances of the columns that `head_` reads too, given their `values`."""
        return {}

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, X_val: Any, y_val: Any) -> None:
        check_positive("effort", self.effort, below=_MAX_EFFORT)
        deadline, callbacks = _compute_deadline(self.time_limit), check_callbacks(self.callbacks)
        for name in "ensemble_", "feature_importances_":  # Callbacks must not see the previous fit.
            self.__dict__.pop(name, None)
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be passed together")
        columns = read_columns(X)
        categorical = resolve_categorical(self.categorical, columns)
        self.target_names_ = get_target_names(y)
        y, weights, rows = self._read_targets(columns, y, sample_weight)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))

        task = self._fit_task(y, weights)
        parsed = [
            parse_column(column, column.name in categorical, rows, task.encoding_targets)
            for column in columns
        ]
        if groups is None:
            row_groups = _detect_groups(parsed, task)
        else:
            row_groups = RowGroups(read_groups(groups, len(columns[0].source), rows), None)
        task = self._refit_task(task, y, parsed, row_groups.related)
        backend, effort = get_backend(self.backend), self.effort
        if deadline - time.monotonic() < _MIN_COMPILED_SECONDS:
            backend, effort = NumpyBackend(), min(effort, _MAX_UNCOMPILED_EFFORT)
        group_count = len(y) if row_groups.related is None else row_groups.related.max() + 1
        splits_entities = X_val is None and row_groups.has_repeated_entities
        config = self._config.scale_for_dataset(len(y), group_count, effort, 1 + splits_entities)
        strata = task.get_strata(row_groups.related)
        folds = assign_stratified_folds(strata, row_groups.related, config.fold_count, rng)
        encoding_data = _prepare_encoding(task, folds, row_groups, config)
        features = self._fit_encoders(parsed, encoding_data, row_groups.entity_key)
        shuffles = self._make_output_shuffles({column.name: column.values for column in parsed})
        folds = _stack_splits(encoding_data, features.has_known_entity & splits_entities)
        del parsed, encoding_data  # They are as large as the table.

        validation = None
        if X_val is not None:
            validation, shuffles = self._read_validation(X_val, y_val)
        trainer = EnsembleTrainer(backend, config, features, task, folds, rng, validation, deadline)
        self._train_ensemble(trainer, callbacks, shuffles)

    def _train_ensemble(
        self, trainer: EnsembleTrainer, callbacks: list[Any], shuffles: OutputShuffles
    ) -> None:
        self.validation_loss_curve_ = curve = trainer.selectors[0].mean_errors
        is_verbose = None if self.verbose is None else bool(self.verbose)
        bar = ProgressBar(trainer.schedule.count_planned_intervals(), is_verbose, unit="round")
        reporters = ProgressReporter(bar, History(curve)), _EstimatorCallbacks(self, callbacks)
        self.ensemble_, predictions = trainer.train(reporters)
        names = list(self.column_kinds_)
        masks = self.encoder_.layout.make_column_masks(names)
        by_index = {names.index(name): shuffle for name, shuffle in shuffles.items()}
        self.feature_importances_ = trainer.compute_importances(self.ensemble_, masks, by_index)
        self._calibrate_head(trainer.validator.data, predictions)

    def _calibrate_head(self, data: ValidationSet, predictions: list[OutOfFoldPredictions]) -> None:
        """Calibrate `head_` on the first `predictions` for new entities, and the last for known."""
        cases = []
        for is_known, (rows, outputs) in (False, predictions[0]), (True, predictions[-1]):
            is_case = data.features.has_known_entity[rows] == is_known
            if is_case.any():
                cases.append(OutOfFoldPredictions(rows[is_case], outputs[is_case]))
        calibrations = [
            self.head_.fit_calibration(outputs, data.y[rows], data.weights[rows])
            for rows, outputs in cases or predictions[:1]
        ]
        pair = np.stack([calibrations[0], calibrations[-1]])
        self.head_: Any = replace(self.head_, calibrations=pair)

    def _order_targets(self, y: Any) -> Any:
        """Put the columns of a table `y` in the order of training."""
        return convert_targets(y, self.target_names_)

    def _read_targets(
        self, columns: list[Column], y: Any, sample_weight: Any
    ) -> tuple[Array, Array, Array | slice]:
        """Return the parsed targets and the weights of the usable rows, and those rows' indices."""
        backend, shape = get_backend(self.backend), (len(columns[0].source), len(columns))
        y, weights = check_targets_and_weights(self, backend, shape, y, sample_weight)
        weights = np.ones(len(y)) if weights is None else weights / weights.max()
        weights[find_empty_rows(columns, y)] = 0
        if not weights.any():
            raise ValueError("every row of y is empty or has a sample_weight of 0")
        indices = np.flatnonzero(weights)
        y = self._parse_targets(y[indices])
        is_inlier = ~self._find_target_outliers(y)
        y, indices = y[is_inlier], indices[is_inlier]
        # A slice selects all the rows of a column without copying it.
        rows = slice(None) if len(indices) == len(weights) else indices
        return y, weights[rows] / weights[rows].mean(), rows

    def _fit_encoders(
        self, columns: list[ParsedColumn], encoding: TargetEncodingData, entity_key: Sequence[int]
    ) -> Features:
        backend = get_backend(self.backend)
        self.encoder_, features = TableEncoder.fit(backend, columns, encoding, entity_key)
        used_kinds = {encoder.name: encoder.kind for encoder in self.encoder_.columns}
        self.column_kinds_ = {column.name: "ignored" for column in columns} | used_kinds
        if not used_kinds:
            names = list(self.column_kinds_)[:MAX_REPORTED_NAMES]
            raise ValueError(
                f"X has no usable column: each of {names} is constant, or "
                f"text that differs in every row (n_samples={features.n_rows}). If X came from a "
                "file, check its separator and header"
            )
        for column in columns:
            if column.free_text:
                example = column.free_text[:_MAX_EXAMPLE_LENGTH]
                warnings.warn(
                    f"column {column.name!r} holds free text such as {example!r}, "
                    "which is dropped: extract features from it, or leave it out of X",
                    stacklevel=4,
                )
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(columns[0].name, str):
            self.feature_names_in_ = np.array(list(self.column_kinds_), object)
        return features

    def _read_validation(self, X_val: Any, y_val: Any) -> tuple[ValidationSet, OutputShuffles]:
        try:
            columns = read_columns(X_val)
            y, weights, rows = self._read_targets(columns, self._order_targets(y_val), None)
            table = self._encode_columns(columns, rows)
            validation = ValidationSet(table.features, *self._encode_targets(y, weights, table))
            return validation, self._make_output_shuffles(table.values)
        except ValueError as error:
            raise ValueError(f"in X_val and y_val: {error}") from None

    def _encode_columns(self, columns: list[Column], rows: Array | slice) -> EncodedTable:
        row_count = len(columns[0].source) if isinstance(rows, slice) else len(rows)
        values = {name: column[rows] for name, column in self._parse_columns(columns).items()}
        features = self.encoder_.encode(get_backend(self.backend), row_count, list(values.values()))
        return EncodedTable(features, values)

    def _parse_columns(self, columns: list[Column]) -> dict[ColumnName, Array]:
        return self.encoder_.parse(match_columns(columns, self.column_kinds_, type(self).__name__))

    def _compute_outputs(self, X: Any) -> EnsembleOutputs:
        predictor = get_predictor(self)
        columns = read_columns(X, needs_dtypes=False)
        values = self._parse_columns(columns)
        return predictor.compute_outputs(get_backend(self.backend), len(columns[0].source), values)


@dataclass
class _EstimatorCallbacks(Callback):
    estimator: TabularEstimator
    functions: list[Callable[..., Any]]

    def on_epoch_end(self, result: EpochResult) -> bool:
        return run_callbacks(self.functions, self.estimator)


def _compute_deadline(time_limit: float | None) -> float:
    """Return the value of `time.monotonic` by which training must end."""
    if time_limit is None:
        return math.inf
    return time.monotonic() + _TRAINING_TIME_FRACTION * check_positive("time_limit", time_limit)


def _detect_groups(columns: list[ParsedColumn], task: Task) -> RowGroups:
    values = [column.values for column in columns]
    categorical = [index for index, column in enumerate(columns) if column.kind == "category"]
    y = np.nan_to_num(task.y[:, 0])
    groups = find_row_groups(values, y, task.is_classification, categorical)
    # Groups that are the classes themselves would leave nothing to validate on.
    if np.mean(task.get_strata(groups.related) < 0) > _MAX_UNVALIDATED_FRACTION:
        return RowGroups(None, None)
    return groups


def _prepare_encoding(
    task: Task, folds: Array, groups: RowGroups, config: EnsembleConfig
) -> TargetEncodingData:
    row_folds, is_anonymous = folds, np.zeros(len(folds), bool)
    if groups.related is not None:
        rng = np.random.default_rng(0)
        duplicates = groups.duplicates
        # If an entity's rows are mostly duplicates, they must encode each other.
        if (
            duplicates is None
            or duplicates.max() < _MIN_DISTINCT_ROWS_PER_ENTITY * groups.related.max()
        ):
            duplicates = None
        row_folds = assign_stratified_folds(groups.related, duplicates, config.fold_count, rng)
        is_anonymous = rng.random(len(folds)) < _ANONYMOUS_FRACTION
    is_observed = None if task.encoding_mask.all() else task.encoding_mask
    return TargetEncodingData(
        task.encoding_targets, task.weights, folds, row_folds, is_anonymous, is_observed
    )


def _stack_splits(data: TargetEncodingData, is_known: Array) -> Array:
    """Return `data.folds`, and below them the folds of the `is_known` rows within their entities.

    Held-out entities alone would stop a member before it learns what is particular to each one.
    """
    is_held_out = is_known & (data.folds >= 0) & (data.folds != data.row_folds)
    if not is_held_out.any():
        return data.folds[None]
    return np.stack([data.folds, np.where(is_held_out, data.row_folds, -1)])
