"""Maximises a likelihood with one term held at a value.

The term is linear in the parameters, ψ = Jᵀθ. One of them, the pivot k, is made to follow the rest:

    θₖ = θ̂ₖ + (ψ − ψ̂) / Jₖ − Σ cₚ·(θₚ − θ̂ₚ),    where cₚ = Jₚ / Jₖ, but cₖ = 0.

The others are the nuisance parameters λ. With the shear B = I − eₖcᵀ, the gradient and the Hessian
by λ and ψ/Jₖ are Bᵀg and BᵀHB. Each lane may have its own pivot.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Matrix, Triangle, Vector, add_multiple, dot
from ..interpreter.program import Machine
from ..linalg.triangular import eliminate, solve_factored
from ..math.elementary import INF
from ..optimise.driver import Goal, Newton, advance, start_newton
from ..optimise.trust import Region, times_hessian
from .rows import Loaded
from .search import goal_of
from .sums import Likelihood, evaluate_trial

_MOST_STEPS = 50
_BOUNDED_PIVOT = 1e-100  # the weight of a bounded parameter, which is a pivot only if it must be


class Hold(NamedTuple):
    optimum: Region  # θ̂, with its Hessian and the bounds
    pivot: Vector  # eₖ
    shares: Vector  # c
    slope: Lanes  # Jₖ
    scratch: Vector


@kernel
def find_hold(
    optimum: Region, jacobian: Matrix, term: int, pivot: Vector, shares: Vector, scratch: Vector
) -> Hold:
    """The pivot is the free parameter that moves the term most."""
    best = splat(0.0)
    place = splat(-1.0)
    slope = splat(0.0)
    for p in range(pivot.size):
        width = optimum.highest[p] - optimum.lowest[p]
        unbounded = (optimum.lowest[p] == -INF) & (optimum.highest[p] == INF)
        size = abs(jacobian[p, term]) * where(unbounded, 1.0, _BOUNDED_PIVOT)
        better = (width > 0.0) & (size > best)
        best = where(better, size, best)
        place = where(better, float(p), place)
        slope = where(better, jacobian[p, term], slope)
    for p in range(pivot.size):
        moves = (place != p) & (optimum.lowest[p] < optimum.highest[p])
        pivot[p] = where(place == p, 1.0, 0.0)
        shares[p] = where(moves, jacobian[p, term] / slope, 0.0)
    return Hold(optimum, pivot, shares, slope, scratch)


@inlined
def room_to_move(hold: Hold, side: Lanes) -> Lanes:
    """How far the term may rise (side 1) or fall (−1) before the pivot meets a bound."""
    optimum = hold.optimum
    room = splat(INF)
    for p in range(hold.pivot.size):
        bound = where(side * hold.slope > 0.0, optimum.highest[p], optimum.lowest[p])
        room = where(hold.pivot[p] > 0.0, abs((bound - optimum.point[p]) * hold.slope), room)
    return room


@kernel
def shear_hessian(hold: Hold, hessian: Triangle) -> None:
    """H becomes BᵀHB."""
    column = hold.scratch
    for p in range(column.size):
        column[p] = times_hessian(hessian, hold.pivot, p)
    corner = dot(hold.pivot, column, column.size)
    add_multiple(-0.5 * corner, hold.shares, column, column.size)
    for p in range(column.size):
        add_multiple(-hold.shares[p], column, hessian[p], p + 1)
        add_multiple(-column[p], hold.shares, hessian[p], p + 1)


@inlined
def _place_pivot(hold: Hold, offset: Lanes, point: Vector) -> None:
    """So that ψ − ψ̂ is the offset."""
    optimum = hold.optimum
    change = offset / hold.slope
    for p in range(point.size):
        change = fma(-hold.shares[p], point[p] - optimum.point[p], change)
    for p in range(point.size):
        placed = minimum(maximum(optimum.point[p] + change, optimum.lowest[p]), optimum.highest[p])
        point[p] = where(hold.pivot[p] > 0.0, placed, point[p])


@kernel
def descend_held(
    model: Likelihood,
    loaded: Loaded,
    machine: Machine,
    hold: Hold,
    offset: Lanes,
    tolerance: float,
    newton: Newton,
    active: Mask,
) -> None:
    """Newton's method from the trial, with ψ − ψ̂ at the offset. Its derivatives are sheared."""
    region = newton.region
    size = newton.trial.size
    _place_pivot(hold, offset, newton.trial)
    for p in range(size):
        is_pivot = hold.pivot[p] > 0.0
        region.lowest[p] = where(is_pivot, newton.trial[p], hold.optimum.lowest[p])
        region.highest[p] = where(is_pivot, newton.trial[p], hold.optimum.highest[p])
    start_newton(newton, INF, False)
    while any_lane(active) and not loaded.space.stop[0]:
        _place_pivot(hold, offset, newton.trial)
        deviance, magnitude = evaluate_trial(model, loaded.space, machine, newton)
        add_multiple(-dot(hold.pivot, newton.gradient, size), hold.shares, newton.gradient, size)
        shear_hessian(hold, newton.hessian)
        usual = goal_of(model, loaded.counts, newton, deviance, magnitude)
        goal = Goal(tolerance * minimum(usual.unit, 1.0), usual.rounding, usual.unit, _MOST_STEPS)
        active = advance(newton, deviance, active, goal)


@kernel
def find_trace(
    hold: Hold, hessian: Triangle, nuisances: Vector, lower: Triangle, trace: Vector
) -> Lanes:
    """From a sheared Hessian, the change in λ that keeps it at its best as ψ/Jₖ rises by 1.

    `nuisances` is 1 for the parameters that may move, and `lower` becomes the factor of their
    block. Returns the curvature of the profile deviance.
    """
    column = hold.scratch
    for p in range(trace.size):
        column[p] = times_hessian(hessian, hold.pivot, p)
        trace[p] = -column[p]
        pivot = eliminate(lower, hessian[p], p)
        lower[p, p] = where((nuisances[p] > 0.0) & (pivot > 0.0), 1.0 / sqrt(pivot), 0.0)
    return dot(hold.pivot, column, column.size) - solve_factored(lower, trace)
