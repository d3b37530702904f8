"""Robust linear regression. `kernel.py` states the method."""

from typing import Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_max_iter, check_positive
from ..._engine.data import NO_TABLE, Data
from ..._engine.runner import Runner
from ..._engine.solving.iteration import iterate
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics
from ..._spec import ITERATIONS, LINEAR_MODEL, Output, Spec
from ..._types import Design, Values
from ..common import run
from . import kernel
from .calibration import calibrate, new_sums, refer_to_normal
from .descent import LOSSES, Method
from .losses import TUNING

_EFFORT = 60  # a fit's work, in least-squares fits
_MAX_ITER = 500


def _fit(runner: Runner, data: Data, method: Method, calibrated: bool) -> Tables:
    if calibrated:
        method = method._replace(sums=new_sums(data.count, data.width + data.intercept))
    tables = iterate(runner, data, kernel.fit_robust, method, SPEC, kernel.STATISTICS, _EFFORT)
    if calibrated:
        calibrate(tables, method.sums)
    else:
        refer_to_normal(tables)
    return tables


def _refit(runner: Runner, data: Data, statistics: Statistics, _: np.ndarray) -> Tables:
    loss = statistics.description.settings["loss"]
    if (tuning := statistics.description.memory.get("tuning", TUNING[loss])) is None:
        raise ValueError(
            "These fits have different tunings; bootstrap them before they are joined."
        )
    method = Method(LOSSES.index(loss), tuning, _MAX_ITER, patient=True, sums=NO_TABLE)
    return _fit(runner, data, method, calibrated=False)


class RobustFit(Fit):
    """What `mf.robust` returns."""

    scale = Statistic("The residuals' MAD.")
    iterations = Statistic("The steps taken.")
    loss = Statistic("The minimised sum.")


SPEC = Spec(
    "robust",
    "Robust regression",
    LINEAR_MODEL | {"bootstrap"},
    (Output("scale", public=True), ITERATIONS, Output("loss", public=True, headline=True)),
    refit=_refit,
    returns=RobustFit,
)


@estimator(SPEC)
def robust(
    X: Design,
    y: Values | None = None,
    loss: Literal["huber", "tukey"] = "huber",
    *,
    tuning: float | None = None,
    max_iter: int = _MAX_ITER,
    **options: Unpack[Keywords],
) -> RobustFit:
    """M-estimates by reweighted least squares, with the residuals' MAD as their scale.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. Weights scale the rows by their square roots.
    loss : {"huber", "tukey"}
        Huber's limits an outlier's pull. Tukey's biweight ignores a far one altogether.
    tuning : float, optional
        Where the loss bends, in units of the scale: by default 1.345 for Huber's and 4.685 for
        Tukey's.
    max_iter : int
        The most reweighted steps, after which a fit is `NOT_CONVERGED`.

    Returns
    -------
    RobustFit
        With Huber's errors, and also `scale`, `loss` and `iterations`. It is a `PERFECT_FIT` if
        most rows lie exactly on it. The tests correct those errors for few rows, and use t on
        `df_terms`, which are fewer for a term that few rows decide. ``tests="textbook"`` gives
        the z tests of statsmodels' `RLM`.

    References
    ----------
    Huber, P. J. (1981). Robust Statistics. Wiley.

    Beaton, A. E. and Tukey, J. W. (1974). The fitting of power series, meaning polynomials,
    illustrated on band-spectroscopic data. Technometrics 16, 147–185.

    Examples
    --------
    >>> y = [0.1, 0.9, 2.1, 30, 3.9, 5.1, 5.9]
    >>> mf.robust(np.arange(7), y, loss="tukey").coef.round(1)
    array([0., 1.])
    """
    check_choice(loss, "loss", LOSSES)
    tuning = TUNING[loss] if tuning is None else check_positive(tuning, "tuning")
    method = Method(LOSSES.index(loss), tuning, check_max_iter(max_iter), True, NO_TABLE)
    sample = read_sample(X, y, Options.of(SPEC, options))
    tables = run(
        sample, lambda data, _: _fit(sample.runner, data, method, sample.options.calibrated)
    )
    return finish(sample, tables, memory={"tuning": tuning}, loss=loss)
