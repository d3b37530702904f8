"""M-estimates against statsmodels, and quantile regression against linear programming."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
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
    fit = fit_in(layout, mf.robust)(X, y, loss=loss, weights=weights, tests="textbook")
    matches_rlm(fit, X, y, loss, weights)


@pytest.mark.parametrize("loss", NORMS)
def test_stackloss_a_batch_and_a_tall_fit(loss):
    table = read_csv("stackloss").to_numpy(float)
    for X, y in (table[:, :3], table[:, 3]), problem(1, 5003, 2, gaps=0.05):
        matches_rlm(mf.robust(X, y, loss, tests="textbook"), X, y, loss)
    X, y = problem(2, 40, 60, 3)
    for k, fit in enumerate(mf.robust(X, y, loss, tests="textbook")):
        matches_rlm(fit, X[k], y[k], loss)
    for k, fit in enumerate(mf.robust(X, y, loss)):
        same_bits(fit, mf.robust(X[k], y[k], loss), ("coef", "stderr", "pvalue", "iterations"))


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
    refusal = (TypeError, "takes no cov=") if estimator is mf.robust else (ValueError, "as cov=")
    with pytest.raises(refusal[0], match=refusal[1]):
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
    # The spread grows with income, so the reference is the pairs bootstrap.
    picks = np.random.default_rng(0).integers(0, len(y), (500, len(y)))
    close(fits.stderr, mf.quantile(X[picks], y[picks], levels).coef.std(axis=0), 0.5)


def test_bad_calls():
    for q in 0, 1.5, [], [[0.5]]:
        with pytest.raises(ValueError, match="between 0 and 1"):
            mf.quantile(I6, Y6, q)
    with pytest.raises(ValueError, match="huber"):
        mf.robust(I6, Y6, "cauchy")


@pytest.mark.parametrize(
    ("rows", "q", "least"), [(30, 0.9, 0.93), (100, 0.95, 0.93), (100, 0.5, 0.94)]
)
def test_quantile_intervals_cover_in_the_tails_too(rows, q, least):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, rows))
    lower, upper = mf.quantile(x[..., None], x + noise, q).conf_int()[:, 1].T
    assert least < np.mean((lower < 1) & (1 < upper)) < 0.99
    with pytest.warns(mf.FitWarning, match="COV_UNDEFINED"):
        assert np.isnan(mf.quantile(x[0], noise[0], 0.999).stderr).all()


@pytest.mark.parametrize("fill", [1e3, -9999.0, 1e20, 9.97e36, -3.4e38, 1.7e308])
def test_a_fill_value_is_an_outlier_like_any_other(layout, fill):
    x, y = np.arange(7.0), np.array([1, 3, 2, fill, 5, 4, 7])
    mild = np.where(y == fill, np.copysign(1e3, fill), y)
    close(fit_in(layout, mf.quantile)(x, y).coef, [1, 1], 1e-8)
    for estimator, options in (mf.quantile, {}), (mf.robust, {}), (mf.robust, {"loss": "tukey"}):
        fit, expected = fit_in(layout, estimator)(x, y, **options), estimator(x, mild, **options)
        close([*fit.coef, *fit.stderr, fit.status], [*expected.coef, *expected.stderr, 0], 1e-6)
    if fill > 0:
        close(fit_in(layout, mf.robust)(x, y).coef, [1.43843, 0.83137], 1e-5)


@pytest.mark.parametrize("rows", [40, 5000])
def test_outliers_of_many_sizes_among_wild_units(rows):
    rng = np.random.default_rng(rows)
    for unit in 1e-40, 1.0, 1e30:
        X, y = problem(rng.integers(1000), rows, 2)
        weights, spoilt = rng.uniform(0.5, 2, rows), np.arange(rows) < 4
        mild, wild = y.copy(), y.copy()
        mild[spoilt], wild[spoilt] = [500, -500, 500, 500], [1e6, -1e12, 1e25, 1e200]
        for estimator in mf.robust, mf.quantile:
            fit, expected = (
                estimator(X, unit * wild, weights=weights),
                estimator(X, mild, weights=weights),
            )
            close(fit.coef, unit * expected.coef, 1e-6)
        is_optimal(expected, X, mild, 0.5, weights)


def test_an_extreme_quantile_follows_the_outlier():
    y = np.array([1, 3, 2, 1e20, 5, 4, 7])
    close(mf.quantile(np.empty((7, 0)), y, 0.95).coef, [1e20])


@quiet
def test_of_many_optima_the_middle_is_taken(layout):
    fit = fit_in(layout, mf.quantile)
    close(fit(np.empty((4, 0)), [1.0, 2, 10, 50]).coef, [6], 1e-8)
    rng = np.random.default_rng(0)
    arm = np.repeat(np.arange(4), [4, 8, 5, 12])
    X, y = 1.0 * (arm[:, None] == [1, 2, 3]), rng.lognormal(size=len(arm))
    for q in 0.5, 0.25:
        expected = [np.quantile(y[arm == k], q, method="averaged_inverted_cdf") for k in range(4)]
        coef = fit(X, y, q=q).coef
        close(coef[0] + np.append(0, coef[1:]), expected, 1e-7)


@quiet
def test_the_middle_of_a_tall_fit_and_of_crossed_factors_in_any_order():
    rng = np.random.default_rng(1)
    arm, y = np.arange(9000) % 2, rng.normal(size=9000)
    close(np.cumsum(mf.quantile(arm, y).coef), [np.median(y[arm == k]) for k in (0, 1)], 1e-6)
    X = np.column_stack([np.arange(24) % 2, np.arange(24) % 3 == 1, np.arange(24) % 3 == 2]) * 1.0
    Y, order = rng.normal(size=(24, 200)), rng.permutation(24)
    fits, shuffled = mf.quantile(X, Y), mf.quantile(X[order], Y[order])
    close(shuffled.coef, fits.coef, 1e-5, 1e-6)
    close(shuffled.stderr, fits.stderr, 1e-4)
    for k in range(10):
        is_optimal(fits[k], X, Y[:, k], 0.5)
        same_bits(fits[k], mf.quantile(X, Y[:, k]), ("coef", "pvalue"))


@pytest.mark.parametrize(("rows", "q"), [(1_000_000, 0.01), (100_000, 0.9995), (50_000, 0.3)])
def test_far_quantiles_of_many_rows(rows, q):
    """At the optimum, the rows on the fit can balance the others' scores."""
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(rows, 2))
    y = rng.standard_t(3, rows) * (1 + X[:, 0])
    fit = mf.quantile(X, y, q)
    residuals, design = y - with_ones(X) @ fit.coef, with_ones(X)
    on, off = np.split(np.argsort(abs(residuals)), [3])
    shares = np.linalg.solve(design[on].T, -(q - (residuals[off] < 0)) @ design[off])
    assert fit.status == 0 and (q - 1 <= shares).all() and (shares <= q).all()
    close(residuals[on], 0, 0, 1e-6)


