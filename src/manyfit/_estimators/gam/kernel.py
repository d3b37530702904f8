"""An additive model, as ridge penalties on blocks of columns.

Each smooth is a P-spline (Eilers and Marx 1996), written so that its penalty on second differences
is a ridge. The coefficients minimise deviance + Σ λ‖β‖². Before each Newton step the λ are chosen
again, by REML on that step's working model (`penalties.py`), as in Wood, Goude and Shaw (2015).

The covariance is the Bayesian one, scale·(H + S)⁻¹, plus what `uncertainty.py` adds for a faint
smooth. A Gaussian's scale is rss / (n − the trace of the hat matrix), and any other's is 1.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    maximum,
    no_lanes,
    splat,
    splat_int,
    sqrt,
    where,
)
from ..._jit.memory import load_rows, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Table,
    Vector,
    cells,
    copy,
    dot,
    fill,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.batch.results import (
    ALIASED,
    CENTRED,
    EXPLAINED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    RANK_SHIFT,
    RESIDUAL_NORM,
    TOO_FEW_ROWS,
    Results,
    Solution,
    new_solution,
)
from ..._kernels.inference.model import new_plain_model
from ..._kernels.linalg.triangular import invert_row
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.math.families import IDENTITY
from ..._kernels.optimise.driver import Newton, new_newton
from ..._kernels.refit.halving import (
    Iteration,
    accept_anyway,
    conclude_step,
    is_halving,
    judge_trial,
    start_iteration,
    with_loss,
)
from ..._kernels.refit.resident import close_fits, from_origin
from ..._kernels.refit.reweigh import (
    CanonicalRows,
    find_loss,
    flat_intercept,
    load_canonical_rows,
    new_canonical_rows,
    reweigh,
    total_weight,
)
from .criterion import MOST_LOG_PENALTY, Smooths, WorkingModel
from .penalties import choose_penalties, find_better_optimum, search_grid
from .uncertainty import allow_for_penalties, new_mixture

STATISTICS = "error_scale", "df_effective", "df_resid", "loss", "iterations"  # loss: the deviance
_ERROR_SCALE, _DF_EFFECTIVE, _DF_RESID, _DEVIANCE, _ITERATIONS = range(len(STATISTICS))

_SEARCHES = 3  # the first steps, which start from a grid; a Gaussian's working model needs only one
_MOST_RESTARTS = 4  # two working models may each prefer the other's optimum
# For the coefficients.
_TOLERANCE = 1e-9  # on Newton's decrement, over the scale
_LOSS_ROUNDING = 1e-10
# A Gaussian fit is perfect if its loss is under these shares of the first, and of Σ weight·mean².
PERFECT = 1e-14
MEAN_ROUNDING = 1e-28
_LEAST_DF_RESID = 0.5
_DEPENDENCE_TOLERANCE = 1e6  # the reciprocal of the share of its length that aliases a term
_LEAST_SQUARE = 1e-200  # keeps that finite for a column of zeros


class Kept(NamedTuple):
    """Tables with a row for each fit. The last three are its working model, for tests of curves."""

    meat: Table
    information: Table
    scores: Table
    ridges: Table


class _Start(NamedTuple):
    """A fit's rows, and its constant model."""

    count: Lanes
    loss: Lanes
    perfect_loss: Lanes  # no more than this is a perfect fit's
    flags: Integers


@inlined
def _begin(
    problems: Problems, method: Smooths, rows: CanonicalRows, invalid: Mask, coef: Vector
) -> _Start:
    count = splat(0.0)
    for i in range(rows.weights.size):
        count += where(rows.weights[i] != 0.0, 1.0, 0.0)
        invalid |= (rows.weights[i] < 0.0) | (rows.weights[i] == INF)
    unpenalised = 0
    for j in range(coef.size):
        unpenalised += method.owners[j] < 0
    too_few = count < max(problems.min_obs, unpenalised + 1)
    flags = choose(invalid, INVALID_DATA, choose(too_few, TOO_FEW_ROWS, 0))
    total = total_weight(rows)
    mean = dot(rows.weights, rows.columns[coef.size], rows.weights.size) / total
    fill(coef, 0.0)
    coef[0] = flat_intercept(rows, coef.size)
    loss = find_loss(rows, coef, False)
    return _Start(count, loss, fma(PERFECT, loss, MEAN_ROUNDING * total * mean * mean), flags)


