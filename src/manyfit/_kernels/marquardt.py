"""Levenberg–Marquardt with bounds, on QR of the Jacobian."""

from typing import NamedTuple

from .curve_model import (
    PLACE,
    RESPONSE,
    ROOT,
    Curve,
    Points,
    differentiate,
    evaluate,
    load_points,
    new_points,
)
from .elementary import INF, NAN, log
from .jit import entry, inlined, kernel
from .lanes import (
    WIDTH,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    greatest,
    maximum,
    minimum,
    splat,
    sqrt,
    to_float,
    where,
)
from .memory import load_rows, take_ints
from .model import new_plain_model
from .problems import Problems, Work, locate
from .qr import absorb, absorb_triangle, column_norm
from .resident import close_fits, from_origin
from .results import (
    CENTRED,
    EXPLAINED,
    INVALID_DATA,
    LOG_WEIGHTS,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL,
    TOO_FEW_ROWS,
    Results,
    Solution,
    new_solution,
)
from .triangular import invert_row, solve_upper
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    as_floats,
    cells,
    columns_of,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    submatrix,
)

STATISTICS = ("error_scale", "r2", "iterations", "response_norm")
# Bates and Watts' relative offset: the share of the residual's length that a full step would
# remove.
_OFFSET, _STALLED_OFFSET = 1e-9, 1e-5
_CENTRAL_OFFSET = 1e-3  # from here on, differences are central
_NOISE = 4 * 2.0**-52  # of the response's length
_MOST_CONDITION = 1e9  # beyond it a differenced Jacobian cannot be told from a singular one
_FIRST_DAMPING, _MOST_DAMPING = 1e-3, 1e30


class _State(NamedTuple):
    parameters: Vector
    candidate: Vector
    step: Vector
    scales: Vector  # the largest length that each column of the Jacobian has had
    sizes: Vector  # of the parameters, for differences
    typical: Vector
    fitted: Matrix  # at the parameters, and at the candidate
    columns: Matrix  # the Jacobian and the residuals
    lower: Triangle  # of those columns
    fresh: Triangle
    damped: Triangle


@inlined
def _new_state(arena: Arena, count: int, capacity: int) -> _State:
    v = new_matrix(arena, 6, count)
    fitted = new_matrix(arena, 2, capacity)
    columns = new_matrix(arena, count + 1, capacity)
    lower = new_triangle(arena, count + 1)
    fresh = new_triangle(arena, count + 1)
    damped = new_triangle(arena, count + 1)
    return _State(v[0], v[1], v[2], v[3], v[4], v[5], fitted, columns, lower, fresh, damped)


@inlined
def _rss(points: Points, fitted: Vector, rows: int) -> Lanes:
    total = splat(0.0)
    for i in range(rows):
        residual = where(
            points.data[ROOT, i] != 0.0,
            (points.data[RESPONSE, i] - fitted[i]) * points.data[ROOT, i],
            0.0,
        )
        total = fma(residual, residual, total)
    return total


@kernel
def _linearise(
    curve: Curve, points: Points, rows: int, size: Lanes, active: Mask, central: Mask, state: _State
) -> None:
    """Factor the active lanes' weighted Jacobian and residuals."""
    count = state.step.size
    columns = columns_of(state.columns, 0, rows)
    fitted = part(state.fitted[0], 0, rows)
    differentiate(
        curve,
        points,
        state.parameters,
        fitted,
        state.sizes,
        active,
        central,
        submatrix(columns, 0, count, rows),
    )
    for i in range(rows):
        root, columns[count, i] = points.data[ROOT, i], points.data[RESPONSE, i] - fitted[i]
        for k in range(count + 1):
            columns[k, i] = where(active & (root != 0.0), columns[k, i] * root, 0.0)
    fill(cells(state.fresh), 0.0)
    absorb(state.fresh, columns, 0, count, False)
    for k in range(cells(state.lower).size):
        cells(state.lower)[k] = where(active, cells(state.fresh)[k], cells(state.lower)[k])
    for k in range(count):
        length, here = column_norm(state.lower, k), abs(state.parameters[k])
        state.scales[k] = maximum(state.scales[k], length)
        # A change that would move the curve by its own size, within what the parameter suggests.
        natural = minimum(maximum(size / length, 1e-6 * here), maximum(here, state.typical[k]))
        state.sizes[k] = where(active & (natural > 0.0), natural, state.sizes[k])


