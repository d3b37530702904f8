"""Tests of smooths, cycles, and smooths by a factor: against mgcv, least squares and the null."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, special, stats
from support import ROOT, close, quiet, with_ones

import manyfit as mf
from manyfit._estimators.gam.weighted_squares import weighted_tail

pytestmark = quiet
R = json.loads((ROOT / "tests/references/smooths.json").read_text())
FRAME = pd.DataFrame(R["data"])
NEW = pd.DataFrame({"x": [0.1, 0.5, 0.9], "z": 0.4, "hour": [0, 13.5, 23.9], "arm": list("abc")})
MODELS = {
    "plain": ("y ~ s(z)", "gaussian"),
    "cycle": ("y ~ s(z) + s(hour, period=24)", "gaussian"),
    "levels": ("y ~ arm + s(x, by=arm)", "gaussian"),
    "cycles": ("y ~ s(hour, k=7, period=24, by=arm)", "gaussian"),
    "count": ("count ~ s(x, by=arm) + s(hour, period=24)", "poisson"),
    "flag": ("flag ~ s(z) + s(hour, period=24)", "binomial"),
}
MEANS = {"gaussian": np.positive, "binomial": special.expit, "poisson": np.exp}


def fitted(name, frame=FRAME, **options):
    formula, family = MODELS[name]
    return mf.gam(formula, frame, family, **options)


@pytest.mark.parametrize("name", MODELS)
def test_curves_and_textbook_tests_are_those_of_mgcv(name):
    fit, expected = fitted(name, tests="textbook"), R[name]
    curves = slice(-len(expected["df"]), None)
    close(fit.coef[: len(expected["linear"])], expected["linear"], 0, 1e-4)
    close([fit.df_smooths, fit.anova().df[curves]], [expected["df"], expected["rank"]], 3e-3)
    close(fit.anova().pvalue[curves], expected["pvalue"], 2e-3, 2e-5)  # mgcv's own tolerance
    close(fit.predict(NEW), MEANS[MODELS[name][1]](expected["mean"]), 0, 2e-4)
    if name in ("cycle", "cycles"):
        close(fit.predict_interval(NEW, "confidence").stderr, expected["error"], 1e-4)


def test_the_textbook_comparison_is_that_of_mgcv():
    found = mf.compare(fitted("plain", tests="textbook"), fitted("cycle", tests="textbook"))
    close([found.df, found.estimate, found.stat, found.pvalue], [*R["compare"].values()], 1e-4)


@pytest.mark.parametrize(("count", "df"), [(1, 1), (1, np.inf), (3, 5), (9, 200), (99, 1e4)])
def test_equal_weights_have_the_tail_of_f(count, df):
    stat = count * np.array([1e-3, 0.3, 1, 3, 12])
    expected = stats.chi2.sf(stat, count) if df > 1e9 else stats.f.sf(stat / count, count, df)
    close(weighted_tail(np.full((5, count), 7.0), 7 * stat, np.full(5, df)), expected, 1e-3)


def shapes(x):
    """A line, and the eigenvectors of the penalty from the smoothest on, by SciPy's splines."""
    place = ((x - x.min()) / np.ptp(x) + 1e-3) / 1.002
    splines = interpolate.BSpline.design_matrix(place, np.arange(-3, 11) / 7, 3).toarray()
    differences = np.diff(np.eye(10), 2, axis=0)
    return np.c_[x, splines @ np.linalg.eigh(differences.T @ differences)[1][:, 2:]]


def by_refits(y, given, stages, weights):
    """Simes's p-value, from nested least squares."""

    def rss(X):
        roots = np.sqrt(weights)
        return np.linalg.lstsq(with_ones(X) * roots[:, None], y * roots)[1][0]

    pvalues = []
    for added in stages:
        tested, spare = added.shape[1], len(y) - 1 - given.shape[1] - added.shape[1]
        ratio = rss(given) / rss(np.c_[given, added])
        pvalues.append(stats.f.sf((ratio - 1) * spare / tested, tested, spare))
    return np.min(np.sort(pvalues) * len(stages) / np.arange(1, len(stages) + 1))


