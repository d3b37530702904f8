"""AR(1) errors across gaps: rows d steps apart have the correlation ρᵈ.

ρ is held as its sign and its rate log |ρ|, which keeps its digits however short or long a step is.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, no_lanes, splat, sqrt, where
from ..._jit.views import Vector
from ..math.elementary import INF, exp, multiply_in, power_series
from ..refit.resident import EXTRA, WEIGHT, Resident

_ROUNDER = 2.0**52  # adding it leaves a whole number
_SERIES_BELOW = 1e-3  # here 1 − eˣ starts to cancel, and five terms of its series are exact
_expm1_over_x = power_series([1, 1 / 2, 1 / 6, 1 / 24, 1 / 120])


@inlined
def is_whole(steps: Lanes) -> Mask:
    return (steps >= _ROUNDER) | ((steps + _ROUNDER) - _ROUNDER == steps)


@inlined
def is_odd(steps: Lanes) -> Mask:
    return ~is_whole(0.5 * steps)


@kernel
def measure_distances(rows: Resident, timed: bool) -> tuple[Mask, Mask]:
    """Turn the times in EXTRA, or else the rows' places, into the steps since the last usable row.

    That is infinite for the first, and 0 for an absent row. Returns whether any times are tied or
    infinite, and whether any distance is a fraction.
    """
    data = rows.data
    last = splat(-INF)
    invalid = fractional = no_lanes()
    for i in range(data.width):
        present = data[WEIGHT, i] != 0.0
        time = data[EXTRA, i] if timed else splat(i)
        distance = data[EXTRA, i] = where(present, time - last, 0.0)
        invalid |= present & ~((distance > 0.0) & (time < INF))
        fractional |= ~is_whole(distance)
        last = where(present, time, last)
    return invalid, fractional


@kernel
def correlation_across(distance: Lanes, rate: Lanes, sign: Lanes) -> tuple[Lanes, Lanes]:
    """ρᵈ, and 1 − ρ²ᵈ, the share of the later row's variance that is new."""
    power = distance * rate
    size = exp(power)
    rest = where(power > -_SERIES_BELOW, -power * _expm1_over_x(power), 1.0 - size)
    return where(is_odd(distance), sign * size, size), rest * (1.0 + size)


@kernel
def find_filter(distances: Vector, rate: Lanes, sign: Lanes, scales: Vector) -> tuple[Lanes, Lanes]:
    """Whitening takes scale·(row − correlation·last row). The correlations replace the distances.

    Returns the determinant of the correlation matrix, as mantissa and exponent.
    """
    step, step_share = correlation_across(splat(1.0), rate, sign)
    determinant = splat(1.0), splat(0.0)
    for i in range(distances.size):
        distance = distances[i]
        correlation = step
        share = step_share
        present = distance > 0.0
        if any_lane(present & (distance != 1.0)):
            correlation, share = correlation_across(distance, rate, sign)
        distances[i] = where(present, correlation, 0.0)
        scales[i] = where(present, 1.0 / sqrt(share), 0.0)
        determinant = multiply_in(determinant, where(present, share, 1.0))
    return determinant
