"""The multinomial logit: P(y = j) = exp(xβⱼ) / Σₖ exp(xβₖ), with β₀ = 0 (McFadden, 1974).

With pⱼ that probability, the derivatives of a row's log-likelihood by the indices xβⱼ are
1(y = j) − pⱼ, and its second derivatives are pⱼ·(pₖ − 1(j = k)).
"""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from ..._engine.tracing.builder import LikelihoodBuilder, check_parameters
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import exp, log, maximum, summed, where
from ..._inputs.options import Keywords, Options
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index, Summand
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, Values
from ..arguments import design_names
from .absent_levels import WithAbsentLevels, absent_levels, mark_absent, stand_ins
from .calibration import PLAIN_ROOT, calibrate
from .level_scores import LevelsPredictor
from .outcomes import Outcome, among_levels, read_levels
from .results import LikelihoodTest
from .shared import DEFINED, conclude, maximise, prepared

_IMPOSSIBLE = -1e300  # the log odds of a level that a fit lacks; −∞ would make its slopes NaN


class _Probabilities(LevelsPredictor):
    @np.errstate(all="ignore")
    def predict(self) -> np.ndarray:
        columns = self.columns()
        coef = self.coef(len(self.statistics.description.settings["levels"]))
        others = [self.index(b, columns) for b in np.split(coef, len(coef) // len(columns))]
        indices = np.stack([np.zeros_like(others[0]), *others], axis=-1)
        if (absent := absent_levels(self.statistics)).any():
            indices += self.rows.per_row(_IMPOSSIBLE * absent)
        odds = np.exp(indices - indices.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def indices(self) -> list[Index]:
        """Each level's log odds against one that its fit has, which the data identify."""
        absent = absent_levels(self.statistics)
        equations = [[], *self.equations(absent.shape[1] - 1)]
        if not absent.any():
            return equations
        references = stand_ins(absent)
        indices = []
        for equation, lacks in zip(equations, absent.T, strict=True):
            index = [Summand(self.rows.per_row(_IMPOSSIBLE * lacks))]
            index += self._times(equation, 1.0 * ~lacks)
            for level in np.unique(references):
                index += self._times(equations[level], -1.0 * (~lacks & (references == level)))
            indices.append(index)
        return indices

    def _times(self, index: Index, multiples: np.ndarray) -> Index:
        """With a multiple for each fit."""
        factor = self.rows.per_row(multiples)
        return [s._replace(values=factor * s.values, slope=factor * s.slope) for s in index]

    def mean(self, *indices: Any) -> list:
        largest = functools.reduce(np.maximum, indices)
        odds = [np.exp(index - largest) for index in indices]
        return [value / sum(odds) for value in odds]


def levels_in(fit: Any) -> tuple[str, ...]:
    """The response's levels, as text, in the order of `predict`'s last axis.

    References
    ----------
    McFadden, D. (1974). Conditional logit analysis of qualitative choice behavior. In P. Zarembka
    (ed.), Frontiers in Econometrics, 105–142. Academic Press.

    Examples
    --------
    >>> mf.multinomial([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabbc")).levels
    ('a', 'b', 'c')
    """
    return tuple(fit._statistics.description.settings["levels"])


class LevelsFit(Fit):
    """What `mf.multinomial` and `mf.ordered` return."""

    iterations = Statistic("The steps taken.")

    levels = property(levels_in)


SPEC = Spec(
    "multinomial",
    "Multinomial logit",
    DEFINED | {"anova"},
    (ITERATIONS, PLAIN_ROOT, Output("absent", per="any", absent=0)),
    without=(),
    counts=True,
    labelled=True,
    response_range=among_levels,
    derives=WithAbsentLevels,
    predictor=_Probabilities,
    comparison=LikelihoodTest,
    returns=LevelsFit,
)


def _starts(shares: list, regressors: int, intercept: bool) -> list[list]:
    """For each level after the first. ∞ holds a coefficient at zero: those of a level that the fit
    lacks and, if it lacks the first, those of the last that it has, which stands in for that.
    """
    reference = shares[0]
    free: list = []
    for share in reversed(shares[1:]):
        free.insert(0, (share > 0) * (reference > 0))
        reference = where(reference, reference, share)
    starts = []
    for is_free, share in zip(free, shares[1:], strict=True):
        slopes = [where(is_free, 0, np.inf)] * regressors
        log_odds = where(is_free, log(share / reference), np.inf)
        starts.append([log_odds, *slopes] if intercept else slopes)
    return starts


@functools.lru_cache(16)
def _likelihood(
    regressors: int, intercept: bool, outcome: Outcome, named: tuple
) -> tuple[Likelihood, Refitting]:
    """Its means are the levels' shares of the rows."""
    builder = LikelihoodBuilder(regressors, named)
    basis = builder.basis([None, *builder.x] if intercept else builder.x)
    chosen = list(map(builder.derive, outcome.indicators(builder, builder.y)))
    shares = [builder.mean(y) for y in chosen]
    indices = [builder.linear(basis, starts) for starts in _starts(shares, regressors, intercept)]
    largest = functools.reduce(maximum, indices, 0)  # taken out, so that no odds overflow
    odds = [
        exp(index - largest) * (share > 0)
        for index, share in zip((0, *indices), shares, strict=True)
    ]
    chosen_index = summed(y * index for y, index in zip(chosen[1:], indices, strict=True))
    value = chosen_index - largest - log(summed(odds))
    p = [level_odds * (1 / summed(odds)) for level_odds in odds[1:]]
    first = [y - chance for y, chance in zip(chosen[1:], p, strict=True)]
    second = [p[j] * (p[k] - (j == k)) for j in range(len(p)) for k in range(j + 1)]
    model = builder.build(value, (first, second))
    steps = ([1, *builder.x] if intercept else builder.x) * len(indices)
    return model, Refitting(builder.tangent(model, steps=steps), bounded=True, chances=len(indices))


@estimator(SPEC)
def multinomial(
    X: Design,
    y: Values | None = None,
    *,
    levels: Sequence | None = None,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> LevelsFit:
    """The multinomial logit: each level's log odds against the first are linear in X.

    Parameters
    ----------
    X, **options
        As for `ols`. `cov` is "classical", "HC0", "HC1" or a `Cluster`.
    y : numbers, text or categories
        Each row's level.
    levels : list, optional
        The first is the base. By default they are all that occur in the call, in sorted or
        declared order. A lazy call needs them, unless a formula's response is text.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    LevelsFit
        With the terms "level:term", level by level. `test("x")` and `anova` take a
        regressor in all levels, and `predict` gives the probabilities of `levels` on a last axis.
        A level that a fit lacks, or that X separates, has NaN terms, and the fit is `SEPARATED`.
        Tests and effects are then those of the levels that it has, even if it lacks the first.

    References
    ----------
    McFadden, D. (1974). Conditional logit analysis of qualitative choice behavior. In P. Zarembka
    (ed.), Frontiers in Econometrics, 105–142. Academic Press.

    Examples
    --------
    >>> fit = mf.multinomial([0, 0, 0, 0, 1, 1, 1, 1], list("aabcabbc"))
    >>> fit.terms[:2], fit.predict([1]).round(2)
    (('b:intercept', 'b:x1'), array([[0.25, 0.5 , 0.25]]))
    """
    sample, outcome = read_levels(X, y, Options.of(SPEC, options), levels, ordered=False)
    names = design_names(sample)
    data = prepared(sample)
    terms = [f"{level}:{name}" for level in outcome.labels[1:] for name in names]
    check_parameters(len(terms))
    model, method = _likelihood(data.width, data.intercept, outcome, tuple(data.named))
    found = maximise(sample, data, model, len(terms), max_iter)
    tables = found.tables
    absent = found.means[:, : len(outcome.labels)] == 0
    calibrate(sample.runner, found, method, left_out=absent[:, :1])  # each term needs the base
    mark_absent(tables, absent)
    return conclude(
        sample, tables, terms, names * (len(outcome.labels) - 1), levels=list(outcome.labels)
    )
