"""Tests of unit roots and of cointegration, beside a loop over arch."""

import numpy as np
import pandas as pd

import manyfit as mf

from .job import Case, job, loop, noise

_SAMPLE = 50


def walks(count, rows):
    return noise(0, count, rows).cumsum(axis=1)


def unit_roots(count, rows, test="adf", as_table=False):
    import arch.unitroot

    y = walks(count, rows)
    one = getattr(arch.unitroot, test.upper())
    assert np.allclose(mf.unit_root(y[:5], test).stat, [one(own).stat for own in y[:5]])
    peer = loop("arch", lambda i: one(y[i]).pvalue, count, _SAMPLE, 1000 if test == "adf" else 50)
    if not as_table:
        return Case(lambda: mf.unit_root(y, test).pvalue, [peer])
    days = pd.bdate_range("2020", periods=rows)
    keys = {"id": np.repeat(7919 * np.arange(count), rows), "day": np.tile(days, count)}
    table = pd.DataFrame(keys | {"y": y.ravel()})
    return Case(lambda: mf.unit_root("y", table, test, by="id", on="day").pvalue, [peer])


def all_pairs(count, rows, as_table=False):
    from arch.unitroot import engle_granger

    y = walks(count, rows)

    def one(i):
        return engle_granger(y[i + 1], y[0], method="aic")

    assert np.allclose(mf.cointegration(y[:6]).stat[:5], [one(i).stat for i in range(5)])
    peer = loop("arch", lambda i: one(i).pvalue, count * (count - 1) // 2, _SAMPLE, 1000)
    given = pd.DataFrame(y.T, pd.bdate_range("2020", periods=rows)) if as_table else y
    return Case(lambda: mf.cointegration(given).pvalue, [peer])


job("unit_root 100kx250", 100_000, 250)(unit_roots)
job("unit_root 20kx1000", 20_000, 1000)(unit_roots)
job("unit_root 300kx60", 300_000, 60)(unit_roots)
job("unit_root 100kx250, a table with dates", 100_000, 250, "adf", True)(unit_roots)
job("unit_root 100kx250, KPSS", 100_000, 250, "kpss")(unit_roots)
job("cointegration, all pairs of 1,000x250", 1000, 250)(all_pairs)
job("cointegration, all pairs of 400x750, a frame with dates", 400, 750, True)(all_pairs)
