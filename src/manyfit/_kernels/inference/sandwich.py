"""The middle of a robust covariance, from a second pass over a fit's rows.

Scores are formed in the fit's orthonormal coordinates and in units of its scale, so the
classical covariance is M = I and nothing here depends on the data's units or conditioning.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    all_lanes,
    any_lane,
    choose,
    fma,
    splat,
    sqrt,
    to_float,
    union,
    where,
)
from ..._jit.lookahead import fetch
from ..._jit.memory import load_cells, put_int32s, store_cells, store_rows, take_floats
from ..._jit.tracing import unrolled
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    submatrix,
)
from ..batch.moments import weigh_rows
from ..batch.pack import Tile, new_tile, pack_block
from ..batch.problems import BLOCK, Batch, Problems, Work, anywhere, batch_size, locate, total
from ..batch.results import (
    COV_UNDEFINED,
    NOBS,
    RANK_SHIFT,
    SEPARATED,
    Results,
    Solution,
    expect_rows,
    new_solution,
)
from ..linalg.products import add_cross_products
from ..linalg.triangular import multiply_lower, multiply_upper
from ..math.elementary import EPSILON, INF, NAN
from ..math.families import NO_FAMILY, Family, inverse_link, working
from ..ols.cholesky import decompose
from .dependence import add_to_clusters, cluster_columns, open_clusters, sum_lags, sum_periods
from .evaluate import centre_rows, whiten_rows, zero_aliased
from .model import (
    Model,
    Spread,
    bilinear,
    drop_aliased,
    load_model,
    new_model,
    variance_along,
    whiten_term,
)

# KERNEL is for weights that are not precisions: it takes every row to have the same variance.
# LAGS takes each row to be a period. PERIODS is LAGS with numbered periods, which rows may share.
HC0, HC1, HC2, HC3, CLUSTER, LAGS, KERNEL, PERIODS = range(8)
LEVERAGE_ONE = 1e-10  # a row this close to leverage 1 has no residual to learn its variance from
# Rounding noise is taken off M's diagonal, so a variance that is nothing else comes out negative.
_LEAST_VARIANCE = 1e-20  # as a share of the classical one
_IMBALANCE = 100.0  # the scores would sum to zero but for rounding; this is the margin on that sum


class Sandwich(NamedTuple):
    kind: int
    lags: int
    span: int  # more than any number of a cluster or a period; 0 if there are none
    first_extra: int  # the tile's column of those numbers, or of kernel weights
    ways: int
    family: Family  # with a family, an offset is the first column after the response
    dispersion: Floats  # each fit's, for the negative binomial
    tallies: Table  # written: the fewest clusters or the periods; or Σκ and Σκ² of kernel weights


class _Scratch(NamedTuple):
    tile: Tile
    scores: Matrix
    columns: Matrix  # residuals, factors and a spare, for a block's rows
    sums: Matrix  # by cluster, or the ring of lagged scores
    piece: Triangle
    hessian: Triangle
    square: Matrix
    point: Vector
    imbalance: Vector  # the sum of the scores


@inlined
def _new_scratch(arena: Arena, problems: Problems, sandwich: Sandwich, spread: bool) -> _Scratch:
    terms, lags, span = problems.regressors + 1, sandwich.lags, sandwich.span
    scores, columns = new_matrix(arena, terms, BLOCK), new_matrix(arena, 3, BLOCK)
    sums = new_matrix(arena, terms + 1, cluster_columns(span + lags, spread) if span else lags + 2)
    curved = terms if sandwich.family.family != NO_FAMILY and sandwich.kind != KERNEL else 0
    piece = new_triangle(arena, terms)
    hessian = new_triangle(arena, curved)
    square = new_matrix(arena, curved, curved)
    return _Scratch(
        new_tile(arena, problems),
        scores,
        columns,
        sums,
        piece,
        hessian,
        square,
        new_vector(arena, terms),
        new_vector(arena, terms),
    )


@kernel
def _add_weighted(scores: Matrix, weights: Vector, sums: Triangle) -> None:
    """sums += Σ weight·z zᵀ, for weights of either sign."""
    for j in range(scores.size):
        for k in range(j + 1):
            product = splat(0.0)
            for i in range(scores.width):
                product = fma(
                    where(weights[i] != 0.0, scores[j, i] * scores[k, i], 0.0), weights[i], product
                )
            sums[j, k] += product


@inlined
def _family_rows(
    problems: Problems, sandwich: Sandwich, dispersion: Lanes, scratch: _Scratch, rows: int
) -> None:
    """Turn residuals into scores per unit of working weight, and prior weights into working
    ones.
    """
    values, residuals, response = scratch.tile.values, scratch.columns[0], problems.regressors + 1
    for i in range(rows):
        y, prior = values[response, i], values[0, i]
        eta = (
            values[response + 1, i] if sandwich.first_extra > response + 1 else splat(0.0)
        ) - residuals[i]
        row = working(sandwich.family, y, inverse_link(sandwich.family.link, eta), dispersion)
        residuals[i] = row.score / row.weight
        values[0, i] = where(prior != 0.0, prior * row.weight, 0.0)
        scratch.columns[1, i] = where(prior != 0.0, prior * row.curvature, 0.0)


@inlined
def _adjust_for_leverage(
    kind: int, weights: Vector, scores: Matrix, columns: Matrix, unknown: Triangle
) -> None:
    factors, lost, any_lost = columns[1], columns[2], False
    for i in range(scores.width):
        squares = splat(0.0)
        for j in range(scores.size):
            squares = fma(scores[j, i], scores[j, i], squares)
        spare = fma(-squares, weights[i], 1.0)
        alone = spare < LEVERAGE_ONE
        factors[i] = where(alone, 0.0, factors[i] / (spare if kind == HC3 else sqrt(spare)))
        lost[i] = where(alone, weights[i], 0.0)
        any_lost |= any_lane(alone)
    if any_lost:
        _add_weighted(scores, lost, unknown)


@kernel
def _skip_separated(
    model: Model, separated: Mask, scores: Matrix, point: Vector, weights: Vector
) -> None:
    """The rows that a separated fit does not identify are fitted exactly, and have no score."""
    for i in range(scores.width):
        for j in range(scores.size):
            point[j] = scores[j, i]
        kept = where(drop_aliased(model, point)[1], weights[i], 0.0)
        weights[i] = where(separated, kept, weights[i])


@inlined
def _score_block(
    problems: Problems,
    batch: Batch,
    block: int,
    sandwich: Sandwich,
    model: Model,
    reciprocal: Lanes,
    separated: Mask,
    whole: bool,
    way: int,
    scratch: _Scratch,
) -> Matrix:
    """Each row's score, which is zero if the row is absent."""
    values = pack_block(problems, batch, block, scratch.tile)
    values = submatrix(values, 0, problems.regressors + 2, values.width)
    if whole:
        fill(values[0], 1.0)
    else:
        weigh_rows(values, problems.weighted)
    linear = sandwich.family.family == NO_FAMILY
    scores = submatrix(scratch.scores, 0, scratch.scores.size, values.width)
    weights, residuals, factors = values[0], scratch.columns[0], scratch.columns[1]
    centre_rows(scratch.tile, model, values, linear, residuals)
    whiten_rows(model.inverse, values, scores)
    if any_lane(separated):
        _skip_separated(model, separated, scores, scratch.point, weights)
    zero_aliased(model.inverse, scores)
    if not linear:
        dispersion = (
            take_floats(sandwich.dispersion, batch.fits) if sandwich.dispersion.size else splat(0.0)
        )
        _family_rows(problems, sandwich, dispersion, scratch, values.width)
        if scratch.hessian.size and way == 0:
            _add_weighted(scores, factors, scratch.hessian)
    for i in range(values.width):
        if sandwich.kind == KERNEL:
            factors[i] = sqrt(weights[i] * scratch.tile.values[sandwich.first_extra, i])
        else:
            factors[i] = weights[i] * (residuals[i] * reciprocal)
    if sandwich.kind == HC2 or sandwich.kind == HC3:
        _adjust_for_leverage(sandwich.kind, weights, scores, scratch.columns, model.unknown)
    for j in range(scores.size):
        fetch(scratch.tile.ahead, 2)
        imbalance = scratch.imbalance[j]
        for i in range(values.width):
            score = scores[j, i] = where(weights[i] != 0.0, scores[j, i] * factors[i], 0.0)
            imbalance += score
        scratch.imbalance[j] = imbalance
    return scores


