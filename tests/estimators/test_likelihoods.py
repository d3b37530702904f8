"""Levels, censoring and correlations: against R, statsmodels and likelihoods written in SciPy."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import ROOT, close, is_maximum, quiet, read_csv, with_ones

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/likelihoods.json").read_text())
SATISFIED = {"freq_weights": "Freq", "levels": ["Low", "Medium", "High"]}
CHEATED = "affairs ~ age + yearsmarried + religiousness + occupation + rating"


def matches(fit, name, rtol=1e-6):
    for key in "coef", "stderr", "loglik":
        close(getattr(fit, key), R[name][key], rtol, 1e-8)


def latent(seed, rows):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2)) * [1, 1e3] + [0, 5e3]
    return X, X[:, 0] - 3e-4 * (X[:, 1] - 5e3) + rng.normal(size=rows)


def test_housing_gives_what_r_gives():
    frame = read_csv("housing")
    fit = mf.multinomial("Sat ~ Infl + Type + Cont", frame, **SATISFIED)
    matches(fit, "multinomial", 1e-5)
    close(fit.predict(frame)[3], R["multinomial"]["fitted"], 1e-6)
    assert fit.levels == ("Low", "Medium", "High") and fit.nobs == 1681
    for link in "probit", "logit":
        matches(fit := mf.ordered("Sat ~ Infl + Type + Cont", frame, link, **SATISFIED), link)
    close(fit.predict(frame)[3], R["polr"], 1e-5)
    assert fit.terms[-2:] == ("Low|Medium", "Medium|High")


def test_tobit_gives_what_r_gives():
    frame = read_csv("affairs").assign(cluster=lambda own: np.arange(1, len(own) + 1) % 40)
    matches(fit := mf.censored(CHEATED, frame, lower=0), "tobit")
    assert fit.censored == 451
    close(mf.censored(CHEATED, frame, lower=0, cov="HC0").stderr, R["sandwich"], 1e-6)
    close(
        mf.censored(CHEATED, frame, lower=0, cov=mf.Cluster("cluster")).stderr, R["clustered"], 1e-6
    )
    for dist, name in ("normal", "gaussian"), ("logistic",) * 2, ("extreme",) * 2:
        matches(mf.censored(CHEATED, frame, lower=0, upper=4, dist=dist), name)
    worked = "hours ~ education + experience + age + youngkids"
    matches(mf.censored(worked, read_csv("psid1976"), lower=0), "hours")


def test_correlations_give_what_polycor_gives():
    frame = read_csv("affairs")
    for function, x in (mf.polychoric, "religiousness"), (mf.polyserial, "age"):
        fit, expected = function(frame[x], frame.rating), R[function.__name__]
        close(fit.coef, expected["coef"], 1e-3)
        close(fit.stderr, expected["stderr"], 0.011)  # polycor takes x's mean and spread as known
        close(fit.thresholds, expected["cuts"], 0, 1e-3)
    pairs = mf.polychoric(frame[["education", "religiousness", "rating"]])
    close(pairs.matrix()[2, 1], R["polychoric"]["coef"], 1e-3)


@pytest.mark.parametrize("rows", [150, 9000])
@pytest.mark.parametrize("cov", ["classical", "HC0", "cluster"])
def test_multinomial_gives_what_statsmodels_gives(rows, cov):
    (X, y), ids = latent(0, rows), np.arange(rows) % 25
    y = np.digitize(y, [-1, 0, 1])
    options = {"cov_type": cov.replace("classical", "nonrobust"), "disp": 0}
    expected = sm.MNLogit(y, with_ones(X)).fit(
        **options, cov_kwds={"groups": ids} if cov == "cluster" else None
    )
    fit = mf.multinomial(
        X, np.array(list("abcd"))[y], cov=mf.Cluster(ids) if cov == "cluster" else cov
    )
    close([fit.coef, fit.stderr], [expected.params.T.ravel(), expected.bse.T.ravel()], 1e-6)
    close([fit.loglik, fit.aic], [expected.llf, expected.aic])
    close(fit.predict(X), expected.predict(), 1e-7)
    if cov == "classical":
        small = sm.MNLogit(y, with_ones(X[:, 0])).fit(disp=0)
        ratio = 2 * (expected.llf - small.llf)
        close(
            mf.compare(mf.multinomial(X[:, :1], np.array(list("abcd"))[y]), fit).pvalue,
            stats.chi2.sf(ratio, 3),
            1e-6,
        )
        b, V = fit.coef[2::3], fit.cov[2::3, 2::3]
        close(fit.test("x2").pvalue, stats.chi2.sf(b @ np.linalg.solve(V, b), 3), 1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ordered_gives_what_statsmodels_gives(link):
    X, y = latent(1, 300)
    X, y = (X - [0, 5e3]) / [1, 1e3], np.digitize(y, [-1, 0, 1])
    model, fit = OrderedModel(y, X, distr=link), mf.ordered(X, y, link)
    expected = model.fit(method="newton", disp=0)
    close(fit.coef[2:], model.transform_threshold_params(expected.params)[1:-1], 1e-5)
    close([fit.coef[:2], fit.stderr[:2]], [expected.params[:2], expected.bse[:2]], 1e-5)
    close(fit.predict(X), expected.predict(X), 1e-4)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    ("dist", "law"),
    [("normal", stats.norm), ("logistic", stats.logistic), ("extreme", stats.gumbel_l)],
)
def test_limits_for_each_row(dist, law, truncated):
    X, y = latent(2, 400)
    low, high = np.resize([-1, -np.inf, -2], 400), np.resize([np.inf, 1.5], 400)
    keep = ((y > low) & (y < high)) | (not truncated)
    X, y, low, high = X[keep], y[keep], low[keep], high[keep]

    def loglik(b):
        own = law(with_ones(X) @ b[:3], np.exp(b[3]))
        if truncated:
            return own.logpdf(y) - np.log(own.cdf(high) - own.cdf(low))
        return np.select([y <= low, y >= high], [own.logcdf(low), own.logsf(high)], own.logpdf(y))

    is_maximum(mf.censored(X, y, lower=low, upper=high, dist=dist, truncated=truncated), loglik)


def test_a_row_in_the_far_tail_keeps_the_likelihood_finite():
    x = np.random.default_rng(0).normal(size=4000)
    y = 2 * x + 9 + np.random.default_rng(1).normal(size=4000) / 100
    y[0] = 0
    fit = mf.censored(x, y, lower=0)
    assert (0 - fit.predict(x)[0]) / fit.sigma < -40

    def loglik(b):
        z = (y - b[0] - b[1] * x) / np.exp(b[2])
        return np.where(y > 0, stats.norm.logpdf(z) - b[2], special.log_ndtr(z))

    is_maximum(fit, loglik)


def test_a_level_that_one_fit_lacks():
    x, y = latent(3, 200)
    x, y = x[:, :1], np.digitize(y, [-1, 0, 1])
    Y = np.c_[y, np.where(y == 1, np.nan, y), np.where(y == 3, np.nan, y)]
    fits = mf.multinomial(x, Y)
    assert fits.status.tolist() == [0, mf.Status.SEPARATED, mf.Status.SEPARATED]
    assert np.isnan(fits.coef[1, :2]).all() and np.isnan(fits.pvalue[2, 4:]).all()
    alone = mf.multinomial(x, Y[:, 1])
    close([fits.coef[1, 2:], fits.stderr[1, 2:]], [alone.coef, alone.stderr], 1e-6)
    close(fits[1].predict(x)[:, 1], 0, 0, 1e-7)
    fits = mf.ordered(x, Y)
    assert fits.status.tolist() == [0, mf.Status.BOUNDARY, mf.Status.SEPARATED]
    for k, terms in (1, [0, 1, 3]), (2, [0, 1, 2]):
        alone = mf.ordered(x, Y[:, k])
        close([fits.coef[k, terms], fits.stderr[k, terms]], [alone.coef, alone.stderr], 1e-6)
    assert np.isnan(fits.coef[2, 3])


def test_fits_with_no_finite_optimum_have_no_errors():
    x, steps = np.arange(12.0), np.arange(12) // 4
    for estimator, regressor, y, options in (
        (mf.multinomial, x, steps, {}), (mf.ordered, x, steps, {}),
        (mf.ordered, x, steps, {"link": "probit"}), (mf.multinomial, x, 0 * x, {}),
        (mf.ordered, x, 0 * x, {}), (mf.censored, x, 0 * x, {"lower": 0}),
        (mf.censored, x, x - 5, {"lower": 0}), (mf.censored, x, x, {"lower": 10.5}),
        (mf.polyserial, x, 0 * x, {}), (mf.polychoric, steps, 0 * x, {}),
        (mf.polyserial, 0 * x, steps, {}),
    ):  # fmt: skip
        fit = estimator(regressor, y, tests="textbook", **options)
        assert fit.status and np.isnan(fit.pvalue).all(), fit.summary()
        fit = estimator(regressor, y, **options)
        assert fit.status and np.isnan(fit.stderr).all(), fit.summary()
        if np.ptp(y) == 0:  # which is no evidence of a slope
            assert not (fit.pvalue[np.char.endswith(fit.terms, "x1")] < 0.99).any(), fit.summary()
    for sign in 1, -1:
        for fit in mf.polychoric(steps, sign * steps), mf.polyserial(x, sign * steps):
            assert fit.coef == sign and fit.status == mf.Status.BOUNDARY and np.isnan(fit.stderr)


def test_separation_spoils_only_the_terms_concerned():
    X, y = latent(4, 200)
    y, dummy = np.maximum(y, 0), np.arange(200) < 20
    y[dummy] = 0
    fit, rest = mf.censored(np.c_[X, dummy], y, lower=0), mf.censored(X[20:], y[20:], lower=0)
    assert fit.status == mf.Status.SEPARATED and np.isnan(fit.coef[3])
    close([fit.coef[[0, 1, 2, 4]], fit.stderr[[0, 1, 2, 4]]], [rest.coef, rest.stderr], 1e-6)


@pytest.mark.parametrize("function", [mf.multinomial, mf.ordered, mf.censored])
def test_an_aliased_column_changes_nothing(function):
    X, y = latent(5, 100)
    y = np.digitize(y, [-1, 0.5])
    fit, expected = function(np.c_[X, X @ [2, 1]], y), function(X, y)
    kept = ["x3" not in term for term in fit.terms]
    assert fit.status == mf.Status.ALIASED and np.isnan(fit.coef[np.logical_not(kept)]).all()
    close([fit.coef[kept], fit.stderr[kept]], [expected.coef, expected.stderr], 1e-7)
    close(fit.aic, expected.aic)


def test_polychoric_and_polyserial_are_at_their_maxima():
    a, b = np.random.default_rng(6).multivariate_normal([0, 0], [[1, -0.8], [-0.8, 1]], 300).T
    i, j = np.digitize(a, [-0.5, 0.7]), np.digitize(b, [-1, 0, 1])
    fit, table = mf.polychoric(i, j), pd.crosstab(i, j).to_numpy()

    def cells(rho):
        rows, columns = (np.r_[-9, own[np.isfinite(own)], 9] for own in fit.thresholds)
        corners = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
        below = stats.multivariate_normal([0, 0], [[1, rho], [rho, 1]]).cdf(corners)
        return np.diff(np.diff(below, axis=0), axis=1)

    close(fit.probabilities(), cells(fit.coef[0]), 1e-6, 1e-9)
    logliks = [np.sum(table * np.log(cells(fit.coef[0] + step))) for step in (-1e-3, 0, 1e-3)]
    assert np.argmax(logliks) == 1
    close(fit.loglik, logliks[1], 1e-7)
    close(mf.polychoric(i, j, cov="HC0").coef, fit.coef, 1e-7)
    fit = mf.polyserial(a, j)
    shares = fit.predict(a)[np.arange(300), j]
    close(fit.loglik, np.sum(np.log(shares) + stats.norm(a.mean(), a.std()).logpdf(a)), 1e-6)
    assert fit.conf_int()[0, 0] < -0.8 < fit.conf_int()[0, 1]


def test_levels_as_users_hold_them():
    import polars as pl

    X, y = latent(7, 90)
    codes, names = np.digitize(y, [-1, 0.5]), ["low", "mid", "high"]
    text = [*np.array(names)[codes[:-1]].tolist(), None]
    expected = mf.ordered(X[:-1, 0], codes[:-1]).coef
    declared = pd.Categorical(text, names, ordered=True)
    for y in declared, pd.Series(declared), pl.Series(text, dtype=pl.Enum(names)):
        close(mf.ordered(X[:, 0], y).coef, expected)
    close(mf.ordered(X[:, 0], text, levels=names).coef, expected)
    close(mf.ordered("y ~ x", pd.DataFrame({"x": X[:, 0], "y": declared})).coef, expected)
    with pytest.raises(ValueError, match="text with no order"):
        mf.ordered(X[:, 0], text)
    with pytest.raises(ValueError, match="None of y's values, such as 'high', is among levels"):
        mf.multinomial(X[:, 0], text, levels=["Low", "High"])
    with pytest.raises(ValueError, match="more than 200 levels"):
        mf.multinomial(*latent(0, 999))


def test_limits_and_levels_in_single_precision():
    X, y = latent(8, 200)
    fit = mf.censored(X, np.maximum(y, 0.1).astype("f4"), lower=0.1)
    close(fit.coef, mf.censored(X, y, lower=0.1).coef, 1e-5)
    with pytest.raises(ValueError, match="differ"):
        mf.compare(mf.censored(X[:, :1], y, lower=-1), mf.censored(X, y, lower=0))
    tenths = (np.digitize(y, [0, 1]) / 10).astype("f4")
    assert mf.ordered(X, tenths, levels=[0, 0.1, 0.2]).terms[2:] == ("0|0.1", "0.1|0.2")


def test_an_unused_row_adds_no_level_and_a_constant_has_no_correlation():
    X, y = latent(9, 90)
    y, X[0] = np.r_[-1, np.digitize(y[1:], [0, 1])], np.nan
    close(mf.multinomial(X, y).coef, mf.multinomial(X[1:], y[1:]).coef)
    assert np.isnan([mf.polychoric(y, 0 * y).coef, mf.polyserial(X[:, 0], 0 * y).coef]).all()


def test_all_pairs_take_columns_by_name_and_name_a_bad_one():
    import polars as pl

    rng = np.random.default_rng(0)
    frame = pl.DataFrame(dict(zip("abw", rng.integers(1, 4, (3, 50)), strict=True)))
    named = mf.polychoric(frame, weights="w")
    assert named.coef.tolist() == mf.polychoric(frame["a", "b"], weights=frame["w"]).coef.tolist()
    with pytest.warns(mf.FitWarning, match="not among levels="):
        mf.polychoric(frame["a", "b"], levels=[1, 2])
    with pytest.raises(ValueError, match="a is text with no order"):
        mf.polychoric(frame.cast(pl.String))
    with pytest.raises(TypeError, match="Fit each in its own call"):
        mf.ordered("a + b ~ w", {"a": list("xyx"), "b": list("yyx"), "w": [1, 2, 3]})
