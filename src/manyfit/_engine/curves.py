"""Runs the kernels that fit curves and evaluate them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import curves
from .._kernels.curve_model import Curve
from .._kernels.curve_search import Search, search_curves
from .._kernels.problems import Work
from .data import Data
from .describe import describe
from .iteration import capacity, with_statistics
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each
from .tables import Tables, allocate

_LEAST_SEARCHING_ITERATIONS = 100  # a lower max_iter asks for less work than a search would be


def fit_curves(
    runner: Runner,
    data: Data,
    curve: Curve,
    starts: np.ndarray,
    trusted: bool,
    draws: Callable[[], np.ndarray],
    max_iter: int,
) -> Tables:
    """Search for every fit's start or, if the starts are `trusted`, only where they fail."""
    problems, count = describe(data, runner.stop), starts.shape[-1]
    statistics = np.empty((data.count, curves.DOUBT + 1))
    results = allocate(data.count, count, False, problems.weighted)
    results.coef[:] = starts

    def each(fits: np.ndarray | None, effort: int, kernel: Callable, *arguments: Any) -> int:
        def run(work: Work) -> int:
            work = work._replace(spread=False)
            return call(kernel, problems, work, capacity(data, work), curve, *arguments)

        return for_each(runner, data, run, fits, effort * count)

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
    return with_statistics(Tables(results, {}, seen), curves.STATISTICS, statistics)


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
    out, problems = np.full((count, wanted * data.rows), np.nan), describe(data, runner.stop)
    lines = numbers // (ranges * data.repeats) * data.repeats + numbers % data.repeats

    def run(work: Work) -> int:
        work = work._replace(spread=False)
        return call(
            curves.apply_curves,
            problems,
            work,
            capacity(data, work),
            curve,
            coef,
            models,
            lines,
            out,
        )

    if out.size and len(coef):
        for_each(runner, data, run, effort=10 * wanted)
    return out.reshape(count, wanted, data.rows)
