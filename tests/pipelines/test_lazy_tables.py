"""Polars' lazy frames, DuckDB's relations and Arrow's datasets and readers."""

import datetime

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from support import close, quiet, sales, same_results

import manyfit as mf
from manyfit._inputs.containers import lazy_tables
from manyfit._pipelines.streams import spool

pytestmark = quiet
OPENERS = {
    "polars": pl.scan_parquet,
    "duckdb": lambda path: duckdb.read_parquet(str(path)),
    "dataset": ds.dataset,
    "scanner": lambda path: ds.dataset(path).scanner(),
    "reader": lambda path: ds.dataset(path).scanner(batch_size=100).to_reader(),
}
CALLS = {
    "streamed": (mf.ols, "y ~ x + log(price)", {"by": "store", "weights": "1 / price"}),
    "a late level": (mf.ols, "y ~ x * season", {"by": "store"}),
    "learned": (mf.ols, "y ~ poly(x, 2)", {}),
    "a dot": (mf.ols, "y ~ . - day - season", {"by": "store"}),
    "clustered": (mf.ols, "y ~ x | season", {"cov": mf.Cluster("store")}),
    "windows": (mf.ols, "y ~ x", {"by": "store", "window": mf.Rolling("200d", on="day")}),
    "counts": (mf.glm, 'I(y > 0) ~ `odd "name".`', {"family": "binomial", "by": "store"}),
    "mixed": (mf.mixed, "y ~ x + (1 | store)", {}),
}


@pytest.fixture(params=OPENERS)
def scan(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_tables, "_BATCH_ROWS", 100)
    pq.write_table(pa.table(sales()), path := tmp_path / "rows.parquet", row_group_size=150)
    return lambda: OPENERS[request.param](path)


@pytest.mark.parametrize("call", CALLS)
def test_it_gives_the_result_in_memory(scan, call):
    estimator, formula, options = CALLS[call]
    fit, expected = (estimator(formula, rows, **options) for rows in (scan(), sales()))
    assert fit.terms == expected.terms and len(fit.tidy()) == expected.coef.size
    close([fit.coef, fit.stderr], [expected.coef, expected.stderr], 1e-7)
    close(fit.predict(scan()), expected.predict(sales()), 1e-7)


def test_other_interfaces(scan):
    close(
        mf.lasso("y ~ x + price", scan(), 0.01).coef, mf.lasso("y ~ x + price", sales(), 0.01).coef
    )
    close(
        mf.fama_macbeth("y ~ x", scan(), "season").coef,
        mf.fama_macbeth("y ~ x", sales(), "season").coef,
    )
    close(mf.Accumulator("y ~ x").update(scan()).fit().coef, mf.ols("y ~ x", sales()).coef)
    close(mf.ols("~ x", scan(), y=sales().y).coef, mf.ols("y ~ x", sales()).coef)
    with pytest.raises(ValueError, match="Did you mean 'price'"):
        mf.ols("y ~ prize", scan())


@pytest.mark.parametrize("estimator", [mf.ols, mf.robust])
def test_only_the_used_columns_are_read(estimator):
    frame = pl.DataFrame(sales()).lazy().with_columns(broken=pl.col("season").cast(pl.Int64))
    relation = duckdb.from_arrow(pa.table(sales())).project("*, error(season)::int as broken")
    expected = estimator("y ~ x", sales(), by="store")
    for lazy in frame, relation:
        fit = estimator("y ~ x", lazy, by="store")
        close(fit.predict(lazy), expected.predict(sales()))
    keys = pl.col("price") > 5
    close(
        estimator("y ~ x", frame, by=keys).coef,
        estimator("y ~ x", sales(), by=sales().price > 5).coef,
    )


