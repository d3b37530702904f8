"""What a formula computes: noise is no regressor, and each fit sees only its own rows."""

import pickle

import dask.dataframe as dd
import formulaic
import numpy as np
import pandas as pd
import pytest
from support import I6, Y6, close, quiet, same_bits

import manyfit as mf

ALIASED, PERFECT = mf.Status.ALIASED, mf.Status.PERFECT_FIT
UNITS = np.array([3, 7, 11, 13, 19, 23.0])
NOISY = [
    "log(price)",
    "np.log10(price)",
    "I(price - 0.99)",
    "I(1 - 1 / price)",
    "log(price / 0.99)",
    "log(revenue / units)",
    "I(log(revenue) - log(units))",
    "I(revenue - 0.99 * units)",
    "np.abs(price - 0.99)",
    "np.maximum(price - 0.99, 0)",
    "log(price / 0.99):units",
    "own(price)",
]
LEARNED = [
    "center(x)",
    "scale(x)",
    "poly(x, 3)",
    "bs(x, df=5)",
    "cr(x, df=4, constraints='center')",
]
WHOLE = ["I(x - x.mean())", "I(x / np.std(x, ddof=1))", "I(x - x[0])", "np.cumsum(x)", "capped(x)"]


def own(x):
    return np.log(x) * 3


def capped(x):
    return np.minimum(x, np.quantile(x, 0.9))


def prices(dtype=float, rows=24):
    units = np.resize(UNITS, rows).astype(dtype)
    revenue = np.round(0.99 * units.astype(float), 2).astype(dtype)
    frame = pd.DataFrame({"y": np.resize(Y6, rows), "units": units, "revenue": revenue})
    frame["price"] = revenue / units
    assert frame["price"].nunique() > 1
    return frame


@pytest.fixture
def mixed():
    """A constant price, beside a shop whose price varies."""
    real = prices().assign(price=np.random.default_rng(0).uniform(1, 3, 24), shop="real")
    real["revenue"] = real["price"] * real["units"]
    return pd.concat([prices().assign(shop="flat"), real], ignore_index=True)


@pytest.fixture
def panel():
    rng = np.random.default_rng(1)
    firm = np.repeat([0, 1, 2], 20)
    x = rng.normal(size=60) * (1 + firm) + 5 * firm
    columns = {"firm": np.array(list("abc"))[firm], "year": np.tile(np.arange(2000, 2020), 3)}
    return pd.DataFrame(columns | {"x": x, "y": x + rng.normal(size=60)})


@quiet
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "term",
    [
        *NOISY,
        *(term.replace("(x", "(price") for term in LEARNED),
        "scale(log(price))",
        "diff(price)",
        "lag(log(price))",
        "I(price - price.mean())",
        "I(price > price.mean())",
        "center(price):units",
    ],
)
def test_noise_is_no_regressor(term, dtype):
    frame = prices(dtype)
    fit = mf.ols(f"y ~ {term}", frame)
    assert fit.status == ALIASED and np.isnan(fit.coef[1:]).all()
    close(fit.predict(frame)[1:], fit.coef[0])


@quiet
@pytest.mark.parametrize("term", NOISY)
def test_noise_is_judged_in_each_group_window_and_stream(mixed, term):
    formula = f"y ~ {term}"
    shuffled = mixed.sample(frac=1, random_state=0)
    assert mf.ols(formula, shuffled, by="shop").status.tolist() == [ALIASED, 0]
    status = mf.ols(formula, mixed, window=6).status
    assert (status[5:24] == ALIASED).all() and not status[30:].any()
    if term != "own(price)":
        stream = mf.Accumulator(formula, by="shop")
        for start in range(0, 48, 4):
            stream.update(shuffled[start : start + 4])
        assert stream.fit().status.tolist() == [ALIASED, 0]


