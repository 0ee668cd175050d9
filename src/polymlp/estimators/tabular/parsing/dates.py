"""Dates, as seconds since 1970 in their local time, with their UTC offsets."""

import datetime
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser

from polymlp.estimators.tabular.parsing.cells import MAX_TEXT_LENGTH, CellError
from polymlp.estimators.tabular.parsing.durations import (
    CLOCK,
    SECONDS_PER_DAY,
    compute_clock_seconds,
)

_EPOCH = datetime.datetime(1970, 1, 1)
_FIRST_SHORT_YEAR = 1940
_MAX_SHORT_YEAR_SPAN = 85  # Years. A wider span probably wraps around the century.
_MIN_DATE_LENGTH = 5  # Characters.
_MONTH_COUNT = 12
_ZONE_HOURS: dict[str, float] = {"z": 0, "utc": 0, "gmt": 0}
_ZONE_HOURS |= {"bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
_ZONE_HOURS |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8}
_ZONE_HOURS |= {"pdt": -7, "ist": 5.5, "sgt": 8, "hkt": 8, "jst": 9, "aest": 10, "aedt": 11}


class _ParserInfo(parser.parserinfo):  # type: ignore[misc]
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Use a fixed century, whereas dateutil's depends on the current date."""
        is_short = year < 100 and not century_specified
        return _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100 if is_short else year


_PARSER_INFO = _ParserInfo()
_MONTH = "(?:{})".format("|".join(n.lower() for names in _PARSER_INFO.MONTHS for n in names))
_DAY, _GAP = r"\d\d?(?:st|nd|rd|th)?", "[-/., ]{0,2}"
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?:"
    r"(?P<numeric>\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d|(?:\d\d?[-/.] ?){2}\d{4})"
    r"|[12]\d{3}(?:[-/.]\d\d?){2}|[12]\d{3}[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/][12]\d{3}"
    rf"|(?:{_DAY}{_GAP}(?:of )?{_MONTH}|{_MONTH}{_GAP}{_DAY}\b){_GAP}(?:\d\d){{1,2}}"
    rf"|{_MONTH}{_GAP}\d{{4}}|\d{{4}}{_GAP}{_MONTH}(?:{_GAP}{_DAY})?|\d{{4}}-\d\d-\d\d)"
)
_TIME = re.compile(
    rf"(?:,? (?:at )?|t|(?<=\d{{4}}):)(?=\d\d?:){CLOCK}"
    rf"(?: ?(?P<zone>{'|'.join(_ZONE_HOURS)})\b)?"
    r"(?: ?(?P<offset>[+-]\d\d?)(?::?(?P<offset_minutes>\d\d))?\b)?"
    r"(?: [a-z]{1,4}t\b| \(.*\)| ?\[?[a-z]+/[a-z_/-]+\]?)?"  # other names give no offset
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^(\d{4})(?:[年:]|\. )(\d\d?)(?:[月:]|\. )(\d\d?)[日.]?": r"\1-\2-\3",
        r"^(\d\d?:\d\d\S*(?: [ap]m)?),? (.*\d{4})$": r"\2 \1",  # the time first
        r"^([-\d]{10})[_ t](\d\d)-(\d\d)-(\d\d)$": r"\1 \2:\3:\4",
        r"(\d{4}) (\d\d)\.(\d\d)$": r"\1 \2:\3",
        r"(?<=\d\d),? (\d\d?) ?([ap]m)$": r" \1:00\2",
        r" - (?=\d\d?:)": " ",
        rf"^({_MONTH})[-'](\d\d)$": r"1-\1-\2",
        r"^q([1-4])[- ](\d{4})$": r"\2q\1",
    }.items()
]
_QUARTER = re.compile(r"^(\d{4})[- ]?q([1-4])$")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([t ]\d.*)?|\d{8}[t ]\d{4}.*|\d{4}-w\d\d(-\d)?")


class LocalTime(NamedTuple):
    seconds: float
    utc_offset: float
    """In seconds; NaN if the time is naive."""


def _parse_iso(text: str) -> datetime.datetime | None:
    if _ISO.fullmatch(text):
        with suppress(ValueError):
            return datetime.datetime.fromisoformat(text.upper())
    return None


def _split_date(text: str) -> tuple[re.Match[str] | None, re.Match[str] | None]:
    """Return the matches of `_DATE` and `_TIME`. The time may come before the year."""
    if not _MIN_DATE_LENGTH <= len(text) <= MAX_TEXT_LENGTH:
        return None, None
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _QUARTER.sub(lambda match: f"{match[1]}-{3 * int(match[2]) - 2:02}", text)
    time = _TIME.search(text)
    date_text = text[: time.start()] + text[time.end() :] if time else text
    return _DATE.fullmatch(date_text), time


