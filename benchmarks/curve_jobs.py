"""Curves that share parameters, their areas, and the test of activity."""

import numpy as np
from scipy.integrate import quad
from scipy.optimize import least_squares
from scipy.sparse import coo_array

import manyfit as mf
from manyfit.curves import logistic4

from .job import Case, beat, job, noise

DOSES = np.repeat(np.linspace(-9, -4, 11), 2)


def plates(count, groups):
    """Log doses, each plate's responses, and the rows' compounds."""
    group = np.repeat(np.arange(groups), len(DOSES))
    x = np.tile(DOSES, groups)
    middle = np.random.default_rng(0).uniform(-8, -5, (count, groups))
    return x, logistic4(x, 100, 10, middle[:, group], 2.5) + 4 * noise(1, count, len(x)), group


def scipy_plate(x, y, group):
    """From a good start, and for many compounds with the Jacobian's sparsity."""
    groups = group.max() + 1
    columns = np.array([0 * group, 1 + group, 1 + groups + group, 1 + 2 * groups + group])
    rows = np.tile(np.arange(len(x)), 4)
    sparsity = coo_array((np.ones(len(rows)), (rows, columns.ravel())))
    options = {"method": "lm"} if groups < 20 else {"jac_sparsity": sparsity, "x_scale": "jac"}
    start = np.r_[100, np.repeat([10, -6.5, 2.5], groups)]
    return least_squares(lambda p: logistic4(x, *p[columns]) - y, start, **options)


@job("curve_fit, 1 plate of 384 with a shared baseline", 1, 384)
@job("curve_fit, 100 plates of 16 with a shared baseline", 100, 16)
def shared_baseline(count, groups):
    x, y, group = plates(count, groups)
    rival = beat("SciPy loop", lambda: [scipy_plate(x, own, group) for own in y], 2)
    return Case(
        lambda: mf.curve_fit(logistic4, x[None], y, groups=group, shared=["left"]).pvalue, [rival]
    )


@job("areas of 2,000 curves")
def areas():
    fit = mf.curve_fit(logistic4, DOSES[None], plates(2000, 1)[1])
    rival = beat("quad loop", lambda: [quad(logistic4, -9, -4, tuple(own)) for own in fit.coef], 2)
    return Case(lambda: fit.area(-9, -4).pvalue, [rival])


@job("activity of 5,000 curves")
def activity():
    y = plates(5000, 1)[1]
    fit = mf.curve_fit(logistic4, DOSES[None], y)
    own = beat("own fit", lambda: mf.curve_fit(logistic4, DOSES[None], y), 1)
    return Case(lambda: fit.test_activity().pvalue, [own])
