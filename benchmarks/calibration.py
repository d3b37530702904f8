"""Simulates null data for every estimator, and counts how often its default test rejects.

    python benchmarks/calibration.py                 # the table in docs/calibration.md
    python benchmarks/calibration.py -v quantile     # each size and design of the rows that match

Power is that at 30 rows, beside an oracle's: the test of the same coefficient with its null
distribution known, which no real test has.
"""

import argparse
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import manyfit as mf

SIZES = (5, 6, 8, 12, 20, 50, 200)
DESIGNS = ("normal", "skewed", "two groups", "three regressors", "weights", "gaps")
LIMITS = {0.05: 0.075, 0.001: 0.006}
LEAST_TESTED = 0.9


class Draw:
    """Many data sets of one design, in which the first regressor has this effect."""

    def __init__(self, seed, fits, rows, design, effect=0.0):
        self.rng = rng = np.random.default_rng(seed)
        length = rows + max(rows // 4, 1) * (design == "gaps")
        self.shape = shape = (fits, length)
        self.X = {
            "skewed": lambda: rng.lognormal(size=(*shape, 1)) / 2,
            "two groups": lambda: np.broadcast_to(
                np.arange(length)[:, None] % 2 * 2.0, (*shape, 1)
            ),
            "three regressors": lambda: rng.exponential(size=(*shape, 3)),
        }.get(design, lambda: rng.normal(size=(*shape, 1)))()
        self.weights = rng.lognormal(0, 0.8, shape) if design == "weights" else None
        self.precision = 1.0 if self.weights is None else self.weights
        self.gaps = np.where(rng.random(shape).argsort(axis=1) < rows, 0.0, np.nan)
        self.signal = effect * self.X[..., 0]

    def noise(self):
        return self.rng.normal(size=self.shape) / np.sqrt(self.precision)

    def fit(self, estimator, y, *arguments, X=None, **options):
        options.setdefault("weights", self.weights)
        return estimator(self.X if X is None else X, y + self.gaps, *arguments, **options)


class Null(NamedTuple):
    fit: Callable
    limit: float = LIMITS[0.05]
    effect: float = 0.5
    designs: tuple = DESIGNS


def normal(estimator, **options):
    return Null(lambda d: d.fit(estimator, d.signal + d.noise(), **options))


def heavy(estimator, **options):
    def fit(d):
        noise = d.rng.standard_t(3, d.shape) / np.sqrt(d.precision)
        return d.fit(estimator, d.signal + noise, **options)

    return Null(fit)


def sampling_weights(q):
    def fit(d):
        weights = d.rng.lognormal(size=d.shape)
        return d.fit(mf.quantile, d.signal + d.rng.normal(size=d.shape), q, weights=weights)

    return Null(fit, designs=DESIGNS[:4])


NULLS = {
    "ols": normal(mf.ols),
    "robust, Huber": normal(mf.robust),
    "robust, Huber, t₃ noise": heavy(mf.robust),
    "robust, Tukey": normal(mf.robust, loss="tukey"),
    "robust, Tukey, t₃ noise": heavy(mf.robust, loss="tukey"),
    "quantile 0.5": normal(mf.quantile),
    "quantile 0.5, t₃ noise": heavy(mf.quantile),
    "quantile 0.5, sampling weights": sampling_weights(0.5),
    "quantile 0.25": normal(mf.quantile, q=0.25),
    "quantile 0.9": normal(mf.quantile, q=0.9),
    "quantile 0.9, sampling weights": sampling_weights(0.9),
    "quantile 0.95": normal(mf.quantile, q=0.95),
    "quantile 0.01": normal(mf.quantile, q=0.01),
}


class Rates(NamedTuple):
    """Shares of the fits that have a p-value, and the share that have one."""

    at_5_percent: float
    at_1_permille: float
    tested: float


def _simulate(name, fits, rows, design, effect=0.0):
    seed = zlib.crc32(f"{name} {rows} {design} {effect}".encode())
    draw = Draw(seed, fits, rows, design, effect)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mf.FitWarning)
        return draw, NULLS[name].fit(draw)


def rates(name, fits, rows, design):
    pvalue = _simulate(name, fits, rows, design)[1].pvalue[:, 1]
    tested = pvalue[~np.isnan(pvalue)]
    return Rates(np.mean(tested < 0.05), np.mean(tested < 0.001), len(tested) / len(pvalue))


def power(name, fits, rows=30):
    """Ours, and the oracle's."""
    null, design = NULLS[name], NULLS[name].designs[0]
    both = [_simulate(name, fits, rows, design, effect) for effect in (0.0, null.effect)]
    noise, signal = (np.abs(fit.coef[:, 1]) * d.X[..., 0].std(axis=1) for d, fit in both)
    return np.mean(both[1][1].pvalue[:, 1] < 0.05), np.mean(signal > np.nanquantile(noise, 0.95))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--fits", type=int, default=20_000)
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args()
    print("| null data | p < 0.05 | at most | p < 0.001, at most | tested | power | oracle |")
    print("| --- " * 7 + "|")
    for name, null in NULLS.items():
        if not any(pattern in name for pattern in options.patterns):
            continue
        found = np.array([[rates(name, options.fits, n, d) for n in SIZES] for d in null.designs])
        worst, (ours, oracle) = found.max(axis=(0, 1)), power(name, options.fits)
        missed = worst[0] > null.limit or worst[1] > LIMITS[0.001]
        print(
            f"| {name} | {found[..., 0].mean():.1%} | {worst[0]:.1%} | {worst[1]:.2%} | "
            f"{found[..., 2].min():.0%} | {ours:.0%} | {oracle:.0%} |{' missed' * bool(missed)}",
            flush=True,
        )
        for design, line in zip(null.designs, found, strict=True) if options.verbose else ():
            print(f"{design:>18}", *(f"{a:6.1%} {b:.2%} {c:4.0%}" for a, b, c in line), sep="  ")


if __name__ == "__main__":
    main()
