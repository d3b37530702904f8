"""The criterion of trials or counts with any factors, by expectation propagation.

The terms are those of `laplace.py`. Each row's likelihood is replaced by a site exp(νη − τη²/2).
The effects are then normal, with precision H = I + AᵀTA and a mean m, and the row's η has a mean μ
and a variance v = aᵀH⁻¹a. That marginal without the row's site is its cavity, and the cavity times
the row's likelihood is its tilted distribution (`tilted.py`). Every site is chosen so that the
marginal has the tilted mean and variance (Hall, Johnstone, Ormerod, Wand and Yu 2018, Fast and
accurate binary response mixed model analysis via expectation propagation, arXiv:1805.08423).

By Stein's identity, such a site's score ν − τη is the regression of the row's own score on η under
the tilted distribution. That form needs no division by the cavity's variance, which may be zero.
Less a constant, −2 × the log-likelihood is about

    deviance(μ) + |m|² + log|H| + Σ log(2πv / mass²)

It is stationary in the sites, so its gradient is that of the normal model with them held: by ηᵢ it
is −2sᵢ, and by row i of A it is 2τᵢH⁻¹aᵢ − 2sᵢm, where s is the site's score at μ. By a
dispersion, it is the tilted mean of the deviance's derivative.

All sites move at once, by a share of their change that a secant gives (Aitken's relaxation).
"""

import math
from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import WIDTH, Lanes, fma, lane_sum, maximum, splat, sqrt, where
from ...._jit.views import add_multiple, copy, fill
from ...linalg.dense import inner
from ...math.elementary import INF, NAN, log
from ...refit.newton import ETA, SCORE
from ...refit.resident import RESPONSE, WEIGHT
from ..components import DETAILED, ROUGH, Components, profile
from ..equations import add_effects, clear_floats, factor_equations
from ..problem import (
    BY_PREDICTOR,
    FIXED_PART,
    MEAN_SCORE,
    MODE_STEP,
    MODES,
    PRECISION_CHANGE,
    SCORE_CHANGE,
    SITE_SHIFT,
    Problem,
    find_products,
)
from .dispersion import BY_ALPHA, Observation
from .laplace import (
    chain_predictor,
    differentiate_determinant,
    find_modes,
    newton_step,
    set_fixed_part,
    weigh_rows,
)
from .tilted import Cavity, tilt

_MOST_SWEEPS = 200
_LEAST_SHARE = 0.2  # of their changes that the sites take
_LEAST_VARIANCE = 1e-30  # of an η, so that its nodes are distinct
# On the sum of the sites' squared changes, each in its own unit. The criterion's error is about
# that sum. A Hessian from differences of the gradient needs far less, which is given for one row.
_ROUGH_TOLERANCE = 1e-4
_TOLERANCE = 1e-23
_NEARLY_THERE = 1e-19  # below this, a change that does not fall is rounding


class _Sweep(NamedTuple):
    """What one pass over the rows finds."""

    logs: float  # Σ log(2πv / mass²)
    change: float  # the squared length of the sites' changes
    secant: float  # the multiple of the last share that would have left least of them
    by_dispersion: float


@inlined
def forget_sites(problem: Problem) -> None:
    """The next evaluation starts from Laplace's method."""
    fill(problem.rows.data[SITE_SHIFT], NAN)


@inlined
def _start_sites(problem: Problem) -> bool:
    """As the likelihoods' quadratics at the modes. Returns whether those were found."""
    data = problem.rows.data
    found = abs(find_modes(problem)) < INF
    for i in range(data.width):
        shift = fma(problem.system.weights[i], data[ETA, i], data[SCORE, i])
        data[SITE_SHIFT, i] = where(data[WEIGHT, i] != 0.0, shift, 0.0)
    return found


@inlined
def _score_sites(problem: Problem) -> None:
    """Fill ETA from MODES, and SCORE with the sites' there."""
    data = problem.rows.data
    copy(data[FIXED_PART], data[ETA])
    add_effects(problem.system, problem.vectors[MODES], data[ETA])
    for i in range(data.width):
        score = data[SITE_SHIFT, i] - problem.system.weights[i] * data[ETA, i]
        data[SCORE, i] = where(data[WEIGHT, i] != 0.0, score, 0.0)


@inlined
def _find_marginals(problem: Problem) -> float:
    """Leaves m in MODES, μ in ETA and v in BY_PREDICTOR. Returns log|H|."""
    modes = problem.vectors[MODES]
    _score_sites(problem)
    log_determinant = newton_step(problem)[0]
    for e in range(modes.size):
        modes[e] += problem.vectors[MODE_STEP, e]
    _score_sites(problem)
    differentiate_determinant(problem)
    return log_determinant


