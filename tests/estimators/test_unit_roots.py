"""The statistics of `unit_root` and `cointegration`, in each layout and on awkward series."""

import json
import pickle
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from matplotlib.figure import Figure
from references.unit_roots import series
from statsmodels.tsa.stattools import adfuller, coint, kpss
from support import close, quiet, same_bits

import manyfit as mf
from manyfit import plot

ARCH = json.loads((Path(__file__).parent.parent / "references" / "unit_roots.json").read_text())
ANSWERS = "stat", "pvalue", "lags", "nobs", "status", "coef"
DAYS = pd.bdate_range("2021", periods=90)


def walks(seed, *shape):
    noise = np.random.default_rng(seed).normal(size=shape)
    return (noise + 0.5 * np.roll(noise, 1, axis=-1)).cumsum(axis=-1)


def against_a_walk(y, **options):
    return mf.cointegration(walks(99, np.shape(y)[-1]), y, **options)


def same_answers(fit, expected):
    for name in ANSWERS:
        close(getattr(fit, name), getattr(expected, name), 1e-8)


TESTS = {
    "adf": mf.unit_root,
    "kpss": lambda y, **options: mf.unit_root(y, "kpss", **options),
    "cointegration": against_a_walk,
}
each_test = pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
each_trend = pytest.mark.parametrize("trend", ["n", "c", "ct"])
each_choice = pytest.mark.parametrize(
    "rows, lags, select", [(25, None, None), (120, None, None), (60, 3, None), (60, 8, "bic")]
)


@each_trend
@each_choice
def test_adf_equals_statsmodels(trend, rows, lags, select):
    y = walks(0, 4, rows)
    fit = mf.unit_root(y, "adf", trend, lags, select=select, tests="textbook")
    expected = [adfuller(own, lags, trend, select if lags else "aic")[:4] for own in y]
    close(np.c_[fit.stat, fit.pvalue, fit.lags, fit.nobs], expected, 1e-8)


@each_trend
@each_choice
def test_engle_granger_equals_statsmodels(trend, rows, lags, select):
    for regressors in 1, 3:
        y, *x = walks(regressors, regressors + 1, rows)
        x = np.transpose(x)
        fit = mf.cointegration(x, y, lags, trend=trend, select=select, tests="textbook")
        expected = coint(y, x, trend, maxlag=lags, autolag=select if lags else "aic")
        close([fit.stat, fit.pvalue], expected[:2], 1e-7)
        levels = sm.OLS(y, sm.tsa.add_trend(x, trend, prepend=True)).fit()
        close(fit.coef, levels.params, 1e-8)
        rho = sm.OLS(levels.resid[1:], levels.resid[:-1]).fit().params[0]
        close(abs(rho) ** fit.half_life, 0.5 if rho < 1 else np.inf)


@pytest.mark.filterwarnings("ignore:The test statistic is outside")
@pytest.mark.parametrize("trend", ["c", "ct"])
@pytest.mark.parametrize("rows, lags", [(12, None), (141, None), (512, None), (40, 0), (40, 30)])
def test_kpss_equals_statsmodels(trend, rows, lags):
    y = np.diff(walks(0, 9, rows + 1))
    fit = mf.unit_root(y, "kpss", trend, lags, tests="textbook")
    expected = [kpss(own, trend, "auto" if lags is None else lags)[:3] for own in y]
    close(np.c_[fit.stat, fit.pvalue, fit.lags], expected)


def test_the_default_statistics_and_lags_equal_archs():
    y, *x = series()
    for trend, select, stat, lags, pvalue in ARCH["adf"]:
        fit = mf.unit_root(y, trend=trend, select=select)
        textbook = mf.unit_root(y, trend=trend, select=select, tests="textbook")
        close([fit.stat, fit.lags], [stat, lags])
        close(textbook.pvalue, pvalue, 0, 0.005)  # arch has simulated MacKinnon's curves again
    for trend, select, *expected in ARCH["engle_granger"]:
        fit = mf.cointegration(np.transpose(x), y, trend=trend, select=select)
        close([fit.stat, fit.lags], expected)
    for trend, *expected in ARCH["kpss"]:
        fit = mf.unit_root(y, "kpss", trend)
        close([fit.stat, fit.lags], expected)


