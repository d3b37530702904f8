"""`by=`: which group each row belongs to."""

import dataclasses
from typing import Any

import numpy as np

from .._engine.runner import Runner
from .frames import is_frame, is_tabular, wrap
from .keys import Groups, as_key_column, find_groups
from .series import sort_rows
from .shapes import resolve
from .source import Source


@dataclasses.dataclass
class Keys:
    columns: list[Any]
    names: list[Any]
    named: bool  # whether the names are those of a frame's columns
    _groups: Groups | None = None

    def groups(self, runner: Runner) -> Groups:
        if self._groups is None:
            self._groups = find_groups(runner, self.columns)
        return self._groups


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
