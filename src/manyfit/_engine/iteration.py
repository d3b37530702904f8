"""Estimators that solve again, from least squares or from a curve's start."""

from collections.abc import Callable, Sequence

import numpy as np

from .._kernels import curves, glm, gls, quantile, robust, shrink, tls
from .._kernels.curve_model import Curve
from .._kernels.iterate import Method
from .._kernels.lanes import WIDTH
from .._kernels.problems import BLOCK, Problems, Work
from .._kernels.results import NOBS, POSTPONED, RANK_SHIFT
from .data import Data
from .describe import describe
from .least_squares import fit_separately
from .machine import check_memory
from .models import unit_contrasts
from .runner import Runner, call
from .schedule import for_each, members
from .tables import Tables, allocate


def capacity(data: Data, work: Work) -> int:
    """Room for the longest of the work's problems, in one lane."""
    longest = data.rows
    if data.starts is not None and data.stops is not None:
        ranges = members(work) // data.repeats % len(data.starts)
        longest = int((data.stops[ranges] - data.starts[ranges]).max(initial=0))
    return longest // WIDTH + 2 * BLOCK + longest // (WIDTH * BLOCK) if work.spread else longest + 1


def _first_pass(runner: Runner, data: Data, weighted: bool = False) -> tuple[Tables, Problems]:
    """Least squares, with a factor for each fit to overwrite."""
    problems = describe(data, runner.stop)
    results = allocate(data.count, data.width, data.intercept, weighted or problems.weighted)
    plain = data.replace(extras=())
    fit_separately(runner, plain, describe(plain, runner.stop), results)
    return Tables(results, {}, 0), problems


def _name(tables: Tables, names: Sequence[str], statistics: np.ndarray) -> Tables:
    tables.extras |= {name: statistics[:, k] for k, name in enumerate(names)}
    if "iterations" in names:
        tables.extras["iterations"] = np.nan_to_num(tables.extras["iterations"]).astype(np.int64)
    return tables


def _iterate(
    runner: Runner,
    data: Data,
    kernel: Callable,
    method: Method,
    names: Sequence[str],
    effort: float,
) -> Tables:
    """A tile does not wait long for its last lanes: they start again, together with each other."""
    (tables, problems), statistics = _first_pass(runner, data), np.empty((data.count, len(names)))

    def run(work: Work, patient: bool) -> int:
        own = method._replace(patient=patient)
        return call(kernel, problems, work, capacity(data, work), own, tables.results, statistics)

    def rounds(work: Work) -> int:
        seen = run(work, False)
        if seen & POSTPONED:
            fits = members(work)
            fits = fits[tables.results.flags[fits] & POSTPONED != 0]
            seen |= run(Work(fits, 0, len(fits), work.spread), True)
        return seen

    tables.seen = for_each(runner, data, rounds, effort=effort / 4)  # longer tasks fill round two
    return _name(tables, names, statistics)


def _errors_from_meat(runner: Runner, tables: Tables, meats: np.ndarray) -> Tables:
    tables.extras["meat"] = meats
    errors = unit_contrasts(runner, tables, tables.extras["error_scale"], ["stderr"]).stderr
    tables.results.stderr[:] = np.where(np.isnan(tables.results.coef), np.nan, errors)
    return tables


