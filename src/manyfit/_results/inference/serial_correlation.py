"""The test that a fit's errors have no serial correlation, up to a lag m.

With rₖ = Σ eₜ·eₜ₋ₖ / Σ eₜ² for the residuals e, Ljung and Box's (1978) statistic is

    Q = n·(n + 2)·Σ rₖ² / (n − k)

Its χ² law fails in the tail. It also fails beside trends and seasons, since residuals are
correlated even where errors are not. Theil's (1965) residuals are those nearest to the errors that
are independent under any design. So the default test is Monti's (1994), of their partial
autocorrelations φₖ, which are nearly independent too. A correlation of variance 1/ν is put on
Bartlett's scale, −(ν − 3/2)·log(1 − φ²), where it is nearest to χ².

A design that has lags of the response is not independent of the errors, so no residuals are. Then
the test is Godfrey's (1978), of the regression of e on that design and on its own m lags, in the
form of an F test that Kiviet (1986) found to keep its level.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.models import orthonormal_rows
from ..._engine.panels.dense import Dense, in_chunks
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..statistics import Statistics

_ROUNDING = 1e-12  # of a sum of squares


def _lagged_products(values: np.ndarray, lags: int) -> np.ndarray:
    """Σ vₜ·vₜ₋ₖ for k from 0, as (fits, lags + 1)."""
    padded = np.pad(values, [(0, 0), (lags, 0)])
    lagged = np.lib.stride_tricks.sliding_window_view(padded, values.shape[1], axis=1)
    return np.einsum("fr,fkr->fk", values, lagged[:, ::-1])


def _autocorrelations(errors: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """rₖ from k = 1, and 1 / var(rₖ) for independent errors, from the pairs without a gap."""
    products = _lagged_products(np.nan_to_num(errors), lags)
    pairs = _lagged_products(1.0 * ~np.isnan(errors), lags)
    count = pairs[:, :1]
    precisions = np.where(pairs[:, 1:] > 0, count * (count + 2) / pairs[:, 1:], np.nan)
    return products[:, 1:] / products[:, :1], precisions


def _partial(correlations: np.ndarray) -> np.ndarray:
    """By Durbin and Levinson's recursion."""
    coef = np.zeros_like(correlations)
    partial = np.empty_like(correlations)
    variance = np.ones(len(correlations))
    for k in range(correlations.shape[1]):
        explained = np.sum(coef[:, :k] * correlations[:, :k][:, ::-1], axis=1)
        partial[:, k] = coef[:, k] = (correlations[:, k] - explained) / variance
        coef[:, :k] -= partial[:, k, None] * coef[:, :k][:, ::-1]
        variance *= 1 - partial[:, k] ** 2
    return partial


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


def _godfrey(runner: Runner, errors: np.ndarray, basis: np.ndarray, lags: int) -> np.ndarray:
    """The p-values. A lag that has no residual is 0."""
    is_used = ~np.isnan(errors)
    errors = np.nan_to_num(errors)
    padded = np.pad(errors, [(0, 0), (lags, 0)])[:, :-1]
    lagged = np.lib.stride_tricks.sliding_window_view(padded, errors.shape[1], axis=1)
    lagged = lagged * is_used[:, None]
    in_design = lagged @ basis
    total = np.vecdot(errors, errors)
    sizes, directions = np.linalg.eigh(lagged @ lagged.mT - in_design @ in_design.mT)
    is_new = sizes > _ROUNDING * total[:, None]
    products = np.vecdot(directions.mT, np.vecdot(lagged, errors[:, None])[:, None])
    explained = np.sum(products**2 / sizes, axis=1, where=is_new)
    tested = 1.0 * is_new.sum(axis=1)
    df = is_used.sum(axis=1) - basis.any(axis=1).sum(axis=1) - tested
    df = np.where(df > 0, df, np.nan)
    return tails(runner, explained / tested / (np.maximum(total - explained, 0) / df), df, tested)


def serial_correlation(
    statistics: Statistics, data: Data, lags: int, own_lags: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Q and its p-value. `data` has the fits' rows, with their weighted residuals as response.

    `own_lags` counts each fit's terms that are lags of its response, if the model has such.
    """
    statistic = np.full(data.count, np.nan)
    pvalue = np.full(data.count, np.nan)

    def test(runner: Runner, dense: Dense) -> None:
        correlations, precisions = _autocorrelations(dense.y, lags)
        squares = statistic[dense.fits] = np.sum(precisions * correlations**2, axis=1)
        df = np.full(len(squares), float(lags))
        if statistics.description.tests != "textbook":
            basis = _basis(statistics.tables.take(dense.fits), dense)
            if own_lags is not None:
                pvalue[dense.fits] = _godfrey(runner, dense.y, basis, lags)
                return
            correlations, precisions = _autocorrelations(
                _independent_residuals(dense.y, basis), lags
            )
            squares = np.sum((1.5 - precisions) * np.log1p(-(_partial(correlations) ** 2)), axis=1)
        elif own_lags is not None:
            df = np.where(df > own_lags[dense.fits], df - own_lags[dense.fits], np.nan)
        pvalue[dense.fits] = tails(runner, squares / df, np.full(len(df), np.inf), df)

    fewest = max(lags, statistics.coef.shape[1])
    fits = np.flatnonzero((statistics.sigma > 0) & (data.lengths() > fewest))
    in_chunks(statistics.runner(), data, fits, test)
    return statistic, pvalue
