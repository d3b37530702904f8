"""`best`, against choosing for each key by hand."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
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
    for rows in TRAIN, TEST[::2]:
        with pytest.raises(ValueError, match="different rows"):
            mf.best(fits, scores | {"line": fits["line"].score(rows)})
    with pytest.raises(ValueError, match="scores for"):
        mf.best(fits, {"line": scores["line"]})
    with pytest.warns(mf.FitWarning, match="For 1 keys the candidates were scored on different"):
        best = mf.best(fits, scores | {"both": fits["both"].score(TEST.drop(30))})
    assert best.chosen[2] == "both"


def with_gaps(rows):
    """In no order, and with weights. The third shop lacks one x and another row's z."""
    rows = rows.assign(w=1 + rows.index % 3)
    rows.loc[[20, 41], "x"] = rows.loc[[43, 80], "z"] = rows.loc[100, "y"] = np.nan
    return rows.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "scored",
    [
        lambda text, rows, **own: mf.ols(text, with_gaps(TRAIN), **own).score(rows),
        lambda text, rows, **own: mf.cross_validate(mf.ols, text, rows, **own),
        lambda text, rows, **own: mf.cross_validate(mf.ols, text, rows, folds="loo", **own),
        lambda text, rows, **own: mf.cross_validate(mf.glm, text, pl.from_pandas(rows), **own),
    ],
    ids=["score", "by sums", "leave one out", "by refits"],
)
def test_candidates_are_compared_on_the_rows_that_they_share(scored):
    rows = with_gaps(TEST)
    formulas = FORMULAS | {"other": "y ~ z"}
    scores = {name: scored(text, rows, by="shop", weights="w") for name, text in formulas.items()}
    best = mf.best({k: mf.ols(text, TRAIN, by="shop") for k, text in formulas.items()}, scores)
    errors = pd.DataFrame({k: (rows.y - np.asarray(s.predictions)) ** 2 for k, s in scores.items()})
    weights = rows.w.where(errors.notna().all(axis=1))
    totals = errors.mul(weights, axis=0).groupby(rows.shop).sum()
    expected = totals.div(weights.groupby(rows.shop).sum(), axis=0)
    close(best.glance()[[f"deviance_{name}" for name in formulas]], expected)
    assert best.chosen.tolist() == expected.idxmin(axis=1).tolist()


def test_shared_rows_are_judged_by_the_models_own_deviance():
    rows = with_gaps(TEST)
    fits = {text: mf.glm(text, TRAIN, "poisson", by="shop") for text in ("n ~ x", "n ~ z")}
    best = mf.best(fits, {name: fit.score(rows) for name, fit in fits.items()})
    for name, fit in fits.items():
        close(best.glance()[f"deviance_{name}"], fit.score(rows.dropna(subset=["x", "z"])).deviance)


def test_each_response_has_its_own_shared_rows():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(30, 2)), rng.normal(size=(30, 3))
    X[0, 0] = X[1, 1] = Y[2, 0] = np.nan
    fits = {str(k): mf.ols(X[:, k], Y) for k in range(2)}
    scores = {str(k): mf.cross_validate(mf.ols, X[:, k], Y) for k in range(2)}
    table = mf.best(fits, scores).glance()
    for name, own in scores.items():
        close(table[f"deviance_{name}"], np.nanmean((Y - own.predictions)[2:] ** 2, axis=0))


@pytest.mark.parametrize("form", [lambda scores: scores, mf.Scores.tidy])
def test_a_candidate_of_few_rows_neither_wins_nor_narrows_the_comparison(form):
    rows = TEST.copy()
    rows.loc[31:44, "z"] = np.nan
    fits = candidates()
    rows.loc[30, "y"] = fits["both"].predict(TEST)[30]
    scores = {name: fit.score(rows) for name, fit in fits.items()}
    with pytest.warns(mf.FitWarning) as caught:
        best = mf.best(fits, {name: form(own) for name, own in scores.items()})
    assert "'both' was scored on too few" in str(caught[-1].message)
    assert best.chosen[2] == "line"
    close(best.glance()["deviance_line"], scores["line"].deviance)


