"""The elastic net of a logistic or Poisson model (Friedman, Hastie and Tibshirani 2010).

With W the total weight, r the L1 ratio, and sⱼ and mⱼ regressor j's scale in the penalty and its
multiple of it, it minimises

    deviance / 2 + alpha·W·Σ mⱼ·(r·|sⱼβⱼ| + (1 − r)·(sⱼβⱼ)² / 2).

Each step puts Newton's quadratic in place of the deviance, and solves that elastic net exactly
(`elastic_net.py`). A step that raises the objective is halved.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, no_lanes, splat, sqrt, where
from ..._jit.views import (
    Arena,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    copy_where,
    dot,
    fill,
    new_triangle,
    new_vector,
    submatrix,
)
from ..._kernels.batch.problems import BLOCK, Problems
from ..._kernels.linalg.qr import absorb
from ..._kernels.math.elementary import INF
from ..._kernels.math.families import inverse_link
from ..._kernels.quadratic.active_set import drop_rounding, restart_quadratic, solve_quadratic
from ..._kernels.quadratic.criteria import is_wide
from ..._kernels.quadratic.problem import Quadratic, new_quadratic
from ..._kernels.quadratic.system import (
    TOTAL_WEIGHT,
    Standard,
    factor_semidefinite,
    find_residuals,
    make_standard,
    new_standard,
)
from ..._kernels.quadratic.tableau import SAFE_PIVOT
from ..._kernels.refit.halving import (
    accept_anyway,
    conclude_step,
    is_halving,
    judge_trial,
    start_iteration,
    with_loss,
)
from ..._kernels.refit.reweigh import CanonicalRows, find_loss, reweigh, total_weight
from .elastic_net import free_terms, set_penalty, shrinkage_cost

# On a step's mean squared change in the linear predictor, under the working weights.
FINAL_TOLERANCE = 1e-15
PATH_TOLERANCE = 1e-5  # for a fit that is only scored, and whose last step squares that
_MOST_STEPS = 200
_LOSS_ROUNDING = 1e-12  # the objective may rise by this share of its terms' size
_CONSTANT = 1e-6  # a column that varies by less than this share of its distance from the origin


class Net(NamedTuple):
    """The scratch of a tile's fits. Its coefficients belong to the rescaled columns."""

    system: Standard  # the quadratic in place of the deviance
    problem: Quadratic
    coef: Vector  # the level at the origin, and the slopes
    trial: Vector
    scales: Vector  # s
    factors: Vector  # s, for the system's columns of length 1
    multiples: Vector  # m
    triangle: Triangle  # of the information, by QR


class Strength(NamedTuple):
    ratio: float  # r
    total: Lanes  # alpha·W


class Descent(NamedTuple):
    """Where each lane's steps have ended. The last three are from its own last quadratic."""

    loss: Lanes  # as `find_loss`
    df: Lanes  # as `free_terms`
    shrinkage: Lanes  # as `shrinkage_cost`, for a wide design; otherwise 0
    failed: Mask  # it is no optimum


@inlined
def new_net(arena: Arena, problems: Problems, intercept: bool) -> Net:
    size = problems.regressors
    return Net(
        new_standard(arena, size, intercept, problems.stop, True),
        new_quadratic(arena, size, 0),
        new_vector(arena, size + 1),
        new_vector(arena, size + 1),
        new_vector(arena, size),
        new_vector(arena, size),
        new_vector(arena, size),
        new_triangle(arena, size + 1),
    )


@inlined
def _penalty_at(strength: Strength, net: Net, coef: Vector) -> Lanes:
    ratio = strength.ratio
    total = splat(0.0)
    for j in range(net.scales.size):
        size = abs(coef[j + 1]) * net.scales[j]
        charged = where(size == 0.0, 0.0, size * net.multiples[j])  # which may be infinite
        total = fma(charged, fma(0.5 * (1.0 - ratio), size, ratio), total)
    return where(total == 0.0, 0.0, strength.total * total)  # the strength may be infinite


@kernel
def _refactor_by_qr(rows: CanonicalRows, active: Mask, lower: Triangle, triangle: Triangle) -> None:
    """Where the information's products have all but lost a column, factor the rows instead."""
    lost = no_lanes()
    for j in range(1, triangle.size):
        lost |= active & (lower[j, j] * lower[j, j] < SAFE_PIVOT * dot(lower[j], lower[j], j + 1))
    if not any_lane(lost):
        return
    fill(cells(triangle), 0.0)
    for start in range(0, rows.etas.size, BLOCK):
        block = submatrix(rows.block, 0, triangle.size, min(BLOCK, rows.etas.size - start))
        for i in range(block.width):
            weight = rows.weights[start + i]
            slope = inverse_link(rows.link, rows.etas[start + i]).slope
            block[0, i] = where(weight != 0.0, sqrt(weight * slope), 0.0)
            for j in range(1, triangle.size):
                block[j, i] = block[0, i] * rows.columns[j, start + i]
        absorb(triangle, block, 0, triangle.size, False)
    copy_where(lost, cells(triangle), cells(lower))


