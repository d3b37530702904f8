"""Pools fits whose information depends on their coefficients.

At its own estimate, a count that is high by chance seems more precise, and so does a slope that is
flat by chance, while a separated fit seems to say nothing. That would bias μ and shrink Σ. So each
fit's evidence is that of a scoring step from its pooled coefficients, and the two are found in
turn, as by Breslow and Clayton (1993) and by Lindstrom and Bates (1990). The score and the
information are averaged over those coefficients' errors, which removes most of the bias of those
methods (Ormerod and Wand 2012, Journal of Computational and Graphical Statistics 21, 2–17).
"""

from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.tables import unpack
from ..coefficients.evidence import Weighting
from ..coefficients.hierarchy import Shrunk, apply_hierarchy, learn_hierarchy
from ..coefficients.matrices import Evidence, Families, solve, whiten
from ..coefficients.spread import PRECISE_SPREAD, ROUGH_SPREAD

_MOST_PASSES = 60
_MOST_LEARNING = 15  # passes; a fit on the verge of being wild could change sides for ever
_SETTLED = 0.05  # standard errors, that a pass moves a fit's coefficients by
_UNSETTLED = 0.5  # a fit that still moves by as many has not converged
_NEARLY_ALL = 0.99  # once this share of the fits has settled, so have μ and Σ
_REGROWTH = 1.25  # of a step's share, in each pass that does not turn back


class LocalLikelihood:
    """Each fit's, of its coefficients in the common basis."""

    def start(self) -> Evidence:
        """Rough evidence, which needs no pooled coefficients."""
        raise NotImplementedError

    def near(self, coef: np.ndarray, cov: np.ndarray) -> Evidence:
        """For coefficients of this mean and covariance. It is empty where those are impossible."""
        raise NotImplementedError

    def safe_shares(self, steps: np.ndarray) -> np.ndarray | float:
        """How much of each step the evidence can be trusted for."""
        return 1.0


class ScoringStep(NamedTuple):
    """Of each fit's rows, as if their scale were 1."""

    information: np.ndarray  # packed
    scores: np.ndarray

    def evidence(
        self, runner: Runner, weighting: Weighting, coef: np.ndarray, rises: np.ndarray
    ) -> Evidence:
        """Of the step from `coef`, where the deviances exceed their least by these `rises`."""
        solved = solve(runner, self.information, self.scores)
        values = solved.values + whiten(solved.roots, coef)
        values[~np.isfinite(self.information).all(axis=1)] = np.nan
        excess = np.vecdot(solved.values, solved.values) - np.maximum(rises, 0)
        evidence = weighting.evidence(unpack(solved.roots, coef.shape[1]), values)
        return evidence._replace(excess=np.fmax(excess / weighting.errors**2, 0))


def _or_else(evidence: Evidence, earlier: Evidence) -> Evidence:
    is_empty = evidence.rank == 0
    evidence.roots[is_empty] = earlier.roots[is_empty]
    evidence.values[is_empty] = earlier.values[is_empty]
    return evidence


def _moves(found: Shrunk, coef: np.ndarray) -> np.ndarray:
    """In standard errors."""
    return np.nan_to_num((found.coef - coef) / np.sqrt(np.diagonal(found.cov, 0, 1, 2)))


def settle(
    runner: Runner, likelihood: LocalLikelihood, families: Families, has_level: bool
) -> tuple[Shrunk, Evidence, np.ndarray]:
    """The pooled fits, their last evidence, and whether each has failed to settle."""
    evidence = likelihood.start()
    hierarchy = learn_hierarchy(runner, evidence, families, has_level, ROUGH_SPREAD)
    found = apply_hierarchy(runner, evidence, families, hierarchy)
    coef = found.coef
    cov = found.cov
    shares = np.ones(len(coef))
    moves = np.zeros(coef.shape)
    is_learning = True
    for passes in range(1, _MOST_PASSES + 1):
        evidence = _or_else(likelihood.near(coef, cov), evidence)
        if is_learning:
            hierarchy = learn_hierarchy(
                runner, evidence, families, has_level, ROUGH_SPREAD, hierarchy
            )
        found = apply_hierarchy(runner, evidence, families, hierarchy)
        distance = np.quantile(np.abs(_moves(found, coef)).max(axis=1), _NEARLY_ALL)
        if is_learning and (distance < _SETTLED or passes == _MOST_LEARNING):
            is_learning = False
            hierarchy = learn_hierarchy(
                runner, evidence, families, has_level, PRECISE_SPREAD, hierarchy
            )
            found = apply_hierarchy(runner, evidence, families, hierarchy)

        before = moves
        moves = _moves(found, coef)
        if np.abs(moves).max() < _SETTLED:
            break
        steps = found.coef - coef
        turns_back = np.vecdot(moves, before) < -np.vecdot(before, before) / 2
        shares = np.where(turns_back, shares / 2, np.minimum(shares * _REGROWTH, 1))
        taken = np.fmin(shares, likelihood.safe_shares(steps))
        coef = coef + taken[:, None] * steps
        cov = cov + taken[:, None, None] * (found.cov - cov)
    return found, evidence, np.abs(moves).max(axis=1) > _UNSETTLED
