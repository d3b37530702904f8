"""Ordered logit and probit: P(y ≤ j) = F(cⱼ − xβ), for rising cuts c (McCullagh, 1980).

A row at level j has the likelihood F(cⱼ − xβ) − F(cⱼ₋₁ − xβ). The parameters are β, the first cut
and the gaps between the cuts, which are bounded below by zero. The correlations of ordered
variables use the same pieces.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice
from ..._engine.data import Data
from ..._engine.tracing.builder import LikelihoodBuilder, check_parameters
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import (
    absolute,
    exp,
    expit,
    given,
    log,
    log_between,
    log_expit,
    log_ndtr,
    maximum,
    minimum,
    ndtri,
    summed,
    where,
)
from ..._engine.tracing.tangents import CanonicalPart, discrete
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import Sample
from ..._kernels.batch.results import ALIASED, BOUNDARY, SEPARATED
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.rows.indices import Index
from ..._results.statistics import Statistics, cached
from ..._spec import ITERATIONS, Spec
from ..._types import Design, Values
from .calibration import PLAIN_ROOT
from .level_scores import LevelsPredictor
from .multinomial import LevelsFit
from .outcomes import Outcome, among_levels, read_levels
from .own_levels import calibrate_on_own_levels
from .results import IndexPredictor, LikelihoodTest
from .shared import DEFINED, conclude, inside_unit, maximise, prepared

_FAR = {"logit": 1e4, "probit": 200.0}  # stands for the outer cuts, which are infinite
_MOST_ENUMERATED = 12  # levels. The outcomes' derivatives grow as their cube
_TAILS: dict[str, Callable] = {"logit": log_expit, "probit": log_ndtr}


def marginal_cuts(builder: LikelihoodBuilder, chosen: list, link: str) -> list:
    """Those that give the levels their shares of a fit's rows."""
    below = itertools.accumulate(builder.mean(level) for level in chosen[:-1])
    shares = [inside_unit(share) for share in below]
    return [log(p / (1 - p)) if link == "logit" else ndtri(p) for p in shares]


def cut_indices(builder: LikelihoodBuilder, chosen: list, cuts: list) -> tuple[Any, Any]:
    """The cuts below and above a row's level, where it has them. They start at `cuts`.

    The parameters are the first cut and the gaps, which close where a fit lacks a level.
    """
    past = [builder.derive(summed(chosen[j:])) for j in range(1, len(chosen))]  # y ≥ j
    first = builder.free(cuts[0])
    gaps = [builder.free(b - a, 0) for a, b in itertools.pairwise(cuts)]
    below = builder.index([(first, None), *zip(gaps, past[1:], strict=True)])
    return below, builder.index([(first, None), *zip(gaps, past, strict=False)])


def within_cuts(
    builder: LikelihoodBuilder, chosen: list, below: Any, above: Any, link: str
) -> tuple[Any, Any]:
    """The ends of a row's interval, which is open for the lowest and the highest level."""
    lowest = builder.derive(chosen[0])
    highest = builder.derive(chosen[-1])
    return where(lowest, -_FAR[link], below), where(highest, _FAR[link], above)


def shares_between(link: str, *points: Any) -> list:
    """Each level's chance, from traced cuts less the index."""
    pairs = itertools.pairwise([-_FAR[link], *points, _FAR[link]])
    return [where(low >= high, 0, exp(log_between(_TAILS[link], low, high))) for low, high in pairs]


def level_outcomes(link: str, index: Any, cuts: list, indices: list) -> list[CanonicalPart]:
    """For r*, from the first cut and the gaps. With many levels the cuts count as canonical."""
    if len(cuts) >= _MOST_ENUMERATED:
        return []
    points = [cut - index for cut in itertools.accumulate(cuts)]
    tail = _TAILS[link]
    between = [log_between(tail, low, high) for low, high in itertools.pairwise(points)]
    return discrete([tail(points[0]), *between, tail(-points[-1])], indices)


def level_shares(predictor: IndexPredictor, link: str, cuts: np.ndarray, index: Any) -> np.ndarray:
    shares = functools.partial(shares_between, link)
    return np.moveaxis(predictor.evaluate_symbols(shares, *(cut - index for cut in cuts)), 0, -1)


def _log_logistic_between(low: Any, high: Any) -> Any:
    """The chance is F(high)·F(−low)·(1 − e^(low − high)), which takes one logarithm."""
    odds = exp(low - high)
    gap = low - high
    outer = (1 + exp(-absolute(high))) * (1 + exp(-absolute(low)))
    value = minimum(high, 0) - maximum(low, 0) + log((1 - odds) / outer)
    ratio = odds / (1 - odds)
    by_gap = given(-ratio, (gap, -ratio * (1 + ratio)))
    return given(value, (high, 1 - expit(high)), (low, -expit(low)), (gap, by_gap))


class _Probabilities(LevelsPredictor):
    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        settings = self.statistics.description.settings
        columns = self.columns(intercept=False)
        link = settings["link"]
        coef = self.coef(len(settings["levels"]))
        return level_shares(self, link, coef[len(columns) :], self.index(coef, columns))

    def indices(self) -> list[Index]:
        design = self.design()
        return [self.linear_index(design, False), *self.parameters()[len(design) :]]

    def indices_by_place(self) -> list[list[tuple[int, Any]]]:
        """The cuts stand in for an intercept."""
        return [[(0, 1.0), *super().indices_by_place()[0]]]

    def mean(self, *indices: Any) -> list:
        index, *cuts = indices
        link = self.statistics.description.settings["link"]
        return shares_between(link, *(cut - index for cut in cuts))


