"""100M shuffled rows in 250k groups, fitted from Parquet, and read and then fitted in memory.

python benchmarks/parquet_stream.py [rows]

It writes 4 GB to a temporary folder, and the fit in memory takes 10 GB. Each step has a process of
its own, so that its peak memory is its own. The times include reading.
"""

import concurrent.futures
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import manyfit as mf

FORMULA, GROUPS, BATCH = "y ~ a + b + c", 250_000, 500_000


def make_batch(seed):
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.standard_normal((4, BATCH))
    return pa.table(
        {"a": a, "b": b, "c": c, "y": a + b + c + noise, "g": rng.integers(0, GROUPS, BATCH)}
    )


def write(path, rows):
    with pq.ParquetWriter(path, make_batch(0).schema, use_dictionary=False) as writer:
        for seed in range(rows // BATCH):
            writer.write_table(make_batch(seed))


def timed(run, *arguments, **keywords):
    start = time.perf_counter()
    return run(*arguments, **keywords), time.perf_counter() - start


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def scan(engine, path):
    """The lazy table, and a function that reads its columns. Only its own engine is imported."""
    if engine == "Arrow":
        return (dataset := ds.dataset(path)), dataset.to_table
    if engine == "Polars":
        import polars as pl

        return (frame := pl.scan_parquet(path)), lambda names: frame.select(names).collect()
    import duckdb

    duckdb.execute("set enable_progress_bar = false")
    return (relation := duckdb.read_parquet(str(path))), lambda names: pa.table(
        relation.select(*names)
    )


def measure(path, engine, by, lazily):
    (table, read), warm = scan(engine, path), make_batch(0)[:1000]
    with warnings.catch_warnings(action="ignore"):  # imports and kernels are not timed
        mf.ols(FORMULA, warm, by=by), mf.ols(FORMULA, warm.to_reader(), by=by)
    names = [*"abcy", *filter(None, [by])]
    stderr, seconds = timed(lambda: mf.ols(FORMULA, table if lazily else read(names), by=by).stderr)
    return stderr, seconds, peak_bytes()


def alone(run, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        alone(write, path, int(sys.argv[1]) if sys.argv[1:] else 100_000_000)
        print(
            "| source | groups | time | peak | read and fitted in memory | its peak | ratio |\n"
            + "| --- " * 7
            + "|"
        )
        for engine, by in itertools.product(["Arrow", "Polars", "DuckDB"], [None, "g"]):
            ours, whole = (alone(measure, path, engine, by, lazily) for lazily in (True, False))
            assert np.allclose(ours[0], whole[0], 1e-9, 0)
            cells = " | ".join(
                f"{seconds:.1f} s | {peak / 1e6:,.0f} MB" for _, seconds, peak in (ours, whole)
            )
            print(
                f"| {engine} | {GROUPS if by else 1:,} | {cells} | {ours[1] / whole[1]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
