"""Gaps among the last values of a series, which its forecasts need.

Kalman's filter gives their mean and covariance under the fitted model, given all the other values.
Its state is the series at lags 1 to p, as (lag, series).
"""

from typing import NamedTuple

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from .ends import FIRST, LAST, SETTLED
from .terms import Layout

_CELLS_AT_A_TIME = 1 << 18  # of the states' covariances, or of the rows that are gathered


class Dynamics(NamedTuple):
    """Of some fits, for series in units of their errors' size."""

    units: np.ndarray  # (fits, series)
    trend: np.ndarray  # (fits, series, terms)
    lags: np.ndarray  # (fits, series, state)
    exogenous: np.ndarray  # (fits, series, columns)
    error_cov: np.ndarray  # (fits, series, series)


def dynamics(layout: Layout, coef: np.ndarray, error_root: np.ndarray) -> Dynamics:
    count = len(coef)
    series = layout.series
    root = np.nan_to_num(error_root).reshape(count, series, series)
    units = np.abs(root).max(axis=1)
    units[units == 0] = 1
    root = root / units[:, None]
    coef = np.nan_to_num(coef).reshape(count, series, -1) / units[..., None]
    first = len(layout.trend_columns())
    stop = first + series * len(layout.lags)
    lags = np.zeros((count, series, layout.reach, series))
    lags[:, :, np.subtract(layout.lags, 1)] = coef[..., first:stop].reshape(
        count, series, -1, series
    )
    lags = (lags * units[:, None, None]).reshape(count, series, -1)
    return Dynamics(units, coef[..., :first], lags, coef[..., stop:], root.mT @ root)


def advance_covariance(cov: np.ndarray, lags: np.ndarray, error_cov: np.ndarray) -> np.ndarray:
    series = lags.shape[1]
    across = lags @ cov
    moved = np.empty_like(cov)
    moved[:, :series, :series] = across @ lags.mT + error_cov
    moved[:, :series, series:] = across[..., :-series]
    moved[:, series:, :series] = across[..., :-series].mT
    moved[:, series:, series:] = cov[:, :-series, :-series]
    return moved


def _observe(state: np.ndarray, cov: np.ndarray, values: np.ndarray) -> None:
    """In place, given those of the newest values that are not NaN."""
    for i, value in enumerate(values.T):
        is_known = ~np.isnan(value)
        informs = is_known & (cov[:, i, i] > 0)
        gain = np.where(informs[:, None], cov[:, i] / cov[:, i, i, None], 0)
        state += gain * np.where(informs, value - state[:, i], 0)[:, None]
        state[is_known, i] = value[is_known]
        cov -= gain[:, :, None] * cov[:, None, i]