@inlined
def _one_way(
    problems: Problems,
    batch: Batch,
    sandwich: Sandwich,
    model: Model,
    reciprocal: Lanes,
    separated: Mask,
    whole: bool,
    way: int,
    scratch: _Scratch,
) -> tuple[Lanes, Lanes]:
    """Sum the scores' products into `scratch.piece`. Returns the sandwich's two tallies."""
    kind, tile, terms = sandwich.kind, scratch.tile, scratch.scores.size
    column = sandwich.first_extra + way
    sums = scratch.sums
    lowest = splat(0.0)
    blocks = batch.blocks
    if sandwich.span:
        sums, lowest = open_clusters(
            problems, batch, tile, column, sandwich.span, sandwich.lags, sums
        )
    elif kind == LAGS:
        blocks = (batch.longest + sandwich.lags + BLOCK - 1) // BLOCK
    fill(cells(scratch.piece), 0.0)
    fill(scratch.imbalance, 0.0)
    tally, squares = splat(0.0), splat(0.0)
    for block in range(blocks):
        scores = submatrix(scratch.scores, 0, terms, 0)
        if block < batch.blocks:
            scores = _score_block(
                problems, batch, block, sandwich, model, reciprocal, separated, whole, way, scratch
            )
        if sandwich.span:
            weights, numbers = tile.values[0], tile.values[column]
            add_to_clusters(batch.spread, scores, weights, numbers, lowest, sums)
            for i in range(scores.width if kind == PERIODS else 0):  # a row may have no time
                tally = where((weights[i] != 0.0) & (numbers[i] < 0.0), NAN, tally)
            continue
        if kind == LAGS:
            scores = sum_lags(batch, block, scores.width, scratch.scores, sums)
        for i in range(scores.width if kind == KERNEL else 0):
            share = where(tile.values[0, i] != 0.0, tile.values[column, i], 0.0)
            tally, squares = tally + share, fma(share, share, squares)
        add_cross_products(scores, 0, scratch.piece, tile.ahead)
    if sandwich.span:
        scores = submatrix(sums, 0, terms, sums.width)
        for cluster in range(sums.width):
            tally += sums[terms, cluster]
        if sandwich.lags:
            sum_periods(batch.spread, sandwich.lags, scores, sums[terms])
        add_cross_products(scores, 0, scratch.piece, tile.ahead)
    return total(batch, tally), total(batch, squares)


