"""The tests of mixed models: against lmerTest and pbkrtest, exact tests, and their own level."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import ROOT, close, quiet, read_csv

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/mixed_tests.json").read_text())
LINEAR = {
    "slope": ("Reaction ~ Days + (Days | Subject)", "sleepstudy"),
    "ragged_slope": ("Reaction ~ Days + (Days | Subject)", "sleepstudy"),
    "ragged_intercept": ("Reaction ~ Days + (1 | Subject)", "sleepstudy"),
    "uncorrelated": ("Reaction ~ Days + (Days || Subject)", "sleepstudy"),
    "at_zero": ("Yield ~ (1 | Batch)", "dyestuff2"),
    "nested": ("strength ~ (1 | batch/cask)", "pastes"),
    "crossed": ("diameter ~ (1 | plate) + (1 | sample)", "penicillin"),
}


def fit_real(name, **options):
    formula, data = LINEAR[name]
    frame = read_csv(data)
    row = np.arange(1, len(frame) + 1)
    kept = (row % 7 != 0) & (row % 11 != 0) | (name == "slope")
    return mf.mixed(formula, frame[kept], **options)


@pytest.mark.parametrize("name", LINEAR)
def test_textbook_tests_are_lmertests(name):
    fit = fit_real(name, tests="textbook")
    close(fit.df_terms, R[name]["df"], 1e-3)
    close(fit.log_pvalue, np.log(R[name]["pvalue"]), 1e-3)


@pytest.mark.parametrize("name", LINEAR)
def test_default_degrees_of_freedom_are_kenward_and_rogers(name):
    fit, textbook = fit_real(name), fit_real(name, tests="textbook")
    close(fit.df_terms, R[name]["kr_df"], 1e-3)
    close([fit.test(row).df_resid for row in np.eye(len(fit.coef))], fit.df_terms)
    np.testing.assert_array_equal([fit.coef, fit.stderr], [textbook.coef, textbook.stderr])
    if name.endswith("slope"):  # one stratum has all of each term
        close(fit.log_pvalue, np.log(R[name]["kr_pvalue"]), 5e-3)


def test_textbook_tests_of_counts_are_lme4s():
    options = {"family": "binomial", "weights": "size", "points": 1, "tests": "textbook"}
    small, big = (
        mf.mixed(f"I(incidence / size) ~ {terms} + (1 | herd)", read_csv("cbpp"), **options)
        for terms in ("1", "C(period)")
    )
    assert (big.df_terms == np.inf).all() and big.test("C(period)").df_resid == np.inf
    close(big.log_pvalue, np.log(R["herds"]["pvalue"]), 1e-3)
    close(mf.compare(small, big).pvalue, R["herds"]["compared"], 1e-4)


def split_plot(fits, deviation=0.7, seed=0):
    """Six subjects in two arms, at six visits. Y is also given as (subjects, visits, fits)."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.repeat(np.arange(6), 6), "visit": list("abcdef") * 6})
    frame["arm"] = np.where(frame["id"] < 3, "ctl", "drug")
    Y = deviation * rng.normal(size=(6, fits))[frame["id"]] + rng.normal(size=(36, fits))
    return frame, Y, Y.reshape(6, 6, fits)


@pytest.mark.parametrize("reml", [True, False])
def test_a_balanced_design_gets_its_exact_tests_even_at_a_variance_of_zero(reml):
    frame, Y, cube = split_plot(300)
    fit = mf.mixed("~ arm * visit + (1 | id)", frame, y=Y, reml=reml)
    assert (fit.status == mf.Status.BOUNDARY).sum() > 20
    between = stats.ttest_ind(cube[:3].mean(axis=1), cube[3:].mean(axis=1)).pvalue
    within = mf.ols("~ visit + arm:visit + C(id)", frame, y=Y)
    without = mf.ols("~ visit + C(id)", frame, y=Y)
    interaction = stats.f.sf((without.rss / within.rss - 1) * 20 / 5, 5, 20)

    mean_effect = {t: 1 if t == "arm[T.drug]" else 1 / 6 for t in fit.terms if "arm" in t}
    close(fit.test(mean_effect).pvalue, between, 1e-3)
    close(fit.anova().pvalue[:, [0, 2]], np.c_[between, interaction], 1e-3)
    close(fit.marginal_effects(frame, ["arm"]).pvalue[:, 0], between, 1e-3)
    additive = mf.mixed("~ arm + visit + (1 | id)", frame, y=Y, reml=reml)
    close(additive.pvalue[:, 1], between, 1e-3)
    close(mf.compare(additive, fit).pvalue, interaction, 1e-3)


