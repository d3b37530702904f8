"""Null data for trends and bends under serial correlation, and for the test of that."""

import types

import numpy as np

import manyfit as mf

from .draws import SIZES, Null


def _as_test(pvalue):
    return types.SimpleNamespace(pvalue=pvalue[:, None], coef=-np.log(pvalue[:, None]))


def _correlated(d, correlation):
    noise = d.noise()
    for k in range(1, d.shape[1]):
        noise[:, k] = correlation * noise[:, k - 1] + (1 - correlation**2) ** 0.5 * noise[:, k]
    return noise


def trend(correlation):
    def fit(d):
        y = d.signal + _correlated(d, correlation) + d.gaps
        return mf.theil_sen(np.arange(d.shape[1])[None], y, ar1="estimate", tests=d.tests)

    return Null(fit, effect=1.5, designs=("trend",), sizes=SIZES[:-1], least_power=0.3)


def bend(correlation):
    def fit(d):
        y = 2 * np.abs(d.signal) + _correlated(d, correlation)
        steps = np.arange(d.shape[1])[None]
        return _as_test(d.fit(mf.segmented, y, X=steps, ar1="estimate").pvalue_break)

    return Null(fit, effect=1.5, designs=("trend",), term=0, sizes=SIZES[:-1])


def residuals(d):
    y = _correlated(d, np.tanh(2.2 * d.effect))
    fit = d.fit(mf.ols, y)
    return _as_test(fit.diagnostics(d.X, y + d.gaps, weights=d.weights).ljung_box(2).pvalue)


NULLS = {
    "theil_sen, ar1 of 0.5": trend(0.5),
    "theil_sen, ar1 of 0.9": trend(0.9),
    "segmented, ar1 of 0.5": bend(0.5),
    "segmented, ar1 of 0.9": bend(0.9),
    "ljung_box": Null(
        residuals,
        designs=("normal", "trend", "three regressors", "weights"),
        term=0,
        sizes=SIZES[3:],
    ),
}
