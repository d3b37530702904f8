"""r* from refits with a term held, for the terms whose expansion cannot be trusted.

The term is held at zero, and then wherever r is near each knot's. Newton's method on r finds those
places, since the score gives its slope. Any place will do that is roughly right.

Where some rows are separated, each response on a bound is moved inside it by a trace. Then every
refit has a finite optimum, with a deviance within about 1e-6 of its limit. Where all are, the least
deviance is zero, and a refit that is still separated goes on until it is near that.

Under Firth's method the root is
that of the penalised likelihood (Heinze and Schemper 2002), with no correction.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    is_number,
    lane_max,
    maximum,
    minimum,
    no_lanes,
    splat,
    sqrt,
    where,
)
from ..._jit.memory import load_cells, load_rows, store_cells, take_floats, take_int32s
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    copy_where,
    dot,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Batch, Problems, Work, batch_size, locate
from ..._kernels.batch.results import LEVEL, SEPARATED, Results
from ..._kernels.inference.model import Model, new_plain_model, recover_lower, whiten_term
from ..._kernels.inference.modified_root import extreme_root, modified_root
from ..._kernels.linalg.triangular import multiply_lower, multiply_upper
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.math.families import (
    BINOMIAL,
    CLOGLOG,
    NEGATIVE_BINOMIAL,
    Family,
    is_exponential,
    rough_link,
)
from ..._kernels.refit.fixed_term import FixedTerm, no_fixed_term
from ..._kernels.refit.knot_search import Bracket, narrowed, next_distance
from ..._kernels.refit.leverage import squared_length
from ..._kernels.refit.newton import ETA, SCORE, Descent, Method, descend
from ..._kernels.refit.resident import (
    EXTRA,
    RESPONSE,
    STATE,
    WEIGHT,
    Resident,
    Solver,
    basis_times,
    combine,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    project,
)
from ..._kernels.refit.separation import safe_share
from .corrections import (
    ROWS_END,
    AtEstimate,
    Corrections,
    corrections_at,
    factor_at_estimate,
    measure_term,
    new_corrections,
    set_floors,
)
from .edges import needs_barrier, raise_zeros
from .knots import (
    INNER_ROOT,
    KNOTS,
    OUTER_ROOT,
    REFIT_AT_ZERO,
    REFIT_INFINITE,
    REFIT_KNOTS,
    Roots,
    knot_column,
    t_stretch,
)
from .start import given_dispersion, inside_bounds, prepare_response, survey_response

_TOLERANCE = 1e-8  # on Newton's decrement, which is the error in r²
_KNOT_TOLERANCE = 1e-3  # the same, where a spline's own error is greater
_TRACE = 1e-8  # of a count, which each row takes in proportion to its leverage
_LEAST_TRACE = 1e-14  # less would be lost from a share of 1
_BARRIER = 1e-4  # of the mean response: the count that stands for a zero, as in `edges.py`
_FLAT = 1e-3  # an r² that the traces and the tolerance could make of nothing
_TOWARDS_ZERO = 0.8  # the share of the way to η = 0 that one move may go, under a power link
_MOST_MOVES = 12  # to reach one place
# A knot's r may miss by these shares. The inner ones set the usual limits.
_INNER_MISS = 0.05
_OUTER_MISS = 0.3
_LEVEL = 0.01  # r has levelled off if a whole move outwards adds less than this share
_SMALL_ROOT = 0.1  # under it, the slope of r is taken from the information
_NEAREST_ROOT = 0.7  # of the knot that an infinite term has in place of those on its open side
# Under cloglog ϑ′ grows as exp(η), so one row that is sure to be a case can make ρ as large as it
# likes. So can a large dispersion's flat likelihood. It may add no more to r than skewness may.
_MOST_GAIN = 0.5
_EXTREME_LOSS = 0.5  # about what `extreme_root` takes from r


class Fitted(NamedTuple):
    """The fits to be tested."""

    least_squares: Results  # whose basis keeps the directions that a separation loses
    results: Results
    df: Floats
    complete: Floats  # 1 where every row is separated


class _Scratch(NamedTuple):
    rows: Resident
    solver: Solver
    model: Model
    coef: Vector
    step: Vector
    proposal: Vector
    fixed: FixedTerm
    columns: Triangle  # each regressor in the basis, and then the coefficients that were given
    flat: Vector  # coefficients that give every row about the mean response
    best: Vector  # those at the estimate
    inverse: Triangle  # the solver's there
    start: Vector  # the coefficients and the path from which the knots are sought
    start_path: Vector
    corrections: Corrections


class _Profile(NamedTuple):
    """One term of a tile. Its places are along the unit axis of the state's fixed term."""

    method: Method
    state: Descent
    dispersion: Lanes
    least_loss: Lanes
    estimate: Lanes  # its place
    infinite: Mask
    flat: Vector


