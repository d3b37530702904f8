"""A row's tilted distribution: its likelihood times a normal cavity, integrated over its η.

Let d = η − μ, for a centre μ near the distribution's mean. Its density is proportional to

    exp(ℓ(μ + d) − ℓ(μ) − pull·d − precision·d²/2)

where the last two terms are the cavity's. The trapezoidal rule's error falls exponentially with the
spacing h: as exp(−2π²σ²/h²) for a normal density, and as exp(−2πa/h) for a function that is
analytic within a of the real line (Trefethen and Weideman 2014, SIAM Review 56, 385–458). A logit's
likelihood has poles at a = π. A Poisson's, or that of many trials, is unbounded beyond a = π/2.

A count of zero, or a yes or a no, has a likelihood that is a step about one unit wide. Where the
cavity is much wider, the nodes start at the step and spread out as a sinh does.
"""

import math
from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, any_lane, fma, maximum, minimum, splat, sqrt, where
from ...math.elementary import exp, log, log1p
from ...math.exponential import expm1
from ...math.families import LOGIT, Family, inverse_link
from .dispersion import (
    ALPHA,
    Dispersion,
    Observation,
    canonical_link,
    canonical_row,
    deviance_by_dispersion,
    is_overdispersed,
)

# With h = σ and h = a/π, both errors are exp(−2π²), or 3e-9.
_LOGIT_SPACING = 1.0
_POISSON_SPACING = 0.5
_NEGLIGIBLE = 1e-13  # a node's share of the sum, at which the nodes end
_MOST_NODES = 200  # on each side
_WIDE = 3.0  # a σ beyond which even nodes would be many
_REACH = 7.0  # in σ: a step that is further off has no weight
_GROWTH = 0.1  # of the spacing, from node to node. So it is still under σ at that reach
_LARGEST_EXPONENT = 600.0
_LARGEST_LOG_MEAN = 300.0  # a node beyond has no weight, and 0 × ∞ would be NaN


class Cavity(NamedTuple):
    pull: Lanes
    precision: Lanes


class Tilted(NamedTuple):
    mass: Lanes  # the integral of the density above
    mean: Lanes  # of d
    score: Lanes  # the mean of ℓ′
    curvature: Lanes  # −cov(ℓ′, d) / var(d)
    by_dispersion: Lanes  # the mean of a negative binomial's deviance's derivative by α


class _Nodes(NamedTuple):
    """They are at d = first + spacing·sinh(k·growth) / growth, for every whole k."""

    first: Lanes
    spacing: Lanes
    growth: Lanes


class _Row(NamedTuple):
    """A binomial is mirrored if need be, so that its mean at the centre is at most a half."""

    y: Lanes
    weight: Lanes
    mean: Lanes
    is_logit: bool
    is_single: bool  # whether every lane has one trial


@inlined
def _place_nodes(link: int, row: Observation, sd: Lanes) -> _Nodes:
    """For a distribution of about this standard deviation."""
    trials = maximum(row.weight, 1.0)
    step = -log(trials)
    finest = splat(_POISSON_SPACING)
    if link == LOGIT:
        step *= 1.0 - 2.0 * row.y
        finest += (_LOGIT_SPACING - _POISSON_SPACING) / trials
    wide = sd > _WIDE
    at_step = wide & (abs(step - row.centre) < _REACH * sd)
    spacing = where(wide & ~at_step, sd, sd * finest / sqrt(fma(sd, sd, finest * finest)))
    return _Nodes(where(at_step, step - row.centre, 0.0), spacing, where(at_step, _GROWTH, 0.0))


@inlined
def _evaluate(row: _Row, cavity: Cavity, d: Lanes) -> tuple[Lanes, Lanes]:
    """The density, and how far the row's mean is above that at the centre.

    Both go by exp(d) − 1, so that neither a narrow cavity nor a large count makes them cancel.
    """
    capped = minimum(d, _LARGEST_EXPONENT)
    rise = row.mean * expm1(capped)
    exponent = d * (row.weight * row.y - fma(0.5 * cavity.precision, d, cavity.pull))
    if not row.is_logit:
        return exp(exponent - row.weight * rise), rise
    exponent -= row.weight * (d - capped)
    reciprocal = 1.0 / (1.0 + rise)
    mean_rise = rise * reciprocal * (1.0 - row.mean)
    if row.is_single:
        return exp(exponent) * where(row.weight != 0.0, reciprocal, 1.0), mean_rise
    return exp(exponent - row.weight * log1p(rise)), mean_rise


@kernel
def tilt(
    family: Family, dispersion: Dispersion, observed: Observation, cavity: Cavity, sd: Lanes
) -> Tilted:
    """`sd` is a guess at the distribution's own. A weight of zero leaves the cavity as it is."""
    link = canonical_link(family)
    given = canonical_row(family, dispersion, observed)
    nodes = _place_nodes(link, given, sd)
    at_centre = inverse_link(link, given.centre)
    mirrored = (given.centre > 0.0) & (link == LOGIT)
    sign = where(mirrored, -1.0, 1.0)
    row = _Row(
        y=where(mirrored, 1.0 - given.y, given.y),
        weight=given.weight,
        mean=where(mirrored, at_centre.complement, at_centre.value),
        is_logit=link == LOGIT,
        is_single=not any_lane((given.weight != 0.0) & (given.weight != 1.0)),
    )
    cavity = Cavity(sign * cavity.pull, cavity.precision)
    cosh = where(nodes.growth > 0.0, math.cosh(_GROWTH), 1.0)
    sinh_over_growth = where(nodes.growth > 0.0, math.sinh(_GROWTH) / _GROWTH, 1.0)
    sinh_by_growth = nodes.growth * math.sinh(_GROWTH)

    mass = sum_d = sum_squares = sum_rise = sum_products = sum_slopes = splat(0.0)
    for side in range(2):
        offset = splat(0.0)
        width = -nodes.spacing if side else nodes.spacing
        for k in range(_MOST_NODES):
            if k or not side:
                d = fma(sign, nodes.first, offset)
                density, rise = _evaluate(row, cavity, d)
                share = density * abs(width)
                mass += share
                sum_d = fma(share, d, sum_d)
                sum_squares = fma(share * d, d, sum_squares)
                sum_rise = fma(share, rise, sum_rise)
                sum_products = fma(share * d, rise, sum_products)
                if is_overdispersed(family):
                    at_node = exp(minimum(fma(sign, d, observed.centre), _LARGEST_LOG_MEAN))
                    slope = deviance_by_dispersion(observed.y, at_node, dispersion.state[ALPHA])
                    sum_slopes = fma(share, slope, sum_slopes)
                if not any_lane(share > _NEGLIGIBLE * mass):
                    break
            next_offset = fma(offset, cosh, width * sinh_over_growth)
            width = fma(width, cosh, offset * sinh_by_growth)
            offset = next_offset

    mean = sum_d / mass
    score = row.weight * (row.y - row.mean - sum_rise / mass)
    curvature = row.weight * (sum_products - mean * sum_rise) / (sum_squares - mean * sum_d)
    by_dispersion = observed.weight * sum_slopes / mass
    return Tilted(mass, sign * mean, sign * score, maximum(curvature, 0.0), by_dispersion)
