"""Partial pooling, in the multivariate form of Fay and Herriot's (1979) model.

Fit i estimates β by b with covariance V. The β of a family have mean μ and covariance Σ
(`spread.py`, `scales.py`). The best linear predictor of β is b + B(μ − b), with B = V(V + Σ)⁻¹. The
families' means are estimates too, and are pooled with each other in the same way.

A fit that lies too far out to belong is *wild*. It keeps its own estimates of the terms that make
it so, one after another, until the rest belong (`own_terms.py`). Only those have a part in μ and Σ.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...._engine.pvalues import tails
from ...._engine.runner import Runner
from ...._engine.tables import unpack
from ...._inputs.formula.learned import REDUCTIONS
from ...._inputs.formula.partition import Partition
from .kernel import Priors, Weighed
from .matrices import Evidence, Families, diagonals, places, solve, triangles, update, weigh
from .own_terms import restore_terms, without_terms
from .scales import family_spreads
from .spread import PRECISE_SPREAD, Spread, estimate_spread

_SUSPECT = 5.0  # robust standard deviations, beyond which a fit stays out until it has been tested
_FALSE_ALARM = 0.01  # the chance that any fit of a normal sample is taken for wild
_NEAR = 2.0  # an F below this needs no test
_LEVEL_FIRST = 6.0  # 2·log 20: the prior odds that a wild fit is so by its level
_MOST_ROUNDS = 5
_ROUNDING = 1e-9
_MAD_OF_NORMAL = 0.6744897501960817
_COVERED = 0.95
_NORMAL_REACH = 1.959963984540054  # the standard deviations that hold that share
_MANY = 0.01  # a smaller share of wild fits takes next to nothing from an interval's coverage


class FamilyPrior(NamedTuple):
    means: np.ndarray  # μ, for each family
    mean_covs: np.ndarray  # their mean squared errors
    spreads: np.ndarray  # Σ, for each family
    shared: Spread


class Hierarchy(NamedTuple):
    """What is learned from all the fits."""

    prior: FamilyPrior
    widened: FamilyPrior | None  # with Σ's shortfall, if it has any
    kept: np.ndarray  # for each fit and term, whether it is the fit's own


class Shrunk(NamedTuple):
    coef: np.ndarray
    cov: np.ndarray  # the mean squared error
    borrowed: np.ndarray  # the part of that which is in proportion to Σ
    prior: FamilyPrior
    kept: np.ndarray


class _Tested(NamedTuple):
    is_wild: np.ndarray
    is_surely_wild: np.ndarray  # on its own degrees of freedom; if not, it may merely be noisy
    weighed: Weighed


def _screen(runner: Runner, evidence: Evidence, families: Families) -> tuple[np.ndarray, ...]:
    """By medians, which no few fits can move: those that may be wild, and a first Σ."""
    terms = evidence.terms
    weighed = weigh(runner, evidence, np.zeros((terms, terms)))
    own = solve(runner, weighed.weights, weighed.scores)
    suspects = ~np.isfinite(own.solutions).all(axis=1)
    start = np.zeros(terms)
    for k, variances in enumerate(diagonals(own.inverses, terms).T):
        known = (variances > 0) & (variances < np.inf) & np.isfinite(own.solutions[:, k])
        fits = np.flatnonzero(known)
        members = families.take(fits)
        coef = own.solutions[fits, k]
        medians = REDUCTIONS["median"](Partition(members.codes, families.count), coef)
        deviations = np.abs(coef - medians[members.codes])
        if (has_company := members.sizes()[members.codes] > 1).any():
            squared = (np.median(deviations[has_company]) / _MAD_OF_NORMAL) ** 2
            start[k] = max(squared, np.median(variances[fits]))
            suspects[fits] |= deviations > _SUSPECT * np.sqrt(start[k] + variances[fits])
    return suspects, np.diag(start)


def _pool_families(runner: Runner, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    pooled = draw_together(runner, evidence, Families.one(len(evidence.values)))
    return pooled.coef, pooled.cov


def _with_means(
    runner: Runner, evidence: Evidence, families: Families, spreads: np.ndarray, shared: Spread
) -> FamilyPrior:
    means = families.means(runner, weigh(runner, evidence, spreads, families.codes))
    if families.count == 1:
        mean_covs = means.inverses[:, places(evidence.terms)]
        return FamilyPrior(means.solutions, mean_covs, spreads, shared)
    return FamilyPrior(*_pool_families(runner, Evidence.of_sums(means)), spreads, shared)


def _estimate_prior(
    runner: Runner, evidence: Evidence, families: Families, start: np.ndarray, tolerance: float
) -> FamilyPrior:
    shared = estimate_spread(runner, evidence, families, start, tolerance)
    pool = functools.partial(_pool_families, runner)
    spreads = family_spreads(runner, evidence, families, shared.covariance, pool)
    return _with_means(runner, evidence, families, spreads, shared)


def _test(runner: Runner, evidence: Evidence, families: Families, prior: FamilyPrior) -> _Tested:
    """Bonferroni's test of each fit's distance from its family's mean, referred to F.

    The distance's variance is estimated, in part by the fit and in part by Σ, so it has
    Satterthwaite's degrees of freedom.
    """
    rank = evidence.rank
    spreads = prior.spreads + prior.mean_covs
    weighed = weigh(runner, evidence.less(prior.means[families.codes]), spreads, families.codes)
    squares = weighed.squares - evidence.excess
    wild = np.tile(~np.isfinite(squares), (2, 1))
    far = np.flatnonzero(~wild[0] & (squares > _NEAR * rank))
    scores = weighed.scores[far]
    between = np.einsum("fj,fjk,fk->f", scores, spreads[families.codes[far]], scores)
    of_noise = 1 - np.clip(between / squares[far], 0, 1)
    df_spread = max(prior.shared.df - evidence.terms + 1, 1)  # as in Hotelling's T²
    stat = squares[far] / rank[far] * df_spread / max(prior.shared.df, 1)
    for found, df_noise in zip(wild, (evidence.df, evidence.own_df), strict=True):
        df = 1 / (of_noise**2 / df_noise[far] + 1 / df_spread)
        pvalues = tails(runner, stat, df, rank[far].astype(float))
        found[far] = pvalues * np.count_nonzero(rank) < _FALSE_ALARM
    return _Tested(wild[0], wild[1], weighed)


def _furthest_terms(weighed: Weighed, fits: np.ndarray, has_level: bool) -> np.ndarray:
    """For each of these fits, the term whose keeping takes most from its squared distance."""
    scores = weighed.scores[fits]
    weights = diagonals(weighed.weights[fits], scores.shape[1])
    falls = np.where(weights > 0, np.nan_to_num(scores**2 / weights), -np.inf)
    if has_level:  # it wins a tie, as in a fit of one row, however large the two are
        falls[:, 0] = falls[:, 0] * (1 + _ROUNDING) + _LEVEL_FIRST
    return falls.argmax(axis=1)


def _find_wild(
    runner: Runner, evidence: Evidence, families: Families, prior: FamilyPrior, has_level: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The terms that each fit keeps, and the fits that are wild even without those.

    A fit that may merely be noisy keeps no more than its level, which costs it little.
    """
    kept = np.zeros(evidence.values.shape, bool)
    tested = _test(runner, evidence, families, prior)
    is_wild = tested.is_wild.copy()
    is_sure = tested.is_surely_wild
    can_keep = np.broadcast_to(evidence.can_keep, kept.shape)
    fits = np.arange(len(kept))
    for _ in range(evidence.terms):
        wild = np.flatnonzero(tested.is_wild)
        terms = _furthest_terms(tested.weighed, wild, has_level)
        keeps = is_sure[fits[wild]] | (has_level & (terms == 0))
        keeps &= can_keep[fits[wild], terms]
        if not len(fits := fits[wild[keeps]]):
            break
        kept[fits, terms[keeps]] = True
        rest = without_terms(runner, evidence.take(fits), kept[fits])
        tested = _test(runner, rest, families.take(fits), prior)
        is_wild[fits] = tested.is_wild
    return kept, is_wild


