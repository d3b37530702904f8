"""Rows that count several times: as weights with a corrected count, or else as real copies."""

import numpy as np

from .._kernels.batch.results import INVALID_DATA, LOG_WEIGHTS, TOO_FEW_ROWS
from .data import FREQUENCY, Block, Data
from .grouping import positions_within
from .machine import check_memory
from .tables import Tables


@np.errstate(all="ignore")
def as_weights(data: Data) -> Data:
    """Multiply the weights by the copies. A solver reads the copies too, or else `recount`s."""
    if FREQUENCY not in data.named:
        return data
    copies = data.named[FREQUENCY].floats()
    weights = copies
    if data.weights is not None:
        given = data.weights.floats()
        weights = np.where((given == 0) | (copies == 0), 0, given * copies)
    return data.replace(weights=Block(weights)).adding({FREQUENCY: Block(copies)})


def _closed_up(data: Data, surplus: np.ndarray) -> Data:
    """With each fit's surplus rows last, where they put no time between the others."""
    if data.starts is not None:
        raise ValueError(
            "Copies take up time here, so with by= or window=, freq_weights must be the same for "
            "every fit of a row."
        )
    order = np.argsort(surplus, axis=-2, kind="stable")
    return data.map(lambda block: block.map(lambda array: np.take_along_axis(array, order, -2)))


def as_copies(data: Data, in_time: bool = False) -> Data:
    """Where fits disagree on a row's copies, the surplus ones are gaps."""
    if FREQUENCY not in data.named:
        return data
    copies = data.named[FREQUENCY].floats()
    invalid = np.isinf(copies)
    copies = np.where(np.isfinite(copies), copies, 1)
    most = copies.max(axis=(*range(copies.ndim - 2), -1), initial=0)
    data = data.without(FREQUENCY)
    cells = sum(block.values.size for _, block in data.columns()) / max(data.rows, 1)
    check_memory(int(most.sum() * 8 * (cells + 3)), "The copies of the rows that this fit needs")
    most = most.astype(np.int64)
    if invalid.any():  # an infinite response makes any estimator refuse the fit
        data = data.replace(response=Block(data.response.floats() + np.where(invalid, np.inf, 0)))
    rows = np.repeat(np.arange(data.rows), most)
    edges = np.append(0, np.cumsum(most))
    data = data.map(lambda block: block.at((..., rows, slice(None)))).replace(rows=len(rows))
    if (copies < most[:, None]).any():
        surplus = positions_within(most)[:, None] >= copies[..., rows, :]
        data = data.without_rows(surplus)
        data = _closed_up(data, surplus) if in_time else data
    if data.starts is None or data.stops is None:
        return data
    return data.replace(starts=edges[data.starts], stops=edges[data.stops])


def sum_over_rows(data: Data, values: np.ndarray) -> np.ndarray:
    """Each fit's sum of a column."""
    if data.starts is None or data.stops is None:
        return np.broadcast_to(values.sum(axis=-2)[..., 0], data.axes).ravel()
    totals = np.pad(np.cumsum(values[..., 0], -1), [(0, 0)] * len(data.axes) + [(1, 0)])
    places = np.ix_(*map(np.arange, data.axes))
    # Each fit's own running totals. An axis of length 1 serves all the fits along it.
    own = tuple(place % size for place, size in zip(places, totals.shape, strict=False))
    starts, stops = (data.per_fit(ends).reshape(data.axes) for ends in (data.starts, data.stops))
    return (totals[(*own, stops)] - totals[(*own, starts)]).ravel()


@np.errstate(all="ignore")
def tally(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """After `as_weights`: each fit's copies, and the sum of the logarithms of their weights."""
    assert data.weights is not None
    weights = data.weights.floats()
    copies = data.named[FREQUENCY].floats()
    usable = (weights > 0) & (weights < np.inf)
    for block in (*data.regressors, data.response):
        usable = usable & ~block.missing().any(axis=-1, keepdims=True)
    logs = np.where(usable, copies * np.log(weights / copies), 0)
    return sum_over_rows(data, np.where(usable, copies, 0)), sum_over_rows(data, logs)


@np.errstate(all="ignore")
def recount(data: Data, tables: Tables) -> Tables:
    """From the fit of `uncounted(data)`."""
    if FREQUENCY not in data.named:
        return tables
    count, logs = tally(data)
    before = tables.nobs - tables.rank
    count = np.where(tables.has(INVALID_DATA), tables.nobs, count)
    tables.nobs[:] = count
    tables.results.summary[:, LOG_WEIGHTS] = logs
    tables.rows = None
    tables.change_df_resid(before, count - tables.rank)
    least = tables.coef.shape[1] if data.min_obs is None else data.min_obs
    tables.fail((count < least) & ~tables.has(INVALID_DATA), TOO_FEW_ROWS)
    return tables


def uncounted(data: Data) -> Data:
    """The rows as least squares takes them. Only `recount` can tell if they are too few."""
    return data.using().replace(min_obs=1) if FREQUENCY in data.named else data.using()
