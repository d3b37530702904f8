from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from ..._inputs.options import Keywords, Options
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._spec import ITERATIONS, LIKELIHOOD, NEW_ROW, PREDICTS, SQUARES, WALD, Spec
from ..._types import Design, Values
from ..common import run
from .reading import read_curve
from .results import CurveComparison, CurvePredictor


def growth(x: Any, height: float, rate: float) -> Any:
    return height * np.exp(rate * x)


SPEC = Spec(
    "curve_fit",
    "Nonlinear least squares",
    PREDICTS | WALD | SQUARES | LIKELIHOOD | {"condition_number", NEW_ROW},
    (ITERATIONS,),
    {"p0": "start"},
    without=("intercept", "cov"),
    vector=True,
    predictor=CurvePredictor,
    comparison=CurveComparison,
    example={"model": growth, "p0": [1, 0.1]},
)


@estimator(SPEC)
def curve_fit(
    model: Callable,
    x: Design,
    y: Values,
    p0: Values | Mapping[str, float] | None = None,
    bounds: tuple[Any, Any] | None = None,
    jac: Callable | None = None,
    *,
    max_iter: int = 2000,
    **options: Unpack[Keywords],
) -> Fit:
    """Nonlinear least squares by Levenberg–Marquardt.

    Parameters
    ----------
    model : function
        ``model(x, a, b, ...)`` as for SciPy. Numba compiles it once for each set of values of the
        globals and closure variables that it uses. It sees only a fit's usable rows.
    x : (*batch, n) array or column; a tuple of them, or a frame, for several predictors
    y : (*batch, n, *responses) array
    p0 : (parameters,) or (*fits, parameters) array; or labelled with the parameters' names
        By default each fit searches from starts on its own data's scale, as it also does if `p0`
        leads nowhere. A start that is not finite gives `NOT_CONVERGED`.
    bounds : (lower, upper), each a number, one per parameter, or labelled
        A parameter that ends on a bound has no standard error, in a fit that is `BOUNDARY`.
    jac : function, optional
        Like `model`, returning (n, parameters). By default, finite differences.
    max_iter : int
    **options
        Those of `ols`, without `intercept` and `cov`.

    Returns
    -------
    Fit
        Its terms are named after the model's parameters. A fit that overflows, stalls or ends where
        the data do not determine every parameter is `NOT_CONVERGED`.

    Examples
    --------
    >>> def decay(t, height, rate):
    ...     return height * np.exp(-rate * t)
    >>> mf.curve_fit(decay, [0, 1, 2, 3, 4], [5.1, 3.0, 1.8, 1.2, 0.6], p0=[1, 1]).coef.round(2)
    array([5.08, 0.51])
    """
    call = read_curve(model, x, y, p0, bounds, jac, Options.of(SPEC, options), max_iter)
    sample = call.sample
    return finish(sample, run(sample, lambda batch, _: call.fit(batch)), call.names)
