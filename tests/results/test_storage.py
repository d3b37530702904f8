"""Saved fits open whole, and joined fits equal the fit of the whole."""

import json
import zipfile
from pathlib import Path

import narwhals as nw
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import I6, KEYS, SLOPE, Y6, close, problem, quiet, same_bits

import manyfit as mf

FIXTURES = Path(__file__).parents[1] / "fixtures"


def line(x, a, b):
    return a + b * x


@pytest.fixture
def reopen(tmp_path):
    def save_and_load(fit, **options):
        fit.save(tmp_path / "fit.mf")
        return mf.load(tmp_path / "fit.mf", **options)

    return save_and_load


@pytest.fixture
def table():
    X, y = problem(0, 120, 1)
    return pd.DataFrame(
        {
            "x": X[:, 0],
            "y": abs(y),
            "s": list("abc") * 40,
            "g": np.arange(120) // 30,
            "day": pd.date_range("2020", periods=120),
        }
    )


def same_tables(a, b):
    for method in "tidy", "glance":
        ours, theirs = (nw.from_native(getattr(fit, method)()) for fit in (a, b))
        assert ours.schema == theirs.schema
        pd.testing.assert_frame_equal(ours.to_pandas(), theirs.to_pandas(), check_exact=True)


ESTIMATORS = {
    "ols": lambda t: mf.ols(
        "log(y) ~ bs(x, df=4) + C(s, contr.sum) + poly(day, 2) + np.tanh(x)", t, by="g", cov="HC3"
    ),
    "responses": lambda t: mf.ols(t[["x"]], t[["y"] * 1].join(t[["g"]]), weights=t["y"]),
    "windows": lambda t: mf.ols(
        "y ~ x", t, by="s", window=mf.Rolling("40d", on="day", step=2), min_obs=4
    ),
    "decay": lambda t: mf.ols("y ~ x", t, window=mf.Decay(9)),
    "polynomial": lambda t: mf.polynomial(t[["x"]], t["y"], 3, by=t["g"]),
    "glm": lambda t: mf.glm("y ~ x + s", t, "gamma", "log", by="g"),
    "robust": lambda t: mf.robust("y ~ x", t),
    "quantile": lambda t: mf.quantile("y ~ x", t, [0.3, 0.6], by="g"),
    "gls": lambda t: mf.gls("y ~ x", t, ar1="estimate"),
    "ridge": lambda t: mf.ridge("y ~ x", t, [1, 10]),
    "bayes": lambda t: mf.bayes("y ~ x", t),
    "tls": lambda t: mf.tls("y ~ x", t),
    "fama_macbeth": lambda t: mf.fama_macbeth("y ~ x", t, "g"),
}


@pytest.mark.parametrize("make", ESTIMATORS.values(), ids=ESTIMATORS)
def test_every_estimator_predicts_after_loading(reopen, table, make):
    fit = make(table)
    loaded = reopen(fit)
    same_tables(loaded, fit)
    close(loaded.predict(table), fit.predict(table), 0)
    assert loaded.summary() == fit.summary()


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_keys_keep_their_dtypes(reopen, convert, keys):
    X, y = problem(0, 24, 1)
    frame = convert({"x": X[:, 0], "y": y, "g": pd.Series(keys).take(np.arange(24) % 4).array})
    fit = mf.ols("y ~ x", frame, by="g")
    same_tables(reopen(fit), fit)
    close(reopen(fit).predict(frame), fit.predict(frame), 0)
    same_tables(mf.concat([fit[:1], fit[1:]]), fit)
    same_tables(mf.concat(fit), fit)


def test_cubes_shared_designs_and_curves(reopen):
    values = np.random.default_rng(0).normal(size=(6, 4, 5))
    cube = xr.DataArray(
        values, {"t": I6, "lat": ("lat", [1.0, 2, 3, 4], {"units": "°N"})}, ("t", "lat", "lon")
    )
    fit = mf.ols("t", cube, dim="t")
    xr.testing.assert_identical(reopen(fit).to_xarray(), fit.to_xarray())
    joined = mf.concat([mf.ols("t", part, dim="t") for part in (cube[:, :1], cube[:, 1:])])
    xr.testing.assert_identical(joined.to_xarray(), fit.to_xarray())
    curve = mf.curve_fit(line, I6, Y6)
    close(reopen(curve, model=line).predict(I6), curve.predict(I6), 0)
    with pytest.raises(ValueError, match="model="):
        reopen(curve).predict(I6)


def test_version_1_files_open():
    new = pd.DataFrame({"x": [7.0, 7.0], "s": ["a", "b"], "g": ["north", "south"]})
    for fit in mf.load(FIXTURES / "fit_v1.mf"), mf.load(FIXTURES / "accumulator_v1.mf").fit():
        assert fit.terms == ("intercept", "I(2 * x)", "s[T.b]") and fit.keys.tolist() == [
            "north",
            "south",
        ]
        close(fit.coef[:, 1], [SLOPE / 2, SLOPE])
        close(fit.predict(new), [23 / 21 + 7 * SLOPE, 2 * (23 / 21 + 7 * SLOPE) + 10])
        close(fit.df_resid, [9, 9])


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content.decode()) if name.endswith("json") else content)