@inlined
def _correction(sandwich: Sandwich, count: Lanes, spare: Lanes, tally: Lanes) -> Lanes:
    if sandwich.kind == CLUSTER:
        return where(tally > 1.0, tally / (tally - 1.0) * (count - 1.0) / spare, NAN)
    if sandwich.kind == HC1:
        return count / spare
    return where(tally == tally, 1.0 / (sandwich.lags + 1), NAN)


@inlined
def _add_way(batch: Batch, piece: Triangle, factor: Lanes, rounding: Lanes, meat: Triangle) -> None:
    """meat += factor·piece, less the share of its diagonal that may be rounding."""
    for j in range(meat.size):
        for k in range(j):
            meat[j, k] = fma(factor, total(batch, piece[j, k]), meat[j, k])
        meat[j, j] = fma(factor - rounding * abs(factor), total(batch, piece[j, j]), meat[j, j])


@inlined
def _remove_noise(batch: Batch, kind: int, scale: Lanes, imbalance: Vector, meat: Triangle) -> None:
    """What the coefficients' own rounding puts in the scores. A perfect fit gets M = I."""
    noise = splat(_LEAST_VARIANCE)
    for j in range(0 if kind == HC2 or kind == HC3 else meat.size):
        excess = total(batch, imbalance[j])
        noise = fma(_IMBALANCE * excess, excess, noise)
    for j in range(meat.size):
        meat[j, j] += where(scale == 0.0, 1.0, -noise)


@kernel
def _use_observed_information(batch: Batch, scratch: _Scratch, model: Model) -> None:
    """M becomes H⁻¹MH⁻¹. H is the identity when the link is canonical."""
    hessian, meat, square = scratch.hessian, model.meat, scratch.square
    for j in range(meat.size):
        for k in range(j + 1):
            hessian[j, k] = total(batch, hessian[j, k])
            square[j, k] = square[k, j] = meat[j, k]
        hessian[j, j] = where(model.inverse[j, j] > 0.0, hessian[j, j], 1.0)
    decompose(hessian, 0, scratch.piece, hessian, scratch.tile.ahead)
    for _ in range(2):
        for j in range(meat.size):
            multiply_lower(hessian, square[j], square[j])
            multiply_upper(hessian, square[j], square[j])
        for j in range(meat.size):
            for k in range(j + 1):
                square[j, k], square[k, j] = square[k, j], square[j, k]
                meat[j, k] = square[j, k]


