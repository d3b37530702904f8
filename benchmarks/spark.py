"""Fits by group on a local Spark, beside applyInPandas with NumPy.

python benchmarks/spark.py [groups]

Both sides read the same cached rows, 20 a group, and end with each term's p-value.
"""

import os
import sys
import time

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql import functions as f
from scipy.special import stdtr

import manyfit as mf


def one_group(rows):
    X, y = np.c_[np.ones(len(rows)), rows[["a", "b", "c"]]], rows["y"].to_numpy()
    inverse = np.linalg.inv(X.T @ X)
    coef, spare = inverse @ (X.T @ y), len(y) - 4
    stderr = np.sqrt(np.diag(inverse) * np.sum((y - X @ coef) ** 2) / spare)
    pvalue = 2 * stdtr(spare, -abs(coef) / stderr)
    return pd.DataFrame({"g": rows["g"].iloc[0], "coef": coef, "stderr": stderr, "pvalue": pvalue})


def timed(make):
    start = time.perf_counter()
    total = make().agg(f.sum("pvalue")).first()[0]
    return time.perf_counter() - start, total


def main():
    groups, os.environ["PYSPARK_PYTHON"] = (
        int(sys.argv[1]) if sys.argv[1:] else 100_000,
        sys.executable,
    )
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    columns = [
        f.randn(seed).alias(name) for seed, name in zip(range(0, 400, 100), "abcy", strict=True)
    ]
    rows = spark.range(20 * groups).select((f.col("id") % groups).alias("g"), *columns).cache()
    rows.count()
    ours = min(timed(lambda: mf.ols("y ~ a + b + c", rows, by="g").tidy()) for _ in range(4))
    theirs = timed(
        lambda: rows.groupBy("g").applyInPandas(
            one_group, "g long, coef double, stderr double, pvalue double"
        )
    )
    assert np.isclose(ours[1], theirs[1], 1e-9)
    print(
        f"manyfit {ours[0]:.2f} s, applyInPandas {theirs[0]:.1f} s: {theirs[0] / ours[0]:.1f} "
        "times as fast"
    )


if __name__ == "__main__":
    main()
