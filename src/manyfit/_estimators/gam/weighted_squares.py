"""The upper tail of a weighted sum of χ² variables, perhaps over an estimated scale.

It is the integral of M(s) / (2πi·s), for the moment generating function M of the sum less its
threshold, up a path that crosses the real axis at the integrand's saddle point. On a hyperbola the
trapezoid rule converges geometrically (Rice 1980, SIAM Journal on Scientific and Statistical
Computing 1), so the far tail keeps its relative accuracy.
"""

import numpy as np

_BISECTIONS = 40
_STEP = 0.15
_NODES = 80
_BEND = 0.5  # under 1, so that a normal integrand still falls along the path
_AS_KNOWN = 1e12  # degrees of freedom that stand for a known scale


@np.errstate(all="ignore")
def weighted_tail(weights: np.ndarray, stat: np.ndarray, df: np.ndarray) -> np.ndarray:
    """P(Σ weights·χ²₁ > stat·χ²(df) / df), for weights of (fits, terms) that are 0 or more."""
    from scipy.special import log1p  # NumPy's loses a small complex argument

    largest = weights.max(axis=1)
    df = np.minimum(df, _AS_KNOWN)
    slopes = 2 * np.vstack([weights.T, -stat / df]) / largest
    halves = np.vstack([np.ones(weights.shape).T, df]) / 2

    # So M(s) = Π (1 − slope·s)^−half, and its first pole is at ½.
    low = np.zeros(len(stat))
    high = np.full(len(stat), 0.5)
    for _ in range(_BISECTIONS):
        saddle = (low + high) / 2
        rises = np.sum(halves * slopes / (1 - slopes * saddle), axis=0) > 1 / saddle
        low, high = np.where(rises, low, saddle), np.where(rises, saddle, high)
    curvature = np.sum(halves * (slopes / (1 - slopes * saddle)) ** 2, axis=0) + saddle**-2

    # Many equal weights make a pole of high order, from which the path must keep away.
    bend = _BEND * np.sqrt(largest / weights.sum(axis=1))
    total = np.zeros(len(stat))
    for u in _STEP * (np.arange(_NODES) + 0.5):
        s = saddle + (bend * (np.cosh(u) - 1) + 1j * np.sinh(u)) / np.sqrt(curvature)
        ds = (bend * np.sinh(u) + 1j * np.cosh(u)) / np.sqrt(curvature)
        total += np.imag(np.exp(-np.sum(halves * log1p(-slopes * s), axis=0)) * ds / s)
    return np.where(stat == 0, 1, np.clip(total * _STEP / np.pi, 0, 1))
