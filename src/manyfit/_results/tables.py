"""Results as data frames and as xarray datasets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._engine.machine import check_memory
from .._extras import require
from .._inputs.containers.labels import free_name
from .._inputs.keys.columns import native_column
from .._inputs.keys.groups import plain_keys, take
from .._status import status_name
from .description import Description
from .statistics import Statistics

_PER_FIT = (
    *("nobs", "rank", "df_resid", "rss", "sigma", "r2", "r2_adj", "fstat", "f_pvalue"),
    *("loglik", "aic", "bic"),
)


def least_of_each(values: np.ndarray) -> np.ndarray:
    """A headline with several values for a fit shows the smallest."""
    return values.min(axis=1, initial=np.inf) if values.ndim > 1 else values


def fit_columns(statistics: Statistics) -> dict[str, np.ndarray]:
    description = statistics.description
    names = [name for name in _PER_FIT if not description.lacks(name)]
    outputs = statistics.public_outputs()
    names += [
        output.name
        for output in outputs
        if output.headline or getattr(statistics, output.name).ndim == 1
    ]
    return {name: least_of_each(getattr(statistics, name)) for name in names}


def estimate_columns(statistics: Statistics, level: float) -> dict[str, np.ndarray]:
    lacks = statistics.description.lacks
    columns = {
        n: getattr(statistics, n) for n in ("coef", "stderr", "tstat", "pvalue") if not lacks(n)
    }
    if not lacks("conf_int"):
        columns["lower"], columns["upper"] = statistics.bounds(level)
    return columns | {"estimable": statistics.estimable}


def _gather(library: str, values: Any, codes: np.ndarray) -> Any:
    column = native_column(library, values)
    if library == "pandas":
        return type(column)(column.array.take(codes), dtype=column.dtype, copy=False)
    return column.gather(codes) if library == "polars" else column.take(codes)


def _with_nulls(library: str, column: np.ndarray) -> Any:
    """Polars and Arrow take NaN for a number, which sorts first or last and is never dropped."""
    if library == "pandas":
        return np.array(column)  # or it would write through to the fit's arrays
    if column.dtype.kind != "f" or not np.isnan(column.max(initial=0)):
        return column
    module = require(library, "frames")
    if library == "polars":
        return module.Series(column, nan_to_null=True)
    return module.array(column, mask=np.isnan(column))


def build(
    description: Description,
    columns: dict[str, Any],
    terms: Sequence[str] | None = None,
    fits: np.ndarray | None = None,
) -> Any:
    """The labels, then a term if there are any, then the columns: arrays or (values, codes).

    `fits` says whose each row is, if they do not come in turn. Keys keep their names. A column of
    ours that would clash gets a trailing underscore.
    """
    library = description.library or "pandas"
    shape = description.shape
    module = require(library, "frames")
    repeats = 1 if terms is None else len(terms)
    check_memory(
        8 * math.prod(shape) * repeats * (len(columns) + len(description.labels)), "The table"
    )
    keys = [label.name for label in description.labels if label.role in ("group", "date")]
    table: dict[Any, Any] = {}

    def add(name: Any, column: Any, is_key: bool = False) -> None:
        name = free_name(name, table if is_key else [*table, *keys])
        table[name if library == "pandas" else str(name)] = (
            _gather(library, *column) if isinstance(column, tuple) else _with_nulls(library, column)
        )

    for label in description.labels:
        codes = np.repeat(np.broadcast_to(label.code_array(shape), shape).ravel(), repeats)
        codes = codes if fits is None else codes[fits]
        values = codes if label.values is None else (label.values, codes)
        add(label.name, values, is_key=label.role in ("group", "date"))
    if terms is not None:
        add("term", (np.array(terms, object), np.tile(np.arange(repeats), math.prod(shape))))
    for name, column in columns.items():
        add(name, column)
    if library == "pandas":
        return module.DataFrame(table, copy=False)
    return module.table(table) if library == "pyarrow" else module.DataFrame(table)


def tidy(statistics: Statistics, level: float, terms: slice = slice(None)) -> Any:
    columns = {
        k: values[:, terms].ravel() for k, values in estimate_columns(statistics, level).items()
    }
    return build(statistics.description, columns, statistics.description.terms[terms])


def wide(statistics: Statistics, level: float) -> Any:
    """A row for each fit: each term's columns, and then those of `glance`."""
    columns = estimate_columns(statistics, level)
    terms = statistics.description.terms
    del columns["estimable"]
    named: dict[str, Any] = {}
    for name, values in columns.items():
        for term, column in zip(terms, values.T, strict=True):
            named[free_name(f"{name}_{term}", named)] = column
    return glance(statistics, named)


