"""Cox's proportional hazards model. `kernel.py` says how a fit proceeds."""

from typing import Unpack

import numpy as np

from ..._checks import check_flag, check_max_iter
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._pipelines.dispatch import estimator
from ..._results.finish import finish
from ..._results.fit import Fit, Statistic
from ..._spec import ITERATIONS, LIKELIHOOD, WALD, Output, Spec
from ..._types import Design, PerRow, Values
from ..likelihoods.calibration import PLAIN_ROOT
from ..likelihoods.results import LikelihoodTest
from .solving import MAX_ITER, solve
from .tables import BASELINE


class CoxFit(Fit):
    """What `mf.cox` returns."""

    events = Statistic("The number of rows that end in an event.")
    concordance = Statistic("Harrell's C: how often the higher risk of a pair has its event first.")
    null_loglik = Statistic("The log partial likelihood with every coefficient at zero.")
    iterations = Statistic("The steps taken.")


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
    {"event": "row", "strata": "level", "entry": "row", "offset": "row"},
    without=("intercept",),
    comparison=LikelihoodTest,
    returns=CoxFit,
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
    """Cox's proportional hazards model."""
    baseline = check_flag(baseline, "baseline")
    max_iter = check_max_iter(max_iter)
    own = {"event": event, "strata": strata, "entry": entry, "offset": offset}
    sample = read_sample(X, y, Options.of(SPEC, options, **own))
    sample = sample.replace(data=sample.data.replace(intercept=False))
    return finish(sample, solve(sample, max_iter, baseline))
