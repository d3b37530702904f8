"""Quantile regression by Mehrotra's primal–dual interior-point method.

The dual is: maximise yᵀa subject to Zᵀa = (1 − q)Zᵀ1 and 0 ≤ a ≤ 1. Each step is a weighted
least-squares solve, and the duality gap bounds the distance from the true optimum.
"""

from .elementary import INF, NAN
from .jit import entry, inlined, kernel
from .lanes import (
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    lane_max,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)
from .memory import load_cells, store_rows
from .model import Model, new_plain_model
from .problems import Problems, Work, batch_size, locate
from .ranks import percentile
from .resident import (
    RESIDUAL,
    RESPONSE,
    STATE,
    WEIGHT,
    Resident,
    Solver,
    close_fits,
    combine,
    factor_weighted,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    over_rows,
    project,
    rebase,
    scale_rows,
    solve_weighted,
)
from .results import (
    COV_UNDEFINED,
    FAILED,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    Results,
)
from .triangular import multiply_lower
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    fill,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)

STATISTICS = ("error_scale", "loss", "iterations")
# The dual a and its slack s = 1 − a; the residual's negative and positive parts; their changes.
_A, _S, _UNDER, _OVER, _DA, _D_UNDER, _D_OVER, _ROOT, _PULL, _END = range(STATE, STATE + 10)
_GAP = 1e-13  # relative to the loss
_ACCEPTABLE_GAP = 1e-10  # if rounding stops the iteration first
_STEP_BACK = 0.99995
_ZERO = 1e-9  # in units of the mean loss: a residual this small is one of the interpolated rows


@kernel
def _direction(
    rows: Resident, solver: Solver, q: Lanes, target: Lanes, corrected: bool, step: Vector
) -> tuple[Lanes, Lanes]:
    """Newton's direction towards products of `target`.

    Returns the longest dual and primal steps.
    """
    data = rows.data
    for i in range(data.width):
        a, s = data[_A, i], data[_S, i]
        under, over = -data[_UNDER, i], -data[_OVER, i]
        if corrected:
            under += (target - data[_DA, i] * data[_D_UNDER, i]) / a
            over += (target + data[_DA, i] * data[_D_OVER, i]) / s
        data[_D_UNDER, i], data[_D_OVER, i] = under, over
        data[_DA, i] = (data[RESIDUAL, i] + data[_UNDER, i] - data[_OVER, i]) + (under - over)
        data[_PULL, i] = fma(data[_ROOT, i] * data[_ROOT, i], data[_DA, i], a - (1.0 - q))
    project(rows, data[_PULL], step)
    solve_weighted(solver, step)
    combine(rows, step, part(step, 0, 0), data[_PULL])
    dual, primal = splat(0.0), splat(0.0)
    for i in range(data.width):
        present = data[WEIGHT, i] != 0.0
        change = data[_DA, i] = where(
            present, data[_ROOT, i] * data[_ROOT, i] * (data[_DA, i] - data[_PULL, i]), 0.0
        )
        rises, falls = change / data[_A, i], change / data[_S, i]
        under = data[_D_UNDER, i] = where(
            present, fma(-data[_UNDER, i], rises, data[_D_UNDER, i]), 0.0
        )
        over = data[_D_OVER, i] = where(present, fma(data[_OVER, i], falls, data[_D_OVER, i]), 0.0)
        dual = maximum(dual, maximum(-rises, falls))
        primal = maximum(maximum(primal, -under / data[_UNDER, i]), -over / data[_OVER, i])
    if rows.spread:
        dual, primal = lane_max(dual), lane_max(primal)
    return minimum(_STEP_BACK / dual, 1.0), minimum(_STEP_BACK / primal, 1.0)


