"""Each row's period, counted from its series' first on the calendar that the series keeps."""

import datetime
import itertools
from typing import NamedTuple

import numpy as np

from ..._engine.grouping import positions_within
from ..._engine.runner import Runner
from ..._inputs.keys.groups import find_groups
from ..._inputs.keys.series import Series, for_each_series
from ..._kernels.series.times import confirm_repeats
from ..gls.steps import count_steps
from .calendars import CALENDARS, EVEN, KINDS, LOCAL, NO_CLOCK, UNSUITED, Calendar
from .runs import Runs
from .zones import clock_readings

_ROWS_AT_A_TIME = 1 << 16  # so that the many passes over them stay in cache
_PERIODS_PER_ROW = 100  # times that would leave more gaps than this lie on no common grid
_ENDLESS = 1 << 62  # the periods spanned by times that lie on no grid
TIED = 1
IRREGULAR = 2


class Periods(NamedTuple):
    """All but the first have a value for each series."""

    numbers: np.ndarray | None  # of the sorted rows; None if each follows the one before
    faults: np.ndarray  # 0, TIED or IRREGULAR
    calendars: np.ndarray  # their codes
    steps: np.ndarray  # a calendar's periods in one; if EVEN or LOCAL, ticks or the bits of a float


class _Reading(NamedTuple):
    """One way to number the rows of some series. All but the first have a value for each."""

    numbers: np.ndarray
    spans: np.ndarray  # the last row's number
    hits: np.ndarray  # the rows that are exactly at their period's time
    calendars: np.ndarray
    steps: np.ndarray


def as_widest(times: np.ndarray) -> np.ndarray:
    """Dates, int64 or float64."""
    if times.dtype.kind in "mM":
        return times.astype(times.dtype.newbyteorder("="), copy=False)
    return times.astype(np.float64 if times.dtype.kind == "f" else np.int64, copy=False)


