"""Autoregressions of one series and of several: their values, tests and forecasts."""

import pickle

import numpy as np
import pytest
from scipy import signal, stats
from statsmodels.tsa.api import VAR, AutoReg
from statsmodels.tsa.ar_model import ar_select_order
from statsmodels.tsa.statespace.sarimax import SARIMAX
from support import close, quiet, reference

import manyfit as mf
from manyfit import Status

TRENDS = "n", "c", "ct"


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def series(seed, *shape, lags=(0.6, 0.25), axis=-1):
    return signal.lfilter([1], [1, *np.negative(lags)], noise(seed, *shape), axis)


def answers(fit, steps=3, **future):
    ahead = fit.forecast(steps, **future)
    return fit.coef, fit.stderr, fit.pvalue, fit.nobs, ahead.estimate, ahead.conf_int()


def same(ours, expected, rtol=1e-8, **future):
    for own, theirs in zip(answers(ours, **future), answers(expected, **future), strict=True):
        close(own, theirs, rtol)


@pytest.mark.parametrize("trend", TRENDS)
@pytest.mark.parametrize("lags", [0, 3, [1, 4, 5]])
def test_textbook_numbers_are_those_of_statsmodels(trend, lags):
    y, X = 20 + series(0, 70), noise(1, 75, 2)
    fit = mf.autoregression(y, lags, X[:70], trend, tests="textbook")
    expected = AutoReg(y, lags, trend, exog=X[:70]).fit()
    close(fit.coef, expected.params)
    close(fit.cov * fit.df_resid / fit.nobs, expected.cov_params(), 1e-8)  # theirs divides by n
    close(fit.loglik, expected.llf)
    ahead = expected.get_prediction(70, 74, exog_oos=X[70:])
    close(fit.forecast(5, X[70:]).estimate, ahead.predicted_mean)
    close(fit.forecast(5, X[70:]).conf_int(0.9), ahead.conf_int(0.1))
    calibrated = mf.autoregression(y, lags, X[:70], trend)
    close(calibrated.stderr, fit.stderr, 0)
    close(calibrated.forecast(5, X[70:]).estimate, ahead.predicted_mean)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("root", [0.5, 1, 1.1])
def test_gaps_and_weights_give_least_squares_on_the_whole_rows(root, weighted):
    y, x = series(0, 90, lags=[root]), noise(1, 90)
    y[[0, 1, 30, 41, 42]] = x[60] = np.nan
    weights = np.arange(90) % 7 / 3 if weighted else None
    fit = mf.autoregression(y, [1, 3], x, "ct", weights=weights, tests="textbook")
    design = np.column_stack([np.arange(90) - 1, np.roll(y, 1), np.roll(y, 3), x])[3:]
    expected = reference(design, y[3:], None if weights is None else weights[3:])
    assert fit.terms == ("intercept", "trend", "lag1", "lag3", "x1")
    pairs = {"coef": "params", "stderr": "bse", "pvalue": "pvalues", "nobs": "nobs"}
    for ours, theirs in (pairs | {"r2": "rsquared", "loglik": "llf", "aic": "aic"}).items():
        close(getattr(fit, ours), getattr(expected, theirs), 1e-8)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_each_series_chooses_the_order_that_statsmodels_does(criterion):
    y = np.vstack([series(0, 6, 120), noise(1, 3, 120), series(2, 3, 120, lags=[0, 0, 0, 0.6])])
    x = noise(3, 120)
    fits = mf.autoregression(y, 5, x, select=criterion)
    orders = [len(ar_select_order(own, 5, criterion, exog=x).ar_lags or ()) for own in y]
    assert fits.lags.tolist() == orders and len({*orders}) > 3
    for fit, own, order in zip(fits, y, orders, strict=True):
        alone = mf.autoregression(own, order, x)
        kept = [*range(order + 1), -1]
        close(fit.coef[kept], alone.coef)
        close(fit.conf_int()[kept], alone.conf_int())
        close(fit.forecast(3, x[:3]).conf_int(), alone.forecast(3, x[:3]).conf_int())
        assert not fit.coef[order + 1 : -1].any() and np.isnan(fit.pvalue[order + 1 : -1]).all()


