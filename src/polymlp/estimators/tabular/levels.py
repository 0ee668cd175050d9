"""The identity of a category across spellings and types.

A cell has three keys, from the strictest to the loosest:

text       as written, without surrounding whitespace
spelling   without letter case, Unicode form or spacing
value      also without leading zeros or digits beyond float32, which a file may not keep;
           missing markers are ""
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import fdtrc

from polymlp.data.labels import is_missing_value
from polymlp.data.tables import fold_text
from polymlp.estimators.tabular.parsing import dates, durations, numbers
from polymlp.estimators.tabular.parsing.cells import CellError, match_text, normalize_cell
from polymlp.estimators.tabular.type_inference import ColumnParser
from polymlp.types import Array

_SIGNIFICANCE = 0.01  # Of the test that spellings have different targets.
_MAX_ABBREVIATION_LENGTH = 2  # Characters.
_MAX_REPORTED_SPELLINGS = 5
_INTEGER = re.compile(r"([+-]?\d+)(\.0*)?", re.ASCII)


def get_level_text(cell: Any) -> str:
    """Return the "text" key of `cell`."""
    if isinstance(cell, str):
        return cell.strip()
    if is_missing_value(cell):
        return ""
    if (seconds := _try_as_seconds(normalize_cell(cell))) is not None:
        cell = seconds
    is_integral_float = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if is_integral_float or isinstance(cell, bool | np.bool_) else cell)


def _try_as_seconds(cell: Any) -> float | None:
    """Return a date (in UTC, if zoned) or a duration, if it is unambiguous without its column."""
    if dates.is_date(cell):
        try:
            (time,), _ = dates.parse_dates([cell], None)
        except CellError:
            return None
        return time.seconds - float(np.nan_to_num(time.utc_offset))
    if durations.is_duration(cell) and (not isinstance(cell, str) or ":" in cell):
        return durations.parse_durations([cell], None)[0][0]
    return None


def get_spelling_key(text: str) -> str:
    """Return the "spelling" key for a "text" key."""
    key = fold_text(text)
    if integer := match_text(_INTEGER, key):
        return integer[1]
    return {"true": "1", "false": "0"}.get(key, key)


@lru_cache(maxsize=256)  # A new level needs its key twice, and often recurs.
def get_value_key(spelling_key: str) -> str | int | float:
    """Return a number for a number, date or duration, and otherwise `spelling_key`."""
    if match_text(_INTEGER, spelling_key):
        return int(spelling_key)
    if normalize_cell(spelling_key) is None:
        return ""
    value = _try_as_seconds(spelling_key)
    number = numbers.split_number(spelling_key)
    # "1,000" is left as text, because its comma is ambiguous.
    if number and not number.unit and ("," not in number.digits or len(number.decimal_marks) == 1):
        value = None if number.bound else number.compute_value(number.decimal_marks[0])
    if value is None:
        return spelling_key
    return value if value.is_integer() else float(np.float32(value))


def learn_levels(parser: ColumnParser, rows: Array | slice, targets: Array) -> tuple[Array, Array]:
    """Return the levels in these `rows`, as text, and each row's index among them.

    Spellings of one level are merged, unless `targets` shows that the difference has a meaning.
    """
    cells, codes = parser.distinct
    cell_indices, codes = np.unique(codes[rows], return_inverse=True)
    texts = [get_level_text(cells[index]) for index in cell_indices.tolist()]
    keyed_texts, text_indices = _factorize([(get_spelling_key(text), text) for text in texts])
    keys, key_indices = _factorize([key for key, _ in keyed_texts])
    levels, codes = np.array([text for _, text in keyed_texts], object), text_indices[codes]
    if len(keys) < len(levels) and not _do_spellings_differ(codes, key_indices, targets):
        return levels[np.unique(key_indices, return_index=True)[1]], key_indices[codes]
    return levels, codes


def _factorize[T: (str, tuple[str, str])](items: list[T]) -> tuple[list[T], Array]:
    indices = {item: index for index, item in enumerate(sorted(set(items)))}
    return list(indices), np.array([indices[item] for item in items], np.int32)


def _do_spellings_differ(codes: Array, key_indices: Array, targets: Array) -> bool:
    """Run an F test of the spellings within each key, on each column of `targets`."""

    def compute_residual_sum(labels: Array, y: Array) -> float:
        means = np.bincount(labels, y) / np.bincount(labels)
        return float(np.square(y - means[labels]).sum())

    between_dof = len(key_indices) - key_indices.max() - 1
    within_dof = max(len(codes) - len(key_indices), 1)
    for y in targets.T:
        within = compute_residual_sum(codes, y) + 1e-12
        between = max(compute_residual_sum(key_indices[codes], y) - within, 0)
        ratio = (between / between_dof) / (within / within_dof)
        if fdtrc(between_dof, within_dof, ratio) < _SIGNIFICANCE / targets.shape[1]:
            return True
    return False


class LevelIndex:
    """Finds the training level of a cell, by the strictest key that has one."""

    def __init__(self, levels: Iterable[str]) -> None:
        self._levels = list(levels)
        self._by_text = {text: index for index, text in enumerate(self._levels)}
        self._by_spelling, self._by_value = defaultdict(list), defaultdict(list)
        for index, text in enumerate(self._levels):
            spelling_key = get_spelling_key(text)
            self._by_spelling[spelling_key].append(index)
            self._by_value[get_value_key(spelling_key)].append(index)
        self._types = {_get_type(key) for key in self._by_value if key != ""}

    def try_find_exact_codes(self, cells: list[Any]) -> Array | None:
        """Return the result of `find_codes` if every cell is the text of a level, or else None."""
        try:
            return np.fromiter(map(self._by_text.__getitem__, cells), np.int32, len(cells))
        except KeyError, TypeError:
            return None

    def find_codes(self, parser: ColumnParser) -> Array:
        """Return each row's index among the levels, or their count if its level is new."""
        cells, codes = parser.distinct
        indices = []
        for cell_index, cell in enumerate(cells):
            candidates = self.find_candidates(cell)
            if len(candidates) > 1:
                spellings = [self._levels[index] for index in candidates[:_MAX_REPORTED_SPELLINGS]]
                reason = f"it could be any of {spellings}. Read the column as text, unchanged"
                parser.raise_for_cell(cell_index, "was trained on as categories", reason)
            indices.append(candidates[0] if candidates else len(self._levels))
        if len(self._levels) in indices:
            self._check_type(parser, indices)
        return np.array(indices, np.int32)[codes]

    def find_candidates(self, cell: Any) -> list[int]:
        """Return the indices of the levels that `cell` could be. A new level has none."""
        text = get_level_text(cell)
        if not isinstance(cell, str) and match_text(_INTEGER, text):  # It may have lost its zeros.
            padded = self._by_value.get(int(text), [])
            if any(self._levels[index].removeprefix(text)[:1] == "0" for index in padded):
                return padded
        if text in self._by_text:
            return [self._by_text[text]]
        key = get_spelling_key(text)
        if key not in self._by_spelling and (value_key := get_value_key(key)) != "":
            return self._by_value.get(value_key, [])
        # A new missing marker is the empty level, if there is one.
        return self._by_spelling.get(key) or self._by_spelling.get("") or self._by_value.get("", [])

    def _check_type(self, parser: ColumnParser, level_indices: list[int]) -> None:
        """Raise if the column has words instead of the trained codes, or the reverse."""
        types = {}
        for index, (cell, level_index) in enumerate(zip(parser.distinct[0], level_indices)):
            if (key := get_value_key(get_spelling_key(get_level_text(cell)))) == "":
                continue
            if level_index < len(self._levels) or _get_type(key) in self._types:
                return
            types[index] = _get_type(key)
        # One new word among abbreviations may be a new level; "male" and "female" are not.
        is_text = "numbers" not in {*types.values(), *self._types}
        max_new_cell_count = 1 if is_text else 0
        if self._types and len(types) > max_new_cell_count:
            example = max(self._levels)
            expectation = (
                f"was trained on as {' and '.join(sorted(self._types))} such as {example!r}"
            )
            parser.raise_for_cell(min(types), expectation, "convert it as it was for training")


def _get_type(value_key: str | float) -> str:
    if not isinstance(value_key, str):
        return "numbers"
    return "abbreviations" if len(value_key) <= _MAX_ABBREVIATION_LENGTH else "text"