def _widen_unheard(found: Shrunk, deviations: np.ndarray, informs: np.ndarray) -> None:
    """A fit that says nothing may be as far out as others are, if those are many.

    So its variances are raised, in place, until its intervals would hold most fits' deviations.
    """
    if informs.all():
        return
    for term in np.flatnonzero(found.kept[informs].mean(axis=0) > _MANY):
        reach = np.quantile(np.abs(deviations[informs, term]), _COVERED)
        variances = found.cov[~informs, term, term]
        found.cov[~informs, term, term] = np.fmax(variances, (reach / _NORMAL_REACH) ** 2)


def _shrink(
    runner: Runner, evidence: Evidence, families: Families, prior: FamilyPrior, kept: np.ndarray
) -> Shrunk:
    """The errors are Prasad and Rao's (1990), in Datta and Lahiri's (2000) form for REML."""
    cells = places(evidence.terms)
    basis = np.eye(evidence.roots.shape[1])[cells]  # a symmetric matrix for each packed cell
    from_spread = 2 * np.tensordot(basis, prior.shared.uncertainty, ([0, 1], [1, 2]))
    priors = Priors(
        spreads=triangles(prior.spreads),
        mean_covs=triangles(prior.mean_covs),
        from_spread=np.ascontiguousarray(triangles(from_spread).T),
    )
    means = prior.means[families.codes]
    rest = without_terms(runner, evidence, kept)
    moves, covs, borrowed = update(runner, rest.less(means), priors, families.codes)
    found = Shrunk(means + moves, covs[:, cells], borrowed[:, cells], prior, kept)
    if kept.any():
        restore_terms(evidence, kept, found.coef, found.cov, found.borrowed)
        _widen_unheard(found, found.coef - means, evidence.rank > 0)
    return found