@inlined
def _match_moments(problem: Problem) -> _Sweep:
    """Replace the last changes of τ and of the site's score at μ."""
    data = problem.rows.data
    logs = squares = last_squares = products = by_dispersion = splat(0.0)
    for i in range(data.width):
        present = data[WEIGHT, i] != 0.0
        precision = problem.system.weights[i]
        variance = maximum(where(present, data[BY_PREDICTOR, i], 0.0), _LEAST_VARIANCE)
        row = Observation(
            where(present, data[RESPONSE, i], 0.0),
            data[WEIGHT, i],
            where(present, data[ETA, i], 0.0),
        )
        cavity = Cavity(data[SCORE, i], maximum(1.0 / variance - precision, 0.0))
        tilted = tilt(problem.family, problem.dispersion, row, cavity, sqrt(variance))
        by_dispersion += where(present, tilted.by_dispersion, 0.0)
        logs += where(present, log(2 * math.pi * variance / (tilted.mass * tilted.mass)), 0.0)

        by_precision = tilted.curvature - precision
        by_score = fma(tilted.curvature, tilted.mean, tilted.score) - data[SCORE, i]
        last_precision = data[PRECISION_CHANGE, i]
        last_score = data[SCORE_CHANGE, i]
        unit = variance + 1.0 / (1.0 + precision)
        squares += unit * fma(unit * by_precision, by_precision, by_score * by_score)
        products += unit * fma(unit * by_precision, last_precision, by_score * last_score)
        last_squares += unit * fma(unit * last_precision, last_precision, last_score * last_score)
        data[PRECISION_CHANGE, i] = by_precision
        data[SCORE_CHANGE, i] = by_score
    secant = lane_sum(last_squares - products) / lane_sum(last_squares - 2.0 * products + squares)
    return _Sweep(lane_sum(logs)[0], lane_sum(squares)[0], secant[0], lane_sum(by_dispersion)[0])


@inlined
def _move_sites(problem: Problem, share: float) -> None:
    data = problem.rows.data
    for i in range(data.width):
        problem.system.weights[i] += share * data[PRECISION_CHANGE, i]
        shift = fma(data[PRECISION_CHANGE, i], data[ETA, i], data[SCORE_CHANGE, i])
        data[SITE_SHIFT, i] += share * where(data[WEIGHT, i] != 0.0, shift, 0.0)


@kernel
def _settle_sites(problem: Problem, rough: bool) -> float:
    """Returns the criterion, or NaN. Leaves s in MEAN_SCORE."""
    data = problem.rows.data
    rows = data.width * WIDTH
    modes = problem.vectors[MODES]
    tolerance = _ROUGH_TOLERANCE if rough else _TOLERANCE * rows
    last_change = INF
    share = 1.0
    for turn in range(_MOST_SWEEPS):
        log_determinant = _find_marginals(problem)
        sweep = _match_moments(problem)
        if problem.system.stop[0] or not sweep.change < INF:
            break
        if sweep.change <= tolerance or last_change <= sweep.change < _NEARLY_THERE * rows:
            copy(data[SCORE], data[MEAN_SCORE])
            problem.dispersion.state[BY_ALPHA] += sweep.by_dispersion
            deviance = weigh_rows(problem)[0][0]
            return deviance + inner(modes, modes, modes.size) + log_determinant + sweep.logs
        if turn:
            share = min(max(share * sweep.secant, _LEAST_SHARE), 1.0)
        last_change = sweep.change
        _move_sites(problem, share)
    return NAN


@kernel
def propagated_criterion(problem: Problem, parts: Components, mode: int) -> Lanes:
    """Leaves the `row_gradients`, and the derivatives by β in the optimiser's gradient."""
    data = problem.rows.data
    rough = (mode & ROUGH) != 0
    set_fixed_part(problem, parts)
    value = NAN if math.isnan(data[SITE_SHIFT, 0][0]) else _settle_sites(problem, rough)
    if not abs(value) < INF and _start_sites(problem):
        value = _settle_sites(problem, rough)
    if not abs(value) < INF:
        forget_sites(problem)
        clear_floats(problem.vectors[MODES])
        return splat(NAN)
    fill(data[BY_PREDICTOR], 0.0)
    add_multiple(-2.0, data[MEAN_SCORE], data[BY_PREDICTOR], data.width)
    chain_predictor(problem, parts)
    if mode & DETAILED:
        factor_equations(problem.system)
        find_products(problem, parts, False)
        profile(parts, mode)
    return splat(value)
