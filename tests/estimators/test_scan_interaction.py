"""A scan with an interaction gives the last two terms of each pair's whole fit."""

import numpy as np
import pandas as pd
import pytest
from support import close, quiet, same_bits

import manyfit as mf
from manyfit._estimators.scan import pairs


def study(seed, rows=70, predictors=21, responses=3):
    rng = np.random.default_rng(seed)
    G = rng.binomial(2, 0.3, (rows, predictors)).astype(float)
    C = rng.normal(5, 1, (rows, 2))
    e = rng.integers(0, 2, rows).astype(float)
    noise = rng.normal(size=(rows, responses)) * (1 + e[:, None])
    return G, C, e, noise + C[:, :1] + G[:, 3:4] * e[:, None]


def whole_fits(G, C, e, Y, estimator=mf.ols, **options):
    designs = np.stack([np.column_stack([C, e, g, g * e]) for g in G.T])
    return estimator(designs, Y[None], **options)


def same_as_whole(found, whole, rtol=1e-7):
    assert (found.shape, found.terms) == (whole.shape, ("x", "x:e"))
    for name in "coef", "stderr", "pvalue", "df_terms", "estimable":
        close(getattr(found, name), getattr(whole, name)[..., -2:], rtol, 1e-10)
    for name in "nobs", "df_resid", "status":
        np.testing.assert_array_equal(getattr(found, name), getattr(whole, name), name)
    close(found.cov, whole.cov[..., -2:, -2:], rtol, 1e-10)
    close(found.conf_int(), whole.conf_int()[..., -2:, :], rtol, 1e-9)
    main, product = whole.terms[-2:]
    for hypothesis in "{} + {} = 0.2", "{} = 0, {} = 0":
        expected = whole.test(hypothesis.format(main, product))
        close(found.test(hypothesis.format("x", "x:e")).pvalue, expected.pvalue, rtol, 1e-12)


IDS = np.arange(70) % 14


