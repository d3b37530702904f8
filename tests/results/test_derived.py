"""Wide and keyed tables, functions of coefficients, marginal effects, and fits side by side."""

import html.parser

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import special, stats
from support import close, problem, quiet, sales, with_ones

import manyfit as mf

pytestmark = quiet


def test_wide_and_keyed_tables(convert):
    frame = convert(sales())
    fit = mf.ols("y ~ x", frame, by="store")

    def plain(table):
        return table if isinstance(table, pd.DataFrame) else table.to_pandas()

    wide = plain(fit.tidy(wide=True))
    close(
        wide[["coef_x", "stderr_intercept", "r2"]], np.c_[fit.coef[:, 1], fit.stderr[:, 0], fit.r2]
    )
    band, checks = fit.predict_interval(frame), fit.diagnostics(frame)
    for table, name, values in (
        (band.tidy(), "upper", band.upper),
        (checks.tidy(), "leverage", checks.leverage),
    ):
        assert (
            type(table) is type(fit.tidy())
            and plain(table).store.fillna("").tolist() == sales().store.fillna("").tolist()
        )
        close(plain(table)[name], values)
    close(plain(checks.glance()).breusch_pagan_pvalue, checks.breusch_pagan.pvalue)


def test_tables_of_a_stacks_predictions():
    X, y = problem(0, 3, 9, 2)
    band = mf.ols(X, np.dstack([y, -y])).predict_interval(X[0, :4])
    close(band.tidy().set_index(["fit", "row", "response"]).lower[2, 3, 1], band.lower[2, 3, 1])


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_a_function_of_the_coefficients(cov):
    X, y = problem(1, 5, 40, 2)
    fits = mf.ols(X, y, cov=cov, tests="textbook")
    found, (_, a, b) = fits.derive(lambda x2, x1: x1 / np.exp(x2)), fits.coef.T
    slopes = np.c_[0 * a, np.exp(-b), -a * np.exp(-b)]
    stderr = np.sqrt(np.einsum("fj,fjk,fk->f", slopes, fits.cov, slopes))
    close([found.estimate, found.stderr], [a / np.exp(b), stderr])
    close(found.conf_int(0.9), np.transpose(stats.t.interval(0.9, 37, found.estimate, stderr)))
    close(found.tidy().pvalue, 2 * stats.t.sf(abs(found.estimate / stderr), 37))
    close(fits.derive(lambda a, b, c: b - c).pvalue, fits.test("x1 = x2").pvalue)
    close(fits.derive(lambda a: 2 * a, ["x2"]).stderr, 2 * fits.stderr[:, 2])
    assert np.isnan(mf.ols(X[0][:, [0, 0]], y[0]).derive(lambda x1: x1).estimate)
    with pytest.raises(ValueError, match="pass terms="):
        fits.derive(lambda a, b: a / b)
    with pytest.raises(ValueError, match="x1 by its name, and Intercept is no term"):
        fits.derive(lambda x1, Intercept, x2: Intercept / x1)


def test_the_peak_of_a_polynomial():
    x = np.linspace(1000, 1010, 30)
    y = np.random.default_rng(0).normal(size=30) - (x - 1004) ** 2
    peak = mf.polynomial(x, y, 2).derive(lambda a, b, c: -b / (2 * c))
    curve = mf.curve_fit(lambda x, top, at, bend: top + bend * (x - at) ** 2, x, y, [0, 1004, -1])
    close([peak.estimate, peak.stderr], [curve.coef[1], curve.stderr[1]], 1e-6)


@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_marginal_effects_give_what_statsmodels_gives(cov):
    X, y = problem(2, 300, 2)
    levels, kind = np.digitize(y, [0, 2]), cov.replace("classical", "nonrobust")
    for fit, model in (
        (mf.glm(X, y > 1, "binomial", cov=cov), sm.Logit(y > 1, with_ones(X))),
        (mf.multinomial(X, levels, cov=cov), sm.MNLogit(levels, with_ones(X))),
    ):
        found, expected = fit.marginal_effects(X), model.fit(disp=0, cov_type=kind).get_margeff()
        close(
            [found.estimate, found.stderr],
            [expected.margeff.ravel(), expected.margeff_se.ravel()],
            1e-4,
        )
    assert found.terms[:2] == ("0:x1", "1:x1")


def test_marginal_effects_through_transforms_and_interactions(convert):
    frame = sales().dropna()
    fits = mf.glm("I(y > 1) ~ x * season + log(price)", convert(frame), "binomial", by="store")
    found, rows = fits.marginal_effects(convert(frame)), frame[frame.store == "b"]
    fit = fits.group("b")
    assert found.terms == ("x", "season[spring - autumn]", "season[winter - autumn]", "price")

    def effects(b):
        b = dict(zip(fit.terms, b, strict=True))

        def parts(season):
            level, slope = (
                np.array([b.get(f"{lead}season[T.{s}]", 0) for s in season]) for lead in ("", "x:")
            )
            return special.expit(
                b["intercept"]
                + level
                + (b["x"] + slope) * rows.x
                + b["log(price)"] * np.log(rows.price)
            ), b["x"] + slope

        (p, slope), (autumn, spring, winter) = (
            parts(rows.season),
            (parts([s])[0] for s in ("autumn", "spring", "winter")),
        )
        return np.mean(
            [
                p * (1 - p) * slope,
                spring - autumn,
                winter - autumn,
                p * (1 - p) * b["log(price)"] / rows.price,
            ],
            axis=1,
        )

    slopes = sm.tools.numdiff.approx_fprime(fit.coef, effects, centered=True)
    close(
        [found.estimate[1], found.stderr[1]],
        [effects(fit.coef), np.sqrt(np.diag(slopes @ fit.cov @ slopes.T))],
        1e-4,
    )
    assert len(found.tidy()) == 4 * len(fits)


