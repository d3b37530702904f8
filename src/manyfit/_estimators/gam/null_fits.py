"""How far a binomial or Poisson deviance is from quadratic, between a fit and its null models.

The tests of curves are worked out from the last working model (`curve_tests.py`), which is
quadratic. That overstates the evidence of rare events, and finds none in a separation. So each null
model is fitted here, with the penalties as they were chosen, while the rows are at hand. Its
*excess* is its least penalised deviance less the least that the working model predicts for it.

A likelihood ratio is itself too large where a few rows nearly separate, and the score statistic is
not. So the excess is lowered by as much as the score's falls short, along the line to the fit.

Shapes that the fit has not taken up are judged by their scores alone, in which one event of a tiny
mean would count for far more than its whole deviance d. So the working model's weight V(μ) is first
raised to (y − μ)² / d wherever that is more, and all are scaled back to the same sum.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, any_lane, fma, maximum, minimum, splat, where
from ..._jit.memory import load_rows, next_eight, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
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
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.linalg.triangular import factor_independent, solve_factored, symmetric
from ..._kernels.math.elementary import INF, NAN, log
from ..._kernels.math.families import Family, inverse_link, unit_deviance
from ..._kernels.refit.halving import conclude_step, judge_trial, start_iteration, take_step
from ..._kernels.refit.reweigh import (
    CanonicalRows,
    find_loss,
    flat_intercept,
    load_canonical_rows,
    new_canonical_rows,
    reweigh,
)

EXCESS, REACH, FINDINGS = range(3)  # for each null model; the reach is its predicted distance
_INDEPENDENT = 1e-12  # the share of its square that earlier terms must leave of a term
_TOLERANCE = 0.05  # on the last decrement, which is subtracted, as a share of the gain plus 1
_LOSS_ROUNDING = 1e-10
_MOST_STEPS = 100
_LEAST_DEVIANCE = 1e-6  # of a row, for its rounding not to matter


class NullModels(NamedTuple):
    ties: Table  # a row for each, as `Null.ties`
    twins: Ints  # for each term, the same one of the first level's curve; or else itself
    copies: int  # of each fit in the work, whose lanes share its null models among them


class Fitted(NamedTuple):
    """With a row for each fit."""

    family: Family
    origins: Table
    coef: Table  # about the origin; NaN for a fit that has failed
    information: Table  # which is written
    scores: Table
    ridges: Table


class _Fit(NamedTuple):
    coef: Vector
    information: Triangle
    scores: Vector
    ridges: Vector


class _Null(NamedTuple):
    ties: Vector
    twins: Ints
    coef: Vector
    ridges: Vector  # of terms that are equal, the first bears the least of theirs
    products: Triangle  # as `reweigh` leaves them
    lower: Triangle
    proposal: Vector
    step: Vector
    away: Vector  # to the fit
    scratch: Vector


@inlined
def _temper_information(
    family: Family, rows: CanonicalRows, products: Triangle, information: Triangle
) -> None:
    """After `find_loss` at the fit."""
    given = rows.columns[0]
    y = rows.columns[information.size]
    total = splat(0.0)
    for i in range(given.size):
        mean = inverse_link(family.link, rows.etas[i])
        deviance = unit_deviance(family, y[i], mean, log(y[i] / mean.value), splat(0.0))
        pearson = (y[i] - mean.value) * (y[i] - mean.value) / mean.slope
        is_raised = (given[i] != 0.0) & (pearson > deviance) & (deviance > _LEAST_DEVIANCE)
        rows.weights[i] = where(is_raised, given[i] * pearson / deviance, given[i])
        total += where(given[i] != 0.0, given[i] * mean.slope, 0.0)
    reweigh(rows, products)
    copy(given, rows.weights)
    copy(part(cells(products), 0, cells(information).size), cells(information))
    rescale(total / products[0, 0], cells(information))


@kernel
def _penalty(null: _Null) -> Lanes:
    total = splat(0.0)
    for j in range(null.coef.size):
        total = fma(null.ridges[j] * null.coef[j], null.coef[j], total)
    return total


@kernel
def _towards_fit(fit: _Fit, null: _Null, information: Triangle) -> Lanes:
    """Fill d, the way to the fit, and leave Hd in the scratch. Returns dᵀHd."""
    terms = null.coef.size
    copy(fit.coef, null.away)
    add_multiple(splat(-1.0), null.coef, null.away, terms)
    for j in range(terms):
        null.scratch[j] = dot(information[j], null.away, j + 1)
        add_multiple(null.away[j], information[j], null.scratch, j)
    return dot(null.away, null.scratch, terms)


@inlined
def _add_to_twin(null: _Null, j: int, twin: int) -> None:
    """Where term j is tied, the earlier term's column becomes their sum."""
    lower = null.lower
    share = where(null.ties[j] == twin, 1.0, 0.0)
    null.proposal[twin] += share * null.proposal[j]
    lower[twin, twin] += share * (2.0 * lower[j, twin] + lower[j, j])
    for k in range(lower.size):
        if k != twin:
            lower[max(twin, k), min(twin, k)] += share * symmetric(lower, j, k)


