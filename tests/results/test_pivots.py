"""An effect is tested through a pivot, which must have its null value just when the effect is zero.

In a large sample every such test is the delta method's. The samples here have faint effects beside
strong terms, so a pivot that tests anything else is far off.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import close, quiet
from test_conformance import BATCHED, estimate, own_arguments

import manyfit as mf

pytestmark = quiet


def survey(rows=6000):
    """Both habitats have a mean count of 5, which only the fen's season and sites move."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": rng.uniform(-1, 1, rows), "z": rng.normal(size=rows)})
    frame["wood"], frame["site"] = np.arange(rows) % 2, np.arange(rows) // 2 % 40
    frame["hab"] = np.array(["fen", "wood"])[frame.wood]
    season = np.exp(2 * np.sin(np.pi * frame.t))
    frame["n"] = rng.poisson(5 * np.where(frame.wood, 1, season / season.mean()))
    frame["crossed"] = rng.poisson(np.exp(1 + frame.z * frame.t / 2))
    # The habitat's effect is 0.5 on average, and next to none at site 0.
    lift = np.linspace(0, 1, 40)[frame.site] * frame.wood
    frame["y"] = frame.site % 3 + lift + rng.normal(size=rows) / 4
    frame["tally"] = rng.poisson(np.exp(3 + frame.site % 3 / 3 + lift))
    frame["seen"] = rng.random(rows) < special.expit(1 + frame.z + 2 * frame.t * frame.wood)
    frame["size"] = (1 + frame.z + rng.normal(size=rows)).where(frame.seen)
    frame["dose"] = frame.z + rng.normal(size=rows)
    frame["gain"] = frame.dose * frame.wood + frame.t + rng.normal(size=rows)
    return frame


FRAME = survey()
FIRST_SITE = FRAME[FRAME.site == 0]


def assert_agrees_with_the_delta_method(found):
    wald = np.abs(found.estimate / found.stderr)
    roots = stats.t.isf(found.pvalue / 2, found.df)
    is_plain = wald > 6
    assert (roots[is_plain] > 4).all()
    close(roots[~is_plain], wald[~is_plain], 0.1, 0.1)
    width = np.ptp(found.conf_int(), axis=-1) / (2 * stats.t.isf(0.025, found.df))
    close(width, found.stderr, 0.15)


@pytest.mark.parametrize(
    ("model", "variable"),
    [
        ("n ~ s(t, period=2, by=hab)", "hab"),
        ("n ~ s(t, by=hab)", "hab"),
        ("n ~ s(t, by=wood)", "wood"),
    ],
)
def test_equal_means_of_different_curves_do_not_differ(model, variable):
    fit = mf.gam(model, FRAME, "poisson")
    assert fit.pvalue[1] < 1e-99
    for found in fit.marginal_effects(FRAME, variable), fit.means(FRAME, variable).pairs():
        assert found.pvalue > 0.01
        assert_agrees_with_the_delta_method(found)


def test_curves_by_a_column_of_an_array():
    X = FRAME[["t", "wood"]].to_numpy()
    fit = mf.gam(X, FRAME.n, "poisson", smooth={0: {"by": 1}})
    assert_agrees_with_the_delta_method(fit.marginal_effects(X))
    assert_agrees_with_the_delta_method(fit.means(X, "x1", at={"x1": [-1, -0.5, 0]}).pairs())


def test_a_curve_is_evidence_of_an_effect_where_its_factor_is_none():
    mean = np.exp(1 + np.where(FRAME.wood, 0, np.sin(np.pi * FRAME.t)))
    frame = FRAME.assign(n=np.random.default_rng(0).poisson(mean))
    fit = mf.gam("n ~ s(t, period=2, by=hab)", frame, "poisson")
    assert fit.pvalue[1] > 1e-3
    assert fit.marginal_effects(frame, "hab").pvalue < 1e-20


@pytest.mark.parametrize("effects", ["(1 + hab | site)", "(1 + wood | site)", "(1 | site:hab)"])
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("tally", "poisson")])
def test_an_effect_with_a_random_part_is_not_tested_as_its_fixed_part(effects, response, family):
    name = "wood" if "wood" in effects else "hab"
    fit = mf.mixed(f"{response} ~ {name} + {effects}", FRAME[:1600], family=family)
    assert_agrees_with_the_delta_method(fit.marginal_effects(FIRST_SITE))
    assert_agrees_with_the_delta_method(fit.means(FIRST_SITE, name, effects=True).pairs())
    close(fit.means(FIRST_SITE, name).pairs().pvalue, fit.pvalue[1:])


