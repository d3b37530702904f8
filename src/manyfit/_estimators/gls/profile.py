"""Tests and limits that allow for an estimated AR(1) correlation: its profile likelihood ratio.

Were ρ known, a term would have an estimate b(ρ) and a t statistic t(ρ) on ν residual degrees of
freedom. With D(ρ) the restricted deviance above its least, the term's value is tested by

    1 + r² / (ν − 1) = min over ρ of (1 + t(ρ)² / ν)·exp(D(ρ) / ν)

and r is referred to t on ν − 1, since ρ takes one. So a confidence interval is the union of those
at each ρ, each narrowed by its D. The restricted likelihood stays regular up to a random walk
(Chen and Deo 2009, Econometric Theory 25, 1143–1179).

There the truth is on the boundary, and the minimum can be sought on one side only. So D is lowered
by Akaike's 2 at ρ = ±1, where the model has one parameter fewer. A random walk has no level, and no
bounded interval covers a term that measures it (Dufour 1997, Econometrica 65, 1365–1387). Such a
term's r never passes that of the test of ρ = ±1 itself.

u and z are as in `search.py`.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Arena, Matrix, Vector, copy, dot, fill, new_matrix, new_vector
from ..._kernels.linalg.triangular import solve_lower
from ..._kernels.math.elementary import INF, NAN, exp, log
from ..._kernels.serial.scale import atanh, tanh
from .search import Search, evaluate

_NODES = 16  # of the grid of ρ
_AKAIKE = 2.0
# The knots lie at these normal quantiles on each side: of 40%, 95%, 99% and 99.999% intervals.
_QUANTILES = 0.5244, 1.96, 2.5758, 4.4172
_USUAL = 1  # the place of 95% among them
KNOTS = 2 * len(_QUANTILES) + 2  # the last two are at ±∞
# As shares of the edge's distance from 1. Between these a level's variance grows a hundredfold, and
# that of any other term has settled to within a percent.
_NEAR = 1e-2
_NEARER = 1e-4
_UNSETTLED = 1.1


class Terms(NamedTuple):
    """Each has a value for each term, or a row of them. All are in the units of the contrasts."""

    contrasts: Matrix  # in the least-squares basis
    scratch: Vector
    least_squares: Vector  # the estimates
    estimates: Vector  # at the last ρ that was evaluated
    variances: Vector
    ceilings: Vector  # of r
    signs: Vector  # of the estimates at the likelihood's peak
    zero_ratios: Vector  # the minimum so far, for the value 0
    near_variances: Vector
    roots: Vector  # one for each quantile, which all the terms share
    lower: Matrix  # the limits so far, at those roots
    upper: Matrix


@inlined
def new_terms(arena: Arena, size: int) -> Terms:
    rows = new_matrix(arena, 8, size)
    return Terms(
        contrasts=new_matrix(arena, size, size),
        scratch=rows[0],
        least_squares=rows[1],
        estimates=rows[2],
        variances=rows[3],
        ceilings=rows[4],
        signs=rows[5],
        zero_ratios=rows[6],
        near_variances=rows[7],
        roots=new_vector(arena, len(_QUANTILES)),
        lower=new_matrix(arena, len(_QUANTILES), size),
        upper=new_matrix(arena, len(_QUANTILES), size),
    )


@inlined
def tested_df(search: Search) -> Lanes:
    """One residual says nothing of ρ, and so ρ takes nothing from it."""
    return maximum(search.df_resid - 1.0, 1.0)


@kernel
def _fit_at(search: Search, u: Lanes, terms: Terms) -> Lanes:
    """Fill the estimates and their variances. Returns the restricted log-likelihood."""
    height, rss = evaluate(search, u)
    lower = search.sums.lower
    point = terms.scratch
    for j in range(point.size):
        squares = solve_lower(lower, terms.contrasts[j], point, point.size)
        terms.estimates[j] = terms.least_squares[j] + dot(point, lower[point.size], point.size)
        terms.variances[j] = squares * rss / search.df_resid
    return height


@inlined
def _cost(search: Search, deviance: Lanes) -> Lanes:
    """exp(D / ν), which is infinite where the likelihood could not be evaluated."""
    return where(deviance < INF, exp(maximum(deviance, 0.0) / search.df_resid), INF)


@inlined
def _root(search: Search, ratio: Lanes) -> Lanes:
    return sqrt(tested_df(search) * (ratio - 1.0))


@inlined
def _t_quantile(df: Lanes, normal: float) -> Lanes:
    """By Wallace's (1959) approximation, which is near enough to place a knot."""
    return sqrt(df * (exp(normal * normal / (df - 0.5)) - 1.0))


@inlined
def _walk(search: Search, side: int, distance: float) -> Lanes:
    """u near ±1, at this share of the search's own distance from it."""
    return splat(side * (1.0 - distance * (1.0 - tanh(search.high))))


