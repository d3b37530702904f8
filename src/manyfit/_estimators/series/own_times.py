"""The times that rows carry with them, for a call that has no `on`."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._inputs.containers.frames import is_frame, is_tabular, library_of, narwhals, wrap
from ..._inputs.containers.lazy_tables import as_lazy_table
from ..._inputs.containers.source import Source, date_kind
from ..._inputs.keys.groups import Groups, as_key_column
from ..._inputs.keys.series import in_order, read_times, sort_rows
from ..._inputs.reading import named_columns

_DATED_INDEXES = "DatetimeIndex", "PeriodIndex", "CFTimeIndex"
_ISO_DATE = re.compile(r"\d{4}-(0\d|1[0-2])(-[0-3]\d([T ][\d:.]+)?)?")
_ROWS_LOOKED_AT = 64  # for a column's first value


def _native(value: Any) -> Any:
    return value.to_native() if library_of(value) == "narwhals" else value


def _index_of(value: Any) -> Any:
    value = _native(value)
    return getattr(value, "index", None) if library_of(value) == "pandas" else None


def own_times(y: Any, dim: Any) -> Any:
    """A cube's coordinate of dates or numbers; or a pandas index's dates, or its level of them."""
    if library_of(y) == "xarray":
        index = y.indexes.get(dim)
        is_timed = index is not None and index.dtype.kind in "iufmM"
        return dim if is_timed or type(index).__name__ in _DATED_INDEXES else None
    index = _index_of(y)
    levels = getattr(index, "levels", [index])
    dated = [k for k, level in enumerate(levels) if type(level).__name__ in _DATED_INDEXES]
    return index.get_level_values(dated[0]) if len(dated) == 1 else None


def given_times(name: str | None, rows: Any) -> Any:
    """Those of new rows, if they have the column or the index that the fitted ones had."""
    if library_of(rows) == "xarray":
        return rows[name].values if name in rows.coords else None
    if is_frame(table := wrap(rows, "X")) and name in table.columns:
        return table[name]
    return own_times(rows, None)


def _holds_dates(column: Any) -> bool:
    """Also as periods, or as ISO 8601 text."""
    column = column.head(_ROWS_LOOKED_AT)
    if date_kind(column) or str(getattr(column.to_native(), "dtype", "")).startswith("period"):
        return True
    if column.dtype != narwhals().String:
        return False
    texts = column.drop_nulls().to_list()
    return bool(texts) and all(isinstance(own, str) and _ISO_DATE.fullmatch(own) for own in texts)


def date_columns(frame: Any) -> list:
    """The names of those of any frame. A lazy one shows only its columns' types."""
    if (lazy := as_lazy_table(frame)) is not None:
        frame = lazy.empty()
    elif library_of(frame) == "pyspark":
        return [name for name, kind in frame.dtypes if kind.startswith(("date", "timestamp"))]
    frame = _native(getattr(frame, "_meta", frame) if library_of(frame) == "dask" else frame)
    if not is_tabular(frame) or not is_frame(table := wrap(frame, "y")):
        return []
    names = table.columns
    if library_of(frame) == "pandas":  # a wide frame's columns are slow to take one by one
        names = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]
    return [name for name in names if _holds_dates(table.get_column(name))]


def time_column(frame: Any, named: dict[str, Any]) -> str | None:
    """The frame's one column of dates, if a call with these arguments has no other times."""
    given = named.get("on"), getattr(named.get("window"), "on", None), named.get("dim")
    if any(value is not None for value in given) or own_times(frame, None) is not None:
        return None
    keys = named_columns(named.get("by"))
    names = [name for name in date_columns(frame) if name not in keys]
    return names[0] if len(names) == 1 and isinstance(names[0], str) else None


def _columns_of(tables: Collection) -> Iterator[Any]:
    for table in (wrap(own, "") for own in tables):
        yield from table.iter_columns() if is_frame(table) else [table]


def refuse_disorder(runner: Runner, source: Source, groups: Groups | None) -> None:
    """Rows with no times are taken in turn, unless their dates or their index speak against it.

    Sorting a table leaves its row numbers out of order, so a column that rises excuses those.
    """
    tables = [_native(own) for _, own in source.indexed if is_tabular(own)]
    tables = [own for own in tables if as_lazy_table(own) is None]
    dates = {name: wrap(own, "")[name] for own in tables for name in date_columns(own)}
    indexes = [index for index in map(_index_of, tables) if index is not None]
    index = indexes[0].get_level_values(-1) if indexes else None
    is_numbered = index is not None and index.dtype.kind in "iufmM"
    if not dates and (not is_numbered or index.is_monotonic_increasing):  # type: ignore[union-attr]
        return
    series = sort_rows(runner, len(tables[0]), groups, None)

    def rises(column: Any, must_move: bool = False) -> bool:
        with contextlib.suppress(TypeError, ValueError):
            times = read_times(as_key_column(column, "on"))[0][series.rows()]
            moves = np.isin(np.flatnonzero(times[1:] > times[:-1]) + 1, series.edges, invert=True)
            return in_order(times, series.edges) and bool(moves.any() or not must_move)
        return False

    if dates:
        if any(rises(own, True) for own in dates.values()) or all(map(rises, dates.values())):
            return
        raise ValueError(
            f"The rows are not in the order of {' or '.join(map(repr, dates))}. Name their times "
            "as on=; or, to take them in turn as they are, pass their numbers as on=."
        )
    assert index is not None
    others = (own for own in _columns_of(tables) if own.name != source.response_name)
    if rises(index) or (index.name is None and any(rises(own, True) for own in others)):
        return
    raise ValueError(
        "The rows are not in the order of their index. Pass their times as on=, which may be that "
        "index; or, to take them in turn as they are, call reset_index(drop=True) first."
    )
