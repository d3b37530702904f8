"""`on=`: the order of each series' rows in time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine.grouping import order_by_group
from ..._engine.runner import Runner
from ..._kernels.series.times import count_falls
from ..containers.frames import as_arrow, library_of, narwhals, wrap
from .groups import Groups, find_groups, key_array, quantity_array

_ROW_CYCLES = 4  # of a pass over the times


def read_times(column: Any, name: str = "on") -> tuple[np.ndarray, np.ndarray | None]:
    """Dates or numbers, and where they are null."""
    values, null = quantity_array(column)
    if values.dtype.kind in "OUS":
        try:
            text = values.astype(str)
            values = (text if null is None else np.where(null, "NaT", text)).astype("M8")
        except ValueError as error:
            raise TypeError(
                f"{name} holds text that is not ISO 8601 dates; convert it to dates or numbers. "
                f"{error}"
            ) from None
        return key_array(values)
    if values.dtype.kind == "c":
        raise TypeError(f"{name} holds complex numbers; pass dates or real numbers.")
    return values, null


def _declared_order(column: Any) -> tuple[Any, Any] | None:
    """An ordered categorical's categories, and each row's place among them."""
    if isinstance(column, np.ndarray):
        return None
    native = as_arrow(column.to_native())
    if library_of(native) == "polars":
        if column.dtype != narwhals().Enum:
            return None
        return wrap(native.dtype.categories, ""), wrap(native.to_physical(), "")
    if library_of(native) == "pandas":
        if not getattr(native.dtype, "ordered", False):
            return None
        return wrap(native.cat.categories, ""), np.ma.masked_less(native.array.codes, 0)
    if not getattr(native.type, "ordered", False):
        return None
    chunk = native.combine_chunks()
    return wrap(chunk.dictionary, ""), wrap(chunk.indices, "")


def _are_rising_times(categories: Any) -> bool:
    try:
        times, _ = read_times(categories)
    except TypeError:
        return False
    return bool((times[1:] > times[:-1]).all())


def _read_order(column: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """As `read_times`. Ordered categories are a step apart, unless they are times in order."""
    declared = _declared_order(column)
    if declared is None or _are_rising_times(declared[0]):
        return read_times(column)
    places, null = key_array(declared[1])
    return (places if null is None else np.where(null, 0, places)).astype(np.int64), null


@dataclasses.dataclass
class Series:
    """The rows sorted by group and then by time. Rows with no time come last, in no series."""

    order: np.ndarray | None  # None if they already are
    edges: np.ndarray  # series k is the sorted rows from edges[k] to edges[k + 1]
    times: np.ndarray | None = None  # of the sorted rows that are in a series
    places: np.ndarray | None = None  # each group's series, if that is not its own number

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each group's sorted rows start and stop."""
        places = slice(None) if self.places is None else self.places
        return self.edges[:-1][places], self.edges[1:][places]

    def new_times(self) -> np.ndarray:
        """Whether each sorted row is the first of its series at its time; then True for the end."""
        fresh = np.ones(self.edges[-1] + 1, bool)
        if self.times is not None:
            np.not_equal(self.times[1:], self.times[:-1], out=fresh[1 : self.edges[-1]])
            fresh[self.edges] = True
        return fresh

    def rows(self) -> np.ndarray | slice:
        """The input's row at each sorted row that is in a series."""
        return slice(self.edges[-1]) if self.order is None else self.order[: self.edges[-1]]

    def row_numbers(self) -> np.ndarray:
        """As `rows`, but never a slice."""
        return np.arange(self.edges[-1]) if self.order is None else self.order[: self.edges[-1]]


def for_each_series(
    runner: Runner, kernel: Callable, times: np.ndarray, edges: np.ndarray, *outputs: np.ndarray
) -> list[int]:
    """Share the series among the threads, for a kernel of `_kernels/series/times.py`."""
    count = len(edges) - 1
    cycles = _ROW_CYCLES * len(times) / max(count, 1)
    return runner.split(lambda i, j: kernel(times, edges, i, j, *outputs), count, cycles)


def in_order(times: np.ndarray, edges: np.ndarray) -> bool:
    """Whether time goes back only where a series starts."""
    backwards = np.flatnonzero(times[1:] < times[:-1]) + 1
    return len(backwards) < len(edges) and bool(np.isin(backwards, edges).all())


def _are_in_order(runner: Runner, times: np.ndarray, edges: np.ndarray) -> bool:
    """As `in_order`, and on all the threads for dates and integers."""
    dtype = times.dtype
    if dtype.kind not in "imM" or dtype.itemsize != 8 or not dtype.isnative:
        return in_order(times, edges)
    ticks = np.ascontiguousarray(times).view(np.int64)
    return not any(for_each_series(runner, count_falls, ticks, edges))


def sort_rows(runner: Runner, rows: int, groups: Groups | None, on: Any) -> Series:
    times, null = (None, None) if on is None else _read_order(on)
    order = places = None
    edges = np.array([0, rows])
    if null is None and groups is not None and groups.starts is not None:
        edges = np.append(np.sort(groups.starts), rows)
        places = np.searchsorted(edges, groups.starts)
    elif null is not None or groups is not None:
        count = 1 if groups is None else len(groups)
        codes = np.zeros(rows, np.int64) if groups is None else groups.codes()
        if null is not None:
            codes = np.where(null, count, codes)  # a last group, which is no series
        order, edges = order_by_group(runner, codes, count + 1)
        edges = edges[:-1]
    if times is None:
        return Series(order, edges, None, places)
    dated = times if order is None else times[order[: edges[-1]]]
    if _are_in_order(runner, dated, edges):
        return Series(order, edges, dated, places)
    ranks = find_groups(runner, [dated])
    within, _ = order_by_group(runner, ranks.codes(), len(ranks))
    if len(edges) > 2:  # a stable sort by series keeps each one's rows in the order of time
        series = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        within = within[order_by_group(runner, series[within], len(edges) - 1)[0]]
    order = within if order is None else np.concatenate([order[within], order[edges[-1] :]])
    return Series(order, edges, dated[within], places)
