"""The standard normal distribution in lanes."""

import math

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, fma
from .elementary import power_series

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
