"""Repeated measures, eight problems at a time: from least squares to the results."""

import math
from typing import NamedTuple

from ...._jit.decorators import entry, inlined
from ...._jit.lanes import Integers, Lanes, Mask, choose, maximum, no_lanes, sqrt, to_float, where
from ...._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ...batch.problems import Batch, Problems, Work, batch_size, locate
from ...batch.results import (
    COV_UNDEFINED,
    EXPLAINED,
    FAILED,
    INVALID_DATA,
    LOG_WEIGHTS,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL_NORM,
    TOO_FEW_ROWS,
    Results,
)
from ...inference.model import Model, mark_columns, new_plain_model, whiten_term
from ...linalg.qr import long_dot
from ...math.elementary import INF, NAN, log
from ...optimise.driver import new_newton
from ...refit.grouped import (
    Grouping,
    arrange_groups,
    from_id_bits,
    load_columns,
    most_groups,
    new_grouping,
    padded_capacity,
)
from ...refit.resident import (
    RESPONSE,
    WEIGHT,
    Resident,
    Solver,
    close_fits,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    rebase,
    scale_rows,
)
from ..components import DETAILED, RESTRICTED
from ..report import LARGEST_SD, check_sum
from ..satterthwaite import degrees_of_freedom
from ..strata import as_additions, as_strata, strata_width
from .criterion import EXPECTED, new_sums
from .information import (
    complete_additions,
    fill_strata,
    find_variance_df,
    separate_parameters,
    start_additions,
)
from .search import Ending, Repeated, choose_start, descend, evaluate
from .structures import UNSTRUCTURED, covariance_cell, new_covariance
from .subjects import ARRANGED_ROWS, Subjects, first_subjects, load_subjects, new_subjects

# A fit's row of statistics has one place for each of these, and then the runs of `_Row`.
SCALARS = (
    *("error_scale", "loglik", "loglik_ml", "loglik_in_basis", "iterations", "df_resid"),
    *("response_checksum", "clusters", "parameters"),
)
_SCALE, _LOGLIK, _LOGLIK_ML, _IN_BASIS, _STEPS, _DF_RESID, _CHECKSUM, _SUBJECTS, _PARAMETERS = (
    range(len(SCALARS))
)
_SCALARS = len(SCALARS)

_TOLERANCE = 1e-15
_ML_TOLERANCE = 1e-9  # only the value of a restricted fit's plain optimum is kept


class VisitsMethod(NamedTuple):
    structure: int
    visits: int
    levels: int  # of the subjects
    first_cells: Ints  # of each stratum among Σ's parameters, and the end
    reml: bool
    calibrated: bool
    max_iter: int


class _Row(NamedTuple):
    """Views of a fit's statistics."""

    scalars: Vector
    df_terms: Vector
    column_marks: Vector
    error_cov: Vector
    variance_df: Vector
    for_tests: Vector  # the additions and the strata; or for the textbook's, the changes


class _Buffers(NamedTuple):
    rows: Resident
    grouping: Grouping
    loaded: Matrix  # each row's subject and visit
    arranged: Matrix
    subjects: Subjects
    point: Vector  # the restricted optimum, while the plain one is sought
    anchor: Triangle
    step: Vector  # from least squares to the coefficients


@inlined
def _count_parameters(method: VisitsMethod) -> int:
    return method.first_cells[method.first_cells.size - 1]


@inlined
def _as_row(out: Vector, width: int, regressors: int, visits: int) -> _Row:
    marks = _SCALARS + width
    error_cov = marks + regressors
    variance_df = error_cov + visits * visits
    for_tests = variance_df + visits
    return _Row(
        part(out, 0, _SCALARS),
        part(out, _SCALARS, marks),
        part(out, marks, error_cov),
        part(out, error_cov, variance_df),
        part(out, variance_df, for_tests),
        part(out, for_tests, out.size),
    )


@inlined
def _new_buffers(
    arena: Arena, problems: Problems, work: Work, capacity: int, method: VisitsMethod
) -> _Buffers:
    terms = problems.regressors + 1
    most = most_groups(capacity, method.levels, work)
    return _Buffers(
        rows=new_resident(arena, terms, 0, capacity, work.spread),
        grouping=new_grouping(arena, capacity, method.levels, work),
        loaded=new_matrix(arena, 2, capacity),
        arranged=new_matrix(arena, ARRANGED_ROWS, padded_capacity(capacity, work)),
        subjects=new_subjects(arena, method.visits, terms + 1, most, work.spread),
        point=new_vector(arena, _count_parameters(method)),
        anchor=new_triangle(arena, method.visits),
        step=new_vector(arena, terms),
    )


