"""Inferring a column's kind and parsing its values. An ambiguity raises an error for one cell."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from polymlp.data.tables import Column
from polymlp.estimators.tabular.parsing import dates, durations, numbers, time_zones
from polymlp.estimators.tabular.parsing.cells import MAX_TEXT_LENGTH, CellError, normalize_cell
from polymlp.estimators.tabular.parsing.durations import DurationFormat
from polymlp.estimators.tabular.parsing.numbers import NumberFormat
from polymlp.estimators.tabular.parsing.time_zones import DateFormat
from polymlp.types import Array

type CellFormat = NumberFormat | DateFormat | DurationFormat

_MAX_CATEGORY_LEVELS = 20  # Up to this many distinct numbers lose little as categories.
_MAX_UNIT_COUNT = 10  # With more, the text after the digits is not a unit, as in addresses.
_MIN_PADDED_CODE_DIGITS = 4
# A column with more invalid distinct cells than both of these is categorical.
_MAX_INVALID_COUNT, _MAX_INVALID_RATIO = 5, 0.1
_KINDS_BY_DTYPE = {"M": "date", "m": "duration"} | dict.fromkeys("biuf", "number")
# Durations come before numbers, which would take the "min" of "5 min" for any unit.
_RECOGNIZERS: dict[str, Callable[[Any], bool]] = {
    "date": dates.is_date,
    "duration": durations.is_duration,
    "number": numbers.is_number,
}
_is_labeled_number = partial(numbers.is_number, allows_label=True)
_EXAMPLES = {"number": "1234.5", "date": "2024-12-31", "duration": "36:15:00"}


class ColumnParser:
    """Reads one column. Objects are parsed once for each distinct value."""

    def __init__(self, column: Column, is_target: bool = False) -> None:
        self.column, self.values, self._is_target = column, column.to_numpy(), is_target
        self._dtype_kind = _KINDS_BY_DTYPE.get(self.values.dtype.kind)

    @cached_property
    def distinct(self) -> tuple[list[Any], Array]:
        """The distinct cells, and each row's index among them."""
        if self._dtype_kind:
            cells, codes = np.unique(self.values, return_inverse=True)
            return list(cells), codes
        cells = self.values.tolist()
        try:
            indices = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
        except TypeError as error:
            raise TypeError(
                f"column {self.column.name!r}: an argument must be a string, date or number "
                f"({error})"
            ) from None
        codes = np.fromiter(map(indices.__getitem__, cells), np.intp, len(cells))
        decoded = [
            cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in indices
        ]
        return decoded, codes

    @cached_property
    def _normalized(self) -> list[Any]:
        return [normalize_cell(cell) for cell in self.distinct[0]]

    @cached_property
    def _present(self) -> list[Any]:
        """The normalized distinct cells that are not missing."""
        return [cell for cell in self._normalized if cell is not None]

    def find_missing_rows(self) -> Array:
        """Return a mask of the rows whose cell is null or a missing marker."""
        return np.array([cell is None for cell in self._normalized])[self.distinct[1]]

    def infer_kind(self) -> str:
        """Return "number", "date", "duration" or "category"."""
        if self._dtype_kind:
            return self._dtype_kind
        if not self._present:  # Missing markers can be the levels of a checkbox.
            return "category"
        kinds = (name for name, test in _RECOGNIZERS.items() if all(map(test, self._present)))
        if (kind := next(kinds, None)) is None:
            self._check_no_invalid_cells()
            return "number" if self._are_labeled_numbers() else "category"
        # "40W", "14D" and "3M" are more often watts, seats or millions.
        has_letter_units = kind == "duration" and all(len(unit) == 1 for unit in self._units)
        are_clock_units = len(self._units) > 1 and self._units <= set("smhd")
        if has_letter_units and not are_clock_units and all(map(numbers.is_number, self._present)):
            kind = "number"
        return "category" if kind == "number" and self._are_codes() else kind

    def _are_labeled_numbers(self) -> bool:
        """Return whether cells such as "Ksh 250" vary too much to be categories."""
        is_varied = len(self._present) > max(_MAX_CATEGORY_LEVELS, len(self.values) / 2)
        return is_varied and all(map(_is_labeled_number, self._present)) and len(self._units) == 1

    @cached_property
    def _units(self) -> set[str]:
        parts = (numbers.split_number(cell) for cell in self._present if isinstance(cell, str))
        return {part.unit for part in parts if part and part.unit}

    def _are_codes(self) -> bool:
        """Return whether cells that read as numbers are postcodes, seats or addresses."""
        texts = {cell for cell in self._present if isinstance(cell, str)}
        if texts and all(map(str.isdecimal, texts)):
            lengths = set(map(len, texts))
            is_padded = any(text[0] == "0" for text in texts)
            differ_by_padding = len({text.lstrip("0") for text in texts}) < len(texts)
            return differ_by_padding or (
                is_padded and len(lengths) == 1 and min(lengths) >= _MIN_PADDED_CODE_DIGITS
            )
        are_letters = all(len(unit) == 1 and unit.isalpha() for unit in self._units)
        if len(self._units) < 2:  # "32B" and "34B" may be followed by "36C"
            are_sizes = bool(self._units) and are_letters and all(map(str.isalnum, texts))
            return are_sizes and len(texts) <= _MAX_CATEGORY_LEVELS
        are_letter_codes = are_letters and not self._units <= set("kmbgt")
        return (
            are_letter_codes
            or len(self._units) > _MAX_UNIT_COUNT
            or len(texts) <= _MAX_CATEGORY_LEVELS
        )

    def _check_no_invalid_cells(self) -> None:
        """Raise if the column holds one kind of value but for a few cells."""
        is_present = np.array([cell is not None for cell in self._normalized])
        row_counts = np.bincount(self.distinct[1])[is_present]
        for kind, recognize in _RECOGNIZERS.items():
            is_valid = np.array([recognize(cell) for cell in self._present])
            valid_count, invalid_count = is_valid.sum(), (~is_valid).sum()
            # A word that recurs among a few numbers is a level, as in "1", "2", "more".
            if valid_count <= _MAX_CATEGORY_LEVELS and row_counts[~is_valid].min() > 1:
                continue
            is_majority = 2 * row_counts[is_valid].sum() > row_counts.sum()
            is_majority |= valid_count > 2 * invalid_count
            is_text = kind == "number" and len(self._units) > _MAX_UNIT_COUNT
            max_invalid_count = max(_MAX_INVALID_COUNT, _MAX_INVALID_RATIO * valid_count)
            if is_majority and invalid_count <= max_invalid_count and not is_text:
                with self._report_cell_errors(kind, is_training=True):
                    raise CellError(self._present[is_valid.argmin()], f"that is not a {kind}")

    def parse(self, kind: str, fitted_format: Any = None) -> tuple[Array, CellFormat]:
        """Return the rows as float64, with NaN where missing, and their format.

        Dates are in seconds since 1970, local time, and durations in seconds. `fitted_format` is
        the format that this method returned during `fit`.
        """
        with self._report_cell_errors(kind, is_training=fitted_format is None):
            if kind != self._dtype_kind:
                recognize = _is_labeled_number if kind == "number" else _RECOGNIZERS[kind]
                for cell in self._present:
                    if not recognize(cell):
                        raise CellError(cell, f"that is not a {kind}")
            if kind == "date":
                return self._parse_dates(fitted_format)
            if kind == self._dtype_kind == "duration":
                return dates.convert_to_seconds(self.values), DurationFormat()
            if kind == self._dtype_kind and not (fitted_format and fitted_format.unit):
                return self.values.astype(float, copy=False), NumberFormat()
            parse = numbers.parse_numbers if kind == "number" else durations.parse_durations
            values, cell_format = parse(self._present, fitted_format)
            return self._expand_to_rows(np.array(values)), cell_format

    def _parse_dates(self, fitted_format: DateFormat | None) -> tuple[Array, DateFormat]:
        order, zone_name = None, self.column.time_zone
        if self._dtype_kind != "date":
            times, order = dates.parse_dates(
                self._present, fitted_format.order if fitted_format else None
            )
            seconds, offsets = self._expand_to_rows(np.reshape(times, (-1, 2))).T
            zones = {getattr(getattr(cell, "tzinfo", None), "key", None) for cell in self._present}
            zone_name = zones.pop() if len(zones) == 1 else None
        elif zone_name:
            local_times = self.column.source.dt.replace_time_zone(None).to_numpy()
            seconds = dates.convert_to_seconds(local_times)
            offsets = np.round(seconds - dates.convert_to_seconds(self.values))
        else:
            seconds = dates.convert_to_seconds(self.values)
            offsets = np.full(len(seconds), np.nan)

        date_format = fitted_format or time_zones.infer_date_format(order, zone_name, offsets)
        is_mismatch, reason = time_zones.find_zone_mismatches(date_format, offsets)
        if (is_mismatch := is_mismatch & ~np.isnan(seconds)).any():
            raise CellError(self._normalized[self.distinct[1][is_mismatch.argmax()]], reason)
        if date_format.time_zone not in (None, zone_name):
            is_zoned = ~np.isnan(offsets)
            utc = (seconds - offsets)[is_zoned]
            seconds[is_zoned] = utc + time_zones.compute_utc_offsets(utc, date_format.time_zone)
        return seconds, date_format

    def _expand_to_rows(self, values: Array) -> Array:
        """Convert one value per cell of `_present` to one value per row."""
        table = np.full((len(self._normalized), *values.shape[1:]), np.nan)
        table[[cell is not None for cell in self._normalized]] = values
        return table[self.distinct[1]]

    @contextmanager
    def _report_cell_errors(self, kind: str, is_training: bool) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            index = self._normalized.index(error.cell)
            hint = f"Convert the column to {kind}s such as {_EXAMPLES[kind]}"
            if is_training and not self._is_target:
                hint += f", or if these are categories pass categorical=[{self.column.name!r}]"
            verb = "looks like" if is_training else "was trained on as"
            self.raise_for_cell(index, f"{verb} {kind}s", f"{error}. {hint}")

    def raise_for_cell(self, index: int, expectation: str, reason: str) -> NoReturn:
        """Raise a ValueError that names the first row with distinct cell number `index`."""
        row = np.argmax(self.distinct[1] == index)
        raise ValueError(
            f"column {self.column.name!r} {expectation}, but row {row} holds "
            f"{str(self.values[row])[:MAX_TEXT_LENGTH]!r}: {reason}"
        ) from None
