"""The scaled F distribution that many variances follow (Smyth 2004; Phipson and others 2016).

If the true variances are s₀²·d₀ / χ²(d₀), an estimate on d degrees of freedom is s₀²·F(d, d₀).
Its logarithm then has the variance ψ′(d/2) + ψ′(d₀/2), which gives d₀, and its mean gives s₀².

`by_moments` and `robustly` return d₀, and s₀² for every fit. Only the fits with degrees of freedom
of their own inform them.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats
from scipy.optimize import brentq

from .trends import lowess, natural_spline

_TAILS = np.array([0.05, 0.1])  # the shares that are winsorised, below and above
_NODES = 128  # of Gauss–Legendre quadrature
_KNOTS = 200  # of a spline through F's quantiles, which gives them to about eight digits
_OUTSIDE_KNOTS = 1e-3  # the share of ratios on each side that get their exact quantiles
_FEWEST_INTERPOLATED = 1500
# Shares of the median that a variance is raised to, so that a zero has a logarithm.
_LEAST_PLAIN = 1e-5
_LEAST_ROBUST = 1e-12
_FARTHEST = 1e50  # times the median: a scale counts as no larger in the prior, lest sums overflow


def _inverse_trigamma(value: float) -> float:
    """It lies between these two, since 1/x < ψ′(x) < 1/x + 1/x²."""
    low = 1 / value
    high = (1 + np.sqrt(1 + 4 * value)) / value
    return brentq(lambda x: special.polygamma(1, x) - value, low / 2, high, rtol=1e-14)


def by_moments(
    variances: np.ndarray, df: np.ndarray, trend: np.ndarray | None
) -> tuple[float, np.ndarray]:
    """Matches the mean and the variance of their logarithms."""
    used = df > 0
    floored = np.maximum(variances[used], _LEAST_PLAIN * (np.median(variances[used]) or 1))
    halves = np.unique(df[used]) / 2  # few, and the functions are slow
    which = np.searchsorted(halves, df[used] / 2)
    logs = np.log(floored) + (np.log(halves) - special.digamma(halves))[which]
    if trend is None:
        centre = np.full(len(df), logs.mean())
        rank = 1
    else:
        centre, rank = natural_spline(trend[used], logs, trend)
    excess = np.sum((logs - centre[used]) ** 2) / (len(logs) - rank)
    excess -= special.polygamma(1, halves)[which].mean()
    if not excess > 0:  # sampling alone explains how they vary
        return np.inf, np.full(len(df), floored.mean()) if trend is None else np.exp(centre)
    half = _inverse_trigamma(excess)
    return 2 * half, np.exp(centre + special.digamma(half) - np.log(half))


def _ratio(df: float | np.ndarray, prior: float) -> stats.rv_continuous:
    """The law of a variance over the prior's."""
    return stats.f(df, prior) if prior < np.inf else stats.gamma(df / 2, scale=2 / df)


def _winsorised_moments(df: float, prior: float) -> tuple[float, float]:
    """The mean and variance of the ratio's logarithm, by quadrature in ratio / (1 + ratio)."""
    law = _ratio(df, prior)
    nodes, weights = special.roots_legendre(_NODES)
    ends = law.ppf([_TAILS[0], 1 - _TAILS[1]])
    low, high = ends / (1 + ends)
    shares = low + (high - low) * (nodes + 1) / 2
    ratios = shares / (1 - shares)
    masses = np.append((high - low) / 2 * weights * law.pdf(ratios) / (1 - shares) ** 2, _TAILS)
    logs = np.log(np.append(ratios, ends))
    mean = masses @ logs
    return mean, masses @ (logs - mean) ** 2


def _as_extreme(ratios: np.ndarray, df: Any, most: float, prior: float) -> np.ndarray:
    """The ratios on `most` degrees of freedom that have the tail probabilities of these."""
    full = _ratio(most, prior)
    actual = _ratio(df, prior)
    above, below = np.maximum([actual.sf(ratios), actual.cdf(ratios)], 1e-300)
    is_high = above < below
    found = np.empty(len(ratios))
    found[is_high] = full.isf(above[is_high])
    found[~is_high] = full.ppf(below[~is_high])
    return found


def _on_most_df(ratios: np.ndarray, df: np.ndarray, prior: float) -> np.ndarray:
    """The ratios that would be as extreme if every fit had the most degrees of freedom.

    F's quantiles are slow, so those of many fits with the same df are interpolated.
    """
    from scipy.interpolate import CubicSpline

    found = ratios.copy()
    left = df < df.max()
    distinct, counts = np.unique(df[left], return_counts=True)
    for own in distinct[counts > _FEWEST_INTERPOLATED]:
        low, high = _ratio(own, prior).ppf([_OUTSIDE_KNOTS, 1 - _OUTSIDE_KNOTS])
        knots = np.geomspace(low, high, _KNOTS)
        logs = np.log(_as_extreme(knots, own, df.max(), prior))
        fits = np.flatnonzero((df == own) & (ratios > low) & (ratios < high))
        if np.isfinite(logs).all():
            found[fits] = np.exp(CubicSpline(np.log(knots), logs)(np.log(ratios[fits])))
            left[fits] = False
    found[left] = _as_extreme(ratios[left], df[left], df.max(), prior)
    return found


