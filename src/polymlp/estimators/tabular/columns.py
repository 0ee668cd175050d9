"""A table as columns, matched to those of training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polymlp.data.tables import Column, ColumnName, find_named_columns, read_table
from polymlp.data.validation import has_masked_rows
from polymlp.sparse import is_sparse
from polymlp.types import Array


def read_columns(X: Any, needs_dtypes: bool = True) -> list[Column]:
    """Return at least one column of at least one row. Without names, they are numbered.

    Only the inference of a column's kind `needs_dtypes`.
    """
    if is_sparse(X):
        raise ValueError(
            "X is sparse, and a dense table is needed: use MLPClassifier or MLPRegressor"
        )
    if table := read_table("X", X):
        columns = table.get_columns() if needs_dtypes else table.get_untyped_columns()
    else:
        X = _read_matrix(X)
        columns = [Column(index, values) for index, values in enumerate(X.T)]
    if not (columns and len(columns[0].source)):
        axis_name = "sample" if columns else "feature"
        shape = getattr(X, "shape", (0, len(columns)))
        raise ValueError(
            f"X is empty: 0 {axis_name}(s) (shape={shape}) while a minimum of 1 is required."
        )
    return columns


def _read_matrix(X: Any) -> Array:
    type_name = type(X).__name__
    if has_masked_rows(X):
        X = np.ma.array(X)
    elif not isinstance(
        X, np.ma.MaskedArray
    ):  # As objects, a list's numbers do not become strings.
        X = np.asarray(X, object if isinstance(X, list | tuple) else None)
    if X.ndim != 2:
        raise ValueError(
            f"X must be a frame, or rows of equal length, not a {type_name} of shape {X.shape}. "
            "Reshape your data: a single row is [row], and a single column x.reshape(-1, 1)"
        )
    return X


def match_columns(
    columns: list[Column], column_kinds: Mapping[ColumnName, str], estimator_name: str
) -> dict[ColumnName, Column]:
    """Return at least the used columns: by name if both tables have names, or else by index."""
    columns_by_name = {column.name: column for column in columns}
    if columns_by_name.keys() == column_kinds.keys():
        return columns_by_name
    used_names = [name for name, kind in column_kinds.items() if kind != "ignored"]
    if isinstance(next(iter(column_kinds)), str) and isinstance(columns[0].name, str):
        actual = [str(column.name) for column in columns]
        indices = find_named_columns("X", actual, list(map(str, used_names)))
        return {
            name: Column(name, columns[index].source) for name, index in zip(used_names, indices)
        }
    if len(columns) != len(column_kinds):
        raise ValueError(
            f"X has {len(columns)} features, but {estimator_name} is expecting "
            f"{len(column_kinds)} features as input"
        )
    sources = {name: column.source for name, column in zip(column_kinds, columns)}
    return {name: Column(name, sources[name]) for name in used_names}


def resolve_categorical(categorical: Any, columns: list[Column]) -> set[ColumnName]:
    """Return the names of the columns that `categorical` lists by name or by index."""
    if categorical is None:
        return set()
    names = [column.name for column in columns]
    names_by_key: dict[Any, ColumnName] = dict(enumerate(names))
    names_by_key.update(zip(names, names))
    keys: list[Any] = [categorical] if np.isscalar(categorical) else list(categorical)
    if unknown := [
        key for key in keys if key not in names_by_key or isinstance(key, bool | np.bool_)
    ]:
        raise ValueError(f"categorical must hold names or indices of columns, not {unknown}")
    if ambiguous := [
        key for key in keys if names_by_key.get(str(key), names_by_key[key]) != names_by_key[key]
    ]:
        raise ValueError(
            f"in categorical, {ambiguous[0]} is one column's index and another's name: "
            f"for the name, write '{ambiguous[0]}'"
        )
    return {names_by_key[key] for key in keys}
