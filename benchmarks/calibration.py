"""Simulates null data for every estimator, and counts how often its default test rejects.

    python benchmarks/calibration.py                 # the table in docs/calibration.md
    python benchmarks/calibration.py -v quantile     # each size and design of the rows that match

Power is that at 30 rows, beside an oracle's: the test of the same coefficient with its null
distribution known, which no real test has.
"""

import argparse
import re
import sys
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import manyfit as mf

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import grouped_nulls, likelihood_nulls, shape_nulls
from benchmarks.draws import DESIGNS, LIMITS, ONE_REGRESSOR, UNWEIGHTED, Draw, Null

SIZES = (5, 6, 8, 12, 20, 50, 200)
LEAST_TESTED = 0.9


def normal(estimator, **options):
    return Null(lambda d: d.fit(estimator, d.signal + d.noise(), **options))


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


def family(name, mean, draw, link=None, effect=0.3, **options):
    """`draw(rng, mean, weight)` gives responses whose precision goes with their weight."""

    def fit(d):
        y = draw(d.rng, mean * np.exp(d.signal), d.precision)
        return d.fit(mf.glm, y, name, link, **options)

    return Null(fit, effect=effect)


def gamma(shape):
    return lambda rng, mean, weight: rng.gamma(shape * weight, mean / (shape * weight))


def poisson(rng, mean, weight):
    return rng.poisson(mean * weight) / weight


def negative_binomial(mean, dispersion):
    def draw(rng, mean, _):
        return rng.poisson(rng.gamma(1 / dispersion, mean * dispersion))

    return family("negative_binomial", mean, draw)._replace(designs=UNWEIGHTED)


def binomial(link):
    def fit(d):
        trials = np.ceil(10 * d.precision * np.ones(d.shape))
        hits = d.rng.binomial(trials.astype(int), 1 / (1 + np.exp(0.5 - d.signal)))
        return d.fit(mf.glm, hits / trials, "binomial", link, weights=trials)

    return Null(fit, effect=0.25)


def autoregressive(correlation, estimated=True):
    def fit(d):
        noise = d.rng.normal(size=d.shape)
        for k in range(1, d.shape[1]):
            noise[:, k] = correlation * noise[:, k - 1] + (1 - correlation**2) ** 0.5 * noise[:, k]
        y = d.signal + noise / np.sqrt(d.precision)
        return d.fit(mf.gls, y, ar1="estimate" if estimated else correlation)

    return Null(fit, 0.085 if estimated else LIMITS[0.05], designs=(*DESIGNS, "trend"))


def errors_in_variables(d):
    noise = d.rng.normal(size=d.X.shape) / np.sqrt(d.precision * np.ones(d.shape))[..., None]
    return d.fit(mf.tls, d.signal + d.noise(), X=2 * d.X + noise)


def growth(x, level, rate):
    return level * np.exp(rate * x)


def curve(d):
    y = growth(d.signal, 5, 1) + d.noise()
    return mf.curve_fit(growth, d.X[..., 0], y + d.gaps, [5, 0], weights=d.weights)


