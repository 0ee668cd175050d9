"""Durations and times of day, in seconds."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymlp.estimators.tabular.parsing.cells import MAX_TEXT_LENGTH, match_text

SECONDS_PER_DAY = 86400
SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
_HOURS_PER_DAY = 24
_MAX_HOUR_RATIO = 4  # Between the hours of cells without and with seconds in one column.
CLOCK = (
    r"(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-6]\d(?:[.,]\d+)?))?"
    r"(?: ?(?P<meridiem>[ap])\.?m\b\.?)?"
)
_UNIT_SECONDS = {
    name: seconds
    for names, seconds in {
        "y yr yrs year years": SECONDS_PER_YEAR,
        "mo month months": SECONDS_PER_YEAR / 12,
        "w wk wks week weeks": 7 * SECONDS_PER_DAY,
        "d day days": SECONDS_PER_DAY,
        "h hr hrs hour hours": 3600,
        "m min mins minute minutes": 60,
        "s sec secs second seconds": 1,
        "ms": 1e-3,
        "us μs": 1e-6,
    }.items()
    for name in names.split()
}
_UNIT_NAMES = "|".join(sorted(_UNIT_SECONDS, key=len, reverse=True))
_TERM = re.compile(rf"(\d+(?:\.\d+)?) ?({_UNIT_NAMES})")
_DURATION = re.compile(rf"(?P<sign>-)?(?P<terms>(?:{_TERM.pattern},? ?)*)(?:\+?{CLOCK})?")
_ISO_DURATION = re.compile(r"(-?)p(?=t?\d)([\d.ymwd]*)(?:t([\d.hms]+))?")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^(\d\d?) ?([ap]\.?m\.?)$": r"\1:00\2",
        r"^(\d\d?):(\d\d\.\d+)$": r"\1m \2s",
        r"^(\d+)h(\d\d)$": r"\1h \2m",
        r"^(\d+)\.(\d\d:\d\d:)": r"\1d \2",  # .NET's days
        r"(y[a-z]*,? ?\d+ ?)m\b": r"\1mo",
        r" and ": " ",
    }.items()
]


@dataclass(frozen=True)
class DurationFormat:
    has_optional_hours: bool = False
    """Whether "12:34" is minutes and seconds, as beside "1:02:03" and "59:30"."""


def _match_duration(text: str) -> re.Match[str] | None:
    if iso := match_text(_ISO_DURATION, text):
        text = iso[1] + iso[2].replace("m", "mo") + (iso[3] or "")
    elif text[:1].isdecimal() and len(text) <= MAX_TEXT_LENGTH:
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
    return match_text(_DURATION, text)


def is_duration(cell: Any) -> bool:
    if isinstance(cell, str):
        return _match_duration(cell) is not None
    return isinstance(cell, datetime.timedelta | datetime.time | np.timedelta64)


def compute_clock_seconds(clock: re.Match[str]) -> float:
    """Return the seconds in a match of `CLOCK`."""
    hours = int(clock["hours"])
    if clock["meridiem"]:
        hours = hours % 12 + 12 * (clock["meridiem"] == "p")
    seconds = float((clock["seconds"] or "0").replace(",", "."))
    return 3600 * hours + 60 * int(clock["minutes"]) + seconds


def parse_durations(
    cells: list[Any], fitted_format: DurationFormat | None
) -> tuple[list[float], DurationFormat]:
    """Return the seconds in each of `cells`, and their format. `fit` passes no `fitted_format`."""
    matches = [_match_duration(cell) if isinstance(cell, str) else None for cell in cells]
    clocks = [match for match in matches if match and match["hours"] and not match["meridiem"]]
    two_field_hours = [int(clock["hours"]) for clock in clocks if not clock["seconds"]]
    three_field_hours = [int(clock["hours"]) for clock in clocks if clock["seconds"]]
    # The first number of "59:30" is not an hour, nor is that of "18:35" beside "1:02:03".
    max_hour = min(_HOURS_PER_DAY, _MAX_HOUR_RATIO * (max(three_field_hours, default=0) + 1))
    has_optional_hours = (
        bool(two_field_hours and three_field_hours) and max(two_field_hours) > max_hour
    )
    duration_format = fitted_format or DurationFormat(has_optional_hours)
    values = [
        _compute_text_seconds(match, duration_format) if match else _compute_object_seconds(cell)
        for cell, match in zip(cells, matches)
    ]
    return values, duration_format


def _compute_text_seconds(match: re.Match[str], duration_format: DurationFormat) -> float:
    terms = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _TERM.findall(match["terms"]))
    clock = compute_clock_seconds(match) if match["hours"] else 0.0
    if duration_format.has_optional_hours and not (match["seconds"] or match["meridiem"]):
        clock /= 60
    sign = -1 if match["sign"] else 1
    # In Python's and pandas' "-1 day, 23:00:00", the sign belongs to the days alone.
    return sign * terms + clock if terms else sign * clock


def _compute_object_seconds(cell: Any) -> float:
    if isinstance(cell, datetime.time):
        return 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
    return float(np.timedelta64(cell) / np.timedelta64(1, "s"))