def _new_meats(data: Data) -> np.ndarray:
    return np.empty((data.count, (data.width + 1) * (data.width + 2) // 2))


def fit_glm(runner: Runner, data: Data, method: Method) -> Tables:
    """`data.extras` is the offset, or empty."""
    return _iterate(
        runner, data, glm.fit_glm, method, glm.STATISTICS, 200 if method.tuning < 0 else 30
    )


def fit_robust(runner: Runner, data: Data, method: Method) -> Tables:
    return _iterate(runner, data, robust.fit_robust, method, robust.STATISTICS, 60)


def _unit_bandwidth(count: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Hall and Sheather's, on the scale of standard normal residuals."""
    from scipy.special import ndtri

    z = ndtri(q)
    half = (
        1.5
        * ndtri(0.975) ** 2
        * np.exp(-z * z)
        / (2 * np.pi * (2 * z * z + 1) * np.maximum(count, 1))
    ) ** (1 / 3)
    inside = half < np.minimum(q, 1 - q)  # beyond that, the same width to first order
    return np.where(
        inside, ndtri(q + half) - ndtri(q - half), 2 * half * np.sqrt(2 * np.pi) * np.exp(z * z / 2)
    )


def fit_quantile(runner: Runner, data: Data, q: np.ndarray, max_iter: int) -> Tables:
    """`q` has a value for each fit."""
    (tables, problems), meats = _first_pass(runner, data), _new_meats(data)
    statistics = np.empty((data.count, len(quantile.STATISTICS)))
    count, rank = tables.results.summary[:, NOBS], tables.results.flags >> RANK_SHIFT
    beyond = count * np.minimum(q, 1 - q)  # with fewer rows than terms, the tail is not seen at all
    settings = np.column_stack(
        [q, np.where(beyond > rank - 1e-9, _unit_bandwidth(count, q), np.nan)]
    )

    def run(work: Work) -> int:
        return call(
            quantile.fit_quantile,
            problems,
            work,
            capacity(data, work),
            max_iter,
            settings,
            tables.results,
            statistics,
            meats,
        )

    tables.seen = for_each(runner, data, run, effort=80)
    return _errors_from_meat(runner, _name(tables, quantile.STATISTICS, statistics), meats)


def fit_gls(runner: Runner, data: Data, errors: gls.Errors) -> Tables:
    (tables, problems) = _first_pass(runner, data, weighted=True)
    names = () if errors.size else gls.STATISTICS
    statistics = np.empty((data.count, len(names)))

    def run(work: Work) -> int:
        work = work._replace(spread=False)
        return call(
            gls.fit_gls, problems, work, capacity(data, work), errors, tables.results, statistics
        )

    longest = int(data.lengths().max(initial=0)) if data.starts is not None else data.rows
    tables.seen = for_each(
        runner, data, run, effort=8 + bool(errors.size) * (longest / 4 + longest**2 / 400)
    )
    return _name(tables, names, statistics)


def fit_shrunk(
    runner: Runner, fitted: Tables, prior: shrink.Prior, shared: bool, reuse: bool = True
) -> Tables:
    """From least squares, whose tables are overwritten if `reuse`. Fits that share a factor
    still do if the prior is `shared`.
    """
    old, count, terms = fitted.results, len(fitted), fitted.regressors + 1
    results = old
    if not reuse:
        results = allocate(count, terms - 1, old.coef.shape[1] == terms, old.summary.shape[1] > 4)
    elif len(old.slots):
        slots = len(old.factors) if shared else count
        check_memory(8 * slots * old.factors.shape[1], f"The factors of {count:,} fits")
        results = old._replace(
            factors=np.empty((slots, old.factors.shape[1])), slots=old.slots[: count * shared]
        )
    names = shrink.RIDGE_STATISTICS if prior.flat < 0 else shrink.BAYES_STATISTICS
    statistics = np.empty((count, len(names)))
    seen = runner.split(
        lambda i, j: call(shrink.fit_shrunk, old, prior, i, j, results, statistics),
        count,
        100 + terms**3,
    )
    return _name(Tables(results, {}, int(np.bitwise_or.reduce([0, *seen]))), names, statistics)


def fit_tls(runner: Runner, data: Data, ratio: float) -> Tables:
    (tables, problems) = _first_pass(runner, data)
    meats = _new_meats(data)
    statistics = np.empty((data.count, 1))

    def run(first: int, stop: int) -> int:
        return call(tls.fit_tls, problems, ratio, first, stop, tables.results, statistics, meats)

    tables.seen = int(
        np.bitwise_or.reduce([0, *runner.split(run, data.count, 200 + 8 * data.width**3)])
    )
    return _errors_from_meat(runner, _name(tables, tls.STATISTICS, statistics), meats)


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
    return _name(tables, curves.STATISTICS, statistics)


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
