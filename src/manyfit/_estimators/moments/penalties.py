"""The kernel of the elastic net."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Integers, Lanes, any_lane, choose, fma, maximum, splat, sqrt, where
from ..._jit.memory import load_cells, next_eight
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    Vector,
    copy,
    copy_where,
    dot,
    fill,
    new_triangle,
    new_vector,
    overdrawn,
)
from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import NOT_CONVERGED, new_solution
from ..._kernels.inference.model import new_plain_model
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.quadratic.active_set import (
    Quadratic,
    new_quadratic,
    restart_quadratic,
    solve_quadratic,
)
from ..._kernels.quadratic.system import (
    ROW_COUNT,
    TOTAL_WEIGHT,
    Ledger,
    Standard,
    count_folds,
    find_misses,
    fits_at,
    held_out_error,
    hold_out,
    information_criterion,
    new_standard,
    normal_deviance,
    open_system,
    overflows,
    store_point,
)
from ..._kernels.quadratic.tableau import newton_step

PENALISED = "r2", "alpha", "df_effective"
_LEAST_RATIO = (
    1e-3  # a ridge has no penalty that zeroes all slopes, so its grid starts as this one's
)
_TIE = 1e-4  # of criteria, which the larger penalty wins


class Penalty(NamedTuple):
    alphas: Table  # falling: one row, or one for each fit
    relative: bool  # to the least that makes every slope zero
    ratio: float
    standardised: bool
    bayesian: bool  # the criterion, without folds


@inlined
def find_reaches(system: Standard, standardised: bool, reaches: Vector) -> None:
    """How the penalty sees each coefficient of the system."""
    for j in range(reaches.size):
        reaches[j] = (
            splat(1.0) if standardised else sqrt(system.sizes[TOTAL_WEIGHT]) / system.units[j]
        )


@inlined
def price_unit(system: Standard) -> Lanes:
    return sqrt(system.sizes[TOTAL_WEIGHT]) / system.units[system.units.size - 1]


@inlined
def alpha_at(penalty: Penalty, fits: Integers, k: int, largest: Lanes) -> Lanes:
    alpha = load_cells(penalty.alphas, fits * int(penalty.alphas.size > 1), k)
    return alpha * largest / max(penalty.ratio, _LEAST_RATIO) if penalty.relative else alpha


@inlined
def set_penalty(
    ratio: float, alpha: Lanes, unit: Lanes, reaches: Vector, problem: Quadratic
) -> None:
    for j in range(reaches.size):
        problem.prices[j] = alpha * ratio * reaches[j] * unit
        problem.ridges[j] = alpha * (1.0 - ratio) * reaches[j] * reaches[j]


@inlined
def free_terms(problem: Quadratic) -> Lanes:
    """The trace of the hat matrix, without the intercept."""
    total, tableau = splat(0.0), problem.tableau
    for j in range(problem.point.size):
        total += where(
            problem.point[j] != 0.0, fma(problem.ridges[j], tableau.matrix[j, j], 1.0), 0.0
        )
    return total


@kernel
def shrinkage_cost(system: Standard, problem: Quadratic) -> Lanes:
    """What the prices add to the squares, in a fit with no spare rows. The extended criterion would
    blame that on the terms, and so keep too few.
    """
    wide = system.sizes[ROW_COUNT] <= problem.point.size + system.intercept
    if not any_lane(wide):
        return splat(0.0)
    for j in range(problem.point.size):
        problem.gradient[j] = problem.tableau.swept[j] * problem.signs[j] * problem.prices[j]
    newton_step(problem.tableau, problem.gradient, problem.step)
    return where(wide, dot(problem.gradient, problem.step, problem.point.size), 0.0)


@entry
def fit_elastic_nets(arena: Arena, ledger: Ledger, work: Work, stop: Ints, penalty: Penalty) -> int:
    size, count = ledger.squares.coef.width - 1, penalty.alphas.width
    system, problem = (
        new_standard(arena, size, ledger.results.coef.width > size),
        new_quadratic(arena, size, 0),
    )
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    held, errors, out = (
        new_triangle(arena, size + 2),
        new_vector(arena, count),
        new_vector(arena, 3),
    )
    reaches, best = new_vector(arena, size), new_vector(arena, size)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, folds = 0, count_folds(ledger, system)
    for position in range(work.first, work.stop, WIDTH):
        fits, largest = fits_at(work, position), splat(0.0)
        flags = open_system(ledger.squares, fits, model, system)
        live, least = flags == 0, splat(INF)
        unsafe = choose(live & (folds > 0) & overflows(system), NOT_CONVERGED, 0)
        find_reaches(system, penalty.standardised, reaches)
        for j in range(size if penalty.relative else 0):
            pull = abs(dot(system.root[j], system.root[size], j + 1))
            largest = maximum(largest, pull / (reaches[j] * price_unit(system)))
        fill(errors, 0.0)
        fill(best, NAN)
        for fold in range(folds + 1):
            if fold < folds:
                hold_out(
                    ledger.folds, next_eight(position, work.stop) - work.first, fold, system, held
                )
            elif folds:
                open_system(ledger.squares, fits, model, system)
            find_reaches(system, penalty.standardised, reaches)
            fill(problem.point, 0.0)
            for k in range(count):
                alpha = alpha_at(penalty, fits, k, largest)
                set_penalty(penalty.ratio, alpha, price_unit(system), reaches, problem)
                if k == 0 or penalty.ratio < 1.0:
                    restart_quadratic(system, problem)
                lost = solve_quadratic(system, problem, live, stop, 3 * (count == 1))
                if fold < folds:
                    errors[k] += held_out_error(system, problem.point, held)
                    continue
                df, merit = free_terms(problem), errors[k]
                if count > 1 and not folds:
                    left = find_misses(system.root, problem.point, system.spare)
                    cost = shrinkage_cost(system, problem)
                    deviance = normal_deviance(system, left - cost)
                    merit = information_criterion(system, deviance, df, penalty.bayesian) + cost
                better = (merit < (least * (1.0 - 1e-7) if folds else least - _TIE)) | (k == 0)
                copy_where(better, problem.point, best)
                least, flags = (
                    where(better, merit, least),
                    choose(better & live, choose(lost, NOT_CONVERGED, 0), flags),
                )
                out[1], out[2] = (
                    where(better, alpha, out[1]),
                    where(better, df + float(system.intercept), out[2]),
                )
        if count > 1:
            copy(best, problem.point)
            set_penalty(penalty.ratio, out[1], price_unit(system), reaches, problem)
            restart_quadratic(system, problem)
            solve_quadratic(system, problem, live, stop, 3)
        seen |= store_point(
            system,
            problem.point,
            solution,
            ledger.results,
            fits,
            flags | unsafe,
            out,
            ledger.statistics,
        )
    return seen
