"""Autoregression: yₜ = trend + Σ φⱼ·yₜ₋ⱼ + xₜᵀβ + εₜ, by least squares given the first values."""

from collections.abc import Sequence
from typing import Literal, Unpack

from ..._inputs.options import Keywords
from ..._spec import NEW_ROW, SQUARES, WALD, Spec
from ..._types import PerRow, Values
from .calls import series_estimator
from .fitting import OUTPUTS, fit_autoregressions
from .forecasts import SeriesFit
from .prediction import LagPredictor
from .reading import NOT_FOR_SERIES, read_series
from .statistics import SeriesStatistics
from .terms import Layout, read_lags, read_trend

_OF_ROWS = {"predict", "residuals", "diagnostics", NEW_ROW}
SPEC = Spec(
    "autoregression",
    "Autoregression",
    WALD | SQUARES | _OF_ROWS | {"loglik", "aic", "bic"},
    OUTPUTS,
    {"on": "order"},
    without=NOT_FOR_SERIES,
    returns=SeriesFit,
    derives=SeriesStatistics,
    predictor=LagPredictor,
)


@series_estimator(SPEC)
def autoregression(
    y: Values | str,
    lags: int | Sequence[int] = 2,
    X: Values | None = None,
    trend: Literal["n", "c", "ct"] = "c",
    *,
    select: Literal["aic", "bic"] | None = None,
    on: PerRow | None = None,
    **options: Unpack[Keywords],
) -> SeriesFit:
    """Regress each series on its own past, in order to forecast it.

    A row is used if it and all its lags are there, so one gap costs several rows.

    Parameters
    ----------
    y : (*batch, n) array, column, frame or xarray object
        A frame's columns are its series. Or else start with a column's name, an expression such as
        "log(sales)" or a formula, and then the frame:
        ``autoregression("sales ~ price", frame, lags=4, by="sku", on="week")``.
    lags : int or list of int
        Their number, or the lags themselves, such as [1, 2, 12].
    X : (n,), (n, p), (*batch, n) or (*batch, n, p) array, or names of columns, optional
        Further regressors, which the series' own shocks must not move.
    trend : {"c", "ct", "n"}
        A constant; also a linear trend, which is 1 at each series' first value; or neither.
    select : {"aic", "bic"}, optional
        Each series keeps as many of the first lags as this criterion prefers on the rows that they
        all can use, and is then fitted to all its own. The other lags are 0 and have no errors. A
        model that would have more terms than spare rows is not tried, and a series of fewer than 50
        rows keeps its first lag.
    on : array or column name, optional
        Each row's time, in any order. A series' period is the longest that divides the distances
        between its times, such as a week, a working day or a month, and a period with no row is
        a gap. By default it is a cube's coordinate, a pandas index of dates, or a frame's one
        column of dates. Otherwise each row is one period, and rows out of order are refused.
    **options
        As for `ols`, without `intercept`, `freq_weights` and `cov`. A window's lags stay inside it.
        `min_obs` counts the rows that have all their lags.

    Returns
    -------
    SeriesFit
        With `lags` and `forecast`; `predict`, `predict_interval`, `residuals`, `score` and
        `diagnostics` take the series again. The terms are "intercept", "trend", "lag1", "lag2",
        ..., and then X's. Their tests and intervals allow for the bias of least squares in a
        persistent series. Tied times, or times that lie on no grid, make a group `INVALID_DATA`.

    References
    ----------
    Shaman and Stine (1988). The bias of autoregressive coefficient estimators. Journal of the
    American Statistical Association 83, 842–848.

    Examples
    --------
    >>> fit = mf.autoregression([4, 6, 7, 6, 8, 9, 7, 6, 7, 8], lags=1)
    >>> fit.terms, fit.coef.round(3)
    (('intercept', 'lag1'), array([5.306, 0.271]))
    """
    listed = read_lags(lags)
    trend_name = read_trend(trend)
    given = read_series(SPEC, y, X, on, options)
    layout = Layout(trend_name, listed, 1, len(given.sample.source.names))
    return fit_autoregressions(given, layout, select)
