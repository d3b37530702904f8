"""Null data in groups, of two rows each at 5 to 8 rows, and up to ten at 200.

The effects' spread is 0, half or twice the noise's, in turn. A regressor "between" the groups is
the same throughout each.
"""

import types

import numpy as np
from scipy.special import expit

import manyfit as mf

from .draws import DESIGNS, ONE_REGRESSOR, UNWEIGHTED, Null, as_tested

_BETWEEN = "normal", "skewed", "two groups", "weights", "gaps"


def grouped(d, between=False, slopes=False):
    """Each row's group, and its effect. A regressor between the groups replaces the draw's."""
    fits, length = d.shape
    groups = np.arange(length) // int(np.clip(np.sqrt(length / 2), 2, 10))
    if between:
        d.X = d.X[:, groups]
        d.signal = d.effect * d.X[..., 0]
    spread = np.resize([0, 0.5, 2], fits)[:, None]
    a, b = spread * d.rng.normal(size=(2, fits, length))[..., groups]
    return groups, a + b * d.X[..., 0] * slopes / 2


def linear(estimator, between=False, slopes=False, **options):
    def fit(d):
        if slopes and estimator is mf.mixed:
            # A random slope needs two groups, and a rare exposure has only the first rows.
            d.X = np.roll(d.X, -1, axis=1)
            d.signal = d.effect * d.X[..., 0]
        groups, effects = grouped(d, between, slopes)
        own = {"slopes": [0]} if slopes and estimator is mf.mixed else {}
        return d.fit(estimator, d.signal + effects + d.noise(), groups=groups, **own, **options)

    least = 0 if between or estimator is mf.gee else 10 if slopes else 5
    return Null(fit, effect=0.8, designs=_BETWEEN if between else DESIGNS, least_rows=least)


def counts(estimator, family, between=False):
    def fit(d):
        groups, effects = grouped(d, between)
        eta = d.signal + effects / 2
        if family == "poisson":
            return d.fit(estimator, d.rng.poisson(np.exp(1.5 + eta)), groups=groups, family=family)
        if family == "negative_binomial":
            means = np.exp(1.5 + eta) * d.rng.gamma(2, 0.5, d.shape)
            return d.fit(estimator, d.rng.poisson(means), groups=groups, family=family)
        shares = d.rng.binomial(10, expit(eta)) / 10
        return d.fit(estimator, shares, groups=groups, family=family, weights=10)

    designs = [design for design in UNWEIGHTED if design in _BETWEEN or not between]
    return Null(fit, designs=tuple(designs))


