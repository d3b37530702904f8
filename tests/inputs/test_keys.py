"""Equal keys meet however they are spelt, distinct ones stay apart, and all can be saved."""

import datetime
import enum
import pickle
import uuid
from decimal import Decimal
from fractions import Fraction

import cftime
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import close, problem, same_bits

import manyfit as mf
from manyfit._engine.grouping import order_by_group
from manyfit._engine.runner import Runner

CODES = np.arange(24) % 3
X, Y = problem(0, 24, 1)
FINE = [Decimal("1.00000000000000000001") + Decimal("1e-20") * k for k in (0, 1, 9)]
LONG = [-(10**30), 10**30, 10**30 + 1]
MIXED = [-1, 2**63, 2**63 + 1]
DAYS = pd.date_range("2024-01-01", periods=3)
Shop = enum.IntEnum("Shop", "north south west")


def objects(cells):
    return np.fromiter(cells, object, len(cells))


# Three keys each, in ascending order with any null last.
COLUMNS = {
    "array of long integers": objects(LONG),
    "array of signed and unsigned": objects(MIXED),
    "array of decimals": objects([*FINE[:2], None]),
    "array of fractions": objects([Fraction(1, 3) + Fraction(k, 10**30) for k in range(3)]),
    "array of tuples": objects([(1, "a"), (1, "b"), (2, "a")]),
    "array of cftime": objects([cftime.Datetime360Day(2000, 2, day) for day in (28, 29, 30)]),
    "array of enums": objects(list(Shop)),
    "pandas long integers": pd.Series([*LONG[1:], None], dtype=object),
    "pandas decimals": pd.Series(FINE),
    "pandas short decimals": pd.Series([Decimal("0.10"), Decimal("0.2"), Decimal("NaN")]),
    "pandas Arrow decimals": pd.Series(FINE, dtype=pd.ArrowDtype(pa.decimal128(30, 20))),
    "pandas long categories": pd.Series(pd.Categorical.from_codes([0, 1, -1], [2**62, 2**62 + 1])),
    "pandas decimal categories": pd.Series(FINE, dtype="category"),
    "pandas zoned categories": pd.Series(DAYS.tz_localize("Asia/Tokyo"), dtype="category"),
    "pandas string": pd.Series(["a", "b", None], dtype="string"),
    "pandas Python string": pd.Series(["a", "b", pd.NA], dtype=object),
    "pandas Arrow string": pd.Series(["a", "b", None], dtype=pd.ArrowDtype(pa.string())),
    "pandas Arrow dictionary": pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(["a", "b", None]).dictionary_encode())
    ),
    "pandas Arrow dates": pd.Series(DAYS.date, dtype=pd.ArrowDtype(pa.date32())),
    "pandas booleans": pd.Series([False, True, None], dtype="boolean"),
    "pandas periods": pd.Series(pd.PeriodIndex(["1500Q1", "2024Q2", None], freq="Q-MAR")),
    "pandas intervals": pd.Series(pd.IntervalIndex.from_tuples([(0, 1), (1, 2), None])),
    "pandas zoned intervals": pd.Series(
        pd.interval_range(pd.Timestamp("2024", tz="Europe/Paris"), periods=3)
    ),
    "pandas dateutil zone": pd.Series(DAYS.tz_localize("dateutil/Europe/Paris")),
    "pandas offset": pd.Series(DAYS.tz_localize(datetime.timezone(datetime.timedelta(hours=-3)))),
    "pandas timedeltas": pd.Series([datetime.timedelta(k) for k in range(3)], dtype=object),
    "pandas times": pd.Series([datetime.time(1), datetime.time(2), None]),
    "pandas uuids": pd.Series([uuid.UUID(int=k) for k in range(3)]),
    "pandas bytes": pd.Series([b"a", b"a\0", None]),
    "pandas sparse": pd.Series([0, 1, 2], dtype="Sparse[int64]"),
    "Polars Int128": pl.Series([*LONG[1:], None], dtype=pl.Int128),
    "Polars decimals": pl.Series(FINE),
    "Polars short decimals": pl.Series([Decimal("-2"), Decimal("0.1"), Decimal("10")]),
    "Polars times": pl.Series([datetime.time(1), datetime.time(2), None]),
    "Polars binary": pl.Series([b"a", b"b", None]),
    "Polars durations": pl.Series([1, 2, None], dtype=pl.Duration("ms")),
    "Arrow decimals": pa.array([*FINE[:2], None]),
    "Arrow wide decimals": pa.array([Decimal(10**50 + k) for k in range(3)]),
    "Arrow dictionary": pa.array(["a", "b", None]).dictionary_encode(),
    "Arrow ordered dictionary": pa.DictionaryArray.from_arrays([0, 1, None], [9, 2], ordered=True),
    "Arrow dates": pa.array([*DAYS.date[:2], None], pa.date64()),
    "Arrow fixed binary": pa.array([b"aa", b"ab", None], pa.binary(2)),
    "Arrow times": pa.array([datetime.time(1), datetime.time(2), None], pa.time32("s")),
}


