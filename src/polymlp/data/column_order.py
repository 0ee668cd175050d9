"""Putting named columns in the order that a `Network` or a `Perceptron` was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.data.lazy import LazyRows
from polymlp.data.table_conversion import stack_numeric_columns
from polymlp.data.tables import (
    are_default_labels,
    find_column_indices,
    is_series,
    read_table,
    try_as_frame,
)
from polymlp.sparse import SparseRows, is_sparse

type ColumnNames = tuple[str, ...] | None

_UNNAMED_ROW_TYPES = frozenset({list, tuple, float, int, np.ndarray})


@dataclass
class ColumnOrder:
    """The column names of X and y. Each is None until a table with names has been matched."""

    feature_count: int
    feature_names: ColumnNames = None
    target_names: ColumnNames = None

    def match_features(self, argument_name: str, X: Any) -> Any:
        """Return `X` with its columns in order. The first named `X` defines that order."""
        if not may_have_names(X):
            return X
        if is_series(X) and self.feature_count == 1:
            has_feature_label = self.feature_names and self.feature_names[0] in X
            if not has_feature_label:  # a column, whose index labels the samples
                return X
        X, self.feature_names = _match_columns(argument_name, X, self.feature_names)
        return X

    def match_rows(self, argument_names: Sequence[str], rows: Sequence[Any]) -> tuple[Any, ...]:
        """Return `rows`, which is (X, y) or (X, y, sample_weight), with X and y matched."""
        X, y, *weights = rows
        X = self.match_features(argument_names[0], X)
        if not may_have_names(y):
            return X, y, *weights
        # A series is a labeled row only if it holds several targets of a single sample.
        if not is_series(y) or (len(y) > 1 and np.size(X) == self.feature_count):
            y, self.target_names = _match_columns(argument_names[1], y, self.target_names)
        return X, y, *weights


def may_have_names(value: Any) -> bool:
    """Return False for arrays and nested lists, fast enough for a one-row prediction."""
    if type(value) is np.ndarray:
        return value.dtype.names is not None
    if type(value) in (list, tuple):
        return bool(value) and type(value[0]) not in _UNNAMED_ROW_TYPES
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    is_array = isinstance(value, LazyRows | SparseRows) or hasattr(type(value), "__dlpack__")
    return not (value is None or is_array or is_sparse(value))


def _match_columns(argument_name: str, value: Any, names: ColumnNames) -> tuple[Any, ColumnNames]:
    """Return the columns `names` of `value` (all of them for None), and the names to record."""
    table = read_table(argument_name, value)
    if table is None or not table.names:
        return value, names
    all_indices = list(range(len(table.names)))
    indices = find_column_indices(argument_name, table.names, names) if names else all_indices
    # The first real names replace default labels.
    if not names or (are_default_labels(names) and set(names).isdisjoint(table.names)):
        names = tuple(table.names)
    if table.frame is None:
        columns = table.get_columns()
        return stack_numeric_columns(argument_name, [columns[index] for index in indices]), names
    # A frame stays whole, because converting it at once is far faster than column by column.
    if indices == all_indices:
        return table.frame, names
    return try_as_frame(table.frame)[:, indices].to_native(), names
