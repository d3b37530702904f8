"""Redraws the docs' pictures: a sample of the plots, the null p-values, and the speed ratios."""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import manyfit as mf
from manyfit import plot

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.calibration import pvalues

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEADLINES = [
    ("to p-values 1Mx20x4", "lstsq loop", "1M fits of 20 × 4"),
    ("stack 1Mx20x4", "Numba Cholesky loop", "1M fits of 20 × 4"),
    ("responses C 500kx100x6", "pinv(X) @ Y", "500k responses"),
    ("groups shuffled polars", "polars-ds", "250k shuffled groups"),
    ("pixels 500kx100", "xarray.polyfit", "500k pixels with gaps"),
    ("rolling 1M window 252", "polars-ols", "1M rolling windows"),
    ("absorb 5M rows, 500k + 50 levels, clustered", "fereg", "a panel of 5M rows"),
    ("scan 20k predictors x 1,000 responses", "NumPy and SciPy", "a scan of 20M pairs"),
    ("glm logistic 100kx100x4", "six NumPy Newton steps", "100k logistic fits"),
    ("curve_fit 100kx50", "SciPy loop", "100k nonlinear curves"),
    ("mixed slope, 20k x 120 rows, 30 groups", "mixedlm-rs", "20k mixed models"),
    ("lasso_path 100kx100x10", "glmnet-rs", "100k lasso paths"),
]
NULL_PANELS = [  # a title, and a row of the calibration table with one size and design
    ("Poisson: 50 sparse counts, a skewed regressor", "glm, Poisson of mean 0.1", 50, "skewed"),
    ("HC3: 20 rows of a skewed regressor", "ols, HC3", 20, "skewed"),
    ("Clusters: 50 rows, few of them exposed", "ols, CR1", 50, "rare exposure"),
]


def draw_calibration(fits=1_000_000):
    ranks = np.unique(np.geomspace(1, fits, 300).astype(int))
    expected = -np.log10(ranks / (fits + 1))
    figure, axes = plt.subplots(1, 3, figsize=(12, 4), sharey=True, layout="constrained")
    for ax, (title, name, rows, design) in zip(axes, NULL_PANELS, strict=True):
        ax.axline((0, 0), slope=1, color="grey", linewidth=1)
        for tests in "calibrated", "textbook":
            found = np.sort(np.nan_to_num(pvalues(name, fits, rows, design, tests=tests), nan=1))
            ax.plot(expected, -np.log10(found[ranks - 1].clip(1e-300)), ".", label=tests)
        ax.set(title=title, xlabel="expected −log₁₀ p", ylim=(0, 12))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("observed −log₁₀ p")
    axes[0].legend(frameon=False)
    figure.savefig(DOCS / "images/calibration.png", dpi=80)


def draw_fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"price": rng.uniform(1, 9, 60)})
    data["sales"] = 40 - 12 * np.log(data["price"]) + rng.normal(0, 3, 60)
    fit = mf.ols("sales ~ log(price)", data)
    figure, axes = plt.subplot_mosaic("ffab;ffcd", figsize=(12, 5.5), layout="constrained")
    plot.fit(fit, data, ax=axes["f"])
    plot.residuals(fit, data, axes=[axes[name] for name in "abcd"])
    figure.savefig(DOCS / "images/fit.png", dpi=80)


def draw_forecast():
    """The guide's first example."""
    page = (DOCS / "guide/series.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    plt.savefig(DOCS / "images/forecast.png", dpi=100)


def draw_ratios():
    text = (DOCS / "performance.md").read_text()
    ratios = [
        float(
            re.search(
                rf"\| {re.escape(job)} \|[^|]*\| {re.escape(peer)} \|[^|]*\| ([\d.]+)×", text
            )[1]
        )
        for job, peer, _ in HEADLINES
    ]
    figure, ax = plt.subplots(figsize=(8, 4.6), layout="constrained")
    bars = ax.barh(
        [f"{title}, against {peer}" for _, peer, title in HEADLINES], np.subtract(ratios, 1), left=1
    )
    ax.bar_label(bars, [f"{ratio:g}×" for ratio in ratios], padding=3)
    ax.set(xscale="log", xlim=(1, 1000), xlabel="times as fast")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    draw_fit()
    draw_forecast()
    draw_calibration()
    draw_ratios()
