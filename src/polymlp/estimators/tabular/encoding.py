"""What is learned about each column, and each encoded pair, from the training rows alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polymlp.data.tables import NUMBER_TYPES, Column, ColumnName
from polymlp.estimators.tabular.date_parts import compute_date_parts
from polymlp.estimators.tabular.levels import LevelIndex
from polymlp.estimators.tabular.parsing.numbers import NumberFormat
from polymlp.estimators.tabular.target_encoding import TargetEncodingData, fit_target_encodings
from polymlp.estimators.tabular.type_inference import CellFormat, ColumnParser
from polymlp.types import Array

_KNOT_INTERVALS = 256
_OUTLIER_GAP = 10  # In ranges of the other values.
_VALUES_PER_OUTLIER = 50  # At least, on each side.
_MAX_ONE_HOT_LEVELS = 48
# The fewest rows of a level with an indicator: among the most frequent levels, and beyond them.
_MOST_FREQUENT_LEVELS, _MIN_ONE_HOT_ROWS = 16, (2, 100)
_MIN_TARGET_ENCODED_LEVELS = 16
_MAX_SPANNING_FRACTION = 0.1  # Of an identifier's repeated levels, that occur in several folds.
_MIN_EXHAUSTIVE_FREQUENCY = 0.9999


class ParsedColumn(NamedTuple):
    """A training column, before anything is learned from the folds."""

    name: ColumnName
    kind: str
    values: Array
    """Floats with NaN where missing; for a category, indices into `levels`."""
    cell_format: CellFormat | None = None
    levels: Array | None = None
    free_text: str | None = None
    """An example, if the column's text is dropped."""


class TrainingRows(NamedTuple):
    """A training column, as it is encoded."""

    values: Array
    """Those of `ParsedColumn`, except that a masked identifier has the code of a new level."""
    target_encodings: list[Array]
    """Out-of-fold series, each with shape (rows,)."""


