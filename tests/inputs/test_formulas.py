"""Formulas, and each thing that formulaic gets wrong unaided."""

import math
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import I6, SLOPE, Y6, close, quiet, reference, same_bits

import manyfit as mf
from manyfit._inputs.options import Options
from manyfit._inputs.parsing import read_sample


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    numbers = {name: rng.uniform(1, 3, 90) for name in ("y", "x", "z", "unit price", "größe")}
    return pd.DataFrame(
        numbers
        | {
            "s": rng.choice(list("cab"), 90),
            "t": rng.choice(["u", "v"], 90),
            "k": rng.integers(1, 4, 90),
        }
    )


@pytest.mark.parametrize(
    "terms",
    [
        "x * s",
        "s:t + x",
        "0 + s + x:t",
        "(x + z + t)**2",
        "C(k) + log(x) + I(x**2) - 1",
        "s / x",
        "C(s, Treatment('b')) + C(t, contr.sum)",
        "C(s, levels=['c', 'b', 'a']):z",
        "bs(x, df=5) + t",
        "cr(x, df=4) - 1",
        "bs(x, df=4, include_intercept=True):t",
        "poly(x, 3) + center(z) + scale(größe)",
        "`unit price` + log(`unit price`):größe",
        "Q('unit price') + {x / z}",
    ],
)
def test_designs_match_formulaic_on_clean_data(convert, table, terms):
    design = formulaic.model_matrix(terms, table)
    fit = mf.ols(f"y ~ {terms}", convert(table))
    assert fit.terms == tuple(name.replace("Intercept", "intercept") for name in design)
    close(
        fit.coef, reference(design.to_numpy(), table["y"].to_numpy(), intercept=False).params, 1e-8
    )
    close(
        pickle.loads(pickle.dumps(fit)).predict(convert(table[:3])),
        design.to_numpy()[:3] @ fit.coef,
    )


def test_a_dot_stands_for_the_other_columns(table):
    assert mf.ols("y ~ . - z", table[["y", "x", "z", "k", "t"]], by="t", weights="k").terms == (
        "intercept",
        "x",
    )


def test_plain_columns_are_not_copied(convert, table):
    frame = convert(table)
    block = read_sample("y ~ x + s", frame, Options()).data.regressors[0]
    assert np.shares_memory(block.values, np.asarray(frame["x"]))


def test_numbers_become_float64_before_arithmetic(convert):
    big, dates = (50_000 + 1000 * I6).astype(np.int32), pd.date_range("2024-01-01", periods=6)
    frame = convert({"y": Y6, "a": big, "b": big, "flag": I6 > 2, "day": dates})
    for term in "a:b", "I(a * b)":
        close(mf.ols(f"y ~ {term}", frame).coef, mf.ols(big.astype(float) ** 2, Y6).coef)
    close(mf.ols("y ~ I(flag + flag)", frame).coef[1], 5 / 3)
    close([mf.ols(f"y ~ {term}", frame).coef[1] for term in ("day", "I(day - 19723)")], SLOPE)


@pytest.mark.parametrize(
    "term",
    ["s", "C(s)", "I(s == 'a')", "C(k)", "C(x > 2)", "I(x > 2)", "x:s", "center(x)", "bs(x, df=4)"],
)
def test_a_null_drops_its_row_and_is_no_reference_level(convert, table, term):
    gappy = table.astype({"k": "Int64"})
    gappy.loc[:9, ["s", "k", "x"]] = None
    fit, expected = mf.ols(f"y ~ {term}", convert(gappy)), mf.ols(f"y ~ {term}", table[10:])
    assert fit.terms == expected.terms and fit.nobs == 80
    close(fit.coef, expected.coef)
    assert np.isnan(fit.predict(convert(gappy))).tolist() == [True] * 10 + [False] * 80


def test_an_expression_may_fill_gaps_itself(table):
    table.loc[0, "x"] = np.nan
    assert mf.ols("y ~ np.nan_to_num(x) + np.isnan(x)", table).nobs == 90


def test_unseen_level_at_prediction(convert, table):
    fit = mf.ols("y ~ s", convert(table))
    with pytest.warns(mf.FitWarning, match="1 rows have a factor level") as caught:
        close(
            fit.predict(convert({"s": ["b", "new", "a"]})),
            [fit.coef[:2].sum(), np.nan, fit.coef[0]],
        )
    assert len(caught) == 1


