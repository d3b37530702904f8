"""A fold of a backtest forecasts each row from its fit's last value, with X taken as known."""

from typing import Any, cast

import numpy as np

from ..._engine.machine import check_memory
from ..._engine.validation.scores import SCORED_LEVEL
from ..._inputs.formula.coding import FormulaCoding
from ..._results.rows.new_rows import NewRows
from .future_rows import are_made_of_time, from_times, groups_of_fits, regressors_at, times_ahead
from .given_rows import Placed
from .paths import degrees_of_freedom, from_last_values, limits_of, unit_shock_scales
from .statistics import SeriesStatistics

HELD_OUT = "held_out"  # in the memory of a fold's fit, which is scored by its forecasts


def _refuse_own_lags(coding: Any) -> None:
    """They would show a backtest the values that it forecasts."""
    if not isinstance(coding, FormulaCoding):
        return
    series = {name for k in coding.responses for name in coding.factors[k].columns_read()}
    if shown := series & {*coding.columns_used(with_response=False)}:
        raise ValueError(
            f"A regressor is made of the series {min(shown)!r}, whose later values a forecast "
            "cannot know. Put its lags in lags=."
        )


def _future(rows: NewRows, placed: Placed, steps: int) -> np.ndarray:
    """As in `Origins`, from the fits' last values. What X lacks is NaN, as in a forecast."""
    statistics = rows.statistics
    if not statistics.layout.exogenous:
        return np.empty((1, 0))
    if placed.has_gaps() and are_made_of_time(statistics.description):
        return from_times(statistics, times_ahead(statistics, steps, statistics.skipped))
    periods = np.arange(1, steps + 1) - statistics.skipped[:, None]
    chosen = placed.rows_at(groups_of_fits(statistics)[0][:, None], periods)
    return regressors_at(rows, chosen).reshape(len(chosen), -1)


def forecast_rows(rows: NewRows, placed: Placed, ahead: np.ndarray) -> list[list[np.ndarray]]:
    """The forecasts of rows so many periods `ahead`, and their limits; each for every series."""
    statistics = cast(SeriesStatistics, rows.statistics)
    layout = statistics.layout
    _refuse_own_lags(statistics.description.coding)
    is_later = ahead > 0
    steps = int(ahead.max(initial=1, where=is_later))
    count = len(statistics.tables) * layout.series
    check_memory(8 * count * steps * (5 + layout.exogenous), "A fold's forecasts")
    future = _future(rows, placed, steps)
    found = from_last_values(statistics, future, unit_shock_scales(statistics), steps)
    estimate, centre, deviation = (own.reshape(count, steps) for own in found)
    df = degrees_of_freedom(statistics)
    limits = limits_of(centre, deviation, df, statistics.threads, SCORED_LEVEL)
    step = np.where(is_later, ahead - 1, 0).astype(np.int64)
    first = rows.fits() * layout.series
    return [
        [np.where(is_later, values[first + k, step], np.nan) for k in range(layout.series)]
        for values in (estimate, *limits)
    ]
