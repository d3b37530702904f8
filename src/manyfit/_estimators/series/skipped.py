"""The periods between a series' last value and its last row, which its forecasts pass through.

A fit keeps a row for each: X, and then the variance of any of those values that had to be guessed.
"""

import numpy as np

from ..._engine.data import Data
from ..._engine.grouping import positions_within
from ..._engine.panels.ragged import Ragged
from ..._engine.runner import Runner
from .last_values import Dynamics, advance_covariance, guess_regressors, of_equal_lengths


def keep_regressors(runner: Runner, data: Data, lasts: np.ndarray, skipped: np.ndarray) -> Ragged:
    """Of so many rows after each fit's last value."""
    kept = np.empty((skipped.sum(), 2 * data.width))
    firsts = np.cumsum(skipped) - skipped
    fits = np.flatnonzero(skipped)

    @np.errstate(all="ignore")
    def keep(run: np.ndarray) -> None:
        some = fits[run]
        steps = np.arange(skipped[some[0]])
        found = guess_regressors(data, some, lasts[some, None] + 1 + steps, lasts[some])
        kept[firsts[some, None] + steps] = np.concatenate(found, axis=-1)

    if len(fits):
        runner.map(keep, of_equal_lengths(skipped[fits], int(data.lengths().max())))
    return Ragged(kept, skipped)


def regressors_from_last_values(
    kept: Ragged, future: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """X and its variances, as (fits, steps, columns): the kept rows, those to come, and then 0."""
    columns = kept.values.shape[1] // 2
    both = np.zeros((len(kept), steps, 2 * columns))
    both[kept.owners(), positions_within(kept.sizes)] = kept.values
    future = future.reshape(len(future), -1, columns)
    later = kept.sizes[:, None] + np.arange(future.shape[1])
    both[np.arange(len(kept))[:, None], later, :columns] = future
    return both[..., :columns], both[..., columns:]


def errors_from_regressors(model: Dynamics, variances: np.ndarray) -> np.ndarray:
    """The standard deviations that guesses of X give the forecasts, as (fits, series, steps)."""
    count, series, state = model.lags.shape
    cov = np.zeros((count, state, state))
    found = np.empty((count, series, variances.shape[1]))
    for step in range(variances.shape[1]):
        from_x = (model.exogenous * variances[:, None, step]) @ model.exogenous.mT
        cov = advance_covariance(cov, model.lags, from_x)
        found[..., step] = np.diagonal(cov, 0, 1, 2)[:, :series]
    return np.sqrt(found.clip(0)) * model.units[..., None]
