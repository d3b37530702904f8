"""r* for ordinary data, by its expansion about the estimate, with no refit.

In the basis where J is the identity, let a be the change in a row's η when the term moves by one
standard error and the others follow. Let κ(·) be a cumulant over an event's risk set, summed over
the events. With the term t errors above its estimate, Wald's statistic is z = −t, and

    log(r / z) = κ(a, a, a)·t/6 + ((κ(a, a, a, a) − 3|g|²)/24 − κ(a, a, a)²/36)·t²,
    log(u / z) = Σ b²·Rₐ·t/2,
    log ρ      = (Σ b·cᵀR − κ(a, zᵀ, z)/2)·t,  over the other terms' directions.

Here g is κ(a, a, z) in those directions: the bend in the others' path. c and R are as in
`residuals.py`, and b and Rₐ are their parts along the term. `corrections.py` defines u and ρ.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Lanes, Mask, fma, is_number, minimum, splat, sqrt, where
from ..._jit.memory import store_cells
from ..._jit.views import (
    Arena,
    Matrix,
    Vector,
    add_multiple,
    columns_of,
    dot,
    fill,
    new_matrix,
    new_vector,
    part,
    submatrix,
)
from ..._kernels.batch.problems import lane_total
from ..._kernels.math.elementary import NAN, exp
from .identification import Basis, term_axis
from .knots import KNOTS, NOTHING, REFIT_AT_ZERO, REFIT_KNOTS, Roots, knot_column, root_of_knot
from .partial import (
    EXPECTED,
    State,
    combine_columns,
    expected_sums,
    project_columns,
    risk_set_means,
)
from .residuals import schoenfeld
from .risk_sets import TIE_WEIGHT

# A move is the root mean square change in η, with each row weighed by its share of the information.
_LONGEST_MOVE = 3.0  # beyond it r / z is held where it is
_INTERVAL_ROOT = 4.5  # the knots are refitted unless the series is trusted so far
_DECISIVE_ROOT = 6.0  # and zero is, unless it is trusted up to a p-value of 2e-9
_EVENTS_PER_TERM = 10.0  # with fewer for each other term, log ρ is no longer straight
# Rows of `Workspace.rows`: a; its mean over each risk set; Rₐ; b; cᵀR; and two for any use.
MOVE, MEAN_MOVE, MOVE_EXPOSURE, MOVE_RESIDUAL, PULL, SPARE, OTHER_SPARE, _ROWS_END = range(8)


class Workspace(NamedTuple):
    rows: Matrix
    axis: Vector
    bend: Vector  # κ(a, a, z)
    bias: Vector  # κ(zᵀ, z, z)


class _Series(NamedTuple):
    root_linear: Lanes  # the coefficients of t and t² in log(r / z)
    root_square: Lanes
    correction: Lanes  # that of t in log(u·ρ / r)
    move: Lanes  # for one standard error


@inlined
def new_workspace(arena: Arena, terms: int, capacity: int) -> Workspace:
    return Workspace(
        new_matrix(arena, _ROWS_END, capacity),
        new_vector(arena, terms),
        new_vector(arena, terms),
        new_vector(arena, terms),
    )


@inlined
def cut_workspace(work: Workspace, rows: int) -> Workspace:
    return Workspace(columns_of(work.rows, 0, rows), work.axis, work.bend, work.bias)


@kernel
def along_axis(columns: Matrix, first: int, axis: Vector, values: Vector) -> None:
    """Each row's part along an axis that is zero before its first place."""
    later = submatrix(columns, first, columns.size, columns.width)
    combine_columns(later, part(axis, first, axis.size), part(values, 0, 0), values)


@kernel
def _third_cumulants(
    state: State, squares: Vector, exposures: Vector, shifts: Vector, cumulants: Vector
) -> None:
    """κ(a, a, z), or its sum over several a, from each row's a² and a·Rₐ, and each event's mean of
    a² less twice its squared mean of a. The last is used up.
    """
    expected_sums(state, shifts, shifts)
    for i in range(shifts.size):
        shifts[i] = fma(2.0, exposures[i], -fma(state.rows[EXPECTED, i], squares[i], shifts[i]))
    project_columns(state.sets.spread, state.basis, shifts, cumulants)


@inlined
def _sum_all_directions(state: State, exposures: Matrix, work: Workspace) -> None:
    """Find the bias, and each row's PULL."""
    rows = work.rows
    squares = rows[MOVE]
    squared_means = rows[MEAN_MOVE]
    exposed = rows[MOVE_EXPOSURE]
    shifts = rows[SPARE]
    for k in (MOVE, MEAN_MOVE, MOVE_EXPOSURE, PULL):
        fill(rows[k], 0.0)
    for j in range(exposures.size):
        schoenfeld(state, state.basis[j], state.means[j], rows[MOVE_RESIDUAL])
        for i in range(rows.width):
            z = state.basis[j, i]
            rows[PULL, i] = fma(rows[MOVE_RESIDUAL, i], exposures[j, i], rows[PULL, i])
            squares[i] = fma(z, z, squares[i])
            exposed[i] = fma(z, exposures[j, i], exposed[i])
            squared_means[i] = fma(state.means[j, i], state.means[j, i], squared_means[i])
    risk_set_means(state, squares, shifts)
    add_multiple(-2.0, squared_means, shifts, shifts.size)
    _third_cumulants(state, squares, exposed, shifts, work.bias)


