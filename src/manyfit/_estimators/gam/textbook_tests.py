"""The tests of curves that mgcv reports, which take the penalties as known.

Wood (2013, Biometrika 100) tests a curve's fitted values f with T = fᵀV⁻f, where V⁻ inverts their
Bayesian covariance to the rank r = tr(2F − F²), with F = (H + S)⁻¹H. For r = k + ν, and z the
standard scores along V's eigenvectors,

    T = z₁² + … + zₖ² + ν·zₖ₊₁² ± √(2ν(1 − ν))·zₖzₖ₊₁.

That is a sum of k + 1 χ² variables, whose weights are 1 but for the last two. The sign is
arbitrary, so the two p-values are averaged.
"""

import numpy as np

from ..._engine.pvalues import tails
from ..._engine.runner import Runner
from ..._engine.tables import Tables
from .working_model import Working

_ROUNDING = 1e-14  # of the largest eigenvalue
_NEARLY_WHOLE = 1e-4  # with a smaller ν, T is as good as χ², and the quadrature is not
_RADII = 24  # nodes of quadrature
_ANGLES = 12


def _covariance(tables: Tables, model: Working) -> np.ndarray:
    """(H + S)⁻¹, with zeros for aliased terms."""
    inverse = tables.inverse_factors()
    is_fitted = (np.diagonal(inverse, 0, 1, 2) > 0) & (model.information[:, :1, 0] > 0)
    inverse = np.where(is_fitted[..., None], inverse, 0)
    return inverse.mT @ inverse


def _ranks(model: Working, covariance: np.ndarray) -> np.ndarray:
    """Each term's part of tr(2F − F²), which is 1 − (VS)²ⱼⱼ."""
    shrinkage = covariance * model.ridges[:, None]
    ranks = 1 - np.vecdot(shrinkage, shrinkage.mT)
    return np.where(np.diagonal(covariance, 0, 1, 2) > 0, ranks, 0)


def whole_rank(tables: Tables) -> np.ndarray:
    """The r of all the terms, as (1, fits)."""
    model = Working.of(tables)
    return _ranks(model, _covariance(tables, model)).sum(axis=1)[None]


def _mixture_tail(
    runner: Runner, stat: np.ndarray, whole: np.ndarray, fraction: np.ndarray, df: np.ndarray
) -> np.ndarray:
    """Of T, for k = `whole`. It is a χ² on k + 1 degrees of freedom times the mean of the weights
    in a random direction, whose last two coordinates have a squared length of 1 − v² and an angle.
    """
    nodes, weights = np.polynomial.legendre.leggauss(_RADII)
    v = np.where(whole > 1, (nodes[:, None] + 1) / 2, 0)
    weights = weights[:, None] * v ** np.maximum(whole - 2, 0)
    cosines = np.cos((np.arange(_ANGLES) + 0.5) * np.pi / _ANGLES)[:, None, None]
    last_two = (1 + fraction + np.sqrt(1 - fraction**2) * cosines) / 2
    scaled = np.moveaxis(stat / (whole + 1) / (v**2 + (1 - v**2) * last_two), -1, 0)
    found = tails(runner, scaled, df, whole + 1).mean(axis=1)
    return np.vecdot(found, weights.T) / weights.sum(axis=0)


def test_fitted_values(
    runner: Runner, terms: list[int], gaussian: bool, tables: Tables
) -> np.ndarray:
    """As `test_stages`, for the hypothesis that these terms are zero. F is T over r, without the
    part whose sign is arbitrary.
    """
    model = Working.of(tables)
    covariance = _covariance(tables, model)
    block = np.ix_(np.arange(len(tables)), terms, terms)
    information = model.information[block]
    units = np.sqrt(np.diagonal(information, 0, 1, 2))
    units = np.where(units > 0, units, 1)[:, None]
    values, vectors = np.linalg.eigh(information / units / units.mT)
    root = np.sqrt(values.clip(0))[..., None] * vectors.mT * units
    variances, axes = (own[..., ::-1] for own in np.linalg.eigh(root @ covariance[block] @ root.mT))
    is_real = variances > _ROUNDING * variances[:, :1]
    scale = tables.outputs["error_scale"]
    fitted = np.vecdot(root, model.coef[:, None, terms])
    scores = np.vecdot(axes.mT, fitted[:, None]) / np.sqrt(variances) / scale[:, None]
    scores = np.pad(np.where(is_real, scores, 0), [(0, 0), (0, 1)])

    rank = np.minimum(_ranks(model, covariance)[:, terms].sum(axis=1), is_real.sum(axis=1)).clip(1)
    fraction, whole = np.modf(rank)
    stat = np.vecdot(scores**2, np.clip(rank[:, None] - np.arange(len(terms) + 1), 0, 1))
    stat[~is_real[:, 0]] = np.nan
    last_two = np.take_along_axis(scores, whole.astype(int)[:, None] + [-1, 0], 1)
    cross = np.sqrt(2 * fraction * (1 - fraction)) * last_two.prod(axis=1)
    df = tables.outputs["df_resid"] if gaussian else np.full(len(stat), np.inf)
    rounded = np.round(df).clip(1)
    mixed = (
        sum(_mixture_tail(runner, stat + s * cross, whole, fraction, rounded) for s in (-1, 1)) / 2
    )
    pvalue = np.where(fraction > _NEARLY_WHOLE, mixed, tails(runner, stat / rank, df, rank))
    return np.array([stat * scale**2, stat / rank, rank, df, pvalue])
