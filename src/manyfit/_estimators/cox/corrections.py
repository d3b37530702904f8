"""The u and ρ of a Cox model's modified root (`_kernels/inference/modified_root.py`).

Skovgaard's (1996) correction needs the covariances of the score at the estimate with the score
under the hypothesis, S, and with the fall in the log-likelihood, q. Pierce and Bellio (2015) find
them by simulation. Here they come from the counting process: a covariance with the score is a
derivative of a mean by θ, and a change in θ acts on the next event, as in an exponential family,
and also on who is still at risk, in proportion to each row's exposure R (`residuals.py`).

Let hats mark the estimate, and tildes the fit with a term held. Let e be the rise in the logarithm
of an event's own chance, from the first to the second. Then, with sums over the events,

    S = Ĵ + Σ (exp(e) − 1)·c̃·R̂ᵀ,    q = Ĵ·(θ̂ − θ̃) − Σ (exp(e) − 1 − e)·R̂.

Where Ĵ is the identity, u is q along the term, and ρ = |Sλ| / √|J̃λ| over the other directions λ.
log|Sλ| is taken to first order, as a trace. If nearly all rows are censored, the sums vanish and
this is a Poisson regression's r*. If none is, u is that of the exact test of exponential times.

A direction that is lost at the estimate, and not under the hypothesis, has no Ĵ. It multiplies the
outcomes that can be separated by about the number of comparisons that the events make, at most
(Cover 1965), and so it divides ρ by that. No other direction divides it by more.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Matrix, Triangle, Vector, dot
from ..._kernels.batch.problems import lane_total
from ..._kernels.inference.modified_root import extreme_root, modified_root, on_lattice
from ..._kernels.linalg.triangular import eliminate, solve_lower
from ..._kernels.math.elementary import exp, log, log_of_product, multiply_in
from .expansion import (
    MOVE_EXPOSURE,
    MOVE_RESIDUAL,
    OTHER_SPARE,
    PULL,
    SPARE,
    Tested,
    Workspace,
    follow_term,
)
from .identification import least_pivots
from .partial import ETA, PER_RISK, PIVOT_FLOOR, State
from .residuals import schoenfeld
from .risk_sets import EVENT_WEIGHT, SHIFT, average_ties

_LOG_CHANCE = PULL  # the workspace's row for that of each event, at the estimate
_MOST_GAIN = 0.5  # that ρ may add to r, as for skewness


class Estimate(NamedTuple):
    """What the corrections take from the fit itself."""

    exposures: Matrix
    inverse: Triangle  # T, whose diagonal says which directions are kept
    tested: Tested


class Term(NamedTuple):
    """One term at the estimate."""

    number: int
    place: Lanes  # along its axis
    infinite: Mask
    spread: Lanes  # of its score, in the jumps that an event makes
    of_times: Lanes  # the share of its information that lies in when events happen, not whether


@kernel
def _log_chances(state: State, chances: Vector) -> None:
    """Of each event, among its risk set."""
    rows = state.rows
    data = state.sets.data
    for i in range(rows.width):
        chances[i] = log(where(data[EVENT_WEIGHT, i] != 0.0, rows[PER_RISK, i], 1.0))
    average_ties(state.sets, chances)
    for i in range(rows.width):
        chance = chances[i] + (rows[ETA, i] - data[SHIFT, i])
        chances[i] = where(data[EVENT_WEIGHT, i] != 0.0, chance, 0.0)


@inlined
def keep_estimate(state: State, work: Workspace) -> None:
    _log_chances(state, work.rows[_LOG_CHANCE])


@inlined
def measure_term(
    state: State, estimate: Estimate, number: int, infinite: Mask, work: Workspace
) -> Term:
    """For the workspace's axis, with the state at the estimate."""
    rows = work.rows
    spread = state.sets.spread
    follow_term(state, estimate.exposures, number, work)
    squares = splat(0.0)
    fourths = splat(0.0)
    of_times = splat(0.0)
    for i in range(rows.width):
        residual = rows[MOVE_RESIDUAL, i]
        square = state.sets.data[EVENT_WEIGHT, i] * residual * residual
        squares += square
        fourths = fma(square, residual * residual, fourths)
        of_times = fma(residual, rows[MOVE_EXPOSURE, i], of_times)
    jumps = sqrt(lane_total(spread, squares) / lane_total(spread, fourths))
    of_times = minimum(maximum(lane_total(spread, of_times), 0.0), 1.0)
    return Term(number, dot(work.axis, state.coef, work.axis.size), infinite, jumps, of_times)