def spread(column, codes=CODES):
    if isinstance(column, pd.Series):
        return column.take(codes).reset_index(drop=True)
    return column.gather(codes) if isinstance(column, pl.Series) else column.take(codes)


def frame_of(keys, rows=slice(None)):
    columns = {"x": X[rows, 0], "y": Y[rows], "g": keys[rows]}
    if isinstance(keys, pl.Series | pa.Array):
        return (pl.DataFrame if isinstance(keys, pl.Series) else pa.table)(columns)
    return pd.DataFrame(columns)


def cells(column):
    return column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else list(column)


def same_keys(a, b):
    ours, theirs = (fit.glance()["g"] for fit in (a, b))
    assert [None if pd.isna(k) else k for k in cells(ours)] == [
        None if pd.isna(k) else k for k in cells(theirs)
    ]
    assert nw.from_native(a.tidy()).schema == nw.from_native(b.tidy()).schema


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_keys_of_any_type_are_fitted_found_streamed_and_saved(column, tmp_path):
    keys, expected = spread(column), mf.ols(X, Y, by=CODES)
    frame = frame_of(keys)
    fit = mf.ols("y ~ x", frame, by="g")
    stream = mf.Accumulator("y ~ x", by="g")
    for rows in slice(2), slice(2, 20), slice(20, 22), slice(22, 24):
        stream.update(frame_of(keys, rows))
    for name, saved in ("fit", fit), ("stream", stream):
        saved.save(tmp_path / name)
    for found in (
        mf.load(tmp_path / "fit"),
        mf.load(tmp_path / "stream").fit(),
        pickle.loads(pickle.dumps(mf.concat([fit[:1], fit[1:]]))),
    ):
        close(found.coef, expected.coef)
        close(found.predict(frame), expected.predict(X, by=CODES))
        same_keys(found, fit)
    for k, key in enumerate(cells(column)):
        same_bits(fit.group(objects([key]).tolist()), expected[k])
    plain = mf.ols(X, Y, by=keys)
    plain.save(tmp_path / "plain")
    close(mf.load(tmp_path / "plain").predict(X, by=keys), expected.predict(X, by=CODES))
    assert len(plain.tidy()) == 6 and plain.to_xarray()["coef"].shape == (3, 2)


@pytest.mark.parametrize("distinct", [FINE, LONG, MIXED, [1, 2**63, 2**63 + 1], [0.5, *MIXED[1:]]])
def test_long_numbers_in_lists_and_as_cluster_ids_and_levels(distinct, convert):
    keys = [distinct[k] for k in CODES]
    fit = mf.ols(convert({"x": X[:, 0]}), Y, by=keys)
    assert fit.keys.tolist() == distinct == cells(fit.glance()["group"])
    with pytest.raises(KeyError):
        fit.group(distinct[2] + Decimal("1e-20") if distinct is FINE else distinct[2] + 1)
    same_bits(mf.ols(X, Y, cov=mf.Cluster(keys)), mf.ols(X, Y, cov=mf.Cluster(CODES)))
    fits = [mf.ols("y ~ C(g)", frame_of(g)) for g in (pd.Series(keys, dtype=object), CODES)]
    same_bits(*fits)


ZONED = DAYS.tz_localize("UTC")
SPELLINGS = {
    "units": (DAYS.as_unit("ns"), DAYS.as_unit("us")),
    "zones": (ZONED.as_unit("ns"), ZONED.tz_convert("Asia/Tokyo")),
    "dates": (DAYS, DAYS.date),
    "durations": ((DAYS - DAYS[0]).as_unit("ns"), (DAYS - DAYS[0]).as_unit("s")),
    "zeros": ([-1.5, 0.0, 2.0], [-1.5, -0.0, 2.0]),
    "widths": (np.array([-1, 0, 5], np.int32), [-1, 0, 5]),
    "integers and floats": ([-1, 0, 5], [-1.0, 0.0, 5.0]),
    "signs": (np.arange(3) + 2**62, np.arange(3, dtype=np.uint64) + 2**62),
    "nulls": (pd.array([1, 2, None], "Int64"), [1.0, 2.0, np.nan]),
    "text": (pd.array(["a", "b", None], "string[pyarrow]"), pd.array(["a", "b", np.nan], object)),
    "categories": (pd.Categorical(list("abc")), pd.Categorical(list("abc"), list("abcz"))),
    "categories and text": (pd.Categorical(["a", "b", None]), ["a", "b", None]),
    "scales": ([Decimal("0.1"), Decimal(1), FINE[0]], [Decimal("0.10"), Decimal("1.0"), FINE[0]]),
    "decimals and floats": ([Decimal("0.10"), Decimal(1), Decimal(2)], [0.1, 1.0, 2.0]),
}


