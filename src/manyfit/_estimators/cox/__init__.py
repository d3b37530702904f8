"""Cox's proportional hazards model. `kernel.py` says how a fit proceeds."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from ..._checks import check_flag, check_max_iter
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._spec import ITERATIONS, LIKELIHOOD, WALD, Output, Spec
from ..._types import Design, PerRow, Values
from ..likelihoods.calibration import PLAIN_ROOT
from .arguments import refuse_r_terms
from .results import CoxFit, HazardStatistics, HazardTest
from .scoring import HazardPredictor
from .solving import MAX_ITER, solve
from .tables import BASELINE


def _out_of_range(settings: Mapping[str, Any]) -> tuple[Callable, str]:
    """The causes of an invalid fit whose values are all finite."""
    return np.isfinite, "event is not 0 (censored) or 1, or a row's entry is later than its {}"


SPEC = Spec(
    "cox",
    "Cox proportional hazards",
    (WALD - {"scale"}) | LIKELIHOOD | {"predict", "marginal_effects", "anova"},
    (
        Output("events", public=True, whole=True, headline=True),
        Output("concordance", public=True, headline=True),
        Output("null_loglik", public=True),
        ITERATIONS,
        PLAIN_ROOT,
        BASELINE,
    ),
    {"event": "row", "strata": "combination", "entry": "row", "offset": "row"},
    without=("intercept",),
    dated=("entry",),
    returns=CoxFit,
    derives=HazardStatistics,
    predictor=HazardPredictor,
    comparison=HazardTest,
    response_range=_out_of_range,
    rewrites=refuse_r_terms,
)


@estimator(SPEC)
def cox(
    X: Design,
    y: Values | None = None,
    *,
    event: PerRow,
    strata: PerRow | None = None,
    entry: PerRow | None = None,
    offset: PerRow | None = None,
    baseline: bool = True,
    max_iter: int = MAX_ITER,
    **options: Unpack[Keywords],
) -> CoxFit:
    """Cox's proportional hazards model, with Efron's rule for tied events.

    Parameters
    ----------
    X, y, **options
        As for `ols`. `y` is the time of each row's event, or at which it was censored. The baseline
        hazard takes the intercept's place. `cov` is "classical", "HC0", "HC1" or `mf.Cluster`;
        weights that undo sampling need one of the last three.
    event : shaped like `weights`, or a column's name
        1 or True where the event happened, and 0 or False where the row was censored.
    strata : keys shaped like `weights`, a column's name, or a list of those, optional
        Each stratum, or each combination of the listed keys, has its own baseline hazard.
    entry : shaped like `weights`, or a column's name, optional
        A row is at risk after this time, and up to its `y`. Regressors that change over time take
        a row for each stretch. An event at its row's entry is left out, with a warning.
        It may be dates, if `y` is.
    offset : shaped like `weights`, or a column's name, optional
        Added to the log hazard.
    baseline : bool
        Whether to keep the baseline hazards, which `survival` needs. They take about as much
        memory as each fit's own copy of its events' rows would.
    max_iter : int
        The most Newton steps. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    CoxFit
        Its coefficients are log hazard ratios, and `predict` gives their sum xᵀβ. It has `events`,
        `concordance`, `survival` and `test_proportional`. Tests and intervals come from r*, the
        modified signed root of the likelihood ratio; `tests="textbook"` gives Wald's. A term along
        which the likelihood rises for ever is NaN, in a fit that is `SEPARATED`, but it has a test
        and a one-sided interval. A fit with no event is `TOO_FEW_ROWS`. The `auc` of its
        `score` is the new rows' concordance.

    References
    ----------
    Cox, D. R. (1972). Regression models and life-tables. Journal of the Royal Statistical Society
    B 34, 187-220.

    Efron, B. (1977). The efficiency of Cox's likelihood function for censored data. Journal of the
    American Statistical Association 72, 557-565.

    Lin, D. Y. and Wei, L. J. (1989). The robust inference for the Cox proportional hazards model.
    Journal of the American Statistical Association 84, 1074-1078.

    Pierce, D. A. and Bellio, R. (2015). Beyond first-order asymptotics for Cox regression.
    Bernoulli 21, 401-419.

    Examples
    --------
    >>> exposed, time, died = [1, 1, 0, 1, 0, 0], [1, 2, 3, 4, 5, 6], [1, 1, 1, 1, 0, 1]
    >>> mf.cox(exposed, time, event=died).coef.round(3)
    array([1.688])
    """
    baseline = check_flag(baseline, "baseline")
    max_iter = check_max_iter(max_iter)
    if event is None:
        raise TypeError("cox needs event=: 1 where the event happened, and 0 for a censored row.")
    own = {"event": event, "strata": strata, "entry": entry, "offset": offset}
    sample = read_sample(X, y, Options.of(SPEC, options, **own))
    sample = sample.replace(data=sample.data.replace(intercept=False))
    return finish(sample, solve(sample, max_iter, baseline))