def test_a_gap_costs_adf_the_rows_whose_lags_need_it():
    y = pd.Series(walks(0, 60))
    y[[0, 20, 21, 45]] = np.nan
    columns = {"level": y.shift(), "lag1": y.diff().shift(), "lag2": y.diff().shift(2)}
    design = pd.DataFrame(columns).assign(constant=1, trend=y.index)
    expected = sm.OLS(y.diff(), design, missing="drop").fit()
    fit = mf.unit_root(y, trend="ct", lags=2)
    close([fit.stat, fit.nobs], [expected.tvalues["level"], expected.nobs])


def test_kpss_closes_gaps_up_and_still_removes_a_line_in_the_true_times():
    y = np.diff(walks(0, 81))
    y[[3, *range(30, 50)]] = np.nan
    same_answers(mf.unit_root(y, "kpss"), mf.unit_root(y[~np.isnan(y)], "kpss"))
    same_answers(mf.unit_root(y + 5 * np.arange(80), "kpss", "ct"), mf.unit_root(y, "kpss", "ct"))


@each_test
def test_a_short_series_takes_no_more_than_a_quarter_of_its_rows_as_lags(test):
    y = np.diff(walks(0, 300, 22), 2)
    assert test(y).lags.max() == 4 < test(y, tests="textbook").lags.max()


@quiet
@each_test
@pytest.mark.parametrize("trend", ["c", "ct"])
def test_bad_series_get_a_status_and_change_no_other(test, trend):
    y = walks(0, 600, 90)
    expected = test(y, trend=trend, threads=1)
    y[0] = np.nan
    y[2, 4:] = np.nan
    y[4, 7] = np.inf
    y[6] = 0.1
    y[8, 30:40] = np.nan
    before = y.copy()
    fit = test(y, trend=trend, threads=3)
    np.testing.assert_equal(y, before)
    same_bits(fit[1::2], expected[1::2], ANSWERS)
    same_bits(fit[8], test(y[8], trend=trend), ANSWERS)
    assert fit.status[[0, 2, 4]].tolist() == [*[mf.Status.TOO_FEW_ROWS] * 2, mf.Status.INVALID_DATA]
    assert fit.status[6] & mf.Status.PERFECT_FIT
    assert np.array_equal(np.isnan(fit.pvalue), fit.status != 0)


def test_a_series_without_noise_has_no_test():
    t = np.arange(100)
    x = walks(0, 100)
    calls = [
        lambda: mf.unit_root(7 + 0.1 * t),
        lambda: mf.unit_root(7 + 0.1 * t, trend="ct"),
        lambda: mf.unit_root((7 + 0.1 * t).astype(np.float32)),
        lambda: mf.unit_root(1.3**t),
        lambda: mf.unit_root(7 + 0.1 * t, "kpss", "ct"),
        lambda: mf.cointegration(x, 0.1 * x - 3),
    ]
    for call in calls:
        with pytest.warns(mf.FitWarning, match="PERFECT_FIT"):
            assert np.isnan(call().pvalue)
    with pytest.warns(mf.FitWarning, match="ALIASED"):
        assert np.isnan(mf.cointegration(np.ones(100), x).pvalue)


@quiet
@pytest.mark.parametrize("root", [1.03, 1.15, 1.6])
def test_an_explosive_series_is_not_called_stationary(root):
    noise = np.random.default_rng(0).normal(size=(200, 150))
    y = root ** np.arange(150) * (noise / root ** np.arange(150)).cumsum(axis=1)
    fit = mf.unit_root(y)
    assert np.mean(fit.pvalue < 0.05) < 0.02
    assert (fit.status == 0).all() == (root < 1.5)


@each_test
@pytest.mark.parametrize("scale, offset", [(1e200, 0), (1e-200, 0), (1, 1e7)])
def test_units_do_not_matter(test, scale, offset):
    y = walks(0, 3, 90)
    close(test(y * scale + offset).stat, test(y).stat, 1e-6)