@pytest.mark.parametrize("q", [0.5, 0.9])
@pytest.mark.parametrize("noise", ["equal", "by weight", "by x"])
def test_quantile_errors_are_the_spread_of_the_estimates(q, noise):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(500, 1000)), rng.lognormal(0, 0.5, (500, 1000))
    spread = {"equal": 1, "by weight": 1 / weights, "by x": 0.5 + abs(x)}[noise]
    y = x + spread * (rng.normal(size=x.shape) - scipy.stats.norm.ppf(q))
    fits, scaled = (mf.quantile(x[..., None], y, q, weights=c * weights) for c in (1, 1e6))
    close(np.median(fits.stderr, axis=0), fits.coef.std(axis=0), 0.15)
    close(scaled.stderr, fits.stderr, 1e-5)


@quiet
def test_the_scale_does_not_collapse_with_few_spare_rows():
    X, y = (
        np.random.default_rng(0).normal(size=(2000, 5, 2)),
        np.random.default_rng(1).normal(size=(2000, 5)),
    )
    for loss in NORMS:
        fits = mf.robust(X, y, loss)
        assert np.mean(fits.status != 0) < 0.02 and np.mean(fits.pvalue < 0.001) < 0.006


@pytest.mark.parametrize("slight", [1e-8, 1e-14, 1e-300])
def test_rows_of_negligible_weight_leave_a_quantiles_errors_alone(slight):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 61, 2)), rng.normal(size=(20, 61))
    weights = np.broadcast_to(np.where(np.arange(61) < 31, 1.0, slight), y.shape)
    fit = mf.quantile(X, y, weights=weights)
    alone = mf.quantile(X[:, :31], y[:, :31])
    np.testing.assert_allclose(fit.stderr, alone.stderr, rtol=1e-4)
    np.testing.assert_allclose(fit.pvalue, alone.pvalue, rtol=1e-3)


