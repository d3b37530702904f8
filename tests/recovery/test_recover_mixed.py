"""Mixed models recover what they model, from no effects to effects that dwarf the noise."""

import numpy as np
from recovery import covers, is_no_worse, recovers, recovery, settles
from scipy import special

import manyfit as mf

DEVIATIONS = 0, 1, 1e5, 1e7  # of the effects, over the noise's
LEVELS = {20: 5, 200: 20, 2000: 40}
SHARE_SOLVED_DENSELY = 8


def fewer(draw):
    """For the models that take one problem at a time."""
    return draw._replace(fits=draw.fits // 5)


def dummies(levels):
    return np.eye(levels.max() + 1)[levels]


def deviance(X, y, loaded, reml):
    """−2 × the log-likelihood at its best σ, for errors of covariance σ²(I + AAᵀ)."""
    (rows, terms), effects = X.shape, loaded.shape[1]
    stacked = np.block([[loaded, X, y[:, None]], [np.eye(effects), np.zeros((effects, terms + 1))]])
    logs = 2 * np.log(np.abs(np.diag(np.linalg.qr(stacked, "r"))))
    spare, integrated = rows - terms * reml, effects + terms * reml
    return logs[:integrated].sum() + spare * (1 + logs[-1] + np.log(2 * np.pi / spare))


def check_linear(fit, x, y, truth, true_variances, load, reml):
    """`load(k, variances)` is fit k's A, from its table of variances over σ²."""
    settled = settles(fit)
    covers(fit.conf_int()[settled], truth)
    variances = np.reshape(fit.variances["variance"], (len(y), -1))
    chosen = np.flatnonzero(settled)[::SHARE_SOLVED_DENSELY]
    ours, true = np.empty((2, len(chosen)))
    for at, k in enumerate(chosen):
        X = np.column_stack([np.ones_like(x[k]), x[k]])
        ours[at] = deviance(X, y[k], load(k, variances[k, :-1] / variances[k, -1]), reml)
        true[at] = deviance(X, y[k], load(k, np.array(true_variances, float)), reml)
    np.testing.assert_allclose(-2 * fit.loglik[chosen], ours, rtol=1e-5)
    is_no_worse(ours, true, True)


@recovery(mf.mixed, deviation=DEVIATIONS)
def test_an_intercept(draw, deviation, reml=True):
    g = np.arange(draw.rows) % LEVELS[draw.rows]
    x = 20_000 + 30 * draw.normal()  # as dates are
    y = 5 + x / 10 + deviation * draw.normal()[:, g] + draw.normal()
    fit = mf.mixed(x[..., None], y, groups=g, reml=reml)
    check_linear(fit, x, y, [5, 0.1], [deviation**2], lambda k, v: dummies(g) * np.sqrt(v), reml)


@recovery(mf.mixed, deviation=DEVIATIONS, correlation=[0, 0.999])
def test_correlated_slopes(draw, deviation, correlation, reml=True):
    draw = fewer(draw)
    g, x = np.arange(draw.rows) % LEVELS[draw.rows], np.exp(draw.normal() / 2)
    level = draw.normal()[:, g]
    slope = correlation * level + np.sqrt(1 - correlation**2) * draw.normal()[:, g]
    y = 1 + 2 * x + deviation * (level + slope * x) + draw.normal()

    def load(k, v):
        values, axes = np.linalg.eigh([[v[0], v[2]], [v[2], v[1]]])
        columns = np.column_stack([np.ones(draw.rows), x[k]]) @ (axes * np.sqrt(values.clip(0)))
        return np.hstack([dummies(g) * column[:, None] for column in columns.T])

    fit = mf.mixed(x[..., None], y, groups=g, slopes=True, reml=reml)
    check_linear(fit, x, y, [1, 2], deviation**2 * np.array([1, 1, correlation]), load, reml)


@recovery(
    mf.mixed,
    deviations=[(0, 0), (1, 1), (1e5, 1), (1, 1e5), (1e5, 1e5), (1e7, 0)],
    nested=[False, True],
)
def test_two_factors(draw, deviations, nested, reml=True):
    draw = fewer(draw)
    a = np.arange(draw.rows) * 2 * LEVELS[draw.rows] // draw.rows
    b = a // 2 if nested else np.arange(draw.rows) % 7
    x = draw.normal()
    y = 1 + 2 * x + draw.normal()
    y += deviations[0] * draw.normal()[:, a] + deviations[1] * draw.normal()[:, b]

    def load(k, v):
        return np.hstack([dummies(a) * np.sqrt(v[0]), dummies(b) * np.sqrt(v[1])])

    fit = mf.mixed(x[..., None], y, groups=[a, b], reml=reml)
    check_linear(fit, x, y, [1, 2], np.square(deviations), load, reml)


@recovery(mf.mixed, rows=[20, 200], deviation=DEVIATIONS)
def test_maximum_likelihood(draw, deviation):
    test_an_intercept(draw, deviation, reml=False)
    test_correlated_slopes(draw, deviation, 0, reml=False)
    for nested in False, True:
        test_two_factors(draw, (deviation, min(deviation, 1)), nested, reml=False)


def responses(draw, family, eta):
    if family == "poisson":
        return draw.rng.poisson(np.exp(eta))
    return draw.rng.random(eta.shape) < special.expit(eta)


def draw_counts(draw, family, slope, deviation, size):
    g, x = np.arange(draw.rows) // size, draw.normal()
    eta = -0.5 + slope * x + deviation * draw.normal()[:, g]
    return g, x, responses(draw, family, eta)


@recovery(
    mf.mixed,
    rows=[200, 2000],
    family=["binomial", "poisson"],
    slope=[0.2, 2],
    deviation=[0, 1, 3],
    size=[2, 10],
)
def test_counts(draw, family, slope, deviation, size):
    g, x, y = draw_counts(fewer(draw), family, slope, deviation, size)
    recovers(mf.mixed(x[..., None], y, groups=g, family=family), [-0.5, slope])


@recovery(
    mf.mixed,
    rows=[200, 2000],
    family=["binomial", "poisson"],
    slope=[0.2, 2],
    deviation=[0, 1, 2],
    size=[4, 10],
    second=["slope", "crossed", "nested"],
)
def test_counts_with_several_effects(draw, family, slope, deviation, size, second):
    draw = fewer(draw)
    g, x = np.arange(draw.rows) // size, draw.normal()
    h = {"slope": g, "crossed": np.arange(draw.rows) % 21, "nested": g // 3}[second]
    other = draw.normal()[:, h] * (x if second == "slope" else 1)
    y = responses(draw, family, -0.5 + slope * x + deviation * (draw.normal()[:, g] + other / 2))
    effects = {"groups": g, "slopes": True} if second == "slope" else {"groups": [g, h]}
    recovers(mf.mixed(x[..., None], y, family=family, **effects), [-0.5, slope])


@recovery(mf.mixed, rows=[2000])
def test_pairs_with_a_random_slope(draw):
    test_counts_with_several_effects(draw._replace(fits=60), "binomial", 2, 2, 2, "slope")


@recovery(mf.mixed, rows=[600], family=["binomial", "poisson"], second=["crossed", "nested"])
def test_rare_events_in_pairs(draw, family, second):
    draw = fewer(draw)
    row, x = np.arange(draw.rows), draw.normal()
    g, h = row // 2, row % 21 if second == "crossed" else row // 6
    y = responses(draw, family, -3 + 2 * x + 2 * draw.normal()[:, g] + draw.normal()[:, h])
    fit = mf.mixed(x[..., None], y, groups=[g, h], family=family)
    recovers(fit, [-3, 2])
    deviations = np.reshape(fit.variances["sd"], (-1, 2))
    np.testing.assert_allclose(np.median(deviations, axis=0), [2, 1], atol=0.4)


@recovery(mf.mixed, rows=[600])
def test_four_effects_in_threes(draw):
    draw = fewer(fewer(draw))
    g, X = np.arange(draw.rows) // 3, draw.normal(3)
    eta = -2 + 2 * draw.normal()[:, g] + np.vecdot(X, [2, 0, 0] + draw.normal(3)[:, g] / 2)
    columns = {"y": responses(draw, "binomial", eta), "g": np.tile(g, draw.fits)}
    columns |= {name: X[..., k] for k, name in enumerate("abc")}
    columns["fit"] = np.arange(eta.size) // draw.rows
    frame = {name: values.ravel() for name, values in columns.items()}
    fit = mf.mixed("y ~ a + (a + b + c || g)", frame, by="fit", family="binomial")
    recovers(fit, [-2, 2])


def decay(t, height, rate):
    return height * np.exp(-rate * t)


@recovery(
    mf.mixed_curve,
    rows=[40, 200, 2000],
    spreads=[(0, 0), (0.2, 0), (0, 0.2), (0.2, 0.2)],
    noise=[1e-5, 0.05, 1],
)
def test_curves(draw, spreads, noise):
    draw = fewer(draw)
    g, t = np.divmod(np.arange(draw.rows), 5)
    height = 10 * (1 + spreads[0] * draw.normal()[:, g])
    rate = 0.5 * (1 + spreads[1] * draw.normal()[:, g])
    y = decay(t, height, rate) + noise * draw.normal()
    recovers(mf.mixed_curve(decay, t[None], y, groups=g), [10, 0.5])


@recovery(mf.mixed, rows=[200, 2000], case=[(0.2, 0, 0), (0.2, 1, 0.5), (2, 2, 0.05), (2, 0.5, 3)])
def test_overdispersed_counts(draw, case):
    slope, deviation, dispersion = case
    draw = fewer(draw)
    g, x = np.arange(draw.rows) // 10, draw.normal()
    means = np.exp(1 + slope * x + deviation * draw.normal()[:, g])
    if dispersion:
        means *= draw.rng.gamma(1 / dispersion, dispersion, means.shape)
    fit = mf.mixed(x[..., None], draw.rng.poisson(means), groups=g, family="negative_binomial")
    recovers(fit, [1, slope])
    np.testing.assert_allclose(np.nanmedian(fit.dispersion), dispersion, 0.25, 0.02)


@recovery(
    mf.mixed,
    rows=[60, 200, 2000],
    residual=["unstructured", "ar1", "heterogeneous_ar1"],
    correlation=[-0.5, 0.6, 0.9999],
)
def test_visits_with_dropout(draw, residual, correlation):
    subject, visit = np.divmod(np.arange(draw.rows), 4)
    sd = (1 if residual == "ar1" else 2) ** np.arange(4)
    cov = np.outer(sd, sd) * correlation ** np.abs(np.subtract.outer(range(4), range(4)))
    errors = draw.normal().reshape(draw.fits, -1, 4) @ np.linalg.cholesky(cov).T
    errors[errors[..., 1] > sd[1], 2:] = np.nan  # those who do worst leave
    X = np.column_stack([subject % 2, visit])
    y = 1 + X @ [2, 0.5] + errors.reshape(draw.fits, -1)
    fit = mf.mixed(X, y.T, groups=subject, on=visit, residual=residual)
    recovers(fit, [1, 2, 0.5])
    np.testing.assert_allclose(np.nanmedian(fit.error_cov, axis=0), cov, 0.35, 0.1)
