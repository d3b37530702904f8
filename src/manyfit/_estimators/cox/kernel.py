"""Cox's proportional hazards model: a row's hazard is its stratum's baseline times exp(xᵀβ).

Least squares has judged the data and left an orthonormal basis. From there a fit puts its rows in
order (`rows.py`), maximises the partial likelihood (`partial.py`), learns what that identifies
(`identification.py`), is described (`concordance.py`, `baseline.py`), and gets its sandwich
(`residuals.py`, `influence.py`) or its tests (`expansion.py`, `refits.py`).
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    is_number,
    minimum,
    no_lanes,
    splat,
    splat_int,
    to_integers,
    union,
    where,
)
from ..._jit.memory import store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    columns_of,
    copy,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Batch, Problems, Work, batch_size, lane_total, locate
from ..._kernels.batch.results import (
    ALIASED,
    EXPLAINED,
    FAILED,
    INVALID_DATA,
    LEVEL,
    NOBS,
    NOT_CONVERGED,
    POSTPONED,
    RANK_SHIFT,
    RESIDUAL_NORM,
    SEPARATED,
    TOO_FEW_ROWS,
    Results,
    Solution,
    new_solution,
    store_factors,
    store_fits,
)
from ..._kernels.inference.clusters import cluster_columns
from ..._kernels.inference.model import Model, new_plain_model
from ..._kernels.linalg.triangular import multiply_upper
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.ols.verdict import blank
from ..._kernels.refit.fixed_term import no_fixed_term
from ..._kernels.refit.resident import Solver, open_fits, sized_solver
from .baseline import MEANS, Baselines, store_baselines, store_last_columns
from .concordance import Ranking, find_concordance, new_ranking
from .corrections import Estimate
from .expansion import Tested, Workspace, cut_workspace, expand_roots, new_workspace
from .identification import Basis, drop_aliased, open_basis, term_axis, whiten
from .influence import Influences, find_influences, new_influences
from .knots import NOTHING, Roots
from .partial import ETA, EXPECTED, ROWS_END, Descended, State, descend, evaluate
from .refits import Starts, new_starts, refit_roots
from .residuals import find_exposures, find_meat, to_scores
from .risk_sets import (
    ENTRY,
    EVENT_WEIGHT,
    SETS_END,
    TIME,
    WEIGHT,
    Entries,
    RiskSets,
    has_late_entry,
    lay_out,
    new_entries,
    new_shifted,
)
from .rows import NO_COLUMN, Layout, Loader, load_rows_in_order, new_loader
from .trends import store_trends

STATISTICS = (
    "events",
    "loglik",
    "null_loglik",
    "concordance",
    "iterations",
    "response_checksum",
    "clusters",
)
_EVENTS, _LOGLIK, _NULL_LOGLIK, _CONCORDANCE, _ITERATIONS, _CHECKSUM, _CLUSTERS = range(7)
# On Newton's decrement, for each event and at most. The errors are then right to six or seven
# digits, and the coefficients, which take one more step, to eleven.
_TOLERANCE_PER_EVENT = 5e-14
_LOOSEST_TOLERANCE = 1e-11
_HASTY_STEPS = 8  # a fit that needs more is postponed, so as not to hold up its tile


class Method(NamedTuple):
    layout: Layout
    max_iter: int
    patient: bool  # whether to take slow fits and refits, or else to leave them POSTPONED
    ranks: bool  # whether to find the concordance
    ways: int  # of clustering
    span: int  # the clusters' numbers are below it


class Outputs(NamedTuple):
    """A table that is empty is not wanted."""

    results: Results
    statistics: Table
    roots: Roots
    meats: Table
    baselines: Baselines
    trends: Table


class _Scratch(NamedTuple):
    loader: Loader
    model: Model
    solver: Solver
    solution: Solution
    basis: Basis
    vectors: Matrix  # with a place for each term
    sets: Matrix
    entries: Entries
    shifted: Ints
    rows: Matrix
    means: Matrix
    exposures: Matrix
    ranking: Ranking
    work: Workspace
    starts: Starts
    sums: Matrix  # of the clusters
    meat: Triangle
    influences: Influences
    line: Vector  # of the table of baselines
    out: Vector  # the statistics


_NEEDS = 6  # the row of the vectors after those of the state


@inlined
def _allocate(
    arena: Arena, problems: Problems, work: Work, capacity: int, method: Method, outputs: Outputs
) -> _Scratch:
    terms = problems.regressors
    is_late = method.layout.columns[ENTRY] != NO_COLUMN
    has_influences = outputs.meats.size > 0 and outputs.baselines.edges.size > 0
    return _Scratch(
        new_loader(arena, method.layout, terms, capacity, work.spread),
        new_plain_model(arena, terms + 1),
        sized_solver(arena, problems, terms),
        new_solution(arena, terms + 1),
        Basis(new_triangle(arena, terms), new_vector(arena, terms)),
        new_matrix(arena, _NEEDS + 1, terms),
        new_matrix(arena, SETS_END, capacity),
        new_entries(arena, capacity if is_late else 0),
        new_shifted(arena),
        new_matrix(arena, ROWS_END, capacity),
        new_matrix(arena, terms, capacity),
        new_matrix(arena, terms, capacity),
        new_ranking(arena, capacity if method.ranks else 0, work.spread),
        new_workspace(arena, terms, capacity),
        new_starts(arena, terms),
        new_matrix(arena, terms + 1, cluster_columns(method.span, work.spread)),
        new_triangle(arena, terms),
        new_influences(arena, terms, capacity if has_influences else 0, method.span, work.spread),
        new_vector(arena, MEANS + terms),
        new_vector(arena, _CLUSTERS + 1),
    )


@inlined
def _count_events(sets: RiskSets, out: Vector) -> Lanes:
    """Also starts the checksum, by which `compare` knows the rows. Returns their mean weight."""
    count = splat(0.0)
    weight = splat(0.0)
    checksum = splat(0.0)
    for i in range(sets.data.width):
        of_event = sets.data[EVENT_WEIGHT, i]
        count += where(of_event != 0.0, 1.0, 0.0)
        weight += of_event
        checksum = fma(sets.given[WEIGHT, i] + of_event, abs(sets.given[TIME, i]), checksum)
    out[_EVENTS] = lane_total(sets.spread, count)
    out[_CHECKSUM] = lane_total(sets.spread, checksum)
    return lane_total(sets.spread, weight) / out[_EVENTS]


@inlined
def _load(
    problems: Problems, batch: Batch, method: Method, least_squares: Results, scratch: _Scratch
) -> tuple[State, Integers]:
    """With the coefficients at zero. The flags say which fits have failed."""
    flags = open_fits(least_squares, batch.fits, scratch.model, scratch.solution) & FAILED
    given, basis, invalid = load_rows_in_order(
        problems,
        batch,
        method.layout,
        scratch.model,
        flags != 0,
        scratch.solver.tile,
        scratch.loader,
    )
    rows = given.width
    room = RiskSets(
        given,
        columns_of(scratch.sets, 0, rows),
        scratch.entries,
        scratch.shifted,
        False,
        batch.spread,
    )
    sets = lay_out(room, scratch.loader.sorter)
    unit = _count_events(sets, scratch.out)
    flags = choose((flags == 0) & (scratch.out[_EVENTS] == 0.0), TOO_FEW_ROWS, flags)
    vectors = scratch.vectors
    state = State(
        sets,
        basis,
        columns_of(scratch.means, 0, rows),
        columns_of(scratch.rows, 0, rows),
        scratch.solver,
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
        vectors[5],
        problems.stop,
        problems.weighted,
        unit,
    )
    fill(state.coef, 0.0)
    open_basis(scratch.model, state, scratch.basis)
    return state, choose(invalid, INVALID_DATA, flags)


@inlined
def _drop_bystanders(state: State) -> None:
    """A row that is at risk at no event adds nothing but rounding to a difference of sums."""
    for i in range(state.rows.width):
        is_bystander = state.rows[EXPECTED, i] == 0.0
        state.sets.given[WEIGHT, i] = where(is_bystander, 0.0, state.sets.given[WEIGHT, i])


@inlined
def _maximise(state: State, live: Mask, max_steps: int, scratch: _Scratch) -> Descended:
    first = evaluate(state)
    scratch.out[_NULL_LOGLIK] = -0.5 * first[0]
    scratch.out[_CHECKSUM] += abs(first[0])
    if any_lane(drop_aliased(state, live, scratch.basis)):
        first = evaluate(state)
    if has_late_entry(state.sets):
        _drop_bystanders(state)
    tolerance = state.unit * minimum(
        _TOLERANCE_PER_EVENT * scratch.out[_EVENTS], _LOOSEST_TOLERANCE
    )
    end = descend(state, no_fixed_term(state.coef), live, tolerance, max_steps, first)
    for j in range(state.coef.size):  # the last step, which `descend` has left to take
        state.coef[j] += where(live & ~end.failed & ~end.levelled, state.step[j], 0.0)
    return end


@inlined
def _report(state: State, basis: Basis, axis: Vector, solution: Solution) -> Lanes:
    """Fill the solution, with nothing in the intercept's place. Returns the rank."""
    terms = state.coef.size
    coef = part(solution.coef, 1, terms + 1)
    rank = splat(0.0)
    multiply_upper(basis.inverse, state.coef, coef)
    fill(cells(solution.inverse), 0.0)
    fill(solution.constant, 0.0)
    for j in range(terms):
        error, infinite = term_axis(state, basis, j, axis)
        coef[j] = where(state.in_model[j] != 0.0, coef[j], NAN)
        solution.stderr[j + 1] = where(infinite | (state.in_model[j] == 0.0), NAN, error)
        copy(basis.inverse[j], part(solution.inverse[j + 1], 1, j + 2))
        rank += state.in_model[j]
    solution.summary[LEVEL] = 0.0
    solution.summary[RESIDUAL_NORM] = NAN
    solution.summary[EXPLAINED] = NAN
    return rank


