"""Mixed models and GEE. The times of lme4 and geepack are from `peers.R`."""

import numpy as np
import pandas as pd
from scipy.special import expit, stdtr

import manyfit as mf

from .job import Case, beat, job, loop, noise, with_ones


def repeated(count, groups, size, slopes=False, ragged=False):
    """One design, and a column of Y for each fit."""
    rows = groups * size
    g = (
        np.sort(np.random.default_rng(0).integers(0, groups, rows))
        if ragged
        else np.arange(rows) // size
    )
    x = noise(0, rows, 1)
    return (
        x,
        noise(1, rows, count)
        + noise(2, groups, count)[g]
        + slopes * x * noise(3, groups, count)[g] / 2,
        g,
    )


def numpy_intercepts(x, Y, g):
    """REML in the eigenvectors of ZZᵀ: a grid, then parabolas, with residual degrees of freedom."""
    values, vectors = np.linalg.eigh(1.0 * (g[:, None] == g))
    X, Y, (n, p) = vectors.T @ with_ones(x), vectors.T @ Y, with_ones(x).shape
    pairs, squares = (X[:, :, None] * X[:, None]).reshape(n, -1), Y * Y
    grid, criteria = np.linspace(-8, 6, 29), []
    for weights in 1 / (1 + np.exp(grid)[:, None] * values):
        lower = np.linalg.cholesky((weights @ pairs).reshape(p, p))
        along = np.linalg.solve(lower, X.T * weights) @ Y
        left = weights @ squares - np.einsum("jk,jk->k", along, along)
        criteria.append(
            (n - p) * np.log(left) - np.log(weights).sum() + 2 * np.log(np.diag(lower)).sum()
        )
    best = np.argmin(criteria, axis=0).clip(1, len(grid) - 2)
    a, b, c = np.take_along_axis(np.array(criteria), best + np.arange(-1, 2)[:, None], 0)
    ratio = np.exp(grid[best] + 0.5 * np.clip((a - c) / (2 * (a - 2 * b + c)), -1, 1))
    weights = 1 / (1 + values[:, None] * ratio)
    inverse, products = np.linalg.inv((weights.T @ pairs).reshape(-1, p, p)), (weights * Y).T @ X
    coef = np.einsum("kij,kj->ki", inverse, products)
    scale = (np.einsum("nk,nk->k", weights, squares) - np.vecdot(coef, products)) / (n - p)
    return coef, 2 * stdtr(
        n - p, -np.abs(coef) / np.sqrt(scale[:, None] * np.diagonal(inverse, 0, 1, 2))
    )


@job("mixed intercept, 20k responses x 120 rows, 30 groups", 20_000, 30, 4)
@job("mixed intercept, 7k responses x 517 rows, 47 groups", 7000, 47, 11)
def intercepts(count, groups, size):
    x, Y, g = repeated(count, groups, size)
    assert np.allclose(
        mf.mixed(x, Y[:, :99], groups=g).coef, numpy_intercepts(x, Y[:, :99], g)[0], atol=0.01
    )
    theirs = beat("NumPy, one eigendecomposition", lambda: numpy_intercepts(x, Y, g), 2)
    return Case(lambda: mf.mixed(x, Y, groups=g).pvalue, [theirs])


@job("mixed slope, 20k x 120 rows, 30 groups", 20_000, 30, 4, True, False)
@job("mixed ragged, 20k x 120 rows, 30 groups", 20_000, 30, 4, False, True)
@job("mixed ragged slope, 9k x 119 rows, 17 groups", 9000, 17, 7, True, True)
def slopes_or_ragged(count, groups, size, slopes, ragged):
    from mixedlm_rs import MixedLM

    x, Y, g = repeated(count, groups, size, slopes, ragged)
    X = with_ones(x)

    def peer(i):
        return MixedLM(Y[:, i], X, g, exog_re=X[:, : 1 + slopes]).fit()

    assert np.allclose(
        mf.mixed(x, Y[:, 0], groups=g, slopes=slopes).coef, peer(0).fe_params, atol=1e-4
    )
    theirs = loop("mixedlm-rs", lambda i: peer(i).pvalues, count, 100, 100)
    return Case(lambda: mf.mixed(x, Y, groups=g, slopes=slopes).pvalue, [theirs])


@job("mixed crossed, 100k rows, 5,000 + 2,000 levels")
def crossed():
    rng = np.random.default_rng(0)
    a, b, x = rng.integers(0, 5000, 100_000), rng.integers(0, 2000, 100_000), noise(0, 100_000)
    frame = pd.DataFrame(
        {"a": a, "b": b, "x": x, "y": noise(1, 5000)[a] + noise(2, 2000)[b] / 2 + noise(3, 100_000)}
    )
    plain = beat("ols, absorbing both", lambda: mf.ols("y ~ x | a + b", frame).pvalue)
    return Case(lambda: mf.mixed("y ~ x + (1 | a) + (1 | b)", frame).pvalue, [plain])


@job("mixed binomial, 2k x 120 rows, 30 groups")
def binomial():
    x, Y, g = repeated(2000, 30, 4)
    y = 1.0 * (np.random.default_rng(0).random(Y.shape) < expit(Y))
    plain = beat("glm", lambda: mf.glm(x, y, "binomial").pvalue)
    return Case(lambda: mf.mixed(x, y, groups=g, family="binomial").pvalue, [plain])


@job("gee, 20k x 120 rows, 30 groups")
def equations():
    import statsmodels.api as sm

    x, Y, g = repeated(20_000, 30, 4)

    def peer(i):
        return (
            sm.GEE(Y[:, i], with_ones(x), g, cov_struct=sm.cov_struct.Exchangeable()).fit().pvalues
        )

    return Case(lambda: mf.gee(x, Y, groups=g).pvalue, [loop("statsmodels", peer, 20_000, 20, 50)])


@job("scan with kinship, 20k predictors, 1,000 rows")
def kinship():
    G, y = np.random.default_rng(0).integers(0, 3, (1000, 20_000), np.int8), noise(1, 1000)
    K = np.corrcoef(G[:, :2000])
    floor = beat("eigh and one product", lambda: np.linalg.eigh(K)[1].T @ G.astype(float))
    return Case(lambda: mf.scan(G, y, kinship=K).pvalue, [floor])
