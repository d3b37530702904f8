"""The classical statistics, against statsmodels and mpmath."""

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
from statsmodels.stats.outliers_influence import variance_inflation_factor
from support import (
    close,
    matches_statsmodels,
    problem,
    read_csv,
    reference,
    some_weights,
    usable,
    with_ones,
)

import manyfit as mf
from manyfit._engine.pvalues import tails
from manyfit._engine.runner import Runner


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_random_problems(ols, seed, intercept):
    rng = np.random.default_rng(seed)
    regressors = rng.integers(1, 12)
    X, y = problem(seed, regressors + rng.integers(12, 150), regressors, gaps=0.1 * (seed % 2))
    X[:, -1] += 100 * X[:, 0] * (seed % 4 == 2)
    weights = some_weights(seed, len(y)) if seed % 3 else None
    matches_statsmodels(
        ols(X, y, weights=weights, intercept=intercept), reference(X, y, weights, intercept)
    )


@pytest.mark.parametrize("correlation", [0, 200])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(4097, 3), (300_001, 2), (1500, 60), (400, 127), (1500, 140)])
def test_tall_and_wide(shape, intercept, correlation):
    X, y = problem(0, *shape, gaps=0.02)
    X[:, 1] += correlation * X[:, 0]
    y[: len(y) // 3] = np.nan
    weights = some_weights(1, len(y)) if intercept else None
    fit = mf.ols(X, y, weights=weights, intercept=intercept)
    expected = reference(X, y, weights, intercept)
    close(fit.coef, expected.params, 1e-9, 1e-9 * fit.stderr.max())
    close([*fit.stderr, fit.r2, fit.loglik], [*expected.bse, expected.rsquared, expected.llf])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("noise", [1e-1, 1e-3, 1e-7])
def test_a_close_wide_fit_keeps_the_digits_of_qr(intercept, noise):
    rng = np.random.default_rng(3)
    X, coef = rng.normal(size=(900, 360)) + 50 * intercept, rng.integers(-2, 3, 360)
    errors, weights = noise * rng.normal(size=900), some_weights(1, 900)
    fit = mf.ols(X, y := X @ coef + errors, weights=weights, intercept=intercept)
    exact = y - X.astype(np.longdouble) @ coef
    expected = reference(X, exact.astype(float), weights, intercept)
    assert not fit.status
    close(fit.coef - np.r_[[0] * intercept, coef], expected.params, 1e-7, 1e-7 * noise + 1e-15)
    close(fit.stderr, expected.bse, 1e-10 if noise > 1e-5 else 1e-7)
    close(fit.fstat, reference(X, y, weights, intercept).fvalue, 1e-11 / noise)
    close(fit.residuals(X, y)[weights > 0], expected.resid, 1e-6, 1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wide_fit_that_leaves_only_rounding_is_perfect(dtype):
    X = np.random.default_rng(3).normal(size=(900, 360)) + 1000
    with pytest.warns(mf.FitWarning, match="PERFECT_FIT"):
        mf.ols(X.astype(dtype), X.sum(axis=1).astype(dtype))


@pytest.mark.parametrize("shape", [(50, 2), (5000, 2), (280_000, 2), (400, 130)])
def test_column_of_ones(shape):
    X, y = problem(0, *shape)
    fit, usual = mf.ols(with_ones(X), y, intercept=False), mf.ols(X, y)
    close([*fit.coef, fit.r2, fit.fstat], [*usual.coef, usual.r2, usual.fstat])


def test_grunfeld_by_firm_as_a_stack():
    table = read_csv("grunfeld")
    X = table[["value", "capital"]].to_numpy().reshape(10, 20, 2)
    y = table["inv"].to_numpy().reshape(10, 20)
    for k, fit in enumerate(mf.ols(X, y)):
        matches_statsmodels(fit, reference(X[k], y[k]))


def test_french_portfolios_as_many_responses():
    table = read_csv("french_monthly")
    X, Y = table[["MktRF", "SMB", "HML"]].to_numpy(), table.iloc[:, 6:].to_numpy()
    for k, fit in enumerate(mf.ols(X, Y)):
        matches_statsmodels(fit, reference(X, Y[:, k]))


def test_airquality_with_its_gaps():
    table = read_csv("airquality")
    X, Y = table[["Solar.R", "Wind"]].to_numpy(), table[["Ozone", "Temp"]].to_numpy()
    fits = mf.ols(X, Y)
    assert fits.nobs.tolist() == [111, 146]
    for k, fit in enumerate(fits):
        matches_statsmodels(fit, reference(X, Y[:, k]))


def test_stack_with_many_responses_and_their_own_weights():
    X, _ = problem(0, 2, 3, 25, 2)
    Y = np.random.default_rng(0).normal(size=(2, 1, 25, 4, 5))
    weights = some_weights(0, 2, 3, 25, 4, 5)
    for own in (weights, weights[..., 0, 0]):
        fit = mf.ols(X, Y, weights=own)
        assert fit.coef.shape == (2, 3, 4, 5, 3)
        for a, b, c, d in [(0, 0, 0, 0), (1, 2, 3, 4), (1, 0, 2, 1)]:
            w = own[a, b, :, c, d] if own.ndim == 5 else own[a, b]
            matches_statsmodels(fit[a, b, c, d], reference(X[a, b], Y[a, 0, :, c, d], w))


def test_intercept_only():
    y = problem(0, 30, 1)[1]
    fit = mf.ols(np.empty((30, 0)), y)
    close([fit.coef[0], fit.pvalue[0], fit.r2], [y.mean(), scipy.stats.ttest_1samp(y, 0).pvalue, 0])


@pytest.mark.parametrize("ones", [False, True])
def test_collinearity_measures(ols, ones):
    (X, y), weights = problem(3, 40, 3, gaps=0.1), some_weights(3, 40)
    X[:, 2] += 2 * X[:, 0]
    design, keep = with_ones(X) if ones else X, usable(X, y)
    fit = ols(design, y, intercept=not ones)
    close(fit.vif, [np.nan] + [variance_inflation_factor(with_ones(X[keep]), j) for j in (1, 2, 3)])
    close(fit.standardized_coef[1:], fit.coef[1:] * X[keep].std(axis=0) / y[keep].std())
    weighted = ols(design, y, weights=weights, intercept=not ones)
    close(weighted.condition_number, reference(X, y, weights).condition_number)


def log_tail(odds, a, b):
    """log Iₓ(a, b) for x = 1 / (1 + odds), by quadrature in u = −log of the variable."""
    start, log_beta = mpmath.log1p(odds), mpmath.log(mpmath.beta(a, b))

    def log_density(u):
        return -a * u + (b - 1) * mpmath.log(-mpmath.expm1(-u))

    steps = [start + mpmath.mpf(2) ** k / a for k in range(-14, 13)]
    integral = mpmath.quad(
        lambda u: mpmath.exp(log_density(u) - log_density(start)), [start, *steps]
    )
    return mpmath.log(integral) + log_density(start) - log_beta


@pytest.mark.parametrize("df", [1, 2, 3.5, 16, 99, 1234, 1e5, 1e7])
def test_p_values_match_mpmath(df):
    t = np.array([0.05, 0.7, 1.7, 2.3, 2.6, 2.7, 3.3, 8, 30, 1e3, 1e160])
    with mpmath.workdps(30):
        logs = [log_tail(mpmath.mpf(v) ** 2 / df, mpmath.mpf(df) / 2, 0.5) for v in t]
        exact = [float(mpmath.exp(v)) for v in logs]
    dfs = np.full(len(t), float(df))
    close(tails(Runner(), -t, dfs), exact, 1e-11, 1e-305)
    close(tails(Runner(), t, dfs, logarithm=True), [float(v) for v in logs], 1e-11)


def test_tails_match_scipy_everywhere():
    rng = np.random.default_rng(0)
    df = np.ceil(10 ** rng.uniform(0, 5, 20_000))
    tested = np.ceil(10 ** rng.uniform(0, 2.7, 20_000))
    f = scipy.stats.f.isf(10 ** -rng.exponential(2, 20_000), tested, df).clip(max=1e30)
    share = (
        tested * f / (df + tested * f)
    )  # each form of the beta function where it keeps its digits
    near = scipy.special.betaincc(tested / 2, df / 2, share)
    far = scipy.special.betainc(df / 2, tested / 2, df / (df + tested * f))
    close(tails(Runner(), f, df, tested), np.where(share < 0.5, near, far), 1e-10)
    t = rng.normal(0, 3, 20_000)
    close(tails(Runner(), t, df), 2 * scipy.stats.t.sf(abs(t), df), 1e-11)
    close(tails(Runner(), t, df * np.inf), 2 * scipy.stats.norm.sf(abs(t)), 1e-11)
    close(
        tails(Runner(), np.array([0, np.inf, np.nan, 1]), np.array([3.0, 3, 3, np.nan])),
        [1, 0, np.nan, np.nan],
    )


def test_tabulated_tails_agree_with_the_exact_ones():
    df = np.array([*range(1, 520), 2.5, 99.5, 100.5, *np.geomspace(101, 1e9, 60), np.inf, np.nan])
    t = np.tile([0, *np.geomspace(1e-9, 1e3, 300), 1e49, 1e200, np.inf, np.nan], (len(df), 1))
    close(tails(Runner(), -t, df), np.exp(tails(Runner(), t, df, logarithm=True)), 2e-12, 1e-305)
