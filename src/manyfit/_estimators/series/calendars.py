"""The times of the periods to come, on the calendar that each series has kept."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._inputs.keys.zones import clock_changes, local_dates
from .reading import Timeline

# A fit's clock is three integers: its last time, its kind, and its step in that kind's units. The
# times of an EVEN one are counts of ticks, or the bits of floats.
LAST_TIME, KIND, STEP = range(3)
NO_CLOCK, EVEN, DAYS, WORKING_DAYS, COMPOSITES, MONTHS = range(6)
MONTH_ENDS, LAST_WORKING_DAYS, FIRST_WORKING_DAYS = range(6, 9)
_MEAN_MONTH = 365.25 / 12
_MONTH_SLACK = 4.5  # days: months differ in length, and may end on working days
_COMPOSITE_DAYS = 8  # satellites' composites start afresh each year
_COMPOSITES_A_YEAR = 46
_DAY = np.timedelta64(1, "D")


def _zone_name(zone: datetime.tzinfo | None) -> str | int | None:
    """Or its offset in seconds, if it has no name."""
    if zone is None:
        return None
    offset = datetime.datetime(2000, 1, 1, tzinfo=zone).utcoffset() or datetime.timedelta()
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or int(offset.total_seconds())


def _zone(name: str | int | None) -> datetime.tzinfo | None:
    if isinstance(name, str):
        return zoneinfo.ZoneInfo(name)
    return None if name is None else datetime.timezone(datetime.timedelta(seconds=name))


def _in_months(kind: int, months: np.ndarray, days: np.ndarray) -> np.ndarray:
    """The dates of this kind in these months. `MONTHS` keep the day of the month of `days`."""
    starts = months.astype("M8[D]")
    ends = (months + 1).astype("M8[D]") - _DAY
    if kind == LAST_WORKING_DAYS:
        return np.busday_offset(ends, 0, "backward")
    if kind == FIRST_WORKING_DAYS:
        return np.busday_offset(starts, 0, "forward")
    return ends if kind == MONTH_ENDS else np.minimum(starts + (days - days.astype("M8[M]")), ends)


def _composite_numbers(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And the days left over."""
    years = days.astype("M8[Y]")
    number, rest = np.divmod((days - years).astype(np.int64), _COMPOSITE_DAYS)
    return years.astype(np.int64) * _COMPOSITES_A_YEAR + number, rest


