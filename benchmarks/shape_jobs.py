"""Penalties, constraints and shapes. The time of mgcv is from `peers.R`."""

import numpy as np
import scipy.optimize

import manyfit as mf

from .job import Case, beat, job, loop, make_stack, noise, size_name, with_ones

_SIZES = (100_000, 100, 10), (7000, 230, 23)


def _sparse(size):
    X = noise(0, size[0], size[1], size[2] - 1) + noise(2, *size[:2], 1) / 2
    return X, X[..., :4] @ [1, -1, 0.5, 0.2] + noise(1, *size[:2])


def lasso(size, alpha=0.1):
    import glmnetrs

    (X, y), own = _sparse(size), {"nlambda": 100} if alpha is None else {"lambda_": [alpha]}
    peer = loop(
        "glmnet-rs",
        lambda i: glmnetrs.glmnet(X[i], y[i], standardize=False, **own),
        len(y),
        300,
        20,
    )
    return Case(lambda: mf.lasso(X, y, alpha).coef, [peer])


def lasso_path(size):
    return lasso(size, None)


def nnls(size):
    X, y = _sparse(size)
    peer = loop("SciPy loop", lambda i: scipy.optimize.nnls(X[i], y[i]), len(y), 2000, 10)
    return Case(lambda: mf.nnls(X, y), [peer])


def _centred_products(X, y):
    X = X - X.mean(axis=1, keepdims=True)
    return X.mT @ X, (y[:, None] @ X)[:, 0]


def numpy_pls(X, y, components):
    """Conjugate gradients on the cross-products."""
    gram, pull = _centred_products(X, y)
    coef, direction = 0 * pull, pull
    for _ in range(components):
        turned, squares = (gram @ direction[..., None])[..., 0], np.vecdot(pull, pull)[:, None]
        length = squares / np.vecdot(direction, turned)[:, None]
        coef, pull = coef + length * direction, pull - length * turned
        direction = pull + np.vecdot(pull, pull)[:, None] / squares * direction
    return coef


def pls(size):
    X, y = _sparse(size)
    assert np.allclose(mf.pls(X[:9], y[:9], 3).coef[:, 1:], numpy_pls(X[:9], y[:9], 3))
    return Case(lambda: mf.pls(X, y, 3).coef, [beat("NumPy", lambda: numpy_pls(X, y, 3), 3)])


def pcr(size):
    X, y = _sparse(size)

    def peer():
        gram, pull = _centred_products(X, y)
        values, vectors = (part[..., -3:] for part in np.linalg.eigh(gram))
        return np.vecdot(vectors, pull[:, None] @ vectors / values[:, None])

    return Case(lambda: mf.pcr(X, y, 3).coef, [beat("NumPy", peer, 2)])


def lars(size):
    from sklearn.linear_model import lars_path

    X, y = _sparse(size)
    return Case(
        lambda: mf.lars(X, y).path_coef,
        [loop("scikit-learn", lambda i: lars_path(X[i], y[i]), len(y), 100, 50)],
    )


for size in _SIZES:
    for build in lasso, lasso_path, nnls, pls, pcr, lars:
        job(f"{build.__name__} {size_name(*size)}", size)(build)

_OTHERS = {
    "lasso, cross-validated": lambda X, y: mf.lasso(X, y, select="cv"),
    "lasso, logistic": lambda X, y: mf.lasso(X, y > 0, 0.02, family="binomial"),
    "constrained to a simplex": lambda X, y: mf.constrained(X, y, (0, 1), (np.ones(9), 1)),
    "stepwise": mf.stepwise,
    "stepwise, exhaustive": lambda X, y: mf.stepwise(X, y, "exhaustive"),
    "gradient_descent": mf.gradient_descent,
    "interval_predictor": mf.interval_predictor,
}


def beside_least_squares(name):
    X, y = _sparse((20_000, 100, 10))
    peer = loop("lstsq loop", lambda i: np.linalg.lstsq(with_ones(X[i]), y[i]), len(y), 1000)
    return Case(lambda: _OTHERS[name](X, y).coef, [peer])


