"""Each row's period, counted from its series' first on the calendar that the series keeps."""

import datetime
import itertools
from typing import NamedTuple

import numpy as np

from ..._engine.grouping import positions_within
from ..._engine.runner import Runner
from ..._inputs.keys.series import Series
from ..._inputs.keys.zones import local_dates
from ..gls.steps import count_steps

_ROWS_AT_A_TIME = 1 << 16  # so that the many passes over them stay in cache
_PERIODS_PER_ROW = 100  # times that would leave more gaps than this lie on no common grid
_EPOCH_WEEKDAY = 3  # 1 January 1970 was a Thursday
TIED = 1
IRREGULAR = 2


class Periods(NamedTuple):
    numbers: np.ndarray | None  # of the sorted rows; None if each follows the one before
    faults: np.ndarray  # for each series: 0, TIED or IRREGULAR


def _for_each_row(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.repeat(values, np.diff(edges))


def _within_series(alike: np.ndarray, edges: np.ndarray, fill: bool) -> np.ndarray:
    """From comparisons of neighbours: each row's with the one before, or `fill` for a first."""
    padded = np.append(fill, alike)
    padded[edges[:-1]] = fill
    return padded


def _is_even(times: np.ndarray, edges: np.ndarray) -> bool:
    """Whether all rows of all the series are one and the same time apart."""
    if times.dtype.kind not in "iumM" or len(times) < 2 or edges[1] < 2:
        return False
    distances = np.diff(times)
    return bool(
        times[1] > times[0] and _within_series(distances == distances[0], edges, True).all()
    )


def _skip_weekends(
    runner: Runner, steps: np.ndarray, series: Series, zone: datetime.tzinfo | None
) -> np.ndarray:
    """A daily series that has no Saturday or Sunday counts working days."""
    assert series.times is not None
    edges = series.edges
    days = local_dates(runner, series.times, zone).astype(np.int64)
    weeks, weekdays = np.divmod(days + _EPOCH_WEEKDAY, 7)
    is_daily = steps == days - _for_each_row(days[edges[:-1]], edges)
    skips = np.logical_and.reduceat(is_daily & (weekdays < 5), edges[:-1])
    working = 5 * weeks + weekdays
    working -= _for_each_row(working[edges[:-1]], edges)
    return np.where(_for_each_row(skips, edges), working, steps)


@np.errstate(all="ignore")
def _number_some(runner: Runner, series: Series, zone: datetime.tzinfo | None) -> Periods:
    """Of series that all have rows. One that has a fault is numbered by its rows."""
    times = series.times
    edges = series.edges
    assert times is not None
    lengths = np.diff(edges)
    if _is_even(times, edges):
        return Periods(None, np.zeros(len(lengths), np.int8))
    first = times[: edges[1]]
    if len(lengths) > 1 and np.array_equal(times, np.tile(first, len(times) // len(first))):
        if (lengths == len(first)).all():
            numbers, faults = _number_some(runner, Series(None, edges[:2], first), zone)
            each = None if numbers is None else np.tile(numbers, len(lengths))
            return Periods(each, faults.repeat(len(lengths)))
    steps = count_steps(series)
    if times.dtype.kind == "M":
        steps = _skip_weekends(runner, steps, series, zone)
    is_whole = np.logical_and.reduceat((steps == np.rint(steps)) & (steps < 2.0**62), edges[:-1])
    numbers = np.where(_for_each_row(is_whole, edges), steps, 0).astype(np.int64)
    numbers //= _for_each_row(np.maximum(np.gcd.reduceat(numbers, edges[:-1]), 1), edges)
    is_dense = numbers[edges[1:] - 1] < _PERIODS_PER_ROW * lengths
    is_tied = np.logical_or.reduceat(
        _within_series(times[1:] == times[:-1], edges, False), edges[:-1]
    )
    faults = np.select([is_tied, ~(is_whole & is_dense)], [TIED, IRREGULAR]).astype(np.int8)
    rows = positions_within(lengths)
    numbers = np.where(_for_each_row(faults, edges) != 0, rows, numbers)
    return Periods(None if np.array_equal(numbers, rows) else numbers, faults)


def find_periods(runner: Runner, series: Series, zone: datetime.tzinfo | None) -> Periods:
    """A period is the longest interval of which a series' distances are all multiples."""
    times = series.times
    assert times is not None
    has_rows = np.diff(series.edges) > 0
    edges = np.append(series.edges[:-1][has_rows], series.edges[-1])
    cuts = np.unique(np.searchsorted(edges, [*range(0, len(times), _ROWS_AT_A_TIME), len(times)]))
    runs = [edges[first : last + 1] for first, last in itertools.pairwise(cuts)]

    def number(own: np.ndarray) -> Periods:
        some = Series(None, own - own[0], times[own[0] : own[-1]])
        return _number_some(runner.within_task(False), some, zone)

    parts = runner.map(number, runs)
    faults = np.zeros(len(has_rows), np.int8)
    faults[has_rows] = np.concatenate([faults[:0], *(part.faults for part in parts)])
    if all(part.numbers is None for part in parts):
        return Periods(None, faults)
    numbers = [
        positions_within(np.diff(own)) if part.numbers is None else part.numbers
        for own, part in zip(runs, parts, strict=True)
    ]
    return Periods(np.concatenate(numbers), faults)