@quiet
def test_noise_in_other_models(mixed):
    flat = prices()
    lazy = dd.from_pandas(mixed, npartitions=3)
    assert mf.ols("y ~ log(price)", lazy, by="shop").compute().status.tolist() == [ALIASED, 0]
    assert np.isnan(mf.ols("y ~ units * log(price)", flat).coef[2:]).all()
    assert mf.ols("log(price) ~ units", flat).status == PERFECT
    assert (mf.ols("I(price - 0.99) ~ units", flat, window=8).status[7:] == PERFECT).all()
    two = flat.assign(price=flat["price"] * np.repeat([1, 2], 12))
    for term in "poly(price, 3)", "bs(price, df=5)", "cr(price, df=4)":
        assert mf.ols(f"y ~ {term}", two).rank == 2


@quiet
def test_terms_that_differ_by_noise_are_collinear():
    a, b, y = 1 + 1e-4 * np.random.default_rng(0).normal(size=(3, 30))
    frame = {"a": a, "b": b, "c": a * b, "y": y}
    for intercept in "1", "0":
        assert mf.ols(f"y ~ {intercept} + log(a) + log(b) + log(c)", frame).status == ALIASED
    assert mf.ols("log(c) ~ log(a) + log(b)", frame).status == PERFECT


@pytest.mark.parametrize(
    "term", ["log(x)", "I(x - 0.99)", "scale(x)", "poly(x, 2)", "bs(x, df=3)", "diff(x)"]
)
def test_small_variation_is_fitted(term):
    steps = np.array([0, 1, 3, 4, 8, 9])
    for x in 0.99 + 1e-12 * steps, (0.99 + 1e-4 * steps).astype(np.float32):
        assert mf.ols(f"y ~ {term}", {"x": x, "y": Y6}).status == 0


def test_exact_and_rare_variation_is_fitted():
    frame = pd.DataFrame({"t": 10**15 + I6.astype(int), "y": Y6})
    close(mf.ols("y ~ I(t - 10**15)", frame).coef, mf.ols(I6, Y6).coef)
    rare = pd.DataFrame({"x": np.ones(5000, np.float32), "y": np.resize(Y6, 5000)})
    rare.loc[77, "x"] = 2
    for term in "np.floor(x)", "log(x)", "I(x - 1)":
        assert mf.ols(f"y ~ {term}", rare).status == 0
    scales = pd.DataFrame(
        {"x": np.r_[1e15 * I6, 1e-15 * I6], "y": np.r_[Y6, Y6], "g": [0] * 6 + [1] * 6}
    )
    assert not mf.ols("y ~ I(x + x)", scales, by="g").status.any()


def test_center_is_learned_in_each_group():
    frame = {"y": Y6, "x": I6, "firm": list("aaabbb")}
    close(mf.ols("y ~ center(x)", frame, by="firm").coef[:, 0], [2, 16 / 3])


@pytest.mark.parametrize(
    "term",
    [
        *LEARNED,
        *WHOLE,
        "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
        "C(x > np.median(x))",
        "scale(lag(x))",
    ],
)
def test_a_group_learns_as_if_alone(panel, term):
    formula, rows = f"y ~ {term}", panel.sample(frac=1, random_state=0)
    fit = mf.ols(formula, rows, by="firm")
    joined = pickle.loads(pickle.dumps(mf.concat([fit[2:], fit[[1, 0]]])))
    for firm, part in rows.groupby("firm"):
        alone = mf.ols(formula, part)
        same_bits(fit.group(firm), alone)
        close(fit.group(firm).predict(part[["x"]]), alone.predict(part))
        for whole in fit, joined:
            close(whole.predict(rows)[rows["firm"] == firm], alone.predict(part))


