"""X in the periods to come, as a row of (step, column) for each fit, or one for all."""

import math
from typing import Any

import numpy as np

from ..._engine.grouping import positions_within
from ..._engine.machine import check_memory
from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.frames import is_tabular, library_of, wrap
from ..._inputs.containers.lazy_tables import collected
from ..._inputs.keys.groups import as_key_column
from ..._inputs.keys.series import read_times
from ..._results.rows.matching import read_new_rows
from ..._results.rows.new_rows import NewRows
from ..._results.selection import keyed_axis
from ..._results.statistics import Statistics

_TIME_ROUNDING = 0.2  # of a step: decimal years stray from their grid


def _from_array(statistics: Statistics, X: Any, steps: int) -> np.ndarray:
    description = statistics.description
    shape = description.shape
    columns = description.inputs or 0
    values = as_block(X, "X", description.coding.time_unit).floats()
    given = values.shape
    if columns == 1 and given in ((steps,), (*shape, steps)):
        values = values[..., None]
    if values.shape not in ((steps, columns), (*shape, steps, columns)):
        raise ValueError(
            f"X has shape {given}. For {steps} steps of {columns} regressors it must be "
            f"{(steps, columns)}" + (f", or {(*shape, steps, columns)}." if shape else ".")
        )
    return values.reshape(-1, steps * columns)


def _given_times(rows: NewRows, X: Any) -> np.ndarray | None:
    """Those of the new rows, if they have the column or the index that the fitted ones had."""
    assert rows.source is not None
    name = rows.statistics.description.used.get("on")
    if isinstance(name, str):
        has_column = name in (X.coords if library_of(X) == "xarray" else wrap(X, "X").columns)
        column = rows.source.resolve(name, "on") if has_column else None
    else:
        is_dated = type(getattr(X, "index", None)).__name__ in ("DatetimeIndex", "PeriodIndex")
        column = X.index if is_dated else None
    if column is None:
        return None
    times, null = read_times(as_key_column(column, "on"))
    if null is None or times.dtype.kind in "mM":
        return times if null is None else np.where(null, np.array("NaT", times.dtype), times)
    return np.where(null, np.nan, times)


def _groups_of_fits(statistics: Statistics) -> tuple[np.ndarray, int]:
    """Each fit's group, and their number."""
    description = statistics.description
    if not description.varying("group"):
        return np.zeros(len(statistics.tables), np.int64), 1
    axis = keyed_axis(description)
    places = np.unravel_index(np.arange(len(statistics.tables)), description.shape)
    return places[axis], description.shape[axis]


def _rows_in_turn(groups: np.ndarray, count: int, steps: int) -> np.ndarray:
    """For each group its rows, as (groups, steps); −1 if it has none."""
    known = np.flatnonzero(groups >= 0)
    sizes = np.bincount(groups[known], minlength=count)
    if len(wrong := sizes[(sizes != steps) & (sizes > 0)]):
        raise ValueError(
            f"X has {wrong[0]:,} rows for a series, and there are {steps} steps. Pass one row for "
            "each step, in turn, or add the column of the rows' times."
        )
    rows = np.full((count, steps), -1)
    order = known[np.argsort(groups[known], kind="stable")]
    rows[groups[order], positions_within(sizes)] = order
    return rows


def _rows_at_times(
    groups: np.ndarray, given: np.ndarray, owners: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """For each fit and step, the row of its group at that time; or −1."""
    if (given.dtype.kind in "mM") != (wanted.dtype.kind in "mM"):
        raise TypeError("Of X's times and the series', only one holds dates; pass the same kind.")
    distinct, codes = np.unique(given, return_inverse=True)
    slack = 0 * (distinct[:1] - distinct[:1])
    if given.dtype.kind == "f" and len(distinct) > 1:
        slack = _TIME_ROUNDING * np.fmin.reduce(np.diff(distinct), keepdims=True)
    places = np.searchsorted(distinct, wanted - slack)
    is_given = np.abs(distinct.take(places, mode="clip") - wanted) <= slack
    known = np.flatnonzero((groups >= 0) & (given == given))
    keys, first = np.unique(groups[known] * len(distinct) + codes[known], return_index=True)
    if len(keys) < len(known):
        raise ValueError("X has several rows of one series for the same time.")
    sought = owners[:, None] * len(distinct) + places
    found = np.searchsorted(keys, sought)
    is_given &= np.append(keys, -1)[found] == sought
    return np.where(is_given, np.append(known[first], -1)[found], -1)


def _from_labelled(statistics: Statistics, X: Any, steps: int, times: Any) -> np.ndarray:
    description = statistics.description
    if description.varying("row"):
        raise TypeError("For fits of windows, pass X as an array of (*shape, steps, columns).")
    rows = read_new_rows(statistics, X)
    data = rows.data
    if not data.rows:
        raise ValueError("X has no rows; pass one for each step.")
    groups = np.zeros(data.rows, np.int64) if rows.positions is None else rows.positions
    owners, count = _groups_of_fits(statistics)
    given = None if times is None else _given_times(rows, X)
    if given is None:
        chosen = _rows_in_turn(groups, count, steps)[owners]
    else:
        chosen = _rows_at_times(groups, given, owners, times)
        if (chosen < 0).all() and chosen.size:
            raise ValueError(f"X has no row at the time of any forecast, such as {times[0, 0]}.")
    places = list(np.unravel_index(np.arange(len(owners)), description.shape or (1,)))
    if rows.positions is not None:
        del places[keyed_axis(description)]
    columns = []
    for block in data.regressors:
        sizes = block.values.shape[:-2]
        index = [own[:, None] % size for own, size in zip(places, sizes, strict=False)]
        columns.append(block.at((*index, chosen)).floats())
    values = np.where(chosen[..., None] >= 0, np.concatenate(columns, axis=-1), np.nan)
    return values.reshape(len(owners), math.prod(values.shape[1:]))


def read_future(statistics: Statistics, X: Any, steps: int, times: Any) -> np.ndarray:
    """`times` are the forecasts', as (fits, steps), if they have any."""
    description = statistics.description
    if not description.inputs:
        if X is not None:
            raise ValueError("X was passed, but the fit has no regressors beside its lags.")
        return np.empty((1, 0))
    if X is None:
        raise TypeError(
            f"The fit has regressors, so a forecast needs their values: forecast({steps}, X=...)."
        )
    check_memory(8 * len(statistics.tables) * steps * description.inputs, "X for each forecast")
    X = collected(X)
    if is_tabular(X) or library_of(X) == "xarray":
        return _from_labelled(statistics, X, steps, times)
    return np.ascontiguousarray(_from_array(statistics, X, steps))
