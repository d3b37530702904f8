"""Generalised least squares: whiten each fit's own rows, then solve again.

The model is y = Xβ + e, where the errors, times their weights' roots, have the covariance σ²Σ.
With Σ = LLᵀ over a fit's usable rows, β is the least-squares fit of L⁻¹y on L⁻¹X, and the
log-likelihood is that fit's less ½ log |Σ|. It is found as a step from ordinary least squares, in
that fit's basis and from its residuals. `serial/ar1.py` has L⁻¹ for AR(1) errors.

The covariance is σ²(XᵀΣ⁻¹X)⁻¹, with σ² the whitened rss over the residual degrees of freedom. It
takes Σ as known. `correlation.py` estimates an AR(1) correlation first, and `profile.py` allows for
that in tests.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    maximum,
    splat,
    sqrt,
    to_float,
    to_integers,
    where,
)
from ..._jit.memory import take_floats, take_ints
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    IntegerVector,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    dot,
    fill,
    new_integers,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Batch, Problems, Work, batch_size, locate
from ..._kernels.batch.results import (
    CENTRED,
    EXPLAINED,
    FAILED,
    INVALID_DATA,
    LOG_WEIGHTS,
    NO_RESIDUAL_DF,
    NOBS,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL_NORM,
    STATUS_BITS,
    Results,
    Solution,
)
from ..._kernels.inference.model import Model, new_plain_model
from ..._kernels.linalg.triangular import eliminate, solve_lower
from ..._kernels.math.elementary import INF, LOG_2, log
from ..._kernels.refit.resident import (
    EXTRA,
    RESIDUAL,
    RESPONSE,
    STATE,
    WEIGHT,
    Resident,
    Solver,
    close_fits,
    combine,
    factor_weighted,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    project,
    rebase,
    scale_rows,
    solve_weighted,
)
from ..._kernels.serial.ar1 import find_filter, measure_distances

_ONES, _SCRATCH, _END = range(STATE, STATE + 3)  # further rows of `Resident.data`
_WHITENED_DATA = RESPONSE, RESIDUAL, _ONES
_ABSENT, _UNFACTORED = -1, -2  # in place of where a row starts in the covariance matrices


class Errors(NamedTuple):
    """With covariance matrices, the first extra column holds each row's number."""

    rates: Floats  # AR(1): each fit's log |ρ|
    signs: Floats
    timed: bool  # the first extra column holds each row's time, in steps
    matrices: Floats  # (matrices, size, size), flattened
    size: int
    choices: Ints  # each fit's matrix


class _Factor(NamedTuple):
    """L, whose rows are kept for as long as the batches use the same rows of the same matrices."""

    lower: Triangle
    starts: IntegerVector  # of the row of the matrices that each of L's was made from


@inlined
def _column(rows: Resident, k: int) -> Vector:
    """The k-th column to whiten: the basis, and then the `_WHITENED_DATA`."""
    terms = rows.basis.size
    return rows.basis[k] if k < terms else rows.data[_WHITENED_DATA[k - terms]]


@inlined
def _row_number(rows: Resident, i: int) -> Integers:
    return to_integers(rows.data[EXTRA, i])


@inlined
def _is_exact(flags: Integers) -> Mask:
    return (flags & (PERFECT_FIT | NO_RESIDUAL_DF)) != 0


@kernel
def open_rows(
    problems: Problems, batch: Batch, results: Results, model: Model, solver: Solver, room: Resident
) -> tuple[Resident, Integers, Lanes]:
    """The rows times their weights' roots, the fits' flags, and the unit of the residuals."""
    flags = open_fits(results, batch.fits, model, solver.solution)
    summary = solver.solution.summary
    rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, room)
    unit = maximum(abs(summary[RESIDUAL_NORM]), summary[EXPLAINED])
    unit = where(unit > 0.0, unit, 1.0)
    scale_rows(rows, True, unit)
    return rows, flags, unit


@kernel
def _whiten_ar1(rows: Resident, errors: Errors, fits: Integers) -> tuple[Lanes, Mask]:
    """Returns the log determinant, and where the times allow no such errors.

    EXTRA goes from the rows' times, to their distances, to their correlations with the last row.
    """
    data = rows.data
    sign = take_floats(errors.signs, fits)
    invalid, fractional = measure_distances(rows, errors.timed)
    mantissa, exponent = find_filter(
        data[EXTRA], take_floats(errors.rates, fits), sign, data[_SCRATCH]
    )
    for k in range(rows.basis.size + len(_WHITENED_DATA)):
        column = _column(rows, k)
        last = splat(0.0)
        for i in range(data.width):
            value = column[i]
            column[i] = fma(-data[EXTRA, i], last, value) * data[_SCRATCH, i]
            last = where(data[WEIGHT, i] != 0.0, value, last)
    return fma(exponent, LOG_2, log(mantissa)), invalid | (fractional & (sign < 0.0))


