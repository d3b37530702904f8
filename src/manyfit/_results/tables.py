"""Results as data frames and as xarray datasets."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._engine.machine import check_memory
from .._extras import require
from .._inputs.cubes import CubeCoding
from .._inputs.frames import library_of
from .._inputs.keys import key_array, plain_keys, take
from .._inputs.labels import Label
from .._status import status_name
from .description import Description
from .statistics import Statistics

PER_FIT = (
    *("nobs", "rank", "df_resid", "rss", "sigma", "r2", "r2_adj", "fstat", "f_pvalue"),
    *("loglik", "aic", "bic"),
)
# What only some estimators have.
OPTIONAL = (
    *("deviance", "null_deviance", "pseudo_r2", "dispersion", "iterations", "loss", "ar1"),
    *("alpha", "df_effective", "log_evidence"),
)


def per_fit(statistics: Statistics) -> dict[str, np.ndarray]:
    description = statistics.description
    names = [name for name in PER_FIT if not description.lacks(name)]
    names += ["scale"] * (description.estimator == "robust")
    return {
        name: getattr(statistics, name)
        for name in names + [n for n in OPTIONAL if n in statistics.tables.extras]
    }


def per_term(statistics: Statistics, level: float) -> dict[str, np.ndarray]:
    lacks = statistics.description.lacks
    columns = {
        n: getattr(statistics, n) for n in ("coef", "stderr", "tstat", "pvalue") if not lacks(n)
    }
    if not lacks("conf_int"):
        columns["lower"], columns["upper"] = statistics.bounds(level)
    return columns | {"estimable": statistics.estimable}


def _native(library: str, values: Any) -> Any:
    """A column of this library. One that came from it keeps its dtype."""
    if not isinstance(values, np.ndarray):
        if library_of(values.to_native()) == library:
            return values.to_native()
    module, (array, null) = sys.modules[library], key_array(values)
    if library == "pandas":
        if null is not None and array.dtype.kind in "iub":
            kind = (
                module.arrays.BooleanArray
                if array.dtype.kind == "b"
                else module.arrays.IntegerArray
            )
            return module.Series(kind(array, null))
        return module.Series(plain_keys(values))
    if library == "pyarrow":
        return module.array(array, mask=null)
    column = module.Series(plain_keys(values).tolist() if array.dtype == object else array)
    return column if null is None else column.scatter(np.flatnonzero(null), None)


def _gather(library: str, values: Any, codes: np.ndarray) -> Any:
    column = _native(library, values)
    if library == "pandas":
        return type(column)(column.array.take(codes), dtype=column.dtype, copy=False)
    return column.gather(codes) if library == "polars" else column.take(codes)


def _free_name(name: Any, taken: Any) -> Any:
    while name in taken:
        name = f"{name}_"
    return name


def build(
    description: Description, columns: dict[str, Any], terms: Sequence[str] | None = None
) -> Any:
    """The labels, then a term if there are any, then the columns: arrays or (values, codes).

    Keys keep their names. A column of ours that would clash gets a trailing underscore.
    """
    library, shape = description.library or "pandas", description.shape
    module, repeats = require(library, "frames"), 1 if terms is None else len(terms)
    check_memory(
        8 * math.prod(shape) * repeats * (len(columns) + len(description.labels)), "The table"
    )
    theirs = [label.name for label in description.labels if label.role in ("group", "date")]
    table: dict[Any, Any] = {}

    def add(name: Any, column: Any, own: bool) -> None:
        name = _free_name(name, [*table, *theirs] if own else table)
        table[name if library == "pandas" else str(name)] = (
            _gather(library, *column) if isinstance(column, tuple) else column
        )

    for label in description.labels:
        codes = np.repeat(np.broadcast_to(label.code_array(shape), shape).ravel(), repeats)
        add(
            label.name,
            codes if label.values is None else (label.values, codes),
            label.role not in ("group", "date"),
        )
    if terms is not None:
        add("term", (np.array(terms, object), np.tile(np.arange(repeats), math.prod(shape))), True)
    for name, column in columns.items():
        add(name, column, True)
    if library == "pandas":  # it would write through to the fit's arrays
        return module.DataFrame(
            {k: np.array(v) if isinstance(v, np.ndarray) else v for k, v in table.items()},
            copy=False,
        )
    return module.table(table) if library == "pyarrow" else module.DataFrame(table)


def tidy(statistics: Statistics, level: float) -> Any:
    columns = {name: values.ravel() for name, values in per_term(statistics, level).items()}
    return build(statistics.description, columns, statistics.description.terms)


def glance(statistics: Statistics) -> Any:
    names = np.array(
        [status_name(status) for status in range(int(statistics.status.max(initial=0)) + 1)], object
    )
    return build(
        statistics.description,
        per_fit(statistics) | {"status": (names, statistics.status.astype(np.int64))},
    )


def _axes_of(label: Label) -> list[int]:
    return (
        [label.codes]
        if isinstance(label.codes, int)
        else [k for k, size in enumerate(label.codes.shape) if size != 1]
    )


def _dimensions(description: Description) -> list:
    """An axis is named after its label, if it has just one or is of windows."""
    dims: list = []
    for axis in range(len(description.shape)):
        labels = [label for label in description.labels if _axes_of(label) == [axis]]
        labels = [label for label in labels if label.role == "row"] or labels
        if (
            description.varying("row")
            and isinstance(description.coding, CubeCoding)
            and labels
            and labels[0].role == "row"
        ):
            dims.append(description.coding.dim)
            continue
        name = (
            labels[0].name
            if len(labels) == 1
            else "group"
            if labels and labels[0].role == "group"
            else "fit"
        )
        dims.append(
            _free_name(name, dims + [k.name for k in description.labels if len(labels) != 1])
        )
    return dims


def to_xarray(statistics: Statistics, level: float) -> Any:
    description, xr = statistics.description, require("xarray", "xarray")
    shape, dims, coords = description.shape, _dimensions(description), {}
    kept = description.coding.coords if isinstance(description.coding, CubeCoding) else None
    for label in description.labels:
        axes = _axes_of(label)
        codes = label.code_array(shape).reshape([shape[axis] for axis in axes])
        values = (
            codes
            if label.values is None
            else plain_keys(take(label.values, codes.ravel())).reshape(codes.shape)
        )
        if kept is not None and label.name in kept.dims:
            chosen = (
                values
                if label.values is None
                else kept.get_index(label.name).get_indexer(values.ravel()).reshape(codes.shape)
                if not isinstance(label.codes, int)
                else codes
            )
            kept = (
                kept
                if isinstance(label.codes, int)
                else kept.isel(
                    {label.name: xr.DataArray(chosen, dims=[dims[axis] for axis in axes])}
                )
            )
        elif label.values is not None or not isinstance(label.codes, int):
            coords[label.name] = ([dims[axis] for axis in axes], values)
    taken = [*dims, *coords, *([] if kept is None else kept.coords)]
    term, variables = _free_name("term", taken), {}
    for name, values in (
        per_term(statistics, level) | per_fit(statistics) | {"status": statistics.status}
    ).items():
        variables[_free_name(name, taken)] = (
            [*dims, term][: len(shape) + values.ndim - 1],
            np.array(values).reshape((*shape, *values.shape[1:])),
        )
    dataset = xr.Dataset(variables, coords | {term: list(description.terms)})
    return dataset if kept is None else dataset.assign_coords(kept.copy(deep=True).coords)
