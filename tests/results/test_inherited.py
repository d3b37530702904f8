"""Each method that an estimator inherits, against brute force on its coefficients and `cov`."""

import functools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import close, quiet
from test_conformance import BATCHED, estimate, predict, rows
from test_margins import FRAME

import manyfit as mf

pytestmark = quiet


def having(*names):
    specs = [spec for spec in BATCHED if {*names} <= spec.statistics]
    return pytest.mark.parametrize("spec", specs, ids=lambda spec: spec.name)


def with_errors(fit):
    return np.flatnonzero(np.isfinite(fit.stderr))


@having("test")
@pytest.mark.parametrize("effect", [0.02, 0.4])
def test_a_terms_pvalue_its_test_and_its_interval_agree(spec, effect):
    fits = estimate(spec, *rows(0, 6, effect=effect))
    for k in np.flatnonzero(np.isfinite(fits.pvalue).all(axis=0)):
        found = fits.test(np.eye(len(fits.terms))[k])
        close([found.estimate, found.stderr], [fits.coef[:, k], fits.stderr[:, k]], 1e-8)
        close(found.pvalue, fits.pvalue[:, k], 1e-6)
        close(fits[2].test({fits.terms[k]: 1}).pvalue, found.pvalue[2])
        if 1e-6 < (level := fits.pvalue[0, k]) < 0.99:
            wider, narrower = (fits[0].conf_int(1 - level * own)[k] for own in (0.9999, 1.0001))
            assert wider[0] <= 0 <= wider[1] and not narrower[0] < 0 < narrower[1]


@having("test")
def test_textbook_contrasts_follow_from_cov(spec):
    fit = estimate(spec, *rows(1), tests="textbook")
    terms = with_errors(fit)
    R = np.zeros((min(2, len(terms)), len(fit.terms)))
    R[:, terms] = np.random.default_rng(0).normal(size=(len(R), len(terms)))
    own, cov = R[:, terms], fit.cov[np.ix_(terms, terms)]
    found, values = fit.test(R), own @ fit.coef[terms]
    close(np.diag(cov), fit.stderr[terms] ** 2, 1e-8)
    close([found.estimate, found.stderr], [values, np.sqrt(np.diag(own @ cov @ own.T))], 1e-7)
    if len(R) > 1 and "hotelling" not in fit._statistics.tables.outputs:
        close(found.stat, values @ np.linalg.solve(own @ cov @ own.T, values) / 2, 1e-6)
        law = stats.f(2, min(found.df_resid, 1e12))
        close(found.pvalue, law.sf(found.stat), 1e-4, 1e-100)


@having("stderr")
def test_a_function_of_the_terms_follows_from_cov(spec):
    fit = estimate(spec, *rows(1))
    terms = with_errors(fit)[[0, -1]]
    (a, b), cov = fit.coef[terms], fit.cov[np.ix_(terms, terms)]
    found, gradient = fit.derive(lambda a, b: a * b, terms.tolist()), np.array([b, a])
    close([found.estimate, found.stderr], [a * b, np.sqrt(gradient @ cov @ gradient)], 1e-7)


@having("residuals")
def test_residuals_are_what_predictions_leave(spec):
    x, y = rows(2)
    fit = estimate(spec, x, y)
    fit_with_y = SimpleNamespace(residuals=functools.partial(fit.residuals, y=y))
    close(predict(spec, fit_with_y, x, y, "residuals"), y - predict(spec, fit, x, y), 1e-9, 1e-9)


@having("anova")
def test_the_anova_of_one_regressor_is_its_test(spec):
    fits = estimate(spec, *rows(3, 4, effect=0.05))
    for kind in 1, 2, 3:
        found = fits.anova(kind)
        own = [term.split(":")[-1] == found.terms[-1] for term in fits.terms]
        hypothesis = np.eye(len(own))[own] if any(own) else found.terms[-1]  # as for a smooth
        close(found.pvalue[:, -1], fits.test(hypothesis).pvalue, 1e-6)


FORMULA_FITS = [
    pytest.param(mf.ols, "y", {}, id="ols"),
    pytest.param(mf.ols, "y", {"cov": "HC3"}, id="HC3"),
    pytest.param(mf.ols, "y", {"absorb": "g"}, id="absorbed"),
    pytest.param(mf.glm, "count", {"family": "poisson"}, id="glm"),
    pytest.param(mf.robust, "y", {}, id="robust"),
    pytest.param(mf.mixed, "score", {"groups": "g"}, id="mixed"),
]
SITES = FRAME.assign(site=FRAME.g % 3, visit=np.resize(list("pqrs"), len(FRAME)))
SITES = SITES[(SITES.site != 1) | (SITES.arm != "c")]
SITES = SITES[(SITES.site != 2) | (SITES.arm != "a")]  # which is the reference


