"""Where a series' times come from, the calendars that they keep, and where forecasts start."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from support import close, quiet

import manyfit as mf

Y, X = np.random.default_rng(0).normal(size=(2, 3, 64)).cumsum(axis=2)
WEEKS = pd.date_range("2020-01-05", periods=64, freq="W")
TABLE = pd.DataFrame(
    {"g": np.repeat(list("cab"), 64), "t": np.tile(WEEKS, 3), "y": Y.ravel(), "x": X.ravel()}
)
PAST, PLAN = TABLE[TABLE.t < WEEKS[60]], TABLE[TABLE.t >= WEEKS[60]].drop(columns="y")


def days_of_months(*days):
    months = np.arange("2020-01", "2026-01", dtype="M8[M]")[:, None]
    dates = months.astype("M8[D]") + np.subtract(days, 1)
    return pd.DatetimeIndex(np.minimum(dates, (months + 1).astype("M8[D]") - 1).ravel()[:64])


CALENDARS = {
    "weeks": WEEKS,
    "last working days": pd.date_range("2020", periods=64, freq="BME"),
    "first working days": pd.date_range("2020", periods=64, freq="BMS"),
    "third Fridays": pd.date_range("2020", periods=64, freq="WOM-3FRI"),
    "half months": days_of_months(1, 16),
    "the 30th": days_of_months(30),
    "dekads": days_of_months(1, 11, 21),
    "paydays": pd.DatetimeIndex(
        np.busday_offset(days_of_months(15, 31).date.tolist(), 0, "backward")
    ),
    "six days": pd.bdate_range("2024", periods=64, freq="C", weekmask="1111110"),
    "Sunday to Thursday": pd.bdate_range("2024", periods=64, freq="C", weekmask="1111001"),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_is_kept_wherever_the_series_ends(name):
    dates = CALENDARS[name]
    lengths = np.arange(36, 61)
    rows = np.concatenate([np.arange(length) for length in lengths])
    moved = np.isin(rows, [20, 59]) * ((dates[1] - dates[0]).days > 6)  # as by a holiday
    on = dates[rows] + pd.to_timedelta(moved.astype(int), "D")
    fits = mf.autoregression(Y[0, rows], 6, by=np.repeat(lengths, lengths), on=on)
    close(fits.coef[-1], mf.autoregression(Y[0, :60], 6).coef)
    np.testing.assert_array_equal(fits.nobs, lengths - 6)
    assert (fits.forecast(4).times == dates.values[lengths[:, None] + np.arange(4)]).all()


def test_series_that_share_only_their_ends_keep_their_own_gaps():
    table = PAST.drop([10, 64 + 30, 128 + 10])
    fits = mf.autoregression("y", table, by="g")
    for key, rows in table.groupby("g"):
        close(fits.group(key).coef, mf.autoregression("y", rows).coef)


@pytest.mark.parametrize("estimator", [mf.autoregression, mf.var])
def test_steps_count_from_the_last_row_and_pass_through_its_gaps(estimator, tmp_path):
    y = Y[:, :60].copy() if estimator is mf.autoregression else np.dstack([Y, Y[::-1] ** 2])[:, :60]
    y[1, -1:] = y[2, -7:] = np.nan
    estimator(y, 2, X[:, :60], "ct", on=WEEKS[:60]).save(tmp_path / "fit.mf")
    ahead = mf.load(tmp_path / "fit.mf").forecast(X=X[:, 60:])
    assert (ahead.times == WEEKS[60:].values).all()
    for k, stop in enumerate([60, 59, 53]):
        alone = estimator(y[k, :stop], 2, X[k, :stop], "ct").forecast(X=X[k, stop:])
        close(ahead[k].estimate, alone.estimate[..., -4:])
        close(ahead[k].stderr, alone.stderr[..., -4:], 0.01)  # X has more rows to judge it by


def test_a_regressor_that_the_last_row_lacks_widens_the_interval():
    y, x = np.r_[Y[0, :50] + X[0, :50], np.nan], X[0, :50]
    fit = mf.autoregression(y, 1, np.r_[x, np.nan], tests="textbook")
    known = mf.autoregression(y, 1, np.r_[x, x.mean()], tests="textbook").forecast(X=[0])
    close(fit.forecast(X=[0]).estimate, known.estimate)
    close(fit.forecast(X=[0]).stderr ** 2, known.stderr**2 + fit.coef[1:].prod() ** 2 * x.var())


def test_terms_of_the_time_need_no_rows(convert):
    formula = "y ~ fourier(t, 365.25, 1) + scale(t)"
    fit = mf.autoregression(formula, convert(PAST[5:]), by="g")
    close(fit.forecast(4).conf_int(), fit.forecast(X=convert(PLAN)).conf_int())
    close(fit.group("c").forecast(4).estimate, fit.group("c").forecast(X=convert(PLAN)).estimate)


@quiet
def test_cubes_and_windows_need_no_rows_for_terms_of_the_time():
    formula = "y ~ fourier(t, 365.25, 1)"
    expected = mf.autoregression(formula, PAST, by="g").forecast(X=PLAN).estimate
    cube = PAST.set_index(["g", "t"]).to_xarray()
    close(mf.autoregression(formula, cube, dim="t").forecast(4).estimate, expected)
    ahead = mf.autoregression(formula, PAST, by="g", window=mf.Expanding()).forecast(4)
    close(ahead.estimate[-1], expected[1])
    assert ahead.tidy()[["origin", "t"]].iloc[-1].tolist() == [WEEKS[59], WEEKS[63]]
    by_name = mf.autoregression(cube.y, X="t", dim="t")
    close(by_name.forecast(4).estimate, by_name.forecast(X=xr.Dataset({"t": WEEKS[60:]})).estimate)


def test_a_lagged_regressor_needs_past_rows():
    fit = mf.autoregression("y ~ lag(x)", PAST, by="g")
    close(fit.forecast(X=TABLE).estimate, fit.forecast(4, X[[1, 2, 0], 59:63]).estimate)
    with pytest.raises(ValueError, match="Pass the last past rows"):
        fit.forecast(4, PLAN)
    with pytest.raises(ValueError, match="pass steps="):
        fit.forecast(X=np.zeros((3, 1)))


CALLS = {
    "autoregression": lambda rows: mf.autoregression("y", rows, by="g"),
    "var": lambda rows: mf.var(["y", "x"], rows, by="g"),
    "unit_root": lambda rows: mf.unit_root("diff(y)", rows, by="g"),
    "cointegration": lambda rows: mf.cointegration("y ~ x", rows, by="g"),
    "breaks": lambda rows: mf.breaks("y ~ x", rows, by="g"),
}


@pytest.mark.parametrize("name", CALLS)
def test_rows_are_put_in_the_order_of_their_dates_or_refused(name):
    call = CALLS[name]
    expected = call(TABLE.drop(columns="t")).glance()
    rows = TABLE.sample(frac=1, random_state=0)
    numbered = rows.assign(t=(rows.t - WEEKS[0]).dt.days)
    fits = [call(own) for own in (rows, rows.astype({"t": str}), numbered.sort_values("t"))]
    for fit in *fits, call(dd.from_pandas(rows, 2, sort=False)).compute():
        close(fit.glance().select_dtypes(float), expected.select_dtypes(float), 1e-7)
    for own in rows.assign(u=rows.t), numbered, numbered.set_index("t"):
        with pytest.raises(ValueError, match=r"not in the order of .* on="):
            call(own)


def test_a_frames_dates_are_its_times_and_no_series(convert):
    wide = convert(pd.DataFrame({"t": WEEKS, "a": Y[0], "b": Y[1]})[::-1])
    close(mf.unit_root(wide).stat, mf.unit_root(Y[:2]).stat)
    close(mf.cointegration(wide).stat, mf.cointegration(Y[:2]).stat)
    close(mf.autoregression(wide).coef, mf.autoregression(Y[:2]).coef)
    with pytest.raises(ValueError, match="order of their index"):
        mf.unit_root(pd.Series(Y[0])[::-1])


def test_a_wide_frames_dates_are_found_again(convert):
    y = np.random.default_rng(1).normal(size=(64, 20))
    wide = convert(pd.DataFrame(y).add_prefix("s").assign(t=WEEKS)[::-1])
    close(mf.autoregression(wide).predict(wide), mf.autoregression(y.T).predict(y.T).T[::-1])


def test_a_warning_names_the_fault_of_the_times():
    tied = TABLE.assign(t=TABLE.t.mask(TABLE.index == 1, WEEKS[0]))
    estimators = mf.theil_sen, mf.segmented, mf.breaks, mf.gls
    for estimator, own in zip(estimators, [{}, {}, {}, {"on": "t"}], strict=True):
        with pytest.warns(mf.FitWarning, match=r"INVALID_DATA: g='c' \(some rows share a time"):
            estimator("y ~ t", tied, by="g", ar1="estimate", **own)
    for name in "autoregression", "var", "cointegration":
        with pytest.warns(mf.FitWarning, match=r"INVALID_DATA: g='c' \(some rows share a time"):
            CALLS[name](tied)
    sparse = np.random.default_rng(0).integers(2, 30, 64).cumsum().astype("M8[D]")
    for estimator in mf.autoregression, mf.unit_root, mf.cointegration:
        with pytest.warns(mf.FitWarning, match="some periods have no row"):
            estimator(Y, on=sparse)


def test_pictures_take_only_their_own_series_in_its_order(convert):
    fit = mf.breaks("y ~ 1", convert(TABLE), by="g").group("a")
    close(mf.plot.breaks(fit, convert(TABLE), ax=Figure().subplots()).lines[0].get_ydata(), Y[1])
    ahead = mf.autoregression("y", PAST, by="g").forecast(2).group("c")
    rows = convert(PAST[:60].sample(frac=1, random_state=0))
    ax = mf.plot.forecast(ahead, rows["y"], on=rows["t"], ax=Figure().subplots())
    close(ax.lines[0].get_ydata(), Y[0, :60])
    with pytest.raises(ValueError, match="its times as on="):
        mf.plot.forecast(ahead, rows["y"], ax=ax)


def test_a_table_of_tests_has_their_statistics_and_no_stars():
    fits = mf.unit_root(Y[0]), mf.cointegration(Y[0], Y[0] + np.diff(X[0], prepend=0))
    table = mf.table(*fits)
    assert ["Statistic", *(f"{fit.stat:.3f}" for fit in fits)] in table.foot
    assert "*" not in str(table)
