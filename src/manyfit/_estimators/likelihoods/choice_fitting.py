"""Fits a dense batch of choices. A conditional logit comes first, and starts any other model."""

import functools

import numpy as np

from ..._engine.data import FREQUENCY
from ..._engine.panels.dense import Dense
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance
from ..._engine.solving.least_squares import least_squares
from ..._engine.tables import Tables, packed
from ..._engine.tracing.likelihood import fit_likelihood
from ..._kernels.batch.results import ALIASED, INVALID_DATA, NEVER, TOO_FEW_ROWS
from .calibration import calibrate
from .choice_cases import count_chances, find_cases, widen
from .choice_models import Choices, choice_likelihood, runs
from .shared import is_unsettled

ALIKE_CASES = "alike_cases"  # an output: the probits whose cases are enough, but too much alike
_LOGISTIC_SD = np.pi / 3**0.5  # of the difference of two of a logit's errors
_INVOLVED = 1e-7  # a column with a smaller share in a dependence is there only by rounding
_CLEAR = 2.0  # a standard deviation within so many errors of zero may not be the highest peak


def _in_doubt(regressors: int, tables: Tables) -> np.ndarray:
    """Of a mixed logit."""
    vague = tables.coef[:, regressors:] < _CLEAR * tables.stderr[:, regressors:]
    return is_unsettled(tables) | vague.any(axis=1)


def _largest(differences: np.ndarray) -> np.ndarray:
    """The size of each fit's columns."""
    return np.fmax.reduce(np.abs(differences), axis=1, initial=0)


def _starts(model: Choices, coef: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """From a conditional logit's coefficients, of which an aliased one is ∞."""
    if model.offered:
        # Independent errors of one variance have differences whose correlation is a half.
        size = model.offered - 1
        factor = np.linalg.cholesky(0.5 + 0.5 * np.eye(size))[np.tril_indices(size)][1:]
        return np.hstack([coef / _LOGISTIC_SD, np.tile(factor, (len(coef), 1))])
    sds = 0.5 * np.abs(coef) + 0.5 / _largest(differences)
    return np.hstack([coef, sds[:, model.varying]])


def _regress_differences(runner: Runner, dense: Dense, differences: np.ndarray) -> Tables:
    """Least squares on them, which is only to find the columns that are aliased."""
    data = dense.data(X=differences, y=np.zeros(dense.y.shape), named={})
    return least_squares(runner, data.replace(intercept=False, weights=None, min_obs=1))


def _copy_dependences(regression: Tables, differences: np.ndarray, tables: Tables) -> None:
    """Into T. The kernel is told only that a term is aliased, and not with which others."""
    fits = np.flatnonzero(tables.has(ALIASED))
    found = regression.take(fits).inverse_factors()[:, 1:, 1:]
    diagonal = np.diagonal(found, 0, 1, 2)[..., None]
    shares = found / diagonal
    sizes = _largest(differences[fits])
    involved = np.abs(shares) * sizes[:, None] > _INVOLVED * sizes[..., None]
    factors = tables.take(fits).inverse_factors()
    regressors = slice(1, 1 + found.shape[1])
    np.copyto(factors[:, regressors, regressors], NEVER * shares, where=involved & (diagonal < 0))
    tables.results.factors[fits, tables.regressors :] = packed(factors, True)


def fit_choices(
    model: Choices,
    covariance: Covariance | None,
    calibrated: bool,
    max_iter: int,
    runner: Runner,
    dense: Dense,
) -> Tables:
    cases = find_cases(model, dense)
    fits, rows = cases.fits, cases.rows
    x = dense.X[fits, rows]
    x = x - x[cases.firsts].take(cases.case, axis=0)  # only differences within a case count
    differences = np.full_like(dense.X, np.nan)
    differences[fits, rows] = x
    regression = _regress_differences(runner, dense, differences)
    aliased = np.isnan(regression.coef)

    unidentified = np.zeros(len(aliased), bool)
    if model.offered > 2:  # its covariance needs more probabilities than the coefficients take
        parameters = (~aliased).sum(axis=1) + model.offered * (model.offered - 1) // 2 - 1
        unidentified = count_chances(dense, cases, x, model.offered) < parameters

    def fit(stage: Choices, coef: np.ndarray) -> Tables:
        wide = widen(stage, dense, cases, x)
        likelihood, method = choice_likelihood(
            stage, wide.cases, wide.options, wide.successes, tuple(wide.data.named)
        )
        starts = _starts(stage, np.where(aliased, np.inf, coef), differences)
        starts[unidentified] = np.nan  # so that no step is taken
        errors = covariance if stage == model else None
        doubt = functools.partial(_in_doubt, model.regressors)
        profiles = calibrated and stage == model and covariance is None
        settings = starts.shape[1], max_iter, errors, starts
        found = fit_likelihood(
            runner, wide.data, likelihood, *settings, in_doubt=doubt, influences=profiles
        )
        calibrate(runner, found, method)
        return found.tables

    conditional = model._replace(varying=(), offered=0)
    tables = first = fit(conditional, np.zeros(aliased.shape))
    if model != conditional:
        tables = fit(model, np.where(np.isnan(first.stderr), 0, first.coef))
        # These stay by cases, so that `compare` knows the rows of a panel again.
        tables.outputs["response_checksum"] = first.outputs["response_checksum"]
        tables.results.summary[:] = first.results.summary
    if aliased.any():
        _copy_dependences(regression, differences, tables)

    copies = dense.named[FREQUENCY][fits, rows, 0] if FREQUENCY in dense.named else 1
    y = dense.y[fits, rows]
    choices = np.bincount(fits, y * copies, len(dense.y))
    tables.nobs[:] = choices
    if model.takes_several:  # a case counts once, with the copies of its first success
        chosen = np.flatnonzero(y)
        first = chosen[runs(cases.case[chosen])[1]]
        tables.nobs[:] = np.bincount(fits[first], (y * copies)[first], len(dense.y))
    least = tables.coef.shape[1] if dense.like.min_obs is None else dense.like.min_obs
    tables.fail((choices if dense.like.min_obs is None else tables.nobs) < least, TOO_FEW_ROWS)
    tables.fail(unidentified, TOO_FEW_ROWS)
    tables.outputs[ALIKE_CASES] = unidentified & (choices >= least)
    tables.fail(cases.invalid, INVALID_DATA)
    return tables