def test_a_short_series_keeps_one_lag_and_some_spare_rows():
    fits = mf.autoregression(noise(0, 200, 14), 12, select="aic")
    assert (fits.lags.min(), fits.lags.max()) == (1, 4) and not fits.status.any()


@pytest.mark.parametrize("trend", TRENDS)
def test_a_var_is_that_of_statsmodels(trend):
    Y, x = series(0, 60, 3, axis=0) * [1, 100, 0.01], noise(1, 64, 1)
    fit = mf.var(Y, 2, trend=trend, tests="textbook")
    expected = VAR(Y).fit(2, trend=trend)
    close(fit.coef, expected.params.T.ravel())
    close(fit.error_cov, expected.sigma_u)
    close(fit.loglik, expected.llf)
    close(
        fit.cov,
        np.kron(expected.sigma_u, np.linalg.inv(expected.endog_lagged.T @ expected.endog_lagged)),
        1e-7,
    )
    _, *limits = expected.forecast_interval(Y[-2:], 4)
    close(fit.forecast(4).conf_int(), np.transpose(limits), 1e-8)
    found = fit.granger(["y1", "y3"], "y2")
    theirs = expected.test_causality(1, [0, 2])
    close([found.stat[0], found.pvalue[0]], [theirs.test_statistic, theirs.pvalue], 1e-8)
    with_x = VAR(Y, x[:60]).fit(2, trend=trend).forecast(Y[-2:], 4, x[60:])
    close(mf.var(Y, 2, x[:60], trend).forecast(4, x[60:]).estimate, with_x.T, 1e-8)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_a_var_chooses_the_order_that_statsmodels_does(criterion):
    Y = series(0, 9, 90, 2, axis=1)
    orders = [VAR(own).select_order(4).selected_orders[criterion] for own in Y]
    assert mf.var(Y, 4, select=criterion).lags.tolist() == orders and len({*orders}) > 1


def test_calibrated_answers_do_not_depend_on_units_or_on_the_order_of_the_series():
    Y = series(0, 50, 3, axis=0)
    fit, other = mf.var(Y, 2), mf.var((5 + Y * [1e120, 1, 1e-3])[:, ::-1], 2)
    close(other.granger("y3", "y2").pvalue, fit.granger("y1", "y2").pvalue, 1e-8)
    close(other.forecast(4).conf_int()[1] - 5, fit.forecast(4).conf_int()[1], 1e-8)
    for unit in 1e-170, 1e170:
        limits = mf.autoregression(unit * Y[:, 0]).forecast(3).conf_int()
        close(limits / unit, mf.autoregression(Y[:, 0]).forecast(3).conf_int())


def test_tests_and_intervals_agree_and_are_never_bolder_than_the_textbooks():
    y = series(0, 40, 30, lags=[0.95])
    fits, textbook = (
        mf.autoregression(y, 2, trend="ct", tests=t) for t in ("calibrated", "textbook")
    )
    assert (fits.pvalue >= textbook.pvalue * (1 - 1e-9)).all()
    close(fits.test("trend = 0").pvalue, fits.pvalue[:, 1])
    for weights in [0, 1, 0, 0], [0, 0, 1, 1]:
        for limit in fits[3].test(weights).conf_int():
            close(fits[3].test(weights, limit).pvalue, 0.05, 1e-6)
    joint = mf.var(y.reshape(20, 2, 30).mT, 2)
    lags = joint.test("y2:lag1[y1] = 0, y2:lag2[y1] = 0")
    close(joint.granger().pvalue[:, 0], lags.pvalue, 1e-7)


