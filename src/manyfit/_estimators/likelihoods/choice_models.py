"""Models in which a case takes the alternative j of the highest utility, xⱼβ + εⱼ.

- The conditional logit has P(j) = exp(xⱼβ) / Σₖ exp(xₖβ) (McFadden, 1974).
- In the mixed logit some of β are independent normals, drawn once for each chooser. The likelihood
  is the mean, over draws, of the product of the logit's chances in all that chooser's cases.
- In the probit ε is normal, and its differences from the first alternative's have the covariance
  LLᵀ. So P(j) = P(εₖ − εⱼ < (xⱼ − xₖ)β for every rival k), which GHK simulates.

Train (2009) describes all three. A conditional logit's case may also have m successes, as a matched
set with several patients does. Their chance is exp(Σ xⱼβ) over the sum of that for every set of m
rows, which the recursion of Gail, Lubin and Rubinstein (1981) finds.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.laws import log_orthant
from ..._engine.tracing.programs import assemble, evaluate_program
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import exp, given, log, maximum, summed, symbol, where
from ..._engine.tracing.tangents import discrete, empirical
from ..._kernels.likelihood.sums import Likelihood
from .shared import fails_to_cancel, quasi_random

LEAST_SIMULATED = 4  # of a probit's alternatives
_MOST_CELLS = 60_000  # a wide row's alternatives times the square of the parameters
_MOST_STEPS = 100_000  # the same, times the most successes in a case
_LEAST_DIAGONAL = 1e-3  # of L
_SURE_LEAD = 30  # in standard deviations, over a rival that is not offered
_RETRIED = 0.25, 3.0, 10.0  # multiples of the standard deviations' starts
_FIRST_OPTIONS = 6  # of a case, and the cases of a chooser, that every row computes
_FIRST_CASES = 4
_CHUNK = 8  # rows are summed by chunks, whose size must not depend on the other fits' widths


class Choices(NamedTuple):
    regressors: int
    varying: tuple[int, ...]  # those whose coefficients are random
    offered: int  # a probit's alternatives; 0 for a logit
    counts: bool
    draws: int
    seed: int

    @property
    def takes_several(self) -> bool:
        """Whether a case may have several successes."""
        return not (self.varying or self.offered or self.counts)

    def points(self) -> np.ndarray:
        """Uniform, as (draws, dimensions). A model that is exact has none."""
        dimensions = self.offered - 2 if self.offered >= LEAST_SIMULATED else len(self.varying)
        return quasi_random(self.draws, self.seed, dimensions)


def runs(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted rows: each one's run of equal keys, and each run's first row."""
    new = np.logical_or.reduce([np.diff(key, prepend=np.nan) != 0 for key in keys])
    return np.cumsum(new) - 1, np.flatnonzero(new)


def _dot(a: Sequence, b: Sequence) -> Any:
    return summed(u * v for u, v in zip(a, b, strict=True))


def _pieces(values: Sequence, size: int) -> list[Sequence]:
    return [values[k : k + size] for k in range(0, len(values), size)]


