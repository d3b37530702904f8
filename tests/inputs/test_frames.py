"""Frames and groups, from each library."""

import datetime
import decimal
import pickle

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from support import I6, KEYS, SLOPE, Y6, close, problem, quiet, read_csv, run_python, same_bits

import manyfit as mf


def to_pandas(table):
    return nw.from_native(table).to_pandas()


def select(frame, columns):
    return nw.from_native(frame).select(columns).to_native()


@pytest.mark.parametrize(
    ("name", "formula", "key"),
    [
        ("gapminder", "lifeExp ~ year + np.log(gdpPercap)", "country"),
        ("chickweight", "weight ~ Time", "Chick"),
        ("sleepstudy", "Reaction ~ Days", "Subject"),
        ("anscombe_long", "y ~ x", "dataset"),
        ("warpbreaks", "breaks ~ tension", "wool"),
    ],
)
@quiet
def test_real_data_matches_a_statsmodels_loop(convert, name, formula, key):
    table = read_csv(name).sample(frac=1, random_state=0)
    fits = mf.ols(formula, convert(table), by=key)
    assert fits.keys.tolist() == sorted(table[key].unique())
    for fit, (value, rows) in list(zip(fits, table.groupby(key), strict=True))[
        :: 1 + len(fits) // 30
    ]:
        if len(rows) == 2:
            assert fit.status == mf.Status.NO_RESIDUAL_DF
            continue
        expected = smf.ols(formula, rows).fit(method="qr")
        close(
            [*fit.coef, *fit.stderr, *fit.pvalue],
            [*expected.params, *expected.bse, *expected.pvalues],
            1e-9,
        )
        close([fit.r2, fit.aic, fit.fstat], [expected.rsquared, expected.aic, expected.fvalue])
        same_bits(fits.group(value), fit)


def test_columns_become_terms_and_are_matched_by_name(convert):
    X, y = problem(0, 40, 2)
    columns = {"price": X[:, 0], "é b": X[:, 1], "y": y, "g": np.arange(40) % 3}
    frame = convert(columns)
    fit = mf.ols(select(frame, ["price", "é b"]), frame["y"], by=frame["g"])
    assert fit.terms == ("intercept", "price", "é b")
    plain = mf.ols(X, y, by=columns["g"])
    same_bits(fit, plain)
    reordered = select(frame, ["g", "y", "é b", "price"])
    close(fit.predict(reordered, by="g"), plain.predict(X, by=columns["g"]), 0)
    if not isinstance(frame, pa.Table):  # Arrow's columns do not know their names
        close(fit.residuals(reordered), plain.residuals(X, y, by=columns["g"]), 0)
    with pytest.raises(ValueError, match="'price', which the frame lacks"):
        fit.predict(select(frame, ["g", "é b"]), by="g")


def test_a_transformed_response_is_not_mistaken_for_its_column():
    frame = pd.DataFrame({"x": I6, "y": Y6})
    with pytest.raises(ValueError, match="pass y"):
        mf.ols(frame[["x"]], np.log(frame["y"])).residuals(frame)


COLUMNS = {
    "nullable": (pd.array([0, 1, None, 3, 4, 5], "Int64"), 85 / 86),
    "long nullable": (
        pd.array([None if k == 2 else 2**62 + k for k in range(6)], "Int64"),
        85 / 86,
    ),
    "nullable float": (pd.array([0, 1, None, 3, 4, 5], "Float32"), 85 / 86),
    "arrow": (pd.array([0, 1, None, 3, 4, 5], "int16[pyarrow]"), 85 / 86),
    "decimal": ([None if k == 2 else decimal.Decimal(k) / 10 for k in range(6)], 850 / 86),
    "boolean": (I6 > 2, 10 / 3),
    "nullable boolean": (pd.array([False, False, None, True, True, True]), 10 / 3),
    "date": ([None if k == 2 else datetime.date(2024, 1, k + 1) for k in range(6)], 85 / 86),
    "duration": (pd.to_timedelta(I6, "D"), SLOPE),
    **{
        f"{unit} {zone}": (pd.date_range("2024-01-01", periods=6, unit=unit, tz=zone), SLOPE)
        for unit in ("s", "us", "ns")
        for zone in (None, "Asia/Tokyo")
    },
    "NaT": (pd.date_range("2024-01-01", periods=6, tz="UTC").where(I6 != 2), 85 / 86),
}


