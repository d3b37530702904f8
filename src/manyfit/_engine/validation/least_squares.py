"""Least squares on folds: merged sums first, then a fit of each fold for problems in doubt."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._kernels.batch.problems import tall_rows
from ..._kernels.batch.results import DOUBTFUL
from ..._kernels.validation.least_squares import UNSOLVED, Segments, Validation, validate_folds
from ..._kernels.validation.scores import SCORE_COLUMNS, SCORED
from ..data import Data
from ..describe import describe
from ..machine import check_memory
from ..models import evaluate_rows
from ..panels.dense import Dense, in_chunks
from ..pvalues import critical_values
from ..runner import Runner, call
from ..schedule import for_each
from ..solving.covariance import residual_scale
from ..solving.least_squares import least_squares
from ..tables import Tables
from .scores import COVERED, SCORED_LEVEL, flat_ranges, is_inside, tally
from .segments import FoldPlan, as_index, number_segments, run_sizes, span_of

SEGMENT = "segment"  # the named column that has each row's, unless the folds are runs
MOST_SEGMENTS = 100  # a fold adds up nearly all their sums, so the cost grows as the square
_EFFORT = 4  # in fast fits
# A taller fit is summed in parts, each of which would search a leading run of gaps for the origin.
_MANY_ROWS = 1 << 17
_LEAST_UNEXPLAINED = 1e-6  # of 1 − h: a row with more leverage is left out in earnest


class Validated(NamedTuple):
    predictions: np.ndarray  # as (*lines, rows), where the axis of any groups has a length of 1
    table: np.ndarray  # of scores
    status: np.ndarray


def _room(data: Data, axis: int | None) -> Validated:
    lines = [1 if k == axis else size for k, size in enumerate(data.axes)]
    cells = math.prod(lines) * data.rows + SCORE_COLUMNS * data.count
    check_memory(8 * cells, f"The predictions of {data.count:,} fits")
    table = np.empty((data.count, SCORE_COLUMNS))
    return Validated(np.empty((*lines, data.rows)), table, np.zeros(data.count, np.uint16))


def _as_batch(runner: Runner, dense: Dense) -> Data:
    """A copy in float64 must still be judged for rank by the rounding of the original."""
    stored = describe(dense.like.using(), runner.stop)
    return dense.data(named={}).replace(noise=np.array([stored.precision, stored.floor])[:, 1:])


def _of_rows(data: Data, rows: np.ndarray | slice) -> Data:
    some = data.map(lambda block: block.at((slice(None), rows)))
    return some.replace(rows=some.response.values.shape[1])


def _predict(runner: Runner, data: Data, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """The rows' predictions, and whether their intervals hold them."""
    critical = critical_values(runner, tables.nobs - tables.rank, SCORED_LEVEL)
    interval = residual_scale(runner, tables), critical, True
    rows = data.replace(response=data.constant(0.0), named={})
    wanted = "fitted", "lower", "upper", "stderr"
    found = evaluate_rows(runner, rows, tables, wanted, interval=interval)
    y = data.response.floats()[..., 0]
    return found["fitted"], is_inside(y, found["lower"], found["upper"])


def _keep(
    runner: Runner, dense: Dense, predicted: np.ndarray, covered: np.ndarray, out: Validated
) -> None:
    scored = dense.data(X=predicted[..., None], named={COVERED: covered[..., None]})
    out.table[dense.fits] = tally(runner, scored)
    firsts, _ = flat_ranges(dense.like, out.predictions.shape[:-1], dense.fits)
    runs = sliding_window_view(out.predictions.reshape(-1), predicted.shape[1], writeable=True)
    runs[firsts] = predicted


def _fit_training(runner: Runner, data: Data, training: np.ndarray) -> Tables:
    data = data.without_rows(~training[..., None])
    if data.rows > _MANY_ROWS:
        data = _of_rows(data, span_of(np.logical_or.reduce(training, axis=0)))
    return least_squares(runner, data)


