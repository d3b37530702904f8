"""Runs the kernels that fit curves by least squares, and that evaluate them.

A fit goes only as far down this list as it must.

1. Gauss–Newton on the normal equations, for a traced model with a start from the caller.
2. Levenberg–Marquardt on QR, where that is not clearly right.
3. A search for a better start, and then step 2 again, where the optimum is in doubt.

Without a start from the caller, every fit begins at step 3.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import OutputTable, first_pass, for_each_resident
from ..._engine.tables import Tables, allocate
from ..._engine.tracing.likelihood import fit_likelihood
from ..._kernels.batch.results import BOUNDARY, CENTRED, RANK_SHIFT, STATUS_BITS
from ..._spec import Spec
from . import kernel
from .cycles import Cycle, strongest_cycles
from .features import PEAKS
from .losses import as_key, squares_likelihood
from .models import Model
from .points import Curve
from .search import POOR, Search, search_curves

LEAST_SEARCHING_ITERATIONS = 100  # a lower max_iter asks for less work than a search would be
_QUICK_STEPS = 25
_WELL_CONDITIONED = 1e-5  # a least pivot with which the normal equations keep ten digits
_NOISY = 1e-9  # residuals under this share of y's squares need the careful test for a perfect fit
_SAFE_SQUARES = 1e200  # within this factor of 1, y's sums of squares neither overflow nor vanish
# For the scheduler: the work for each parameter in least-squares fits, and a summary's in cycles.
_EVALUATION_EFFORT = 10
_DESCENT_EFFORT = 50
_SEARCH_EFFORT = 1000
_SUMMARY_CYCLES = 300


class Method(NamedTuple):
    model: Model
    bounds: np.ndarray
    starts: np.ndarray  # a row for each fit
    trusted: bool  # the caller chose them
    max_iter: int

    def distinct_starts(self) -> np.ndarray:
        """One row, if that is broadcast to all the fits."""
        return np.ascontiguousarray(self.starts if self.starts.strides[0] else self.starts[:1])


def _descend_quickly(
    runner: Runner, spec: Spec, data: Data, method: Method
) -> tuple[OutputTable, np.ndarray]:
    """Gauss–Newton on the normal equations. Also returns the fits that it leaves in doubt."""
    model = method.model
    likelihood = squares_likelihood(model, as_key(method.bounds))
    steps = min(method.max_iter, _QUICK_STEPS)
    starts = method.distinct_starts()
    found = fit_likelihood(runner, data, likelihood, model.count, steps, None, starts)
    tables = found.tables
    output_table = OutputTable(spec, kernel.STATISTICS, Tables(tables.results, {}))
    sure = np.empty(data.count, bool)

    @np.errstate(all="ignore")
    def summarise(first: int, stop: int) -> None:
        fits = slice(first, stop)
        status = tables.flags[fits] & STATUS_BITS
        rss = -2 * tables.outputs["loglik"][fits]
        df = tables.nobs[fits] - tables.outputs["parameters"][fits]
        tss = found.means[fits, 0] ** 2 * found.weight[fits]
        squares = found.means[fits, 1] * found.weight[fits]
        scale = np.sqrt(rss / df)

        sound = (status == 0) & (found.least_pivot[fits] > _WELL_CONDITIONED) & (df > 0)
        ordinary = (rss <= POOR * tss) & (rss > _NOISY * squares)
        in_range = (squares > 1 / _SAFE_SQUARES) & (squares < _SAFE_SQUARES)
        sure[fits] = sound & ordinary & in_range

        failed = status & ~BOUNDARY != 0
        np.copyto(tables.coef[fits], method.starts[fits], where=failed[:, None])
        tables.stderr[fits] *= scale[:, None]
        tables.residual_norm[fits] = np.sqrt(rss)
        tables.explained_norm[fits] = np.sqrt(tss - rss)
        tables.flags[fits] = CENTRED | model.count << RANK_SHIFT
        output_table.values[fits, kernel.ERROR_SCALE] = scale
        output_table.values[fits, kernel.R2] = 1 - rss / tss
        output_table.values[fits, kernel.ITERATIONS] = tables.outputs["iterations"][fits]
        output_table.values[fits, kernel.RESPONSE_NORM] = np.sqrt(squares)
        output_table.values[fits, kernel.DOUBT] = 0

    runner.split(summarise, data.count, _SUMMARY_CYCLES)
    return output_table, np.flatnonzero(~sure)


def _run(
    runner: Runner,
    data: Data,
    fits: np.ndarray | None,
    effort: int,
    entry: Callable,
    *arguments: Any,
) -> int:
    """On the listed fits, or on all for None. Returns the union of their flags."""
    if fits is not None and not len(fits):
        return 0
    return for_each_resident(
        runner, data, entry, *arguments, effort=effort, spreads=False, fits=fits
    )


def _descend(
    runner: Runner, data: Data, method: Method, output_table: OutputTable, fits: np.ndarray | None
) -> int:
    """Levenberg–Marquardt, from the output_table's coefficients."""
    curve = method.model.curve(method.bounds)
    arguments = (
        curve,
        method.max_iter,
        method.distinct_starts(),
        output_table.tables.results,
        output_table.values,
    )
    effort = _DESCENT_EFFORT * method.model.count
    return _run(runner, data, fits, effort, kernel.fit_curves, *arguments)