def test_an_unknown_estimator_is_named(tmp_path):
    mf.ols(np.arange(5), [1, 3, 2, 5, 4]).save(path := tmp_path / "fit")
    rewrite(path, lambda text: text.replace('"ols"', '"oracle"'))
    with pytest.raises(ValueError, match=r"no mf\.oracle; a newer"):
        mf.load(path)


def test_foreign_truncated_damaged_and_newer_files(tmp_path):
    path = tmp_path / "fit.mf"
    mf.ols(*problem(0, 50, 20, 2)).save(path)
    whole = path.read_bytes()
    np.savez(tmp_path / "other.npz", a=I6)
    for content in (
        b"",
        b"a,b\n1,2",
        whole[:-30],
        whole[:500] + b"damage" + whole[506:],
        (tmp_path / "other.npz").read_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            mf.load(path)
    for change, message in [
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "version 99.*Upgrade"),
        (lambda text: text.replace("[50]", "[500]"), "shape"),
    ]:
        path.write_bytes(whole)
        rewrite(path, change)
        with pytest.raises(ValueError, match=message):
            mf.load(path)


@pytest.mark.parametrize(
    "code", ["print(x)", "np.load(x)", "x.__class__", "(lambda: x)()", "9 ** 9 ** 9 * x"]
)
def test_a_stored_formula_is_limited_to_known_transforms(tmp_path, table, code):
    mf.ols("y ~ np.abs(x)", table).save(tmp_path / "fit.mf")
    rewrite(tmp_path / "fit.mf", lambda text: text.replace("np.abs(x)", code))
    with pytest.raises(ValueError, match=r"saved formula may use only|4,096 bits"):
        mf.load(tmp_path / "fit.mf")


def test_a_failed_save_keeps_the_old_file(tmp_path, table):
    def halve(x):
        return x / 2

    mf.ols(I6, Y6).save(tmp_path / "fit.mf")
    with pytest.raises(ValueError, match=r"halve\(x\).*as a column"):
        mf.ols("y ~ halve(x)", table).save(tmp_path / "fit.mf")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.mf"]
    close(mf.load(tmp_path / "fit.mf").coef[1], SLOPE)


@pytest.mark.parametrize("axis", [0, 1])
def test_concat_along_the_batch_or_the_responses(axis):
    X, Y = problem(0, 7, 20, 2)[0], np.random.default_rng(0).normal(size=(7, 20, 40))
    cuts = [(X[:3], Y[:3]), (X[3:], Y[3:])] if axis == 0 else [(X, Y[..., :3]), (X, Y[..., 3:])]
    whole, joined = mf.ols(X, Y), mf.concat((mf.ols(*cut) for cut in cuts), axis)
    same_tables(joined, whole)
    same_bits(joined, whole, ("cov",))


@quiet
@pytest.mark.parametrize("window", [None, 10, mf.Rolling("9d", on="day", step=4)])
def test_concat_of_groups_and_windows(table, window):
    whole = mf.ols("y ~ x + s", table, by="g", window=window)
    joined = mf.concat(
        [mf.ols("y ~ x + s", part, by="g", window=window) for part in (table[:30], table[30:])]
    )
    same_tables(joined, whole)
    close(joined.predict(table, ahead=bool(window)), whole.predict(table, ahead=bool(window)), 0)


def test_concat_refuses_fits_that_mean_different_things(table):
    for fits, message in [
        ([mf.ols(I6, Y6), mf.robust(I6, Y6)], "estimators differ"),
        ([mf.ols("y ~ s", table[table["s"] != level]) for level in "ab"], "factor levels"),
        (
            [mf.ols("y ~ center(x)", part) for part in (table[:50], table[50:])],
            "learned transforms",
        ),
        ([], "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.concat(fits)


def test_periods_intervals_and_dates_as_keys_and_levels(reopen, table):
    for keys in (
        table["day"].dt.to_period("M"),
        pd.qcut(table["g"], 2),
        table["day"].dt.date[table["g"]].to_numpy(),
    ):
        frame = table.assign(g=keys)
        for fit in mf.ols("y ~ x", frame, by="g"), mf.ols("y ~ C(g)", frame):
            same_tables(reopen(fit), fit)
            close(reopen(fit).predict(frame), fit.predict(frame), 0)


def test_fits_of_different_responses_are_not_confused(table):
    with pytest.raises(ValueError, match="responses differ"):
        mf.concat([mf.ols("y ~ x", table), mf.ols("g ~ x", table)])
    both = mf.ols("y + g ~ x", table, by="s")
    close(both[:, 1].residuals(table), mf.ols("g ~ x", table, by="s").residuals(table))
    close(both[:, ::-1].residuals(table), both.residuals(table)[:, ::-1], 0)
