"""How a sandwich covariance departs from the model's own, with less noise than one fit's has."""

from typing import Any

import numpy as np

from ...._engine.solving.covariance import LINEAR
from ...._kernels.math.families import BINOMIAL, NEGATIVE_BINOMIAL, POISSON
from ...._spec import ERROR_FACTOR
from ...statistics import Statistics
from .matrices import places, upper_roots
from .noise import FEWEST_FOR_TREND, Noise, error_factors, moderated

_FEWEST_EVENTS = 5.0  # the usual bound, below which a count's variance is no estimate


def _sandwich_df(statistics: Statistics) -> np.ndarray:
    """A family of known scale is tested on infinitely many, but its sandwich is an estimate."""
    if statistics.family == LINEAR:
        return statistics.df_test
    units = statistics.tables.outputs.get("clusters", np.inf)
    return np.fmin(statistics.df_test, np.fmin(statistics.df_resid, units - 1))


def _size_and_shape(
    statistics: Statistics, kept: np.ndarray, trusted: Any, factors: Any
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
    df = np.where(is_known, _sandwich_df(statistics), 0)

    shapes = np.where(is_known[:, None, None], meat / sizes[:, None, None], 0)
    whole = is_known & kept.all(axis=1)
    usual = shapes[whole].mean(axis=0) if whole.any() else np.eye(terms)
    own = 1 / (1 + terms / df)[:, None, None]
    shapes = np.where(both, own * shapes + (1 - own) * usual, np.eye(terms))
    # HC3 is too large by about n / (n − p), which an error factor would undo.
    if statistics.description.cov == "HC3" and ERROR_FACTOR.name not in statistics.tables.outputs:
        sizes *= statistics.df_resid / statistics.count
    found = moderated(statistics, Noise(np.sqrt(sizes) * factors, df))
    return found, upper_roots(statistics.runner(), shapes)


def read_sandwiches(
    statistics: Statistics, noise: Noise, roots: np.ndarray
) -> tuple[Noise, np.ndarray]:
    """The sizes, with their error factors, and the shapes. `roots` are each fit's L.

    The sandwich of a few events is small where their weights are, or where the fit is steep, so it
    goes with the estimate. Such fits take the others' design effect, as from a generalised variance
    function (Wolter 2007, Introduction to Variance Estimation, chapter 7).
    """
    kept = np.diagonal(roots, 0, 1, 2) > 0
    factors = error_factors(statistics)
    if statistics.family.family not in (BINOMIAL, POISSON, NEGATIVE_BINOMIAL):
        sizes, shapes = _size_and_shape(statistics, kept, True, 1.0)
        return sizes._replace(scales=sizes.scales * factors), shapes

    sizes, shapes = _size_and_shape(statistics, kept, True, factors)
    information = np.nan_to_num(roots[:, 0, 0] / (noise.scales * sizes.scales)) ** 2
    events = information / roots.shape[1]  # for each term
    trusted = events >= min(_FEWEST_EVENTS, np.median(events[events > 0]))
    if not statistics.tables.has_intercept or np.count_nonzero(trusted) < FEWEST_FOR_TREND:
        return sizes, shapes
    return _size_and_shape(statistics, kept, trusted, factors)