def periods(d):
    """Each row of the design is a period of six firms, with a slope of its own."""
    (fits, length), x = d.shape, d.rng.normal(size=6 * d.shape[1])
    slopes = np.repeat(d.rng.normal(d.effect, 1, d.shape) + d.gaps, 6, axis=1)
    y = slopes * x + d.rng.normal(size=(fits, 6 * length))
    return mf.fama_macbeth(x, y.T, np.arange(6 * length) // 6)


def instrumented(d):
    """The first regressor is the instrument of one that shares the noise."""
    noise = d.noise()
    x = 3 * d.X[..., 0] + 0.5 * noise + 0.87 * d.noise()
    return d.fit(mf.iv, d.effect * x / 3 + noise, X=d.X[..., :0], endog=x, instruments=d.X)


def absorbing(estimator, draw, *arguments):
    """Two units share the rows. A column of the effects puts the slope second."""

    def fit(d):
        unit = np.arange(d.shape[1]) // 2 % 2
        X = np.dstack([np.broadcast_to(unit, d.shape), d.X])
        return d.fit(estimator, draw(d, unit + d.signal), *arguments, X=X, absorb=unit)

    return Null(fit, effect=0.2, designs=ONE_REGRESSOR)


def few_clusters(d):
    """Each row of the design is a cluster of three, which share half of their noise."""
    shared = (d.signal + d.noise() + d.gaps).repeat(3, axis=1)
    cov = mf.Cluster(np.arange(shared.shape[1]) // 3, kind="CR2")
    return mf.ols(d.X.repeat(3, axis=1), shared + d.rng.normal(size=shared.shape), cov=cov)


def inverse_gaussian(rng, mean, weight):
    return rng.wald(mean, 5 * weight)


def tweedie(rng, mean, weight):
    """Of power 1.5 and scale 1."""
    return rng.gamma(rng.poisson(2 * weight * np.sqrt(mean)), np.sqrt(mean) / (2 * weight))


def overdispersed(rng, mean, weight):
    return rng.poisson(rng.gamma(mean * weight / 2, 2)) / weight


def shares(rng, odds, weight):
    return rng.beta(10 * odds / (1 + odds), 10 / (1 + odds))


class Tested(NamedTuple):
    """Another test's p-values for the first slope, in the shape of a fit's."""

    coef: np.ndarray
    pvalue: np.ndarray


def as_tested(fit, pvalue):
    return Tested(
        fit.coef.reshape(len(pvalue), -1, fit.coef.shape[-1])[:, 0], np.c_[pvalue, pvalue]
    )


def moderated(robust):
    """Variances differ as a prior of 4 degrees of freedom has them."""

    def fit(d):
        noise = d.noise() * np.sqrt(4 / d.rng.chisquare(4, (d.shape[0], 1)))
        return d.fit(mf.ols, d.signal + noise).moderate(robust=robust)

    return Null(fit, least_fits=10_000)


def moderated_counts(d):
    mean = np.exp(d.rng.uniform(2, 7, (d.shape[0], 1)) + d.signal)
    dispersion = 0.1 * d.rng.lognormal(0, 0.5, (d.shape[0], 1))
    counts = d.rng.poisson(d.rng.gamma(1 / dispersion, mean * dispersion))
    return d.fit(mf.glm, counts, "negative_binomial").moderate()


def permuted(d):
    y = d.signal + d.noise() + d.gaps
    fit = mf.ols(d.X, y, weights=d.weights)
    return as_tested(fit, fit.permutation_test(d.X, y, "x1", 199, weights=d.weights).pvalue)


def bootstrapped(kind):
    def fit(d):
        y = d.signal + d.noise() + d.gaps
        return mf.ols(d.X, y, weights=d.weights).bootstrap(d.X, y, kind, 99, weights=d.weights)

    return Null(fit, least_power=0.5)


def multivariate(criterion):
    """Two responses, and both of two regressors."""

    def fit(d):
        X = np.dstack([d.X, d.rng.normal(size=d.shape)])
        Y = np.dstack([d.signal + d.noise() + d.gaps, d.noise()])
        fit = mf.ols(X, Y, weights=d.weights)
        return as_tested(
            fit, getattr(fit.manova(X, Y, "x1, x2", weights=d.weights), criterion).pvalue
        )

    return Null(fit, designs=ONE_REGRESSOR, least_power=0.4)


def yes_or_no(d):
    y = d.rng.random(d.shape) < 1 / (1 + np.exp(0.5 - d.signal))
    return d.fit(mf.glm, y, "binomial", firth=True)


def decaying(d):
    return d.fit(mf.ols, d.signal + d.noise(), window=mf.Decay(d.shape[1] / 2))[:, -1]


def neighbours(d):
    window = mf.Nearest(d.rng.random(d.shape[1]), min(d.shape[1], 30))
    return d.fit(mf.ols, d.signal + d.noise(), window=window)[:, 0]


NULLS = {
    "ols": normal(mf.ols),
    "ols, Decay": Null(decaying),
    "ols, Nearest": Null(neighbours, designs=ONE_REGRESSOR),
    "polynomial": Null(
        lambda d: d.fit(mf.polynomial, d.signal + d.noise(), 2, X=d.X[..., 0]),
        designs=("normal", "skewed", "weights", "gaps"),
    ),
    "fama_macbeth": Null(periods, designs=("normal", "gaps")),
    "gls, ρ known": autoregressive(0.6, estimated=False),
    "gls, ρ = 0 estimated": autoregressive(0.0),
    "gls, ρ = 0.6 estimated": autoregressive(0.6),
    "glm, Gaussian": normal(mf.glm),
    "glm, Gaussian, log link": family(
        "gaussian", 5, lambda rng, m, w: rng.normal(m, w**-0.5), "log", 0.1
    ),
    "glm, gamma of shape 5": family("gamma", 1, gamma(5), effect=0.2),
    "glm, gamma of shape 5, log link": family("gamma", 1, gamma(5), "log", 0.2),
    "glm, gamma of shape 1, log link": family("gamma", 1, gamma(1), "log"),
    "glm, gamma of shape 0.5, log link": family("gamma", 1, gamma(0.5), "log", 0.6),
    "glm, logit of 10 trials": binomial("logit"),
    "glm, probit of 10 trials": binomial("probit"),
    "glm, Poisson": family("poisson", 5, poisson, effect=0.2),
    "glm, negative binomial, mean 5, dispersion 0.01": negative_binomial(5, 0.01),
    "glm, negative binomial, mean 10, dispersion 1": negative_binomial(10, 1),
    "glm, negative binomial, mean 100, dispersion 0.1": negative_binomial(100, 0.1),
    "glm, negative binomial, mean 500, dispersion 0.5": negative_binomial(500, 0.5),
    "glm, quasi-Poisson of scale 3": family("quasipoisson", 10, overdispersed, effect=0.2),
    "glm, quasi-binomial": family("quasibinomial", 0.6, shares)._replace(designs=UNWEIGHTED),
    "glm, inverse Gaussian": family("inverse_gaussian", 1, inverse_gaussian, effect=0.1),
    "glm, inverse Gaussian, log link": family("inverse_gaussian", 1, inverse_gaussian, "log", 0.2),
    "glm, Tweedie of power 1.5": family("tweedie", 4, tweedie, power=1.5),
    "ols, absorbed": absorbing(mf.ols, lambda d, mean: 2.5 * mean + d.noise()),
    "glm, Poisson, absorbed": absorbing(
        mf.glm, lambda d, mean: poisson(d.rng, 3 * np.exp(mean), d.precision), "poisson"
    ),
    "ols, CR2": Null(few_clusters, designs=UNWEIGHTED),
    "iv": Null(instrumented),
    "glm, Firth": Null(yes_or_no, effect=1.0, designs=UNWEIGHTED),
    "moderate": moderated(False),
    "moderate, robust": moderated(True),
    "moderate, negative binomial": Null(moderated_counts, effect=0.1, designs=UNWEIGHTED),
    "permutation_test": Null(permuted),
    **{f"bootstrap, {kind}": bootstrapped(kind) for kind in ("pairs", "residual", "wild")},
    **{
        f"manova, {name.title()}": multivariate(name)
        for name in ("pillai", "wilks", "hotelling", "roy")
    },
    "theil_sen": Null(
        lambda d: mf.theil_sen(d.X[..., 0], d.signal + d.noise() + d.gaps),
        designs=("normal", "skewed", "two groups", "gaps"),
    ),
    "tls": Null(errors_in_variables),
    "curve_fit": Null(curve, effect=0.1, designs=ONE_REGRESSOR),
    "robust, Huber": normal(mf.robust),
    "robust, Huber, t₃ noise": heavy(mf.robust),
    "robust, Tukey": normal(mf.robust, loss="tukey"),
    "robust, Tukey, t₃ noise": heavy(mf.robust, loss="tukey"),
    "quantile 0.5": normal(mf.quantile),
    "quantile 0.5, t₃ noise": heavy(mf.quantile),
    "quantile 0.5, sampling weights": sampling_weights(0.5),
    "quantile 0.25": normal(mf.quantile, q=0.25),
    "quantile 0.9": normal(mf.quantile, q=0.9),
    "quantile 0.9, sampling weights": sampling_weights(0.9)._replace(least_power=0.35),
    "quantile 0.95": normal(mf.quantile, q=0.95),
    "quantile 0.01": normal(mf.quantile, q=0.01)._replace(least_power=0.35),
    **grouped_nulls.NULLS,
    **likelihood_nulls.NULLS,
    **shape_nulls.NULLS,
}


class Rates(NamedTuple):
    """Shares of the fits that have a p-value, and the share that have one."""

    at_5_percent: float
    at_1_permille: float
    tested: float


def _simulate(name, fits, rows, design, effect=0.0):
    seed = zlib.crc32(f"{name} {rows} {design} {effect}".encode())
    least = NULLS[name].least_rows and NULLS[name].least_rows + 3 * (design == "three regressors")
    draw = Draw(seed, max(fits, NULLS[name].least_fits), max(rows, least), design, effect)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mf.FitWarning)
        return draw, NULLS[name].fit(draw)


def rates(name, fits, rows, design):
    pvalue = _simulate(name, fits, rows, design)[1].pvalue[:, NULLS[name].term]
    tested = pvalue[~np.isnan(pvalue)]
    share = len(tested) / len(pvalue) if rows >= NULLS[name].tested_from else 1
    count = max(len(tested), 100)
    return Rates(np.sum(tested <= 0.05) / count, np.sum(tested <= 0.001) / count, share)


def power(name, fits):
    """Ours, and the oracle's."""
    null, design, rows = NULLS[name], NULLS[name].designs[0], max(NULLS[name].tested_from, 30)
    both = [_simulate(name, fits, rows, design, effect) for effect in (0.0, null.effect)]
    noise, signal = (np.abs(fit.coef[:, null.term]) * d.X[..., 0].std(axis=1) for d, fit in both)
    return np.mean(both[1][1].pvalue[:, null.term] < 0.05), np.mean(
        signal > np.nanquantile(noise, 0.95)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--fits", type=int, default=10_000)
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args()
    print("| null data | p < 0.05 | at most | p < 0.001, at most | tested | power | oracle |")
    print("| --- " * 7 + "|")
    for name, null in NULLS.items():
        if not any(re.search(pattern, name) for pattern in options.patterns):
            continue
        found = np.array([[rates(name, options.fits, n, d) for n in SIZES] for d in null.designs])
        worst, (ours, oracle) = found.max(axis=(0, 1)), power(name, options.fits)
        missed = worst[0] > null.limit or worst[1] > LIMITS[0.001]
        print(
            f"| {name} | {found[..., 0].mean():.1%} | {worst[0]:.1%} | {worst[1]:.2%} | "
            f"{found[..., 2].min():.0%} | {ours:.0%} | {oracle:.0%} |{' missed' * bool(missed)}",
            flush=True,
        )
        for design, line in zip(null.designs, found, strict=True) if options.verbose else ():
            print(f"{design:>18}", *(f"{a:6.1%} {b:.2%} {c:4.0%}" for a, b, c in line), sep="  ")


if __name__ == "__main__":
    main()
