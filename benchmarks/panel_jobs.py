"""Absorbed effects and instruments."""

import numpy as np

import manyfit as mf

from .job import Case, beat, job, loop, noise, with_ones


def make_panel(first, second, shuffled=False):
    import pandas as pd

    effect = noise(1, first.max() + 1)[first] + noise(2, second.max() + 1)[second]
    a, b = noise(3, 2, len(first)) + effect / 2
    mean = a / 2 - b / 4 + effect / 2
    counts = np.random.default_rng(5).poisson(np.exp(mean / 2))
    columns = {"unit": first, "place": second, "a": a, "b": b, "y": mean + noise(4, len(a))}
    frame = pd.DataFrame(columns | {"n": counts})
    return frame.sample(frac=1, random_state=0, ignore_index=True) if shuffled else frame


def crossed(rows, *levels):
    return make_panel(*(np.random.default_rng(k).integers(0, k, rows) for k in levels))


def against_fereg(ours, theirs, target):
    assert np.allclose(ours().coef, theirs().coef(), rtol=1e-6)
    return Case(lambda: ours().pvalue, [beat("fereg", lambda: theirs().pvalue(), target)])


@job("absorb 5M rows, 500k + 50 levels, clustered", 5_000_000, 500_000, 50)
@job("absorb 2M rows, 70k + 3k levels, clustered", 2_000_000, 70_000, 3_000)
def clustered(*sizes):
    import fereg

    frame, model = crossed(*sizes), "y ~ a + b | unit + place"
    return against_fereg(
        lambda: mf.ols(model, frame, cov=mf.Cluster("unit")),
        lambda: fereg.feols(model, frame, vcov={"CRV1": "unit"}),
        2,
    )


@job("absorb 100k workers, 10k firms, 2% move nearby")
def movers():
    import fereg

    rng, shape = np.random.default_rng(0), (100_000, 10)
    moves = rng.choice([-2, -1, 1, 2], shape) * (rng.random(shape) < 0.02)
    firms = (rng.integers(0, 10_000, (shape[0], 1)) + moves.cumsum(axis=1)) % 10_000
    frame = make_panel(np.arange(shape[0]).repeat(10), firms.ravel())
    model = "y ~ a + b | unit + place"
    return against_fereg(lambda: mf.ols(model, frame), lambda: fereg.feols(model, frame), 1.5)


@job("absorb Poisson 1M rows, 10k + 100 levels", 1_000_000, 10_000, 100)
@job("absorb Poisson 1M rows, 50k + 2k levels", 1_000_000, 50_000, 2_000)
def poisson(*sizes):
    import fereg

    frame, model = crossed(*sizes), "n ~ a + b | unit + place"
    return against_fereg(
        lambda: mf.glm(model, frame, "poisson"), lambda: fereg.fepois(model, frame), 2
    )


@job("absorb 2,000 groups of 500 rows, 20 + 25 levels")
def by_group():
    import fereg

    frame = crossed(1_000_000, 20, 25).assign(g=np.arange(2000).repeat(500))
    model, parts = "y ~ a + b | unit + place", [frame[500 * k : 500 * k + 500] for k in range(50)]
    peer = loop("fereg loop", lambda k: fereg.feols(model, parts[k]).pvalue(), 2000, 50, 100)
    return Case(lambda: mf.ols(model, frame, by="g").pvalue, [peer])


def numpy_two_stages(design, instruments, y):
    from scipy.special import stdtr

    cross = instruments.mT @ design
    first = np.linalg.solve(instruments.mT @ instruments, cross)
    bread = np.linalg.inv(first.mT @ cross)
    coef = bread @ (first.mT @ (instruments.mT @ y[..., None]))
    errors, df = y - (design @ coef)[..., 0], y.shape[1] - design.shape[2]
    variance = np.einsum("fi,fi->f", errors, errors)[:, None] / df * np.diagonal(bread, 0, 1, 2)
    return 2 * stdtr(df, -np.abs(coef[..., 0]) / np.sqrt(variance))


@job("iv 100kx100")
def instrumental():
    X, Z, shock = noise(0, 100_000, 100, 1), noise(1, 100_000, 100, 2), noise(2, 100_000, 100)
    price = Z.sum(axis=2) + shock + noise(3, *shock.shape)
    y = X[..., 0] + price / 9 + shock
    design, instruments = (with_ones(np.dstack([X, more])) for more in (price, Z))

    def ours():
        return mf.iv(X, y, endog=price, instruments=Z).pvalue

    assert np.allclose(ours(), numpy_two_stages(design, instruments, y))
    return Case(ours, [beat("NumPy", lambda: numpy_two_stages(design, instruments, y), 4)])
