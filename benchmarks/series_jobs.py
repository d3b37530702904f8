"""Autoregressions, each with its p-values, twelve forecasts and their intervals."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import manyfit as mf

from .job import Case, job, loop, noise

STEPS = 12


def _with_forecasts(fit):
    return fit.pvalue, fit.forecast(STEPS).conf_int()


def autoregression(count, rows, lags, in_frame=False):
    from statsmodels.tsa.ar_model import AutoReg

    y = lfilter([1], [1, -0.7], noise(0, count, rows))

    def theirs(i):
        found = AutoReg(y[i], lags).fit()
        ahead = found.get_prediction(rows, rows + STEPS - 1)
        return ahead.predicted_mean, ahead.conf_int(), found.pvalues

    assert np.allclose(mf.autoregression(y[0], lags).forecast(STEPS).estimate, theirs(0)[0])
    peer = loop("statsmodels", theirs, count, 100, 1000)
    if not in_frame:
        return Case(lambda: _with_forecasts(mf.autoregression(y, lags)), [peer])
    months = pd.date_range("2000", periods=rows, freq="MS")
    keys = np.repeat(7919 * np.arange(count), rows)
    frame = pd.DataFrame({"id": keys, "month": np.tile(months, count), "y": y.ravel()})
    return Case(
        lambda: _with_forecasts(mf.autoregression("y", frame, lags, by="id", on="month")), [peer]
    )


def var(count, rows, series, lags):
    from statsmodels.tsa.api import VAR

    Y = lfilter([1], [1, -0.7], noise(0, count, rows, series), axis=1)

    def theirs(i):
        found = VAR(Y[i]).fit(lags)
        return *found.forecast_interval(Y[i, -lags:], STEPS), found.pvalues

    assert np.allclose(mf.var(Y[0], lags).forecast(STEPS).estimate.T, theirs(0)[0])
    peer = loop("statsmodels", theirs, count, 100, 50)
    return Case(lambda: _with_forecasts(mf.var(Y, lags)), [peer])


job("autoregression 100kx250, 4 lags", 100_000, 250, 4)(autoregression)
job("autoregression 300kx60, 2 lags", 300_000, 60, 2)(autoregression)
job("autoregression 20kx250, 4 lags, frame", 20_000, 250, 4, True)(autoregression)
job("var 20kx200x3, 2 lags", 20_000, 200, 3, 2)(var)
