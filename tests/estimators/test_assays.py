"""Curves that start themselves; fixed parameters, other losses, profiles and inversion."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from support import ROOT, close, quiet, read_csv, with_ones

import manyfit as mf
from benchmarks.likelihood_jobs import plate

pytestmark = quiet
R = json.loads((ROOT / "tests/references/likelihoods.json").read_text())
T = np.linspace(0, 4, 40)
TRUTHS = {
    "logistic4": [9, 2, 1.5, 3], "logistic5": [1, 8, 1.5, 3, 2], "hill": [10, 1, 0.7, 1.5],
    "michaelis_menten": [7, 0.5], "exponential": [5, 1.2, 1], "biexponential": [5, 0.4, 5, 6],
    "logistic": [8, 2, 3], "gompertz": [8, 1, 2], "power_law": [2, 0.6],
    "gaussian": [-5, 2.6, 0.3, 1], "lorentzian": [5, 1, 0.2, 1],
}  # fmt: skip


def decays(seed=0, *shape):
    return mf.curves.exponential(T, 5, 1.2, 1) + np.random.default_rng(seed).normal(
        0, 0.2, (*shape, 40)
    )


def test_puromycin_and_dnase_give_what_r_gives():
    frame = read_csv("puromycin")
    rates = mf.curve_fit(mf.curves.michaelis_menten, frame.conc, frame.rate, by=frame.state).group(
        "treated"
    )
    close(rates.conf_int(method="profile"), R["puromycin"]["profile"], 2e-4)  # R interpolates
    frame = read_csv("dnase")
    runs = mf.curve_fit(mf.curves.logistic4, np.log(frame.conc), frame.density, by=frame.Run)
    for fit, name in (rates, "puromycin"), (runs.group(1), "dnase"):
        close([fit.coef, fit.stderr], [R[name]["coef"], R[name]["stderr"]], 1e-5)


@pytest.mark.parametrize("unit", [1e-7, 1, 1e4])
@pytest.mark.parametrize("name", TRUTHS)
def test_each_curve_finds_its_own_start(name, unit):
    model, truth = getattr(mf.curves, name), TRUTHS[name]
    y = model(T, *truth) + np.random.default_rng(0).normal(0, 0.03, (16, 40))
    best = [optimize.least_squares(lambda b, own=own: model(T, *b) - own, truth).cost for own in y]
    fits = mf.curve_fit(model, T[None] * unit, y / unit)
    assert not fits.status.any()
    assert (fits.rss * unit**2 < 2.00002 * np.array(best)).all()


def least_squares_of_sigmoids(x, y):
    """Over a grid of middles and slopes, with the levels solved for; and then from its best."""
    middle, slope = (
        g.reshape(-1, 1)
        for g in np.meshgrid(np.linspace(-12, -1, 441), np.geomspace(0.05, 200, 60))
    )
    shapes = special.expit(slope * (x - middle) * np.sign(middle - x.mean()))
    shapes = shapes / shapes.max(axis=1, keepdims=True)
    shapes -= shapes.mean(axis=1, keepdims=True)
    gains = (y @ (shapes / np.linalg.norm(shapes, axis=1, keepdims=True)).T) ** 2
    return y.var(axis=1) * len(x) - np.nanmax(gains, axis=1)


@np.errstate(all="ignore")
def test_a_plate_reaches_the_best_optima():
    x, y = plate(1, 768)
    fits = mf.curve_fit(mf.curves.logistic4, x[None], y)
    rss = np.sum((y - mf.curves.logistic4(x, *fits.coef.T[..., None])) ** 2, axis=1)
    reached = rss < least_squares_of_sigmoids(x, y) * (1 + 1e-4)
    assert reached.mean() >= 0.99 and fits.status[~reached].all()
    assert not fits.status[np.arange(768) % 4 < 2].any()


def test_fixed_parameters():
    fit = mf.curve_fit(mf.curves.exponential, T, decays(), fixed={"floor": 1})
    expected = mf.curve_fit(lambda t, a, b: a * np.exp(-b * t) + 1, T, decays())
    close([fit.coef[:2], fit.stderr[:2]], [expected.coef, expected.stderr], 1e-7)
    assert (fit.status, fit.coef[2], fit.df_resid) == (0, 1, 38) and np.isnan(fit.stderr[2])
    free = mf.curve_fit(mf.curves.exponential, T, decays())
    close(mf.compare(fit, free).pvalue, stats.f.sf((fit.rss / free.rss - 1) * 37, 1, 37), 1e-6)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_robust_losses_give_what_scipy_gives(loss):
    y = decays() + 5 * (np.arange(40) % 9 == 4)
    expected = optimize.least_squares(
        lambda b: mf.curves.exponential(T, *b) - y,
        [5, 1, 1],
        loss=loss,
        f_scale=0.3,
        ftol=1e-15,
        gtol=1e-15,
    )
    close(mf.curve_fit(mf.curves.exponential, T, y, loss=loss, f_scale=0.3).coef, expected.x, 1e-5)
    fit = mf.curve_fit(mf.curves.exponential, T, y, loss=loss)
    assert (abs(fit.coef - [5, 1.2, 1]) < 3 * fit.stderr).all() and 0.1 < fit.scale < 0.35


@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_a_poisson_curve_is_a_glm(cov):
    y = np.random.default_rng(0).poisson(np.exp(2 - T))
    fit = mf.curve_fit(lambda t, a, b: np.exp(a + b * t), T, y, family="poisson", cov=cov)
    expected = sm.GLM(y, with_ones(T), sm.families.Poisson()).fit(
        tol=1e-13, cov_type=cov.replace("classical", "nonrobust")
    )
    close([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-6)
    close([fit.loglik, fit.deviance], [expected.llf, expected.deviance])


def test_known_variances_and_sandwiches():
    sigma, ids = 0.1 + T / 10, np.arange(40) % 8
    fit = mf.curve_fit(mf.curves.exponential, T, decays(), weights=sigma**-2, absolute_weights=True)
    coef, cov = optimize.curve_fit(
        mf.curves.exponential, T, decays(), [5, 1, 1], sigma, True, ftol=1e-14
    )
    close([fit.coef, fit.stderr], [coef, np.sqrt(np.diag(cov))], 1e-5)
    for cov in "HC3", mf.Cluster(ids):
        line = mf.curve_fit(lambda t, a, b: a + b * t, T, decays(), cov=cov)
        close(line.pvalue, mf.ols(T, decays(), cov=cov).pvalue, 1e-6)


def test_a_profile_ends_where_the_f_test_rejects():
    fits = mf.curve_fit(mf.curves.exponential, T[None], y := decays(1, 3))
    bounds = fits.conf_int(0.9, method="profile")
    for rate in bounds[2, 1]:
        held = mf.curve_fit(mf.curves.exponential, T, y[2], fixed={"rate": rate})
        close(mf.compare(held, fits[2]).pvalue, 0.1, 1e-5)
    close(fits.conf_int(0.9, method="profile", X=T[None], y=y), bounds)
    with pytest.raises(ValueError, match="not the rows that were fitted"):
        fits.conf_int(method="profile", X=T[None], y=y[::-1])


def test_inversion_and_its_coverage():
    fits = mf.curve_fit(mf.curves.exponential, T[None], decays(2, 3000))
    height, rate, floor = fits.coef.T
    close(fits.invert(3), -np.log((3 - floor) / height) / rate)
    close(fits.invert([9, 0])[:, 0], -np.log((9 - floor) / height) / rate)
    assert np.isnan(fits.invert(0)).all()
    found = fits.invert_interval(decays(3, 3000)[:, 5:6])
    assert 0.935 < np.mean((found.lower < T[5]) & (T[5] < found.upper)) < 0.965


@pytest.mark.parametrize("loss", ["huber", "tukey"])
def test_one_wild_row_anywhere(loss):
    y = mf.curves.logistic4(T, 1, 5, 2, 4) + np.random.default_rng(0).normal(0, 0.1, 40)
    fits = mf.curve_fit(mf.curves.logistic4, T[None], y + 1000 * np.eye(40), loss=loss)
    assert not fits.status.any() and abs(fits.coef / [1, 5, 2, 4] - 1).max() < 0.2


def test_each_fit_is_inverted_in_its_own_range():
    x = np.linspace(0, 100, 900) + np.c_[[0, 1000, 1.7e9]]
    y = mf.curves.gaussian(x[0], 4, 50.7, 0.2, 1) + np.random.default_rng(0).normal(0, 0.01, 900)
    fits = mf.curve_fit(
        mf.curves.gaussian, x, np.tile(y, (3, 1)), x[:, :1] * [0, 1, 0, 0] + [4, 50.6, 0.3, 1]
    )
    found = fits.invert_interval(3)
    close(found.estimate - x[:, 0], np.full(3, 50.7 - 0.2 * np.log(4) ** 0.5), 1e-4)
    close(found.stderr, found.stderr[0], 1e-3)
