"""A million regressions with p-values, checked against and timed beside `numpy.linalg.lstsq`."""

import time

import numpy as np
import scipy.stats

import manyfit as mf

COUNT, ROWS, SAMPLE = 1_000_000, 20, 5000


def best_time(run):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


rng = np.random.default_rng(0)
X = rng.standard_normal((COUNT, ROWS, 3))
y = 1 + X @ [0.5, 0, -0.2] + rng.standard_normal((COUNT, ROWS))
design = np.concatenate([np.ones((SAMPLE, ROWS, 1)), X[:SAMPLE]], axis=2)

print("Fitting. The first call compiles, which takes some seconds.")
fit = mf.ols(X, y)
print(fit.summary())


def lstsq_loop():
    return [np.linalg.lstsq(design[i], y[i])[:2] for i in range(SAMPLE)]


coef, rss = map(np.array, zip(*lstsq_loop(), strict=True))
stderr = np.sqrt(rss / (ROWS - 4) * np.linalg.inv(design.mT @ design).diagonal(0, 1, 2))
np.testing.assert_allclose(fit.coef[:SAMPLE], coef, rtol=1e-9, atol=1e-11)
np.testing.assert_allclose(
    fit.pvalue[:SAMPLE], 2 * scipy.stats.t.sf(abs(coef / stderr), ROWS - 4), rtol=1e-9
)
print(f"\nCoefficients and p-values agree with NumPy and SciPy on the first {SAMPLE:,} fits.")

loop = best_time(lstsq_loop) * COUNT / SAMPLE
print(f"{'lstsq loop, coefficients only (scaled)':40}{loop:8.3f} s")
for name, label in ("stderr", "with standard errors"), ("pvalue", "with p-values"):
    seconds = best_time(lambda name=name: getattr(mf.ols(X, y), name))
    print(f"{'manyfit, ' + label:40}{seconds:8.3f} s  {loop / seconds:4.0f}× as fast")