@inlined
def _reaches(search: Search, side: int) -> Mask:
    """Whether ρ may have this sign."""
    return (search.high if side > 0 else -search.low) > 0.0


@inlined
def _find_ceilings(search: Search, deviance: Lanes, side: int, terms: Terms) -> None:
    """For the terms whose variance still grows beyond the last ρ, which was near ±1."""
    ceiling = _root(search, _cost(search, deviance))
    copy(terms.variances, terms.near_variances)
    _fit_at(search, _walk(search, side, _NEARER), terms)
    for j in range(terms.ceilings.size):
        grows = _reaches(search, side) & (terms.variances[j] > _UNSETTLED * terms.near_variances[j])
        terms.ceilings[j] = where(grows, minimum(terms.ceilings[j], ceiling), terms.ceilings[j])


@kernel
def _widen(search: Search, cost: Lanes, at_walk: bool, terms: Terms) -> None:
    """Take the last ρ that was evaluated into the minimum, and into the union of intervals."""
    df = tested_df(search)
    roots = terms.roots
    for j in range(terms.estimates.size):
        estimate = terms.estimates[j]
        spread = search.df_resid * terms.variances[j]
        if at_walk:
            spread = where(terms.ceilings[j] < INF, NAN, spread)
        distance = maximum(terms.signs[j] * estimate, 0.0)  # an interval has no holes
        ratio = (1.0 + distance * distance / spread) * cost
        terms.zero_ratios[j] = where(ratio < terms.zero_ratios[j], ratio, terms.zero_ratios[j])
        for k in range(roots.size):
            margin = sqrt(spread * ((1.0 + roots[k] * roots[k] / df) / cost - 1.0))  # or NaN
            lower = estimate - margin
            upper = estimate + margin
            terms.lower[k, j] = where(lower < terms.lower[k, j], lower, terms.lower[k, j])
            terms.upper[k, j] = where(upper > terms.upper[k, j], upper, terms.upper[k, j])


@inlined
def _asinh(x: Lanes) -> Lanes:
    size = log(abs(x) + sqrt(fma(x, x, 1.0)))
    return where(x < 0.0, -size, size)


@inlined
def _start_profiles(search: Search, terms: Terms) -> None:
    for j in range(terms.signs.size):
        terms.signs[j] = where(terms.estimates[j] < 0.0, -1.0, 1.0)
    fill(terms.ceilings, INF)
    fill(terms.zero_ratios, INF)
    for k in range(terms.roots.size):
        terms.roots[k] = _t_quantile(tested_df(search), _QUANTILES[k])
        fill(terms.lower[k], INF)
        fill(terms.upper[k], -INF)


@kernel
def find_profiles(search: Search, u: Lanes, terms: Terms) -> None:
    """From the likelihood's peak at u. The nodes crowd around it, so they resolve a narrow peak and
    still reach both ends.
    """
    peak = _fit_at(search, u, terms)
    _start_profiles(search, terms)
    centre = atanh(u)
    width = 2.0 / sqrt(search.df_resid)
    start = _asinh((search.low - centre) / width)
    spacing = (_asinh((search.high - centre) / width) - start) / (_NODES - 1)
    for k in range(_NODES + 1):
        growth = exp(fma(spacing, k, start))  # z = centre + width·sinh(log growth)
        node = tanh(fma(0.5 * width, growth - 1.0 / growth, centre)) if k < _NODES else u
        deviance = 2.0 * (peak - _fit_at(search, node, terms))
        _widen(search, _cost(search, deviance), False, terms)
    for side in range(-1, 2, 2):
        deviance = 2.0 * (peak - _fit_at(search, _walk(search, side, _NEAR), terms))
        _find_ceilings(search, deviance, side, terms)
        cost = where(_reaches(search, side), _cost(search, deviance - _AKAIKE), INF)
        _widen(search, cost, True, terms)


@inlined
def root_at_zero(search: Search, terms: Terms, j: int) -> Lanes:
    return terms.signs[j] * minimum(_root(search, terms.zero_ratios[j]), terms.ceilings[j])


@inlined
def usual_error(terms: Terms, j: int) -> Lanes:
    """With this, Wald's 95% interval is as wide as the profile's for a series with a level."""
    return 0.5 * (terms.upper[_USUAL, j] - terms.lower[_USUAL, j]) / terms.roots[_USUAL]


@inlined
def knot(terms: Terms, number: int, j: int) -> tuple[Lanes, Lanes]:
    """A value of term j and its r, or NaN. Even numbers are below the estimate."""
    k = number // 2
    side = 1.0 if number % 2 else -1.0
    if k == terms.roots.size:
        return where(terms.ceilings[j] < INF, side * INF, NAN), -side * terms.ceilings[j]
    value = terms.upper[k, j] if number % 2 else terms.lower[k, j]
    return where(terms.roots[k] < terms.ceilings[j], value, NAN), -side * terms.roots[k]
