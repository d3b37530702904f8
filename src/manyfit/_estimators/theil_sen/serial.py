"""The test and the limits of a trend whose errors are serially correlated.

Kendall's score is, to first order, the slope of y's ranks on the time. So the test is that of this
slope under AR(1) errors, with the likelihood profiled over ρ as in `gls`. Correcting the score's
variance by an estimated ρ (Hamed and Rao 1998) would leave out the error of that estimate.

Sen's limits are stretched by the factor by which the same profile widens the interval of that
slope, for the ranks of the residuals. Neither is ever less cautious than for independent errors.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.panels.dense import Dense, in_chunks
from ..._engine.pvalues import critical_values, tails
from ..._engine.runner import Runner
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables
from ..._inputs.sample import Sample
from ..._kernels.batch.results import INVALID_DATA, STATUS_BITS
from ..._spec import ROOT_AT_ZERO
from ..serial import estimate_correlation
from ..trends import in_time_order, tied_times

SEASONS = "seasons"


def _centred_ranks(values: np.ndarray, seasons: np.ndarray | None) -> np.ndarray:
    """Along each row of the table, within each season, as shares less a half. A NaN stays."""
    from scipy.stats import rankdata

    def shares(own: np.ndarray) -> np.ndarray:
        is_gap = np.isnan(own)
        ranks = rankdata(np.where(is_gap, np.inf, own), axis=1)
        return np.where(is_gap, np.nan, ranks / (1 + (~is_gap).sum(axis=1, keepdims=True)) - 0.5)

    if seasons is None:
        return shares(values)
    found = np.full(values.shape, np.nan)
    for season in np.unique(seasons[~np.isnan(seasons)]):
        found = np.where(
            seasons == season, shares(np.where(seasons == season, values, np.nan)), found
        )
    return found


def _normal_scores(runner: Runner, roots: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The size of z that has the p-value of each t."""
    from scipy.special import ndtri_exp

    return -ndtri_exp(tails(runner, roots, df, logarithm=True) - np.log(2))


def _of_unbroken_rise(rows: np.ndarray) -> np.ndarray:
    """The greatest z that ranks can show: a random walk rises at each step with chance 2¹⁻ⁿ."""
    from scipy.special import ndtri_exp

    return -ndtri_exp((1 - rows) * np.log(2))


def _widen(
    sample: Sample, levels: tuple[float, ...], tables: Tables, runner: Runner, given: Dense
) -> None:
    dense = in_time_order(sample, given)
    fits = dense.fits
    seasons = dense.named[SEASONS][..., 0] if SEASONS in dense.named else None
    x = dense.X[..., 0] - dense.X[:, :1, 0]
    slope = tables.coef[fits, 1:]

    of_y = estimate_correlation(runner, dense.data(y=_centred_ranks(dense.y, seasons)))
    roots = tables.outputs[ROOT_AT_ZERO.name]
    independent = np.where(
        np.isnan(roots[fits, 1]), tables.outputs["mann_kendall"][fits], roots[fits, 1]
    )
    correlated = _normal_scores(runner, of_y.roots[:, 1], of_y.df)
    correlated = np.fmin(correlated, _of_unbroken_rise(tables.nobs[fits]))
    roots[fits, 1] = np.copysign(np.minimum(np.abs(independent), correlated), independent)

    residuals = dense.data(y=_centred_ranks(dense.y - slope * x, seasons))
    of_residuals = estimate_correlation(runner, residuals)
    widening = of_residuals.errors[:, 1] / least_squares(runner, residuals.using()).stderr[:, 1]
    normal = np.full(len(fits), np.inf)
    for k, level in enumerate(levels):
        by_t = critical_values(runner, of_residuals.df, level) / critical_values(
            runner, normal, level
        )
        own = fits[:, None], [2 * k, 2 * k + 1]
        stretch = np.fmax(widening * by_t, 1)[:, None]
        tables.outputs["limits"][own] = slope + stretch * (tables.outputs["limits"][own] - slope)
    tables.outputs["rho"][fits] = of_residuals.sign * np.exp(of_residuals.rate)
    tables.flags[fits[tied_times(dense)]] |= INVALID_DATA


def allow_for_correlation(
    sample: Sample, data: Data, tables: Tables, levels: tuple[float, ...]
) -> None:
    """In the tables of independent errors."""
    tables.outputs["rho"] = np.full(len(tables), np.nan)
    tables.outputs.setdefault(ROOT_AT_ZERO.name, np.full((len(tables), 2), np.nan))
    fits = np.flatnonzero(~tables.has(STATUS_BITS))
    in_chunks(sample.runner, data, fits, lambda *chunk: _widen(sample, levels, tables, *chunk))
    tables.fail(tables.has(INVALID_DATA), INVALID_DATA)
