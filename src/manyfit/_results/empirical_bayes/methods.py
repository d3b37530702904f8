"""The methods of `Fit` that look across its fits."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import ArrayLike

from ..._checks import check_flag
from ..._types import Design, PerRow, Values
from ..description import TESTS, hits_among
from ..inference.ranking import top
from ..selection import term_number
from ..statistics import Statistics
from .coefficients.joint import check_not_pooled, pool
from .moderation import Moderation
from .pooling import Pooled, shrink


class AcrossFits:
    _statistics: Statistics

    @property
    def n_tests(self) -> int:
        """The number of fits or, if only those with small p-values were kept, of all that ran."""
        return self._statistics.description.memory.get(TESTS, len(self._statistics.tables))

    def top(self, n: int = 10, term: str | int | None = None) -> Any:
        """A table of the fits with the least p-values for a term.

        Parameters
        ----------
        n : int
            The most rows.
        term : str or int, optional
            By default the first slope, or a scan's interaction.

        Returns
        -------
        frame
            With the columns of `tidy`, and `fdr`: Benjamini and Hochberg's adjusted p-value, over
            all the fits that have a p-value.

        Examples
        --------
        >>> x, y = np.arange(10), np.random.default_rng(0).normal(size=(10, 100))
        >>> y[:, 42] += x
        >>> mf.ols(x, y).top(2)[["response", "coef", "fdr"]].round(2)
           response  coef   fdr
        0        42  0.88  0.00
        1        10  0.13  0.38
        """
        self._statistics.description.require("pvalue")
        return top(self._statistics, n, term_number(self._statistics.description, term))

    def moderate(self, trend: bool | ArrayLike = False, robust: bool = False) -> Self:
        """The same fits with limma's moderated errors: each variance is shrunk towards the others'.

        A variance s² on d degrees of freedom becomes (d·s² + d₀·s₀²) / (d + d₀), where d₀ and s₀²
        are estimated from all the fits. Where those estimates are too uncertain for a p-value of
        1e-6, tests and intervals use a smaller d₀, unless the fits have `tests="textbook"`.

        A negative binomial's squared coefficients of variation are shrunk, always towards a trend.
        A GLM's terms get the quasi-likelihood F test, also where they are infinite.

        Parameters
        ----------
        trend : bool, or a number for each fit
            Let the prior variance follow the mean response, or these numbers.
        robust : bool
            Keep outlying variances from weakening the prior, and shrink them less.

        Returns
        -------
        Fit
            With d₀ as `df_prior` and s₀² as `var_prior`. `df_terms` are those of the tests.

        References
        ----------
        Smyth (2004). Statistical Applications in Genetics and Molecular Biology 3(1), article 3.

        Phipson, Lee, Majewski, Alexander and Smyth (2016). Robust hyperparameter estimation
        protects against hypervariable genes and improves power to detect differential expression.

        Lund, Nettleton, McCarthy and Smyth (2012). Statistical Applications in Genetics and
        Molecular Biology 11(5), article 8.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> y = rng.normal(size=(6, 500)) / np.sqrt(rng.chisquare(8, 500) / 8)
        >>> fit = mf.ols([0, 0, 0, 1, 1, 1], y).moderate()
        >>> print(f"{fit.df_prior[0]:.1f} {fit.var_prior[0]:.2f}")
        8.6 0.99
        """
        statistics = self._statistics
        statistics.description.require("moderate")
        robust = check_flag(robust, "robust")
        moderation = (statistics.description.spec.moderation or Moderation)(statistics)
        return type(self)(*moderation.apply(trend, robust), statistics.threads)  # type: ignore[call-arg]

    def shrink(self, term: str | int | None = None) -> Pooled:
        """Pool one coefficient across the fits, taking its true values to be normal.

        Their `mean` and their standard deviation `tau` are estimated by REML. Errors that come
        from few rows are moderated first, and a fit too far out to belong keeps its own estimate.
        It is `pool` with one term in view, so it borrows nothing from the others.

        A fit whose tests follow a profile, as a GLM's or a curve's do, counts by that likelihood.
        So one with no event, or with an infinite term, has its say and gets a finite estimate.
        Under a sandwich only a GLM of an intercept alone does; use `pool` if events are few.

        Parameters
        ----------
        term : str or int, optional
            By default the first slope, or a scan's interaction.

        Returns
        -------
        Pooled
            Each fit's `estimate` lies between its own and the mean. A fit that cannot estimate
            the term gets the mean.

        References
        ----------
        Fay and Herriot (1979). Estimates of income for small places: an application of James-Stein
        procedures to census data. Journal of the American Statistical Association 74, 269–277.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> x, slopes = np.arange(8), rng.normal(2, 0.3, 200)
        >>> pooled = mf.ols(x, np.outer(x, slopes) + rng.normal(size=(8, 200))).shrink()
        >>> print(f"{pooled.mean:.2f} {pooled.tau:.2f}")
        2.01 0.30
        """
        self._statistics.description.require("stderr")
        check_not_pooled(self._statistics.description)
        if hits_among(self) is not None:
            raise ValueError(
                "These fits were kept for their small p-values, so they do not show how the true "
                "values are spread. Shrink all the fits, made without max_pvalue."
            )
        return shrink(self._statistics, term_number(self._statistics.description, term))

    def pool(
        self,
        within: Any = None,
        *,
        X: Design | None = None,
        y: Values | None = None,
        weights: PerRow | None = None,
        offset: PerRow | None = None,
        by: Values | None = None,
    ) -> Self:
        """The same fits, with their coefficients drawn together: empirical Bayes over all terms.

        The true coefficients are taken to be normal about their family's mean, with a covariance
        that is estimated by REML. Each fit moves towards that mean as far as its own rows leave
        room. Errors that come from few rows are moderated first.

        A fit that has aliased terms or no spare row gives what it knows, and takes the rest from
        its family. One with too few rows gets its family's coefficients; fit with `min_obs=1` to
        have its rows count too. A fit that is too far out in a term, as a slow seller is in its
        level, keeps its own estimate of that and moves no other's. Its other terms are pooled.

        Parameters
        ----------
        within : optional
            The families, if there are several: the name of a part of the fits' key, or a list of
            them; a mapping from each key to its family, or a Series indexed by the keys; a frame of
            the keys' columns and the families'; or an array with a family for each of `keys`. The
            families' means are pooled too, so a family of one or two leans on all the others.
            They share one covariance, from which those of ten fits or more may depart.
        X, y, weights, offset, by : optional
            For a GLM or a curve: the rows that were fitted, as for `residuals`. Any `freq_weights`
            go into `weights`. A GLM of an intercept alone needs no rows, unless it has an offset
            and is no Poisson model with its own errors. Nor do logits and log links with so many
            events that their bias is a small part of the pooled errors.

        Returns
        -------
        Fit
            It predicts, with intervals, and saves. `stderr` and `conf_int` allow for the estimated
            means and covariance. Tests, and measures of fit such as `r2` and `aic`, are undefined.
            `unpooled`, which `glance` shows, counts the terms that each fit kept as its own.
            A fit with invalid data keeps its status and is NaN, as does one that is infinite or did
            not converge, unless its rows were given. One with a regressor ten million times the
            others', as from a fill value, is `INVALID_DATA`.

        Notes
        -----
        With groups, each response is pooled on its own; so is each quantile. A transform that is
        learned in each group keeps its centre, so the intercept of "y ~ center(x)" is pooled as
        the level at the group's own mean x. The slopes of `scale` and `poly` are pooled in the
        units of x. Splines need the same knots in all groups. A curve's `bounds` are not kept.

        A GLM or a curve counts by the likelihood of its rows near the pooled coefficients, as in a
        mixed model. So separation does no harm, and `firth=True` changes nothing. A curve with a
        robust loss or with `groups`, and a `gee` or a `gam` that is not linear, are refused.

        References
        ----------
        Fay and Herriot (1979). Estimates of income for small places: an application of James-Stein
        procedures to census data. Journal of the American Statistical Association 74, 269–277.

        Datta and Lahiri (2000). A unified measure of uncertainty of estimated best linear unbiased
        predictors in small area estimation problems. Statistica Sinica 10, 613–627.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> shop, x = np.arange(1000) // 5, rng.normal(size=1000)
        >>> slopes = rng.normal(2, 0.3, 200)
        >>> fit = mf.ols(x, slopes[shop] * x + rng.normal(size=1000), by=shop)
        >>> for own in fit, fit.pool():
        ...     print(f"{np.std(own.coef[:, 1] - slopes):.2f}")
        1.04
        0.26
        """
        statistics = self._statistics
        given = {"X": X, "y": y, "weights": weights, "offset": offset, "by": by}
        rows = {name: value for name, value in given.items() if value is not None}
        return type(self)(*pool(statistics, within, rows), statistics.threads)  # type: ignore[call-arg]
