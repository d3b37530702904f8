"""Runs the kernels that fit curves and evaluate them."""

import numpy as np

from .._kernels import curves
from .._kernels.curve_model import Curve
from .._kernels.problems import Work
from .data import Data
from .describe import describe
from .iteration import capacity, with_statistics
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each
from .tables import Tables, allocate


def fit_curves(
    runner: Runner, data: Data, curve: Curve, starts: np.ndarray, max_iter: int
) -> Tables:
    problems = describe(data, runner.stop)
    statistics = np.empty((data.count, len(curves.STATISTICS)))
    tables = Tables(allocate(data.count, starts.shape[-1], False, problems.weighted), {})
    tables.results.coef[:] = starts

    def run(work: Work) -> int:
        work = work._replace(spread=False)
        return call(
            curves.fit_curves,
            problems,
            work,
            capacity(data, work),
            curve,
            max_iter,
            tables.results,
            statistics,
        )

    tables.seen = for_each(runner, data, run, effort=200 * starts.shape[-1])
    return with_statistics(tables, curves.STATISTICS, statistics)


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
