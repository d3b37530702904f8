"""New rows meet the right fit, or an error."""

import datetime
import pickle
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import close, same_bits

import manyfit as mf


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    columns = {
        "sku": rng.permutation(400) % 40,
        "x": rng.normal(size=400),
        "y": rng.normal(size=400),
    }
    return pd.DataFrame(columns | {"day": pd.date_range("2024", periods=400)})


def test_a_computed_key_is_computed_again(sales, tmp_path):
    fit = mf.ols("y ~ x", sales, by=sales["sku"] // 10)
    expected = fit.predict(sales, by=sales["sku"] // 10)
    fit.save(tmp_path / "fit.mf")
    parts = [part for _, part in sales.groupby(sales["sku"] < 20)]
    joined = mf.concat(mf.ols("y ~ x", part, by=part["sku"] // 10) for part in parts)
    for same in fit, pickle.loads(pickle.dumps(fit)), mf.load(tmp_path / "fit.mf"), joined:
        close(same.predict(sales[::-3]), expected[::-3])
    frame = pl.from_pandas(sales)
    close(mf.ols("y ~ x", frame, by=pl.col("sku") // 10).predict(frame), expected)
    with pytest.raises(ValueError, match="by="):
        fit.predict(sales.assign(sku=77))


def test_a_key_that_only_shares_a_columns_name_is_asked_for(sales):
    for fit in (
        mf.ols("y ~ x", sales, by=(sales.index % 4).rename("sku")),
        mf.ols("y ~ x", sales, by=np.sign(sales["x"])),
        mf.ols(sales[["x"]], sales["y"], by=sales["sku"] // 10),
    ):
        with pytest.raises(ValueError, match="by="):
            fit.predict(sales)
    with pytest.raises(ValueError, match="weights="):
        mf.ols("y ~ x", sales, weights=sales["sku"] + 1).predict_interval(sales)


def test_a_column_passed_as_a_key_is_found_by_name(sales):
    expected = mf.ols("y ~ x", sales, by="sku").predict(sales)
    close(mf.ols("y ~ x", sales, by=sales["sku"]).predict(sales), expected)
    close(mf.ols(sales[["x"]], sales["y"], by=sales["sku"]).predict(sales), expected)


@pytest.mark.parametrize("copies", [1, 20])
def test_windows_refuse_their_rows_in_another_order(sales, copies):
    sales = pd.concat([sales.assign(x=sales["x"] + k) for k in range(copies)], ignore_index=True)
    shuffled = sales.sample(frac=1, random_state=0)
    for fit, rows in (
        (mf.ols("y ~ x", sales, window=9), lambda t: t),
        (mf.ols("y ~ lag(x)", sales, window=9), lambda t: t),
        (mf.ols("y ~ x", sales, by=sales["sku"] // 10, window=9), lambda t: t),
        (mf.ols(sales["x"].values, sales["y"].values, window=9), lambda t: t["x"].values),
    ):
        with pytest.raises(ValueError, match="same order"):
            fit.predict(rows(shuffled))
        close(fit.predict(rows(sales.assign(x=0.0)))[99:], fit.coef[99:, 0])


def test_numbers_and_dates_do_not_stand_for_each_other(convert, sales):
    counted = sales.assign(day=np.arange(400))
    zoned = sales.assign(day=sales["day"].dt.tz_localize("Asia/Tokyo"))
    for fitted, new in (sales, counted), (counted, sales), (zoned, sales), (sales, zoned):
        for fit in (
            mf.ols("y ~ day", convert(fitted)),
            mf.ols("y ~ poly(day, 2)", convert(fitted)),
            mf.ols(convert(fitted[["day"]]), fitted["y"].values),
        ):
            with pytest.raises(TypeError, match="when it was fitted"):
                fit.predict(convert(new))
    with pytest.raises(TypeError, match="dates"):
        mf.ols(sales["day"].values, sales["y"].values).predict(np.arange(3))


def test_naive_keys_do_not_match_zoned_ones(sales):
    naive = sales.assign(hour=pd.Timestamp("2024") + pd.to_timedelta(sales["sku"], "h"))
    zoned = naive.assign(hour=naive["hour"].dt.tz_localize("Europe/Berlin"))
    fit = mf.ols("y ~ x", zoned, by="hour")
    close(fit.predict(zoned.assign(hour=zoned["hour"].dt.tz_convert("UTC"))), fit.predict(zoned))
    for refused in fit, mf.ols("y ~ C(hour)", zoned):
        with pytest.raises(TypeError, match="zone"):
            refused.predict(naive)
    same_bits(fit.group(pd.Timestamp("2024-01-01 03:00", tz="Europe/Berlin")), fit[3])
    same_bits(fit.group(fit.keys[3]), fit[3])
    with pytest.raises(KeyError, match="zone"):
        fit.group(datetime.datetime(2024, 1, 1, 3))


def test_finding_a_group_does_not_grow_with_the_groups():
    def seconds(groups):
        keys = pd.Series(np.arange(3 * groups) // 3).astype(str)
        fit = mf.ols(*np.random.default_rng(0).normal(size=(2, len(keys))), by=keys)
        assert fit.group("7").keys == "7"
        times = []
        for key in range(30):
            start = time.process_time()
            fit.group(str(key))
            times.append(time.process_time() - start)
        return min(times)

    assert seconds(50_000) < 4 * seconds(50) + 1e-4
