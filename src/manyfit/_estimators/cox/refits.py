"""r* from refits with a term held, for the terms whose expansion cannot be trusted.

The term is held at zero, and then wherever r is near each knot's. Newton's method on r finds those
places, since the score gives its slope. An infinite term's search starts from zero. Its interval is
open on one side, and on both if the other terms order the events as well without it.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, is_number, maximum, splat, sqrt, where
from ..._jit.views import Arena, Vector, add_multiple, copy, dot, new_vector
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.refit.fixed_term import FixedTerm
from ..._kernels.refit.knot_search import Bracket, narrowed, next_distance
from .corrections import Estimate, Term, corrected_root, keep_estimate, measure_term
from .expansion import Workspace
from .identification import Basis, term_axis
from .knots import KNOTS, REFIT_AT_ZERO, REFIT_KNOTS, Roots, knot_column, root_of_knot, store_where
from .partial import State, descend, evaluate, safe_share

_TOLERANCE = 1e-8  # on Newton's decrement, which is the error in r²
_KNOT_TOLERANCE = 1e-3  # the same, where a spline's own error is greater
_FLAT = 1e-4  # an r² that is only what two monotone likelihoods had left to gain
_MOST_STEPS = 100  # of one refit
_MOST_MOVES = 30  # to reach one place
# A knot's r may miss by these shares. The inner ones set the usual limits.
_INNER_MISS = 0.05
_OUTER_MISS = 0.3
_SMALL_ROOT = 0.1  # under it, the slope of r is taken from the information
_NEAREST_ROOT = 0.7  # of the knot that an infinite term has in place of those on its open side
_EXTREME_LOSS = 0.5  # about what `extreme_root` takes from r


class Starts(NamedTuple):
    best: Vector  # the coefficients at the estimate
    coef: Vector  # those from which a term's knots are sought, and the path there
    path: Vector
    current_path: Vector


class _Profile(NamedTuple):
    state: State
    fixed: FixedTerm
    term: Term
    least: Lanes  # the deviance at the estimate


class _Point(NamedTuple):
    place: Lanes
    root: Lanes  # r, or NaN if the fit failed
    slope: Lanes  # of −r
    largest: Lanes  # |η|


@inlined
def new_starts(arena: Arena, terms: int) -> Starts:
    return Starts(
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
    )


@inlined
def _either(chosen: Mask, point: _Point, other: _Point) -> _Point:
    return _Point(
        where(chosen, point.place, other.place),
        where(chosen, point.root, other.root),
        where(chosen, point.slope, other.slope),
        where(chosen, point.largest, other.largest),
    )


@kernel
def _move(profile: _Profile, active: Mask, last: _Point, place: Lanes, tolerance: float) -> _Point:
    """Go along the path to this place, or as far towards it as is safe, and refit there."""
    state = profile.state
    axis, path = profile.fixed
    move = state.proposal
    distance = (place - last.place) / dot(axis, path, axis.size)
    for j in range(move.size):
        move[j] = where(active & (place != last.place), distance * path[j], 0.0)
    share = where(active, safe_share(state, move, last.largest), 0.0)
    add_multiple(share, move, state.coef, move.size)
    place = where(share < 1.0, fma(share, place - last.place, last.place), place)
    end = descend(state, profile.fixed, active, tolerance, _MOST_STEPS, evaluate(state))

    size = where(end.failed, NAN, sqrt(maximum(end.deviance - profile.least, 0.0)))
    root = where(place > profile.term.place, -size, size)
    error = dot(axis, path, axis.size)
    slope = where((size > _SMALL_ROOT) | profile.term.infinite, end.score / root, 1.0) / error
    return _either(active, _Point(place, root, slope, end.largest), last)


@inlined
def _go_to_zero(profile: _Profile, active: Mask, point: _Point) -> _Point:
    for _ in range(_MOST_MOVES):
        point = _move(profile, active, point, 0.0, _TOLERANCE)
        active &= (point.place != 0.0) & is_number(point.root)
        if not any_lane(active):
            break
    root = where(point.place == 0.0, point.root, NAN)
    return _Point(point.place, root, point.slope, point.largest)


@inlined
def _go_to_root(
    profile: _Profile, active: Mask, point: _Point, wanted: Lanes, miss: float
) -> _Point:
    """To about where r is as wanted."""
    term = profile.term
    side = where(wanted > 0.0, -1.0, 1.0)
    bracket = Bracket(where(term.infinite, -INF, 0.0), splat(INF))
    for _ in range(_MOST_MOVES):
        if not any_lane(active):
            break
        distance = side * (point.place - term.place)
        share = point.root / wanted
        bracket = narrowed(bracket, distance, share)
        distance = next_distance(bracket, distance, share, wanted / point.slope, term.infinite)
        point = _move(profile, active, point, fma(side, distance, term.place), _KNOT_TOLERANCE)
        active &= abs(point.root / wanted - 1.0) > miss
    return point


@inlined
def _restart(profile: _Profile, starts: Starts) -> None:
    copy(starts.coef, profile.state.coef)
    copy(starts.path, profile.fixed.path)


@inlined
def _find_knots(
    profile: _Profile,
    estimate: Estimate,
    wanted: Mask,
    start: _Point,
    log_rho: Lanes,
    unit: Lanes,
    starts: Starts,
    work: Workspace,
    roots: Roots,
) -> None:
    term = profile.term
    fits = estimate.tested.fits
    flat = term.infinite & (start.root * start.root < _FLAT)
    point = start
    for k in range(KNOTS):
        side = 1.0 if k < 2 else -1.0
        is_outer = k & 1 == 1
        if not is_outer:
            _restart(profile, starts)
            point = start
        is_open = flat | (term.infinite & (side * start.root < 0.0))
        size = where(is_open, _NEAREST_ROOT, abs(root_of_knot(k)))
        before = size + _EXTREME_LOSS
        size = where(term.infinite, sqrt(before * before - 2.0 * log_rho), size)
        endless = flat | (is_open & is_outer)
        active = wanted & ~endless & is_number(point.root)
        target = where(is_open, -side, side) * size
        point = _go_to_root(
            profile, active, point, target, _OUTER_MISS if is_outer else _INNER_MISS
        )
        root = corrected_root(profile.state, estimate, term, point.place, point.root, work)[0]
        column = knot_column(roots, term.number, k)
        store_where(
            wanted, roots.knots, fits, column, where(endless, -side * INF, point.place * unit)
        )
        store_where(wanted, roots.knots, fits, column + 1, where(endless, 0.0, root))


@kernel
def refit_roots(
    state: State,
    basis: Basis,
    estimate: Estimate,
    needs: Vector,
    starts: Starts,
    work: Workspace,
    roots: Roots,
) -> None:
    """Overwrite what each term needs. The state is left anywhere."""
    fits = estimate.tested.fits
    fixed = FixedTerm(work.axis, starts.current_path)
    copy(state.coef, starts.best)
    for number in range(roots.first, needs.size):
        active = needs[number] >= REFIT_AT_ZERO
        if state.stop[0] or not any_lane(active):
            continue
        copy(starts.best, state.coef)
        least, _, largest = evaluate(state)
        keep_estimate(state, work)
        unit, infinite = term_axis(state, basis, number, work.axis)
        term = measure_term(state, estimate, number, infinite, work)
        profile = _Profile(state, fixed, term, least)
        copy(work.axis, fixed.path)
        for j in range(needs.size):
            state.coef[j] = where(infinite, 0.0, starts.best[j])
        at_estimate = _Point(where(infinite, 0.0, term.place), splat(0.0), splat(1.0), largest)

        zero = _go_to_zero(profile, active, at_estimate)
        root, log_rho = corrected_root(state, estimate, term, 0.0, zero.root, work)
        root = where(infinite & (zero.root * zero.root < _FLAT), 0.0, root)
        store_where(active, roots.at_zero, fits, number, root)
        store_where(active, roots.plain, fits, number, zero.root)

        wanted = needs[number] >= REFIT_KNOTS
        if any_lane(wanted):
            for j in range(needs.size):
                starts.coef[j] = where(infinite, state.coef[j], starts.best[j])
                starts.path[j] = where(infinite, fixed.path[j], work.axis[j])
            start = _either(infinite, zero, at_estimate)
            _find_knots(profile, estimate, wanted, start, log_rho, unit, starts, work, roots)