@kernel
def _solve(curve: Curve, damping: Lanes, state: _State) -> Lanes:
    """The damped step, with a parameter held if it presses on a bound.

    Returns its undamped gain.
    """
    count, lower, damped = state.step.size, state.lower, state.damped
    copy(cells(lower), cells(damped))
    fill(cells(state.fresh), 0.0)
    for k in range(count):
        pull, here = dot(lower[k], lower[count], k + 1), state.parameters[k]
        held = ((here <= curve.bounds[0, k]) & (pull < 0.0)) | (
            (here >= curve.bounds[1, k]) & (pull > 0.0)
        )
        scale = where(state.scales[k] > 0.0, state.scales[k], 1.0)
        state.fresh[k, k] = scale * where(held, 1e30, sqrt(damping))
    absorb_triangle(damped, state.fresh)
    for k in range(count):
        damped[k, k], state.step[k] = 1.0 / damped[k, k], damped[count, k]
    gain = dot(state.step, state.step, count)
    solve_upper(damped, state.step, count)
    return gain


@inlined
def _take_step(curve: Curve, state: _State) -> Lanes:
    """Set the candidate, within the bounds. Returns the gain that the linear model predicts."""
    count, predicted = state.step.size, splat(0.0)
    for k in range(count):
        state.candidate[k] = minimum(
            maximum(state.parameters[k] + state.step[k], curve.bounds[0, k]), curve.bounds[1, k]
        )
    for k in range(count):
        moved = splat(0.0)
        for j in range(k, count):
            moved = fma(state.lower[j, k], state.candidate[j] - state.parameters[j], moved)
        predicted = fma(moved, 2.0 * state.lower[count, k] - moved, predicted)
    return predicted


@kernel
def _minimise(
    problems: Problems,
    curve: Curve,
    points: Points,
    rows: int,
    size: Lanes,
    max_iter: int,
    active: Mask,
    state: _State,
) -> tuple[Lanes, Lanes, Mask]:
    """Returns the residual sum of squares, the iterations, and where they converged."""
    evaluate(curve, points, state.parameters, active, state.fitted[0])
    rss, iterations, offset = _rss(points, state.fitted[0], rows), splat(0.0), splat(INF)
    active &= rss < INF
    moved = active
    central = active & (curve.jacobian != 0)
    converged = rss < 0.0
    floor = (_NOISE * size) * (_NOISE * size)
    damping, growth = splat(_FIRST_DAMPING), splat(2.0)
    while any_lane(active) and not problems.stop[0]:
        last = offset
        if any_lane(moved):
            _linearise(curve, points, rows, size, moved, central, state)
            offset = where(moved, _solve(curve, 0.0, state), offset)
        # Near the end the sum of squares cannot see a gain, and the offset has to judge.
        close = offset <= fma(_STALLED_OFFSET**2, rss, 1e4 * floor)
        stalled = (moved & (offset > 0.99 * last) & (offset <= fma(1e-13, rss, floor))) | (
            damping > _MOST_DAMPING
        )
        converged |= (
            active & central & ((offset <= fma(_OFFSET**2, rss, floor)) | (close & stalled))
        )
        sharpen = (
            active & ~central & (stalled | (offset <= fma(_CENTRAL_OFFSET**2, rss, 1e4 * floor)))
        )
        active &= ~converged & (iterations < max_iter) & ~(central & (damping > _MOST_DAMPING))
        central, offset = central | sharpen, where(sharpen, INF, offset)
        damping = where(sharpen & stalled, _FIRST_DAMPING, damping)
        _solve(curve, damping, state)
        predicted = _take_step(curve, state)
        evaluate(curve, points, state.candidate, active, state.fitted[1])
        trial = _rss(points, state.fitted[1], rows)
        unseen = abs(predicted) <= fma(1e-14, rss, _NOISE * size * sqrt(rss))
        better = active & (
            (trial < rss)
            | (unseen & close & (trial <= fma(1e-12, rss, rss) + _NOISE * size * sqrt(rss)))
        )
        excess = where(unseen, 1.0, 2.0 * (rss - trial) / predicted - 1.0)
        damping *= where(better, maximum(1.0 - excess * excess * excess, 0.1), growth)
        damping = where(active, damping, 1.0)
        growth = where(better, 2.0, 2.0 * growth)
        rss = where(better, trial, rss)
        iterations, moved = iterations + where(better, 1.0, 0.0), better | (sharpen & active)
        for k in range(state.step.size):
            state.parameters[k] = where(better, state.candidate[k], state.parameters[k])
        for i in range(rows):
            state.fitted[0, i] = where(better, state.fitted[1, i], state.fitted[0, i])
    return rss, iterations, converged


@inlined
def _invert(state: _State, solution: Solution) -> Mask:
    """T, after an empty place for the intercept. Returns where the Jacobian has full rank."""
    count, lower, inflation = state.step.size, state.lower, splat(0.0)
    fill(cells(solution.inverse), 0.0)
    for k in range(count):
        state.scales[k], solution.coef[k + 1] = column_norm(lower, k), state.parameters[k]
        lower[k, k] = 1.0 / lower[k, k]
        row = part(solution.inverse[k + 1], 1, k + 2)
        invert_row(lower, k, lower[k, k], row)
        for j in range(k + 1):
            inflation = fma(row[j] * state.scales[j], row[j] * state.scales[j], inflation)
    return inflation < _MOST_CONDITION**2


