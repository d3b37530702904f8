"""The spread of a cointegrating relation: y less its trend and its multiples of x."""

from typing import Any

import numpy as np

from ..._engine.machine import check_memory
from ..._engine.panels.dense import Dense, in_chunks
from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.frames import get_column, is_tabular, library_of, wrap
from ..._inputs.containers.source import Source, column_resolver, read_block
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.further import single_columns
from ..._inputs.keys.groups import plain_keys
from ..._results.rows.matching import read_new_rows
from ..._results.statistics import Statistics
from ..series.clocks import read_clocks
from ..series.given_rows import as_arguments, check_trend, place_in_time, refuse_windows
from ..series.reading import SeriesSample

DIM = "dim"  # in the memory of all pairs of a cube's series
WANTED = (
    "For all pairs, pass two or more series: the rows of a matrix, the columns of a frame, or a "
    "cube with one dimension beside dim=."
)


def cube_as_frame(cube: Any, options: dict[str, Any]) -> Any:
    """The pairs' axis is none of the cube's. Its times and its `dim` move into the options."""
    dim = options.pop("dim", None)
    cube = cube.to_dataarray() if hasattr(cube, "data_vars") else cube
    if cube.ndim != 2 or dim not in cube.dims:
        raise ValueError(WANTED)
    on = options.get("on")
    if isinstance(on, str):
        options["on"] = cube[on].to_numpy()
    elif on is None and dim in cube.indexes and cube[dim].dtype.kind in "iufm":
        options["on"] = cube[dim].to_numpy()
    return cube.transpose(dim, ...).to_pandas()


def keep_trends(given: SeriesSample, trend: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs and the settings that place a trend in time. It is 1 at y's first value.

    A formula's lags need that clock too.
    """
    coding = given.sample.source.coding
    if trend != "ct" and not (isinstance(coding, FormulaCoding) and coding.calls("lag")):
        return {}, {}
    data = given.sample.data
    outputs, settings = read_clocks(given, data)
    period = outputs["period"] = data.lengths().astype(float)

    def count_from_first(_: Any, dense: Dense) -> None:
        period[dense.fits] -= np.isnan(dense.y).argmin(axis=1)

    in_chunks(given.sample.runner, data, np.flatnonzero(period), count_from_first)
    return outputs, settings


def _periods(statistics: Statistics, source: Source, rows: int, positions: Any, on: Any) -> Any:
    """Each row's, since its fit's last; or None if the relation has no trend."""
    if statistics.description.settings["trend"] != "ct":
        return None
    placed = place_in_time(statistics, source, rows, positions, on)
    check_trend(placed)
    return placed.periods


def _less_relation(statistics: Statistics, y: np.ndarray, columns: list, coef: Any) -> np.ndarray:
    """`columns` are those of the terms after the intercept, and `coef` has a last axis of all."""
    columns = [1.0] * statistics.tables.has_intercept + columns
    spreads = y - sum(coef[..., k] * column for k, column in enumerate(columns))
    return np.where(np.isinf(spreads), np.nan, spreads)


def _of_given_pairs(statistics: Statistics, x: Any, y: Any, by: Any, on: Any) -> Any:
    description = statistics.description
    if (y is None) != isinstance(description.coding, FormulaCoding):
        raise TypeError("Pass x and y as they were fitted; or for a formula, only its frame.")
    refuse_windows(description)
    arguments = as_arguments(description, *((x, None) if y is None else (y, x)))
    rows = read_new_rows(statistics, with_response=True, by=by, on=on, **arguments)
    assert rows.source is not None
    columns = list(map(rows.as_given, single_columns(rows.data.regressors)))
    periods = _periods(statistics, rows.source, rows.shapes.rows, rows.positions, on)
    if periods is not None:
        periods = periods.reshape(-1, *[1] * len(rows.shapes.responses))
        columns.insert(0, periods + rows.per_row(statistics.period))
    y = rows.as_given(rows.data.response)
    return rows.label(_less_relation(statistics, y, columns, rows.per_row(statistics.coef)))


def _named_series(table: Any, names: np.ndarray) -> np.ndarray:
    """(series, n), from a frame's columns or a matrix's rows."""
    if is_tabular(table):
        frame = wrap(table, "x")
        spelt = {str(name): name for name in frame.columns}
        columns = (get_column(frame, spelt.get(str(name), name), "The fit") for name in names)
        return np.array([read_block(column, "x", "D").floats() for column in columns])
    matrix = as_block(table, "x", "D").floats()
    if matrix.ndim != 2 or names.dtype.kind != "i" or names.max(initial=0) >= len(matrix):
        raise ValueError("Pass the series of all pairs as they were fitted, in one table.")
    return matrix[names]


def _of_all_pairs(statistics: Statistics, table: Any, on: Any) -> np.ndarray:
    description = statistics.description
    shape = description.shape
    if library_of(table) == "xarray":
        options = {"dim": description.memory.get(DIM), "on": on}
        table = cube_as_frame(table, options)
        on = options["on"]
    frame = wrap(table, "x") if is_tabular(table) else None
    series = [_named_series(table, plain_keys(label.values)) for label in description.labels]
    rows = series[0].shape[-1]
    check_memory(4 * 8 * len(statistics.tables) * rows, "The spreads of these pairs")
    x, y = (
        own[label.code_array(shape)] for own, label in zip(series, description.labels, strict=True)
    )
    columns = [x]
    source = Source([], None, (), description.coding, resolve=column_resolver(frame))
    source.indexed = [("x", table)]
    if (periods := _periods(statistics, source, rows, None, on)) is not None:
        columns.insert(0, periods + statistics.period.reshape(*shape, 1))
    coef = statistics.coef.reshape(*shape, 1, len(description.terms))
    return _less_relation(statistics, y, columns, coef)


@np.errstate(all="ignore")
def spread(statistics: Statistics, x: Any, y: Any, by: Any, on: Any) -> Any:
    description = statistics.description
    if "by" in description.used or all(label.role != "group" for label in description.labels):
        return _of_given_pairs(statistics, x, y, by, on)
    if y is not None or by is not None:
        raise TypeError("The fits are of all pairs; pass only the table of their series.")
    return _of_all_pairs(statistics, x, on)
