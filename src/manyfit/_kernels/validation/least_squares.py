"""Cross-validation of least squares, from one reading of the rows.

Eight problems are held in cache, and the cross-products of each segment of their rows are summed
once. A fold adds up those that it trains on, and never subtracts, so a wild row that it holds out
cannot cost it digits. The usual Cholesky solver then accepts the fold or leaves it in doubt.

A tested row of weight w is inside its prediction interval if

    w·(y − ŷ)² ≤ t²·s²·(1 + w·zᵀz)

for the fold's scale s, its quantile t, and the row's whitened regressors z.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    WIDTH,
    Lanes,
    any_lane,
    fma,
    maximum,
    no_lanes,
    splat,
    to_integers,
    union,
    where,
)
from ..._jit.memory import load_rows, next_eight, store_cells, take_floats, take_ints
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    add_multiple,
    as_floats,
    cells,
    columns_of,
    fill,
    new_matrix,
    new_vector,
    overdrawn,
    part,
    triangle_at,
)
from ..batch.moments import COUNT, Moments, clear, new_moments, tally_block
from ..batch.pack import Tile, new_tile
from ..batch.problems import BLOCK, Batch, Problems, Work, locate
from ..batch.results import (
    DOUBTFUL,
    LEVEL,
    RESIDUAL_NORM,
    Results,
    Solution,
    new_solution,
    store_factors,
    store_fits,
)
from ..math.elementary import NAN
from ..ols.cholesky import new_cholesky
from ..ols.fast import solve_unrolled
from .folds import (
    NO_FOLD,
    add_to_folds,
    count_folds,
    load_origin,
    number_by_column,
    number_runs,
    rows_between,
)
from .scores import SCORED, Tally, empty_tally, store_scores, with_row

UNSOLVED = -1.0  # as a fit's count of scored rows


class Segments(NamedTuple):
    """The fields of a `FoldPlan`."""

    edges: Ints
    earlier: Ints


class SegmentSums(NamedTuple):
    """What `sum_folds` leaves."""

    squares: Results
    sums: Table
    counts: Table


class Validation(NamedTuple):
    plan: Segments
    longest: int  # of the fits' rows
    critical: Floats  # t, by its degrees of freedom
    firsts: Ints  # where each fit's predictions start
    predictions: Floats
    scores: Table


class _Held(NamedTuple):
    """A batch's rows, and the sums of their segments."""

    scaled: Matrix  # the root weights, and [X | y] about the origin times those
    segments: Vector
    predicted: Vector
    sums: Vector
    counts: Vector


@inlined
def _hold_rows(problems: Problems, batch: Batch, tile: Tile, moments: Moments, held: _Held) -> None:
    """A column after the response, if there is one, has the segments."""
    size = held.scaled.size
    clear(problems, moments)
    fill(held.scaled[0], 0.0)  # a call that is stopped packs no rows
    for block in range(batch.blocks):
        values = tally_block(problems, batch, block, tile, moments, True)[0]
        first = block * BLOCK
        for j in range(size):
            for i in range(values.width):
                held.scaled[j, first + i] = values[j, i]
        if problems.columns > size:
            own = part(held.segments, first, first + values.width)
            number_by_column(values[0], tile.values[size], own)
    if problems.columns == size:
        folds = held.counts.size
        rows = moments.tallies[COUNT]
        number_runs(held.scaled[0], rows, folds, splat(0.0), held.segments)
        if any_lane(rows < folds):
            for i in range(held.segments.size):
                held.segments[i] = where(rows < folds, NO_FOLD, held.segments[i])


@inlined
def _sum_segments(held: _Held, tile: Tile, scratch: Matrix, weighted: bool) -> None:
    segments = held.counts.size
    fill(held.sums, 0.0)
    for first in range(0, held.segments.size, BLOCK):
        stop = min(first + BLOCK, held.segments.size)
        block = columns_of(held.scaled, first, stop)
        numbers = part(held.segments, first, stop)
        add_to_folds(block, numbers, segments, held.sums, scratch, tile.ahead)
    if weighted:
        fill(held.counts, 0.0)
        count_folds(held.segments, held.counts)
        return
    for segment in range(segments):
        held.counts[segment] = triangle_at(held.sums, segment, held.scaled.size)[0, 0]


@inlined
def _merge_training(
    plan: Segments, fold: int, sums: Vector, counts: Vector, moments: Moments
) -> None:
    total = cells(moments.products)
    count = splat(0.0)
    fill(total, 0.0)
    for segment in range(plan.earlier[fold] if plan.earlier.size else counts.size):
        if not plan.edges[fold] <= segment < plan.edges[fold + 1]:
            own = cells(triangle_at(sums, segment, moments.products.size))
            add_multiple(1.0, own, total, total.size)
            count += counts[segment]
    moments.tallies[COUNT] = count


@inlined
def _leverage(inverse: Triangle, scaled: Matrix, i: int) -> Lanes:
    """w·zᵀz."""
    total = splat(0.0)
    for j in range(inverse.size):
        whitened = splat(0.0)
        for k in range(j + 1):
            whitened = fma(inverse[j, k], scaled[k, i], whitened)
        total = fma(whitened, whitened, total)
    return total


