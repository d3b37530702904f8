"""Families that are more spread out than others, or less.

Family f has the covariance AΣAᵀ, where A is lower triangular with exp(θ/2) on its diagonal and θ/2
below. A step of Fisher scoring gives each family an estimate of its θ with a known information, and
those are pooled like any coefficients. That is repeated, as in the penalised quasi-likelihood of
Breslow and Clayton (1993), Journal of the American Statistical Association 88, 9–25.
"""

from collections.abc import Callable

import numpy as np

from ...._engine.pvalues import tails
from ...._engine.runner import Runner
from .matrices import Evidence, Families, diagonals, places, project, solve, weigh

_FEWEST_FITS = 10  # the score of a smaller family is too far from normal, so it keeps Σ
_MOST_CORRELATED = 4  # terms; with more, A is diagonal, since the cost grows as their eighth power
_LEVEL = 0.01  # of the test that all families have Σ, which they keep unless it fails
_MOST_STEPS = 12
_LONGEST_STEP = 1.0  # of θ: beyond a factor of e, a variance is far from linear in it
_SETTLED = 0.2  # standard errors of θ, in the mean square


class _Stretches:
    """A's free cells. Those below its diagonal are in the units of Σ's standard deviations."""

    def __init__(self, spread: np.ndarray) -> None:
        terms = len(spread)
        self.spread = spread
        is_free = np.tri(terms) if terms <= _MOST_CORRELATED else np.eye(terms)
        self.rows, self.columns = np.nonzero(is_free)
        self.on_diagonal = self.rows == self.columns
        sizes = np.sqrt(np.diagonal(spread))
        self.units = np.nan_to_num(sizes[self.rows] / sizes[self.columns], posinf=0)

    def slopes(self, theta: np.ndarray) -> np.ndarray:
        """Of each cell by its θ."""
        return np.where(self.on_diagonal, np.exp(theta / 2), self.units) / 2

    def matrices(self, theta: np.ndarray) -> np.ndarray:
        found = np.zeros((len(theta), *self.spread.shape))
        cells = np.where(self.on_diagonal, np.exp(theta / 2), theta * self.units / 2)
        found[:, self.rows, self.columns] = cells
        return found

    def mean_spreads(self, theta: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Over independent normal errors in θ."""
        variances = np.minimum(variances, _LONGEST_STEP**2)
        stretches = self.matrices(theta + self.on_diagonal * variances / 2)
        spreads = stretches @ self.spread @ stretches.mT
        for row, own in zip(self.rows, (variances * ~self.on_diagonal).T, strict=True):
            spreads[:, row, row] += own * self.spread[row, row] / 4
        return spreads


def _score(
    runner: Runner, evidence: Evidence, families: Families, cells: _Stretches, theta: np.ndarray
) -> Evidence:
    """What each family says of the change that its θ needs.

    With r = W(b − μ) and T = ΣAᵀ, the score of A's cell [a, b] is the sum of r[a]·Tr[b] − TW[b, a],
    and its information with [c, d] that of TW[b, c]·TW[d, a] + W[a, c]·TWTᵀ[b, d]. Both are divided
    by any excess of the scores' variance, lest heavy tails pass for differences between families.
    """
    stretches = cells.matrices(theta)
    halves = cells.spread @ stretches.mT  # T
    weighed = weigh(runner, evidence, stretches @ halves, families.codes)
    projected = project(runner, weighed, families.means(runner, weighed), families.codes)
    weights = projected[:, places(evidence.terms)]
    own = halves[families.codes]
    once = own @ weights
    twice = once @ own.mT
    turned = np.einsum("fjk,fk->fj", own, weighed.scores)

    slopes = cells.slopes(theta)
    a, b = cells.rows, cells.columns
    scores = slopes[families.codes] * (weighed.scores[:, a] * turned[:, b] - once[:, b, a])
    first, second = np.tril_indices(len(a))
    a, b, c, d = a[first], b[first], a[second], b[second]
    products = once[:, b, c] * once[:, d, a] + weights[:, a, c] * twice[:, b, d]
    information = families.total(products) * slopes[:, first] * slopes[:, second]
    excess = np.fmax(np.sum(scores**2) / diagonals(information, theta.shape[1]).sum(), 1)
    return Evidence.of_sums(solve(runner, information / excess, families.total(scores) / excess))


def _differ(runner: Runner, changes: Evidence) -> bool:
    """The score test."""
    df = float(changes.rank.sum() - changes.rank.max())
    stat = np.array([np.sum(changes.values**2) / max(df, 1)])
    return df > 0 and tails(runner, stat, np.array([np.inf]), np.array([df]))[0] < _LEVEL


def family_spreads(
    runner: Runner,
    evidence: Evidence,
    families: Families,
    spread: np.ndarray,
    pool: Callable[[Evidence], tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Each family's covariance. `pool` gives the pooled θ and their covariances."""
    spreads = np.tile(spread, (families.count, 1, 1))
    is_large = families.sizes() >= _FEWEST_FITS
    if (count := int(is_large.sum())) < 2:
        return spreads
    fits = is_large[families.codes]
    evidence = evidence.take(fits)
    families = Families(np.cumsum(is_large)[families.codes[fits]] - 1, count)
    cells = _Stretches(spread)
    theta = np.zeros((count, len(cells.rows)))
    changes = _score(runner, evidence, families, cells, theta)
    if not _differ(runner, changes):
        return spreads

    for _ in range(_MOST_STEPS):
        pooled, covs = pool(changes.less(-theta))
        variances = np.diagonal(covs, 0, 1, 2)
        steps = pooled - theta
        theta += steps / np.maximum(np.abs(steps).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)
        if np.nanmean(steps**2 / variances) < _SETTLED**2:
            break
        changes = _score(runner, evidence, families, cells, theta)
    spreads[is_large] = cells.mean_spreads(theta, variances)
    return spreads
