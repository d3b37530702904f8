"""The elastic net of a logistic or Poisson model: its rows, its choice of alpha and its results.

`proximal_newton.py` has the model, and fits it at one alpha. A grid is followed from its largest
alpha down, each from the answer to the last. The best has the least information criterion, or the
least sum of the folds' mean held-out losses, and is then fitted to full precision. There are no
standard errors.
"""

import sys
from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    maximum,
    no_lanes,
    splat,
    splat_int,
    sqrt,
    union,
    where,
)
from ..._jit.memory import load_cells, load_rows, store_rows, take_int32s
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Vector,
    copy,
    copy_where,
    dot,
    fill,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Batch, Problems, Work, locate
from ..._kernels.batch.results import (
    FAILED,
    INVALID_DATA,
    LEVEL,
    NOBS,
    NOT_CONVERGED,
    RANK_SHIFT,
    SEPARATED,
    Solution,
    factor_slots,
    new_solution,
    store_fits,
)
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.math.families import LOGIT, inverse_link
from ..._kernels.ols.scaled import scale_for
from ..._kernels.quadratic.criteria import information_criterion
from ..._kernels.quadratic.system import LAST_LANE, ROW_COUNT, KernelTables, factor_semidefinite
from ..._kernels.quadratic.validation import is_unscored
from ..._kernels.refit.reweigh import (
    CanonicalRows,
    find_loss,
    flat_intercept,
    load_canonical_rows,
    new_canonical_rows,
    reweigh,
    total_weight,
)
from ..._kernels.validation.folds import fold_start
from .elastic_net import Penalty, alpha_at, load_multiples
from .proximal_newton import (
    FINAL_TOLERANCE,
    PATH_TOLERANCE,
    Descent,
    Net,
    Strength,
    descend,
    new_net,
)

VANISHED = 1e-11  # a variance under this share of the usual one no longer shows in the steps
_UNBARRED = sys.float_info.max  # the greatest multiple of a term that may enter
# As `PENALISED`, but with the deviance, less a constant, in the place of R².
_DEVIANCE, _ALPHA, _DF_EFFECTIVE, _STATISTICS = range(4)


class NetMethod(NamedTuple):
    penalty: Penalty
    link: int
    folds: int  # or 0, for an information criterion


class _Columns(NamedTuple):
    """How the regressors differ from those given."""

    origin: Vector  # subtracted, with a first place for the intercept
    units: Vector  # the powers of two that they were then multiplied by


class _Path(NamedTuple):
    """The search over alpha."""

    penalty: Penalty
    folds: int  # or 0, for an information criterion
    errors: Vector  # each alpha's held-out loss, summed over the folds
    best: Vector  # the coefficients at the best alpha so far


@inlined
def _load(
    problems: Problems,
    batch: Batch,
    tables: KernelTables,
    buffers: CanonicalRows,
    columns: _Columns,
) -> tuple[CanonicalRows, Integers]:
    """The rows, about the origin of least squares if there is an intercept; and the flags."""
    squares = tables.squares
    flags = take_int32s(squares.flags, batch.fits) & FAILED
    origin = columns.origin
    fill(origin, 0.0)
    if tables.results.coef.width > problems.regressors:
        slots = factor_slots(squares, batch.fits)
        load_rows(squares.factors, slots, 0, part(origin, 1, origin.size))
    rows, invalid = load_canonical_rows(problems, batch, origin, buffers)
    for j in range(columns.units.size):  # so that products neither overflow nor vanish
        column = rows.columns[j + 1]
        largest = splat(0.0)
        for i in range(column.size):
            largest = maximum(largest, abs(column[i]))
        columns.units[j] = scale_for(largest)
        rescale(columns.units[j], column)
    return rows, choose(invalid & (flags == 0), INVALID_DATA, flags)


@kernel
def _start(rows: CanonicalRows, net: Net, units: Vector, standardised: bool) -> Lanes:
    """Set the scales, and start at no slopes. Returns the sum of the weights in use.

    The level is infinite if all the responses lie at one bound.
    """
    weights = rows.weights
    size = net.scales.size
    intercept = net.system.intercept
    total = total_weight(rows)
    copy(units, net.scales)
    if standardised:
        for j in range(size):
            column = rows.columns[j + 1]
            mean = dot(weights, column, weights.size) / total if intercept else splat(0.0)
            squares = splat(0.0)
            for i in range(weights.size):
                squares = fma(weights[i] * (column[i] - mean), column[i] - mean, squares)
            net.scales[j] = where(squares > 0.0, sqrt(squares / total), units[j])
    fill(net.coef, 0.0)
    if intercept:
        net.coef[0] = flat_intercept(rows, size + 1)
    return total


