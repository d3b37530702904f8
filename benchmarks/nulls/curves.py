"""Null data for nonlinear curves."""

import numpy as np

import manyfit as mf

from .draws import ONE_REGRESSOR, Null, Tested, as_tested

_DOSES = np.append(0, 10.0 ** np.arange(-9, -4.9, 0.5))
_UNWEIGHTED = tuple(design for design in ONE_REGRESSOR if design != "weights")


def growth(x, level, rate):
    return level * np.exp(rate * x)


def curve(level, effect, noise, designs=ONE_REGRESSOR, share=1.0, **options):
    def fit(d):
        y = noise(d, growth(d.signal, level, 1)) + d.gaps
        given = {"weights": d.weights, "tests": d.tests} | options
        return mf.curve_fit(growth, d.X[..., 0], y, [level, 0], **given)

    return Null(fit, effect=effect, designs=designs, share=share)


def normal_noise(d, mean):
    return mean + d.noise()


def heavy_noise(d, mean):
    return mean + d.rng.standard_t(3, d.shape) / np.sqrt(d.precision)


def counts(d, mean):
    return d.rng.poisson(mean)


def ec50(d):
    """The test of its true value, in units of that. The coefficient is its logarithm."""
    dose = np.resize(_DOSES, d.shape[1]) / 3e-7
    y = mf.curves.hill(dose, 100, 0, np.exp(d.effect), 1) + 6 * d.noise()
    fit = mf.curve_fit(mf.curves.hill, dose[None], y, [100, 0, 1, 1], tests=d.tests)
    tested = as_tested(fit, fit.test("ec50 = 1").pvalue)
    return tested._replace(coef=np.log(tested.coef[:, [2, 2]]))


def activity(model):
    def fit(d):
        x = d.X[..., 0]
        y = d.effect * np.tanh(x) + d.noise() + d.gaps
        options = {"weights": d.weights, "tests": d.tests, "max_iter": 1}  # it needs no optimum
        curves = mf.curve_fit(model, x, y, [0, 1, 1, 1], **options)
        pvalue = curves.test_activity(X=x, y=y, weights=d.weights).pvalue
        return Tested(-np.log(np.c_[pvalue, pvalue]), np.c_[pvalue, pvalue])

    return Null(fit, effect=1.0, designs=("normal", "weights"), least_power=0.2, share=0.1)


def potency(d):
    """Two parallel curves. The coefficient is the difference of their log EC50s."""
    rows = np.arange(d.shape[1])
    group = rows % 2
    x = np.linspace(-4, 4, len(rows))
    y = mf.curves.logistic4(x, 100, 0, d.effect * group, 1) + 4 * d.noise()
    options = {"groups": group, "shared": ["left", "right", "slope"], "tests": d.tests}
    fit = mf.curve_fit(mf.curves.logistic4, x[None], y, [100, 0, 0, 1], **options)
    test = fit.test("middle[1] - middle[0]")
    return Tested(np.c_[test.estimate, test.estimate], np.c_[test.pvalue, test.pvalue])


NULLS = {
    "curve_fit, activity": activity(mf.curves.logistic4),
    "curve_fit, potency": Null(
        potency,
        effect=0.2,
        designs=("two groups",),
        least_power=0.2,
        sizes=(10, 20, 50),
        share=0.03,
    ),
    "curve_fit": curve(5, 0.1, normal_noise, share=0.3),
    "curve_fit, EC50": Null(ec50, designs=("two groups",), sizes=(10, 20, 50), share=0.1),
    "curve_fit, Huber": curve(10, 0.05, normal_noise, share=0.2, loss="huber"),
    "curve_fit, Tukey, t₃ noise": curve(10, 0.05, heavy_noise, share=0.2, loss="tukey"),
    "curve_fit, Poisson": curve(10, 0.15, counts, _UNWEIGHTED, 0.2, family="poisson"),
    "curve_fit, Poisson of mean 0.8": curve(
        0.8, 0.5, counts, _UNWEIGHTED, 0.2, family="poisson"
    )._replace(tested_from=20),
}
