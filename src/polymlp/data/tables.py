"""Reading a table from any library as columns, and matching columns by name."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from polymlp.sparse import is_sparse
from polymlp.types import Array

type ColumnName = str | int

_MAX_EXACT_INTEGER = 2**53  # In float64.
MAX_REPORTED_NAMES = 10  # Per list in an error message.
_MAX_BOXED_ROWS = 128  # Up to here, boxing a frame's cells is faster than extracting its columns.
NUMBER_TYPES = frozenset(
    {float, int, bool, NoneType, np.float64, np.float32, np.int64, np.int32, np.bool_}
)
"""The types of the cells that `float` or NaN stands for, without parsing."""
_PLAIN_TYPES = NUMBER_TYPES | {str}
_BUILTIN_TYPES = str, int, float, list, NoneType


class Column(NamedTuple):
    """One column of a table, not yet converted."""

    name: ColumnName
    """The column's index, if the table has no names."""
    source: Any
    """A narwhals series or a one-dimensional array."""

    def to_numpy(self) -> Array:
        """Return the cells, shape (rows,). Nulls are None, NaN or NaT; zoned times are in UTC."""
        values = self.source
        if not isinstance(values, np.ndarray):
            values = _convert_series(values)
        elif np.ma.is_masked(values) and values.dtype.kind in "mM":  # objects would be integers
            values = np.where(np.ma.getmask(values), np.array("NaT", values.dtype), values)
        elif np.ma.is_masked(values):
            values = np.where(np.ma.getmask(values), np.array(None), np.asarray(values, object))
        if values.ndim != 1:
            raise ValueError(
                f"column {self.name!r} must have one value per cell, but has shape {values.shape}"
            )
        if values.dtype.kind == "c":
            raise ValueError(f"Complex data not supported, in column {self.name!r}")
        return np.asarray(values)

    def try_factorize(self) -> tuple[Column, Array] | None:
        """Return a pandas column's distinct levels, and each row's index among them."""
        if isinstance(self.source, np.ndarray) or not self.source.implementation.is_pandas():
            return None
        series = self.source.to_native()
        if series.dtype.name not in ("str", "string", "category"):
            return None
        codes, levels = series.factorize(use_na_sentinel=False)
        return Column(self.name, np.fromiter(levels.tolist(), object)), codes

    @property
    def is_declared_categorical(self) -> bool:
        return type(self.source.dtype).__name__ in ("Categorical", "Enum")

    @property
    def time_zone(self) -> str | None:
        return getattr(self.source.dtype, "time_zone", None)


@dataclass
class Table:
    """Named columns. The columns of a data frame are extracted only on demand."""

    labels: list[Any]
    """The column labels in their original types. `names` has them as strings."""
    frame: Any = None
    """The eager data frame in its own library, or None for any other table."""
    sources: Sequence[Any] = ()
    """The `Column.source` of each column, if `frame` is None."""
    is_ordered: bool = True
    """False for dicts, whose key order has no meaning."""
    library: str | None = None
    """The name of the library of `frame`, such as "pandas"."""

    def __post_init__(self) -> None:
        self.names = list(map(str, self.labels))

    def get_columns(self) -> list[Column]:
        sources = self.sources if self.frame is None else try_as_frame(self.frame).iter_columns()
        return list(map(Column, self.names, sources))

    def get_untyped_columns(self) -> list[Column]:
        """As `get_columns`, but numbers and text may be Python objects, which is faster."""
        if (cells := self._try_box_cells()) is None:
            return self.get_columns()
        sources = list(cells.T)
        if not _are_plain(cells):
            frame = try_as_frame(self.frame)
            pairs = zip(self.labels, sources)
            sources = [c if _are_plain(c) else frame.get_column(label) for label, c in pairs]
        return list(map(Column, self.names, sources))

    def _try_box_cells(self) -> Array | None:
        """Return a small pandas or polars frame as a matrix of objects."""
        frame = self.frame
        if self.library not in ("pandas", "polars") or not 0 < len(frame) <= _MAX_BOXED_ROWS:
            return None
        if self.library == "polars":
            # Python's dates have a smaller range than those of polars.
            if any(dtype.is_temporal() or dtype.is_nested() for dtype in frame.dtypes):
                return None
            return np.fromiter(chain(*frame.rows()), object).reshape(frame.shape)
        # Indexing is several times faster, but without objects it would promote the cells.
        if len(frame) == 1 and (row := frame.iloc[0]).dtype == object:
            return row.to_numpy()[None]
        return frame.to_numpy(object)


