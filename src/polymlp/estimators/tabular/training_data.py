"""Reading the arguments of the tabular `fit`."""

import re
from typing import Any

import numpy as np

from polymlp.data.labels import find_missing_labels
from polymlp.data.tables import Column, try_as_frame
from polymlp.estimators.tabular.encoding import ParsedColumn
from polymlp.estimators.tabular.levels import get_level_text, learn_levels
from polymlp.estimators.tabular.type_inference import ColumnParser
from polymlp.estimators.validation import check_regression_targets
from polymlp.types import Array

_MIN_UNIQUE_LEVELS = 16  # Fewer do not show that a column has a new value in each row.
_MIN_UNIQUE_FRACTION = 0.9  # Of the rows without a frequent level.
_MIN_FREQUENT_ROWS, _MIN_FREQUENT_FRACTION = 5, 0.01
_MAX_CHECKED_EXAMPLES = 100  # Of the unique levels, to distinguish free text from identifiers.
_MIN_SUMMED_ROWS = 10
_TOTAL_RELATIVE_TOLERANCE = 1e-4
_IDENTIFIER = re.compile(r"[\w#:/-]*|\D{1,12} \d+", re.ASCII)


def find_gaps(y: Array) -> Array:
    """Return a mask of the missing targets, with shape (rows, targets)."""
    return np.stack([find_missing_labels(cells) for cells in y.reshape(len(y), -1).T], axis=1)


def check_no_empty_target(is_gap: Array, names: list[str] | None) -> None:
    """Raise if a column of the mask `is_gap`, (rows, targets), is all True."""
    for index in np.flatnonzero(is_gap.all(axis=0)).tolist():
        name = names[index] if names else index
        raise ValueError(f"column {name!r} of y is missing in every row: drop it")


def find_empty_rows(columns: list[Column], y: Array) -> Array:
    """Return a mask of the rows that have no target.

    A single target must not be missing, so its row counts only if it has no cell in `columns`
    either, as spreadsheets leave them.
    """
    is_gap = find_gaps(y)
    is_empty = is_gap.all(axis=1)
    if is_gap.shape[1] > 1:
        return is_empty
    for column in columns:
        if not is_empty.any():
            break
        is_empty &= ColumnParser(column).find_missing_rows()
    return is_empty


def read_groups(groups: Any, row_count: int, rows: Array | slice) -> Array:
    """Return a label from 0 for each of `rows`. A row with a missing group is its own group."""
    if (frame := try_as_frame(groups)) is not None:
        groups = frame.to_numpy()
    values = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups must have shape ({row_count},), not {values.shape}")
    cells, codes = ColumnParser(Column("groups", values.ravel()[rows])).distinct
    is_missing = np.array([get_level_text(cell) == "" for cell in cells])[codes]
    unique_codes = -1 - np.arange(len(codes))
    distinct, labels = np.unique(np.where(is_missing, unique_codes, codes), return_inverse=True)
    if len(distinct) < 2:
        raise ValueError("groups has one distinct value, and validation needs at least two")
    return labels


def parse_column(
    column: Column, is_categorical: bool, rows: Array | slice, targets: Array
) -> ParsedColumn:
    """Infer the kind of `column`, and read its `rows`. `targets` has a row for each of those."""
    parser = ColumnParser(column)
    kind = "category" if is_categorical or column.is_declared_categorical else parser.infer_kind()
    if kind != "category":
        values, cell_format = parser.parse(kind)
        return ParsedColumn(column.name, kind, values[rows], cell_format)

    levels, codes = learn_levels(parser, rows, targets)
    counts = np.bincount(codes)
    is_frequent = counts >= max(_MIN_FREQUENT_ROWS, _MIN_FREQUENT_FRACTION * len(codes))
    unique_count = (counts == 1).sum()
    is_mostly_unique = 2 * unique_count >= counts[levels != ""].sum()
    has_few_repeats = unique_count > _MIN_UNIQUE_FRACTION * counts[~is_frequent].sum()
    if unique_count < _MIN_UNIQUE_LEVELS or not (is_mostly_unique and has_few_repeats):
        return ParsedColumn(column.name, kind, codes, levels=levels)

    # Only whether a cell is one of the frequent values, such as missing, can be learned.
    examples = levels[~is_frequent][:_MAX_CHECKED_EXAMPLES]
    free_text = next((text for text in examples if not _IDENTIFIER.fullmatch(text)), None)
    codes = np.where(is_frequent, is_frequent.cumsum() - 1, is_frequent.sum())[codes]
    return ParsedColumn(column.name, kind, codes, None, levels[is_frequent], free_text)


def parse_numerical_targets(y: Array) -> Array:
    """Return floats with shape (rows, targets). Text is read as it is in `X`.

    They are finite, except that several targets may have gaps, which are NaN.
    """
    if y.dtype.kind in "OUT":
        columns = [Column("y", cells) for cells in y.reshape(len(y), -1).T]
        parsers = [ColumnParser(column, is_target=True) for column in columns]
        y = np.transpose([parser.parse("number")[0] for parser in parsers])
    if y.dtype.kind != "f" or y.size == len(y):
        return check_regression_targets(y)
    is_gap = np.isnan(y)
    return np.where(is_gap, np.nan, check_regression_targets(np.where(is_gap, 0, y)))


def check_no_total_row(y: Array, columns: list[ParsedColumn]) -> None:
    """Raise if the last row is a spreadsheet's total of the others, in `y` and in `columns`."""

    def ends_with_total(values: Array) -> bool:
        with np.errstate(all="ignore"):
            is_sum = np.isclose(
                values[-1], np.nansum(values[:-1]), rtol=_TOTAL_RELATIVE_TOLERANCE, atol=0
            )
        return bool(is_sum and (np.abs(values[:-1]) > 0).sum() >= _MIN_SUMMED_ROWS)

    if not ends_with_total(y[:, 0]):
        return
    last_values = [column.values[-1] for column in columns if column.kind != "category"]
    if np.isnan(last_values).all() or any(ends_with_total(column.values) for column in columns):
        raise ValueError(
            f"the last row, where y is {y[-1, 0]:g}, is the total of the others: drop it"
        )
