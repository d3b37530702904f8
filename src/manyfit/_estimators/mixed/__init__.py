"""Linear and generalised linear mixed models. The methods are in `_kernels/variance`."""

import functools
from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_count, check_flag, check_max_iter
from ..._engine.data import Data
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._spec import F_TEST, LIKELIHOOD, PREDICTS, WALD, Spec
from ..._types import Design, PerRow, Values
from .. import glm
from ..common import run_in_slabs
from ..families.names import check_family, family_of, response_range
from ..glm.solving import fit_plainly, method_of
from .comparison import AUTOMATIC, VarianceRatio
from .repeated import fit_repeated
from .results import NOISE_OUTPUTS, OUTPUTS, EffectsPredictor, MixedFit, VarianceStatistics
from .separation import add_infinite_roots
from .solving import (
    DEFAULT_POINTS,
    Estimation,
    has_grid,
    less_offset,
    partition_marks,
    pattern_of,
    solve,
)

# Along each effect, by the number of effects: the grid has that power of them.
_MOST_POINTS = {1: 100, 2: 50, 3: 20}
SPEC = Spec(
    "mixed",
    "Mixed model",
    PREDICTS | (WALD - {"predict_interval"}) | F_TEST | LIKELIHOOD | {"anova", "sigma"},
    OUTPUTS + NOISE_OUTPUTS,
    {"groups": "factors", "slopes": "slopes", "offset": "row", "on": "level"},
    derives=VarianceStatistics,
    predictor=EffectsPredictor,
    comparison=VarianceRatio,
    response_range=response_range,
    returns=MixedFit,
    shares_keys=lambda given: {"on": "visits"} if given.get("residual") else {},
)


