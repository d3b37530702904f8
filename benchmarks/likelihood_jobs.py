"""Likelihoods and plates of curves. The times of nnet, ordinal and survival are from `peers.R`."""

import numpy as np
import scipy.optimize
from scipy import stats

import manyfit as mf

from .job import Case, job, loop, make_stack, noise, size_name, with_ones

_SIZES = (20_000, 200, 4), (3000, 730, 7)


def _levels(size):
    X, y = make_stack(*size)
    return X, np.digitize(y + 2 * noise(2, *y.shape), [-1.5, 1.5])


def multinomial(size):
    import statsmodels.api as sm

    X, y = _levels(size)
    peer = loop(
        "statsmodels",
        lambda i: sm.MNLogit(y[i], with_ones(X[i])).fit(disp=0).pvalues,
        len(y),
        50,
        50,
    )
    return Case(lambda: mf.multinomial(X, y).pvalue, [peer])


def ordered(size):
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    X, y = _levels(size)

    def peer(i):
        return OrderedModel(y[i], X[i], distr="logit").fit(method="bfgs", disp=0).pvalues

    return Case(lambda: mf.ordered(X, y).pvalue, [loop("statsmodels", peer, len(y), 10, 50)])


def _by_scipy(loglik, start, count):
    def peer(i):
        return scipy.optimize.minimize(lambda b: -loglik(i, b).sum(), start)

    return [loop("SciPy loop", peer, count, 5, 50)]


def tobit(size):
    X, y = make_stack(*size)

    def loglik(i, b):
        z = (np.maximum(y[i], -1) - b[0] - X[i] @ b[1:-1]) * np.exp(-b[-1])
        return np.where(y[i] > -1, -0.5 * z * z - b[-1], scipy.special.log_ndtr(z))

    return Case(
        lambda: mf.censored(X, y, lower=-1).pvalue, _by_scipy(loglik, np.zeros(size[2] + 1), len(y))
    )


for size in _SIZES:
    for build in multinomial, ordered, tobit:
        job(f"{build.__name__} {size_name(*size)}", size)(build)


def _student(y, x, level, slope, scale):
    return stats.t.logpdf(y, 4, level + slope * x, scale)


@job("mle, t errors, 20kx200")
def student():
    X, y = make_stack(20_000, 200, 2)
    peer = _by_scipy(lambda i, b: _student(y[i], X[i, :, 0], *b), [0, 0, 1], len(y))
    return Case(lambda: mf.mle(_student, X[..., 0], y, [0, 0, 1]).pvalue, peer)


@job("choice, 5k fits of 100 cases x 4")
def choice():
    from statsmodels.discrete.conditional_models import ConditionalLogit

    X, utility = make_stack(5000, 400, 4)
    utility = utility.reshape(-1, 100, 4)
    y = (utility == utility.max(axis=2, keepdims=True)).reshape(-1, 400)
    case = np.arange(400) // 4

    def peer(i):
        return ConditionalLogit(y[i], X[i], groups=case).fit(disp=0).pvalues

    return Case(
        lambda: mf.choice(X, y, case=case).pvalue, [loop("statsmodels", peer, len(y), 3, 50)]
    )


def plate(seed, wells):
    """Log doses in triplicate, and responses that rise, fall, stay flat or are cut
    short, in turn.
    """
    rng, x, kind = (
        np.random.default_rng(seed),
        np.repeat(np.linspace(-9, -4, 8), 3),
        np.arange(wells) % 4,
    )
    left, right = np.array([[0, 100], [100, 0], [50, 50], [100, 0]])[kind].T
    middle = np.where(kind == 3, rng.uniform(-4.6, -3.8, wells), rng.uniform(-8, -5, wells))
    truth = np.array([left, right, middle, rng.uniform(1, 4, wells)])
    return x, mf.curves.logistic4(x, *truth[..., None]) + 4 * rng.normal(size=(wells, len(x)))


@job("curve_fit, 20k wells with no start")
def wells():
    x, y = plate(0, 20_000)

    def peer(i):
        start = [y[i, :3].mean(), y[i, -3:].mean(), -6.5, 1]
        return scipy.optimize.least_squares(
            lambda b: mf.curves.logistic4(x, *b) - y[i], start, method="lm"
        )

    theirs = loop("SciPy loop, one start", peer, len(y), 200, 2)
    return Case(lambda: mf.curve_fit(mf.curves.logistic4, x[None], y).pvalue, [theirs])
