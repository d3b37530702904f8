"""The lasso (Tibshirani 1996) and the elastic net (Zou and Hastie 2005).

    minimise  Σ w·(y − xᵀβ)² / (2·Σw) + alpha·Σ mⱼ·(ratio·|βⱼ| + (1 − ratio)·βⱼ² / 2)

The multiple mⱼ is the caller's `penalty`. A term is *kept* if that is 0, and barred if it is ∞.
With the columns and y scaled to length 1, this is a `Quadratic` with l1 = alpha·mⱼ·ratio·cⱼ / sd(y)
and l2 = alpha·mⱼ·(1 − ratio)·cⱼ². The factor cⱼ is 1 / sdⱼ, or 1 if the penalty is on sdⱼ·βⱼ.
An sd is weighted, divides by Σw, and is about the mean only if there is an intercept.

A grid is solved from its largest alpha down, each from the answer to the last, and then the best
again. The best has the least criterion (`criteria.py`), or the least sum of the folds' mean squared
errors, with each training set scaled anew. If the criterion allows no alpha, the largest is used.
There are no standard errors.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    maximum,
    minimum,
    no_lanes,
    splat,
    splat_int,
    sqrt,
    where,
)
from ..._jit.memory import load_cells, load_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    Triangle,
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
from ..._kernels.inference.model import Model, new_plain_model
from ..._kernels.math.beta import log_gamma_ratio
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.quadratic.active_set import REFINEMENTS, restart_quadratic, solve_quadratic
from ..._kernels.quadratic.criteria import is_crowded, is_wide, normal_criterion, rounding_share
from ..._kernels.quadratic.problem import IN_DOUBT, L1_COST, SHRUNK_DF, Quadratic, new_quadratic
from ..._kernels.quadratic.system import (
    TOTAL_WEIGHT,
    KernelTables,
    Standard,
    find_gradient,
    find_residuals,
    fits_at,
    new_standard_for,
    open_system,
    store_point,
)
from ..._kernels.quadratic.tableau import newton_step
from ..._kernels.quadratic.validation import held_out_error, is_unscored, open_fold

PENALISED = "r2", "alpha", "df_effective"
_ALPHA, _DF_EFFECTIVE = 1, 2

# A ridge has no penalty that zeroes all slopes, so its grid starts as this ratio's does.
LEAST_RATIO = 1e-3
PROHIBITIVE = 1e300  # a penalty that keeps its slope at zero, and is still finite
CANCELLED = 1e-11  # squares less the L1 cost are known only to this share, as the two cancel
_MOST_FACTOR = 1e308  # finite, so that a penalty of 0 stays 0
# The larger penalty wins a tie: criteria this close, or cross-validated errors within this share.
CRITERION_TIE = 1e-4
ERROR_TIE = 1e-7


class Penalty(NamedTuple):
    alphas: Table  # falling: one row, or one for each fit
    multiples: Table  # m: one row, or one for each fit
    relative: bool  # to the least that makes every penalised slope zero
    ratio: float  # the L1 penalty's share
    standardised: bool
    bayesian: bool  # without folds, whether the criterion is BIC and not AIC

    @property
    def varies_by_fit(self) -> bool:
        return len(self.alphas) > 1 or len(self.multiples) > 1  # type: ignore[arg-type]


@inlined
def load_multiples(penalty: Penalty, fits: Integers, multiples: Vector) -> Lanes:
    """Returns the number of kept terms."""
    load_rows(penalty.multiples, fits if penalty.multiples.size > 1 else splat_int(0), 0, multiples)
    kept = splat(0.0)
    for j in range(multiples.size):
        kept += where(multiples[j] == 0.0, 1.0, 0.0)
    return kept


@inlined
def find_penalty_factors(system: Standard, standardised: bool, factors: Vector) -> None:
    """One over each column's standard deviation, or 1 if the penalty is per deviation."""
    for j in range(factors.size):
        factor = minimum(sqrt(system.sizes[TOTAL_WEIGHT]) / system.units[j], _MOST_FACTOR)
        factors[j] = splat(1.0) if standardised else factor


@inlined
def l1_unit(system: Standard) -> Lanes:
    """One over y's standard deviation."""
    return sqrt(system.sizes[TOTAL_WEIGHT]) / system.units[system.units.size - 1]


@inlined
def alpha_at(penalty: Penalty, fits: Integers, k: int, largest: Lanes) -> Lanes:
    """The grid's k-th. `largest` is the least at which a lasso has no slopes."""
    rows = fits if penalty.alphas.size > 1 else splat_int(0)
    alpha = load_cells(penalty.alphas, rows, k)
    return alpha * largest / max(penalty.ratio, LEAST_RATIO) if penalty.relative else alpha


