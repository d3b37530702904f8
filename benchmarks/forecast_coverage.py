"""Simulates how often 95% forecast intervals hold the value that comes, for the guide to series.

python benchmarks/forecast_coverage.py

A cell is the least and the greatest percentage over the roots and over steps 1 to 12, and in
brackets the textbook interval's least.
"""

import numpy as np
from scipy.signal import lfilter

import manyfit as mf

FITS = 10_000
STEPS = 12
ROWS = 15, 30, 60, 250
ROOTS = 0, 0.5, 0.8, 0.95, 1
MODELS = {
    "`lags=1`": {"lags": 1},
    "`lags=4`": {"lags": 4},
    '`lags=2, trend="ct"`': {"lags": 2, "trend": "ct"},
    '`lags=4, select="aic"`': {"lags": 4, "select": "aic"},
    "`mf.var`, two series, `lags=1`": {"lags": 1},
}


def coverage(name, rows, root, tests):
    """At each step. The series are stationary from their start, unless the root is 1."""
    is_joint = "var" in name
    shocks = np.random.default_rng(rows).normal(size=(FITS, rows + STEPS, 1 + is_joint))
    shocks[:, 0] /= np.sqrt(1 - root**2) if root < 1 else 1
    Y = lfilter([1], [1, -root], shocks, axis=1)
    estimator, past = (mf.var, Y[:, :rows]) if is_joint else (mf.autoregression, Y[:, :rows, 0])
    limits = estimator(past, tests=tests, **MODELS[name]).forecast(STEPS).conf_int()
    lower, upper = limits.reshape(-1, STEPS, 2).T
    future = Y[:, rows:].mT.reshape(-1, STEPS).T
    return 100 * np.mean((lower < future) & (future < upper), axis=1)


def cell(name, rows):
    ours, textbook = (
        np.array([coverage(name, rows, root, tests) for root in ROOTS])
        for tests in ("calibrated", "textbook")
    )
    return f"{ours.min():.0f}–{ours.max():.0f} ({textbook.min():.0f})"


if __name__ == "__main__":
    print("| model |", " | ".join(f"{rows} rows" for rows in ROWS), "|")
    print("| --- " * (len(ROWS) + 1) + "|")
    for name in MODELS:
        print(f"| {name} |", " | ".join(cell(name, rows) for rows in ROWS), "|")