@pytest.mark.parametrize(("x", "slope"), COLUMNS.values(), ids=COLUMNS)
def test_column_types(convert, x, slope):
    frame = convert({"x": x, "y": Y6})
    for fit in (
        mf.ols(frame["x"], frame["y"]),
        mf.ols(select(frame, ["x"]), Y6),
        mf.ols("y ~ x", frame),
    ):
        close(fit.coef[1], slope)


def test_time_zones_count_from_the_same_instant(convert):
    dates = pd.date_range("2024-01-01", periods=6, tz="UTC")
    fits = [
        mf.ols("y ~ x", convert({"x": x, "y": Y6}))
        for x in (dates, dates.tz_convert("Asia/Tokyo"), dates.tz_localize(None))
    ]
    close([fit.coef[0] for fit in fits], 23 / 21 - SLOPE * 19723)


def test_chunked_and_sliced_columns():
    table = pa.concat_tables(
        [
            pa.table({"x": I6, "y": Y6, "g": [text] * 6})
            for text in ("a", "a longer key than sixteen bytes", "b")
        ]
    )
    for frame in (
        table.slice(6),
        pl.from_arrow(table, rechunk=False).slice(6),
        table.slice(6).to_pandas(),
    ):
        fit = mf.ols("y ~ x", frame, by="g")
        assert fit.keys.tolist() == ["a longer key than sixteen bytes", "b"]
        close(fit.coef[:, 1], SLOPE)


def test_text_where_numbers_are_needed_is_named(convert):
    frame = convert({"x": I6, "city": list("abcabc"), "kind": pd.Categorical(["1", "2"] * 3)})
    for name in "city", "kind":
        with pytest.raises(TypeError, match=f"'{name}'.*formula"):
            mf.ols(select(frame, ["x", name]), Y6)


@pytest.mark.parametrize("name", ["y", "weights", "by"])
def test_indexes_that_disagree(name):
    given = {
        key: pd.Series(values)
        for key, values in {"X": I6, "y": Y6, "weights": I6 + 1, "by": I6 * 0}.items()
    }
    given[name] = given[name][::-1]
    with pytest.raises(ValueError, match=f"index of {name}"):
        mf.ols(**given)


@pytest.mark.parametrize("order", ["shuffled", "runs", "repeated runs"])
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_key_types(convert, keys, order):
    codes = {
        "shuffled": np.arange(48) % 4,
        "runs": np.arange(48) // 12,
        "repeated runs": np.arange(48) // 6 % 4,
    }[order]
    X, y = problem(0, 48, 1)
    frame = convert({"x": X[:, 0], "y": y, "g": pd.Series(keys).take(codes).array})
    fit, ranking = mf.ols("y ~ x", frame, by="g"), pd.Series(keys).sort_values().index
    for position, code in enumerate(ranking):
        same_bits(fit[position], mf.ols(X[codes == code], y[codes == code]))
        same_bits(fit.group(pd.Series(keys)[code]), fit[position])
        close(fit.predict(frame)[codes == code], fit[position].predict(frame)[codes == code], 0)
    for table in fit.tidy(), pickle.loads(pickle.dumps(fit)).glance():
        assert (
            type(table) is type(frame)
            and nw.from_native(table).schema["g"] == nw.from_native(frame).schema["g"]
        )
    assert to_pandas(fit.glance())["g"].isna().tolist() == pd.Series(keys)[ranking].isna().tolist()


@pytest.mark.parametrize(
    "keys",
    [
        ["a"] * 3 + [None] * 3,
        ["a"] * 3 + [np.nan] * 3,
        np.ma.array([1] * 6, mask=I6 > 2),
        np.array(["a"] * 3 + ["b"] * 3),
        np.array([b"a"] * 3 + [b"b"] * 3),
        np.array(["a"] * 3 + ["b"] * 3, "T"),
        I6 > 2,
    ],
)
def test_array_keys_with_the_null_last(keys):
    close(mf.ols(I6, Y6, by=keys).coef[:, 1], [0.5, 1])


