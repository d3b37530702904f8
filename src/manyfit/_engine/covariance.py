"""Robust covariances: a second pass over the rows of fits that are already solved."""

from typing import NamedTuple

import numpy as np

from .._kernels import sandwich as kinds
from .._kernels.families import NEGATIVE_BINOMIAL, NO_FAMILY, Family
from .._kernels.model import Spread
from .._kernels.problems import Work
from .._kernels.results import NOBS, RANK_SHIFT, RESIDUAL
from .._kernels.sandwich import Sandwich, fit_sandwich
from .data import NO_FLOATS, NO_TABLE, Data
from .describe import describe
from .machine import check_memory
from .models import unit_contrasts
from .runner import Runner, call
from .schedule import for_each
from .tables import Tables

LINEAR = Family(NO_FAMILY, 0)


class Covariance(NamedTuple):
    kind: int
    lags: int = 0
    span: int = 0  # more than any number of a cluster or a period
    ways: int = 1  # the last of the data's extra columns that it reads


def residual_scale(runner: Runner, tables: Tables) -> np.ndarray:
    """The standard deviation that the classical covariance is scaled by."""
    if "error_scale" in tables.extras:
        return tables.extras["error_scale"]

    def compute(summary: np.ndarray, flags: np.ndarray) -> np.ndarray:
        spare = summary[:, NOBS] - (flags >> RANK_SHIFT)
        return np.maximum(summary[:, RESIDUAL], 0) / np.sqrt(spare, out=spare)

    return runner.rowwise(compute, tables.results.summary, tables.results.flags)


def add_covariance(
    runner: Runner, data: Data, tables: Tables, covariance: Covariance, family: Family = LINEAR
) -> None:
    """Replace the classical errors. Under KERNEL the last extra column holds the kernel weights."""
    data = data.as_fitted(tables.regressors, tables.extras.get("basis"))
    (kind, lags, span, ways), count, terms = covariance, len(tables), data.width + 1
    shape, problems = (count, terms * (terms + 1) // 2), describe(data, runner.stop)
    check_memory(8 * shape[0] * shape[1], f"The covariances of {count:,} fits")
    extras = tables.extras
    extras["meat"] = np.empty(shape)
    if kind in (kinds.HC2, kinds.HC3):
        extras["unknown"] = np.zeros(shape)
    spread = Spread(
        np.ascontiguousarray(residual_scale(runner, tables)),
        extras["meat"],
        extras.get("unknown", NO_TABLE),
    )
    tallies = np.empty((count, 2 if kind == kinds.KERNEL else min(span, 1)))
    first_extra = problems.columns - (ways if tallies.shape[1] else 0)
    dispersion = np.array(extras["dispersion"]) if family.family == NEGATIVE_BINOMIAL else NO_FLOATS
    sandwich = Sandwich(kind, lags, span, first_extra, ways, family, dispersion, tallies)

    def run(work: Work) -> int:
        # Lags reach across the stretches of rows that a spread fit deals to its lanes.
        work = work._replace(spread=False) if kind == kinds.HAC else work
        return call(fit_sandwich, problems, work, sandwich, tables.results, spread)

    effort = (8 if kind == kinds.HAC else 2) * ways + (span + lags) / max(data.rows, 1)
    tables.seen |= for_each(runner, data, run, effort=effort)
    if kind == kinds.CLUSTER:
        extras["clusters"] = tallies[:, 0]
        _limit_df(tables, runner.rowwise(_one_fewer, tallies[:, 0]))
    elif kind == kinds.PERIODS:
        extras["periods"], nobs = tallies[:, 0], tables.results.summary[:, NOBS]
        spare = extras.get("df_resid", nobs - (tables.results.flags >> RANK_SHIFT))
        own = extras.get("df_test", np.where(np.isnan(tables.results.coef).all(1), np.nan, spare))
        tied = tallies[:, 0] < nobs
        _limit_df(tables, np.where(tied, np.minimum(own, _one_fewer(tallies[:, 0])), own))
    elif kind == kinds.KERNEL:
        assume_equal_variance(runner, tables, tallies)


def _one_fewer(count: np.ndarray) -> np.ndarray:
    return np.where(count > 1, count - 1, np.nan)


def _limit_df(tables: Tables, df: np.ndarray) -> None:
    """The estimator's own degrees of freedom were those of its classical errors."""
    tables.extras["df_test"] = df
    tables.extras.pop("df_terms", None)


def assume_equal_variance(runner: Runner, tables: Tables, sums: np.ndarray) -> None:
    """Scale, degrees of freedom and errors under kernel weights κ, from M, Σκ and Σκ².

    The weighted residual sum of squares has expectation σ²(Σκ − tr M), and the rows count as
    (Σκ)² / Σκ² of equal weight.
    """
    extras, results = tables.extras, tables.results
    trace = sum(extras["meat"][:, j * (j + 3) // 2] for j in range(tables.regressors + 1))
    with np.errstate(all="ignore"):
        spare = np.where(
            results.summary[:, NOBS] > results.flags >> RANK_SHIFT, sums[:, 0] - trace, np.nan
        )
        extras["effective_nobs"] = sums[:, 0] ** 2 / sums[:, 1]
        extras["df_resid"] = np.where(np.isnan(spare), 0 * trace, spare * sums[:, 0] / sums[:, 1])
        if "error_scale" not in extras:
            extras["error_scale"] = extras["sigma"] = np.maximum(
                results.summary[:, RESIDUAL], 0
            ) / np.sqrt(spare)
    errors = unit_contrasts(runner, tables, extras["error_scale"], ["stderr"]).stderr
    results.stderr[:] = np.where(np.isnan(results.coef), np.nan, errors)
