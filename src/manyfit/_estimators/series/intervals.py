"""Intervals one step ahead. That of a new value is a forecast's, from the row's own lags.

For a row x, the mixture of `forecast_kernel.py` has the mean xᵀ(b + m), and the variance
σ² / w + xᵀVx + (xᵀd)², where b + m ± d are its two sets of coefficients. A mean's has no σ² / w.
"""

import dataclasses
from typing import Any, cast

import numpy as np

from ..._engine.data import Data
from ..._inputs.further import single_columns
from ..._results.rows.new_rows import NewRows
from .paths import degrees_of_freedom, root_mean_square, unit_shock_scales
from .pooled import for_intervals
from .statistics import SeriesStatistics


def in_equation(design: NewRows, series: int) -> Data:
    """One equation's terms, with zeros for those of the other series' equations."""
    layout = design.statistics.layout
    data = design.without_response()
    zeros = [data.constant(0.0)] * layout.width
    later = layout.series - 1 - series
    return data.replace(
        regressors=[*zeros * series, *data.regressors, *zeros * later], weights=None
    )


def _times_terms(design: NewRows, values: np.ndarray, series: int) -> Any:
    """Each row times these (fits, terms), in one equation."""
    columns: list[Any] = [design.as_given(own) for own in single_columns(design.data.regressors)]
    columns = [1.0] * design.data.intercept + columns
    first = series * design.statistics.layout.width
    return sum(design.per_row(values[:, j]) * own for j, own in enumerate(columns, first))


def _noise(design: NewRows, statistics: SeriesStatistics, series: int) -> np.ndarray:
    """The standard deviation of each row's shock."""
    noise = design.per_row(statistics.shock_deviations[:, series] * unit_shock_scales(statistics))
    if design.data.weights is None:
        return noise
    weights = design.as_given(design.data.weights)
    return noise / np.sqrt(np.where(weights >= 0, weights, np.nan))


@np.errstate(all="ignore")
def interval_of(design: NewRows, series: int, new: bool, level: float) -> list[np.ndarray]:
    """The fields of `Prediction` for one series, of a `new` value or of its mean."""
    statistics = for_intervals(cast(SeriesStatistics, design.statistics))
    count = statistics.layout.series
    df = degrees_of_freedom(statistics)[::count] if new else statistics.df_resid
    critical = statistics.critical(level, np.ascontiguousarray(df))
    data = in_equation(design, series)
    found = dataclasses.replace(design, statistics=statistics).evaluate(
        ["fitted", "stderr", "leverage"], (statistics.contiguous_scale, critical, False), data
    )
    centre = found["fitted"]
    deviation = found["stderr"]
    if statistics.has_curved_roots:
        shift, spread = (_times_terms(design, own, series) for own in statistics.mixture)
        centre = centre + shift
        deviation = np.hypot(deviation, spread)
    elif new:  # the textbook takes the coefficients as known
        deviation = 0 * centre
    if new:
        deviation = np.hypot(deviation, _noise(design, statistics, series))
    margin = design.per_row(critical) * deviation

    is_pooled = statistics is not design.statistics
    mean = (design.evaluate(["fitted"], data=data) if is_pooled else found)["fitted"]
    leverage = found["leverage"]
    if count > 1:  # a joint fit's triangle has the shocks' size in it
        leverage = leverage / design.per_row(statistics.shock_deviations[:, series]) ** 2
    stderr = root_mean_square(mean, centre, deviation)
    return [mean, centre - margin, centre + margin, stderr, leverage]
