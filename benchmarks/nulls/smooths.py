"""Null data for the tests of whole smooths."""

import numpy as np
from scipy.special import expit

import manyfit as mf

from .draws import Null, Tested

_SPREAD = "normal", "skewed", "gaps"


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


def flat(family, level=0, smooth=10):
    def fit(d):
        y = _response(d, family, level, d.effect * np.sin(2 * d.X[..., 0]))
        return _as_tested(d.fit(mf.gam, y, family, smooth={0: smooth}).test("s(x1)"))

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


def straight(family, level=0):
    def fit(d):
        x = d.X[..., 0]
        y = _response(d, family, level, x.clip(max=8) / 4 + d.effect * np.cos(2 * x))
        X = d.X.clip(max=8)
        small, big = (d.fit(mf.gam, y, family, X=X, smooth=own) for own in ([], [0]))
        return _as_tested(mf.compare(small, big))

    return fit


def alike(d):
    x = d.X[..., 0]
    arm = np.broadcast_to(np.arange(d.shape[1]) % 2, d.shape)
    y = np.tanh(x) + d.effect * np.sin(2 * x) * (2 * arm - 1) + d.noise()
    X = np.dstack([x, arm])
    small, big = (d.fit(mf.gam, y, X=X, smooth={0: own}) for own in (10, {"by": 1}))
    return _as_tested(mf.compare(small, big))


def _row(fit, share, tested_from=0, designs=_SPREAD):
    return Null(fit, effect=1.2, designs=designs, share=share, tested_from=tested_from)


NULLS = {
    "gam, a smooth": _row(flat("gaussian"), 1, designs=(*_SPREAD, "weights")),
    "gam, a cycle": _row(flat("gaussian", smooth={"period": np.pi}), 0.3),
    "gam, a smooth beside another": _row(beside_a_curve("gaussian"), 0.3, 8),
    "gam, curves alike": _row(alike, 0.1, 8),
    "gam, a logit's smooth": _row(flat("binomial"), 0.3, 12),
    "gam, a Poisson's smooth beside another": _row(beside_a_curve("poisson", 3), 0.2, 12),
    "gam, a Poisson's line": _row(straight("poisson", 3), 0.2, 8),
}
