"""The test that a fit's errors have no serial correlation, up to a lag m.

With rₖ = Σ eₜ·eₜ₋ₖ / Σ eₜ² for the residuals e, Ljung and Box's (1978) statistic is

    Q = n·(n + 2)·Σ rₖ² / (n − k)

Its χ² law fails in the tail. It also fails beside trends and seasons, since residuals are
correlated even where errors are not. Theil's (1965) residuals are those nearest to the errors that
are independent under any design. So the default test is the F test of their autoregression.
"""

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.models import orthonormal_rows
from ..._engine.panels.dense import Dense, in_chunks
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables
from ..statistics import Statistics


def _lags(errors: np.ndarray, lags: int) -> np.ndarray:
    """As (fits, rows, lags), the longest first. A gap is 0, as is all before the first row."""
    padded = np.pad(np.nan_to_num(errors), [(0, 0), (lags, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded[:, :-1], lags, axis=1)


def _ljung_box(errors: np.ndarray, lags: int) -> np.ndarray:
    count = np.sum(~np.isnan(errors), axis=1)
    filled = np.nan_to_num(errors)
    products = np.einsum("fr,frk->fk", filled, _lags(errors, lags))
    correlations = products / np.sum(filled**2, axis=1, keepdims=True)
    total = np.sum(correlations**2 / (count[:, None] - np.arange(lags, 0, -1)), axis=1)
    return np.where(count > lags, count * (count + 2) * total, np.nan)


def _basis(tables: Tables, dense: Dense) -> np.ndarray:
    """The weighted design's orthonormal columns, as (fits, rows, terms)."""
    X = dense.X
    if (basis := tables.power_basis) is not None:
        X = ((X - basis[:, None, :1]) * basis[:, None, 1:]) ** np.arange(1, tables.regressors + 1)
    is_used = ~np.isnan(dense.y)
    X = np.where(is_used[..., None], X[..., : tables.regressors], 0)
    return orthonormal_rows(tables, X, np.where(is_used, np.sqrt(dense.weights), 0))[0].mT


def _independent_residuals(errors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The first rows, one for each term, have none.

    With the basis there B₀ = U·D·Vᵀ, the others' are e − B·V·(1 + D)⁻¹·Uᵀ·e₀.
    """
    firsts = np.argsort(np.isnan(errors), axis=1, kind="stable")[:, : basis.shape[2]]
    fits = np.arange(len(errors))[:, None]
    u, d, vt = np.linalg.svd(basis[fits, firsts])
    turned = np.einsum("fjk,fj->fk", u, errors[fits, firsts]) / (1 + d)
    found = errors - np.einsum("frk,fk->fr", basis, np.einsum("fjk,fj->fk", vt, turned))
    found[fits, firsts] = np.nan
    return found


def _autoregression_test(runner: Runner, errors: np.ndarray, lags: int) -> np.ndarray:
    """The p-value of the F test that all the lags' coefficients are zero."""
    columns = [Block(_lags(errors, lags))]
    data = Data(columns, Block(errors[..., None]), (len(errors),), errors.shape[1], False)
    tables = least_squares(runner, data)
    added = tables.rank.astype(float)
    df = np.where(tables.nobs > lags, tables.nobs - added, np.nan)
    left = np.maximum(tables.residual_norm, 0) ** 2
    return tails(runner, (np.nansum(errors**2, axis=1) / left - 1) * df / added, df, added)


def serial_correlation(
    statistics: Statistics, data: Data, lags: int
) -> tuple[np.ndarray, np.ndarray]:
    """Q and its p-value. `data` has the fits' rows, with their weighted residuals as response."""
    statistic = np.full(data.count, np.nan)
    pvalue = np.full(data.count, np.nan)

    def test(runner: Runner, dense: Dense) -> None:
        errors = dense.y
        found = statistic[dense.fits] = _ljung_box(errors, lags)
        if statistics.description.tests == "textbook":
            df = np.full(len(found), float(lags))
            pvalue[dense.fits] = tails(runner, found / lags, np.full(len(df), np.inf), df)
            return
        basis = _basis(statistics.tables.take(dense.fits), dense)
        pvalue[dense.fits] = _autoregression_test(
            runner, _independent_residuals(errors, basis), lags
        )

    fewest = max(lags, statistics.coef.shape[1])
    fits = np.flatnonzero((statistics.sigma > 0) & (data.lengths() > fewest))
    in_chunks(statistics.runner(), data, fits, test)
    return statistic, pvalue
