"""The calendar fields of a time, by arithmetic that can be traced."""

import numpy as np

from polymlp.estimators.tabular.parsing.durations import SECONDS_PER_DAY
from polymlp.types import Array, Namespace

DATE_PART_COUNT = 4
_DAYS_PER_CYCLE, _MONTHS_PER_CYCLE = 146_097, 4800  # The calendar repeats after 400 years.
_MONTH_STARTS = np.arange(_MONTHS_PER_CYCLE).astype("M8[M]").astype("M8[D]").astype(float)
_MONTH_INDICES = np.arange(_MONTHS_PER_CYCLE) % 12.0
_FIRST_WEEKDAY = 3  # Day 0 was a Thursday.


def compute_date_parts(xp: Namespace, seconds: Array) -> list[Array]:
    """Return the month, the day and the weekday, each from 0, and the time of day in seconds.

    `seconds` counts from 1970. Where it is NaN, so are the results.
    """
    days, time_of_day = _divide_with_remainder(xp, seconds, SECONDS_PER_DAY)
    _, weekday = _divide_with_remainder(xp, days + _FIRST_WEEKDAY, 7)
    _, day_of_cycle = _divide_with_remainder(xp, days, _DAYS_PER_CYCLE)
    month_of_cycle = xp.searchsorted(_MONTH_STARTS, day_of_cycle, side="right") - 1
    day = day_of_cycle - xp.take(_MONTH_STARTS, month_of_cycle)
    month = xp.where(xp.isnan(day), day, xp.take(_MONTH_INDICES, month_of_cycle))
    return [month, day, weekday, time_of_day]


def _divide_with_remainder(xp: Namespace, x: Array, divisor: float) -> tuple[Array, Array]:
    quotient = xp.floor(x / divisor)
    return quotient, x - quotient * divisor