@quiet
@each_test
def test_a_test_needs_four_free_rows_and_three_for_each_lag(test):
    spent = 1 + (test is against_a_walk)
    for lags in 0, 2:
        least = spent + 4 + 3 * lags
        assert test(walks(0, least), lags=lags).pvalue > 0
        assert test(walks(0, least - 1), lags=lags).status == mf.Status.TOO_FEW_ROWS
    assert test(walks(0, 50), lags=10**20).status == mf.Status.TOO_FEW_ROWS
    assert np.isnan(test(walks(0, 50), min_obs=51).pvalue)
    assert test(np.empty((0, 50))).shape == (0,)


@pytest.mark.parametrize("name", ["adf", "kpss", "cointegration"])
def test_a_shuffled_table_with_absent_dates_equals_each_series_alone(name, convert):
    x, y = walks(0, 2, 3, 90)
    y[0, :25] = y[1, 40] = y[2, 70:] = np.nan
    columns = {"id": np.repeat(list("abc"), 90), "day": np.tile(DAYS, 3)}
    table = pd.DataFrame(columns | {"x": x.ravel(), "y": y.ravel()})
    table = convert(table.dropna().sample(frac=1, random_state=0))
    if name == "cointegration":
        fit = mf.cointegration("y ~ x", table, trend="ct", by="id", on="day")
        alone = mf.cointegration(x[0, 25:], y[0, 25:], trend="ct")
        stack = mf.cointegration(x, y, trend="ct")
    else:
        fit = mf.unit_root("y", table, name, "ct", by="id", on="day")
        alone = mf.unit_root(y[0, 25:], name, "ct")
        stack = mf.unit_root(y, name, "ct")
    same_answers(fit.group("a"), alone)
    same_answers(fit, stack)


def test_windows_cubes_and_dask():
    x, y = walks(0, 2, 4, 90)
    same_answers(mf.unit_root(y[0], window=60)[70], mf.unit_root(y[0, 11:71]))
    windows = mf.cointegration(x[0], y[0], window=60)
    same_answers(windows[70], mf.cointegration(x[0, 11:71], y[0, 11:71]))
    x_cube, cube = (xr.DataArray(own.T, {"day": DAYS}, ["day", "site"]) for own in (x, y))
    same_answers(mf.unit_root(cube, dim="day"), mf.unit_root(y))
    same_answers(mf.cointegration(x_cube, cube, dim="day"), mf.cointegration(x, y))
    same_answers(mf.cointegration(cube, dim="day"), mf.cointegration(y))
    lazy = da.from_array(y, (2, -1))
    same_answers(mf.unit_root(lazy).compute(), mf.unit_root(y))
    same_answers(mf.cointegration(x, lazy).compute(), mf.cointegration(x, y))


def test_all_pairs_equal_each_pair_on_its_own_rows(convert):
    y = walks(0, 11, 90)
    y[1, :30] = y[2, 50] = y[3, 75:] = y[:, 60] = np.nan
    names = np.array(list("kjihgfedcba"))
    table = pd.DataFrame(y.T, columns=names).assign(day=DAYS).drop(60)
    fit = mf.cointegration(convert(table.sample(frac=1, random_state=0)), on="day")
    first, second = np.triu_indices(11, 1)
    assert fit.keys.tolist() == list(zip(names[first], names[second], strict=True))
    same_answers(fit, mf.cointegration(y[first], y[second]))
    same_answers(fit.group(("j", "h")), mf.cointegration(y[1, 30:75], y[3, 30:75]))
    same_bits(mf.cointegration(y, threads=1), mf.cointegration(y, threads=3), ANSWERS)


def test_a_bad_series_spoils_only_its_own_pairs():
    table = pd.DataFrame(walks(0, 90, 4), columns=list("abcd")).assign(b=np.inf)
    with pytest.warns(mf.FitWarning, match="3 INVALID_DATA.*x='a' y='b'"):
        fit = mf.cointegration(table)
    same_bits(fit[fit.status == 0], mf.cointegration(table[list("acd")]), ANSWERS)