class _CutStatistics(Statistics):
    @cached
    def _unidentified(self) -> np.ndarray:
        """A dependence that involves the constant involves every cut."""
        unidentified = Statistics._unidentified.__get__(self).copy()
        fits = np.flatnonzero(self.has(ALIASED))
        involved = self.tables.take(fits).inverse_factors()[:, :, 0].any(axis=1)
        unidentified[fits[involved], self.description.inputs :] = True
        return unidentified

    @cached
    def _misleading(self) -> np.ndarray | None:
        """Slopes that a missing reference level has re-based take the cuts with them."""
        misleading = Statistics._misleading.__get__(self)
        slopes = self.description.inputs
        if misleading is not None:
            rebased = self.has(ALIASED) & misleading[:, :slopes].any(axis=1)
            misleading[:, slopes:] |= rebased[:, None] & self._unidentified[:, slopes:]
        return misleading


SPEC = Spec(
    "ordered",
    "Ordered regression",
    DEFINED | {"anova"},
    (ITERATIONS, PLAIN_ROOT),
    without=("intercept",),
    counts=True,
    labelled=True,
    response_range=among_levels,
    derives=_CutStatistics,
    predictor=_Probabilities,
    comparison=LikelihoodTest,
    returns=LevelsFit,
)


@functools.lru_cache(16)
def _likelihood(
    regressors: int, link: str, outcome: Outcome, named: tuple
) -> tuple[Likelihood, Refitting]:
    builder = LikelihoodBuilder(regressors, named)
    chosen = outcome.indicators(builder, builder.y)
    index = builder.linear(builder.basis([None, *builder.x]), [0] * regressors, skip=1)
    below, above = cut_indices(builder, chosen, marginal_cuts(builder, chosen, link))
    low, high = within_cuts(builder, chosen, below - index, above - index, link)
    value = (
        _log_logistic_between(low, high) if link == "logit" else log_between(log_ndtr, low, high)
    )
    # The coefficients are the basis's constant, the slopes, the first cut and the gaps.
    to_terms = np.eye(builder.coefficients)[1:]
    to_terms[regressors:, regressors + 1 :] = np.tri(len(chosen) - 1)
    to_terms[regressors:, 0] = -1  # the centred regressors' constant
    model = builder.build(value, to_terms=to_terms)
    cuts = [builder.value_of(p) for p in range(regressors, len(builder.starts))]
    indices = [index, *cuts] if regressors else cuts
    outcomes = level_outcomes(link, index, cuts, indices)
    return model, Refitting(
        builder.tangent(model, outcomes, indices), bounded=True, chances=len(cuts)
    )


@estimator(SPEC)
def ordered(
    X: Design,
    y: Values | None = None,
    link: Literal["logit", "probit"] = "logit",
    *,
    levels: Sequence | None = None,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> LevelsFit:
    """Ordered logit or probit: P(y ≤ j) = F(cutⱼ − xβ).

    Parameters
    ----------
    X, **options
        As for `multinomial`. The cuts take the intercept's place.
    y : numbers, or an ordered categorical; or text, with `levels`
        Each row's level.
    link : {"logit", "probit"}
        F is the logistic or the normal distribution function.
    levels : list, optional
        From lowest to highest.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    LevelsFit
        Its terms are the slopes and then the cuts, such as "low|high". `predict` gives the
        probabilities of `levels` on a last axis. If a fit lacks a middle level, the cuts about it
        meet, and it is `BOUNDARY`; the cut of an outer one is NaN, and the fit `SEPARATED`.

    References
    ----------
    McCullagh, P. (1980). Regression models for ordinal data. Journal of the Royal Statistical
    Society B, 42, 109–142.

    Examples
    --------
    >>> fit = mf.ordered([0, 0, 0, 0, 1, 1, 1, 1], [1, 1, 2, 3, 1, 2, 3, 3])
    >>> fit.terms, fit.coef.round(3) + 0
    (('x1', '1|2', '2|3'), array([1.099, 0.   , 1.099]))
    """
    check_choice(link, "link", _TAILS)
    sample, outcome = read_levels(X, y, Options.of(SPEC, options), levels, ordered=True)
    names = sample.source.names
    data = prepared(sample)
    terms = [*names, *map("|".join, itertools.pairwise(outcome.labels))]
    check_parameters(len(terms))

    def fit(sample: Sample, data: Data, outcome: Outcome) -> tuple[Maximised, Refitting]:
        model, method = _likelihood(data.width, link, outcome, tuple(data.named))
        return maximise(sample, data, model, len(names) + len(outcome.values) - 1, max_iter), method

    found, method = fit(sample, data, outcome)
    doubtful = found.tables.has(SEPARATED | BOUNDARY)
    calibrate_on_own_levels(sample, found, method, doubtful, [outcome], fit, cuts_are_terms=True)
    return conclude(sample, found.tables, terms, names, link=link, levels=list(outcome.labels))
