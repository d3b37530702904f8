"""M-estimates against statsmodels, and quantile regression against linear programming."""

import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from support import (
    I6,
    Y6,
    close,
    fit_in,
    problem,
    quiet,
    read_csv,
    same_bits,
    single,
    some_weights,
    usable,
    with_ones,
)

import manyfit as mf

NORMS = {"huber": sm.robust.norms.HuberT(), "tukey": sm.robust.norms.TukeyBiweight()}


def matches_rlm(fit, X, y, loss, weights=None):
    keep = usable(X, y, weights)
    roots = np.sqrt(np.ones(keep.sum()) if weights is None else weights[keep])
    expected = sm.RLM(y[keep] * roots, with_ones(X[keep]) * roots[:, None], NORMS[loss]).fit(
        maxiter=1000, tol=1e-13, conv="coefs"
    )
    close(
        [*fit.coef, *fit.stderr, fit.scale], [*expected.params, *expected.bse, expected.scale], 1e-6
    )
    close(fit.pvalue, expected.pvalues, 1e-4, 1e-200)


@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize("rows", [50, 51])
def test_m_estimates(layout, loss, rows):
    (X, y), weights = problem(0, rows, 2, gaps=0.1), some_weights(0, rows) if rows % 2 else None
    y[::9] += 30
    matches_rlm(fit_in(layout, mf.robust)(X, y, loss=loss, weights=weights), X, y, loss, weights)


@pytest.mark.parametrize("loss", NORMS)
def test_stackloss_a_batch_and_a_tall_fit(loss):
    table = read_csv("stackloss").to_numpy(float)
    for X, y in (table[:, :3], table[:, 3]), problem(1, 5003, 2, gaps=0.05):
        matches_rlm(mf.robust(X, y, loss), X, y, loss)
    X, y = problem(2, 40, 60, 3)
    for k, fit in enumerate(mf.robust(X, y, loss)):
        matches_rlm(fit, X[k], y[k], loss)
        same_bits(fit, mf.robust(X[k], y[k], loss), ("coef", "stderr", "iterations"))


@pytest.mark.parametrize("estimator", [mf.robust, mf.quantile])
def test_hard_cases(estimator):
    X, y = problem(0, 41, 1)
    X, fit = np.round(64 * X), fit_in(single, estimator)
    base = fit(X, y)
    for other in (
        fit(X + 1.7e9, y),
        fit(X * 2.0**600, y * 2.0**600),
        fit(np.column_stack([X, 2 * X + 1]), y),
    ):
        close([other.coef[1], other.stderr[1]], [base.coef[1], base.stderr[1]], 1e-6)
    close([*fit(I6, 2 * I6 + 1).coef, fit(I6, 2 * I6 + 1).status], [1, 2, mf.Status.PERFECT_FIT])
    assert fit([1, 3], [2, 7]).status == mf.Status.NO_RESIDUAL_DF
    assert (
        fit(X, y, max_iter=1).status == mf.Status.NOT_CONVERGED
        and np.isnan(fit(X, y, max_iter=1).stderr).all()
    )
    mostly_exact = fit(np.arange(21.0), np.where(np.arange(21) == 9, 500, np.arange(21.0)))
    close(mostly_exact.coef, [0, 1], 1e-8, 1e-8)
    with pytest.raises(AttributeError, match="does not define aic"):
        _ = base.aic
    with pytest.raises(TypeError, match="takes no cov="):
        estimator(X, y, cov="HC3")


def is_optimal(fit, X, y, q, weights=None):
    keep = usable(X, y, weights)
    design = with_ones(X[keep])
    y = y[keep]
    weights = np.ones(keep.sum()) if weights is None else weights[keep]
    dual = scipy.optimize.linprog(
        -y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=np.outer(weights, [q - 1, q])
    )
    residuals = y - design @ np.nan_to_num(fit.coef)
    assert not fit.status & mf.Status.NOT_CONVERGED
    close([weights @ (residuals * (q - (residuals < 0))), fit.loss], -dual.fun, 1e-9, 1e-11)


@pytest.mark.parametrize("q", [0.02, 0.5, 0.8])
def test_quantiles(layout, q):
    (X, y), weights = problem(0, 70, 3, gaps=0.1), some_weights(0, 70)
    is_optimal(fit_in(layout, mf.quantile)(X, y, q=q, weights=weights), X, y, q, weights)


@quiet
@pytest.mark.parametrize("q", [0.25, 0.5])
def test_tied_data_and_heavy_tails(q):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 3, (150, 24, 3)) * 1.0, rng.integers(0, 4, (150, 24)) * 1.0
    y[100:] = rng.standard_cauchy((50, 24)) ** 3
    for k, fit in enumerate(mf.quantile(X, y, q)):
        is_optimal(fit, X[k], y[k], q)
    X, y = problem(1, 4500, 2)
    is_optimal(mf.quantile(X, y, q), X, y, q)


def test_engel_at_several_quantiles(convert):
    table, levels = read_csv("engel"), [0.1, 0.5, 0.75]
    X, y = table[["income"]].to_numpy(), table["foodexp"].to_numpy()
    fits = mf.quantile("foodexp ~ income", convert(table), q=levels)
    assert np.asarray(fits.glance()["q"]).tolist() == levels
    close(fits.residuals(convert(table)), y[:, None] - with_ones(X) @ fits.coef.T, 1e-9, 1e-9)
    for fit, q in zip(fits, levels, strict=True):
        is_optimal(fit, X, y, q)
        expected = sm.QuantReg(y, with_ones(X)).fit(q, p_tol=1e-10, max_iter=5000)
        # statsmodels' two interpolated rows fall on either side of zero by rounding.
        close(fit.stderr, expected.bse, 1e-5 if q == 0.5 else 0.25)


def test_bad_calls():
    for q in 0, 1.5, [], [[0.5]]:
        with pytest.raises(ValueError, match="between 0 and 1"):
            mf.quantile(I6, Y6, q)
    with pytest.raises(ValueError, match="huber"):
        mf.robust(I6, Y6, "cauchy")


@pytest.mark.parametrize(
    ("rows", "q", "least"), [(30, 0.9, 0.85), (300, 0.9, 0.9), (100, 0.5, 0.94)]
)
def test_quantile_intervals_cover_in_the_tails_too(rows, q, least):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, rows))
    lower, upper = mf.quantile(x[..., None], x + noise, q).conf_int()[:, 1].T
    assert least < np.mean((lower < 1) & (1 < upper)) < 0.99
    with pytest.warns(mf.FitWarning, match="COV_UNDEFINED"):
        assert np.isnan(mf.quantile(x[0], noise[0], 0.999).stderr).all()
