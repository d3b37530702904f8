"""Bounds for a new count: the central quantiles of a negative binomial or a beta-binomial."""

from typing import Any

import numpy as np

from ..._engine.data import NO_FLOATS
from ..._engine.runner import Runner
from ..._kernels.math.count_quantiles import CountLaws, central_counts

LEAST_EXCESS = 1e-7  # of variance over a Poisson's or a binomial's
_MOST_PRECISION = 1e7  # of the beta in a beta-binomial, which by then is a binomial
_ROW_CYCLES = 100


def _by_summing(runner: Runner, tail: float, *parameters: Any) -> tuple[np.ndarray, np.ndarray]:
    """For the fields of `CountLaws`, which broadcast."""
    shaped = np.broadcast_arrays(*parameters)
    a, b, *trials = (np.array(values, np.float64, copy=None).ravel() for values in shaped)
    laws = CountLaws(a, b, trials[0] if trials else NO_FLOATS)
    low = np.empty(len(a))
    high = np.empty(len(a))
    runner.split(lambda i, j: central_counts(laws, tail, i, j, low, high), len(a), _ROW_CYCLES)
    return low.reshape(shaped[0].shape), high.reshape(shaped[0].shape)


def negative_binomial_bounds(
    runner: Runner, mean: np.ndarray, excess: np.ndarray, tail: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of the law whose variance exceeds a Poisson's by this share."""
    shape = mean / excess
    low, high = _by_summing(runner, tail, shape, excess)
    if (large := np.isnan(low) & (shape < np.inf)).any():
        from scipy.stats import nbinom

        law = shape[large], 1 / (1 + excess[large])
        low[large] = runner.rowwise(lambda *own: nbinom.ppf(tail, *own), *law)
        high[large] = runner.rowwise(lambda *own: nbinom.ppf(1 - tail, *own), *law)
    return low, high


def binomial_bounds(
    runner: Runner,
    mean: np.ndarray,
    trials: np.ndarray,
    excess: np.ndarray,
    variance: np.ndarray,
    tail: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Of the beta-binomial whose variance exceeds a binomial's by this share. `variance` is that of
    its proportion.
    """
    precision = np.clip((trials - 1) / excess - 1, LEAST_EXCESS, _MOST_PRECISION)
    precision = np.where(trials > 1, precision, 1)
    whole = np.ceil(trials)
    counts_failures = mean > 0.5  # the sum is shorter for the rarer outcome
    rare = np.where(counts_failures, 1 - mean, mean)
    least, most = _by_summing(runner, tail, rare * precision, (1 - rare) * precision, whole)
    low = np.where(counts_failures, whole - most, least)
    high = np.where(counts_failures, whole - least, most)
    if (large := np.isnan(low) & (variance < np.inf)).any():  # counts of hundreds are as smooth
        from scipy.special import betaincinv

        mean, whole, variance = (own[large] for own in np.broadcast_arrays(mean, whole, variance))
        shape = mean * (1 - mean) / variance - 1
        law = mean * shape, (1 - mean) * shape
        low[large] = np.rint(whole * betaincinv(*law, tail))
        high[large] = np.rint(whole * betaincinv(*law, 1 - tail))
    return low, high