@pytest.mark.parametrize(
    ("term", "idle"),
    [
        ("bs(x, df=5, knots=None, lower_bound=-9, upper_bound=30)", "knots=None, "),
        ("bs(x, df=5, knots=nothing, lower_bound=-9, upper_bound=30)", "knots=nothing, "),
        ("bs(x, knots=[6], lower_bound=None, upper_bound=30)", "lower_bound=None, "),
        ("poly(x, 2, raw=no)", ", raw=no"),
        ("poly(x, 2, raw=not True)", ", raw=not True"),
    ],
)
@quiet
def test_an_argument_that_is_none_or_false_leaves_a_transform_to_learn(panel, term, idle):
    nothing, no = None, False  # noqa: F841
    without = mf.ols(f"y ~ {term.replace(idle, '')}", panel, by="firm")
    same_bits(mf.ols(f"y ~ {term}", panel, by="firm"), without)
    with pytest.raises(ValueError, match="look ahead"):
        mf.ols(f"y ~ {term}", panel, window=20)


def test_a_variable_may_make_a_polynomial_raw(panel):
    yes = True  # noqa: F841
    fits = mf.ols("y ~ poly(x, 2, raw=yes)", panel, window=20)
    same_bits(fits, mf.ols("y ~ poly(x, 2, raw=True)", panel, window=20))


@pytest.mark.parametrize("term", LEARNED)
def test_what_groups_learn_is_kept_for_new_rows(convert, panel, term, tmp_path):
    fit = mf.ols(f"y ~ {term}", convert(panel), by="firm")
    fit[::-1].save(tmp_path / "fit.mf")
    new = pd.DataFrame({"firm": ["b", "new"], "x": 5.5})
    expected = mf.ols(f"y ~ {term}", panel[20:40]).predict(new[:1])[0]
    with pytest.warns(mf.FitWarning, match="group key"):
        close(mf.load(tmp_path / "fit.mf").predict(convert(new)), [expected, np.nan])


@pytest.mark.parametrize(
    "term",
    [
        "standardize(x) + scale(y, center=False, ddof=0)",
        "poly(x, 2, raw=True)",
        "bs(x, df=3, degree=1)",
        "bs(x, knots=[1, 6], degree=2, extrapolation='extend')",
        "bs(x, df=5, lower_bound=0, upper_bound=9, extrapolation='clip')",
        "bs(x, df=4, lower_bound=0, upper_bound=9, extrapolation='zero')",
        "0 + cr(x, knots=[2, 7])",
        "cr(x, df=4, constraints='center')",
        "0 + cc(x, df=4)",
    ],
)
def test_transforms_match_formulaic_on_new_rows(panel, term):
    panel["z"], new = np.sin(panel["x"]), pd.DataFrame({"x": [-9, 0.5, 4, 8, 30], "y": 1.0})
    new = new[1:4] if term == "bs(x, df=3, degree=1)" else new
    design = formulaic.model_matrix(term, panel)
    fit = mf.ols(f"z ~ {term}", panel)
    assert fit.terms == tuple(name.replace("Intercept", "intercept") for name in design)
    close(fit.coef, np.linalg.lstsq(design, panel["z"])[0], 1e-8)
    close(fit.predict(new), design.model_spec.get_model_matrix(new).to_numpy() @ fit.coef, 1e-8)


@quiet
@pytest.mark.parametrize("term", [*LEARNED, "capped(x)"])
def test_a_bad_group_spoils_no_other(panel, term):
    bad = pd.DataFrame({"firm": list("deeff"), "x": [1, np.nan, np.nan, 2, np.inf], "y": 1.0})
    fit = mf.ols(f"y ~ {term}", pd.concat([panel, bad]), by="firm")
    same_bits(fit[:3], mf.ols(f"y ~ {term}", panel, by="firm"))
    assert fit.status[3:].all()


def test_fama_macbeth_learns_in_each_period_and_lags_across_them(panel):
    panel = pd.concat([panel, panel.assign(firm=panel["firm"] + "2", x=panel["y"] ** 2)])
    by_year = panel.groupby("year")["x"]
    panel["z"] = (panel["x"] - by_year.transform("mean")) / by_year.transform("std")
    panel["before"] = panel.groupby("firm")["x"].shift()
    panel = panel.sample(frac=1, random_state=0)
    with pytest.warns(mf.FitWarning):
        fit = mf.fama_macbeth("y ~ scale(x) + lag(x, by=firm)", panel, "year")
        expected = mf.fama_macbeth("y ~ z + before", panel, "year")
    close(fit.coef, expected.coef)
    close(fit.predict(panel), expected.predict(panel))


