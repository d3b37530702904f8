"""The tests of curves that mgcv reports, which take the penalties as known.

Wood (2013, Biometrika 100, 221–228) tests a curve's fitted values f with T = fᵀV⁻f, where V⁻
inverts their Bayesian covariance to the rank r = tr(2F − F²), with F = (H + S)⁻¹H. For r = k + ν,
and z the standard scores along V's eigenvectors,

    T = z₁² + … + zₖ² + ν·zₖ₊₁² ± √(2ν(1 − ν))·zₖzₖ₊₁.

That is a sum of k + 1 χ² variables, whose weights are 1 but for the last two. The sign is
arbitrary, so the two p-values are averaged.

A cycle has no unpenalised term, and is tested as a random effect (Wood 2013, Biometrika 100,
1005–1010). Then T = βᵀV⁻¹β, whose weights are the eigenvalues of V⁻¹ times β's sampling covariance.
"""

import numpy as np

from ..._engine.tables import Tables
from .weighted_squares import weighted_tail
from .working_model import Working

_ROUNDING = 1e-14  # of the largest eigenvalue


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


def _standard_axes(
    metric: np.ndarray, covariance: np.ndarray, coef: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The principal variances of the coefficients in this metric, from the largest down, and the
    coefficients along those axes. Both are 0 beyond the rank.
    """
    units = np.sqrt(np.diagonal(metric, 0, 1, 2))
    units = np.where(units > 0, units, 1)[:, None]
    values, vectors = np.linalg.eigh(metric / units / units.mT)
    root = np.sqrt(values.clip(0))[..., None] * vectors.mT * units
    variances, axes = (own[..., ::-1] for own in np.linalg.eigh(root @ covariance @ root.mT))
    is_real = variances > _ROUNDING * variances[:, :1]
    coordinates = np.vecdot(axes.mT, np.vecdot(root, coef[:, None])[:, None])
    return variances * is_real, coordinates * is_real


def _test_fitted_values(
    model: Working, covariance: np.ndarray, terms: list[int], scale: np.ndarray, df: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """T without the part whose sign is arbitrary, r, and the p-value."""
    block = np.ix_(range(len(df)), terms, terms)
    variances, along = _standard_axes(
        model.information[block], covariance[block], model.coef[:, terms]
    )
    scores = np.where(variances > 0, along / np.sqrt(variances) / scale[:, None], 0)
    scores = np.pad(scores, [(0, 0), (0, 1)])
    most = np.count_nonzero(variances, axis=1)
    rank = np.minimum(_ranks(model, covariance)[:, terms].sum(axis=1), most).clip(1)
    weights = np.clip(rank[:, None] - np.arange(len(terms) + 1), 0, 1)
    stat = np.where(most > 0, np.vecdot(scores**2, weights), np.nan)

    fraction, whole = np.modf(rank)
    last_two = whole.astype(int)[:, None] + [-1, 0]
    cross = np.sqrt(2 * fraction * (1 - fraction)) * np.take_along_axis(scores, last_two, 1).prod(1)
    spread = np.sqrt(1 - fraction**2)[:, None] * [1, -1]
    np.put_along_axis(weights, last_two, (1 + fraction[:, None] + spread) / 2, 1)
    weights = weights[:, : last_two.max(initial=0) + 1]
    pvalues = [weighted_tail(weights, np.abs(stat + own), df) for own in (-cross, cross)]
    return stat, rank, np.mean(pvalues, axis=0)


def _test_random_effects(
    model: Working, covariance: np.ndarray, terms: list[int], scale: np.ndarray, df: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same for terms that are all penalised."""
    block = np.ix_(range(len(df)), terms, terms)
    is_empty = ~covariance.any(axis=(1, 2), keepdims=True)
    precision = np.linalg.inv(covariance[block] + is_empty * np.eye(len(terms)))
    sampling = covariance[:, terms] @ model.information @ covariance[:, :, terms]
    weights, along = _standard_axes(precision, sampling, model.coef[:, terms])
    rank = np.count_nonzero(weights, axis=1)
    stat = np.where(rank > 0, np.vecdot(along, along) / scale**2, np.nan)
    return stat, rank, weighted_tail(weights, stat, df)


def test_as_mgcv(terms: list[int], has_lines: bool, gaussian: bool, tables: Tables) -> np.ndarray:
    """As `test_stages`, for the hypothesis that these terms are zero."""
    model = Working.of(tables)
    scale = tables.outputs["error_scale"]
    df = tables.outputs["df_resid"] if gaussian else np.full(len(scale), np.inf)
    test = _test_fitted_values if has_lines else _test_random_effects
    stat, rank, pvalue = test(model, _covariance(tables, model), terms, scale, df.round().clip(1))
    return np.array([stat * scale**2, stat / rank, rank, df, pvalue])