@kernel
def _propose(information: Triangle, scores: Vector, null: _Null) -> Lanes:
    """Newton's step within the null model. Returns the fall in the deviance that it predicts."""
    lower = null.lower
    proposal = null.proposal
    terms = proposal.size
    copy(part(cells(information), 0, cells(lower).size), cells(lower))
    for j in range(terms):
        proposal[j] = fma(-null.ridges[j], null.coef[j], scores[j])
        lower[j, j] += null.ridges[j]
        if null.twins[j] != j:
            _add_to_twin(null, j, null.twins[j])
    for j in range(terms):  # with no square, a term is dropped
        lower[j, j] = where(null.ties[j] == j, lower[j, j], 0.0)
    factor_independent(lower, lower, terms, _INDEPENDENT, splat(0.0))
    decrement = solve_factored(lower, proposal)
    for j in range(terms):
        proposal[j] = where(null.ties[j] == null.twins[j], proposal[null.twins[j]], proposal[j])
    return decrement


@inlined
def _predict_null(fit: _Fit, null: _Null) -> tuple[Lanes, Lanes]:
    """Move to the working model's optimum. Returns its penalised deviance there, less the fit's
    deviance; and the reach.
    """
    terms = null.coef.size
    for j in range(terms):
        twin = null.twins[j]
        null.ridges[j] = where(null.ties[j] == j, fit.ridges[j], 0.0)
        least = minimum(null.ridges[twin], fit.ridges[j])
        null.ridges[twin] = where(null.ties[j] == twin, least, null.ridges[twin])
    fill(null.coef, 0.0)
    null.coef[0] = fit.coef[0]
    _towards_fit(fit, null, fit.information)
    add_multiple(splat(1.0), fit.scores, null.scratch, terms)
    _propose(fit.information, null.scratch, null)
    add_multiple(splat(1.0), null.proposal, null.coef, terms)
    squares = _towards_fit(fit, null, fit.information)
    rise = squares + 2.0 * dot(null.away, fit.scores, terms)
    return rise + _penalty(null), maximum(squares, rise)


@inlined
def _score_gain(fit: _Fit, null: _Null) -> Lanes:
    """The greatest fall in the deviance on the way to the fit, by the null's own quadratic."""
    terms = null.coef.size
    curvature = _towards_fit(fit, null, null.products)
    slope = dot(null.away, null.products[terms], terms)
    share = where(slope < curvature, maximum(slope, 0.0) / curvature, 1.0)
    return share * (2.0 * slope - share * curvature)


