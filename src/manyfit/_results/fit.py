"""The one result type."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numba import cloudpickle
from numpy.typing import ArrayLike

from .._checks import check_choice, check_count, check_flag, check_level
from .._engine.pvalues import as_pvalues
from .._engine.tables import Tables
from .._spec import RESAMPLING, SPECS
from .._types import Design, Values
from . import display, selection, tables
from .description import Description
from .empirical_bayes.methods import AcrossFits
from .estimates.estimate import Estimate
from .estimates.functions import derive
from .estimates.methods import AveragingMethods
from .inference import hypotheses
from .inference.anova import Anova, anova
from .inference.hypotheses import Test
from .lookup import NameIndex
from .resampling.methods import Resampling
from .rows.effects import effects_table
from .rows.methods import RowMethods
from .saving import schema, storage
from .series import window_series
from .statistics import Statistics
from .term import Term
from .validation.methods import ScoringMethods

# What each method needs its estimator to define, where that has another name.
_NEEDS = {"top": "pvalue", "shrink": "stderr", "score": "predict"}
_OPTIONAL = {
    *("predict", "predict_interval", "residuals", "diagnostics", "marginal_effects", "means"),
    *("conf_int", "test", "anova", "moderate", *RESAMPLING, *_NEEDS),
}


def _frozen(array: np.ndarray) -> Any:
    array.flags.writeable = False
    return array if array.ndim else array[()]


def _unpickle(tables: Tables, description: Description, coding: bytes) -> Fit:
    return Fit(tables, description.replace(coding=cloudpickle.loads(coding)))


def is_of_some_fit(name: str) -> bool:
    return any(hasattr(spec.returns or Fit, name) for spec in SPECS.values())


class Statistic:
    """A read-only array with the batch's axes first, computed on first use."""

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, fit: Any, owner: type | None = None) -> np.ndarray:
        if fit is None:
            return self  # type: ignore[return-value]
        if not fit._has(self._name):
            raise fit._statistics.description.unavailable(self._name)
        return fit._shaped(self._name)