@np.errstate(all="ignore")
def learn_hierarchy(
    runner: Runner,
    evidence: Evidence,
    families: Families,
    has_level: bool,
    tolerance: float = PRECISE_SPREAD,
    earlier: Hierarchy | None = None,
) -> Hierarchy:
    """The terms should be in units that make the fits' information of a moderate size.

    If it `has_level`, the first is an intercept.
    """
    is_wild, start = _screen(runner, evidence, families)
    if earlier is not None:
        start = earlier.prior.shared.covariance
    kept = np.zeros(evidence.values.shape, bool)
    for _ in range(_MOST_ROUNDS):
        rest = without_terms(runner, evidence, kept)
        used = np.flatnonzero((rest.rank > 0) & ~is_wild)
        tame = rest.take(used), families.take(used)
        prior = _estimate_prior(runner, *tame, start, tolerance)
        start = prior.shared.covariance
        before = kept, is_wild
        kept, is_wild = _find_wild(runner, evidence, families, prior, has_level)
        if all(map(np.array_equal, (kept, is_wild), before)):
            break
    if not prior.shared.shortfall.any():
        return Hierarchy(prior, None, kept)
    widened = _with_means(runner, *tame, prior.spreads + prior.shared.shortfall, prior.shared)
    return Hierarchy(prior, widened, kept)


def _within_own(cov: np.ndarray, evidence: Evidence) -> None:
    """Cut each C to the fit's own covariance, in place, in any direction where it is larger.

    No prior leaves a fit less certain than it was. But the allowance for Σ's error is linear in
    that error, and so overshoots for a fit whose V is far smaller.
    """
    roots = unpack(evidence.roots, evidence.terms)
    ratios = roots.mT @ cov @ roots
    bounds = np.abs(ratios).sum(axis=2).max(axis=1)  # Gershgorin's, on their eigenvalues
    fits = np.flatnonzero((bounds > 1) & (bounds < np.inf))
    values, axes = np.linalg.eigh(ratios[fits])
    directions = cov[fits] @ roots[fits] @ axes
    cuts = np.where(values > 1, (values - 1) / values**2, 0)
    cov[fits] -= directions * cuts[:, None] @ directions.mT


@np.errstate(all="ignore")
def apply_hierarchy(
    runner: Runner, evidence: Evidence, families: Families, hierarchy: Hierarchy
) -> Shrunk:
    """If Σ may well be larger than its estimate, the errors are those under the larger one: the
    mean squared error of the best predictor there, and the square of the distance from that.
    """
    found = _shrink(runner, evidence, families, hierarchy.prior, hierarchy.kept)
    if hierarchy.widened is None:
        return found
    best = _shrink(runner, evidence, families, hierarchy.widened, hierarchy.kept)
    _within_own(best.cov, evidence)
    gaps = best.coef - found.coef
    return found._replace(cov=best.cov + gaps[:, :, None] * gaps[:, None], borrowed=best.borrowed)


def draw_together(
    runner: Runner, evidence: Evidence, families: Families, has_level: bool = False
) -> Shrunk:
    hierarchy = learn_hierarchy(runner, evidence, families, has_level)
    return apply_hierarchy(runner, evidence, families, hierarchy)
