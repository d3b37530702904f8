"""Series in each spelling and on each calendar give the same fits, and forecasts with dates."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from support import close, quiet

import manyfit as mf
from manyfit import plot

ROWS, STEPS = 40, 4
Y, X = np.random.default_rng(0).normal(size=(2, 3, ROWS + STEPS)).cumsum(axis=2)
Y[1, :5] = Y[2, [17, ROWS - 2]] = np.nan
PAST = Y[:, :ROWS]
MONTHS = pd.date_range("2019-11", periods=ROWS + STEPS, freq="ME")


def long_table(times=MONTHS):
    """The past, shuffled and with no row at a gap; and the future."""
    table = pd.DataFrame({"g": np.repeat(list("abc"), len(times)), "y": Y.ravel(), "x": X.ravel()})
    table["t"] = times.take(np.tile(np.arange(len(times)), 3))
    table = table.sample(frac=1, random_state=0)
    return table[table.t < times[ROWS]].dropna(), table[table.t >= times[ROWS]].drop(columns="y")


def same(fit, expected, future=None, theirs=None):
    close(fit.coef, expected.coef)
    close(fit.pvalue, expected.pvalue, 1e-7)
    close(fit.forecast(STEPS, future).conf_int(), expected.forecast(STEPS, theirs).conf_int(), 1e-8)


CALENDARS = "D 3D B W 4W h 15min MS ME BME BMS QE 2MS YS SMS SME WOM-3FRI BQE 2W".split()
CALENDARS.append(pd.offsets.LastWeekOfMonth(weekday=3))


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("frequency", CALENDARS, ids=str)
def test_missing_periods_are_gaps_and_forecasts_keep_the_calendar(frequency, zone):
    start = {"D": "2021-02-15 09:00", "h": "2021-03-26 09:00"}.get(frequency, "2021-02-15")
    times = pd.date_range(start, periods=ROWS + STEPS, freq=frequency, tz=zone)
    fit = mf.autoregression("y", long_table(times)[0], 2, trend="ct", by="g", on="t")
    same(fit, mf.autoregression(PAST, 2, trend="ct"))
    assert fit.forecast(STEPS).tidy()["t"].tolist() == 3 * times[ROWS:].tolist()


YEAR_STARTS = np.arange("2001", "2003", dtype="M8[Y]").astype("M8[D]")
OTHER_TIMES = {
    "every fifth year": 1800 + 5 * np.arange(ROWS + STEPS),
    "decimal years": 2000 + np.arange(ROWS + STEPS) / 4,
    "mid-month": np.arange(ROWS + STEPS).astype("M8[M]").astype("M8[D]") + 14,
    "composites": (YEAR_STARTS[:, None] + 16 * np.arange(23)).ravel()[2:],
    "durations": pd.to_timedelta(np.arange(ROWS + STEPS), "s").to_numpy(),
}


@pytest.mark.parametrize("name", OTHER_TIMES)
def test_other_times(name):
    times = OTHER_TIMES[name]
    rows = np.flatnonzero(~np.isnan(PAST[2]))[::-1]
    fit = mf.autoregression(PAST[2, rows], on=times[rows])
    same(fit, mf.autoregression(PAST[2]))
    np.testing.assert_array_equal(fit.forecast(STEPS).times, times[ROWS:])


def test_frames_of_each_library_with_regressors(convert):
    past, future = long_table()
    expected = mf.autoregression(PAST, 2, X[:, :ROWS])
    theirs = expected.forecast(STEPS, X[:, ROWS:])
    table = convert(past)
    for fit in (
        mf.autoregression("y ~ x", table, 2, by="g", on="t"),
        mf.autoregression("y", table, X=["x"], by="g", on="t"),
        mf.autoregression(table, X="x", by="g", on="t"),
        mf.autoregression(past.y, X=past.x, by=past.g, on=past.t),
    ):
        close(fit.coef, expected.coef)
        assert fit.terms == ("intercept", "lag1", "lag2", "x")
        close(fit.forecast(STEPS, convert(future)).estimate[:2], theirs.estimate[:2])
    fit = mf.autoregression("y ~ x", table, by="g", on="t")
    by_time = fit.forecast(STEPS, convert(pd.concat([past.drop(columns="y"), future])))
    in_turn = fit.forecast(STEPS, convert(future.sort_values("t").drop(columns="t")))
    for ahead in by_time, in_turn, fit.forecast(STEPS, X[:, ROWS:]):
        close(ahead.estimate[:2], theirs.estimate[:2])
        close(ahead.estimate[2], theirs.estimate[2], 0, theirs.stderr[2, 0])  # x has a gap too
    assert type(by_time.tidy()) is type(table)
    holed = convert(future[(future.g != "b") | (future.t != MONTHS[-2])])
    with pytest.warns(mf.FitWarning, match=r"1 of 3 series lack .* step 3 \(2023-05-31\) of g='b'"):
        lacking = fit.forecast(STEPS, holed)
    assert np.isnan(lacking.estimate).sum(axis=1).tolist() == [0, 2, 0]


def test_columns_wide_frames_and_cubes():
    past, _ = long_table()
    expected = mf.autoregression(PAST)
    wide = pd.DataFrame(PAST.T, MONTHS[:ROWS], list("abc"))
    cube = xr.DataArray(wide, dims=["time", "site"])[::-1]
    for fit in (
        mf.autoregression(past.y, by=past.g, on=past.t),
        mf.autoregression(wide),
        mf.autoregression(cube, dim="time"),
        mf.autoregression(cube.chunk(site=2), dim="time").compute(),
    ):
        same(fit, expected)
        assert (fit.forecast(STEPS).group("c").times == MONTHS[ROWS:]).all()
    assert fit.forecast(STEPS).to_xarray()["time"].dims == ("site", "term")
    same(mf.autoregression(wide["c"].dropna().to_period("M")), expected[2])
    same(mf.autoregression(np.ma.masked_invalid(PAST)), expected)
    close(
        mf.autoregression(np.round(9 * PAST[0]).astype(np.int16)).coef,
        mf.autoregression(np.round(9 * PAST[0]).tolist()).coef,
    )


def test_a_cube_with_regressors():
    y, x = (xr.DataArray(own, {"time": MONTHS}, ["site", "time"]) for own in (Y, X))
    fit = mf.autoregression(y[:, :ROWS], X=x[:, :ROWS], dim="time")
    same(fit, mf.autoregression(PAST, X=X[:, :ROWS]), x, X[:, ROWS:])


def test_several_series_in_each_spelling():
    both = np.dstack([PAST, np.where(np.isnan(PAST), np.nan, X[:, :ROWS])])
    expected = mf.var(both, 2)
    past, _ = long_table()
    cube = xr.DataArray(both, {"t": MONTHS[:ROWS], "what": ["y", "x"]}, ["g", "t", "what"])
    for fit in (
        mf.var("y + x ~ 1", past, 2, by="g", on="t"),
        mf.var(past, 2, by="g", on="t"),
        mf.var(dd.from_pandas(past, 2), 2, by="g", on="t").compute(),
        mf.var(cube, 2, dim="t"),
    ):
        same(fit, expected)
        assert fit.granger().terms == ("y -> x", "x -> y") and fit.terms[2] == "y:lag1[x]"
        assert len(fit.forecast(STEPS).tidy()) == 3 * 2 * STEPS
    assert fit.forecast(STEPS).to_xarray()["estimate"].dims == ("g", "what", "term")
    same(mf.var(da.from_array(both, (2, -1, -1)), 2).compute(), expected)


def test_dask_frames_and_arrays():
    past, future = long_table(MONTHS.tz_localize("Asia/Tokyo"))
    lazy = dd.from_pandas(past, 5)
    expected = mf.autoregression("y ~ x", past, by="g", on="t")
    same(mf.autoregression("y ~ x", lazy, by="g", on="t").compute(), expected, future, future)
    as_text = lazy.assign(t=lazy.t.dt.strftime("%Y-%m-%d"))
    ahead = mf.autoregression("y", as_text, by="g", on="t").compute().forecast(STEPS)
    assert (ahead.times == MONTHS[ROWS:].to_numpy()).all()
    same(mf.autoregression(lazy.y, by=lazy.g, on=lazy.t).compute(), mf.autoregression(PAST))
    same(mf.autoregression(da.from_array(PAST, (2, 9))).compute(), mf.autoregression(PAST))


@quiet
def test_a_window_is_a_series_of_its_own():
    past = long_table()[0].sort_values(["t", "g"])
    fits = mf.autoregression("y", past, by="g", window=mf.Rolling(30, on="t"))
    same(fits[-1], mf.autoregression(PAST[2, -32:]))
    assert fits.forecast(1).times[-4] == MONTHS[ROWS - 1]
    same(mf.autoregression(PAST, window=mf.Expanding())[:, 29], mf.autoregression(PAST[:, :30]))


def test_tied_or_irregular_times_spoil_only_their_group():
    times = np.tile(np.arange(ROWS, dtype=float), (3, 1))
    times[1, 7], times[2] = 8, np.random.default_rng(0).random(ROWS)
    with pytest.warns(mf.FitWarning, match="2 INVALID_DATA"):
        fits = mf.autoregression(PAST.ravel(), by=np.arange(3).repeat(ROWS), on=times.ravel())
    same(fits[0], mf.autoregression(PAST[0]))
    assert np.isnan(fits.forecast(2).estimate[1:]).all()
    for own, message in zip(times[1:], ("name them with by=", "not whole periods"), strict=True):
        with pytest.raises(ValueError, match=message):
            mf.autoregression(PAST[0], on=own)


MISTAKES = {
    "comes the frame": lambda past: mf.autoregression("y", lags=2),
    "name the regressors once": lambda past: mf.autoregression("y ~ x", past, X="x"),
    "pass trend='n'": lambda past: mf.autoregression("y ~ x - 1", past, by="g", on="t"),
    "no row for one of its periods": lambda past: mf.autoregression(
        "y", past, by="g", on="t", missing="raise"
    ),
    "no row at the time": lambda past: mf.autoregression("y ~ x", past, by="g", on="t").forecast(
        2, past
    ),
    "one row for each step": lambda past: mf.autoregression("y ~ x", past, by="g", on="t").forecast(
        2, past[["g", "x"]]
    ),
    "named 'lag1'": lambda past: mf.autoregression("y ~ lag1", past.assign(lag1=past.x), by="g"),
    "which are no series": lambda past: mf.var(past[["t", "y", "x"]].assign(u=past.t)),
    "select one": lambda past: plot.forecast(mf.autoregression(PAST).forecast(2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message](long_table()[0])


@pytest.mark.parametrize("dated", [False, True])
def test_a_picture_joins_the_forecasts_to_the_series(dated):
    y = pd.Series(PAST[0], MONTHS[:ROWS]) if dated else PAST[0]
    ahead = mf.autoregression(y).forecast(STEPS)
    ax = plot.forecast(ahead, y, ax=Figure().subplots())
    past, future = ax.lines
    close(future.get_ydata(), [PAST[0, -1], *ahead.estimate], 0)
    assert past.get_xdata()[-1] == future.get_xdata()[0] and len(ax.collections) == 2
    assert future.get_xdata()[-1] == (MONTHS[-1] if dated else STEPS)
