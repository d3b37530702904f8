"""Series given again to their fits: predictions, residuals and their test, backtests, spreads."""

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from statsmodels.api import OLS
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa.api import VAR, AutoReg
from support import close, quiet

import manyfit as mf

NOISE, X = np.random.default_rng(0).normal(size=(2, 3, 60))
Y = lfilter([1], [1, -0.5, -0.2], NOISE + X) + 0.05 * np.arange(60)
DATES = pd.date_range("2020", periods=60, freq="BME")
TABLE = pd.DataFrame(
    {"g": np.repeat(list("cab"), 60), "t": np.tile(DATES, 3), "y": Y.ravel(), "x": X.ravel()}
)
SHUFFLED = TABLE.sample(frac=1, random_state=0)


def cube(values, *more):
    return xr.DataArray(values, {"t": DATES}, ["g", "t", *more])


@pytest.mark.parametrize("trend", ["n", "c", "ct"])
def test_residuals_and_their_statistic_are_those_of_statsmodels(trend):
    fit = mf.autoregression(Y, [1, 3], X, trend, tests="textbook")
    expected = AutoReg(Y[1], [1, 3], trend, exog=X[1]).fit()
    close(fit.predict(Y, X)[1], [*[np.nan] * 3, *expected.fittedvalues])
    close(fit.residuals(Y, X)[1, 3:], expected.resid, 1e-7)
    close(fit.score(Y, X).rmse[1] ** 2, expected.sigma2)
    found = fit.diagnostics(Y, X).ljung_box(6)
    if trend != "n":  # theirs centres the residuals
        close(
            [found.stat[1], found.pvalue[1]],
            acorr_ljungbox(expected.resid, [6], model_df=2).iloc[0],
        )


def test_the_default_test_is_the_f_test_of_lagged_residuals():
    y = np.where(np.arange(60) == 30, np.nan, Y[0])
    design = np.column_stack([np.ones(60), np.r_[np.nan, y[:-1]]])
    errors = y - design @ OLS(y, design, missing="drop").fit().params
    lagged = np.nan_to_num([np.r_[[0] * k, errors[:-k]] for k in (1, 2, 3)]).T
    expected = OLS(errors, np.c_[design, lagged], missing="drop").fit().f_test(np.eye(5)[2:]).pvalue
    rows = pd.DataFrame({"t": DATES, "y": y}).dropna().sample(frac=1, random_state=0)
    close(mf.autoregression("y", rows, 1).diagnostics(rows).ljung_box(3).pvalue, expected, 1e-7)


def test_every_spelling_predicts_alike(convert):
    expected = mf.autoregression(Y[:, :50], 2, X[:, :50], "ct").predict(Y, X)
    fit = mf.autoregression("y ~ x", convert(TABLE[TABLE.t < DATES[50]]), 2, trend="ct", by="g")
    close(fit.predict(convert(SHUFFLED)), expected.ravel()[SHUFFLED.index])
    late = TABLE[TABLE.t >= DATES[52]].drop(55)  # which the next two rows need
    wanted = np.where(late.t < DATES[54], np.nan, expected.ravel()[late.index])
    close(fit.predict(convert(late)), np.where(late.index.isin([56, 57]), np.nan, wanted))
    close(fit.group("a").predict(convert(TABLE))[60:120], expected[1])


def test_wide_frames_cubes_and_dask_predict_alike():
    fit = mf.autoregression(Y, trend="ct")
    expected = fit.residuals(Y)
    wide = pd.DataFrame(Y.T, DATES, list("cab"))
    for given in wide[::-1], wide[::-1].reset_index():
        close(mf.autoregression(given, trend="ct").residuals(given), expected.T[::-1], 1e-7)
    of_cube = mf.autoregression(cube(Y), trend="ct", dim="t")
    close(of_cube.residuals(cube(Y)).values, expected, 1e-7)
    close(of_cube.diagnostics(cube(Y)).ljung_box().pvalue, fit.diagnostics(Y).ljung_box().pvalue)
    lazy = mf.autoregression("y", dd.from_pandas(TABLE[:60][::-1], 3, sort=False), trend="ct")
    close(lazy.predict().compute().sort_values("t").prediction, fit.predict(Y)[0])
    with pytest.raises(ValueError, match="from its first row"):
        fit.predict(Y[:, 10:])
    with pytest.raises(ValueError, match="share a period"):
        mf.autoregression("y", TABLE[:60]).predict(TABLE)


