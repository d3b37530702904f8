"""The conventional p-values, which are those of an infinitely long series."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from .nulls import Null


class _Curve(NamedTuple):
    """MacKinnon's (1994) Φ⁻¹(p) is one polynomial in τ up to `join`, and another beyond."""

    least: float  # p is 0 below this τ,
    join: float
    greatest: float  # and 1 above this
    left: tuple[float, ...]
    right: tuple[float, ...]


# For each trend, a `_Curve` for each number of regressors.
_MACKINNON = {
    "n": [
        (-19.04, -1.04, np.inf, (0.6344, 1.2378, 0.032496), (0.4797, 0.93557, -0.06999, 0.033066)),
        (-19.62, -1.53, 1.51, (1.9129, 1.3857, 0.035322), (1.5578, 0.8558, -0.2083, -0.033549)),
        (-21.21, -2.68, 0.86, (2.7648, 1.4502, 0.034186), (2.2268, 0.68093, -0.32362, -0.054448)),
        (-23.25, -3.09, 0.88, (3.4336, 1.4835, 0.0319), (2.7654, 0.64502, -0.30811, -0.044946)),
        (-21.63, -3.07, 1.05, (4.0999, 1.5533, 0.0359), (3.2684, 0.68051, -0.26778, -0.034972)),
        (-25.74, -3.77, 1.24, (4.5388, 1.5344, 0.029807), (3.7268, 0.7167, -0.23648, -0.028288)),
    ],
    "c": [
        (-18.83, -1.61, 2.74, (2.1659, 1.4412, 0.038269), (1.7339, 0.93202, -0.12745, -0.010368)),
        (-18.86, -2.62, 0.92, (2.92, 1.5012, 0.039796), (2.1945, 0.64695, -0.29198, -0.042377)),
        (-23.48, -3.13, 0.55, (3.4699, 1.4856, 0.03164), (2.5893, 0.45168, -0.36529, -0.050074)),
        (-28.07, -3.47, 0.61, (3.9673, 1.4777, 0.026315), (3.0387, 0.45452, -0.33666, -0.041921)),
        (-25.96, -3.78, 0.79, (4.5509, 1.5338, 0.029545), (3.5049, 0.52098, -0.29158, -0.033468)),
        (-23.27, -3.93, 1, (5.1399, 1.6036, 0.034445), (3.9489, 0.58933, -0.25359, -0.02721)),
    ],
    "ct": [
        (-16.18, -2.89, 0.7, (3.2512, 1.6047, 0.049588), (2.5261, 0.61654, -0.37956, -0.060285)),
        (-21.15, -3.19, 0.63, (3.6646, 1.5419, 0.036448), (2.85, 0.5272, -0.36622, -0.051695)),
        (-25.37, -3.5, 0.71, (4.0983, 1.5173, 0.029898), (3.221, 0.5255, -0.32685, -0.041501)),
        (-26.63, -3.65, 0.93, (4.5844, 1.5338, 0.028796), (3.652, 0.59758, -0.27483, -0.032081)),
        (-26.53, -3.8, 1.19, (5.0722, 1.5634, 0.029472), (4.0712, 0.66428, -0.23464, -0.02546)),
        (-26.18, -4.36, 1.42, (5.53, 1.5914, 0.030392), (4.4735, 0.71757, -0.20681, -0.021196)),
    ],
}
# Table 1 of Kwiatkowski and others (1992). A p-value is read between these, and stops at the ends.
_KPSS_LEVELS = 0.1, 0.05, 0.025, 0.01
_KPSS_CRITICAL = {"c": (0.347, 0.463, 0.574, 0.739), "ct": (0.119, 0.146, 0.176, 0.216)}


def textbook_pvalues(null: Null, stat: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    if null.test == "kpss":
        return np.interp(stat, _KPSS_CRITICAL[null.trend], _KPSS_LEVELS)
    curve = _Curve(*_MACKINNON[null.trend][null.regressors])
    scores = np.where(stat <= curve.join, polyval(stat, curve.left), polyval(stat, curve.right))
    return np.select([stat < curve.least, stat > curve.greatest], [0.0, 1.0], ndtr(scores))
