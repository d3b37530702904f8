"""Quantile regression (Koenker and Bassett 1978): the b with the least Σ w·ρ(y − xᵀb).

The check loss ρ(r) is q·r for r ≥ 0, and (q − 1)·r otherwise. From least squares, a fit goes to an
optimum (`optimum.py`), to the middle of the optima if there are many (`middle.py`), and then gets
its errors (`errors.py`), and any that `cov=` asks for (`scores.py`).

Only the side of the fit that a row is on decides the optimum. So a row that is far enough out to
swamp the others' digits, such as a fill value, is clipped to a limit first, and the start is then
the median of y. If the fit comes near such a row, the limit is raised and the fit made again.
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
    minimum,
    no_lanes,
    splat,
    to_float,
    where,
)
from ..._jit.memory import store_cells, store_rows, take_floats
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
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
)
from ..._kernels.batch.problems import Batch, Problems, Work, batch_size, lane_total, locate
from ..._kernels.batch.results import (
    COV_UNDEFINED,
    FAILED,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    Results,
)
from ..._kernels.inference.clusters import cluster_columns
from ..._kernels.inference.model import new_plain_model
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.refit.outliers import SWAMPED, restart_if_swamped
from ..._kernels.refit.resident import (
    EXTRA,
    RESIDUAL,
    WEIGHT,
    Resident,
    close_fits,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    rebase,
    scale_rows,
)
from .errors import Sandwich, estimate_errors
from .middle import move_to_middle
from .optimum import optimise
from .powell import powell_errors
from .scores import Clustering, mark_sides, sandwich_of_clusters, sandwich_of_rows
from .workspace import SCRATCH, STATE_COUNT, Workspace, total_loss

STATISTICS = ("error_scale", "df_test", "loss", "iterations")
_ERROR_SCALE, _DF_TEST, _LOSS, _ITERATIONS = range(4)

_UNCLIPPED = EXTRA  # each row's residual at the start, without its weight
_CLIP_FACTOR = 1e3  # each limit over the last; the first, over the lower quartile of |y − median|
_STILL_FAR = 0.75  # the share of the limit that a clipped row must keep from the fit
# A tail rarer than 1% has no errors unless a row is expected in it. Both are a little short, so
# that rounding cannot fail q = 0.99, or n·q = 1.
_RARE_TAIL = 0.0099
_ONE_ROW = 0.999999


class _Optimum(NamedTuple):
    unit: Lanes  # of the workspace's residuals and coefficients
    loss: Lanes
    iterations: Lanes
    failed: Mask


@inlined
def _clip_residuals(rows: Resident, limit: Lanes, count: Lanes, active: Mask) -> Lanes:
    """Fill RESIDUAL, clipped and weighted, in units of their mean size. Returns that unit."""
    data = rows.data
    total = splat(0.0)
    for i in range(data.width):
        data[SCRATCH, i] = data[WEIGHT, i] * maximum(minimum(data[_UNCLIPPED, i], limit), -limit)
        total += abs(data[SCRATCH, i]) / count
    unit = lane_total(rows.spread, total)
    for i in range(data.width):
        data[RESIDUAL, i] = where(active, data[SCRATCH, i] / unit, data[RESIDUAL, i])
    return unit


@inlined
def _judge_clipping(rows: Resident, q: Lanes, limit: Lanes, unit: Lanes) -> tuple[Lanes, Mask]:
    """The loss that was clipped off, and whether the fit has come near a clipped row."""
    data = rows.data
    loss = splat(0.0)
    approached = splat(0.0)
    for i in range(data.width):
        excess = maximum(abs(data[_UNCLIPPED, i]) - limit, 0.0)
        above = data[_UNCLIPPED, i] > 0.0
        loss = fma(data[WEIGHT, i] * excess, where(above, q, 1.0 - q), loss)
        distance = where(above, unit, -unit) * data[RESIDUAL, i]
        near = distance < _STILL_FAR * data[WEIGHT, i] * limit
        approached += where((excess > 0.0) & near, 1.0, 0.0)
    return lane_total(rows.spread, loss), lane_total(rows.spread, approached) > 0.0


@kernel
def _solve(
    space: Workspace, q: Lanes, count: Lanes, max_iter: int, stop: Ints, active: Mask
) -> _Optimum:
    rows = space.rows
    y_scale = restart_if_swamped(rows, space.model, count, active, SWAMPED, rows.data[SCRATCH])
    limit = _CLIP_FACTOR * y_scale  # infinite where no row swamps the others
    copy(rows.data[RESIDUAL], rows.data[_UNCLIPPED])
    scale_rows(rows, False, 1.0)
    fill(space.coef, 0.0)
    unit = splat(1.0)
    loss = splat(0.0)
    iterations = splat(0.0)
    failed = no_lanes()
    while any_lane(active) and not stop[0]:
        unit = where(active, _clip_residuals(rows, limit, count, active), unit)
        steps, stalled = optimise(space, q, count, max_iter, stop, active)
        move_to_middle(space, q, active & ~stalled)
        clipped_loss, approached = _judge_clipping(rows, q, limit, unit)
        loss = where(active, fma(total_loss(rows, q), unit, clipped_loss), loss)
        iterations = where(active, steps, iterations)
        failed |= stalled
        active &= approached & ~stalled
        limit *= _CLIP_FACTOR
    return _Optimum(unit, loss, iterations, failed)


@inlined
def _fit_batch(
    space: Workspace,
    q: Lanes,
    window: Lanes,
    flags: Integers,
    max_iter: int,
    stop: Ints,
    needs_sides: bool,
    sandwich: Sandwich,
    out: Vector,
) -> Integers:
    """Fill the solver's solution, the sandwich and the statistics. Returns the new flags."""
    count = space.solver.solution.summary[NOBS]
    rank = to_float(flags >> RANK_SHIFT)
    active = (flags & (FAILED | PERFECT_FIT | NO_RESIDUAL_DF)) == 0
    optimum = _solve(space, q, count, max_iter, stop, active)
    if needs_sides:
        mark_sides(space.rows, q, count)
    if any_lane(window > 0.0):
        scale = powell_errors(space, q, count, window, active, sandwich)
        df = count - rank
    else:
        scale, df = estimate_errors(space, q, count, rank, needs_sides, active, sandwich)

    empty_tail = minimum(q, 1.0 - q) < minimum(_ONE_ROW / count, _RARE_TAIL)
    no_errors = active & (empty_tail | ~(scale > 0.0))
    flags |= choose(optimum.failed, NOT_CONVERGED, choose(no_errors, COV_UNDEFINED, 0))
    untestable = (flags & (NOT_CONVERGED | COV_UNDEFINED | NO_RESIDUAL_DF)) != 0
    out[_ERROR_SCALE] = where(untestable, NAN, where(active, scale * optimum.unit, 0.0))
    out[_DF_TEST] = where(active & ~untestable, df, count - rank)
    out[_LOSS] = optimum.loss
    out[_ITERATIONS] = optimum.iterations

    covariance = sandwich.covariance
    for j in range(space.coef.size):
        space.coef[j] *= optimum.unit
        for k in range(j + 1):
            covariance[j, k] = where(active, covariance[j, k], 1.0 if j == k else 0.0)
    rebase(space.model, space.solver, False, space.coef, NAN)
    return flags