def _fit_each_fold(plan: FoldPlan, out: Validated, runner: Runner, dense: Dense) -> None:
    usable = dense.usable()
    if SEGMENT in dense.named:
        segments = dense.named[SEGMENT][..., 0]
    else:
        whole = np.array([0, usable.shape[1]])
        segments = number_segments(usable, whole, functools.partial(run_sizes, plan.folds))
    data = _as_batch(runner, dense)
    predicted = np.full(usable.shape, np.nan)
    covered = np.full(usable.shape, np.nan)
    for fold in range(plan.folds):
        tested = plan.tests(fold, segments) & usable
        if not tested.any():
            continue
        tables = _fit_training(runner, data, plan.trains(fold, segments))
        rows = as_index(tested.any(axis=0))
        found = _predict(runner, _of_rows(data, rows), tables)
        for whole, values in zip((predicted, covered), found, strict=True):
            whole[:, rows] = np.where(tested[:, rows], values, whole[:, rows])
        out.status[dense.fits] |= tables.status() * tested.any(axis=1)
    _keep(runner, dense, predicted, covered, out)


def validate(runner: Runner, data: Data, plan: FoldPlan, axis: int | None) -> Validated:
    """`axis` is that of the groups, if there are any."""
    out = _room(data, axis)
    lengths = data.lengths()
    is_tall = lengths > tall_rows(data.width)
    has_tall = is_tall.any()
    longest = int(lengths.max(initial=0, where=~is_tall if has_tall else True))
    job = Validation(
        Segments(*plan),
        longest,
        np.array(critical_values(runner, np.arange(longest + 2.0), SCORED_LEVEL)),
        flat_ranges(data, out.predictions.shape[:-1])[0],
        out.predictions.reshape(-1),
        out.table,
    )
    problems = describe(data, runner.stop)
    fits = np.flatnonzero(~is_tall) if has_tall else None
    seen = for_each(
        runner, data, lambda work: call(validate_folds, problems, work, job), fits, _EFFORT
    )
    if has_tall or seen & DOUBTFUL:
        others = np.flatnonzero(is_tall | (out.table[:, SCORED] == UNSOLVED))
        in_chunks(runner, data, others, functools.partial(_fit_each_fold, plan, out))
    return out


def _leave_each_out(out: Validated, runner: Runner, dense: Dense) -> None:
    """Without row i, its error is e / (1 − h), and the squares fall by w·e² / (1 − h)."""
    data = _as_batch(runner, dense)
    usable = dense.usable()
    tables = least_squares(runner, data)
    found = evaluate_rows(runner, data, tables, ["residual", "leverage"])
    unexplained = 1 - found["leverage"]
    error = found["residual"] / unexplained
    fall = dense.weights * error**2 * unexplained
    squares = np.maximum(tables.residual_norm, 0)[:, None] ** 2 - fall
    df = tables.nobs - tables.rank - 1
    critical = critical_values(runner, np.where(df > 0, df, np.nan), SCORED_LEVEL)
    limit = (critical**2 / df)[:, None] * squares
    predicted = np.where(usable, dense.y - error, np.nan)
    covered = np.where(np.isnan(limit), np.nan, fall <= limit)
    out.status[dense.fits] = tables.status()

    # The formulas cancel for a row that decides a term or has nearly all the squares.
    is_decisive = (unexplained < _LEAST_UNEXPLAINED) | (squares < _LEAST_UNEXPLAINED * fall)
    fewest = max(data.min_obs or 0, data.width + data.intercept + 1)
    is_decisive |= usable & ((tables.nobs <= fewest) & (tables.nobs > 0))[:, None]
    for row in np.flatnonzero(is_decisive.any(axis=0)):
        fits = np.flatnonzero(is_decisive[:, row])
        some = _as_batch(runner, dense.take(fits))
        tables = least_squares(runner, some.without_rows((np.arange(data.rows) == row)[:, None]))
        own, inside = _predict(runner, _of_rows(some, slice(row, row + 1)), tables)
        predicted[fits, row] = own[:, 0]
        covered[fits, row] = inside[:, 0]
        out.status[dense.fits[fits]] |= tables.status()
    _keep(runner, dense, predicted, covered, out)


def leave_one_out(runner: Runner, data: Data, axis: int | None) -> Validated:
    """From the fit of all the rows, and their leverages h (Allen 1974)."""
    out = _room(data, axis)
    in_chunks(runner, data, np.arange(data.count), functools.partial(_leave_each_out, out))
    return out
