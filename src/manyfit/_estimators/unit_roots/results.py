"""The fits that these tests return, which have one p-value each, and their specs."""

from typing import Any

import numpy as np

from ..._checks import check_flag, check_level
from ..._results import tables
from ..._results.fit import Fit, Statistic
from ..._results.inference.multiple import adjust_pvalues
from ..._results.inference.ranking import least_pvalues
from ..._results.statistics import Statistics
from ..._spec import Output, Spec
from ..._types import PerRow, Values
from ..series.clocks import CLOCK_OUTPUTS
from ..series.given_rows import ClockPredictor
from ..series.reading import NOT_FOR_SERIES
from .spreads import spread

_TEST = (
    Output("stat", public=True, headline=True),
    Output("pvalue", public=True, headline=True),
    Output("lags", public=True, whole=True, headline=True),
)


class _OneTestEach:
    """The tables of fits that are one test each, whatever their terms."""

    _statistics: Statistics

    def _columns(self) -> dict[str, np.ndarray]:
        statistics = self._statistics
        names = [output.name for output in statistics.public_outputs()]
        columns = {name: getattr(statistics, name) for name in (*names, "nobs")}
        coefs = zip(statistics.description.terms, statistics.coef.T, strict=True)
        return columns | {f"coef_{term}": column for term, column in coefs}

    def tidy(self, level: float = 0.95, *, wide: bool = False) -> Any:
        """The tests, as a table with a row for each.

        Parameters
        ----------
        level : float
            There are no intervals, so no other level is taken.
        wide : bool
            Add the columns of `glance`.

        Returns
        -------
        frame
            In the input's frame library, or in pandas for arrays.

        Examples
        --------
        >>> mf.unit_root([1, 3, 2, 5, 4, 7, 5, 6], lags=0).tidy().round(2)
           stat  pvalue  lags  nobs
        0  -1.9    0.31     0     7
        """
        if check_level(level) != 0.95:
            raise self._statistics.description.unavailable("conf_int")
        if check_flag(wide, "wide"):
            return tables.glance(self._statistics, self._columns())
        return tables.build(self._statistics.description, self._columns())

    def top(self, n: int = 10, term: str | int | None = None) -> Any:
        """A table of the tests with the least p-values.

        Parameters
        ----------
        n : int
            The most rows.
        term : None
            A test belongs to no term.

        Returns
        -------
        frame
            With the columns of `tidy`, and `fdr`: Benjamini and Hochberg's adjusted p-value, over
            all the fits that have a test.

        Examples
        --------
        >>> y = np.random.default_rng(0).normal(size=(100, 200))
        >>> y[:99] = y[:99].cumsum(axis=1)
        >>> mf.unit_root(y).top(2)[["fit", "stat", "fdr"]].round(2)
           fit   stat   fdr
        0   99 -15.83  0.00
        1   95  -3.66  0.33
        """
        if term is not None:
            raise TypeError("Each fit is one test, which belongs to no term; leave term= out.")
        statistics = self._statistics
        fits = least_pvalues(statistics.pvalue, n)
        columns = self._columns() | {"fdr": adjust_pvalues(statistics.pvalue)}
        chosen = {name: column[fits] for name, column in columns.items()}
        return tables.build(statistics.description, chosen, fits=fits)


class UnitRootFit(_OneTestEach, Fit):
    """What `mf.unit_root` returns. Each fit is one test, so `pvalue` has no axis of terms."""

    stat = Statistic("The test's statistic.")
    pvalue = Statistic("Its p-value.")
    lags = Statistic("The number of lags that it used; 0 where there is no test.")


class CointegrationFit(_OneTestEach, Fit):
    """What `mf.cointegration` returns. Its `coef` are those of the regression of y on x."""

    stat = Statistic("The Dickey–Fuller statistic of the residuals.")
    pvalue = Statistic("Its p-value, which has no axis of terms.")
    lags = Statistic("The number of lags that it used; 0 where there is no test.")
    half_life = Statistic("The periods in which a residual halves, as an AR(1); it may be inf.")

    def spread(
        self,
        x: Values,
        y: Values | None = None,
        *,
        by: Values | None = None,
        on: PerRow | None = None,
    ) -> Any:
        """y less its fitted relation to x, at the fitted rows or at others.

        Parameters
        ----------
        x, y
            As they were passed to `mf.cointegration`. For a formula or all pairs, only the table.
        by : keys, optional
            The rows' groups. By default the columns that the fit named.
        on : array or column name, optional
            The rows' times, which only `trend="ct"` needs, unless the fit can find them again. If
            it had none, the rows must then start where the fitted ones did.

        Returns
        -------
        array
            Of the shape of y. For all pairs, (*shape, n).

        Examples
        --------
        >>> steps = np.random.default_rng(0).normal(size=(3, 200))
        >>> a, b = steps[:2].cumsum(axis=1)
        >>> prices = np.array([a, b, 2 * a + steps[2]])
        >>> mf.cointegration(prices).group((0, 2)).spread(prices[:, -3:]).round(2)
        array([-1.55, -1.61,  0.02])
        """
        return spread(self._statistics, x, y, by, on)


UNIT_ROOT = Spec(
    "unit_root",
    "Unit root test",
    frozenset(),
    _TEST,
    {"on": "order"},
    without=(*NOT_FOR_SERIES, "weights"),
    returns=UnitRootFit,
)
COINTEGRATION = Spec(
    "cointegration",
    "Engle-Granger test of cointegration",
    frozenset(),
    (*_TEST, Output("half_life", public=True, headline=True), *CLOCK_OUTPUTS),
    {"on": "order"},
    without=(*NOT_FOR_SERIES, "weights"),
    returns=CointegrationFit,
    predictor=ClockPredictor,
)