@pytest.mark.parametrize(
    ("estimator", "response", "options"),
    [
        *FORMULA_FITS,
        pytest.param(mf.gee, "score", {"groups": "g"}, id="gee"),
        pytest.param(mf.censored, "y", {"lower": -9}, id="censored"),
        pytest.param(mf.ordered, "grade", {}, id="ordered"),
        pytest.param(mf.multinomial, "grade", {}, id="multinomial"),
    ],
)
def test_a_factors_test_uses_the_levels_that_each_fit_has(estimator, response, options):
    model = f"{response} ~ x + arm"
    found = estimator(model, SITES, by="site", **options).test("arm")
    for site, own in SITES.groupby("site"):
        alone = estimator(model, own, **options).test("arm")
        close([found.df[site], found.pvalue[site]], [alone.df, alone.pvalue], 1e-5)


@pytest.mark.parametrize(("estimator", "response", "options"), FORMULA_FITS)
@pytest.mark.parametrize("model", ["{} * {}", "{} * {} * x", "{} / {} + x"])
def test_type_three_does_not_depend_on_the_coding(estimator, response, options, model):
    options = options | {"tests": "textbook"}  # calibrated tests agree only closely

    def fit(frame, *factors, **more):
        return estimator(f"{response} ~ {model.format(*factors)}", frame, **options, **more)

    found = fit(SITES, "arm", "C(visit, Treatment('r'))", by="site").anova(3)
    for site, own in SITES.groupby("site"):
        centred = fit(own, "C(arm, contr.sum)", "C(visit, contr.sum)")
        terms = centred.anova(1).terms
        close(found.pvalue[site], [centred.test(term).pvalue for term in terms], 1e-4)


def test_type_three_gives_lmertests_value():
    rng = np.random.default_rng(0)
    trial = pd.DataFrame({"id": np.repeat(np.arange(40), 3), "visit": ["v0", "v1", "v2"] * 40})
    trial["arm"] = np.where(trial.id < 20, "ctl", "drug")
    gain = 2 * ((trial.arm == "drug") & (trial.visit != "v0"))
    trial["y"] = rng.normal(size=40)[trial.id] + gain + rng.normal(size=120)
    means = trial.groupby(["arm", "id"]).y.mean()  # in a balanced design, the t test of these
    expected = stats.ttest_ind(means["ctl"], means["drug"]).pvalue
    table = mf.mixed("y ~ arm * visit + (1 | id)", trial).anova(3).tidy()
    close(table.pvalue[0], expected, 1e-5)
    close(table.df_terms, [38, 76, 76], 1e-5)


@pytest.mark.parametrize("model", ["x + arm", "x * arm"])
@pytest.mark.parametrize(
    ("estimator", "response", "options"),
    [
        (mf.glm, "count", {"family": "poisson"}),
        (mf.censored, "y", {"lower": -9}),
        (mf.ordered, "grade", {}),
        (mf.multinomial, "grade", {}),
        (mf.multivariate_probit, "yes + works", {}),
        (mf.heckman, "wage", {"selection": "works ~ z"}),
    ],
)
def test_a_group_that_lacks_a_level_says_nothing_of_it(estimator, response, options, model):
    fits = estimator(f"{response} ~ {model}", SITES, by="site", **options)
    effects = fits.marginal_effects(SITES, ["x", "arm"])
    for site, absent in (1, "c"), (2, "a"):
        own = SITES[SITES.site == site]
        alone = estimator(f"{response} ~ {model}", own, **options)
        close(fits.predict(own), alone.predict(own), 1e-5)
        assert np.isnan(fits.predict(own.assign(arm=absent))).all()
        expected = alone.marginal_effects(own, ["x", "arm"]).tidy().set_index("term")
        found = effects.tidy().query(f"site == {site}").set_index("term")
        close(
            found[["estimate", "stderr"]],
            expected.reindex(found.index)[["estimate", "stderr"]],
            1e-4,
        )
    rebased = ["arm[" in term or "|" in term for term in fits.terms]
    assert np.isnan(fits.coef[2, rebased]).all()
    assert not fits.estimable[2, rebased].any()


def test_a_responses_contrasts_are_refused():
    with pytest.raises(ValueError, match="takes no contrasts"):
        mf.multinomial("C(arm, Treatment('c')) ~ x", FRAME)
