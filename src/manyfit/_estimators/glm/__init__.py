"""Generalised linear models. `kernel.py` states the model, and `absorbed.py` adds effects."""

import dataclasses
from typing import Unpack

from numpy.typing import ArrayLike

from ..._checks import check_flag, check_max_iter
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.refit.newton import Method
from ..._pipelines.dispatch import estimator
from ..._results.empirical_bayes.moderation import Moderation
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.statistics import Statistics
from ..._spec import ITERATIONS, LIKELIHOOD, LINEAR_MODEL, NEW_COUNT, Output, Spec
from ..._types import Design, PerRow, Values
from ..families.names import WITHOUT_LIKELIHOOD, FamilyName, LinkName, check_family, response_range
from ..families.prediction import FamilyPredictor
from .moderation import allow_for_moderation, moderation_of
from .results import FamilyStatistics, LikelihoodRatio
from .roots import DEVIANCE_ROOT, TESTED_SCALE
from .solving import method_of, read_dispersion, refit, solve


def _moderation(statistics: Statistics) -> Moderation:
    """Under textbook tests too, it takes an estimated dispersion as estimated."""
    outputs = dict(statistics.tables.outputs)
    if "spare_rows" in outputs:
        outputs["df_test"] = outputs.pop("spare_rows")
        scale = outputs["error_scale"] = outputs.pop("spare_scale")
        results = statistics.tables.results
        results = results._replace(stderr=results.stderr * scale[:, None])
        tables = dataclasses.replace(statistics.tables, results=results, outputs=outputs)
        statistics = FamilyStatistics(tables, statistics.description, statistics.threads)
    return moderation_of(statistics)


class GLMFit(Fit):
    """What `mf.glm` returns."""

    deviance = Statistic("Twice the log-likelihood's shortfall from a saturated model's.")
    null_deviance = Statistic("The deviance with an intercept and the offset alone.")
    pseudo_r2 = Statistic("The share of the null deviance that is explained.")
    dispersion = Statistic("The negative binomial's, or else the square of `scale`.")
    iterations = Statistic("The steps taken.")


SPEC = Spec(
    "glm",
    "Generalised linear model",
    LINEAR_MODEL | LIKELIHOOD | {NEW_COUNT, "moderate", "bootstrap"},
    (
        Output("deviance", public=True, headline=True),
        Output("null_deviance", public=True),
        Output("pseudo_r2", public=True),
        Output("dispersion", public=True),
        ITERATIONS,
        Output("pearson"),
        Output("mean_response"),
        # What the errors would have, where the tests take an estimated dispersion as known.
        Output("spare_rows"),
        Output("spare_scale"),
        TESTED_SCALE,
        DEVIANCE_ROOT,
        Output("outer_stretch", per="term", absent=1),  # only in old files
    ),
    {"offset": "row", "dispersion": "fit"},
    without=(),
    kernels=True,
    counts=True,
    absorbs=True,
    derives=FamilyStatistics,
    predictor=FamilyPredictor,
    comparison=LikelihoodRatio,
    moderation=_moderation,
    refit=refit,
    response_range=response_range,
    returns=GLMFit,
)


def _undefined_statistics(family: str, method: Method) -> list[str]:
    undefined = []
    if family in WITHOUT_LIKELIHOOD:
        undefined += ["loglik", "aic", "bic"]
    if method.family.power != 1 or family == "tweedie":  # y is no count
        undefined += [NEW_COUNT]
    if method.firth:  # its estimates do not maximise the likelihood
        undefined += ["compare", "aic", "bic"]
    if not (method.family.free or method.estimates_dispersion):
        undefined += ["moderate"]
    return undefined


@estimator(SPEC)
def glm(
    X: Design,
    y: Values | None = None,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    *,
    offset: PerRow | None = None,
    dispersion: ArrayLike | None = None,
    power: float | None = None,
    firth: bool = False,
    max_iter: int = 100,
    **options: Unpack[Keywords],
) -> GLMFit:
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
    dispersion : float, or one for each fit, optional
        The negative binomial's variance is μ + dispersion·μ². By default each fit estimates its
        own by maximum likelihood.
    power : float
        A Tweedie's variance is its scale times this power of the mean.
    firth : bool
        For a logit or a Poisson log link: penalise by Jeffreys's prior, which removes most of the
        bias and keeps the estimates finite under separation. The tests stay as they are. Where they
        leave an interval open, its limit is the penalised profile likelihood's.
    max_iter : int
        The most Newton steps. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    GLMFit
        With `deviance`, `null_deviance`, `pseudo_r2`, `dispersion` and `iterations`. Tests and
        intervals come from r*, the modified signed root of the likelihood ratio. It is referred to
        the normal, or to t where a scale or a dispersion is estimated; `tests="textbook"` gives
        Wald's. A term with no finite estimate is NaN, in a fit that is `SEPARATED`, but it has a
        test and a one-sided interval. A count's mean held at zero gives `BOUNDARY`.

    References
    ----------
    McCullagh, P. and Nelder, J. A. (1989). Generalized Linear Models. Chapman and Hall.

    Marschner, I. C. (2011). glm2: Fitting generalized linear models with convergence problems.
    The R Journal 3(2), 12-15.

    Pierce, D. A. and Peters, D. (1992). Practical use of higher order asymptotics for
    multiparameter exponential families. Journal of the Royal Statistical Society B 54, 701-737.

    Firth, D. (1993). Bias reduction of maximum likelihood estimates. Biometrika 80, 27-38.

    Heinze, G. and Schemper, M. (2002). A solution to the problem of separation in logistic
    regression. Statistics in Medicine 21, 2409-2419.

    Correia, S., Guimarães, P. and Zylkin, T. (2020). Fast Poisson estimation with high-dimensional
    fixed effects. The Stata Journal 20, 95-115.

    Examples
    --------
    >>> mf.glm([0, 1, 2, 3, 4, 5], [0, 0, 1, 0, 1, 1], family="binomial").coef.round(3)
    array([-3.035,  1.214])
    """
    firth = check_flag(firth, "firth")
    max_iter = check_max_iter(max_iter)
    settings = check_family(family, link, dispersion, power, firth)
    sample = read_sample(X, y, Options.of(SPEC, options, offset=offset))
    method = method_of(settings, read_dispersion(sample, dispersion), max_iter)
    undefined = _undefined_statistics(family, method)
    tables = solve(sample, method, SPEC)
    if sample.options.calibrated:
        allow_for_moderation(tables, dispersion)
    return finish(sample, tables, undefined=undefined, **settings)
