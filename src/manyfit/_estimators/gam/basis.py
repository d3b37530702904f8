"""The columns of one smooth, on evenly spaced knots."""

import numpy as np

from .splines import cycles, mix_splines, wiggles

_MARGIN = 1e-3  # of the range, at each end


@np.errstate(all="ignore")
def smooth_columns(
    z: np.ndarray, low: np.ndarray, high: np.ndarray, size: int, slopes: bool = False
) -> np.ndarray:
    """On a first axis: z, and then the penalised ones. With `slopes`, their derivatives by z."""
    share = np.where(high > low, (z - low) / (high - low), np.where(np.isfinite(z), 0, np.nan))
    place = (share + _MARGIN) / (1 + 2 * _MARGIN)
    columns = np.empty((size - 1, *place.shape))
    columns[0] = 1 if slopes else z
    mix_splines(place.ravel(), wiggles(size), slopes, columns[1:].reshape(size - 2, place.size))
    if slopes:
        columns[1:] *= np.where(high > low, 1 / (high - low) / (1 + 2 * _MARGIN), 0)
    return columns


@np.errstate(all="ignore")
def cyclic_columns(z: np.ndarray, period: float, size: int, slopes: bool = False) -> np.ndarray:
    """The same for a cycle, which has only penalised ones. Its first knot is at z = 0."""
    place = np.mod(z, period) / period
    columns = np.empty((size - 1, *place.shape))
    mix_splines(place.ravel(), cycles(size), slopes, columns.reshape(size - 1, place.size))
    return columns / period if slopes else columns
