"""scikit-learn's conventions for the columns of a table: `feature_names_in_` and a fixed order."""

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from polymlp.data.table_conversion import convert_to_matrix, stack_numeric_columns
from polymlp.data.tables import (
    MAX_REPORTED_NAMES,
    Table,
    find_column_indices,
    find_named_columns,
)
from polymlp.types import Array


def record_columns(estimator: Any, table: Table) -> None:
    """Set `n_features_in_`, and either `feature_names_in_` or `column_labels_`."""
    estimator.n_features_in_ = len(table.names)
    if all(isinstance(label, str) for label in table.labels):
        estimator.feature_names_in_ = np.array(table.names, object)
    else:
        # scikit-learn reserves `feature_names_in_` for string labels.
        vars(estimator).pop("feature_names_in_", None)
        estimator.column_labels_ = table.names


def convert_matched_columns(estimator: Any, table: Table) -> Array:
    """Return `table` as a float matrix with the columns that `record_columns` recorded."""
    feature_names = getattr(estimator, "feature_names_in_", None)
    fitted_names = estimator.column_labels_ if feature_names is None else feature_names.tolist()
    if table.names == fitted_names:
        return convert_to_matrix("X", table, may_widen=True)  # The network's dtype is fixed.
    if table.frame is not None:
        return _convert_frame(estimator, table, fitted_names)
    if feature_names is None:
        return _convert_for_unnamed_model(estimator, table)
    columns = table.get_columns()
    indices = find_named_columns("X", table.names, fitted_names)
    return stack_numeric_columns("X", [columns[index] for index in indices])


def _convert_frame(estimator: Any, table: Table, fitted_names: list[str] | None) -> Array:
    """scikit-learn requires the fitted order of string names, and ignores other labels."""
    matrix = convert_to_matrix("X", table)
    # A round trip through CSV turns the label 3 into "3", so either side may have the strings.
    has_string_label = any(isinstance(label, str) for label in table.labels)
    is_matched_by_label = estimator.column_labels_ or not has_string_label
    if is_matched_by_label and fitted_names and len(fitted_names) == len(table.names):
        matrix = matrix[:, find_column_indices("X", table.names, fitted_names)]
    validate_data(estimator, table.frame, reset=False, skip_check_array=True)
    return matrix


def _convert_for_unnamed_model(estimator: Any, table: Table) -> Array:
    """Match keys to the integer labels or the indices of a model without `feature_names_in_`."""
    matrix = convert_to_matrix("X", table)
    expected = estimator.column_labels_ or list(map(str, range(estimator.n_features_in_)))
    if set(table.names) == set(expected):
        return matrix[:, find_named_columns("X", table.names, expected)]
    # Series and named tuples are sequences too, so they can be the rows of an array.
    if table.is_ordered and not estimator.column_labels_ and len(table.names) == len(expected):
        return matrix
    raise ValueError(
        f"X has the column names {table.names[:MAX_REPORTED_NAMES]}, but the model was fitted "
        f"without names, on the columns {expected[:MAX_REPORTED_NAMES]}. "
        "Pass an array with the columns in that order."
    )
