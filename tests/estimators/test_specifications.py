"""Each subset of the controls equals its own fit on the common rows."""

import pickle

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from support import quiet

import manyfit as mf

PER_TERM = "coef", "stderr", "pvalue", "estimable", "df_terms"
PER_FIT = "status", "nobs", "rank", "df_resid", "r2", "r2_adj", "sigma", "aic", "bic"


def table(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, 9)) + 0.7 * rng.normal(size=(rows, 1))
    frame = pd.DataFrame(values, columns=[*"xabcdefz", "y"])
    frame["y"] += 0.5 * frame["x"] + frame["b"]
    for name, levels in (
        ("g", "pqr"),
        ("h", "uv"),
        ("k", "mn"),
        ("firm", range(10)),
        ("t", range(6)),
    ):
        frame[name] = rng.permutation(np.resize(list(levels), rows))
    return frame.assign(w=rng.uniform(0.5, 2, rows), n=rng.integers(0, 4, rows))


def with_controls(formula, controls, subset):
    main, bar, effects = formula.partition("|")
    return (
        " + ".join([main, *(c for j, c in enumerate(controls) if subset >> j & 1)]) + bar + effects
    )


def assert_own_fits(formula, frame, controls, common=None, rtol=1e-9, step=1, **options):
    fit = mf.specifications(formula, frame, controls, **options)
    assert fit.shape[-1] == 2 ** len(controls)
    limits = fit.conf_int()
    for subset in range(0, fit.shape[-1], step):
        text = with_controls(formula, controls, subset)
        own = mf.ols(text, frame if common is None else common, **options)
        terms = [own.terms.index(term) for term in fit.terms]
        pairs = {name: getattr(own, name)[..., terms] for name in PER_TERM}
        pairs |= {name: getattr(own, name) for name in PER_FIT}
        pairs |= {n: getattr(own, n) for n in ("r2_within", "dropped", "clusters") if n in dir(own)}
        for name, wanted in pairs.items():
            found = np.take(getattr(fit, name), subset, len(fit.shape) - 1)
            atol = 1e-14 * name.startswith(("r2", "coef"))
            np.testing.assert_allclose(found, wanted, rtol, atol, err_msg=f"{name} of {text}")
        wanted = own.conf_int()[..., terms, :]
        np.testing.assert_allclose(
            limits[..., subset, :, :], wanted, 100 * rtol, 1e-14, err_msg=text
        )
    return fit


def test_subsets_are_numbered_by_bits_and_agree_with_statsmodels():
    frame = table()
    controls = ["b", "c", "C(g)", "d"]
    fit = mf.specifications("y ~ x + a", frame, controls=controls)
    assert fit.terms == ("intercept", "x", "a")
    assert fit.keys.dtype.names == fit.controls == tuple(controls)
    for subset in range(16):
        assert fit.keys[subset].tolist() == tuple(bool(subset >> j & 1) for j in range(4))
        own = smf.ols(with_controls("y ~ x + a", controls, subset), frame).fit()
        terms = ["Intercept", "x", "a"]
        found = fit[subset]
        np.testing.assert_allclose(found.coef, own.params[terms], 1e-11)
        np.testing.assert_allclose(found.pvalue, own.pvalues[terms], 1e-9)
        np.testing.assert_allclose(found.cov, own.cov_params().loc[terms, terms], 1e-10)
        np.testing.assert_allclose([found.r2, found.bic], [own.rsquared, own.bic], 1e-11)


@pytest.mark.parametrize(
    ("formula", "controls"),
    [
        ("y ~ x + a", ["b"]),
        ("y ~ 1", ["b", "c"]),
        ("y ~ x", ["b", "c", "d", "e", "cr(z, df=3)", "C(g, contr.sum)"]),
        ("y ~ x * h", ["b + c", "np.exp(d)", "x:g"]),
        ("y ~ x", ["b:g", "c", "g:h", "b", "h", "g"]),
        ("y ~ x", ["g:h", "h:k", "k:g", "k"]),
        ("y ~ 0 + x", ["b", "g", "c", "h"]),
        ("y ~ x", ["z", "cr(z, df=3)", "b", "cc(c, df=3)"]),
        ("y ~ 0 + g", ["b", "h"]),
        ("y + z ~ x", ["b", "c", "d", "g"]),
        ("y ~ x + a | firm + t", ["b", "c", "d", "g"]),
    ],
)
@quiet
def test_any_term_is_coded_as_in_its_own_formula(formula, controls):
    assert_own_fits(formula, table(), controls, step=1 + 2 * (len(controls) > 4))


