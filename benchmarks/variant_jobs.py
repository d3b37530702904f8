"""Sparse counts, interactions, nearby pairs and survival, beside NumPy written for the one job."""

import numpy as np
from scipy import sparse
from scipy.special import ndtr, stdtr

import manyfit as mf

from .job import Case, beat, job, noise, with_ones
from .scan_jobs import genotypes


def single_cells(cells, genes):
    """Nine in a hundred counts are not zero."""
    rng = np.random.default_rng(0)
    some = rng.poisson(rng.lognormal(-3, 1.3, 500), (cells, 500)).astype(np.float32)
    return sparse.hstack([sparse.csr_array(some)] * (genes // 500), format="csr")


def scipy_least_squares(X, Y):
    Q, R = np.linalg.qr(with_ones(X))
    along = Y.T @ Q
    squares = np.bincount(Y.indices, Y.data.astype(float) ** 2, Y.shape[1])
    df = len(X) - len(R)
    inverse = np.linalg.inv(R)
    variances = (squares - np.sum(along**2, axis=1))[:, None] / df * np.sum(inverse**2, axis=1)
    return 2 * stdtr(df, -np.abs(along @ inverse.T) / np.sqrt(variances))


@job("sparse ols, 4k genes of 50k cells", 50_000, 4000)
def sparse_responses(cells, genes):
    X, Y = noise(0, cells, 3), single_cells(cells, genes)
    some = Y[:, :500]
    assert np.allclose(mf.ols(X, some).pvalue, scipy_least_squares(X, some))
    products = beat("SciPy's sparse products", lambda: scipy_least_squares(X, Y), 2)
    return Case(lambda: mf.ols(X, Y).pvalue, [products])


def numpy_interactions(G, y, C, e, step=128):
    """The t of x:e under HC3, with the covariates taken out once."""
    basis = np.linalg.qr(with_ones(np.c_[C, e]))[0]
    y = y - basis @ (basis.T @ y)
    spare = 1 - np.sum(basis**2, axis=1)
    found = []
    for first in range(0, G.shape[1], step):
        x = np.ascontiguousarray(G[:, first : first + step].T, float)
        xe = x * e
        for column in x, xe:
            column -= (column @ basis) @ basis.T
        x /= np.sqrt(np.vecdot(x, x))[:, None]
        xe -= np.vecdot(x, xe)[:, None] * x
        xe /= np.sqrt(np.vecdot(xe, xe))[:, None]
        along = xe @ y
        scores = (y - (x @ y)[:, None] * x - along[:, None] * xe) * xe / (spare - x * x - xe * xe)
        found.append(along / np.sqrt(np.vecdot(scores, scores)))
    return np.concatenate(found)


@job("scan 20k interactions, 500 rows, 10 covariates", 20_000, 500, 10)
def interactions(count, rows, covariates):
    G, y, C, e = genotypes(rows, count), noise(1, rows), noise(2, rows, covariates), noise(3, rows)
    some = G[:, :99]
    assert np.allclose(
        mf.scan(some, y, C, interaction=e).tstat[:, 1], numpy_interactions(some, y, C, e)
    )
    theirs = beat("NumPy, one term", lambda: 2 * ndtr(-np.abs(numpy_interactions(G, y, C, e))), 2)
    return Case(lambda: mf.scan(G, y, C, interaction=e).pvalue, [theirs])


def numpy_nearby(G, Y, C, near, draws=None):
    """The predictors are in the order of their positions, and are residualised once."""
    at_G, at_Y, distance = near
    basis = np.linalg.qr(with_ones(C))[0]
    df = len(G) - len(basis.T) - 1
    orders = np.argsort(np.random.default_rng(0).random((draws or 0, len(G))))

    def units(rows):
        rows -= (rows @ basis) @ basis.T
        return rows / np.sqrt(np.vecdot(rows, rows))[..., None]

    G = units(np.ascontiguousarray(G.T, float))
    found = []
    for y, at in zip(units(Y.T.copy()), at_Y, strict=True):
        window = G[
            np.searchsorted(at_G, at - distance) : np.searchsorted(at_G, at + distance, "right")
        ]
        r = np.abs(window @ y)
        found.append(2 * stdtr(df, -r * np.sqrt(df / (1 - r * r))))
        if draws:
            null = window @ units(y[orders]).T
            greatest = np.sort(np.maximum(null.max(axis=0), -null.min(axis=0)))
            found.append(1 - np.searchsorted(greatest, r) / (1 + draws))
    return np.concatenate(found)


@job("scan 500 genes x 4k nearby of 50k variants, 500 rows", 50_000, 500, 2000, None)
@job("scan 12 genes x 4k nearby variants, 1,000 draws", 10_000, 12, 2000, 1000)
def nearby(count, genes, distance, draws, rows=500):
    G, Y, C = genotypes(rows, count), noise(1, rows, genes), noise(2, rows, 10)
    near = np.arange(count), np.sort(np.random.default_rng(3).integers(0, count, genes)), distance
    theirs = beat("NumPy and SciPy", lambda: numpy_nearby(G, Y, C, near, draws), 2)
    return Case(lambda: mf.scan(G, Y, C, near=near, draws=draws).pvalue, [theirs])


@job("scan cox 3k predictors, 1,000 rows, 3 covariates", 3000, 1000, 3)
def survival(count, rows, covariates):
    G, C = genotypes(rows, count), noise(2, rows, covariates)
    time = np.random.default_rng(1).exponential(np.exp(C[:, 0] / 2))
    event = noise(3, rows) < 0.5
    X = np.dstack([np.broadcast_to(C, (count, *C.shape)), G.T])
    stack = beat("mf.cox of a stack", lambda: mf.cox(X, time, event=event, baseline=False).pvalue)
    return Case(lambda: mf.scan(G, time, C, "cox", event=event).pvalue, [stack])
