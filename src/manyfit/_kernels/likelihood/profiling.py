"""Finds r* for chosen terms: at zero, and at knots that outline the whole profile.

On each side of an estimate the knots are sought near |r*| = 2 and 5 (`knots.py`). The attempts that
come nearest are kept, so none needs to be exact.
Each refit starts on the tangent of the last one's path (Bates and Watts, 1988, chapter 6).

An extreme term, which has no finite estimate or one on the edge of its range, has only one side.
Its knots are sought from the refit at zero.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import Integers, Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.memory import load_cells, load_rows, store_rows, take_ints
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    copy_where,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..batch.problems import Problems, Work, batch_size, locate
from ..inference.modified_root import extreme_root, modified_root, on_lattice
from ..interpreter.program import Machine, new_machine
from ..math.elementary import INF, NAN, log
from ..optimise.driver import ARRIVED, DECREMENT, LEAST, Newton, new_newton
from .adjustment import (
    Pivots,
    Tangent,
    eliminate_at_optimum,
    eliminate_nuisances,
    find_lattices,
    nuisance_adjustment,
    sum_tangents,
)
from .held import Hold, descend_held, find_hold, find_trace, room_to_move, shear_hessian
from .inference import find_jacobian, is_held
from .knots import (
    DISPLACEMENT,
    DISTANCE,
    INNER,
    KNOTS_A_SIDE,
    LEAST_INNER,
    LEAST_OUTER,
    LOG_RATIO,
    MODIFIED_ROOT,
    MODIFIED_SIZE,
    MOST_OUTER,
    OUTER,
    PLAIN_ROOT,
    PLAIN_SIZE,
    POINT_SIZE,
    RATE,
    STATE_SIZE,
    TOWARDS_BOUND,
    GoalBracket,
    is_inner,
    keep_knot,
    must_halve,
    narrowed,
    newton_distance,
)
from .rows import Loaded, Room, load_tile, new_room
from .search import compute_starts, set_start
from .sums import Likelihood, evaluate_trial

NO_REFIT, AT_ZERO, WHOLE_PROFILE, EXTREME = range(4)  # what a term needs
POINTS = 1 + 2 * KNOTS_A_SIDE  # of a term: at zero, below its estimate, and above

# On the deviance, whose last decrement is then subtracted. They leave r* with about five digits at
# zero, and with three at a knot, which is more than the spline between the knots has.
_ZERO_TOLERANCE = 1e-7
_KNOT_TOLERANCE = 1e-4
_MOST_ATTEMPTS = (
    12  # on a side, for a goal that has been overshot; any other gets one for each knot
)
_MOST_FAILURES = 3  # on a side
_LEAST_INNER_HEIGHT = 1.0  # if r* is beyond its range even at this |r|, that lies on the other side
# A step that multiplies the distance by the first, and adds less than the second to |r|, shows that
# the likelihood has levelled off.
LEVEL_STRIDE, LEVEL_RISE = 4.0, 0.25
_BETTER = 1e-3  # a deviance that is lower by this much is at another peak
_FLAT = 1e-3  # an extreme term with a smaller |r| at zero has no bearing on the likelihood


class ProfileRequest(NamedTuple):
    """Each table has a row for each of the fits that are to be profiled."""

    slots: Ints  # every fit's row
    parameters: Table  # θ̂
    needs: Table  # each term's
    zeros: Table  # the offset at which each term is zero
    least_shares: Table  # one column, for `nuisance_adjustment`
    doubts: Table  # one column: 1 where a parameter may be stuck on a bound or a plateau
    jacobians: Table  # J by rows; or no columns, for the model's own
    contrasts: Table  # in place of the model's terms: the weights on those; or no columns
    points: Table  # the result: POINTS for each term, which are NaN if not found


class _Place(NamedTuple):
    """A point on a term's profile."""

    parameters: Vector
    trace: Vector  # the change in the nuisance parameters for each unit of ψ/Jₖ
    state: Vector  # as in `knots.py`


