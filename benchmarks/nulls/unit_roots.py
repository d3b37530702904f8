"""Null data for the tests of unit roots. An effect turns each into what its test should reject."""

import types

import numpy as np
from scipy.signal import lfilter

import manyfit as mf

from .draws import Null

_SIZES = 6, 8, 12, 20, 50, 200, 5000


def _autoregressive(d, root):
    return lfilter([1], [1, -root], d.noise())


def _row(test, **settings):
    def fit(d):
        pvalue = test(d).pvalue[:, None]
        d.X = np.broadcast_to(np.resize([-1, 1], d.shape[1])[:, None], d.X.shape)  # no regressor
        return types.SimpleNamespace(pvalue=pvalue, coef=-np.log(pvalue))

    return Null(fit, designs=("normal",), term=0, sizes=_SIZES, **settings)


def dickey_fuller(d):
    return mf.unit_root(_autoregressive(d, 1 - d.effect), tests=d.tests)


def kpss(d):
    return mf.unit_root(d.noise() + d.effect * _autoregressive(d, 1), "kpss", tests=d.tests)


def engle_granger(d):
    x = _autoregressive(d, 1)
    return mf.cointegration(x, x + _autoregressive(d, 1 - d.effect), tests=d.tests)


NULLS = {
    "unit_root, ADF": _row(dickey_fuller, effect=1),
    "unit_root, KPSS": _row(kpss, effect=1),
    "cointegration": _row(engle_granger, effect=1),
}