def _growing_pieces(values: Sequence, first: int) -> list[Sequence]:
    """Each later one is computed only for the rows that reach it. Their edges are fixed, so that
    the order of a sum does not depend on the other fits' widths.
    """
    edges = [0, first]
    while edges[-1] < len(values):
        edges.append(edges[-1] * 3 // 2)
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _logit(coef: Sequence, options: Sequence[Sequence]) -> Any:
    """One case's log-likelihood. Each option has its regressors, its count, and 1 if offered."""
    first, *later = _growing_pieces(options, _FIRST_OPTIONS)

    def combined(join: Callable, value: Callable) -> Any:
        """Of all options. One that is not offered has the value 0."""
        parts = [functools.reduce(join, map(value, piece)) for piece in (first, *later)]
        parts[1:] = [
            where(piece[0][-1], part, 0) for piece, part in zip(later, parts[1:], strict=True)
        ]
        return functools.reduce(join, parts)

    def utility(option: Sequence) -> Any:
        return _dot(coef, option[:-2])

    largest = given(combined(maximum, utility))  # it cancels, so has no derivative
    total = combined(operator.add, lambda option: option[-1] * exp(utility(option) - largest))
    chosen = combined(operator.add, lambda option: option[-2] * utility(option))
    return chosen - combined(operator.add, lambda option: option[-2]) * (largest + log(total))


def _sum_over_sets(sums: list, count: Any, pieces: Sequence[Sequence], odds: Callable) -> Any:
    """The sum, over each set of `count` options, of the product of their odds.

    `sums` has that for sets of 0, 1, 2, ... among the options before these pieces.
    """
    piece, *later = pieces
    for option in piece:
        own = odds(option)
        sums = [1, *(kept + own * fewer for fewer, kept in itertools.pairwise(sums))]
    found = summed(where(count == k, total, 0) for k, total in enumerate(sums[2:], 2))
    if not later:
        return found
    return where(later[0][0][-1], _sum_over_sets(sums, count, later, odds), found)


def _exact_logit(coef: Sequence, options: Sequence[Sequence], most: int) -> Any:
    """As `_logit`, for a case of up to so many successes."""
    count = summed(option[-2] for option in options)
    chosen = _dot(coef, [summed(o[-2] * o[k] for o in options) for k in range(len(coef))])
    centre = given(chosen / count)  # it cancels, and makes the sum over the sets at least 1

    def odds(option: Sequence) -> Any:
        return where(option[-1], exp(_dot(coef, option[:-2]) - centre), 0)

    total = _sum_over_sets([1] + [0] * most, count, _growing_pieces(options, _FIRST_OPTIONS), odds)
    return where(count > 1, chosen - count * centre - log(total), _logit(coef, options))


def _panel_logit(coef: Sequence, cases: Sequence[Sequence]) -> Any:
    """One chooser's log-likelihood, over all their cases."""
    first, *later = _growing_pieces(cases, _FIRST_CASES)
    value = summed(_logit(coef, case) for case in first)
    for piece in later:
        is_there = summed(option[-2] for option in piece[0])
        value = value + where(is_there, summed(_logit(coef, case) for case in piece), 0)
    return value


def _probit(model: Choices, parameters: Sequence, columns: Sequence, draw: Callable) -> Any:
    """One case's log-likelihood, from β and L's cells, and the columns of `against_rivals`."""
    rivals = model.offered - 1
    count = model.regressors
    cells = iter([1, *parameters[count:]])
    factor = [[next(cells) if k <= j else 0 for k in range(rivals)] for j in range(rivals)]
    limits = []
    loadings = []  # of each εₖ − εⱼ, on independent standard normals
    for rival in _pieces(columns, count + 1 + rivals):
        lead = _dot(parameters[:count], rival[:count])
        offered, *contrast = rival[count:]
        loading = [_dot(contrast, column) for column in zip(*factor, strict=True)]
        loadings.append(loading)
        limits.append(where(offered, lead, _SURE_LEAD * np.sqrt(_dot(loading, loading))))
    return log_orthant(limits, lambda j, k: _dot(loadings[j], loadings[k]), draw)


def against_rivals(x: np.ndarray, offered: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A probit's columns, from x as (..., alternatives, regressors).

    For each rival k of the chosen j they are xⱼ − xₖ; whether k is offered; and the contrast that
    gives εₖ − εⱼ from the errors less the first one's.
    """
    size = offered.shape[-1] - 1
    rivals = np.arange(size) + (np.arange(size) >= chosen[..., None])
    chosen_x = np.take_along_axis(x, chosen[..., None, None], -2)
    errors = np.eye(size + 1)[:, 1:]
    parts = (
        chosen_x - np.take_along_axis(x, rivals[..., None], -2),
        np.take_along_axis(offered, rivals, -1)[..., None],
        errors[rivals] - errors[chosen][..., None, :],
    )
    return np.concatenate(parts, axis=-1).reshape(*chosen.shape, size * (x.shape[-1] + size + 1))


def _probit_likelihood(model: Choices, named: tuple) -> tuple[Likelihood, Refitting]:
    rivals = model.offered - 1
    builder = LikelihoodBuilder(rivals * (model.regressors + 1 + rivals), named)
    coef = [builder.parameter(None) for _ in range(model.regressors)]
    cells = [(j, k) for j in range(rivals) for k in range(j + 1)][1:]
    factor = [builder.parameter(None, _LEAST_DIAGONAL if j == k else -np.inf) for j, k in cells]
    value = _probit(model, coef + factor, builder.x, builder.draw)
    likelihood = builder.build(value, draws=model.points())
    parts = []
    if model.offered == 2:
        parts = discrete([value, log(-np.expm1(value))], builder.indices)
    elif model.offered < LEAST_SIMULATED:
        parts = [empirical(value, builder.indices)]
    return likelihood, Refitting(
        builder.tangent(likelihood, parts), bounded=True, empirical=rivals > 1, chances=rivals
    )


def _logit_likelihood(
    model: Choices, cases: int, options: int, successes: int, named: tuple
) -> tuple[Likelihood, Refitting]:
    from scipy.special import ndtri

    count = model.regressors
    builder = LikelihoodBuilder(cases * options * (count + 2), named)
    coef = [builder.parameter(None) for _ in range(count)]
    # All choosers share the points, so that neither their labels nor their order matter.
    for dimension, k in enumerate(model.varying):
        coef[k] = coef[k] + builder.parameter(None, 0) * builder.draw(dimension)
    rows = _pieces(builder.x, count + 2)
    if successes > 1:
        value = _exact_logit(coef, rows, successes)
    else:
        value = _panel_logit(coef, _pieces(rows, options))
    means = builder.starts[:count]
    sds = builder.starts[count:]
    retries = [[*means, *(multiple * sd for sd in sds)] for multiple in _RETRIED]
    likelihood = builder.build(
        value,
        draws=ndtri(model.points()),
        retries=retries if sds else [],
        held_first=range(count, len(builder.starts)),
    )
    return likelihood, Refitting(builder.tangent(likelihood), bounded=True)


@functools.lru_cache(32)
def choice_likelihood(
    model: Choices, cases: int, options: int, successes: int, named: tuple
) -> tuple[Likelihood, Refitting]:
    """Of a wide row with so many cases, each of so many options and successes."""
    parameters = model.regressors + len(model.varying)
    if successes > 1 and options * successes * (parameters + 1) ** 2 > _MOST_STEPS:
        raise ValueError(
            f"Cases of {options:,} rows and {successes:,} successes are too large for the exact "
            f"conditional logit of {parameters} terms. With so many in each case, an ordinary "
            "logit is nearly the same: mf.glm(..., family='binomial', absorb=case)."
        )
    if cases * options * parameters**2 > _MOST_CELLS:
        raise ValueError(
            f"The longest panel has {cases:,} cases and the largest case {options:,} alternatives, "
            f"which together are too many for {parameters} parameters. Sample the alternatives, "
            "or leave out panel=."
        )
    if model.offered:
        likelihood, method = _probit_likelihood(model, named)
    else:
        likelihood, method = _logit_likelihood(model, cases, options, successes, named)
    main = likelihood.programs.main._replace(chunk=_CHUNK)
    return likelihood._replace(programs=likelihood.programs._replace(main=main)), method


def _points_or_one(model: Choices) -> np.ndarray:
    points = model.points()
    return points if len(points) else np.zeros((1, 0))


def _logit_chances(model: Choices, case: np.ndarray, x: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Each row's, summed over the draws."""
    from scipy.special import ndtri

    _, firsts = runs(case)
    means = np.vecdot(x, coef[:, : model.regressors])
    sds = x[:, model.varying] * coef[:, model.regressors :]
    total = np.zeros(len(x))
    for point in _points_or_one(model):
        utilities = means + sds @ ndtri(point)
        odds = np.exp(utilities - np.maximum.reduceat(utilities, firsts)[case])
        total += odds / np.add.reduceat(odds, firsts)[case]
    return total


def _probit_chances(
    runner: Runner,
    model: Choices,
    case: np.ndarray,
    option: np.ndarray,
    x: np.ndarray,
    coef: np.ndarray,
) -> np.ndarray:
    """Each row's, as if it were the chosen one, summed over the draws."""
    wide = np.zeros((case[-1] + 1, model.offered, model.regressors + 1))
    wide[case, option] = np.column_stack([x, np.ones(len(x))])
    inputs = [*coef.T, *against_rivals(wide[case, :, :-1], wide[case, :, -1], option).T]
    points = _points_or_one(model)
    symbols = list(map(symbol, range(len(inputs))))
    terms = coef.shape[1]
    value = _probit(model, symbols[:terms], symbols[terms:], lambda k: symbol(len(inputs) + k))
    program = assemble([exp(value)], len(inputs) + points.shape[1])
    total = np.zeros(len(x))
    for point in points:
        total += evaluate_program(runner, program, [*inputs, *point])[0]
    return total


def probabilities(
    runner: Runner,
    model: Choices,
    keys: dict[str, np.ndarray],
    x: np.ndarray,
    coef: np.ndarray,
    dependences: Iterable[np.ndarray],
) -> np.ndarray:
    """Each row's. `keys` has each one's line of the batch, fit, case and any other keys.

    A case is NaN if its differences break a dependence, each of which is (places in T, fits).
    """
    chances = np.full(len(x), np.nan)
    usable = np.isfinite(x).all(axis=1) & (keys["fit"] >= 0)
    rows = np.flatnonzero(usable & np.isfinite(list(keys.values())).all(axis=0))
    if not len(rows):
        return chances
    case_keys = [key for name, key in keys.items() if name != "alternative"]
    rows = rows[np.lexsort([key[rows] for key in case_keys])]
    case, firsts = runs(*(key[rows] for key in case_keys))
    x = x[rows] - x[rows[firsts]][case]
    fits = keys["fit"][rows].astype(np.int64)
    if model.offered:
        option = keys["alternative"][rows].astype(np.int64)
        total = _probit_chances(runner, model, case, option, x, coef[fits])
    else:
        total = _logit_chances(model, case, x, coef[fits])
    for dependence in dependences:
        parts = [dependence[place, fits] * column for place, column in enumerate(x.T, 1)]
        total[fails_to_cancel(parts)] = np.nan
    chances[rows] = total / np.bincount(case, total)[case]
    return chances
