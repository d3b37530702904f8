"""Autoregressions recover their coefficients, and cover new values, up to a unit root."""

import numpy as np
from recovery import covers, recovers, recovery
from scipy import signal

import manyfit as mf

ROWS = 15, 40, 250
STEPS = 12


def drawn(shocks, root):
    """Along the second axis, stationary from the start unless it is a random walk."""
    shocks[:, 0] /= np.sqrt(1 - root**2) if root < 1 else 1
    return signal.lfilter([1], [1, -root], shocks, axis=1)


@recovery(mf.autoregression, ROWS, root=[0, 0.8, 1], trend=["c", "ct"])
def test_an_autoregression(draw, root, trend):
    x, shocks = draw.rng.normal(size=(2, draw.fits, draw.rows + STEPS))
    y = drawn(2 * x + shocks, root)
    fit = mf.autoregression(y[:, :-STEPS], 2, x[:, :-STEPS], trend)
    recovers(fit, [*[0] * len(trend), root, 0, 2])
    covers(fit.forecast(STEPS, x[:, -STEPS:]).conf_int(), y[:, -STEPS:])


@recovery(mf.var, ROWS, root=[0, 0.8, 1])
def test_a_vector_autoregression(draw, root):
    shocks = draw.rng.normal(size=(draw.fits, draw.rows + STEPS, 2)) @ [[1, 0.8], [0, 0.6]]
    Y = drawn(shocks, root)
    fit = mf.var(Y[:, :-STEPS], 1)
    recovers(fit, [0, root, 0, 0, 0, root])
    covers(fit.forecast(STEPS).conf_int(), Y[:, -STEPS:].mT)


@recovery(mf.autoregression, ROWS, second_root=[0.8, 1])
def test_a_smooth_series(draw, second_root):
    y = drawn(draw.rng.normal(size=(draw.fits, draw.rows + STEPS)), second_root).cumsum(axis=1)
    fit = mf.autoregression(y[:, :-STEPS], 2)
    recovers(fit, [0, 1 + second_root, -second_root])
    covers(fit.forecast(STEPS).conf_int(), y[:, -STEPS:])
