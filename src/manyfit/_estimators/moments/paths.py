"""Kernels that record a path: least angles, and gradient descent. A fit's row of the trace has
its steps in turn, and its last statistic counts them.
"""

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    any_lane,
    choose,
    fma,
    maximum,
    minimum,
    splat,
    splat_int,
    sqrt,
    where,
)
from ..._jit.memory import next_eight, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    Vector,
    add_multiple,
    fill,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import NOT_CONVERGED, new_solution
from ..._kernels.inference.model import new_plain_model
from ..._kernels.linalg.triangular import symmetric
from ..._kernels.math.elementary import INF
from ..._kernels.quadratic.active_set import (
    Quadratic,
    new_quadratic,
    restart_quadratic,
    solve_quadratic,
)
from ..._kernels.quadratic.system import (
    TOTAL_SQUARES,
    TOTAL_WEIGHT,
    Ledger,
    find_gradient,
    fits_at,
    new_standard,
    open_system,
    store_point,
    to_terms,
)
from ..._kernels.quadratic.tableau import (
    DEPENDENT_PIVOT,
    load_tableau,
    new_tableau,
    newton_step,
    sweep,
)
from .penalties import find_reaches, price_unit, set_penalty

_ARRIVED = 1e-17  # the share of y's squares that descent may leave above the least
_DIP = 1e-8  # knots nearer than this share of their alpha are one
_LAST_ALPHA = 1e-13  # of the first: under it the correlations are rounding


@inlined
def _next_event(
    problem: Quadratic, reaches: Vector, level: Lanes, drops: bool
) -> tuple[Lanes, Integers]:
    """How far the level falls before a column joins or leaves, and which does."""
    tableau, fall, index = problem.tableau, level, splat_int(-1)
    for j in range(reaches.size):
        pull, speed, bound = problem.gradient[j], problem.step[j], reaches[j] * level
        up = where(reaches[j] > speed, (bound - pull) / (reaches[j] - speed), INF)
        down = where(reaches[j] > -speed, (bound + pull) / (reaches[j] + speed), INF)
        joins = minimum(up, down)
        joins = where(tableau.matrix[j, j] > 10.0 * DEPENDENT_PIVOT, maximum(joins, 0.0), INF)
        leaves = where((problem.point[j] * speed < 0.0) & drops, -problem.point[j] / speed, INF)
        own = where(tableau.swept[j] != 0.0, leaves, joins)
        fall, index = minimum(fall, own), choose(own < fall, j, index)
    return fall, index


