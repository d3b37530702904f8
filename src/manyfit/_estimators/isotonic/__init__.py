"""Isotonic regression: the monotone m that minimises Σ wᵢ·(yᵢ − m(xᵢ))², by pooling."""

from typing import Unpack

import numpy as np

from ..._checks import check_flag
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.solving.iteration import collect_knots
from ..._engine.tables import Tables, without_terms
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.rows.prediction import Predictor
from ..._spec import PREDICTS, Output, Spec
from ..._types import Design, Values
from ..arguments import require_one_regressor
from ..common import run
from . import kernel


class _Interpolator(Predictor):
    def predict(self) -> np.ndarray:
        knots = self.statistics.knots
        levels = self.statistics.levels
        width = knots.shape[1]
        sizes = np.count_nonzero(~np.isnan(knots), axis=1)
        knots = knots.ravel()
        levels = levels.ravel()

        def interpolate(fits: np.ndarray, x: np.ndarray) -> np.ndarray:
            if not width:
                return np.full(np.shape(x), np.nan)
            # Bisect each fit's knots for the last that is not beyond x.
            low = fits * width
            last = low + np.maximum(sizes[fits] - 1, 0)
            for power in reversed(range(width.bit_length())):
                further = np.minimum(low + (1 << power), last)
                np.copyto(low, further, where=knots.take(further) <= x)
            high = np.minimum(low + 1, last)
            share = np.where(high > low, (x - knots[low]) / (knots[high] - knots[low]), 0)
            found = levels[low] + share.clip(0) * (levels[high] - levels[low])
            return np.where(np.isnan(x), np.nan, found)

        return self.rows.pointwise(interpolate)


class IsotonicFit(Fit):
    """What `mf.isotonic` returns."""

    knots = Statistic("The x at both ends of each level, padded with NaN.")
    levels = Statistic("The fitted value at each knot.")


SPEC = Spec(
    "isotonic",
    "Isotonic regression",
    (PREDICTS - {"marginal_effects"}) | {"rss", "r2"},
    (Output("knots", per="any", public=True), Output("levels", per="any", public=True)),
    without=("intercept", "cov"),
    vector=True,
    predictor=_Interpolator,
    returns=IsotonicFit,
)


def _solve(runner: Runner, data: Data, sign: float) -> Tables:
    sums = np.empty((data.count, len(kernel.SUMS)))
    knots, levels = collect_knots(runner, data, kernel.fit_isotonic, sign, sums, effort=3)
    found = dict(zip(kernel.SUMS, sums.T, strict=True))
    outputs = {"knots": knots, "levels": levels}
    tables = without_terms(found["nobs"], found["status"], outputs, found["rank"])
    tables.residual_norm[:] = found["residual_norm"]
    tables.explained_norm[:] = found["explained_norm"]
    return tables


@estimator(SPEC)
def isotonic(
    x: Design, y: Values | None = None, increasing: bool = True, **options: Unpack[Keywords]
) -> IsotonicFit:
    """The monotone function of x with the least weighted sum of squared residuals.

    Parameters
    ----------
    x : (*batch, n) array or column, in any order; or a formula of one regressor
    y : (*batch, n, *responses) array
        After a formula, the frame.
    increasing : bool
        False fits a function that never rises.
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    IsotonicFit
        With `knots` and `levels` in place of terms; `rank` counts the distinct levels. `predict`
        interpolates between the knots, and is flat beyond them.

    References
    ----------
    Best and Chakravarti (1990). Active set algorithms for isotonic regression; a unifying
    framework. Mathematical Programming 47, 425–439.

    Examples
    --------
    >>> mf.isotonic([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).predict([0.5, 1, 2, 9])
    array([1.75, 2.5 , 2.5 , 7.  ])
    """
    check_flag(increasing, "increasing")
    sample = read_sample(x, y, Options.of(SPEC, options))
    require_one_regressor(sample, with_intercept=True)
    tables = run(sample, lambda data, _: _solve(sample.runner, data, 1.0 if increasing else -1.0))
    return finish(sample, tables, (), increasing=bool(increasing))
