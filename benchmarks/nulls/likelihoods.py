"""Null data for the likelihoods. Their weights are counts, so no design has random ones."""

import numpy as np
from scipy import special, stats

import manyfit as mf

from .draws import ONE_REGRESSOR, SIZES, UNWEIGHTED, Null, as_tested

_SIMPLE = tuple(design for design in UNWEIGHTED if design in ONE_REGRESSOR)


def _levels(fit, term=1, designs=UNWEIGHTED, **options):
    """Few rows often lack a level, or have no residual, and then have no test."""
    return Null(fit, designs=designs, term=term, tested_from=20, **options)


def _in_three(latent):
    return np.digitize(latent, [-0.6, 0.6])


def multinomial(d):
    utilities = d.rng.gumbel(size=(*d.shape, 3)) + d.signal[..., None] * [0, 1, 0]
    return d.fit(mf.multinomial, utilities.argmax(axis=2))


def ordered(link, law):
    def fit(d):
        return d.fit(mf.ordered, _in_three(d.signal + getattr(d.rng, law)(size=d.shape)), link)

    return _levels(fit, 0, effect=0.8, share=0.3)


def censored(dist, law, share):
    def fit(d):
        y = d.signal + law.rvs(size=d.shape, random_state=d.rng)
        return d.fit(mf.censored, y, dist=dist, lower=law.ppf(share))

    return _levels(fit, share=0.3)


def few_failures(dist, law, term):
    """A life test that stops when a tenth have failed. The effect is on the tested term alone."""

    def fit(d):
        y = (d.signal if term else d.effect) + law.rvs(size=d.shape, random_state=d.rng)
        return d.fit(mf.censored, y, dist=dist, upper=law.ppf(0.1))

    effect = 0.8 if term else -0.8
    sizes = (50, 30, 200)
    return Null(
        fit,
        effect=effect,
        designs=("normal",),
        least_power=0,
        term=term,
        tested_from=100,
        sizes=sizes,
        share=0.1,
    )


def truncated(d):
    y = stats.truncnorm.rvs(-1.5 - d.signal, np.inf, d.signal, size=d.shape, random_state=d.rng)
    return d.fit(mf.censored, y, lower=-1.5, truncated=True)


def heckman(method):
    def fit(d):
        z, u = d.rng.normal(size=(2, *d.shape))
        y = np.where(0.7 + z + u > 0, d.signal + 0.5 * u + d.noise(), np.nan)
        return d.fit(mf.heckman, y, selection=(z + d.gaps)[..., None], method=method)

    tested_from, share = (200, 0.05) if method == "ml" else (50, 1.0)
    return Null(fit, effect=0.25, designs=UNWEIGHTED, tested_from=tested_from, share=share)


def _normal_line(y, x, level, slope, log_scale):
    return stats.norm.logpdf(y, level + slope * x, np.exp(log_scale))


def _count_line(y, x, level, slope):
    return stats.poisson.logpmf(y, np.exp(level + slope * x))


def normal_mle(d):
    return d.fit(
        lambda X, y, **_: mf.mle(_normal_line, X[..., 0], y, [0, 0, 0], tests=d.tests),
        d.signal + d.noise(),
    )


def count_mle(d):
    y = d.rng.poisson(3 * np.exp(d.signal))
    return d.fit(lambda X, y, **_: mf.mle(_count_line, X[..., 0], y, [1, 0], tests=d.tests), y)


def _student_line(y, x, level, slope, scale):
    return stats.t.logpdf(y, 4, level + slope * x, scale)


def _gamma_line(y, x, level, slope, log_shape):
    return stats.gamma.logpdf(y, np.exp(log_shape), scale=np.exp(level + slope * x - log_shape))


def _overdispersed_line(y, x, level, slope, log_size):
    """The negative binomial."""
    size = np.exp(log_size)
    mean = np.exp(level + slope * x)
    ways = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
    return ways - size * np.log1p(mean / size) + y * np.log(mean / (mean + size))


def by_mle(logpdf, start, draw, **options):
    def fit(d):
        return mf.mle(logpdf, d.X[..., 0], draw(d) + d.gaps, start, tests=d.tests)

    return Null(fit, designs=_SIMPLE, **options)


def rare_level(d):
    """One row in a hundred, on average, has the second level."""
    utilities = d.rng.gumbel(size=(*d.shape, 3)) + (d.signal[..., None] - 3.9) * [0, 1, 0]
    return d.fit(mf.multinomial, utilities.argmax(axis=2), levels=[0, 1, 2])


def log_scale(d):
    """The effect is on the scale alone."""
    return d.fit(mf.censored, d.noise() * np.exp(d.effect), lower=-0.5)