@quiet
@pytest.mark.parametrize("tests", ["calibrated", "textbook"])
@pytest.mark.parametrize(
    "options",
    [
        {"cov": "classical"},
        {"cov": "HC1", "weights": np.arange(70) % 9 / 3},
        {"cov": "HC2", "intercept": False},
        {"cov": "HC3"},
        {"cov": "HC3", "absorb": IDS % 3},
        {"cov": mf.Cluster(IDS, kind="CR2")},
        {"cov": mf.Cluster(IDS, np.arange(70) // 5)},
        {"cov": mf.HAC(2)},
    ],
    ids=lambda options: "-".join(options),
)
def test_any_covariance_with_gaps_on_every_side(options, tests):
    G, C, e, Y = study(0)
    G[4, 2] = C[5, 0] = e[6] = Y[7, 1] = np.nan
    found = mf.scan(G, Y, C, interaction=e, tests=tests, **options)
    same_as_whole(found, whole_fits(G, C, e, Y, tests=tests, **options))


@quiet
@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_hard_predictors_and_responses(cov):
    G, C, e, Y = study(1, responses=5)
    G[:, 0] = 2
    G[:, 1] = np.nan
    G[:, 2] *= e  # every carrier is exposed
    G[:, 4] *= 1 - e
    G[:, 5] = e
    G[:, 6] = np.arange(70) == 3
    G[:, 7] = G[:, 7] * (1 - e) + (np.arange(70) == e.argmax())  # one exposed carrier
    G[:, 8] += 1e4
    G[:, 9] *= 1e-150
    G[e.argmax(), 10] = np.inf
    Y[:, 0] = 3 * G[:, 11] * e - G[:, 11]
    Y[:, 1] = np.nan
    Y[:, 2] *= 1e200
    found = mf.scan(G, Y, C, interaction=e, cov=cov)
    whole = whole_fits(G, C, e, Y, cov=cov)
    np.testing.assert_array_equal(found.status, whole.status)
    close(found.pvalue, whole.pvalue[..., -2:], 1e-6)
    same_as_whole(found[:, 3:], whole[:, 3:], 1e-6)


@quiet
@pytest.mark.parametrize(
    ("family", "cov"),
    [("binomial", "classical"), ("poisson", "classical"), ("quasipoisson", "HC3")],
)
def test_a_family_gets_a_sandwich_if_its_variance_is_estimated(family, cov):
    G, C, e, Y = study(2)
    counts = 1.0 * (Y > 5.5) if family == "binomial" else np.floor(Y.clip(4)) - 4
    G[:, 0] *= (e == 0) | (counts[:, 0] == 0)  # so that x:e is separated
    found = mf.scan(G, counts, C, family, interaction=e)
    same_as_whole(found, whole_fits(G, C, e, counts, mf.glm, family=family, cov=cov), 1e-5)
    assert found.status[0, 0] & mf.Status.SEPARATED


def test_ordinary_pairs_need_no_whole_fit(monkeypatch):
    G, C, e, Y = study(3, predictors=300)
    counts = []
    regress = pairs.WholeFits._regress

    def counted(self, runner, data, predictor):
        counts.append(data.count)
        return regress(self, runner, data, predictor)

    monkeypatch.setattr(pairs.WholeFits, "_regress", counted)
    found = mf.scan(G.astype(np.int8), Y, C, interaction=e, threads=1)
    assert sum(counts) == 1  # which shows the outputs
    same_bits(found, mf.scan(G, Y, C, interaction=e, cov="HC3", threads=3), ["coef", "pvalue"])


def test_the_exposure_as_users_hold_it(convert):
    G, C, e, Y = study(4)
    e[3] = np.nan
    sex = np.array(["F", "M", None])[np.nan_to_num(e, nan=2).astype(int)]
    frame = convert({"a": C[:, 0], "b": C[:, 1], "sex": sex, "e": e})
    expected = mf.scan(G, Y, C, interaction=e)
    for formula, name in ("~ a + b", "sex"), ("~ a + sex + b", "sex"), ("~ a + b + I(2 * e)", "e"):
        found = mf.scan(G, Y, (formula, frame), interaction=name)
        close(found.pvalue, expected.pvalue)
        assert not found.status.any()
    close(mf.scan(G, Y, C, interaction=list(sex)).coef, expected.coef)


def test_categories_that_are_numbers_are_levels():
    G, C, e, Y = study(4)
    e[3] = np.nan
    sex = pd.Categorical(2 - e, categories=[2, 1])
    for given in sex, pd.Series(sex):
        close(mf.scan(G, Y, C, interaction=given).coef, mf.scan(G, Y, C, interaction=e).coef)


def test_hits_are_those_of_the_interaction(tmp_path):
    G, C, e, Y = study(5, predictors=200)
    G[3, ::7] = np.nan
    everything = mf.scan(G, Y, C, interaction=e)
    mf.scan(G, Y, C, interaction=e, max_pvalue=0.05).save(tmp_path / "hits.mf")
    hits = mf.load(tmp_path / "hits.mf")
    expected = everything[everything.pvalue[..., 1] <= 0.05]
    same_bits(hits, expected, ["coef", "stderr", "pvalue", "cov"])
    assert hits.top(1, "x:e")["pvalue"][0] == everything.pvalue[..., 1].min()
    assert hits.n_tests == 600


@quiet
def test_the_level_holds_where_the_variance_differs():
    rng = np.random.default_rng(0)
    e = np.arange(120) < 30
    G = rng.binomial(2, 0.25, (120, 100))
    Y = rng.normal(size=(120, 500)) * (1 + 3 * e[:, None])
    default = mf.scan(G, Y, interaction=e).pvalue[..., 1]
    classical = mf.scan(G, Y, interaction=e, cov="classical").pvalue[..., 1]
    assert 0.04 < np.mean(default < 0.05) < 0.065
    assert np.mean(default < 1e-3) < 2.5e-3 < 0.03 < np.mean(classical < 1e-3)


def test_the_level_holds_with_four_exposed_rows():
    e = np.arange(200) < 4
    Y = np.random.default_rng(0).normal(size=(200, 8000)) * (1 + 2 * e[:, None])
    pvalue = mf.scan(np.arange(200) % 2, Y, interaction=e).pvalue[..., 1]
    assert 0.04 < np.mean(pvalue < 0.05) < 0.065
    assert np.mean(pvalue < 1e-3) < 2e-3


def test_bad_calls():
    G, C, e, Y = study(6)
    for options, message in [
        ({"interaction": e[1:]}, r"must be \(70,\)"),
        ({"interaction": C}, r"must be \(70,\)"),
        ({"interaction": "sex"}, "no frame"),
        ({"interaction": np.resize(["a", "b", "c"], 70)}, "3 levels"),
        ({"interaction": np.where(e, np.nan, 1), "missing": "raise"}, "missing value in row"),
        ({"interaction": e, "kinship": np.eye(70)}, "kinship= is for"),
        ({"interaction": e, "draws": 99}, "draws= permutes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mf.scan(G, Y, C, **options)
    with pytest.raises(ValueError, match="index"):
        mf.scan(G, pd.DataFrame(Y), interaction=pd.Series(e)[::-1])


def test_the_default_term_is_the_one_that_is_tested():
    G, C, e, Y = study(0)
    hits = mf.scan(G, Y, C, interaction=e, max_pvalue=0.2)
    assert hits.term().terms == hits[0].term().terms == ("x:e",)
    pd.testing.assert_frame_equal(hits.top(), hits.top(term="x:e"))
    assert 0 < hits.top()["pvalue"].max() <= 0.2
    assert mf.scan(G, Y, C).term().terms == ("x",)