def rare_events(family):
    """One case in about twenty rows, in groups of twenty."""

    def fit(d):
        groups = np.arange(d.shape[1]) % (d.shape[1] // 20)
        eta = d.signal - 3 + d.rng.normal(size=d.shape)[:, groups] / 2
        y = (
            d.rng.poisson(np.exp(eta))
            if family == "poisson"
            else d.rng.random(d.shape) < expit(eta)
        )
        return d.fit(mf.mixed, y, groups=groups, family=family)

    designs = "normal", "skewed", "two groups"
    return Null(fit, effect=0.8, designs=designs, sizes=(200,), tested_from=200, share=0.02)


def visits(joint):
    """Two arms at three visits. The first slope is their difference at the first visit."""

    def fit(d):
        groups, visit = np.divmod(np.arange(d.shape[1]), 3)
        arm = groups[:, None] % 2 * 2.0
        later = visit[:, None] == [1, 2]
        d.X = np.broadcast_to(np.hstack([arm, later, arm * later]), (*d.shape, 5))
        effects = np.resize([0, 0.5, 2], len(d.X))[:, None] * d.rng.normal(size=d.shape)[:, groups]
        fits = d.fit(mf.mixed, d.effect * arm[:, 0] + effects + d.noise(), groups=groups)
        return as_tested(fits, fits.f_pvalue) if joint else fits

    sizes = 12, 18, 36, 72, 300
    return Null(fit, effect=1.2, designs=("normal", "weights", "gaps"), sizes=sizes, share=0.3)


def dropout(residual, joint=False):
    """Two arms at four visits. The first slope is their difference at the last.

    A subject whose response is high is likelier to leave, and a third do. Unless the model forbids
    it, the variance doubles at each visit.
    """

    def fit(d):
        subject, visit = np.divmod(np.arange(d.shape[1]), 4)
        arm = subject[:, None] % 2 * 2.0
        earlier = visit[:, None] == [0, 1, 2]
        d.X = np.broadcast_to(np.hstack([arm, earlier, arm * earlier]), (*d.shape, 7))
        lags = np.abs(np.subtract.outer(range(4), range(4)))
        roots = np.linalg.cholesky(np.resize([0.2, 0.6, 0.9], len(d.X))[:, None, None] ** lags)
        errors = d.rng.normal(size=(len(d.X), d.shape[1] // 4, 4)) @ roots.mT
        leaves = errors[..., :-1] + d.rng.normal(size=errors[..., 1:].shape) > 1.5
        errors[..., 1:][leaves.cumsum(axis=2) > 0] = np.nan
        sd = 1 if residual == "ar1" else 2 ** ((visit - 3) / 2)
        y = d.effect * arm[:, 0] + sd * errors.reshape(d.shape) / np.sqrt(d.precision)
        fits = d.fit(mf.mixed, y, groups=subject, on=visit, residual=residual)
        return as_tested(fits, fits.test(np.eye(8)[[1, 5, 6, 7]]).pvalue) if joint else fits

    sizes = 48, 80, 160, 800
    return Null(
        fit, effect=0.8, designs=("normal", "weights"), sizes=sizes, tested_from=80, share=0.3
    )


def unequal(**options):
    """Groups whose sizes go as 1, 3, 5, …, with a regressor between them."""

    def fit(d):
        groups = np.sqrt(np.arange(d.shape[1])).astype(int)
        d.X = d.X[:, groups]
        effects = np.resize([0, 0.5, 2], len(d.X))[:, None] * d.rng.normal(size=d.shape)[:, groups]
        y = d.effect * d.X[..., 0] + effects + d.noise()
        return d.fit(mf.mixed, y, groups=groups, **options)

    return Null(fit, effect=0.8, designs=_BETWEEN, sizes=(12, 20, 50, 200, 5000), share=0.5)


def two_factors(d):
    """They are crossed, and the regressor lies between the levels of the first."""
    groups, effects = grouped(d, between=True)
    other = np.arange(d.shape[1]) % 4
    y = d.signal + effects + d.rng.normal(size=d.shape)[:, other] + d.noise()
    return d.fit(mf.mixed, y, groups=[groups, other])


def growth(x, height, rate):
    return height * np.exp(rate * x)


def curves(d):
    groups, effects = grouped(d)
    y = growth(d.signal, 10 + effects, 1) + d.noise() + d.gaps
    options = {"groups": groups, "random": "height", "p0": [10, 0], "weights": d.weights}
    return mf.mixed_curve(growth, d.X[..., 0], y, tests=d.tests, **options)


def compared(d):
    groups, effects = grouped(d, between=True)
    y = d.signal + effects + d.noise()
    small, big = (d.fit(mf.mixed, y, X=X, groups=groups) for X in (d.X[..., :0], d.X))
    pvalue = mf.compare(small, big, nested=True).pvalue
    return types.SimpleNamespace(coef=big.coef, pvalue=np.column_stack([pvalue, pvalue]))


NULLS = {
    "mixed": linear(mf.mixed),
    "mixed, between groups": linear(mf.mixed, between=True),
    "mixed, random slope": linear(mf.mixed, slopes=True)._replace(share=0.2),
    "mixed, compare": Null(compared, effect=0.8, designs=_BETWEEN),
    "mixed, unequal groups": unequal(),
    "mixed, unequal groups by ML": unequal(reml=False),
    "mixed, one visit": visits(joint=False),
    "mixed, joint": visits(joint=True),
    "mixed, crossed": Null(
        two_factors, effect=0.8, designs=_BETWEEN, sizes=(12, 20, 50, 200), share=0.05
    ),
    "mixed, Poisson": counts(mf.mixed, "poisson")._replace(share=0.04),
    "mixed, Poisson between groups": counts(mf.mixed, "poisson", True)._replace(share=0.04),
    "mixed, binomial between groups": counts(mf.mixed, "binomial", True)._replace(share=0.04),
    "mixed, negative binomial": counts(mf.mixed, "negative_binomial")._replace(
        share=0.04, least_rows=5
    ),
    "mixed, negative binomial between groups": counts(mf.mixed, "negative_binomial", True)._replace(
        share=0.04
    ),
    "mixed, unstructured visits": dropout("unstructured"),
    "mixed, unstructured visits, joint": dropout("unstructured", joint=True),
    "mixed, AR(1) visits": dropout("ar1"),
    "mixed, heterogeneous AR(1) visits": dropout("heterogeneous_ar1"),
    "mixed, Poisson rare events": rare_events("poisson"),
    "mixed, binomial rare events": rare_events("binomial"),
    "mixed_curve": Null(curves, effect=0.05, designs=ONE_REGRESSOR, share=0.04),
}
