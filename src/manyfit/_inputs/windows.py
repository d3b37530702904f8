"""The rows of each window, and how much each weighs."""

import fractions
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._engine.grouping import positions_within
from .._engine.runner import Runner
from .._engine.windows import Windows, search_back
from .._options import Decay, Expanding, Nearest, Rolling, is_span, span_nanoseconds
from .arrays import to_block
from .frames import stack_columns
from .keys import Groups, take
from .labels import Label, along
from .ordering import Keys, column_name
from .series import Series, sort_rows
from .shapes import resolve
from .source import Source, read_block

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
    return times.astype(np.int64), fractions.Fraction(
        span_nanoseconds(span, name) * divisor, multiplier
    )


def _ties(series: Series) -> tuple[np.ndarray | None, np.ndarray]:
    """For each row, the first row with its date, if dates repeat, and the first after those."""
    count = series.edges[-1]
    if series.times is not None:
        fresh = np.ones(count + 1, bool)
        np.not_equal(series.times[1:], series.times[:-1], out=fresh[1:count])
        fresh[series.edges] = True
        if not fresh.all():
            edges = np.flatnonzero(fresh)
            return np.repeat(edges[:-1], np.diff(edges)), np.repeat(edges[1:], np.diff(edges))
    return None, np.arange(1, count + 1)


def _spans(series: Series, window: Rolling, stops: np.ndarray) -> np.ndarray:
    assert series.times is not None
    ticks, span = _ticks(series.times, window.size, "The window's size")
    reach = math.floor(span) if window.closed in ("left", "both") else math.ceil(span) - 1
    return np.minimum(search_back(ticks, series.edges, min(reach, 2**63 - 1)), stops)


def _row_counts(found: Windows, window: Rolling, full: bool) -> None:
    """Sets the starts. With `full`, a window that is not yet full is emptied."""
    size = min(int(window.size) + {"both": 1, "neither": -1}.get(window.closed, 0), 1 << 60)
    edges, stops = found.edges, found.stops
    found.starts = stops - size
    counts = np.searchsorted(stops, edges[:-1] + size).clip(edges[:-1], edges[1:]) - edges[:-1]
    first = np.repeat(edges[:-1], counts)
    early = first + positions_within(counts)  # the windows that would start before their series
    if full:
        unfilled = found.starts[early] < first - (window.closed == "both")
        found.unfilled = early[unfilled]
        stops[found.unfilled] = first[unfilled]
    found.starts[early] = first


def in_time(series: Series, window: Rolling | Expanding | Decay, rows: int, full: bool) -> Windows:
    """With `full`, a row-count window must span its whole size."""
    (tied, after), edges = _ties(series), series.edges
    found = Windows(
        rows, series.order, edges, after, after, not isinstance(window, Rolling), tied=tied
    )
    if not isinstance(window, Rolling):
        found.starts = np.repeat(edges[:-1], np.diff(edges))
    else:
        if window.closed in ("left", "neither"):
            found.stops = after - 1 if tied is None else tied.copy()
        if is_span(window.size):
            found.starts = _spans(series, window, found.stops)
        else:
            _row_counts(found, window, full)
        if window.step is not None:
            return found.keep(np.flatnonzero(positions_within(np.diff(edges)) % window.step == 0))
    if isinstance(window, Decay):
        found.clock, halflife = after, window.halflife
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
    from scipy.spatial import KDTree

    points = _read_coords(source, window.coords, rows)
    placed = np.isfinite(points).all(axis=1)
    series = sort_rows(runner, rows, groups, np.where(placed, 0.0, np.nan))
    count, sizes = series.edges[-1], np.diff(series.edges)
    points = (points if series.order is None else points[series.order])[:count]
    # One more coordinate sets the groups further apart than any two rows of a group.
    reach = 2 * float(np.linalg.norm(np.ptp(points, axis=0))) + 1 if count else 1.0
    if len(sizes) > 1:
        points = np.column_stack([points, np.repeat(np.arange(len(sizes)) * 2 * reach, sizes)])
    tree, k = KDTree(points), max(min(window.k, sizes.max(initial=1)), 1)

    def neighbours(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside = chosen < count
        distances, found = np.full((len(chosen), k), np.inf), np.zeros((len(chosen), k), np.int64)
        if inside.any():
            answer = tree.query(
                points[chosen[inside]],
                np.arange(1, k + 1),
                distance_upper_bound=reach,
                workers=runner.threads,
            )
            distances[inside], found[inside] = answer
        near = distances < np.inf
        distances[~near] = found[~near] = 0
        radius = distances.max(axis=1, keepdims=True)
        return found, _DISTANCE_WEIGHTS[window.kernel](
            distances / np.where(radius > 0, radius, 1)
        ) * near

    empty = np.zeros(count, np.int64)
    return Windows(
        rows, series.order, series.edges, empty, empty + k, neighbours=neighbours
    ).with_undated()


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
    rows, labels = found.result_rows(), []
    if keys is not None and groups is not None:
        own = groups.codes().copy() if groups.starts is None else groups.codes()
        codes = along(own if rows is None else own[rows], axis, ndim)
        labels = [
            Label(n, "group", codes, take(c, groups.rows))
            for n, c in zip(keys.names, keys.columns, strict=True)
        ]
    if column is not None:
        dates = take(column, np.arange(found.rows) if rows is None else rows)
        labels.append(Label(column_name(on, column) or "on", "date", axis, dates))
    return [*labels, Label("row", "row", axis, rows)]