def test_one_degree_of_freedom_gets_its_exact_test_however_small_its_mean_square():
    rng, g = np.random.default_rng(0), np.arange(6) // 2
    Y = rng.normal(size=(6, 20_000))
    exact = mf.ols(np.arange(3) % 2, Y.reshape(3, 2, -1).mean(axis=1)).pvalue[:, 1]
    pvalue = mf.mixed(g % 2, Y, groups=g).pvalue[:, 1]
    assert (pvalue > 0.97 * exact).all()
    assert np.mean(abs(pvalue / exact - 1) < 0.01) > 0.98


def test_terms_that_take_every_row_within_the_levels_keep_their_level():
    rng, g = np.random.default_rng(0), np.arange(17) // 2
    y = rng.normal(size=(2000, 17)) + rng.normal(size=(2000, 9))[:, g] / 2
    fit = mf.mixed(rng.normal(size=(2000, 17, 10)), y, groups=g)
    assert np.isfinite(fit.pvalue).mean() > 0.99
    assert np.mean(fit.pvalue[:, 1:] < 0.05) < 0.06 and np.mean(fit.pvalue[:, 1:] < 1e-3) < 2e-3


def test_a_contrast_of_two_strata_gets_banerjees_limits():
    frame, Y, cube = split_plot(6, deviation=1.5)
    fit = mf.mixed("~ arm * visit + (1 | id)", frame, y=Y)
    arms = cube.reshape(2, 3, 6, -1)
    left = arms - arms.mean(axis=1, keepdims=True)
    subjects = left.mean(axis=2, keepdims=True)
    between = 6 * np.sum(subjects**2, axis=(0, 1, 2)) / 4
    within = np.sum((left - subjects) ** 2, axis=(0, 1, 2)) / 20
    for miss in 0.05, 1e-3, 1e-6:
        squares = (
            between * stats.t.isf(miss / 2, 4) ** 2 + 5 * within * stats.t.isf(miss / 2, 20) ** 2
        )
        close(np.diff(fit.conf_int(1 - miss)[:, 1])[:, 0] / 2, np.sqrt(squares / 9), 0.03)


def test_random_slopes_are_tested_together_by_hotellings_square():
    rng, (g, t) = np.random.default_rng(0), np.divmod(np.arange(35), 5)
    Y = 2 * rng.normal(size=(7, 60))[g] + t[:, None] * rng.normal(size=(7, 60))[g]
    Y += rng.normal(size=Y.shape) / 3
    fit = mf.mixed(t, Y, groups=g, slopes=True)
    lines = np.einsum("jt,gtf->fjg", np.linalg.pinv(np.c_[np.ones(5), t[:5]]), Y.reshape(7, 5, -1))
    squares = np.array([7 * b.mean(1) @ np.linalg.solve(np.cov(b), b.mean(1)) for b in lines])
    interior = fit.status == 0
    assert interior.sum() > 50
    close(fit.test(np.eye(2)).pvalue[interior], stats.f.sf(squares * 5 / 12, 2, 5)[interior], 1e-3)