@estimator(SPEC)
def mixed(
    X: Design,
    y: Values | None = None,
    *,
    groups: PerRow | Sequence[PerRow] | None = None,
    slopes: PerRow | Sequence[PerRow | int] | bool | None = None,
    on: PerRow | None = None,
    residual: Literal["unstructured", "ar1", "heterogeneous_ar1"] | None = None,
    visits: Sequence | None = None,
    reml: bool | None = None,
    family: Literal["gaussian", "binomial", "poisson", "negative_binomial"] = "gaussian",
    points: int | None = None,
    offset: PerRow | None = None,
    max_iter: int = 300,
    **options: Unpack[Keywords],
) -> MixedFit:
    """Linear, binomial and count models with random effects, and repeated measures (MMRM).

    The linear predictor is Xβ + Zb, where each level of a factor has its own effects b, drawn from
    a normal distribution whose covariance is estimated. With `residual` there are no effects, and
    the errors of one subject's visits have a covariance instead.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. A formula adds random terms in lme4's notation: (1 | g),
        (1 + x | g), (1 + x || g) for uncorrelated effects, (1 | a/b) for b within a, and
        (1 | a) + (1 | b) for crossed factors.
    groups : keys shaped like `weights`, a column's name, or a list of those
        Without such terms: the factors whose levels have a random intercept. With `residual`, the
        subjects.
    slopes : columns, or names or places among X's; or True for all of those
        Their coefficients vary by the first factor too, and are correlated with its intercept.
    on : keys shaped like `weights`, or a column's name
        With `residual`, each row's visit. A subject may miss any, and has each at most once.
    residual : {"unstructured", "ar1", "heterogeneous_ar1"}, optional
        The covariance of the visits: any at all; one variance, and a correlation ρᵏ for visits k
        steps apart; or that correlation, with a variance for each visit.
    visits : list, optional
        All of them, in order, a step apart. By default they are the distinct values of `on`, in
        the order of their numbers, dates or categories.
    reml : bool, optional
        A linear model maximises the restricted likelihood, unless this is False. The other
        families have only the plain one.
    family : {"gaussian", "binomial", "poisson", "negative_binomial"}
        With the identity, logit or log link. A binomial `y` is as for `glm`. Given the effects, a
        negative binomial's variance is μ + `dispersion`·μ², and each fit estimates its own.
    points : int, optional
        Of adaptive quadrature along each effect, for a model of trials or counts with one factor
        and up to three effects. One point is Laplace's method. By default that comes first, and
        25, 13 or 7 points take over in any fit whose estimates they would move by a fifth of a
        standard error. With more factors or effects, expectation propagation does so.
    offset : shaped like `weights`, or a column's name
        Added to the linear predictor, such as the logarithm of a count's exposure.
    max_iter : int
        The most Newton steps from each start.

    Returns
    -------
    MixedFit
        With Kenward and Roger's `df_terms`; and `variances` (a table), `sigma`, `icc` and
        `effects()`. A balanced design gets its exact tests; `tests="textbook"` gives lmerTest's, or
        lme4's z. `predict` adds the effects, which are 0 for a new level; it takes `groups=` and
        `slopes=` where a frame does not hold them, and `effects=False` for the population. A
        variance of zero or a correlation of ±1 is `BOUNDARY`. One level, or one row in each, is
        `TOO_FEW_ROWS`. Variances that the data cannot tell apart are NaN and `COV_UNDEFINED`.
        With `residual` it has `error_cov` and `visits`, and `clusters` counts the subjects.

    References
    ----------
    Bates, Mächler, Bolker and Walker (2015). Fitting linear mixed-effects models using lme4.
    Journal of Statistical Software 67(1), 1–48.

    Kuznetsova, Brockhoff and Christensen (2017). lmerTest package: tests in linear mixed effects
    models. Journal of Statistical Software 82(13), 1–26.

    Kenward and Roger (1997). Small sample inference for fixed effects from restricted maximum
    likelihood. Biometrics 53, 983–997.

    Jennrich and Schluchter (1986). Unbalanced repeated-measures models with structured covariance
    matrices. Biometrics 42, 805–820.

    Pinheiro and Chao (2006). Efficient Laplacian and adaptive Gaussian quadrature algorithms for
    multilevel generalized linear mixed models. Journal of Computational and Graphical Statistics
    15(1), 58–81.

    Hall, Johnstone, Ormerod, Wand and Yu (2018). Fast and accurate binary response mixed model
    analysis via expectation propagation. arXiv:1805.08423.

    Examples
    --------
    >>> y, g = [1, 2, 4, 6, 8, 9], ["a", "a", "b", "b", "c", "c"]
    >>> fit = mf.mixed("y ~ 1 + (1 | g)", {"y": y, "g": g})
    >>> fit.variances["variance"].round(6).tolist(), fit.df_terms.round(3)
    ([11.75, 1.0], array([2.]))
    >>> trial = {"y": [1, 2, 2, 5, 4, 4, 5, 9], "id": list("aabbccdd"), "week": [0, 6] * 4}
    >>> fit = mf.mixed("y ~ C(week)", trial, groups="id", on="week", residual="unstructured")
    >>> fit.error_cov.round(2).tolist(), fit.df_terms.round(3)
    ([[3.33, 4.33], [4.33, 8.67]], array([3., 3.]))
    """
    check_choice(family, "family", ("gaussian", "binomial", "poisson", "negative_binomial"))
    linear = family == "gaussian"
    reml = linear if reml is None else check_flag(reml, "reml")
    if reml and not linear:
        raise ValueError(f"reml=True is for a linear model; a {family} one has no REML.")
    if points is not None:
        check_count(points, "points", 1, _MOST_POINTS[1])
    plain = check_family(family, None, None, None)
    given = Options.of(SPEC, options, groups=groups, slopes=slopes, offset=offset, on=on)
    if residual is not None:
        if not linear or slopes is not None or points is not None:
            raise ValueError(
                "residual= is for a linear model with no random effects, so it takes no family=, "
                "slopes= or points=. For counts or yes-or-no at each visit, use mf.gee with corr=."
            )
        return fit_repeated(X, y, given, residual, visits, reml, check_max_iter(max_iter))
    if on is not None or visits is not None:
        raise ValueError("on= and visits= are for residual='unstructured' or 'ar1'; pass that too.")
    sample = read_sample(X, y, given)
    pattern, names = pattern_of(sample.effects, sample.data.named, reml, check_max_iter(max_iter))
    pattern = pattern._replace(calibrated=sample.options.calibrated)
    effects = len(pattern.blocks)
    integrates = not linear and has_grid(sample.effects)
    if points is not None and (linear or (points > 1 and not integrates)):
        raise ValueError(
            "points= is for a model of trials or counts with one factor, of up to three effects."
        )
    if points is not None and integrates:
        check_count(points, "points", 1, _MOST_POINTS[effects])
    automatic = points is None and not linear
    points = DEFAULT_POINTS[effects] if automatic and integrates else int(points or 1)
    how = Estimation(pattern, names, family_of(plain), points, automatic)

    def fit_counts(runner: Runner, data: Data, fits: np.ndarray | None = None) -> Tables:
        start = fit_plainly(runner, data, method_of(plain), glm.SPEC)
        return solve(runner, data, how, start, fits)

    @np.errstate(all="ignore")
    def fit(runner: Runner, data: Data) -> Tables:
        if not linear:
            tables = fit_counts(runner, data)
            if pattern.calibrated:
                refit = functools.partial(fit_counts, runner)
                add_infinite_roots(runner, data, tables, sample.effects, refit)
            return tables
        return solve(runner, less_offset(data), how)

    settings = {
        "family": family,
        "link": plain["link"],
        "method": ("REML" if reml else "ML") if linear else "Laplace",
    }
    if automatic or points > 1:
        settings["points"] = AUTOMATIC if automatic else str(points)
    undefined = [] if linear else ["sigma"]
    memory = partition_marks(sample)
    return finish(
        sample, run_in_slabs(sample, fit, 6), undefined=undefined, memory=memory, **settings
    )
