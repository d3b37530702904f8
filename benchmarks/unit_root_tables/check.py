"""Plain simulation through the public functions, which shares nothing with the tables' own.

`python -m benchmarks.unit_root_tables.check PART [CELLS]` prints how often each test rejects, as a
multiple of its level, from about so many simulated values for each row. A level at which fewer than
four rejections are due is left blank.
"""

import sys
import warnings
import zlib
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import manyfit as mf

LEVELS = np.array([0.5, 0.05, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
_CELLS_AT_A_TIME = 2_000_000
_BURN_IN = 100


class Row(NamedTuple):
    """Null data, and the test of them."""

    test: str  # "adf", "kpss" or "engle-granger"
    rows: int
    options: dict = {}  # noqa: RUF012
    regressors: int = 1
    ar: float = 0.0  # of the changes; for KPSS, of the series itself
    ma: float = 0.0
    gaps: float = 0.0  # the share of the values that are missing; if negative, they are in one run

    def __str__(self) -> str:
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k, v)}
        settings = changed.pop("options", {}) | changed
        return " ".join([self.test, str(self.rows), *(f"{k}={v}" for k, v in settings.items())])

    def noise(self, rng, *shape):
        if not (self.ar or self.ma):
            return rng.standard_normal((*shape, self.rows))
        innovations = rng.standard_normal((*shape, _BURN_IN + self.rows))
        return lfilter([1, self.ma], [1, -self.ar], innovations)[..., _BURN_IN:]

    def pvalues(self, rng, count):
        y = self.noise(rng, count)
        y = y if self.test == "kpss" else y.cumsum(axis=1)
        if self.gaps > 0:
            y[rng.random(y.shape) < self.gaps] = np.nan
        elif self.gaps < 0:
            y[:, abs(np.linspace(-1, 1, self.rows)) < -self.gaps] = np.nan
        if self.test != "engle-granger":
            return mf.unit_root(y, self.test, **self.options).pvalue
        x = self.noise(rng, count, self.regressors).cumsum(axis=2).mT
        return mf.cointegration(x, y, **self.options).pvalue


def rejections(row: Row, count: int) -> tuple[np.ndarray, int]:
    """At each level, and the number of tests."""
    rng = np.random.default_rng(zlib.crc32(str(row).encode()))
    step = max(_CELLS_AT_A_TIME // row.rows, 1)
    rejected = np.zeros(len(LEVELS), int)
    tested = 0
    for first in range(0, count, step):
        pvalues = row.pvalues(rng, min(step, count - first))
        rejected += (pvalues < LEVELS[:, None]).sum(axis=1)
        tested += np.count_nonzero(pvalues >= 0)
    return rejected, tested


_TESTS = "adf", "kpss", "engle-granger"
_OPTIONS = [
    Row("adf", 18, {"lags": 3}),
    Row("adf", 35, {"lags": 9, "trend": "ct"}),
    Row("adf", 27, {"trend": "n"}),
    Row("adf", 45, {"trend": "ct"}),
    Row("adf", 18, {"select": "bic"}),
    Row("adf", 26, {"select": "bic", "lags": 7}),
    Row("adf", 180, {"lags": 55}),
    Row("adf", 180, {"lags": 55, "select": "aic"}),
    Row("kpss", 19, {"lags": 3, "trend": "ct"}),
    Row("kpss", 36, {"lags": 5, "trend": "ct"}),
    Row("kpss", 55, {"lags": 12}),
    Row("kpss", 45, {"trend": "ct"}),
    Row("engle-granger", 12, {"trend": "n"}, 2),
    Row("engle-granger", 25, {"trend": "ct", "select": "bic"}, 5),
    Row("engle-granger", 45, {"lags": 4}, 3),
]
_SHAPES = {"ar": 0.5}, {"ar": 0.9}, {"ar": -0.5}, {"ma": 0.5}, {"ma": -0.5}, {"ma": -0.8}
PARTS = {
    "lengths": [Row(test, rows) for test in _TESTS for rows in (6, 10, 20, 55, 200, 2000)],
    "options": _OPTIONS,
    "correlation": [Row(t, rows, **own) for t in _TESTS for own in _SHAPES for rows in (50, 250)],
    "fixed": [
        Row(test, rows, {"lags": lags}, **own)
        for test in _TESTS
        for own in _SHAPES
        for rows, lags in ((50, 11), (250, 16))
    ],
    "gaps": [
        Row(test, 150, {"trend": trend}, gaps=gaps)
        for test in _TESTS
        for trend in ("c", "ct")
        for gaps in (0.02, 0.2, -0.5)
    ],
    "textbook": [
        Row(t, rows, {"tests": "textbook"}) for t in _TESTS[::2] for rows in (20, 55, 200)
    ],
}


def show(rows: list[Row], cells: float) -> None:
    print(f"{'':58}{'tests':>11}", *(f"{level:7g}" for level in LEVELS))
    for row in rows:
        rejected, tested = rejections(row, int(cells / row.rows))
        ratios = zip(rejected, LEVELS * tested, strict=True)
        shown = (f"{count / due:7.2f}" if due >= 4 else "" for count, due in ratios)
        print(f"{row!s:58}{tested:11,}", *shown, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", mf.FitWarning)
    show(PARTS[sys.argv[1]], float(sys.argv[2]) if sys.argv[2:] else 1e8)
