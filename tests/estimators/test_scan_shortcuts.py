"""A scan's short ways past gaps, weak predictors and kinship give what whole fits give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import manyfit as mf
from manyfit._estimators.scan import pairs

pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")


@pytest.fixture
def whole_fits(monkeypatch):
    """Counts the pairs that get one."""
    counts = []
    regress = pairs.WholeFits._regress

    def counted(self, runner, data, predictor):
        counts.append(data.count)
        return regress(self, runner, data, predictor)

    monkeypatch.setattr(pairs.WholeFits, "_regress", counted)
    return counts


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("covariates", [0, 3])
@pytest.mark.parametrize("count", [5, 75])
def test_gaps_in_every_predictor_drop_their_own_rows(count, covariates, intercept, whole_fits):
    rng = np.random.default_rng(0)
    G = rng.normal(size=(130, count)) + 5
    C = rng.normal(size=(130, covariates))
    C[:, :1] = np.arange(130)[:, None] < 2  # a level that gaps can remove
    Y = G[:, :3] + rng.normal(size=(130, 3))
    Y[7] = G[rng.random(G.shape) < 0.06] = G[:2, 1] = G[4:, 2] = np.nan
    weights = np.arange(130) % 5 + 0.0
    weights[0] = 1
    options = {"weights": weights, "intercept": intercept}
    fit = mf.scan(G, Y, C, **options)
    assert sum(whole_fits) <= 3 * (2 + count // 20)
    designs = np.concatenate([np.broadcast_to(C, (count, *C.shape)), G.T[..., None]], axis=2)
    expected = mf.ols(designs, np.broadcast_to(Y, (count, *Y.shape)), **options)
    assert_array_equal(fit.nobs, expected.nobs)
    for name in ("coef", "stderr", "pvalue"):
        assert_allclose(getattr(fit, name)[..., 0], getattr(expected, name)[..., -1], 1e-9)
    hits = mf.scan(G, Y, C, max_pvalue=0.05, **options)
    assert_allclose(hits.pvalue[:, 0], fit.pvalue[fit.pvalue <= 0.05], 1e-12)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("level", [-3.5, 0])
def test_screening_loses_no_hit(family, level, whole_fits):
    rng = np.random.default_rng(1)
    G = rng.binomial(2, np.geomspace(0.002, 0.5, 500), (1200, 500)).astype(float)
    G[:, ::7] = rng.standard_t(2, G[:, ::7].shape)
    G[3, 5] = np.nan
    C = rng.normal(size=(1200, 2))
    effects = rng.normal(size=500) * (rng.random(500) < 0.1) * 0.13 / G[4:].std(axis=0).clip(0.01)
    mean = expit(level + C[:, 0] / 2 + np.nan_to_num(G - np.nanmean(G, axis=0)) @ effects)
    Y = (
        1.0 * (rng.random((1200, 2)) < mean[:, None])
        if family == "binomial"
        else rng.poisson(3 * mean)
    )
    options = {"offset": C[:, 1] / 3, "family": family}
    every = mf.scan(G, Y, C, **options).pvalue
    for limit in 0.02, 1e-3, 1e-5:
        whole_fits.clear()
        assert_array_equal(
            mf.scan(G, Y, C, max_pvalue=limit, **options).pvalue[:, 0], every[every <= limit]
        )
    assert (every < 1e-3).any()
    assert sum(whole_fits) < 2 * 300


def test_many_predictors_with_kinship_get_what_a_few_get():
    rng = np.random.default_rng(2)
    G = rng.integers(0, 3, (150, 300)).astype(float)
    kinship = np.cov(G)
    y = G @ rng.normal(size=300) / 20 + rng.normal(size=150)
    G[:, 3] = 1
    G[0, 4] = np.inf
    many, few = (mf.scan(own, y, G[:, 9:11], kinship=kinship) for own in (G, G[:, :20]))
    assert_array_equal(many.status[:20], few.status)
    assert_allclose(many.pvalue[:20], few.pvalue, 1e-9)
