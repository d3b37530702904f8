"""On a real local Spark."""

import contextlib
import os
import shutil
import sys

import against_memory
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from examples import EXAMPLES
from support import ROOT, close, quiet, sales, same_tables
from test_conformance import BATCHED, answers, own_arguments, rows
from test_folds import check_engine

import manyfit as mf

pytestmark = [quiet, pytest.mark.xdist_group("spark")]


@pytest.fixture(scope="module")
def spark():
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java 17, and there is none")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "4g",  # the tables of --long fill the default
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": 3,
        "spark.sql.session.timeZone": "America/New_York",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        # The workers import the examples' models.
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        session = SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate()
        yield session
        session.stop()


def spread(spark, frame):
    """In several partitions, in the frame's order."""
    return (
        spark.createDataFrame(pa.table(frame.assign(n=range(len(frame)))))
        .repartitionByRange(4, "n")
        .sortWithinPartitions("n")
        .drop("n")
    )


def test_series_by_group(spark):
    frame = sales().dropna(subset="store")[["store", "day", "x", "y"]]
    lazy = spread(spark, frame.assign(day=frame.day.dt.date).sample(frac=1, random_state=0))
    for estimator, formula in (mf.autoregression, "y"), (mf.var, "y + x ~ 1"):
        ours = estimator(formula, lazy, 2, by="store", on="day").compute().forecast(3)
        expected = estimator(formula, frame, 2, by="store", on="day").forecast(3)
        close(ours.conf_int(), expected.conf_int())
        assert (ours.times == expected.times).all()


def test_every_estimator_by_group(spark):
    (x, y), keys = (np.ravel(values) for values in rows(0, 3)), np.arange(144) % 3
    for spec in BATCHED:
        function, response = getattr(mf, spec.name), EXAMPLES[spec.name].y(y)
        own, columns = (own_arguments(spec, x, response), {"x1": EXAMPLES[spec.name].x(x)})
        named = {name: own.pop(name) for name in own.keys() & spec.row_arguments()}
        if spec.with_role("regressors", "equation"):
            continue  # their further columns come by formula, below
        frame = pd.DataFrame(columns | {"y": response, "g": keys} | named)
        design = "x" if "x" in function.__signature__.parameters else "X"
        lazy = function(
            **{design: spark.createDataFrame(pa.table(frame))},
            y="y",
            by="g",
            **own,
            **{k: k for k in named},
        )
        expected = function(**{design: frame.x1}, y=response, by=keys, **own, **named)
        for name, values in answers(spec, lazy.compute()).items():
            close(values, answers(spec, expected)[name], 1e-7, 1e-10)


@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        (mf.ols, "y ~ x * season", {"by": "store", "cov": "HC3"}),
        (mf.ols, "y ~ x + season", {"weights": "1 / price"}),
        (mf.ols, "y ~ x | season", {"cov": mf.Cluster("store")}),
        (mf.ols, "y ~ lag(x, on=day)", {"by": ["store", "season"]}),
        (mf.ols, "y ~ lag(x, on=day)", {}),
        (mf.ols, "y ~ x", {"by": "store", "window": mf.Rolling(30)}),
        (mf.iv, 'y ~ x | price ~ `odd "name".`', {"by": "store"}),
        (
            mf.heckman,
            "y ~ x",
            {"by": "store", "selection": 'I(price > 4) ~ x + `odd "name".`', "method": "twostep"},
        ),
        (mf.lasso, "y ~ x + price", {"alpha": 0.01}),
    ],
)
def test_formulas_give_the_tables_in_memory(spark, estimator, formula, options):
    lazy, fit = (
        estimator(formula, spread(spark, sales()), **options).persist(),
        estimator(formula, sales(), **options),
    )
    assert isinstance(lazy, mf.LazyFit)
    close(lazy.compute().coef, fit.coef, 1e-7)
    same_tables(lazy.tidy().toArrow(), fit.tidy())
    same_tables(lazy.glance().toArrow(), fit.glance())
    found = lazy.predict().toArrow().to_pandas().sort_values("day")
    close(found.prediction, fit.predict(sales()), 1e-7)


