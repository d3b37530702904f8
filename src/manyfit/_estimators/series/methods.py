"""The methods of an autoregression that take its series again, spelt as the estimator took them."""

from typing import Any, Literal

from ..._checks import check_choice
from ..._results.rows.matching import read_new_rows
from ..._results.rows.prediction import RESIDUAL_KINDS
from ..._results.statistics import Statistics
from ..._results.validation.scores import Scores
from ..._results.validation.scoring import score
from ..._types import PerRow, Values
from .diagnostics import SeriesDiagnostics, diagnose
from .given_rows import as_arguments
from .prediction import LagPredictor


class OneStepMethods:
    _statistics: Statistics

    def _predictor(self, y: Any, X: Any, **given: Any) -> LagPredictor:
        arguments = as_arguments(self._statistics.description, y, X)
        rows = read_new_rows(self._statistics, with_response=True, **arguments, **given)
        return LagPredictor(rows)

    def predict(
        self,
        y: Values,
        X: Values | None = None,
        *,
        by: Values | None = None,
        on: PerRow | None = None,
    ) -> Any:
        """Each row's prediction from the values before it, one step ahead.

        Parameters
        ----------
        y, X : arrays, columns or xarray objects; or one frame
            The series and its regressors, as for the estimator. They may run on after the fitted
            rows. If the fit has a trend and had no times, they must start where those did.
        by, on : keys and times, optional
            By default the columns or the index that the fit used.

        Returns
        -------
        array
            Of the shape of the series, in the order given. A row that lacks a lag is NaN.

        Examples
        --------
        >>> y = [4, 6, 7, 6, 8, 9, 7, 6, 7, 8]
        >>> mf.autoregression(y, lags=1).predict(y[:3]).round(2)
        array([ nan, 6.39, 6.93])
        """
        predictor = self._predictor(y, X, by=by, on=on)
        return predictor.rows.label(predictor.predict())

    def residuals(
        self,
        y: Values,
        X: Values | None = None,
        *,
        kind: Literal["response", "pearson", "deviance"] = "response",
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
    ) -> Any:
        """The series less its prediction one step ahead.

        Parameters
        ----------
        y, X, by, on
            As for `predict`.
        kind, weights
            As for `Fit.residuals`: "pearson" and "deviance" are scaled by √weight.

        Returns
        -------
        array
            Of the shape of `predict`'s answer.

        Examples
        --------
        >>> y = [4, 6, 7, 6, 8, 9, 7, 6, 7, 8]
        >>> mf.autoregression(y, lags=1).residuals(y[:3]).round(2)
        array([  nan, -0.39,  0.07])
        """
        check_choice(kind, "kind", RESIDUAL_KINDS)
        needs_weights = kind != "response" or weights is not None
        given = {"weights": weights, "needs_weights": needs_weights, "by": by, "on": on}
        predictor = self._predictor(y, X, **given)
        return predictor.rows.label(predictor.residuals(kind))

    def score(
        self,
        y: Values,
        X: Values | None = None,
        *,
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
    ) -> Scores:
        """How well each fit predicts these rows, one step ahead.

        For longer forecasts, use `mf.cross_validate` with `folds=mf.Forward(...)`.

        Parameters
        ----------
        y, X, by, on
            As for `predict`. The first rows only serve as lags.
        weights : array or column name, optional
            By default the column that the fit named.

        Returns
        -------
        Scores
            Those of `mf.var` are averages over its series.

        Examples
        --------
        >>> scores = mf.autoregression([4, 6, 7, 6, 8, 9, 7, 6, 7, 8], lags=1).score([8, 7, 9])
        >>> print(f"{scores.nobs} rows, mae {scores.mae:.2f}")
        2 rows, mae 1.14
        """
        arguments = as_arguments(self._statistics.description, y, X)
        return score(self._statistics, copies=None, weights=weights, by=by, on=on, **arguments)

    def diagnostics(
        self,
        y: Values,
        X: Values | None = None,
        *,
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
    ) -> SeriesDiagnostics:
        """Tests of the residuals, such as `ljung_box`, and each row's influence. Not for `mf.var`.

        Parameters
        ----------
        y, X, weights, by, on
            The series that were fitted, as for `residuals`.

        Returns
        -------
        Diagnostics
            As from `Fit.diagnostics`, with each series' rows in the order of their times.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal(size=60).cumsum()
        >>> bool(mf.autoregression(y, lags=1).diagnostics(y).ljung_box(5).pvalue > 0.05)
        True
        """
        self._statistics.description.require("diagnostics")
        return diagnose(self._predictor(y, X, weights=weights, needs_weights=True, by=by, on=on))