def test_declared_order_of_categories():
    for keys in (
        pd.Categorical(list("aaazzz"), ["z", "unused", "a"]),
        pl.Series(list("aaazzz"), dtype=pl.Enum(["z", "a"])),
    ):
        assert mf.ols(I6, Y6, by=keys).keys.tolist() == ["z", "a"]


@quiet
def test_many_keys_of_several_columns(convert):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "store": rng.integers(0, 9000, 120_000).astype(str),
            "sku": rng.integers(0, 3, 120_000) * 10**15,
            "y": rng.normal(size=120_000),
        }
    )
    fit = mf.ols("y ~ 1", convert(table), by=["store", "sku"])
    expected = table.groupby(["store", "sku"])["y"].mean()
    close(fit.coef[:, 0], expected.to_numpy(), 1e-9, 1e-14)
    assert fit.keys.tolist() == expected.index.tolist()
    close(fit.group(expected.index[77]).coef[0], expected.iloc[77])
    with pytest.raises(KeyError, match="No group"):
        fit.group(("nowhere", 0))


def test_one_bad_group_spoils_no_other(convert):
    frame = convert({"x": [*I6, 1], "y": [*Y6, 1], "g": ["good"] * 6 + ["lonely"]})
    with pytest.warns(mf.FitWarning, match="1 TOO_FEW_ROWS.*g='lonely'"):
        fit = mf.ols("y ~ x", frame, by="g")
    close(fit.coef[:, 1], [SLOPE, np.nan])
    assert to_pandas(fit.glance())["status"].tolist() == ["OK", "TOO_FEW_ROWS"]


def test_tidy_and_glance(convert):
    X, y = problem(0, 30, 2)
    frame = convert({"x": X[:, 0], "a": X[:, 1], "b": y, "term": np.arange(30) % 2, "r2": "k"})
    fit = mf.ols("a + b ~ x", frame, by=["term", "r2"])
    assert fit.shape == (2, 2) and fit.responses == ("a", "b")
    tidy, glance = to_pandas(fit.tidy()), to_pandas(fit.glance())
    assert list(tidy) == [
        "term",
        "r2",
        "response",
        "term_",
        "coef",
        "stderr",
        "tstat",
        "pvalue",
        "lower",
        "upper",
        "estimable",
    ]
    assert tidy.iloc[6, :4].tolist() == [1, "k", "b", "intercept"]
    close(tidy[["lower", "upper"]].to_numpy(), fit.conf_int().reshape(-1, 2), 0)
    close(glance["r2_"].to_numpy(), fit.r2.ravel(), 0)
    close(fit.residuals(frame)[1::2, 1], mf.ols(X[1::2, 0], y[1::2]).residuals(X[1::2, 0], y[1::2]))
    assert fit.to_xarray()["coef"].dims == ("group", "response", "term_")


def test_unseen_group_at_prediction(convert):
    fit = mf.ols("y ~ x", convert({"x": I6, "y": Y6, "g": [1, 1, 1, 2, 2, 2]}), by="g")
    with pytest.warns(mf.FitWarning, match="2 rows have a group key") as caught:
        close(
            fit.predict(convert({"x": [1.0, 1, 4, 4], "g": [3.0, 1.0, 2.0, None]})),
            [np.nan, 2, 16 / 3, np.nan],
        )
    assert len(caught) == 1
    with pytest.raises(ValueError, match="pass by="):
        mf.ols(I6, Y6, by=I6 > 2).predict(I6)
    with pytest.raises(TypeError, match="now holds text"):
        fit.predict(convert({"x": [1.0], "g": ["1"]}))


def test_no_rows_give_no_groups(convert):
    frame = convert(pd.DataFrame({"x": I6, "y": Y6, "g": "a"})[:0])
    assert len(mf.ols("y ~ x", frame, by="g").tidy()) == 0


