"""Null data for scans with an interaction, with permutations, and of survival."""

import numpy as np

import manyfit as mf

from .draws import Null, Tested

_PREDICTORS = 50  # of a scan; its other fits come from further responses


def _sizes(d):
    """The predictors and the responses. An effect is of one shared predictor."""
    count = 1 if d.effect else min(_PREDICTORS, d.shape[0])
    return count, -(-d.shape[0] // count)


def _tested(d, coef, pvalue):
    """One test for each of the draw's fits, in the place of the first slope."""
    return Tested(*(np.resize(own, (d.shape[0], 1))[:, [0, 0]] for own in (coef, pvalue)))


def interaction(frequency, **null):
    """The exposure is the design's regressor, with which the noise grows threefold."""

    def fit(d):
        count, responses = _sizes(d)
        e = d.X[0, :, 0]
        G = d.rng.binomial(2, frequency, (len(e), count))
        spread = 1 + 2 * (e - e.min()) / np.ptp(e)
        noise = spread[:, None] * d.rng.normal(size=(len(e), responses)) / 2
        found = mf.scan(G, noise + d.effect * G[:, :1] * e[:, None], interaction=e, tests=d.tests)
        return _tested(d, found.coef[..., 1], found.pvalue[..., 1])

    return Null(fit, effect=1.0, designs=("normal", "skewed", "two groups"), **null)


def survival(frequency, **null):
    """A covariate matters, and a third of the times are censored."""

    def fit(d):
        count, responses = _sizes(d)
        covariate = d.X[0, :, :1]
        G = d.rng.binomial(2, frequency, (len(covariate), count))
        shape = len(covariate), responses
        times = d.rng.exponential(size=shape) / np.exp(0.5 * covariate + d.effect * G[:, :1])
        ends = d.rng.exponential(2, shape)
        found = mf.scan(
            G, np.minimum(times, ends), covariate, "cox", event=times <= ends, tests=d.tests
        )
        return _tested(d, found.coef, found.pvalue)

    return Null(fit, effect=1.0, designs=("normal",), share=0.3, **null)


NULLS = {
    "scan, interaction": interaction(0.3, sizes=(20, 50, 200, 1000), tested_from=50),
    "scan, interaction, rare variants": interaction(0.03, least_rows=400, sizes=(400, 1000)),
    "scan, Cox": survival(0.3, sizes=(8, 20, 50, 200), tested_from=20),
    "scan, Cox, rare variants": survival(0.015, least_rows=400, sizes=(400, 1000)),
}
