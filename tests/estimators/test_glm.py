"""Generalised linear models, against statsmodels."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import (
    I6,
    Y6,
    Z6,
    close,
    fit_in,
    problem,
    quiet,
    read_csv,
    same_bits,
    single,
    some_weights,
    usable,
    with_ones,
)

import manyfit as mf
from manyfit import Status

LINKS = {
    "logit": "Logit",
    "probit": "Probit",
    "cloglog": "CLogLog",
    "log": "Log",
    "identity": "Identity",
    "inverse": "InversePower",
    "sqrt": "Sqrt",
}
MODELS = [
    *(("binomial", link) for link in ("logit", "probit", "cloglog")),
    ("poisson", "log"),
    ("poisson", "sqrt"),
    ("negative_binomial", "log"),
    ("gamma", "inverse"),
    ("gamma", "log"),
    ("gaussian", "identity"),
    ("gaussian", "log"),
]
pytestmark = pytest.mark.filterwarnings("ignore:The .* link function does not respect")


def family_of(family, link, dispersion=0.5):
    link = getattr(sm.families.links, LINKS[link])()
    if family == "negative_binomial":
        return sm.families.NegativeBinomial(link, alpha=dispersion)
    return getattr(sm.families, family.title())(link)


def draw(family, *shape, seed=0, gaps=0.0):
    rng, X = np.random.default_rng(seed), problem(seed, *shape, gaps=gaps)[0] / 3
    mean = np.exp(1.5 + np.nan_to_num(X).sum(axis=-1) / 2)
    return X, 1.0 * {
        "binomial": lambda: rng.random(mean.shape) < mean / (mean + 4),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(rng.gamma(2, mean / 2)),
        "gamma": lambda: rng.gamma(5, mean / 5),
        "gaussian": lambda: rng.normal(mean),
    }[family]()


def glm_reference(X, y, family, weights=None, offset=None, **options):
    keep = usable(X, y, weights)
    given = {
        name: values[keep]
        for name, values in {"var_weights": weights, "offset": offset}.items()
        if values is not None
    }
    free_scale = isinstance(family, sm.families.Gaussian | sm.families.Gamma)
    return sm.GLM(y[keep], with_ones(X[keep]), family, **given).fit(
        tol=1e-13, maxiter=300, use_t=free_scale, **options
    )


def matches(fit, expected):
    for ours, theirs in {
        "coef": "params",
        "stderr": "bse",
        "pvalue": "pvalues",
        "deviance": "deviance",
        "null_deviance": "null_deviance",
        "loglik": "llf",
        "aic": "aic",
        "bic": "bic_llf",
    }.items():
        np.testing.assert_allclose(
            getattr(fit, ours),
            getattr(expected, theirs),
            1e-6 if ours != "pvalue" else 1e-4,
            err_msg=ours,
        )


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_families(layout, family, link, awkward):
    X, y = draw(family, 90, 2, gaps=0.1 * awkward)
    weights, offset = (
        (some_weights(0, 90) if family != "binomial" else None, np.cos(np.arange(90)) / 50)
        if awkward
        else (None, None)
    )
    options = {"dispersion": 0.5} if family == "negative_binomial" else {}
    fit = fit_in(layout, mf.glm)(
        X, y, family=family, link=link, weights=weights, offset=offset, tests="textbook", **options
    )
    expected = glm_reference(X, y, family_of(family, link), weights, offset)
    assert fit.status == Status.OK and 1 <= fit.iterations < 15
    matches(fit, expected)
    keep = usable(X, y, weights)
    for kind in "response", "pearson", "deviance":
        theirs = y[keep] - expected.mu if kind == "response" else getattr(expected, f"resid_{kind}")
        close(
            fit.residuals(X, y, kind=kind, weights=weights, offset=offset)[keep], theirs, 1e-6, 1e-7
        )
    bands = fit.predict_interval(X, offset=offset)
    theirs = expected.get_prediction(
        with_ones(X[keep]), offset=None if offset is None else offset[keep]
    ).summary_frame()
    close(np.column_stack([bands.mean, bands.stderr])[keep], theirs.to_numpy()[:, :2], 1e-6)
    close(
        np.column_stack([bands.lower, bands.upper])[keep], np.sort(theirs.to_numpy()[:, 2:]), 1e-6
    )


@pytest.mark.parametrize(("family", "link"), [("binomial", "probit"), ("poisson", "log")])
def test_a_tall_fit_with_an_offset(family, link):
    (X, y), offset = draw(family, 6001, 2, gaps=0.05), np.cos(np.arange(6001))
    matches(
        mf.glm(X, y, family, link, offset=offset, tests="textbook"),
        glm_reference(X, y, family_of(family, link), offset=offset),
    )


def test_proportions_with_trials_and_booleans():
    rng, X = np.random.default_rng(0), problem(0, 40, 2)[0]
    trials = rng.integers(1, 20, 40)
    hits = rng.binomial(trials, 0.4)
    expected = sm.GLM(
        np.column_stack([hits, trials - hits]), with_ones(X), sm.families.Binomial()
    ).fit(tol=1e-13)
    matches(mf.glm(X, hits / trials, "binomial", weights=trials, tests="textbook"), expected)
    same_bits(
        mf.glm(X, hits > 3, "binomial"), mf.glm(X, (hits > 3) * 1.0, "binomial"), ("coef", "stderr")
    )


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("poisson", "log"), ("gamma", "log")],
)
def test_robust_errors(family, link):
    (X, y), ids, offset = draw(family, 120, 2), np.arange(120) % 15, np.cos(np.arange(120)) / 9
    for cov, options in (
        ("HC0", {"cov_type": "HC0"}),
        (mf.Cluster(ids), {"cov_type": "cluster", "cov_kwds": {"groups": ids}}),
    ):
        fit = mf.glm(X, y, family, link, offset=offset, cov=cov, tests="textbook")
        expected = glm_reference(X, y, family_of(family, link), offset=offset, **options)
        clustered = 2 * scipy.stats.t.sf(abs(expected.tvalues), 14)
        pvalues = expected.pvalues if cov == "HC0" else clustered
        close([*fit.stderr, *fit.pvalue], [*expected.bse, *pvalues], 1e-5)
    close(
        mf.glm(X, y, family, link, cov="HC1").stderr,
        mf.glm(X, y, family, link, cov="HC0").stderr * np.sqrt(120 / 117),
    )
    close(mf.glm(X, y, cov="HC3").stderr, mf.ols(X, y, cov="HC3").stderr)


def test_estimated_dispersion():
    X, y = draw("negative_binomial", 12, 150, 2)
    y[0] = np.round(np.exp(1.5 + X[0].sum(axis=1) / 2))
    fits = mf.glm(X, y, "negative_binomial")
    assert fits.dispersion[0] == 0
    close(fits.coef[0], mf.glm(X[0], y[0], "poisson").coef, 1e-7)
    for k in 1, 11:
        joint = sm.NegativeBinomial(y[k], with_ones(X[k])).fit(
            [*fits.coef[k] * 1.05, 0.5], "newton", tol=1e-12, disp=False
        )
        close(
            [*fits.coef[k], fits.dispersion[k], fits.loglik[k], fits.aic[k]],
            [*joint.params, joint.llf, joint.aic],
            1e-6,
        )
        close(
            fits.stderr[k] * np.sqrt(147 / 150),
            glm_reference(X[k], y[k], family_of("negative_binomial", "log", joint.params[-1])).bse,
            1e-6,
        )


def test_warpbreaks_and_the_likelihood_ratio(convert):
    table, formulas = read_csv("warpbreaks"), ("breaks ~ wool", "breaks ~ wool + tension")
    small, big = (
        mf.glm(formula, convert(table), family="poisson", tests="textbook") for formula in formulas
    )
    theirs = [
        smf.glm(formula, table, family=sm.families.Poisson()).fit(tol=1e-13) for formula in formulas
    ]
    matches(big, theirs[1])
    ratio, test = 2 * (theirs[1].llf - theirs[0].llf), mf.compare(small, big)
    close(
        [test.stat, test.pvalue, big.pseudo_r2],
        [ratio, scipy.stats.chi2.sf(ratio, 2), 1 - theirs[1].deviance / theirs[1].null_deviance],
    )
    close(big.test("tension").pvalue, theirs[1].wald_test(np.eye(4)[2:], scalar=True).pvalue, 1e-5)
    with pytest.raises(AttributeError, match=r"mf\.glm does not define r2"):
        _ = big.r2
    assert "P>|z|" in big.summary() and "deviance" in big.summary()


@pytest.mark.parametrize(
    ("x", "y", "family", "status"),
    [
        (I6, I6 > 2, "binomial", Status.SEPARATED),
        ([0, 1, 2, 2, 3, 4], I6 > 2, "binomial", Status.SEPARATED),
        (I6, I6 * 0 + 1, "binomial", Status.SEPARATED),
        (I6, I6 * 0, "poisson", Status.SEPARATED),
        (Z6, Y6 * Z6, "poisson", Status.SEPARATED),
        (Z6, Y6 * Z6, "negative_binomial", Status.SEPARATED),
        (I6, Y6 - 2, "poisson", Status.INVALID_DATA),
        (I6, Y6, "binomial", Status.INVALID_DATA),
        (I6, Y6 - 1, "gamma", Status.INVALID_DATA),
    ],
)
def test_trouble(layout, x, y, family, status):
    for link in ("logit", "probit", "cloglog") if family == "binomial" else (None,):
        fit = fit_in(layout, mf.glm)(x, y * 1.0, family=family, link=link)
        assert fit.status == status and np.isnan(fit.stderr).all()
        assert np.isfinite(fit.pvalue).tolist() == [status == Status.SEPARATED] * 2


@quiet
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separation_is_found_exactly_when_it_exists(link):
    rng = np.random.default_rng(0)
    X = np.dstack([rng.normal(size=(300, 14)), rng.random((300, 14)) < 0.3])
    X[:, :2, 1] = 0, 1
    y = X[..., 0] + rng.logistic(size=(300, 14)) > 0
    fits = mf.glm(X, y, "binomial", link)
    for k, fit in enumerate(fits):
        signed = with_ones(X[k]) * (2 * y[k, :, None] - 1)
        separable = (
            scipy.optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(14), bounds=(-1, 1)).fun
            < -1e-7
        )
        assert fit.status == (Status.SEPARATED if separable else Status.OK), k
        if k < 20:
            same_bits(fit, mf.glm(X[k], y[k], "binomial", link), ("coef", "stderr", "iterations"))


def test_the_iteration_limit():
    with pytest.warns(mf.FitWarning, match="NOT_CONVERGED"):
        assert np.isnan(mf.glm(*draw("poisson", 50, 2), "poisson", max_iter=2).pvalue).all()


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_offsets_units_and_aliasing_change_nothing(family):
    X, y = draw(family, 80, 2)
    X, glm = np.round(64 * X), fit_in(single, mf.glm)
    base = glm(X, y, family=family)
    moved = glm(X * [1, 2.0**-300] + [1.7e9, 0], y, family=family)
    doubled = glm(np.column_stack([X, X @ [1, 2]]), y, family=family)
    close([*moved.tstat[1:], moved.deviance], [*base.tstat[1:], base.deviance])
    close([*doubled.stderr, doubled.status], [*base.stderr, np.nan, Status.ALIASED])
    close(doubled.predict(np.column_stack([X, X @ [1, 2]])), base.predict(X))
    shifted = glm(X, y, family=family, offset=300 + 5 * X[:, 0])
    close(shifted.coef + np.array([300, 5, 0]), base.coef, 1e-6)


def test_a_far_outlier_and_huge_counts():
    X, y = draw("binomial", 60, 1)
    base = mf.glm(X, y, "binomial")
    far = mf.glm(np.append(X, 1e7 * base.coef[1]), np.append(y, 1), "binomial")
    close([*far.coef, *far.stderr], [*base.coef, *base.stderr], 1e-6)
    counts = np.where(Z6 == 1, 1e10 + Y6, Y6)
    fit = mf.glm(Z6, counts, "poisson")
    close([fit.coef[0], fit.stderr[0]], [np.log(4), 12**-0.5], 1e-6)


def test_bad_calls():
    for options, message in [
        ({"family": "logit"}, "binomial"),
        ({"family": "poisson", "link": "logit"}, "takes log"),
        ({"dispersion": 1}, "negative binomial"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.glm(I6, Y6, **options)
    with pytest.raises(ValueError, match="pass offset="):
        mf.glm(I6, Y6, "poisson", offset=Z6).predict(I6)


@pytest.mark.filterwarnings("ignore::manyfit.FitWarning")
def test_a_gaussian_mean_that_runs_off_to_zero_has_no_inference():
    x, y = [-0.1, 0.2, 0.7, -0.8, 1.4, 0.7, 0.8, 1.2], [-1.1, 0, 2.7, -0.7, 2.8, -0.9, 0.7, 0]
    assert mf.glm(x, y, "gaussian", "log").status == Status.SEPARATED


def test_a_heavily_overdispersed_fit_converges():
    x, y = [0.7, -1.4, 0.7, -1, -0.4, 0.2, 0.8, 0.3], [0, 0, 6, 0, 31, 6174, 179, 0]
    fit = mf.glm(x, y, "negative_binomial")
    close([*fit.coef, fit.dispersion], [5.7075, 5.9792, 11.116], 1e-4)


def test_fits_with_different_offsets_are_not_compared():
    with pytest.raises(ValueError, match="offsets"):
        mf.compare(mf.glm(I6, Y6, "poisson", offset=Z6), mf.glm(np.c_[I6, I6**2], Y6, "poisson"))


@pytest.mark.parametrize(
    ("family", "link", "power", "theirs"),
    [
        ("quasipoisson", None, None, sm.families.Poisson()),
        ("quasibinomial", None, None, sm.families.Binomial()),
        ("inverse_gaussian", None, None, sm.families.InverseGaussian()),
        ("inverse_gaussian", "log", None, sm.families.InverseGaussian(sm.families.links.Log())),
        *(("tweedie", None, p, sm.families.Tweedie(var_power=p)) for p in (1, 1.4, 2, 2.5)),
    ],
)
@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_the_families_with_a_free_scale(family, link, power, theirs, cov):
    rng = np.random.default_rng(0)
    X, weights = rng.uniform(size=(120, 2)), rng.uniform(1, 3, 120)
    y = rng.gamma(6, np.exp(X @ [0.5, -0.3]) / 30) * (rng.random(120) > 0.2 * (power == 1.4))
    fit = mf.glm(X, y, family, link, power=power, weights=weights, cov=cov)
    model = sm.GLM(y, sm.add_constant(X), theirs, var_weights=weights)
    result = model.fit(scale="X2", tol=1e-13, cov_type=cov.replace("classical", "nonrobust"))
    close(fit.coef, result.params, 1e-6)
    close(fit.stderr, result.bse, 1e-6)
    close([fit.deviance, fit.null_deviance], [result.deviance, result.null_deviance], 1e-6)
    close(fit.dispersion, result.scale, 1e-6)
    assert hasattr(fit, "aic") == (family == "inverse_gaussian")
    assert family != "inverse_gaussian" or np.isclose(fit.loglik, result.llf)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "quasipoisson", "binomial"])
def test_prediction_intervals_cover_new_counts(family):
    rng = np.random.default_rng(0)
    x, trials = np.linspace(0, 1, 26), np.full(26, 40)
    shape = {"negative_binomial": 8, "quasipoisson": np.exp(2.5 + x) / 2}.get(family, 1e9)
    mean = np.exp(2.5 + x) * rng.gamma(shape, 1 / shape, (3000, 26))
    y, weights = rng.poisson(mean, (3000, 26)), None
    if family == "binomial":
        y, weights = rng.binomial(40, 1 / (1 + np.exp(-x)), (3000, 26)) / 40, trials[:25]
    fit = mf.glm(x[:25], y[:, :25].T, family, weights=weights)
    new = fit.predict_interval(
        x[25:], "prediction", 0.9, weights=weights if weights is None else [40]
    )
    assert 0.88 < np.mean((new.lower <= y[:, 25]) & (y[:, 25] <= new.upper)) < 0.96
    assert (new.lower < fit.predict_interval(x[25:], level=0.9).lower).mean() > 0.99


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        ("quasipoisson", lambda rng: rng.poisson(20, 3000) / 1000),
        ("quasipoisson", lambda rng: rng.binomial(110, 0.9, 3000)),
        ("quasibinomial", lambda rng: rng.beta(20, 380, 3000)),
        ("quasibinomial", lambda rng: rng.beta(5000, 5000, 3000)),
    ],
)
def test_a_scale_under_one_narrows_the_interval_for_a_new_row(family, draw):
    x, y = np.linspace(0, 1, 3000), draw(np.random.default_rng(0))
    found = mf.glm(x, y, family).predict_interval(x[:1], "prediction", 0.9)
    assert 0.88 < np.mean((y >= found.lower) & (y <= found.upper)) < 0.97


def test_families_are_compared_by_aic():
    x, y = np.arange(8), [0, 9, 1, 14, 2, 0, 25, 3]
    with pytest.raises(ValueError, match="Choose between them by aic"):
        mf.compare(mf.glm(x, y, "poisson"), mf.glm(x, y, "negative_binomial"))
