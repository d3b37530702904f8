"""From the candidates' criteria to each key's choice."""

import numpy as np

from ..._kernels.batch.results import (
    ALIASED,
    FAILED,
    INVALID_DATA,
    NO_RESIDUAL_DF,
    NOT_CONVERGED,
    SEPARATED,
    TOO_FEW_ROWS,
)

_TIED = 1e-10  # criteria that differ by a smaller share are those of one model, with aliased terms


def choose(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each key's candidate, or -1. Of equals it is that of fewest terms, and then the first."""
    least = np.fmin.reduce(values, axis=0)
    margin = _TIED * np.abs(np.nan_to_num(least, posinf=0, neginf=0))
    choices = np.where(values <= least + margin, sizes[:, None], np.inf).argmin(axis=0)
    return np.where(np.isnan(least), -1, choices)


def _shares_lost(values: np.ndarray) -> np.ndarray:
    """Of each candidate's comparisons with another, over all keys. No key's units can sway it."""
    lost = np.array([np.count_nonzero(own > values) for own in values])
    won = np.array([np.count_nonzero(own < values) for own in values])
    return np.where(lost + won, lost / np.maximum(lost + won, 1), 1)


def choose_defaults(values: np.ndarray, status: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For a key with no scores, the best over all keys of those that fitted it; otherwise -1.

    `status` is that of the fits. One that its rows barely determine comes after any other.
    """
    has_scores = ~np.isnan(values).all(axis=0)
    is_weak = status & (ALIASED | NO_RESIDUAL_DF | SEPARATED) > 0
    ranks = _shares_lost(values)[:, None] + 2 * is_weak  # a share is at most 1
    ranks[status & (FAILED | NOT_CONVERGED) > 0] = np.nan
    return np.where(has_scores | ~has_scores.any(), -1, choose(ranks, sizes))


def why_none(status: np.ndarray) -> np.ndarray:
    """For keys with no choice, from all their candidates' statuses."""
    could_be_judged = (status & (FAILED | NOT_CONVERGED | NO_RESIDUAL_DF) == 0).any(axis=0)
    reasons = np.bitwise_or.reduce(status, axis=0) & (INVALID_DATA | NOT_CONVERGED)
    return np.where(could_be_judged, INVALID_DATA, np.where(reasons, reasons, TOO_FEW_ROWS))
