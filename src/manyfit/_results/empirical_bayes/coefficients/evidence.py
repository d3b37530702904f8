"""Reads from each fit's triangle what it says of its coefficients.

If XᵀWX = LLᵀ and the noise has size s, then Lᵀb / s is Lᵀβ / s plus standard normal noise. That
holds whatever the rank, so a fit with aliased terms or no spare row has its say.

An s from a few rows is itself noisy, and one that is small by chance would pass for a real
difference between the fits. So it is moderated (Smyth 2004), which leaves the noise a t
distribution on ν degrees of freedom, whose variance is ν / (ν − 2).
"""

from typing import Any, NamedTuple

import numpy as np

from ...._engine.runner import Runner
from ...._engine.solving.covariance import LINEAR
from ...._engine.tables import Tables, unpack
from ...._kernels.batch.results import ALIASED, FAILED, NOT_CONVERGED
from ...._kernels.inference.model import DEPENDENT
from ...._kernels.math.families import BINOMIAL, NEGATIVE_BINOMIAL, POISSON
from ...._spec import ERROR_FACTOR
from ...collinearity import design_factors, fitted_coordinates
from ...statistics import Statistics
from ..moderation import has_one_scale, is_moderated
from .matrices import Evidence, places, triangles, upper_roots

_LEAST_SCALE = 1e-7  # of the median: a perfect fit's, where too many are perfect to moderate it
_FEWEST_EVENTS = 5.0  # the usual bound, below which a count's variance is no estimate
_FEWEST_FOR_TREND = 30  # fits, from which a trend has all its knots
_SAME_WEIGHTS = 1e-6  # the range of the fits' mean log weights that is only rounding


class Noise(NamedTuple):
    scales: np.ndarray
    df: np.ndarray


