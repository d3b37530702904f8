"""The estimate of an AR(1) correlation: the highest peak of its restricted likelihood (`reml.py`),
moved outwards by its median bias.

The search runs over z = atanh(u), where u is the correlation across the fit's typical distance,
so that it does not depend on the unit of time.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, where
from ..._jit.views import Arena, Triangle, Vector, new_vector
from ..._kernels.math.elementary import INF, log
from ..._kernels.serial.scale import highest_z, may_be_negative, tanh, typical_distance
from .reml import Likelihood, log_likelihood

_NODES = 16  # of the grid on which peaks are sought
_RIVAL = 2.0  # a peak of the grid this far below the best in log-likelihood cannot overtake it
_DIFFERENCE = 1e-4  # the step of the finite differences, whose error is its square
_TOLERANCE = 1e-5  # of a step in z; what is left after it is about its square
_MOST_STEPS = 40  # bisection alone needs 17
# REML's median falls short of u by about this many times u / df_resid. The first-order value is 1:
# a mean bias of 2 (Cheang and Reinsel 2000), less 1 for the skew. No test of a term depends on it.
_MEDIAN_BIAS = 1.3


class Search(NamedTuple):
    sums: Likelihood
    basis: Triangle  # the least-squares fit's T
    df_resid: Lanes
    typical: Lanes  # the distance
    low: Lanes  # the range of z
    high: Lanes


@inlined
def per_step(search: Search, u: Lanes) -> tuple[Lanes, Lanes]:
    """ρ's rate and sign."""
    return log(abs(u)) / search.typical, where(u < 0.0, -1.0, 1.0)


@kernel
def evaluate(search: Search, u: Lanes) -> tuple[Lanes, Lanes]:
    """The log-likelihood and the rss. The whitened factor is left in `search.sums.lower`."""
    rate, sign = per_step(search, u)
    return log_likelihood(search.sums, search.basis, search.df_resid, rate, sign)


@kernel
def _height(search: Search, z: Lanes) -> Lanes:
    return maximum(splat(-INF), evaluate(search, tanh(z))[0])  # a NaN counts as lowest


@inlined
def new_search(
    sums: Likelihood, basis: Triangle, distances: Vector, rows: Lanes, rank: Lanes, whole: Mask
) -> Search:
    high = highest_z(rows)
    low = where(may_be_negative(distances, whole), -high, 2 * _DIFFERENCE)
    return Search(sums, basis, rows - rank, typical_distance(distances, rows), low, high)


@inlined
def _climb(search: Search, z: Lanes, reach: Lanes, active: Mask) -> tuple[Lanes, Lanes]:
    """The peak within reach of z, and its height: Newton's steps, or bisection where they stray."""
    low = maximum(z - reach, search.low)
    high = minimum(z + reach, search.high)
    height = splat(-INF)
    for _ in range(_MOST_STEPS):
        below = _height(search, z - _DIFFERENCE)
        here = _height(search, z)
        above = _height(search, z + _DIFFERENCE)
        low = where(above > below, z, low)
        high = where(above > below, high, z)
        target = z + 0.5 * _DIFFERENCE * (above - below) / ((here - above) + (here - below))
        target = where((target >= low) & (target <= high), target, 0.5 * (low + high))
        moving = abs(target - z) > _TOLERANCE
        z = where(active, target, z)
        height = where(active, here, height)
        active &= moving
        if not any_lane(active):
            break
    return z, height


@kernel
def _highest_peak(search: Search, active: Mask, heights: Vector) -> Lanes:
    """Climb each peak of a grid that could be the highest."""
    spacing = (search.high - search.low) / (_NODES - 1)
    for k in range(_NODES):
        heights[k] = _height(search, fma(spacing, k, search.low))
    before = top = splat(-INF)
    for k in range(_NODES):
        here = heights[k]
        after = heights[k + 1] if k + 1 < _NODES else splat(-INF)
        heights[k] = where(active & (here > before) & (here >= after), here, -INF)
        before = here
        top = maximum(top, here)
    best = splat(0.0)
    best_height = splat(-INF)
    while True:
        node = splat(-1.0)
        rival = top - _RIVAL
        for k in range(_NODES):
            node = where(heights[k] > rival, k, node)
            rival = maximum(rival, heights[k])
        if not any_lane(node >= 0.0):
            return best
        for k in range(_NODES):
            heights[k] = where(node == k, -INF, heights[k])
        z, height = _climb(search, fma(spacing, node, search.low), spacing, node >= 0.0)
        best = where(height > best_height, z, best)
        best_height = maximum(best_height, height)


@inlined
def new_heights(arena: Arena) -> Vector:
    return new_vector(arena, _NODES)


@inlined
def find_peak(search: Search, wanted: Mask, heights: Vector) -> Lanes:
    """REML's u. One residual degree of freedom says nothing about it."""
    z = _highest_peak(search, wanted & (search.df_resid > 1.0), heights)
    return where((z == 0.0) | ((search.low > 0.0) & (z <= search.low)), 0.0, tanh(z))


@inlined
def without_median_bias(search: Search, u: Lanes) -> Lanes:
    edge = tanh(search.high)
    return minimum(maximum(u * (1.0 + _MEDIAN_BIAS / search.df_resid), -edge), edge)