@dataclass(frozen=True)
class NumericalEncoder:
    """Scales and ranks one series of numbers."""

    knots: Array
    """Distinct values, from the least to the greatest."""
    ranks: Array
    """The fraction of the rows below each knot, with half of those that equal it."""
    median: float
    iqr: float
    """The interquartile range, or half the range if that is 0."""
    missing_fraction: float

    @classmethod
    def fit(cls, values: Array) -> NumericalEncoder:
        finite_values = sort_and_clip_outliers(values.astype(float, copy=False))
        quantiles = _select_quantiles(finite_values)
        low, first_quartile, median, third_quartile, high = quantiles[:: _KNOT_INTERVALS // 4]
        with np.errstate(over="ignore"):
            iqr = third_quartile - first_quartile or high / 2 - low / 2
        if first_quartile == third_quartile and low < high:
            # One value dominates, and the others could all fall between two quantiles.
            quantiles = np.concat(
                [quantiles, _select_quantiles(finite_values[finite_values != median])]
            )
        knots = np.unique(quantiles)
        ranks = (
            (finite_values.searchsorted(knots) + finite_values.searchsorted(knots, "right"))
            / 2
            / len(finite_values)
        )
        return cls(knots, ranks, float(median), float(iqr), float(np.isnan(values).mean()))

    @property
    def has_missing_indicator(self) -> bool:
        return 0 < self.missing_fraction < 1

    @property
    def is_used(self) -> bool:
        return len(self.knots) > 1 or self.has_missing_indicator


def sort_and_clip_outliers(values: Array) -> Array:
    """Return the finite values in order, or a single 0 if there are none.

    A few values far from all the others, such as 999999, are moved to the nearest of those.
    """
    finite_values = np.sort(values[np.isfinite(values)])
    if (tail_size := len(finite_values) // _VALUES_PER_OUTLIER) == 0:
        return finite_values if len(finite_values) else np.zeros(1)
    low, high = finite_values[tail_size], finite_values[-1 - tail_size]
    if low == high:  # The tails hold all of the column's variation.
        return finite_values
    with np.errstate(over="ignore", invalid="ignore"):
        upper, lower = finite_values[-1 - tail_size :], finite_values[tail_size::-1]
        ends_upper = np.append(np.diff(upper) > _OUTLIER_GAP * (upper[:-1] - low), True)
        ends_lower = np.append(-np.diff(lower) > _OUTLIER_GAP * (high - lower[:-1]), True)
    return finite_values.clip(lower[ends_lower.argmax()], upper[ends_upper.argmax()])


def _select_quantiles(ordered: Array) -> Array:
    return ordered[np.linspace(0, len(ordered) - 1, _KNOT_INTERVALS + 1).round().astype(int)]


@dataclass(frozen=True)
class CategoricalEncoder:
    """One-hot encodes the frequent levels, and target encodes all of them if there are many."""

    levels: Array
    """As text. A code is an index into these, or their count for a new level."""
    frequent_codes: Array
    frequencies: Array
    """The fraction of the rows that have each of `frequent_codes`."""
    target_encodings: Array
    """For each code, its mean targets and the log of its row count; or no columns."""
    is_identifier: bool
    """Whether each level identifies one group of related rows."""

    @classmethod
    def fit(
        cls, levels: Array, codes: Array, data: TargetEncodingData
    ) -> tuple[CategoricalEncoder, TrainingRows]:
        counts = np.bincount(codes, minlength=len(levels))[: len(levels)]
        frequent_codes = np.argsort(-counts, kind="stable")[:_MAX_ONE_HOT_LEVELS]
        frequent_counts = counts[frequent_codes]
        is_most_frequent = np.arange(len(frequent_codes)) < _MOST_FREQUENT_LEVELS
        min_counts = np.where(is_most_frequent, *_MIN_ONE_HOT_ROWS)
        is_frequent = (frequent_counts >= min_counts) & (frequent_counts < len(codes))
        frequent_codes = frequent_codes[is_frequent]
        frequencies = counts[frequent_codes] / len(codes)
        if len(levels) < _MIN_TARGET_ENCODED_LEVELS:
            table = np.zeros((len(levels) + 1, 0))
            return cls(levels, frequent_codes, frequencies, table, False), TrainingRows(codes, [])

        level_folds = np.zeros(len(levels) + 1, data.folds.dtype)
        level_folds[codes] = data.folds
        spans_folds = np.bincount(codes, data.folds != level_folds[codes])[: len(levels)] > 0
        is_identifier = bool(spans_folds.sum() < _MAX_SPANNING_FRACTION * (counts > 1).sum())
        table, out_of_fold, is_new = fit_target_encodings(len(levels), codes, data, is_identifier)
        if is_identifier:
            codes = np.where(is_new, len(levels), codes)
            # The member that holds a level out would never train that level's one-hot weights.
            is_trained = spans_folds[frequent_codes]
            frequent_codes, frequencies = frequent_codes[is_trained], frequencies[is_trained]
        encoder = cls(levels, frequent_codes, frequencies, table, is_identifier)
        return encoder, TrainingRows(codes, list(out_of_fold))

    @cached_property
    def level_index(self) -> LevelIndex:
        return LevelIndex(self.levels)

    @property
    def one_hot_means(self) -> Array:
        """The `frequencies` of the levels that have an indicator."""
        is_exhaustive = self.frequencies.sum() > _MIN_EXHAUSTIVE_FREQUENCY
        is_binary = is_exhaustive and len(self.frequencies) == 2  # One indicator implies the other.
        return self.frequencies[:1] if is_binary else self.frequencies


@dataclass(frozen=True)
class ColumnEncoder:
    """How one column is read and encoded."""

    name: ColumnName
    kind: str
    """ "number", "date", "duration" or "category"."""
    cell_format: CellFormat | None
    numerical_encoders: list[NumericalEncoder]
    """For the values and then a date's parts, or for a category's target encodings."""
    categorical_encoder: CategoricalEncoder | None

    @classmethod
    def fit(
        cls, column: ParsedColumn, data: TargetEncodingData
    ) -> tuple[ColumnEncoder, TrainingRows]:
        categorical_encoder, values = None, column.values
        if column.levels is None:
            rows = TrainingRows(values, [])
            series = [values, *(compute_date_parts(np, values) if column.kind == "date" else [])]
        else:
            categorical_encoder, rows = CategoricalEncoder.fit(column.levels, values, data)
            series = rows.target_encodings
        encoders = list(map(NumericalEncoder.fit, series))
        encoder = cls(column.name, column.kind, column.cell_format, encoders, categorical_encoder)
        return encoder, rows

    @property
    def is_used(self) -> bool:
        has_one_hot = self.categorical_encoder and len(self.categorical_encoder.frequent_codes)
        return bool(has_one_hot) or any(encoder.is_used for encoder in self.numerical_encoders)

    def parse(self, column: Column) -> Array:
        """Return values like those of `ParsedColumn`."""
        source = column.source
        is_boxed = type(source) is np.ndarray and source.dtype.kind == "O" and source.ndim == 1
        if is_boxed and (values := self._try_convert(source.tolist())) is not None:
            return values
        if self.categorical_encoder and (factorized := column.try_factorize()):
            levels, codes = factorized
            with suppress(ValueError):  # The whole column is parsed again, to report the row.
                return self.parse(levels)[codes]
        if self.categorical_encoder:
            return self.categorical_encoder.level_index.find_codes(ColumnParser(column))
        return ColumnParser(column).parse(self.kind, self.cell_format)[0]

    def _try_convert(self, cells: list[Any]) -> Array | None:
        """Return the values of `cells` that need no parsing: numbers, or levels spelled exactly."""
        if self.categorical_encoder:
            return self.categorical_encoder.level_index.try_find_exact_codes(cells)
        is_bare_number = isinstance(self.cell_format, NumberFormat) and not self.cell_format.unit
        if is_bare_number and NUMBER_TYPES.issuperset(map(type, cells)):
            return np.array(cells, float)
        return None


@dataclass(frozen=True)
class PairEncoder:
    """Target encodes the combinations of two categorical columns' levels."""

    names: tuple[ColumnName, ColumnName]
    keys: Array
    """The result of `combine_codes` for each combination in training, in increasing order."""
    target_encodings: Array
    """For each key, and then for any other, its mean targets and the log of its row count."""
    numerical_encoders: list[NumericalEncoder]

    @classmethod
    def fit(
        cls,
        first: ParsedColumn,
        second: ParsedColumn,
        data: TargetEncodingData,
        has_identifier: bool,
    ) -> tuple[PairEncoder, list[Array]]:
        """Also return the training rows' out-of-fold target encodings."""
        assert second.levels is not None
        row_keys = combine_codes(first.values.astype(np.int64), second.values, len(second.levels))
        keys, codes = np.unique(row_keys, return_inverse=True)
        table, out_of_fold, _ = fit_target_encodings(len(keys), codes, data, has_identifier)
        encoders = list(map(NumericalEncoder.fit, out_of_fold))
        return cls((first.name, second.name), keys, table, encoders), list(out_of_fold)

    @property
    def is_used(self) -> bool:
        return any(encoder.is_used for encoder in self.numerical_encoders)


def combine_codes(first: Array, second: Array, second_level_count: Array) -> Array:
    """Return a distinct integer for each pair of codes, including those of new levels."""
    return first * (second_level_count + 1) + second
