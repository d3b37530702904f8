"""Scores for any batch of predictions."""

import math

import numpy as np

from ..._kernels.validation import scores as kernels
from ..data import Data
from ..describe import describe
from ..runner import Runner, call
from ..schedule import for_each

# The further columns of a batch whose one regressor is the prediction, in the kernel's order.
ROW_DEVIANCE = "deviance"
COVERED = "covered"
ROW_COPIES = "copies"
FOLD = "fold"  # its number, for rows that are scored against each other
SCORED_LEVEL = 0.95  # of the intervals whose coverage is scored
_SLACK = 1e-12  # a count over its exposure may be rounded otherwise than its bound is
_ROUNDING = 1e-12  # of a response that is 0 or 1, once it has been weighted and shifted back
_SORT_CYCLES = 100  # for each row


def is_inside(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """1 or 0, and NaN where there is no interval."""
    slack = _SLACK * np.abs(y)
    inside = (y + slack >= lower) & (y - slack <= upper)
    return np.where(lower <= upper, inside, np.nan)


def tally(runner: Runner, data: Data) -> np.ndarray:
    """The kernel's table. A batch without the deviances gets the mean squared error."""
    defaults = {ROW_DEVIANCE: 0.0, COVERED: np.nan, ROW_COPIES: 1.0}
    named = {name: data.named.get(name) or data.constant(value) for name, value in defaults.items()}
    whole = data.replace(weights=data.weights or data.constant(1.0), named=named)
    problems = describe(whole, runner.stop)
    table = np.empty((data.count, kernels.SCORE_COLUMNS))
    for_each(runner, whole, lambda work: call(kernels.score_rows, problems, work, table))
    if ROW_DEVIANCE not in data.named:
        with np.errstate(over="ignore"):
            table[:, kernels.MEAN_DEVIANCE] = table[:, kernels.RMSE] ** 2
    return table


def flat_ranges(
    data: Data, lines: tuple[int, ...], fits: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Where the rows of these fits, or of all, lie in a flattened array of (*lines, rows)."""
    if fits is None:
        numbers = np.broadcast_to(np.arange(math.prod(lines)).reshape(lines), data.axes).ravel()
        fits = np.arange(data.count)
    else:
        places = np.unravel_index(fits, data.axes or 1)
        numbers = np.ravel_multi_index(places, lines or 1, "wrap")
    firsts = data.rows * numbers
    if data.starts is None or data.stops is None:
        return firsts, firsts + data.rows
    ranges = data.ranges_of(fits)
    return firsts + data.starts[ranges], firsts + data.stops[ranges]


@np.errstate(all="ignore")
def areas(runner: Runner, data: Data, table: np.ndarray, are_shares: bool = False) -> np.ndarray:
    """The AUC of each fit whose y is only 0 and 1; or of all, if y is a share of successes."""
    auc = np.full(len(table), np.nan)
    is_yes_or_no = are_shares | (table[:, kernels.GRADED] <= _ROUNDING)
    fits = np.flatnonzero(is_yes_or_no & (table[:, kernels.SCORED] > 0))
    if not len(fits):
        return auc
    predicted, y = (block.floats()[..., 0] for block in (data.regressors[0], data.response))
    weight = 1.0 * ~np.isnan(y - predicted)
    for block in filter(None, [data.weights, data.named.get(ROW_COPIES)]):
        weight = np.fmax(weight * block.floats()[..., 0], 0)
    successes = np.fmax(weight * y, 0)  # which is 0 for a gap
    # A NaN has no place in an order, and such a row weighs nothing.
    columns = np.broadcast_arrays(np.fmax(predicted, -np.inf), successes, weight - successes)
    starts, stops = flat_ranges(data, columns[0].shape[:-1], fits)
    flat = [column.ravel() for column in columns]
    found = np.empty(len(fits))

    def rank(first: int, stop: int) -> None:
        own = slice(first, stop)
        call(kernels.areas_under_curves, *flat, starts[own], stops[own], found[own])

    runner.split(rank, len(fits), _SORT_CYCLES * np.mean(stops - starts), unit=1)
    auc[fits] = found
    return auc
