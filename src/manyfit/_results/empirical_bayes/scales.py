"""Families that are more spread out than others, or less.

Family f has the covariance DΣD, where D is diagonal and holds exp(θ/2) for each term. A step of
Fisher scoring gives each family an estimate of its θ with a known information, and those are pooled
like any coefficients. That is repeated, as in the penalised quasi-likelihood of Breslow and Clayton
(1993), Journal of the American Statistical Association 88, 9–25.
"""

from collections.abc import Callable

import numpy as np

from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from .matrices import Evidence, Families, places, project, solve, triangles, weigh

_FEWEST_FITS = 10  # the score of a smaller family is too far from normal, so it keeps Σ
_LEVEL = 0.01  # of the test that all families have Σ, which they keep unless it fails
_MOST_STEPS = 12
_LONGEST_STEP = 1.0  # of θ: beyond a factor of e, a variance is far from linear in it
_SETTLED = 0.02  # of θ, in the mean square


def _scaled(spread: np.ndarray, logs: np.ndarray) -> np.ndarray:
    roots = np.exp(logs / 2)
    return roots[:, :, None] * spread * roots[:, None]


def _score(runner: Runner, evidence: Evidence, families: Families, spreads: np.ndarray) -> Evidence:
    """What each family says of the change that its θ needs.

    With r = W(b − μ), the score of θⱼ is ½·Σ[rⱼ(Σr)ⱼ − (ΣW)ⱼⱼ], and the information of θⱼ and θₖ
    is ¼·Σ[(ΣW)ⱼₖ(ΣW)ₖⱼ + Wⱼₖ(ΣWΣ)ⱼₖ].
    """
    weighed = weigh(runner, evidence, spreads, families.codes)
    projected = project(runner, weighed, families.means(runner, weighed), families.codes)
    weights = projected[:, places(evidence.terms)]
    own = spreads[families.codes]
    shares = own @ weights
    observed = weighed.scores * np.einsum("fjk,fk->fj", own, weighed.scores)
    scores = families.total(observed - np.diagonal(shares, 0, 1, 2)) / 2
    information = families.total(triangles(shares * shares.mT + weights * (shares @ own))) / 4
    return Evidence.of_sums(solve(runner, information, scores))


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
    if (count := np.count_nonzero(is_large)) < 2:
        return spreads
    fits = is_large[families.codes]
    evidence = evidence.take(fits)
    families = Families(np.cumsum(is_large)[families.codes[fits]] - 1, count)
    changes = _score(runner, evidence, families, spreads[is_large])
    if not _differ(runner, changes):
        return spreads

    logs = np.zeros((count, evidence.terms))
    for _ in range(_MOST_STEPS):
        pooled, covs = pool(changes.less(-logs))
        steps = np.clip(pooled - logs, -_LONGEST_STEP, _LONGEST_STEP)
        logs += steps
        if np.mean(steps**2) < _SETTLED**2:
            break
        changes = _score(runner, evidence, families, _scaled(spread, logs))
    variances = np.minimum(np.diagonal(covs, 0, 1, 2), _LONGEST_STEP**2)
    spreads[is_large] = _scaled(spread, logs + variances / 2)  # the mean of a log-normal
    return spreads
