"""Writes unit_roots.json: what arch 9.0 finds in the series of `series()`."""

import json
from pathlib import Path

import numpy as np


def series():
    """Three walks whose changes are correlated. RandomState's stream is frozen."""
    noise = np.random.RandomState(0).standard_normal((3, 152))
    return (noise[:, 2:] + 0.6 * noise[:, 1:-1] + 0.4 * noise[:, :-2]).cumsum(axis=1)


if __name__ == "__main__":
    from arch.unitroot import ADF, KPSS, engle_granger

    y, *x = series()
    found = {"adf": [], "kpss": [], "engle_granger": []}
    for trend in "n", "c", "ct":
        for select in "aic", "bic":
            test = ADF(y, trend=trend, method=select)
            found["adf"].append([trend, select, test.stat, int(test.lags), test.pvalue])
            test = engle_granger(y, np.transpose(x), trend, method=select)
            found["engle_granger"].append([trend, select, test.stat, int(test.lags)])
        if trend != "n":
            test = KPSS(y, trend=trend)
            found["kpss"].append([trend, test.stat, int(test.lags)])
    Path(__file__).with_suffix(".json").write_text(json.dumps(found) + "\n")
