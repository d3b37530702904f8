"""Quantile regression. `kernel.py` has the model, and leads to the other files."""

from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_max_iter
from ..._engine.data import NO_FLOATS, NO_TABLE, Data
from ..._engine.runner import Runner
from ..._engine.solving.covariance import Covariance, errors_from_meat
from ..._engine.solving.iteration import OutputTable, first_pass, for_each_resident, new_meats
from ..._engine.tables import Tables
from ..._inputs.containers.arrays import as_block
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics
from ..._spec import ITERATIONS, LINEAR_MODEL, Output, Spec
from ..._types import Design, Values
from ..likelihoods.shared import prepared, read_covariance
from . import kernel
from .results import QuantilePredictor, QuantileStatistics, open_sides, quantiles_of
from .sandwich import use_sandwich
from .scores import Clustering

_MAX_ITER = 200


def _normal_windows(q: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Φ⁻¹(q + h) − Φ⁻¹(q − h), with Hall and Sheather's bandwidth h halved until that exists."""
    from scipy.special import ndtri

    z = ndtri(q)
    shape = 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1)
    h = np.cbrt(ndtri(0.975) ** 2 * shape / np.fmax(count, 1))
    tail = np.minimum(q, 1 - q)
    while (wide := h >= tail).any():
        h[wide] /= 2
    return np.asarray(ndtri(q + h) - ndtri(q - h))


def _fit(
    runner: Runner,
    data: Data,
    q: np.ndarray,
    max_iter: int,
    calibrated: bool,
    covariance: Covariance | None,
) -> Tables:
    """The fits take the values of `q` in turn. The data's named columns are any clusters."""
    q = np.tile(q, data.count // max(np.size(q), 1) + 1)[: data.count]
    tables = first_pass(runner, data)
    output_table = OutputTable(SPEC, kernel.STATISTICS, tables)
    meats = tables.outputs["meat"] = new_meats(data)
    windows = NO_FLOATS if calibrated else _normal_windows(q, tables.nobs)
    clustering = Clustering(0, 0)
    sandwiches = NO_TABLE
    if covariance is not None:
        clustering = Clustering(len(covariance.columns), covariance.span)
        sandwiches = np.empty((data.count, 2 * meats.shape[1] + 1))
    outputs = tables.results, output_table.values, meats, sandwiches
    arguments = max_iter, q, windows, clustering, *outputs
    seen = for_each_resident(runner, data, kernel.fit_quantile, *arguments, effort=80)
    if calibrated:
        tables.outputs["open_side"] = open_sides(q, tables.nobs)
    errors_from_meat(runner, output_table.close(seen))
    if covariance is not None:
        use_sandwich(runner, data, tables, q, covariance, sandwiches)
    return tables


def _refit(
    runner: Runner,
    data: Data,
    statistics: Statistics,
    fits: np.ndarray,
    covariance: Covariance | None = None,
) -> Tables:
    description = statistics.description
    q = quantiles_of(description, fits, "a bootstrap")
    data = data.using(*(covariance.columns if covariance else ()))
    return _fit(runner, data, q, _MAX_ITER, description.tests == "calibrated", covariance)


class QuantileFit(Fit):
    """What `mf.quantile` returns."""

    iterations = Statistic("The steps taken.")
    loss = Statistic("The minimised sum.")


SPEC = Spec(
    "quantile",
    "Quantile regression",
    LINEAR_MODEL | {"bootstrap"},
    (ITERATIONS, Output("loss", public=True, headline=True), Output("open_side", absent=0)),
    without=(),
    derives=QuantileStatistics,
    predictor=QuantilePredictor,
    refit=_refit,
    own_sandwich=True,
    returns=QuantileFit,
)


@estimator(SPEC)
def quantile(
    X: Design,
    y: Values | None = None,
    q: ArrayLike = 0.5,
    *,
    max_iter: int = _MAX_ITER,
    **options: Unpack[Keywords],
) -> QuantileFit:
    """Quantile regression, solved to the optimum by an interior-point method.

    It minimises Σ w·ρ(y − xᵀβ), where ρ(r) is q·r above the fit and (q − 1)·r below it.

    Parameters
    ----------
    X, y, **options
        As for `ols`. Weights multiply each row's loss, and may undo sampling by the outcome. The
        default errors are a sandwich already. `cov` may also be `mf.Cluster`, or "HC0" or "HC1",
        which do not assume that the quantile is linear in X.
    q : float or sequence of floats
        Between 0 and 1; 0.5 is least absolute deviations. A sequence adds a last axis of fits.
    max_iter : int
        The most Newton steps. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    QuantileFit
        With sandwich errors and t tests on `df_terms`, and also `loss` and `iterations`. Where
        the optimum is not unique, the coefficients are in the middle of those that reach it.
        If less than one row is expected beyond the quantile, the intercept's outer limit is
        infinite. ``tests="textbook"`` gives the errors and tests of Powell's kernel sandwich, as
        from ``summary.rq(se = "ker")`` in R's quantreg.

    References
    ----------
    Koenker and Bassett (1978). Regression quantiles. Econometrica 46, 33–50.

    Parente and Santos Silva (2016). Quantile regression with clustered data. Journal of Econometric
    Methods 5, 1–15.

    Portnoy and Koenker (1997). The Gaussian hare and the Laplacian tortoise. Statistical Science
    12, 279–300.

    Examples
    --------
    >>> mf.quantile([0, 1, 2, 3, 4, 5, 6], [0, 1.2, 2, 30, 3.7, 4.9, 6]).coef.round(6) + 0
    array([0., 1.])
    """
    levels = np.array(as_block(q, "q").floats())
    max_iter = check_max_iter(max_iter)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"q is {q!r}; pass a number strictly between 0 and 1, or a list of them.")
    sample = read_sample(X, y, Options.of(SPEC, options))
    if levels.ndim:
        sample = sample.with_setting("q", levels)
    calibrated = sample.options.calibrated
    covariance = read_covariance(sample)
    tables = _fit(sample.runner, prepared(sample), levels, max_iter, calibrated, covariance)
    return finish(sample, tables, memory={} if levels.ndim else {"q": float(levels)})
