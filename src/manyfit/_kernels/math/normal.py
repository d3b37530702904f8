"""The standard normal distribution in lanes."""

import math

import numpy as np

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, fma, maximum, minimum, splat, where
from .elementary import exp, log, log1p, lookup_table, power_series

DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
_PIVOT = 5.0
# Interpolates (1 + z/2)·Φ(−z)/φ(z) at the Chebyshev points of t = (z − 5)/(z + 5), for z ≥ 0.
_mills = power_series(
    [
        0.6748283665036049, -0.29454115124316255, 0.1843614822725718,
        -0.08883681720516275, 0.026888989171950248, 0.0014075504274214422,
        -0.007744284229504052, 0.005192676405888879, -0.00182547943053138,
        0.0001780561570647716, 0.00015278879535382919, -6.598124350569467e-05,
        -4.07963631652194e-06, 9.759833533085376e-06, -9.26173450647353e-07,
        -1.3276531798865901e-06, 2.4701759284298196e-07, 1.8957040826162483e-07,
        -3.913287556412458e-08, -2.6040285291951354e-08, 3.499354882971651e-09,
        2.333229781321776e-09,
    ]
)  # fmt: skip


@inlined
def mills_ratio(z: Lanes) -> Lanes:
    """Φ(−z)/φ(z), for finite z ≥ 0."""
    return _mills((z - _PIVOT) / (z + _PIVOT)) / fma(0.5, z, 1.0)


_LEGENDRE = np.polynomial.legendre.leggauss(32)
_node, _weight = (lookup_table(values) for values in (_LEGENDRE[0] / 2 + 0.5, _LEGENDRE[1] / 2))
_CANCELS = 1e-3  # a probability under this share of its margins' product is summed from ρ = −1


@inlined
def _log_tail(z: Lanes) -> Lanes:
    """log Φ(z)."""
    size = minimum(abs(z), 1e100)
    ratio = mills_ratio(size) * DENSITY_AT_ZERO
    return where(
        z < 0.0, fma(-0.5 * size, size, log(ratio)), log1p(-ratio * exp(-0.5 * size * size))
    )


@kernel
def _integrate_density(a: Lanes, b: Lanes, start: Lanes, stop: Lanes, offset: Lanes) -> Lanes:
    """The bivariate density over the correlations tanh(start) to tanh(stop), times exp(−offset)."""
    total, base = splat(0.0), -0.25 * fma(a, a, b * b) - offset
    near, far = -0.125 * (a + b) * (a + b), -0.125 * (a - b) * (a - b)
    for k in range(32):
        up = exp(fma(_node(k), stop - start, start))
        down = 1.0 / up
        total += _weight(k) * exp(fma(near * down, down, fma(far * up, up, base))) / (up + down)
    return total * (stop - start) / math.pi


@kernel
def log_bivariate(a: Lanes, b: Lanes, rho: Lanes) -> Lanes:
    """log P(A < a, B < b), by Plackett's identity: its derivative by ρ is the density."""
    a, b = minimum(maximum(a, -1e50), 1e3), minimum(maximum(b, -1e50), 1e3)
    z, low, high = (
        0.5 * log((1.0 + rho) / (1.0 - rho)),
        _log_tail(minimum(a, b)),
        _log_tail(maximum(a, b)),
    )
    ratio = where(a * b > 0.0, minimum(abs(a), abs(b)) / maximum(abs(a), abs(b)), 0.0)
    top = maximum(minimum(rho, ratio), 0.0)  # the correlation at which the density is highest
    peak = -0.5 * (a * a - 2.0 * top * a * b + b * b) / (1.0 - top * top)
    offset = where((rho > 0.0) & (peak > low + high), peak, low + high)
    share = exp(low + high - offset) + _integrate_density(a, b, 0.0, z, offset)
    value, cancels = offset + log(share), (rho < 0.0) & (share < _CANCELS)
    if any_lane(cancels):
        edge = 0.125 * (a + b) * (a + b) * (1.0 - rho) / (1.0 + rho)
        offset = -0.5 * (a * a - 2.0 * rho * a * b + b * b) / (1.0 - rho * rho)
        reach = 0.5 * log1p(minimum((30.0 + 0.125 * (a - b) * (a - b) * exp(2.0 * z)) / edge, 1e12))
        overlap = where(
            a + b > 0.0, exp(low - offset) - exp(_log_tail(-maximum(a, b)) - offset), 0.0
        )
        value = where(
            cancels, offset + log(overlap + _integrate_density(a, b, z - reach, z, offset)), value
        )
    return value
