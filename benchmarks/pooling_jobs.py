"""Pooling fits, choosing among them, and serving the result."""

import numpy as np
import pandas as pd

import manyfit as mf

from .job import Case, beat, job, noise


def catalogue(count, regressors):
    """Ragged series with keys of text."""
    sku = np.repeat(np.arange(count), np.random.default_rng(0).integers(10, 40, count))
    X = noise(1, len(sku), regressors)
    coef = 1 + 0.3 * noise(2, count, regressors + 1)[sku]
    table = pd.DataFrame(X, columns=[f"x{k}" for k in range(regressors)])
    formula = "y ~ " + " + ".join(table.columns)
    table["y"] = coef[:, 0] + np.vecdot(X, coef[:, 1:]) + noise(3, len(sku))
    table["sku"] = np.char.add("sku-", np.arange(count).astype(str))[sku]
    return formula, table


def numpy_em(coef, covs, families):
    """The plain model by EM, with no moderation and no check for wild fits, to four digits."""
    sizes = np.bincount(families)[:, None]
    pooled, spread = coef, np.cov(coef.T)
    while True:
        means = (np.array([np.bincount(families, own) for own in pooled.T]).T / sizes)[families]
        gains = spread @ np.linalg.inv(covs + spread)
        moves = (gains @ (coef - means)[..., None])[..., 0]
        pooled, before = means + moves, spread
        spread = moves.T @ moves / len(coef) + np.mean(gains @ covs, axis=0)
        if np.abs(spread - before).max() < 1e-4 * np.abs(spread).max():
            return pooled


@job("pool 20k fits of 8 terms", 20_000, 7, 1)
@job("pool 100k fits of 3 terms in 3,000 families", 100_000, 2, 3000)
@job("pool 100k fits of 3 terms", 100_000, 2, 1)
def pool(count, regressors, families):
    fit = mf.ols(*catalogue(count, regressors), by="sku")
    within = np.arange(count) % families
    plain = beat("NumPy EM", lambda: numpy_em(fit.coef, fit.cov, within))
    return Case(lambda: fit.pool(within).stderr, [plain])


@job("serve one row of the best of 100k pairs")
def serve_best():
    formula, table = catalogue(100_000, 1)
    many, few = (
        mf.best({text: mf.ols(text, rows, by="sku") for text in ("y ~ 1", formula)})
        for rows in (table, table[:250])
    )
    row = {"sku": "sku-7", "x0": 0.3}
    return Case(lambda: many.predict(row), [beat("of 10 groups", lambda: few.predict(row), 0.8)])
