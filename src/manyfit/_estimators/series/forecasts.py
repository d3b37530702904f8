"""A fit's forecasts, as an `Estimate` of new values. `forecast_kernel.py` has the method."""

import dataclasses
import functools
from typing import Any, Self, cast

import numpy as np

from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._inputs.containers.labels import free_name
from ..._results.description import Description
from ..._results.display import _MOST_ROWS
from ..._results.estimates.estimate import Cell, Estimate
from ..._results.fit import Fit, Statistic
from ..._types import Values
from .methods import OneStepMethods
from .outlooks import Outlook, outlook_of, outlook_of_chosen
from .paths import limits_of, root_mean_square
from .pooled import pool_series
from .statistics import SeriesStatistics, with_series_axis
from .zones import ZoneName, as_shown, in_zone

_COLUMNS = "term", "step", "estimate", "stderr", "df", "pvalue", "lower", "upper", "fdr"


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
        their own zone in `tidy` and in print.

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

    @property
    def _zone(self) -> ZoneName:
        return self._description.settings.get("clock", {}).get("zone")

    def _shown(self) -> dict[str, Any]:
        columns = super()._shown()
        if self._zone is not None:
            times = np.ravel(self.times)[:_MOST_ROWS]
            columns[self._time_name] = np.array([as_shown(t, self._zone) for t in times], object)
        return columns

    def _table(self, columns: dict[str, Any], cells: np.ndarray) -> Any:
        table = super()._table(columns, cells)
        return table if self._zone is None else in_zone(table, [self._time_name], self._zone)


def _with_origins(description: Description) -> Description:
    """A window's own date becomes its "origin", and leaves its name to the forecasts' times."""
    name = free_name("origin", [label.name for label in description.labels])
    labels = [
        dataclasses.replace(label, name=name) if label.role == "date" else label
        for label in description.labels
    ]
    return description.replace(labels=labels)


@np.errstate(all="ignore")
def _as_forecast(description: Description, found: Outlook, threads: int | None) -> Forecast:
    runner = Runner(threads)
    series = found.df.shape[1]
    steps = found.estimate.shape[1] // series
    description = _with_origins(with_series_axis(description))
    estimate, centre, deviation = (own.reshape(-1, steps) for own in found[:3])  # type: ignore[union-attr]
    df = found.df.ravel()
    stderr = runner.rowwise(root_mean_square, estimate.ravel(), centre.ravel(), deviation.ravel())
    shape = (*description.shape, steps)
    times = found.times
    return Forecast(
        terms=tuple(f"step[{k + 1}]" for k in range(steps)),
        estimate=estimate.reshape(shape),
        stderr=stderr.reshape(shape),
        df=np.broadcast_to(df.reshape(*description.shape, 1), shape),
        pvalue=tails(runner, centre, df, errors=deviation).reshape(shape),
        times=None if times is None else np.repeat(times, series, axis=0).reshape(shape),
        _description=description,
        _last_values=found.last_values.ravel(),
        _limits=functools.partial(limits_of, centre, deviation, df, threads),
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
        statistics = cast(SeriesStatistics, self._statistics)
        found = outlook_of(statistics, steps, X, weights)
        return _as_forecast(statistics.description, found, statistics.threads)

    @staticmethod
    def _forecast_chosen(
        keys: Description, candidates: list[SeriesStatistics], numbers: np.ndarray, *given: Any
    ) -> Forecast:
        """For `Best.forecast`, as `outlook_of_chosen`."""
        first = candidates[0]
        found = outlook_of_chosen(candidates, numbers, *given)
        return _as_forecast(keys.replace(settings=first.description.settings), found, first.threads)

    def pool(self, within: Any = None) -> Self:  # type: ignore[override]
        """As `Fit.pool`, for better forecasts of short series.

        Pooling does not remove the bias that all the series share. So the pooled coefficients have
        no errors, and forecasts and predictions keep the intervals of each series' own fit. One
        that had too few rows is forecast with no interval.

        Parameters
        ----------
        within : optional
            The families, as for `Fit.pool`.

        Returns
        -------
        SeriesFit

        Examples
        --------
        >>> y = np.random.default_rng(0).normal(size=(200, 16))
        >>> fit = mf.autoregression(y, lags=3)
        >>> bool(fit.pool().forecast().estimate.std() < fit.forecast().estimate.std())
        True
        """
        statistics = cast(SeriesStatistics, self._statistics)
        return type(self)(*pool_series(statistics, within), statistics.threads)
