"""Generalised additive models. `kernel.py` states the model."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_choice, check_count, check_max_iter
from ..._engine.panels.dense import fit_densely
from ..._engine.profiles import drop_profiles
from ..._inputs.containers.source import INTERCEPT
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._results.inference.anova import Anova
from ..._results.inference.hypotheses import Test
from ..._spec import ITERATIONS, LIKELIHOOD, NEW_ROW, PREDICTS, WALD, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import with_some_regressor
from ..common import counted
from ..families.names import CANONICAL, FamilyName, canonical_family, canonical_range
from . import hypotheses
from .comparison import SmoothComparison
from .layout import Layout
from .reading import FIXED_SPLINES, read_smooths, take_smooths
from .results import AdditiveStatistics, SmoothPredictor
from .solving import Additive, fit_additive

_MOST_TERMS = 2000


class GAMFit(Fit):
    """What `mf.gam` returns."""

    df_effective = Statistic("The trace of the hat matrix.")
    df_smooths = Statistic("Each smooth's part of that, or each level's; 1 for a straight line.")
    iterations = Statistic("The steps taken.")

    _statistics: AdditiveStatistics

    def test(
        self,
        R: str | Mapping[str, float] | Values,
        q: ArrayLike = 0,
        *,
        alternative: Literal["two-sided", "greater", "less"] = "two-sided",
    ) -> Test:
        """The test that a smooth is flat; or, for linear terms, as `Fit.test`.

        The smooth's first 1, 2, 4, ... shapes, from the smoothest on, are each given an F test with
        no penalty, and the p-value allows for trying them all. Under `tests="textbook"` it is
        mgcv's test.

        Parameters
        ----------
        R : str, or as for `Fit.test`
            A smooth, such as "s(z)"; one level's curve, such as "s(z):arm[b]"; or a list of those
            and of linear terms.
        q, alternative
            For linear terms alone.

        Returns
        -------
        Test
            A smooth's `stat` and `df` are those of its most significant F, and its `estimate` is
            the fall in the residual sum of squares or the deviance that goes with it.

        References
        ----------
        Baraud, Huet and Laurent (2003). Adaptive tests of linear hypotheses by model selection.
        Annals of Statistics 31, 225–251.

        Wood (2013). On p-values for smooth components of an extended generalized additive model.
        Biometrika 100, 221–228.

        Examples
        --------
        >>> z = np.linspace(0, 6, 60)
        >>> fit = mf.gam("y ~ s(z)", {"z": z, "y": np.sin(z) + np.resize([1, -1], 60)})
        >>> print(f"{fit.test('s(z)').pvalue:.4f}")
        0.0002
        """
        if (hypothesis := hypotheses.read_hypothesis(self._statistics, R)) is None:
            return super().test(R, q, alternative=alternative)
        if np.any(np.not_equal(q, 0)) or alternative != "two-sided":
            raise ValueError("A smooth is tested against a flat curve; pass no q or alternative.")
        return hypotheses.test_smooths(self._statistics, hypothesis)

    def anova(self, type: Literal[1, 2, 3] = 2) -> Anova:
        """The test of each linear term and then of each curve, as `test` gives them.

        Parameters
        ----------
        type : {2, 3}
            As for `Fit.anova`, among the linear terms. All the curves stay in the model.

        Returns
        -------
        Anova

        Examples
        --------
        >>> z = np.linspace(0, 6, 60)
        >>> frame = {"z": z, "arm": ["a", "b"] * 30, "y": np.sin(z) + np.resize([1, 0, -1], 60)}
        >>> mf.gam("y ~ s(z, by=arm)", frame).anova().terms
        ('arm', 's(z):arm[a]', 's(z):arm[b]')
        """
        return hypotheses.anova(self._statistics, check_count(type, "type", 1, 3))


SPEC = Spec(
    "gam",
    "Additive model",
    PREDICTS | WALD | LIKELIHOOD | {"rss", "r2", "sigma", NEW_ROW, "anova"},
    (
        Output("df_effective", public=True, headline=True),
        Output("df_smooths", per="any", public=True),
        ITERATIONS,
        Output("ranges", per="any"),
        Output("knots", per="any"),
        Output("centres", per="regressor"),
        Output("shares", per="term"),
        Output("infinite", per="term", absent=0.0),  # not 0 for a term with no finite estimate
        Output("information", per="triangle", absent=math.nan),
        Output("scores", per="term", absent=math.nan),
        Output("ridges", per="term", absent=math.nan),
        Output("null_fits", per="any", absent=math.nan),
        Output("marks", per="any", absent=math.nan),
        Output("loglik", absent=math.nan),
        Output("deviance", absent=math.nan),  # for the textbook's comparison
    ),
    {"offset": "row", "smooth": "terms"},
    without=("intercept", "cov"),
    derives=AdditiveStatistics,
    predictor=SmoothPredictor,
    comparison=SmoothComparison,
    rewrites=take_smooths,
    response_range=canonical_range,
    returns=GAMFit,
)


def _check_family(family: Any) -> str:
    if isinstance(family, str) and family in get_args(FamilyName) and family not in CANONICAL:
        raise ValueError(
            f"family is {family!r}; mf.gam takes {', '.join(CANONICAL)}. mf.glm takes that one, "
            f"with {FIXED_SPLINES}."
        )
    return check_choice(family, "family", CANONICAL)


@estimator(SPEC)
def gam(
    X: Design,
    y: Values | None = None,
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian",
    *,
    smooth: Sequence[int | str] | Mapping[int | str, int | Mapping[str, Any]] = (),
    offset: PerRow | None = None,
    max_iter: int = 100,
    **options: Unpack[Keywords],
) -> GAMFit:
    """An additive model of linear terms and penalised splines, with smoothness chosen by REML.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `intercept` and `cov`. A formula marks a smooth as s(z) or s(z, k=20).
        s(hour, period=24) is a cycle. s(z, by=f) gives each level of a factor a curve with its own
        smoothness, and adds the factor itself.
    family : str
        "gaussian", "binomial" or "poisson", with the identity, logit or log link.
    smooth : columns' names or places, or a dict from those to k
        For arrays. Each is k cubic B-splines, by default 10, spaced evenly over each fit's own
        range, with a penalty on their second differences. Where the rows crowd into part of that
        range, knots at their quantiles are tried too, and cross-validation chooses. In place of k,
        a dict may give "k", "period" and "by", which is a column of 0 and 1 or a list of them.
    offset : shaped like `weights`, or a column's name
        Added to the linear predictor.
    max_iter : int
        The most Newton steps. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    GAMFit
        With `df_smooths` and `df_effective`, which `aic` and `bic` count as its parameters. Linear
        terms have errors and tests, and a smooth's terms, "s(z)[1]" and so on, have none:
        `test("s(z)")`, `anova` and `mf.compare` test it whole. A linear term with no finite
        estimate is NaN, in a fit that is `SEPARATED`, and has a test and a one-sided interval. The
        bands of `predict_interval` allow for the smoothing bias, on average over the range, and for
        a faint smooth's uncertain smoothness. Beyond the range a smooth goes straight on, unless it
        is a cycle.

    References
    ----------
    Eilers, P. H. C. and Marx, B. D. (1996). Flexible smoothing with B-splines and penalties.
    Statistical Science 11, 89-121.

    Wood, S. N., Goude, Y. and Shaw, S. (2015). Generalized additive models for large data sets.
    Journal of the Royal Statistical Society, Series C 64, 139-155.

    Examples
    --------
    >>> z = np.linspace(0, 6, 60)
    >>> mf.gam(z, np.sin(z) + np.resize([0.1, -0.1], 60), smooth=[0]).predict([1.5]).round(1)
    array([1.])
    """
    link = canonical_family({"family": _check_family(family)}).link
    sample, names = with_some_regressor(read_sample(X, y, Options.of(SPEC, options, offset=offset)))
    if not sample.data.intercept or not names:
        raise ValueError("mf.gam needs an intercept and a regressor.")
    layout = Layout(len(names), read_smooths(smooth, names, sample.source.coding))
    if layout.terms > _MOST_TERMS:
        raise ValueError(f"The model has {layout.terms:,} terms, and {_MOST_TERMS:,} is the most.")
    calibrated = sample.options.calibrated
    model = Additive(SPEC, layout, family, link, check_max_iter(max_iter), calibrated)
    fit = functools.partial(fit_additive, model)
    tables = fit_densely(
        sample.runner, counted(sample, sample.data), fit, layout.terms / len(names)
    )
    if not calibrated:
        drop_profiles(tables)
    undefined = [] if family == "gaussian" else ["rss", "r2", "sigma", NEW_ROW]
    terms = INTERCEPT, *layout.term_names(names)
    return finish(sample, tables, terms, undefined=undefined, family=family, **layout.settings())
