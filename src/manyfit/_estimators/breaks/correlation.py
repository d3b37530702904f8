"""AR(1) errors that run on through the breaks: their restricted likelihood, and its peak.

With Σ the errors' correlation matrix and X the design of all regimes, the restricted deviance is

    ν·log(squares) + log |Σ| + log |XᵀΣ⁻¹X|.

A break is judged as `gls` tests a term: by how much the least deviance rises when the squares are
those without the break (Chen and Deo 2009). As there, the deviance without it is lowered by
Akaike's 2 at ρ = ±1, where the model has one parameter fewer.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, no_lanes, splat, where
from ..._jit.views import Vector, copy, part
from ..._kernels.math.elementary import INF, log, log_of_product, multiply_in
from ..._kernels.serial.ar1 import find_filter
from ..._kernels.serial.scale import highest_z, may_be_negative, tanh, typical_distance
from .scan import Filter, whiten
from .series import Running, Series, add_row, added_squares, restart, restart_where

_NODES = 8  # of the grid on which the peak is bracketed
_SECTIONS = 12  # golden ones, which leave z within 0.003
_GOLDEN = 0.6180339887498949
_AKAIKE = 2.0


class Likelihood(NamedTuple):
    series: Series
    whitening: Filter
    running: Running
    typical: Lanes  # the distance
    low: Lanes  # the range of z
    high: Lanes


class Peak(NamedTuple):
    z: Lanes
    deviance: Lanes
    at_walk: Lanes  # the lesser deviance at ρ = ±1


class Comparison(NamedTuple):
    rise: Lanes  # in the least deviance
    z: Lanes
    z_with_fewer: Lanes


@inlined
def new_likelihood(series: Series, whitening: Filter, running: Running, whole: Mask) -> Likelihood:
    high = highest_z(series.count)
    low = where(may_be_negative(series.distances, whole), -high, 0.0)
    typical = typical_distance(series.distances, series.count)
    return Likelihood(series, whitening, running, typical, low, high)


@inlined
def per_step(likelihood: Likelihood, z: Lanes) -> tuple[Lanes, Lanes]:
    """ρ's rate and sign."""
    return log(abs(tanh(z))) / likelihood.typical, where(z < 0.0, -1.0, 1.0)


@kernel
def set_correlation(likelihood: Likelihood, z: Lanes) -> Lanes:
    """Returns log |Σ|."""
    distances = likelihood.series.distances
    links = part(likelihood.whitening.links, 0, distances.size)
    copy(distances, links)
    rate, sign = per_step(likelihood, z)
    return log_of_product(find_filter(links, rate, sign, likelihood.whitening.scales))


@inlined
def _log_determinant(running: Running) -> Lanes:
    """An aliased column's pivot does not depend on ρ."""
    product = splat(1.0), splat(0.0)
    for k in range(running.upper.size):
        product = multiply_in(product, running.upper[k, k])
    return log_of_product(product)


@kernel
def fit_partition(likelihood: Likelihood, edges: Vector) -> tuple[Lanes, Lanes]:
    """The whitened squares, and log |XᵀΣ⁻¹X|.

    The earlier regime's part in a break's row is taken into that regime's fit, which leaves the
    row an error and a weight to bring to the next.
    """
    series = likelihood.series
    running = likelihood.running
    links, scales = likelihood.whitening
    response = running.upper.size
    squares = splat(0.0)
    log_det = splat(0.0)
    restart(running)
    for i in range(series.rows.size):
        breaks = no_lanes()
        for k in range(1, edges.size if i else 0):
            breaks |= edges[k] == i
        error = splat(0.0)
        weight = splat(1.0)
        if any_lane(breaks):
            whiten(series, i - 1, i - 1, splat(0.0), links[i] * scales[i], running.row)
            error, weight = add_row(running, where(breaks, 1.0, 0.0))
            error = where(breaks, error, 0.0)
            weight = where(breaks, weight, 1.0)
            log_det += where(breaks, _log_determinant(running), 0.0)
            restart_where(breaks, running)
        whiten(series, i, max(i - 1, 0), where(breaks, 0.0, links[i]), scales[i], running.row)
        running.row[response] -= error
        squares += added_squares(running, weight)
    return squares, log_det + _log_determinant(running)


@kernel
def _deviance(likelihood: Likelihood, edges: Vector, fewer: Vector, df: Lanes, z: Lanes) -> Lanes:
    log_det = set_correlation(likelihood, z)
    squares, information = fit_partition(likelihood, edges)
    if fewer.size:
        squares = fit_partition(likelihood, fewer)[0]
    return minimum(splat(INF), fma(df, log(squares), log_det + information))  # as is a NaN


@kernel
def find_peak(likelihood: Likelihood, edges: Vector, fewer: Vector, df: Lanes) -> Peak:
    """The best node of a grid, and then golden sections between its neighbours.

    The squares are those of the partition with `fewer` edges, if there are any.
    """
    spacing = (likelihood.high - likelihood.low) / (_NODES - 1)
    best = splat(0.0)
    least = splat(INF)
    at_walk = splat(INF)
    low = likelihood.low
    high = likelihood.high
    for k in range(_NODES + _SECTIONS):
        if k == _NODES:
            low = maximum(best - spacing, low)
            high = minimum(best + spacing, high)
        wider_end = where(high - best > best - low, high, low)
        z = fma(spacing, k, low) if k < _NODES else fma(1.0 - _GOLDEN, wider_end - best, best)
        deviance = _deviance(likelihood, edges, fewer, df, z)
        if k == 0 or k == _NODES - 1:
            at_walk = minimum(at_walk, where(z != 0.0, deviance, INF))
        better = deviance < least
        worse = where(better, best, z)
        best = where(better, z, best)
        least = minimum(least, deviance)
        if k >= _NODES:
            low = where(worse < best, worse, low)
            high = where(worse > best, worse, high)
    return Peak(best, least, at_walk)


@kernel
def compare_partitions(
    likelihood: Likelihood, edges: Vector, fewer: Vector, df: Lanes
) -> Comparison:
    broken = find_peak(likelihood, edges, part(fewer, 0, 0), df)
    simpler = find_peak(likelihood, edges, fewer, df)
    rise = minimum(simpler.deviance, simpler.at_walk - _AKAIKE) - broken.deviance
    return Comparison(maximum(rise, 0.0), broken.z, simpler.z)
