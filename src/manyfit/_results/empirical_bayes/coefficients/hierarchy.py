"""Partial pooling, in the multivariate form of Fay and Herriot's (1979) model.

Fit i estimates β by b with covariance V. The β of a family have mean μ and covariance Σ
(`spread.py`, `scales.py`). The best linear predictor of β is b + B(μ − b), with B = V(V + Σ)⁻¹. The
families' means are estimates too, and are pooled with each other in the same way.

A fit that lies too far out to belong is *wild*. It has no part in μ or Σ, and keeps its own b.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...._engine.pvalues import tails
from ...._engine.runner import Runner
from ...._inputs.formula.learned import REDUCTIONS
from ...._inputs.formula.partition import Partition
from .kernel import Priors
from .matrices import Evidence, Families, diagonals, places, solve, triangles, update, weigh
from .scales import family_spreads
from .spread import Spread, estimate_spread

_SUSPECT = 5.0  # robust standard deviations, beyond which a fit stays out until it has been tested
_FALSE_ALARM = 0.01  # the chance that any fit of a normal sample is taken for wild
_NEAR = 2.0  # an F below this needs no test
_MOST_ROUNDS = 5
_MAD_OF_NORMAL = 0.6744897501960817


class FamilyPrior(NamedTuple):
    means: np.ndarray  # μ, for each family
    mean_covs: np.ndarray  # their mean squared errors
    spreads: np.ndarray  # Σ, for each family
    shared: Spread


class Shrunk(NamedTuple):
    coef: np.ndarray
    cov: np.ndarray  # the mean squared error
    borrowed: np.ndarray  # the part of that which is in proportion to Σ
    prior: FamilyPrior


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


def _learn(
    runner: Runner, evidence: Evidence, families: Families, start: np.ndarray
) -> FamilyPrior:
    spread = estimate_spread(runner, evidence, families, start)
    pool = functools.partial(_pool_families, runner)
    spreads = family_spreads(runner, evidence, families, spread.covariance, pool)
    means = families.means(runner, weigh(runner, evidence, spreads, families.codes))
    if families.count == 1:
        return FamilyPrior(
            means.solutions, means.inverses[:, places(evidence.terms)], spreads, spread
        )
    return FamilyPrior(*pool(Evidence.of_sums(means)), spreads, spread)


def _find_wild(
    runner: Runner, evidence: Evidence, families: Families, prior: FamilyPrior
) -> tuple[np.ndarray, np.ndarray]:
    """Bonferroni's test of each fit's distance from its family's mean, referred to F.

    The distance's variance is estimated, in part by the fit and in part by Σ, so it has
    Satterthwaite's degrees of freedom. Returns the fits that fail the test, and those that would
    on their own degrees of freedom alone. The rest may merely be noisier than they seem.
    """
    rank = evidence.rank
    spreads = prior.spreads + prior.mean_covs
    weighed = weigh(runner, evidence.less(prior.means[families.codes]), spreads, families.codes)
    wild = np.tile(~np.isfinite(weighed.squares), (2, 1))
    far = np.flatnonzero(~wild[0] & (weighed.squares > _NEAR * rank))
    scores = weighed.scores[far]
    between = np.einsum("fj,fjk,fk->f", scores, spreads[families.codes[far]], scores)
    of_noise = 1 - np.clip(between / weighed.squares[far], 0, 1)
    df_spread = max(prior.shared.df - evidence.terms + 1, 1)  # as in Hotelling's T²
    stat = weighed.squares[far] / rank[far] * df_spread / max(prior.shared.df, 1)
    for found, df_noise in zip(wild, (evidence.df, evidence.own_df), strict=True):
        df = 1 / (of_noise**2 / df_noise[far] + 1 / df_spread)
        pvalues = tails(runner, stat, df, rank[far].astype(float))
        found[far] = pvalues * np.count_nonzero(rank) < _FALSE_ALARM
    return wild[0], wild[1]


def _shrink(
    runner: Runner, evidence: Evidence, families: Families, prior: FamilyPrior, alone: np.ndarray
) -> Shrunk:
    """The errors are Prasad and Rao's (1990), in Datta and Lahiri's (2000) form for REML."""
    cells = places(evidence.terms)
    basis = np.eye(evidence.roots.shape[1])[cells]  # a symmetric matrix for each packed cell
    from_spread = 2 * np.tensordot(basis, prior.shared.uncertainty, ([0, 1], [1, 2]))
    priors = Priors(
        spreads=triangles(prior.spreads),
        widened=triangles(prior.spreads + prior.shared.shortfall),
        mean_covs=triangles(prior.mean_covs),
        from_spread=np.ascontiguousarray(triangles(from_spread).T),
    )
    means = prior.means[families.codes]
    found = update(runner, evidence.less(means), priors, families.codes, alone)
    return Shrunk(means + found.moves, found.covs[:, cells], found.borrowed[:, cells], prior)


@np.errstate(all="ignore")
def draw_together(runner: Runner, evidence: Evidence, families: Families) -> Shrunk:
    """The terms should be in units that make the fits' information of a moderate size."""
    informs = evidence.rank > 0
    wild, start = _screen(runner, evidence, families)
    for _ in range(_MOST_ROUNDS):
        used = np.flatnonzero(informs & ~wild)
        prior = _learn(runner, evidence.take(used), families.take(used), start)
        start = prior.shared.covariance
        before = wild
        wild, alone = _find_wild(runner, evidence, families, prior)
        if np.array_equal(wild, before):
            break
    return _shrink(runner, evidence, families, prior, alone)
