"""What continues from a curve's least squares: the steps that other criteria share, and other
covariances.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.panels.dense import Dense, fit_densely, in_chunks
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance, add_covariance
from ..._engine.tables import Tables
from ..._kernels.batch.results import (
    BOUNDARY,
    FAILED,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    SEPARATED,
    STATUS_BITS,
)
from ..robust.losses import TUNING
from .chunks import linearised_at, values_at
from .limits import INFINITE, mark_infinite
from .reading import CurveCall

_VANISHED = 1e-6  # a mean count below it is on its way to zero, as in a separated GLM


def continued_starts(call: CurveCall, squares: Tables) -> np.ndarray:
    """Least squares where it has an answer, and elsewhere the call's own starts."""
    return np.where(np.isfinite(squares.coef).all(axis=1, keepdims=True), squares.coef, call.starts)


def has_optimum(tables: Tables) -> np.ndarray:
    """Where the status is clear, apart from a parameter on a bound."""
    return tables.status() | BOUNDARY == BOUNDARY


def discount_fixed(call: CurveCall, tables: Tables) -> None:
    """Take the fixed parameters out of a likelihood's rank."""
    fixed = np.count_nonzero(call.coding.bounds[0] == call.coding.bounds[1])
    tables.flags[~tables.has(FAILED)] -= fixed << RANK_SHIFT


def judge_separation(call: CurveCall, data: Data, tables: Tables, poisson: bool) -> None:
    """Tell a real step from one in the noise, as least squares does under the final weights.

    A Poisson or robust fit that is `SEPARATED` without good cause becomes `NOT_CONVERGED`.
    """
    tables.outputs[INFINITE] = np.full(len(tables), np.nan)

    def judge(runner: Runner, dense: Dense) -> None:
        coef = tables.coef[dense.fits]
        mean = values_at(runner, call.coding, dense, coef)
        if poisson:
            weights = dense.weights / np.maximum(mean, 1)
        else:  # each residual is cut to Huber's threshold
            residuals = np.abs(dense.y - mean) * np.sqrt(dense.weights)
            threshold = TUNING["huber"] * tables.outputs["scale"][dense.fits, None]
            weights = dense.weights * np.fmin(threshold / residuals, 1) ** 2
        rows = dense.data(weights=weights, named={})
        squares = call.refit(runner, rows, coef)
        mark_infinite(runner, call.coding, rows, squares)
        tables.outputs[INFINITE][dense.fits] = squares.outputs[INFINITE]

        real = squares.has(SEPARATED)
        if poisson:
            real = real | ((mean < _VANISHED) & dense.usable()).any(axis=1)
        unsure = dense.fits[~real]
        tables.flags[unsure] = tables.flags[unsure] & ~STATUS_BITS | NOT_CONVERGED
        tables.stderr[unsure] = tables.outputs["error_scale"][unsure] = np.nan
        if poisson:
            tables.outputs["loglik"][unsure] = tables.outputs["deviance"][unsure] = np.nan

    fits = np.flatnonzero(tables.has(SEPARATED) & ~tables.has(NOT_CONVERGED))
    if len(fits):
        in_chunks(call.sample.runner, data.using(), fits, judge)
        tables.seen |= NOT_CONVERGED


def with_covariance(
    call: CurveCall, data: Data, tables: Tables, covariance: Covariance, poisson: bool
) -> Tables:
    """That of the linear regression of the residuals on the curve's derivatives."""

    def linearised(runner: Runner, dense: Dense) -> Tables:
        chunk = tables.take(dense.fits)
        coef = chunk.coef.copy()
        flags = chunk.flags.copy()
        held = np.isnan(chunk.stderr)
        mean, slopes = linearised_at(runner, call.coding, dense, coef)
        design = np.where(held[:, None], 0, slopes.mT)
        weights = dense.weights / mean if poisson else dense.weights
        linear = dense.data(X=design, y=dense.y - mean, weights=weights).replace(intercept=False)
        chunk.coef[:] = np.where(np.isfinite(coef), 0, np.nan)  # that regression's, at an optimum
        chunk.level[:] = 0
        add_covariance(runner, linear, chunk, covariance)

        chunk.coef[:] = coef
        chunk.stderr[held] = np.nan
        all_held = held.all(axis=1)
        chunk.flags[all_held] = flags[all_held]
        chunk.seen = int(np.bitwise_or.reduce(chunk.flags))
        return chunk

    return fit_densely(call.sample.runner, data, linearised, 2 + len(call.names))


@np.errstate(all="ignore")
def set_known_scale(tables: Tables) -> None:
    """The weights are the reciprocals of the variances."""
    settled = ~tables.has(FAILED | NOT_CONVERGED)
    tables.flags[:] &= ~(PERFECT_FIT | NO_RESIDUAL_DF)
    rss = np.maximum(tables.residual_norm, 0) ** 2
    count = tables.nobs
    tables.outputs |= {
        "sigma": tables.outputs["error_scale"],
        "error_scale": np.where(settled, 1.0, np.nan),
        "df_test": np.full(len(tables), np.inf),
        "loglik": np.where(
            settled, 0.5 * (tables.log_weights - rss - count * np.log(2 * np.pi)), np.nan
        ),
    }


@np.errstate(all="ignore")
def with_known_scale(tables: Tables) -> Tables:
    """The same, with the errors that follow."""
    set_known_scale(tables)
    settled = tables.outputs["error_scale"] > 0
    errors = np.linalg.norm(tables.inverse_factors()[:, :, 1:], axis=1)
    tables.stderr[:] = np.where(settled[:, None] & (errors > 0), errors, np.nan)
    return tables
