"""A fit's forecasts, as an `Estimate` of new values. `forecast_kernel.py` has the method."""

import dataclasses
import functools
import math
from typing import Any, Self, cast

import numpy as np

from ..._checks import check_count
from ..._engine.machine import check_memory
from ..._engine.pvalues import tails
from ..._inputs.containers.frames import narwhals, wrap
from ..._inputs.containers.labels import free_name
from ..._inputs.containers.lazy_tables import collected
from ..._results.description import Description
from ..._results.estimates.estimate import Cell, Estimate
from ..._results.fit import Fit, Statistic
from ..._types import Values
from .future_rows import count_steps_in, read_future, times_ahead
from .methods import OneStepMethods
from .paths import check_widths, degrees_of_freedom, from_last_rows, limits_of, shock_scales
from .statistics import SeriesStatistics, with_series_axis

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
    _last_values: np.ndarray  # of each series, or NaN, by which a picture knows it again

    def _of_fits(self, fits: np.ndarray, description: Description) -> Self:
        chosen = super()._of_fits(fits, description)
        return dataclasses.replace(chosen, _last_values=self._last_values[fits])

    @property
    def _time_name(self) -> str:
        name = self._description.settings["clock"]["name"] or "time"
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


def _with_origins(description: Description) -> Description:
    """A window's own date becomes its "origin", and leaves its name to the forecasts' times."""
    name = free_name("origin", [label.name for label in description.labels])
    labels = [
        dataclasses.replace(label, name=name) if label.role == "date" else label
        for label in description.labels
    ]
    return description.replace(labels=labels)


def _root_mean_square(estimate: np.ndarray, centre: np.ndarray, deviation: np.ndarray) -> Any:
    ratio = (centre - estimate) / deviation
    return np.where(deviation > 0, deviation * np.sqrt(1 + ratio * ratio), deviation)


@np.errstate(all="ignore")
def forecast(statistics: SeriesStatistics, steps: Any, X: Any, weights: Any) -> Forecast:
    check_widths(statistics)
    X = collected(X)
    steps = count_steps_in(statistics, X) if steps is None else steps
    steps = check_count(steps, "steps", 1, _MOST_STEPS)
    runner = statistics.runner()
    series = statistics.layout.series
    description = _with_origins(with_series_axis(statistics.description))
    count = math.prod(description.shape)
    check_memory(8 * _ARRAYS * count * steps, f"{steps:,} forecasts of {count:,} series")
    times = times_ahead(statistics, steps)
    shocks = shock_scales(statistics, weights)
    found = from_last_rows(statistics, read_future(statistics, X, steps, times), shocks, steps)
    estimate, centre, deviation = (own.reshape(count, steps) for own in found)
    df = degrees_of_freedom(statistics)
    last_values = statistics.recent[:, :series] if statistics.layout.reach else np.nan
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
        _last_values=np.broadcast_to(last_values, (len(statistics.tables), series)).ravel(),
        _limits=functools.partial(limits_of, centre, deviation, df, statistics.threads),
        _cells={"step": Cell(np.arange(1, steps + 1), np.arange(steps))},
    )


class SeriesFit(OneStepMethods, Fit):  # type: ignore[misc]
    """What `mf.autoregression` returns."""

    lags = Statistic("The longest lag that the fit has; its own choice, under `select`.")

    def forecast(
        self, steps: int | None = None, X: Values | None = None, *, weights: Values | None = None
    ) -> Forecast:
        """The values that follow each series' last row, with their errors and intervals.

        That row need have no value, so a stack or a cube forecasts common dates.

        An interval allows for the shocks to come, for the errors and the bias of the coefficients,
        and for gaps among the last values. Under `tests="textbook"` it takes the coefficients as
        known, as statsmodels does.

        Parameters
        ----------
        steps : int, optional
            The number of periods ahead. By default as many as X has, or else 1.
        X : (steps, p) or (*shape, steps, p) array, frame or xarray object, optional
            The regressors in those periods, unless they are all made of the time. A frame has the
            columns of `by`, and the last past rows too if the formula has a lag. Its rows are
            matched by their times if it has those, and are otherwise taken in turn. A series'
            forecasts are NaN from the first step that X lacks, with a warning.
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
        array([7.47, 7.33])
        >>> forecast.conf_int().shape
        (2, 2)
        """
        return forecast(cast(SeriesStatistics, self._statistics), steps, X, weights)
