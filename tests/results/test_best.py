"""`best`, against choosing for each key by hand."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import ROOT, close, quiet

import manyfit as mf

FORMULAS = {"flat": "y ~ 1", "line": "y ~ x", "both": "y ~ x + z"}


def shops(seed, count=12, rows=15):
    rng = np.random.default_rng(seed)
    shop = np.repeat(np.arange(count), rows)
    x, z, noise = rng.normal(size=(3, len(shop)))
    y = 9 + (shop % 3 > 0) * x + (shop % 3 > 1) * z + 0.5 * noise
    names = [f"s{k:02}" for k in shop]
    return pd.DataFrame({"shop": names, "x": x, "z": z, "y": y, "n": rng.poisson(y)})


TRAIN, TEST = shops(0), shops(1)


def candidates(rows=TRAIN):
    return {name: mf.ols(formula, rows, by="shop") for name, formula in FORMULAS.items()}


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_each_key_gets_the_model_that_statsmodels_prefers(criterion):
    best = mf.best(candidates(), criterion)
    assert set(best.chosen) == set(FORMULAS) and not best.status.any()
    predicted, band, table = best.predict(TEST), best.predict_interval(TEST), best.tidy()
    for key, chosen in zip(best.keys, best.chosen, strict=True):
        fits = {k: smf.ols(text, TRAIN[TRAIN.shop == key]).fit() for k, text in FORMULAS.items()}
        assert chosen == min(fits, key=lambda name: getattr(fits[name], criterion))
        own = TEST.shop == key
        expected = fits[chosen].get_prediction(TEST[own]).summary_frame()
        close(predicted[own], expected["mean"])
        close(band.upper[own], expected["obs_ci_upper"])
        close(table[table.shop == key]["stderr"], fits[chosen].bse)
        close(best.group(key).coef, fits[chosen].params)
    assert band.tidy()["shop"].tolist() == TEST.shop.tolist()


@quiet
def test_keys_may_differ_and_a_failed_candidate_is_never_chosen():
    rows = TRAIN.assign(y=TRAIN.y.where(TRAIN.shop != "s03"))
    rows.loc[rows.index[rows.shop == "s05"][0], "z"] = np.inf
    best = mf.best(
        {
            "flat": mf.ols("y ~ 1", rows[rows.shop != "s00"], by="shop")[::-1],
            "line": mf.ols("y ~ x", pl.from_pandas(rows[rows.shop > "s01"]), by="shop"),
            "both": mf.ols("y ~ x + z", rows[rows.shop < "s11"], by="shop"),
        }
    )
    chosen = dict(zip(best.keys, best.chosen, strict=True))
    assert list(chosen) == sorted(set(rows.shop))
    assert [chosen[k] for k in ("s00", "s03", "s05", "s11")] == ["both", None, "line", "line"]
    assert best.glance()["status"].tolist() == ["OK"] * 3 + ["TOO_FEW_ROWS"] + ["OK"] * 8
    assert "s03" not in set(best.tidy()["shop"])
    with pytest.warns(mf.FitWarning, match="15 rows have a key that has no best fit"):
        assert (np.isnan(best.predict(TEST)) == (TEST.shop == "s03")).all()


def test_of_equal_models_the_smaller_is_chosen():
    rows = TRAIN.assign(z=1.0)
    with pytest.warns(mf.FitWarning):
        fits = candidates(rows)
    assert set(mf.best({"both": fits["both"], "line": fits["line"]}).chosen) == {"line"}


@quiet
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mf.ols("log(y) ~ x", TRAIN, by="shop"), "responses"),
        (lambda: mf.ols("y ~ x", TEST, by="shop"), "different rows"),
        (lambda: mf.glm("y ~ x", TEST, by="shop"), "different rows"),
        (lambda: mf.ols("y ~ lag(x)", TRAIN, by="shop"), "different rows"),
        (lambda: mf.glm("y ~ x", TRAIN, "poisson", by="shop"), "different kinds"),
        (lambda: mf.ols("y ~ x", TRAIN, by="shop").pool(), "has no bic"),
        (lambda: mf.ols("y ~ x", TRAIN), "keys"),
        (lambda: mf.ols("y ~ x", TRAIN, by="shop", window=5), "windows"),
    ],
)
def test_criteria_that_do_not_compare_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        mf.best({"flat": candidates()["flat"], "other": other()})


def test_a_key_whose_candidates_have_other_rows_gets_none():
    rows = TRAIN.assign(z=TRAIN.z.where(TRAIN.index != 0))
    with pytest.warns(mf.FitWarning, match="1 of 12 keys have no best fit"):
        best = mf.best(candidates(rows))
    assert best.chosen[0] is None and best.status[0] == mf.Status.INVALID_DATA
    assert best.chosen[1:].tolist() == mf.best(candidates()).chosen[1:].tolist()


@pytest.mark.parametrize(("family", "name"), [("gaussian", "deviance"), ("poisson", "rmse")])
def test_scores_choose_among_any_estimators(family, name):
    line = mf.ols("n ~ x", TRAIN, by="shop")
    fits = {"line": line, "pooled": line.pool(), "glm": mf.glm("n ~ z", TRAIN, family, by="shop")}
    scores = {k: fit[::-1].score(TEST) for k, fit in fits.items()}
    best = mf.best(fits, scores)
    errors = np.array([own.rmse[::-1] for own in scores.values()])
    assert best.criterion == name
    assert best.chosen.tolist() == [list(fits)[k] for k in errors.argmin(axis=0)]
    close(best.score(TEST).rmse, errors.min(axis=0))
    close(best.score(TEST).predictions, best.predict(TEST))


def test_scores_must_be_of_the_same_rows():
    fits = candidates()
    scores = {name: fit.score(TEST) for name, fit in fits.items()}
    for rows, message in (TRAIN, "different rows"), (TEST[::2], "fewer rows"):
        with pytest.raises(ValueError, match=message):
            mf.best(fits, scores | {"line": fits["line"].score(rows)})
    with pytest.raises(ValueError, match="scores for"):
        mf.best(fits, {"line": scores["line"]})
    with pytest.warns(mf.FitWarning, match="'both' was scored on fewer rows"):
        best = mf.best(fits, scores | {"both": fits["both"].score(TEST.drop(30))})
    assert best.chosen[2] != "both" == mf.best(fits, scores).chosen[2]


@pytest.mark.parametrize(
    ("fits", "criterion"),
    [([], "bic"), ({"a": 1}, "bic"), (None, "r2"), (None, dict.fromkeys(FORMULAS))],
)
def test_a_bad_call_says_what_to_pass(fits, criterion):
    with pytest.raises((TypeError, ValueError), match=r"takes a dict|not a Fit|pass"):
        mf.best(candidates() if fits is None else fits, criterion)


def test_many_responses_need_no_keys():
    x = np.linspace(0, 1, 30)
    Y = np.random.default_rng(0).normal(0, 0.1, (30, 3)) + np.c_[0 * x, x, 4 * x**2]
    fits = {str(degree): mf.polynomial(x, Y, degree) for degree in range(3)}
    best = mf.best(fits)
    assert best.chosen.tolist() == ["0", "1", "2"]
    close(best.predict([2.0])[0], [fit.predict([2.0])[0, k] for k, fit in enumerate(fits.values())])


def test_a_loaded_choice_serves_a_row_without_reading_a_frame(tmp_path, monkeypatch):
    best = mf.best(candidates())
    best.save(tmp_path / "best.mf")
    expected = best.predict_interval(TEST)
    monkeypatch.setattr("manyfit._results.choosing.routing.read_new_rows", None)
    for copy in mf.load(tmp_path / "best.mf"), pickle.loads(pickle.dumps(best)):
        assert copy.glance().equals(best.glance()) and repr(copy) == repr(best)
        for k in 0, 15, 30:
            row = TEST.iloc[k].to_dict()
            close(copy.predict(row), expected.mean[[k]])
            close(copy.predict_interval(row).lower, expected.lower[[k]])
        close(copy.predict(TEST[::15]), expected.mean[::15])


def test_names_stay_text_in_html():
    assert "<b>" not in mf.best({"<b>": candidates()["line"]})._repr_html_()


def test_a_file_with_a_pooled_candidate_answers_as_it_did():
    """It holds `candidates()`, with the line pooled, chosen by their scores on `TEST`."""
    opened = mf.load(ROOT / "tests/fixtures/best_v2.mf")
    assert opened.chosen[:4].tolist() == ["both", "line", "both", "both"]
    band = opened.predict_interval({"shop": "s01", "x": 0.5, "z": 1.0})
    close(np.ravel(band[:3]), [9.51432497, 8.42124636, 10.60740358], 1e-7)