def test_tests_intervals_files_and_new_rows(spark, tmp_path):
    lazy, fit = (
        mf.ols("y ~ x + season", rows, by="store") for rows in (spread(spark, sales()), sales())
    )
    for hypothesis in "x = 1", "season":
        same_tables(lazy.test(hypothesis).toArrow(), fit.test(hypothesis).tidy())
    same_tables(lazy.conf_int(0.9).toArrow(), fit.tidy(0.9)[["store", "term", "lower", "upper"]])
    lazy.to_parquet(tmp_path / "out", wide=True)
    same_tables(pd.read_parquet(tmp_path / "out"), fit.tidy(wide=True))
    new = sales()[:40].assign(
        store=lambda own: own.store.where(own.index > 9, own.index.astype(str))
    )
    close(lazy.predict(new).toArrow().to_pandas().sort_values("day").prediction, fit.predict(new))
    with pytest.raises(ValueError, match="not a term"):
        lazy.test("z = 0")
    with pytest.raises(TypeError, match="must name one of its columns"):
        mf.ols("y ~ x", spread(spark, sales()), weights=np.ones(600))
    with pytest.raises(ValueError, match="an expression needs a formula"):
        mf.ols(spread(spark, sales()[["x", "y"]]), "y", weights="1 / x**2")


def test_null_skewed_and_zoned_keys(spark):
    frame = sales()
    frame["key"] = np.resize([1.5] * 16 + [np.nan, 0.0, -0.0, 7], 600)
    frame["when"] = pd.Timestamp("2024-11-03 05:30", tz="UTC") + pd.to_timedelta(
        frame.index % 2, "h"
    )
    source = spread(spark, frame).selectExpr(
        "x", "y", "`when`", "if(key is null and x > 0, double('nan'), key) key"
    )
    for by in "key", "when":
        lazy, fit = mf.ols("y ~ x", source, by=by), mf.ols("y ~ x", frame, by=by)
        close([lazy.compute().coef, lazy.compute().stderr], [fit.coef, fit.stderr])
    assert sorted(lazy.glance().toArrow()["when"].to_pylist()) == sorted(set(frame.when))
    frame["local"] = pd.date_range("2024-03-01", periods=600, freq="5h", tz="America/New_York")
    window = mf.Rolling("5d", on="local")
    close(
        mf.ols("y ~ x", spread(spark, frame), window=window).compute().nobs,
        mf.ols("y ~ x", frame, window=window).nobs,
    )
    assert mf.ols("y ~ x", source.limit(0), by="key").compute().shape == (0,)


@pytest.mark.parametrize("by", ["store", None])
def test_a_task_that_fails_midway_is_retried(spark, tmp_path, by):
    def flaky(batches):
        from pyspark import TaskContext

        yield from batches
        if TaskContext.get().partitionId() == 1 and not TaskContext.get().attemptNumber():
            (tmp_path / "failed").touch()
            raise OSError("a disk has failed")

    source = spread(spark, sales()[["x", "y", "store"]])
    fit = mf.ols("y ~ x", source.mapInArrow(flaky, source.schema), by=by).compute()
    assert (tmp_path / "failed").exists()
    close(fit.stderr, mf.ols("y ~ x", sales(), by=by).stderr)


@contextlib.contextmanager
def configured(spark, name, value):
    before = spark.conf.get(name)
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.set(name, before)