@inlined
def _load(
    problems: Problems,
    batch: Batch,
    model: Model,
    solver: Solver,
    flags: Integers,
    buffers: _Buffers,
    scalars: Vector,
) -> tuple[Subjects, Integers]:
    """Returns the flags too. The unit of y, which is left in _SCALE, is the residuals' size."""
    summary = solver.solution.summary
    rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, buffers.rows)
    keys = load_columns(problems, batch, solver.tile, problems.regressors + 2, buffers.loaded)
    no_offsets = part(scalars, 0, 0)
    scalars[_CHECKSUM] = check_sum(batch.spread, rows.data[WEIGHT], rows.data[RESPONSE], no_offsets)
    unit = scalars[_SCALE] = maximum(summary[RESIDUAL_NORM], 0.0) / sqrt(summary[NOBS])
    scale_rows(rows, True, where(unit > 0.0, unit, INF))

    from_id_bits(keys[0])
    subjects = first_subjects(buffers.subjects, arrange_groups(batch, keys[0], buffers.grouping))
    attendance = load_subjects(buffers.grouping, rows, keys[1], buffers.arranged, subjects)
    scalars[_SUBJECTS] = attendance.subjects
    spare_rows = summary[NOBS] - to_float(flags >> RANK_SHIFT)
    too_few = (attendance.subjects >= summary[NOBS]) | (spare_rows < 2.0)
    failure = choose(attendance.repeats, INVALID_DATA, choose(too_few, TOO_FEW_ROWS, 0))
    return subjects, choose((flags & FAILED) != 0, flags, flags | failure)


@inlined
def _search(fits: Repeated, live: Mask, reml: bool, buffers: _Buffers) -> tuple[Ending, Lanes]:
    """Also returns the least criterion of the plain likelihood, by which fits are compared."""
    choose_start(fits)
    best = descend(fits, live, reml, _TOLERANCE)
    if not reml:
        return best, best.value
    copy(fits.newton.trial, buffers.point)
    copy(cells(fits.cov.anchor), cells(buffers.anchor))
    plain = descend(fits, live & best.settled, False, _ML_TOLERANCE)
    copy(buffers.point, fits.newton.trial)
    copy(buffers.point, fits.newton.region.point)
    copy(cells(buffers.anchor), cells(fits.cov.anchor))
    return best, where(plain.settled, plain.value, NAN)


@inlined
def _write_logliks(fits: Repeated, value: Lanes, by_ml: Lanes, reml: bool, scalars: Vector) -> None:
    """From the criteria. _DF_RESID has the rows that the fit's own likelihood counts."""
    model = fits.model
    of_weights = 0.5 * fits.solver.solution.summary[LOG_WEIGHTS]
    per_row = log(scalars[_SCALE]) + 0.5 * math.log(2 * math.pi)
    loglik = scalars[_IN_BASIS] = of_weights - scalars[_DF_RESID] * per_row - 0.5 * value
    if reml:
        for j in range(model.coef.size):
            loglik += where(model.inverse[j, j] > 0.0, log(model.inverse[j, j]), 0.0)
    scalars[_LOGLIK] = loglik
    scalars[_LOGLIK_ML] = of_weights - fits.rows * per_row - 0.5 * by_ml


@inlined
def _write_error_cov(fits: Repeated, unit: Lanes, target: Vector) -> Mask:
    """NaN at a visit that nobody has. Returns where some other cell is unknown."""
    subjects = fits.subjects
    present = subjects.present
    visits = present.size
    beyond = (unit > LARGEST_SD) | ((unit > 0.0) & (unit * LARGEST_SD < 1.0))
    unknown = no_lanes()
    for a in range(visits):
        target[a * visits + a] = long_dot(present[a], present[a], subjects.spread)
    for a in range(visits - 1, -1, -1):
        for b in range(a + 1):  # the diagonal comes last, since it holds the counts until then
            known = attended = target[a * visits + a] * target[b * visits + b] > 0.0
            if fits.cov.structure == UNSTRUCTURED:
                known = long_dot(present[a], present[b], subjects.spread) > 0.0
            known &= ~beyond
            unknown |= attended & ~known
            cell = where(known, unit * unit * covariance_cell(fits.cov, a, b), NAN)
            target[a * visits + b] = target[b * visits + a] = cell
    return unknown


