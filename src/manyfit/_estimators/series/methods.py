"""The methods of an autoregression that take its series again, spelt as the estimator took them."""

from typing import Any, Literal

import numpy as np

from ..._checks import check_choice, check_level
from ..._inputs.containers.lazy_tables import as_lazy_table, collected, has_no_order, require_order
from ..._inputs.pairing import has_rows
from ..._results.rows.frames import beside_rows
from ..._results.rows.matching import read_new_rows
from ..._results.rows.prediction import RESIDUAL_KINDS, Prediction
from ..._results.statistics import Statistics
from ..._results.validation.scores import Scores
from ..._results.validation.scoring import score
from ..._types import PerRow, Values
from .diagnostics import SeriesDiagnostics, diagnose
from .given_rows import as_arguments, refuse_windows
from .prediction import LagPredictor
from .statistics import with_series_axis


class OneStepMethods:
    _statistics: Statistics

    def _predictor(self, y: Any, X: Any, **given: Any) -> LagPredictor:
        arguments = as_arguments(self._statistics.description, y, X)
        rows = read_new_rows(self._statistics, with_response=True, **arguments, **given)
        return LagPredictor(rows)

    def _in_memory(self, y: Any, *others: Any) -> Any:
        """A query that keeps no order of its rows is run once, if they need none."""
        if not has_no_order(y):
            return y
        description = self._statistics.description
        if any(map(has_rows, others)) or description.varying("row"):
            require_order(y, "y")
        if "on" not in description.used and not as_lazy_table(y).ends_sorted():  # type: ignore[union-attr]
            raise ValueError(
                "The fit's rows had no times, and this query keeps no order. End it with a sort."
            )
        return collected(y)

    def predict(
        self,
        y: Values,
        X: Values | None = None,
        *,
        by: Values | None = None,
        on: PerRow | None = None,
        ahead: int = 0,
    ) -> Any:
        """Each row's prediction from the values before it, one step ahead.

        Parameters
        ----------
        y, X : arrays, columns or xarray objects; or one frame
            The series and its regressors, as for the estimator. They may run on after the fitted
            rows. If the fit has a trend and had no times, they must start where those did.
        by, on : keys and times, optional
            By default the columns or the index that the fit used.
        ahead : int
            With windows, the rows are those that were fitted, and each takes the coefficients of
            the last window that ended this many of its series' times before. Its lags are still
            the values that were observed.

        Returns
        -------
        array
            Of the shape of the series, in the order given. A row that lacks a lag is NaN. A query
            that keeps no order of its rows gives its own table with a column "prediction" instead.

        Examples
        --------
        >>> y = [4, 6, 7, 6, 8, 9, 7, 6, 7, 8]
        >>> mf.autoregression(y, lags=1).predict(y[:3]).round(2)
        array([ nan, 6.39, 6.93])
        """
        table = self._in_memory(y, X, by, on)
        predictor = self._predictor(table, X, by=by, on=on, ahead=ahead)
        found = predictor.predict()
        return predictor.rows.label(found) if table is y else beside_rows(self, table, found)

    def predict_interval(
        self,
        y: Values,
        X: Values | None = None,
        kind: Literal["prediction", "confidence"] | None = None,
        level: float = 0.95,
        *,
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
        ahead: int = 0,
    ) -> Prediction:
        """`predict`, with bounds for each row's value or for its mean, given the values before it.

        A value's bounds are those that `forecast` would give it one step ahead. They allow for the
        bias of the coefficients, so the prediction is not their midpoint.

        Parameters
        ----------
        y, X, by, on, ahead
            As for `predict`.
        kind : {"prediction", "confidence"}, optional
            Bound the value, which is the default, or its mean.
        level : float
            The chance that the bounds hold it.
        weights : array or column name, optional
            The rows' precisions, for "prediction". By default the column that the fit named.

        Returns
        -------
        Prediction

        Examples
        --------
        >>> y = [4, 6, 7, 6, 8, 9, 7, 6, 7, 8]
        >>> mf.autoregression(y, lags=1).predict_interval([8, 7]).upper.round(2)
        array([  nan, 10.93])
        """
        if isinstance(X, str) and kind is None:  # after a frame, as for other fits
            X, kind = None, X  # type: ignore[assignment]
        if kind is not None:
            check_choice(kind, "kind", ("prediction", "confidence"))
        level = check_level(level)
        description = self._statistics.description
        description.require("predict_interval")
        new = kind != "confidence"
        given = {"weights": weights, "needs_weights": new or weights is not None, "ahead": ahead}
        predictor = self._predictor(y, X, by=by, on=on, **given)
        found = Prediction._at_rows(predictor.rows, predictor.interval(new, level))
        if (series := predictor.layout.series) > 1:
            _, fits, *others = found._places
            of_series = series * fits[..., None] + np.arange(series)  # negative for no fit
            found._places = with_series_axis(description), of_series, *others
        return found

    def residuals(
        self,
        y: Values,
        X: Values | None = None,
        *,
        kind: Literal["response", "pearson", "deviance"] = "response",
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
        ahead: int = 0,
    ) -> Any:
        """The series less its prediction one step ahead.

        Parameters
        ----------
        y, X, by, on, ahead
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
        given = {"weights": weights, "needs_weights": needs_weights, "ahead": ahead}
        predictor = self._predictor(y, X, by=by, on=on, **given)
        return predictor.rows.label(predictor.residuals(kind))

    def score(
        self,
        y: Values,
        X: Values | None = None,
        *,
        weights: PerRow | None = None,
        by: Values | None = None,
        on: PerRow | None = None,
        ahead: int = 0,
    ) -> Scores:
        """How well each fit predicts these rows, one step ahead.

        For longer forecasts, use `mf.cross_validate` with `folds=mf.Forward(...)`.

        Parameters
        ----------
        y, X, by, on, ahead
            As for `predict`. The first rows only serve as lags. Windows are scored by series.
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
        y = self._in_memory(y, X, weights, by, on)
        arguments = as_arguments(self._statistics.description, y, X)
        given = {"weights": weights, "by": by, "on": on, "ahead": ahead}
        return score(self._statistics, copies=None, **arguments, **given)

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
        refuse_windows(self._statistics.description)
        return diagnose(self._predictor(y, X, weights=weights, needs_weights=True, by=by, on=on))
