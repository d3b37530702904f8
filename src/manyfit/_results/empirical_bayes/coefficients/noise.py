"""The size s of each fit's noise.

An s from a few rows is itself noisy, and one that is small by chance would pass for a real
difference between the fits. So it is moderated (Smyth 2004), which leaves the noise a t
distribution on ν degrees of freedom, whose variance is ν / (ν − 2).
"""

from typing import NamedTuple

import numpy as np

from ...._engine.solving.covariance import LINEAR
from ...._spec import ERROR_FACTOR
from ...statistics import Statistics
from ..moderation import has_one_scale, is_moderated

_LEAST_SCALE = 1e-7  # of the median: a perfect fit's, where too many are perfect to moderate it
FEWEST_FOR_TREND = 30  # fits, from which a trend has all its knots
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
    if np.count_nonzero(statistics.error_scale > 0) < FEWEST_FOR_TREND:
        return None
    logs = with_typical(statistics.tables.log_weights / statistics.count)
    return logs if np.ptp(logs) > _SAME_WEIGHTS else None


def moderated(statistics: Statistics, own: Noise) -> Noise:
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
    found = squeeze(
        own.scales, np.where(estimated, own.df, 0), _weight_trend(statistics), robust=True
    )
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
    tables, described = plain.apply(False if trend is None else trend, True)
    return type(statistics)(tables, described.replace(shape=description.shape), statistics.threads)


def noise_of_rows(statistics: Statistics) -> Noise:
    """Each fit's `error_scale`, moderated."""
    has_sandwich = "meat" in statistics.tables.outputs
    is_fixed = has_sandwich and not np.any(abs(statistics.error_scale - 1) > 0)
    df = statistics.df_resid if has_sandwich else statistics.df_test
    own = Noise(statistics.error_scale, np.full(len(df), np.inf) if is_fixed else df)
    if not is_moderated(statistics):
        return moderated(statistics, own)
    has_scale = (own.scales > 0) & (own.df > 0)
    prior = np.median(own.scales[has_scale]), np.nanmedian(statistics.df_prior)
    return Noise(*np.where(has_scale, own, np.array(prior)[:, None]))


def error_factors(statistics: Statistics) -> np.ndarray | float:
    """The root mean square of those of a fit's terms, which undo a bias of its errors."""
    if ERROR_FACTOR.name not in statistics.tables.outputs:
        return 1.0
    known = np.isfinite(statistics.error_factor)
    squares = np.sum(statistics.error_factor**2, axis=1, where=known)
    return np.where(known.any(axis=1), np.sqrt(squares / known.sum(axis=1)), 1)
