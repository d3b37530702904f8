"""Null data for the tests of whole smooths."""

import numpy as np
from scipy.special import expit

import manyfit as mf

from .draws import Null, Tested

_SPREAD = "normal", "skewed"
_SIZES = 6, 12, 20, 50, 200, 5000


def _response(d, family, level, shape):
    if family == "gaussian":
        return shape + d.noise()
    if family == "binomial":
        return 1.0 * (d.rng.random(d.shape) < expit(level + 2 * shape))
    return d.rng.poisson(level * np.exp(shape / 2))


def _as_tested(test):
    """Its oracle is the same statistic, with its null distribution known."""
    pvalue = np.c_[test.pvalue, test.pvalue]
    return Tested(-np.log(pvalue.clip(1e-300)), pvalue)


def alone(family, level=0):
    def fit(d):
        y = _response(d, family, level, d.effect * np.sin(2 * d.X[..., 0]))
        return _as_tested(d.fit(mf.gam, y, family, smooth=[0]).test("s(x1)"))

    return fit


def beside_a_curve(family, level=0):
    """Of a correlated variable."""

    def fit(d):
        x = d.X[..., 0]
        z = np.tanh(x) + d.rng.uniform(-1, 1, d.shape)
        y = _response(d, family, level, d.effect * np.sin(2 * x) + np.sin(2 * z))
        found = d.fit(mf.gam, y, family, X=np.dstack([x, z]), smooth=[0, 1])
        return _as_tested(found.test("s(x1)"))

    return fit


def _row(fit, share, tested_from):
    return Null(
        fit, effect=1.2, designs=_SPREAD, sizes=_SIZES, share=share, tested_from=tested_from
    )


NULLS = {
    "gam, a smooth": _row(beside_a_curve("gaussian"), 1, 8),
    "gam, a logit's smooth": _row(alone("binomial"), 0.3, 12),
    "gam, a Poisson's smooth": _row(beside_a_curve("poisson", 3), 0.3, 12),
}
