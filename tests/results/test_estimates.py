"""What all estimates share, the classes of fits, and the intervals that only some fits have."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special, stats

import manyfit as mf
from manyfit._spec import SPECS

pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"g": np.arange(240) % 4, "x": RNG.normal(size=240), "t": np.arange(240) // 4})
ROWS["arm"] = RNG.choice(list("abc"), 240)
ROWS["y"] = RNG.poisson(np.exp(ROWS["x"] / 2))


def axes():
    return Figure().subplots()


ESTIMATES = {
    "test": lambda fit: fit.test("x = 0.2"),
    "derive": lambda fit: fit.derive(lambda x: {"a": np.expm1(x), "b": 2 * x}),
    "effects": lambda fit: fit.marginal_effects(ROWS),
    "means": lambda fit: fit.means(ROWS, "arm"),
    "pairs": lambda fit: fit.means(ROWS, "arm").pairs(),
    "shrink": lambda fit: fit.shrink("x"),
}


@pytest.mark.parametrize("name", ESTIMATES)
def test_every_estimate_goes_into_tables_and_plots(name):
    found = ESTIMATES[name](mf.glm("y ~ x + arm", ROWS, "poisson", by="g"))
    assert isinstance(found, mf.Estimate)
    table = found.tidy(0.9)
    assert_allclose(table[["lower", "upper"]], found.conf_int(0.9).reshape(-1, 2))
    assert_allclose(found.to_xarray()["estimate"], found.estimate)
    assert found.top(1)["pvalue"][0] == found.pvalue.min()
    assert_allclose(mf.adjust_pvalues(found).ravel(), mf.adjust_pvalues(table))
    assert len(repr(found).splitlines()) == len(table) + 1
    assert f"{np.ravel(found.estimate[2])[0]:.3f}" in repr(mf.table(found.group(2)))
    first = found.term().estimate
    assert_allclose(mf.plot.forest(found, ax=axes()).lines[0].get_xdata(), np.sort(first))
    assert_allclose(mf.plot.over_time(found, ax=axes()).lines[0].get_ydata(), first)
    assert "of 4" in mf.plot.volcano(found, ax=axes()).get_legend_handles_labels()[1][0]
    assert "4 tests" in mf.plot.qq(found, ax=axes()).get_legend_handles_labels()[1][1]


def test_a_tests_interval_is_that_of_its_contrast():
    fit = mf.ols("y ~ x + arm", ROWS, by="g")
    test = fit.test("arm[T.b] - arm[T.c] = 1")
    margin = stats.t.isf(0.025, fit.df_resid) * test.stderr
    assert_allclose(test.conf_int().T, [test.estimate - margin, test.estimate + margin])
    one_sided = fit.test("arm[T.b] - arm[T.c]", alternative="greater").conf_int(0.975)
    assert_allclose(one_sided.T, [test.estimate - margin, [np.inf] * 4])
    with pytest.raises(AttributeError, match="joint test has no interval"):
        fit.test("arm").conf_int()


def test_an_odds_ratio_has_its_terms_limits():
    fit = mf.glm("I(y > 2) ~ x", ROWS, "binomial", by="g")
    found = fit.derive(lambda x: {"ratio": np.exp(x), "change": np.expm1(x)})
    assert_allclose(found.term("ratio").conf_int(), np.exp(fit.conf_int()[:, 1]))
    assert_allclose(found.term("change").pvalue, fit.pvalue[:, 1])
    assert np.isnan(found.term("ratio").pvalue).all()  # it is never zero
    at_two = fit.derive(np.exp, "x", null=2)
    assert_allclose(at_two.pvalue, fit.test("x", np.log(2)).pvalue, rtol=1e-6)
    assert_allclose(at_two.conf_int(), found.term("ratio").conf_int())
    with pytest.raises(ValueError, match="pass terms="):
        fit.derive(np.exp)


@pytest.mark.parametrize(("family", "rows"), [("binomial", 30), ("poisson", 12)])
def test_effects_through_an_interaction_hold_their_level_in_the_tail(family, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.exponential(size=rows), "t": 1 * (np.arange(rows) % 4 == 0)})
    size = rows, 30_000
    y = rng.random(size) < 0.25 if family == "binomial" else rng.poisson(0.6, size)
    pvalue = mf.glm("~ t * x", frame, family, y=y).marginal_effects(frame).pvalue
    assert (np.sum(pvalue < 1e-3, axis=0) < 3e-3 * np.sum(pvalue >= 0, axis=0)).all()


def test_a_logits_variance_has_limits_that_cover_it_with_three_rows_a_level():
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=180), np.arange(180) // 3
    y = x[:, None] + 2 * rng.normal(size=(60, 300))[level] > rng.logistic(size=(180, 300))
    table = mf.mixed(x, y, groups=level, family="binomial").variance_intervals()
    assert 0.92 < np.mean((table["lower"] < 4) & (table["upper"] > 4)) < 0.995


def test_each_group_has_a_line_over_its_periods():
    frame = ROWS.assign(period=pd.Categorical.from_codes(ROWS["t"] // 20, ["w2", "w4", "w12"]))
    fits = mf.ols("y ~ x", frame, by=["g", "period"])
    lines = mf.plot.over_time(fits, ax=axes()).lines[:4]
    assert_allclose([line.get_ydata() for line in lines], fits.coef[:, 1].reshape(4, 3))
    assert list(lines[0].get_xdata()) == ["w2", "w4", "w12"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_each_key_is_a_family_of_pvalues(convert):
    found = mf.ols("y + t ~ x + arm", convert(ROWS), by="g").marginal_effects(ROWS)
    expected = [stats.false_discovery_control(found.pvalue[:, k].ravel()) for k in (0, 1)]
    adjusted = mf.adjust_pvalues(found, within="response")
    assert_allclose([adjusted[:, k].ravel() for k in (0, 1)], expected)
    assert_allclose(mf.adjust_pvalues(found.tidy(), within="response"), adjusted.ravel())
    apart = mf.adjust_pvalues(found, within=["response", "term"])
    assert_allclose(apart, mf.adjust_pvalues(found.pvalue, axis=0))
    with pytest.raises(ValueError, match="metric"):
        mf.adjust_pvalues(found, within="metric")


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize("effect", [0, 2])
def test_a_logits_effects_and_means_cover_the_truth(rows, effect):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows), "t": np.arange(rows) % 2})

    def chance(t):
        return special.expit(frame["x"].to_numpy() / 2 + effect * (t - 0.5))

    y = rng.random((rows, 2000)) < chance(frame["t"].to_numpy())[:, None]
    fits = mf.glm("~ t * x", frame, "binomial", y=y)
    for found, truth in (
        (fits.marginal_effects(frame, "t").term(), np.mean(chance(1) - chance(0))),
        (fits.means(frame, "t").term(1), chance(1).mean()),
    ):
        lower, upper = found.conf_int().T
        assert np.isfinite(lower).mean() > 0.7
        assert np.mean((lower > truth) | (upper < truth)) < 0.07


@pytest.mark.parametrize("effects", ["firm", "firm + year"])
def test_the_wild_bootstrap_of_absorbed_effects_is_that_of_their_dummies(effects):
    rng = np.random.default_rng(0)
    panel = pd.DataFrame({"firm": np.arange(96) // 8, "year": np.arange(96) % 8})
    panel = panel.assign(x=rng.normal(size=96) + panel["year"] / 3, w=rng.uniform(1, 2, 96))
    panel["y"] = panel["x"] / 5 + panel["firm"] + rng.normal(size=96)
    panel = panel.drop([3, 20, 21])
    options = {"cov": mf.Cluster("firm"), "weights": "w", "tests": "textbook"}
    dummies = " + ".join(f"C({name})" for name in effects.split(" + "))
    fit = mf.ols(f"y ~ x | {effects}", panel, **options)
    found = fit.bootstrap(panel, kind="wild", draws=499)
    expected = mf.ols(f"y ~ x + {dummies}", panel, **options).bootstrap(panel, None, "wild", 499)
    assert found.stderr[0] == pytest.approx(expected.stderr[1])
    assert found.pvalue[0] == pytest.approx(expected.pvalue[1], abs=0.03)
    assert f"({found.stderr[0]:.3f})" in repr(mf.table(found))
    drawn = mf.plot.forest(found, ax=axes()).collections[0].get_segments()[0][:, 0]
    assert_allclose(drawn, found.conf_int()[0])
    with pytest.raises(ValueError, match="kind='wild'"):
        fit.bootstrap(panel, kind="pairs")


def test_a_balanced_variance_has_the_limits_of_its_mean_squares():
    rng = np.random.default_rng(0)
    y = 2 * rng.normal(size=(8, 1)) + rng.normal(size=(8, 5))
    between, within = y.mean(axis=1).var(ddof=1), y.var(axis=1, ddof=1).mean()
    ratios = [[df / stats.chi2.ppf(p, df) for p in (0.975, 0.025)] for df in (7, 32)]
    moves = np.multiply(ratios[0], between) - between, within / 5 * (1 - np.flip(ratios[1]))
    expected = between - within / 5 + np.hypot(*moves) * [-1, 1]
    frame = {"y": y.ravel(), "id": np.arange(40) // 5}
    for reml in True, False:
        found = mf.mixed("y ~ 1 + (1 | id)", frame, reml=reml).variance_intervals()
        limits = [expected, np.multiply(ratios[1], within)]
        assert_allclose(found[["lower", "upper"]], limits, rtol=1e-3)


@pytest.mark.parametrize("size", [0, 0.5, 3])
@pytest.mark.parametrize("model", ["(x | a)", "(1 | a) + (1 | b)", "counts"])
def test_the_limits_of_variances_cover_them(model, size):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 12, 100), rng.integers(0, 7, 100)
    frame = pd.DataFrame({"a": a, "b": b, "x": rng.normal(3, 2, 100)})
    first = rng.normal(size=(12, 600))[a] * (size / 3 if model == "counts" else 1)
    second = rng.normal(0, size, (12, 600))
    if model == "counts":
        fit = mf.mixed("~ x + (1 | a)", frame, y=rng.poisson(np.exp(1 + first)), family="poisson")
        truth = [size**2 / 9]
    else:
        second = second[b] if "b" in model else second[a] * frame[["x"]].to_numpy()
        fit = mf.mixed(f"~ x + {model}", frame, y=first + second + rng.normal(size=first.shape))
        truth = [1, size**2, 1]
    table = fit.variance_intervals().query("other == ''")
    lower, upper = (table[name].to_numpy().reshape(600, -1) for name in ("lower", "upper"))
    assert (np.mean((lower <= truth) & (truth <= upper), axis=0) > 0.92).all()
    assert (np.median(upper, axis=0) < 10 * np.max(truth) + 0.2).all()


def test_each_class_of_fit_declares_its_estimators_outputs():
    for spec in SPECS.values():
        assert all(hasattr(spec.returns or mf.Fit, own.name) for own in spec.public_outputs())
        assert spec.returns is None or getattr(mf, spec.returns.__name__) is spec.returns


def test_a_fit_keeps_its_class_and_lists_only_what_works(tmp_path):
    fit = mf.glm("y ~ x", ROWS, "poisson", by="g")
    fit.save(tmp_path / "fit.mf")
    assert {*map(type, (fit, fit[0], mf.load(tmp_path / "fit.mf")))} == {mf.GLMFit}
    for own in fit, mf.isotonic(ROWS["x"], ROWS["y"]):
        assert all(hasattr(own, name) for name in dir(own))
    assert not {"stderr", "test", "means", "effects"} & {*dir(own)}
    with pytest.raises(AttributeError, match="does not define deviance"):
        _ = own.deviance


def test_a_type_checker_knows_each_fits_statistics(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        "import manyfit as mf\n"
        "mf.glm([0.0, 1], [1.0, 2], 'poisson')[0].deviance.sum()\n"
        "mf.ols([0.0, 1], [1.0, 2]).deviance\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert found.startswith('user.py:3: error: "Fit" has no attribute "deviance"')
    assert "Found 1 error" in found


def test_a_table_keeps_and_renames_terms_and_names_its_clusters():
    frame = ROWS.assign(z=ROWS["x"] + RNG.normal(size=240))
    first = mf.ols("y ~ x + arm", frame, cov=mf.Cluster("t", "g"))
    second = mf.iv("y ~ arm | x ~ z", frame)
    table = mf.table(first, second, keep=["arm", "x"], rename={"x": "Dose"})
    assert [row[0] for row in table.body[::2]] == ["arm[T.b]", "arm[T.c]", "Dose"]
    assert ["Errors", "clustered by t and g", ""] in table.foot
    assert ["First-stage F", "", f"{np.ravel(second.first_stage_f)[0]:.3f}"] in table.foot
    with pytest.raises(ValueError, match="keep has 'dose'"):
        mf.table(first, keep="dose")
    levels = mf.table(mf.multinomial("arm ~ x", frame), keep="x")
    assert [row[0] for row in levels.body[::2]] == ["b:x", "c:x"]


def test_summaries_show_dates_and_smooths():
    frame = pd.DataFrame({"t": pd.date_range("2016-01-01", periods=60), "x": ROWS["x"][:60]})
    frame["y"] = np.abs(np.arange(60) - 30) + 5 * frame["x"]
    kinked = mf.segmented("y ~ t", frame)
    assert abs(kinked.breaks[0] - np.datetime64("2016-01-31")) < np.timedelta64(5, "D")
    assert f"{kinked.breaks[0].astype('M8[D]')} " in kinked.summary()
    smooth = mf.gam("y ~ s(t) + x", frame)
    assert f"s(t)    {smooth.df_smooths[0]:.6g}" in smooth.summary()
    assert "s(t)[" not in smooth.summary()
    assert (
        "t=2016-02-29: status" in mf.ols("y ~ x", frame, window=mf.Rolling(9, on="t"))[-1].summary()
    )


def test_a_forest_is_not_flattened_by_one_interval_and_doses_have_a_log_axis():
    y = RNG.normal(size=(12, 9))
    y[:, 0] = 1e4 * np.array([1, -1, -1, 1] * 3)
    assert np.ptp(mf.plot.forest(mf.ols(np.arange(12), y), ax=axes()).get_xlim()) < 2
    assert len(mf.plot.forest(mf.ols("y ~ x + arm", ROWS), "arm", ax=axes()).get_yticks()) == 2
    dose = np.geomspace(1e-9, 1e-5, 12)
    response = mf.curves.hill(dose, 10, 0, 1e-7, 1) + y[:, 1] / 9
    curve = mf.curve_fit(mf.curves.hill, dose, response)
    assert mf.plot.fit(curve, dose, response, ax=axes()).get_xscale() == "log"
    with pytest.raises(ValueError, match="as term="):
        curve.top()