@pytest.mark.parametrize(
    "formula",
    [
        "y - z ~ x",
        "y/x ~ z",
        "y ~ x**2",
        "y ~ x^2",
        "y ~ log(x)**2",
        "y ~ x - z",
        "y ~ 2*x",
        "2*y ~ x",
    ],
)
def test_arithmetic_that_means_something_else_is_refused(table, formula):
    with pytest.raises(ValueError, match=r"I\("):
        mf.ols(formula, table)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ xx", "Did you mean 'x'"),
        ("y ~ log(w)", "'w', which the frame lacks"),
        ("x + z", "no response"),
        ("y ~ (x", "cannot be read"),
        ("s ~ x", "holds text"),
        ("y ~ log(s)", "cannot be evaluated"),
        ("y ~ x + (1 | s)", "by="),
    ],
)
def test_mistakes(table, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mf.ols(formula, table)


def test_a_formula_decides_on_its_intercept(table):
    with pytest.raises(ValueError, match="- 1"):
        mf.ols("y ~ x", table, intercept=False)


@quiet
@pytest.mark.parametrize(
    "formula", ["y ~ log(x)", "log(x) ~ y", "y ~ center(log(x))", "y ~ sqrt(x):s"]
)
def test_a_nan_that_a_transform_makes_is_invalid_data(table, formula):
    table.loc[table.index[table["t"] == "u"][0], "x"] = -1
    assert mf.ols(formula, table, by="t").status.tolist() == [mf.Status.INVALID_DATA, mf.Status.OK]


def test_learned_transforms_are_refused_in_windows(table):
    with pytest.raises(ValueError, match="look ahead"):
        mf.ols("y ~ scale(x)", table, window=20)


def test_lag_never_crosses_groups(convert, table):
    table.loc[5, "x"] = np.nan
    table["earlier"] = table.groupby("s")["x"].shift(2)
    fit = mf.ols("y ~ lag(x, 2)", convert(table), by="s")
    same_bits(fit, mf.ols("y ~ earlier", table, by="s"))
    assert np.isnan(fit.predict(convert(table))).tolist() == table["earlier"].isna().tolist()
    shuffled = table.assign(day=np.arange(90)).sample(frac=1, random_state=0)
    close(
        mf.ols("y ~ lag(x, 2)", shuffled, by="s", window=mf.Expanding("day")).coef[
            shuffled["day"] == 89
        ][0],
        fit.group(table["s"][89]).coef,
    )


@quiet
@pytest.mark.parametrize(
    "formula", ["y ~ x + C(s)", "y ~ x + C(s, contr.sum)", "y ~ x + 0 + t + s"]
)
def test_a_missing_reference_level_is_never_rebased(convert, table, formula):
    table["g"] = np.where((table["s"] != "a") & (table.index < 50), "lacks", "whole")
    fit, own = mf.ols(formula, convert(table), by="g").group("lacks"), table[table["g"] == "lacks"]
    alone, x = mf.ols(formula, own), fit.terms.index("x")
    assert (
        np.isnan(fit.coef).tolist()
        == np.isnan(fit.stderr).tolist()
        == [term != "x" for term in fit.terms]
    )
    close([fit.coef[x], fit.stderr[x]], [alone.coef[x], alone.stderr[x]])
    close(fit.predict(own), alone.predict(own))
    assert np.isnan(fit.predict(table[table["s"] == "a"])).all()


@quiet
def test_another_missing_level_costs_only_its_own_term(table):
    table["g"] = (table["s"] != "b") & (table.index < 50)
    assert np.isnan(mf.ols("y ~ x + s", table, by="g").group(True).coef).tolist() == [
        False,
        False,
        True,
        False,
    ]


def test_the_callers_functions_and_constants_are_kept(table):
    knot = 2.0

    def hinge(x):
        return np.maximum(x, 0)

    fit = mf.ols("y ~ hinge(x - knot) + I(z * math.pi)", table)
    expected = mf.ols(np.column_stack([hinge(table["x"] - knot), table["z"] * math.pi]), table["y"])
    same_bits(fit, expected)


def test_column_names_and_values_are_never_code(table, capsys):
    name = "print('ran')"
    table[name], table["s"] = table["x"], table["s"].replace("a", name)
    assert len(mf.ols(f"y ~ log(`{name}`) + .", table[["y", "s", name]]).terms) == 5
    assert not capsys.readouterr().out


def test_a_term_that_reads_all_rows_is_refused_on_other_rows():
    frame = pd.DataFrame({"x": np.arange(6.0), "y": [1.0, 3, 2, 5, 4, 7]})
    fit = mf.ols("y ~ I(x - x.mean())", frame)
    close(fit.predict(frame), mf.ols("y ~ x", frame).predict(frame))
    with pytest.raises(ValueError, match="depends on all the rows"):
        fit.predict(frame[:2])
    with pytest.raises(ValueError, match="look ahead"):
        mf.ols("y ~ I(x / np.max(x))", frame, window=3)
    with pytest.raises(ValueError, match="another row"):
        mf.fama_macbeth("y ~ lag(x)", frame, time=[0, 0, 0, 1, 1, 1])


def test_predictions_outside_a_transforms_domain_are_nan():
    frame = pd.DataFrame({"x": np.arange(6.0), "y": [1, 0, 0, 1, 1, 0]})
    for fit in mf.ols("y ~ bs(x, df=3)", frame), mf.glm("y ~ log(x + 1)", frame, "binomial"):
        assert np.isnan(fit.predict({"x": -3})).all()


def test_offsets_and_weights_that_are_expressions(convert, tmp_path):
    x, z, se, noise = np.random.default_rng(0).uniform(1, 2, (4, 30))
    frame, left = convert({"x": x, "z": z, "the se": se, "y": x + noise}), x + noise - np.log(z)
    mf.ols("y ~ x + offset(log(z))", frame, weights="1 / `the se`**2").save(tmp_path / "fit.mf")
    fit, plain = mf.load(tmp_path / "fit.mf"), mf.ols(x, left, weights=se**-2)
    close(fit.stderr, plain.stderr)
    close(
        fit.predict_interval(frame).upper,
        plain.predict_interval(x, weights=se**-2).upper + np.log(z),
    )
    close(
        fit.diagnostics(frame).studentized, plain.diagnostics(x, left, weights=se**-2).studentized
    )
    counts = mf.glm("y ~ x + offset(log(z))", frame, "poisson")
    close(counts.predict(frame), mf.glm("y ~ x", frame, "poisson", offset="log(z)").predict(frame))
    close(counts.coef, mf.glm(x, x + noise, "poisson", offset=np.log(z)).coef)
    for weights, message in ("1 / sd", "lacks"), ("z / z.mean()", "compute it as a column"):
        with pytest.raises(ValueError, match=message):
            mf.ols("y ~ x", frame, weights=weights)


RATINGS = ["poor", "fair", "good", "excellent"]


@pytest.mark.parametrize("holder", ["ordered", "unordered", "polars", "arrow"])
def test_labels_compare_in_their_declared_order(table, holder, tmp_path):
    codes = np.arange(90) % 5 - 1  # −1 is a gap
    table["q"] = pd.Categorical.from_codes(codes, RATINGS, ordered=holder != "unordered")
    expected = mf.ols(np.where(codes < 0, np.nan, codes >= 2), table.y)
    if holder == "polars":
        table = pl.from_pandas(table).cast({"q": pl.Enum(RATINGS)})
    elif holder == "arrow":
        table = pa.table(table)
    for term in "I(q >= 'good')", "I('fair' < q)", "np.greater(q, 'fair')":
        mf.ols(f"y ~ {term}", table).save(tmp_path / "fit.mf")
        fit = mf.load(tmp_path / "fit.mf")
        close(fit.coef, expected.coef)
        close(fit.predict({"q": ["poor", "excellent"]}), expected.predict([0, 1]))
    with pytest.raises(ValueError, match="'great' is none of the ordered levels"):
        mf.ols("y ~ I(q > 'great')", table)


def test_lagged_and_streamed_labels_keep_their_order(table):
    import duckdb

    table["q"] = pd.Categorical.from_codes(np.arange(90) % 4, RATINGS, ordered=True)
    close(mf.ols("y ~ I(lag(q) > 'fair')", table).coef, mf.ols("y ~ lag(q > 'fair')", table).coef)
    for formula in "y ~ I(q > 'fair')", "y ~ I(s > 'a')":
        query = duckdb.from_df(table[["y", "q", "s"]].astype({"s": object}))
        close(mf.ols(formula, query).coef, mf.ols(formula, table).coef)


def test_plain_text_compares_by_the_alphabet_around_its_gaps(table):
    table.loc[:4, "s"] = None
    close(mf.ols("y ~ I(s > 'a')", table).coef, mf.ols("y ~ I(s != 'a')", table[5:]).coef)
