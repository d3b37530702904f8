"""From the rows to a fit's tables: least squares, the search, and then each regime's fit."""

import functools

import numpy as np

from ..._engine.assembly import in_slabs
from ..._engine.data import Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import first_pass, for_each_resident
from ..._engine.tables import Tables, fit_bytes
from ..._kernels.batch.results import INVALID_DATA, PERFECT_FIT, TOO_FEW_ROWS
from . import workspace
from .extremes import CELLS
from .kernel import Search, find_breaks
from .regimes import first_rows, fit_regimes, join_regimes
from .times import as_stamps
from .workspace import Found

_MOST_WORK = 1e12  # rows² × columns² in one series: some minutes
_COPIES = 4  # of each regime's results, on their way
_ONE_PASS = 30  # the effort of all but the partitions, in fits by least squares
_CORRELATED = 400  # the same for each partition's AR(1) likelihood


def _effort(data: Data, most: int, search: Search) -> float:
    """Raises if the longest series would take too long."""
    longest = int(data.lengths().max(initial=0))
    starts = longest if most > 1 else 0
    if starts * longest * ((data.width + 2) ** 2 + most) > _MOST_WORK:
        raise ValueError(
            f"{longest:,} rows are too many to search for several breaks, which takes time as "
            "their square. Pass max_breaks=1, or average the rows in bins and pass their counts as "
            "weights."
        )
    return _ONE_PASS + starts + _CORRELATED * (most + 2) * search.correlated


def _search(runner: Runner, data: Data, unbroken: Tables, most: int, search: Search) -> Found:
    widths = workspace.STATISTICS, most + 1, most, most, most, (most + 1) * CELLS * (data.width + 1)
    check_memory(
        8 * data.count * sum(widths), f"The breaks of {data.count:,} fits", "Pass max_breaks=."
    )
    found = Found(*(np.empty((data.count, width)) for width in widths))
    effort = _effort(data, most, search)
    arguments = search, unbroken.results, found
    for_each_resident(runner, data, find_breaks, *arguments, effort=effort, spreads=False)
    return found


def _in_order(found: Found, breaks: np.ndarray) -> np.ndarray:
    """As (fits, breaks, 3): each one's row, the row before its interval, and the last in that."""
    from_last = breaks[:, None] - 1 - np.arange(breaks.max(initial=1))
    rows = np.stack([found.positions, found.before, found.latest], axis=-1)
    rows = np.take_along_axis(rows, from_last.clip(0)[..., None], axis=1)
    rows[from_last < 0] = np.nan
    return rows


def _extremes_in_order(found: Found, unbroken: Tables, breaks: np.ndarray) -> np.ndarray:
    """As (fits, regimes, terms, 2, 2): the estimate and the unit error, at each of two limits."""
    from_last = breaks[:, None] - np.arange(breaks.max(initial=1) + 1)
    extremes = found.extremes.reshape(*found.criteria.shape, unbroken.regressors + 1, 2, 2)
    extremes = extremes[:, :, int(not unbroken.has_intercept) :]
    extremes = extremes[np.arange(len(breaks))[:, None], from_last]
    extremes[from_last < 0] = np.nan
    extremes[..., 0] += np.nan_to_num(unbroken.coef)[:, None, :, None]
    return extremes


def _stamps_at(rows: np.ndarray, data: Data, times: np.ndarray | None) -> np.ndarray:
    known = ~np.isnan(rows)
    stamps = np.full((*rows.shape, 2), np.nan)
    if times is None:
        stamps[known] = as_stamps(rows[known])
    else:
        among_all = rows + first_rows(data)[:, None, None]
        stamps[known] = as_stamps(times[among_all[known].astype(np.int64)])
    return stamps


@np.errstate(all="ignore")
def _limiting_pvalues(statistics: np.ndarray, nobs: np.ndarray) -> np.ndarray:
    """Andrews' (1993) limit of sup F, by DeLong's (1981) expansion of its tail,

    p = f(c)·((c − q)·log λ + 4),      λ = ((n − h)/h)²,

    where f is the density of χ² on q and h the fewest rows in a regime. Where that does not yet
    fall with c, p is near 1 and is given as 1.
    """
    from scipy.stats import chi2

    c, q, shortest = (
        statistics[:, k] for k in (workspace.SUP_F, workspace.TESTED, workspace.SHORTEST)
    )
    span = 2 * np.log((nobs - shortest) / shortest)
    tail = chi2.pdf(c, q) * ((c - q) * span + 4)
    falls = 2 * span * c <= (c - q + 2) * ((c - q) * span + 4)
    return np.where(falls & (c > q), np.clip(tail, chi2.sf(c, q), 1), 1)


@np.errstate(all="ignore")
def _df_with_correlation(tables: Tables, ar1: np.ndarray) -> np.ndarray:
    """Satterthwaite's for the long-run variance σ²/(1 − ρ)², where ρ's variance is (1 − ρ²)/ν."""
    df = tables.nobs - tables.rank
    return np.maximum(df / (1 + 2 * (1 + ar1) / (1 - ar1)), 1)


@np.errstate(all="ignore")
def _solve_slab(runner: Runner, data: Data, most: int, search: Search, calibrated: bool) -> Tables:
    unbroken = first_pass(runner, data)
    found = _search(runner, data, unbroken, most, search)
    statistics = found.statistics
    chosen = statistics[:, workspace.BREAKS]
    breaks = np.where(np.isfinite(chosen), chosen, 0).astype(np.int64)
    rows = _in_order(found, breaks)
    rate, sign = (statistics[:, k].copy() for k in (workspace.RATE, workspace.SIGN))
    regimes = fit_regimes(runner, data, rows[..., 0], (rate, sign) if search.correlated else None)
    tables = join_regimes(runner, unbroken, regimes, breaks)

    pvalue = (
        statistics[:, workspace.PVALUE]
        if calibrated
        else _limiting_pvalues(statistics, unbroken.nobs)
    )
    no_noise = unbroken.has(PERFECT_FIT)
    tables.outputs |= {
        "n_breaks": breaks,
        "pvalue_break": np.where(no_noise, np.nan, pvalue),
        "sup_f": np.where(no_noise, np.nan, statistics[:, workspace.SUP_F]),
        "break_rows": rows,
        "extremes": _extremes_in_order(found, unbroken, breaks),
        "bic_above": found.criteria - np.take_along_axis(found.criteria, breaks[:, None], axis=1),
        "parameters": tables.rank + breaks + float(search.correlated),
        "length": data.lengths().astype(float),
    }
    if search.correlated:
        tables.outputs["ar1"] = sign * np.exp(rate)
    if search.correlated and calibrated:
        tables.outputs["df_test"] = _df_with_correlation(tables, tables.outputs["ar1"])
    tables.fail(~np.isfinite(chosen), TOO_FEW_ROWS)
    tables.fail(np.isinf(chosen) | unbroken.has(INVALID_DATA), INVALID_DATA)
    return tables


def solve(
    runner: Runner,
    data: Data,
    times: np.ndarray | None,
    most: int,
    search: Search,
    calibrated: bool,
) -> Tables:
    """Up to `most` breaks. `times` are those of all the rows, if they have any."""
    solve_slab = functools.partial(_solve_slab, most=most, search=search, calibrated=calibrated)
    tables = in_slabs(runner, data, solve_slab, _COPIES * (most + 1) * fit_bytes(data.width))
    tables.outputs["break_stamps"] = _stamps_at(tables.outputs["break_rows"], data, times)
    return tables