@pytest.mark.parametrize(
    "term",
    [*WHOLE, "C(x > x.mean())", "C(np.where(x > np.median(x), 'hi', 'lo'))", "lag(x - x.mean())"],
)
def test_terms_that_read_all_rows_meet_the_same_guards(panel, term):
    fit = mf.ols(f"y ~ {term}", panel)
    close(fit.residuals(panel), panel["y"] - fit.predict(panel))
    with pytest.raises(ValueError, match="depends on all the rows"):
        fit.predict(panel[:59])
    with pytest.raises(ValueError, match="look ahead"):
        mf.ols(f"y ~ {term}", panel, window=9)
    with pytest.raises(ValueError, match="chunk"):
        mf.Accumulator(f"y ~ {term}").update(panel)


def lagged(panel, k):
    later = panel[["firm", "year", "x"]].assign(year=panel["year"] + k)
    return panel.merge(later.rename(columns={"x": "before"}), "left", ["firm", "year"])


@pytest.mark.parametrize("k", [1, 3, -1])
def test_a_lag_steps_through_the_tables_times(convert, panel, k, tmp_path):
    rows = lagged(panel.drop([4, 25, 26]).sample(frac=1, random_state=0), k)
    expected = mf.ols("y ~ before", rows)
    for term in f"lag(x, {k}, by=firm, on=year)", f"lag(x, k={k}, by=['firm'], on='year')":
        same_bits(fit := mf.ols(f"y ~ {term}", convert(rows)), expected)
    fit.save(tmp_path / "fit.mf")
    part = rows[rows["firm"] == "a"]
    close(mf.load(tmp_path / "fit.mf").predict(part), expected.predict(part))
    close(
        mf.ols(f"y ~ diff(x, {k}, on=year)", convert(rows), by="firm").coef,
        mf.ols("y ~ I(x - before)", rows, by="firm").coef,
    )


def test_lags_on_dask_are_as_in_memory(panel):
    rows = panel.drop([4, 25, 47]).sample(frac=1, random_state=0)
    for formula, by in ("y ~ lag(x, on=year)", "firm"), ("y ~ diff(x, by='firm', on=year)", None):
        lazy = mf.ols(formula, dd.from_pandas(rows, npartitions=4, sort=False), by=by)
        close(lazy.compute().coef, mf.ols(formula, rows, by=by).coef)


def test_cov_never_orders_a_lag(panel):
    rows = panel.sample(frac=1, random_state=0)
    fit = mf.ols("y ~ lag(x)", rows, by="firm", cov=mf.HAC(1, on="year"))
    plain = mf.ols("y ~ lag(x)", rows, by="firm")
    close(fit.coef, plain.coef)
    close(fit.predict(rows), plain.predict(rows))


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("lag(x)", {"cov": mf.HAC(1, on="year")}),
        ("diff(x)", {"window": mf.Expanding("year")}),
        ("lag(x, on=year)", {}),
    ],
)
def test_a_lag_refuses_tied_times(panel, term, options):
    with pytest.raises(ValueError, match="by="):
        mf.ols(f"y ~ {term}", panel, **options)


@pytest.mark.parametrize("cell", ["-", "1,5", "n/a", "$5", "12%", " ", "", "oops", "<0.1", "7"])
def test_numbers_in_text_are_refused(convert, cell):
    frame = convert({"y": Y6, "x": ["7", "8", cell, "9", "10", "11"]})
    for formula in "y ~ x", "x ~ y", "y ~ log(x)":
        with pytest.raises(ValueError, match="numbers as text") as caught:
            mf.ols(formula, frame)
        assert "'x'" in str(caught.value) and (cell == "7" or repr(cell) in str(caught.value))


