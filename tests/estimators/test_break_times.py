"""Breaks as dates, predictions by time, and their tables and picture."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from matplotlib.figure import Figure
from support import close

import manyfit as mf

DATES = pd.date_range("2015", periods=80, freq="16D")
FIRSTS = {"a": [50], "b": [], "c": [20, 55]}


def series(firsts):
    """The row before each break is a gap, as is the very first."""
    y = np.random.default_rng(2).normal(size=80) + 20 * np.searchsorted(firsts, range(80), "right")
    y[[0, *(first - 1 for first in firsts)]] = np.nan
    return y


ONE = pd.DataFrame({"date": DATES, "y": series([50])})
PANEL = pd.concat(
    [ONE.assign(site=site, y=series(firsts)) for site, firsts in FIRSTS.items()], ignore_index=True
).sample(frac=1, random_state=0)
CUBE = xr.DataArray([series(own) for own in FIRSTS.values()], {"date": DATES}, ["site", "date"])
POSITIONS = [[50, -1], [-1, -1], [20, 55]]


@pytest.mark.parametrize(
    "fit",
    [
        lambda: mf.breaks("y ~ 1", ONE[::-1], on="date"),
        lambda: mf.breaks("y ~ date", ONE[::-1]),
        lambda: mf.breaks("y ~ 1", ONE.set_index("date")),
        lambda: mf.breaks("y ~ 1", ONE.astype({"date": str}), on="date"),
        lambda: mf.breaks("y ~ date", pl.from_pandas(ONE).cast({"date": pl.Date})),
        lambda: mf.breaks("y ~ date", ONE.assign(date=DATES.tz_localize("UTC"))),
        lambda: mf.breaks(DATES.values, ONE.y.values),
        lambda: mf.breaks("date", CUBE, dim="date")[0],
    ],
)
def test_dates_come_back_as_dates(fit):
    fit = fit()
    assert fit.positions.tolist() == [50] and fit.position_bounds.tolist() == [[49, 50]]
    np.testing.assert_array_equal(fit.times, DATES[[50]])
    np.testing.assert_array_equal(fit.time_bounds[0], DATES[[48, 50]])
    assert "2017-03-11" in fit.summary()


@pytest.mark.parametrize(
    "on",
    [DATES.values[0] + np.arange(80).astype("m8[ns]"), 2**62 + np.arange(80), DATES - DATES[0]],
)
def test_times_keep_every_digit(on):
    X = np.empty((80, 0))
    fit = mf.breaks(X, ONE.y, on=on)
    close(fit.predict(X, on=on)[49:51], fit.regime_coef[:, 0])
    assert fit.times[0] == np.asarray(on)[50].astype(fit.times.dtype)


def test_a_models_calendar_is_kept():
    pytest.importorskip("cftime")
    cube = CUBE.assign_coords(date=xr.date_range("2015", periods=80, freq="MS", calendar="360_day"))
    fit = mf.breaks("date", cube, dim="date")
    assert fit.times[0].tolist() == [cube.date.values[50], None]


def test_rows_of_one_time_stay_in_one_regime():
    y = np.random.default_rng(0).normal(size=60) + 20 * (np.arange(60) >= 31)
    assert mf.breaks(np.empty((60, 0)), y, 1, on=np.arange(60) // 5).positions.tolist() == [30]


@pytest.mark.parametrize(
    "fit",
    [
        lambda: mf.breaks("y ~ date", PANEL, by="site", on="date"),
        lambda: mf.breaks("y ~ date", dd.from_pandas(PANEL, 3), by="site", on="date").compute(),
        lambda: mf.breaks("date", CUBE, dim="date"),
        lambda: mf.breaks("date", CUBE.chunk(site=1), dim="date").compute(),
    ],
)
def test_each_series_has_its_own_number_of_breaks(fit, tmp_path):
    fit = fit()
    fit.save(tmp_path / "fit.mf")
    for own in fit, mf.load(tmp_path / "fit.mf"), mf.concat([fit[:2], fit[2:]]):
        assert own.positions.tolist() == POSITIONS and own.regime_coef.shape == (3, 3, 2)
        assert np.isnat(own.times).tolist() == (own.positions < 0).tolist()
        close(own.coef, own.regime_coef[range(3), own.n_breaks])
    assert fit[1].positions.shape == (0,) and fit[1:2].positions.shape == (1, 1)


def test_tables_and_datasets_hold_every_break_and_regime():
    fit = mf.breaks("y ~ 1", PANEL, by="site", on="date")
    breaks, regimes = fit.tidy_breaks(), fit.tidy_regimes()
    assert breaks.site.tolist() == list("acc") and breaks.time.tolist() == [*DATES[[50, 20, 55]]]
    assert regimes.regime.tolist() == [0, 1, 0, 0, 1, 2]
    close(regimes.coef, fit.regime_coef[~np.isnan(fit.regime_coef)])
    close(regimes.upper[[1, 2, 5]], fit.conf_int()[:, 0, 1])
    lazy = mf.breaks("date", CUBE.chunk(site=1), dim="date").to_xarray().compute()
    assert lazy["positions"].values[:, :2].tolist() == POSITIONS and lazy.sizes["break"] == 5


def test_a_row_is_predicted_by_the_regime_of_its_time():
    fit = mf.breaks("y ~ 1", PANEL, by="site", on="date")
    assert np.nanmax(np.abs(fit.residuals(PANEL))) < 4
    new = pd.DataFrame({"site": "c", "date": pd.to_datetime(["1990", "2016", "2030", None])})
    levels = fit.regime_coef[2, :, 0]
    close(fit.predict(new), [*levels, np.nan])
    close(fit.predict_interval(new, regime=-2).mean, np.full(4, levels[1]))
    assert np.isnan(fit.predict(new, regime=3)).all()
    with pytest.raises(TypeError, match="were dates"):
        fit.predict(new, on=np.arange(4))
    with pytest.raises(ValueError, match="regime is 'last'"):
        fit.predict(new, regime="last")
    assert np.abs(mf.breaks("date", CUBE, dim="date").residuals(CUBE)).max() < 4


def test_without_times_only_the_fitted_rows_know_their_regimes():
    rows = PANEL.sort_values("date")[["site", "y"]]
    fit = mf.breaks("y ~ 1", rows, by="site")
    assert np.nanmax(np.abs(fit.residuals(rows))) < 4
    with pytest.raises(ValueError, match="regime=-1"):
        fit.predict(rows[:9])
    close(fit.predict({"site": ["a", "a"]}, on=[49, 50]), fit.regime_coef[0, :2, 0])


def test_a_window_predicts_from_its_last_regime():
    fit = mf.breaks("y ~ 1", ONE, window=mf.Rolling(60, on="date"))
    assert fit.positions[-1, 0] == 30 and fit.times[-1, 0] == DATES[50]
    close(fit.predict(ONE, ahead=1)[-1], fit.coef[-2, 0])


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ date"])
def test_the_picture_has_a_line_for_each_regime_and_break(formula):
    fit = mf.breaks(formula, ONE, on="date")
    points, before, after, mark = mf.plot.breaks(fit, ONE, ax=Figure().subplots()).lines
    close(points.get_ydata(), ONE.y)
    assert before.get_xdata().max() < after.get_xdata().min() == mark.get_xdata()[0] == DATES[50]
    close(after.get_ydata()[-1], fit.predict(ONE)[-1])
    with pytest.raises(TypeError, match=r"from mf\.breaks"):
        mf.plot.breaks(mf.ols(formula, ONE), ONE)
