import numbers
from typing import Any, Literal, Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.iteration import iterate
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._kernels.math.families import FAMILIES, LINKS, Family
from ..._kernels.refit.newton import Method
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._spec import ITERATIONS, LIKELIHOOD, LINEAR_MODEL, Output, Spec
from ..._types import Design, PerRow, Values
from ..common import check_max_iter, run
from . import kernel
from .results import FamilyPredictor, FamilyStatistics, LikelihoodRatio, response_range

FamilyName = Literal["gaussian", "binomial", "poisson", "negative_binomial", "gamma"]
LinkName = Literal["identity", "logit", "probit", "cloglog", "log", "inverse", "sqrt"]
# The first is the default, as in R.
_LINKS = {
    "binomial": ("logit", "probit", "cloglog"),
    "poisson": ("log", "identity", "sqrt"),
    "negative_binomial": ("log", "identity", "sqrt"),
    "gamma": ("inverse", "log", "identity"),
    "gaussian": ("identity", "log", "inverse"),
}


def _check(family: Any, link: Any, dispersion: Any) -> Any:
    if family not in _LINKS:
        raise ValueError(f"family is {family!r}; pass one of {', '.join(_LINKS)}.")
    if link is not None and link not in _LINKS[family]:
        raise ValueError(
            f"link is {link!r}; the {family} family takes {', '.join(_LINKS[family])}."
        )
    if dispersion is not None and family != "negative_binomial":
        raise ValueError("dispersion= is for the negative binomial family alone.")
    if dispersion is not None and not (
        isinstance(dispersion, numbers.Real) and 0 <= float(dispersion) < np.inf
    ):
        raise ValueError(
            f"dispersion is {dispersion!r}; pass a number, 0 or more, or None to estimate it."
        )
    return link or _LINKS[family][0]


SPEC = Spec(
    "glm",
    "Generalised linear model",
    LINEAR_MODEL | LIKELIHOOD,
    (
        Output(
            "deviance",
            "Twice the log-likelihood's shortfall from a saturated model's.",
            headline=True,
        ),
        Output("null_deviance", "The deviance with an intercept and the offset alone."),
        Output("pseudo_r2", "The share of the null deviance that is explained."),
        Output("dispersion", "The negative binomial's, or else the square of `scale`."),
        ITERATIONS,
    ),
    {"offset": "row"},
    without=(),
    kernels=True,
    derives=FamilyStatistics,
    predictor=FamilyPredictor,
    comparison=LikelihoodRatio,
    response_range=response_range,
    example={"family": "poisson", "offset": lambda x, y: x / 9},
)


@estimator(SPEC)
def glm(
    X: Design,
    y: Values | None = None,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    *,
    offset: PerRow | None = None,
    dispersion: float | None = None,
    max_iter: int = 100,
    **options: Unpack[Keywords],
) -> Fit:
    """Generalised linear models, by Newton's method with step halving.

    Parameters
    ----------
    X, y, **options
        As for `ols`. A binomial `y` is 0 or 1, boolean, or a proportion with its trials as
        `weights`.
    family : {"gaussian", "binomial", "poisson", "negative_binomial", "gamma"}
    link : str, optional
        Binomial: "logit", "probit" or "cloglog". Poisson and negative binomial: "log", "identity"
        or "sqrt". Gamma: "inverse", "log" or "identity". Gaussian: "identity", "log" or
        "inverse". The first is the default.
    offset : shaped like `weights`, or a column's name
        Added to the linear predictor.
    dispersion : float, optional
        The negative binomial's variance is μ + dispersion·μ². By default each fit estimates its
        own by maximum likelihood.
    max_iter : int

    Returns
    -------
    Fit
        With z tests, or t tests where a scale or a dispersion is estimated, and also `deviance`,
        `null_deviance`, `pseudo_r2`, `dispersion` and `iterations`. Terms with no finite estimate
        are NaN, in a fit that is `SEPARATED`. A count's mean held at zero gives `BOUNDARY`.

    Examples
    --------
    >>> mf.glm([0, 1, 2, 3, 4, 5], [0, 0, 1, 0, 1, 1], family="binomial").coef.round(3)
    array([-3.035,  1.214])
    """
    link = _check(family, link, dispersion)
    model = Family(FAMILIES.index(family), LINKS.index(link))
    estimated = family == "negative_binomial" and dispersion is None
    method = Method(model, float(dispersion or 0), estimated, check_max_iter(max_iter), True)
    sample = read_sample(X, y, Options.of(SPEC, options, offset=offset))

    def solve(data: Data, _: Any) -> Tables:
        data, effort = data.using("offset"), 200 if estimated else 30
        return iterate(sample.runner, data, kernel.fit_glm, method, SPEC, kernel.STATISTICS, effort)

    tables = run(sample, solve, model)
    return finish(sample, tables, family=family, link=link, estimates_dispersion=estimated)
