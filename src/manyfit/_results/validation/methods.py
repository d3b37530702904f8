"""The methods of a fit that judge it on other rows."""

from __future__ import annotations

from typing import Any

from ..._inputs.containers.lazy_tables import collected, has_no_order, require_order
from ..._inputs.pairing import has_rows
from ..._types import Design, PerRow, Values
from ..statistics import Statistics
from .scores import Scores
from .scoring import score


class ScoringMethods:
    _statistics: Statistics

    def score(
        self,
        X: Design,
        y: Values | None = None,
        *,
        weights: PerRow | None = None,
        freq_weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
        ahead: int = 0,
        absorb: Any = None,
        **own: Any,
    ) -> Scores:
        """How well each fit predicts these rows, which it need not have seen.

        Parameters
        ----------
        X, offset, by, absorb, **own
            As for `predict`. A model of limits, selection or hazards takes those too.
        y : array or column, optional
            The response, unless the frame `X` holds it.
        weights, freq_weights : array or column name, optional
            By default the columns that the fit named. Pass 1 to count all rows alike.
        ahead : int
            With windows, the scores are for each series. Each row is predicted by the last window
            that ended this many of its series' times before, so 0 scores rows that were fitted.

        Returns
        -------
        Scores

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.score([3, 4, 3], [3, 4, 8], by=["a", "a", "b"]).mae.round(2)
        array([0.25, 0.67])
        """
        self._statistics.description.require("predict")
        given = {"weights": weights, "offset": offset, "by": by, "absorb": absorb, **own}
        in_any_order = has_no_order(X)
        if in_any_order:
            if any(map(has_rows, [y, freq_weights, *given.values()])):
                require_order(X, "X")
            X = collected(X)
        given |= {"ahead": ahead, "in_any_order": in_any_order}
        return score(self._statistics, X, y, freq_weights, **given)