def test_names_stay_text():
    name = "<script>`import os`"
    fit = mf.ols(pd.DataFrame({name: I6}), Y6, by=pd.Series([name] * 6, name=name))
    assert "<script>" not in fit._repr_html_() and "&lt;script&gt;" in fit._repr_html_()


def test_a_wide_frame_of_responses():
    Y = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 40))).add_prefix("gene")
    fit = mf.ols(I6, Y)
    assert fit.responses == tuple(Y) and fit[3].responses == ("gene3",)
    same_bits(fit, mf.ols(I6, Y.to_numpy()))


@pytest.mark.parametrize(
    ("library", "make"), [("polars", "DataFrame"), ("pyarrow", "table"), ("pandas", "DataFrame")]
)
def test_no_library_needs_the_others(library, make):
    run_python(f"""
        import sys
        class Refuse:
            def find_spec(self, name, *_):
                if name in {{"pandas", "polars", "pyarrow", "formulaic"}} - {{"{library}"}}:
                    raise ModuleNotFoundError(name, name=name)
        sys.meta_path.insert(0, Refuse())
        import manyfit as mf, {library}
        columns = {{"x": [0, 1, 2] * 2, "y": [1.0, 3, 2, 5, 4, 7], "g": list("bbbaaa")}}
        frame = {library}.{make}(columns)
        fit = mf.ols(frame["x"], frame["y"], by=frame["g"])
        assert fit.coef[:, 1].round(9).tolist() == [1, 0.5]
        assert len(fit.tidy()) == 4 == 2 * len(fit.glance())
    """)


def test_shuffled_groups_with_several_columns_and_responses():
    (X, y), keys = problem(0, 90, 4), np.arange(90) % 3
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y, g=keys)
    same_bits(mf.ols("y + d ~ a + b + c", frame, by="g")[1, 0], mf.ols(X[1::3, :3], y[1::3]))


def test_labelled_arguments_are_matched_by_label():
    frame = pd.DataFrame({"x": I6, "z": I6**2, "y": Y6, "g": list("aaabbb")})
    fit = mf.ols("y ~ x + z", frame)
    for R in {"z": 1}, pd.Series({"z": 1, "x": 0, "intercept": 0}):
        assert fit.test(R).estimate == fit.coef[2]
    assert mf.ridge("y ~ x", frame, pd.Series({"b": 9.0, "a": 1.0}), by="g").alpha.tolist() == [
        1,
        9,
    ]
    weights = pd.DataFrame({"z": 1.0, "y": I6 + 1})
    same_bits(mf.ols(I6, frame[["y", "z"]], weights=weights)[0], mf.ols(I6, Y6, weights=I6 + 1))
    with pytest.raises(ValueError, match="index of error_cov"):
        mf.gls("y ~ x", frame, error_cov=pd.DataFrame(np.eye(6)).iloc[::-1, ::-1])


def test_other_spellings_of_keys():
    text = ["b"] * 3 + [None] * 3
    for keys in pa.array(text, pa.string_view()), pd.MultiIndex.from_arrays([text, [1] * 6]):
        close(mf.ols(I6, Y6, by=keys).coef[:, 1], [0.5, 1])
    close(mf.ols(I6, Y6, by=np.float32([0.1] * 6)).group(0.1).coef[1], SLOPE)
    with pytest.raises(TypeError, match="lists or structs"):
        mf.ols(I6, Y6, by=pl.Series([[1]] * 6))


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_a_named_response_leaves_the_columns_that_nothing_names(library):
    y, x, number, w = np.random.default_rng(0).uniform(1, 2, (4, 30))
    keys = np.resize(["a", "b"], 30)
    table = library({"y": y, "x": x, "id": number, "w": w, "store id": keys})
    expected = mf.ols(np.c_[x, number], y, by=keys, weights=1 / w)
    for arguments in (table, "y"), ("y ~ .", table):
        fit = mf.ols(*arguments, by="store id", weights="1 / w")
        assert fit.terms == ("intercept", "x", "id")
        close(fit.coef, expected.coef)
        close(fit.residuals(table), expected.residuals(np.c_[x, number], y, by=keys))
    close(mf.ols(library({"y": y}), "y").coef, [y.mean()])
