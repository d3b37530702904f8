"""`by=` and `on=`: which series each row belongs to, and where in it."""

import dataclasses
from typing import Any

import numpy as np

from .._engine.grouping import order_by_group
from .._engine.runner import Runner
from .frames import is_frame, is_tabular, wrap
from .keys import Groups, as_key_column, find_groups, key_array
from .shapes import resolve
from .source import Source


@dataclasses.dataclass
class Keys:
    columns: list[Any]
    names: list[Any]
    named: bool  # whether the names are those of a frame's columns


def _as_list(by: Any, source: Source) -> list:
    """A list holds several keys, unless it is itself one key for each row."""
    if is_tabular(by) and is_frame(frame := wrap(by, "by")):
        source.indexed.append(("by", by))
        return list(frame.iter_columns())
    if not isinstance(by, list | tuple):
        return [by]
    if by and all(hasattr(key, "__len__") and not isinstance(key, str | bytes) for key in by):
        return list(by)
    if any(is_tabular(key) or isinstance(key, np.ndarray) for key in by):
        return list(by)
    if by and all(isinstance(key, str) for key in by):
        rows = source.regressors[0].values.shape[-2] if source.regressors else -1
        try:
            return [source.resolve(key, "by") for key in by[:64]] and list(by)
        except (TypeError, ValueError):
            if len(by) != rows:
                raise
    return [by]


def read_column(source: Source, value: Any, name: str, rows: int) -> Any:
    column = as_key_column(resolve(source, value, name), name)
    if len(column) != rows:
        raise ValueError(f"{name} has {len(column)} values for {rows} rows; pass one for each row.")
    return column


def column_name(value: Any, column: Any) -> Any:
    name = (
        value
        if isinstance(value, str)
        else getattr(column, "name", None) or getattr(value, "name", None)
    )
    return name if isinstance(name, str | int) else None


def read_keys(source: Source, by: Any, rows: int) -> Keys:
    listed = _as_list(by, source)
    columns = [read_column(source, key, "by", rows) for key in listed]
    names = [column_name(key, column) for key, column in zip(listed, columns, strict=True)]
    named = None not in names and len(set(names)) == len(names)
    for k, name in enumerate(names):
        if name is None or name in names[:k]:
            names[k] = f"{name or 'group'}_{k}" if len(names) > 1 else "group"
    return Keys(columns, names, named)


def read_times(column: Any, name: str = "on") -> tuple[np.ndarray, np.ndarray | None]:
    """Dates or numbers, and where they are null."""
    values, null = key_array(column)
    if values.dtype.kind in "OUS":
        try:
            text = values.astype(str)
            values = (text if null is None else np.where(null, "NaT", text)).astype("M8")
        except ValueError as error:
            raise TypeError(
                f"{name} holds text that is not ISO 8601 dates; convert it to dates. {error}"
            ) from None
        return key_array(values)
    if values.dtype.kind == "c":
        raise TypeError(f"{name} holds complex numbers; pass dates or real numbers.")
    return values, null


@dataclasses.dataclass
class Series:
    """The rows sorted by group and then by time. Rows with no time come last, in no series."""

    order: np.ndarray | None  # None if they already are
    edges: np.ndarray  # series k is the sorted rows from edges[k] to edges[k + 1]
    times: np.ndarray | None = None  # of the sorted rows that are in a series


def _in_order(times: np.ndarray, edges: np.ndarray) -> bool:
    backwards = np.flatnonzero(times[1:] < times[:-1]) + 1
    return len(backwards) < len(edges) and bool(np.isin(backwards, edges).all())


def sort_rows(runner: Runner, rows: int, groups: Groups | None, on: Any) -> Series:
    times, null = (None, None) if on is None else read_times(on)
    order, edges = None, np.array([0, rows])
    if null is None and groups is not None and groups.starts is not None:
        edges = np.append(np.sort(groups.starts), rows)
    elif null is not None or groups is not None:
        count = 1 if groups is None else len(groups)
        codes = np.zeros(rows, np.int64) if groups is None else groups.codes()
        order, edges = order_by_group(
            runner, codes if null is None else np.where(null, count, codes), count + 1
        )
        edges = edges[:-1]
    if times is None:
        return Series(order, edges)
    dated = times if order is None else times[order[: edges[-1]]]
    if _in_order(dated, edges):
        return Series(order, edges, dated)
    ranks = find_groups(runner, [dated])
    by_time, _ = order_by_group(runner, ranks.codes(), len(ranks))
    series = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    within = (
        by_time[order_by_group(runner, series[by_time], len(edges) - 1)[0]]
        if len(edges) > 2
        else by_time
    )
    order = within if order is None else np.concatenate([order[within], order[edges[-1] :]])
    return Series(order, edges, dated[within])


def lag_order(
    runner: Runner, source: Source, rows: int, by: Any, on: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows, and the series of each or -1."""
    groups = None if by is None else find_groups(runner, read_keys(source, by, rows).columns)
    series = sort_rows(
        runner, rows, groups, None if on is None else read_column(source, on, "on", rows)
    )
    numbers = np.full(rows, -1)
    numbers[: series.edges[-1]] = np.repeat(np.arange(len(series.edges) - 1), np.diff(series.edges))
    return np.arange(rows) if series.order is None else series.order, numbers
