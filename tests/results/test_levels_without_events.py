"""Comparisons with a level that has no events, whose term is infinite."""

import numpy as np
import pandas as pd
import pytest
from support import close, quiet

import manyfit as mf

pytestmark = quiet


def survey(absent):
    """That habitat has no counts. "bog" comes first, and so is the reference level."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": rng.uniform(0, 1, 180), "site": np.arange(180) % 12})
    frame["hab"] = np.array(["fen", absent, "wood"])[frame.site % 3]
    mean = np.exp(np.sin(2 * np.pi * frame.t) + rng.normal(0, 0.3, 12)[frame.site])
    frame["n"] = rng.poisson(mean) * (frame.hab != absent)
    return frame.assign(seen=frame.n > 0, hours=rng.uniform(0.001, 0.002, 180))


@pytest.mark.parametrize("absent", ["bog", "heath"])
@pytest.mark.parametrize(
    ("response", "family"), [("n ~ offset(log(hours)) +", "poisson"), ("seen ~", "binomial")]
)
def test_an_additive_model_compares_levels_as_a_glm_does(absent, response, family):
    frame = survey(absent)
    fit = mf.gam(f"{response} hab + s(t, period=1)", frame, family)
    plain = mf.glm(f"{response} hab + fourier(t, 1, 1)", frame, family)
    assert fit.status == mf.Status.SEPARATED
    found, expected = (own.means(frame, "hab").pairs() for own in (fit, plain))
    close(np.log(found.pvalue), np.log(expected.pvalue), 0.3)
    close([found.stderr, *found.conf_int().T], [expected.stderr, *expected.conf_int().T], 0.1, 0.02)

    contrast = {term: (-1) ** k for k, term in enumerate(fit.terms) if term.startswith("hab")}
    test, expected = fit.test(contrast), plain.test(contrast)
    close(test.pvalue, found.pvalue[2])
    close([test.estimate, *test.conf_int()], [expected.estimate, *expected.conf_int()], 0, 0.1)
    close(np.log(fit.test("hab").pvalue), np.log(plain.test("hab").pvalue), 0.3)
    assert fit.test(["hab", "s(t)"]).pvalue < 1e-9
    assert fit.predict(frame)[frame.hab == absent].max() < 1e-8


@pytest.mark.parametrize("absent", ["bog", "heath"])
@pytest.mark.parametrize(
    ("estimator", "model", "common"),
    [
        (mf.gam, "s(t, period=1, by=hab)", "s(t, period=1)"),
        (mf.gam, "s(t, by=hab)", "s(t)"),
        (mf.glm, "hab * t", "t"),
    ],
)
def test_a_level_whose_own_curve_is_unknown_has_no_pairs(absent, estimator, model, common):
    frame = survey(absent)
    fit = estimator(f"n ~ {model}", frame, "poisson")
    found = fit.means(frame, "hab").pairs()
    lacking = np.array([absent in term for term in found.terms])
    assert np.isnan(found.pvalue[lacking]).all() and np.isnan(found.conf_int()[lacking]).all()
    assert mf.compare(estimator(f"n ~ {common}", frame, "poisson"), fit).pvalue < 1e-6

    others = frame[frame.hab != absent]
    without = estimator(f"n ~ {model}", others, "poisson")
    pairs = [own.means(others, "hab").pairs().pvalue for own in (fit, without)]
    close(pairs[0][~lacking], pairs[1], 0.1)
    slopes = [own.marginal_effects(others, "t").pvalue for own in (fit, without)]
    close(*np.log(slopes), 0.3, 0.1)


def test_a_mixed_models_pair_is_near_the_test_of_its_own_term():
    frame = survey("heath")
    fit = mf.mixed("n ~ hab + (1 | site)", frame, family="poisson")
    rebased = mf.mixed("n ~ C(hab, Treatment('wood')) + (1 | site)", frame, family="poisson")
    found = fit.means(frame, "hab").pairs()
    close(found.pvalue[0], fit.pvalue[1])
    assert rebased.pvalue[2] < found.pvalue[2] < 1e-3