def test_chosen_lags_and_candidates_predict_as_they_do_alone():
    fit = mf.autoregression("y ~ x", SHUFFLED, 6, select="bic", by="g").group("c")
    alone = mf.autoregression(Y[0], int(fit.lags), X[0])
    close(fit.predict(TABLE[:60]), alone.predict(Y[0], X[0]))
    tests = fit.diagnostics(TABLE[:60]).ljung_box(4), alone.diagnostics(Y[0], X[0]).ljung_box(4)
    close(*tests, 1e-7)
    fits = {name: mf.autoregression(name, TABLE, by="g") for name in ("y ~ 1", "y ~ x")}
    close(mf.best(fits).predict(SHUFFLED), fits["y ~ x"].predict(SHUFFLED))


@pytest.mark.parametrize("tests", ["calibrated", "textbook"])
@pytest.mark.parametrize("estimator", [mf.autoregression, mf.var])
def test_a_rows_interval_is_that_of_a_forecast_of_one_step(estimator, tests):
    y = Y if estimator is mf.autoregression else np.dstack([Y, NOISE[:, ::-1]])
    weights = np.linspace(1, 4, 60)
    fit = estimator(y[:, :59], 2, X[:, :59], "ct", weights=weights[:59], tests=tests)
    band = fit.predict_interval(y, X, level=0.8, weights=weights)
    ahead = fit.forecast(1, X[:, 59:], weights=4).term()
    close(np.stack([band.lower[:, 59], band.upper[:, 59]], -1), ahead.conf_int(0.8), 1e-8)
    close(band.stderr[:, 59], ahead.stderr, 1e-8)
    close(
        band.leverage[0, 2:59].T @ weights[2:59], np.full(y.shape[2:], fit.rank[0] / (y.ndim - 1))
    )
    close(band.tidy()["mean"], fit.predict(y, X).ravel())


def test_the_textbooks_interval_of_a_mean_is_that_of_least_squares():
    table = TABLE[:60]
    design = np.column_stack([np.ones(59), Y[0, :-1], X[0, 1:]])
    expected = OLS(Y[0, 1:], design).fit().get_prediction().conf_int()
    band = mf.autoregression("y ~ x", table, 1, tests="textbook").predict_interval(
        table, "confidence"
    )
    close(np.c_[band.lower, band.upper][1:], expected)


@pytest.mark.parametrize("root", [0, 0.9, 1])
def test_intervals_of_one_step_cover(root):
    y = lfilter([1], [1, -root], np.random.default_rng(1).normal(size=(4000, 66)))[:, 50:]
    fit = mf.autoregression(y[:, :15], 1)
    assert 0.94 < fit.score(y[:, 14:]).coverage.mean() < 0.97
    band = fit.predict_interval(y[:, 14:], kind="confidence")
    assert (
        np.mean((band.lower[:, 1] < root * y[:, 14]) & (root * y[:, 14] < band.upper[:, 1])) > 0.94
    )


