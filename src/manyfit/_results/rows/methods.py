"""The methods of a fit that take rows."""

from __future__ import annotations

from typing import Any, Literal

from ..._checks import check_choice, check_level
from ..._inputs.containers.lazy_tables import collected, has_no_order, require_order
from ..._inputs.pairing import has_rows
from ..._spec import NEW_ROW
from ..._types import Design, PerRow, Values
from ..inference.diagnostics import Diagnostics, diagnose
from ..statistics import Statistics
from .frames import beside_rows
from .matching import read_few_rows, read_new_rows
from .prediction import RESIDUAL_KINDS, Prediction, new_row_statistic, predictor_of


def _are_unset(ahead: Any, *others: Any) -> bool:
    return type(ahead) is int and ahead == 0 and all(value is None for value in others)


class RowMethods:
    _statistics: Statistics

    def predict(
        self,
        X: Design,
        *,
        offset: PerRow | None = None,
        by: Values | None = None,
        ahead: int = 0,
        absorb: Any = None,
        **own: Any,
    ) -> Any:
        """The fitted mean at new rows.

        Parameters
        ----------
        X : (m, p) or (*batch, m, p) array, frame or xarray object
            With groups, each row gets its own group's model. With windows, `X` is the fitted
            rows, and each gets its own window's.
        offset : array or column name, optional
            The rows' offsets. By default the column that the fit named, if any.
        by : keys, optional
            The rows' groups. By default the columns that the fit named.
        ahead : int
            With windows, use the last one that ended this many of its series' times before the
            row. True is 1.
        absorb : keys, optional
            The rows' levels of the absorbed factors, whose effects are added. By default the
            columns that the fit named. A level that the fit dropped or never saw gives NaN.
        **own
            The estimator's own keywords, such as a mixed model's `effects=False`.

        Returns
        -------
        (*batch, m, *responses) array
            A query that keeps no order of its rows, such as a join, gives its own table with a
            column "prediction" instead.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.predict([3, 3], by=["a", "b"]).round(2)
        array([3.  , 7.33])
        """
        self._statistics.description.require("predict")
        if not own and absorb is None and _are_unset(ahead, offset, by):
            if (rows := read_few_rows(self._statistics, X)) is not None:
                return predictor_of(rows).predict()
        given = {"offset": offset, "by": by, "ahead": ahead, "absorb": absorb, **own}
        if not has_no_order(X):
            rows = read_new_rows(self._statistics, X, in_any_order=False, **given)
            return rows.label(predictor_of(rows).predict())
        if any(map(has_rows, given.values())):
            require_order(X, "X")
        table = collected(X)
        rows = read_new_rows(self._statistics, table, in_any_order=True, **given)
        return beside_rows(self, table, predictor_of(rows).predict())

    def predict_interval(
        self,
        X: Design,
        kind: Literal["prediction", "confidence"] | None = None,
        level: float = 0.95,
        *,
        weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
        ahead: int = 0,
    ) -> Prediction:
        """`predict`, with bounds for a new observation or for the mean.

        Parameters
        ----------
        X, offset, by, ahead
            As for `predict`.
        kind : {"prediction", "confidence"}, optional
            Bound a new observation, or the mean. The default is "prediction" if the estimator
            models a row's noise, as least squares does. A GLM's is "confidence"; one of counts or
            of successes also has "prediction".
        level : float
            The chance that the bounds hold it.
        weights : array or column name, optional
            The new observations' precisions, which a weighted fit needs for "prediction".

        Returns
        -------
        Prediction

        Examples
        --------
        >>> band = mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).predict_interval([2, 6])
        >>> band.lower.round(2), band.upper.round(2)
        (array([-0.16,  3.1 ]), array([ 6.46, 11.43]))
        """
        description = self._statistics.description
        if kind not in (None, "prediction", "confidence"):
            raise ValueError(f"kind is {kind!r}; pass 'prediction' or 'confidence'.")
        description.require("predict_interval")
        new = kind == "prediction" or (kind is None and not description.lacks(NEW_ROW))
        if new:
            description.require(new_row_statistic(description))
        level = check_level(level)
        is_plain = _are_unset(ahead, offset, by, weights) and "weights" not in description.used
        rows = read_few_rows(self._statistics, X) if is_plain else None
        rows = rows or read_new_rows(
            self._statistics,
            X,
            weights=weights,
            needs_weights=new or weights is not None,
            offset=offset,
            by=by,
            ahead=ahead,
        )
        return Prediction._at_rows(rows, predictor_of(rows).interval(new, level))

    def residuals(
        self,
        X: Design,
        y: Values | None = None,
        *,
        kind: Literal["response", "pearson", "deviance"] = "response",
        weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
        ahead: int = 0,
        absorb: Any = None,
        **own: Any,
    ) -> Any:
        """The response less its prediction, at the fitted rows or at others.

        Parameters
        ----------
        X, offset, by, ahead, absorb, **own
            As for `predict`.
        y : array or column, optional
            The response, unless the frame `X` holds it.
        kind : {"response", "pearson", "deviance"}
            The plain difference; that over the root of a GLM's variance function; or the signed
            root of the row's deviance. The last two are scaled by √weight.
        weights : array or column name, optional
            For those two. By default the column that the fit named, if any.

        Returns
        -------
        array
            Of the shape of `predict`'s answer.

        Examples
        --------
        >>> x, y = [0, 1, 2], [1, 3, 2]
        >>> mf.ols(x, y).residuals(x, y).round(3)
        array([-0.5,  1. , -0.5])
        """
        self._statistics.description.require("residuals")
        check_choice(kind, "kind", RESIDUAL_KINDS)
        rows = read_new_rows(
            self._statistics,
            X,
            y,
            with_response=True,
            weights=weights,
            needs_weights=kind != "response" or weights is not None,
            offset=offset,
            by=by,
            ahead=ahead,
            absorb=absorb,
            **own,
        )
        return rows.label(predictor_of(rows).residuals(kind))

    def diagnostics(
        self,
        X: Design,
        y: Values | None = None,
        *,
        weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
    ) -> Diagnostics:
        """Leverage, influence and tests of the residuals.

        Parameters
        ----------
        X, y, weights, offset, by
            The rows that were fitted, as for `residuals`.

        Returns
        -------
        Diagnostics

        References
        ----------
        Koenker (1981). A note on studentizing a test for heteroscedasticity. Journal of
        Econometrics 17, 107–112.

        Examples
        --------
        >>> x, y = [0, 1, 2, 3, 4, 9], [1, 3, 2, 5, 4, 1]
        >>> mf.ols(x, y).diagnostics(x, y).cooks_distance.round(2)
        array([0.49, 0.  , 0.03, 0.2 , 0.08, 7.39])
        """
        self._statistics.description.require("diagnostics")
        return diagnose(
            read_new_rows(
                self._statistics,
                X,
                y,
                with_response=True,
                weights=weights,
                needs_weights=True,
                offset=offset,
                by=by,
            )
        )
