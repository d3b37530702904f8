"""A fit's forecasts, as an `Estimate` of new values. `forecast_kernel.py` has the method."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ..._checks import check_count
from ..._engine.machine import check_memory
from ..._engine.pvalues import critical_values, tails
from ..._engine.runner import Runner, call
from ..._inputs.containers.frames import narwhals, wrap
from ..._inputs.containers.labels import Label, free_name
from ..._inputs.containers.source import read_block
from ..._results.description import Description
from ..._results.estimates.estimate import Cell, Estimate
from ..._results.fit import Fit, Statistic
from ..._types import Values
from .calendars import future_times
from .forecast_kernel import COEF_SCALE, PERIOD, SHOCK_SCALE, Forecasts, Origins, forecast_series
from .future_rows import read_future
from .last_values import errors_from_gaps, fits_with_guesses, with_guesses
from .statistics import SeriesStatistics

_MOST_STEPS = 1_000_000
_COLUMNS = "term", "step", "estimate", "stderr", "df", "pvalue", "lower", "upper", "fdr"
_ARRAYS = 7  # of a forecast and its interval, each with a number for each fit and step


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Forecast(Estimate):
    """What `SeriesFit.forecast` returns: an `Estimate` of new values, with a term for each step.

    Attributes
    ----------
    estimate : (*shape, steps) array
        From the fitted coefficients.
    stderr : (*shape, steps) array
        The root mean square of its error. `conf_int` is centred where the coefficients' bias
        suggests, and `pvalue` agrees with it about zero.
    times : (*shape, steps) array or None
        Of each forecast, if the series had times. Dates with a time zone are in UTC here, and in
        their own zone in `tidy`.

    Examples
    --------
    >>> years = np.arange(2015, 2025)
    >>> fit = mf.autoregression([4, 6, 7, 6, 8, 9, 7, 6, 7, 8], lags=1, on=years)
    >>> fit.forecast(2).times
    array([2025, 2026])
    """

    times: Any = None

    @property
    def _time_name(self) -> str:
        name = self._description.used.get("on") or "time"
        return free_name(name, _COLUMNS)

    def _values(self, level: float) -> dict[str, Any]:
        times = {} if self.times is None else {self._time_name: self.times}
        return times | super()._values(level)

    def _table(self, columns: dict[str, Any], cells: np.ndarray) -> Any:
        table = super()._table(columns, cells)
        zone = self._description.settings.get("clock", {}).get("zone")
        if zone is None:
            return table
        times = narwhals().col(self._time_name).dt.replace_time_zone("UTC")
        times = times.dt.convert_time_zone(zone) if isinstance(zone, str) else times
        return wrap(table, "").with_columns(times).to_native()


def _shock_scales(statistics: SeriesStatistics, weights: Any) -> Any:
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


def _origins(statistics: SeriesStatistics, future: np.ndarray, weights: Any) -> Origins:
    scales = np.empty((len(statistics.tables), SHOCK_SCALE + 1))
    scales[:, PERIOD] = statistics.period
    scales[:, COEF_SCALE] = statistics.error_scale
    scales[:, SHOCK_SCALE] = _shock_scales(statistics, weights)
    recent = with_guesses(statistics.recent, statistics.guesses)
    tables = recent, statistics.error_root, statistics.modes, scales, future
    return Origins(*map(np.ascontiguousarray, tables))


def _follow_models(statistics: SeriesStatistics, origins: Origins, steps: int) -> Forecasts:
    tables = statistics.tables
    layout = statistics.layout
    runner = statistics.runner()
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


def _limits(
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


def _for_each_series(description: Description) -> Description:
    """A joint fit's series become a last axis of responses."""
    if "outcomes" not in description.settings:
        return description
    names = np.array(description.settings["outcomes"], object)
    labels = [
        own if isinstance(own.codes, int) else dataclasses.replace(own, codes=own.codes[..., None])
        for own in description.labels
    ]
    name = free_name("response", [label.name for label in labels])
    if (cube := description.cube) is not None:
        name = next(dim for dim in cube.dims[::-1] if dim != cube.dim)
        longer = cube.with_last_dim(name, names)
        description = description.with_cube(responses=longer.responses, coords=longer.coords)
    return description.replace(
        shape=(*description.shape, len(names)),
        response_axes=description.response_axes + 1,
        labels=[*labels, Label(name, "response", len(description.shape), names)],
    )


