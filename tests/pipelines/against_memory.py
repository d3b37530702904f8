"""The check of engines against memory: one call on an engine's query, and on pandas' own answer.

The tables are large enough to be partitioned, and come out of a sort, a join or an aggregate, whose
partitions and order may differ from run to run. `--long` takes every pair, on ten times the rows.
"""

import functools
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import close

import manyfit as mf

STEPS = "sort", "join", "aggregate"
CALLS = {
    "sums": lambda rows: mf.ols("y ~ x + s", rows),
    "groups": lambda rows: mf.ols("y ~ x + s", rows, by="g"),
    "counts": lambda rows: mf.glm("I(y > 1) ~ x + s", rows, "binomial", by="g"),
    "clusters": lambda rows: mf.ols("y ~ x | s", rows, by="g", cov=mf.Cluster("k")),
    "choices": lambda rows: mf.choice("best ~ x", rows, case="trip"),
    "dated lags": lambda rows: mf.ols("y ~ lag(x, on=trip)", rows, by="g"),
    "dated windows": lambda rows: mf.ols("y ~ x", rows, by="g", window=mf.Rolling(20, on="t")),
    "lags": lambda rows: mf.ols("y ~ x + lag(x)", rows, by="g", cov=mf.HAC(2)),
    "windows": lambda rows: mf.ols("y ~ x", rows, by="g", window=mf.Rolling(20)),
}
_IN_ROW_ORDER = "lags", "windows"  # only a sort promises one
PAIRS = [
    (step, call)
    for step, call in itertools.product(STEPS, CALLS)
    if step == "sort" or call not in _IN_ROW_ORDER
]
COLUMNS = ["t", "g", "k", "s", "trip", "best", "x", "y"]
JOIN_KEY, KEYS = "k", COLUMNS[:-2]
_QUICK_ROWS, _LONG_MULTIPLE = 20_000, 10


@functools.cache
def inputs(step, long):
    """The table that the step starts from, and the one that a join adds."""
    rng = np.random.default_rng(0)
    count = _QUICK_ROWS * (_LONG_MULTIPLE if long else 1)
    t = np.arange(count)
    x = rng.normal(size=count)
    utility = (x + rng.gumbel(size=count)).reshape(-1, 4)
    rows = pd.DataFrame(
        {
            "t": t,
            "g": (t + t // 4 * 5) % 7,  # no group is twice in a trip, and each skips some trips
            "k": rng.integers(0, 500, count),
            "s": np.where(t > 0.9 * count, "late", rng.choice(["mid", "top"], count)),
            "trip": t // 4,
            "best": (utility == utility.max(axis=1, keepdims=True)).ravel() * 1.0,
            "x": x,
            "y": 1 + x * np.sin(t / 300) + rng.normal(size=count),
        }
    )
    if step == "aggregate":
        rows = pd.concat([rows, rows.assign(y=rows.y + rng.normal(size=count))])
    other = pd.DataFrame({"k": np.arange(480), "extra": rng.normal(size=480)})
    return rows.sample(frac=1, random_state=0).reset_index(drop=True), other


@functools.cache
def in_memory(step, long):
    rows, other = inputs(step, long)
    if step == "join":
        rows = rows.merge(other, on=JOIN_KEY)
    elif step == "aggregate":
        rows = rows.groupby(KEYS, as_index=False).mean()
    return rows.sort_values("t", ignore_index=True)


def past_and_future():
    """For a lag through dates. Each group lacks some of the later ones, which others have."""
    rows = in_memory("sort", False)[:2000]
    return rows[:1000], rows[1000:].drop(columns="y")


def probit(rows):
    """Few draws do as well as many for a comparison of two runs."""
    keys = {"case": "trip", "alternative": "mode", "by": "g"}
    return mf.choice("best ~ x", rows, link="probit", draws=8, **keys)


def trips():
    """One group lacks the first mode, and has one of its own."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"trip": np.arange(900) // 3, "x": rng.normal(size=900)})
    utility = (rows.x + rng.normal(size=900)).groupby(rows.trip)
    rows["g"] = rows.trip % 3
    return rows.assign(mode=rows.index % 3 + (rows.g == 2), best=(utility.rank() == 3) * 1.0)


def skip_unless(is_quick, long):
    if not (is_quick or long):
        pytest.skip("only with --long")


def as_pandas(table):
    if hasattr(table, "toArrow"):
        table = table.toArrow()
    elif hasattr(table, "compute"):
        table = table.compute()
    return table if isinstance(table, pd.DataFrame) else pa.table(table).to_pandas()


def same_rows(found, expected, is_sorted):
    found = as_pandas(found)
    assert list(found) == list(expected)
    if "row" in found and not is_sorted:
        assert set(found.row) == set(expected.row)
        found, expected = found.drop(columns="row"), expected.drop(columns="row")
    keys = [name for name in ("row", "t", "g", "term") if name in expected]
    if keys:
        found, expected = (own.sort_values(keys) for own in (found, expected))
    for name in expected:
        if expected[name].dtype.kind == "f":
            close(found[name].to_numpy(float), expected[name].to_numpy(), 1e-6, 1e-9)
        else:
            assert found[name].tolist() == expected[name].tolist()


def check(query, step, call, long):
    """Its fits, tables, tests and predictions."""
    rows, is_sorted = in_memory(step, long), step == "sort"
    result, expected = CALLS[call](query), CALLS[call](rows)
    hypothesis = f"{expected.terms[-1]} = 1"
    predicted = rows[["t"]].assign(prediction=expected.predict(rows))
    if isinstance(result, mf.LazyFit):
        result = result.persist()
        same_rows(result.compute().glance(), expected.glance(), is_sorted)
        same_rows(result.test(hypothesis), expected.test(hypothesis).tidy(), is_sorted)
        same_rows(as_pandas(result.predict())[["t", "prediction"]], predicted, is_sorted)
    else:
        same_rows(result.glance(), expected.glance(), is_sorted)
        same_rows(result.test(hypothesis).tidy(), expected.test(hypothesis).tidy(), is_sorted)
        if is_sorted or "window" not in call:
            close(result.predict(rows), predicted.prediction, 1e-6, 1e-9)
        if "window" not in call:
            found = result.predict(query)
            if not isinstance(found, np.ndarray):
                same_rows(as_pandas(found)[["t", "prediction"]], predicted, is_sorted)
            elif is_sorted:
                close(found, predicted.prediction, 1e-6, 1e-9)
    same_rows(result.tidy(), expected.tidy(), is_sorted)