def root_mean_square(scales: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Of t distributions."""
    return np.where(df > 2, scales / np.sqrt(1 - 2 / df), np.inf)


def with_typical(values: np.ndarray) -> np.ndarray:
    """The median, for a fit that has none."""
    known = np.isfinite(values)
    return np.where(known, values, np.median(values[known]))


def own_df(statistics: Statistics) -> np.ndarray:
    """At least 1, so that a fit with no spare row can still be found wild."""
    return np.fmax(statistics.df_resid, 1)


def _weight_trend(statistics: Statistics) -> np.ndarray | None:
    """Each GLM's mean log weight, if those differ.

    A fit with no event has no scale of its own, and under sampling weights that of the others is
    in proportion to theirs.
    """
    if statistics.family == LINEAR:
        return None
    if np.count_nonzero(statistics.error_scale > 0) < _FEWEST_FOR_TREND:
        return None
    logs = with_typical(statistics.tables.log_weights / statistics.count)
    return logs if np.ptp(logs) > _SAME_WEIGHTS else None


def _moderated(own: Noise, trend: np.ndarray | None) -> Noise:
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
    found = squeeze(own.scales, np.where(estimated, own.df, 0), trend, robust=True)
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
    # No test needs a wider prior.
    textbook = description.replace(tests="textbook", shape=(len(statistics.tables),))
    plain = moderation(type(statistics)(statistics.tables, textbook, statistics.threads))
    trend = _weight_trend(statistics) if statistics.family.free else None
    tables, moderated = plain.apply(False if trend is None else trend, True)
    return type(statistics)(tables, moderated.replace(shape=description.shape), statistics.threads)


def noise_of_rows(statistics: Statistics) -> Noise:
    """Each fit's `error_scale`, moderated."""
    has_sandwich = "meat" in statistics.tables.outputs
    is_fixed = has_sandwich and not np.any(abs(statistics.error_scale - 1) > 0)
    df = statistics.df_resid if has_sandwich else statistics.df_test
    own = Noise(statistics.error_scale, np.full(len(df), np.inf) if is_fixed else df)
    if not is_moderated(statistics):
        return _moderated(own, _weight_trend(statistics))
    has_scale = (own.scales > 0) & (own.df > 0)
    prior = np.median(own.scales[has_scale]), np.nanmedian(statistics.df_prior)
    return Noise(*np.where(has_scale, own, np.array(prior)[:, None]))


def _sandwich(
    statistics: Statistics, kept: np.ndarray, trusted: Any = True, factors: Any = 1.0
) -> tuple[Noise, np.ndarray]:
    """The root of the size of each M in a covariance scale²·TᵀMT, and an upper root of its shape.

    A shape from d degrees of freedom is noisy, or singular. So it is averaged with the mean shape,
    which counts as one degree of freedom for each term. A fit that is not `trusted` takes both from
    the others. The `factors` multiply the roots of the sizes before those are moderated.
    """
    terms = kept.shape[1]
    size = statistics.tables.regressors + 1
    both = kept[:, :, None] & kept[:, None, :]
    meat = np.where(both, statistics.meat[:, places(size)[-terms:, -terms:]], 0)
    sizes = np.trace(meat, axis1=1, axis2=2) / kept.sum(axis=1)
    is_known = np.isfinite(statistics.tables.stderr).sum(axis=1) == kept.sum(axis=1)
    is_known &= np.isfinite(meat).all(axis=(1, 2)) & (sizes > 0) & (statistics.df_test > 0)
    is_known &= trusted
    df = np.where(is_known, statistics.df_test, 0)

    shapes = np.where(is_known[:, None, None], meat / sizes[:, None, None], 0)
    whole = is_known & kept.all(axis=1)
    usual = shapes[whole].mean(axis=0) if whole.any() else np.eye(terms)
    own = 1 / (1 + terms / df)[:, None, None]
    shapes = np.where(both, own * shapes + (1 - own) * usual, np.eye(terms))
    # HC3 is too large by about n / (n − p), which an error factor would undo.
    if statistics.description.cov == "HC3" and ERROR_FACTOR.name not in statistics.tables.outputs:
        sizes *= statistics.df_resid / statistics.count
    moderated = _moderated(Noise(np.sqrt(sizes) * factors, df), _weight_trend(statistics))
    return moderated, upper_roots(statistics.runner(), shapes)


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


class Weighting(NamedTuple):
    """Turns what a model's own information says into evidence, with noise of size 1."""

    errors: np.ndarray  # the root mean square of each fit's noise
    inverses: np.ndarray | None  # of the roots of a sandwich's shapes
    df: np.ndarray
    own_df: np.ndarray

    def evidence(self, roots: np.ndarray, values: np.ndarray) -> Evidence:
        """From each L, as a square, and Lᵀb. A fit with any that is not finite says nothing."""
        if self.inverses is not None:
            roots = roots @ self.inverses.mT
            values = np.einsum("fjk,fk->fj", self.inverses, values)
        roots = triangles(roots) / self.errors[:, None]
        values = values / self.errors[:, None]
        usable = np.isfinite(roots).all(axis=1) & np.isfinite(values).all(axis=1)
        roots[~usable] = values[~usable] = 0
        return Evidence(roots, values, self.df, self.own_df)


def _sandwich_of_counts(
    statistics: Statistics, noise: Noise, roots: np.ndarray
) -> tuple[Noise, np.ndarray]:
    """That of a few events is small where their weights are, or where the fit is steep, so it goes
    with the estimate. Such fits take the others' design effect, as from a generalised variance
    function (Wolter 2007, Introduction to Variance Estimation, chapter 7).
    """
    kept = np.diagonal(roots, 0, 1, 2) > 0
    factors = _error_factors(statistics)
    sizes = _sandwich(statistics, kept, True, factors)[0]
    information = np.nan_to_num(roots[:, 0, 0] / (noise.scales * sizes.scales)) ** 2
    events = information / roots.shape[1]  # for each term
    trusted = events >= min(_FEWEST_EVENTS, np.median(events[events > 0]))
    if not statistics.tables.has_intercept or np.count_nonzero(trusted) < _FEWEST_FOR_TREND:
        return _sandwich(statistics, kept, True, factors)
    return _sandwich(statistics, kept, trusted, factors)


def _weighting(statistics: Statistics, noise: Noise, roots: np.ndarray) -> Weighting:
    inverses = None
    factors = _error_factors(statistics)
    if "meat" in statistics.tables.outputs:
        if statistics.family.family in (BINOMIAL, POISSON, NEGATIVE_BINOMIAL):
            sizes, shapes = _sandwich_of_counts(statistics, noise, roots)
            factors = 1.0
        else:
            sizes, shapes = _sandwich(statistics, np.diagonal(roots, 0, 1, 2) > 0)
        noise = Noise(noise.scales * sizes.scales, 1 / (1 / noise.df + 1 / sizes.df))
        is_regular = (np.diagonal(shapes, 0, 1, 2) > 0).all(axis=1)
        shapes[~is_regular] = np.eye(roots.shape[1])
        inverses = np.linalg.inv(shapes)
        inverses[~is_regular] = np.nan
    errors = root_mean_square(*noise) * factors
    return Weighting(errors, inverses, noise.df, np.fmin(own_df(statistics), noise.df))


def read_evidence(statistics: Statistics, of_rows: Noise) -> tuple[Evidence, Weighting]:
    """A fit that failed says nothing."""
    roots, values = _whitened(statistics.runner(), statistics.tables)
    weighting = _weighting(statistics, of_rows, roots)
    values[statistics.has(FAILED | NOT_CONVERGED)] = np.nan
    return weighting.evidence(roots, values), weighting


def in_basis(evidence: Evidence, upper: np.ndarray) -> Evidence:
    """The same about γ, where β = upper·γ."""
    return evidence._replace(roots=triangles(upper.mT @ unpack(evidence.roots, evidence.terms)))
