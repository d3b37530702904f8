"""The result object."""

import pickle

import numpy as np
import pytest
from support import I6, Y6, close, problem, same_bits

import manyfit as mf


def test_one_warning_with_counts_and_names():
    X, y = problem(0, 50, 8, 2)
    y[3], X[7, :, 1], X[9, :, 1] = np.nan, 0, 0
    with pytest.warns(mf.FitWarning) as caught:
        fit = mf.ols(X, y)
    assert len(caught) == 1 and caught[0].filename == __file__
    message = str(caught[0].message)
    assert "3 of 50 fits" in message and "2 ALIASED" in message and "fit=7; fit=9" in message
    assert mf.Status(fit.status[3]) is mf.Status.TOO_FEW_ROWS
    assert np.flatnonzero(fit.status & mf.Status.ALIASED).tolist() == [7, 9]


def test_status_values_never_change():
    names = (
        "TOO_FEW_ROWS INVALID_DATA ALIASED NO_RESIDUAL_DF COV_UNDEFINED PERFECT_FIT NOT_CONVERGED "
        "SEPARATED"
    )
    assert [mf.Status[name] for name in names.split()] == [1, 2, 4, 8, 16, 32, 64, 128]


def test_is_immutable_picklable_and_holds_no_data():
    X, y = problem(0, 5, 12, 2)
    fit, expected, diagnostics = mf.ols(X, y), mf.ols(X, y), mf.ols(X, y).diagnostics(X, y)
    leverage = expected.diagnostics(X, y).leverage
    X[:], y[:] = 0, 0
    same_bits(pickle.loads(pickle.dumps(fit)), expected, ("pvalue", "cov", "aic"))
    close(diagnostics.leverage, leverage, 0)
    with pytest.raises(AttributeError, match="immutable"):
        fit.coef = None
    with pytest.raises(ValueError, match="read-only"):
        fit.coef[0] = 0
    table = fit.tidy()
    table.loc[0, "coef"] = 99
    same_bits(fit, expected)


@pytest.mark.parametrize(
    ("index", "shape"),
    [
        (1, (9, 4)),
        ((1, 2), (9,)),
        ((..., 0), (3, 9)),
        (slice(1, None), (2, 9, 4)),
        ([2, 0], (2, 9, 4)),
        ((slice(None), [3, 1]), (3, 9, 2)),
        (np.array([True, False, True]), (2, 9, 4)),
        (np.eye(3, 4) > 0, (3, 9)),
        (-1, (9, 4)),
        ([], (0, 9, 4)),
        (None, (1, 3, 9, 4)),
        (([0, 1], [1, 2]), (2, 9)),
    ],
)
def test_indexing(index, shape):
    X, Y = problem(0, 3, 9, 2)[0], np.random.default_rng(0).normal(size=(3, 9, 4))
    fit = mf.ols(X, Y)
    chosen = fit[index]
    close(chosen.r2, fit.r2[index], 0)
    assert chosen.predict(X[0]).shape == shape
    table, everything = chosen.glance(), fit.glance().set_index(["fit", "response"])
    close(
        table["r2"],
        everything.loc[list(zip(table["fit"], table["response"], strict=True)), "r2"].to_numpy(),
        0,
    )


def test_a_single_fit_has_no_items():
    with pytest.raises(IndexError):
        mf.ols(I6, Y6)[0]
    with pytest.raises(TypeError, match="no length"):
        len(mf.ols(I6, Y6))


@pytest.mark.parametrize("rows", [7, 90, 4500])
def test_predict_and_residuals(rows):
    X = problem(0, 11, rows, 2, gaps=0.05 * (rows > 7))[0]
    Y = np.random.default_rng(0).normal(size=(11, rows, 3))
    fit = mf.ols(X, Y)
    fitted = fit.coef[:, None, :, 0] + X @ fit.coef[..., 1:].mT
    close(fit.predict(X), fitted, 1e-9, 1e-13)
    close(fit.residuals(X, Y), Y - fitted, 1e-9, 1e-13)
    close(fit.predict(X[3])[3], fitted[3], 1e-9, 1e-13)
    close(fit[3, 1].predict(X)[3], fitted[3, :, 1], 1e-9, 1e-13)


def test_predict_refuses_the_wrong_shape():
    X, y = problem(0, 4, 9, 2)
    fit = mf.ols(X, y)
    for wrong, message in (
        (np.ones((5, 3)), "3 columns"),
        (X[0, 0], r"X\[None, :\]"),
        (X[:3], "batch axes"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.predict(wrong)


def test_display():
    one, many = mf.ols(I6, Y6), mf.ols(*problem(0, 1200, 9, 2))
    assert repr(one) == "<Fit: ols, shape (), terms [intercept, x1], 1 OK>"
    assert all(text in one.summary() for text in ("P>|t|", "1.02857", "0.262381", "0.793469"))
    assert "1,200 OK" in many.summary() and "median" in many.summary()
    assert "<td>1.02857</td>" in one._repr_html_()


def test_a_statistic_that_the_estimator_lacks_says_so():
    with pytest.raises(AttributeError, match=r"mf\.ols does not define deviance"):
        _ = mf.ols(I6, Y6).deviance