def _in_longest_steps(numbers: np.ndarray, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Numbers from 0, over their common factor; and that."""
    if (runs.shortest(numbers) == 1).all():
        return numbers, np.ones(len(runs), np.int64)
    steps = np.maximum(runs.reduce(np.gcd, numbers), 1)
    return numbers // runs.spread(steps), steps


def _are_dense(numbers: np.ndarray, runs: Runs) -> np.ndarray:
    """Whether most of a series' rows are one period after the row before."""
    return 2 * runs.count(runs.distances(numbers) == 1) >= runs.lengths - 1


def _read_evenly(times: np.ndarray, runs: Runs) -> _Reading:
    counts = count_steps(Series(None, runs.edges, times))
    is_whole = runs.all((counts == np.rint(counts)) & (counts < _ENDLESS))
    numbers = np.where(runs.spread(is_whole), counts, 0).astype(np.int64)
    numbers = _in_longest_steps(numbers, runs)[0]
    spans = np.where(is_whole, numbers[runs.lasts], _ENDLESS)
    elapsed = times[runs.lasts] - times[runs.firsts]
    periods = np.maximum(spans, 1)
    steps = elapsed / periods if times.dtype.kind == "f" else elapsed // periods
    hits = np.zeros(len(runs), np.int64)  # so that a calendar which agrees with it is preferred
    if _has_days(times) and (splits_days := steps != steps.astype("m8[D]")).any():
        hits = splits_days * runs.count(runs.since_first(times) == numbers * runs.spread(steps))
    return _Reading(numbers, spans, hits, np.full(len(runs), EVEN), steps.view(np.int64))


def _read_on_calendar(kind: int, days: np.ndarray, runs: Runs) -> _Reading:
    """A series that does not keep it has an endless span, and no hits."""
    calendar: Calendar = CALENDARS[kind]
    details = calendar.details(days, runs)
    is_kept = details != UNSUITED
    details = np.where(is_kept, details, 1)
    own = runs.spread(details)
    numbers = calendar.numbers(days, own)
    misses = np.abs(days - calendar.days(numbers, own))
    is_kept &= runs.all(misses <= calendar.slack(own)) & (runs.shortest(numbers) > 0)
    numbers, steps = _in_longest_steps(runs.since_first(numbers), runs)
    is_kept &= steps <= calendar.longest_step
    spans = np.where(is_kept, numbers[runs.lasts], _ENDLESS)
    hits = is_kept * runs.count(misses == 0)
    return _Reading(numbers, spans, hits, kind + KINDS * details, steps)


def _try_local_clock(best: _Reading, readings: np.ndarray, runs: Runs) -> None:
    """In place, for such as three shifts a day, which a change of the clocks puts off their grid.

    It must find a longer period, and so about half the span. An hour is the same on any clock.
    """
    most_spans = best.spans // 2 + 1
    if (most_spans < runs.lengths - 1).all():
        return
    found = _read_evenly(readings, runs)
    rises = runs.all(runs.distances(found.numbers, 1) > 0)
    found.calendars[:] = LOCAL
    wins = rises & (found.spans <= most_spans) & (found.spans < best.spans - 1)
    np.copyto(best.numbers, found.numbers, where=runs.spread(wins))
    for kept, values in zip(best[1:], found[1:], strict=True):
        kept[wins] = values[wins]


def _try_calendars(best: _Reading, days: np.ndarray, runs: Runs) -> None:
    """In place. A calendar wins if it leaves fewer gaps, or the same and has more rows exactly.

    One that some rows miss cannot renumber a series whose rows mostly follow each other already.
    """
    was_dense = _are_dense(best.numbers, runs)
    shortest = runs.shortest(days)
    is_open = runs.lengths > 1
    for kind, calendar in CALENDARS.items():
        is_tried = is_open & (shortest >= calendar.shortest)
        if not is_tried.any():
            continue
        tried = np.flatnonzero(is_tried)
        rows = slice(None) if is_tried.all() else np.flatnonzero(runs.spread(is_tried))
        own = Runs(runs.lengths[tried])
        found = _read_on_calendar(kind, days[rows], own)
        is_exact = found.hits == own.lengths
        is_dense = _are_dense(found.numbers, own)
        wins = (found.spans < best.spans[tried]) & (is_exact | ~was_dense[tried])
        wins &= is_dense | (best.spans[tried] < _ENDLESS)
        wins |= own.all(found.numbers == best.numbers[rows]) & (found.hits > best.hits[tried])
        best.numbers[rows] = np.where(own.spread(wins), found.numbers, best.numbers[rows])
        for kept, values in zip(best[1:], found[1:], strict=True):
            kept[tried[wins]] = values[wins]
        is_open[tried[wins & is_exact & is_dense]] = False


def _has_days(times: np.ndarray) -> bool:
    return times.dtype.kind == "M" and np.datetime_data(times.dtype)[0] not in "YM"


@np.errstate(all="ignore")
def _number_some(
    runner: Runner, times: np.ndarray, runs: Runs, zone: datetime.tzinfo | None
) -> Periods:
    """A series that has a fault is numbered by its rows."""
    best = _read_evenly(times, runs)
    if _has_days(times):
        readings = clock_readings(runner, times, zone)
        if zone is not None:
            _try_local_clock(best, readings, runs)
        _try_calendars(best, readings.astype("M8[D]").astype(np.int64), runs)
    is_tied = ~runs.all(runs.distances(times, 1).astype(bool))
    is_irregular = best.spans >= _PERIODS_PER_ROW * runs.lengths
    faults = np.select([is_tied, is_irregular], [TIED, IRREGULAR])
    numbers = best.numbers
    if faults.any():
        numbers = np.where(runs.spread(faults != 0), positions_within(runs.lengths), numbers)
    calendars = np.where((faults == 0) & (runs.lengths > 1), best.calendars, NO_CLOCK)
    return Periods(numbers, faults, calendars, best.steps)


def _number_all(
    runner: Runner, times: np.ndarray, runs: Runs, zone: datetime.tzinfo | None
) -> list[np.ndarray]:
    """The fields of `Periods`."""
    edges = runs.edges
    cuts = np.unique(np.searchsorted(edges, [*range(0, len(times), _ROWS_AT_A_TIME), len(times)]))

    def number(span: tuple[int, int]) -> Periods:
        first, stop = span
        own = times[edges[first] : edges[stop]]
        return _number_some(runner.within_task(False), own, Runs(runs.lengths[first:stop]), zone)

    parts = runner.map(number, list(itertools.pairwise(cuts)))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _originals(runner: Runner, times: np.ndarray, runs: Runs) -> np.ndarray:
    """For each series, one that has the same times. Most of a table's share theirs."""
    ticks = np.ascontiguousarray(times).view(np.int64)
    alike = find_groups(runner, [ticks[runs.firsts], ticks[runs.lasts], runs.lengths], sort=False)
    originals = alike.rows[alike.codes()]
    for_each_series(runner, confirm_repeats, ticks, runs.edges, originals)
    return originals


def _rows_of(runs: Runs, chosen: np.ndarray) -> np.ndarray:
    lengths = runs.lengths[chosen]
    shifts = runs.firsts[chosen] - Runs(lengths).firsts
    return np.repeat(shifts, lengths) + np.arange(lengths.sum())


def find_periods(runner: Runner, series: Series, zone: datetime.tzinfo | None) -> Periods:
    """A period is the longest interval of which a series' distances are all multiples."""
    assert series.times is not None
    times = as_widest(series.times)
    lengths = np.diff(series.edges)
    of_series = np.zeros((len(Periods._fields) - 1, len(lengths)), np.int64)
    if not len(times):
        return Periods(None, *of_series)
    has_rows = lengths > 0
    runs = Runs(lengths[has_rows])
    originals = _originals(runner, times, runs)
    is_original = originals == np.arange(len(runs))
    places = (np.cumsum(is_original) - 1)[originals]
    distinct = Runs(runs.lengths[is_original])
    own_times = times if is_original.all() else times[_rows_of(runs, np.flatnonzero(is_original))]
    numbers, *found = _number_all(runner, own_times, distinct, zone)
    of_series[:, has_rows] = np.take(found, places, axis=1)
    if (numbers[distinct.lasts] < distinct.lengths).all():
        return Periods(None, *of_series)
    return Periods(
        numbers if is_original.all() else numbers[_rows_of(distinct, places)], *of_series
    )
