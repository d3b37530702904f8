"""Curves that share parameters, against R and against one big model."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.optimize import curve_fit

import manyfit as mf
from manyfit.curves import hill

pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")

R = json.loads((Path(__file__).parents[1] / "references/shared_curves.json").read_text())
TABLE = pd.DataFrame(R["data"])
X, Y, G = (TABLE[name].to_numpy() for name in ("dose", "y", "g"))
CODES = np.repeat(range(3), 8)
SHARED = {"baseline": ["baseline"], "parallel": ["baseline", "plateau", "slope"]}


def fit_of(name="parallel", x=X, y=Y, groups=G, **options):
    return mf.curve_fit(hill, x, y, shared=SHARED[name], groups=groups, **options)


def parallel(x, a, b, c, baseline, plateau, slope):
    """The whole set as one model, of the dose and the group's number."""
    return hill(x[0], baseline, plateau, a * (x[1] == 0) + b * (x[1] == 1) + c * (x[1] == 2), slope)


@pytest.fixture(scope="module")
def fit():
    return fit_of()


@pytest.fixture(scope="module")
def whole(fit):
    return mf.curve_fit(parallel, (X, CODES), Y, fit.coef)


@pytest.mark.parametrize("name", SHARED)
def test_estimates_errors_and_profiles_are_those_of_nls(name):
    fit = fit_of(name)
    assert_allclose(fit.coef, R[name]["coef"], 1e-6)
    assert_allclose(fit.stderr, R[name]["stderr"], 1e-5)
    assert_allclose(fit.rss, R[name]["rss"], 1e-9)
    assert (abs(fit.conf_int() - R[name]["limits"]) < 0.2 * fit.stderr[:, None]).all()


def test_a_relative_potency_is_that_of_drc(fit):
    assert fit.terms == ("ec50[a]", "ec50[b]", "ec50[c]", "baseline", "plateau", "slope")
    ratio = fit.derive(lambda a, b: a / b, ["ec50[a]", "ec50[b]"], null=1)
    assert_allclose(ratio.estimate, R["potency"][0], 1e-3)
    assert_allclose(ratio.stderr, R["potency"][1], 0.05)  # drc has the observed information


def test_comparisons_are_those_of_anova(fit):
    common = mf.curve_fit(hill, X, Y)
    found = [mf.compare(common, fit).pvalue, mf.compare(fit, fit_of("baseline")).pvalue]
    assert_allclose(found, R["pvalues"], 1e-5, 1e-10)
    separate = mf.curve_fit(hill, X, Y, groups=G)
    assert_allclose(separate.rss, mf.curve_fit(hill, X, Y, by=G).rss.sum())
    assert mf.compare(fit, separate).df == 6
    with pytest.raises(ValueError, match="not nested"):
        mf.compare(mf.curve_fit(hill, X, Y, groups=G, shared=["ec50", "slope"]), fit_of("baseline"))


def test_what_follows_the_fit_is_that_of_one_big_model(fit, whole):
    for name in "cov", "r2", "aic", "df_resid":
        assert_allclose(getattr(fit, name), getattr(whole, name), 1e-6)
    assert_allclose(fit.predict_interval(X, groups=G), whole.predict_interval((X, CODES)), 1e-6)
    assert_allclose(fit.score(X, Y, groups=G).rmse, np.sqrt(fit.rss / 24))
    assert_allclose(fit.test("ec50[a] = ec50[b]").stat, whole.test("a = b").stat, 1e-6)
    ours = fit.marginal_effects(X, groups=G)
    step = 1e-6 * X
    slopes = (parallel((X + step, CODES), *fit.coef) - parallel((X, CODES), *fit.coef)) / step
    assert_allclose(ours.estimate, slopes.mean(), 1e-5)


def test_each_group_has_its_inverse_its_area_and_its_activity(fit):
    halfway = (fit.coef[3] + fit.coef[4]) / 2
    assert_allclose(fit.invert(halfway), fit.coef[:3])
    assert fit.invert_interval([50, 60]).terms[:2] == ("x | y=50[a]", "x | y=60[a]")

    def area(*coef):
        return quad(lambda x: parallel((x, 1), *coef), 1, 10)[0]

    steps = 1e-6 * np.eye(6)
    gradient = [(area(*fit.coef + step) - area(*fit.coef - step)) / 2e-6 for step in steps]
    found = fit.area(1, 10).term("area[b]")
    assert_allclose(found.estimate, area(*fit.coef), 1e-10)
    assert_allclose(found.stderr, np.sqrt(gradient @ fit.cov @ gradient), 1e-6)
    apart = mf.curve_fit(hill, X, Y, by=G).test_activity()
    assert_allclose(fit.test_activity().pvalue, apart.pvalue)
    assert_allclose(fit.test_activity(X, Y, groups=G).tidy()["pvalue"], apart.pvalue)


@pytest.mark.parametrize("absolute", [False, True])
def test_weights_bounds_and_fixed_parameters_are_as_in_scipy(absolute):
    weights = np.linspace(0.05, 0.2, 24)
    fit = fit_of(weights=weights, fixed={"plateau": 10}, absolute_weights=absolute)

    def model(x, a, b, c, baseline, slope):
        return parallel(x, a, b, c, baseline, 10, slope)

    coef, cov = curve_fit(model, (X, CODES), Y, [1, 2, 4, 100, 1], weights**-0.5, absolute)
    assert_allclose(np.delete(fit.coef, 4), coef, 1e-4)
    assert_allclose(np.delete(fit.stderr, 4), np.sqrt(np.diag(cov)), 1e-3)
    bounded = fit_of(bounds=(0, [95, 50, 3, 9]))
    limits = 0, [3, 3, 3, 95, 50, 9]
    coef, _ = curve_fit(parallel, (X, CODES), Y, [1, 2, 2, 90, 9, 1], bounds=limits)
    assert bounded.status == mf.Status.BOUNDARY
    assert_allclose(bounded.coef, coef, 1e-4)


