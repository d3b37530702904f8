"""A period with no row is a gap to a formula and to X too; and a series keeps its time zone."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import close, quiet

import manyfit as mf

Y, X = np.random.default_rng(0).normal(size=(2, 2, 80)).cumsum(axis=2)
DAYS = pd.bdate_range("2024", periods=80)
ABSENT = np.isin(np.arange(160), [9, 30, 31, 68, 80 + 20, 80 + 73]).reshape(2, 80)
GAPPED_Y, GAPPED_X = np.where(ABSENT, np.nan, [Y, X])
WHOLE = pd.DataFrame(
    {"g": np.repeat(list("ab"), 80), "t": np.tile(DAYS, 2), "y": Y.ravel(), "x": X.ravel()}
)
TABLE = WHOLE[~ABSENT.ravel()].sample(frac=1, random_state=0)
PAST = TABLE[TABLE.t < DAYS[70]]


def shifted(values, lag):
    return pd.DataFrame(values).shift(lag, axis=1).to_numpy()


LAGGED = shifted(GAPPED_X, 3)


@pytest.mark.parametrize("lag", ["lag(x, 3)", "lag(x, 3, by=g, on=t)"])
def test_a_formulas_lag_counts_periods(lag, convert):
    fit = mf.autoregression(f"y ~ {lag}", convert(PAST), 1, by="g")
    expected = mf.autoregression(GAPPED_Y[:, :70], 1, LAGGED[:, :70])
    close(fit.coef, expected.coef)
    close(fit.predict(convert(TABLE)), expected.predict(GAPPED_Y, LAGGED).ravel()[TABLE.index])
    plan = WHOLE[WHOLE.t.isin(DAYS[[67, 68, 70, 71, 72]])]
    with pytest.warns(mf.FitWarning, match="first is step 3"):
        ahead = fit.forecast(X=convert(plan))
    close(ahead.estimate, np.c_[expected.forecast(2, X[:, 67:69]).estimate, [np.nan] * 2])


def test_every_spelling_and_estimator_lags_alike():
    rows = TABLE[TABLE.g == "a"]
    expected = mf.autoregression(GAPPED_Y[0], 1, LAGGED[0])
    predicted = expected.predict(GAPPED_Y[0], LAGGED[0])[rows.index]
    indexed = rows.set_index("t")
    for own, given in (indexed, {}), (indexed.to_xarray(), {"dim": "t"}):
        fit = mf.autoregression("y ~ lag(x, 3)", own, 1, **given)
        close(fit.coef, expected.coef)
        close(np.asarray(fit.predict(own)), predicted)
    close(
        mf.best({"only": mf.autoregression("y ~ lag(x, 3)", indexed, 1)}).predict(indexed),
        predicted,
    )
    lazy = mf.autoregression("y ~ lag(x, 3)", dd.from_pandas(TABLE, 2, sort=False), 1, by="g")
    close(lazy.compute().group("a").coef, expected.coef)
    changes = mf.unit_root("diff(y)", TABLE, lags=1, by="g")
    close(changes.stat, mf.unit_root(GAPPED_Y - shifted(GAPPED_Y, 1), lags=1).stat)
    pair = mf.cointegration("y ~ lag(x, 3)", TABLE, 1, by="g")
    spreads = mf.cointegration(LAGGED, GAPPED_Y, 1).spread(LAGGED, GAPPED_Y)
    close(pair.spread(TABLE), spreads.ravel()[TABLE.index])


def test_a_lag_keeps_to_its_own_series():
    for lag in "lag(x, by=odd)", "lag(x, on=odd)":
        with pytest.raises(ValueError, match="no other by= or on="):
            mf.autoregression(f"y ~ {lag}", TABLE.assign(odd=TABLE.index % 2), by="g")
    tied = pd.concat([TABLE, WHOLE[:1]])
    with pytest.warns(mf.FitWarning, match="INVALID_DATA: g='a'"):
        fit = mf.autoregression("y ~ lag(x, 3)", tied, by="g")
    close(fit.coef[1], mf.autoregression(GAPPED_Y[1], 2, LAGGED[1]).coef)


def test_x_is_unknown_at_an_absent_row_among_the_last():
    fit = mf.autoregression("y ~ x", PAST, 3, by="g")
    expected = mf.autoregression(GAPPED_Y[:, :70], 3, GAPPED_X[:, :70])
    close(fit.pvalue, expected.pvalue, 1e-7)
    close(*(own.forecast(2, X[:, 70:72]).conf_int() for own in (fit, expected)), 1e-8)


@quiet
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ lag(x, 3)", "y ~ fourier(t, 30, 1)"])
def test_a_backtest_meets_a_gap_in_x_as_a_forecast_does(formula):
    rows = TABLE[TABLE.g == "b"].sort_index().set_index("t", drop=False)
    fit = mf.autoregression(formula, rows[:69], on="t")
    ahead = fit.forecast(10, None if "fourier" in formula else rows).estimate
    scores = mf.cross_validate(mf.autoregression, formula, rows, on="t", folds=mf.Forward(1, 9))
    close(scores.predictions[69:], np.delete(ahead, 3))
    assert scores.nobs == (9 if "fourier" in formula else 3)


@pytest.mark.parametrize("start", ["2025-03-15 06:00", "2025-10-12 06:00"])
@pytest.mark.parametrize("step", ["8h", "12h", "36h"])
def test_shifts_keep_to_the_local_clock(start, step):
    times = pd.date_range(start, periods=800, freq=step).tz_localize("Europe/Berlin")
    kept = np.flatnonzero(~ABSENT[0])
    fit = mf.autoregression(Y[0, kept], on=times[kept])
    expected = mf.autoregression(GAPPED_Y[0])
    close(fit.coef, expected.coef)
    close(fit.predict(Y[0], on=times[-80:]), expected.predict(Y[0]))
    assert fit.forecast(720).tidy().time.tolist() == times[80:].tolist()


@pytest.mark.parametrize("step", ["30min", "h", "8h"])
def test_elapsed_steps_stay_elapsed(step):
    times = pd.date_range("2025-10-25 12:00", periods=84, freq=step, tz="Europe/Berlin")
    kept = np.flatnonzero(~times[:80].tz_localize(None).duplicated())
    fit = mf.autoregression(Y[0, kept], on=times[kept])
    close(fit.coef, mf.autoregression(Y[0, kept], on=kept).coef)
    assert fit.forecast(4).tidy().time.tolist() == times[80:].tolist()


@pytest.mark.parametrize("unit", ["h", "M"])
def test_times_as_text_keep_their_step(unit):
    times = np.datetime64("2020", unit) + np.arange(80)
    fit = mf.autoregression(Y[0, :70], on=times[:70].astype(str))
    assert (fit.forecast(10).times == times[70:]).all()
    close(fit.predict(Y[0], on=times.astype(str)), mf.autoregression(Y[0, :70]).predict(Y[0]))


NAIVE = pd.DataFrame({"t": pd.date_range("2025-06-02", periods=80, freq="h"), "x": X[0]})
NAIVE["y"] = Y[0] + 50 * (NAIVE.index >= 40)
ZONED = NAIVE.assign(t=NAIVE.t.dt.tz_localize("America/Chicago"))


@pytest.mark.parametrize(("fitted", "other"), [(ZONED, NAIVE), (NAIVE, ZONED)])
def test_times_with_and_without_a_zone_do_not_mix(fitted, other, convert):
    past = convert(fitted[:70])
    fit = mf.autoregression("y ~ x", past)
    pair = mf.cointegration("y ~ x", past, trend="ct")
    calls = fit.predict, fit.score, pair.spread, mf.breaks("y ~ 1", past).predict
    for call in *calls, lambda rows: fit.forecast(X=rows):
        call(convert(fitted))
        with pytest.raises(TypeError, match="time zone, so they cannot be matched"):
            call(convert(other))


@pytest.mark.parametrize("zone", ["America/Chicago", "dateutil/America/Chicago"])
def test_tables_show_the_times_in_their_zone(zone):
    rows = NAIVE.assign(t=NAIVE.t.dt.tz_localize(zone))
    fit = mf.autoregression("y ~ x", rows[:72])
    in_utc = rows.assign(t=rows.t.dt.tz_convert("UTC"))
    close(fit.forecast(X=in_utc).estimate, fit.forecast(X=X[0, 72:]).estimate)
    assert "2025-06-05T00:00-05:00" in repr(fit.forecast(X=rows))
    fit = mf.breaks("y ~ 1", rows, 1)
    assert str(fit.tidy_breaks().time[0]) == "2025-06-03 16:00:00-05:00"
    assert "2025-06-03T16:00-05:00" in fit.summary()