@inlined
def _fit_kept_terms(rows: CanonicalRows, net: Net, live: Mask) -> None:
    """And the level."""
    loss = find_loss(rows, net.coef, False)
    descend(rows, net, Strength(1.0, splat(INF)), FINAL_TOLERANCE, loss, live)


@inlined
def _first_alpha(rows: CanonicalRows, net: Net, total: Lanes, live: Mask) -> Lanes:
    """The least at which a lasso has only its kept terms: the largest score after those."""
    _fit_kept_terms(rows, net, live)
    reweigh(rows, net.system.lower)
    scores = net.system.lower[net.coef.size]
    largest = splat(0.0)
    for j in range(net.scales.size):
        alpha = abs(scores[j + 1]) / (total * net.scales[j]) / net.multiples[j]
        largest = maximum(largest, where(net.multiples[j] > 0.0, alpha, 0.0))
    return largest


@inlined
def _leave_out_fold(rows: CanonicalRows, count: Lanes, fold: int, folds: int) -> None:
    """A fold is a run of the `count` rows that are present. Number `folds` leaves out nothing."""
    given = rows.columns[0]
    if fold == folds:
        copy(given, rows.weights)
        return
    first = fold_start(count, fold, folds)
    stop = fold_start(count, fold + 1, folds)
    place = splat(0.0)
    for i in range(given.size):
        rows.weights[i] = where((place >= first) & (place < stop), 0.0, given[i])
        place += where(given[i] != 0.0, 1.0, 0.0)


@kernel
def _rank(rows: CanonicalRows, net: Net, most_multiple: float) -> Lanes:
    """Of the rows in use, in the columns whose multiples are no greater."""
    lower = net.system.lower
    fill(rows.etas, 0.0)
    reweigh(rows, lower)
    for j in range(net.multiples.size):  # with no square, a column is dropped
        lower[j + 1, j + 1] = where(net.multiples[j] <= most_multiple, lower[j + 1, j + 1], 0.0)
    factor_semidefinite(lower)
    rank = splat(0.0)
    for j in range(lower.size - 1):
        rank += where(lower[j, j] > 0.0, 1.0, 0.0)
    return rank


@kernel
def _is_separated(rows: CanonicalRows, net: Net, most_multiple: float) -> Mask:
    """For the terms with no greater multiple, fitted with no penalty: whether some direction rests
    only on rows that are fitted at their limits. It uses up the weights.
    """
    coef = net.coef
    whole = _rank(rows, net, most_multiple)
    y = rows.columns[coef.size]
    usual = splat(1.0) if rows.link == LOGIT else dot(rows.weights, y, y.size) / total_weight(rows)
    find_loss(rows, coef, False)
    for i in range(rows.weights.size):
        variance = inverse_link(rows.link, rows.etas[i]).slope
        rows.weights[i] = where(variance < VANISHED * usual, 0.0, rows.weights[i])
    return _rank(rows, net, most_multiple) < whole


@inlined
def _score(net: Net, path: _Path, k: int, descent: Descent) -> Lanes:
    """Of the k-th alpha, which has just been fitted to all the rows. Less is better.

    A wide design's terms are judged unshrunk, to second order. Unlike the gaussian net's, a crowded
    one has the plain criteria, since its scale is known; and only an exact tie goes to the larger
    alpha.
    """
    if path.folds:
        return path.errors[k]
    deviance = 2.0 * descent.loss - descent.shrinkage
    return information_criterion(net.system, deviance, descent.df, path.penalty.bayesian)


