"""A fit's clock, which gives the times of the periods to come, and the periods of other times."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._inputs.keys.groups import find_groups
from ..._inputs.keys.zones import clock_changes, local_dates
from ..._spec import Output
from .calendars import CALENDARS, EVEN, KINDS, NO_CLOCK, SLACK
from .periods import as_widest
from .reading import SeriesSample
from .runs import Runs

# A clock is three integers: the time of the fit's last row, and its calendar and step as in
# `Periods`. Times are counts of ticks, or the bits of floats.
LAST_TIME, CALENDAR, STEP = range(3)
CLOCK_OUTPUTS = (
    Output("clock", per=3, whole=True),
    Output("length"),  # the periods from its series' first row to its own last, with both
    Output("period"),  # the trend at its last value
    Output("skipped", absent=0.0),  # the periods after that value, up to its last row
)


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


def read_clocks(given: SeriesSample, data: Data) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs "clock" and "length" of these fits, and the settings that go with them."""
    stops = np.array([data.rows]) if data.stops is None else data.stops
    lengths = data.lengths().astype(float)
    if given.sample.windows is not None:
        firsts = given.sample.windows.edges[:-1]
        firsts = firsts if given.places is None else np.append(given.places, data.rows)[firsts]
        lengths = data.per_fit(1.0 * stops - firsts[np.searchsorted(firsts, stops) - 1])
    timeline = given.timeline
    if timeline is None:
        return {"length": lengths}, {}
    times = timeline.series.times
    assert times is not None
    clocks = np.zeros((len(stops), 3), np.int64)
    if len(times):
        rows = stops - 1 if given.places is None else np.searchsorted(given.places, stops - 1)
        series = np.searchsorted(timeline.series.edges, rows, "right") - 1
        clocks[:, LAST_TIME] = as_widest(times.take(rows, mode="clip")).view(np.int64)
        clocks[:, CALENDAR] = timeline.periods.calendars.take(series, mode="clip")
        clocks[:, STEP] = timeline.periods.steps.take(series, mode="clip")
    if len(clocks) != data.count:
        clocks = clocks[data.per_fit(np.arange(len(clocks)))]
    clocks[data.lengths() == 0] = NO_CLOCK
    dtype = as_widest(times[:0]).dtype
    setting = {"dtype": dtype.name, "zone": _zone_name(timeline.zone), "name": timeline.name}
    return {"clock": clocks, "length": lengths}, {"clock": setting}


def _even_steps(clocks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return clocks[:, STEP].view(dtype if dtype.kind == "f" else np.int64)


def _local_days(runner: Runner, times: np.ndarray, setting: dict[str, Any]) -> np.ndarray:
    return local_dates(runner, times, _zone(setting["zone"])).astype(np.int64)


def _on_calendar(
    runner: Runner, kind: int, clocks: np.ndarray, setting: dict[str, Any], steps: int
) -> np.ndarray:
    """At the time of day that the zone's clock showed last."""
    calendar = CALENDARS[kind]
    last = clocks[:, LAST_TIME].view(setting["dtype"])
    details = clocks[:, CALENDAR, None] // KINDS
    days = _local_days(runner, last, setting)[:, None]
    numbers = calendar.numbers(days, details) + clocks[:, STEP, None] * np.arange(1, steps + 1)
    later = calendar.days(numbers, details) - days
    times = last[:, None] + later.astype("m8[D]")
    if (zone := _zone(setting["zone"])) is None:
        return times
    seconds = np.repeat(last.astype("M8[s]").astype(np.int64), steps)
    changes = clock_changes(runner, seconds, -later.ravel(), zone)
    return times - changes.reshape(times.shape).astype("m8[s]")


def future_times(
    runner: Runner, clocks: np.ndarray, setting: dict[str, Any], steps: int
) -> np.ndarray:
    """(fits, steps). Those of a fit with no clock are NaT or NaN, which makes integers floats."""
    alike = find_groups(runner, list(clocks.T), sort=False)
    clocks = clocks[alike.rows]
    dtype = np.dtype(setting["dtype"])
    kinds = clocks[:, CALENDAR] % KINDS
    ahead = _even_steps(clocks, dtype)[:, None] * np.arange(1, steps + 1)
    times = clocks[:, LAST_TIME, None].view(dtype) + ahead
    for kind in np.unique(kinds[kinds > EVEN]).tolist():
        times[kinds == kind] = _on_calendar(runner, kind, clocks[kinds == kind], setting, steps)
    if (kinds == NO_CLOCK).any():
        times = times if dtype.kind in "mM" else times.astype(float)
        times[kinds == NO_CLOCK] = "NaT" if dtype.kind in "mM" else np.nan
    return times.take(alike.codes(), axis=0)


def _even_periods(times: np.ndarray, runs: Runs, clocks: np.ndarray, dtype: np.dtype) -> Any:
    """Times may drift, so each is counted from the next, starting at that nearest to the clock."""
    steps = _even_steps(clocks, dtype)
    if dtype.kind in "mM":
        times = times.astype(dtype)
        steps = steps.view(dtype.str.replace("M", "m"))
    exact = (times - runs.spread(clocks[:, LAST_TIME].view(dtype))) / runs.spread(steps)
    distances = runs.distances(exact)
    counts = runs.since_first(np.nan_to_num(np.rint(distances), posinf=0, neginf=0).cumsum())
    is_nearest = np.abs(exact) == runs.spread(runs.reduce(np.minimum, np.abs(exact)))
    shifts = runs.reduce(np.maximum, np.where(is_nearest, np.rint(exact) - counts, -np.inf))
    is_kept = np.abs(distances - np.rint(distances)) <= SLACK
    return np.where(is_kept, counts + runs.spread(shifts), np.nan)


@np.errstate(all="ignore")
def periods_since(
    runner: Runner, times: np.ndarray, runs: Runs, clocks: np.ndarray, setting: dict[str, Any]
) -> np.ndarray:
    """From each series' clock to its sorted times. One that is in no period has NaN."""
    dtype = np.dtype(setting["dtype"])
    kinds = clocks[:, CALENDAR] % KINDS
    periods = np.full(len(times), np.nan)
    for kind in np.unique(kinds[kinds != NO_CLOCK]).tolist():
        rows = runs.spread(kinds == kind)
        own = Runs(runs.lengths[kinds == kind])
        chosen = clocks[kinds == kind]
        if kind == EVEN:
            periods[rows] = _even_periods(times[rows], own, chosen, dtype)
            continue
        calendar = CALENDARS[kind]
        details = chosen[:, CALENDAR] // KINDS
        last_days = _local_days(runner, chosen[:, LAST_TIME].view(dtype), setting)
        lasts = calendar.numbers(last_days, details)
        details = own.spread(details)
        days = _local_days(runner, times[rows], setting)
        numbers = calendar.numbers(days, details)
        counts, rest = np.divmod(numbers - own.spread(lasts), own.spread(chosen[:, STEP]))
        is_near = np.abs(days - calendar.days(numbers, details)) <= calendar.slack(details)
        periods[rows] = np.where(is_near & (rest == 0), counts, np.nan)
    return periods