@inlined
def _test_fold(
    problems: Problems,
    job: Validation,
    fold: int,
    held: _Held,
    moments: Moments,
    solution: Solution,
    tally: Tally,
) -> Tally:
    """Predict the rows that the fold has held out, and add them to the tally."""
    scaled = held.scaled
    response = scaled.size - 1
    origin = moments.origin[response]
    level = solution.summary[LEVEL] - origin
    df = maximum(moments.tallies[COUNT] - (problems.regressors + problems.intercept), 1.0)
    margin = take_floats(job.critical, to_integers(df)) * solution.summary[RESIDUAL_NORM]
    limit = margin * margin / df
    low = job.plan.edges[fold]
    high = job.plan.edges[fold + 1]
    first, stop = rows_between(held.segments, low, high)
    for i in range(first, stop):
        is_tested = (held.segments[i] >= low) & (held.segments[i] < high)
        root = where(is_tested, scaled[0, i], 0.0)
        fitted = level * root
        for j in range(1, response):
            fitted = fma(solution.coef[j], scaled[j, i], fitted)
        y = where(is_tested, scaled[response, i], 0.0)
        error = where(is_tested, y - fitted, 0.0)
        is_inside = error * error <= limit
        if any_lane(is_tested & ~is_inside):  # any leverage only widens the interval
            is_inside = error * error <= fma(_leverage(solution.inverse, scaled, i), limit, limit)
        if problems.weighted:
            unit = where(is_tested, 1.0 / root, 0.0)
            y *= unit
            fitted *= unit
            error *= unit
        held.predicted[i] = where(is_tested, fitted + origin, held.predicted[i])
        copies = where(is_tested, 1.0, 0.0)
        covered = where(is_inside, 1.0, 0.0)
        tally = with_row(tally, copies, root * root, y + origin, error, error * error, covered)
    return tally


@inlined
def _store_predictions(job: Validation, batch: Batch, predicted: Vector) -> None:
    firsts = take_ints(job.firsts, batch.fits)
    values = as_floats(predicted)
    for lane in range(WIDTH):
        first = firsts[lane]
        for i in range(batch.length[lane]):
            job.predictions[first + i] = values[i * WIDTH + lane]


@entry
def validate_folds(arena: Arena, problems: Problems, work: Work, job: Validation) -> int:
    """For problems that keep to one lane. Returns DOUBTFUL if some fit is left `UNSOLVED`."""
    size = problems.regressors + 2
    segments = job.plan.edges[job.plan.edges.size - 1]
    tile = new_tile(arena, problems)
    moments = new_moments(arena, problems, True)
    cholesky = new_cholesky(arena, size - 1)
    solution = new_solution(arena, size - 1)
    scratch = new_matrix(arena, size, BLOCK)
    room = new_matrix(arena, size, job.longest)
    per_row = new_matrix(arena, 2, job.longest)
    sums = new_vector(arena, segments * (size * (size + 1) // 2))
    counts = new_vector(arena, segments)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        numbers = part(per_row[0], 0, batch.longest)
        predicted = part(per_row[1], 0, batch.longest)
        held = _Held(columns_of(room, 0, batch.longest), numbers, predicted, sums, counts)
        _hold_rows(problems, batch, tile, moments, held)
        _sum_segments(held, tile, scratch, problems.weighted)
        fill(predicted, NAN)
        tally = empty_tally()
        in_doubt = no_lanes()
        for fold in range(job.plan.edges.size - 1):
            _merge_training(job.plan, fold, sums, counts, moments)
            flags = solve_unrolled(problems, moments, cholesky, solution, tile.ahead)
            tested_before = tally.count
            tally = _test_fold(problems, job, fold, held, moments, solution, tally)
            in_doubt |= ((flags & DOUBTFUL) != 0) & (tally.count > tested_before)
        _store_predictions(job, batch, predicted)
        store_scores(tally, False, batch.fits, job.scores)
        if any_lane(in_doubt):
            store_cells(job.scores, batch.fits, SCORED, where(in_doubt, UNSOLVED, tally.count))
            seen = DOUBTFUL
    return seen


@entry
def fit_merged(
    arena: Arena,
    problems: Problems,
    work: Work,
    plan: Segments,
    fold: int,
    summed: SegmentSums,
    results: Results,
) -> int:
    """One fold's fits, for an estimator that starts from least squares. No row is read."""
    terms = problems.regressors + 1
    moments = new_moments(arena, problems, True)
    cholesky = new_cholesky(arena, terms)
    solution = new_solution(arena, terms)
    sums = new_vector(arena, summed.sums.width)
    counts = new_vector(arena, summed.counts.width)
    ahead = new_tile(arena, problems).ahead
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    clear(problems, moments)
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        fits = next_eight(position, work.stop)
        load_origin(summed.squares, fits, moments.origin)
        load_rows(summed.sums, fits, 0, sums)
        load_rows(summed.counts, fits, 0, counts)
        _merge_training(plan, fold, sums, counts, moments)
        flags = solve_unrolled(problems, moments, cholesky, solution, ahead)
        store_fits(results, fits, solution, flags)
        store_factors(results, fits, moments.origin, solution)
        seen |= union(flags)
    return seen