def test_an_estimator_that_streams_holds_one_batch_at_a_time():
    table, held = pa.table(sales()[["x", "y"]]), []

    def batches():
        for _ in range(30):
            held.append(pa.total_allocated_bytes())
            yield from table.take(np.arange(60_000) % len(table)).to_batches()

    fit = mf.ols("y ~ x", pa.RecordBatchReader.from_batches(table.schema, batches()))
    assert np.ptp(held) < 4 * 16 * 60_000 and fit.nobs > 1_700_000


def test_columns_and_no_rows():
    frame = pl.DataFrame(sales()).lazy()
    same_results(mf.ols(frame.select("x"), sales().y), mf.ols(sales()[["x"]], sales().y))
    none = frame.filter(pl.col("price") < 0)
    assert mf.ols("y ~ x", none, by="store").shape == (0,)
    assert mf.ols("y ~ x", none).status == mf.Status.TOO_FEW_ROWS
    assert isinstance(mf.ols("y ~ x", frame).tidy(), pl.DataFrame)


def test_enums_keep_their_order_and_names_are_no_patterns():
    rows = {"*": np.arange(12.0) % 5, "^y$": np.arange(12.0), "s": list("abc") * 4}
    relation = duckdb.from_arrow(pa.table(rows)).project("""s::enum('c', 'b', 'a') s, "^y$" y""")
    assert mf.ols("y ~ s", relation).terms == ("intercept", "s[T.b]", "s[T.a]")
    formula = "`^y$` ~ `*`"
    close(mf.ols(formula, pl.LazyFrame(rows)).coef, mf.ols(formula, pa.table(rows)).coef)


def queries():
    """Of the same rows, in no order."""
    frame, relation = pl.DataFrame(sales()).lazy(), duckdb.from_arrow(pa.table(sales()))
    days = relation.project("day").set_alias("days")
    return [
        frame.group_by("day").agg(pl.col("x", "y", "price").mean()),
        frame.join(frame.select("day"), on="day").filter(pl.col("price") > 0),
        frame.unique("day"),
        relation.aggregate("day, avg(x) x, avg(y) y, avg(price) price"),
        relation.join(days, "day"),
        relation.distinct(),
        relation.order("season"),
    ]


@pytest.mark.parametrize("query", queries())
def test_rows_in_no_order_are_not_paired_by_position(query):
    rows = sales()
    x, y, price = (query.select(name) for name in ("x", "y", "price"))
    for call in (
        lambda: mf.ols(x, y),
        lambda: mf.ols(x, rows.y),
        lambda: mf.ols(rows.x, y),
        lambda: mf.ols("~ x", query, y=y),
        lambda: mf.ols("y ~ x", query, weights=rows.price),
        lambda: mf.ols("y ~ x", query, cov=mf.Cluster(rows.season)),
        lambda: mf.gee("y ~ x", query, groups=rows.season),
        lambda: mf.Accumulator().update(x, y),
        lambda: mf.Accumulator("y ~ x").update(query, by=rows.season),
    ):
        with pytest.raises(ValueError, match="keeps no order"):
            call()
    with pytest.raises((ValueError, TypeError)):
        mf.ols("y ~ x", rows, by=price)
    expected = mf.ols("y ~ x", rows, weights="price").coef
    close(mf.ols("y ~ x", query, weights="price").coef, expected)
    close(mf.ols(query.select("x", "y", "price"), "y", weights="price").coef, expected)


@pytest.mark.parametrize("query", queries())
def test_predictions_of_rows_in_no_order_come_with_their_rows(query):
    fit = mf.ols("y ~ x", query)
    found = pa.table(fit.predict(query)).select(["day", "prediction"]).sort_by("day")
    close(found["prediction"].to_numpy(), fit.coef[0] + fit.coef[1] * sales().x)
    close(fit.marginal_effects(query).estimate, fit.coef[1:], 1e-6)
    for method in fit.residuals, fit.predict_interval:
        with pytest.raises(ValueError, match="keeps no order"):
            method(query)