def test_all_pairs_copy_no_series():
    y = walks(0, 60, 1000)
    mf.cointegration(y[:2])
    tracemalloc.start()
    fit = mf.cointegration(y, lags=1, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(fit) * y[0].nbytes / 4


def test_too_many_pairs_are_refused_at_once():
    with pytest.raises(MemoryError, match="499,999,500,000 tests"):
        mf.cointegration(np.broadcast_to(walks(0, 50), (10**6, 50)))


@pytest.mark.parametrize("estimator", [mf.unit_root, mf.cointegration])
def test_tables_files_and_adjustment(estimator, tmp_path):
    y = walks(0, 6, 90)
    y[4] = np.diff(y[4], prepend=0)
    fit = estimator(pd.DataFrame(y.T, DAYS, list("abcdef")))
    tidy = fit.tidy()
    close(tidy["pvalue"], fit.pvalue, 0)
    close(fit.to_xarray()["stat"].values, fit.stat, 0)
    close(fit.tidy(wide=True)["nobs"], fit.nobs, 0)
    adjusted = mf.adjust_pvalues(np.array(fit.pvalue))
    close(mf.adjust_pvalues(fit), adjusted, 0)
    close(mf.adjust_pvalues(tidy), adjusted, 0)
    expected = tidy.assign(fdr=adjusted).sort_values("pvalue")[:3].reset_index(drop=True)
    pd.testing.assert_frame_equal(fit.top(3), expected)
    fit.save(tmp_path / "tests.mf")
    joined = mf.concat([fit[:2], fit[2:]])
    for copy in mf.load(tmp_path / "tests.mf"), pickle.loads(pickle.dumps(fit)), joined:
        assert type(copy) is type(fit)
        pd.testing.assert_frame_equal(copy.tidy(), tidy)


def test_a_map_of_pvalues_is_one_family():
    fit = mf.unit_root(walks(0, 3, 4, 90))
    close(mf.adjust_pvalues(fit).ravel(), mf.adjust_pvalues(fit.pvalue.flatten()), 0)


def test_a_term_and_a_plot_have_every_fits_pvalue():
    pairs = mf.cointegration(walks(0, 5, 90))
    close(pairs.term("x").coef, pairs.coef[:, 1], 0)
    close(pairs.term("x").pvalue, pairs.pvalue, 0)
    for fit in pairs, mf.unit_root(walks(0, 5, 90)):
        ax = plot.qq(fit, ax=Figure().subplots())
        drawn = [len(own.get_offsets()) for own in ax.collections]
        assert len(fit) in drawn + [len(line.get_xdata()) for line in ax.lines]


Y = walks(0, 3, 40)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mf.unit_root(Y, "pp"), "one of adf, kpss"),
        (lambda: mf.unit_root(Y, "kpss", "n"), "one of c, ct"),
        (lambda: mf.unit_root(Y, "kpss", select="aic"), "no criterion"),
        (lambda: mf.unit_root(Y, lags=[1, 2]), "whole number"),
        (lambda: mf.unit_root(Y, lags=-1), "whole number"),
        (lambda: mf.unit_root(Y, select="hqic"), "one of aic, bic"),
        (lambda: mf.unit_root(Y, weights=Y), "takes no weights"),
        (lambda: mf.unit_root(Y).top(term=0), "no term"),
        (lambda: mf.unit_root(Y).tidy(0.9), "does not define conf_int"),
        (lambda: mf.cointegration(Y).stderr, "does not define stderr"),
        (lambda: mf.cointegration(walks(1, 40, 6), Y[0]), "1 to 5"),
        (lambda: mf.cointegration(Y[0]), "two or more series"),
        (lambda: mf.cointegration(Y, by=np.arange(40) % 2), "Pivot"),
        (lambda: mf.cointegration(Y, X=Y), "takes no X"),
        (lambda: mf.cointegration(da.from_array(Y)), "in memory"),
        (lambda: mf.cointegration("a", pd.DataFrame({"a": Y[0]})), "formula"),
    ],
)
def test_a_bad_call_says_what_to_pass(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
