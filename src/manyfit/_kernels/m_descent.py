"""One Newton iteration for GLMs and M-estimators.

A method supplies each row's weight, score and loss.
"""

from typing import NamedTuple

from .elementary import INF, LOG_2, log, multiply_in
from .families import (
    BINOMIAL,
    LOG,
    LOGIT,
    NEGATIVE_BINOMIAL,
    NO_FAMILY,
    POISSON,
    Family,
    is_canonical,
    link_exponential,
    mean_from,
    unit_deviance,
    working,
)
from .jit import inlined, kernel
from .lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    lane_max,
    lane_sum,
    maximum,
    splat,
    sqrt,
    where,
)
from .model import Model
from .problems import Problems
from .ranks import percentile
from .resident import (
    EXTRA,
    RESIDUAL,
    RESPONSE,
    STATE,
    WEIGHT,
    Resident,
    Solver,
    combine,
    factor_weighted,
    over_rows,
    project,
    solve_weighted,
)
from .results import NOT_CONVERGED, POSTPONED, SEPARATED
from .views import Arena, Matrix, Vector, new_matrix, part

LOSSES = ("huber", "tukey")
HUBER, TUKEY = range(len(LOSSES))
ETA, ROOT, SCORE, LOG_Y, STATES_END = range(STATE, STATE + 5)
STATES = STATES_END - STATE
MAD_OF_NORMAL = 0.6744897501960817
VANISHING_SCALE = 1e-11  # of the least-squares residuals: most rows then lie exactly on the fit
_MOST_HALVINGS = 40
_ROUNDING = 1e-27  # the share of Σ weight·η² below which a decrement is rounding noise
_ON_THE_PLANE = 1e-9  # a separating direction moves the other rows less than this share


class Method(NamedTuple):
    family: Family  # or NO_FAMILY, with the loss in the link's place
    tuning: float  # an M-estimator's constant, or a GLM's dispersion: negative to estimate it
    max_iter: int
    patient: bool  # whether to wait for slow lanes


class Progress(NamedTuple):
    loss: Lanes
    nuisance: Lanes  # the MAD scale, or the negative binomial's dispersion
    iterations: Lanes
    flags: Integers