@quiet
@pytest.mark.parametrize("ahead", [1, 3])
def test_a_window_predicts_and_is_scored_as_it_is_alone(ahead):
    rows = SHUFFLED.drop(35)
    formula = "y ~ lag(x)"
    fit = mf.autoregression(formula, rows, 2, trend="ct", by="g", window=mf.Rolling(30, on="t"))
    predicted = pd.Series(fit.predict(rows, ahead=ahead), rows.index)
    y, x = np.where(np.arange(60) == 35, np.nan, [Y[0], X[0]])
    x = np.r_[np.nan, x[:-1]]
    start = 50 - ahead - 30
    alone = mf.autoregression(y[start : 51 - ahead], 2, x[start : 51 - ahead], "ct")
    close(predicted[50], alone.predict(y[start:], x[start:])[50 - start], 1e-7)
    errors = (rows.y - predicted).abs().groupby(rows.g)
    close(fit.score(rows, ahead=ahead).mae, errors.mean())
    close(fit.predict_interval(rows, ahead=ahead).mean, rows.y - fit.residuals(rows, ahead=ahead))


def test_a_query_in_any_order_is_predicted_beside_its_rows():
    fit = mf.autoregression("y ~ x", TABLE, by="g")
    query = duckdb.from_df(SHUFFLED).order("g, t")
    close(fit.predict(query).to_pandas().prediction, fit.predict(TABLE.sort_values(["g", "t"])))
    close(fit.score(query).rmse, fit.score(TABLE).rmse)
    with pytest.raises(ValueError, match="End it with a sort"):
        mf.autoregression("y", TABLE[["y"]]).predict(query.distinct())


@quiet
def test_pooled_fits_forecast_better_and_keep_their_own_intervals(tmp_path):
    y = lfilter([1], [1, -0.8], np.random.default_rng(2).normal(size=(300, 47)))[:, 30:]
    y[0, :12] = np.nan  # too short for a fit of its own
    on = DATES[:15]
    fit = mf.autoregression(y[:, :15], 3, on=on)
    fit.pool().save(tmp_path / "pooled.mf")
    pooled = mf.load(tmp_path / "pooled.mf")
    ahead, own = pooled.forecast(2), fit.forecast(2)
    close(ahead.estimate[:, 0], pooled.coef[:, 0] + np.vecdot(pooled.coef[:, 1:], y[:, 14:11:-1]))
    assert np.std((ahead.estimate - y[:, 15:])[1:]) < 0.9 * np.std((own.estimate - y[:, 15:])[1:])
    close(ahead.conf_int(), own.conf_int())
    band = pooled[1:].predict_interval(y[1:], on=DATES[:17])
    close([band.mean[:, 15], band.upper[:, 15]], [ahead.estimate[1:, 0], own.conf_int()[1:, 0, 1]])
    with pytest.raises(ValueError, match="does not define conf_int"):
        pooled.conf_int()
    with pytest.raises(ValueError, match="without select="):
        mf.autoregression(y, 3, select="aic").pool()


def test_the_best_fits_forecast_as_each_does_alone():
    table = TABLE.assign(x=np.where(TABLE.g == "a", NOISE[0].tolist() * 3, TABLE.x))
    past = table[table.t < DATES[56]]
    best = mf.best({name: mf.autoregression(name, past, by="g") for name in ("y ~ 1", "y ~ x")})
    assert best.chosen.tolist() == ["y ~ 1", "y ~ x", "y ~ x"]
    ahead = best.forecast(X=table)
    for key, plan in ("a", None), ("c", table):
        close(ahead.group(key).conf_int(), best.group(key).forecast(4, plan).conf_int())
    assert ahead.tidy().t.tolist() == 3 * DATES[56:].tolist()


def test_a_var_has_the_residuals_of_statsmodels():
    both = np.dstack([Y, X])
    expected = VAR(both[0]).fit(2, trend="ct").resid
    close(mf.var(both, 2, trend="ct").residuals(both)[0, 2:], expected, 1e-7)
    of_table = mf.var(["y", "x"], TABLE, 2, trend="ct", by="g")
    close(of_table.residuals(TABLE)[2:60], expected, 1e-7)
    close(of_table.score(TABLE).rmse[2] ** 2, np.mean(expected**2))
    labelled = cube(both, "what")
    close(mf.var(labelled, 2, trend="ct", dim="t").residuals(labelled)[0, 2:], expected, 1e-7)