def by_row(description: Description, fits: np.ndarray, axis: int, columns: dict[str, Any]) -> Any:
    """A row for each of the rows along this axis and each of its fits, if it has any."""
    fits, *arrays = np.broadcast_arrays(fits, *map(np.asarray, columns.values()))
    rows = np.broadcast_to(
        np.arange(fits.shape[axis]).reshape(-1, *[1] * (fits.ndim - axis - 1)), fits.shape
    )
    kept = fits >= 0
    named = {"row": rows[kept]} | {
        name: column[kept] for name, column in zip(columns, arrays, strict=True)
    }
    return build(description, named, fits=fits[kept])


def status_column(status: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By name, as `build` takes it."""
    codes = status.astype(np.int64)
    return np.array([status_name(code) for code in range(codes.max(initial=0) + 1)], object), codes


def glance(statistics: Statistics, first: dict[str, Any] | None = None) -> Any:
    """A row for each fit, after any `first` columns."""
    columns = (first or {}) | fit_columns(statistics) | {"status": status_column(statistics.status)}
    return build(statistics.description, columns)


def _dimensions(description: Description) -> list:
    """An axis is named after its label, if it has just one or is of windows."""
    cube = description.cube
    dims = [None] * len(description.shape) if cube is None else description.cube_dims()
    for axis in [axis for axis, dim in enumerate(dims) if dim is None]:
        labels = [label for label in description.labels if label.axes() == [axis]]
        labels = [label for label in labels if label.role == "row"] or labels
        if cube is not None and description.varying("row"):
            dims[axis] = cube.dim
        elif len(labels) == 1:
            dims[axis] = free_name(labels[0].name, dims)
        else:
            name = "group" if labels and labels[0].role == "group" else "fit"
            dims[axis] = free_name(name, dims + [label.name for label in description.labels])
    return dims


def _coordinates(description: Description, dims: list) -> dict[Any, Any]:
    cube = description.cube
    coords = {} if cube is None else dict(cube.coords.copy(deep=True).coords)
    for label in description.labels:
        counts = label.values is None and isinstance(label.codes, int)
        if counts or (cube is not None and label.role in ("batch", "response", "setting")):
            continue
        axes = label.axes()
        values = codes = label.code_array(description.shape).reshape(
            [description.shape[k] for k in axes]
        )
        if label.values is not None:
            values = plain_keys(take(label.values, codes.ravel())).reshape(codes.shape)
        coords[label.name] = [dims[axis] for axis in axes], values
    return coords


def as_dataset(description: Description, arrays: dict[str, Any], terms: Any) -> Any:
    """The arrays have the fits' axes, and some have one for the terms."""
    dims = _dimensions(description)
    coords = _coordinates(description, dims)
    term = free_name("term", [*dims, *coords])
    variables = {
        free_name(name, [*dims, *coords]): ([*dims, term][: np.ndim(values)], np.array(values))
        for name, values in arrays.items()
    }
    coords |= {} if terms is None else {term: list(terms)}
    return require("xarray", "xarray").Dataset(variables, coords)


def to_xarray(statistics: Statistics, level: float) -> Any:
    description = statistics.description
    columns = estimate_columns(statistics, level) | fit_columns(statistics)
    columns["status"] = statistics.status
    arrays = {k: v.reshape((*description.shape, *v.shape[1:])) for k, v in columns.items()}
    return as_dataset(description, arrays, description.terms)
