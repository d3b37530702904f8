"""GLMs, absorbed effects and their kin at the edges: the answer is right, or has a status."""

import numpy as np
import pytest
from scipy.special import expit
from support import close, quiet

import manyfit as mf

pytestmark = quiet


def with_dummies(X, *factors):
    dummies = np.hstack([np.eye(own.max() + 1)[own][:, 1:] for own in factors])
    return np.dstack([X, np.broadcast_to(dummies, (len(X), *dummies.shape))])


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_very_unequal_weights_on_yes_or_no(link):
    rng = np.random.default_rng(0)
    X, (firm, year) = rng.normal(size=(300, 60, 2)), np.divmod(np.arange(60), 4)
    y = rng.random((300, 60)) < expit(X @ [1, -1] + rng.normal(size=(300, 15))[:, firm])
    weights = rng.lognormal(0, 2, y.shape)
    fit = mf.glm(X, y, "binomial", link, absorb=[firm, year], weights=weights)
    design = with_dummies(X, firm, year)  # whose p-values nothing reads
    dummies = mf.glm(design, y, "binomial", link, weights=weights, tests="textbook")
    stalled = (fit.status | dummies.status) & mf.Status.NOT_CONVERGED != 0
    both = ~stalled & (fit.status == 0)
    assert stalled.sum() <= 3
    assert both.sum() > 240
    close(fit.deviance[both], dummies.deviance[both], 1e-5, 1e-6)


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_an_absorbed_mean_held_at_zero(link):
    rng = np.random.default_rng(0)
    X, firm = rng.random((100, 40, 1)), np.arange(40) // 10
    y = rng.poisson(4 * X[..., 0] ** 2)
    fit = mf.glm(X, y, "poisson", link, absorb=firm)
    dummies = mf.glm(with_dummies(X, firm), y, "poisson", link)
    assert (fit.status == mf.Status.BOUNDARY).any()
    np.testing.assert_array_equal(fit.status, dummies.status)
    close(fit.coef[:, 0], dummies.coef[:, 1], 1e-4)  # η is off by the root of the barrier
    close(fit.deviance, dummies.deviance, 1e-6)


def test_robust_errors_where_a_likelihood_curves_upwards():
    rng = np.random.default_rng(0)
    x, firm = rng.random(20_000), np.arange(20_000) % 4
    y = rng.exponential(1 + x + firm)
    errors = [
        mf.glm(x, y, "gamma", "identity", absorb=firm, cov=c).stderr for c in ("HC1", "classical")
    ]
    close(*errors, 0.04)


@pytest.mark.parametrize("family", [None, "poisson"])
def test_dropped_rows_count_with_their_copies(family):
    rng = np.random.default_rng(0)
    x, firm, copies = rng.normal(size=41), np.arange(41) // 5, rng.integers(1, 4, 41)
    y = rng.poisson(3, 41) * (firm > 0)
    copies[-1], x[2] = 1, np.nan
    estimate = mf.ols if family is None else lambda *a, **k: mf.glm(*a, family, **k)
    fit = estimate(x, y, absorb=firm, freq_weights=copies)
    copied = estimate(x.repeat(copies), y.repeat(copies), absorb=firm.repeat(copies))
    assert (fit.dropped, fit.nobs) == (copied.dropped, copied.nobs)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_nested_factors_take_no_degrees_of_freedom_among_many_effects(order):
    rng = np.random.default_rng(0)
    worker, firm = np.arange(12_000) // 10, rng.integers(0, 600, 12_000)
    x, y = rng.normal(size=(2, 12_000))
    factors = worker, firm, firm // 4
    fit, without = (
        mf.ols(x, y, absorb=own) for own in ([factors[k] for k in order], [worker, firm])
    )
    assert fit.df_resid == without.df_resid == 12_000 - 1200 - 600
    close(fit.stderr, without.stderr, 1e-7)


def sample():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    return X, np.exp(X @ [0.3, 0.2] + rng.normal(size=60) / 4), X[:, 0] + rng.normal(size=60) / 2


FIRM = np.arange(60) // 10
# Each with the power of y's unit that its slopes have.
CALLS = {
    "ols": (lambda X, y, _: mf.ols(X, y, absorb=FIRM), 1),
    "robust": (lambda X, y, _: mf.robust(X, y, "tukey"), 1),
    "quantile": (lambda X, y, _: mf.quantile(X, y), 1),
    "fama_macbeth": (lambda X, y, _: mf.fama_macbeth(X, y, FIRM), 1),
    "iv": (lambda X, y, z: mf.iv(X[:, 1:], y, endog=X[:, 0], instruments=z, cov="HC1"), 1),
    "quasipoisson": (lambda X, y, _: mf.glm(X, y, "quasipoisson"), 0),
    "absorbed quasipoisson": (lambda X, y, _: mf.glm(X, y, "quasipoisson", absorb=FIRM), 0),
    "absorbed gamma": (lambda X, y, _: mf.glm(X, y, "gamma", absorb=FIRM), -1),
    "absorbed log": (lambda X, y, _: mf.glm(X, y, "gaussian", "log", absorb=FIRM), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_extreme_units(name):
    (call, power), (X, y, z) = CALLS[name], sample()
    base = call(X, y, z)
    moderate = [(1e-150, 1), (1e150, 1), (1, 1e-60), (1, 1e60)]
    for units in [*moderate, (1e-310, 1), (1e300, 1), (1, 1e170), (1, 1e-170)]:
        fit, unit = call(X * units[0], y * units[1], z), units[0] / units[1] ** power
        assert fit.status == 0 or units not in moderate
        if fit.status == 0:
            close(fit.coef[-2:] * unit, base.coef[-2:], 1e-5)
            close(fit.stderr[-2:] * unit, base.stderr[-2:], 1e-5)


def test_a_vast_column_has_no_error_in_total_least_squares():
    X, y, _ = sample()
    limit = mf.tls(X * [1e8, 1], y)
    for unit in 1e60, 1e150, 1e300:
        fit = mf.tls(X * [unit, 1], y)
        close([fit.coef[2], fit.stderr[2]], [limit.coef[2], limit.stderr[2]], 1e-8)


@pytest.mark.parametrize("given", [{"firth": 5}, {"dispersion": True}, {"power": True}])
def test_glm_reads_no_argument_loosely(given):
    (name,) = given
    family = {"firth": "poisson", "dispersion": "negative_binomial", "power": "tweedie"}[name]
    with pytest.raises((TypeError, ValueError), match=name):
        mf.glm([0, 1, 2, 3], [1, 0, 2, 5], family, **given)