class _Parts(NamedTuple):
    start: Machine
    main: Machine
    tangent: Machine
    steps: Machine
    optimum: Newton
    refit: Newton
    cold_start: Vector
    jacobian: Matrix
    own_jacobian: Matrix  # of the model's terms, if contrasts of them are profiled
    information: Triangle  # the optimum's Hessian, sheared
    fitted_tangents: Matrix  # from `sum_tangents` at the optimum
    pivots: Pivots
    both_points: Vector  # θ̃ and θ̂
    nuisances: Vector  # 1 for a parameter that is free, and not the pivot
    lattices: Vector
    vectors: Matrix  # for a `Hold`, and a fourth for scratch
    origin: _Place  # from which each side is followed
    last: _Place
    point: Vector  # the last
    points: Vector  # of one term


class _Term(NamedTuple):
    """The one that is being profiled."""

    hold: Hold
    extreme: Mask
    least_share: Lanes  # for `nuisance_adjustment`
    lattice: Lanes  # the step of its sufficient statistic, or 0
    in_doubt: Mask


@inlined
def _new_place(arena: Arena, size: int) -> _Place:
    return _Place(new_vector(arena, size), new_vector(arena, size), new_vector(arena, STATE_SIZE))


@inlined
def _new_parts(
    arena: Arena, model: Likelihood, tangent: Tangent, request: ProfileRequest
) -> _Parts:
    terms = request.needs.width
    size = model.parameters.size
    square = size + 1 if tangent.indices else 0
    pivots = Pivots(
        new_triangle(arena, size),
        new_triangle(arena, size),
        new_matrix(arena, square, square),
        new_matrix(arena, square, square),
    )
    return _Parts(
        start=new_machine(arena, model.programs.start),
        main=new_machine(arena, model.programs.main),
        tangent=new_machine(arena, tangent.model.programs.main),
        steps=new_machine(arena, tangent.steps),
        optimum=new_newton(arena, size, True),
        refit=new_newton(arena, size, True),
        cold_start=new_vector(arena, size),
        jacobian=new_matrix(arena, size, terms),
        own_jacobian=new_matrix(arena, size, request.contrasts.width // terms),
        information=new_triangle(arena, size),
        fitted_tangents=new_matrix(arena, square, square),
        pivots=pivots,
        both_points=new_vector(arena, 2 * size),
        nuisances=new_vector(arena, size),
        lattices=new_vector(arena, terms),
        vectors=new_matrix(arena, 4, size),
        origin=_new_place(arena, size),
        last=_new_place(arena, size),
        point=new_vector(arena, POINT_SIZE),
        points=new_vector(arena, POINTS * POINT_SIZE),
    )


@inlined
def _copy_place(chosen: Mask, source: _Place, target: _Place) -> None:
    copy_where(chosen, source.parameters, target.parameters)
    copy_where(chosen, source.trace, target.trace)
    copy_where(chosen, source.state, target.state)


@inlined
def _recall_optimum(model: Likelihood, tangent: Tangent, loaded: Loaded, parts: _Parts) -> None:
    """Evaluate all that is needed at θ̂, which is in the optimum's trial."""
    optimum = parts.optimum
    size = optimum.trial.size
    deviance, _ = evaluate_trial(model, loaded.space, parts.main, optimum)
    optimum.state[LEAST] = deviance
    copy(optimum.trial, optimum.region.point)
    copy(optimum.trial, parts.both_points)
    copy(optimum.trial, part(parts.both_points, size, 2 * size))
    if tangent.indices:
        sum_tangents(tangent, loaded.space, parts.tangent, parts.both_points, parts.fitted_tangents)
    fill(parts.lattices, 0.0)
    if tangent.steps.outputs.size:
        find_lattices(tangent, loaded.space, parts.steps, parts.both_points, parts.lattices)


@inlined
def _find_nuisances(hold: Hold, point: Vector, nuisances: Vector) -> None:
    """Those that are on a bound neither at the optimum nor at this point."""
    optimum = hold.optimum
    for p in range(point.size):
        inside = (point[p] > optimum.lowest[p]) & (point[p] < optimum.highest[p])
        nuisances[p] = where(inside & ~is_held(optimum, p), 1.0 - hold.pivot[p], 0.0)


@inlined
def _start_at_optimum(hold: Hold, parts: _Parts) -> None:
    origin = parts.origin
    copy(cells(parts.optimum.hessian), cells(parts.information))
    shear_hessian(hold, parts.information)
    copy(hold.optimum.point, origin.parameters)
    _find_nuisances(hold, origin.parameters, parts.nuisances)
    factor = parts.pivots.information
    curvature = find_trace(hold, parts.information, parts.nuisances, factor, origin.trace)
    fill(origin.state, 0.0)
    origin.state[RATE] = sqrt(0.5 * curvature) / abs(hold.slope)


@inlined
def _start_on_tangent(hold: Hold, last: _Place, change: Lanes, trial: Vector) -> None:
    """For this change in the term. No parameter reaches a bound, where the likelihood may end."""
    for p in range(trial.size):
        value = last.parameters[p]
        lowest = fma(TOWARDS_BOUND, hold.optimum.lowest[p] - value, value)
        highest = fma(TOWARDS_BOUND, hold.optimum.highest[p] - value, value)
        trial[p] = minimum(maximum(fma(change / hold.slope, last.trace[p], value), lowest), highest)


@inlined
def _find_q(
    tangent: Tangent, loaded: Loaded, term: _Term, offset: Lanes, parts: _Parts
) -> tuple[Lanes, Lanes]:
    """u and log ρ, after a refit. Its trace is left in the scratch vector."""
    hold = term.hold
    pivots = parts.pivots
    region = parts.refit.region
    nuisances = parts.nuisances
    trace = parts.vectors[3]
    _find_nuisances(hold, region.point, nuisances)
    curvature = find_trace(hold, parts.information, nuisances, pivots.information, trace)
    find_trace(hold, region.hessian, nuisances, pivots.held_information, trace)
    precision = sqrt(0.5 * curvature) / abs(hold.slope)  # 1 / stderr
    distance = -offset
    if tangent.indices:
        copy(region.point, parts.both_points)
        sum_tangents(tangent, loaded.space, parts.tangent, parts.both_points, pivots.held_tangents)
        gap = eliminate_nuisances(hold, nuisances, pivots.held_tangents)
        slope = eliminate_at_optimum(hold, nuisances, parts.fitted_tangents, pivots.tangents)
        distance = gap / slope * hold.slope
    u = on_lattice(distance * precision, precision / term.lattice)
    return u, nuisance_adjustment(pivots, nuisances, term.least_share)


@inlined
def _record(
    model: Likelihood,
    tangent: Tangent,
    loaded: Loaded,
    term: _Term,
    offset: Lanes,
    parts: _Parts,
    found: Mask,
) -> None:
    """Where a refit has converged, write its point and make it the last place."""
    refit = parts.refit
    hold = term.hold
    point = parts.point
    side = where(offset > 0.0, 1.0, -1.0)
    rise = refit.state[LEAST] - refit.state[DECREMENT] - parts.optimum.state[LEAST]
    height = sqrt(maximum(rise, 0.0))
    r = -side * height
    u, log_rho = _find_q(tangent, loaded, term, offset, parts)
    if model.draws.size:  # a simulated likelihood has no φ, so r stays as it is
        u = r
        log_rho = splat(0.0)
    mid_p = where(height > _FLAT, extreme_root(r, log_rho), 0.0)
    root = where(term.extreme, mid_p, modified_root(r, u, log_rho))
    point[DISPLACEMENT] = where(found, offset, point[DISPLACEMENT])
    point[PLAIN_ROOT] = where(found, r, point[PLAIN_ROOT])
    point[MODIFIED_ROOT] = where(found, root, point[MODIFIED_ROOT])
    point[LOG_RATIO] = where(found, log(u / r) + log_rho, point[LOG_RATIO])

    state = parts.last.state
    gradient = dot(hold.pivot, refit.region.gradient, hold.pivot.size) / hold.slope
    copy_where(found, refit.region.point, parts.last.parameters)
    copy_where(found, parts.vectors[3], parts.last.trace)
    state[DISTANCE] = where(found, abs(offset), state[DISTANCE])
    state[PLAIN_SIZE] = where(found, height, state[PLAIN_SIZE])
    state[RATE] = where(found, side * gradient / (2.0 * height), state[RATE])
    is_lost = (u * r < 0.0) & ~term.extreme  # q has changed its sign, so r is the better guide
    level = where(is_lost, height, -side * root)
    state[MODIFIED_SIZE] = where(found, level, state[MODIFIED_SIZE])


@kernel
def _refit(
    model: Likelihood,
    tangent: Tangent,
    loaded: Loaded,
    term: _Term,
    offset: Lanes,
    parts: _Parts,
    active: Mask,
    tolerance: float,
) -> Mask:
    """Find the point at this offset, from the last place or failing that from the model's start.

    A fit in doubt takes the better of the two. Returns where it was found.
    """
    last = parts.last
    refit = parts.refit
    change = offset - where(offset > 0.0, 1.0, -1.0) * last.state[DISTANCE]
    _start_on_tangent(term.hold, last, change, refit.trial)
    copy_where(term.extreme & (last.state[DISTANCE] == 0.0), parts.cold_start, refit.trial)
    pending = active
    least = splat(INF)
    for _ in range(2):
        if not any_lane(pending):
            break
        descend_held(model, loaded, parts.main, term.hold, offset, tolerance, refit, pending)
        found = pending & (refit.state[ARRIVED] > 0.0) & (refit.state[LEAST] < least - _BETTER)
        if any_lane(found):
            _record(model, tangent, loaded, term, offset, parts, found)
        least = where(found, refit.state[LEAST], least)
        pending &= ~found | term.in_doubt
        copy(parts.cold_start, refit.trial)
    return least < INF


@inlined
def _follow_side(
    model: Likelihood,
    tangent: Tangent,
    loaded: Loaded,
    term: _Term,
    side: float,
    parts: _Parts,
    active: Mask,
) -> None:
    """The knots below the estimate (side −1) or above it (1)."""
    last = parts.last.state
    room = room_to_move(term.hold, splat(side))
    first = 1 + (KNOTS_A_SIDE if side > 0.0 else 0)
    knots = part(parts.points, first * POINT_SIZE, (first + KNOTS_A_SIDE) * POINT_SIZE)
    lacks_inner = active
    lacks_outer = active
    inner = outer = GoalBracket(splat(0.0), splat(INF))
    failures = splat(0.0)
    has_halved = failures > 0.0
    _copy_place(active, parts.origin, parts.last)
    for attempt in range(_MOST_ATTEMPTS):
        bracket = GoalBracket(
            where(lacks_inner, inner.low, outer.low), where(lacks_inner, inner.high, outer.high)
        )
        pending = (lacks_inner | lacks_outer) & (failures < _MOST_FAILURES)
        if attempt >= KNOTS_A_SIDE:
            pending &= (bracket.high < INF) | has_halved
        if not any_lane(pending):
            break
        distance = newton_distance(last, where(lacks_inner, INNER, OUTER), room)
        halves = pending & must_halve(bracket, last, distance)
        distance = where(halves, 0.5 * (bracket.low + bracket.high), distance)
        has_halved |= halves
        is_stride = ~halves & (distance > LEVEL_STRIDE * last[DISTANCE])
        earlier_height = last[PLAIN_SIZE]
        _copy_place(halves & (last[DISTANCE] >= bracket.high), parts.origin, parts.last)
        offset = side * distance
        found = _refit(model, tangent, loaded, term, offset, parts, pending, _KNOT_TOLERANCE)
        keep_knot(parts.point, found, knots)

        level = last[MODIFIED_SIZE]
        is_level = found & is_stride & (last[PLAIN_SIZE] < earlier_height + LEVEL_RISE)
        is_passed = found & (last[PLAIN_SIZE] < _LEAST_INNER_HEIGHT) & (level > LEAST_INNER)
        lacks_inner &= ~is_level & ~is_passed
        lacks_outer &= ~is_level
        lacks_inner &= ~(found & is_inner(last, parts.origin.state, has_halved))
        lacks_outer &= ~(found & (level > LEAST_OUTER) & (level < MOST_OUTER))
        # A refit that fails shows a bound that the model does not state.
        failed = pending & ~found
        failures += where(failed, 1.0, 0.0)
        inner = narrowed(
            inner, distance, found & (level < INNER), failed | (found & (level > INNER))
        )
        outer = narrowed(
            outer, distance, found & (level < OUTER), failed | (found & (level > OUTER))
        )


@inlined
def _profile_term(
    model: Likelihood,
    tangent: Tangent,
    loaded: Loaded,
    term: _Term,
    need: Lanes,
    zero: Lanes,
    parts: _Parts,
) -> None:
    wanted = need != NO_REFIT
    _start_at_optimum(term.hold, parts)
    _copy_place(wanted, parts.origin, parts.last)
    reachable = wanted & (abs(zero) <= room_to_move(term.hold, zero))
    found = _refit(model, tangent, loaded, term, zero, parts, reachable, _ZERO_TOLERANCE)
    copy_where(found, parts.point, part(parts.points, 0, POINT_SIZE))
    one_sided = found & term.extreme & (parts.last.state[PLAIN_SIZE] > _FLAT)
    _copy_place(one_sided, parts.last, parts.origin)
    for side in range(-1, 2, 2):
        active = (need == WHOLE_PROFILE) | (one_sided & (float(side) * zero > 0.0))
        _follow_side(model, tangent, loaded, term, float(side), parts, active)


@inlined
def _load_jacobian(
    model: Likelihood, room: Room, request: ProfileRequest, slots: Integers, parts: _Parts
) -> None:
    jacobian = parts.jacobian
    own = parts.own_jacobian
    find_jacobian(model, room.bases.triangle, own if own.width else jacobian)
    for p in range(request.jacobians.width // jacobian.width):
        load_rows(request.jacobians, slots, p * jacobian.width, jacobian[p])
    if own.width:
        for p in range(jacobian.size):
            fill(jacobian[p], 0.0)
            for j in range(jacobian.width):
                for k in range(own.width):
                    weight = load_cells(request.contrasts, slots, j * own.width + k)
                    jacobian[p, j] = fma(weight, own[p, k], jacobian[p, j])


@entry
def profile_likelihoods(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    model: Likelihood,
    tangent: Tangent,
    given: Table,
    request: ProfileRequest,
) -> int:
    """Of fits that `fit_likelihoods` has maximised, with the same model and `given`."""
    terms = request.needs.width
    room = new_room(arena, problems, model, capacity)
    parts = _new_parts(arena, model, tangent, request)
    if overdrawn(arena):
        return ARENA_TOO_SMALL

    optimum = parts.optimum
    vectors = parts.vectors
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, room.tile.places)
        slots = take_ints(request.slots, batch.fits)
        loaded = load_tile(problems, batch, model, room)
        compute_starts(model, loaded.space, parts.start, given, batch.fits, optimum.trial)
        set_start(model, parts.start, 0, room.bases.triangle, vectors[3], optimum)
        copy(optimum.trial, parts.cold_start)
        load_rows(request.parameters, slots, 0, optimum.trial)
        _recall_optimum(model, tangent, loaded, parts)
        _load_jacobian(model, room, request, slots, parts)
        least_share = load_cells(request.least_shares, slots, 0)
        in_doubt = load_cells(request.doubts, slots, 0) > 0.0
        for j in range(terms):
            need = load_cells(request.needs, slots, j)
            fill(parts.points, NAN)
            if any_lane(need != NO_REFIT):
                hold = find_hold(
                    optimum.region, parts.jacobian, j, vectors[0], vectors[1], vectors[2]
                )
                term = _Term(hold, need == EXTREME, least_share, parts.lattices[j], in_doubt)
                zero = load_cells(request.zeros, slots, j)
                _profile_term(model, tangent, loaded, term, need, zero, parts)
            store_rows(request.points, slots, j * parts.points.size, parts.points)
    return 0
