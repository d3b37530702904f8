"""How far a binomial or Poisson deviance is from quadratic, between a fit and its null models.

The tests of curves are worked out from the last working model (`curve_tests.py`), which is
quadratic. That overstates the evidence of rare events, and finds none in a separation. So each null
model is fitted here, with the penalties as they were chosen, while the rows are at hand. Its
*excess* is its least penalised deviance less the least that the working model predicts for it.

A likelihood ratio is itself too large where a few rows nearly separate, and the score statistic is
not. So the excess is lowered by as much as the score's falls short, along the line to the fit.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, Mask, any_lane, fma, maximum, minimum, splat, where
from ..._jit.memory import load_rows, store_cells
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
    new_ints,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.linalg.triangular import factor_independent, solve_factored, symmetric
from ..._kernels.math.elementary import INF, NAN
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
_TOLERANCE = 1e-2  # on the last decrement, which is subtracted, as a share of the gain plus 1
_LOSS_ROUNDING = 1e-10
_MOST_STEPS = 100


class Fitted(NamedTuple):
    """With a row for each fit."""

    ties: Ints  # for each null model, each term's first equal, which may be itself; or −1 for zero
    link: int
    origins: Table
    coef: Table  # about the origin; NaN for a fit that has failed
    information: Table
    scores: Table
    ridges: Table


class _Fit(NamedTuple):
    coef: Vector
    information: Triangle
    scores: Vector
    ridges: Vector


class _Null(NamedTuple):
    coef: Vector
    ridges: Vector  # of terms that are equal, the first bears the least of theirs
    products: Triangle  # as `reweigh` leaves them
    lower: Triangle
    proposal: Vector
    step: Vector
    away: Vector  # to the fit
    scratch: Vector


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


@kernel
def _propose(ties: Ints, information: Triangle, scores: Vector, null: _Null) -> Lanes:
    """Newton's step within the null model. Returns the fall in the deviance that it predicts."""
    lower = null.lower
    proposal = null.proposal
    fill(cells(lower), 0.0)
    fill(proposal, 0.0)
    for j in range(ties.size):
        if ties[j] < 0:
            continue
        proposal[ties[j]] += fma(-null.ridges[j], null.coef[j], scores[j])
        lower[ties[j], ties[j]] += null.ridges[j]
        for k in range(ties.size):
            if 0 <= ties[k] <= ties[j]:
                lower[ties[j], ties[k]] += symmetric(information, j, k)
    factor_independent(lower, lower, ties.size, _INDEPENDENT, splat(0.0))
    decrement = solve_factored(lower, proposal)
    for j in range(ties.size):
        proposal[j] = proposal[ties[j]] if ties[j] >= 0 else splat(0.0)
    return decrement


@inlined
def _predict_null(ties: Ints, fit: _Fit, null: _Null) -> tuple[Lanes, Lanes]:
    """Move to the working model's optimum. Returns its penalised deviance there, less the fit's
    deviance; and the reach.
    """
    terms = ties.size
    fill(null.ridges, 0.0)
    for j in range(terms):
        if ties[j] == j:
            null.ridges[j] = fit.ridges[j]
        elif ties[j] >= 0:
            null.ridges[ties[j]] = minimum(null.ridges[ties[j]], fit.ridges[j])
    fill(null.coef, 0.0)
    null.coef[0] = fit.coef[0]
    _towards_fit(fit, null, fit.information)
    add_multiple(splat(1.0), fit.scores, null.scratch, terms)
    _propose(ties, fit.information, null.scratch, null)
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
    ties: Ints,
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
    worse: Mask = active & ~(loss + 0.5 * _penalty(null) <= flat_loss)
    if any_lane(worse):
        copy_where(worse, flat, null.coef)
        loss = find_loss(rows, null.coef, False)
    found = splat(NAN)
    iteration = start_iteration(active, INF)
    while any_lane(iteration.active) and not stop[0]:
        reweigh(rows, null.products)
        decrement = _propose(ties, null.products, null.products[ties.size], null)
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
    arena: Arena, problems: Problems, work: Work, capacity: int, fitted: Fitted, findings: Table
) -> int:
    """The work must not be spread."""
    terms = fitted.coef.width
    room = new_canonical_rows(arena, problems, capacity, fitted.link)
    fit = _Fit(
        coef=new_vector(arena, terms),
        information=new_triangle(arena, terms),
        scores=new_vector(arena, terms),
        ridges=new_vector(arena, terms),
    )
    null = _Null(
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
    ties = new_ints(arena, terms)
    flat = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(flat, 0.0)
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, room.tile.places)
        load_rows(fitted.origins, batch.fits, 0, part(origin, 1, terms))
        load_rows(fitted.coef, batch.fits, 0, fit.coef)
        load_rows(fitted.information, batch.fits, 0, cells(fit.information))
        load_rows(fitted.scores, batch.fits, 0, fit.scores)
        load_rows(fitted.ridges, batch.fits, 0, fit.ridges)
        rows = load_canonical_rows(problems, batch, origin, room)[0]
        flat[0] = flat_intercept(rows, terms)
        losses = find_loss(rows, fit.coef, False), find_loss(rows, flat, False)
        for k in range(findings.width // FINDINGS):
            if problems.stop[0]:
                return 0
            for j in range(terms):
                ties[j] = fitted.ties[k * terms + j]
            predicted, reach = _predict_null(ties, fit, null)
            found = _fit_null(rows, ties, fit, null, flat, losses, problems.stop)
            store_cells(findings, batch.fits, k * FINDINGS + EXCESS, found - predicted)
            store_cells(findings, batch.fits, k * FINDINGS + REACH, reach)
    return 0
