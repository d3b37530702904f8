"""The estimators beyond least squares."""

import numpy as np
import scipy.optimize
import scipy.special

import manyfit as mf

from . import rivals
from .job import Case, beat, job, loop, make_stack, noise, with_ones

SIZE = 100_000, 100, 4


def logit_terms(eta, y):
    mean = scipy.special.expit(eta)
    return mean * (1 - mean), y - mean


def poisson_terms(eta, y):
    mean = np.exp(eta)
    return mean, y - mean


def probit_terms(eta, y):
    mean, density = scipy.special.ndtr(eta), np.exp(-0.5 * eta * eta) / np.sqrt(2 * np.pi)
    ratio = density / (mean * (1 - mean))
    return density * ratio, (y - mean) * ratio


@job("glm probit 100kx100x4", "binomial", "probit", probit_terms, 5)
@job("glm poisson 100kx100x4", "poisson", "log", poisson_terms, 5)
@job("glm logistic 100kx100x4", "binomial", "logit", logit_terms, 10)
def glm(family, link, terms, target):
    X, rng = noise(0, *SIZE[:2], 3), np.random.default_rng(1)
    eta, design = 0.2 + X @ [0.5, -0.3, 0.2], with_ones(X)
    chance = scipy.special.ndtr(eta) if link == "probit" else scipy.special.expit(eta)
    y = 1.0 * (rng.poisson(np.exp(eta)) if family == "poisson" else rng.random(eta.shape) < chance)
    peer = beat("six NumPy Newton steps", lambda: rivals.newton_steps(design, y, terms), target)
    return Case(lambda: mf.glm(X, y, family, link).pvalue, [peer])


@job("median 100kx100x4", mf.quantile, "QuantReg")
@job("huber 100kx100x4", mf.robust, "RLM")
def resistant(estimator, model):
    import statsmodels.api as sm

    X, y = make_stack(*SIZE)
    y += np.random.default_rng(2).standard_t(3, y.shape)
    design = with_ones(X[:100])
    peer = loop(
        "statsmodels loop", lambda i: getattr(sm, model)(y[i], design[i]).fit(), len(X), 100, 200
    )
    return Case(lambda: estimator(X, y).pvalue, [peer])


def decay(t, a, b, c):
    return a * np.exp(-b * t) + c


@job("curve_fit 100kx50")
def curves():
    t, start = np.linspace(0, 4, 50), [1.0, 1.0, 0.0]
    truth = np.random.default_rng(0).uniform([1.5, 0.7, 0], [3.5, 2, 1], (100_000, 3))
    y = decay(t, *truth.T[..., None]) + 0.05 * noise(1, 100_000, 50)
    peer = loop(
        "SciPy loop", lambda i: scipy.optimize.curve_fit(decay, t, y[i], start), len(y), 500, 150
    )
    return Case(lambda: mf.curve_fit(decay, t[None], y, start).pvalue, [peer])


SHRUNK = {
    "ridge": lambda X, y: mf.ridge(X, y, 2.0).coef,
    "bayes": lambda X, y: mf.bayes(X, y, mf.NormalInverseGamma(0, 0.5, 1, 1)).stderr,
    "tls": lambda X, y: mf.tls(X, y).stderr,
}


def shrunk(name):
    X, y = make_stack(1_000_000, 20, 4)
    own = beat("own ols", lambda: mf.ols(X, y).stderr, None if name == "tls" else 0.5)
    return Case(lambda: SHRUNK[name](X, y), [own])


for name in SHRUNK:
    job(f"{name} 1Mx20x4", name)(shrunk)


@job("loess 20k")
def loess():
    from statsmodels.nonparametric.smoothers_lowess import lowess

    x = np.sort(noise(0, 20_000))
    y = np.sin(3 * x) + noise(1, 20_000)
    peer = beat("statsmodels lowess", lambda: lowess(y, x, 0.1, 0, is_sorted=True), 5)
    return Case(lambda: mf.loess(x, y, 0.1, 1), [peer])


@job("isotonic 100kx100")
def isotonic():
    from sklearn._isotonic import _inplace_contiguous_isotonic_regression as pool

    x = np.linspace(0, 2, 100)
    y, weights = x + noise(0, 100_000, 100), np.ones(100)
    bare = loop(
        "scikit-learn's kernel", lambda i: pool(y[i].copy(), weights.copy()), len(y), 5000, 5
    )
    return Case(lambda: mf.isotonic(x[None], y).levels, [bare])


@job("theil_sen 100kx40")
def theil_sen():
    x, (i, j) = np.arange(40.0), np.triu_indices(40, 1)
    y = 0.02 * x + noise(0, 100_000, 40)

    def batched(rows):
        slopes = np.sort((rows[:, j] - rows[:, i]) / (x[j] - x[i]))
        slope, score = slopes[:, 389:391].mean(axis=1), np.sign(slopes).sum(axis=1)
        pvalue = 2 * scipy.special.ndtr((1 - abs(score)) / np.sqrt(40 * 39 * 85 / 18))
        return slope, np.median(rows - slope[:, None] * x, axis=1), pvalue

    peer = loop("NumPy", lambda k: batched(y[500 * k : 500 * k + 500]), 200, 20, 3)
    return Case(lambda: mf.theil_sen(x[None], y).pvalue, [peer])