def test_the_default_is_simes_rule_on_unpenalised_f_tests():
    frame = FRAME.assign(w=1 + FRAME.hour / 9, c=1.0 * (FRAME.arm == "c"))
    x, z = shapes(frame.x.to_numpy()), shapes(frame.z.to_numpy())
    c = frame[["c"]].to_numpy()

    def gam(terms):
        return mf.gam(f"y ~ {terms}", frame, weights="w")

    def expected(given, *stages):
        return by_refits(frame.y.to_numpy(), given, stages, frame.w.to_numpy())

    both = gam("c + s(x) + s(z)")
    flat = expected(np.c_[c, x], *(z[:, :k] for k in (1, 2, 4, 9)))
    close([both.test("s(z)").pvalue, both.anova().pvalue[2]], flat, 1e-7)
    close(mf.compare(gam("s(x) + c"), both).pvalue, flat, 1e-7)
    straight = expected(np.c_[c, x, z[:, 0]], *(z[:, 1 : 1 + k] for k in (1, 2, 4, 8)))
    close(mf.compare(gam("c + s(x) + z"), both).pvalue, straight, 1e-7)
    joint = expected(x, *(np.c_[c, z[:, :k]] for k in (1, 2, 4, 9)))
    close([both.test("s(z) = 0, c").pvalue, mf.compare(gam("s(x)"), both).pvalue], joint, 1e-7)
    levels = gam("s(x, by=c)")
    alike = expected(np.c_[c, x], *(c * x[:, :k] for k in (1, 2, 4, 9)))
    close(mf.compare(gam("c + s(x)"), levels).pvalue, alike, 1e-6)
    one = expected(np.c_[c, (1 - c) * x], *(c * x[:, :k] for k in (1, 2, 4, 9)))
    close(levels.test("s(x):c[1]").pvalue, one, 1e-6)


@pytest.mark.parametrize("values", [2, 3, 5])
def test_a_variable_of_few_values_is_tested_as_a_factor_at_most(values):
    rng = np.random.default_rng(0)
    x = np.arange(60.0) % values
    y = rng.normal(size=(60, 50)) + 9 * (x % 2)[:, None]
    found = mf.gam(x, y, smooth=[0]).test("s(x1)")
    close(found.stat, mf.ols(np.eye(values)[x.astype(int), 1:], y).fstat, 1e-6)
    assert (found.df == values - 1).all()


@pytest.mark.parametrize(
    ("family", "level", "rows"), [("gaussian", 0, 12), ("binomial", 0, 60), ("poisson", 3, 14)]
)
def test_a_flat_smooth_beside_a_correlated_curve_holds_its_level(family, level, rows):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, 1500, rows))
    mean = MEANS[family](level + 2 * np.sin(6 * z))
    draws = {"gaussian": rng.normal, "binomial": lambda p: rng.binomial(1, p)}
    y = draws.get(family, rng.poisson)(mean)
    pvalue = mf.gam(np.dstack([z + 0.3 * x, z]), y, family, smooth=[0, 1]).test("s(x1)").pvalue
    assert 0.02 < np.mean(pvalue < 0.05) < 0.065 and np.mean(pvalue > 2e-5) > 0.99
    assert not (pvalue < 2e-5).any()


def test_events_that_a_smooth_separates_are_evidence():
    x = np.linspace(0, 1, 60)
    for y in x > 0.5, abs(x - 0.5) < 0.25:
        assert 1e-17 < mf.gam(x, y, "binomial", smooth=[0]).test("s(x1)").pvalue < 1e-5


def test_a_few_events_of_tiny_means_are_not_overstated():
    x = np.linspace(0, 1, 100)
    y = np.isin(np.arange(100), [0, 1])  # of all the places for two events, 2 in 4,950 are ends
    assert mf.gam(x, y, "poisson", smooth=[0]).test("s(x1)").pvalue > 4e-4


@pytest.mark.parametrize("family", MEANS)
def test_a_line_from_another_estimator_is_compared_as_its_gam_is(family):
    y = {"gaussian": "y", "binomial": "flag", "poisson": "count"}[family]
    big = mf.gam(f"{y} ~ arm + s(z)", FRAME, family)
    smaller = [call(f"{y} ~ z + arm", FRAME, family) for call in (mf.gam, mf.glm)]
    smaller += [mf.ols("y ~ z + arm", FRAME)] * (family == "gaussian")
    assert len({float(mf.compare(small, big).pvalue) for small in smaller}) == 1
    close(mf.compare(mf.gam(f"{y} ~ s(z)", FRAME, family), big).pvalue, big.test("arm").pvalue)
    close(big.anova().pvalue, [big.test(name).pvalue for name in ("arm", "s(z)")])
    with pytest.raises(ValueError, match="rows, responses"):
        mf.compare(mf.gam(f"{y} ~ z", FRAME[1:], family), big)