def _calendars(days: np.ndarray, spans: np.ndarray, periods: np.ndarray) -> tuple[Any, Any]:
    """The kinds and steps, from (fits, 3) local dates: the first, the last but one and the last.

    `spans` are the days, with their fractions, and `periods` the steps, from the first to the last.
    """
    first = days[:, 0]
    last = days[:, -1]
    whole_days = (last - first).astype(np.int64)
    months = days.astype("M8[M]")
    whole_months = (months[:, -1] - months[:, 0]).astype(np.int64)
    is_monthly = (whole_months >= periods) & (whole_months % periods == 0)
    is_monthly &= np.abs(whole_days - whole_months * _MEAN_MONTH) <= _MONTH_SLACK
    keeps = {
        kind: is_monthly & (_in_months(kind, months, days[:, -1:]) == days).all(axis=1)
        for kind in (MONTH_ENDS, MONTHS, LAST_WORKING_DAYS, FIRST_WORKING_DAYS)
    }
    is_daily = (whole_days >= periods) & (whole_days % periods == 0)
    is_daily &= np.abs(spans - whole_days) < 0.5 / np.maximum(whole_days // periods, 2)
    numbers, rests = _composite_numbers(days)
    composites = numbers[:, -1] - numbers[:, 0]
    is_composite = ~rests.any(axis=1) & (composites >= periods) & (composites % periods == 0)
    is_working = (whole_days > periods) & (np.busday_count(first, last) == periods)
    choices = [
        *((own, kind, whole_months // periods) for kind, own in keeps.items()),
        (is_composite & (composites <= 2 * periods), COMPOSITES, composites // periods),
        (is_working, WORKING_DAYS, 1),
        (is_daily, DAYS, whole_days // periods),
        (is_monthly, MONTHS, whole_months // periods),
    ]
    conditions, kinds, steps = zip(*choices, strict=True)
    return np.select(conditions, kinds, EVEN), np.select(conditions, steps, 0)


def _sorted_rows(data: Data, timeline: Timeline, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's first, last but one and last among the sorted rows; and the periods they span."""
    starts = 0 if data.starts is None else data.per_fit(data.starts)
    ends = np.column_stack([np.broadcast_to(starts, len(last)), starts + np.maximum(last, 0)])
    rows = ends if timeline.places is None else np.searchsorted(timeline.places, ends)
    before = np.maximum(rows[:, 1] - 1, rows[:, 0])
    return np.column_stack([rows[:, 0], before, rows[:, 1]]), ends[:, 1] - ends[:, 0]


def read_clocks(
    runner: Runner, data: Data, timeline: Timeline, last: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """Each fit's, from the row of its last value; and the setting that `future_times` needs."""
    times = timeline.series.times
    assert times is not None
    dtype = np.dtype(
        {"f": np.float64, "m": times.dtype, "M": times.dtype}.get(times.dtype.kind, np.int64)
    )
    setting = {"dtype": dtype.name, "zone": _zone_name(timeline.zone)}
    clocks = np.zeros((len(last), 3), np.int64)
    if not len(times):
        return clocks, setting
    rows, periods = _sorted_rows(data, timeline, last)
    known = times.take(rows, mode="clip").astype(dtype)
    has_step = periods > 0
    periods = np.maximum(periods, 1)
    spans = known[:, -1] - known[:, 0]
    steps = spans / periods if dtype.kind == "f" else spans // periods
    kinds = np.full(len(last), EVEN)
    steps = steps.view(np.int64)
    if dtype.kind == "M" and np.datetime_data(dtype)[0] not in "YM":
        days = local_dates(runner, known.ravel(), timeline.zone).reshape(known.shape)
        kinds, counts = _calendars(days, spans / _DAY, periods)
        steps = np.where(kinds == EVEN, steps, counts)
    clocks[:, LAST_TIME] = known[:, -1].view(np.int64)
    clocks[:, KIND] = np.where(has_step, kinds, NO_CLOCK)
    clocks[:, STEP] = steps
    return clocks, setting


def _future_days(kind: int, days: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if kind == DAYS:
        return days + counts
    if kind == WORKING_DAYS:
        return np.busday_offset(days, counts, "backward")
    if kind == COMPOSITES:
        years, number = np.divmod(_composite_numbers(days)[0] + counts, _COMPOSITES_A_YEAR)
        return years.astype("M8[Y]").astype("M8[D]") + _COMPOSITE_DAYS * number
    return _in_months(kind, days.astype("M8[M]") + counts, days)


def _on_calendar(
    runner: Runner, kind: int, last: np.ndarray, counts: np.ndarray, zone: datetime.tzinfo | None
) -> np.ndarray:
    """At the time of day that the zone's clock showed last."""
    days = local_dates(runner, last, zone)[:, None]
    later = _future_days(kind, days, counts) - days
    times = last[:, None] + later
    if zone is None:
        return times
    seconds = np.repeat(last.astype("M8[s]").astype(np.int64), counts.shape[1])
    changes = clock_changes(runner, seconds, -later.astype(np.int64).ravel(), zone)
    return times - changes.reshape(times.shape).astype("m8[s]")


def future_times(
    runner: Runner, clocks: np.ndarray, setting: dict[str, Any], steps: int
) -> np.ndarray:
    """(fits, steps). Those of a fit with no clock are NaT or NaN, which makes integers floats."""
    dtype = np.dtype(setting["dtype"])
    kinds = clocks[:, KIND]
    last = clocks[:, LAST_TIME].view(dtype)
    counts = clocks[:, STEP, None].view(dtype if dtype.kind == "f" else np.int64)
    counts = counts * np.arange(1, steps + 1)
    times = last[:, None] + counts
    for kind in np.unique(kinds[kinds > EVEN]).tolist():
        own = kinds == kind
        times[own] = _on_calendar(runner, kind, last[own], counts[own], _zone(setting["zone"]))
    if (kinds == NO_CLOCK).any():
        times = times if dtype.kind in "mM" else times.astype(float)
        times[kinds == NO_CLOCK] = "NaT" if dtype.kind in "mM" else np.nan
    return times