@inlined
def set_penalty(
    ratio: float, alpha: Lanes, unit: Lanes, factors: Vector, multiples: Vector, problem: Quadratic
) -> None:
    """The problem's l1 and l2. `unit` is `l1_unit`."""
    for j in range(factors.size):
        own = where(multiples[j] == 0.0, 0.0, alpha * multiples[j])  # alpha may be infinite
        l1 = own * ratio * factors[j] * unit
        l2 = own * (1.0 - ratio) * factors[j] * factors[j]
        barred = (maximum(l1, l2) > PROHIBITIVE) | (multiples[j] == INF) | (own == INF)
        problem.l1[j] = where(barred, PROHIBITIVE, l1)
        problem.l2[j] = where(barred, 0.0, l2)


@inlined
def free_terms(problem: Quadratic) -> Lanes:
    """The hat matrix's trace without the intercept: Σ 1 − l2·(XᵀX + l2)⁻¹ⱼⱼ over those used."""
    count = splat(0.0)
    shrunk = splat(0.0)
    for j in range(problem.point.size):
        used = problem.point[j] != 0.0
        count += where(used, 1.0, 0.0)
        # The swept block holds minus the inverse.
        shrunk -= where(used, problem.l2[j] * problem.tableau.matrix[j, j], 0.0)
    return count - where(problem.findings[IN_DOUBT] != 0.0, problem.findings[SHRUNK_DF], shrunk)


@kernel
def shrinkage_cost(system: Standard, problem: Quadratic, wanted: Mask) -> Lanes:
    """What the L1 penalties add to |y − Xb|² + Σ l2·b², where that is wanted; or else 0.

    It is sᵀ(XᵀX + l2)⁻¹s over the free terms, where s is l1 with the sign of each one's slope.
    """
    if not any_lane(wanted):
        return splat(0.0)
    for j in range(problem.point.size):
        problem.gradient[j] = problem.tableau.swept[j] * problem.signs[j] * problem.l1[j]
    newton_step(problem.tableau, problem.gradient, problem.step)
    cost = dot(problem.gradient, problem.step, problem.point.size)
    cost = where(problem.findings[IN_DOUBT] != 0.0, problem.findings[L1_COST], cost)
    return where(wanted, cost, 0.0)


@inlined
def _criterion(
    system: Standard, problem: Quadratic, floor: Lanes, kept: Lanes, bayesian: bool
) -> Lanes:
    """Fits that leave less than the floor are perfect but for rounding, and tie.

    With few spare rows the terms are judged unshrunk, since those criteria would blame the
    shrinkage on the choice of terms. That is exact for a lasso, and close for a net. Adding the
    cost leans towards the less shrunk of two that are otherwise alike.

    A crowded BIC counts the C(p, k) sets of k terms. With u of them kept there are C(p − u, k − u),
    which is k! / (k − u)! times as many, but for a constant.
    """
    left = find_residuals(system.root, problem.point, system.scratch)
    cost = shrinkage_cost(system, problem, is_wide(system) | is_crowded(system))
    unshrunk = maximum(left - cost, maximum(floor, CANCELLED * cost))
    df = free_terms(problem)
    criterion = normal_criterion(system, unshrunk, df, bayesian) + cost
    recounted = is_crowded(system) & (kept > 0.0)
    if bayesian and any_lane(recounted):
        more_sets = log_gamma_ratio(maximum(df - kept, 0.0) + 1.0, kept)
        criterion += where(recounted, 2.0 * more_sets, 0.0)
    return criterion


@inlined
def _shrinks_less(system: Standard, point: Vector, best: Vector, multiples: Vector) -> Mask:
    """Where a lasso's terms are judged unshrunk, and a later point has just those of the best.

    The two then tie, however little they are shrunk, and the later is the nearer to the data.
    """
    same = is_wide(system) | is_crowded(system)
    has_terms = no_lanes()
    if any_lane(same):
        for j in range(point.size):
            same &= ~((point[j] == 0.0) ^ (best[j] == 0.0))
            has_terms |= (point[j] != 0.0) & (multiples[j] != 0.0)
    return same & has_terms


class _Net(NamedTuple):
    penalty: Penalty
    system: Standard
    problem: Quadratic
    model: Model
    factors: Vector  # c
    multiples: Vector  # m
    held: Triangle  # the fold that is left out
    errors: Vector  # for each alpha, summed over the folds
    best: Vector  # the point of the best alpha so far


@inlined
def _solve_at(net: _Net, alpha: Lanes, restarts: bool, active: Mask, refinements: int) -> Mask:
    """From the last point. Returns where it has failed to end."""
    unit = l1_unit(net.system)
    set_penalty(net.penalty.ratio, alpha, unit, net.factors, net.multiples, net.problem)
    if restarts:
        restart_quadratic(net.system, net.problem)
    return solve_quadratic(net.system, net.problem, active, refinements)


