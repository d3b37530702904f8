"""The scale on which an AR(1) correlation is sought: z = atanh(u), where u is the correlation
across a fit's typical distance. It does not depend on the unit of time.
"""

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, Mask, fma, maximum, minimum, no_lanes, splat, where
from ..._jit.views import Vector
from ..math.elementary import INF, LOG_2, exp, log, multiply_in
from .ar1 import is_odd

# |u| stays this share of 1/rows below 1. There a series already looks like a random walk, and
# further on only its level's variance would grow, without bound.
_EDGE = 0.25


@inlined
def tanh(z: Lanes) -> Lanes:
    return 1.0 - 2.0 / (exp(2.0 * z) + 1.0)


@inlined
def atanh(u: Lanes) -> Lanes:
    return 0.5 * log((1.0 + u) / (1.0 - u))


@inlined
def highest_z(rows: Lanes) -> Lanes:
    return atanh(1.0 - _EDGE / rows)


@inlined
def typical_distance(distances: Vector, rows: Lanes) -> Lanes:
    """Half their geometric mean, or the shortest if that is more."""
    shortest = splat(INF)
    product = splat(1.0), splat(0.0)
    for i in range(distances.size):
        paired = (distances[i] > 0.0) & (distances[i] < INF)
        shortest = minimum(shortest, where(paired, distances[i], INF))
        product = multiply_in(product, where(paired, distances[i], 1.0))
    mean = exp(fma(product[1], LOG_2, log(product[0])) / (rows - 1.0))
    return where(shortest < INF, maximum(shortest, 0.5 * mean), 1.0)


@inlined
def may_be_negative(distances: Vector, whole: Mask) -> Mask:
    """Only if the distances are all `whole` and some are odd: even ones hide the sign of ρ, and a
    negative number has no fractional power.
    """
    some_odd = no_lanes()
    for i in range(distances.size):
        some_odd |= is_odd(distances[i])
    return whole & some_odd