@inlined
def _clear_aliased(state: State) -> None:
    """Their columns have served the baseline, and must add nothing to sums over the directions."""
    for j in range(state.coef.size):
        if any_lane(state.in_model[j] == 0.0):
            for i in range(state.rows.width):
                state.basis[j, i] = where(state.in_model[j] == 0.0, 0.0, state.basis[j, i])
                state.means[j, i] = where(state.in_model[j] == 0.0, 0.0, state.means[j, i])


@inlined
def _describe(
    state: State, method: Method, tested: Tested, scratch: _Scratch, outputs: Outputs
) -> None:
    """All that needs the state at the estimate, other than the tests."""
    out = scratch.out
    fits = tested.fits
    etas = state.rows[ETA]
    exposures = columns_of(scratch.exposures, 0, etas.size)
    out[_CONCORDANCE] = NAN
    out[_CLUSTERS] = NAN
    if method.ranks and any_lane(tested.converged):
        for i in range(etas.size):
            etas[i] = where(tested.converged & is_number(etas[i]), etas[i], 0.0)
        found = find_concordance(state.sets, etas, scratch.loader.sorter, scratch.ranking)
        out[_CONCORDANCE] = where(tested.converged, found, NAN)
    if outputs.baselines.edges.size:
        centre = scratch.basis.centre
        store_baselines(
            state, centre, fits, tested.converged, exposures, scratch.line, outputs.baselines
        )
    _clear_aliased(state)
    if outputs.trends.size:
        store_trends(state, fits, scratch.meat, outputs.trends)
    if outputs.meats.size or outputs.roots.at_zero.size:
        find_exposures(state, exposures)
    if outputs.meats.size:
        to_scores(state, etas, exposures)
        out[_CLUSTERS] = find_meat(state, exposures, method.ways, scratch.sums, scratch.meat)
        store_rows(outputs.meats, fits, 0, cells(scratch.meat))
    if outputs.meats.size and outputs.baselines.edges.size:
        found = find_influences(
            state, exposures, method.ways, scratch.sums, tested.converged, scratch.influences
        )
        store_last_columns(state.sets, found, fits, tested.converged, outputs.baselines)


