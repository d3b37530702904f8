"""The chance that noise gains so much at some row, and the rows that a break may have.

Under normal errors, the share B of the squares that a break at one row removes is Beta(q/2, ν/2),
for q added coefficients and ν residual degrees of freedom. From row to row B is locally a random
walk, so its largest passes b about as often as (after James, James and Siegmund 1987, and Kim and
Siegmund 1989)

    P(B > b)·(1 + Σ g(μ)),      g(μ) = μ²·v(μ)/2,      μ² = H²·4b(1 − b)·step / (q·ν).

The sum is over the design's own steps (`scan.py`), H is the Beta's hazard at b, and v is Siegmund's
correction for the overshoot. g rises to 1, so in short series and far in the tail this becomes
Bonferroni's bound. μ² is a mean over the directions of the fit, and as g is concave that errs on
the safe side.
"""

import math

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, fma, maximum, minimum, no_lanes, splat, sqrt, where
from ..._kernels.math.beta import beta_tail, log_beta_of
from ..._kernels.math.elementary import INF, exp, log, log1p
from ..._kernels.math.normal import DENSITY_AT_ZERO, mills_ratio
from .scan import Best, Scan, Stretch, may_break
from .series import Series

_LEAST_ODDS = 1e-12  # a smaller gain is rounding, and its p-value 1
_LOG_4 = math.log(4)


@inlined
def _crossings(mu: Lanes) -> Lanes:
    """g, with Siegmund and Yakir's (2007) v(μ) = (Φ(z) − ½) / (z·(z·Φ(z) + φ(z))) at z = μ/2."""
    z = 0.5 * mu
    density = DENSITY_AT_ZERO * exp(-0.5 * z * z)
    below = fma(-density, mills_ratio(z), 1.0)
    return mu * (below - 0.5) / fma(z, below, density)


@kernel
def search_pvalue(
    series: Series, stretch: Stretch, scan: Scan, odds: Lanes, tested: Lanes, df: Lanes
) -> Lanes:
    """`odds` is the best break's B / (1 − B). Later crossings are taken to be Poisson."""
    odds = maximum(odds, _LEAST_ODDS)
    log_beta = log_beta_of(0.5 * df, 0.5 * tested)
    log_tail = beta_tail(sqrt(odds), 0.5 * df, 0.5 * tested, log_beta, True)
    log_rest = -log1p(odds)
    log_share = log(odds) + log_rest
    log_density = (0.5 * tested - 1.0) * log_share + (0.5 * df - 1.0) * log_rest - log_beta
    per_step = exp(2.0 * (log_density - log_tail) + _LOG_4 + log_share + log_rest) / (tested * df)

    crossings = splat(0.0)
    step = splat(0.0)  # since the last row that may have a break
    started = no_lanes()
    for i in range(series.rows.size):
        allowed = may_break(series, stretch, i)
        crossings += where(allowed & started, _crossings(sqrt(per_step * step)), 0.0)
        step = where(allowed, 0.0, step) + scan.steps[i]
        started |= allowed
    tail = exp(log_tail)
    mean = tail * crossings
    some = where(mean < 1e-8, mean, 1.0 - exp(-mean))  # whichever keeps more digits
    return fma(1.0 - tail, some, tail)


@kernel
def plausible_rows(
    series: Series,
    stretch: Stretch,
    scan: Scan,
    best: Best,
    elsewhere: Lanes,
    df: Lanes,
    level: float,
) -> tuple[Lanes, Lanes]:
    """The first and the last row at which a break is not rejected (after Siegmund 1988).

    Given the fit at the true row, the rest of the scan is free of the break's size. It reaches the
    best gain on either side with the chance R = (squares′/squares)^(ν/2)·(gain′/gain)^(q/2), where
    primes mark the best; or far from it, with the chance p of noise alone. So a row is kept if
    (1 − R)²·(1 − p) < level. For a strong break that is the likelihood ratio's limit, 7.35 at 95%.

    `elsewhere` is the squares of the rows outside the stretch.
    """
    least = best.squares + elsewhere
    best_gain = best.unbroken - best.squares
    by_noise = search_pvalue(series, stretch, scan, best_gain / least, best.tested, df)
    least_chance = 1.0 - sqrt(level / (1.0 - by_noise))
    usual_gain = (best.unbroken + elsewhere) * best.tested / (best.tested + df)  # that of noise
    first = splat(INF)
    last = splat(-INF)
    for i in range(series.rows.size):
        gain = maximum(best.unbroken - scan.squares[i], usual_gain)
        fall = log(least / (scan.squares[i] + elsewhere))
        chance = exp(0.5 * fma(df, fall, best.tested * log(best_gain / gain)))
        kept = may_break(series, stretch, i) & (chance > least_chance)
        scan.plausible[i] = where(kept, 1.0, 0.0)
        first = minimum(first, where(kept, i, INF))
        last = where(kept, i, last)
    return first, last
