"""A negative binomial's dispersion α, as one more parameter of the search.

The variance is μ + αμ². The parameter is t, with α = sinh²t / (the mean count), so that a Poisson
is an ordinary minimum at t = 0, as a variance of zero is. With r = 1/α, −2 × a row's log-likelihood
is its unit deviance, less twice the log-likelihood of a mean equal to y. By Stirling's formula,
whose error is δ, that last exceeds a Poisson's by

    δ(r + y) − δ(r) − log(1 + αy)/2

in which nothing cancels as α goes to zero. It depends on y alone, so it is summed over the distinct
counts.

As a function of η, the likelihood is that of y successes in y + r trials at the logit η + log α.
The integrals take it in that form, and need only add the derivative by α.
"""

import math
from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import WIDTH, Lanes, any_lane, fma, lane_sum, minimum, splat, where
from ...._jit.views import Arena, Floats, Matrix, Vector, as_floats, fill, new_floats, new_matrix
from ...math.beta import log_gamma_ratio
from ...math.counts import polygamma
from ...math.elementary import log, log1p, power_series
from ...math.families import LOGIT, NEGATIVE_BINOMIAL, Family

# The places in `Dispersion.state`.
ALPHA = 0
LOG_ALPHA = 1
BY_ALPHA = 2  # the criterion's derivative by it
MEAN_COUNT = 3
_LISTED = 4  # the length of the tally, in lanes' worth
_STATES = 5
_COUNT, _WEIGHT = range(2)  # the rows of `Dispersion.tally`

_LEAST = 1e-20  # of α × the mean count. It keeps r finite, and is a Poisson to rounding
_LEAST_START = 0.3  # of t, since at zero the gradient shows no way to go
_SMALL_COUNTS = 512  # those under this are merged with their equals
_ASYMPTOTIC = 10.0  # from here on, seven terms of Stirling's series are exact to rounding
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
_stirling = power_series(_STIRLING)
_stirling_slope = power_series([-(2 * k + 1) * c for k, c in enumerate(_STIRLING)])
_NEAR_ZERO = 0.1  # below it x − log(1 + x) cancels, and its series is exact
_log_remainder = power_series([(-1) ** k / (k + 2) for k in range(15)])


class Dispersion(NamedTuple):
    state: Floats
    tally: Matrix  # the distinct counts, and their rows' total weights
    small: Floats  # room for the total weight of each small count


class Observation(NamedTuple):
    """A row of a binomial or a Poisson."""

    y: Lanes
    weight: Lanes
    centre: Lanes  # its η


@inlined
def is_overdispersed(family: Family) -> bool:
    return family.family == NEGATIVE_BINOMIAL


@inlined
def canonical_link(family: Family) -> int:
    return LOGIT if is_overdispersed(family) else family.link


@inlined
def canonical_row(family: Family, dispersion: Dispersion, row: Observation) -> Observation:
    """One with the same likelihood under the `canonical_link`."""
    if not is_overdispersed(family):
        return row
    trials = row.y + 1.0 / dispersion.state[ALPHA]
    return Observation(
        row.y / trials, row.weight * trials, row.centre + dispersion.state[LOG_ALPHA]
    )


@inlined
def new_dispersion(arena: Arena, family: Family, capacity: int) -> Dispersion:
    return Dispersion(
        state=new_floats(arena, _STATES),
        tally=new_matrix(arena, 2, capacity if is_overdispersed(family) else 0),
        small=new_floats(arena, _SMALL_COUNTS),
    )


@kernel
def tally_counts(dispersion: Dispersion, responses: Vector, row_weights: Vector) -> None:
    y = as_floats(responses)
    weights = as_floats(row_weights)
    small = dispersion.small
    counts = as_floats(dispersion.tally[_COUNT])
    totals = as_floats(dispersion.tally[_WEIGHT])
    fill(dispersion.tally[_COUNT], 0.0)
    fill(dispersion.tally[_WEIGHT], 0.0)
    for count in range(small.size):
        small[count] = 0.0
    listed = 0
    weight = 0.0
    total = 0.0
    for i in range(y.size):
        weight += weights[i]
        total += weights[i] * y[i]
        if 0.0 <= y[i] < small.size and y[i] == int(y[i]):
            small[int(y[i])] += weights[i]
        else:
            counts[listed] = y[i]
            totals[listed] = weights[i]
            listed += 1
    for count in range(1, small.size):
        if small[count] > 0.0:
            counts[listed] = count
            totals[listed] = small[count]
            listed += 1
    dispersion.state[_LISTED] = (listed + WIDTH - 1) // WIDTH
    dispersion.state[MEAN_COUNT] = total / weight


@inlined
def first_parameter(dispersion: Dispersion, alpha: float) -> float:
    """t, near this α."""
    sinh = math.sqrt(alpha * dispersion.state[MEAN_COUNT])
    return max(math.log(sinh + math.sqrt(sinh * sinh + 1.0)), _LEAST_START)


@kernel
def set_dispersion(dispersion: Dispersion, parameter: float) -> float:
    """Returns α's derivative by the parameter."""
    state = dispersion.state
    sinh = math.sinh(parameter)
    state[ALPHA] = (sinh * sinh + _LEAST) / state[MEAN_COUNT]
    state[LOG_ALPHA] = math.log(state[ALPHA])
    return math.sinh(2.0 * parameter) / state[MEAN_COUNT]


@kernel
def _stirling_error(x: Lanes) -> tuple[Lanes, Lanes]:
    """δ(x) = log Γ(x) − (x − ½)·log x + x − log(2π)/2, and its derivative."""
    reciprocal = 1.0 / x
    square = reciprocal * reciprocal
    error = reciprocal * _stirling(square)
    slope = square * _stirling_slope(square)
    small = x < _ASYMPTOTIC
    if any_lane(small):
        x = minimum(x, _ASYMPTOTIC)
        log_x = log(x)
        direct = log_gamma_ratio(1.0, x) - (x + 0.5) * log_x + x - 0.5 * math.log(2 * math.pi)
        error = where(small, direct, error)
        slope = where(small, polygamma(x, False) - log_x + 0.5 * reciprocal, slope)
    return error, slope


@kernel
def saturated_excess(dispersion: Dispersion) -> tuple[float, float]:
    """What the saturated likelihood adds to a Poisson's criterion, and its derivative by α."""
    alpha = dispersion.state[ALPHA]
    size = 1.0 / alpha
    at_zero, slope_at_zero = _stirling_error(size)
    value = splat(0.0)
    slope = splat(0.0)
    for k in range(int(dispersion.state[_LISTED])):
        y = dispersion.tally[_COUNT, k]
        weight = dispersion.tally[_WEIGHT, k]
        error, error_slope = _stirling_error(size + y)
        value += weight * (log1p(alpha * y) - 2.0 * (error - at_zero))
        by_size = 2.0 * (error_slope - slope_at_zero)
        slope += weight * (y / fma(y, alpha, 1.0) + size * size * by_size)
    return lane_sum(value)[0], lane_sum(slope)[0]


@kernel
def deviance_by_dispersion(y: Lanes, mean: Lanes, alpha: float) -> Lanes:
    """The unit deviance's slope: −2z²·(x − log(1 + x))/x², where z = (y − μ)/(1 + αμ) = x/α."""
    shrinkage = 1.0 / fma(mean, alpha, 1.0)
    z = (y - mean) * shrinkage
    x = alpha * z
    remainder = (x - log(fma(y, alpha, 1.0) * shrinkage)) / (x * x)
    return -2.0 * z * z * where(abs(x) < _NEAR_ZERO, _log_remainder(x), remainder)