@inlined
def _store_sandwiches(
    problems: Problems,
    batch: Batch,
    space: Workspace,
    q: Lanes,
    clustering: Clustering,
    sums: Matrix,
    covariance: Triangle,
    sandwiches: Table,
) -> None:
    """Side by side: that of the rows, that which is asked for, and the number of its clusters."""
    values = cells(covariance)
    clusters = splat(INF)
    sandwich_of_rows(space, q, covariance)
    store_rows(sandwiches, batch.fits, 0, values)
    if clustering.ways:
        clusters = sandwich_of_clusters(problems, batch, space, q, clustering, sums, covariance)
    store_rows(sandwiches, batch.fits, values.size, values)
    store_cells(sandwiches, batch.fits, 2 * values.size, clusters)


@entry
def fit_quantile(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    max_iter: int,
    levels: Floats,
    windows: Floats,
    clustering: Clustering,
    results: Results,
    statistics: Table,
    meats: Table,
    sandwiches: Table,
) -> int:
    """Continues from least squares. `levels` has each fit's quantile, and `windows` either those of
    the textbook's bandwidths, or nothing.

    `meats` gets the whole sandwich in the basis, from which the caller finds the standard errors.
    `sandwiches` gets those of the scores themselves, unless it is empty.
    """
    terms = problems.regressors + 1
    storage = new_resident(arena, terms, STATE_COUNT, capacity, work.spread)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    coef = new_vector(arena, terms)
    step = new_vector(arena, terms)
    out = new_vector(arena, statistics.width)
    sandwich = Sandwich(new_triangle(arena, terms), new_triangle(arena, terms))
    sums = new_matrix(arena, terms + 1, cluster_columns(clustering.span, work.spread))
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    needs_sides = problems.weighted or sandwiches.size > 0
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_fits(results, batch.fits, model, solver.solution)
        rows = load_resident(problems, batch, model, (flags & FAILED) != 0, solver, storage)
        space = Workspace(rows, model, solver, coef, step)
        q = take_floats(levels, batch.fits)
        window = take_floats(windows, batch.fits) if windows.size else splat(0.0)
        flags = _fit_batch(
            space, q, window, flags, max_iter, problems.stop, needs_sides, sandwich, out
        )
        store_rows(meats, batch.fits, 0, cells(sandwich.covariance))
        if sandwiches.size:
            _store_sandwiches(
                problems, batch, space, q, clustering, sums, sandwich.covariance, sandwiches
            )
        seen |= close_fits(results, batch.fits, model, flags, solver.solution, out, statistics)
    return seen
