"""The rows' times: where they come from, and how a fit keeps a few of them exactly."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ..._extras import require
from ..._inputs.containers.dates import calendar_dates, is_cftime
from ..._inputs.containers.frames import library_of
from ..._inputs.containers.source import Source
from ..._inputs.keys.by import read_column
from ..._inputs.keys.groups import key_array
from ..._inputs.sample import Sample
from ..series.own_times import own_times, time_column
from ..series.zones import name_of_zone, zone_of_times

# In a fit's memory. The dtype is forgotten if fits with different units are joined.
OWN_DATES = "own_dates"  # the times were found by `own_dates`
TIME_KIND = "time_kind"  # "M" for dates and "m" for durations
TIME_DTYPE = "time_dtype"
HAS_ZONE = "has_zone"
ZONE = "zone"  # its name, which is forgotten likewise
CALENDAR = (
    "calendar"  # that of cftime dates: its name, whether it has a year 0, and its year's days
)
_LOW_BITS = 32
Function = TypeVar("Function", bound=Callable)


def naming_times(dispatch: Function) -> Function:
    """Passes a frame's one column of dates as `on`, if a formula leaves it out. A lazy engine
    would drop it.
    """

    @functools.wraps(dispatch)
    def public(*arguments: Any, **keywords: Any) -> Any:
        formula, frame, *_ = *arguments, None, None
        column = time_column(frame, keywords) if isinstance(formula, str) else None
        if column and not re.search(rf"(?<!\w)({re.escape(column)}|\.)(?!\w)", formula):
            keywords["on"] = column
        return dispatch(*arguments, **keywords)

    dispatch.__qualname__ += ".__wrapped__"  # by which a lazy engine's workers find it
    return cast(Function, public)


def cube_times(y: Any, dim: Any) -> Any:
    """A cube's `dim`, if its coordinate holds dates or numbers."""
    index = y.indexes.get(dim) if library_of(y) == "xarray" else None
    if index is None:
        return None
    timed = index.dtype.kind in "iufmM" or type(index).__name__ in ("CFTimeIndex", "PeriodIndex")
    return dim if timed else None


def own_dates(source: Source) -> Any:
    """The model's one variable of dates, or else a pandas index of them. None if there is none."""
    if source.raw_columns is not None:
        dated = [name for name, kind in (source.dates or {}).items() if kind]
    else:
        blocks = [block for block in source.regressors if block.values.dtype.kind == "M"]
        dated = [
            np.ma.masked_array(block.values, block.missing()).ravel()
            for block in blocks
            if block.values.size == block.values.shape[-2]
        ]
    if len(dated) == 1:
        return dated[0]
    indexes = (own_times(value, None) for _, value in source.indexed)
    return next((index for index in indexes if index is not None), None)


def describe_times(sample: Sample) -> dict[str, Any]:
    """What a fit needs in order to give dates back as they came."""
    times = None if sample.series is None else sample.series.times
    if times is None or times.dtype.kind not in "mM":
        return {}
    memory: dict[str, Any] = {TIME_KIND: times.dtype.kind, TIME_DTYPE: times.dtype.name}
    zone = zone_of_times(sample.source, sample.options.on)
    memory |= {HAS_ZONE: zone is not None, ZONE: name_of_zone(zone)}
    column = read_column(sample.source, sample.options.on, "on", sample.shapes.rows)
    given = key_array(column, exact=False)[0]
    if given.dtype == object and (first := next(filter(is_cftime, given), None)) is not None:
        year = calendar_dates(np.array([first]), None)[1]
        memory[CALENDAR] = [first.calendar, first.has_year_zero, float(year)]
    return memory


def in_calendar(times: np.ndarray, memory: dict[str, Any]) -> np.ndarray:
    """A model's dates were read as the time since its own 1970. They return as cftime's."""
    if memory.get(CALENDAR) is None:
        return times
    calendar, has_year_zero, _ = memory[CALENDAR]
    cftime = require("cftime", "xarray")
    epoch = cftime.datetime(1970, 1, 1, calendar=calendar, has_year_zero=has_year_zero)
    dates = np.full(times.shape, None)
    known = ~np.isnat(times)
    dates[known] = epoch + (times[known] - np.datetime64("1970")).astype("m8[us]").astype(object)
    return dates


def as_stamps(times: np.ndarray) -> np.ndarray:
    """Two floats for each time, on a last axis, which are exact and sort as the times do.

    They are a date's seconds and nanoseconds, or a number and what rounding took from it.
    """
    if times.dtype.kind in "mM":
        seconds = times.astype(f"{times.dtype.kind}8[s]")
        rest = (times - seconds) / np.timedelta64(1, "ns")
        return np.stack([seconds.astype(np.int64).astype(float), rest], axis=-1)
    rounded = times.astype(float)
    rest = np.zeros(times.shape)
    if times.dtype.kind in "iu" and times.dtype.itemsize == 8:
        high, low = np.divmod(times, 1 << _LOW_BITS)
        rest = (high * 2.0**_LOW_BITS - rounded) + low
    return np.stack([rounded, rest], axis=-1)


@np.errstate(invalid="ignore")
def from_stamps(stamps: np.ndarray, memory: dict[str, Any]) -> np.ndarray:
    """Dates or durations, with NaT for NaN; or else floats."""
    if (kind := memory.get(TIME_KIND)) is None:
        return stamps[..., 0]
    dtype = memory[TIME_DTYPE] or f"{kind}8[ns]"
    times = stamps[..., 0].astype(f"{kind}8[s]").astype(dtype)
    if np.nansum(stamps[..., 1]):
        times = (times + stamps[..., 1].astype("m8[ns]")).astype(dtype)
    return times


def has_reached(stamps: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Where a time is at its mark or after it."""
    same_second = stamps[..., 0] == marks[..., 0]
    return (stamps[..., 0] > marks[..., 0]) | (same_second & (stamps[..., 1] >= marks[..., 1]))
