"""100M shuffled rows in 250k groups, streamed from Parquet and then fitted in memory.

python benchmarks/parquet_stream.py [rows]

It writes 4 GB to a temporary folder, and the fit in memory takes 10 GB. Each step has a process of
its own, so that its peak memory is its own. The times leave out reading.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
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


def streamed(path):
    mf.Accumulator(FORMULA).update(make_batch(0)).fit()  # imports and kernels are not timed
    stream, file = mf.Accumulator(FORMULA, by="g"), pq.ParquetFile(path)
    seconds = sum(
        timed(stream.update, file.read_row_group(k))[1] for k in range(file.num_row_groups)
    )
    fit, last = timed(stream.fit)
    return fit.stderr, seconds + last, peak_bytes()


def in_memory(path):
    table = pq.read_table(path).combine_chunks()
    runs = [timed(lambda: mf.ols(FORMULA, table, by="g").stderr) for _ in range(2)]
    return runs[0][0], min(seconds for _, seconds in runs), peak_bytes()


def alone(run, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def main():
    alone(mf.warmup)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        alone(write, path, int(sys.argv[1]) if sys.argv[1:] else 100_000_000)
        ours, whole = alone(streamed, path), alone(in_memory, path)
    for name, (_, seconds, peak) in ("streamed", ours), ("in memory", whole):
        print(f"{name}: {seconds:.2f} s, peak {peak / 1e6:,.0f} MB")
    print(
        f"speed ratio {whole[1] / ours[1]:.2f}; errors agree to "
        f"{np.abs(ours[0] / whole[0] - 1).max():.0e}"
    )


if __name__ == "__main__":
    main()