@inlined
def _find_quadratic(rows: CanonicalRows, net: Net, precise: Mask) -> tuple[Lanes, Lanes]:
    """Newton's, at the coefficients. Returns the level's score and information.

    It is least squares that the present slopes fit exactly, plus the slopes' score as a linear
    term. So no working response is formed, which a tiny weight would make huge.
    """
    system = net.system
    problem = net.problem
    lower = system.lower
    size = net.scales.size
    reweigh(rows, lower)  # the information, and the scores as its last row
    score = lower[size + 1, 0]
    information = lower[0, 0]
    for j in range(size):
        centre = lower[j + 1, 0] / information if system.intercept else splat(0.0)
        problem.extra[j] = fma(-centre, score, lower[size + 1, j + 1])
    fill(lower[size + 1], 0.0)
    factor_semidefinite(lower)
    _refactor_by_qr(rows, precise, lower, net.triangle)

    make_standard(system, _CONSTANT)
    for j in range(size):
        problem.point[j] = net.coef[j + 1] * system.units[j]
        problem.extra[j] /= system.units[j]
        add_multiple(problem.point[j], system.root[j], system.root[size], j + 1)
        net.factors[j] = net.scales[j] / system.units[j]
    return score, information


@inlined
def _propose(
    net: Net, strength: Strength, score: Lanes, information: Lanes, active: Mask
) -> tuple[Lanes, Mask]:
    """Put the penalised minimum of the quadratic in the trial.

    Returns the step's mean squared change in the linear predictor, and where the solver has failed.
    """
    system = net.system
    problem = net.problem
    set_penalty(strength.ratio, strength.total, 1.0, net.factors, net.multiples, problem)
    restart_quadratic(system, problem)
    unsolved = solve_quadratic(system, problem, active, 0)
    drop_rounding(problem)

    shift = score / information if system.intercept else splat(0.0)
    net.trial[0] = net.coef[0] + shift
    for j in range(net.scales.size):
        net.trial[j + 1] = problem.point[j] / system.units[j]
        net.trial[0] = fma(net.coef[j + 1] - net.trial[j + 1], system.means[j], net.trial[0])
    squares = find_residuals(system.root, problem.point, system.scratch)
    return fma(shift, shift, squares / information), unsolved


@kernel
def descend(
    rows: CanonicalRows, net: Net, strength: Strength, tolerance: float, loss: Lanes, active: Mask
) -> Descent:
    """From `find_loss` at the coefficients."""
    coef = net.coef
    trial = net.trial
    weight = total_weight(rows)
    df = shrinkage = splat(0.0)
    failed = no_lanes()
    iteration = start_iteration(active, INF)
    while any_lane(iteration.active) and not net.system.stop[0]:
        iteration = with_loss(iteration, loss + _penalty_at(strength, net, coef))
        # A wide design always loses columns, so along its path QR is not worth its cost.
        precise = iteration.active & (~is_wide(net.system) | (tolerance < PATH_TOLERANCE))
        score, information = _find_quadratic(rows, net, precise)
        change, unsolved = _propose(net, strength, score, information, iteration.active)
        copy_where(~iteration.active, coef, trial)
        size = net.system.sizes[TOTAL_WEIGHT] + weight
        while True:
            loss = find_loss(rows, trial, False)
            penalised = loss + _penalty_at(strength, net, trial)
            iteration = judge_trial(iteration, penalised, size, _LOSS_ROUNDING)
            halving = is_halving(iteration)
            if not any_lane(halving):
                break
            for j in range(coef.size):
                trial[j] = where(halving, 0.5 * (trial[j] + coef[j]), trial[j])
        copy(trial, coef)
        stepped = iteration.active
        iteration = conclude_step(accept_anyway(iteration), change <= tolerance, _MOST_STEPS)

        ended = stepped & ~iteration.active
        if any_lane(ended):  # the other lanes' next step will overwrite their quadratic
            df = where(ended, free_terms(net.problem), df)
            shrinkage += shrinkage_cost(net.system, net.problem, ended & is_wide(net.system))
            failed |= ended & unsolved
    return Descent(loss, df, shrinkage, failed | iteration.active | iteration.failed)
