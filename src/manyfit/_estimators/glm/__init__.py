import numbers
from typing import Any, Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.iteration import iterate
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._kernels.families import FAMILIES, LINKS, Family
from ..._kernels.iterate import Method
from ..._pipelines.dispatch import accepts_dask
from ..._results.finish import describe_sample, finish
from ..._results.fit import Fit
from ..common import check_max_iter, run
from . import kernel

# The first is the default, as in R.
_LINKS = {
    "binomial": ("logit", "probit", "cloglog"),
    "poisson": ("log", "identity", "sqrt"),
    "negative_binomial": ("log", "identity", "sqrt"),
    "gamma": ("inverse", "log", "identity"),
    "gaussian": ("identity", "log", "inverse"),
}


def _check(family: Any, link: Any, dispersion: Any) -> str:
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


def _fit(runner: Runner, data: Data, method: Method) -> Tables:
    """`data.extras` is the offset, or empty."""
    effort, more = 200 if method.estimates_dispersion else 30, {"column_marks": data.width}
    tables = iterate(runner, data, kernel.fit_glm, method, kernel.STATISTICS, effort, more)
    with np.errstate(all="ignore"):
        tables.extras["pseudo_r2"] = 1 - tables.extras["deviance"] / tables.extras["null_deviance"]
    return tables


@accepts_dask
def glm(
    X: Any,
    y: Any = None,
    family: str = "gaussian",
    link: str | None = None,
    *,
    offset: Any = None,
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
    sample = read_sample(X, y, Options.of("glm", options, offset=offset))

    def solve(data: Data, _: Any) -> Tables:
        return _fit(sample.runner, data.replace(extras=data.extras[: offset is not None]), method)

    description = describe_sample(
        sample, "glm", family=family, link=link, estimates_dispersion=estimated
    )
    return finish(sample, run(sample, solve, model), description)