@inlined
def _fit_null(
    rows: CanonicalRows,
    fit: _Fit,
    null: _Null,
    flat: Vector,
    losses: tuple[Lanes, Lanes],
    stop: Ints,
) -> Lanes:
    """From its coefficients or, if they are worse, the flat model's. `losses` are the fit's and the
    flat model's. Returns its penalised deviance less the fit's deviance, lowered to the score's.
    """
    fitted_loss, flat_loss = losses
    loss = find_loss(rows, null.coef, False)
    active = abs(fitted_loss) < INF
    worse = active & ~(loss + 0.5 * _penalty(null) <= flat_loss)
    if any_lane(worse):
        copy_where(worse, flat, null.coef)
        loss = find_loss(rows, null.coef, False)
    found = splat(NAN)
    iteration = start_iteration(active, INF)
    while any_lane(iteration.active) and not stop[0]:
        reweigh(rows, null.products)
        decrement = _propose(null.products, null.products[null.coef.size], null)
        penalty = _penalty(null)
        iteration = judge_trial(
            iteration, loss + 0.5 * penalty, null.products[0, 0], _LOSS_ROUNDING
        )
        gain = 2.0 * (loss - fitted_loss)
        finished = iteration.accepted & (decrement <= _TOLERANCE * (1.0 + abs(gain)))
        found = where(finished, minimum(gain, _score_gain(fit, null)) + penalty - decrement, found)
        iteration = conclude_step(iteration, finished, _MOST_STEPS)
        take_step(iteration, null.proposal, null.step, null.coef)
        if any_lane(iteration.active):
            loss = find_loss(rows, null.coef, False)
    return found


@entry
def fit_nulls(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    fitted: Fitted,
    models: NullModels,
    findings: Table,
) -> int:
    """The findings have a row for each fit and null model. The work must not be spread."""
    terms = fitted.coef.width
    room = new_canonical_rows(arena, problems, capacity, fitted.family.link)
    fit = _Fit(
        coef=new_vector(arena, terms),
        information=new_triangle(arena, terms),
        scores=new_vector(arena, terms),
        ridges=new_vector(arena, terms),
    )
    null = _Null(
        ties=new_vector(arena, terms),
        twins=models.twins,
        coef=new_vector(arena, terms),
        ridges=new_vector(arena, terms),
        products=new_triangle(arena, terms + 1),
        lower=new_triangle(arena, terms),
        proposal=new_vector(arena, terms),
        step=new_vector(arena, terms),
        away=new_vector(arena, terms),
        scratch=new_vector(arena, terms),
    )
    origin = new_vector(arena, terms)
    flat = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(flat, 0.0)
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, room.tile.places)
        load_rows(fitted.origins, batch.fits, 0, part(origin, 1, terms))
        load_rows(fitted.coef, batch.fits, 0, fit.coef)
        load_rows(fitted.scores, batch.fits, 0, fit.scores)
        load_rows(fitted.ridges, batch.fits, 0, fit.ridges)
        rows = load_canonical_rows(problems, batch, origin, room)[0]
        flat[0] = flat_intercept(rows, terms)
        flat_loss = find_loss(rows, flat, False)
        losses = find_loss(rows, fit.coef, False), flat_loss
        _temper_information(fitted.family, rows, null.products, fit.information)
        store_rows(fitted.information, batch.fits, 0, cells(fit.information))
        places = next_eight(position, work.stop)
        own_copy = places - places // models.copies * models.copies
        for first in range(0, models.ties.size, models.copies):
            if problems.stop[0]:
                return 0
            chosen = minimum(own_copy + first, models.ties.size - 1)
            load_rows(models.ties, chosen, 0, null.ties)
            predicted, reach = _predict_null(fit, null)
            found = _fit_null(rows, fit, null, flat, losses, problems.stop)
            store_cells(findings, batch.fits * models.ties.size + chosen, EXCESS, found - predicted)
            store_cells(findings, batch.fits * models.ties.size + chosen, REACH, reach)
    return 0
