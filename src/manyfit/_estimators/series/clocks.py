"""A fit's clock, which gives the times of the periods to come, and the periods of other times."""

from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._inputs.keys.groups import find_groups
from ..._spec import Output
from .calendars import CALENDARS, EVEN, KINDS, LOCAL, NO_CLOCK, SLACK, Calendar
from .periods import as_widest
from .reading import SeriesSample
from .runs import Runs
from .zones import clock_readings, instants, name_of_zone, zone_named

# A clock is three integers: the time of the fit's last row, and its calendar and step as in
# `Periods`. Times are counts of ticks, or the bits of floats.
LAST_TIME, CALENDAR, STEP = range(3)
CLOCK_OUTPUTS = (
    Output("clock", per=3, whole=True),
    Output("length"),  # the periods from its series' first row to its own last, with both
    Output("period"),  # the trend at its last value
    Output("skipped", absent=0.0),  # the periods after that value, up to its last row
)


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
    setting = {"dtype": dtype.name, "zone": name_of_zone(timeline.zone), "name": timeline.name}
    return {"clock": clocks, "length": lengths}, {"clock": setting}


def _even_steps(clocks: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return clocks[:, STEP].view(dtype if dtype.kind == "f" else np.int64)


def _days(dates: np.ndarray) -> np.ndarray:
    return dates.astype("M8[D]").astype(np.int64)


def _on_calendar(
    calendar: Calendar, clocks: np.ndarray, lasts: np.ndarray, ahead: np.ndarray
) -> np.ndarray:
    """So many periods after the `lasts`, at their time of day."""
    details = clocks[:, CALENDAR, None] // KINDS
    days = _days(lasts)
    numbers = calendar.numbers(days, details) + clocks[:, STEP, None] * ahead
    return lasts + (calendar.days(numbers, details) - days).astype("m8[D]")


def future_times(
    runner: Runner, clocks: np.ndarray, setting: dict[str, Any], steps: int, back: Any = 0
) -> np.ndarray:
    """(fits, steps), from so many periods `back` from each fit's last row.

    Those of a fit with no clock are NaT or NaN, which makes integers floats.
    """
    back = np.broadcast_to(back, len(clocks)).astype(np.int64)
    alike = find_groups(runner, [*clocks.T, back], sort=False)
    clocks = clocks[alike.rows]
    ahead = np.arange(1, steps + 1) - back[alike.rows, None]
    dtype = np.dtype(setting["dtype"])
    zone = zone_named(setting["zone"])
    kinds = clocks[:, CALENDAR] % KINDS
    lasts = clocks[:, LAST_TIME, None].view(dtype)
    elapsed = _even_steps(clocks, dtype)[:, None] * ahead
    times = lasts + elapsed
    for kind in np.unique(kinds[kinds > EVEN]).tolist():
        own = kinds == kind
        readings = clock_readings(runner, lasts[own], zone)
        if kind == LOCAL:
            readings = readings + elapsed[own]
        else:
            readings = _on_calendar(CALENDARS[kind], clocks[own], readings, ahead[own])
        times[own] = instants(runner, readings, zone)
    if (kinds == NO_CLOCK).any():
        times = times if dtype.kind in "mM" else times.astype(float)
        times[kinds == NO_CLOCK] = "NaT" if dtype.kind in "mM" else np.nan
    return times.take(alike.codes(), axis=0)


def _even_periods(times: np.ndarray, runs: Runs, clocks: np.ndarray, lasts: np.ndarray) -> Any:
    """Times may drift, so each is counted from the next, starting at that nearest to the clock."""
    dtype = lasts.dtype
    steps = _even_steps(clocks, dtype)
    if dtype.kind in "mM":
        times = times.astype(dtype)
        steps = steps.view(dtype.str.replace("M", "m"))
    exact = (times - runs.spread(lasts)) / runs.spread(steps)
    distances = runs.distances(exact)
    counts = runs.since_first(np.nan_to_num(np.rint(distances), posinf=0, neginf=0).cumsum())
    is_nearest = np.abs(exact) == runs.spread(runs.reduce(np.minimum, np.abs(exact)))
    shifts = runs.reduce(np.maximum, np.where(is_nearest, np.rint(exact) - counts, -np.inf))
    is_kept = np.abs(distances - np.rint(distances)) <= SLACK
    return np.where(is_kept, counts + runs.spread(shifts), np.nan)


def _calendar_periods(
    calendar: Calendar, times: np.ndarray, runs: Runs, clocks: np.ndarray, lasts: np.ndarray
) -> np.ndarray:
    details = clocks[:, CALENDAR] // KINDS
    last_numbers = runs.spread(calendar.numbers(_days(lasts), details))
    details = runs.spread(details)
    days = _days(times)
    numbers = calendar.numbers(days, details)
    counts, rest = np.divmod(numbers - last_numbers, runs.spread(clocks[:, STEP]))
    is_near = np.abs(days - calendar.days(numbers, details)) <= calendar.slack(details)
    return np.where(is_near & (rest == 0), counts, np.nan)


@np.errstate(all="ignore")
def periods_since(
    runner: Runner, times: np.ndarray, runs: Runs, clocks: np.ndarray, setting: dict[str, Any]
) -> np.ndarray:
    """From each series' clock to its sorted times. One that is in no period has NaN."""
    kinds = clocks[:, CALENDAR] % KINDS
    periods = np.full(len(times), np.nan)
    for kind in np.unique(kinds[kinds != NO_CLOCK]).tolist():
        rows = runs.spread(kinds == kind)
        own = Runs(runs.lengths[kinds == kind])
        chosen = clocks[kinds == kind]
        zone = None if kind == EVEN else zone_named(setting["zone"])
        readings = clock_readings(runner, times[rows], zone)
        lasts = clock_readings(runner, chosen[:, LAST_TIME].view(setting["dtype"]), zone)
        if kind in (EVEN, LOCAL):
            periods[rows] = _even_periods(readings, own, chosen, lasts)
        else:
            periods[rows] = _calendar_periods(CALENDARS[kind], readings, own, chosen, lasts)
    return periods
