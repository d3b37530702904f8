"""What separated fits say of their infinite slopes.

Their triangles say nothing of those. But they are the fits whose slopes are steepest, so without
them the mean slope is too flat and Σ too small. An infinite slope still has a signed root r(θ). No
sample is more extreme than a separated one, so its tail probability Φ(±r) is in proportion to its
likelihood. As in `curvature.py`, the slope and curvature of that log-likelihood are averaged over
the pooled coefficient's error (Opper and Archambeau 2009, Neural Computation 21, 786–792).
"""

from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.tables import unpack
from ...._kernels.batch.results import FAILED, NOT_CONVERGED, SEPARATED
from ...statistics import Statistics
from .matrices import Evidence, diagonals, solve, triangles

_NODE = np.sqrt(3)  # in standard errors, of Gauss–Hermite quadrature at three points
_LONGEST_STEP = 3.0  # standard errors: a likelihood's tail is straight, and would allow any


class InfiniteSlopes(NamedTuple):
    """Arrays have a row for each of the `fits`."""

    fits: np.ndarray
    statistics: Statistics
    signs: np.ndarray  # of each term's infinity, or 0
    bases: np.ndarray  # from the pooled terms to the fitted ones

    @classmethod
    def of(cls, statistics: Statistics, evidence: Evidence, bases: np.ndarray) -> "InfiniteSlopes":
        """The evidence is in the fitted terms. Each direction that it lacks has one of them."""
        is_separated = statistics.has(SEPARATED) & ~statistics.has(FAILED | NOT_CONVERGED)
        fits = np.flatnonzero(is_separated & statistics.has_curved_roots)
        own = statistics.of_fits(fits)
        is_lacking = diagonals(evidence.roots[fits], evidence.terms) == 0
        is_lacking[:, 0] = False
        return cls(fits, own, np.sign(own.tables.coef) * is_lacking, bases[fits])

    def _normal_factors(self, coef: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slope's information, and that times the value that it points to."""
        from scipy.special import log_ndtr

        slopes = np.einsum("fjk,fk->fj", self.bases, coef)
        reach = _NODE * np.sqrt(np.einsum("fjk,fjk->fj", self.bases @ cov, self.bases))
        low, middle, high = (
            log_ndtr(-self.signs * self.statistics.roots_at(slopes + side * reach))
            for side in (-1, 0, 1)
        )
        score = (high - low) / (2 * reach)
        information = np.maximum((2 * middle - low - high) / reach**2, (score / _LONGEST_STEP) ** 2)
        sums = score + information * slopes
        return np.where(np.isfinite(sums), information, 0), np.where(np.isfinite(sums), sums, 0)

    def add_to(self, runner: Runner, evidence: Evidence, coef: np.ndarray, cov: np.ndarray) -> None:
        """In place, near coefficients of this mean and covariance."""
        if not len(fits := self.fits):
            return
        information, sums = self._normal_factors(coef[fits], cov[fits])
        roots = unpack(evidence.roots[fits], evidence.terms)
        products = roots @ roots.mT + self.bases.mT @ (information[:, :, None] * self.bases)
        totals = np.einsum("fjk,fk->fj", roots, evidence.values[fits])
        totals += np.einsum("fjk,fj->fk", self.bases, sums)
        solved = solve(runner, triangles(products), totals)
        evidence.roots[fits] = solved.roots
        evidence.values[fits] = solved.values