def test_nested_factors_get_the_tests_of_their_own_strata():
    rng, row = np.random.default_rng(0), np.arange(48)
    frame = pd.DataFrame(
        {"a": row // 8, "b": row // 2, "top": row // 8 % 2, "middle": row // 2 % 2}
    )
    Y = 4 * rng.normal(size=(6, 20))[row // 8] + 2 * rng.normal(size=(24, 20))[row // 2]
    Y += rng.normal(size=Y.shape)
    fit = mf.mixed("~ top + middle + (1 | a/b)", frame, y=Y)
    tops = mf.ols(np.arange(6) % 2, Y.reshape(6, 8, -1).mean(axis=1))
    middles = mf.ols("~ middle + C(a)", frame[::2], y=Y.reshape(24, 2, -1).mean(axis=1))
    close(fit.pvalue[:, 1:], np.c_[tops.pvalue[:, 1], middles.pvalue[:, 1]], 1e-3)


def test_few_levels_cost_a_contrast_within_them_little():
    """Four sites say next to nothing of their variance, but the slope can do without them."""
    rng, g = np.random.default_rng(0), np.arange(200) // 50
    x = rng.normal(size=200) + 0.3 * rng.normal(size=4)[g]
    Y = x[:, None] + 0.2 * rng.normal(size=(4, 50))[g] + rng.normal(size=(200, 50))
    mixed, within = mf.mixed(x, Y, groups=g), mf.ols(x, Y, absorb=g)
    close(mixed.log_pvalue[:, 1], within.log_pvalue[:, 0], 0.1)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_pvalues_tests_and_limits_agree(family):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(6), [2, 3, 5, 8, 12, 20])
    X = np.c_[g % 2, rng.lognormal(size=50) / 2]
    eta = rng.normal(size=(6, 30))[g] / 2 + X[:, 1:] / 3
    Y = {"gaussian": rng.normal(eta), "poisson": rng.poisson(np.exp(eta))}.get(family)
    Y = rng.random(eta.shape) < special.expit(eta) if Y is None else Y
    fits = mf.mixed(X, Y, groups=g, family=family)
    for k in np.flatnonzero(fits.status & ~mf.Status.BOUNDARY == 0)[:6]:
        fit = fits[k]
        for term, row in enumerate(np.eye(3)):
            close(fit.test(row).pvalue, fit.pvalue[term])
            for limit in fit.conf_int(0.999)[term]:
                close(fit.test(row, limit).pvalue, 0.001, 1e-6)


@pytest.mark.parametrize("deviation", [0, 0.7, 2])
def test_contrasts_of_two_strata_hold_their_level(deviation):
    """The arms' difference at one visit has a share in each stratum."""
    frame, Y, _ = split_plot(20_000, deviation, seed=1)
    rows = frame["visit"] < "d"
    ours = mf.mixed("~ arm * visit + (1 | id)", frame[rows], y=Y[rows])
    for pvalue in ours.pvalue[:, 1], ours.f_pvalue, ours.test("visit").pvalue:
        assert 0.02 < np.mean(pvalue < 0.05) < 0.06
        assert np.sum(pvalue < 1e-3) < 35 and np.sum(pvalue < 1e-4) < 8


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_rare_exposure_is_tested_as_by_its_likelihood_ratio(family):
    """Six of its twelve rows have an event, where Wald's p-value is far too small."""
    rng, g = np.random.default_rng(0), np.arange(1200) % 40
    exposed = np.arange(1200) < 12
    y = 1.0 * (rng.random(1200) < special.expit(-3.5 + rng.normal(size=40)[g] / 2))
    y[:12] = np.arange(12) % 2
    small, big = (mf.mixed(X, y, groups=g, family=family) for X in (np.empty((1200, 0)), exposed))
    ratio = stats.chi2.sf(2 * (big.loglik - small.loglik), 1)
    assert 2 * stats.norm.sf(big.tstat[1]) < ratio / 10
    assert 0.5 < big.pvalue[1] / ratio < 3
    assert 0.5 < mf.compare(small, big).pvalue / ratio < 3


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("silent", [0, 1])
def test_an_arm_with_no_events_is_tested_by_its_likelihood_ratio(family, silent):
    rng, g = np.random.default_rng(0), np.arange(60) // 5
    X = np.c_[g % 2, rng.normal(size=60)]
    X[7, 0] = np.nan
    Y = rng.poisson(np.exp(rng.normal(size=(12, 3))[g] / 2))
    Y = Y > 0 if family == "binomial" else Y
    Y[g % 2 == silent, 1] = 0
    fits = mf.mixed(X, Y, groups=g, family=family)
    fit = mf.mixed(X, Y[:, 1], groups=g, family=family)
    np.testing.assert_array_equal(fits.pvalue[1], fit.pvalue)
    assert fit.status & mf.Status.SEPARATED and np.isnan(fit.coef[1])

    small = mf.mixed(X[:, 1] + 0 * X[:, 0], Y[:, 1], groups=g, family=family)
    plain = stats.chi2.sf(2 * (fit.loglik - small.loglik), 1)
    assert plain < fit.pvalue[1] < min(plain**0.6, 0.01)
    close(fit.test([0, 1, 0]).pvalue, fit.pvalue[1])
    assert fit.test([0, 1, 0], alternative="less" if silent else "greater").pvalue < fit.pvalue[1]


def test_a_stratum_that_the_terms_use_up_leaves_no_test():
    rng, g = np.random.default_rng(0), np.arange(20) // 10
    fit = mf.mixed(np.c_[g, rng.normal(size=20)], rng.normal(size=20), groups=g, reml=False)
    assert fit.status & mf.Status.COV_UNDEFINED
    assert np.isnan(fit.pvalue[1]) and fit.pvalue[2] > 0


def test_a_straight_curve_has_the_linear_models_tests():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(6), [2, 3, 5, 8, 12, 20])
    x = rng.normal(size=50)
    y = 1 + x * (1 + rng.normal(size=6)[g]) + 2 * rng.normal(size=6)[g] + rng.normal(size=50)
    curve = mf.mixed_curve(lambda x, a, b: a + b * x, x, y, groups=g)
    linear = mf.mixed(x, y, groups=g, slopes=True, reml=False)
    close([curve.df_terms, curve.pvalue], [linear.df_terms, linear.pvalue], 1e-3)
    textbook = mf.mixed_curve(lambda x, a, b: a + b * x, x, y, groups=g, tests="textbook")
    close(textbook.pvalue, 2 * stats.norm.sf(abs(curve.tstat)))


