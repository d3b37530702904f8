import functools
from typing import Any, Unpack

from ..._engine.data import FREQUENCY, Data
from ..._engine.iteration import iterate
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._kernels.refit.newton import Method
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit
from ..._spec import ITERATIONS, LIKELIHOOD, LINEAR_MODEL, NEW_COUNT, Output, Spec
from ..._types import Design, PerRow, Values
from ..common import check_max_iter, run, run_in_chunks
from . import kernel
from .absorbed import fit_absorbed
from .families import (
    WITHOUT_LIKELIHOOD,
    FamilyName,
    LinkName,
    bounds_of,
    check_family,
    family_of,
    response_range,
)
from .results import FamilyPredictor, FamilyStatistics, LikelihoodRatio

SPEC = Spec(
    "glm",
    "Generalised linear model",
    LINEAR_MODEL | LIKELIHOOD | {NEW_COUNT},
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
    counts=True,
    absorbs=True,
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
    power: float | None = None,
    max_iter: int = 100,
    **options: Unpack[Keywords],
) -> Fit:
    """Generalised linear models, by Newton's method with step halving.

    Parameters
    ----------
    X, y, **options
        As for `ols`. A binomial `y` is 0 or 1, boolean, or a proportion with its trials as
        `weights`.
    family : str
        "gaussian", "binomial", "poisson", "negative_binomial", "gamma", "inverse_gaussian" or
        "tweedie"; "quasipoisson" and "quasibinomial" estimate a scale.
    link : str, optional
        Binomial: "logit", "probit" or "cloglog". Poisson and negative binomial: "log", "identity"
        or "sqrt". Gamma: "inverse", "log" or "identity"; inverse Gaussian: "inverse_squared" or
        those. Gaussian: "identity", "log" or "inverse". Tweedie: "log". The first is the default.
    offset : shaped like `weights`, or a column's name
        Added to the linear predictor.
    dispersion : float, optional
        The negative binomial's variance is μ + dispersion·μ². By default each fit estimates its
        own by maximum likelihood.
    power : float
        A Tweedie's variance is its scale times this power of the mean.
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
    settings = check_family(family, link, dispersion, power)
    model, estimated = family_of(settings), settings["estimates_dispersion"]
    method = Method(model, float(dispersion or 0), estimated, check_max_iter(max_iter), True)
    sample = read_sample(X, y, Options.of(SPEC, options, offset=offset))

    def solve(data: Data, _: Any) -> Tables:
        data, effort = data.using("offset", FREQUENCY), 200 if estimated else 30
        return iterate(sample.runner, data, kernel.fit_glm, method, SPEC, kernel.STATISTICS, effort)

    if sample.effects:
        absorbed = functools.partial(fit_absorbed, method)
        tables = run_in_chunks(sample, absorbed, bounds=bounds_of(model), weighs=True)
    else:
        tables = run(sample, solve, model)
    undefined = ["loglik", "aic", "bic"] * (family in WITHOUT_LIKELIHOOD)
    undefined += [NEW_COUNT] * (model.power != 1 or family == "tweedie")
    return finish(sample, tables, undefined=undefined, **settings)