@pytest.mark.parametrize("bandwidth", [0.1, 0.05, 0.02])
def test_a_kernel_weighted_quantile_holds_its_level(bandwidth):
    x = np.linspace(-1, 1, 400)
    y = np.random.default_rng(1).normal(size=(400, 1500))
    fit = mf.quantile(x[:, None], y, weights=np.exp(-0.5 * (x / bandwidth) ** 2))
    rejected = (fit.pvalue < 0.05).mean(axis=0)
    assert ((rejected > 0.015) & (rejected < 0.075)).all()


@pytest.mark.parametrize("loss", NORMS)
@pytest.mark.parametrize("rows", [9, 40, 5001])
def test_the_calibrated_tests_of_m_estimates_follow_their_formula(loss, rows):
    rng = np.random.default_rng(rows)
    X, y = rng.lognormal(size=(rows, 2)), rng.standard_t(2, rows)
    fit, design, norm = mf.robust(X, y, loss), with_ones(X), NORMS[loss]
    residuals = fit.residuals(X, y)
    position = min((rows - 1 + (3 if loss == "huber" else 6)) / 2, rows - 2)
    scale = np.quantile(abs(residuals), position / (rows - 1)) / scipy.stats.norm.ppf(0.75)
    u = residuals / scale
    psi, slope, weight = norm.psi(u), 1.0 * norm.psi_deriv(u), norm.weights(u)
    total_weight = norm.weights(residuals / fit.scale).sum()
    spread = slope.var() / slope.mean() ** 2
    tau = scale * (1 + 3 / rows * spread) / slope.mean()
    tau *= np.sqrt(np.mean(psi**2) * total_weight / (total_weight - 3))
    parts = np.linalg.pinv(design) ** 2
    shares = parts / parts.sum(axis=1, keepdims=True)
    errors = tau * np.sqrt(parts.sum(axis=1)) * np.maximum(weight.mean() / (shares @ weight), 1)
    variance = max(np.var(psi**2 / np.mean(psi**2) - 2 * slope / slope.mean()), 2)
    fourth = np.sum(shares**2, axis=1)
    df = 2 / (variance / (total_weight - 3) + 8 * spread * (fourth - 1 / rows) * fourth)
    close(fit.df_terms, df, 1e-6)
    close(fit.pvalue, 2 * scipy.stats.t.sf(abs(fit.coef / errors), df), 1e-5)


def test_a_scale_that_crawls_near_breakdown_still_converges():
    rng = np.random.default_rng(0)
    X = np.dstack([rng.normal(size=(2000, 20)), rng.lognormal(0, 0.5, (2000, 20))])
    y = rng.normal(size=(2000, 20)) * np.where(np.arange(20) < 5, 1e4, 1)
    with pytest.warns(mf.FitWarning):
        assert np.mean(mf.robust(X, y).status != 0) < 0.01


@pytest.mark.parametrize(
    ("weighted", "q", "errors", "pvalue"),
    [
        (False, 0.02, [10.2124283, 0.0124286453], 0),
        (False, 0.5, [30.2153159, 0.0373170355], 0.00751395328),
        (False, 0.9, [22.5691951, 0.0279602328], 0.00314604667),
        (True, 0.02, [21.4194655, 0.0295013216], 1.12664367e-09),
        (True, 0.5, [33.0155288, 0.0412603932], 0.00239371298),
        (True, 0.9, [27.1281662, 0.0346008569], 0.0272253297),
    ],
)
def test_the_textbooks_errors_are_powells(weighted, q, errors, pvalue):
    """From tests/references/quantiles.R."""
    weights = 1.0 + np.arange(235) % 3 if weighted else None
    fit = mf.quantile("foodexp ~ income", read_csv("engel"), q, weights=weights, tests="textbook")
    close([*fit.stderr, fit.pvalue[0]], [*errors, pvalue], 1e-5, 1e-15)


@pytest.mark.parametrize(
    ("rows", "regressors", "q", "level"), [(29, 10, 0.9, 0.05), (200, 1, 0.9, 0.002)]
)
def test_a_tail_that_few_rows_decide_holds_its_level(rows, regressors, q, level):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, rows, regressors))
    fit = mf.quantile(X if regressors > 1 else np.exp(X), rng.normal(size=(4000, rows)), q)
    assert np.mean(fit.pvalue[:, 1:] < level) < (1.2 if regressors > 1 else 2) * level