@inlined
def _add_tests(
    state: State, patient: bool, tested: Tested, scratch: _Scratch, roots: Roots
) -> Mask:
    """Returns the fits that are left to be refitted."""
    needs = scratch.vectors[_NEEDS]
    exposures = columns_of(scratch.exposures, 0, state.rows.width)
    work = cut_workspace(scratch.work, state.rows.width)
    expand_roots(state, scratch.basis, exposures, tested, work, roots, needs)
    pending = no_lanes()
    for term in range(needs.size):
        pending |= needs[term] != NOTHING
    if not patient:
        return pending
    estimate = Estimate(exposures, scratch.basis.inverse, tested)
    refit_roots(state, scratch.basis, estimate, needs, scratch.starts, work, roots)
    return no_lanes()


@inlined
def _close(fits: Integers, flags: Integers, scratch: _Scratch, outputs: Outputs) -> int:
    failed = (flags & FAILED) != 0
    unfitted = (flags & (FAILED | NOT_CONVERGED)) != 0
    out = scratch.out
    if any_lane(unfitted):
        blank(scratch.solution, unfitted)
        out[_LOGLIK] = where(unfitted, NAN, out[_LOGLIK])
        for k in range(_EVENTS + 1, out.size):
            out[k] = where(failed, NAN, out[k])
    flags = choose(failed, flags & FAILED, flags)
    store_rows(outputs.statistics, fits, 0, out)
    store_fits(outputs.results, fits, scratch.solution, flags)
    store_factors(outputs.results, fits, scratch.solution.constant, scratch.solution)
    return union(flags)


