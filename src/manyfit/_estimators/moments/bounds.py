"""The kernel of least squares under bounds and equations."""

from ..._jit.decorators import entry
from ..._jit.lanes import WIDTH, choose, maximum, minimum, sqrt
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    add_multiple,
    dot,
    fill,
    new_vector,
    overdrawn,
    rescale,
)
from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import ALIASED, NOT_CONVERGED, new_solution
from ..._kernels.inference.model import new_plain_model
from ..._kernels.quadratic.active_set import new_quadratic, restart_quadratic, solve_quadratic
from ..._kernels.quadratic.system import Ledger, fits_at, new_standard, open_system, store_point
from ..._kernels.quadratic.tableau import DEPENDENT_PIVOT


@entry
def fit_constrained(
    arena: Arena, ledger: Ledger, work: Work, stop: Ints, limits: Table, equations: Table
) -> int:
    """`limits` has the slopes' lower and upper bounds, and a feasible point. Each equation is a
    weight for each slope, and a target.
    """
    size = limits.width
    system = new_standard(arena, size, ledger.results.coef.width > size)
    problem, out = new_quadratic(arena, size, equations.size), new_vector(arena, 1)
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, units, point = 0, system.units, problem.point
    for position in range(work.first, work.stop, WIDTH):
        fits = fits_at(work, position)
        flags = open_system(ledger.squares, fits, model, system)
        fill(point, 0.0)
        for j in range(size):
            unit = units[j] / units[size]
            problem.lowest[j], problem.highest[j] = limits[0, j] * unit, limits[1, j] * unit
            point[j] = limits[2, j] * unit
        for m in range(equations.size):
            row = problem.equations[m]
            for j in range(size + 1):
                row[j] = equations[m, j] / units[j]
            for k in range(2 * m):  # twice over, so that they are orthogonal in any units
                earlier = problem.equations[k % m]
                add_multiple(-dot(row, earlier, size), earlier, row, size + 1)
            rescale(1.0 / sqrt(dot(row, row, size)), row)
        restart_quadratic(system, problem)
        flags |= choose(solve_quadratic(system, problem, flags == 0, stop, 3), NOT_CONVERGED, 0)
        for j in range(size):
            point[j] = minimum(maximum(point[j], problem.lowest[j]), problem.highest[j])
            inside = (point[j] > problem.lowest[j]) & (point[j] < problem.highest[j])
            idle = (problem.tableau.swept[j] == 0.0) & (
                problem.tableau.matrix[j, j] <= DEPENDENT_PIVOT
            )
            flags |= choose(inside & idle, ALIASED, 0)
        for m in range(equations.size):
            miss = problem.equations[m, size] - dot(problem.equations[m], point, size)
            flags |= choose(
                abs(miss) > 1e-9 * (1.0 + sqrt(dot(point, point, size))), NOT_CONVERGED, 0
            )
        seen |= store_point(
            system, point, solution, ledger.results, fits, flags, out, ledger.statistics
        )
    return seen