@inlined
def _write_tests(fits: Repeated, method: VisitsMethod, row: _Row) -> tuple[Lanes, Mask]:
    """Leaves the `changes` that give the degrees of freedom. Returns as `separate_parameters`."""
    terms = fits.model.coef.size
    changes = fits.sums.changes
    evaluate(fits, RESTRICTED if method.reml else DETAILED)
    measured = separate_parameters(fits, True)
    if not method.calibrated:
        for k in range(changes.size):
            copy(changes[k], part(row.for_tests, k * changes.width, row.for_tests.size))
        return measured
    before_strata = row.for_tests.size - strata_width(method.first_cells, terms)
    additions = as_additions(part(row.for_tests, 0, before_strata), terms)
    start_additions(fits, additions)
    evaluate(fits, RESTRICTED | EXPECTED)
    measured = separate_parameters(fits, False)
    find_variance_df(fits.cov, row.variance_df)
    fill_strata(fits, method.reml, as_strata(row.for_tests, method.first_cells, terms))
    complete_additions(fits, row.variance_df, additions)
    return measured


@inlined
def _write_coefficients(fits: Repeated, unit: Lanes, step: Vector, row: _Row) -> None:
    """With their errors and their degrees of freedom."""
    solver = fits.solver
    sums = fits.sums
    terms = step.size
    for j in range(terms):
        step[j] = -sums.inverse[terms, j] * unit
    copy(part(cells(sums.lower), 0, cells(solver.lower).size), cells(solver.lower))
    copy(part(cells(sums.inverse), 0, cells(solver.lower).size), cells(solver.inverse))
    rebase(fits.model, solver, True, step, row.scalars[_SCALE])
    first = terms - row.df_terms.size
    for j in range(first, terms):
        whiten_term(solver.solution.inverse, fits.model.origin, j, step)
        df = maximum(degrees_of_freedom(sums.changes, step, INF), 1.0)
        row.df_terms[j - first] = where(solver.solution.stderr[j] >= 0.0, df, NAN)


@inlined
def _solve(
    fits: Repeated, method: VisitsMethod, flags: Integers, buffers: _Buffers, row: _Row
) -> Integers:
    """Fill the solution and the row. Returns the flags."""
    scalars = row.scalars
    summary = fits.solver.solution.summary
    unit = scalars[_SCALE]
    rank = to_float(flags >> RANK_SHIFT)
    perfect = (flags & PERFECT_FIT) != 0
    best, by_ml = _search(fits, (flags & (FAILED | PERFECT_FIT)) == 0, method.reml, buffers)
    settled = best.settled | perfect
    scalars[_STEPS] = best.steps
    scalars[_DF_RESID] = fits.rows - rank if method.reml else fits.rows
    scalars[_SCALE] = where(settled, unit, NAN)
    _write_logliks(fits, best.value, by_ml, method.reml, scalars)
    for k in (_LOGLIK, _LOGLIK_ML):
        scalars[k] = where(perfect, INF, scalars[k])

    parameters, unmeasured = _write_tests(fits, method, row)
    scalars[_PARAMETERS] = rank + parameters
    unknown = _write_error_cov(fits, scalars[_SCALE], row.error_cov)
    _write_coefficients(fits, unit, buffers.step, row)
    for k in (RESIDUAL_NORM, EXPLAINED):
        summary[k] = where(perfect, summary[k], NAN)
    remarks = choose(settled, choose(unknown, COV_UNDEFINED, 0), NOT_CONVERGED)
    return choose(
        (flags & FAILED) != 0, flags, flags | choose(settled & unmeasured, TOO_FEW_ROWS, remarks)
    )


@entry
def fit_visits(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: VisitsMethod,
    results: Results,
    statistics: Table,
) -> int:
    """The results hold least squares. The columns after y are the subjects and the visits."""
    terms = problems.regressors + 1
    model = new_plain_model(arena, terms)
    solver = new_solver(arena, problems)
    cov = new_covariance(arena, method.structure, method.visits, _count_parameters(method))
    sums = new_sums(arena, method.visits, terms + 1, cov.directions.size)
    newton = new_newton(arena, cov.directions.size, True)
    buffers = _new_buffers(arena, problems, work, capacity, method)
    out = new_vector(arena, statistics.width)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(out, NAN)  # the textbook has no `variance_df`
    row = _as_row(out, results.coef.width, problems.regressors, method.visits)
    solution = solver.solution
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        solution.summary[LOG_WEIGHTS] = 0.0
        flags = open_fits(results, batch.fits, model, solution)
        mark_columns(model, sums.lower, row.column_marks)
        subjects, flags = _load(problems, batch, model, solver, flags, buffers, row.scalars)
        rows = solution.summary[NOBS]
        fits = Repeated(
            subjects, cov, sums, newton, model, solver, rows, method.max_iter, problems.stop
        )
        flags = _solve(fits, method, flags, buffers, row)
        seen |= close_fits(results, batch.fits, model, flags, solution, out, statistics)
    return seen
