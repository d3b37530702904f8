"""What warnings, summaries and records tell a reader."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import I6, Y6, problem, quiet

import manyfit as mf

SPOILT = np.where(I6 == 4, np.inf, I6)
TABLE = pd.DataFrame({"y": np.r_[Y6, Y6], "x": np.r_[I6 + 1, I6], "shop": np.repeat(["a", "b"], 6)})
WARNINGS = {
    "x2 has an infinite": lambda: mf.ols(np.c_[I6, SPOILT], Y6),
    "y has an infinite": lambda: mf.ols(I6, SPOILT),
    r"response=1 \(the response has": lambda: mf.ols(I6, np.c_[Y6, SPOILT]),
    r"fit=1 \(x1 has": lambda: mf.ols(np.stack([I6, SPOILT])[..., None], Y6),
    r"row=4; row=5 \(x1 has": lambda: mf.ols(SPOILT, Y6, window=mf.Rolling(3)),
    "x has an infinite": lambda: mf.polynomial(SPOILT, Y6, 2),
    "w has a negative": lambda: mf.ols("y ~ x", TABLE.assign(w=TABLE["x"] - 1), weights="w"),
    r"shop='b' \(log\(x\) is .* domain": lambda: mf.ols("y ~ log(x)", TABLE, by="shop"),
    "y is outside 0 to 1": lambda: mf.glm(I6, Y6, "binomial"),
    "y has a negative value": lambda: mf.glm(I6, Y6 - 2, "poisson"),
    "offset has an infinite": lambda: mf.glm(I6, Y6, "poisson", offset=SPOILT),
    "x2 is a column of ones.*intercept=False": lambda: mf.ols(np.c_[I6, np.ones(6)], Y6),
    "x1 is a column of ones": lambda: mf.Accumulator().update(np.c_[np.ones(6), I6], Y6).fit(),
    "x1 is a column of": lambda: mf.glm(np.c_[np.ones(6), I6], Y6, "poisson"),
    "x2 depends on the terms before": lambda: mf.ols(np.c_[I6, 1 - I6], Y6),
}


@pytest.mark.parametrize("cause", WARNINGS)
def test_a_warning_names_the_column_and_the_cause(cause):
    with pytest.warns(mf.FitWarning, match=cause):
        WARNINGS[cause]()


@quiet
def test_a_summary_marks_the_terms_that_are_not_estimable():
    fit = mf.ols(np.c_[I6, 2 * I6], Y6)
    marked = [line.split()[0] for line in fit.summary().splitlines() if "not estimable" in line]
    assert marked == ["x1", "x2"] and fit._repr_html_().count("not estimable") == 2
    assert "not estimable in 20" in mf.ols(np.c_[I6, 2 * I6], np.tile(Y6, (20, 1)).T).summary()


def test_a_summary_of_a_few_fits_shows_each():
    text = mf.ols("y ~ x", TABLE, by="shop").summary()
    assert "shop='b'" in text and text.count("0.262381") == 2 and "median" not in text


def test_a_clustered_summary_shows_its_clusters_and_degrees_of_freedom():
    cov = mf.Cluster(np.arange(40) % 7)
    assert {"clusters", "df"} <= {*mf.ols(*problem(0, 40, 1), cov=cov).summary().split()}
    words = mf.ols(*problem(0, 40, 1), cov=cov, tests="textbook").summary().split()
    assert [words[words.index(name) + 1] for name in ("clusters", "df_test")] == ["7", "6"]


def test_records_print_plain_numbers():
    fit = mf.ols(I6, Y6)
    for record in fit.test("x1"), fit.anova(), fit.diagnostics(I6, Y6).jarque_bera:
        assert "np." not in repr(record) and "pvalue" in repr(record)


@quiet
@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow_tables_have_nulls(convert):
    fit = mf.ols("y ~ log(x)", convert(TABLE), by="shop")
    for table, kept in (fit.tidy(), 2), (fit.glance(), 1), (fit.anova().tidy(), 1):
        assert len(pl.DataFrame(table).drop_nulls()) == kept
        assert not np.isnan(pl.DataFrame(table).select(pl.col(pl.Float64)).fill_null(0)).any()


@pytest.mark.parametrize("responses", [1, 3, 20])
def test_a_term_shows_itself_alone(responses):
    fit = mf.ols(np.c_[I6, I6**2], np.tile(Y6, (responses, 1)).T).term("x2")
    for text in fit.summary(), fit._repr_html_():
        assert "x2" in text
        assert "x1" not in text
        assert "intercept" not in text


@pytest.mark.parametrize("estimator", [mf.curve_fit, mf.mixed_curve, mf.mle])
def test_an_estimator_of_a_function_advises_no_formula(estimator):
    advice = r"takes no formula .* frame\['x'\], frame\['y'\]\)"
    with pytest.raises(TypeError, match=advice):
        estimator(mf.curves.michaelis_menten, "x", "y", data=TABLE)
    with pytest.raises(TypeError, match=advice):
        estimator("y ~ x", TABLE)


def test_the_advice_for_data_suits_an_estimator_of_columns():
    with pytest.raises(TypeError, match=r"mf.isotonic\(frame\['x'\], frame\['y'\]\)"):
        mf.isotonic("x", "y", data=TABLE)