@inlined
def _gap_after(rows: Resident, dual: Lanes, primal: Lanes) -> Lanes:
    data, gap = rows.data, splat(0.0)
    for i in range(data.width):
        gap = fma(
            fma(dual, data[_DA, i], data[_A, i]),
            fma(primal, data[_D_UNDER, i], data[_UNDER, i]),
            gap,
        )
        gap = fma(
            fma(-dual, data[_DA, i], data[_S, i]),
            fma(primal, data[_D_OVER, i], data[_OVER, i]),
            gap,
        )
    return over_rows(rows, gap)


@inlined
def _loss(rows: Resident, q: Lanes) -> Lanes:
    loss = splat(0.0)
    for i in range(rows.data.width):
        residual = rows.data[RESIDUAL, i]
        loss = fma(residual, where(residual < 0.0, q - 1.0, q), loss)
    return over_rows(rows, loss)


@kernel
def _optimise(
    problems: Problems,
    rows: Resident,
    model: Model,
    solver: Solver,
    q: Lanes,
    count: Lanes,
    max_iter: int,
    active: Mask,
    coef: Vector,
    step: Vector,
) -> tuple[Lanes, Mask]:
    """Leaves the optimum's residuals. Returns the iterations, and where the gap stayed open."""
    data, iterations, wanted = rows.data, splat(0.0), active
    fill(coef, 0.0)
    for i in range(data.width):
        margin = where(data[WEIGHT, i] != 0.0, 0.1, 0.0)
        data[_A, i], data[_S, i] = 1.0 - q, q
        data[_UNDER, i] = maximum(-data[RESIDUAL, i], 0.0) + margin
        data[_OVER, i] = maximum(data[RESIDUAL, i], 0.0) + margin
        data[_DA, i] = data[_D_UNDER, i] = data[_D_OVER, i] = 0.0
    gap, loss = _gap_after(rows, 0.0, 0.0), _loss(rows, q)
    for _ in range(max_iter):
        if not any_lane(active) or problems.stop[0]:
            break
        for i in range(data.width):
            a, s = data[_A, i], data[_S, i]
            data[_ROOT, i] = where(
                data[WEIGHT, i] != 0.0,
                sqrt(a * s / fma(data[_UNDER, i], s, data[_OVER, i] * a)),
                0.0,
            )
        factor_weighted(rows, data[_ROOT], model, active, solver)
        dual, primal = _direction(rows, solver, q, 0.0, False, step)
        shrink = _gap_after(rows, dual, primal) / gap
        dual, primal = _direction(
            rows, solver, q, shrink * shrink * shrink * gap / (2.0 * count), True, step
        )
        after = _gap_after(rows, dual, primal)
        active &= after < INF
        for i in range(data.width):
            data[_A, i] = data[_A, i] + where(active, dual * data[_DA, i], 0.0)
            data[_S, i] = data[_S, i] - where(active, dual * data[_DA, i], 0.0)
            data[_UNDER, i] += where(active, primal * data[_D_UNDER, i], 0.0)
            data[_OVER, i] += where(active, primal * data[_D_OVER, i], 0.0)
            data[RESIDUAL, i] -= where(active, primal * data[_PULL, i], 0.0)
        for j in range(coef.size):
            coef[j] += where(active, primal * step[j], 0.0)
        gap = where(active, after, gap)
        loss = _loss(rows, q)
        iterations = iterations + where(active, 1.0, 0.0)
        active &= gap > _GAP * loss
    return iterations, wanted & ~(gap <= _ACCEPTABLE_GAP * loss)