for name in _OTHERS:
    job(f"{name} 20kx100x10", name)(beside_least_squares)


@job("segmented 100kx100", 100_000, 100)
@job("segmented 13kx470", 13_000, 470)
def segmented(count, rows):
    import pwlf

    x = np.random.default_rng(0).uniform(0, 10, (count, rows))
    y = np.abs(x - 4) + noise(1, count, rows)
    peer = loop(
        "pwlf's local search",
        lambda i: pwlf.PiecewiseLinFit(x[i], y[i]).fitfast(2),
        count,
        20,
        1000,
    )
    return Case(lambda: mf.segmented(x, y).pvalue_break, [peer])


def numpy_spectrum(t, Y, frequencies):
    """The power alone, in slices that stay in cache."""
    waves = np.stack([f(2 * np.pi * frequencies[:, None] * t) for f in (np.cos, np.sin)], axis=2)
    basis = (
        np.linalg.qr(waves - waves.mean(axis=1, keepdims=True))[0]
        .transpose(1, 2, 0)
        .reshape(len(t), -1)
    )
    power = np.empty((len(Y), len(frequencies)))
    for k in range(0, len(Y), 256):
        own = Y[k : k + 256] - Y[k : k + 256].mean(axis=1, keepdims=True)
        squares = np.square(own / np.linalg.norm(own, axis=1, keepdims=True) @ basis)
        np.add(*np.split(squares, 2, axis=1), out=power[k : k + 256])
    return power


@job("spectrum 100kx100, 1,000 frequencies, shared times", "all")
@job("spectrum 100kx100, 1,000 frequencies, shared times, power alone", "power")
def shared_times(keep):
    t, Y, grid = (
        np.random.default_rng(0).uniform(0, 30, 100),
        noise(1, 100_000, 100),
        np.linspace(0.01, 4, 1000),
    )
    assert np.allclose(mf.spectrum(t, Y[0], grid).power, numpy_spectrum(t, Y[:1], grid))
    peer = beat("NumPy, power alone", lambda: numpy_spectrum(t, Y, grid), 2)
    return Case(lambda: mf.spectrum(t[None], Y, grid, keep=keep).power, [peer])


@job("spectrum 20kx100, 1,000 frequencies, own times")
def own_times():
    import nifty_ls

    t, Y = np.sort(np.random.default_rng(0).uniform(0, 30, (20_000, 100))), noise(1, 20_000, 100)
    peer = loop(
        "nifty-ls",
        lambda i: nifty_ls.lombscargle(t[i], Y[i], fmin=0.01, fmax=4, Nf=1000),
        len(Y),
        200,
        10,
    )
    return Case(lambda: mf.spectrum(t, Y, np.linspace(0.01, 4, 1000)).power, [peer])


@job("gam 20kx200")
def additive():
    X, y = make_stack(20_000, 200, 3)
    y += np.sin(2 * X[..., 0])
    return Case(
        lambda: mf.gam(X, y, smooth=[0]).pvalue, [beat("own ols", lambda: mf.ols(X, y).pvalue)]
    )


@job("kernel_regression 1kx100x3")
def kernel_regression():
    from statsmodels.nonparametric.kernel_regression import KernelReg

    X, y = make_stack(1000, 100, 3)
    peer = loop("statsmodels", lambda i: KernelReg(y[i], X[i], "cc", "lc"), len(y), 2, 50)
    return Case(lambda: mf.kernel_regression(X, y, "diagonal").press, [peer])


@job("necessity 100kx100")
def necessity():
    x, y = noise(0, 2, 100_000, 100)
    shuffles = np.argsort(noise(1, 999, 100))

    def peer(i):
        return np.maximum.accumulate(y[i][shuffles], axis=1)[:, :-1] @ np.diff(np.sort(x[i]))

    return Case(lambda: mf.necessity(x, y).pvalue, [loop("NumPy loop", peer, len(y), 200, 50)])
