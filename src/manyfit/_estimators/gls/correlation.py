"""The pass that estimates each fit's AR(1) correlation, and its terms' profiles."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import Integers, Lanes, Mask, to_float, where
from ..._jit.memory import load_rows, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Table,
    Vector,
    fill,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Problems, Work, batch_size, locate
from ..._kernels.batch.results import FAILED, NO_RESIDUAL_DF, NOBS, PERFECT_FIT, RANK_SHIFT, Results
from ..._kernels.inference.model import Model, mark_columns, new_plain_model, whiten_term
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.refit.resident import EXTRA, new_resident, new_solver
from ..._kernels.serial.ar1 import measure_distances
from .kernel import open_rows
from .profile import (
    KNOTS,
    Terms,
    find_profiles,
    knot,
    new_terms,
    root_at_zero,
    tested_df,
    usual_error,
)
from .reml import new_likelihood, reduce_rows
from .search import Search, find_peak, new_heights, new_search, per_step, without_median_bias

RATE, SIGN, DF = range(3)  # the columns of `Estimates.correlations`


class Estimates(NamedTuple):
    """Each has a row for each fit. The last three have no columns unless tests are calibrated."""

    correlations: Table
    marks: Table
    roots_at_zero: Table
    errors: Table  # as `usual_error`
    knots: Table


@inlined
def _load_terms(
    model: Model,
    results: Results,
    fits: Integers,
    response_unit: Lanes,
    terms: Terms,
    units: Vector,
) -> None:
    """Each term's contrast, its unit, and its least-squares estimate in that."""
    first = units.size - results.coef.width
    fill(terms.least_squares, 0.0)
    load_rows(results.coef, fits, 0, part(terms.least_squares, first, units.size))
    for j in range(units.size):
        units[j] = response_unit * whiten_term(model.inverse, model.origin, j, terms.contrasts[j])
        terms.least_squares[j] /= units[j]


@inlined
def _store_profiles(
    search: Search, terms: Terms, units: Vector, noisy: Mask, fits: Integers, out: Estimates
) -> None:
    reported = out.errors.width
    for column in range(reported):
        j = units.size - reported + column
        known = noisy & (terms.zero_ratios[j] < INF)
        unit = where(known, units[j], NAN)
        root = where(known, root_at_zero(search, terms, j), NAN)
        store_cells(out.roots_at_zero, fits, column, root)
        store_cells(out.errors, fits, column, unit * usual_error(terms, j))
        for number in range(KNOTS):
            value, root = knot(terms, number, j)
            at = 2 * (number * reported + column)
            store_cells(out.knots, fits, at, unit * value)
            store_cells(out.knots, fits, at + 1, root)


@entry
def estimate_correlations(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    timed: bool,
    results: Results,
    estimates: Estimates,
) -> int:
    """From the least-squares fits, which stay as they are. The work must not be spread."""
    size = problems.regressors + 1
    room = new_resident(arena, size, 0, capacity, False)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, size)
    sums = new_likelihood(arena, size, capacity)
    terms = new_terms(arena, size)
    heights = new_heights(arena)
    per_term = new_vector(arena, size)
    lower = new_triangle(arena, size + 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    calibrated = estimates.errors.width > 0
    for position in range(work.first, work.stop, batch_size(work)):
        if problems.stop[0]:
            break
        batch = locate(problems, work, position, solver.tile.places)
        fits = batch.fits
        rows, flags, response_unit = open_rows(problems, batch, results, model, solver, room)
        mark_columns(model, lower, per_term)
        store_rows(estimates.marks, fits, 0, part(per_term, 0, estimates.marks.width))
        invalid, fractional = measure_distances(rows, timed)
        invalid |= (flags & FAILED) != 0
        noisy = ~invalid & ((flags & (PERFECT_FIT | NO_RESIDUAL_DF)) == 0)
        nobs = solver.solution.summary[NOBS]
        rank = to_float(flags >> RANK_SHIFT)
        reduced = reduce_rows(rows, sums)
        search = new_search(reduced, model.inverse, rows.data[EXTRA], nobs, rank, ~fractional)

        peak = find_peak(search, noisy, heights)
        rate, sign = per_step(search, without_median_bias(search, peak))
        df = where(noisy, tested_df(search), where(invalid, NAN, search.df_resid))
        store_cells(estimates.correlations, fits, RATE, rate)
        store_cells(estimates.correlations, fits, SIGN, sign)
        store_cells(estimates.correlations, fits, DF, df)
        if calibrated:
            _load_terms(model, results, fits, response_unit, terms, per_term)
            find_profiles(search, peak, terms)
            _store_profiles(search, terms, per_term, noisy, fits, estimates)
    return 0
