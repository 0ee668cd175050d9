"""Converting times to the time zone that the model was trained on."""

import datetime
import zoneinfo
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from polymlp.types import Array

_TRANSITION_SECONDS = 900  # UTC offsets change only at multiples of this.
_DAYLIGHT_SAVING_SECONDS = 3600


@dataclass(frozen=True)
class DateFormat:
    order: str | None = None
    """Of the day, month and year in numeric text, as in "DMY"; None if no cell showed it."""
    time_zone: str | None = None
    """The IANA zone of the training times, into which later times are converted."""
    utc_offsets: tuple[float, ...] = ()
    """In seconds, if the training times had offsets but no single zone. Times stay as written."""


def infer_date_format(order: str | None, zone_name: str | None, offsets: Array) -> DateFormat:
    """`offsets` has each time's UTC offset in seconds, or NaN if it is naive."""
    if zone_name:
        with suppress(KeyError, ValueError):  # A fixed offset has a name too.
            return DateFormat(order, zoneinfo.ZoneInfo(zone_name).key)
    distinct_offsets = tuple(np.unique(offsets[~np.isnan(offsets)]).tolist())
    if distinct_offsets == (0,):
        return DateFormat(order, "UTC")
    return DateFormat(order, None, distinct_offsets)


def find_zone_mismatches(date_format: DateFormat, offsets: Array) -> tuple[Array, str]:
    """Return a mask of the times that cannot be converted to the model's zone, and the reason."""
    is_naive = np.isnan(offsets)
    if date_format.time_zone:
        # Dropping a zone leaves either local time or UTC. Only for UTC are those the same.
        reason = f"it has no time zone, and training times were in {date_format.time_zone}"
        return is_naive & (date_format.time_zone != "UTC"), reason
    if not date_format.utc_offsets:
        return ~is_naive, "it has a time zone, and training times had none"
    distances = np.abs(offsets[:, None] - date_format.utc_offsets).min(axis=1)
    # An offset of 0 is more often a conversion to UTC than the other half of the year.
    tolerance = np.where(offsets == 0, 0, _DAYLIGHT_SAVING_SECONDS)
    hours = ", ".join(f"{offset / 3600:+g}" for offset in date_format.utc_offsets)
    return ~(distances <= tolerance), f"its time zone is not that of training (UTC {hours})"


def compute_utc_offsets(utc_seconds: Array, zone_name: str) -> Array:
    """Return that zone's offset, in seconds, at each of these finite times."""
    zone = zoneinfo.ZoneInfo(zone_name)
    periods, indices = np.unique(utc_seconds // _TRANSITION_SECONDS, return_inverse=True)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    period = datetime.timedelta(seconds=_TRANSITION_SECONDS)
    offsets = [(epoch + count * period).astimezone(zone).utcoffset() for count in periods.tolist()]
    return np.array(offsets, "m8[s]").astype(float)[indices]