def test_each_plate_is_fitted_as_if_alone(fit):
    plates = pd.concat([TABLE.assign(plate=k) for k in range(5)], ignore_index=True)
    plates.loc[(plates.plate == 1) & (plates.g == "b"), "y"] = np.nan
    plates.loc[50, "y"] = np.inf
    plates.loc[plates.plate == 3, "y"] = np.nan
    plates.loc[100, "dose"] = -1
    frame = pl.DataFrame(plates.sample(frac=1, random_state=0).to_dict("list"))
    found = fit_of(x=frame, y="y", groups="g", by="plate")
    names = ["OK", "ALIASED", "INVALID_DATA", "TOO_FEW_ROWS", "INVALID_DATA"]
    assert [mf.Status(status).name for status in found.status] == names
    assert_allclose(found.conf_int()[0], fit.conf_int(), 1e-6)
    two = fit_of(x=X[G != "b"], y=Y[G != "b"], groups=G[G != "b"])
    assert_allclose(np.delete(found.stderr[1], 1), two.stderr, 1e-6)
    assert found.curve_status[1].tolist() == [0, mf.Status.TOO_FEW_ROWS, 0]
    assert np.isfinite(found.predict(frame)).sum() == 24 + 16
    assert np.isfinite(found.area(1, 10).conf_int()).sum() == 2 * 5
    assert np.isfinite(found.test_activity().pvalue).sum() == 5


def test_threads_change_no_bit():
    y = Y + np.random.default_rng(0).normal(0, 2, (20, 24))
    one, two = (fit_of(x=X[None], y=y, threads=threads).conf_int() for threads in (1, 2))
    assert_array_equal(one, two)


def test_controls_fix_the_baseline_and_spoil_no_other_curve():
    controls = 100 + np.random.default_rng(1).normal(0, 3, 60)
    groups = np.append(G, ["solvent"] * 60)
    fit = fit_of("baseline", np.append(X, np.zeros(60)), np.append(Y, controls), groups)
    assert fit.curves.tolist() == ["a", "b", "c", "solvent"]
    assert fit.curve_status.tolist() == [0, 0, 0, mf.Status.NOT_CONVERGED]
    assert np.isnan(fit.coef).tolist() == [False, False, False, True] * 3 + [False]
    assert_allclose(np.diff(fit.conf_int()[-1]), 4 * fit.sigma / 8, 0.05)
    assert fit.test("ec50[a] = ec50[c]").pvalue < 0.01


def test_a_step_keeps_its_level():
    step = np.array([101, 99, 100, 108, 60, 7, 10, 12])
    fit = fit_of("baseline", np.append(X, X[:8]), np.append(Y, step), np.append(G, ["d"] * 8))
    assert fit.status == fit.curve_status[3] == mf.Status.SEPARATED
    assert np.isnan(fit.term("slope[d]").coef)
    assert_allclose(fit.term("plateau[d]").stderr, fit.sigma / np.sqrt(3), 1e-3)
    assert_allclose(fit.test("plateau[d] = 3").stderr, fit.sigma / np.sqrt(3), 1e-3)


def test_exact_curves_that_are_too_short_to_fit_apart_are_found(fit):
    rows = np.array([0, 3, 4, 10, 12, 13, 19, 21, 23])
    exact = fit_of(x=X[rows], y=parallel((X, CODES), *fit.coef)[rows], groups=G[rows])
    assert exact.status == mf.Status.PERFECT_FIT
    assert_allclose(exact.coef, fit.coef, 1e-7)


def test_it_is_saved_and_pickled(fit, tmp_path):
    fit.save(tmp_path / "fit.mf")
    for copy in mf.load(tmp_path / "fit.mf", model=hill), pickle.loads(pickle.dumps(fit)):
        assert_array_equal(copy.conf_int(), fit.conf_int())
        assert_array_equal(copy.predict(X, groups=G), fit.predict(X, groups=G))


def test_cross_validation_refits_the_set():
    folds = np.arange(24) % 3
    options = {"shared": SHARED["parallel"], "groups": G, "folds": folds}
    found = mf.cross_validate(mf.curve_fit, hill, X, Y, **options).predictions
    part = fit_of(y=np.where(folds == 0, np.nan, Y))
    assert_allclose(found[folds == 0], part.predict(X, groups=G)[folds == 0], 1e-6)


def test_levels_order_the_groups(fit):
    assert_allclose(fit_of(levels=["c", "b", "a"]).coef[:3], fit.coef[2::-1], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["slope"]}, "need groups="),
        ({"shared": ["top"], "groups": G}, "names 'top'"),
        ({"shared": 1, "groups": G}, "pass a list"),
        ({"shared": SHARED["parallel"], "groups": G, "fixed": {"ec50": 1}}, "one curve"),
        ({"groups": G, "loss": "huber"}, "least squares"),
        ({"groups": G, "levels": ["a", "b"]}, "levels lacks"),
        ({"groups": np.full(24, np.nan)}, "no curve"),
    ],
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.curve_fit(hill, X, Y, **options)


def test_predictions_need_the_groups_that_the_fit_had(fit):
    with pytest.raises(ValueError, match="groups"):
        fit.predict(X)
    with pytest.raises(TypeError, match="fitted without"):
        mf.curve_fit(hill, X, Y).predict(X, groups=G)
    with pytest.warns(mf.FitWarning, match="has not seen"):
        assert np.isnan(fit.predict([1, 1], groups=["a", "z"])).tolist() == [False, True]