@pytest.mark.parametrize("effects", ["", " | firm"])
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w", "by": "h"},
        {"freq_weights": "n", "weights": "w"},
        {"cov": "HC3", "weights": "w"},
        {"cov": "HC1", "tests": "textbook", "by": "h", "freq_weights": "n"},
        {"cov": mf.Cluster("firm")},
        {"cov": mf.Cluster("t", kind="CR2")},
        {"cov": mf.Cluster("firm", "t")},
        {"cov": mf.HAC(2)},
    ],
    ids=str,
)
@quiet
def test_options_and_gaps(options, effects):
    frame = table(120)
    frame.loc[[3, 50], "b"] = frame.loc[7, "x"] = frame.loc[90, "g"] = np.nan
    common = frame.assign(y=frame["y"].where(frame.notna().all(axis=1)))
    formula = "y ~ x + a + x:a" + effects
    fit = assert_own_fits(formula, frame, ["b", "g"], common, **options)
    own = mf.ols(with_controls(formula, ["b", "g"], 3), common, **options)
    for hypothesis in "x = a", "x = 0, a = 0.1":
        np.testing.assert_allclose(
            fit.test(hypothesis).stat[..., 3], own.test(hypothesis).stat, 1e-9
        )
    np.testing.assert_allclose(fit.test("x, a").pvalue[..., 3], own.test("x, a").pvalue, 1e-8)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize(
    "hard",
    [
        lambda f: f.b + 1e-3 * f.z,
        lambda f: f.b + 1e-9 * f.z,
        lambda f: f.x + 1e-7 * f.z,
        lambda f: f.b + f.c,
        lambda f: (f.b + f.c).astype(np.float32),
        lambda f: f.b + 1,
        lambda f: f.a - f.b,
        lambda f: 0 * f.b,
        lambda f: f.y - f.b,
        lambda f: f.z + 1e9,
        lambda f: f.z * 1e200,
        lambda f: f.z * 1e-200,
        lambda f: f.z.where(f.index != 5, np.inf),
    ],
)
@quiet
def test_a_hard_control_is_judged_as_ols_judges_it(hard, cov):
    frame = table()
    frame["hard"] = hard(frame)
    assert_own_fits("y ~ x + a", frame, ["b", "c", "hard"], rtol=1e-6, cov=cov)


@quiet
def test_nearly_collinear_controls_keep_their_digits():
    frame = table().assign(e=lambda f: f.b + 1e-4 * f.e, f=lambda f: f.c + 1e-8 * f.f)
    frame["d"] = frame.b + 1e-12 * frame.d
    assert_own_fits("y ~ x", frame, list("bcdef"), rtol=1e-10)


def test_nearly_collinear_controls_agree_with_sixty_digits():
    frame = table(20).assign(c=lambda f: f.b + 1e-8 * f.c + 1e3)
    fit = mf.specifications("y ~ x", frame, ["b", "c"])[3]
    with mpmath.workdps(60):
        X = mpmath.matrix(frame.assign(one=1.0)[["one", "x", "b", "c"]].to_numpy().tolist())
        y = mpmath.matrix(frame["y"].tolist())
        inverse = (X.T * X) ** -1
        coef = inverse * X.T * y
        sigma = mpmath.norm(y - X * coef) / mpmath.sqrt(20 - 4)
        exact = [(float(coef[j]), float(sigma * mpmath.sqrt(inverse[j, j]))) for j in range(2)]
    np.testing.assert_allclose(np.column_stack([fit.coef, fit.stderr]), exact, 1e-12)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | h"])