def is_date(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_parse_iso(cell) or _split_date(cell)[0])
    return isinstance(cell, datetime.date | np.datetime64)


def parse_dates(cells: list[Any], trained_order: str | None) -> tuple[list[LocalTime], str | None]:
    """Return the time in each of `cells`, and the order of the fields in dates like 01/02/2024."""
    objects = [(_parse_iso(cell) or cell) if isinstance(cell, str) else cell for cell in cells]
    matches = {cell: _split_date(cell) for cell in objects if isinstance(cell, str)}
    # Many times share a date, and dateutil takes about 50 µs for each.
    numeric_texts, days = {}, {}
    for cell, (date, _) in matches.items():
        assert date
        if date["numeric"]:
            numeric_texts[date[0]] = cell, date["numeric"]
        elif date[0] not in days:
            days[date[0]] = _parse_date_text(cell, date[0])
    order, numeric_days = _infer_order(list(numeric_texts.values()), trained_order)
    days |= dict(zip(numeric_texts, numeric_days))
    _check_century(days, {date[0]: cell for cell, (date, _) in matches.items() if date})

    times = []
    for value in objects:
        date, time = matches[value] if isinstance(value, str) else (None, None)
        times.append(_combine(days[date[0]], time) if date else _convert_object(value))
    return times, order


def _parse_date_text(cell: str, text: str) -> datetime.date:
    try:
        return parser.parse(text, _PARSER_INFO, default=_EPOCH).date()
    except ValueError as error:
        raise CellError(cell, f"that is not a valid date ({error})") from None


def _infer_order(
    dates: list[tuple[str, str]], trained_order: str | None
) -> tuple[str | None, list[datetime.date]]:
    """From (cell, date text) pairs, return the only order that fits them all, and the dates."""
    if not dates:
        return None, []
    orders = [trained_order] if trained_order else ["DMY", "MDY", "YMD"]
    candidates: dict[str, list[datetime.date]] = {order: [] for order in orders}
    for cell, text in dates:
        for order in list(candidates):
            try:
                candidates[order].append(_build_date(text, order))
            except ValueError:
                del candidates[order]
        if not candidates:
            raise CellError(cell, "no order of day, month and year fits it and the column")

    # A two-digit year can pass for a day, but takes fewer values.
    day_counts = {order: len({date.day for date in days}) for order, days in candidates.items()}
    if (max_day_count := max(day_counts.values())) > _MONTH_COUNT:
        candidates = {
            order: candidates[order]
            for order in candidates
            if 2 * day_counts[order] > max_day_count
        }
    (order, days), *others = candidates.items()
    for other_order, other_days in others:
        for (cell, _), day, other_day in zip(dates, days, other_days):
            if day != other_day:
                raise CellError(cell, f"its order is ambiguous: {order} or {other_order}")
    return None if others else order, days


def _build_date(text: str, order: str) -> datetime.date:
    fields = dict(zip(order, map(int, re.findall(r"\d+", text))))
    return datetime.date(_PARSER_INFO.convertyear(fields["Y"]), fields["M"], fields["D"])


def _check_century(days: dict[str, datetime.date], cells: dict[str, str]) -> None:
    years = {text: day.year for text, day in days.items() if str(day.year) not in text}
    if years and max(years.values()) - min(years.values()) > _MAX_SHORT_YEAR_SPAN:
        latest = max(years, key=years.__getitem__)
        raise CellError(cells[latest], "the century of its two-digit year is ambiguous")


def _combine(day: datetime.date, time: re.Match[str] | None) -> LocalTime:
    midnight = (day - _EPOCH.date()).days * SECONDS_PER_DAY
    if time is None:
        return LocalTime(midnight, math.nan)
    offset = 3600 * _ZONE_HOURS.get(time["zone"], math.nan)
    if time["offset"]:
        magnitude = 3600 * abs(int(time["offset"])) + 60 * int(time["offset_minutes"] or 0)
        offset = math.copysign(magnitude, float(time["offset"]))
    return LocalTime(midnight + compute_clock_seconds(time), offset)


def _convert_object(cell: Any) -> LocalTime:
    if isinstance(cell, np.datetime64):
        return LocalTime(float(convert_to_seconds(cell)), math.nan)
    if not isinstance(cell, datetime.datetime):
        return _combine(cell, None)
    seconds = (cell.replace(tzinfo=None) - _EPOCH).total_seconds()
    offset = cell.utcoffset()
    return LocalTime(seconds, math.nan if offset is None else offset.total_seconds())


def convert_to_seconds(values: Any) -> Any:
    """Return NumPy datetimes (since 1970) or timedeltas as float seconds."""
    durations = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
    return durations / np.timedelta64(1, "s")