@inlined
def _choose_alpha(
    rows: CanonicalRows, net: Net, path: _Path, units: Vector, fits: Integers, live: Mask
) -> tuple[Lanes, Mask, Mask]:
    """From `_start`, follow the path without each fold in turn, and then with all the rows.

    Returns the best alpha, where some could not be scored, and where the kept terms have no finite
    optimum. A fold in which they have none is left out. Leaves the coefficients near the best
    alpha's optimum.
    """
    penalty = path.penalty
    total = total_weight(rows)
    keeps = load_multiples(penalty, fits, net.multiples) > 0.0
    first_alpha = _first_alpha(rows, net, total, live)
    separated = no_lanes()
    least = splat(INF)
    chosen = splat(NAN)
    unscored = no_lanes()
    fill(path.errors, 0.0)
    for fold in range(path.folds + 1):
        _leave_out_fold(rows, net.system.sizes[ROW_COUNT], fold, path.folds)
        used = _start(rows, net, units, penalty.standardised)
        fitted = live & (abs(net.coef[0]) < INF)
        separated = no_lanes()
        if any_lane(fitted & keeps):
            _fit_kept_terms(rows, net, fitted & keeps)
            separated = fitted & keeps & _is_separated(rows, net, 0.0)
            _leave_out_fold(rows, net.system.sizes[ROW_COUNT], fold, path.folds)
            fitted &= ~separated
        loss = find_loss(rows, net.coef, False)
        for k in range(path.errors.size):
            if net.system.stop[0]:
                return chosen, unscored, separated
            alpha = alpha_at(penalty, fits, k, first_alpha)
            strength = Strength(penalty.ratio, alpha * used)
            descent = descend(rows, net, strength, PATH_TOLERANCE, loss, fitted)
            loss = descent.loss
            unscored |= descent.failed & (alpha > 0.0)  # with no penalty there may be no optimum
            if fold < path.folds:
                held_out = find_loss(rows, net.coef, True) / (total - used)
                path.errors[k] += where(fitted & (total > used), held_out, 0.0)
            else:
                score = _score(net, path, k, descent)
                better = (score < least) | (k == 0)
                copy_where(better, net.coef, path.best)
                least = where(better, score, least)
                chosen = where(better, alpha, chosen)
    copy(path.best, net.coef)
    return chosen, (unscored | is_unscored(path.errors)) & (path.errors.size > 1), separated


@inlined
def _report(
    net: Net,
    columns: _Columns,
    flags: Integers,
    failed: Mask,
    solution: Solution,
    statistics: Vector,
) -> Integers:
    """Fill the solution, in the units of the given columns. Returns the final flags."""
    coef = solution.coef
    intercept = int(net.system.intercept)
    rank = splat_int(intercept)
    copy(net.coef, coef)
    for j in range(columns.units.size):
        rank += choose(coef[j + 1] != 0.0, 1, 0)
        coef[j + 1] *= columns.units[j]
    coef[0] -= dot(columns.origin, coef, coef.size)
    failed |= ~(abs(coef[0]) < INF)
    live = flags == 0
    for vector in (coef, statistics):
        for k in range(vector.size):
            vector[k] = where(live, vector[k], NAN)
    fill(solution.stderr, NAN)
    fill(solution.summary, NAN)
    solution.summary[NOBS] = net.system.sizes[ROW_COUNT]
    solution.summary[LEVEL] = coef[0]
    return choose(live, (rank << RANK_SHIFT) | choose(failed, NOT_CONVERGED, 0), flags)


@entry
def fit_likelihood_nets(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    tables: KernelTables,
    method: NetMethod,
) -> int:
    """Returns the union of the flags."""
    penalty = method.penalty
    size = problems.regressors
    net = new_net(arena, problems, tables.results.coef.width > size)
    buffers = new_canonical_rows(arena, problems, capacity, method.link)
    columns = _Columns(new_vector(arena, size + 1), new_vector(arena, size))
    errors = new_vector(arena, penalty.alphas.width)
    path = _Path(penalty, method.folds, errors, new_vector(arena, size + 1))
    solution = new_solution(arena, size + 1)
    statistics = new_vector(arena, _STATISTICS)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    system = net.system
    fill(system.origin, 0.0)
    seen = 0
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, buffers.tile.places)
        rows, flags = _load(problems, batch, tables, buffers, columns)
        system.sizes[LAST_LANE] = min(WIDTH, work.stop - position) - 1
        system.sizes[ROW_COUNT] = load_cells(tables.squares.summary, batch.fits, NOBS)
        total = _start(rows, net, columns.units, penalty.standardised)
        flags |= choose((abs(net.coef[0]) == INF) & (flags == 0), SEPARATED, 0)
        live = flags == 0

        alpha, unscored, separated = _choose_alpha(rows, net, path, columns.units, batch.fits, live)
        if problems.stop[0]:
            return 0
        flags |= choose(separated, SEPARATED, 0)
        live = flags == 0
        strength = Strength(penalty.ratio, alpha * total)
        loss = find_loss(rows, net.coef, False)
        descent = descend(rows, net, strength, FINAL_TOLERANCE, loss, live)
        unpenalised = live & (alpha == 0.0)
        if any_lane(unpenalised):
            flags |= choose(unpenalised & _is_separated(rows, net, _UNBARRED), SEPARATED, 0)

        statistics[_DEVIANCE] = 2.0 * descent.loss
        statistics[_ALPHA] = alpha
        statistics[_DF_EFFECTIVE] = descent.df + float(system.intercept)
        flags = _report(net, columns, flags, descent.failed | unscored, solution, statistics)
        store_fits(tables.results, batch.fits, solution, flags)
        store_rows(tables.statistics, batch.fits, 0, statistics)
        seen |= union(flags)
    return seen
