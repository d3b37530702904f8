"""Vector autoregression: yₜ = trend + Σ Aⱼ·yₜ₋ⱼ + B·xₜ + εₜ, for errors of any covariance."""

import math
from collections.abc import Sequence
from typing import Literal, Unpack, cast

import numpy as np

from ..._inputs.options import Keywords
from ..._results.fit import Fit, Statistic
from ..._results.statistics import derived
from ..._spec import NEW_ROW, WALD, Output, Spec
from ..._types import PerRow, Values
from .calls import series_estimator
from .fitting import OUTPUTS, fit_autoregressions
from .forecasts import SeriesFit
from .granger import Granger, granger
from .prediction import LagPredictor
from .reading import NOT_FOR_SERIES, read_series
from .statistics import SeriesStatistics
from .terms import Layout, read_lags, read_trend


class _JointStatistics(SeriesStatistics):
    @derived
    def _root(self) -> np.ndarray:
        return self.error_root.reshape(len(self.tables), self.layout.series, self.layout.series)

    @derived
    def error_cov(self) -> np.ndarray:
        return self._root.mT @ self._root

    @derived
    def loglik(self) -> np.ndarray:
        """Of normal errors: −n/2·(k·log 2π + log det Σ + k), at the most likely Σ."""
        series = self.layout.series
        log_root = np.log(np.diagonal(self._root, 0, 1, 2)).sum(axis=1)
        constant = series * (np.log(2 * math.pi * self.df_resid / self.count) + 1)
        return 0.5 * series * self.tables.log_weights - self.count * (log_root + 0.5 * constant)


class VARFit(SeriesFit, Fit):  # type: ignore[misc]
    """What `mf.var` returns."""

    error_cov = Statistic("The errors' covariance on `df_resid`, with two axes over the series.")

    def granger(
        self, cause: str | Sequence[str] | None = None, effect: str | Sequence[str] | None = None
    ) -> Granger:
        """Test whether one series' past helps to predict another, given the past of the rest.

        The p-value allows for the bias of least squares, by which the textbook's test finds causes
        among unrelated series that are persistent.

        Parameters
        ----------
        cause : str or list of str, optional
            Several are tested together. By default each series is tested alone.
        effect : str or list of str, optional
            Each has a test of its own. By default all that are not the cause.

        Returns
        -------
        Granger
            With `stat` and `pvalue`, whose last axis is over `terms`; and `tidy()`.

        Examples
        --------
        >>> Y = np.random.default_rng(0).normal(size=(60, 2))
        >>> Y[1:, 1] += Y[:-1, 0]
        >>> found = mf.var(Y, 1).granger()
        >>> found.terms, found.pvalue < 0.001
        (('y1 -> y2', 'y2 -> y1'), array([ True, False]))
        """
        self._statistics.description.require("test")
        return granger(cast(SeriesStatistics, self._statistics), cause, effect)


SPEC = Spec(
    "var",
    "Vector autoregression",
    (WALD - {"scale"}) | {"predict", "residuals", NEW_ROW, "loglik", "aic", "bic"},
    (*OUTPUTS, Output("error_cov", per="any", public=True)),
    {"on": "order"},
    without=NOT_FOR_SERIES,
    joint=True,
    returns=VARFit,
    derives=_JointStatistics,
    predictor=LagPredictor,
)


@series_estimator(SPEC)
def var(
    Y: Values | str | Sequence[str],
    lags: int | Sequence[int] = 1,
    X: Values | None = None,
    trend: Literal["n", "c", "ct"] = "c",
    *,
    select: Literal["aic", "bic"] | None = None,
    on: PerRow | None = None,
    **options: Unpack[Keywords],
) -> VARFit:
    """Regress each of several series on the past of them all.

    Parameters
    ----------
    Y : (*batch, n, k) array, frame or xarray object
        The k series of one fit: a frame's columns, or a cube's last dimension beside `dim`. Or else
        start with names or a formula, and then the frame: ``var(["output", "prices"], frame, 2)``.
    lags, X, trend, select, on, **options
        As for `autoregression`. A row is used if it and its lags have all the series.

    Returns
    -------
    VARFit
        Of shape (*batch), with `error_cov`, `lags`, `forecast` and `granger`. The terms run through
        the equations in turn: "output:lag1[prices]" is the coefficient of last period's prices in
        the equation of output. `df_resid` is that of one equation.

    References
    ----------
    Lütkepohl (2005). New Introduction to Multiple Time Series Analysis. Springer.

    Examples
    --------
    >>> fit = mf.var(np.random.default_rng(0).normal(size=(60, 2)), lags=1)
    >>> fit.terms[:3]
    ('y1:intercept', 'y1:lag1[y1]', 'y1:lag1[y2]')
    >>> fit.error_cov.shape, fit.forecast(4).estimate.shape
    ((2, 2), (2, 4))
    """
    listed = read_lags(lags)
    trend_name = read_trend(trend)
    given = read_series(SPEC, Y, X, on, options)
    sample = given.sample
    if not sample.response_axes or sample.data.axes[-1] < 2:
        raise ValueError(
            "mf.var needs two series or more, as (*batch, n, k) or 'a + b ~ 1'. For one, use "
            "mf.autoregression."
        )
    faults = given.faults[:: sample.data.axes[-1]]
    sample, outcomes = sample.with_joint_responses()
    layout = Layout(trend_name, listed, len(outcomes), len(sample.source.names))
    joint = given._replace(sample=sample, faults=faults)
    return fit_autoregressions(joint, layout, select, outcomes)
