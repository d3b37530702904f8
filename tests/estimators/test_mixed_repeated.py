"""Repeated measures with correlated visits, against nlme, exact tests and dense formulas."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import manyfit as mf

REFERENCE = json.loads((Path(__file__).parent.parent / "references/repeated.json").read_text())
TRIAL = pd.DataFrame(REFERENCE["trial"])
STRUCTURES = "unstructured", "ar1", "heterogeneous_ar1"
pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")


def mmrm(frame=TRIAL, formula="y ~ arm + base + week", **options):
    options = {"groups": "id", "on": "week", "residual": "unstructured"} | options
    return mf.mixed(formula, frame, **options)


def complete_trial(subjects, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(subjects, 3)).cumsum(axis=1)
    subject, week = np.divmod(np.arange(y.size), 3)
    return pd.DataFrame({"y": y.ravel(), "id": subject, "week": week, "arm": subject % 2}), y


@pytest.mark.parametrize("case", REFERENCE["repeated"])
def test_values_are_those_of_nlme(case):
    residual, method = case.split()
    fit = mmrm(residual=residual, reml=method == "REML", weights="w")
    assert fit.status == 0
    for name, value in REFERENCE["repeated"][case].items():
        tolerance = 1e-6 if name in ("loglik", "aic") else 1e-3
        assert_allclose(getattr(fit, name), value, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("reml", [True, False])
def test_a_complete_trial_gets_the_exact_tests(reml):
    frame, y = complete_trial(10)
    fit = mmrm(frame, "y ~ C(arm) * C(week)", reml=reml)
    pairs = fit.means(frame, "arm", within="week").pairs()
    exact = stats.ttest_ind(y[1::2], y[::2])
    assert_allclose(pairs.pvalue, exact.pvalue, 1e-6)
    assert_allclose(pairs.conf_int().T, exact.confidence_interval(), 1e-6)

    changes = np.diff(y)
    gap = changes[1::2].mean(axis=0) - changes[::2].mean(axis=0)
    pooled = (np.cov(changes[1::2].T) + np.cov(changes[::2].T)) / 2
    hotelling = 2.5 * gap @ np.linalg.solve(pooled, gap)
    assert_allclose(fit.anova().pvalue[-1], stats.f.sf(hotelling * 7 / 16, 2, 7), 1e-6)

    variance = (y[::2, 0].var(ddof=1) + y[1::2, 0].var(ddof=1)) / 2
    if reml:
        limits = fit.variance_intervals().loc[0, ["lower", "upper"]].to_numpy(float)
        assert_allclose(limits, 8 * variance / stats.chi2.isf([0.025, 0.975], 8), 1e-6)


def test_degrees_of_freedom_are_those_of_the_dense_formulas():
    fit = mmrm()
    X = np.column_stack([np.ones(len(TRIAL)), TRIAL[["arm", "base", "week"]]])
    week = TRIAL["week"].to_numpy() - 1
    same = np.equal.outer(*[TRIAL["id"].to_numpy()] * 2)
    cells = np.zeros((10, 4, 4))
    cells[np.arange(10), *np.tril_indices(4)] = 1
    directions = np.maximum(cells, cells.mT)[:, week][..., week] * same
    precision = np.linalg.inv(fit.error_cov[week][:, week] * same)
    cov = np.linalg.inv(X.T @ precision @ X)
    solver = cov @ X.T @ precision
    P = precision - precision @ X @ solver
    expected = np.einsum("kab,lba->kl", P @ directions, P @ directions)
    scores = directions @ P @ TRIAL["y"].to_numpy()
    observed = 2 * scores @ P @ scores.T - expected
    slopes = np.diagonal(solver @ directions @ solver.T, 0, 1, 2) / np.diag(cov)
    for own, information in (fit, expected), (mmrm(tests="textbook"), observed):
        df = 1 / np.sum(slopes * np.linalg.solve(information, slopes), axis=0)
        assert_allclose(own.df_terms, df, 1e-6)


def test_tests_intervals_and_comparisons_agree():
    fit = mmrm()
    assert np.all(fit.pvalue > 2 * stats.t.sf(np.abs(fit.tstat), fit.df_terms))
    assert_allclose(fit.test(f"arm = {fit.conf_int()[1, 1]}").pvalue, 0.05, 1e-6)
    compared = mf.compare(mmrm(formula="y ~ base + week"), fit)
    plain = [mmrm(formula=f"y ~ {terms}base + week", reml=False) for terms in ("", "arm + ")]
    assert_allclose(compared.pvalue, fit.pvalue[1], 1e-6)
    assert_allclose(compared.stat, 2 * (plain[1].loglik - plain[0].loglik), atol=1e-6)
    with pytest.raises(ValueError, match="same subjects, visits and residual"):
        mf.compare(mmrm(residual="ar1"), fit)


@pytest.mark.parametrize("residual", STRUCTURES)
def test_a_fit_in_a_batch_is_that_fit_alone(residual):
    rng = np.random.default_rng(0)
    Y = TRIAL["y"].to_numpy()[:, None] + rng.normal(size=(len(TRIAL), 19))
    Y[rng.random(Y.shape) < 0.05] = np.nan
    Y[0, 3] = np.inf
    fits, again = (mmrm(formula="~ arm + week", y=Y, residual=residual, threads=k) for k in (1, 3))
    assert_array_equal(fits.pvalue, again.pvalue)
    assert fits.status[3] == mf.Status.INVALID_DATA
    for k in 2, 18:
        rows = TRIAL.assign(y=Y[:, k]).dropna().sample(frac=1, random_state=0)
        alone = mmrm(pl.from_pandas(rows), "y ~ arm + week", residual=residual)
        assert_allclose(fits.pvalue[k], alone.pvalue, 1e-6)
        assert_allclose(fits.error_cov[k], alone.error_cov, 1e-6)


def test_a_visit_that_a_fit_lacks_changes_nothing():
    has = TRIAL["week"] != 2
    for formula in "y ~ arm + week", "y ~ arm * C(week)":
        gap, without = (
            mmrm(TRIAL.assign(y=TRIAL["y"].where(has)), formula),
            mmrm(TRIAL[has], formula),
        )
        assert_allclose(gap.stderr[-1], without.stderr[-1], 1e-6)
        assert_allclose(gap.df_terms[-1], without.df_terms[-1], 1e-6)
        assert_allclose(gap.pvalue[-1], without.pvalue[-1], 1e-6)
        assert np.isnan(gap.error_cov[1]).all()


def test_a_tall_trial_has_its_sample_covariance():
    frame, y = complete_trial(1501)
    assert_allclose(mmrm(frame, "y ~ C(week)").error_cov, np.cov(y.T), 1e-7)


def test_visits_are_put_in_order():
    expected = mmrm(residual="ar1").error_cov
    words = ["start", "early", "late", "end"]
    named = np.array(words)[TRIAL["week"] - 1]
    spellings = [
        ([f"day {5 * week - 7}" for week in TRIAL["week"]], None),
        (pd.Timestamp("2020") + pd.to_timedelta(TRIAL["week"], "W"), None),
        (pd.Categorical(named, words), None),
        (named, words),
    ]
    for column, listed in spellings:
        fit = mmrm(TRIAL.assign(visit=column), on="visit", residual="ar1", visits=listed)
        assert_allclose(fit.error_cov, expected, 1e-9)
    assert fit.visits == tuple(words)
    with pytest.raises(ValueError, match="needs the visits' order"):
        mmrm(on=named, residual="ar1")


def test_what_the_data_cannot_measure_has_a_status():
    frame, _ = complete_trial(30)
    first, last = frame["week"] == 0, frame["week"] == 2
    apart = mmrm(frame[~np.where(frame["id"] < 15, first, last)], "y ~ arm")
    assert apart.status == mf.Status.COV_UNDEFINED
    assert np.isnan(apart.error_cov).sum() == 2 and np.isfinite(apart.pvalue).all()
    assert mmrm(frame[first], "y ~ arm").status == mf.Status.TOO_FEW_ROWS
    for rows in frame[~last | (frame["id"] < 1)], frame.assign(y=frame["y"] * ~first):
        fit = mmrm(rows, "y ~ C(week)")
        assert fit.status != 0 and np.isnan(fit.pvalue).all()
    twice = pd.concat([frame.assign(site=0), frame.assign(site=1), frame[:1].assign(site=1)])
    assert mmrm(twice, "y ~ arm", by="site").status.tolist() == [0, mf.Status.INVALID_DATA]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": None}, "its visit as on="),
        ({"residual": None}, "pass that too"),
        ({"residual": "ar2"}, "residual"),
        ({"family": "poisson"}, "mf.gee"),
        ({"groups": ["id", "arm"]}, "one factor"),
        ({"groups": "arm"}, "two rows at one visit"),
        ({"on": "y"}, "distinct visits"),
        ({"visits": [1, 2, 3]}, "which visits lacks"),
        ({"visits": [1, 1, 2, 3, 4]}, "twice"),
        ({"freq_weights": "w"}, "no freq_weights"),
    ],
)
def test_a_bad_call_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        mmrm(**options)


def test_predictions_and_scores_are_the_populations():
    fit = mmrm()
    predicted = fit.coef[0] + TRIAL[["arm", "base", "week"]].to_numpy() @ fit.coef[1:]
    assert_allclose(fit.predict(TRIAL.drop(columns="id")), predicted)
    assert_allclose(fit.score(TRIAL).rmse, np.sqrt(np.mean((TRIAL["y"] - predicted) ** 2)))
    options = {"groups": "id", "on": "week", "residual": "ar1", "folds": TRIAL["id"] % 2}
    held_out = mf.cross_validate(mf.mixed, "y ~ base", TRIAL, **options).predictions
    odd = TRIAL["id"] % 2 == 1
    assert_allclose(
        held_out[odd], mmrm(TRIAL[~odd], "y ~ base", residual="ar1").predict(TRIAL[odd])
    )


def with_baseline(subjects):
    frame, y = complete_trial(subjects)
    baseline = y[frame["id"], 0]
    return frame.assign(base=baseline, change=frame["y"] - baseline)


def test_least_squares_means_hold_the_baseline_at_its_mean_over_the_fitted_rows():
    seen = with_baseline(30).query("week == 1 or (week == 2 and base < 0.5)")
    fit = mmrm(seen, "change ~ base + C(arm) * C(week)")
    grid = pd.DataFrame({"arm": [0, 1, 0, 1], "week": [1, 1, 2, 2], "base": seen["base"].mean()})
    found = fit.means(seen, "arm", within="week", balanced=True)
    assert_allclose(found.estimate, fit.predict(grid), 1e-10)


@pytest.mark.parametrize("residual", ["unstructured", "heterogeneous_ar1"])
@pytest.mark.parametrize("response", ["change", "y"])
def test_a_kept_baseline_visit_is_named_as_the_cause(response, residual):
    frame = with_baseline(30)
    formula = f"{response} ~ base + C(arm) * C(week)"
    with pytest.warns(mf.FitWarning, match=rf"NOT_CONVERGED \({response} has no variance at one"):
        mmrm(frame, formula, residual=residual)
    with pytest.warns(mf.FitWarning, match=rf"site=1 \({response} has no variance at one"):
        mmrm(frame.assign(site=frame["id"] // 15), formula, residual=residual, by="site")
    with pytest.warns(mf.FitWarning, match="the iteration did not converge"):
        mmrm(residual=residual, max_iter=1)


def test_parts_of_a_lazy_autoregression_share_the_visits():
    import dask.dataframe as dd

    rows = np.arange(4 * 10 * 6)
    frame = pd.DataFrame({"species": rows // 60, "site": rows // 6, "year": 2005 + rows % 6})
    frame["y"] = np.random.default_rng(0).normal(size=(40, 6)).cumsum(axis=1).ravel()
    frame = frame[(frame.species > 0) | (frame.year != 2007)]
    options = {"groups": "site", "residual": "ar1", "by": "species"}
    lazy = dd.from_pandas(frame, npartitions=4)
    expected = mf.mixed("y ~ year", frame, on="year", **options)
    np.testing.assert_allclose(
        mf.mixed("y ~ year", lazy, on="year", **options).compute().pvalue, expected.pvalue
    )
    frame["season"] = np.array(["spring", "summer", "autumn", "winter", "thaw", "flood"])[
        frame.year - 2005
    ]
    with pytest.raises(ValueError, match="needs the visits' order"):
        mf.mixed("y ~ 1", dd.from_pandas(frame, npartitions=4), on="season", **options).compute()
