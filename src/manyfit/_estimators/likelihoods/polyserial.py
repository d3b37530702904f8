"""The polyserial correlation ρ, of a normal x with a normal that is seen only as the ordered y.

With z the standard score of x, and c the thresholds (Olsson, Drasgow and Dorans, 1982),

    P(y ≤ j | x) = Φ((cⱼ − ρ·z) / √(1 − ρ²)).

A row's likelihood is x's normal density times the chance of its level. It is fitted as an ordered
probit on z with the slope ρ / √(1 − ρ²). In that form it has one peak, and ±1 shows as a slope that
runs off.
"""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from ..._engine.data import Data
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import log, log_between, log_density, log_ndtr
from ..._engine.tracing.tangents import continuous
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import Sample
from ..._kernels.batch.results import BOUNDARY
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index, Summand
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, Values
from ..arguments import require_one_regressor
from .calibration import PLAIN_ROOT
from .level_scores import LevelsPredictor
from .ordered import (
    cut_indices,
    level_outcomes,
    level_shares,
    marginal_cuts,
    shares_between,
    within_cuts,
)
from .outcomes import Outcome, among_levels, read_levels
from .own_levels import calibrate_on_own_levels
from .results import WithCorrelations
from .shared import (
    DEFINED,
    NEARLY_ONE,
    change_terms,
    conclude,
    maximise,
    prepared,
    settle_correlation,
)
from .thresholds import THRESHOLDS, gaps_to_cuts, lacks_a_level, report_thresholds

_MARGIN = 2  # x's mean and standard deviation, which come before the cuts


class _GivenMeasurement(LevelsPredictor):
    has_delta_method = False  # the thresholds are no terms

    def indices(self) -> list[Index]:
        """The standardised x, ρ and the thresholds."""
        (x,) = self.design()
        mean, sd = self.per_row(self.statistics.tables.outputs["margin"])
        score = x._replace(values=(x.values - mean) / sd, slope=1 / sd)
        thresholds = [[Summand(cut)] for cut in self.per_row(self.statistics.thresholds)]
        return [[score], *self.parameters(), *thresholds]

    def mean(self, *indices: Any) -> list:
        score, rho, *thresholds = indices
        root = np.sqrt(1 - rho * rho)
        return shares_between("probit", *((cut - rho * score) / root for cut in thresholds))

    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        statistics = self.statistics
        (x,) = self.columns(intercept=False)
        (rho,) = self.coef(len(statistics.description.settings["levels"]))
        mean, sd = self.per_row(statistics.tables.outputs["margin"])
        root = np.sqrt(1 - rho.clip(-NEARLY_ONE, NEARLY_ONE) ** 2)
        cuts = self.per_row(statistics.thresholds) / root
        return level_shares(self, "probit", cuts, rho * (x - mean) / sd / root)


class PolyserialFit(Fit):
    """What `mf.polyserial` returns."""

    iterations = Statistic("The steps taken.")
    thresholds = Statistic("The cuts of each ordered variable's standard normal.")


SPEC = Spec(
    "polyserial",
    "Polyserial correlation",
    DEFINED - {"compare"},
    (ITERATIONS, PLAIN_ROOT, THRESHOLDS, Output("margin", per=_MARGIN)),
    without=("intercept",),
    counts=True,
    labelled=True,
    response_range=among_levels,
    vector=True,
    derives=WithCorrelations,
    predictor=_GivenMeasurement,
    returns=PolyserialFit,
)


@functools.lru_cache(16)
def _likelihood(outcome: Outcome, named: tuple) -> tuple[Likelihood, Refitting]:
    """Its parameters are the slope, x's mean and standard deviation, and the probit's cuts.

    Its closing means are x's own mean and standard deviation, and the marginal cuts.
    """
    builder = LikelihoodBuilder(1, named)
    (x,) = builder.x
    chosen = outcome.indicators(builder, builder.y)
    standard = builder.basis([None, x]).columns[1]
    centre = builder.mean(x)
    unit = builder.mean(standard * builder.derive(x))
    slope = builder.parameter(0)
    mean = builder.parameter(0)
    sd = builder.parameter(1, 0)
    z = (standard - mean) / sd
    cuts = marginal_cuts(builder, chosen, "probit")
    below, above = cut_indices(builder, chosen, cuts)
    low, high = within_cuts(builder, chosen, below - slope * z, above - slope * z, "probit")
    value = log_density(z) - log(sd * unit) + log_between(log_ndtr, low, high)
    to_terms = gaps_to_cuts(builder, slice(3, None))
    model = builder.build(value, to_terms=to_terms, closing=[centre, unit, *cuts])
    gaps = [builder.value_of(p) for p in range(1 + _MARGIN, len(builder.starts))]
    indices = [slope, mean, sd, *gaps]
    stages = level_outcomes("probit", slope * z, gaps, indices)
    if stages:
        stages.append(continuous(log_density(z), z, standard, indices))
    return model, Refitting(
        builder.tangent(model, stages, indices), bounded=True, chances=len(cuts)
    )


@estimator(SPEC)
def polyserial(
    x: Design,
    y: Values | None = None,
    *,
    levels: Sequence | None = None,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> PolyserialFit:
    """The correlation of a normal measurement with a normal that is seen as ordered levels.

    Parameters
    ----------
    x : (*batch, n) array or column; or a formula of one regressor
        The measurement.
    y, levels, max_iter, **options
        As for `ordered`.

    Returns
    -------
    PolyserialFit
        With the one term "rho", by full maximum likelihood, and `thresholds`. Its limits lie within
        ±1, where it is `BOUNDARY`. `predict` gives the levels' probabilities.

    References
    ----------
    Olsson, U., Drasgow, F. and Dorans, N. J. (1982). The polyserial correlation coefficient.
    Psychometrika, 47, 337–347.

    Examples
    --------
    >>> mf.polyserial([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 1, 1]).coef.round(2)
    array([0.79])
    """
    sample, outcome = read_levels(x, y, Options.of(SPEC, options), levels, ordered=True)
    require_one_regressor(sample)
    data = prepared(sample)

    def fit(sample: Sample, data: Data, outcome: Outcome) -> tuple[Maximised, Refitting]:
        model, method = _likelihood(outcome, tuple(data.named))
        return maximise(sample, data, model, 1, max_iter), method

    found, method = fit(sample, data, outcome)
    lacking = lacks_a_level(found.closing[:, None, _MARGIN:])
    if profiled := calibrate_on_own_levels(sample, found, method, lacking, [outcome], fit):
        profiled.knots[..., 0] = np.sin(np.arctan(profiled.knots[..., 0]))  # from slopes to ρ
    tables = found.tables
    slope = tables.coef.copy()
    secant = np.hypot(1, slope)  # 1 / √(1 − ρ²)
    change_terms(sample.runner, tables, slope / secant, secant[..., None] ** -3)
    settle_correlation(tables, 0)
    with np.errstate(all="ignore"):
        unit = np.where(tables.has(BOUNDARY)[:, None], np.abs(slope), secant)
        cuts = found.further[:, _MARGIN:] / unit
        report_thresholds(tables, cuts, found.closing[:, _MARGIN:])
    tables.outputs["margin"] = found.closing[:, :_MARGIN]
    return conclude(sample, tables, ["rho"], levels=list(outcome.labels))
