"""The methods of a fit that average its predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..._types import Design, PerRow
from ..statistics import Statistics
from .estimate import Estimate
from .margins import marginal_effects
from .means import AdjustedMeans, means


class AveragingMethods:
    _statistics: Statistics

    def marginal_effects(
        self,
        X: Design,
        variables: Sequence[str] | str | None = None,
        *,
        within: Sequence[str] | str | None = None,
        at: Mapping[str, Any] | None = None,
        weights: PerRow | float | None = None,
        **own: Any,
    ) -> Estimate:
        """How the prediction changes with each variable, on average over these rows.

        A number has its exact slope (for dates, by the day), through any transforms and
        interactions. A factor has each level less the first, and a number that is only 0 and 1 has
        the difference between those.

        Parameters
        ----------
        X
            As for `predict`.
        variables : names, optional
            By default all that the prediction depends on.
        within : column names, optional
            Average apart in each of their levels, as terms such as "x | region=north".
        at : dict, optional
            Set each of these variables in all the rows, to a value or to each of a list.
        weights : array, column name or number, optional
            What each row counts for. By default the fit's own `weights` and `freq_weights`, if
            the frame has them; 1 counts all alike.
        **own
            The keywords of `predict`.

        Returns
        -------
        Estimate
            With a term for each number or level, and errors by the delta method.

        Examples
        --------
        >>> frame = {"x": [0, 1, 2, 3, 4, 5], "y": [0, 2, 3, 10, 15, 26]}
        >>> found = mf.ols("y ~ x + I(x**2)", frame).marginal_effects(frame, at={"x": [1, 4]})
        >>> found.terms, found.estimate.round(2)
        (('x | x=1', 'x | x=4'), array([1.76, 8.3 ]))
        """
        self._statistics.description.require("predict")
        self._statistics.description.require("marginal_effects")
        return marginal_effects(self._statistics, X, variables, weights, within, at, **own)

    def means(
        self,
        X: Design,
        variable: str | None = None,
        *,
        within: Sequence[str] | str | None = None,
        at: Mapping[str, Any] | None = None,
        balanced: bool = False,
        scale: Literal["response", "link"] = "response",
        weights: PerRow | float | None = None,
        **own: Any,
    ) -> AdjustedMeans:
        """The mean prediction, with a variable set to each of its levels in all these rows.

        Parameters
        ----------
        X, within, at, weights
            As for `marginal_effects`.
        variable : name, optional
            A factor, or a number with a few values. `at` may list its values. Without one there is
            just the mean in each cell.
        balanced : bool
            Weigh the other factors' levels equally, and hold numbers at their means, as emmeans
            does if X is the fitted rows: drop those with no response. That average is taken on the
            link's scale.
        scale : {"response", "link"}
            Report the means as `predict` does, or as linear predictors such as log odds.
        **own
            The keywords of `predict`. A mixed model has `effects=False` by default.

        Returns
        -------
        AdjustedMeans
            An `Estimate`, with `pairs()`. Its terms run through the levels fastest, then the cells
            of `within`, then those of `at`.

        References
        ----------
        Graubard and Korn (1999). Predictive margins with survey data. Biometrics 55, 652–659.

        Lenth (2016). Least-squares means: the R package lsmeans. Journal of Statistical Software
        69(1), 1–33.

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "x": [0, 1, 1, 2, 4, 4], "arm": list("ababab")}
        >>> found = mf.ols("y ~ arm + x", frame).means(frame, "arm")
        >>> found.terms, found.estimate.round(2)
        (('arm[a]', 'arm[b]'), array([2.64, 4.69]))
        """
        self._statistics.description.require("predict")
        self._statistics.description.require("means")
        return means(self._statistics, X, variable, within, at, balanced, scale, weights, **own)