@inlined
def m_terms(loss: int, tuning: float, u: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """ψ(u)/u, ψ′(u) and ρ(u)."""
    size = abs(u)
    inside = size <= tuning
    if loss == HUBER:
        rho = where(inside, 0.5 * u * u, tuning * (size - 0.5 * tuning))
        return where(inside, 1.0, tuning / size), where(inside, 1.0, 0.0), rho
    room = where(inside, 1.0 - (u / tuning) * (u / tuning), 0.0)
    return (
        room * room,
        room * fma(5.0, room, -4.0),
        tuning * tuning / 6.0 * (1.0 - room * room * room),
    )


@inlined
def _mad(rows: Resident, count: Lanes, guess: Lanes, active: Mask) -> Lanes:
    data = rows.data
    for i in range(data.width):
        data[ROOT, i] = where(data[WEIGHT, i] != 0.0, abs(data[RESIDUAL, i] - data[ETA, i]), INF)
    return (
        percentile(data[ROOT], count, 0.5, guess * MAD_OF_NORMAL, active, rows.spread)
        / MAD_OF_NORMAL
    )


@inlined
def _weigh_family(
    model: Family, rows: Resident, dispersion: Lanes, expected: bool
) -> tuple[Lanes, Lanes]:
    data, loss, size, chances = rows.data, splat(0.0), splat(0.0), (splat(1.0), splat(0.0))
    unit = 1.0 if 0 < model.link <= LOG else 0.0  # these links round η as if it were at least 1
    for i in range(data.width):  # in a loop of their own, several rows' exponentials overlap
        data[ROOT, i] = link_exponential(model.link, data[ETA, i])
    for i in range(data.width):
        prior, eta, y = data[WEIGHT, i], data[ETA, i], data[RESPONSE, i]
        mean, present = mean_from(model.link, eta, data[ROOT, i]), prior != 0.0
        row = working(model, y, mean, dispersion)
        weight = row.weight if expected else where(row.curvature > 0.0, row.curvature, row.weight)
        weight = where(present, prior * weight, 0.0)
        data[ROOT, i], data[SCORE, i] = sqrt(weight), where(present, prior * row.score, 0.0)
        size = fma(weight, fma(eta, eta, unit), size)
        if model.family == NEGATIVE_BINOMIAL:  # its deviance is a difference of terms as large as y
            size = fma(prior, y, size)
        if model.family == BINOMIAL:
            single = (prior == 1.0) & (y * (1.0 - y) == 0.0)
            chances = multiply_in(
                chances, where(single, where(y > 0.0, mean.value, mean.complement), 1.0)
            )
            present &= ~single
            if not any_lane(present):
                continue
        ratio = data[LOG_Y, i] - eta if model.link == LOG else log(y / mean.value)
        loss += where(present, prior * unit_deviance(model.family, y, mean, ratio, dispersion), 0.0)
    return over_rows(rows, loss - 2.0 * fma(chances[1], LOG_2, log(chances[0]))), over_rows(
        rows, size
    )


@kernel
def weigh(method: Method, rows: Resident, nuisance: Lanes, expected: bool) -> tuple[Lanes, Lanes]:
    """Fill ROOT and SCORE from ETA. Returns the loss, and the size that its rounding goes by.

    A GLM's weights are the observed information where that is positive, unless `expected`.
    """
    data, model, loss = rows.data, method.family, splat(0.0)
    if model.family == NO_FAMILY:
        reciprocal = 1.0 / nuisance
        for i in range(data.width):
            residual = data[RESIDUAL, i] - data[ETA, i]
            weight, _, rho = m_terms(model.link, method.tuning, residual * reciprocal)
            data[ROOT, i], data[SCORE, i], loss = sqrt(weight), weight * residual, loss + rho
        return over_rows(rows, loss), splat(1e-3)
    # As constants, the commonest models get loops with no branches.
    if model.link == LOGIT:
        return _weigh_family(Family(BINOMIAL, LOGIT), rows, nuisance, True)
    if is_canonical(model):
        return _weigh_family(Family(POISSON, LOG), rows, nuisance, True)
    return _weigh_family(model, rows, nuisance, expected)


@inlined
def _separates(family: int, rows: Resident, step: Vector) -> Mask:
    """Whether going on along the step for ever would improve some rows and harm none."""
    data, gain, harm = rows.data, splat(0.0), splat(0.0)
    combine(rows, step, part(step, 0, 0), data[SCORE])
    for i in range(data.width):
        y, change = data[RESPONSE, i], data[SCORE, i]
        towards = where(
            y == 0.0, -change, where((y == 1.0) & (family == BINOMIAL), change, -abs(change))
        )
        gain, harm = maximum(gain, towards), maximum(harm, -towards)
    if rows.spread:
        gain, harm = lane_max(gain), lane_max(harm)
    return (harm < _ON_THE_PLANE * gain) & (gain > 1e-3)


@inlined
def new_steps(arena: Arena, terms: int) -> Matrix:
    return new_matrix(arena, 3, terms)


@kernel
def descend(
    problems: Problems,
    method: Method,
    rows: Resident,
    model: Model,
    solver: Solver,
    count: Lanes,
    tolerance: Lanes,
    active: Mask,
    start: Progress,
    coef: Vector,
    steps: Matrix,
) -> Progress:
    """Iterate the active lanes from `coef` until Newton's decrement is within the tolerance.

    If the start's loss is finite, `steps[0]` has led to `coef` from a point of that loss.
    An M-estimator's tolerance is in units of its squared scale. ETA and the solver are left as
    they were before each lane's last, negligible step, which `steps[0]` holds.
    """
    data, family, terms = rows.data, method.family, coef.size
    step, fresh = part(steps[0], 0, terms), part(steps[1], 0, terms)
    robust, bounded = family.family == NO_FAMILY, family.family > 0 and 0 < family.link <= LOG
    loss, nuisance, iterations, flags = start
    decrement, halvings, crowded, wanted = splat(INF), splat(0.0), 0, active
    for j in range(terms):
        step[j] = where(active & (loss == INF), 0.0, step[j])
    for rounds in range(method.max_iter * _MOST_HALVINGS):
        running = lane_sum(where(active, 1.0, 0.0))[0]
        crowded = rounds if running > 2 else crowded
        if running == 0 or problems.stop[0]:
            break
        if not method.patient and rounds > crowded + max(crowded // 2, 4):
            return Progress(loss, nuisance, iterations, flags | choose(active, POSTPONED, 0))
        combine(rows, coef, data[EXTRA], data[ETA])
        if robust:
            nuisance = where(active, _mad(rows, count, nuisance, active), nuisance)
            active &= nuisance > VANISHING_SCALE
        trial, size = weigh(method, rows, nuisance, False)
        factor_weighted(rows, data[ROOT], model, wanted, solver)
        project(rows, data[SCORE], fresh)
        predicted = solve_weighted(solver, fresh)
        worse = active & ~(((trial <= fma(1e-13, loss + size, loss)) | robust) & (predicted < INF))
        taken, slow = active & ~worse, predicted > 0.05 * decrement
        loss, decrement = where(taken, trial, loss), where(taken, predicted, decrement)
        iterations = iterations + where(taken, 1.0, 0.0)
        halvings = where(worse, halvings + 1.0, 0.0)
        done = taken & (
            predicted
            <= fma(_ROUNDING, size, tolerance * nuisance * nuisance if robust else tolerance)
        )
        if bounded and any_lane(taken & slow & (iterations > 2.0)):
            flags |= choose(
                taken & slow & (iterations > 2.0) & _separates(family.family, rows, fresh),
                SEPARATED,
                0,
            )
        stuck = active & ~done & ((iterations >= method.max_iter) | (halvings >= _MOST_HALVINGS))
        flags |= choose(stuck & ((flags & SEPARATED) == 0), NOT_CONVERGED, 0)
        active &= ~done & ((flags & (SEPARATED | NOT_CONVERGED)) == 0)
        for j in range(terms):
            step[j] = where(taken, fresh[j], where(worse, 0.5 * step[j], step[j]))
            coef[j] += where(active & taken, step[j], where(active & worse, -step[j], 0.0))
    return Progress(loss, nuisance, iterations, flags)