class _Point(NamedTuple):
    place: Lanes
    root: Lanes  # r, or NaN if the fit failed
    slope: Lanes  # of −r


@inlined
def _allocate(arena: Arena, problems: Problems, work: Work, capacity: int) -> _Scratch:
    terms = problems.regressors + 1
    return _Scratch(
        new_resident(arena, terms, ROWS_END - STATE, capacity, work.spread),
        new_solver(arena, problems),
        new_plain_model(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
        FixedTerm(new_vector(arena, terms), new_vector(arena, terms)),
        new_triangle(arena, terms + 1),
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_triangle(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_corrections(arena, terms),
    )


@inlined
def _prepare_rows(family: Family, rows: Resident, traced: Mask, scale: Lanes, flat: Vector) -> None:
    """Add the traces, find the flat coefficients, and take in the scale."""
    data = rows.data
    for i in range(data.width):
        y = data[RESPONSE, i]
        trace = where(traced, maximum(_TRACE * squared_length(rows, i), _LEAST_TRACE), 0.0)
        y = where(y == 0.0, trace, y)
        data[RESPONSE, i] = where((y == 1.0) & (family.family == BINOMIAL), 1.0 - trace, y)
    prepare_response(family, rows)
    mean = survey_response(family, rows, 0.0).mean
    if needs_barrier(family):
        raise_zeros(rows, _BARRIER * mean)
    level = rough_link(family.link, inside_bounds(family, mean))
    for i in range(data.width):
        data[SCORE, i] = data[WEIGHT, i] * (level - data[EXTRA, i])
        data[WEIGHT, i] /= scale * scale
    project(rows, data[SCORE], flat)


@inlined
def _load(
    problems: Problems,
    batch: Batch,
    method: Method,
    fitted: Fitted,
    scale: Lanes,
    scratch: _Scratch,
) -> tuple[Descent, Mask, Mask]:
    """With every term free. The masks say where only some rows are separated, and where all."""
    model = scratch.model
    coef = scratch.coef
    terms = coef.size
    fits = batch.fits
    live = is_number(scale)
    open_fits(fitted.least_squares, fits, model, scratch.solver.solution)
    rows = load_resident(problems, batch, model, ~live, scratch.solver, scratch.rows)
    complete = take_floats(fitted.complete, fits) != 0.0
    traced = ((take_int32s(fitted.results.flags, fits) & SEPARATED) != 0) & ~complete
    set_floors(rows, model)
    _prepare_rows(method.family, rows, traced, scale, scratch.flat)
    load_rows(fitted.results.coef, fits, 0, part(model.coef, int(not problems.intercept), terms))
    for j in range(terms):
        model.coef[j] = where(is_number(model.coef[j]), model.coef[j], 0.0)
    recover_lower(model, load_cells(fitted.results.summary, fits, LEVEL), scratch.columns)
    for j in range(terms):
        coef[j] = where(traced, scratch.flat[j], scratch.columns[terms, j])
    free = no_fixed_term(coef)
    state = Descent(
        rows,
        model,
        scratch.solver,
        coef,
        scratch.step,
        scratch.proposal,
        free,
        live,
        splat(_TOLERANCE),
    )
    combine(rows, coef, rows.data[EXTRA], rows.data[ETA])
    return state, traced, complete


@inlined
def _holding(state: Descent, fixed: FixedTerm, tolerance: Lanes) -> Descent:
    rows, model, solver, coef, step, proposal, _, live, _ = state
    return Descent(rows, model, solver, coef, step, proposal, fixed, live, tolerance)


@inlined
def _allowed_share(family: Family, state: Descent, move: Vector) -> Lanes:
    rows = state.rows
    data = rows.data
    combine(rows, state.coef, data[EXTRA], data[ETA])
    if is_exponential(family.link):
        return safe_share(family.family, rows, data[ETA], move, data[SCORE])
    basis_times(rows, move, data[SCORE])
    most = splat(_TOWARDS_ZERO)
    for i in range(data.width):
        most = maximum(most, where(data[WEIGHT, i] != 0.0, -data[SCORE, i] / data[ETA, i], 0.0))
    return _TOWARDS_ZERO / (lane_max(most) if rows.spread else most)


@inlined
def _start_flat(profile: _Profile, chosen: Mask, place: Lanes) -> None:
    """As near to the flat coefficients as the fixed term's place allows."""
    coef = profile.state.coef
    axis = profile.state.fixed.axis
    gap = place - dot(axis, profile.flat, axis.size)
    for j in range(axis.size):
        coef[j] = where(chosen, fma(gap, axis[j], profile.flat[j]), coef[j])


@kernel
def _move(
    problems: Problems, profile: _Profile, active: Mask, last: _Point, place: Lanes
) -> _Point:
    """Go along the path to this place, or as far towards it as is safe, and refit there."""
    state = profile.state
    axis, path = state.fixed
    terms = axis.size
    move = state.proposal
    distance = (place - last.place) / dot(axis, path, terms)
    for j in range(terms):
        move[j] = where(active & (place != last.place), distance * path[j], 0.0)
    share = _allowed_share(profile.method.family, state, move)
    add_multiple(share, move, state.coef, terms)
    place = where(share < 1.0, fma(share, place - last.place, last.place), place)
    end = descend(problems, profile.method, state, active, INF, profile.dispersion)
    loss = where(end.flags == 0, end.loss, NAN)
    lost = active & (end.flags != 0)  # the path may lead to where the means are clipped
    if any_lane(lost) and is_exponential(profile.method.family.link):
        _start_flat(profile, lost, place)
        end = descend(problems, profile.method, state, lost, INF, profile.dispersion)
        loss = where(lost & (end.flags == 0), end.loss, loss)

    size = sqrt(maximum(loss - profile.least_loss, 0.0))
    root = where(place > profile.estimate, -size, size)
    error = dot(axis, path, terms)
    project(state.rows, state.rows.data[SCORE], move)
    score = dot(move, path, terms) / error
    slope = where((size > _SMALL_ROOT) | profile.infinite, score / root, 1.0 / error)
    return _Point(
        where(active, place, last.place),
        where(active, root, last.root),
        where(active, slope, last.slope),
    )


@inlined
def _go_to_zero(problems: Problems, profile: _Profile, active: Mask, point: _Point) -> _Point:
    """Under a power link, zero may lie outside the model. Then its root is NaN."""
    for _ in range(_MOST_MOVES):
        point = _move(problems, profile, active, point, 0.0)
        active &= (point.place != 0.0) & is_number(point.root)
        if not any_lane(active):
            break
    return _Point(point.place, where(point.place == 0.0, point.root, NAN), point.slope)


@inlined
def _go_to_root(
    problems: Problems, profile: _Profile, active: Mask, point: _Point, wanted: Lanes, miss: float
) -> tuple[_Point, Mask]:
    """To about where r is as wanted. The mask says where it levels off before that."""
    power = profile.method.family.power
    bounded = power == 0.0 or power > 2.0  # a mean of 0, or of infinity, has a finite deviance
    side = where(wanted > 0.0, -1.0, 1.0)
    bracket = Bracket(splat(0.0), splat(INF))
    levelled = no_lanes()
    for _ in range(_MOST_MOVES):
        if not any_lane(active):
            break
        distance = side * (point.place - profile.estimate)
        share = point.root / wanted
        bracket = narrowed(bracket, distance, share)
        distance = next_distance(bracket, distance, share, wanted / point.slope, profile.infinite)
        point = _move(problems, profile, active, point, fma(side, distance, profile.estimate))
        reached = point.root / wanted
        stalled = (bracket.outer == INF) & (reached < (1.0 + _LEVEL) * share) & bounded
        active &= abs(reached - 1.0) > miss
        levelled |= active & stalled
        active &= ~stalled
    return point, levelled


@kernel
def _corrected(
    profile: _Profile, point: _Point, estimate: AtEstimate, work: Corrections
) -> tuple[Lanes, Lanes]:
    """The root to report at the point that the state is at, and log ρ."""
    method = profile.method
    if method.firth:
        return point.root, splat(0.0)
    distance = profile.estimate - point.place
    u, log_rho = corrections_at(
        method.family, profile.state, profile.dispersion, estimate, distance, work
    )
    if method.family.link == CLOGLOG or method.family.family == NEGATIVE_BINOMIAL:
        log_rho = minimum(log_rho, _MOST_GAIN * abs(point.root))
    root = modified_root(point.root, u, log_rho)
    if any_lane(profile.infinite):
        root = where(profile.infinite, extreme_root(point.root, log_rho), root)
    return where(is_number(point.root), root, NAN), log_rho


@inlined
def _back_to_estimate(profile: _Profile, scratch: _Scratch) -> _Point:
    axis, path = scratch.fixed
    copy(scratch.best, scratch.coef)
    error = sqrt(multiply_lower(scratch.inverse, axis, path))
    rescale(1.0 / error, path)
    multiply_upper(scratch.inverse, path, path)
    return _Point(profile.estimate, splat(0.0), 1.0 / error)


class _Term(NamedTuple):
    """Where a term's results go, and what they need."""

    fits: Integers
    column: int
    needs: Lanes
    unit: Lanes  # its value at one along its axis
    stretch: Lanes  # of t's quantiles over the normal's
    estimate: AtEstimate


@inlined
def _store_where(chosen: Mask, table: Table, fits: Integers, column: int, values: Lanes) -> None:
    store_cells(table, fits, column, where(chosen, values, load_cells(table, fits, column)))


@inlined
def _test_zero(
    problems: Problems, profile: _Profile, term: _Term, scratch: _Scratch, roots: Roots
) -> tuple[_Point, Lanes]:
    """Returns the point, and log ρ there. An infinite estimate is no start, but `flat` is."""
    infinite = profile.infinite
    active = term.needs >= REFIT_AT_ZERO
    place, root, slope = _back_to_estimate(profile, scratch)
    _start_flat(profile, infinite, splat(0.0))
    point = _go_to_zero(problems, profile, active, _Point(where(infinite, 0.0, place), root, slope))
    root, log_rho = _corrected(profile, point, term.estimate, scratch.corrections)
    root = where(infinite & (point.root * point.root < _FLAT), 0.0, root)
    replaces = active & (is_number(root) | (term.needs >= REFIT_KNOTS))
    of_deviance = point.root * take_floats(roots.scale, term.fits)
    _store_where(replaces, roots.at_zero, term.fits, term.column, root)
    _store_where(replaces, roots.of_deviance, term.fits, term.column, of_deviance)
    return point, log_rho


@inlined
def _find_knots(
    problems: Problems,
    profile: _Profile,
    term: _Term,
    zero: _Point,
    log_rho: Lanes,
    scratch: _Scratch,
    roots: Roots,
) -> None:
    """From the estimate, or for an infinite term from zero, where the state is."""
    infinite = profile.infinite
    path = scratch.fixed.path
    wanted = term.needs >= REFIT_KNOTS
    flat = infinite & (zero.root * zero.root < _FLAT)  # the others separate the rows without it
    copy(scratch.coef, scratch.start)
    copy(path, scratch.start_path)
    point = zero
    for k in range(KNOTS):
        side = 1.0 if k < 2 else -1.0
        is_outer = k & 1 == 1
        if not is_outer:
            place, root, slope = _back_to_estimate(profile, scratch)
            copy_where(infinite, scratch.start, scratch.coef)
            copy_where(infinite, scratch.start_path, path)
            point = _Point(
                where(infinite, zero.place, place),
                where(infinite, zero.root, root),
                where(infinite, zero.slope, slope),
            )
        is_open = flat | (infinite & (side * zero.root < 0.0))
        size = where(is_open, _NEAREST_ROOT, OUTER_ROOT if is_outer else INNER_ROOT) * term.stretch
        before = size + _EXTREME_LOSS
        size = where(infinite, sqrt(before * before - 2.0 * minimum(log_rho, 0.0)), size)
        endless = flat | (is_open & is_outer)
        active = wanted & ~endless & is_number(point.root)
        target = where(is_open, -side, side) * size
        miss = _OUTER_MISS if is_outer else _INNER_MISS
        point, levelled = _go_to_root(problems, profile, active, point, target, miss)
        root = _corrected(profile, point, term.estimate, scratch.corrections)[0]
        beyond = endless | (levelled & is_exponential(profile.method.family.link))
        value = where(beyond, -side * INF, point.place * term.unit)
        root = where(endless, 0.0, root)
        column = knot_column(roots, term.column, k)
        _store_where(wanted, roots.knots, term.fits, column, value)
        _store_where(wanted, roots.knots, term.fits, column + 1, root)


@entry
def refit_roots(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Method,
    fitted: Fitted,
    roots: Roots,
) -> int:
    """Overwrite what each term's `needs` ask for. The method's dispersions are the fits' own."""
    scratch = _allocate(arena, problems, work, capacity)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    family = method.family
    model = scratch.model
    fixed = scratch.fixed
    terms = scratch.coef.size
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, scratch.solver.tile.places)
        fits = batch.fits
        dispersion = given_dispersion(method, fits)
        stretch = t_stretch(take_floats(fitted.df, fits), INNER_ROOT)
        free, traced, complete = _load(
            problems, batch, method, fitted, take_floats(roots.scale, fits), scratch
        )
        end = descend(problems, method, free, free.live & ~complete, INF, dispersion)
        least_loss = where(complete, 0.0, where(end.flags == 0, end.loss, NAN))
        copy(scratch.coef, scratch.best)
        copy(cells(scratch.solver.inverse), cells(scratch.inverse))
        factor_at_estimate(family, free, dispersion, scratch.corrections)
        tight = _holding(free, fixed, splat(_TOLERANCE))
        loose = _holding(free, fixed, where(traced | complete, _TOLERANCE, _KNOT_TOLERANCE))
        for column in range(roots.first, roots.at_zero.width):
            needs = load_cells(roots.needs, fits, column)
            if problems.stop[0] or not any_lane(needs >= REFIT_AT_ZERO):
                continue
            j = column + terms - roots.at_zero.width
            unit = whiten_term(model.inverse, model.origin, j, fixed.axis)
            length = sqrt(dot(fixed.axis, fixed.axis, terms))
            rescale(1.0 / length, fixed.axis)
            unit *= length
            estimate = measure_term(family, tight, scratch.columns[j], unit, scratch.corrections)
            term = _Term(fits, column, needs, unit, stretch, estimate)
            place = dot(fixed.axis, scratch.best, terms)
            infinite = needs == REFIT_INFINITE
            profile = _Profile(method, tight, dispersion, least_loss, place, infinite, scratch.flat)
            zero, log_rho = _test_zero(problems, profile, term, scratch, roots)
            if any_lane(needs >= REFIT_KNOTS):
                profile = _Profile(
                    method, loose, dispersion, least_loss, place, infinite, scratch.flat
                )
                _find_knots(problems, profile, term, zero, log_rho, scratch, roots)
    return 0
