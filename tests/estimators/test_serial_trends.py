"""`ar1="estimate"` in `theil_sen` and `segmented`, and the test of the residuals' correlation."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from statsmodels.stats.diagnostic import acorr_ljungbox
from support import close, quiet

import manyfit as mf

pytestmark = quiet
SERIAL = {"ar1": "estimate"}


def correlated(rho, rows, fits, seed=0):
    """As (rows, fits), with a variance of 1."""
    shocks = np.random.default_rng(seed).normal(size=(rows, fits))
    shocks[1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks, axis=0)


def holds_level(pvalues, level):
    limit = level * (1.5 if level >= 0.05 else 3)
    return (
        stats.binomtest(int(np.sum(pvalues < level)), len(pvalues), limit, "greater").pvalue > 0.01
    )


@pytest.mark.parametrize(("rho", "rows"), [(0, 12), (0.9, 8), (0.6, 40), (0.9, 100)])
def test_trends_and_breaks_are_not_found_in_correlated_noise(rho, rows, long):
    t = np.arange(float(rows))
    noise = correlated(rho, rows, 40_000 if long else 1500)
    trend = mf.theil_sen(t, noise, **SERIAL).pvalue[:, 1]
    bend = mf.segmented(t, noise + t[:, None], **SERIAL).pvalue_break
    assert all(holds_level(p, level) for p in (trend, bend) for level in (0.05, 1e-3))
    if rho and rows > 8:
        assert np.mean(mf.theil_sen(t, noise).pvalue[:, 1] < 0.05) > 0.2
        assert np.mean(mf.segmented(t, noise).pvalue_break < 0.05) > 0.2


def test_real_ones_are_found_and_covered():
    t = np.arange(120.0)
    noise = correlated(0.6, 120, 600)
    noise[np.random.default_rng(1).random(noise.shape) < 0.15] = np.nan
    line = mf.theil_sen(t, noise + 0.04 * t[:, None], **SERIAL)
    lower, upper = line.conf_int()[:, 1].T
    assert np.mean(line.pvalue[:, 1] < 0.05) > 0.9
    assert 0.92 < np.mean((lower < 0.04) & (upper > 0.04)) < 0.99
    bent = mf.segmented(t, noise + 0.3 * np.maximum(t - 50, 0)[:, None], **SERIAL)
    truth = [0, 0, 0.3, 50]
    bounds = bent.conf_int()
    assert np.mean(bent.pvalue_break < 0.05) > 0.9
    assert np.mean((bounds[..., 0] < truth) & (bounds[..., 1] > truth), axis=0).min() > 0.9
    close(np.sqrt(np.diagonal(bent.cov, 0, 1, 2)), bent.stderr, 1e-7)
    close([np.median(line.rho), np.median(bent.rho)], [0.6, 0.6], 0.08)


@pytest.mark.parametrize("estimator", [mf.theil_sen, mf.segmented])
def test_months_in_any_order_and_group_are_steps(estimator, tmp_path):
    y = correlated(0.7, 60, 3) + np.abs(np.arange(60) - 20)[:, None] / 9
    frame = pd.DataFrame({"g": np.tile([0, 1, 2], 60), "y": y.ravel()})
    frame["t"] = pd.date_range("2020", periods=60, freq="MS").repeat(3)
    frame.loc[2, "t"] = frame.loc[5, "t"]
    fit = estimator("y ~ t", frame.sample(frac=1, random_state=0), by="g", **SERIAL)
    assert fit.status.tolist() == [0, 0, mf.Status.INVALID_DATA]
    close(fit.rho[:2], estimator(np.arange(60), y[:, :2], **SERIAL).rho, 0.02)
    close(fit.coef[:2], estimator("y ~ t", frame, by="g").coef[:2])
    fit.save(tmp_path / "fit.mf")
    close(mf.load(tmp_path / "fit.mf").conf_int(), fit.conf_int())
    with pytest.raises(ValueError, match="'estimate'"):
        estimator("y ~ t", frame, ar1=0.5)


def test_seasons_are_ranked_apart():
    t = np.arange(96.0)
    y = correlated(0.6, 96, 1) + 0.05 * t[:, None]
    plain, seasonal = (
        mf.theil_sen(t, y + size * (t % 4)[:, None], seasons=t % 4, **SERIAL) for size in (0, 50)
    )
    close(seasonal.pvalue, plain.pvalue)
    assert mf.theil_sen(t, y, seasons=t % 4).pvalue[0, 1] < plain.pvalue[0, 1] < 0.01


def test_ljung_box_gives_what_statsmodels_gives():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.integers(0, 3, 150), "x": rng.normal(size=150)})
    frame["y"], frame["w"] = rng.normal(size=150), rng.uniform(1, 3, 150)
    options = {"by": "g", "weights": "w"}
    fit = mf.ols("y ~ x", frame, tests="textbook", **options)
    found = fit.diagnostics(frame).ljung_box(4)
    own = frame["g"] == 1
    errors = fit.residuals(frame, kind="pearson")[own]
    products = np.correlate(errors, errors, "full")[len(errors) - 1 :][:5]
    count = len(errors)
    terms = (products[1:] / products[0]) ** 2 / (count - np.arange(1, 5))
    close(found.stat[1], count * (count + 2) * terms.sum())

    alone = frame[own]
    fit = mf.polynomial(alone["x"], alone["y"], 2, tests="textbook")
    expected = acorr_ljungbox(fit.residuals(alone["x"], alone["y"]), [4])
    close(fit.diagnostics(alone["x"], alone["y"]).ljung_box(4), expected.to_numpy()[0])
    by_powers = mf.polynomial(alone["x"], alone["y"], 2).diagnostics(alone["x"], alone["y"])
    by_formula = mf.ols("y ~ x + I(x**2)", frame, by="g").diagnostics(frame)
    close(by_formula.ljung_box(4).pvalue[1], by_powers.ljung_box(4).pvalue)
    assert np.isnan(by_formula.ljung_box(90)).all()


@pytest.mark.parametrize(("rows", "lags"), [(12, 2), (36, 12), (100, 10)])
def test_ljung_box_holds_its_level_beside_a_trend_and_seasons(rows, lags):
    t = np.arange(rows)
    X = np.column_stack([t, np.sin(t / 2), np.cos(t / 2)])

    def pvalues(y):
        return mf.ols(X, y).diagnostics(X, y).ljung_box(lags).pvalue

    null = pvalues(correlated(0, rows, 5000))
    assert holds_level(null, 0.05) and holds_level(null, 1e-3) and np.mean(null < 0.05) > 0.02
    assert rows < 100 or np.mean(pvalues(correlated(0.5, rows, 200)) < 0.05) > 0.75