@pytest.mark.parametrize("query", queries()[:-1])
def test_rows_in_no_order_are_not_taken_in_turn(query):
    for model, options in (
        ("y ~ lag(x)", {}),
        ("y ~ x", {"window": 9}),
        ("y ~ x", {"cov": mf.HAC(2)}),
    ):
        with pytest.raises(ValueError, match="on=, or end the query with a sort"):
            mf.ols(model, query, **options)
        in_order = query.sort("day")
        close(mf.ols(model, in_order, **options).stderr, mf.ols(model, sales(), **options).stderr)
    close(mf.ols("y ~ lag(x, on=day)", query).coef, mf.ols("y ~ lag(x)", sales()).coef)


@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize("by", [None, "season"])
@pytest.mark.parametrize("query", [queries()[k] for k in (1, 2, 4, 5)])
def test_windows_predict_a_query_in_no_order_by_their_keys(query, by, ahead):
    options = {"by": by, "window": mf.Rolling("30d", on="day")}
    found = mf.ols("y ~ x", query, **options).predict(query, ahead=ahead).to_pandas()
    expected = mf.ols("y ~ x", sales(), **options).predict(sales(), ahead=ahead)
    close(found.sort_values("day").prediction, expected, 1e-7)


def test_rows_that_keep_their_order_are_paired():
    rows = sales().rename(columns={"price": "LEFT JOIN", "store": "WINDOW"})
    frame = pl.DataFrame(rows).lazy().group_by("day", maintain_order=True).first()
    for query in frame, duckdb.from_arrow(pa.table(rows)).filter("x < 9"):
        close(mf.ols(query.select("x"), query.select("y")).coef[0], mf.ols("y ~ x", rows).coef)
        close(mf.ols("~ x", query, y=rows.y).coef, mf.ols("y ~ x", rows).coef)


def test_a_query_that_fails_late_raises(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1.5,2\n2.5,1\n" * 200_000 + "n/a,1\n")
    with pytest.raises(pl.exceptions.ComputeError):
        mf.ols("y ~ x", pl.scan_csv(tmp_path / "a.csv"))


def test_a_dataset_keeps_its_scan_options(tmp_path):
    table, path = pa.table(sales()[["x", "y"]]), tmp_path / "rows.parquet"
    pq.write_table(table, path, write_page_checksum=True, compression="none", use_dictionary=False)
    path.write_bytes(path.read_bytes().replace(sales().x[10].tobytes(), np.float64(50).tobytes()))
    options = ds.ParquetFragmentScanOptions(page_checksum_verification=True)
    dataset = ds.dataset(path, format=ds.ParquetFileFormat(default_fragment_scan_options=options))
    with pytest.raises(OSError, match="CRC"):
        mf.ols("y ~ x", dataset)
    assert dataset.format.default_fragment_scan_options == options


def reader():
    table = pa.table(sales())
    return pa.RecordBatchReader.from_batches(table.schema, iter(table.to_batches(50)))


CONNECTION = duckdb.connect()
ONE_SHOT = {
    "polars": lambda: pl.scan_arrow_c_stream(reader()),
    "duckdb": lambda: CONNECTION.from_arrow(reader()),
    "scanner": lambda: ds.Scanner.from_batches(reader()),
    "reader": reader,
}


@pytest.mark.parametrize("source", ONE_SHOT)
@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_a_source_is_read_once(source, cov, monkeypatch):
    if source == "polars" and not hasattr(pl, "scan_arrow_c_stream"):
        pytest.skip("this Polars cannot scan a stream")
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 5000)
    fit = mf.ols("y ~ x + season", ONE_SHOT[source](), by="store", cov=cov)
    expected = mf.ols("y ~ x + season", sales(), by="store", cov=cov)
    close([fit.coef, fit.stderr], [expected.coef, expected.stderr])
    close(fit.predict(ONE_SHOT[source]()), expected.predict(sales()))


def test_a_spent_reader_is_refused():
    fit = mf.ols("y ~ x", rows := reader())
    with pytest.raises(ValueError, match="read already"):
        fit.predict(rows)


