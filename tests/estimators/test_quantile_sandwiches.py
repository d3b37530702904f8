"""A quantile's errors under clusters, and under weights that undo sampling by the outcome."""

import numpy as np
import pytest
from scipy.stats import norm
from support import close, quiet, same_bits, with_ones

import manyfit as mf


def clustered(seed, fits, groups, size):
    rng = np.random.default_rng(seed)
    ids = np.arange(groups).repeat(size)
    X, noise = rng.normal(size=(2, fits, groups))[..., ids] + rng.normal(size=(2, fits, len(ids)))
    return X[..., None], noise, ids


@pytest.mark.parametrize("q", [0.1, 0.5, 0.9])
def test_weights_that_undo_sampling_by_the_outcome(q):
    """The top fifth of the population is 60% of the sample."""
    rng = np.random.default_rng(0)
    x, u = rng.normal(size=(600, 400)), rng.random((600, 400))
    top = rng.random(x.shape) < 0.6
    y = x + norm.ppf(np.where(top, 0.8 + 0.2 * u, 0.8 * u))
    weights = np.where(top, 1, 6.0)
    fits = mf.quantile(x[..., None], y, q, weights=weights)
    close(np.median(fits.stderr, axis=0), fits.coef.std(axis=0), 0.12)
    lower, upper = np.moveaxis(fits.conf_int(), -1, 0)
    covered = np.mean((lower < [norm.ppf(q), 1]) & ([norm.ppf(q), 1] < upper), axis=0)
    assert ((covered > 0.925) & (covered < 0.985)).all()
    same_bits(fits[3], mf.quantile(x[3], y[3], q, weights=weights[3]), ("stderr", "pvalue"))
    close(mf.quantile(x[3], y[3], q, weights=1e6 * weights[3]).stderr, fits.stderr[3], 1e-5)


def powell_sandwich(X, y, q, weights, coef, ways):
    """With the bandwidth of quantreg. A way of clustering is its sign and its ids."""
    Z = with_ones(X) * weights[:, None]
    r = weights * y - Z @ coef
    z = norm.ppf(q)
    h = np.cbrt(norm.ppf(0.975) ** 2 * 1.5 * norm.pdf(z) ** 2 / (2 * z * z + 1) / len(y))
    spread = min(r.std(ddof=1), np.ptp(np.quantile(r, [0.25, 0.75])) / 1.34)
    h = (norm.ppf(q + h) - norm.ppf(q - h)) * spread
    bread = np.linalg.inv(Z.T * norm.pdf(r, scale=h) @ Z)
    on = abs(r) < 1e-7
    below = 1.0 * (r < -1e-7)
    below[on] = np.clip(weights @ (q - below) / weights[on].sum(), 0, 1)
    meat = 0
    for sign, ids in ways:
        sums = (ids == np.unique(ids)[:, None]) * (q - below) @ Z
        meat += sign * len(sums) / (len(sums) - 1) * sums.T @ sums
    return bread @ meat @ bread * (len(y) - 1) / (len(y) - len(coef))


@pytest.mark.parametrize(("groups", "size"), [(21, 7), (151, 31)])
def test_the_textbooks_clustered_errors_are_parente_and_santos_silvas(groups, size):
    (X,), (y,), ids = clustered(0, 1, groups, size)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    rows = np.arange(len(y))
    other = rows % size
    y[5] = np.nan
    kept = rows != 5
    cases = [
        ("HC1", [(1, rows)]),
        (mf.Cluster(ids), [(1, ids)]),
        (mf.Cluster(ids, other), [(1, ids), (1, other), (-1, rows)]),
    ]
    for cov, ways in cases if groups < 100 else cases[1:2]:
        fit = mf.quantile(X, y, 0.3, weights=weights, cov=cov, tests="textbook")
        ways = [(sign, own[kept]) for sign, own in ways]
        close(fit.cov, powell_sandwich(X[kept], y[kept], 0.3, weights[kept], fit.coef, ways), 1e-5)


@pytest.mark.parametrize("q", [0.5, 0.8])
def test_clustered_errors_are_the_spread_of_the_estimates(q):
    X, y, ids = clustered(1, 400, 60, 10)
    fits = mf.quantile(X, y, q, cov=mf.Cluster(ids))
    close(np.median(fits.stderr, axis=0), fits.coef.std(axis=0), 0.12)
    assert 0.015 < np.mean(fits.pvalue[:, 1] < 0.05) < 0.075 and (fits.clusters == 60).all()
    same_bits(fits[9], mf.quantile(X[9], y[9], q, cov=mf.Cluster(ids)), ("stderr", "pvalue"))


def test_the_intercept_of_a_tail_of_few_clusters_holds_its_level():
    X, y, ids = clustered(4, 2000, 10, 8)
    fits = mf.quantile(X, y - 2**0.5 * norm.ppf(0.9), 0.9, cov=mf.Cluster(ids))
    assert 0.005 < np.mean(fits.pvalue[:, 0] < 0.05) < 0.06


@quiet
def test_clusters_beside_aliased_terms_gaps_and_too_few_clusters():
    (X,), (y,), ids = clustered(2, 1, 21, 5)
    expected = mf.quantile(X, y, cov=mf.Cluster(ids))
    twice = mf.quantile(np.c_[X, 2 * X], y, cov=mf.Cluster(ids))
    close(twice.stderr, [*expected.stderr, np.nan], 1e-5)
    close(mf.quantile(X, 0 * y, cov=mf.Cluster(ids)).stderr, [0, 0])
    padded = mf.quantile(np.r_[X, X[:2]], np.r_[y, 9, 9], cov=mf.Cluster(np.r_[ids, [np.nan] * 2]))
    close(padded.conf_int(), expected.conf_int(), 1e-5)
    one = mf.quantile(X, y, cov=mf.Cluster(0 * ids))
    assert one.status == mf.Status.COV_UNDEFINED and np.isnan(one.pvalue).all()


def test_a_bootstrap_draws_the_clusters():
    (X,), (y,), ids = clustered(3, 1, 60, 10)
    fit = mf.quantile(X, y, cov=mf.Cluster(ids))
    drawn = fit.bootstrap(X, y, draws=199, kind="pairs", seed=0)
    close(drawn.stderr, fit.stderr, 0.3)
    close(np.diff(drawn.conf_int()), np.diff(fit.conf_int()), 0.3)
    by_rows = mf.quantile(X, y, cov="HC1")
    close(by_rows.bootstrap(X, y, draws=199, kind="pairs", seed=0).stderr, by_rows.stderr, 0.3)