def chance_ordinary(tails: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """That each variance is no outlier: its tail probability over the one that its rank has."""
    return np.minimum(tails * len(tails) / (ranks - 0.5), 1)


def _df_of_each(ratios: np.ndarray, df: float, prior: float) -> np.ndarray:
    """A variance further out than its rank suggests gets less of the prior."""
    count = len(ratios)
    order = np.argsort(-ratios, kind="stable")
    ordinary = chance_ordinary(_ratio(df, prior).sf(ratios[order]), stats.rankdata(-ratios[order]))
    if prior == np.inf:
        ordered = np.where(ordinary < 1, ordinary * count * df, np.inf)
    else:
        outlier = prior  # two steps towards the df that make the largest ratio the median
        for _ in range(2):
            outlier *= np.log(0.5) / _ratio(df, outlier).logsf(ratios.max()) if outlier else 0
        ordered = ordinary * prior + (1 - ordinary) * outlier
        # A larger variance must never get more of the prior.
        running = np.cumsum(ordered) / np.arange(1, count + 1)
        ordered[: running.argmin() + 1] = running.min()
    each = np.empty(count)
    each[order] = np.maximum.accumulate(ordered)
    return each


def _winsorised_df(variance: float, df: float, plain: float) -> float | None:
    """The d₀, from the `plain` estimate up, at which the winsorised logarithm has this variance.

    None if it must be finite, and yet the plain one is not.
    """

    def misfit(share: float) -> float:
        """`share` is d₀ / (1 + d₀), which keeps the search within (0, 1]."""
        prior = share / (1 - share) if share < 1 else np.inf
        return np.log(variance / _winsorised_moments(df, prior)[1])

    if not misfit(1) > 0:
        return np.inf
    if plain == np.inf:
        return None
    share = plain / (1 + plain)
    share = share if misfit(share) >= 0 else brentq(misfit, share, 1)
    return share / (1 - share)


def robustly(
    variances: np.ndarray, df: np.ndarray, trend: np.ndarray | None
) -> tuple[float | np.ndarray, np.ndarray]:
    """Matches winsorised moments."""
    used = df > 0
    if not (median := np.median(variances[used])) > 0:
        raise ValueError("Over half of the variances are 0; leave those fits out to moderate.")
    variances = np.maximum(variances, _LEAST_ROBUST * median)
    plain, scale = by_moments(variances, df, trend)
    if np.count_nonzero(used) * _TAILS.max() < 1:  # too few to winsorise any
        return plain, scale

    most = df[used].max()
    logs = np.log(_on_most_df(variances[used] / scale[used], df[used], plain) * scale[used])
    centre = stats.trim_mean(logs, _TAILS[1]) if trend is None else lowess(trend[used], logs)
    winsorised = np.clip(logs - centre, *np.quantile(logs - centre, [_TAILS[0], 1 - _TAILS[1]]))
    prior = _winsorised_df(winsorised.var(ddof=1), most, plain)
    if prior is None:
        return plain, scale

    centre = centre + winsorised.mean() - _winsorised_moments(most, prior)[0]
    each = np.full(len(df), prior)
    each[used] = _df_of_each(np.exp(logs - centre), most, prior)
    if trend is None:
        return each, np.full(len(df), np.exp(centre))
    order = np.argsort(trend[used])
    return each, np.exp(np.interp(trend, trend[used][order], centre[order]))


class VariancePrior(NamedTuple):
    df: float | np.ndarray  # d₀
    scales: np.ndarray  # s₀


class Posterior(NamedTuple):
    scales: np.ndarray
    df: np.ndarray


def estimate(
    scales: np.ndarray, df: np.ndarray, trend: np.ndarray | None, robust: bool
) -> VariancePrior:
    """From the roots of the variances, so that their units cannot overflow."""
    scales = np.where(df > 0, scales, 0)
    unit = np.median(scales[df > 0]) or 1.0
    variances = np.minimum(scales / unit, _FARTHEST) ** 2
    df_prior, prior = (robustly if robust else by_moments)(variances, df, trend)
    return VariancePrior(df_prior, np.sqrt(prior) * unit)


def update(prior: VariancePrior, scales: np.ndarray, df: np.ndarray) -> Posterior:
    """Each variance as (d·s² + d₀·s₀²) / (d + d₀), on d + d₀ degrees of freedom."""
    weight = df / (df + prior.df)
    own = np.sqrt(weight) * np.where(df > 0, scales, 0)
    squeezed = np.hypot(own, np.sqrt(1 - weight) * prior.scales)
    return Posterior(squeezed, np.minimum(df + prior.df, df.sum()))


def squeeze(
    scales: np.ndarray, df: np.ndarray, trend: np.ndarray | None, robust: bool
) -> Posterior:
    return update(estimate(scales, df, trend, robust), scales, df)