@inlined
def _is_perfect(method: Smooths, start: _Start, loss: Lanes) -> Mask:
    return (loss <= start.perfect_loss) & (method.link == IDENTITY)


@inlined
def _decrement(model: WorkingModel) -> Lanes:
    """The step times the penalised score."""
    terms = model.coef.size
    total = splat(0.0)
    for j in range(terms):
        score = fma(-model.ridges[j], model.coef[j], model.products[terms, j])
        total = fma(model.step[j], score, total)
    return total


@inlined
def _halve_until_no_worse(
    rows: CanonicalRows, model: WorkingModel, iteration: Iteration, trial: Vector
) -> Iteration:
    """Take the step. The iteration's loss has no penalty, so a trial is charged for its change."""
    coef = model.coef
    loss = iteration.loss
    halving = True
    while halving:
        change = splat(0.0)
        for j in range(trial.size):
            trial[j] = coef[j] + where(iteration.active, iteration.share * model.step[j], 0.0)
            change = fma(0.5 * model.ridges[j] * (trial[j] + coef[j]), trial[j] - coef[j], change)
        loss = find_loss(rows, trial, False)
        iteration = judge_trial(iteration, loss + change, model.products[0, 0], _LOSS_ROUNDING)
        halving = any_lane(is_halving(iteration)) and not model.stop[0]
    copy(trial, coef)
    return with_loss(accept_anyway(iteration), loss)


@inlined
def _resume(iteration: Iteration, lanes: Mask, max_iter: int) -> Iteration:
    """Those that have no steps left fail."""
    _, _, failed, loss, share, steps = iteration
    resumed = Iteration(lanes, no_lanes(), failed, loss, share, steps)
    return conclude_step(resumed, no_lanes(), max_iter)


@inlined
def _iterate(
    method: Smooths,
    rows: CanonicalRows,
    model: WorkingModel,
    newton: Newton,
    start: _Start,
    trial: Vector,
) -> tuple[Iteration, Mask]:
    """Choose the penalties and take a step, in turn. Also returns where both have settled.

    A fit that has settled goes on if its working model has a better optimum. The products are left
    at the last coefficients.
    """
    begun = (start.flags == 0) & (abs(model.coef[0]) < INF)
    iteration = start_iteration(begun, start.loss)
    fill(newton.trial, 0.0)
    reweigh(rows, model.products)
    searches = 1 if method.link == IDENTITY else _SEARCHES
    unswept = begun
    restarts = 0
    turn = 0
    while any_lane(iteration.active) and not model.stop[0]:
        if turn < searches and restarts == 0:
            search_grid(method, model, newton, start.count, iteration.active)
        chosen = choose_penalties(method, model, newton, start.count, iteration.active)
        scale = 2.0 * iteration.loss / start.count if method.link == IDENTITY else splat(1.0)
        converged = (_decrement(model) <= _TOLERANCE * scale) & chosen & (turn > 0)
        iteration = _halve_until_no_worse(rows, model, iteration, trial)
        finished = converged | _is_perfect(method, start, iteration.loss)
        iteration = conclude_step(iteration, finished, method.max_iter)
        reweigh(rows, model.products)
        turn += 1
        if not any_lane(iteration.active) and restarts < _MOST_RESTARTS:
            unswept &= ~iteration.failed & ~_is_perfect(method, start, iteration.loss)
            scratch = part(trial, 0, method.blocks)
            unswept = find_better_optimum(method, model, newton, start.count, unswept, scratch)
            iteration = _resume(iteration, unswept, method.max_iter)
            restarts += 1
    return iteration, begun & ~iteration.failed


@inlined
def _invert_factor(model: WorkingModel) -> Integers:
    """With a negative diagonal for each aliased term, as results have it. Returns the rank."""
    rank = splat_int(0)
    for j in range(model.coef.size):
        aliased = model.lower[j, j] == 0.0
        marker = -_DEPENDENCE_TOLERANCE / sqrt(maximum(model.products[j, j], _LEAST_SQUARE))
        invert_row(model.lower, j, where(aliased, marker, model.lower[j, j]), model.inverse[j])
        rank += choose(aliased, 0, 1)
    return rank


