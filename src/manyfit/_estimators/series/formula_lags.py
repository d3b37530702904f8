"""A formula's `lag` and `diff` count the periods of its series, as the series' own lags do."""

import contextlib
from typing import Any

from ..._inputs.containers.source import Source
from ..._inputs.formula.evaluation.lags import RowPeriods, counting_periods
from ..._inputs.formula.layout import Layout
from ..._inputs.keys.by import read_column, read_keys
from ..._inputs.keys.series import sort_rows
from ..._inputs.options import Options
from .periods import find_periods
from .zones import zone_of_times


def source_of(layout: Layout, table: Any) -> Source:
    """In which to look up the times and the keys. The layout of a cube has none."""
    if layout.source is not None:
        return layout.source

    def resolve(value: Any, name: str) -> Any:
        if isinstance(value, str) and value not in table.coords:
            raise ValueError(f"{name} names {value!r}, but the coordinates are {[*table.coords]}.")
        return getattr(table[value] if isinstance(value, str) else value, "values", value)

    coding: Any = None
    return Source([], None, (), coding, resolve=resolve)


def lags_in_periods(table: Any, on: Any, options: Options) -> contextlib.AbstractContextManager:
    """For the reading of the rows to fit. Without times, each row is a period."""

    def number(layout: Layout) -> RowPeriods:
        runner = layout.runner
        source = source_of(layout, table)
        groups = layout.groups
        if groups is None and options.by is not None:
            groups = read_keys(source, options.by, layout.rows).groups(runner)
        series = sort_rows(runner, layout.rows, groups, read_column(source, on, "on", layout.rows))
        return RowPeriods(series, find_periods(runner, series, zone_of_times(source, on)).numbers)

    return counting_periods(None if on is None else number)