@pytest.mark.parametrize(("step", "call"), against_memory.PAIRS)
def test_it_gives_the_results_in_memory(spark, step, call, long):
    against_memory.skip_unless((step, call) in [("sort", "windows"), ("join", "choices")], long)
    rows, other = (
        spark.createDataFrame(pa.table(frame)) for frame in against_memory.inputs(step, long)
    )
    queries = {
        "sort": rows.orderBy("t"),
        "join": rows.join(other.hint("shuffle_hash"), against_memory.JOIN_KEY),
        "aggregate": rows.groupBy(against_memory.KEYS).avg("x", "y").toDF(*rows.columns),
    }
    # Spark would otherwise merge partitions as small as these.
    with configured(spark, "spark.sql.adaptive.coalescePartitions.enabled", "false"):
        against_memory.check(queries[step], step, call, long)
    spark.catalog.clearCache()


def test_names_and_types_that_arrow_or_spark_would_refuse(spark):
    rows = sales().rename(columns={"store": "Term", "price": "Prediction"})
    source = spread(spark, rows).selectExpr(
        "*", "interval '1-2' year to month as tenure", "make_interval(0, 1, 0, 2) as wait"
    )
    fit = mf.ols("y ~ x + season", rows, by="Term")
    has_large_types = spark.version != "4.0.0"  # whose applyInArrow refuses them
    with configured(spark, "spark.sql.execution.arrow.useLargeVarTypes", has_large_types):
        lazy = mf.ols("y ~ x + season", source, by="Term")
        table = lazy.tidy().orderBy("coef").select("Term", "term_", "coef").toArrow().to_pandas()
        predicted = lazy.predict()
        kept = predicted.where(
            "tenure = interval 14 months and string(wait) = '1 months 2 days'"
        ).orderBy("day")
        close(kept.select("prediction_").toArrow()[0].to_numpy(), fit.predict(rows))
    close(table.coef, np.sort(fit.coef, None))
    assert predicted.dtypes[:-1] == source.dtypes
    with pytest.raises(TypeError, match="no fixed length"):
        mf.ols("y ~ tenure", source)
    collated = source.selectExpr("x", "y", "Term collate UTF8_LCASE as store")
    for formula, by in ("y ~ x", "store"), ("y ~ x | store", None):
        with pytest.raises(TypeError, match="collation UTF8_LCASE"):
            mf.ols(formula, collated, by=by)


@pytest.mark.parametrize(("java", "zone"), [("GMT+8", "Etc/GMT-8"), ("PST", "America/Los_Angeles")])
def test_zones_that_only_java_knows(spark, java, zone):
    rows = sales().assign(day=pd.date_range("2024-01-31 20:00", periods=600, freq="5h", tz=zone))
    window = mf.Rolling("1mo", on="day")
    with configured(spark, "spark.sql.session.timeZone", java):
        fit = mf.ols("y ~ x + day", spread(spark, rows), window=window).compute()
    close(fit.nobs, mf.ols("y ~ x + day", rows, window=window).nobs)


@pytest.mark.parametrize("kind", ["timestamp_ntz", "timestamp"])
def test_new_dates_without_a_zone_are_read_as_the_fitted_ones(spark, kind):
    source = spread(spark, sales())
    lazy = mf.ols("y ~ day", source.withColumn("day", source.day.cast(kind)))
    rows = sales()
    if kind == "timestamp":
        rows["day"] = rows.day.dt.tz_localize("America/New_York")
    found = lazy.predict(sales()).toArrow().sort_by("day")["prediction"].to_numpy()
    close(found, mf.ols("y ~ day", rows).predict(rows))


def test_a_lag_steps_through_the_new_times_of_every_part(spark):
    past, future = against_memory.past_and_future()
    call = against_memory.CALLS["dated lags"]
    found = call(spread(spark, past)).predict(future).toArrow().sort_by("t")
    close(found["prediction"].to_numpy(), call(past).predict(future))


def test_every_part_has_the_whole_tables_alternatives(spark):
    rows = against_memory.trips()
    lazy, fit = (against_memory.probit(own) for own in (spread(spark, rows), rows))
    against_memory.same_rows(lazy.tidy(), fit.tidy(), False)


def test_scores_are_those_in_memory(spark):
    check_engine(lambda frame: spark.createDataFrame(pa.table(frame)), lambda own: own.toPandas())
