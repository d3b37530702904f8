"""Bounds for a new count: the central quantiles of a negative binomial or a beta-binomial."""

from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import NO_FLOATS
from ..._engine.runner import Runner
from ..._kernels.math.count_quantiles import CountLaws, central_counts
from ..._kernels.math.families import BINOMIAL, NEGATIVE_BINOMIAL, Family

_LEAST_EXCESS = 1e-7  # of variance over a Poisson's or a binomial's
_MOST_PRECISION = 1e7  # of the beta in a beta-binomial, which by then is a binomial
_SLICE_ROWS = 1 << 14  # so that NumPy's steps stay in cache


class NewCounts(NamedTuple):
    """For each row. The arrays broadcast."""

    mean: Any  # for a size of 1
    error: Any  # the mean's
    size: Any  # the exposure, or the trials
    dispersion: Any
    widening: Any  # t's quantile over the normal's, for an estimated dispersion


def _by_summing(tail: float, *parameters: Any) -> tuple[np.ndarray, np.ndarray]:
    """For the fields of `CountLaws`, which broadcast."""
    shaped = np.broadcast_arrays(*parameters)
    a, b, *trials = (np.array(values, np.float64, copy=None).ravel() for values in shaped)
    laws = CountLaws(a, b, trials[0] if trials else NO_FLOATS)
    low = np.empty(len(a))
    high = np.empty(len(a))
    central_counts(laws, tail, 0, len(a), low, high)
    return low.reshape(shaped[0].shape), high.reshape(shaped[0].shape)


def negative_binomial_bounds(
    mean: np.ndarray, excess: np.ndarray, tail: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of the law whose variance exceeds a Poisson's by this share."""
    shape = mean / excess
    low, high = _by_summing(tail, shape, excess)
    if (large := np.isnan(low) & (shape < np.inf)).any():
        from scipy.stats import nbinom

        law = shape[large], 1 / (1 + excess[large])
        low[large] = nbinom.ppf(tail, *law)
        high[large] = nbinom.ppf(1 - tail, *law)
    return low, high


def binomial_bounds(
    mean: np.ndarray, trials: np.ndarray, excess: np.ndarray, variance: np.ndarray, tail: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of the beta-binomial whose variance exceeds a binomial's by this share. `variance` is that of
    its proportion.
    """
    precision = np.clip((trials - 1) / excess - 1, _LEAST_EXCESS, _MOST_PRECISION)
    precision = np.where(trials > 1, precision, 1)
    whole = np.ceil(trials)
    counts_failures = mean > 0.5  # the sum is shorter for the rarer outcome
    rare = np.where(counts_failures, 1 - mean, mean)
    least, most = _by_summing(tail, rare * precision, (1 - rare) * precision, whole)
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


@np.errstate(all="ignore")
def _bounds(family: Family, new: NewCounts, tail: float) -> tuple[np.ndarray, ...]:
    mean, error, size, dispersion, widening = new
    is_binomial = family.family == BINOMIAL
    unit = mean * (1 - mean) if is_binomial else mean
    if family.family == NEGATIVE_BINOMIAL:
        dispersion = 1 + dispersion * mean
    if family.free:
        finer = dispersion < 1
        size = np.where(finer, size / dispersion, size)
        dispersion = np.where(finer, 1, dispersion)
    variance = unit * dispersion / size + error**2
    widened = widening**2 * variance
    excess = np.maximum(widened * size / unit - 1, _LEAST_EXCESS)
    if is_binomial:
        size = np.where(finer, np.maximum(np.rint(size), 1), size) if family.free else size
        low, high = binomial_bounds(mean, size, excess, widened, tail)
    else:
        low, high = negative_binomial_bounds(mean * size, excess, tail)
    if family.free:
        low = np.maximum(low - finer / 2, 0)
        high = np.minimum(high + finer / 2, np.where(finer & is_binomial, size, np.inf))
    return low / size, high / size, np.sqrt(variance)


def count_bounds(runner: Runner, family: Family, new: NewCounts, tail: float) -> tuple:
    """The lower and upper quantiles, and the standard deviation, of the law that has the variance
    of a new row and of the fitted mean together.

    A scale under 1 makes the law's steps that much finer, and the bounds lie between steps.
    """
    shape = np.broadcast_shapes(*map(np.shape, new))
    flat = [np.broadcast_to(own, shape).reshape(-1) for own in new]
    found = np.empty((3, len(flat[0])))

    def fill(first: int) -> None:
        rows = slice(first, first + _SLICE_ROWS)
        found[:, rows] = _bounds(family, NewCounts(*(own[rows] for own in flat)), tail)

    runner.map(fill, range(0, len(flat[0]), _SLICE_ROWS))
    return tuple(found.reshape(3, *shape))