@inlined
def _fill_errors(
    problems: Problems, model: Model, scale: Lanes, point: Vector, solution: Solution
) -> Mask:
    """Returns where a term that is fitted has a negative or an unknown variance."""
    undefined = scale < 0.0
    for k in range(point.size):
        unit = scale * whiten_term(model.inverse, model.origin, k, point)
        corner = model.inverse[k, k]
        error = unit * sqrt(bilinear(model.meat, point, point))
        solution.stderr[k] = where(corner < 0.0, NAN, error)
        undefined |= (error != error) & (unit == unit) & (corner > 0.0)
    return undefined


_standard_errors = unrolled(_fill_errors, 5, Solution)


@kernel
def _hide_unknown(model: Model, flags: Integers, point: Vector, errors: Vector) -> None:
    """The errors that rest on a row of leverage 1."""
    for k in range(point.size):
        whiten_term(model.inverse, model.origin, k, point)
        variance = variance_along(model, flags, point, dot(point, point, point.size))
        errors[k] = where(variance == variance, errors[k], NAN)


@inlined
def _store_unknown(batch: Batch, scale: Lanes, unknown: Triangle, spread: Spread) -> Integers:
    """Few fits have a row of leverage 1, so most of their table is never touched."""
    trace = splat(0.0)
    for j in range(unknown.size):
        trace += unknown[j, j]
    lacking = anywhere(batch, trace > 0.0) & (scale == scale)
    if any_lane(lacking):
        for k in range(cells(unknown).size):
            cells(unknown)[k] = total(batch, cells(unknown)[k])
        store_rows(spread.unknown, batch.fits, 0, cells(unknown))
    return choose(lacking, COV_UNDEFINED, 0)


@entry
def fit_sandwich(
    arena: Arena,
    problems: Problems,
    work: Work,
    sandwich: Sandwich,
    results: Results,
    spread: Spread,
) -> int:
    """Fills the spread's tables and the standard errors. Returns the union of the fits' flags."""
    terms = problems.regressors + 1
    scratch = _new_scratch(arena, problems, sandwich, work.spread)
    model = new_model(arena, terms, spread)
    solution = new_solution(arena, terms)
    meat = cells(model.meat)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, scratch.tile.places)
        flags = load_model(results, batch.fits, True, model)
        scale = take_floats(spread.scale, batch.fits)
        count = load_cells(results.summary, batch.fits, NOBS)
        spare = count - to_float(flags >> RANK_SHIFT)
        reciprocal = where(scale > 0.0, 1.0 / scale, 0.0)
        separated = (flags & SEPARATED) != 0
        whole = all_lanes(count == batch.longest) and not (problems.weighted or batch.spread)
        for vector in (meat, cells(model.unknown), cells(scratch.hessian)):
            fill(vector, 0.0)
        fewest = squares = splat(INF)
        rounding = (sqrt(count) + 8.0 * terms) * (0.0 if sandwich.kind == KERNEL else EPSILON)
        for way in range(sandwich.ways):  # two ways are the sum of both, less their pairs
            tally, squares = _one_way(
                problems, batch, sandwich, model, reciprocal, separated, whole, way, scratch
            )
            correction = _correction(sandwich, count, spare, tally) * (-1.0 if way == 2 else 1.0)
            fewest = where(fewest < tally, fewest, tally)
            _add_way(batch, scratch.piece, correction, rounding, model.meat)
        if scratch.hessian.size:
            _use_observed_information(batch, scratch, model)
        if sandwich.kind != KERNEL:
            _remove_noise(batch, sandwich.kind, scale, scratch.imbalance, model.meat)
        flags |= _store_unknown(batch, scale, model.unknown, spread)
        undefined = _standard_errors(problems, model, scale, scratch.point, solution)
        if any_lane((flags & COV_UNDEFINED) != 0):
            _hide_unknown(model, flags, scratch.point, solution.stderr)
        flags |= choose(undefined, COV_UNDEFINED, 0)
        store_rows(
            results.stderr,
            batch.fits,
            0,
            part(solution.stderr, terms - results.stderr.width, terms),
        )
        store_rows(spread.meat, batch.fits, 0, meat)
        expect_rows(spread.meat, batch.fits[WIDTH - 1] + 1)
        put_int32s(results.flags, batch.fits, flags)
        for k in range(sandwich.tallies.width):
            store_cells(sandwich.tallies, batch.fits, k, squares if k else fewest)
        seen |= union(flags)
    return seen