def _has_cycle(
    cycles: list[Cycle], coef: np.ndarray, peak: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Whether one of each fit's sines is at its periodogram's peak."""
    rates = [cycle.factor * np.abs(coef[:, cycle.parameter]) ** cycle.power for cycle in cycles]
    return (np.abs(rates - peak) < width).any(axis=0)


def _plan_search(
    runner: Runner, data: Data, method: Method, output_table: OutputTable, cycles: list[Cycle]
) -> tuple[np.ndarray | None, np.ndarray]:
    """The fits that need a search, or None for all; and the logs of their periodograms' peaks."""
    log_peaks = np.zeros((data.count, PEAKS))
    if not method.trusted:
        if cycles:
            log_peaks[:] = np.log(strongest_cycles(runner, data, cycles[0].predictor)[0])
        return None, log_peaks

    doubtful = output_table.values[:, kernel.DOUBT] > 0
    if cycles:  # a trend can explain nearly all, whatever the sine does
        line = first_pass(runner, data.replace(intercept=True))
        poor = output_table.tables.residual_norm > np.sqrt(POOR) * line.residual_norm
        if (doubtful | poor).any():
            peaks, width = strongest_cycles(runner, data, cycles[0].predictor)
            log_peaks[:] = np.log(peaks)
            doubtful |= poor & ~_has_cycle(cycles, output_table.tables.coef, peaks[:, 0], width)
    return np.flatnonzero(doubtful & (method.max_iter >= LEAST_SEARCHING_ITERATIONS)), log_peaks


@np.errstate(all="ignore")
def fit_curves(runner: Runner, spec: Spec, data: Data, method: Method) -> Tables:
    model = method.model
    fixed = method.bounds[0] == method.bounds[1]
    fits: np.ndarray | None = None
    if method.trusted and not model.obstacle and not fixed.any():
        output_table, fits = _descend_quickly(runner, spec, data, method)
    else:
        results = allocate(data.count, model.count, False, data.weights is not None)
        results.coef[:] = method.starts
        output_table = OutputTable(spec, kernel.STATISTICS, Tables(results, {}))
    seen = _descend(runner, data, method, output_table, fits) if method.trusted else 0

    cycles = [cycle for cycle in model.cycles if not fixed[cycle.parameter]]
    fits, log_peaks = _plan_search(runner, data, method, output_table, cycles)
    if fits is None or len(fits):
        recipes = model.recipes(tuple(fixed.tolist()))
        starts = np.array(method.starts, order="C")
        search = Search(recipes, starts, log_peaks, method.trusted, bool(cycles), method.max_iter)
        arguments = model.curve(method.bounds), search, output_table.tables.coef
        _run(runner, data, fits, _SEARCH_EFFORT * model.count, search_curves, *arguments)
        seen |= _descend(runner, data, method, output_table, fits)
    tables = output_table.close(seen)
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
    """Evaluate each problem's rows with the row of `coef` that `models` gives it.

    Returns (lines, the value and then any derivatives, rows). Problems that differ only in their
    ranges of rows share a line.
    """
    wanted = 1 + coef.shape[1] if derivatives else 1
    ranges = 1 if data.starts is None else max(len(data.starts), 1)
    count = data.count // ranges
    numbers = np.arange(data.count)
    lines = numbers // (ranges * data.repeats) * data.repeats + numbers % data.repeats
    check_memory(8 * count * wanted * data.rows, f"{data.rows:,} rows for each of {count:,} fits")
    out = np.full((count, wanted * data.rows), np.nan)
    if out.size and len(coef):
        effort = _EVALUATION_EFFORT * wanted
        _run(runner, data, None, effort, kernel.apply_curves, curve, coef, models, lines, out)
    return out.reshape(count, wanted, data.rows)