@quiet
def test_labels_stay_factors():
    def terms(term, cells):
        return len(
            mf.ols(f"y ~ {term}", pd.DataFrame({"y": np.resize(Y6, len(cells)), "x": cells})).terms
        )

    mixed = [1.5, 2.0, "-", 1.5]
    with pytest.raises(ValueError, match="'-'"):
        terms("x", mixed)
    assert terms("C(x)", mixed) == terms("C(x)", ["1", "2", "-"]) == 3
    assert terms("x", pd.Categorical(["1", "2", "3"])) == terms("x", ["01", "02", "10"]) == 3
    assert terms("x", ["1", "2", "3+"] * 4) == terms("x", ["a", "b", "-"]) == 3
    assert terms("x", [*map(str, range(1, 23)), "X", "Y"] * 3) == 24


@pytest.mark.parametrize(
    ("terms", "advice"), [("x + (1 | firm)", "by="), ("(x || firm)", "C\\(g\\)")]
)
def test_other_packages_syntax_gets_advice(panel, terms, advice):
    with pytest.raises(ValueError, match=advice):
        mf.ols(f"y ~ {terms}", panel)


def _monthly():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.repeat([1, 2], 50), "t": np.tile(np.arange(50), 2)})
    return frame.assign(x=rng.normal(size=100), y=rng.normal(size=100)).drop(index=[20, 77])


def test_a_list_of_lags_is_each_of_them(tmp_path):
    frame = _monthly().sample(frac=1, random_state=0)
    fit = mf.ols("y ~ lag(x, [1, 2, 12], on=t)", frame, by="g")
    apart = mf.ols("y ~ lag(x, 1, on=t) + lag(x, 2, on=t) + lag(x, 12, on=t)", frame, by="g")
    assert fit.terms[-1] == "lag(x, [1, 2, 12], on=t)[12]"
    close(fit.stderr, apart.stderr)
    fit.save(tmp_path / "fit.mf")
    close(mf.load(tmp_path / "fit.mf").predict(frame), apart.predict(frame))


def test_fourier_terms_are_sines_and_cosines(tmp_path):
    frame = _monthly()
    fit = mf.ols("y ~ fourier(t, 12, 2)", frame)
    waves = [f"{wave}({j} * np.pi * t / 6)" for j in (1, 2) for wave in ("sin", "cos")]
    apart = mf.ols("y ~ " + " + ".join(waves), frame)
    assert fit.terms[1:3] == ("fourier(t, 12, 2)[sin1]", "fourier(t, 12, 2)[cos1]")
    close(fit.coef, apart.coef)
    close(fit.marginal_effects(frame, "t").estimate, apart.marginal_effects(frame, "t").estimate)
    fit.save(tmp_path / "fit.mf")
    close(mf.load(tmp_path / "fit.mf").predict({"t": 100.5}), apart.predict({"t": 100.5}))
    dated = frame.assign(t=pd.Timestamp("1970") + pd.to_timedelta(frame["t"], "D"))
    close(mf.ols("y ~ fourier(t, 12, k=2)", dated, window=98).coef[-1], fit.coef)
    with pytest.warns(mf.FitWarning, match=r"sin2\] is 0"):
        assert mf.ols("y ~ fourier(t, 4, 2)", frame).rank == 4


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("lag(x, [1, 1])", "different ones"),
        ("lag(x, [])", "different ones"),
        ("lag(x, [1, 2.5])", "whole number"),
        ("diff(x, [1, 2])", "one k"),
        ("fourier(t)", "period="),
        ("fourier(t, '1y')", "positive number"),
        ("fourier(t, 12, 0)", "whole number"),
    ],
)
def test_bad_lags_and_periods_are_refused(term, message):
    with pytest.raises(ValueError, match=message):
        mf.ols(f"y ~ {term}", _monthly())