def _are_plain(cells: Array) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, cells.flat))


def _convert_series(series: Any) -> Array:
    """Convert a narwhals series to an array, of objects if `to_numpy` would lose information."""
    dtype_name = type(series.dtype).__name__
    # Arrow fills a dictionary's nulls with a level, and NumPy has no 128-bit integers.
    has_null_category = dtype_name == "Categorical" and series.null_count()
    if not (has_null_category or "Int128" in dtype_name):
        values = np.asarray(series.to_numpy())
        # Integers with a missing cell become floats.
        may_be_rounded = values.dtype.kind == "f" and series.dtype.is_integer()
        if not (may_be_rounded and (np.abs(values) >= _MAX_EXACT_INTEGER).any()):
            return values
    return np.fromiter(series.to_list(), object)


def try_as_frame(X: Any) -> Any:
    """Return `X` as an eager narwhals frame, or None if it is not a data frame."""
    if isinstance(X, np.ndarray | list | tuple | Mapping):
        return None
    import narwhals  # on demand, because `import polymlp` loads only NumPy

    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.table(X)
    frame = narwhals.from_native(X, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, narwhals.DataFrame) else None


def is_series(value: Any) -> bool:
    """Return whether `value` is a pandas-like series: one-dimensional, with an index."""
    return getattr(value, "ndim", None) == 1 and hasattr(value, "keys") and not is_sparse(value)


def read_table(argument_name: str, value: Any) -> Table | None:
    """Return `value` as a validated table, or None if it has no column names.

    Names come from a data frame, a structured array, a dict of columns, or one or several labeled
    rows: dicts, named tuples or pandas series. `argument_name` is for error messages.
    """
    if isinstance(value, np.ndarray):
        names = value.dtype.names
        table = Table(list(names), sources=[value[name] for name in names]) if names else None
    elif is_sparse(value):  # A DOK matrix is also a dict.
        table = None
    elif isinstance(value, Mapping):
        table = _read_column_mapping(argument_name, value)
    else:
        table = _read_frame(value) or _read_labeled_rows(argument_name, value)
    if table:
        _check_unique_names(argument_name, table.names)
    return table


def _read_frame(value: Any) -> Table | None:
    if isinstance(value, list | tuple):
        return None
    from narwhals import dependencies

    # Wrapping a frame in narwhals takes longer than predicting one row.
    if dependencies.is_pandas_dataframe(value):
        labels = value.columns.to_numpy(object).tolist()  # Faster than `Index.tolist`.
        return Table(labels, value, library="pandas")
    if dependencies.is_polars_dataframe(value):
        return Table(value.columns, value, library="polars")
    frame = try_as_frame(value)
    if frame is None:
        return None
    return Table(frame.columns, frame.to_native(), library=frame.implementation.value)


def _check_unique_names(argument_name: str, names: list[Any]) -> None:
    if len(set(names)) < len(names):
        ((duplicate, _),) = Counter(names).most_common(1)
        raise ValueError(f"{argument_name} has more than one column named {duplicate!r}")


def _read_column_mapping(argument_name: str, columns: Mapping[Any, Any]) -> Table:
    _check_same_index(argument_name, columns)
    sources = [_read_column_source(values) for values in columns.values()]
    lengths = set(map(len, sources))
    if len(lengths) > 1:
        raise ValueError(f"the columns of {argument_name} differ in length: {sorted(lengths)}")
    return Table(list(columns), sources=sources, is_ordered=False)