@inlined
def _response_sums(points: Points, rows: int, weighted: bool) -> tuple[Lanes, Lanes, Lanes]:
    """The response's length, its sum of squares about the mean, and the log weights."""
    roots, y = points.data[ROOT], points.data[RESPONSE]
    mean, squares, tss, logs = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for i in range(rows):
        mean = fma(roots[i] * roots[i], y[i], mean)
        squares = fma(roots[i] * y[i], roots[i] * y[i], squares)
        logs += where(roots[i] > 0.0, 2.0 * log(roots[i]), 0.0) if weighted else splat(0.0)
    mean /= dot(roots, roots, rows)
    for i in range(rows):
        tss = fma(roots[i] * (y[i] - mean), roots[i] * (y[i] - mean), tss)
    return sqrt(squares), tss, logs


@entry
def fit_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    max_iter: int,
    results: Results,
    statistics: Table,
) -> int:
    """`results.coef` holds the starts. The work must not be spread."""
    count = results.coef.width
    points, state = new_points(arena, problems, count, capacity), _new_state(arena, count, capacity)
    model = new_plain_model(arena, count + 1)
    solution = new_solution(arena, count + 1)
    out = new_vector(arena, len(STATISTICS))
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(model.origin, 0.0)
    fill(solution.constant, 0.0)
    seen, summary = 0, solution.summary
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        counts, invalid = load_points(problems, batch, points)
        flags = choose(
            invalid, INVALID_DATA, choose(counts < max(problems.min_obs, count), TOO_FEW_ROWS, 0)
        )
        rows, spare = greatest(counts), to_float(counts) - count
        size, tss, summary[LOG_WEIGHTS] = _response_sums(points, rows, problems.weighted)
        load_rows(results.coef, batch.fits, 0, state.parameters)
        fill(state.scales, 0.0)
        fill(cells(state.lower), 0.0)
        for k in range(count):
            state.sizes[k] = state.typical[k] = where(
                state.parameters[k] != 0.0, abs(state.parameters[k]), 1.0
            )
        rss, out[2], converged = _minimise(
            problems, curve, points, rows, size, max_iter, flags == 0, state
        )
        converged &= _invert(state, solution)
        exact = converged & (sqrt(rss) <= 2.0 * _NOISE * size)
        rss = where(exact, 0.0, rss)
        out[0] = where(converged & (spare > 0.0), sqrt(rss / spare), NAN)
        out[1] = where(tss > 0.0, 1.0 - rss / tss, NAN)
        out[3] = size
        summary[NOBS], summary[EXPLAINED] = to_float(counts), sqrt(maximum(tss - rss, 0.0))
        summary[RESIDUAL] = where(exact & (spare > 0.0), -2.0 * _NOISE * size, sqrt(rss))
        solution.coef[0] = 0.0
        from_origin(model, out[0], model.coef, solution)
        flags |= choose(
            converged,
            choose(spare == 0.0, NO_RESIDUAL_DF, choose(exact, PERFECT_FIT, 0)),
            NOT_CONVERGED,
        )
        seen |= close_fits(
            results,
            batch.fits,
            model,
            flags | CENTRED | (count << RANK_SHIFT),
            solution,
            out,
            statistics,
        )
    return seen


@entry
def apply_curves(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    coef: Table,
    models: Ints,
    lines: Ints,
    out: Table,
) -> int:
    """Each problem's line of `out`, which starts as NaN, gets the values of its model and, if it
    has room, their derivatives.
    """
    count, wanted = coef.width, out.width // problems.rows
    points, state = new_points(arena, problems, count, capacity), _new_state(arena, count, capacity)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        rows = greatest(load_points(problems, batch, points)[0])
        fits = take_ints(models, batch.fits)
        load_rows(coef, maximum(fits, 0), 0, state.parameters)
        active = (fits >= 0) & (state.parameters[0] == state.parameters[0])
        fitted = part(state.fitted[0], 0, rows)
        evaluate(curve, points, state.parameters, active, fitted)
        if wanted > 1:
            for k in range(count):
                state.sizes[k] = where(state.parameters[k] != 0.0, abs(state.parameters[k]), 1.0)
            differentiate(
                curve,
                points,
                state.parameters,
                fitted,
                state.sizes,
                active,
                active,
                submatrix(state.columns, 0, count, rows),
            )
        for lane in range(WIDTH):
            for k in range(wanted):
                source = as_floats(state.columns[k - 1] if k else fitted)
                for i in range(points.counts[lane] if active[lane] else 0):
                    place = int(as_floats(points.data[PLACE])[i * WIDTH + lane])
                    out[lines[batch.fits[lane]], k * problems.rows + batch.start[lane] + place] = (
                        source[i * WIDTH + lane]
                    )
    return 0