@kernel
def _sparsity(rows: Resident, count: Lanes, width: Lanes, unit: Lanes, active: Mask) -> Lanes:
    """The reciprocal of the residuals' density at zero, by Epanechnikov's kernel."""
    data, mean, squares, density = rows.data, splat(0.0), splat(0.0), splat(0.0)
    for i in range(data.width):
        data[_PULL, i] = where(data[WEIGHT, i] != 0.0, data[RESIDUAL, i], INF)
        data[_DA, i] = data[RESPONSE, i] * data[WEIGHT, i] / unit
        mean += data[_DA, i]
    mean = over_rows(rows, mean) / count
    for i in range(data.width):
        squares += where(data[WEIGHT, i] != 0.0, (data[_DA, i] - mean) * (data[_DA, i] - mean), 0.0)
    middle = percentile(data[_PULL], count, 0.75, 0.5, active, rows.spread) - percentile(
        data[_PULL], count, 0.25, -0.5, active, rows.spread
    )
    width *= minimum(sqrt(over_rows(rows, squares) / count), middle / 1.34)
    for i in range(data.width):
        u = data[_PULL, i] / width
        density += where(abs(u) <= 1.0, 0.75 * (1.0 - u * u), 0.0)
    return where(middle > _ZERO, count * width / over_rows(rows, density), NAN)


@inlined
def _meat(
    rows: Resident,
    model: Model,
    solver: Solver,
    q: Lanes,
    zero: Lanes,
    active: Mask,
    meat: Triangle,
) -> None:
    """In the basis of the weighted rows, which the solver is left holding."""
    data, terms, point = rows.data, meat.size, solver.solution.stderr
    fill(data[_ROOT], 1.0)
    factor_weighted(rows, data[_ROOT], model, active, solver)
    fill(cells(meat), 0.0)
    on_the_fit = sqrt(0.5 - q * (1.0 - q))  # such a row counts half on each side
    for i in range(data.width):
        residual = data[RESIDUAL, i]
        score = where(residual > zero, q, where(residual < -zero, 1.0 - q, on_the_fit))
        for j in range(terms):
            point[j] = rows.basis[j, i] * score
        multiply_lower(solver.inverse, point, point)
        for j in range(terms):
            add_multiple(point[j], point, meat[j], j + 1)
    for k in range(cells(meat).size):
        cells(meat)[k] = over_rows(rows, cells(meat)[k])


@entry
def fit_quantile(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    max_iter: int,
    settings: Table,
    results: Results,
    statistics: Table,
    meats: Table,
) -> int:
    """Continues from least squares. `settings` has each fit's quantile and unit bandwidth."""
    terms = problems.regressors + 1
    room = new_resident(arena, terms, _END - STATE, capacity, work.spread)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    coef = new_vector(arena, terms)
    step = new_vector(arena, terms)
    out = new_vector(arena, len(STATISTICS))
    meat = new_triangle(arena, terms)
    solution = solver.solution
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_fits(results, batch.fits, model, solution)
        q = load_cells(settings, batch.fits, 0)
        rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, room)
        count = solution.summary[NOBS]
        active, unit = (flags & (FAILED | PERFECT_FIT | NO_RESIDUAL_DF)) == 0, splat(0.0)
        for i in range(rows.data.width):
            unit = fma(rows.data[WEIGHT, i], abs(rows.data[RESIDUAL, i]), unit)
        unit = where(active, over_rows(rows, unit) / count, 1.0)
        scale_rows(rows, False, unit)
        out[2], open_gap = _optimise(
            problems, rows, model, solver, q, count, max_iter, active, coef, step
        )
        loss = _loss(rows, q)
        scale = _sparsity(rows, count, load_cells(settings, batch.fits, 1), unit, active) * unit
        _meat(rows, model, solver, q, _ZERO * loss / count, active, meat)
        flags |= choose(
            open_gap, NOT_CONVERGED, choose(active & (scale != scale), COV_UNDEFINED, 0)
        )
        out[0] = where(open_gap | ((flags & NO_RESIDUAL_DF) != 0), NAN, where(active, scale, 0.0))
        out[1] = where(active, loss * unit, 0.0)
        for j in range(terms):
            coef[j] = where(active, coef[j] * unit, 0.0)
        rebase(model, solver, True, coef, NAN)
        store_rows(meats, batch.fits, 0, cells(meat))
        seen |= close_fits(results, batch.fits, model, flags, solution, out, statistics)
    return seen
