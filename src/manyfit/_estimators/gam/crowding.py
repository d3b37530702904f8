"""A second basis for a smooth whose rows crowd into a few of its evenly spaced intervals.

Its knots are at quantiles of the distinct values, as those of mgcv's cubic regression splines are.
Its splines are in a compressed z, so that a far row cannot stretch the last interval until the
other rows there have no freedom left. The straight line stays in z itself, and unpenalised.
"""

import functools

import numpy as np

from .splines import mix_uneven_splines, modes, wiggles

CENTRE, IQR, KNOTS = range(3)  # a fit's row of knots: z's median, its IQR, and the knots
_FEWEST_SPLINES = 5  # fewer have no inner knot to move


def knots_width(size: int) -> int:
    """The line takes the place of one spline."""
    return KNOTS + size - 3


def _is_crowded(z: np.ndarray, ends: np.ndarray, intervals: int) -> np.ndarray:
    """Whether the rows fill, in effect, under half the intervals: 1 / Σ share² counts them."""
    place = (z - ends[:, :1]) * (intervals / (ends[:, 1:] - ends[:, :1]))
    cells = np.where(np.isfinite(place), np.minimum(place, intervals - 1), intervals).astype(int)
    cells += (intervals + 1) * np.arange(len(z))[:, None]
    counts = np.bincount(cells.ravel(), minlength=len(z) * (intervals + 1))
    counts = counts.reshape(len(z), intervals + 1)[:, :-1]
    return 2 * counts.sum(axis=1) ** 2 < intervals * np.square(counts).sum(axis=1)


def _distinct_quantiles(z: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Of each row of z, which has at least two distinct values beside its gaps."""
    values = np.sort(z)
    values[:, 1:][values[:, 1:] == values[:, :-1]] = np.nan
    values.sort()
    last = np.count_nonzero(~np.isnan(values), axis=1)[:, None] - 1
    below = np.minimum((shares * last).astype(int), last - 1)
    low = np.take_along_axis(values, below, 1)
    high = np.take_along_axis(values, below + 1, 1)
    return low + (shares * last - below) * (high - low)


def find_knots(z: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    """A row for each fit, of NaN where z is not crowded. z is (fits, rows)."""
    table = np.full((len(z), knots_width(size)), np.nan)
    if size >= _FEWEST_SPLINES and (crowded := _is_crowded(z, ends, size - 3)).any():
        shares = np.append([0.25, 0.5, 0.75], np.linspace(0, 1, size - 3))
        quantiles = _distinct_quantiles(z[crowded], shares)
        table[crowded, CENTRE] = quantiles[:, 1]
        table[crowded, IQR] = quantiles[:, 2] - quantiles[:, 0]
        table[crowded, KNOTS:] = quantiles[:, 3:]
    return table


def _compressed(z: np.ndarray, table: np.ndarray) -> np.ndarray:
    """asinh(asinh(·)) of the standard score, which is under 8 for any float. Beyond the outer
    knots it follows its tangent.
    """
    inside = np.clip(z, table[..., KNOTS], table[..., -1])
    score = (inside - table[..., CENTRE]) / table[..., IQR]
    once = np.arcsinh(score)
    beyond = (z - inside) / table[..., IQR]
    return np.arcsinh(once) + beyond / np.hypot(1, score) / np.hypot(1, once)


def _compression(z: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The derivative of `_compressed`."""
    inside = np.clip(z, table[..., KNOTS], table[..., -1])
    score = (inside - table[..., CENTRE]) / table[..., IQR]
    return 1 / table[..., IQR] / np.hypot(1, score) / np.hypot(1, np.arcsinh(score))


@functools.lru_cache(16)
def _mixtures(splines: int) -> np.ndarray:
    """The wiggles, after a steady rise: that is no line in z, so it is penalised too."""
    return np.column_stack([np.arange(splines), wiggles(splines)])


def crowded_modes(size: int) -> np.ndarray:
    """As `modes`, for a smooth of this size. The rise is the first."""
    rotation = np.eye(size - 2)
    rotation[1:, 1:] = modes(size - 1)
    return rotation


def crowded_columns(
    z: np.ndarray, fits: np.ndarray, table: np.ndarray, slopes: bool = False
) -> np.ndarray:
    """The penalised columns, on a first axis, of a flat z whose values belong to these fits. With
    `slopes`, their derivatives by z.
    """
    knots = _compressed(table[:, KNOTS:], table[:, None])
    steps = np.arange(1, 4)
    before = knots[:, :1] - (knots[:, 1:2] - knots[:, :1]) * steps[::-1]
    after = knots[:, -1:] + (knots[:, -1:] - knots[:, -2:-1]) * steps
    mixtures = _mixtures(knots.shape[1] + 2)
    per_row = table[:, [CENTRE, IQR, KNOTS, -1]][fits]
    places = _compressed(z, per_row)
    columns = np.empty((mixtures.shape[1], len(z)))
    extended = np.ascontiguousarray(np.hstack([before, knots, after]))
    mix_uneven_splines(places, fits, extended, np.ascontiguousarray(mixtures), slopes, columns)
    return columns * _compression(z, per_row) if slopes else columns
