"""Influence and tests of the residuals. Under weights they are those of OLS on √w-scaled data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._checks import check_count
from ..._engine.data import Block, Data
from ..._engine.grouping import take_rows
from ..._engine.machine import check_memory
from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.solving.least_squares import least_squares
from ..._kernels.inference.scores import LEVERAGE_ONE
from ..records import plain_repr
from ..rows.new_rows import NewRows
from ..statistics import Statistics, derived
from ..tables import build, by_row
from .serial_correlation import serial_correlation

_PER_ROW = "residuals", "leverage", "standardized", "studentized", "cooks_distance", "dffits"
_MOST_LAGS = 1000


class ResidualTest(NamedTuple):
    """A statistic and its p-value, for each fit."""

    stat: Any
    pvalue: Any

    def __repr__(self) -> str:
        return plain_repr(self)


def _private_copy(runner: Runner, array: np.ndarray) -> np.ndarray:
    """In the same memory order. Broadcast axes stay broadcast."""
    source = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    check_memory(source.nbytes, "A copy of the rows")
    copy = np.empty_like(source)
    # The threads share out the axis with the longest stride.
    axis = int(np.argmax(np.abs(source.strides) * (np.array(source.shape) > 1)))
    into = np.moveaxis(copy, axis, 0)
    out_of = np.moveaxis(source, axis, 0)
    runner.split(lambda i, j: np.copyto(into[i:j], out_of[i:j]), len(into), 1 + into[:1].nbytes / 2)
    return np.broadcast_to(copy, array.shape)


class _Labelled:
    """Diagnostics whose per-row measures are DataArrays."""

    def __init__(self, plain: "Diagnostics", label: Callable) -> None:
        self._plain = plain
        self._label = label

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_plain"), name)
        return self._label(value) if name in _PER_ROW else value

    def __repr__(self) -> str:
        return repr(self._plain)


def diagnose(rows: NewRows) -> Any:
    label = rows.wrap_rows
    return Diagnostics(rows) if label is None else _Labelled(Diagnostics(rows), label)


class Diagnostics:
    """What `Fit.diagnostics` returns. It keeps a copy of the rows, and computes on first use.

    Per-row measures have the shape of `Fit.residuals`, with NaN for a row that a fit left out.
    `press` and the tests have one value per fit.
    """

    def __init__(self, rows: NewRows) -> None:
        runner = rows.statistics.runner()
        if rows.offset is not None:
            left = rows.data.response.floats() - rows.offset.floats()
            rows.data = rows.data.replace(response=Block(left))
        rows.data = rows.data.map(lambda block: block.map(lambda a: _private_copy(runner, a)))
        rows.wrap_rows = rows.source = None
        self._rows = rows
        self._statistics = rows.statistics

    @derived
    def residuals(self) -> np.ndarray:
        """y less its fitted value."""
        return self._rows.evaluate(["residual"])["residual"]

    @derived
    def leverage(self) -> np.ndarray:
        """The diagonal of the hat matrix."""
        return self._rows.evaluate(["leverage"])["leverage"]

    @derived
    def _scaled(self) -> np.ndarray:
        """The residuals times √weight."""
        if self._rows.data.weights is None:
            return self.residuals
        weights = self._rows.as_given(self._rows.data.weights)
        return np.where(weights > 0, self.residuals * np.sqrt(weights), np.nan)

    @derived
    def _in_sigmas(self) -> np.ndarray:
        sigma = self._statistics.sigma
        return self._scaled / self._rows.per_row(np.where(sigma > 0, sigma, np.nan))

    @derived
    def _one_less_leverage(self) -> np.ndarray:
        return np.where(self.leverage < 1 - LEVERAGE_ONE, 1 - self.leverage, np.nan)

    @derived
    def standardized(self) -> np.ndarray:
        """Residuals over their standard errors: internally studentised."""
        return self._in_sigmas / np.sqrt(self._one_less_leverage)

    @derived
    def studentized(self) -> np.ndarray:
        """The same with each row left out of its own σ: externally studentised."""
        df_resid = self._statistics.df_resid
        df = self._rows.per_row(np.where(df_resid > 1, df_resid, np.nan))
        return self.standardized * np.sqrt((df - 1) / np.maximum(df - self.standardized**2, 0))

    @derived
    def cooks_distance(self) -> np.ndarray:
        """How far all the fitted values move without the row: r²·h / (rank·(1 − h))."""
        rank = self._rows.per_row(self._statistics.rank)
        return self.standardized**2 * self.leverage / (self._one_less_leverage * rank)

    @derived
    def dffits(self) -> np.ndarray:
        """How far the row's own fitted value moves without it, in its standard errors."""
        return self.studentized * np.sqrt(self.leverage / self._one_less_leverage)

    @derived
    def _order(self) -> tuple[np.ndarray, np.ndarray] | None:
        """With groups: their rows in turn, and the edges."""
        description = self._statistics.description
        positions = self._rows.positions
        if description.varying("row"):
            raise description.unavailable("this test for windows; select one window and its rows")
        if self._rows.data.count != len(self._statistics.tables) and positions is None:
            raise ValueError("This test needs one set of rows for each fit.")
        return self._rows.by_group()

    def _by_fit(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """The fit of each used row, then these values, with each fit's rows together and in
        order.
        """
        axis = len(self._rows.shapes.batch)
        order = self._order
        lines = [
            np.moveaxis(np.broadcast_to(a, self._scaled.shape), axis, -1)
            for a in (self._scaled, self._rows.fits(), *arrays)
        ]
        if order is not None:
            lines = [line[..., order[0]] for line in lines]
        used = ~np.isnan(lines[0])
        return [line[used] for line in lines[1:]]

    def _sum(self, fits: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(fits, values, len(self._statistics.tables))
        return np.where(self._statistics.failed, np.nan, sums)

    def _shaped(self, values: np.ndarray) -> Any:
        return values.reshape(self._statistics.description.shape)[()]

    def _chi_squared(self, statistic: np.ndarray, df: np.ndarray) -> ResidualTest:
        pvalue = tails(self._statistics.runner(), statistic / df, np.full(len(df), np.inf), df)
        return ResidualTest(self._shaped(statistic), self._shaped(pvalue))

    @derived
    def press(self) -> np.ndarray:
        """The sum of squared errors in predicting each row from the others."""
        fits, errors = self._by_fit(self._scaled / self._one_less_leverage)
        return self._shaped(self._sum(fits, errors**2))

    @derived
    def durbin_watson(self) -> np.ndarray:
        """Over each fit's rows in the order given, closing up the gaps."""
        fits, errors = self._by_fit(self._in_sigmas)
        steps = np.where(fits[1:] == fits[:-1], np.diff(errors) ** 2, 0)
        return self._shaped(self._sum(fits[1:], steps) / self._sum(fits, errors**2))

    @derived
    def jarque_bera(self) -> ResidualTest:
        """Tests that the errors are normal, from their skewness and kurtosis."""
        fits, errors = self._by_fit(self._in_sigmas)
        count = self._sum(fits, None)
        errors -= (self._sum(fits, errors) / count)[fits]
        squares = errors * errors
        second, third, fourth = (
            self._sum(fits, squares * more) / count for more in (1, errors, squares)
        )
        statistic = count / 6 * (third**2 / second**3 + (fourth / second**2 - 3) ** 2 / 4)
        return self._chi_squared(statistic, np.full(len(count), 2.0))

    def _by_fits(self, data: Data) -> Data:
        """With a problem for each fit."""
        if (order := self._order) is None:
            return data
        in_turn, edges = order
        axis = len(self._rows.shapes.batch)
        return take_rows(data, in_turn).with_ranges(axis, edges[:-1], edges[1:])

    @derived
    def breusch_pagan(self) -> ResidualTest:
        """Tests that the variance does not depend on the regressors, in Koenker's form: n·R²."""
        rows = self._rows
        tables = self._statistics.tables
        squares = rows.shapes.rows_last(Block(self._in_sigmas**2))
        data = rows.data.replace(response=squares, weights=None, intercept=True, min_obs=1)
        data = self._by_fits(data).as_fitted(tables.regressors, tables.power_basis)
        auxiliary = least_squares(self._statistics.runner(), data)
        fit = Statistics(auxiliary, self._statistics.description)
        return self._chi_squared(fit.count * fit.r2, fit.df_model)

    @np.errstate(all="ignore")
    def ljung_box(self, lags: int = 10) -> ResidualTest:
        """Tests that the errors are not serially correlated, with the rows in the order given.

        With rₖ the residuals' autocorrelations, the statistic is Q = n·(n + 2)·Σ rₖ² / (n − k). A
        row that was left out keeps its place in time. The χ² law of Q fails in the tail, and beside
        trends and seasons. So the p-value is that of Monti's test of the same lags, on Theil's
        independent residuals, unless the fit has `tests="textbook"`.

        Parameters
        ----------
        lags : int
            The longest. A fit with too few rows for so many has NaN.

        Returns
        -------
        stat, pvalue
            Each with the fits' shape.

        References
        ----------
        Ljung and Box (1978). On a measure of lack of fit in time series models. Biometrika 65,
        297–303.

        Monti (1994). A proposal for a residual autocorrelation test in linear models. Biometrika
        81, 776–780.

        Theil (1965). The analysis of disturbances in regression analysis. Journal of the American
        Statistical Association 60, 1067–1079.

        Examples
        --------
        >>> t = np.arange(40)
        >>> y = t + np.sin(t / 2) + np.sin(t**2) / 2
        >>> test = mf.ols(t, y).diagnostics(t, y).ljung_box(2)
        >>> print(f"Q = {test.stat:.1f}, significant: {test.pvalue < 0.01}")
        Q = 18.8, significant: True
        """
        lags = check_count(lags, "lags", 1, _MOST_LAGS)
        rows = self._rows
        data = self._by_fits(
            rows.data.replace(response=rows.shapes.rows_last(Block(self._in_sigmas)))
        )
        return ResidualTest(*map(self._shaped, serial_correlation(self._statistics, data, lags)))

    def tidy(self) -> Any:
        """The per-row measures as a table, with the fits' keys.

        Returns
        -------
        frame
            With a row for each `row` and fit.

        Examples
        --------
        >>> x, y = [0, 1, 2, 9], [1, 3, 2, 1]
        >>> mf.ols(x, y).diagnostics(x, y).tidy()[["row", "residuals", "leverage"]].round(2)
           row  residuals  leverage
        0    0      -1.05      0.43
        1    1       1.05      0.33
        2    2       0.15      0.27
        3    3      -0.15      0.97
        """
        columns = {name: getattr(self, name) for name in _PER_ROW}
        rows = self._rows
        return by_row(self._statistics.description, rows.fits(), len(rows.shapes.batch), columns)

    def glance(self) -> Any:
        """`press` and the tests as a table, with the fits' keys.

        Returns
        -------
        frame
            With a row for each fit.

        Examples
        --------
        >>> x, y = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]
        >>> mf.ols(x, y).diagnostics(x, y).glance()[["press", "durbin_watson"]].round(2)
           press  durbin_watson
        0  10.07           3.52
        """
        columns = {"press": self.press, "durbin_watson": self.durbin_watson}
        for name in "jarque_bera", "breusch_pagan":
            columns[name], columns[f"{name}_pvalue"] = getattr(self, name)
        return build(self._statistics.description, {k: np.ravel(v) for k, v in columns.items()})

    def __repr__(self) -> str:
        names = [name for name in vars(Diagnostics) if not name.startswith("_")]
        return f"<Diagnostics: {', '.join(names)}>"
