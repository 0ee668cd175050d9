"""Converting tables to arrays: features to floats, and targets with their own dtypes."""

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from polymlp.data.labels import is_missing_value
from polymlp.data.tables import Column, Table, find_column_indices, is_series, read_table
from polymlp.types import Array

_TEMPORAL_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
_POLARS_NUMERIC_TYPES = {"Boolean", "Float32", "Float64"} | {
    f"{prefix}{bit_count}" for prefix in ("Int", "UInt") for bit_count in (8, 16, 32, 64)
}
# Up to this size, boxing every cell of a pandas frame is faster than reading its dtypes.
_MAX_UNCHECKED_CELLS = 1000


def convert_to_matrix(argument_name: str, table: Table, may_widen: bool = False) -> Array:
    """Return `table` as float32 or float64, shape (rows, columns), with NaN for missing cells.

    `may_widen` allows float64 where float32 would hold every column, if that is faster.
    """
    matrix = _try_convert_numeric_frame(table, may_widen)
    if matrix is None:
        return stack_numeric_columns(argument_name, table.get_columns())
    return _cast_to_float(matrix)


def _try_convert_numeric_frame(table: Table, may_widen: bool) -> Array | None:
    """Convert a numeric pandas or polars frame in one native call, which can avoid a copy."""
    frame = table.frame
    if table.library == "polars":
        # polars would convert a date beside a float to a number.
        is_numeric = {type(dtype).__name__ for dtype in frame.dtypes} <= _POLARS_NUMERIC_TYPES
        return frame.to_numpy() if is_numeric else None
    if table.library != "pandas":
        return None
    if may_widen and len(frame) * len(table.names) <= _MAX_UNCHECKED_CELLS:
        matrix = frame.to_numpy()
        # Boolean columns beside numeric ones give Python objects.
        if matrix.dtype.kind in "biuf" or set(map(type, matrix.flat)) <= {bool, int, float}:
            return matrix
    dtypes = set(frame.dtypes)
    if dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return frame.to_numpy(np.result_type(*dtypes))
    return None


def stack_numeric_columns(argument_name: str, columns: Sequence[Column]) -> Array:
    """As `convert_to_matrix`, for separate `columns`."""
    if not columns:
        raise ValueError(f"{argument_name} has 0 feature(s), and needs at least one column")
    arrays = [_convert_column(argument_name, column) for column in columns]
    # Stacked as rows and transposed, so that each column is written contiguously.
    return _cast_to_float(np.stack(arrays).T)


def _convert_column(argument_name: str, column: Column) -> Array:
    cells = column.to_numpy()
    if cells.dtype.kind in "biuf":
        return cells
    _check_column_not_temporal(argument_name, column.name, cells)
    try:
        return np.array([np.nan if is_missing_value(cell) else float(cell) for cell in cells])
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"column {column.name!r} of {argument_name} must hold numbers: {error}. "
            "Encode the column, or use TabularClassifier or TabularRegressor."
        ) from None


def _cast_to_float(matrix: Array) -> Array:
    return matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)


def check_not_temporal(argument_name: str, value: Any) -> None:
    """Raise if the array or nested list `value` holds dates, times or durations."""
    try:
        matrix = np.asarray(value)
    except ValueError:  # The caller's conversion reports a ragged list.
        return
    if matrix.ndim != 2 or matrix.dtype.kind not in "OmM":
        return
    # The original cells of a list, since NumPy converts an integer beside a duration to a duration.
    columns = zip(*value) if isinstance(value, list | tuple) else matrix.T
    for index, cells in enumerate(columns):
        _check_column_not_temporal(argument_name, index, cells)


def _check_column_not_temporal(argument_name: str, column_name: str | int, cells: Any) -> None:
    has_dtype = isinstance(cells, np.ndarray) and cells.dtype != object
    cell_types = {cells.dtype.type} if has_dtype else set(map(type, cells))
    for cell_type in cell_types:
        if issubclass(cell_type, _TEMPORAL_TYPES):
            raise ValueError(
                f"column {column_name!r} of {argument_name} holds datetime or timedelta values "
                f"({cell_type.__name__}), whose numeric value depends on their unit. Convert the "
                "column to numbers, or use TabularClassifier or TabularRegressor."
            )


def convert_targets(y: Any, fitted_names: Sequence[str] | None = None) -> Any:
    """Convert a table or series `y` to an array that keeps its nulls. Return any other `y` as is.

    The columns of a table are put in the order of `fitted_names`. If their number differs, they
    are left for the caller's shape check.
    """
    if isinstance(y, np.ndarray) or is_series(y):
        return y
    import narwhals

    series = narwhals.from_native(y, pass_through=True, series_only=True)
    if isinstance(series, narwhals.Series):
        return Column("y", series).to_numpy()
    if not (table := _read_target_table(y)):
        return y
    columns = table.get_columns()
    if fitted_names and len(fitted_names) == len(columns) > 1:
        indices = find_column_indices("y", table.names, fitted_names)
        columns = [columns[index] for index in indices]
    return np.stack([column.to_numpy() for column in columns], axis=1)


def get_target_names(y: Any) -> list[str] | None:
    """Return the column names of `y`, or None if it is not a table."""
    table = _read_target_table(y)
    return table.names if table else None


def _read_target_table(y: Any) -> Table | None:
    # A series with a string index would be read as a labeled row.
    if isinstance(y, np.ndarray) or is_series(y):
        return None
    table = read_table("y", y)
    return table if table and table.names else None
