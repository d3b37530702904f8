"""The middle of a robust covariance, and the standard errors that follow from it.

The covariance is scale²·TᵀMT, with M = factor · Σ s sᵀ. Each s is a row's score (HC0 to HC3), the
sum of a cluster's scores (`clusters.py`) or a moving sum over periods (`lags.py`). The same pass
finds what calibrated tests are referred to (`shares.py`).
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    is_nan,
    is_number,
    splat,
    sqrt,
    to_float,
    union,
    where,
)
from ..._jit.memory import put_int32s, store_cells, store_rows, take_floats
from ..._jit.tracing import unrolled
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Triangle,
    Vector,
    cells,
    dot,
    fill,
    overdrawn,
    part,
    submatrix,
)
from ..batch.problems import BLOCK, Batch, Problems, Work, anywhere, batch_size, lane_total, locate
from ..batch.results import COV_UNDEFINED, RANK_SHIFT, Results, Solution, expect_rows, new_solution
from ..linalg.products import add_cross_products
from ..linalg.triangular import multiply_lower, multiply_upper
from ..math.elementary import EPSILON, INF, NAN
from ..ols.cholesky import decompose
from .clusters import (
    PAIRS,
    add_to_clusters,
    cluster_factor,
    count_clusters,
    open_clusters,
    total_meat,
)
from .lags import sum_lags, sum_periods
from .model import Covariances, Model, bilinear, new_model, variance_along, whiten_term
from .reference import (
    Calibration,
    find_reported_contrasts,
    new_calibration,
    open_calibration,
    store_calibration,
)
from .scores import (
    CLUSTER,
    HC1,
    HC2,
    HC3,
    KERNEL,
    LAGS,
    PERIODS,
    Fitted,
    Sandwich,
    Scoring,
    new_scoring,
    open_scores,
    to_scores,
    whiten_block,
)
from .shares import (
    Shares,
    WhitenedRows,
    add_clusters,
    add_periods,
    add_rows,
    clear_shares,
    close_shares,
    describe_residuals,
    describe_rows,
    new_shares,
    summed_columns,
)

# Rounding noise is taken off M's diagonal, so a variance that is nothing else comes out negative.
_LEAST_VARIANCE = 1e-20  # as a share of the classical one
_IMBALANCE = 100.0  # the scores would sum to zero but for rounding; this is the margin on that sum


@inlined
def _lacks_period(weights: Vector, periods: Vector, rows: int) -> Mask:
    lacking = splat(0.0)
    for i in range(rows):
        lacking = where((weights[i] != 0.0) & (periods[i] < 0.0), 1.0, lacking)
    return lacking > 0.0


@inlined
def _add_kernel_weights(
    problems: Problems, values: Matrix, column: int, rows: int, sums: tuple[Lanes, Lanes]
) -> tuple[Lanes, Lanes]:
    """Σκ and Σκ², with a block's weights κ added."""
    total, squares = sums
    for i in range(rows):
        weight = where(values[0, i] != 0.0, values[column, i], 0.0)
        copies = values[problems.columns - 1, i] if problems.counted else splat(1.0)
        of_copies = where(weight != 0.0, weight * copies, 0.0)
        total += of_copies
        squares = fma(of_copies, weight, squares)
    return total, squares


@inlined
def _absorbed_leverage(sandwich: Sandwich, batch: Batch, fitted: Fitted) -> Lanes:
    """The mean over the rows, unless each row's own is known."""
    if sandwich.absorbed or not sandwich.lost.size:
        return splat(0.0)
    return take_floats(sandwich.lost, batch.fits) / fitted.count


@inlined
def _add_design(
    problems: Problems,
    sandwich: Sandwich,
    fitted: Fitted,
    absorbed: Lanes,
    basis: Matrix,
    scratch: Scoring,
    shares: Shares,
) -> None:
    """Add a block's rows to the shares, or else write what their clusters sum after the basis."""
    values = scratch.tile.values
    weights = values[0]
    if not fitted.whole:
        for j in range(basis.size):
            for i in range(basis.width):
                basis[j, i] = where(weights[i] != 0.0, basis[j, i], 0.0)
    copies = part(values[values.size - 1], 0, basis.width if problems.counted else 0)
    rows = WhitenedRows(basis, weights, copies)
    if sandwich.kind > HC3:
        columns = submatrix(scratch.scores, basis.size, scratch.scores.size, basis.width)
        describe_rows(rows, shares, columns)
        if sandwich.kind == CLUSTER:
            describe_residuals(weights, scratch.residuals, fitted.scale, shares, columns)
        return
    effects = part(weights, 0, 0)
    if sandwich.absorbed:
        effects = values[sandwich.first_extra]
    add_rows(rows, effects, absorbed, max(sandwich.kind - HC1, 0), shares)


@inlined
def _after(columns: Matrix, terms: int) -> Matrix:
    """What is summed beside the scores."""
    return submatrix(columns, terms, columns.size, columns.width)


