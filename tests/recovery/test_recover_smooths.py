"""Cycles, curves by a factor and a lasso's kept terms recover what drew their data."""

import numpy as np
import pytest
from recovery import is_rare, recovery

import manyfit as mf


@pytest.fixture
def draw(draw):
    return draw._replace(fits=draw.fits // 8)


@recovery(mf.gam, rows=(100,), height=[0.5, 30], period=[None, 24])
def test_curves_of_two_arms(draw, height, period):
    hour = draw.rng.uniform(0, 24, (draw.fits, draw.rows))
    arm = np.broadcast_to(np.arange(draw.rows) % 2, hour.shape)
    mean = arm + height * np.sin(np.pi * hour / 12 + arm)
    X = np.dstack([hour, arm])
    fit = mf.gam(X, mean + draw.normal(), smooth={0: {"by": 1, "period": period}})
    band = fit.predict_interval(X, "confidence")
    missed = ((mean < band.lower) | (band.upper < mean)).mean(axis=1)
    assert not fit.status.any() and is_rare(missed.sum(), len(missed), 0.075), missed.mean()
    assert np.median(fit.sigma) < 1.05 and np.median(fit.test("s(x1)").pvalue) < 0.1


@recovery(mf.lasso, rows=(50,), effect=[0.1, 1e6])
def test_a_kept_term_is_not_shrunk(draw, effect):
    X = draw.rng.normal(size=(draw.fits, draw.rows, 5))
    fit = mf.lasso(X, effect * X[..., 0] + 2 * X[..., 1] + draw.normal(), penalty={"x1": 0})
    errors = fit.coef[:, 1] - effect
    assert not fit.status.any() and fit.coef[:, 1:3].all()
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(draw.fits) and errors.std() < 0.25
