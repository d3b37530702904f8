"""Conjugate Bayesian regression. `_kernels/refit/shrink.py` has the posterior and the evidence."""

from typing import Any, Unpack

from ..._engine.data import Data
from ..._engine.tables import Tables
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._spec import ERRORS, NEW_ROW, PREDICTS, Output, Spec
from ..._types import Design, Values
from ..arguments import design_names
from ..common import first_squares, run, unpenalised
from ..shrinkage import fit_shrunk
from .joint import fit_jointly
from .priors import MatrixNormalInverseWishart, NormalInverseGamma, arrange_prior


class BayesFit(Fit):
    """What `mf.bayes` returns."""

    log_evidence = Statistic("The log marginal likelihood.")
    error_cov = Statistic("Under a joint prior, the errors' posterior mean covariance.")


SPEC = Spec(
    "bayes",
    "Bayesian regression",
    PREDICTS | ERRORS | {"rss", "sigma", "r2", NEW_ROW},
    (Output("log_evidence", public=True), Output("error_cov", per="any", public=True)),
    {"prior": "terms"},
    returns=BayesFit,
)


@estimator(SPEC)
def bayes(
    X: Design,
    y: Values | None = None,
    prior: NormalInverseGamma | MatrixNormalInverseWishart | None = None,
    **options: Unpack[Keywords],
) -> BayesFit:
    """The conjugate normal–inverse-gamma model.

    Parameters
    ----------
    X, y, **options
        As for `ols`, without `cov`. There may be more terms than rows.
    prior : NormalInverseGamma or MatrixNormalInverseWishart, optional
        By default flat, which gives the numbers of `ols`. The second joins the last axis of
        responses: a row with a gap in one is dropped from all, each has their joint
        `log_evidence`, and `error_cov` is their matrix.

    Returns
    -------
    BayesFit
        The coefficients' posterior is Student's t with `df_resid` degrees of freedom, centre
        `coef` and scale `stderr`. `conf_int` gives credible intervals and `predict_interval`
        predictive ones. `log_evidence` is the log marginal likelihood; NaN if the prior is
        improper.

    References
    ----------
    Zellner (1971). An Introduction to Bayesian Inference in Econometrics. Wiley.

    Examples
    --------
    >>> prior = mf.NormalInverseGamma(mean=0, precision=[0.01, 0.5], shape=1, scale=1)
    >>> mf.bayes([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], prior=prior).coef.round(3)
    array([1.161, 1.002])
    """
    prior = NormalInverseGamma() if prior is None else prior
    if not isinstance(prior, NormalInverseGamma | MatrixNormalInverseWishart):
        raise TypeError(
            f"prior is a {type(prior).__name__}; pass mf.NormalInverseGamma(mean, precision, "
            "shape, scale)."
        )
    sample = read_sample(X, y, Options.of(SPEC, options))
    terms = tuple(design_names(sample))
    if isinstance(prior, MatrixNormalInverseWishart):
        return finish(sample, fit_jointly(sample, prior, terms))
    arranged = arrange_prior(prior, terms, sample.data.width)

    def solve(data: Data, _: Any) -> Tables:
        fitted = first_squares(sample, unpenalised(data))
        return fit_shrunk(sample.runner, SPEC, data, fitted, arranged, shared=True)

    return finish(sample, run(sample, solve))