def test_an_interval_is_that_of_two_restricted_fits():
    """The method of the guide, for one lag and a constant, from its formulas."""
    y = series(0, 30, lags=[0.8])
    Z = np.column_stack([np.ones(29), y[:-1]])
    found = reference(Z[:, 1:], y[1:])
    cov, distance = found.cov_params(), (1 - found.params[1]) / found.bse[1]
    means, variances = [], []
    for side in -1, 1:
        closer = distance - np.sqrt(max((distance + side) ** 2 - 4, 0))
        level, rho = found.params + closer * cov[1] / found.bse[1]
        gradient = np.array([1 + rho, level + 2 * rho * y[-1]])
        means.append(level * (1 + rho) + rho**2 * y[-1])
        variances.append(found.scale * (1 + rho**2) + gradient @ cov @ gradient)
    margin = stats.t.ppf(0.975, 27) * np.sqrt(np.mean(variances) + np.var(means))
    expected = np.mean(means) + np.array([-margin, margin])
    close(mf.autoregression(y, 1).forecast(2).conf_int()[1], expected)


@pytest.mark.parametrize("gaps", [[-2], [-2, -4, -6, -7], [*range(-20, -1)]])
def test_gaps_among_the_last_values_are_filtered(gaps):
    y = 3 + series(0, 80, lags=[0.5, 0.1, 0.3])
    y[gaps] = np.nan
    fit = mf.autoregression(y, 3, tests="textbook")
    smoothed = SARIMAX(y, order=(3, 0, 0), trend="c").filter([*fit.coef, fit.rss / fit.nobs])
    ahead = fit.forecast(4)
    close(ahead.estimate, smoothed.get_forecast(4).predicted_mean, 1e-7)
    close(ahead.stderr, smoothed.get_forecast(4).se_mean, 0.02)  # a gap's variance is on df_resid


def test_a_series_that_ends_early_is_guessed_from_the_others():
    Y = series(0, 200, 2, axis=0) @ [[1, 1], [0, 0.01]]
    whole = mf.var(Y, 1).forecast(1)
    Y[-1, 1] = np.nan
    close(mf.var(Y, 1).forecast(1).estimate, whole.estimate, 0, 0.1 * whole.stderr.min())


@quiet
def test_awkward_series_get_a_status_or_an_answer_and_spoil_no_other():
    y = series(0, 24, 100)
    expected = mf.autoregression(y, threads=1)
    t = np.arange(100.0)
    y[0], y[2], y[4], y[6], y[8] = np.nan, 7.1, 2 * t, 1.5**t, series(1, 100, lags=[1.2])
    y[10, 4:] = y[12, 5:] = y[16, ::2] = np.nan
    y[14, 3] = np.inf
    before = y.copy()
    fits = mf.autoregression(y, threads=3)
    np.testing.assert_array_equal(y, before)
    same(fits[1::2], expected[1::2], 0)
    exact = Status.ALIASED | Status.PERFECT_FIT
    few = Status.TOO_FEW_ROWS
    assert fits.status[:18:2].tolist() == [
        *(few, exact, exact, exact, Status.OK),
        *(few, Status.NO_RESIDUAL_DF, Status.INVALID_DATA, few),
    ]
    ahead = fits.forecast(2)
    close(ahead.estimate[2:7:2], [[7.1, 7.1], [200, 202], [1.5**100, 1.5**101]])
    close(ahead.conf_int()[2], np.full((2, 2), 7.1))
    close(fits.coef[8, 1:] @ [1.2, 1], 1.44, 1e-6)
    assert np.isnan(ahead.estimate[[0, 10, 14, 16]]).all() and np.isnan(ahead.stderr[12]).all()


@quiet
def test_a_constant_among_several_series_leaves_the_others_their_fit():
    Y = series(0, 60, 3, axis=0)
    Y[:, 1] = 4
    fit, without = mf.var(Y, 1, tests="textbook"), mf.var(Y[:, ::2], 1, tests="textbook")
    close(fit.forecast(3).conf_int()[::2], without.forecast(3).conf_int())
    close(fit.forecast(3).estimate[1], 4)
    close(
        fit.granger().stat,
        [np.nan, *without.granger().stat[:1], *[np.nan] * 2, without.granger().stat[1], np.nan],
    )


@quiet
def test_a_regressor_that_never_moved_forecasts_only_while_it_stays():
    y = series(0, 50)
    ahead = mf.autoregression(y, X=np.zeros(50)).forecast(3, [0, 1, 0])
    close(ahead.conf_int()[0], mf.autoregression(y).forecast(1).conf_int()[0])
    assert np.isnan(ahead.estimate[1:]).all() and np.isnan(ahead.conf_int()[1:]).all()


