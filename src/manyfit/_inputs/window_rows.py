"""The rows of each window, and how much each weighs."""

import fractions
import math
from collections.abc import Callable
from datetime import tzinfo
from typing import Any, cast

import numpy as np

from .._engine.data import NO_INTS
from .._engine.grouping import positions_within
from .._engine.runner import Runner
from .._engine.windows.bounds import Windows, search_back
from .._engine.windows.nearest import Neighbours
from .._options import (
    Decay,
    Expanding,
    Nearest,
    Rolling,
    calendar_days,
    calendar_months,
    is_span,
    span_nanoseconds,
)
from .containers.arrays import to_block
from .containers.frames import stack_columns
from .containers.labels import Label, along
from .containers.shapes import resolve
from .containers.source import Source, read_block
from .keys.by import Keys, key_name
from .keys.groups import Groups, find_groups, take
from .keys.series import Series, sort_rows
from .keys.zones import clock_changes, local_dates

_MONTH_START = 4  # a month's first trading day is no later than this
_MONTH_END = 25  # and its last is no earlier
_HALF_MONTH = 14  # days
_DISTANCE_WEIGHTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bisquare": lambda u: np.square(1 - u * u),
    "tricube": lambda u: (1 - u * u * u) ** 3,
    "gaussian": lambda u: np.exp(-0.5 * u * u),
    "uniform": np.ones_like,
}


def _ticks(times: np.ndarray, span: Any, name: str) -> tuple[np.ndarray, fractions.Fraction]:
    """The dates as integers, and the span in the same unit."""
    if times.dtype.kind not in "mM":
        raise TypeError(f"{name} is a time span, so on must hold dates, and it holds numbers.")
    times, _, (multiplier, divisor) = to_block(times, None, "on", "ns")
    in_ticks = fractions.Fraction(span_nanoseconds(span, name) * divisor, multiplier)
    return times.astype(np.int64), in_ticks


def _ties(series: Series) -> tuple[np.ndarray | None, np.ndarray]:
    """For each row, the first row with its date, if dates repeat, and the first after those."""
    fresh = series.new_times()
    if fresh.all():
        return None, np.arange(1, len(fresh))
    edges = np.flatnonzero(fresh)
    return np.repeat(edges[:-1], np.diff(edges)), np.repeat(edges[1:], np.diff(edges))