@quiet
def test_more_controls_than_rows(formula):
    fit = assert_own_fits(formula, table(5), list("bcdef"), rtol=1e-7)
    assert_own_fits(formula, table(3).assign(n=[1, 2, 1]), list("bcd"), freq_weights="n")
    assert_own_fits(formula, table(7), ["cr(b, df=3)", "cr(c, df=3)"], rtol=1e-7)
    assert fit.status[0] == 0 and fit.status[-1] != 0


@quiet
def test_controls_that_effects_absorb_or_that_lack_a_level():
    frame = table().assign(size=lambda f: f.firm * 0.1, big=lambda f: f.firm > 4)
    assert_own_fits("y ~ x | firm", frame, ["size", "b", "big"])
    frame.loc[(frame.h == "u") & (frame.g == "p"), "g"] = "q"
    assert_own_fits("y ~ x", frame, ["g", "b"], by="h")
    assert_own_fits("y ~ g", frame, ["x", "b"], by="h")


def test_one_warning_names_the_subsets_and_a_bad_group_spoils_no_other():
    frame = table()
    frame.loc[frame.h == "u", "w"] = -1.0
    with pytest.warns(mf.FitWarning, match="4 of 8 fits.*\n.*h='u' subset=0;") as caught:
        fit = mf.specifications("y ~ x", frame, ["b", "c"], by="h", weights="w")
    assert len(caught) == 1
    alone = mf.specifications("y ~ x", frame[frame.h == "v"], ["b", "c"], weights="w")
    np.testing.assert_allclose(fit.group("v").pvalue, alone.pvalue, 1e-11)
    assert fit.keys[1, 2].tolist() == ("v", False, True)
    assert np.isnan(fit.average().estimate[0]).all()
    np.testing.assert_allclose(fit.average().group("v").conf_int(), alone.average().conf_int())


def many_controls(count, rows=80):
    values = np.random.default_rng(1).normal(size=(count + 2, rows))
    controls = [f"c{j}" for j in range(count)]
    return dict(zip(["y", "x", *controls], values + values[0] / 2, strict=True)), controls


def test_threads_do_not_change_a_bit():
    frame, controls = many_controls(16)
    one = assert_own_fits("y ~ x", frame, controls, step=4099, threads=1)
    assert np.array_equal(one.pvalue, mf.specifications("y ~ x", frame, controls, threads=3).pvalue)


def test_tables_selection_and_storage(tmp_path):
    frame = pl.from_pandas(table().drop(columns=["g", "h", "k"]).rename(columns={"b": "b - $c"}))
    fit = mf.specifications("y ~ x + C(t)", frame.lazy(), ["b - $c", "scale(c)"], cov="HC1")
    tidy = fit.tidy()
    assert tidy.columns[:4] == ["subset", "b - $c", "scale(c)", "term"]
    assert tidy.filter(term="x")["scale(c)"].to_list() == [False, False, True, True]
    chosen = fit[fit.keys["b - $c"]]
    assert chosen.glance()["subset"].to_list() == [1, 3]
    assert chosen[1].keys.tolist() == (True, True)
    assert fit.to_xarray()["coef"].shape == (4, 7)
    assert "subset=3" in fit.summary()
    own = mf.ols("y ~ x + C(t) + scale(c)", frame, cov="HC1")
    np.testing.assert_allclose(fit.test("t").pvalue[2], own.test("t").pvalue)
    fit.save(tmp_path / "fit.mf")
    for copy in mf.load(tmp_path / "fit.mf"), pickle.loads(pickle.dumps(fit)):
        assert copy.tidy().equals(tidy)
        assert copy.average().tidy().equals(fit.average().tidy())
    with pytest.raises(AttributeError, match="does not define predict"):
        fit.predict(frame)


