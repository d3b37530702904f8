"""Runs the kernels that fit curves and evaluate them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine.data import Data
from ..._engine.iteration import Sheet, for_each_resident
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.tables import Tables, allocate
from ..._spec import Spec
from . import kernel as curves
from .points import Curve
from .search import Search, search_curves

_LEAST_SEARCHING_ITERATIONS = 100  # a lower max_iter asks for less work than a search would be


def fit_curves(
    runner: Runner,
    spec: Spec,
    data: Data,
    curve: Curve,
    starts: np.ndarray,
    trusted: bool,
    draws: Callable[[], np.ndarray],
    max_iter: int,
) -> Tables:
    """Search for every fit's start or, if the starts are `trusted`, only where they fail."""
    count = starts.shape[-1]
    results = allocate(data.count, count, False, data.weights is not None)
    results.coef[:], sheet = starts, Sheet(spec, [*curves.STATISTICS, "doubt"], Tables(results, {}))
    statistics = sheet.table

    def each(fits: np.ndarray | None, effort: int, kernel: Callable, *arguments: Any) -> int:
        return for_each_resident(
            runner, data, kernel, curve, *arguments, effort=effort * count, spreads=False, fits=fits
        )

    def descend(fits: np.ndarray | None) -> int:
        return each(fits, 200, curves.fit_curves, max_iter, results, statistics)

    seen, doubtful = 0, None
    if trusted:
        seen = descend(None)
        searches = max_iter >= _LEAST_SEARCHING_ITERATIONS
        doubtful = np.flatnonzero((statistics[:, curves.DOUBT] > 0) & searches)
    if doubtful is None or len(doubtful):
        search = Search(draws(), np.array(starts, order="C"), trusted, max_iter)
        each(doubtful, 2000, search_curves, search, results.coef)
        seen |= descend(doubtful)
    tables = sheet.close(seen)
    del tables.outputs["doubt"]
    return tables


def apply_curves(
    runner: Runner,
    data: Data,
    curve: Curve,
    coef: np.ndarray,
    models: np.ndarray,
    derivatives: bool,
) -> np.ndarray:
    """As (lines, the value and then each derivative, rows). Problems that differ only in their
    ranges of rows share a line.
    """
    wanted = 1 + derivatives * coef.shape[1]
    ranges = 1 if data.starts is None else max(len(data.starts), 1)
    count, numbers = data.count // ranges, np.arange(data.count)
    check_memory(8 * count * wanted * data.rows, f"{data.rows:,} rows for each of {count:,} fits")
    out = np.full((count, wanted * data.rows), np.nan)
    lines = numbers // (ranges * data.repeats) * data.repeats + numbers % data.repeats

    if out.size and len(coef):
        arguments = curve, coef, models, lines, out
        for_each_resident(
            runner, data, curves.apply_curves, *arguments, effort=10 * wanted, spreads=False
        )
    return out.reshape(count, wanted, data.rows)
