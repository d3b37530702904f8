"""Polars' lazy frames, DuckDB's relations and Arrow's datasets and readers."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from support import close, quiet, sales, same_results

import manyfit as mf
from manyfit._inputs.containers import lazy_tables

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
