"""Null data for M-estimators, quantiles and ranks."""

import numpy as np

import manyfit as mf

from .draws import DESIGNS, SIZES, UNWEIGHTED, Null, normal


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


def sampled_by_outcome(q):
    """A row is sampled with a chance that rises as exp(noise / 2), and its weight undoes that."""

    def fit(d):
        noise = d.rng.normal(0.5, size=d.shape)
        return d.fit(mf.quantile, d.signal + noise, q, weights=np.exp(-noise / 2))

    return Null(fit, designs=DESIGNS[:4])


def clustered(q):
    """Each row of the design is a cluster of three, whose rows share half of their noise."""

    def fit(d):
        ids = np.arange(d.shape[1]).repeat(3)
        y = (d.signal + d.noise() + d.gaps)[:, ids] + d.rng.normal(size=(len(d.X), len(ids)))
        return mf.quantile(d.X[:, ids], y, q, cov=mf.Cluster(ids), tests=d.tests)

    return Null(fit, effect=0.8, designs=UNWEIGHTED, sizes=SIZES[:-1], share=0.3)


NULLS = {
    "theil_sen": Null(
        lambda d: mf.theil_sen(d.X[..., 0], d.signal + d.noise() + d.gaps, tests=d.tests),
        designs=("normal", "skewed", "two groups", "gaps"),
    ),
    "robust, Huber": normal(mf.robust),
    "robust, Huber, t₃ noise": heavy(mf.robust),
    "robust, Tukey": normal(mf.robust, loss="tukey"),
    "robust, Tukey, t₃ noise": heavy(mf.robust, loss="tukey"),
    "quantile 0.5": normal(mf.quantile),
    "quantile 0.5, t₃ noise": heavy(mf.quantile),
    "quantile 0.5, sampling weights": sampling_weights(0.5),
    "quantile 0.5, sampled by outcome": sampled_by_outcome(0.5),
    "quantile 0.5, HC1": normal(mf.quantile, cov="HC1")._replace(share=0.3),
    "quantile 0.5, clusters": clustered(0.5),
    "quantile 0.25": normal(mf.quantile, q=0.25),
    "quantile 0.9": normal(mf.quantile, q=0.9),
    "quantile 0.9, sampling weights": sampling_weights(0.9)._replace(least_power=0.35),
    "quantile 0.9, sampled by outcome": sampled_by_outcome(0.9),
    "quantile 0.9, clusters": clustered(0.9),
    "quantile 0.95": normal(mf.quantile, q=0.95),
    "quantile 0.01": normal(mf.quantile, q=0.01)._replace(least_power=0.35),
}
