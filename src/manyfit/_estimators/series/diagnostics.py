"""The diagnostics of least squares, with the lags as columns and the rows in time."""

from typing import Any

import numpy as np

from ..._checks import check_count
from ..._engine.data import Block
from ..._results.inference.diagnostics import _MOST_LAGS, Diagnostics, ResidualTest, _Labelled
from ..._results.inference.serial_correlation import serial_correlation
from ..._results.statistics import derived
from .prediction import LagPredictor
from .reading import fill_periods


class SeriesDiagnostics(Diagnostics):
    """What `SeriesFit.diagnostics` returns."""

    def __init__(self, predictor: LagPredictor) -> None:
        super().__init__(predictor.with_design())
        self._placed = predictor.placed
        self._lags = predictor.layout.lags

    @derived
    def _order(self) -> tuple[np.ndarray, np.ndarray]:
        if self._rows.positions is None and self._rows.data.count != len(self._statistics.tables):
            raise ValueError("This test needs one set of rows for each fit.")
        return self._placed.series.row_numbers(), self._placed.series.edges

    @np.errstate(all="ignore")
    def ljung_box(self, lags: int = 10) -> ResidualTest:
        """Tests that the lags which were fitted have left no serial correlation.

        The statistic is Ljung and Box's Q. Under `tests="textbook"` it is referred to χ² on `lags`
        less the fit's own, which fails in the tail and in short series. The default p-value is that
        of Godfrey's F test of the same lags of the residuals.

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
        Godfrey (1978). Testing against general autoregressive and moving average error models when
        the regressors include lagged dependent variables. Econometrica 46, 1293–1301.

        Examples
        --------
        >>> y = np.sin(np.arange(80)) + np.random.default_rng(0).normal(0, 0.3, 80)
        >>> bool(mf.autoregression(y, 1).diagnostics(y).ljung_box(4).pvalue < 0.001)
        True
        """
        lags = check_count(lags, "lags", 1, _MOST_LAGS)
        rows = self._rows
        residuals = rows.shapes.rows_last(Block(self._in_sigmas))
        data = self._by_fits(rows.data.replace(response=residuals))
        if data.rows:
            data = fill_periods(data, self._placed.series, self._placed.numbers)[0]
        own_lags = np.searchsorted(self._lags, self._statistics.lags, "right")
        found = serial_correlation(self._statistics, data, lags, own_lags)
        return ResidualTest(*map(self._shaped, found))


def diagnose(predictor: LagPredictor) -> Any:
    label = predictor.rows.wrap_rows
    found = SeriesDiagnostics(predictor)
    return found if label is None else _Labelled(found, label)