def test_arrays_are_matched_by_their_columns_and_not_their_places():
    X = FRAME[["x", "z", "hour"]].to_numpy()
    big = mf.gam(X[:, :2], FRAME.y, smooth=[0, 1])
    small = mf.gam(X[:, 1], FRAME.y, smooth=[0])
    assert mf.compare(small, big).pvalue == big.test("s(x1)").pvalue
    with pytest.raises(ValueError, match="not nested"):
        mf.compare(mf.gam(X[:, 2], FRAME.y, smooth=[0]), big)


def test_a_cycle_repeats_and_may_share_its_variable():
    frame = FRAME.assign(t=FRAME.hour + 24 * (np.arange(150) % 10))
    fit = mf.gam("y ~ s(t, period=24)", frame)
    close(fit.predict({"t": [0, 5, -1e-20]}), fit.predict({"t": [24, -43, 0]}), 1e-10)
    close(fit.coef, mf.gam(frame.hour, frame.y, smooth={0: {"period": 24}}).coef, 1e-6, 1e-9)
    assert mf.gam("y ~ t + s(t, period=24)", frame).anova().terms == ("t", "s(t)")
    three = mf.gam("y ~ s(t) + s(t, period=24) + s(t, period=24*7, k=5)", frame)
    table = three.anova()
    assert table.terms == ("s(t)", "s(t, period=24)", "s(t, period=168)")
    close([three.test(name).pvalue for name in table.terms], table.pvalue)
    assert table.pvalue.argmin() == 1


def test_any_coding_of_the_factor_gives_the_same_curves():
    frame = FRAME.assign(code=FRAME.arm.map({"a": 1, "b": 2, "c": 3}))
    fit = fitted("levels")
    X = np.c_[frame.x, frame.code == 2, frame.code == 3]
    others = [
        (mf.gam("y ~ s(x, by=arm)", frame), frame, "s(x):arm"),
        (mf.gam("y ~ C(code, contr.poly) + s(x, by=code)", frame), frame, "s(x, by=code)"),
        (mf.gam(X, frame.y, smooth={0: {"by": [1, 2]}}), X, "s(x1)"),
    ]
    for other, rows, name in others:
        close(other.predict(rows), fit.predict(frame), 1e-6, 1e-7)
        close(other.test(name).pvalue, fit.test("s(x)").pvalue, 1e-6)


@pytest.mark.parametrize("variable", ["x", "hour", "share"])
def test_slopes_are_those_of_the_predictions(variable):
    frame = FRAME.assign(share=1.0 * (FRAME.arm == "c"), x=FRAME.x**6)
    fit = mf.gam("count ~ s(x, by=share) + s(hour, period=24, by=C(flag))", frame, "poisson")
    rows = frame.assign(share=0.2 + 0.5 * frame.share)
    step = 1e-3 if variable == "share" else 1e-8
    up, down = (fit.predict(rows.assign(**{variable: rows[variable] + h})) for h in (step, -step))
    close(fit.marginal_effects(rows, variable).estimate, [np.mean(up - down) / (2 * step)], 1e-4)
    means = [fit.predict(frame.assign(flag=level)).mean() for level in (0, 1)]
    close(fit.means(frame, "flag").estimate, means)


def test_a_group_that_lacks_a_level_has_the_other_curves(tmp_path):
    frame = pd.concat([FRAME.assign(g=0), FRAME[FRAME.arm != "a"].assign(g=1)])
    fitted("count", frame, by="g").save(tmp_path / "fit.mf")
    fit, alone = mf.load(tmp_path / "fit.mf")[1], fitted("count", frame[frame.g == 1])
    assert np.isnan([fit.predict(NEW.assign(g=1))[0], fit.test("s(x):arm[a]").pvalue]).all()
    close(fit.predict(NEW.assign(g=1))[1:], alone.predict(NEW[1:]), 1e-4)
    close(fit.test("s(x)").pvalue, alone.test("s(x)").pvalue, 1e-2)


@pytest.mark.parametrize("tests", ["calibrated", "textbook"])
@pytest.mark.parametrize("name", ["cycle", "count"])
def test_a_fit_in_a_batch_has_its_own_tests(name, tests):
    parts = [FRAME[k : 90 + 5 * k].assign(g=k) for k in range(10)]
    parts[3] = parts[3].assign(hour=np.inf)
    parts[4] = parts[4][:2]
    one, two = (fitted(name, pd.concat(parts), by="g", tests=tests, threads=k) for k in (1, 2))
    found = one.anova().pvalue
    np.testing.assert_array_equal(found, two.anova().pvalue)
    assert np.isnan(found[3:5]).all()
    close(found[7], fitted(name, parts[7], tests=tests).anova().pvalue, 1e-6)


