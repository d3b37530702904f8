"""Tail areas of a signed root r, for a continuous response, from a few points of its profile.

To the same order as r*, the density of r is proportional to

    exp(−r²/2) · r/q  =  exp(−r²/2 − r·A),    where A = r* − r

(Barndorff-Nielsen, 1986), and Φ(r*) is Laplace's approximation to its integral. In a normal
regression that density is exactly Student's t for a coefficient, and χ² for the scale, whereas r*
fails if the regressors use up most of the rows. So it is integrated here. A is taken to be linear
in r between the points and beyond them, which makes each piece normal.
"""

import numpy as np

_NEAR_ZERO = 1e-3  # within this r, A is 0/0 to rounding
_LEAST_WIDTH = 0.25  # in r. A shorter piece takes the slope of A over all the points
# The bounds on a piece's precision, 1 + 2·dA/dr. In a normal regression it is about df / rows.
_LEAST_PRECISION = 0.01
_MOST_PRECISION = 4.0
_MOST_BEYOND = 0.1  # of the density, past the last point on a side
_LEAST_LOG_TAIL = -600.0  # a quantile of t is not computed beyond it


def _log_piece(
    height: np.ndarray, slope: np.ndarray, precision: np.ndarray, width: np.ndarray | float
) -> np.ndarray:
    """log ∫ exp(height + slope·x − precision·x²/2) dx from 0 to the width, less log √(2π)."""
    from scipy.special import log_ndtr

    root = np.sqrt(precision)
    low = -slope / root
    high = low + root * width
    flip = low + high > 0  # into the lower tail, for its digits
    upper = log_ndtr(np.where(flip, -low, high))
    lower = log_ndtr(np.where(flip, -high, low))
    return height + 0.5 * low**2 - np.log(root) + upper + np.log(-np.expm1(lower - upper))


def _tamed(r: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Going outwards from r = 0, keep the slope of A within what the precision's bounds allow.

    Where a likelihood levels off, as a truncated law's does, q is lost to rounding.
    """
    shifts = shifts.copy()
    slopes = (np.array([_LEAST_PRECISION, _MOST_PRECISION]) - 1) / 2
    centre = np.where(np.isnan(shifts), np.inf, np.abs(r)).argmin(axis=1)
    places = np.arange(r.shape[1])
    for order in places, places[::-1]:
        inner_r = inner_shift = np.full(len(r), np.nan)
        for k in order:
            ends = inner_shift + slopes[:, None] * (r[:, k] - inner_r)
            lowest = ends.min(axis=0)
            highest = ends.max(axis=0)
            shift = np.where(shifts[:, k] < lowest, lowest, shifts[:, k])
            shifts[:, k] = np.where(shift > highest, highest, shift)
            is_inner = ((k == centre) | ~np.isnan(inner_r)) & ~np.isnan(shift)
            inner_r = np.where(is_inner, r[:, k], inner_r)
            inner_shift = np.where(is_inner, shifts[:, k], inner_shift)
    return shifts


def _log_masses(r: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
    """Below the first point, between each two, and above the last. Each row of r rises."""
    near_zero = np.abs(r) < _NEAR_ZERO
    shifts = _tamed(r, np.where(near_zero, np.nan, log_ratio / r))  # A
    heights = -0.5 * r**2 - np.where(near_zero, 0, r * shifts)
    widths = np.diff(r)
    overall = np.nan_to_num((shifts[:, -1:] - shifts[:, :1]) / (r[:, -1:] - r[:, :1]))
    rises = np.diff(shifts) / widths
    rises = np.where((widths > _LEAST_WIDTH) & np.isfinite(rises), rises, overall)
    precision = np.clip(1 + 2 * rises, _LEAST_PRECISION, _MOST_PRECISION)
    slopes = np.diff(heights) / widths + 0.5 * precision * widths  # at each piece's start
    between = np.where(widths > 0, _log_piece(heights[:, :-1], slopes, precision, widths), -np.inf)

    last_piece = (widths > 0).cumsum(axis=1).argmax(axis=1, keepdims=True)
    outer = np.hstack([precision[:, :1], np.take_along_axis(precision, last_piece, 1)])
    ends = [0, -1]
    outwards = np.array([1, -1]) * (0.5 * (1 + outer) * r[:, ends] + np.nan_to_num(shifts[:, ends]))
    tails = _log_piece(heights[:, ends], outwards, outer, np.inf)
    return np.hstack([tails[:, :1], between, tails[:, 1:]])


def _filled(r: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
    """Far out q may change its sign. Such a point takes the A of the nearest in r that has one."""
    shifts = log_ratio / r
    profile, point = np.nonzero(np.isfinite(r) & ~np.isfinite(log_ratio))
    lost = r[profile, point]
    has_shift = np.isfinite(shifts[profile]) & (np.abs(r[profile]) >= _NEAR_ZERO)
    nearest = np.where(has_shift, np.abs(r[profile] - lost[:, None]), np.inf).argmin(axis=1)
    filled = log_ratio.copy()
    filled[profile, point] = lost * shifts[profile, nearest]
    return filled


@np.errstate(all="ignore")
def integrated_roots(r: np.ndarray, log_ratio: np.ndarray) -> np.ndarray:
    """The normal quantiles of the tail areas at these points, which are (profiles, points).

    `log_ratio` is log(q/r). A point that has no r is NaN, and so are all those of a profile
    whose points leave much of its density beyond them.
    """
    from scipy.special import ndtri_exp

    log_ratio = _filled(r, log_ratio)
    known = np.isfinite(r + log_ratio)
    order = np.argsort(np.where(known, r, np.inf), axis=1)
    last = np.maximum(known.sum(axis=1, keepdims=True) - 1, 0)
    padded = np.take_along_axis(order, np.minimum(np.arange(r.shape[1]), last), 1)
    masses = _log_masses(*(np.take_along_axis(values, padded, 1) for values in (r, log_ratio)))
    below = np.logaddexp.accumulate(masses, axis=1)
    above = np.logaddexp.accumulate(masses[:, ::-1], axis=1)[:, ::-1]
    total = below[:, -1:]
    known &= masses[:, [0, -1]].max(axis=1, keepdims=True) < total + np.log(_MOST_BEYOND)
    below = below[:, :-1]
    above = above[:, 1:]
    quantiles = ndtri_exp(np.minimum(below, above) - total) * np.where(below < above, 1, -1)
    roots = np.empty_like(r)
    np.put_along_axis(roots, order, quantiles, 1)
    return np.where(known, roots, np.nan)


@np.errstate(all="ignore")
def as_student(roots: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The t that have the same tail areas as these normal roots."""
    from scipy.special import log_ndtr, stdtrit

    known = ~np.isnan(roots)
    z = roots[known]
    df = np.broadcast_to(df, roots.shape)[known]
    log_tail = log_ndtr(-np.abs(z))
    far = np.sqrt(df * np.expm1(np.minimum(z**2 / df, -_LEAST_LOG_TAIL)))
    exact = -stdtrit(df, np.exp(log_tail))
    student = roots.copy()
    student[known] = np.sign(z) * np.where(
        (log_tail > _LEAST_LOG_TAIL) & (exact < np.inf), exact, far
    )
    return student