@pytest.mark.parametrize("model", ["crossed ~ z + z:t", "crossed ~ z + z:t | site"])
def test_a_slope_that_cancels_over_the_rows_is_not_tested_as_its_term(model):
    fit = mf.glm(model, FRAME, "poisson")
    found = fit.marginal_effects(FRAME, "t")
    assert fit.pvalue[-1] < 1e-99
    assert_agrees_with_the_delta_method(found)


def test_a_slope_of_one_sign_keeps_its_terms_test_beside_one_that_cancels():
    parts = [FRAME[:200].assign(z=FRAME.z + shift) for shift in (0, 9)]
    frame = pd.concat(parts, keys=[0, 1], names=["part"]).reset_index()
    fits = mf.glm("n ~ z + z:t", frame, "poisson", by="part")
    found = fits.marginal_effects(frame, "t")
    close(found.pvalue[1], fits.pvalue[1, 2:])
    for k, part in enumerate(parts):
        alone = fits[k].marginal_effects(part.assign(part=k), "t")
        close([found.pvalue[k], *found.conf_int()[k].T], [alone.pvalue, *alone.conf_int().T], 1e-7)


@pytest.mark.parametrize(
    ("estimator", "model", "options", "keywords"),
    [
        (mf.glm, "n ~ hab * fourier(t, 2, 1)", {"family": "poisson"}, {}),
        (mf.glm, "n ~ hab * fourier(t, 2, 1) | site", {"family": "poisson"}, {}),
        (mf.gee, "n ~ hab * fourier(t, 2, 1)", {"family": "poisson", "groups": "site"}, {}),
        (mf.iv, "gain ~ hab + t | dose + dose:wood ~ z + z:wood", {}, {}),
        (
            mf.heckman,
            "size ~ hab + z",
            {"selection": "seen ~ z + hab * t"},
            {"kind": "probability"},
        ),
        (mf.heckman, "size ~ hab + z", {"selection": "seen ~ z + hab * t"}, {"kind": "selected"}),
    ],
)
def test_interactions_in_other_models(estimator, model, options, keywords):
    fit = estimator(model, FRAME, **options)
    assert_agrees_with_the_delta_method(fit.marginal_effects(FRAME, **keywords))


@pytest.mark.parametrize("spec", BATCHED, ids=lambda spec: spec.name)
def test_every_estimators_effects_have_the_delta_methods_test_in_a_large_sample(spec):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 1500))
    y = 1.0 * rng.poisson(np.exp(2.5 + 0.015 * x))
    if spec.name == "tls":  # its line is only well defined along the direction of most spread
        y /= 9
    if not spec.statistics >= {"predict", "test"} or spec.name in ("breaks", "choice"):
        pytest.skip("it has no tests of effects")
    fits, own = estimate(spec, x, y), own_arguments(spec, x, y)
    fixed = {name: own[name] for name in own.keys() & {"offset", "groups"} if spec.name != "gee"}
    if spec.has_random_effects:
        fixed["effects"] = True
    extra = [own[name] for name in spec.with_role("regressors")]
    X = x if spec.vector else np.stack([x, *extra], axis=-1)
    effects = fits.marginal_effects(X, **fixed)
    name = effects.terms[0].rpartition(":")[2]
    for found in effects, fits.means(X, name, at={name: [-1, 1]}, **fixed).pairs():
        if np.isnan(found.stderr).all():
            assert np.isnan(found.pvalue).all()
        else:
            assert_agrees_with_the_delta_method(found)


def test_absorbed_effects_alone_have_a_mean():
    fit = mf.glm("n ~ 1 | site + hab", FRAME, "poisson")
    found = fit.means(FRAME, within="hab")
    means, totals = (FRAME.groupby("hab").n.agg(how) for how in ("mean", "sum"))
    close([found.estimate, found.stderr], [means, means / np.sqrt(totals)], 1e-6)
    assert np.isfinite(found.conf_int()).all()


def test_a_name_within_an_absorbed_slopes_name_keeps_its_error():
    fit = mf.ols("gain ~ d | site[dose]", FRAME.assign(d=FRAME.wood))
    close(fit.marginal_effects(FRAME.assign(d=FRAME.wood)).stderr, fit.stderr)