def test_rows_that_were_changed_after_scoring_are_not_judged_again():
    x, z, y = np.random.default_rng(0).normal(size=(3, 200))
    x[0] = np.nan
    fits = {"line": mf.ols(z, y), "gap": mf.ols(x, y)}
    scores = {"line": mf.cross_validate(mf.ols, z, y), "gap": mf.cross_validate(mf.ols, x, y)}
    assert y.tobytes() not in pickle.dumps(scores)
    y[:] = 0
    with pytest.raises(ValueError, match="different rows"):
        mf.best(fits, scores)


@quiet
@pytest.mark.parametrize("form", [lambda table: table, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(("family", "name"), [("poisson", "deviance"), ("gaussian", "rmse")])
def test_tables_of_scores_choose_as_the_scores_do(form, family, name):
    train, test = (rows.assign(status=rows.shop > "s05") for rows in (TRAIN, TEST[15:]))
    keys = ["status", "shop"]
    fits = {"x": mf.glm("n ~ x", train, "poisson", by=keys)}
    fits["z"] = mf.glm("n ~ z", train, family, by=keys)
    scores = {k: fit.score(test) for k, fit in fits.items()}
    tables = {"x": form(scores["x"].tidy()[::-1]), "z": form(scores["z"].tidy()[1:])}
    best = mf.best(fits, tables)
    assert best.criterion == name and best.glance().equals(mf.best(fits, scores).glance())


def test_a_table_that_is_not_of_these_scores_is_refused():
    fit = candidates()["line"]
    table = fit.score(TEST).tidy()
    refused = {
        r"lacks the columns \['shop'\]": table.drop(columns="shop"),
        "24 rows for 12 keys": pd.concat([table, table]),
        "no name of mf.Status": table.assign(status="fine"),
    }
    for message, wrong in refused.items():
        with pytest.raises(ValueError, match=message):
            mf.best({"line": fit}, {"line": wrong})


@quiet
def test_a_key_with_no_scores_gets_the_best_over_all_keys_that_fitted_it(tmp_path):
    train = TRAIN.drop([*range(2, 15), *range(15, 30)[3:]])
    train.loc[train.shop == "s02", "x"] = np.nan
    train.loc[train.shop == "s03", "y"] = np.nan
    test = TEST[(TEST.shop > "s04") & (TEST.index // 15 % 3 == 2)]  # where both terms matter
    fits = candidates(train)
    best = mf.best(fits, {name: fit.score(test) for name, fit in fits.items()})
    assert best.chosen[:6].tolist() == ["flat", "line", "flat", None, "both", "both"]
    assert best.glance()["by_default"][:6].tolist() == [True, True, True, False, True, False]
    assert "8 by default" in repr(best)
    best.save(tmp_path / "best.mf")
    close(mf.load(tmp_path / "best.mf").predict(TEST[60:75]), fits["both"].predict(TEST[60:75]))


@pytest.mark.parametrize("kind", [None, "confidence", "prediction"])
def test_a_candidate_without_intervals_leaves_the_others_theirs(kind):
    fits = {"ols": candidates()["both"], "ridge": mf.ridge("y ~ x + z", TRAIN, by="shop")}
    scores = {name: fit.score(TEST) for name, fit in fits.items()}
    best = mf.best(fits, scores)
    is_ols = np.repeat(best.chosen == "ols", 15)
    assert 0 < is_ols.mean() < 1
    band = best.predict_interval(TEST, kind)
    close(band.mean, best.predict(TEST))
    close(band.upper, np.where(is_ols, fits["ols"].predict_interval(TEST, kind).upper, np.nan))
    assert np.isnan(best.predict_interval(TEST.iloc[is_ols.argmin()].to_dict(), kind).lower).all()
    with pytest.raises(ValueError, match="does not define predict_interval"):
        mf.best({"ridge": fits["ridge"]}, {"ridge": scores["ridge"]}).predict_interval(TEST, kind)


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