def test_the_average_adds_the_variance_between_models():
    frame = table()
    controls = ["c", "d", "g"]
    fits = [smf.ols(with_controls("y ~ x", controls, k), frame).fit() for k in range(8)]
    coef, stderr, bic = np.array([(f.params["x"], f.bse["x"], f.bic) for f in fits]).T
    weights = np.exp(-bic / 2) / np.exp(-bic / 2).sum()
    mean = weights @ coef
    error = np.sqrt(weights @ (stderr**2 + coef**2) - mean**2)
    textbook = mf.specifications("y ~ x", frame, controls, tests="textbook").average().term("x")
    found = mf.specifications("y ~ x", frame, controls).average().term("x")
    assert isinstance(found, mf.Estimate)
    for own in found, textbook:
        np.testing.assert_allclose([own.estimate, own.stderr], [mean, error], 1e-9)
    limits = np.array([textbook.conf_int(), fits[-1].conf_int().loc["x"]])
    np.testing.assert_allclose(found.conf_int(), [limits.min(), limits.max()])
    np.testing.assert_allclose(found.pvalue, max(textbook.pvalue, fits[-1].pvalues["x"]))


@quiet
def test_the_average_skips_fits_without_the_term_and_prefers_perfect_ones():
    frame = table().assign(twin=lambda f: 2 * f.x, exact=lambda f: 3 * f.x + f.b)
    fit = mf.specifications("y ~ x", frame, ["b", "twin"])
    np.testing.assert_allclose(fit.average().estimate[1], fit[:2].average().estimate[1])
    perfect = mf.specifications("exact ~ x", frame, ["b", "c"]).average()
    np.testing.assert_allclose([perfect.estimate[1], perfect.stderr[1]], [3, 0], atol=1e-12)


def test_groups_are_never_averaged_together():
    fit = mf.specifications("y ~ x", table(), ["b", "c"], by="h")
    assert fit[:, [1, 3]].average().estimate.shape == (2, 2)
    for mixed in fit[fit.keys["b"]], fit[:, 0], fit[0, 0]:
        with pytest.raises(ValueError, match="along the last axis"):
            mixed.average()


@pytest.mark.parametrize(
    ("formula", "controls", "options", "message"),
    [
        ("y ~ x", "b", {}, "takes a list"),
        ("y ~ x", {"b", "c"}, {}, "takes a list"),
        ("y ~ x", [], {}, "is empty"),
        ("y ~ x", ["x"], {}, "in the formula too"),
        ("y ~ x", ["b:c", "c * b"], {}, "in the control 'b:c' too"),
        ("y ~ x", ["y"], {}, "has the response"),
        ("y ~ x", ["b - 1"], {}, "must be terms to add"),
        ("y ~ x", ["b | firm"], {}, "must be terms to add"),
        ("y ~ x", ["offset(b)"], {}, "must be terms to add"),
        ("y ~ x", ["b +"], {}, "is no term"),
        ("y ~ x", ["nowhere"], {}, "nowhere"),
        ("y ~ x:g", ["x"], {}, "changes the columns of x:g"),
        ("y ~ 1 | firm", ["b"], {}, "no term to report"),
        ("y ~ x", ["b"], {"window": 9}, "takes no window"),
        (np.ones((60, 1)), ["b"], {}, "takes a formula"),
        ("y ~ x", [f"c{j}" for j in range(45)], {}, "35,184,372,088,832 fits of 45 controls"),
        ("y ~ x", [f"c{j}" for j in range(2000)], {}, r"2\*\*2000 subsets"),
    ],
)
def test_a_bad_call_is_refused(formula, controls, options, message):
    with pytest.raises((TypeError, ValueError, KeyError, MemoryError), match=message):
        mf.specifications(formula, table(), controls, **options)


@pytest.mark.parametrize("count", [3, 12])
def test_the_curve_is_in_order_above_its_controls(count):
    frame, controls = many_controls(count)
    fit = mf.specifications("y ~ x", frame, controls)
    curve, strips = mf.plot.specifications(fit, axes=Figure().subplots(2))
    order = np.argsort(fit.coef[:, 1])
    ranks, heights = curve.lines[0].get_data()
    assert np.array_equal(heights, fit.coef[order[ranks - 1], 1])
    assert ranks[-1] == len(fit) and len(ranks) <= 257
    shares = strips.collections[2].get_array().ravel()
    assert np.array_equal(shares, fit.keys["c1"][order].reshape(len(shares), -1).mean(axis=1))
    with pytest.raises(ValueError, match=r"fit\.group"):
        mf.plot.specifications(fit[None])
