"""Fits that keep their own estimates of some terms, and are pooled in the others.

Such a fit has β = u + Aδ. Here u belongs to its family, A picks the terms that it keeps, and
nothing is assumed of δ. That is the mean-shift model of an outlier (Cook and Weisberg 1982,
Residuals and Influence in Regression, section 2.2.2). With the gain K = A(LᵀA)⁺, what the fit says
of u is (I − LᵀK)z, and given u its estimate of β is u + K(z − Lᵀu).
"""

import numpy as np

from ...._engine.runner import Runner
from ...._engine.tables import unpack
from .matrices import Evidence, solve, triangles

_ROUNDING = 1e-8  # of a term's row of L: no more than this is left if the kept terms span it


def _gains(roots: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """K. Most fits keep one term, which needs no factorisation."""
    rows = roots * kept[:, :, None]
    gains = np.nan_to_num(rows / np.sum(rows**2, axis=(1, 2), keepdims=True))
    has_several = kept.sum(axis=1) > 1
    gains[has_several] = np.linalg.pinv(rows[has_several].mT)
    return gains


def without_terms(runner: Runner, evidence: Evidence, kept: np.ndarray) -> Evidence:
    """What the fits say of u. `kept` is true for each fit's own terms."""
    if not len(fits := np.flatnonzero(kept.any(axis=1))):
        return evidence
    roots = unpack(evidence.roots[fits], evidence.terms)
    left = roots - roots @ roots.mT @ _gains(roots, kept[fits])
    is_spanned = np.abs(left).max(axis=2) <= _ROUNDING * np.abs(roots).max(axis=2)
    left[kept[fits] | is_spanned] = 0
    sums = np.einsum("fjk,fk->fj", left, evidence.values[fits])
    solved = solve(runner, triangles(left @ left.mT), sums)
    found = evidence._replace(roots=evidence.roots.copy(), values=evidence.values.copy())
    found.roots[fits] = solved.roots
    found.values[fits] = solved.values
    return found


def restore_terms(
    evidence: Evidence, kept: np.ndarray, coef: np.ndarray, cov: np.ndarray, borrowed: np.ndarray
) -> None:
    """From the estimates of u to those of β, in place. With B = I − KLᵀ, C becomes BCBᵀ + KKᵀ."""
    fits = np.flatnonzero(kept.any(axis=1))
    own = evidence.take(fits)
    roots = unpack(own.roots, own.terms)
    gains = _gains(roots, kept[fits])
    shrinkage = np.eye(own.terms) - gains @ roots.mT
    coef[fits] += np.einsum("fjk,fk->fj", gains, own.less(coef[fits]).values)
    cov[fits] = shrinkage @ cov[fits] @ shrinkage.mT + gains @ gains.mT
    borrowed[fits] = shrinkage @ borrowed[fits] @ shrinkage.mT