def spelt_twice(first, second):
    """The rows in four frames, which take turns in the spelling of their keys."""
    keys = [
        pd.Series(k, dtype=object if getattr(k, "dtype", 0) == "O" else None)
        for k in (first, second)
    ]
    return [frame_of(spread(keys[k % 2]), slice(6 * k, 6 * k + 6)) for k in range(4)]


@pytest.mark.parametrize("spellings", SPELLINGS.values(), ids=SPELLINGS)
def test_equal_keys_meet_in_chunks_merges_and_predictions(spellings, convert):
    frames, expected = [convert(f) for f in spelt_twice(*spellings)], mf.ols(X, Y, by=CODES)
    chunked, merged = mf.Accumulator("y ~ x", by="g"), mf.Accumulator("y ~ x", by="g")
    for frame in frames:
        chunked.update(frame)
        merged.merge(mf.Accumulator("y ~ x", by="g").update(frame))
    for fit in chunked.fit(), merged.fit():
        close(fit.coef, expected.coef)
        close(np.concatenate([fit.predict(f) for f in frames]), expected.predict(X, by=CODES))
        zones = [
            getattr(nw.from_native(t).schema["g"], "time_zone", 0) for t in (fit.tidy(), frames[0])
        ]
        assert not zones[1] or zones[0] == zones[1]


def test_dates_beyond_the_reach_of_nanoseconds():
    stream, days = mf.Accumulator(), np.array(["1500", "2024", "9999"], "M8[s]")
    stream.update(X, Y, by=days[CODES]).update(X, Y, by=days[CODES * 0 + 1].astype("M8[ns]"))
    assert np.array_equal(stream.fit().keys, days)
    close(stream.fit().nobs, [8, 32, 8])


def test_naive_and_zoned_keys_are_not_matched():
    naive, zoned = spelt_twice(DAYS, ZONED)[:2]
    with pytest.raises(TypeError, match="time zone"):
        mf.Accumulator("y ~ x", by="g").update(naive).update(zoned)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: pa.array(text, pa.string_view()),
        lambda text: pa.array(text, pa.binary_view()),
        lambda text: pa.array(text, pa.string_view()).dictionary_encode(),
        lambda text: pa.compute.run_end_encode(pa.array(text)),
    ],
)
def test_arrow_views_and_runs(encode, tmp_path):
    table = frame_of(encode([["a", "b" * 20, None][k] for k in CODES]))
    expected = mf.ols(X, Y, by=CODES)
    for frame in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        mf.ols("y ~ x", frame, by="g").save(tmp_path / "fit")
        stream = mf.Accumulator("y ~ x", by="g").update(frame[:20]).update(frame[20:])
        for fit in mf.load(tmp_path / "fit"), stream.fit():
            close(fit.predict(frame), expected.predict(X, by=CODES))
            assert len(fit.tidy()) == 6
        close(mf.ols("y ~ C(g)", frame).nobs, 16)
        assert mf.ols("y ~ x", frame, cov=mf.Cluster("g")).nobs == 16


@pytest.mark.parametrize("largest", [0, 250_000])
def test_many_shuffled_groups_keep_the_order_of_their_rows(largest):
    """They go through buckets, unless one group is too large to be copied."""
    rng = np.random.default_rng(0)
    keys = rng.permutation(np.append(rng.integers(0, 9000, 300_000), np.full(largest, 7)))
    x, y = rng.normal(size=len(keys)).astype(np.float32), rng.normal(size=len(keys))
    order = np.argsort(keys, kind="stable")
    assert np.array_equal(order_by_group(Runner(), keys, 9000)[0], order)
    fits = [mf.ols(x[rows], y[rows], by=keys[rows], cov=mf.HAC(1)) for rows in (..., order)]
    assert np.array_equal(fits[0].stderr, fits[1].stderr)
