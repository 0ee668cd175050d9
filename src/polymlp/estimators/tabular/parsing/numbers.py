"""Numbers, with any one unit or currency and any one style of separators."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from polymlp.estimators.tabular.parsing.cells import CellError, match_text

_MIN_EVIDENCE_COUNT = 10  # Distinct cells like "1,234" that rule out chance.
_BOUND_OFFSET = 1e-9  # Relative. It ranks "<5" and "5+" on either side of 5.
_MAX_CURRENCY_SYMBOL_LENGTH = 4  # Characters.
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_NUMBER = re.compile(
    r"(?P<prefix>\D*?)(?P<digits>(?:(?<![a-z])[.,])?\d(?:[\d.,'’ ]*\d)?\.?)(?P<exponent>e[+-]?\d+)?"
    r"(?:(?:st|nd|rd|th)\b|[.,/]-)?(?P<plus> ?\+| or more)?"
    r" ?(?P<suffix>(?:[^\W\d_]|[^\w\s:.,+-]).{0,15}?)??"
    r"(?P<closing>[-)'\" ]*)"
)
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<group>[{group}'’ ])(\d{{2,3}}(?P=group))*\d{{3}})(\{mark}\d*)?"
    )
    for mark, group in (".,", ",.")
}
_MINUS_SIGNS = str.maketrans("−–", "--")
_ACCOUNTING_ZERO = re.compile(r"^(?=..)([$€£] ?)?-( ?[$€£])?$")
_LABEL = re.compile(r"[^\W\d]{1,8}[./]? ")
_PREFIX_PUNCTUATION = "-+(<>≤≥=~≈'\" "
_CURRENCY = re.compile(
    r"aed|ars|aud|bdt|bgn|brl|cad|chf|clp|cny|cop|czk|dkk|egp|eur|gbp|ghs|hkd|huf|idr|ils|inr|isk"
    r"|jpy|kes|krw|kwd|kzt|lkr|mad|mxn|myr|ngn|nok|nzd|pen|php|pkr|pln|qar|rmb|ron|rub|sar|sek|sgd"
    r"|thb|try|twd|uah|usd|vnd|zar|btc|(kr|rs|rp|rm|fr|zł|kč)\.?"
)
# A bare number beside these could be on either scale.
_MULTIPLIER = re.compile(
    r"[%‰]|\b([kmb]|mn|bn|mio|mrd|tsd|thousand|million|billion|lakh|lac|crore|cr)(?![\w/])"
)


@dataclass(frozen=True)
class NumberFormat:
    unit: str = ""
    decimal_mark: str | None = None
    """None if no cell showed it."""


class NumberText(NamedTuple):
    """A number as it was written."""

    digits: str
    exponent: str
    sign: int
    bound: int
    """−1 for "<5", 1 for "5+", else 0."""
    unit: str
    decimal_marks: str
    """The decimal marks under which `digits` is well formed."""
    has_label: bool
    """Whether an unknown word comes first, as in "Ksh 250" and in "Flight 250"."""

    def compute_value(self, decimal_mark: str) -> float:
        integer_part, _, fraction = self.digits.partition(decimal_mark)
        integer_part = "".join(filter(str.isdecimal, integer_part))
        value = self.sign * float(f"{integer_part}.{fraction}{self.exponent}")
        return value + self.bound * _BOUND_OFFSET * max(abs(value), 1) if self.bound else value


def split_number(text: str) -> NumberText | None:
    """Return the parts of the number in `text`, or None if it is not a number."""
    text = _ACCOUNTING_ZERO.sub(r"\g<1>0\2", text.translate(_MINUS_SIGNS))
    if not (match := match_text(_NUMBER, text)):
        return None
    prefix, digits, closing = match["prefix"], match["digits"], match["closing"]
    marks = "".join(mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(digits))
    currency = prefix.strip(_PREFIX_PUNCTUATION)
    # "EUR-12" is an identifier, but "€-12" and "EUR-1.50" are negative.
    is_identifier = f"{currency}-" in prefix and digits.isdecimal()
    is_currency_code = _CURRENCY.fullmatch(currency) and not is_identifier
    has_label = bool(currency) and not (is_currency_code or _is_currency_symbol(currency))
    if not marks or (has_label and not _LABEL.fullmatch(prefix.rstrip("-"))):
        return None
    is_negative = "-" in closing or any(character in prefix for character in "-(")
    bound = -1 if "<" in prefix else 1 if ">" in prefix or match["plus"] else 0
    suffix = match["suffix"] or ""
    singular = suffix.removesuffix("s") if len(suffix) > 2 else suffix
    unit = f"{currency} {singular}".strip()
    sign = -1 if is_negative else 1
    return NumberText(digits, match["exponent"] or "", sign, bound, unit, marks, has_label)


def _is_currency_symbol(text: str) -> bool:
    """Return whether `text` is like "€" or "us$"."""
    return len(text) <= _MAX_CURRENCY_SYMBOL_LENGTH and unicodedata.category(text[-1]) == "Sc"


def _is_currency(unit: str) -> bool:
    return bool(unit) and bool(_CURRENCY.fullmatch(unit) or _is_currency_symbol(unit))


def is_number(cell: Any, allows_label: bool = False) -> bool:
    if isinstance(cell, str):
        parts = split_number(cell)
        if parts is None:
            return cell in _WORDS
        return allows_label or not parts.has_label
    return isinstance(cell, Real | Decimal | np.bool_) and not isinstance(cell, np.timedelta64)


def parse_numbers(
    cells: list[Any], fitted_format: NumberFormat | None
) -> tuple[list[float], NumberFormat]:
    """Return the value of each of `cells`, and their format. `fit` passes no `fitted_format`."""
    texts = {
        cell: parts for cell in cells if isinstance(cell, str) and (parts := split_number(cell))
    }
    if fitted_format:
        unit = fitted_format.unit
    else:
        unit_counts = Counter(parts.unit for parts in texts.values() if parts.unit)
        unit = max(unit_counts, key=unit_counts.__getitem__, default="")
    decimal_mark = _infer_decimal_mark(texts, fitted_format.decimal_mark if fitted_format else None)

    values = []
    for cell in cells:
        parts = texts.get(cell)
        value = parts.compute_value(decimal_mark or ".") if parts else float(_WORDS.get(cell, cell))
        cell_unit = parts.unit if parts else ""
        may_omit_unit = value == 0 or not _MULTIPLIER.search(unit)
        if cell_unit != unit and (cell_unit or not may_omit_unit):
            raise CellError(cell, f"its unit is {cell_unit!r}, where {unit!r} is expected")
        values.append(value)
    return values, NumberFormat(unit, decimal_mark)


def _infer_decimal_mark(texts: dict[str, NumberText], trained_mark: str | None) -> str | None:
    marks = {trained_mark} if trained_mark else {".", ","}
    for cell, parts in texts.items():
        marks.intersection_update(parts.decimal_marks)
        if not marks:
            raise CellError(cell, "the column has another decimal mark")
    if len(marks) == 1:
        return marks.pop()

    # Every separator has three digits after it. Decimals that are written to a fixed length leave
    # no bare integers, and those that are not vary in length.
    with_comma = [cell for cell, parts in texts.items() if "," in parts.digits]
    with_point = [cell for cell, parts in texts.items() if "." in parts.digits]
    if with_comma and (with_point or len(with_comma) < _MIN_EVIDENCE_COUNT):
        raise CellError(with_comma[0], "its comma could be a decimal mark or a thousands separator")
    has_hundreds = any(len(parts.digits) == 3 for parts in texts.values())
    # Only small prices, such as of fuel, have three decimals.
    prices = [parts for parts in texts.values() if _is_currency(parts.unit)]
    has_large_prices = any(len(price.digits) > len("1.234") for price in prices)
    if len(with_point) >= _MIN_EVIDENCE_COUNT and (has_hundreds or has_large_prices):
        return ","
    return "." if with_comma or with_point else None
