"""The criterion of a mixed model of trials or counts, by Laplace's method, and its exact gradient.

The linear predictor is η = offset + Xβ + Au, with A = ZΛ, u ~ N(0, I) and the canonical link. The
modes û minimise D(u) = deviance + |u|², whose Hessian there is 2H, with H = I + AᵀWA. Less a
constant, −2 × the log-likelihood is about

    D(û) + log|H|

which `quadrature.py` can correct (Pinheiro and Chao 2006, Journal of Computational and Graphical
Statistics 15, 58–81). Both β and Λ are searched for. A negative binomial's link is the logarithm,
and its W is the observed information, as in glmmTMB.

The gradient is first found with the modes held. They move by dû = H⁻¹(dAᵀs − AᵀW·dη), where s is
the rows' scores and dη is the change at fixed u. So one solve with H, for the adjoint, allows for
their move under every parameter.
"""

import math

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, fma, lane_sum, no_lanes, splat, where
from ...._jit.views import add_multiple, add_product, copy, fill, subtract_product
from ...linalg.dense import inner
from ...linalg.qr import long_dot
from ...math.elementary import INF, NAN, exp
from ...math.families import LOGIT
from ...refit.halving import conclude_step, judge_trial, start_iteration
from ...refit.newton import ETA, ROOT, SCORE, weigh
from ...refit.resident import EXTRA, RESPONSE, WEIGHT
from ..components import DETAILED, Components, profile
from ..equations import (
    add_effects,
    clear_floats,
    factor_equations,
    gather_effects,
    invert_equations,
    solve_equations,
    solve_inverted,
    sum_by_effect,
)
from ..problem import (
    ADJOINT,
    BY_PREDICTOR,
    FIXED_PART,
    MEAN_SCORE,
    MODE_SCORE,
    MODE_STEP,
    MODES,
    SHRUNK_MEAN,
    TEMPORARY,
    Problem,
    find_products,
)
from .dispersion import ALPHA, BY_ALPHA, deviance_by_dispersion, is_overdispersed
from .quadrature import has_nodes, integrate_groups

_MOST_STEPS = 200
_ROUNDING = 1e-12  # of D, as a share of its terms
# The modes are found once Newton's decrement is below this, plus a share of the deviance's terms.
_TOLERANCE = 1e-25
_TOLERANCE_SHARE = 1e-29
_NEARLY_THERE = 1e-14  # below this, a decrement that falls less than tenfold is rounding


@inlined
def _is_stale(problem: Problem, value: float) -> bool:
    """Whether D is so large that the modes belong to a distant trial, and zero is nearer."""
    return value > 1e3 * problem.vectors.width + 10.0 * problem.unit**2


@inlined
def weigh_rows(problem: Problem) -> tuple[Lanes, Lanes]:
    """As `weigh`, with the observed information."""
    return weigh(problem.family, problem.rows, problem.dispersion.state[ALPHA], False)


@kernel
def newton_step(problem: Problem) -> tuple[float, float]:
    """Factor H at the system's weights, and find MODE_STEP. Returns log|H| and the decrement."""
    system = problem.system
    data = problem.rows.data
    step = problem.vectors[MODE_STEP]
    score = problem.vectors[MODE_SCORE]
    log_determinant = factor_equations(system)
    for e in range(score.size):
        score[e] = -problem.vectors[MODES, e]
    sum_by_effect(system, data[SCORE], score)
    for e in range(score.size):
        step[e] = score[e]
    solve_equations(system, step)
    return log_determinant, inner(step, score, step.size)


@kernel
def find_modes(problem: Problem) -> float:
    """Newton's method with halving, from the last modes. Returns D(û) + log|H|, or NaN."""
    data = problem.rows.data
    modes = problem.vectors[MODES]
    step = problem.vectors[MODE_STEP]
    last_decrement = INF
    restarted = False
    iteration = start_iteration(True, INF)
    while iteration.active[0]:
        copy(data[FIXED_PART], data[ETA])
        add_effects(problem.system, modes, data[ETA])
        deviance, size = weigh_rows(problem)
        value = deviance[0] + inner(modes, modes, modes.size)
        if iteration.steps[0] == 0.0:
            if not restarted and (math.isnan(value) or _is_stale(problem, value)):
                clear_floats(modes)
                restarted = True
                continue
            if not value < INF:
                return NAN
        iteration = judge_trial(iteration, value if value < INF else NAN, size, _ROUNDING)
        if iteration.accepted[0]:
            for i in range(data.width):
                problem.system.weights[i] = data[ROOT, i] * data[ROOT, i]
            log_determinant, decrement = newton_step(problem)
            if not abs(decrement) < INF:
                return NAN
            stalled = 0.1 * last_decrement < decrement < _NEARLY_THERE
            if stalled or decrement <= _TOLERANCE + _TOLERANCE_SHARE * size[0]:
                return value + log_determinant
            last_decrement = decrement
            for e in range(modes.size):
                modes[e] += step[e]
        else:
            for e in range(modes.size):
                step[e] *= 0.5
                modes[e] -= step[e]
        iteration = conclude_step(iteration, no_lanes(), _MOST_STEPS)
    return NAN


@inlined
def differentiate_determinant(problem: Problem) -> None:
    """At fixed η, log|H| changes with row i of A by 2wᵢH⁻¹aᵢ, and with wᵢ by aᵢᵀH⁻¹aᵢ.

    They are left in the `row_gradients` and in BY_PREDICTOR.
    """
    system = problem.system
    data = problem.rows.data
    invert_equations(system)
    for i in range(data.width):
        leverage = splat(0.0)
        for j in range(system.z.size):
            leverage = fma(system.scaled[j, i], system.row_gradients[j, i], leverage)
            system.row_gradients[j, i] *= 2.0 * system.weights[i]
        data[BY_PREDICTOR, i] = leverage


