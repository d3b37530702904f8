"""The interval predictor xᵀβ ± h, with the least h = max |yᵢ − xᵢᵀβ| (Campi and others, 2009)."""

from typing import Any, Unpack

import numpy as np

from ..._checks import check_level
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.iteration import OutputTable, first_pass, for_each_resident
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.batch.results import FAILED, NOT_CONVERGED
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.rows.prediction import Predictor
from ..._spec import NEW_ROW, PREDICTS, Output, Spec
from ..._types import Design, Values
from ..common import run
from .kernel import fit_bands


class _Band(Predictor):
    def interval(self, new_observation: bool, level: float) -> tuple[np.ndarray, ...]:
        if not new_observation:
            raise ValueError(
                "An interval predictor's band is for new rows; it has none for the mean."
            )
        centre = self.predict()
        reach = self.rows.per_row(self.statistics.half_width)
        undefined = np.full(np.shape(centre), np.nan)
        return centre, centre - reach, centre + reach, undefined, undefined.copy()


def reliability(fit: Fit, confidence: float = 0.95) -> Any:
    """The least share of new rows that the band holds, with this confidence, under any law.

    The band has d parameters: the terms and the half-width. Of n independent rows at most d hold it
    in place, so its coverage is at least a Beta(n − d + 1, d) variable.

    Parameters
    ----------
    confidence : float
        Between 0 and 1.

    Returns
    -------
    array
        Of the fit's shape. It is 0 if n < d, and NaN for a fit that failed.

    References
    ----------
    Campi, Calafiore and Garatti (2009). Interval predictor models: identification and reliability.
    Automatica 45, 382–392.

    Examples
    --------
    >>> x = np.arange(100.0)
    >>> mf.interval_predictor(x, np.sin(x)).reliability(0.95).round(3)
    np.float64(0.938)
    """
    from scipy.special import betaincinv

    risk = 1 - check_level(confidence, "confidence")
    statistics = fit._statistics
    # The quantile is slow, so it is taken once for each distinct n + d·i.
    distinct, which = np.unique(statistics.count + 1j * (statistics.rank + 1), return_inverse=True)
    n, d = distinct.real, distinct.imag
    shares = np.where(n >= d, betaincinv(n - d + 1, d, risk), 0)[which]
    shares[statistics.has(FAILED | NOT_CONVERGED)] = np.nan
    return shares.reshape(fit.shape)[()]


class IntervalFit(Fit):
    """What `mf.interval_predictor` returns."""

    half_width = Statistic("The largest residual.")

    reliability = reliability


SPEC = Spec(
    "interval_predictor",
    "Interval predictor",
    PREDICTS | {"predict_interval", NEW_ROW},
    (Output("half_width", public=True, headline=True),),
    without=("weights", "cov"),
    predictor=_Band,
    returns=IntervalFit,
)


def _solve(runner: Runner, data: Data) -> Tables:
    output_table = OutputTable(SPEC, ["half_width"], first_pass(runner, data))
    arguments = (output_table.tables.results, output_table.values)
    effort = 10 + 2 * data.width
    tables = output_table.close(
        for_each_resident(runner, data, fit_bands, *arguments, effort=effort, spreads=False)
    )
    overflowed = ~np.isfinite(tables.outputs["half_width"]) | np.isinf(tables.coef).any(axis=1)
    tables.fail(overflowed & ~tables.has(FAILED), NOT_CONVERGED)
    return tables


@estimator(SPEC)
def interval_predictor(
    X: Design, y: Values | None = None, **options: Unpack[Keywords]
) -> IntervalFit:
    """The narrowest band of one width, about a linear centre, that holds every row.

    Parameters
    ----------
    X, y
        As for `ols`.
    **options
        Those of `ols`, without `weights` and `cov`.

    Returns
    -------
    IntervalFit
        With the centre's terms and `half_width`. `predict_interval` gives the band, at any level.
        `reliability(confidence)` is the scenario bound of Campi, Calafiore and Garatti (2009),
        which needs only that the rows are independent and alike.

    References
    ----------
    Campi, Calafiore and Garatti (2009). Interval predictor models: identification and reliability.
    Automatica 45, 382–392.

    Examples
    --------
    >>> fit = mf.interval_predictor([0, 1, 2], [0, 3, 2])
    >>> fit.coef.round(3), fit.half_width.round(3)
    (array([1., 1.]), np.float64(1.0))
    """
    sample = read_sample(X, y, Options.of(SPEC, options))
    return finish(sample, run(sample, lambda data, _: _solve(sample.runner, data)))
