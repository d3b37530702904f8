"""Users' likelihoods, and the derivatives that tracing gives them."""

import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats
from support import close, is_maximum, quiet, with_ones

import manyfit as mf
from manyfit._engine.runner import Runner
from manyfit._engine.tracing.programs import assemble, evaluate_program, slopes
from manyfit._engine.tracing.symbols import FUNCTIONS, log_bivariate_ndtr, symbol

pytestmark = quiet
NOT_UFUNCS = {"where", "clip", "polyval", "ones_like", "zeros_like", "full_like"}


def with_derivatives(function, x):
    value = function(t := symbol(0))
    (first,) = slopes([value], t)
    return evaluate_program(Runner(1), assemble([value, first, *slopes([first], t)], 1), [x])


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - NOT_UFUNCS))
def test_each_function_and_its_two_derivatives(name):
    ufunc = getattr(np, name, None) or getattr(special, name)

    def function(x):
        return ufunc(x) if ufunc.nin == 1 else ufunc(x, 0.77 + x * x / 8)

    x, h = np.array([0.11, 0.35, 0.62, 0.95]), 1e-4
    if name in ("digamma", "psi"):  # whose second derivative is refused
        return close(with_derivatives(special.gammaln, x)[1], ufunc(x))
    low, middle, high = (1.0 * function(x + step) for step in (-h, 0, h))
    value, first, second = with_derivatives(function, x)
    close(value, middle, 1e-12)
    close([first, second], [(high - low) / (2 * h), (high - 2 * middle + low) / h**2], 1e-4, 1e-6)


def test_the_far_tails():
    z = np.array([-1e5, -400, -40, -8, 0, 8, 30])
    value, first, second = with_derivatives(special.log_ndtr, z)
    close(value, special.log_ndtr(z), 1e-12, 1e-15)
    close(first, np.sqrt(2 / np.pi) / special.erfcx(-z / 2**0.5), 1e-11)
    close(second[:3], -1 + 1 / z[:3] ** 2, 1e-5)
    value = with_derivatives(lambda a: log_bivariate_ndtr(a, a / 2, 0 * a), z[1:])[0]
    close(value, special.log_ndtr(z[1:]) + special.log_ndtr(z[1:] / 2), 1e-9, 1e-12)


def test_a_negative_binomial_gives_what_statsmodels_gives():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = rng.poisson(np.exp(1 + X @ [0.5, -0.3]) * rng.gamma(2, 0.5, 500))

    def logpdf(y, x, a, b, c, alpha):
        mean, size = math.exp(a + b * x[0] + c * x[1]), 1 / alpha
        ways = math.lgamma(y + size) - math.lgamma(size) - special.gammaln(y + 1)
        return ways + y * np.log(mean * alpha) - (y + size) * np.log1p(mean * alpha)

    for cov in "classical", "HC0":
        fit = mf.mle(logpdf, tuple(X.T), y, [0, 0, 0, 1], ([-9, -9, -9, 1e-6], 9), cov=cov)
        expected = sm.NegativeBinomial(y, with_ones(X)).fit(
            [1, 0.5, -0.3, 0.5], "newton", disp=0, cov_type=cov.replace("classical", "nonrobust")
        )
        close([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-6)
    close(fit.log_density(tuple(X.T), y), expected.model.loglikeobs(expected.params), 1e-6)
    assert fit.terms == ("a", "b", "c", "alpha") and not hasattr(fit, "r2")


def test_branches_and_scipys_laws():
    x, e = np.random.default_rng(1).standard_t(4, (2, 300))

    def logpdf(y, x, left, right, scale, df):
        if x < 0:
            return stats.t.logpdf(y, df, left * x, scale)
        return stats.t.logpdf(y, df, loc=right * x, scale=scale)

    y = abs(x) + e
    fit = mf.mle(logpdf, x, y, {"df": 5, "scale": 1, "left": 0, "right": 0})
    is_maximum(fit, lambda b: stats.t.logpdf(y, b[3], np.where(x < 0, *b[:2]) * x, b[2]))


def test_what_has_no_optimum_gets_a_status():
    def counts(y, x, level):
        return y * level - np.exp(level)

    fits = mf.mle(counts, None, [[1, 2, 3], [0, 0, 0], [1, np.inf, 2]], [[0], [0], [0]])
    assert fits.status.tolist() == [0, mf.Status.SEPARATED, mf.Status.INVALID_DATA]
    close(fits.coef[:, 0], [np.log(2), np.nan, np.nan])
    held = mf.mle(counts, None, [1, 2, 3], [0], (-1, 0.5))
    assert held.status == mf.Status.BOUNDARY and held.coef == 0.5 and np.isnan(held.stderr)
    for logpdf in (
        lambda y, x, a, b: -((y - a - b) ** 2), lambda y, x, a, b: a * y - b * b,
        lambda y, x, a, b: np.log(a * b * y), lambda y, x, a, b: a * a - b * b + 0 * y,
    ):  # fmt: skip
        fit = mf.mle(logpdf, None, [1, 2, 4], [0, 0], tests="textbook")
        assert fit.status and np.isnan(fit.pvalue[0])
    ridge = mf.mle(lambda y, x, a, b: -((y - a - b) ** 2), None, [1, 2, 4], [0, 0])
    assert (ridge.pvalue == 1).all() and np.isinf(ridge.conf_int()).all()
    with pytest.raises(TypeError, match="calls jv"):
        mf.mle(lambda y, x, a: special.jv(0, a * y), None, [1, 2], [1])


def test_a_tail_that_cannot_be_traced_is_named():
    def logpdf(y, x, shape):
        return stats.gamma.logsf(y, shape)

    with pytest.raises(TypeError, match=r"gamma\.logsf, whose derivatives are not known"):
        mf.mle(logpdf, None, [1, 2, 3], p0=[1])