@inlined
def _chain_weights(problem: Problem) -> None:
    """Turn BY_PREDICTOR from derivatives by the weights into those by η."""
    data = problem.rows.data
    for i in range(data.width):
        mean = data[RESPONSE, i] - data[SCORE, i] / data[WEIGHT, i]
        log_slope = 1.0 - 2.0 * mean if problem.family.link == LOGIT else splat(1.0)
        change = problem.system.weights[i] * log_slope * data[BY_PREDICTOR, i]
        data[BY_PREDICTOR, i] = where(data[WEIGHT, i] != 0.0, change, 0.0)


@inlined
def _chain_overdispersed_weights(problem: Problem, by_laplace: bool) -> None:
    """As `_chain_weights`, for w = μ(1 + αy)/(1 + αμ)². BY_ALPHA gains their change with α, and
    the deviance's unless quadrature has averaged that.
    """
    data = problem.rows.data
    alpha = problem.dispersion.state[ALPHA]
    by_alpha = splat(0.0)
    for i in range(data.width):
        present = data[WEIGHT, i] != 0.0
        y = data[RESPONSE, i]
        mean = exp(data[ETA, i])
        shrunk = data[SHRUNK_MEAN, i] = where(present, mean / fma(mean, alpha, 1.0), 0.0)
        by_log_weight = where(present, problem.system.weights[i] * data[BY_PREDICTOR, i], 0.0)
        data[BY_PREDICTOR, i] = by_log_weight * (1.0 - 2.0 * alpha * shrunk)
        by_alpha += by_log_weight * (y / fma(y, alpha, 1.0) - 2.0 * shrunk)
        if by_laplace:
            by_alpha += where(
                present, data[WEIGHT, i] * deviance_by_dispersion(y, mean, alpha), 0.0
            )
    problem.dispersion.state[BY_ALPHA] += lane_sum(by_alpha)[0]


@inlined
def _allow_for_modes(problem: Problem, inverted: bool) -> None:
    """Add what the modes' own move does. ADJOINT holds the derivative by them at fixed weights."""
    system = problem.system
    data = problem.rows.data
    adjoint = problem.vectors[ADJOINT]
    sum_by_effect(system, data[BY_PREDICTOR], adjoint)
    if inverted:
        solve_inverted(system, adjoint, problem.vectors[MODE_STEP])
    else:
        solve_equations(system, adjoint)
    fill(data[TEMPORARY], 0.0)
    add_effects(system, adjoint, data[TEMPORARY])
    subtract_product(system.weights, data[TEMPORARY], data[BY_PREDICTOR])
    for j in range(system.z.size):
        add_product(data[SCORE], system.row_effects[j], system.row_gradients[j])
    if is_overdispersed(problem.family):  # a score changes with α by −s·μ/(1 + αμ)
        for i in range(data.width):
            data[TEMPORARY, i] *= data[SHRUNK_MEAN, i]
        problem.dispersion.state[BY_ALPHA] -= long_dot(data[TEMPORARY], data[SCORE], True)[0]


@kernel
def set_fixed_part(problem: Problem, parts: Components) -> None:
    """From the coefficients, which are the optimiser's last parameters."""
    basis = problem.rows.basis
    data = problem.rows.data
    trial = parts.newton.trial
    first = trial.size - basis.size
    copy(data[EXTRA], data[FIXED_PART])
    for j in range(basis.size):
        add_multiple(trial[first + j] * problem.unit, basis[j], data[FIXED_PART], data.width)


@kernel
def chain_predictor(problem: Problem, parts: Components) -> None:
    """Carry BY_PREDICTOR to β, and to the rows of A, by which η changes as the modes do."""
    system = problem.system
    basis = problem.rows.basis
    by_predictor = problem.rows.data[BY_PREDICTOR]
    gradient = parts.newton.gradient
    first = gradient.size - basis.size
    gather_effects(system, problem.vectors[MODES])
    for j in range(system.z.size):
        add_product(by_predictor, system.row_effects[j], system.row_gradients[j])
    for j in range(basis.size):
        gradient[first + j] = problem.unit * long_dot(basis[j], by_predictor, True)


@inlined
def glm_criterion(problem: Problem, parts: Components, mode: int) -> Lanes:
    """Leaves the `row_gradients`, and the derivatives by β in the optimiser's gradient.

    H is left inverted by Laplace's method, and factored by quadrature.
    """
    data = problem.rows.data
    set_fixed_part(problem, parts)
    value = find_modes(problem)
    if not abs(value) < INF:
        clear_floats(problem.vectors[MODES])
        return splat(NAN)
    if mode & DETAILED:
        find_products(problem, parts, False)
        profile(parts, mode)

    clear_floats(problem.vectors[ADJOINT])
    by_laplace = not has_nodes(problem.quadrature)
    if by_laplace:
        differentiate_determinant(problem)
    else:
        value += integrate_groups(problem)
    if is_overdispersed(problem.family):
        _chain_overdispersed_weights(problem, by_laplace)
    else:
        _chain_weights(problem)
    _allow_for_modes(problem, by_laplace)

    # The deviance changes with η by −2s.
    add_multiple(-2.0, data[SCORE if by_laplace else MEAN_SCORE], data[BY_PREDICTOR], data.width)
    chain_predictor(problem, parts)
    return splat(value)
