"""The memory that a call takes beyond its result, against the allowance.

python benchmarks/memory.py

The allowance is 32 MB or 5% of the input, whichever is more, and for shuffled groups one copy of
the columns. It counts NumPy's allocations, which are all of manyfit's.
"""

import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

import manyfit as mf

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.job import make_stack, noise


def cases(folder):
    """Each is a name, X, y and keywords."""
    X, y = make_stack(1_000_000, 20, 4)
    yield "stack 1Mx20x4", X, y, {}
    yield "float32", X.astype(np.float32), y.astype(np.float32), {}
    yield "int16, Fortran order", np.asfortranarray(X * 100, np.int16), y, {}
    yield "masked", X, np.ma.masked_greater(y, 3), {}
    yield "ill-conditioned", X[..., :1] + 1e-6 * X, y, {}
    yield "HC3", X, y, {"cov": "HC3"}
    np.save(Path(folder, "X.npy"), X)
    yield "memory-mapped", np.load(Path(folder, "X.npy"), mmap_mode="r"), y, {}
    yield "responses 500kx100x6", noise(0, 100, 5), noise(1, 100, 500_000), {}
    yield "the same under HC3", noise(0, 100, 5), noise(1, 100, 500_000), {"cov": "HC3"}
    X, y, keys = X.reshape(-1, 3)[:5_000_000], y.ravel()[:5_000_000], np.arange(5_000_000) // 20
    yield "tall 5Mx4", X, y, {}
    yield "groups sorted", X, y, {"by": keys}
    yield "groups shuffled", X, y, {"by": np.random.default_rng(0).permutation(keys)}
    yield "rolling 1M window 252", X[:1_000_000], y[:1_000_000], {"window": 252}
    yield "wide 20kx500", noise(0, 20_000, 499), y[:20_000], {}
    yield "stack 10Mx20x4", *make_stack(10_000_000, 20, 4), {}


def main():
    warnings.simplefilter("ignore")
    print("| job | input | result | beyond it | allowance |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, X, y, keywords in cases(folder):
            mf.ols(X, y, **keywords)
            tracemalloc.start()
            fit = mf.ols(X, y, **keywords)
            result, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            size = X.nbytes + y.nbytes + getattr(keywords.get("by"), "nbytes", 0)
            sizes = size, result, peak - result, max(32e6, size / 20) + size * ("shuffled" in name)
            print(f"| {name} |", *(f"{value / 1e6:,.0f} MB |" for value in sizes), flush=True)
            del fit


if __name__ == "__main__":
    main()