def _normals(d):
    return d.signal + d.noise()


def _ranks(d):
    return _in_three(d.signal + d.rng.logistic(size=d.shape))


def joint(estimator, response, compare, **options):
    """All the slopes, by `compare` or by `test`."""

    def fit(d):
        y = response(d)
        big = d.fit(estimator, y, **options)
        if compare:
            test = mf.compare(d.fit(estimator, y, X=d.X[..., :0], **options), big)
        else:
            test = big.test(np.eye(len(big.terms))[np.char.find(big.terms, "x") >= 0])
        return as_tested(big, test.pvalue)

    return _levels(fit, designs=("three regressors",), least_power=0.3, sizes=SIZES[4:], share=0.1)


def choice(law, **options):
    """Each row of the draw is a case, in which the first of two options has the regressors."""

    def fit(d):
        X = np.stack([d.X, 0 * d.X], axis=2).reshape(len(d.X), -1, d.X.shape[2])
        first = d.signal + getattr(d.rng, law)(size=d.shape) > 0
        y = (np.stack([first, ~first], axis=2) + d.gaps[..., None]).reshape(len(X), -1)
        case, alternative = np.divmod(np.arange(y.shape[1]), 2)
        return mf.choice(X, y, case=case, alternative=alternative, tests=d.tests, **options)

    return _levels(fit, 0, effect=0.8, share=0.2)


def probits(d):
    latent = d.noise()[..., None] + d.rng.normal(size=(*d.shape, 2)) + d.signal[..., None]
    return mf.multivariate_probit(d.X, (latent > 0) + d.gaps[..., None], tests=d.tests)


def polyserial(d):
    return mf.polyserial(d.X[..., 0], _in_three(d.signal + d.noise()) + d.gaps, tests=d.tests)


def polychoric(d):
    return mf.polychoric(
        _in_three(d.X[..., 0]), _in_three(d.signal + d.noise()) + d.gaps, tests=d.tests
    )


NULLS = {
    "multinomial": _levels(multinomial, effect=1, share=0.1),
    "ordered logit": ordered("logit", "logistic"),
    "ordered probit": ordered("probit", "normal"),
    "censored, a fifth": censored("normal", stats.norm, 0.2),
    "censored, half": censored("normal", stats.norm, 0.5),
    "censored, logistic": censored("logistic", stats.logistic, 0.2),
    "censored, extreme": censored("extreme", stats.gumbel_l, 0.2),
    "censored, nine tenths": few_failures("extreme", stats.gumbel_l, 1),
    "censored, nine tenths, intercept": few_failures("extreme", stats.gumbel_l, 0),
    "censored, truncated": _levels(truncated, share=0.05),
    "heckman": heckman("ml"),
    "heckman, two steps": heckman("twostep"),
    "mle, normal": Null(normal_mle, designs=_SIMPLE),
    "mle, Poisson": Null(count_mle, effect=0.3, designs=_SIMPLE),
    "mle, Poisson, mean 0.2": by_mle(
        _count_line, [0, 0], lambda d: d.rng.poisson(0.2 * np.exp(d.signal)), effect=1
    ),
    "mle, t errors": by_mle(
        _student_line, [0, 0, 1], lambda d: d.signal + d.rng.standard_t(4, d.shape)
    ),
    "mle, gamma": by_mle(_gamma_line, [0, 0, 0], lambda d: d.rng.gamma(2, np.exp(d.signal) / 2)),
    "mle, negative binomial": by_mle(
        _overdispersed_line,
        [1, 0, 0],
        lambda d: d.rng.poisson(d.rng.gamma(2, 2.5 * np.exp(d.signal))),
        tested_from=20,
        share=0.1,
    ),
    "multinomial, 1 in 100": Null(
        rare_level,
        effect=1,
        designs=UNWEIGHTED,
        tested_from=1000,
        sizes=(1000, 200, 5000),
        share=0.1,
    ),
    "censored, log scale": _levels(log_scale, -1, share=0.2),
    "ordered, joint": joint(mf.ordered, _ranks, False),
    "ordered, compare": joint(mf.ordered, _ranks, True),
    "censored, joint": joint(mf.censored, _normals, False, lower=-0.5),
    "censored, compare": joint(mf.censored, _normals, True, lower=-0.5),
    "choice, logit": choice("logistic"),
    "choice, probit": choice("normal", link="probit"),
    "multivariate_probit": Null(probits, effect=1, designs=UNWEIGHTED, tested_from=50, share=0.05),
    "polyserial": _levels(polyserial, 0, _SIMPLE),
    "polychoric": _levels(polychoric, 0, ("normal", "gaps"), effect=0.7, share=0.05),
}