@kernel
def follow_term(state: State, exposures: Matrix, term: int, work: Workspace) -> None:
    """Fill a, its means, Rₐ and b, for the workspace's axis."""
    rows = work.rows
    along_axis(state.basis, term, work.axis, rows[MOVE])
    along_axis(state.means, term, work.axis, rows[MEAN_MOVE])
    along_axis(exposures, term, work.axis, rows[MOVE_EXPOSURE])
    schoenfeld(state, rows[MOVE], rows[MEAN_MOVE], rows[MOVE_RESIDUAL])


@inlined
def _fourth_moments(state: State, work: Workspace) -> tuple[Lanes, Lanes]:
    """The central moment of a, and its cumulant. Leaves what `_third_cumulants` takes."""
    rows = work.rows
    moment = splat(0.0)
    squared_variances = splat(0.0)
    for i in range(rows.width):
        a = rows[MOVE, i]
        square = rows[OTHER_SPARE, i] = a * a
        exposed = rows[MOVE_EXPOSURE, i] = a * rows[MOVE_EXPOSURE, i]
        moment = fma(square, 4.0 * exposed - 3.0 * state.rows[EXPECTED, i] * square, moment)
    risk_set_means(state, rows[OTHER_SPARE], rows[SPARE])
    for i in range(rows.width):
        weight = state.sets.data[TIE_WEIGHT, i]
        squared_mean = rows[MEAN_MOVE, i] * rows[MEAN_MOVE, i]
        variance = rows[SPARE, i] - squared_mean
        moment = fma(weight * squared_mean, 6.0 * variance + 3.0 * squared_mean, moment)
        squared_variances = fma(weight * variance, variance, squared_variances)
        rows[SPARE, i] = variance - squared_mean
    spread = state.sets.spread
    return lane_total(spread, moment), lane_total(spread, moment - 3.0 * squared_variances)


@inlined
def _series_of(state: State, work: Workspace) -> _Series:
    rows = work.rows
    terms = work.axis.size
    own = splat(0.0)
    pull = splat(0.0)
    for i in range(rows.width):
        residual = rows[MOVE_RESIDUAL, i]
        own = fma(residual * residual, rows[MOVE_EXPOSURE, i], own)
        pull = fma(residual, rows[PULL, i], pull)
    own = lane_total(state.sets.spread, own)
    pull = lane_total(state.sets.spread, pull)
    moment, kurtosis = _fourth_moments(state, work)
    _third_cumulants(state, rows[OTHER_SPARE], rows[MOVE_EXPOSURE], rows[SPARE], work.bend)
    skewness = dot(work.bend, work.axis, terms)
    bent = dot(work.bend, work.bend, terms) - skewness * skewness
    linear = skewness / 6.0
    square = (kurtosis - 3.0 * bent) / 24.0 - linear * linear
    log_rho = (pull - own) - 0.5 * (dot(work.bias, work.axis, terms) - skewness)
    return _Series(linear, square, 0.5 * own + log_rho - linear, sqrt(abs(moment)))


@kernel
def _roots_at(series: _Series, z: Lanes) -> tuple[Lanes, Lanes]:
    """r and r* where Wald's statistic is z."""
    share = minimum(1.0, _LONGEST_MOVE / (series.move * abs(z)))
    t = -z * share
    ratio = exp(t * fma(series.root_square, t, series.root_linear))
    return z * ratio, z * ratio - share * series.correction / ratio


@inlined
def _needs_of(series: _Series, z: Lanes, trusted_move: float) -> Lanes:
    trusted = trusted_move / series.move  # as a z
    at_zero = (abs(z) > trusted) & (trusted < _DECISIVE_ROOT)
    at_zero |= series.move * abs(z) > _LONGEST_MOVE
    return where(trusted >= _INTERVAL_ROOT, where(at_zero, REFIT_AT_ZERO, NOTHING), REFIT_KNOTS)


class Tested(NamedTuple):
    """A tile's finished fits."""

    fits: Integers
    converged: Mask
    separated: Mask
    others: Lanes  # the rank, less one
    events: Lanes
    rows: Lanes


@kernel
def expand_roots(
    state: State,
    basis: Basis,
    exposures: Matrix,
    tested: Tested,
    work: Workspace,
    roots: Roots,
    needs: Vector,
) -> None:
    """Also writes what each term still needs."""
    fits = tested.fits
    is_doubtful = tested.separated | (tested.events < _EVENTS_PER_TERM * tested.others)
    _sum_all_directions(state, exposures, work)
    fill(needs, NOTHING)
    for term in range(roots.first, needs.size):
        error = term_axis(state, basis, term, work.axis)[0]
        follow_term(state, exposures, term, work)
        series = _series_of(state, work)
        is_fitted = tested.converged & (state.in_model[term] != 0.0)
        estimate = where(is_fitted, dot(work.axis, state.coef, needs.size), NAN)  # in errors
        wanted = where(is_doubtful, REFIT_KNOTS, _needs_of(series, estimate, roots.trusted_move))
        needs[term] = where(is_number(estimate), wanted, NOTHING)
        plain, modified = _roots_at(series, estimate)
        store_cells(roots.at_zero, fits, term, modified)
        store_cells(roots.plain, fits, term, plain)
        for k in range(KNOTS):
            root = root_of_knot(k)
            z = where(is_fitted, root * exp(series.root_linear * root), NAN)
            column = knot_column(roots, term, k)
            store_cells(roots.knots, fits, column, (estimate - z) * error)
            store_cells(roots.knots, fits, column + 1, _roots_at(series, z)[1])