def test_a_summary_has_each_curves_test():
    fit = fitted("levels")
    line = next(own for own in fit.summary().splitlines() if own.startswith("s(x):arm[b]"))
    close(float(line.split()[-1]), fit.test("s(x):arm[b]").pvalue, 1e-5)


def test_an_older_file_says_why_it_has_no_test():
    with pytest.raises(ValueError, match="fit it again"):
        mf.load(ROOT / "tests/fixtures/format2/gam.mf").test("s(a)")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.gam("y ~ s(x, period=0)", FRAME), "positive number"),
        (lambda: mf.gam("y ~ s(x, period=day)", FRAME), "written as a number"),
        (lambda: mf.gam("y ~ s(x, bs='cc')", FRAME), "Its options are"),
        (lambda: mf.gam("y ~ s(x, by=count)", FRAME), "other than 0 and 1"),
        (lambda: mf.gam("y ~ s(x) + s(x, by=arm)", FRAME), "two smooths"),
        (lambda: mf.gam(FRAME.x, FRAME.y, smooth={0: {"by": 4}}), "columns of 0 and 1"),
        (lambda: mf.gam(FRAME.x, FRAME.y, smooth={0: {"knots": 4}}), "it takes k"),
        (lambda: fitted("plain").test("s(x)"), "not one of the fit's smooths"),
        (lambda: fitted("plain").test("z"), "test it as"),
        (lambda: fitted("plain").test("s(z)", 1), "flat curve"),
        (lambda: fitted("plain").test("s(z), intercept = 1"), "whole linear terms"),
        (lambda: fitted("cycle").anova(1), "no sequential"),
        (lambda: mf.compare(fitted("plain"), fitted("levels")), "lacks the first's s"),
        (lambda: mf.compare(fitted("plain"), fitted("flag")), "families"),
        (lambda: mf.compare(fitted("cycle"), fitted("plain")), "must be the smaller"),
    ],
)
def test_a_bad_call_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_the_information_criteria_count_the_effective_degrees_of_freedom(family):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"z": rng.uniform(0, 6, 90), "w": rng.integers(0, 5, 90)})
    frame["shift"] = np.where(np.arange(90) % 30, frame.z / 9, np.nan)
    successes = rng.binomial(frame.w, 0.5 + np.sin(frame.z) / 3)
    frame["y"] = successes / frame.w if family == "binomial" else successes
    fit = mf.gam("y ~ s(z)", frame, family, weights="w", offset="shift")
    used = frame.assign(successes=successes).dropna().query("w > 0")
    mean = np.asarray(fit.predict(used))
    if family == "gaussian":
        variance = np.mean(used.w * (used.y - mean) ** 2)
        loglik = stats.norm.logpdf(used.y, mean, np.sqrt(variance / used.w)).sum()
    elif family == "binomial":
        loglik = stats.binom.logpmf(used.successes, used.w, mean).sum()
    else:
        loglik = used.w @ stats.poisson.logpmf(used.y, mean)
    penalties = np.array([0, 2, np.log(len(used))]) * fit.df_effective
    close([-2 * fit.loglik, fit.aic, fit.bic], penalties - 2 * loglik, 1e-9)

    line, plain = (own("y ~ z", frame, family, weights="w") for own in (mf.gam, mf.glm))
    close(line.aic, plain.aic, 1e-9)


@pytest.mark.parametrize("effects", ["+ (1|site)", "+ (1 + z || site)", "| site"])
def test_effects_are_refused_in_the_formulas_own_words(effects):
    formula = f"y ~ s(z, period=6) {effects}"
    with pytest.raises(ValueError, match="add C") as refusal:
        mf.gam(formula, {"y": [1.0], "z": [1.0], "site": ["a"]})
    assert formula in str(refusal.value) and "cov=" not in str(refusal.value)


@pytest.mark.parametrize("family", ["negative_binomial", "gamma"])
def test_another_family_is_sent_to_a_glm_with_a_spline(family):
    frame = {"z": np.arange(30.0), "y": np.arange(30) % 7 + 1}
    with pytest.raises(ValueError, match="glm takes that one") as refusal:
        mf.gam("y ~ s(z)", frame, family)
    spline = re.search(r"cr\(.*?\)", str(refusal.value))[0]
    assert np.isfinite(mf.glm(f"y ~ {spline}", frame, family).coef).all()
