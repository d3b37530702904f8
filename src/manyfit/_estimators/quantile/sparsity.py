"""The sparsity 1/f of the noise at its q-th quantile, from a window of the sorted residuals.

The usual estimate divides the distance between two order statistics by that between their ranks.
Here the ranks are on the logit scale, where the quantiles of most noise are nearly straight even in
a tail: 1/f = (distance / span of the logits) / q(1 − q).

These are formulas of the counts alone. The constants that are called tuned have no source: they
were set by simulation, to hold the tests' levels (benchmarks/calibration.py).
"""

from typing import NamedTuple

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, fma, maximum, minimum
from ..._kernels.math.elementary import exp, log
from ..._kernels.math.ranks import rounded

TIE_ROUNDING = 1e-6  # the window is widened by this share, so that equal residuals stay together

# Tuned. The window reaches BANDWIDTH·(n·tail)^(−1/3) logits to each side, with the tail counted as
# at most WIDEST_TAIL. That is close to 1.2 times Hall and Sheather's bandwidth.
_BANDWIDTH = 1.9
_WIDEST_TAIL = 0.075
_FEWEST_SPACINGS = 4.0
_DF_PER_PRECISION = 0.6  # tuned: Satterthwaite's rule would give 0.5 times mean² / variance

# Tuned, for few rows on one side. The widenings enter as exp(sum / those rows).
_RARE_WIDENING = 0.27  # of the errors, for each term and each unit by which −log(tail) exceeds
_RARE_FROM = 3.0  # this, which is a tail of 5%
_BENT_WIDENING = 0.66  # of the errors, for each term after the second
_REACH = 4.0  # these widenings serve a tail so many times thinner than the rows show
_HEIGHT_PER_SKEW = 0.5  # of the height's variance, for each term per row in the tail
_HEIGHT_PER_IMBALANCE = 1.5  # and for rows of unequal weight or leverage


class Counts(NamedTuple):
    rows: Lanes
    effective: Lanes  # the equal rows that would be as informative
    rank: Lanes
    below: Lanes  # the rows under the fit
    on: Lanes  # and on it


@inlined
def clip(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(value, low), high)


@inlined
def _distinct_residuals(counts: Counts) -> Lanes:
    """A vertex passes through a row for each term, and those zeros count as one.

    The middle of many optima passes through fewer, and is counted alike.
    """
    return counts.rows - counts.rank + 1.0


@inlined
def window_ranks(q: Lanes, counts: Counts) -> tuple[Lanes, Lanes]:
    """The ranks of its ends, from 1, among the distinct residuals."""
    size = _distinct_residuals(counts)
    tail_rows = counts.effective * minimum(minimum(q, 1.0 - q), _WIDEST_TAIL)
    odds = (1.0 - q) / q
    odds_ratio = exp(_BANDWIDTH * exp(log(tail_rows) / -3.0))
    # Both are rounded up, and an end that is all but whole goes inwards.
    first = clip(rounded(size / fma(odds, odds_ratio, 1.0) + 0.501), 1.0, size)
    last = clip(rounded(size / (1.0 + odds / odds_ratio) + 0.499), 1.0, size)
    # Widen it about its middle to the fewest spacings, or away from an end of the sample.
    fewest = minimum(size - 1.0, _FEWEST_SPACINGS)
    first = maximum(minimum(first, rounded(0.5 * (first + last - fewest) - 0.25)), 1.0)
    last = minimum(maximum(last, first + fewest), size)
    first = minimum(first, last - fewest)
    # However many rows tie on the fit, reach the nearest on each side of it.
    first = minimum(first, maximum(counts.below, 1.0))
    last = clip(counts.below + counts.on - counts.rank + 2.0, last, size)
    return first, last


@inlined
def logit_span(first: Lanes, last: Lanes, counts: Counts) -> tuple[Lanes, Lanes]:
    """The mean distance between these ranks of logistic noise, and its degrees of freedom.

    Rank k of n has mean ψ(k) − ψ(n + 1 − k), and the variance is a like sum of ψ′. The offsets near
    a half are those of ψ(k) ≈ log(k − 0.44), and ψ′(k) ≈ 1 / (k − 0.4) or 1 / (k − 0.5).
    """
    size = _distinct_residuals(counts)
    span = log((last - 0.44) * (size + 0.56 - first) / ((first - 0.44) * (size + 0.56 - last)))
    variance = 1.0 / (first - 0.4) - 1.0 / (last - 0.5) + 2.0 * span / size
    variance += 1.0 / (size + 0.6 - last) - 1.0 / (size + 0.5 - first)
    return span, 1.0 + _DF_PER_PRECISION * span * span / variance


@inlined
def thin_tail_factors(tail: Lanes, seen_tail: Lanes, counts: Counts) -> tuple[Lanes, Lanes]:
    """Factors for the errors' scale, and for the variance of the fit's height.

    With few rows beyond it the fit bends to pass through them, which hides the widest spacings.
    Its height alone is also extrapolated, from the tail that the rows show to the one wanted.
    """
    rank = counts.rank
    tail_rows = counts.rows * tail
    skew = 1.0 - 2.0 * tail
    off_fit = 1.0 - rank / counts.rows
    rare = _RARE_WIDENING * rank * maximum(-log(seen_tail) - _RARE_FROM, 0.0)
    bent = _BENT_WIDENING * maximum(rank - 2.0, 0.0) * skew * off_fit * off_fit
    bent *= minimum(tail_rows, 1.0)
    per_row = 1.0 / fma(counts.effective, seen_tail, rank)  # of those on the fit or beyond it
    imbalance = 1.0 / counts.effective - 1.0 / counts.rows
    per_term = _HEIGHT_PER_SKEW * skew / tail_rows + _HEIGHT_PER_IMBALANCE * imbalance
    return exp(per_row * (rare + bent)), seen_tail / tail * fma(rank, per_term, 1.0)


@inlined
def tail_df(tail: Lanes, seen_tail: Lanes, df: Lanes, counts: Counts) -> Lanes:
    """What is left of `df` where few rows decide a tail's fit. The median keeps all.

    A row's score has a kurtosis of 1/q(1 − q) − 3, which exceeds the median's by 1/q(1 − q) − 4. A
    sum of scores has that times Σh²/p, of which only the part beyond normal regressors' is counted.
    It is added to Student's own excess kurtosis, 6/(df − 4). That of a tail beyond the rows' reach
    may take df under 4, and so is added as 6/df.

    Tuned: 1/df also grows by the share of the tail's rows that the terms after the second take.
    """
    leverage = (counts.rank + 1.0) * (1.0 / counts.effective - 1.0 / counts.rows)
    seen = (1.0 / (seen_tail * (1.0 - seen_tail)) - 4.0) * leverage
    unseen = maximum(1.0 / tail - _REACH / seen_tail, 0.0) * leverage
    taken = maximum(counts.rank - 2.0, 0.0) / fma(counts.rows, seen_tail, counts.rank)
    beyond_four = maximum(df - 4.0, 0.0)
    df += beyond_four / fma(beyond_four, seen / 6.0, 1.0) - beyond_four
    return df / (1.0 + (1.0 - 2.0 * seen_tail) * taken + df * unseen / 6.0)
