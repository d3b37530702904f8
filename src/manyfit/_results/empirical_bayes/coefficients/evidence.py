"""Reads from each fit's triangle what it says of its coefficients.

If XᵀWX = LLᵀ and the noise has size s, then Lᵀb / s is Lᵀβ / s plus standard normal noise. That
holds whatever the rank, so a fit with aliased terms or no spare row has its say.

An s from a few rows is itself noisy, and one that is small by chance would pass for a real
difference between the fits. So it is moderated (Smyth 2004), which leaves the noise a t
distribution on ν degrees of freedom, whose variance is ν / (ν − 2).
"""

from typing import NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.tables import Tables, unpack
from ...._kernels.batch.results import ALIASED, FAILED, NOT_CONVERGED
from ...._kernels.inference.model import DEPENDENT
from ...._spec import ERROR_FACTOR
from ...collinearity import design_factors, fitted_coordinates
from ...statistics import Statistics
from ..moderation import has_one_scale, is_moderated
from .matrices import Evidence, places, triangles, upper_roots

_LEAST_SCALE = 1e-7  # of the median: a perfect fit's, where too many are perfect to moderate it


class Noise(NamedTuple):
    scales: np.ndarray
    df: np.ndarray


def root_mean_square(scales: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Of t distributions."""
    return np.where(df > 2, scales / np.sqrt(1 - 2 / df), np.inf)


def own_df(statistics: Statistics) -> np.ndarray:
    """At least 1, so that a fit with no spare row can still be found wild."""
    return np.fmax(statistics.df_resid, 1)


def _moderated(own: Noise) -> Noise:
    """A fit that has no scale gets the others'."""
    from ..priors import squeeze  # it imports much of SciPy

    has_scale = np.isfinite(own.scales) & (own.df > 0)
    if (count := np.count_nonzero(own.scales[has_scale])) < 2:
        raise ValueError(f"pool needs two fits with standard errors, and there are {count}.")
    typical = np.median(own.scales[has_scale & (own.scales > 0)])
    estimated = has_scale & (own.df < np.inf)
    if np.count_nonzero(own.scales[estimated]) <= max(estimated.sum() / 2, 1):
        scales = np.where(has_scale, np.maximum(own.scales, _LEAST_SCALE * typical), typical)
        return Noise(scales, np.where(has_scale, own.df, own.df[has_scale].min()))
    found = squeeze(own.scales, np.where(estimated, own.df, 0), None, robust=True)
    return Noise(*np.where(has_scale & ~estimated, own, found))


def with_own_moderation(statistics: Statistics) -> Statistics:
    """Moderated in the estimator's own way, if it has one, as for a dispersion."""
    description = statistics.description
    moderation = description.spec.moderation
    can_moderate = has_one_scale(statistics) and not description.lacks("moderate")
    if moderation is None or not can_moderate or is_moderated(statistics):
        return statistics
    if np.count_nonzero(statistics.error_scale > 0) <= max(len(statistics.tables) / 2, 1):
        return statistics
    textbook = description.replace(tests="textbook")  # no test needs a wider prior
    plain = moderation(type(statistics)(statistics.tables, textbook, statistics.threads))
    tables, description = plain.apply(False, True)
    return type(statistics)(tables, description, statistics.threads)


def noise_of_rows(statistics: Statistics) -> Noise:
    """Each fit's `error_scale`, moderated."""
    has_sandwich = "meat" in statistics.tables.outputs
    is_fixed = has_sandwich and not np.any(abs(statistics.error_scale - 1) > 0)
    df = statistics.df_resid if has_sandwich else statistics.df_test
    own = Noise(statistics.error_scale, np.full(len(df), np.inf) if is_fixed else df)
    if not is_moderated(statistics):
        return _moderated(own)
    has_scale = (own.scales > 0) & (own.df > 0)
    prior = np.median(own.scales[has_scale]), np.nanmedian(statistics.df_prior)
    return Noise(*np.where(has_scale, own, np.array(prior)[:, None]))


def _sandwich(statistics: Statistics, kept: np.ndarray) -> tuple[Noise, np.ndarray]:
    """The root of the size of each M in a covariance scale²·TᵀMT, and an upper root of its shape.

    A shape from d degrees of freedom is noisy, or singular. So it is averaged with the mean shape,
    which counts as one degree of freedom for each term.
    """
    terms = kept.shape[1]
    size = statistics.tables.regressors + 1
    both = kept[:, :, None] & kept[:, None, :]
    meat = np.where(both, statistics.meat[:, places(size)[-terms:, -terms:]], 0)
    sizes = np.trace(meat, axis1=1, axis2=2) / kept.sum(axis=1)
    is_known = np.isfinite(statistics.tables.stderr).sum(axis=1) == kept.sum(axis=1)
    is_known &= np.isfinite(meat).all(axis=(1, 2)) & (sizes > 0) & (statistics.df_test > 0)
    df = np.where(is_known, statistics.df_test, 0)

    shapes = np.where(is_known[:, None, None], meat / sizes[:, None, None], 0)
    whole = is_known & kept.all(axis=1)
    usual = shapes[whole].mean(axis=0) if whole.any() else np.eye(terms)
    own = 1 / (1 + terms / df)[:, None, None]
    shapes = np.where(both, own * shapes + (1 - own) * usual, np.eye(terms))
    # HC3 is too large by about n / (n − p), which an error factor would undo.
    if statistics.description.cov == "HC3" and ERROR_FACTOR.name not in statistics.tables.outputs:
        sizes *= statistics.df_resid / statistics.count
    return _moderated(Noise(np.sqrt(sizes), df)), upper_roots(statistics.runner(), shapes)


def _error_factors(statistics: Statistics) -> np.ndarray | float:
    """The root mean square of those of a fit's terms, which undo a bias of its errors."""
    if ERROR_FACTOR.name not in statistics.tables.outputs:
        return 1.0
    known = np.isfinite(statistics.error_factor)
    squares = np.sum(statistics.error_factor**2, axis=1, where=known)
    return np.where(known.any(axis=1), np.sqrt(squares / known.sum(axis=1)), 1)


def _whitened(runner: Runner, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """L and Lᵀb. A direction in which a fit is infinite counts as aliased."""
    terms = tables.coef.shape[1]
    flags = np.where(tables.has(DEPENDENT), tables.flags | ALIASED, tables.flags)
    aliased = Tables(tables.results._replace(flags=flags), tables.outputs)
    roots = design_factors(runner, aliased)[:, -terms:, -terms:]
    if tables.power_basis is not None:
        return roots, fitted_coordinates(runner, tables)[:, -terms:]
    return roots, np.einsum("fjk,fj->fk", roots, np.nan_to_num(tables.coef))


def read_evidence(statistics: Statistics, of_rows: Noise) -> Evidence:
    """A fit that failed says nothing."""
    runner = statistics.runner()
    tables = statistics.tables
    terms = tables.coef.shape[1]
    roots, values = _whitened(runner, tables)
    usable = ~statistics.has(FAILED | NOT_CONVERGED)
    noise = of_rows
    if "meat" in tables.outputs:
        sizes, shapes = _sandwich(statistics, np.diagonal(roots, 0, 1, 2) > 0)
        noise = Noise(of_rows.scales * sizes.scales, 1 / (1 / of_rows.df + 1 / sizes.df))
        usable &= (np.diagonal(shapes, 0, 1, 2) > 0).all(axis=1)
        inverses = np.linalg.inv(np.where(usable[:, None, None], shapes, np.eye(terms)))
        roots = roots @ inverses.mT
        values = np.einsum("fjk,fk->fj", inverses, values)

    errors = (root_mean_square(*noise) * _error_factors(statistics))[:, None]
    roots = triangles(roots) / errors
    values = values / errors
    usable &= np.isfinite(roots).all(axis=1) & np.isfinite(values).all(axis=1)
    roots[~usable] = values[~usable] = 0
    if np.count_nonzero(roots.any(axis=1)) < 2:
        raise ValueError("These fits have too few spare rows between them to be pooled.")
    return Evidence(roots, values, noise.df, np.fmin(own_df(statistics), noise.df))


def in_basis(evidence: Evidence, upper: np.ndarray) -> Evidence:
    """The same about γ, where β = upper·γ."""
    return evidence._replace(roots=triangles(upper.mT @ unpack(evidence.roots, evidence.terms)))