class Fit(RowMethods, ScoringMethods, AveragingMethods, AcrossFits, Resampling):
    """The results of one regression or of millions. Estimators return it.

    Per-fit statistics have the shape `fit.shape`, and per-term ones a last axis over `fit.terms`.
    An estimator that adds its own returns a subclass, such as `GLMFit`. `dir(fit)` lists only what
    is defined for that fit.

    A fit is immutable and holds none of the caller's arrays, so methods that need rows take them
    again: as arrays, as a frame, or as xarray objects, whichever the estimator took.

    Examples
    --------
    >>> x = np.arange(5.0)
    >>> fit = mf.ols(x, np.column_stack([[1, 3, 2, 5, 4], [9, 7, 8, 4, 2]]))
    >>> fit.shape, fit.terms
    ((2,), ('intercept', 'x1'))
    >>> fit.r2.round(3)
    array([0.64, 0.85])
    >>> fit[1].coef.round(3)
    array([ 9.4, -1.7])
    """

    coef = Statistic("The coefficients.")
    stderr = Statistic("Their standard errors.")
    tstat = Statistic("Each coefficient over its standard error.")
    pvalue = Statistic("Two-sided p-values for coefficients of zero.")
    log_pvalue = Statistic("Their natural logarithms, which do not underflow.")
    df_terms = Statistic("The degrees of freedom of each term's t test; infinite for z.")
    estimable = Statistic("False for a term in a dependence; it has no test and no interval.")
    cov = Statistic("The coefficients' covariance, with two axes over the terms.")
    vif = Statistic("Variance inflation factors; NaN for a constant term.")
    standardized_coef = Statistic("Slopes in standard deviations of y per standard deviation of x.")

    status = Statistic("The bits of `Status`.")
    nobs = Statistic("The rows used.")
    rank = Statistic("The number of terms that are not aliased.")
    df_resid = Statistic("The residual degrees of freedom.")
    rss = Statistic("The weighted residual sum of squares.")
    sigma = Statistic("The residual standard deviation of a row of weight 1.")
    scale = Statistic("The standard deviation that the errors are scaled by: a robust fit's MAD.")
    r2 = Statistic("R², centred if the terms span a constant.")
    r2_adj = Statistic("R² adjusted for the degrees of freedom.")
    fstat = Statistic("The F statistic for all terms but the constant.")
    f_pvalue = Statistic("Its p-value.")
    loglik = Statistic("The maximised log-likelihood.")
    aic = Statistic("Akaike's information criterion.")
    bic = Statistic("The Bayesian information criterion.")
    condition_number = Statistic("The weighted design's largest singular value over its smallest.")

    clusters = Statistic("The number of clusters; of two ways, the smaller.")
    periods = Statistic("The number of periods.")
    absorbed = Statistic("The degrees of freedom that the absorbed effects take.")
    dropped = Statistic("The rows left out because their effects fit them perfectly.")
    r2_within = Statistic("R² of what the absorbed effects leave.")
    df_prior = Statistic("The degrees of freedom that `moderate` added.")
    var_prior = Statistic("The variance that it shrank towards.")
    unpooled = Statistic("How many terms were too far out for `pool`, and are the fit's own.")

    def __new__(cls, tables: Tables, description: Description, threads: int | None = None) -> Self:
        return object.__new__(description.spec.returns or cls)

    def __init__(
        self, tables: Tables, description: Description, threads: int | None = None
    ) -> None:
        derives = description.spec.derives or Statistics
        self.__dict__["_statistics"] = derives(tables, description, threads)

    if not TYPE_CHECKING:  # which should know a misspelt name for one

        def __getattr__(self, name: str) -> Any:
            """Says why a statistic of other fits is missing."""
            if name.startswith("_") or not is_of_some_fit(name):
                raise AttributeError(f"A Fit has no attribute {name!r}.", name=name, obj=self)
            raise self._statistics.description.unavailable(name)

    def _has(self, name: str) -> bool:
        """Whether this attribute of its class is defined for these fits."""
        statistics = self._statistics
        description = statistics.description
        is_statistic = isinstance(getattr(type(self), name, None), Statistic)
        if is_statistic and any(own.name == name for own in description.spec.public_outputs()):
            return any(own.name == name for own in statistics.public_outputs())
        if is_statistic or name in _OPTIONAL:
            return not description.lacks(_NEEDS.get(name, name))
        return name != "effects" or bool(description.effects)

    def _shaped(self, name: str) -> Any:
        flat = getattr(self._statistics, name)
        values = flat.reshape(self.shape + flat.shape[1:])
        if "pvalue" in name:
            values = as_pvalues(values, self.shape)
        self.__dict__[name] = _frozen(values)
        return self.__dict__[name]

    def __dir__(self) -> list[str]:
        return list(filter(self._has, super().__dir__()))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Fit is immutable.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("A Fit is immutable.")

    def __copy__(self) -> Fit:
        """It shares the solver's tables, and none of what has been derived from them."""
        return Fit(self._statistics.tables, self._statistics.description, self._statistics.threads)

    def __reduce__(self) -> tuple:
        # A model or a formula's function may be a lambda, which only cloudpickle can write.
        description = self._statistics.description
        coding = cloudpickle.dumps(description.coding)
        return _unpickle, (self._statistics.tables, description.replace(coding=None), coding)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a per-fit statistic; () for a single fit."""
        return self._statistics.description.shape

    @property
    def terms(self) -> tuple[str, ...]:
        """The coefficients' names."""
        return self._statistics.description.terms

    @property
    def responses(self) -> tuple[str, ...] | None:
        """The names along the axis of responses, or of the one response; None if they have none."""
        return selection.responses(self._statistics.description)

    @property
    def keys(self) -> Any:
        """Each group's key, as records if it has several parts; for windows, each one's input
        row.
        """
        if "keys" not in self.__dict__:
            keys = selection.keys(self._statistics.description)
            self.__dict__["keys"] = None if keys is None else _frozen(keys)
        return self.__dict__["keys"]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single fit has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """Select fits as from an array of shape `fit.shape`."""
        statistics = self._statistics
        fits, description = selection.select(statistics.description, index)
        return type(self)(statistics.tables.take(fits), description, statistics.threads)

    def group(self, key: Any) -> Self:
        """The fits of one group, or of one response by its name.

        Parameters
        ----------
        key
            One of `keys` or of `responses`. It is a tuple if it has several parts, and None if
            null.

        Returns
        -------
        Fit
            Without that axis, unless the group has windows.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.group("b").coef.round(3)
        array([4.333, 1.   ])
        """
        if "_groups" not in self.__dict__:
            self.__dict__["_groups"] = NameIndex(self._statistics.description)
        return self[self.__dict__["_groups"].find(key)]

    def latest(self) -> Self:
        """Each series' last window, as a plain fit that predicts and scores new rows.

        Returns
        -------
        Fit
            With an axis of groups, sorted by key, if the windows had `by`, and otherwise none.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], window=3).latest()
        >>> fit.predict([5]).round(3)
        array([5.667])
        """
        statistics = self._statistics
        series = window_series(statistics.description)
        tables = statistics.tables.take(series.latest)
        return type(self)(tables, series.description, statistics.threads)

    def term(self, term: str | int | None = None) -> Term:
        """The same fits, narrowed to one term.

        Parameters
        ----------
        term : str or int, optional
            Its name or place. By default the first slope, or a scan's interaction.

        Returns
        -------
        Term
            It acts as the fits do, but its per-term statistics have no axis of terms.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.term("x1").coef.round(3)
        array([0.5, 1. ])
        """
        return Term(self, term)

    def conf_int(
        self,
        level: float = 0.95,
        method: Literal["wald", "profile"] | None = None,
        X: Design | None = None,
        y: Values | None = None,
        **rows: Any,
    ) -> np.ndarray:
        """Confidence intervals for the coefficients.

        Parameters
        ----------
        level : float
            The confidence level.
        method : {"wald", "profile"}, optional
            By default, the values that `test` does not reject. "wald" is the estimate ± a t
            quantile times `stderr`. "profile" solves a curve's profile likelihood at this level.
        X, y : optional
            For "profile", the fitted rows again, unless the call was small and in this process.
        **rows
            Any `weights` and `by` that go with those.

        Returns
        -------
        (*shape, terms, 2) array
            The lower and the upper limits.

        Examples
        --------
        >>> mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).conf_int(0.9).round(2)
        array([[-0.6 ,  2.79],
               [ 0.47,  1.59]])
        """
        self._statistics.description.require("conf_int")
        if method is not None:
            check_choice(method, "method", ("wald", "profile"))
        statistics = self._statistics
        if method == "profile":
            bounds = statistics.profile(level, X, y, **rows)
        elif X is not None or y is not None or rows:
            raise ValueError("These intervals take no rows; only method='profile' does.")
        else:
            bounds = statistics.wald_bounds(level) if method else statistics.bounds(level)
        return np.moveaxis(bounds.reshape(2, *self.shape, len(self.terms)), 0, -1)

    def test(
        self,
        R: str | Mapping[str, float] | Values,
        q: ArrayLike = 0,
        *,
        alternative: Literal["two-sided", "greater", "less"] = "two-sided",
    ) -> Test:
        """The test of Rβ = q.

        The statistic is Wald's, under the fit's covariance. Its p-value is calibrated as `pvalue`
        is.

        Parameters
        ----------
        R : array, dict or str
            A vector or a matrix over the terms; a dict of their weights; text such as "x1 = x2"
            or "x1 = 0, x2 = 1"; or the name of a formula's term, for all the coefficients that
            each fit has.
        q : float or array
            The value of each contrast under the hypothesis.
        alternative : {"two-sided", "greater", "less"}
            One contrast may be tested against Rβ > q or Rβ < q.

        Returns
        -------
        Test
            With t for one contrast, and F for several.

        Examples
        --------
        >>> test = mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).test("x1 = 0.5")
        >>> print(f"t = {test.stat:.2f}, p = {test.pvalue:.3f}")
        t = 2.01, p = 0.114
        """
        self._statistics.description.require("test")
        return hypotheses.test(self._statistics, R, q, alternative)

    def derive(
        self, function: Callable, terms: Sequence[str | int] | None = None, *, null: float = 0
    ) -> Estimate:
        """A function of the coefficients, with its error by the delta method.

        The variance of g(β) is taken as ∇gᵀ·cov·∇g, with an exact gradient.

        Parameters
        ----------
        function : callable
            Of arithmetic and NumPy's elementwise functions. Its parameters are named after terms,
            or are all the terms in order. It may return a dict of several quantities.
        terms : list of str or int, optional
            The terms to pass to it instead.
        null : float
            The value that is tested, such as 1 for a ratio.

        Returns
        -------
        Estimate

        Examples
        --------
        Where the line crosses zero:

        >>> root = mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).derive(lambda a, b: -a / b)
        >>> print(f"{root.estimate:.2f} ± {root.stderr:.2f}")
        -1.06 ± 1.01
        """
        return derive(self._statistics, function, terms, null)

    def anova(self, type: Literal[1, 2, 3] = 2) -> Anova:
        """The analysis of variance: an F test of each of the model's terms.

        Parameters
        ----------
        type : {1, 2, 3}
            Test each term after the earlier ones (1), after those that do not contain it (2), or
            after all others (3). Type 3 weighs the levels of the factors that a term interacts
            with equally, however they are coded, and holds the numbers that it interacts with at
            zero.

        Returns
        -------
        Anova

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "x": [0, 1, 2, 3, 4, 6], "g": list("abcabc")}
        >>> found = mf.ols("y ~ x + g", frame).anova()
        >>> found.terms, found.df, found.pvalue.round(3).tolist()
        (('x', 'g'), array([1., 2.]), [0.074, 0.78])
        """
        self._statistics.description.require("anova")
        return anova(self._statistics, check_count(type, "type", 1, 3))

    def effects(self, name: str | None = None) -> Any:
        """The absorbed or random effects, as a table.

        The first absorbed factor carries the constant, and each other is 0 at its first level.

        Parameters
        ----------
        name : str, optional
            Such as "firm" or "firm[t]", for only those, with the keys in their own dtypes.

        Returns
        -------
        frame
            Of `factor`, `level` (as text) and `effect`. Random effects also have a `term`, and a
            `stderr` that is conditional on the parameters.

        Examples
        --------
        >>> frame = {"y": [1, 3, 2, 5, 4, 7], "x": [0, 1, 2, 0, 1, 2], "firm": list("aaabbb")}
        >>> mf.ols("y ~ x | firm", frame).effects().round(3)
          factor level  effect
        0   firm     a   1.250
        1   firm     b   4.583
        """
        return effects_table(self._statistics, name)

    def tidy(self, level: float = 0.95, *, wide: bool = False) -> Any:
        """The coefficients and their inference, as a table with a row for each fit and term.

        Parameters
        ----------
        level : float
            The confidence level of the columns "lower" and "upper".
        wide : bool
            Give a row for each fit, with columns such as "coef_x" and then those of `glance`.

        Returns
        -------
        frame
            In the input's frame library, or in pandas for arrays.

        Examples
        --------
        >>> mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).tidy().round(2)
                term  coef  stderr  tstat  pvalue  lower  upper  estimable
        0  intercept  1.10    0.79   1.38    0.24  -1.11   3.30       True
        1         x1  1.03    0.26   3.92    0.02   0.30   1.76       True
        """
        make = tables.wide if check_flag(wide, "wide") else tables.tidy
        return make(self._statistics, check_level(level))

    def glance(self) -> Any:
        """The per-fit statistics, as a table with a row for each fit.

        Returns
        -------
        frame
            In the input's frame library, or in pandas for arrays.

        Examples
        --------
        >>> fit = mf.ols([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 7], by=list("aaabbb"))
        >>> fit.glance()[["nobs", "r2", "status"]].round(2)
           nobs    r2 status
        0     3  0.25     OK
        1     3  0.43     OK
        """
        return tables.glance(self._statistics)

    def to_xarray(self, level: float = 0.95) -> Any:
        """The per-term and per-fit statistics, with the input's other coordinates.

        Parameters
        ----------
        level : float
            The confidence level of the variables "lower" and "upper".

        Returns
        -------
        xarray.Dataset

        Examples
        --------
        >>> dataset = mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).to_xarray()
        >>> round(float(dataset["coef"].sel(term="x1")), 3)
        1.029
        """
        return tables.to_xarray(self._statistics, check_level(level))

    def save(self, path: str | os.PathLike) -> None:
        """Write one file for `mf.load`, atomically. It holds no pickle and none of the rows.

        Parameters
        ----------
        path : str or Path
            A file that is there already is replaced.

        Examples
        --------
        >>> mf.ols([0, 1, 2], [1, 3, 2]).save("line.mf")
        >>> mf.load("line.mf").coef.round(3)
        array([1.5, 0.5])
        """
        statistics = self._statistics
        storage.write(path, "Fit", schema.of_fit(statistics.tables, statistics.description))

    def summary(self) -> str:
        """The classic table for one fit or a few; quantiles and status counts for many.

        Returns
        -------
        str

        Examples
        --------
        >>> print(mf.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).summary())
        Least squares
        status OK
        <BLANKLINE>
        term          coef   std err        t      P>|t|    [0.025   0.975]
        intercept  1.09524  0.794396   1.3787   0.240068  -1.11036  3.30084
        x1         1.02857  0.262381  3.92015  0.0172455  0.300086  1.75706
        <BLANKLINE>
        nobs            6  sigma    1.09762  f_pvalue  0.0172455
        rank            2  r2      0.793469  loglik     -7.85608
        df_resid        4  r2_adj  0.741837  aic         19.7122
        rss       4.81905  fstat    15.3676  bic         19.2957
        """
        return display.summary(self._statistics)

    def __repr__(self) -> str:
        return display.one_line(self._statistics)

    def _repr_html_(self) -> str:
        return display.as_html(self._statistics)
