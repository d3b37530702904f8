"""Carries the fitted models on from their series' last values, by `forecast_kernel.py`."""

import math
from typing import Any

import numpy as np

from ..._engine.pvalues import critical_values
from ..._engine.runner import Runner, call
from ..._inputs.containers.source import read_block
from .forecast_kernel import COEF_SCALE, PERIOD, SHOCK_SCALE, Forecasts, Origins, forecast_series
from .last_values import dynamics, errors_from_gaps, fits_with_guesses, with_guesses
from .persistence import FIRST_MODE
from .skipped import errors_from_regressors, regressors_from_last_values
from .statistics import SeriesStatistics

_CELLS_AT_A_TIME = 1 << 20  # of the paths that pass through skipped periods


def shock_scales(statistics: SeriesStatistics, weights: Any) -> Any:
    """For each fit or for all: a new row's standard deviation, over that in `error_root`."""
    description = statistics.description
    if (weights is None) == ("weights" in description.used):
        raise TypeError(
            "weights= was passed, but the fit had none."
            if weights is not None
            else "The fit had weights, so a forecast's interval needs that of the rows to come: "
            "pass weights=, as one number or one for each fit."
        )
    scales: Any = 1.0
    if weights is not None:
        values = read_block(weights, "weights", "D").floats()
        if values.shape not in ((), description.shape) or not (values > 0).all():
            raise ValueError(
                f"weights must be one positive number, or one for each fit: {description.shape}."
            )
        scales = values.ravel() ** -0.5
    if statistics.layout.series == 1 and not statistics.has_curved_roots:
        return scales * np.sqrt(statistics.df_resid / statistics.count)  # by maximum likelihood
    return scales


def unit_shock_scales(statistics: SeriesStatistics) -> Any:
    """Those of rows of weight 1."""
    return shock_scales(statistics, 1 if "weights" in statistics.description.used else None)


def check_widths(statistics: SeriesStatistics) -> None:
    """The kernel trusts them, and a saved fit may have been damaged."""
    layout = statistics.layout
    widths = {
        "coef": layout.series * layout.width,
        "recent": layout.series * layout.reach,
        "error_root": layout.series**2,
        "modes": (FIRST_MODE + math.prod(layout.modes)) * statistics.has_curved_roots,
    }
    is_whole = all(getattr(statistics, name).shape[1:] == (own,) for name, own in widths.items())
    if layout.exogenous and statistics.skipped.any():
        kept = statistics.skipped_rows
        is_whole &= np.array_equal(kept.sizes, statistics.skipped)
        is_whole &= kept.values.shape[1] == 2 * layout.exogenous
    if not is_whole:
        raise ValueError("This fit's tables do not match its lags; its file is damaged.")


def from_last_values(
    statistics: SeriesStatistics, future: np.ndarray, shocks: Any, steps: int
) -> Forecasts:
    """`future` is as in `Origins`, and `shocks` are the `shock_scales`."""
    tables = statistics.tables
    layout = statistics.layout
    runner = statistics.runner()
    scales = np.empty((len(tables), SHOCK_SCALE + 1))
    scales[:, PERIOD] = statistics.period
    scales[:, COEF_SCALE] = statistics.error_scale
    scales[:, SHOCK_SCALE] = shocks
    recent = with_guesses(statistics.recent, statistics.guesses)
    known = recent, statistics.error_root, statistics.modes, scales, future
    origins = Origins(*map(np.ascontiguousarray, known))
    found = Forecasts(*(np.empty((len(tables), layout.series * steps)) for _ in Forecasts._fields))
    given = layout.model(), tables.results, tables.regressors, origins
    cycles = 4.0 * steps * tables.coef.shape[1] ** 2
    runner.split(lambda i, j: call(forecast_series, *given, i, j, found), len(tables), cycles)
    with_gaps = fits_with_guesses(statistics.guesses)

    def add_gaps(first: int, stop: int) -> None:
        fits = with_gaps[first:stop]
        errors = errors_from_gaps(layout, tables.coef, tables.outputs, fits, steps)
        found.deviation[fits] = np.hypot(found.deviation[fits], errors)

    runner.split(add_gaps, len(with_gaps), cycles)
    return found


def _through_skipped(
    statistics: SeriesStatistics, future: np.ndarray, shocks: np.ndarray, steps: int
) -> list[np.ndarray]:
    """The fields of `Forecasts`, for fits that all have skipped some periods."""
    layout = statistics.layout
    skipped = statistics.skipped.astype(np.int64)
    count = len(skipped)
    total = int(skipped.max()) + steps
    variances = np.zeros((count, 0, 0))
    if layout.exogenous:
        X, variances = regressors_from_last_values(statistics.skipped_rows, future, total)
        future = X.reshape(count, -1)
    found = from_last_values(statistics, future, shocks, total)
    if layout.reach and len(unsure := np.flatnonzero(variances.any(axis=(1, 2)))):
        model = dynamics(layout, statistics.tables.coef[unsure], statistics.error_root[unsure])
        errors = errors_from_regressors(model, variances[unsure]).reshape(len(unsure), -1)
        found.deviation[unsure] = np.hypot(found.deviation[unsure], errors)
    wanted = np.add.outer(total * np.arange(layout.series), np.arange(steps)).ravel()
    return [np.take_along_axis(own, skipped[:, None] + wanted, axis=1) for own in found]


def from_last_rows(
    statistics: SeriesStatistics, future: np.ndarray, shocks: Any, steps: int
) -> Forecasts:
    """As `from_last_values`, with the steps counted from each series' last row."""
    found = from_last_values(statistics, future, shocks, steps)
    shocks = np.broadcast_to(shocks, len(statistics.tables))
    late = np.flatnonzero(statistics.skipped > 0)
    sizes = np.log2(statistics.skipped[late] + steps).astype(np.int64)  # of paths that go together
    for size in np.unique(sizes):
        alike = late[sizes == size]
        count = (_CELLS_AT_A_TIME >> size + 1) + 1
        for fits in np.split(alike, range(count, len(alike), count)):
            own: Any = statistics.of_fits(fits)
            later = _through_skipped(own, future[fits % len(future)], shocks[fits], steps)
            for whole, part in zip(found, later, strict=True):
                whole[fits] = part
    return found


def degrees_of_freedom(statistics: SeriesStatistics) -> np.ndarray:
    """Of the forecasts of each fit's each series."""
    df = np.repeat(statistics.df_resid, statistics.layout.series)
    return df if statistics.has_curved_roots else np.where(df > 0, np.inf, df)


def root_mean_square(estimate: np.ndarray, centre: np.ndarray, deviation: np.ndarray) -> Any:
    """Of an estimate's error, for a new value of this mean and standard deviation."""
    ratio = (centre - estimate) / deviation
    return np.where(deviation > 0, deviation * np.sqrt(1 + ratio * ratio), deviation)


def limits_of(
    centre: np.ndarray, deviation: np.ndarray, df: np.ndarray, threads: int | None, level: float
) -> np.ndarray:
    runner = Runner(threads)
    critical = critical_values(runner, df, level)[:, None]
    limits = np.empty((2, *centre.shape))

    @np.errstate(all="ignore")
    def fill(first: int, stop: int) -> None:
        margin = deviation[first:stop] * critical[first:stop]
        np.subtract(centre[first:stop], margin, out=limits[0, first:stop])
        np.add(centre[first:stop], margin, out=limits[1, first:stop])

    runner.split(fill, len(centre), 10 * centre.shape[1])
    return limits