def _gather(data: Data, blocks: list[Block], fits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(fits, rows, columns), with NaN at rows before the first."""
    place = np.unravel_index(fits, data.axes) if data.axes else ()
    starts = 0 if data.starts is None else data.starts[data.ranges_of(fits)][:, None]
    columns = [np.empty((*rows.shape, 0))]
    for block in blocks:
        index = [own[:, None] % size for own, size in zip(place, block.values.shape, strict=False)]
        columns.append(block.at((*index, starts + np.maximum(rows, 0))).floats())
    return np.where(rows[..., None] >= 0, np.concatenate(columns, axis=-1), np.nan)


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance over the rows, of the values that are finite."""
    present = np.isfinite(values)
    mean = np.sum(values, axis=1, where=present) / present.sum(axis=1)
    squares = np.sum((values - mean[:, None]) ** 2, axis=1, where=present)
    return mean, squares / present.sum(axis=1)


def guess_regressors(
    data: Data, fits: np.ndarray, rows: np.ndarray, lasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """X at these (fits, rows), and its variance. A gap varies as its column does up to `lasts`."""
    X = _gather(data, data.regressors, fits, rows)
    variances = np.zeros(X.shape)
    gaps = ~np.isfinite(X)
    if len(some := np.flatnonzero(gaps.any(axis=(1, 2)))):
        every = lasts[some, None] - np.arange(lasts[some].max() + 1)
        mean, variance = _moments(_gather(data, data.regressors, fits[some], every))
        variances[some] = np.where(gaps[some], variance[:, None], 0)
        X[some] = np.where(gaps[some], mean[:, None], X[some])
    return X, variances


@np.errstate(all="ignore")
def _filter(
    data: Data, layout: Layout, model: Dynamics, fits: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The last state and its covariance, for fits that have equally many rows after the settled.

    What is not known of a state with no settled row before it, or of X, is taken to vary as that
    column does over all its rows.
    """
    responses = [data.response] if layout.series == 1 else list(data.named.values())
    reach = layout.reach
    rows = ends[:, SETTLED, None] + np.arange(1 - reach, ends[0, LAST] - ends[0, SETTLED] + 1)
    values = _gather(data, responses, fits, rows) / model.units[:, None]
    X, x_variances = guess_regressors(data, fits, rows[:, reach:], ends[:, LAST])
    state = values[:, reach - 1 :: -1].reshape(len(fits), -1)
    mean, variance = (np.tile(own, reach) for own in _moments(values))
    cov = np.where(np.isnan(state), variance, 0)[:, None] * np.eye(state.shape[1])
    state = np.where(np.isnan(state), mean, state)
    for t in range(X.shape[1]):
        period = rows[:, reach + t, None] - ends[:, FIRST, None] + 1
        newest = np.vecdot(model.trend, (period ** np.arange(model.trend.shape[2]))[:, None])
        newest += np.vecdot(model.lags, state[:, None]) + np.vecdot(model.exogenous, X[:, None, t])
        from_x = (model.exogenous * x_variances[:, None, t]) @ model.exogenous.mT
        state = np.hstack([newest, state[:, : -layout.series]])
        cov = advance_covariance(cov, model.lags, model.error_cov + from_x)
        _observe(state, cov, values[:, reach + t])
    return state * np.tile(model.units, reach), cov


def of_equal_lengths(lengths: np.ndarray, cells: int) -> list[np.ndarray]:
    """The places of fits that have equally many rows, some at a time. Each takes so many cells."""
    order = np.argsort(lengths, kind="stable")
    step = _CELLS_AT_A_TIME // max(cells, 1) + 1
    alike = np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)
    return [own[first : first + step] for own in alike for first in range(0, len(own), step)]


def _places_of_gaps(recent: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """For each fit, `most` places of which its gaps come first; and which of them are gaps."""
    places = np.argsort(~np.isnan(recent), axis=1, kind="stable")[:, :most]
    return places, np.isnan(np.take_along_axis(recent, places, axis=1))


def guess_gaps(
    runner: Runner,
    data: Data,
    layout: Layout,
    coef: np.ndarray,
    outputs: dict[str, np.ndarray],
    ends: np.ndarray,
    fits: np.ndarray,
) -> np.ndarray:
    """For each gap in these fits' "recent" values: its mean, then its covariance with each gap.

    The covariances are in units of the errors' sizes. The other fits' rows, and padding, are NaN.
    """
    recent = outputs["recent"]
    most = int(np.isnan(recent[fits]).sum(axis=1).max(initial=0))
    check_memory(8 * len(recent) * most * (most + 1), "The gaps among the series' last values")
    guesses = np.full((len(recent), most, most + 1), np.nan)

    def guess(run: np.ndarray) -> None:
        some = fits[run]
        model = dynamics(layout, coef[some], outputs["error_root"][some])
        state, cov = _filter(data, layout, model, some, ends[some])
        places, are_gaps = _places_of_gaps(recent[some], most)
        each = np.arange(len(some))[:, None]
        among_gaps = cov[each[..., None], places[..., None], places[:, None]]
        guesses[some, :, 0] = np.where(are_gaps, state[each, places], np.nan)
        guesses[some, :, 1:] = np.where(are_gaps[..., None] & are_gaps[:, None], among_gaps, np.nan)

    if len(fits):
        cells = max(recent.shape[1] ** 2, int(ends[fits, LAST].max()))
        runner.map(guess, of_equal_lengths(ends[fits, LAST] - ends[fits, SETTLED], cells))
    return guesses


def fits_with_guesses(guesses: np.ndarray) -> np.ndarray:
    return np.flatnonzero(~np.isnan(guesses[:, :1, 0]).all(axis=1))


def with_guesses(recent: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """The last values, with their gaps filled."""
    fits = fits_with_guesses(guesses)
    if not len(fits):
        return recent
    places, are_gaps = _places_of_gaps(recent[fits], guesses.shape[1])
    filled = recent.copy()
    each = fits[:, None]
    filled[each, places] = np.where(are_gaps, guesses[fits, :, 0], recent[each, places])
    return filled


@np.errstate(all="ignore")
def errors_from_gaps(
    layout: Layout, coef: np.ndarray, outputs: dict[str, np.ndarray], fits: np.ndarray, steps: int
) -> np.ndarray:
    """The standard deviations that the gaps give these fits' forecasts, as (series, step)."""
    model = dynamics(layout, coef[fits], outputs["error_root"][fits])
    recent = outputs["recent"][fits]
    cov = np.nan_to_num(outputs["guesses"][fits, :, 1:])
    places, _ = _places_of_gaps(recent, cov.shape[1])
    slopes = 1.0 * (np.arange(recent.shape[1])[:, None] == places[:, None])  # by each gap
    variances = np.empty((len(fits), layout.series, steps))
    for step in range(steps):
        newest = model.lags @ slopes
        slopes = np.concatenate([newest, slopes[:, : -layout.series]], axis=1)
        variances[..., step] = np.vecdot(newest @ cov, newest)
    return (np.sqrt(variances.clip(0)) * model.units[..., None]).reshape(len(fits), -1)