@inlined
def _one_way(
    problems: Problems,
    batch: Batch,
    sandwich: Sandwich,
    model: Model,
    fitted: Fitted,
    way: int,
    scratch: Scoring,
    shares: Shares,
) -> tuple[Lanes, Lanes]:
    """Sum the scores' products into `scratch.piece`, and the shares. Returns the sandwich's two
    tallies: the number of clusters or periods, which is NaN if a row has no period; or Σκ and Σκ².
    """
    kind = sandwich.kind
    tile = scratch.tile
    terms = model.coef.size
    calibrated = shares.sums.size > 0 and way != PAIRS
    height = scratch.scores.size if calibrated else terms
    absorbed = _absorbed_leverage(sandwich, batch, fitted)
    rank = to_float(fitted.flags >> RANK_SHIFT)
    column = sandwich.first_extra + way
    sums = submatrix(scratch.sums, 0, height + 1, scratch.sums.width)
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
    clear_shares(shares)
    tally = splat(0.0)
    squares = splat(0.0)
    for block in range(blocks):
        rows = 0
        if block < batch.blocks:
            basis = whiten_block(problems, batch, block, sandwich, model, fitted, way, scratch)
            rows = basis.width
            if calibrated:
                _add_design(problems, sandwich, fitted, absorbed, basis, scratch, shares)
            to_scores(problems, sandwich, model, fitted.scale, basis, scratch)
        wide = submatrix(scratch.scores, 0, height, rows)
        if sandwich.span:
            weights = tile.values[0]
            numbers = tile.values[column]
            add_to_clusters(batch.spread, wide, weights, numbers, lowest, scratch.buffer, sums)
            if kind == PERIODS:
                tally = where(_lacks_period(weights, numbers, rows), NAN, tally)
            continue
        if kind == LAGS:
            if calibrated:
                add_periods(_after(wide, terms), shares)
            wide = sum_lags(batch, block, rows, scratch.scores, sums)
            if calibrated:
                add_clusters(_after(wide, terms), absorbed, rank, shares)
        if kind == KERNEL:
            tally, squares = _add_kernel_weights(
                problems, tile.values, column, rows, (tally, squares)
            )
        add_cross_products(submatrix(wide, 0, terms, wide.width), 0, scratch.piece, tile.ahead)
    if sandwich.span:
        wide = submatrix(sums, 0, height, sums.width)
        tally += count_clusters(False, sums)  # the lanes are added up below
        if sandwich.lags:
            if calibrated:
                add_periods(_after(wide, terms), shares)
            sum_periods(batch.spread, sandwich.lags, wide, sums[height])
        if calibrated:
            add_clusters(_after(wide, terms), absorbed, rank, shares)
        add_cross_products(submatrix(wide, 0, terms, wide.width), 0, scratch.piece, tile.ahead)
    return lane_total(batch.spread, tally), lane_total(batch.spread, squares)


@inlined
def _factor(sandwich: Sandwich, way: int, rows: Lanes, df_resid: Lanes, tally: Lanes) -> Lanes:
    """What multiplies this way's Σ s sᵀ in M."""
    if sandwich.kind == CLUSTER:
        return cluster_factor(way, tally) * (rows - 1.0) / df_resid
    if sandwich.kind == HC1:
        return rows / df_resid
    return where(tally >= 0.0, 1.0 / (sandwich.lags + 1), NAN)


@inlined
def rounding_share(rows: Lanes, terms: int) -> Lanes:
    """Of a sum of squared scores: √rows roundings in the sum, and some for each term in a score."""
    return (sqrt(rows) + 8.0 * terms) * EPSILON


@inlined
def add_way(batch: Batch, piece: Triangle, factor: Lanes, rounding: Lanes, meat: Triangle) -> None:
    """meat += factor·piece, less the share of its diagonal that may be rounding."""
    for j in range(meat.size):
        for k in range(j):
            meat[j, k] = fma(factor, lane_total(batch.spread, piece[j, k]), meat[j, k])
        meat[j, j] = fma(
            factor - rounding * abs(factor), lane_total(batch.spread, piece[j, j]), meat[j, j]
        )


@inlined
def _remove_noise(
    batch: Batch, balanced: bool, scale: Lanes, imbalance: Vector, meat: Triangle
) -> None:
    """What the coefficients' own rounding puts in the scores. A perfect fit gets M = I."""
    noise = splat(_LEAST_VARIANCE)
    if balanced:  # the scores should sum to zero
        for j in range(meat.size):
            excess = lane_total(batch.spread, imbalance[j])
            noise = fma(_IMBALANCE * excess, excess, noise)
    for j in range(meat.size):
        meat[j, j] += where(scale == 0.0, 1.0, -noise)


@kernel
def _use_observed_information(batch: Batch, scratch: Scoring, model: Model) -> None:
    """M becomes H⁻¹MH⁻¹. H is the identity when the link is canonical."""
    hessian = scratch.hessian
    meat = model.meat
    square = scratch.square
    for j in range(meat.size):
        for k in range(j + 1):
            hessian[j, k] = lane_total(batch.spread, hessian[j, k])
            square[j, k] = square[k, j] = meat[j, k]
        hessian[j, j] = where(model.inverse[j, j] > 0.0, hessian[j, j], 1.0)
    decompose(hessian, 0, scratch.piece, hessian, scratch.tile.ahead)
    for _ in range(2):  # multiply by H⁻¹ and transpose, twice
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
        undefined |= is_nan(error) & is_number(unit) & (corner > 0.0)
    return undefined