def _root_mean_square(estimate: np.ndarray, centre: np.ndarray, deviation: np.ndarray) -> Any:
    ratio = (centre - estimate) / deviation
    return np.where(deviation > 0, deviation * np.sqrt(1 + ratio * ratio), deviation)


@np.errstate(all="ignore")
def forecast(statistics: SeriesStatistics, steps: Any, X: Any, weights: Any) -> Forecast:
    steps = check_count(steps, "steps", 1, _MOST_STEPS)
    runner = statistics.runner()
    series = statistics.layout.series
    description = _for_each_series(statistics.description)
    count = math.prod(description.shape)
    check_memory(8 * _ARRAYS * count * steps, f"{steps:,} forecasts of {count:,} series")
    clock = description.settings.get("clock")
    times = None if clock is None else future_times(runner, statistics.clock, clock, steps)
    origins = _origins(statistics, read_future(statistics, X, steps, times), weights)
    found = _follow_models(statistics, origins, steps)
    estimate, centre, deviation = (own.reshape(count, steps) for own in found)
    df = np.repeat(statistics.df_resid, series)
    if not statistics.has_curved_roots:
        df = np.where(df > 0, np.inf, df)
    stderr = runner.rowwise(_root_mean_square, *(own.ravel() for own in found))
    shape = (*description.shape, steps)
    return Forecast(
        terms=tuple(f"step[{k + 1}]" for k in range(steps)),
        estimate=estimate.reshape(shape),
        stderr=stderr.reshape(shape),
        df=np.broadcast_to(df.reshape(*description.shape, 1), shape),
        pvalue=tails(runner, centre, df, errors=deviation).reshape(shape),
        times=None if times is None else np.repeat(times, series, axis=0).reshape(shape),
        _description=description,
        _limits=functools.partial(_limits, centre, deviation, df, statistics.threads),
        _cells={"step": Cell(np.arange(1, steps + 1), np.arange(steps))},
    )


class SeriesFit(Fit):
    """What `mf.autoregression` returns."""

    lags = Statistic("The longest lag that the fit has; its own choice, under `select`.")

    def forecast(
        self, steps: int = 1, X: Values | None = None, *, weights: Values | None = None
    ) -> Forecast:
        """The values that follow each series' last, with their errors and intervals.

        An interval allows for the shocks to come, for the errors and the bias of the coefficients,
        and for gaps among the last values. Under `tests="textbook"` it takes the coefficients as
        known, as statsmodels does.

        Parameters
        ----------
        steps : int
            The number of periods ahead.
        X : (steps, p) or (*shape, steps, p) array, frame or xarray object, optional
            The regressors in those periods, if the fit has any. A frame has the columns of `by`.
            Its rows are matched by their times if it has those, and are otherwise taken in turn.
            A series' forecasts are NaN from the first step that X lacks.
        weights : float or array of the fits' shape, optional
            That of the rows to come, if the fit had weights.

        Returns
        -------
        Forecast
            An `Estimate` of shape (*shape, steps); from `mf.var`, of (*shape, series, steps).

        Examples
        --------
        >>> forecast = mf.autoregression([4, 6, 7, 6, 8, 9, 7, 6, 7, 8], lags=1).forecast(2)
        >>> forecast.estimate.round(2)
        array([7.5, 7.4])
        >>> forecast.conf_int().shape
        (2, 2)
        """
        return forecast(self._statistics, steps, X, weights)