def test_a_comparison_tests_the_columns_that_differ_whatever_their_names():
    rng, g = np.random.default_rng(0), np.arange(60) // 6
    X = np.c_[np.arange(60) % 6, np.arange(60) % 2]
    y = X[:, 0] + 3 * rng.normal(size=10)[g] + rng.normal(size=60)
    big = mf.mixed(X, y, groups=g)
    close(mf.compare(mf.mixed(X[:, 1:], y, groups=g), big).pvalue, big.pvalue[1])
    close(mf.compare(mf.mixed(X[:, :1], y, groups=g), big).pvalue, big.pvalue[2])
    merged = mf.compare(mf.mixed(X.sum(axis=1), y, groups=g), big, nested=True)
    close(merged.pvalue, big.test([0, 1, -1]).pvalue, 1e-3)


def test_a_random_slope_that_fits_the_noise_away_claims_no_more_than_its_spare_rows():
    """Eleven terms and six groups leave 19 rows two degrees of freedom, beside one direction."""
    rng = np.random.default_rng(0)
    groups = np.arange(19) % 6
    X = rng.normal(size=(24, 19, 10))
    y = 2 * rng.normal(size=(24, 6))[:, groups] + rng.normal(size=(24, 19))
    fit = mf.mixed(X, y, groups=groups, slopes=[0])
    silent = fit.sigma < 0.2
    assert silent.any() and (fit.df_terms[silent, 1] < 4).all()