@entry
def fit_cox(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    method: Method,
    least_squares: Results,
    outputs: Outputs,
) -> int:
    """Returns the union of the flags."""
    scratch = _allocate(arena, problems, work, capacity, method, outputs)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    out = scratch.out
    patient = method.patient or work.spread
    max_steps = method.max_iter if patient else min(method.max_iter, _HASTY_STEPS)
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, scratch.solver.tile.places)
        state, flags = _load(problems, batch, method, least_squares, scratch)
        live = flags == 0
        end = _maximise(state, live, max_steps, scratch)
        converged = live & ~end.failed & (end.deviance < INF)
        separated = whiten(state, converged, end.levelled, scratch.basis)
        rank = _report(state, scratch.basis, scratch.work.axis, scratch.solution)
        out[_LOGLIK] = -0.5 * end.deviance
        out[_ITERATIONS] = end.steps

        rows = scratch.solution.summary[NOBS]
        tested = Tested(batch.fits, converged, separated, rank - 1.0, out[_EVENTS], rows)
        _describe(state, method, tested, scratch, outputs)
        postponed = live & ~converged & (not patient)
        if outputs.roots.at_zero.size:
            postponed |= _add_tests(state, patient, tested, scratch, outputs.roots)

        flags |= (to_integers(rank) << RANK_SHIFT) | choose(rank < state.coef.size, ALIASED, 0)
        flags |= choose(separated, SEPARATED, 0) | choose(live & ~converged, NOT_CONVERGED, 0)
        seen |= _close(batch.fits, choose(postponed, splat_int(POSTPONED), flags), scratch, outputs)
    return seen