def _calendar(runner: Runner, series: Series, zone: tzinfo | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's day and month."""
    assert series.times is not None
    if series.times.dtype.kind != "M":
        raise TypeError("The window counts months, so on must hold dates, and it does not.")
    days = local_dates(runner, series.times, zone)
    return days, days.astype("M8[M]")


def _so_far(series: Series, holds: np.ndarray) -> np.ndarray:
    """Whether this is true of each row, and of all before it in its series."""
    misses = np.append(0, np.cumsum(~holds))
    return misses[1:] == np.repeat(misses[series.edges[:-1]], np.diff(series.edges))


def _days_back(
    runner: Runner, series: Series, months: int, closed: bool, zone: tzinfo | None
) -> np.ndarray:
    """From each row to the same day, that many months earlier.

    A monthly series goes to a day between its dates instead, on the side that `closed` asks for.
    """
    days, month = _calendar(runner, series, zone)
    day_of_month = (days - month.astype(days.dtype)).astype(np.int64)  # from 0
    first, after = ((month - k).astype(days.dtype) for k in (months, months - 1))
    back = np.minimum(first + day_of_month, after - 1)
    at_month_ends = _so_far(series, day_of_month >= _MONTH_END - 1)
    at_month_starts = _so_far(series, day_of_month < _MONTH_START)
    back = np.where(at_month_ends, (first if closed else after) + _HALF_MONTH, back)
    back = np.where(at_month_starts, first + (-_HALF_MONTH if closed else _HALF_MONTH), back)
    return (days - back).astype(np.int64)


def _spans(
    runner: Runner, series: Series, window: Rolling, stops: np.ndarray, zone: tzinfo | None
) -> np.ndarray:
    """The starts of windows whose size is a span of time.

    Each goes back a common `reach` in ticks, and `more` of its own for months and clock changes.
    """
    assert series.times is not None
    times = series.times
    closed = window.closed in ("left", "both")
    more = NO_INTS
    if months := calendar_months(window.size):
        days: Any = _days_back(runner, series, months, closed, zone)
        times = times.astype(np.result_type(times.dtype, "M8[D]"))
        ticks, day = _ticks(times, "1d", "")
        reach = 0
        more = np.minimum(days, 2**62 // int(day)) * int(day) - (not closed)
    else:
        ticks, span = _ticks(times, window.size, "The window's size")
        reach = math.floor(span) if closed else math.ceil(span) - 1
        days = calendar_days(window.size)
    if zone is not None and np.any(days) and reach < 2**62:
        seconds = times.astype("M8[s]").astype(np.int64)
        second = _ticks(times[:0], "1s", "")[1]
        more = clock_changes(runner, seconds, days, zone) * int(second) + (more if months else 0)
    return np.minimum(search_back(ticks, series.edges, min(reach, 2**63 - 1), more), stops)


def _steps(runner: Runner, series: Series, step: Any, zone: tzinfo | None) -> np.ndarray:
    """The sorted rows at which to fit."""
    if not (months := calendar_months(step)):
        return np.flatnonzero(positions_within(np.diff(series.edges)) % step == 0)
    periods = _calendar(runner, series, zone)[1].astype(np.int64) // months
    return np.flatnonzero(Series(None, series.edges, periods).new_times()[1:])


def _row_counts(found: Windows, window: Rolling, full: bool) -> None:
    """Sets the starts. With `full`, a window that is not yet full is emptied."""
    size = cast(int, window.size) + {"both": 1, "neither": -1}.get(window.closed, 0)
    size = min(size, 1 << 60)  # so that no sum overflows
    edges = found.edges
    stops = found.stops
    found.starts = stops - size
    counts = np.searchsorted(stops, edges[:-1] + size).clip(edges[:-1], edges[1:]) - edges[:-1]
    first = np.repeat(edges[:-1], counts)
    early = first + positions_within(counts)  # the windows that would start before their series
    if full:
        unfilled = found.starts[early] < first - (window.closed == "both")
        found.unfilled = early[unfilled]
        stops[found.unfilled] = first[unfilled]
    found.starts[early] = first
    if found.tied is not None:  # no date is cut in two, which would depend on the rows' order
        with_whole_date = found.tied.take(found.starts, mode="clip")
        found.starts = np.where(found.starts < stops, with_whole_date, stops)


def in_time(
    runner: Runner,
    series: Series,
    window: Rolling | Expanding | Decay,
    rows: int,
    full: bool,
    zone: tzinfo | None,
) -> Windows:
    """With `full`, a row-count window must span its whole size."""
    tied, after = _ties(series)
    edges = series.edges
    anchored = not isinstance(window, Rolling)
    found = Windows(
        rows, series.order, edges, starts=after, stops=after, anchored=anchored, tied=tied
    )
    if not isinstance(window, Rolling):
        found.starts = np.repeat(edges[:-1], np.diff(edges))
    else:
        if window.closed in ("left", "neither"):
            found.stops = after - 1 if tied is None else tied.copy()
        if is_span(window.size):
            found.starts = _spans(runner, series, window, found.stops, zone)
        else:
            _row_counts(found, window, full)
    if not isinstance(window, Decay) and window.step is not None:
        return found.keep(_steps(runner, series, window.step, zone))
    if isinstance(window, Decay):
        halflife: Any = window.halflife
        found.clock = after  # time is counted in rows, unless the half-life is a span
        if is_span(halflife):
            assert series.times is not None
            found.clock, halflife = _ticks(series.times, halflife, "halflife")
        found.rate = math.log(2) / float(halflife)
    return found.with_undated()


def _read_coords(source: Source, coords: Any, rows: int) -> np.ndarray:
    def read(value: Any) -> Any:
        return read_block(resolve(source, value, "coords"), "coords", source.coding.time_unit)

    named = isinstance(coords, list | tuple) and coords and all(isinstance(c, str) for c in coords)
    points = (stack_columns([read(name) for name in coords]) if named else read(coords)).floats()
    if points.ndim not in (1, 2) or len(points) != rows:
        raise ValueError(f"coords has shape {points.shape}; it must be ({rows}, dimensions).")
    return points.reshape(rows, -1) if rows else np.empty((0, 1))


def nearest(
    runner: Runner, source: Source, window: Nearest, rows: int, groups: Groups | None
) -> Windows:
    points = _read_coords(source, window.coords, rows)
    places = find_groups(runner, list(points.T)).codes()
    unplaced = ~np.isfinite(points).all(axis=1)
    series = sort_rows(runner, rows, groups, np.ma.array(places, mask=unplaced))
    edges = np.flatnonzero(series.new_times())
    sizes = np.diff(series.edges)
    points = points[series.rows()][edges[:-1]]
    # One more coordinate sets the groups further apart than any two rows of a group.
    reach = 2 * float(np.linalg.norm(np.ptp(points, axis=0))) + 1 if len(points) else 1.0
    if len(sizes) > 1:
        owners = np.searchsorted(series.edges, edges[:-1], "right")
        points = np.column_stack([points, owners * 2 * reach])
    k = int(min(window.k, sizes.max(initial=1)))
    neighbours = Neighbours(
        points, edges, k, _DISTANCE_WEIGHTS[window.kernel], reach, runner.threads
    )
    starts = np.zeros(edges[-1], np.int64)  # these ranges give only the windows' lengths
    found = Windows(rows, series.order, series.edges, starts, starts + k, neighbours=neighbours)
    return found.with_undated()


def label(
    found: Windows,
    axis: int,
    ndim: int,
    keys: Keys | None,
    groups: Groups | None,
    on: Any,
    column: Any,
) -> list[Label]:
    """The group and date of each window, and the row that it ends at."""
    rows = found.result_rows()
    labels = []
    if keys is not None and groups is not None:
        own = groups.codes().copy() if groups.starts is None else groups.codes()
        codes = along(own if rows is None else own[rows], axis, ndim)
        labels = [
            Label(n, "group", codes, take(c, groups.rows))
            for n, c in zip(keys.names, keys.columns, strict=True)
        ]
    if column is not None:
        dates = take(column, np.arange(found.rows) if rows is None else rows)
        labels.append(Label(key_name(on, column) or "on", "date", axis, dates))
    return [*labels, Label("row", "row", axis, rows)]