@inlined
def _report(
    model: WorkingModel,
    start: _Start,
    end: Iteration,
    settled: Mask,
    gaussian: bool,
    summary: Vector,
    out: Vector,
) -> Integers:
    """Fill the summary and the statistics. Returns the flags."""
    terms = model.coef.size
    rank = _invert_factor(model)
    df = splat(0.0)
    for j in range(terms):
        df += model.df[j]
    df_resid = start.count - df
    deviance = 2.0 * end.loss  # of a binomial or a Poisson, but for a constant
    saturated = (df_resid < _LEAST_DF_RESID) & gaussian
    scale = sqrt(deviance / df_resid) if gaussian else splat(1.0)
    out[_ERROR_SCALE] = where(settled & ~saturated, scale, NAN)
    out[_DF_EFFECTIVE] = df
    out[_DF_RESID] = df_resid
    out[_DEVIANCE] = deviance
    out[_ITERATIONS] = end.steps
    summary[NOBS] = start.count
    summary[RESIDUAL_NORM] = sqrt(deviance) if gaussian else splat(NAN)
    summary[EXPLAINED] = sqrt(maximum(2.0 * start.loss - deviance, 0.0)) if gaussian else splat(NAN)
    flags = start.flags | CENTRED | (rank << RANK_SHIFT) | choose(rank < terms, ALIASED, 0)
    return flags | choose(settled, choose(saturated, NO_RESIDUAL_DF, 0), NOT_CONVERGED)


@inlined
def _new_working_model(
    arena: Arena, problems: Problems, solution: Solution, out: Vector
) -> WorkingModel:
    """Its coefficients, inverse and degrees of freedom are the results' own."""
    terms = solution.coef.size
    return WorkingModel(
        new_triangle(arena, terms + 1),
        new_triangle(arena, terms),
        solution.inverse,
        solution.coef,
        new_vector(arena, terms),
        new_vector(arena, terms),
        part(out, out.size - terms, out.size),
        problems.stop,
    )


@entry
def fit_smooths(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Smooths,
    results: Results,
    statistics: Table,
    kept: Kept,
) -> int:
    """After its statistics come the terms' degrees of freedom. The work must not be spread."""
    terms = results.coef.width
    room = new_canonical_rows(arena, problems, capacity, method.link)
    newton = new_newton(arena, method.blocks, False)
    fitted = new_plain_model(arena, terms)
    solution = new_solution(arena, terms)
    out = new_vector(arena, statistics.width)
    model = _new_working_model(arena, problems, solution, out)
    trial = new_vector(arena, terms)
    mixture = new_mixture(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(newton.region.lowest, -MOST_LOG_PENALTY)
    fill(newton.region.highest, MOST_LOG_PENALTY)
    fitted.origin[0] = 0.0
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, room.tile.places)
        load_rows(method.origins, batch.fits, 0, part(fitted.origin, 1, terms))
        rows, invalid = load_canonical_rows(problems, batch, fitted.origin, room)
        start = _begin(problems, method, rows, invalid, model.coef)
        end, settled = _iterate(method, rows, model, newton, start, trial)
        if problems.stop[0]:
            break
        noisy = settled & ~_is_perfect(method, start, end.loss)
        allow_for_penalties(
            method, model, newton.trial, start.count, noisy, newton.gradient, mixture
        )
        store_rows(kept.meat, batch.fits, 0, cells(mixture.meat))
        store_rows(kept.information, batch.fits, 0, part(cells(model.products), 0, kept.meat.width))
        store_rows(kept.scores, batch.fits, 0, part(model.products[terms], 0, terms))
        store_rows(kept.ridges, batch.fits, 0, model.ridges)
        flags = _report(model, start, end, settled, method.link == IDENTITY, solution.summary, out)
        from_origin(fitted, out[_ERROR_SCALE], trial, solution)
        seen |= close_fits(results, batch.fits, fitted, flags, solution, out, statistics)
    return seen