@pytest.mark.parametrize("window", [None, 30])
def test_a_backtest_scores_each_folds_forecasts(window):
    expected = np.full(Y.shape, np.nan)
    inside = []
    for stop in 50, 54:
        rows = slice(stop - (window or stop), stop)
        fit = mf.autoregression(Y[:, rows], 2, X[:, rows], "ct")
        ahead = fit.forecast(X=X[:, stop : stop + 6])
        expected[:, stop + 2 : stop + 6] = ahead.estimate[:, 2:]
        lower, upper = ahead.conf_int()[:, 2:].T
        inside += list((lower < Y.T[stop + 2 : stop + 6]) & (Y.T[stop + 2 : stop + 6] < upper))
    given = {"trend": "ct", "folds": mf.Forward(2, 4, gap=2), "window": window}
    of_table = mf.cross_validate(mf.autoregression, "y ~ x", SHUFFLED, by="g", **given)
    close(of_table.predictions, expected.ravel()[SHUFFLED.index])
    of_stack = mf.cross_validate(mf.autoregression, Y, 2, X, **given)
    close(of_stack.predictions, expected)
    close(of_stack.coverage, np.mean(inside, axis=0))


def test_backtests_of_cubes_and_of_several_series():
    folds = mf.Forward(1, 5)
    found = mf.cross_validate(mf.autoregression, cube(Y), dim="t", folds=folds)
    close(found.predictions[:, 55:], mf.autoregression(Y[:, :55]).forecast(5).estimate)
    both = np.dstack([Y, X])
    expected = mf.var(both[:, :55]).forecast(5).estimate.mT
    close(mf.cross_validate(mf.var, both, folds=folds).predictions[:, 55:], expected)
    of_table = mf.cross_validate(mf.var, ["y", "x"], TABLE, by="g", folds=folds)
    close(of_table.predictions[55:60], expected[0])
    with pytest.raises(ValueError, match=r"Pass folds=mf\.Forward"):
        mf.cross_validate(mf.autoregression, Y)
    with pytest.raises(ValueError, match="Put its lags in lags="):
        mf.cross_validate(mf.autoregression, "y ~ lag(y, 4)", TABLE, by="g", folds=folds)


@pytest.mark.parametrize("trend", ["n", "c", "ct"])
def test_a_spread_is_the_residual_of_the_relation(trend):
    y = np.r_[np.nan, Y[1, 1:]]
    design = np.c_[np.vander(np.arange(60), 2, True)[:, : ["n", "c", "ct"].index(trend)], Y[0]]
    expected = y - design @ OLS(y[:50], design[:50], missing="drop").fit().params
    close(mf.cointegration(Y[0, :50], y[:50], trend=trend).spread(Y[0], y), expected, 1e-7)
    wide = pd.DataFrame({"t": DATES, "a": Y[0], "b": y, "c": Y[2]})
    pairs = mf.cointegration(wide[:50], trend=trend)
    close(pairs.spread(wide)[0], expected, 1e-7)
    close(pairs.group(("a", "b")).spread(wide[55:]), expected[55:], 1e-7)
    fit = mf.cointegration("b ~ a", wide[:50].assign(g=1), trend=trend, by="g")
    close(fit.spread(wide.assign(g=1)[:54:-1]), expected[:54:-1], 1e-7)


@quiet
def test_a_failed_fit_predicts_nothing_and_spoils_no_other():
    table = pd.concat([TABLE[:123], TABLE[:2].assign(g="d", t=DATES[0])], ignore_index=True)
    fit = mf.autoregression("y", table, by="g")
    close(fit.predict(table), [*mf.autoregression(Y[:2]).predict(Y[:2]).ravel(), *[np.nan] * 5])
    assert np.isnan(fit.diagnostics(table).ljung_box(3).pvalue).tolist() == [0, 1, 0, 1]
    scores = mf.cross_validate(mf.autoregression, "y", table, by="g", folds=mf.Forward(2, 3))
    assert scores.nobs.tolist() == [6, 0, 6, 0]