@pytest.mark.parametrize("estimator", [mf.autoregression, mf.var])
@pytest.mark.parametrize("select", [None, "aic"])
def test_a_batch_has_the_bits_of_each_series_alone(estimator, select):
    y = series(0, 11, 70, *[2] * (estimator is mf.var), axis=1).cumsum(axis=1)
    y[2, :9] = y[2, 60:] = y[5, [20, 67]] = np.nan
    fits = estimator(y, 3, trend="ct", select=select)
    for k in 2, 5, 10:
        same(fits[k], estimator(y[k], 3, trend="ct", select=select), 0)
    same(fits[2], estimator(y[2, 9:], 3, trend="ct", select=select))
    assert estimator(y[:0], 3).forecast(2).conf_int().size == 0


@pytest.mark.parametrize("estimator", [mf.autoregression, mf.var])
def test_a_saved_or_joined_fit_forecasts(estimator, tmp_path):
    y = series(0, 5, 40, *[2] * (estimator is mf.var), axis=1)
    y[4, -2] = np.nan
    days = np.arange(40).astype("M8[D]")
    fits = estimator(y, 2, on=days)
    fits.save(tmp_path / "fit.mf")
    halves = [estimator(own, 2, on=days) for own in (y[:2], y[2:])]
    for copy in mf.load(tmp_path / "fit.mf"), pickle.loads(pickle.dumps(fits)), mf.concat(halves):
        same(copy, fits, 0)
        assert repr(copy.forecast(2)) == repr(fits.forecast(2))
        assert copy.summary() == fits.summary()


def test_a_fit_whose_tables_do_not_match_its_lags_is_refused():
    fit = mf.autoregression(series(0, 40))
    fit._statistics.description.settings["lags"] = [1, 900]
    with pytest.raises(ValueError, match="damaged"):
        fit.forecast()


def test_a_weighted_forecast_needs_the_weight_of_the_rows_to_come():
    y = series(0, 40)
    fit = mf.autoregression(y, weights=np.full(40, 9))
    close(fit.forecast(3, weights=9).conf_int(), mf.autoregression(y).forecast(3).conf_int())
    with pytest.raises(TypeError, match="pass weights="):
        fit.forecast(3)


def test_min_obs_counts_the_rows_that_have_their_lags():
    with pytest.warns(mf.FitWarning, match="TOO_FEW_ROWS"):
        fit = mf.autoregression(series(0, 20), min_obs=19)
    assert fit.nobs == 18 and np.isnan(fit.forecast().estimate).all()


Y30 = series(0, 30)
MISTAKES = {
    "pass their number": lambda: mf.autoregression(Y30, [0, 1]),
    "distinct ones": lambda: mf.autoregression(Y30, [2, 2]),
    "lags is True": lambda: mf.autoregression(Y30, True),
    "pass one of n, c, ct": lambda: mf.autoregression(Y30, trend="t"),
    "pass one of aic, bic": lambda: mf.autoregression(Y30, select="hqic"),
    "nothing to fit": lambda: mf.autoregression(Y30, 0, trend="n"),
    "takes no intercept": lambda: mf.autoregression(Y30, intercept=False),
    "X has shape": lambda: mf.autoregression(Y30, X=Y30[1:]),
    "needs two series": lambda: mf.var(Y30[:, None]),
    r"as \(\*batch, n, k\)": lambda: mf.var(Y30),
    "steps is 0": lambda: mf.autoregression(Y30).forecast(0),
    "has no regressors": lambda: mf.autoregression(Y30).forecast(1, [1]),
    "needs their values": lambda: mf.autoregression(Y30, X=Y30**2).forecast(1),
    "For 3 steps": lambda: mf.autoregression(Y30, X=Y30**2).forecast(3, [1, 2]),
    "the series are y1, y2": lambda: mf.var(Y30.reshape(15, 2)).granger("a"),
    "its own cause": lambda: mf.var(Y30.reshape(15, 2)).granger("y1", "y1"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
