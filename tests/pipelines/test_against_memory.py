"""Engines against memory. Spark's turn is in `test_spark.py`, which has the session."""

import against_memory
import dask.dataframe as dd
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from against_memory import JOIN_KEY, KEYS, PAIRS
from support import close, quiet

from manyfit._inputs.containers import lazy_tables

pytestmark = quiet
CONNECTIONS = []
QUICK_ON_DASK = {
    ("sort", "windows"),
    ("sort", "lags"),
    ("join", "dated windows"),
    ("join", "choices"),
    ("aggregate", "dated lags"),
    ("aggregate", "groups"),
}


def on_polars(step, rows, other):
    rows, other = pl.DataFrame(rows).lazy(), pl.DataFrame(other).lazy()
    if step == "join":
        return rows.join(other, on=JOIN_KEY)
    return rows.sort("t") if step == "sort" else rows.group_by(KEYS).mean()


def on_duckdb(step, rows, other):
    connection = duckdb.connect(config={"threads": 2})
    CONNECTIONS[:] = [connection]  # in DuckDB 1.2, a relation does not keep it open
    for name, frame in ("rows", rows), ("other", other):
        connection.register(name, pa.Table.from_batches(pa.table(frame).to_batches(3000)))
    queries = {
        "sort": "from rows order by t",
        "join": "from rows join other on rows.k = other.k",
        "aggregate": f"select {', '.join(KEYS)}, avg(x) x, avg(y) y from rows group by all",
    }
    return connection.sql(queries[step])


def on_arrow(step, rows, other):
    rows = ds.dataset(pa.table(rows).to_batches(3000))
    if step == "join":
        return rows.join(ds.dataset(pa.table(other)), JOIN_KEY, join_type="inner")
    if step == "sort":
        return rows.sort_by("t")
    means = rows.to_table().group_by(KEYS).aggregate([("x", "mean"), ("y", "mean")])
    return ds.dataset(means.rename_columns({"x_mean": "x", "y_mean": "y"}).to_batches(3000))


def on_dask(step, rows, other):
    rows = dd.from_pandas(rows, 5)
    if step == "join":
        return rows.merge(dd.from_pandas(other, 3), on=JOIN_KEY, broadcast=False)
    if step == "sort":
        return rows.sort_values("t")
    return rows.groupby(KEYS).mean(split_out=4).reset_index()


@pytest.mark.parametrize(("step", "call"), PAIRS)
@pytest.mark.parametrize("engine", [on_polars, on_duckdb, on_arrow, on_dask])
def test_an_engine_gives_the_results_in_memory(engine, step, call, long, monkeypatch):
    against_memory.skip_unless(engine is not on_dask or (step, call) in QUICK_ON_DASK, long)
    monkeypatch.setattr(lazy_tables, "_BATCH_ROWS", 7000)
    against_memory.check(engine(step, *against_memory.inputs(step, long)), step, call, long)


def test_a_lag_steps_through_the_new_times_of_every_part():
    past, future = against_memory.past_and_future()
    call = against_memory.CALLS["dated lags"]
    found = call(dd.from_pandas(past, 7)).predict(dd.from_pandas(future, 3)).compute()
    close(found.sort_values("t").prediction, call(past).predict(future))


def test_every_part_has_the_whole_tables_alternatives():
    rows = against_memory.trips()
    lazy, fit = (against_memory.probit(own) for own in (dd.from_pandas(rows, 4), rows))
    against_memory.same_rows(lazy.tidy(), fit.tidy(), False)
    assert lazy.compute().terms == fit.terms