@entry
def follow_angles(
    arena: Arena,
    ledger: Ledger,
    work: Work,
    stop: Ints,
    trace: Table,
    last: float,
    standardised: bool,
    drops: bool,
) -> int:
    """A step is its alpha and its terms. The path ends at the `last` alpha."""
    size, terms = ledger.squares.coef.width - 1, ledger.results.coef.width
    system, problem = new_standard(arena, size, terms > size), new_quadratic(arena, size, 0)
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    reaches, out, knot = new_vector(arena, size), new_vector(arena, 2), new_vector(arena, size + 2)
    pulls = new_vector(arena, size)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, tableau, point = 0, problem.tableau, problem.point
    for position in range(work.first, work.stop, WIDTH):
        fits, places = fits_at(work, position), next_eight(position, work.stop) - work.first
        flags = open_system(ledger.squares, fits, model, system)
        find_reaches(system, standardised, reaches)
        fill(point, 0.0)
        restart_quadratic(system, problem)
        find_gradient(system, point, problem.gradient)
        level, index, unit, active = splat(0.0), splat_int(-1), price_unit(system), flags == 0
        for j in range(size):
            own = abs(problem.gradient[j]) / reaches[j]
            level, index = maximum(level, own), choose(own > level, j, index)
        end, floor, out[1] = last * unit, _LAST_ALPHA * level, 0.0
        fall, dip = splat(1.0), splat(0.0)
        for step in range(trace.width // (terms + 1)):
            to_terms(system, point, part(knot, 1, size + 2))
            knot[size + 1 - terms], out[1] = level / unit, out[1] + where(active, 1.0, 0.0)
            store_rows(trace, places, step * (terms + 1), part(knot, size + 1 - terms, size + 2))
            active &= level > end
            if not any_lane(active) or stop[0]:
                break
            if drops:  # the lasso a little further on knows which of several ties are in
                dip = where(fall > 0.0, _DIP * level, 10.0 * dip)
                level, index = where(active, maximum(level - dip, end), level), splat_int(-1)
                set_penalty(1.0, level, 1.0, reaches, problem)
                solve_quadratic(system, problem, active, stop, 1)
            else:
                sweep(tableau, choose(active, index, -1))
            find_gradient(system, point, problem.gradient)
            for j in range(size):
                problem.signs[j] = where(
                    index == j, where(problem.gradient[j] < 0.0, -1.0, 1.0), problem.signs[j]
                )
                pulls[j] = problem.signs[j] * reaches[j]
            newton_step(tableau, pulls, problem.step)
            fall, joining = _next_event(problem, reaches, level, drops)
            ends = level - fall <= maximum(end, floor)
            fall, index = where(ends, level - end, fall), choose(ends, -1, joining)
            for j in range(size):
                moves, new = (
                    active & (tableau.swept[j] != 0.0),
                    fma(fall, problem.step[j], point[j]),
                )
                gone = (index == j) | (drops & (new * problem.signs[j] < 0.0))
                point[j] = where(moves, where(gone, 0.0, new), point[j])
            level = where(active, where(ends, end, level - fall), level)
            if drops:
                set_penalty(1.0, level, 1.0, reaches, problem)
                flags |= choose(
                    solve_quadratic(system, problem, active & ends, stop, 3), NOT_CONVERGED, 0
                )
                continue
            find_gradient(system, point, problem.gradient)
            for j in range(size):  # a step of refinement
                pulls[j] = fma(-level, pulls[j], problem.gradient[j])
            newton_step(tableau, pulls, problem.step)
            for j in range(size):
                point[j] += where(active & (point[j] != 0.0), problem.step[j], 0.0)
        flags |= choose(active, NOT_CONVERGED, 0)
        seen |= store_point(
            system, point, solution, ledger.results, fits, flags, out, ledger.statistics
        )
    return seen


@entry
def descend_gradients(
    arena: Arena, ledger: Ledger, work: Work, stop: Ints, trace: Table, rate: float
) -> int:
    """A step is its mean squared residual. A rate of 0 asks for one over a bound on the largest
    eigenvalue. The statistics are R² and the rate.
    """
    size = ledger.squares.coef.width - 1
    system, tableau = (
        new_standard(arena, size, ledger.results.coef.width > size),
        new_tableau(arena, size + 1),
    )
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    point, gradient, out = new_vector(arena, size), new_vector(arena, size), new_vector(arena, 3)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, root = 0, system.root
    for position in range(work.first, work.stop, WIDTH):
        fits, places = fits_at(work, position), next_eight(position, work.stop) - work.first
        flags = open_system(ledger.squares, fits, model, system)
        load_tableau(root, size, tableau)
        widest, squares = splat(1.0), splat(0.0)
        for j in range(size):
            total = splat(0.0)
            for k in range(size):
                cell = symmetric(tableau.matrix, j, k)
                total, squares = total + abs(cell), fma(cell, cell, squares)
            widest = maximum(widest, total)
        out[1], out[2] = (
            splat(rate) if rate else 1.0 / minimum(widest, sqrt(maximum(squares, 1.0))),
            0.0,
        )
        fill(point, 0.0)
        active, unit = flags == 0, system.sizes[TOTAL_SQUARES] / system.sizes[TOTAL_WEIGHT]
        for step in range(trace.width):
            left, excess = find_gradient(system, point, gradient), splat(0.0)
            for j in range(size):  # of the directions that the regressors span
                excess += where(root[j, j] > 1e-13, system.spare[j] * system.spare[j], 0.0)
            store_cells(trace, places, step, left * unit)
            out[2] += where(active, 1.0, 0.0)
            flags |= choose(active & ~(left < 1e6), NOT_CONVERGED, 0)
            active &= (excess > _ARRIVED) & (left < 1e6)
            if not any_lane(active) or stop[0] or step == trace.width - 1:
                break
            add_multiple(where(active, out[1], 0.0), gradient, point, size)
        flags |= choose(active, NOT_CONVERGED, 0)
        seen |= store_point(
            system, point, solution, ledger.results, fits, flags, out, ledger.statistics
        )
    return seen