_standard_errors = unrolled(_fill_errors, 5, Solution)


@kernel
def _hide_unknown(model: Model, flags: Integers, point: Vector, errors: Vector) -> None:
    """The errors that rest on a row of leverage 1."""
    for k in range(point.size):
        whiten_term(model.inverse, model.origin, k, point)
        variance = variance_along(model, flags, point, dot(point, point, point.size))
        errors[k] = where(is_number(variance), errors[k], NAN)


@inlined
def _store_unknown(
    batch: Batch, scale: Lanes, unknown: Triangle, covariances: Covariances
) -> Integers:
    """Few fits have a row of leverage 1, so most of their table is never touched."""
    trace = splat(0.0)
    for j in range(unknown.size):
        trace += unknown[j, j]
    lacking = anywhere(batch, trace > 0.0) & is_number(scale)
    if any_lane(lacking):
        total_meat(batch.spread, unknown)
        store_rows(covariances.unknown, batch.fits, 0, cells(unknown))
    return choose(lacking, COV_UNDEFINED, 0)


@inlined
def close_scores(
    problems: Problems,
    batch: Batch,
    sandwich: Sandwich,
    model: Model,
    fitted: Fitted,
    scratch: Scoring,
    solution: Solution,
    calibration: Calibration,
    results: Results,
    covariances: Covariances,
) -> int:
    """From the sum in the model's meat to the tables. Returns the union of the flags."""
    kind = sandwich.kind
    terms = model.coef.size
    scale = fitted.scale
    if scratch.hessian.size:
        _use_observed_information(batch, scratch, model)
    if kind != KERNEL:
        balanced = kind > HC3 or (kind < HC2 and not problems.counted)
        _remove_noise(batch, balanced, scale, scratch.imbalance, model.meat)
    flags = fitted.flags | _store_unknown(batch, scale, model.unknown, covariances)
    undefined = _standard_errors(problems, model, scale, scratch.point, solution)
    if any_lane((flags & COV_UNDEFINED) != 0):
        _hide_unknown(model, flags, scratch.point, solution.stderr)
    flags |= choose(undefined, COV_UNDEFINED, 0)
    errors = part(solution.stderr, terms - results.stderr.width, terms)
    store_rows(results.stderr, batch.fits, 0, errors)
    store_calibration(calibration, errors, scale == 0.0, batch.fits, sandwich.reference)
    store_rows(covariances.meat, batch.fits, 0, cells(model.meat))
    expect_rows(covariances.meat, batch.fits[WIDTH - 1] + 1)
    put_int32s(results.flags, batch.fits, flags)
    return union(flags)


@entry
def fit_sandwich(
    arena: Arena,
    problems: Problems,
    work: Work,
    sandwich: Sandwich,
    results: Results,
    covariances: Covariances,
) -> int:
    """Fills the covariances and the standard errors. Returns the union of the fits' flags."""
    terms = problems.regressors + 1
    reference = sandwich.reference
    reported = reference.df.width if reference.df.size else 0
    more = summed_columns(terms, reported, sandwich.kind == CLUSTER) if sandwich.kind > HC3 else 0
    scratch = new_scoring(arena, problems, sandwich, work.spread, more)
    shares = new_shares(arena, terms, reported)
    calibration = new_calibration(arena, reported)
    model = new_model(arena, terms, covariances)
    solution = new_solution(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, scratch.tile.places)
        fitted = open_scores(problems, batch, results, covariances, model)
        count = fitted.count
        rank = to_float(fitted.flags >> RANK_SHIFT)
        df_resid = count - rank
        if sandwich.lost.size:
            df_resid -= take_floats(sandwich.lost, batch.fits)
        fill(cells(scratch.hessian), 0.0)
        fewest = squares = splat(INF)
        rounding = splat(0.0) if sandwich.kind == KERNEL else rounding_share(count, terms)
        find_reported_contrasts(model, reference.basis, batch.fits, shares.contrasts)
        open_calibration(calibration)
        for way in range(sandwich.ways):
            tally, squares = _one_way(
                problems, batch, sandwich, model, fitted, way, scratch, shares
            )
            factor = _factor(sandwich, way, count, df_resid, tally)
            fewest = where(fewest < tally, fewest, tally)
            add_way(batch, scratch.piece, factor, rounding, model.meat)
            if reported and way != PAIRS:
                close_shares(
                    batch.spread, sandwich.lags, factor, count, rank, df_resid, shares, calibration
                )
            if sandwich.running_meats.size and way != PAIRS:
                meat = cells(model.meat)
                store_rows(sandwich.running_meats, batch.fits, way * meat.size, meat)
        seen |= close_scores(
            problems,
            batch,
            sandwich,
            model,
            fitted,
            scratch,
            solution,
            calibration,
            results,
            covariances,
        )
        for k in range(sandwich.tallies.width):
            store_cells(sandwich.tallies, batch.fits, k, squares if k else fewest)
    return seen
