"""Censored regression with few failures: its terms' limits, its quantiles and its scores."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose as close
from scipy import optimize, stats

import manyfit as mf

LAWS = {"extreme": stats.gumbel_l, "normal": stats.norm, "logistic": stats.logistic}
STOP = np.log(1000)
pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")


def life_tests(dist, fits, units, share):
    """Log lives of location 7 and scale ½, and the log time by which this share should fail."""
    law = LAWS[dist](7, 0.5)
    return law.rvs((fits, units), np.random.default_rng(0)), law.ppf(share)


def plain_root(y, stop, shift, value):
    """Of the Weibull likelihood ratio for location + shift·scale = value, by brute force."""
    failed = y < stop
    y = np.minimum(y, stop)

    def deviance(value, log_scale):
        z = (y - value) / np.exp(log_scale) + shift
        return 2 * (np.exp(np.minimum(z, 300)).sum() - (z[failed] - log_scale).sum())

    best = optimize.minimize(lambda p: deviance(*p), [stop + 1, 0], method="Nelder-Mead")
    held = optimize.minimize_scalar(lambda s: deviance(value, s), bounds=(-6, 5))
    return np.sign(best.x[0] - value) * np.sqrt(held.fun - best.fun)


def accelerated(seed=0):
    rng = np.random.default_rng(seed)
    units = pd.DataFrame({"temp": np.tile([150.0, 170, 190], 40), "stop": 1000.0})
    units["lot"] = rng.choice(["a", "b"], 120)
    units["copies"] = rng.integers(1, 4, 120)
    units["hours"] = np.minimum(np.exp(13.5 - units.temp / 30) * rng.weibull(2, 120), 1000)
    return units


def weibull(formula, units, **options):
    return mf.censored(formula, units, upper="log(stop)", dist="extreme", **options)


@pytest.mark.parametrize("failures", [3, 4, 5])
def test_limits_beside_the_stopping_time_follow_the_profile(failures):
    y = np.r_[STOP - np.linspace(0.1, 1.2, failures), np.full(100 - failures, STOP)]
    rows = np.empty((100, 0)), y
    fit = mf.censored(*rows, upper=STOP, dist="extreme")
    b1 = fit.quantiles(*rows, q=0.01, upper=STOP)
    for shift, limits in (0, fit.conf_int()[0]), (stats.gumbel_l.ppf(0.01), b1.conf_int()[0]):
        close([plain_root(y, STOP, shift, value) for value in limits], [1.96, -1.96], atol=0.45)


def test_a_quantiles_limit_is_where_a_refit_rejects():
    y, stop = life_tests("extreme", 100, 30, 0.2)
    X = np.empty((*y.shape, 0))

    def b1(origin):
        upper = np.broadcast_to(stop - origin, y.shape)
        fit = mf.censored(X, y - origin, upper=upper, dist="extreme")
        return fit.quantiles(X, y - origin, q=0.01, upper=upper)

    for limit in np.nan_to_num(b1(0).conf_int(), posinf=np.nan, neginf=np.nan).T:
        assert np.nanmax(b1(limit.T).pvalue) < 0.1


@pytest.mark.parametrize("dist", LAWS)
def test_limits_cover_with_five_failures(dist):
    y, stop = life_tests(dist, 500, 50, 0.1)
    rows = np.empty((*y.shape, 0)), y
    fit = mf.censored(*rows, upper=stop, dist=dist)
    b1 = fit.quantiles(*rows, q=0.01, upper=stop)
    limits = np.hstack([fit.conf_int(), b1.conf_int()])[fit.status == 0]
    truth = [7, np.log(0.5), LAWS[dist].ppf(0.01, 7, 0.5)]
    assert (limits[..., 0] > truth).mean(axis=0).max() < 0.05
    assert (limits[..., 1] < truth).mean(axis=0).max() < 0.05


def test_a_normal_quantile_has_the_limits_of_the_noncentral_t():
    y = np.random.default_rng(1).normal(10, 2, 8)
    rows = np.empty((8, 0)), y
    found = mf.censored(*rows).quantiles(*rows, q=[0.1, 0.5]).conf_int()
    factors = stats.nct.ppf([0.025, 0.975], 7, stats.norm.ppf([[0.1], [0.5]]) * 8**0.5)
    close(found, y.mean() + factors * y.std(ddof=1) / 8**0.5, atol=0.03)


def test_a_quantile_is_the_intercept_of_a_model_centred_there():
    units = accelerated()
    found = weibull("log(hours) ~ temp", units).quantiles(units, q=1 - 1 / np.e, at={"temp": 130})
    centred = weibull("log(hours) ~ I(temp - 130)", units)
    close(found.estimate, centred.coef[0])
    close(found.stderr, centred.stderr[0])
    close(found.conf_int()[0], centred.conf_int()[0], rtol=1e-4)


@pytest.mark.parametrize("options", [{"tests": "textbook"}, {"cov": "HC1", "tests": "textbook"}])
def test_textbook_quantiles_have_the_delta_method(options):
    units = accelerated()
    fit = weibull("log(hours) ~ temp", units, **options)
    gradient = np.array([1, 130, fit.sigma * stats.gumbel_l.ppf(0.1)])
    value = gradient[:2] @ fit.coef[:2] + gradient[2]
    limits = stats.norm.interval(0.95, value, np.sqrt(gradient @ fit.cov @ gradient))
    close(fit.quantiles(units, q=0.1, at={"temp": 130}).conf_int()[0], limits)


def test_quantiles_of_groups_are_those_of_each_alone():
    units = accelerated()
    units.loc[5, "hours"] = units.loc[9, "stop"] = np.nan
    formula = "log(hours) ~ I(1 / (temp + 273))"
    wanted = {"q": [0.01, 0.1], "at": {"temp": [130, 150]}}
    frame = pl.DataFrame(units.to_dict("list"))
    found = weibull(formula, frame, by="lot", freq_weights="copies").quantiles(frame, **wanted)
    assert found.terms[1:3] == ("q=0.1 | temp=130", "q=0.01 | temp=150")
    assert found.tidy().columns[:4] == ["lot", "term", "q", "temp"]
    for lot, own in units.groupby("lot"):
        own = own.loc[own.index.repeat(own.copies)].dropna()
        alone = weibull(formula, own).quantiles(own, **wanted)
        close(found.group(lot).conf_int(), alone.conf_int(), rtol=1e-5)


def test_a_quantile_that_no_failure_bears_on_is_nan():
    units = accelerated()
    units.loc[units.temp == 170, "hours"] = 1000
    found = weibull("log(hours) ~ C(temp)", units).quantiles(units, q=0.1, at={"temp": [170, 190]})
    assert np.isnan([found.estimate[0], *found.conf_int()[0]]).all()
    rest = units[units.temp != 170]
    alone = weibull("log(hours) ~ C(temp)", rest).quantiles(rest, q=0.1, at={"temp": 190})
    close(found.conf_int()[1], alone.conf_int()[0], atol=0.03)


def test_bad_calls_for_quantiles():
    units = accelerated()
    fit = weibull("log(hours) ~ temp", units)
    for rows, wanted, message in [
        (units, {"q": 10, "at": {"temp": 130}}, "between 0 and 1"),
        (units, {"q": 0.1}, "depends on temp"),
        (units[1:], {"q": 0.1, "at": {"temp": 130}}, "not the rows that were fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.quantiles(rows, **wanted)
    with pytest.raises(ValueError, match="with an intercept"):
        weibull("log(hours) ~ 0 + lot", units).quantiles(units, q=0.1, at={"lot": "a"})


def test_a_limit_in_the_wrong_unit_is_refused():
    units = accelerated()
    for limit, advice in ("stop", r"log\(stop\)"), (1000, r"log\(1000\)"):
        with pytest.raises(ValueError, match=f"in the unit of hours.*{advice}"):
            mf.censored("log(hours) ~ temp", units, upper=limit)
    units["lost"] = 1000 - units.hours
    assert mf.censored("log(lost + 1) ~ temp", units, lower=0).censored == (units.lost == 0).sum()
    assert mf.censored("log(hours) ~ temp", units, upper=20).censored == 0


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("dist", LAWS)
def test_a_score_is_the_held_out_likelihood(dist, truncated):
    old, new = accelerated(), accelerated(1)
    if truncated:
        old, new = old[old.hours < 1000], new[new.hours < 1000]
    fit = mf.censored("log(hours) ~ 1", old, upper="log(stop)", dist=dist, truncated=truncated)
    law = LAWS[dist](fit.coef[0], fit.sigma)
    logs = np.where(new.hours < 1000, law.logpdf(np.log(new.hours)), law.logsf(STOP))
    close(fit.score(new).deviance, -2 * np.mean(logs - truncated * law.logcdf(STOP)))


@pytest.mark.parametrize("narrow", ["km", "stop"])
def test_a_float32_column_is_at_its_limit_through_a_logarithm(narrow):
    rng = np.random.default_rng(0)
    stop = rng.uniform(20e3, 90e3, 300).round(1)
    lives = pd.DataFrame({"stop": stop, "km": np.minimum(200e3 * rng.weibull(2, 300), stop)})
    found = []
    for frame in lives, lives.astype({narrow: np.float32}):
        fit = mf.censored("log(km) ~ 1", frame, upper="log(stop)", dist="extreme")
        found.append(
            [*fit.coef, fit.score(frame).deviance, *fit.quantiles(frame, q=0.1).conf_int().ravel()]
        )
    np.testing.assert_allclose(*found, 1e-5)