@pytest.mark.parametrize("ordered", [False, True])
def test_files_whose_dictionaries_differ(tmp_path, ordered):
    parts = [sales().assign(k=[f"{k}_{i % 60:02}" for i in range(600)]) for k in range(3)]
    for k, part in enumerate(parts):
        part = part.assign(k=pd.Categorical(part.k, ordered=ordered))
        part.to_parquet(tmp_path / f"{k}.parquet")
    whole = pd.concat(parts, ignore_index=True)
    for rows in ds.dataset(tmp_path), pq.read_table(tmp_path):
        for formula, options in [
            ("y ~ x", {"by": "k"}),
            ("y ~ x + k", {}),
            ("y ~ x | k", {"cov": mf.Cluster("k")}),
        ]:
            fit, expected = (mf.ols(formula, own, **options) for own in (rows, whole))
            close(fit.stderr, expected.stderr)
            close(fit.predict(rows), expected.predict(whole), 1e-7)
            fit.save(tmp_path / "_fit")
            assert len(mf.load(tmp_path / "_fit").tidy()) == expected.coef.size


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz", "timestamp_ns"])
@pytest.mark.parametrize("endless", ["infinity", "-infinity"])
def test_an_infinite_date_is_invalid(kind, endless):
    relation = duckdb.sql(
        f"select i % 2 g, sin(i) y, if(i = 6, '{endless}'::{kind}, "
        f"(date '2020-01-01' + i::int)::{kind}) t from range(20) r(i)"
    )
    finite = relation.filter("g = 1")
    stream = mf.Accumulator("y ~ t", by="g").update(finite).update(relation.filter("g = 0"))
    for fit in (
        mf.ols("y ~ t", relation, by="g"),
        mf.ols(relation, "y", by="g", cov="HC1"),
        stream.fit(),
    ):
        assert fit.status.tolist() == [mf.Status.INVALID_DATA, 0]
        close(fit.coef[1], mf.ols("y ~ t", finite).coef)
        close(fit.predict(finite), mf.ols("y ~ t", finite).predict(finite), 1e-7)


def test_duckdbs_own_names_and_types(tmp_path):
    relation = duckdb.sql(
        'select i t, sin(i) "T", cos(i) y, i % 2 as g, i % 3 as g, '
        "if(i = 0, null, to_months((i % 2)::int) + to_hours(i)) span, "
        "170141183460469231731687303715884105727::hugeint - i % 2 as id, "
        "340282366920938463463374607431768211455::uhugeint huge from range(30) r(i)"
    )
    i = np.arange(30)
    close(mf.ols("y ~ T + t", relation).coef, mf.ols(np.c_[np.sin(i), i], np.cos(i)).coef)
    assert mf.ols("y ~ t", relation, by="g_1").shape == (3,)
    days = np.where(i == 0, np.nan, 30 * (i % 2) + i / 24)
    close(mf.ols("y ~ span", relation).coef, mf.ols(days, np.cos(i)).coef)
    assert mf.ols("y ~ t", relation, by="span").glance()["span"][0].as_py() == datetime.timedelta(
        hours=2
    )
    mf.ols("y ~ t", relation, by="id").save(tmp_path / "fit")
    assert mf.load(tmp_path / "fit").glance()["id"].to_pylist() == [2**127 - 2, 2**127 - 1]
    if pa.types.is_decimal(pa.table(relation.select("huge"))["huge"].type):  # once it was bytes
        with pytest.raises(ValueError, match="UHUGEINT"):
            mf.ols("y ~ t", relation, by="huge")


def test_predictions_of_several_responses_are_named_for_them():
    """Theil–Sen keeps confidence levels, which are no levels of a response."""
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), schema=["x", "a", "b"])
    fit = mf.theil_sen(frame.select("x"), frame.select("a", "b"))
    predicted = fit.predict(frame.lazy().select("x").unique())
    assert predicted.columns == ["x", "prediction_a", "prediction_b"]