def _check_same_index(argument_name: str, columns: Mapping[Any, Any]) -> None:
    """Rows are matched by position, which is wrong for pandas series in different orders."""
    indices = {name: values.index for name, values in columns.items() if is_series(values)}
    for (name, index), (other_name, other_index) in pairwise(indices.items()):
        if not index.equals(other_index) and set(index) == set(other_index):
            raise ValueError(
                f"the columns {name!r} and {other_name!r} of {argument_name} have rows in "
                "different orders: align them in a data frame"
            )


def _read_column_source(values: Any) -> Any:
    if not isinstance(values, _BUILTIN_TYPES):
        import narwhals  # It is slow to pass a value through.

        series = narwhals.from_native(values, pass_through=True, series_only=True)
        if isinstance(series, narwhals.Series):
            return series
        if hasattr(values, "dtype"):
            return np.atleast_1d(np.asanyarray(values))
    return np.array(values, object, ndmin=1)  # As objects, numbers among strings stay numbers.


def _read_labeled_rows(argument_name: str, value: Any) -> Table | None:
    # Outside a list, a series with an integer index is more likely a column than a row.
    if hasattr(value, "keys") and not all(isinstance(key, str) for key in value.keys()):  # noqa: SIM118
        return None
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_asdict")
    items = value if is_sequence else [value]
    rows: list[Mapping[Any, Any]] = []
    for index, item in enumerate(items):
        if (row := _try_as_mapping(argument_name, item)) is not None:
            rows.append(row)
        elif rows:
            raise ValueError(f"row 0 of {argument_name} has column names, but row {index} has none")
        else:
            break
    if not rows:
        return None

    labels = list(dict.fromkeys(label for row in rows for label in row))
    has_missing_keys = any(len(row) < len(labels) for row in rows)
    if has_missing_keys and len({fold_text(str(label)) for label in labels}) < len(labels):
        raise ValueError(
            f"the rows of {argument_name} spell a column name in two ways: "
            f"{labels[: 2 * MAX_REPORTED_NAMES]}"
        )
    sources = [np.fromiter((row.get(label) for row in rows), object) for label in labels]
    return Table(labels, sources=sources, is_ordered=not isinstance(items[0], Mapping))


def _try_as_mapping(argument_name: str, row: Any) -> Mapping[Any, Any] | None:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return row._asdict()
    if not hasattr(row, "keys"):
        return None
    _check_unique_names(argument_name, list(row.keys()))
    return dict(row) or None


def fold_text(text: str) -> str:
    """Remove differences of letter case, Unicode form, spacing and invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return " ".join(text.casefold().split())


def find_named_columns(
    argument_name: str, actual: Sequence[str], expected: Sequence[str]
) -> list[int]:
    """Return the index in `actual` of each expected name, or else of its only other spelling."""
    indices = {name: index for index, name in enumerate(actual)}
    if missing := [name for name in expected if name not in indices]:
        unmatched_indices: dict[str, list[int]] = {}
        for name in indices.keys() - set(expected):
            unmatched_indices.setdefault(fold_text(name), []).append(indices[name])
        for name in missing:
            candidates = unmatched_indices.pop(fold_text(name), [])
            if len(candidates) == 1:
                indices[name] = candidates[0]
    if missing := [name for name in missing if name not in indices]:
        raise ValueError(
            f"{argument_name} lacks columns that the model was trained on: "
            f"{missing[:MAX_REPORTED_NAMES]}. It has {list(actual[:MAX_REPORTED_NAMES])}"
        )
    return [indices[name] for name in expected]


def find_column_indices(
    argument_name: str, actual: Sequence[str], expected: Sequence[str]
) -> list[int]:
    """As `find_named_columns`, but default labels match unrelated names by position."""
    has_default_labels = are_default_labels(actual) or are_default_labels(expected)
    if has_default_labels and set(actual).isdisjoint(expected):
        return list(range(len(actual)))
    return find_named_columns(argument_name, actual, expected)


def are_default_labels(names: Sequence[str]) -> bool:
    """Return whether `names` are "0", "1", ..., as in a frame that was made from an array."""
    return all(name == str(index) for index, name in enumerate(names))
