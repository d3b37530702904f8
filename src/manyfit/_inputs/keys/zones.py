"""Calendar days and months in a time zone, which the clock changes make longer or shorter."""

import datetime
from typing import Any

import numpy as np

from ..._engine.numbering import number_integers
from ..._engine.runner import Runner
from ..containers.frames import is_tabular, narwhals, wrap

_DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_KNOWN = -700_000 * _DAY, 2_900_000 * _DAY  # within the years 1 to 9999, which Python's dates cover


def zone_of(dates: Any) -> datetime.tzinfo | None:
    """That of a column's or a sequence's first date that has one."""
    dates = dates.to_native() if hasattr(dates, "to_native") else dates  # narwhals knows few zones
    if zone := getattr(getattr(dates, "dtype", None), "tz", None):  # pandas, of any zone library
        return zone
    if is_tabular(dates) and (column := wrap(dates, "on")).dtype != narwhals().Object:
        aware = getattr(column.dtype, "time_zone", None)
        dates = column.drop_nulls().head(1).to_list() if aware else []
    elif getattr(dates, "dtype", object) != np.dtype(object):
        return None
    return next((date.tzinfo for date in dates if getattr(date, "tzinfo", None)), None)


def _offsets(runner: Runner, seconds: np.ndarray, zone: datetime.tzinfo) -> np.ndarray:
    """The zone is asked twice for each day, and for each minute of a day on which they differ."""

    def ask(instants: np.ndarray, step: int, later: int = 0) -> np.ndarray:
        coded = number_integers(runner, instants // step)
        distinct = (instants[coded.rows] // step * step + later).clip(*_KNOWN).tolist()
        moments = ((_EPOCH + datetime.timedelta(seconds=s)).astimezone(zone) for s in distinct)
        return np.array([moment.utcoffset() for moment in moments], "m8[s]")[coded.codes]

    offsets = ask(seconds, _DAY)
    changing = offsets != ask(seconds, _DAY, _DAY)
    offsets[changing] = ask(seconds[changing], 60)
    return offsets.astype(np.int64)


def local_dates(runner: Runner, times: np.ndarray, zone: datetime.tzinfo | None) -> np.ndarray:
    """The day that the zone's calendar shows."""
    if zone is not None:
        seconds = times.astype("M8[s]")
        times = seconds + _offsets(runner, seconds.astype(np.int64), zone).astype("m8[s]")
    return times.astype("M8[D]")


def clock_changes(
    runner: Runner, seconds: np.ndarray, days: int | np.ndarray, zone: datetime.tzinfo
) -> np.ndarray:
    """By how many seconds the calendar days before each instant exceed as many times 24 hours.

    A time that the clock skipped is moved forward; of one that it showed twice, the nearer counts.
    """
    now = _offsets(runner, seconds, zone)
    then = seconds - days * _DAY
    guess = _offsets(runner, then, zone)
    return np.minimum(guess, _offsets(runner, then + now - guess, zone)) - now