def test_a_linear_models_effects_are_its_terms():
    frame = sales().assign(far=lambda own: own.x + 1e7)
    for formula, options in (
        ("y ~ far + day + C(price > 5)", {}),
        ("y ~ far + day | season", {"cov": mf.Cluster("season")}),
    ):
        fit = mf.ols(formula, frame, **options)
        found = fit.marginal_effects(frame, ["far", "day"])
        close(
            [found.estimate, found.stderr, found.pvalue],
            [
                [getattr(fit.term(k), name) for k in found.terms]
                for name in ("coef", "stderr", "pvalue")
            ],
            1e-4,
        )
    sparse = mf.lasso("y ~ x", frame, 0.1)
    close(sparse.marginal_effects(frame).tidy()[["estimate", "stderr"]], [[sparse.coef[1], np.nan]])
    with pytest.raises(ValueError, match="some of the model's: x"):
        sparse.marginal_effects(frame, "price")


def test_fits_side_by_side_keep_names_as_text():
    name = "<b>a|b</b> & 5% _x_ \\end{tabular} [$]\n#"
    frame = pl.DataFrame({name: sales().x, "price": sales().price})
    fits = (
        mf.ols(frame[:, :1], sales().y),
        mf.robust(frame, sales().y),
        mf.lasso(frame, sales().y, 0.1),
    )
    found, texts = mf.table(*fits, names=[name, "b", "c"]), []
    assert (
        found.body[2][1:3] == [f"{fit.coef[1]:.3f}***" for fit in fits[:2]]
        and found.body[4][1] == ""
    )
    assert found.body[3][1:] == [*(f"({fit.stderr[1]:.3f})" for fit in fits[:2]), ""]
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.feed(found.to_html())
    assert (
        texts.count(name.replace("\n", " ")) == 2
        and len({*map(len, str(found).split("\n")[:3])}) == 1
    )
    assert r"\<b\>a\|b\</b\> \& 5% \_x\_ \\end{tabular} \[\$\] \#" in found.to_markdown()
    latex = found.to_latex()
    assert (
        r"\& 5\% \_x\_ \textbackslash{}end\{tabular\} {[}\${]} \#" in latex
        and latex.count("\\end{") == 1
    )
    with pytest.raises(ValueError, match="single fits"):
        mf.table(mf.ols("y ~ x", sales(), by="store"))


def visits():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(240, 3)), columns=["x", "z", "y"])
    return rows.assign(s=list("abc") * 80, b=rows.z > 0, g=np.arange(240) // 12)


def test_marginal_effects_count_frequencies():
    rows = visits().assign(copies=lambda d: 1 + 9 * (d.x > 1))
    fit = mf.ols("y ~ x + I(x**2)", rows, freq_weights="copies")
    repeated = rows.loc[rows.index.repeat(rows.copies)].drop(columns="copies")
    expected = fit.coef[1] + 2 * fit.coef[2] * repeated.x.mean()
    for given in rows, repeated:
        close(fit.marginal_effects(given).estimate, [expected], 1e-6)


def test_marginal_effects_contrast_the_fitted_levels():
    fit = mf.ols("y ~ s + b + C(g)", rows := visits())
    effects = fit.marginal_effects(rows.tail(1), ["s", "b"])
    assert effects.terms == ("s[b - a]", "s[c - a]", "b[True - False]")
    close(effects.estimate, fit.coef[1:4])
    close(fit.marginal_effects(rows.tail(1), "g").estimate, fit.coef[4:])


@pytest.mark.parametrize("term", ["I(g > 1)", "C(z > 0)", "np.floor(z)", "I(g // 2)"])
def test_a_threshold_has_no_slope(term):
    fit = mf.ols(f"y ~ x + {term}", rows := visits())
    with pytest.raises(ValueError, match="may jump"):
        fit.marginal_effects(rows)
    close(fit.marginal_effects(rows, "x").estimate, fit.coef[1:2])


def test_marginal_effects_claim_no_more_than_is_known():
    rows = visits().assign(treated=lambda d: 1.0 * (d.g < 2))
    effects = mf.ols("y ~ x * s | s", rows).marginal_effects(rows)
    assert np.isnan(effects.stderr).tolist() == [False, True, True]
    fit = mf.ols("y ~ x + treated", rows, cov=mf.Cluster("g", kind="CR2"))
    close(fit.marginal_effects(rows).pvalue, fit.pvalue[1:], 1e-6)
