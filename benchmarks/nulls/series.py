"""Null data for autoregressions. The rows of a draw are the periods of a series."""

import numpy as np
from scipy.signal import lfilter

import manyfit as mf

from .draws import Null, Tested

_DESIGNS = ("normal", "skewed")
_SIZES = (8, 12, 20, 50, 200, 5000)


def _series(shocks, root):
    """Stationary from its start, unless it is a random walk."""
    start = 1 / np.sqrt(1 - root**2) if root < 1 else 1
    return lfilter([1], [1, -root], np.c_[start * shocks[:, :1], shocks[:, 1:]])


def _last_term(fit):
    return Tested(fit.coef[:, [0, -1]], fit.pvalue[:, [0, -1]])


def further_lag(root):
    def fit(d):
        y = lfilter([1], [1, 0, -d.effect], _series(d.noise(), root))
        return _last_term(mf.autoregression(y, 2, tests=d.tests))

    return Null(fit, designs=("normal",), sizes=_SIZES, effect=0.4)


def trend(root, effect):
    """The oracle knows the root. No real test does, and it must allow for a walk with a drift."""

    def fit(d):
        drift = d.effect * np.arange(d.shape[1])
        y = _series(d.noise() + drift, root)
        return mf.autoregression(y, 1, trend="ct", tests=d.tests)

    return Null(fit, designs=("normal",), sizes=_SIZES, effect=effect, least_power=0.1)


def regressor(root):
    """It is as persistent as the series."""

    def fit(d):
        x = _series(d.X[..., 0] - d.X.mean(), root)
        y = _series(d.effect * x + d.noise(), root)
        return _last_term(mf.autoregression(y, 1, x, tests=d.tests))

    return Null(fit, designs=_DESIGNS, sizes=_SIZES)


def cause(root):
    """The two series' shocks are correlated."""

    def fit(d):
        shocks = d.noise()
        x = _series(0.6 * shocks + 0.8 * d.noise(), root)
        y = _series(shocks + d.effect * np.c_[0 * x[:, :1], x[:, :-1]], root)
        found = mf.var(np.dstack([x, y]), 1, tests=d.tests)
        pvalue = found.granger("y1").pvalue[:, 0]
        return Tested(found.coef[:, [0, 4]], np.c_[pvalue, pvalue])

    return Null(fit, designs=("normal",), sizes=_SIZES)


def residuals(root):
    def fit(d):
        y = lfilter([1], [1, 0, -d.effect], _series(d.noise(), root))
        found = mf.autoregression(y, 1, tests=d.tests)
        pvalue = found.diagnostics(y).ljung_box(2).pvalue
        return Tested(found.coef, np.c_[pvalue, pvalue])

    return Null(fit, designs=("normal",), sizes=_SIZES, effect=0.4)


NULLS = {
    "autoregression, a second lag": further_lag(0.5),
    "autoregression, trend": trend(0.5, 0.1),
    "autoregression, trend of a random walk": trend(1, 0.5),
    "autoregression, X beside a random walk": regressor(1),
    "autoregression, ljung_box": residuals(0.5),
    "var, Granger": cause(0.5),
    "var, Granger of random walks": cause(1),
}