@inlined
def _sum_events(
    state: State, estimate: Estimate, term: Term, work: Workspace
) -> tuple[Lanes, Lanes]:
    """The sum in q, along the term, and the trace of that in S, over the other directions."""
    rows = work.rows
    rises = rows[SPARE]
    residuals = rows[OTHER_SPARE]
    _log_chances(state, rises)
    in_q = splat(0.0)
    for i in range(rows.width):
        rise = rises[i] - rows[_LOG_CHANCE, i]
        rises[i] = exp(rise) - 1.0
        in_q = fma(rises[i] - rise, rows[MOVE_EXPOSURE, i], in_q)
    trace = splat(0.0)
    for j in range(work.axis.size):
        schoenfeld(state, state.basis[j], state.means[j], residuals)
        own = where(term.infinite, 0.0, work.axis[j])
        total = splat(0.0)
        for i in range(rows.width):
            exposure = fma(-own, rows[MOVE_EXPOSURE, i], estimate.exposures[j, i])
            total = fma(rises[i] * residuals[i], exposure, total)
        trace += where(estimate.inverse[j, j] > 0.0, total, 0.0)
    return lane_total(state.sets.spread, in_q), lane_total(state.sets.spread, trace)


@inlined
def _log_information(state: State, estimate: Estimate, term: Term, work: Workspace) -> Lanes:
    """log|J̃λ|, over the directions that the estimate keeps."""
    lower = state.solver.lower
    pivots = splat(1.0), splat(0.0)
    for j in range(lower.size):
        is_kept = estimate.inverse[j, j] > 0.0
        pivot = eliminate(lower, state.solver.products[j], j)
        pivot = maximum(pivot, PIVOT_FLOOR * state.squares[j])
        lower[j, j] = where(is_kept, 1.0 / sqrt(pivot), 0.0)
        pivots = multiply_in(pivots, where(is_kept, pivot, 1.0))
    variance = solve_lower(lower, work.axis, work.bend, lower.size)
    return log_of_product(pivots) + where(term.infinite, 0.0, log(variance))


@inlined
def _regained(state: State, estimate: Estimate, term: Term, work: Workspace) -> Lanes:
    """How many other directions are lost at the estimate, and not here."""
    if not any_lane(estimate.tested.separated):
        return splat(0.0)
    least = work.bend
    least_pivots(state, least)
    count = where(term.infinite, -1.0, 0.0)
    for j in range(least.size):
        count += where(estimate.inverse[j, j] < 0.0, state.in_model[j], 0.0)
        count -= where(state.pivots[j] > least[j], 0.0, state.in_model[j])
    return maximum(count, 0.0)


@kernel
def corrected_root(
    state: State, estimate: Estimate, term: Term, place: Lanes, root: Lanes, work: Workspace
) -> tuple[Lanes, Lanes]:
    """r* and log ρ at the state, where the term is held at this place and has this r."""
    tested = estimate.tested
    in_q, trace = _sum_events(state, estimate, term, work)
    log_comparisons = log(tested.events * tested.rows)
    log_rho = trace - 0.5 * _log_information(state, estimate, term, work)
    log_rho -= _regained(state, estimate, term, work) * log_comparisons
    log_rho = maximum(-tested.others * log_comparisons, log_rho)
    log_rho = minimum(log_rho, where(term.infinite, 0.0, _MOST_GAIN * abs(root)))
    z = term.place - place
    u = z - in_q + (1.0 - term.of_times) * (on_lattice(z, term.spread) - z)
    modified = modified_root(root, u, log_rho)
    if any_lane(term.infinite):
        modified = where(term.infinite, extreme_root(root, log_rho), modified)
    return where(root == root, modified, root), log_rho