@kernel
def _whiten_general(
    rows: Resident, errors: Errors, fits: Integers, stop: Ints, factor: _Factor
) -> Lanes:
    """Returns the log determinant. An absent row takes the identity's place in the matrix."""
    lower, starts = factor
    first = take_ints(errors.choices, fits) * errors.size**2
    log_det = splat(0.0)
    stale = False
    for i in range(rows.data.width):
        if stop[0]:
            break
        present = rows.data[WEIGHT, i] != 0.0
        start = choose(present, first + _row_number(rows, i) * errors.size, _ABSENT)
        if stale or any_lane(start != starts[i]):
            stale = True
            starts[i] = start
            starts[i + 1] = _UNFACTORED
            for k in range(i + 1):
                used = present & (starts[k] >= 0)
                cell = take_floats(errors.matrices, choose(used, start + _row_number(rows, k), 0))
                lower[i, k] = where(used, cell, 1.0 if k == i else 0.0)
            lower[i, i] = 1.0 / sqrt(eliminate(lower, lower[i], i))
        log_det -= 2.0 * log(lower[i, i])
    for k in range(rows.basis.size + len(_WHITENED_DATA)):
        solve_lower(lower, _column(rows, k), _column(rows, k), rows.data.width)
    return log_det


@inlined
def _prepare_response(data: Matrix, flags: Integers, unit: Lanes) -> None:
    """Weigh y and a column of ones, which give the explained sum of squares.

    If the terms span a constant, y is measured from one of its values, to keep its digits.
    """
    centred = (flags & CENTRED) != 0
    level = splat(0.0)
    for i in range(data.width):
        level = where(centred & (data[WEIGHT, i] != 0.0), data[RESPONSE, i], level)
    for i in range(data.width):
        root = data[_ONES, i] = sqrt(data[WEIGHT, i])
        data[RESPONSE, i] = (data[RESPONSE, i] - level) / unit * root
        data[RESIDUAL, i] = where(_is_exact(flags), 0.0, data[RESIDUAL, i])


@inlined
def _solve(
    rows: Resident, model: Model, flags: Integers, solver: Solver, step: Vector
) -> tuple[Lanes, Lanes]:
    """The step from least squares. Returns the residual and explained sums of squares after it."""
    data = rows.data
    ones = data[_ONES]
    unit_weights = change = data[_SCRATCH]
    fill(unit_weights, 1.0)
    factor_weighted(rows, unit_weights, model, (flags & FAILED) == 0, solver)
    project(rows, data[RESIDUAL], step)
    solve_weighted(solver, step)
    combine(rows, step, part(step, 0, 0), change)
    mean = dot(data[RESPONSE], ones, ones.size) / dot(ones, ones, ones.size)
    mean = where((flags & CENTRED) != 0, mean, 0.0)
    rss = splat(0.0)
    explained = splat(0.0)
    for i in range(data.width):
        residual = data[RESIDUAL, i] - change[i]
        fitted = fma(-mean, ones[i], data[RESPONSE, i]) - residual
        rss = fma(residual, residual, rss)
        explained = fma(fitted, fitted, explained)
    return rss, explained


@inlined
def _flag_overflow(solution: Solution, first: int, flags: Integers) -> Integers:
    """A fit with no other status is invalid if a term or its error is beyond a float's range."""
    untroubled = (flags & STATUS_BITS) == 0
    for j in range(first, solution.coef.size):
        finite = (abs(solution.coef[j]) < INF) & (abs(solution.stderr[j]) < INF)
        flags |= choose(untroubled & ~finite, INVALID_DATA, 0)
    return flags


@entry
def fit_gls(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    errors: Errors,
    results: Results,
    statistics: Table,
) -> int:
    """Continues from least squares. The work must not be spread."""
    terms = problems.regressors + 1
    dense = capacity if errors.size else 0
    room = new_resident(arena, terms, _END - STATE, capacity, False)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    step = new_vector(arena, terms)
    factor = _Factor(new_triangle(arena, dense), new_integers(arena, dense + 1))
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    solution = solver.solution
    summary = solution.summary
    no_statistics = part(step, 0, 0)
    factor.starts[0] = _UNFACTORED
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        rows, flags, unit = open_rows(problems, batch, results, model, solver, room)
        _prepare_response(rows.data, flags, unit)
        if errors.size:
            log_det = _whiten_general(rows, errors, batch.fits, problems.stop, factor)
        else:
            log_det, invalid = _whiten_ar1(rows, errors, batch.fits)
            flags |= choose(invalid, INVALID_DATA, 0)
        rss, explained = _solve(rows, model, flags, solver, step)
        summary[RESIDUAL_NORM] = where(_is_exact(flags), summary[RESIDUAL_NORM], sqrt(rss) * unit)
        summary[EXPLAINED] = where(summary[EXPLAINED] > 0.0, sqrt(explained) * unit, 0.0)
        summary[LOG_WEIGHTS] -= log_det
        df_resid = summary[NOBS] - to_float(flags >> RANK_SHIFT)
        rescale(unit, step)
        rebase(model, solver, True, step, sqrt(rss / df_resid) * unit)
        flags = _flag_overflow(solution, terms - results.coef.width, flags)
        seen |= close_fits(results, batch.fits, model, flags, solution, no_statistics, statistics)
    return seen
