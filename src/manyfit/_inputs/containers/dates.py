"""Dates and durations however they are held, as counts of a unit of time since 1970."""

import datetime
import sys
from fractions import Fraction
from typing import Any

import numpy as np

from ..._engine.data import Block

_DAY = 86400
_SECONDS = {"W": 7 * _DAY, "D": _DAY, "h": 3600, "m": 60, "s": 1} | {
    unit: Fraction(1, 1000 ** (k + 1))
    for k, unit in enumerate(["ms", "us", "ns", "ps", "fs", "as"])
}
_PER_YEAR = {"Y": 1, "M": 12}
_GREGORIAN_YEAR = Fraction("365.2425")  # in days, as NumPy counts it
_MODEL_YEARS: dict[str, Any] = {
    "360_day": 360,
    "noleap": 365,
    "all_leap": 366,
    "julian": Fraction("365.25"),
}
# How DuckDB and PostgreSQL store the dates "infinity" and "-infinity": as days, and in finer units.
_ENDLESS_DAYS = np.iinfo(np.int32).max
_ENDLESS_TICKS = np.iinfo(np.int64).max
_DATES_AS_FLOATS = np.dtype(np.float64, metadata={"dates": True})
_SECONDS_A_DAY = 86_400
_FARTHEST_SECOND = 1e15


def check_time_unit(time_unit: Any) -> None:
    if time_unit not in (units := [*_PER_YEAR, *_SECONDS]):
        raise ValueError(f"time_unit is {time_unit!r}; pass one of {', '.join(units)}.")


def units_in_a_day(time_unit: str) -> float:
    if time_unit in _PER_YEAR:
        return float(_PER_YEAR[time_unit] / _GREGORIAN_YEAR)
    return float(_DAY / _SECONDS[time_unit])


def plain_time(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # pandas' scalars, which hold nanoseconds
        return value.to_numpy()
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    is_span = isinstance(value, datetime.timedelta | np.timedelta64)
    return np.timedelta64(value) if is_span else np.datetime64(value)


def is_cftime(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cftime"), "datetime", ()))


def _is_period(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), "Period", ()))


def calendar_dates(objects: np.ndarray, null: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """Periods as their starts, and cftime dates by the time since their own calendar's 1970.

    Also returns the days of that calendar's year. Other objects stay as they are.
    """
    present = np.ones(objects.shape, bool) if null is None else ~null
    cells = objects[present].tolist()
    year = _GREGORIAN_YEAR
    if cells and all(map(_is_period, cells)):
        known = sys.modules["pandas"].PeriodIndex(cells).to_timestamp().to_numpy()
    elif cells and all(map(is_cftime, cells)):
        first = cells[0]
        epoch = sys.modules["cftime"].datetime(
            1970, 1, 1, calendar=first.calendar, has_year_zero=first.has_year_zero
        )
        known = np.array([cell - epoch for cell in cells], "m8[us]") + np.datetime64("1970")
        year = Fraction(_MODEL_YEARS.get(first.calendar, year))
    else:
        return objects, year
    dates = np.zeros(objects.shape, known.dtype)
    dates[present] = known
    return dates, year


def holds_dates(block: Block) -> bool:
    dtype = block.values.dtype
    return dtype.kind == "M" or dtype.metadata == _DATES_AS_FLOATS.metadata


def _with_infinities(block: Block, unit: str) -> Block:
    """NumPy has no infinite date, so dates among which there is one become floats."""
    if block.values.dtype.kind != "M" or not block.values.dtype.isnative:
        return block
    ticks = block.values.view(np.int64)
    endless = _ENDLESS_DAYS if unit == "D" else _ENDLESS_TICKS
    if ticks.view(np.uint64).max(initial=0) < endless:  # one pass clears dates since 1970
        return block
    if -endless < ticks.min(initial=0) and ticks.max(initial=0) < endless:
        return block
    infinite = (np.abs(ticks) == endless) & ~block.missing()
    if not infinite.any():
        return block
    floats = np.where(infinite, np.copysign(np.inf, ticks), block.floats())
    return Block(floats.view(_DATES_AS_FLOATS))


def time_block(
    times: np.ndarray, mask: np.ndarray | None, name: str, time_unit: str, year: Any = None
) -> Block:
    """A year has its calendar's mean length, and a month is a twelfth of it."""
    unit, count = np.datetime_data(times.dtype)
    if unit not in _SECONDS:  # months and years have no fixed length
        times = times.astype(f"{times.dtype.kind}8[s]")
        unit = "s"
        count = 1
    seconds = _SECONDS.get(time_unit) or (year or _GREGORIAN_YEAR) * _DAY / _PER_YEAR[time_unit]
    ratio = Fraction(count * _SECONDS[unit]) / seconds
    if max(ratio.numerator, ratio.denominator) >= 1 << 63:
        raise ValueError(f"{name} is stored in {unit!r}, too far from time_unit={time_unit!r}.")
    return _with_infinities(Block(times, mask, (ratio.numerator, ratio.denominator)), unit)


def as_dates(counts: np.ndarray, time_unit: str) -> np.ndarray:
    """From what a date regressor counts, to the second."""
    seconds = counts * _SECONDS_A_DAY / units_in_a_day(time_unit)
    return np.where(np.abs(seconds) < _FARTHEST_SECOND, seconds.round(), np.nan).astype("M8[s]")