@inlined
def _first_alpha(net: _Net, keeps: Mask) -> Lanes:
    """The least at which a lasso has only its kept terms: the largest gradient after those."""
    system = net.system
    gradient = net.problem.gradient
    fill(net.problem.point, 0.0)
    if any_lane(keeps):
        _solve_at(net, splat(INF), True, keeps, REFINEMENTS)
    find_gradient(system, net.problem.point, gradient)
    largest = splat(0.0)
    for j in range(net.factors.size):
        alpha = abs(gradient[j]) / net.factors[j] / l1_unit(system) / net.multiples[j]
        largest = maximum(largest, where(net.multiples[j] > 0.0, alpha, 0.0))
    return largest


@inlined
def _search_grid(
    net: _Net, tables: KernelTables, work: Work, position: int, live: Mask
) -> tuple[Lanes, Mask]:
    """Solve the grid without each fold in turn, and then with all the rows.

    Leaves the best alpha's point in `best`. Returns that alpha, and where the last solve failed.
    """
    penalty = net.penalty
    system = net.system
    problem = net.problem
    fits = fits_at(work, position)
    count = penalty.alphas.width
    find_penalty_factors(system, penalty.standardised, net.factors)
    kept = load_multiples(penalty, fits, net.multiples)
    largest = _first_alpha(net, live & (kept > 0.0)) if penalty.relative else splat(0.0)
    floor = where(is_wide(system), CANCELLED, minimum(rounding_share(system), CANCELLED))
    refinements = REFINEMENTS if count == 1 else 0
    least = splat(INF)
    best_alpha = splat(NAN)
    failed = no_lanes()
    for fold in range(tables.folds + 1):
        open_fold(tables, work, position, fold, net.model, system, net.held)
        find_penalty_factors(system, penalty.standardised, net.factors)
        fill(problem.point, 0.0)
        has_rows = live & (system.sizes[TOTAL_WEIGHT] > 0.0)
        for k in range(count):
            if system.stop[0]:
                return best_alpha, failed
            alpha = alpha_at(penalty, fits, k, largest)
            restarts = k == 0 or penalty.ratio < 1.0  # the tableau holds the L2 penalties
            failed = _solve_at(net, alpha, restarts, has_rows, refinements)
            if fold < tables.folds:
                net.errors[k] += held_out_error(tables, system, problem.point, net.held)
                continue
            score = net.errors[k]
            if count > 1 and not tables.folds:
                score = _criterion(system, problem, floor, kept, penalty.bayesian)
            to_beat = least * (1.0 - ERROR_TIE) if tables.folds else least - CRITERION_TIE
            better = (score < to_beat) | (k == 0)
            if penalty.ratio == 1.0 and not tables.folds:
                shrinks_less = _shrinks_less(system, problem.point, net.best, net.multiples)
                better |= shrinks_less & (score < INF)
            copy_where(better, problem.point, net.best)
            least = where(better, score, least)
            best_alpha = where(better, alpha, best_alpha)
    return best_alpha, failed


@inlined
def _fit_batch(
    net: _Net, tables: KernelTables, work: Work, position: int, live: Mask, out: Vector
) -> Mask:
    """Leaves the problem's point, and fills the statistics. Returns where there is no answer."""
    fill(net.errors, 0.0)
    fill(net.best, NAN)
    alpha, failed = _search_grid(net, tables, work, position, live)
    if net.penalty.alphas.width > 1:
        copy(net.best, net.problem.point)
        failed = _solve_at(net, alpha, True, live, REFINEMENTS)
    out[_ALPHA] = alpha
    out[_DF_EFFECTIVE] = free_terms(net.problem) + float(net.system.intercept)
    return failed | (live & (is_unscored(net.errors) | ~(alpha < INF)))


@entry
def fit_elastic_nets(
    arena: Arena, tables: KernelTables, work: Work, stop: Ints, penalty: Penalty
) -> int:
    size = tables.squares.coef.width - 1
    system = new_standard_for(arena, tables, stop)
    problem = new_quadratic(arena, size, 0)
    model = new_plain_model(arena, size + 1)
    solution = new_solution(arena, size + 1)
    factors = new_vector(arena, size)
    multiples = new_vector(arena, size)
    held = new_triangle(arena, size + 2)
    errors = new_vector(arena, penalty.alphas.width)
    best = new_vector(arena, size)
    out = new_vector(arena, tables.statistics.width)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    net = _Net(penalty, system, problem, model, factors, multiples, held, errors, best)
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        flags = open_system(tables, work, position, model, system)
        live = flags == 0
        if any_lane(live):
            flags |= choose(_fit_batch(net, tables, work, position, live, out), NOT_CONVERGED, 0)
        if stop[0]:
            return 0
        fits = fits_at(work, position)
        seen |= store_point(
            system, problem.point, solution, tables.results, fits, flags, out, tables.statistics
        )
    return seen
