"""Breaks against strucchange, a search of every partition, and dense likelihoods."""

import itertools
import json

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from support import BATCHES, ROOT, WINDOWS, close, fit_in, quiet, with_ones

import manyfit as mf

STRUCCHANGE = json.loads((ROOT / "tests/references/breaks.json").read_text())


def squares(Z, y):
    Z = Z / np.where(Z.any(axis=0), np.abs(Z).max(axis=0), 1)
    return np.sum((y - Z @ np.linalg.lstsq(Z, y, 1e-11)[0]) ** 2)


def best_partition(X, y, breaks, shortest, weights=None):
    """The rows as given at which regimes start, and the least squares."""
    weights = np.ones(len(y)) if weights is None else weights
    rows = np.flatnonzero(~np.isnan(y + X.sum(axis=1)) & (weights > 0))
    Z, y = (np.sqrt(weights[rows]) * own[rows].T for own in (with_ones(X), y))
    spans = itertools.combinations(range(len(rows) + 1), 2)
    costs = {(i, j): squares(Z.T[i:j], y[i:j]) for i, j in spans if j - i >= shortest}

    def cost(cuts):
        return sum(costs.get(span, np.inf) for span in itertools.pairwise((0, *cuts, len(rows))))

    cuts = min(itertools.combinations(range(len(rows)), breaks), key=cost)
    return rows[list(cuts)], cost(cuts)


def correlated(rng, rho, fits, rows):
    errors = rng.normal(size=(rows, fits))
    errors[1:] *= np.sqrt(1 - rho**2)
    for i in range(1, rows):
        errors[i] += rho * errors[i - 1]
    return errors.T


def each(X, y):
    return np.broadcast_to(X, (len(y), *X.shape)), y


@pytest.mark.parametrize("name", STRUCCHANGE)
def test_values_are_those_of_strucchange(name):
    R = STRUCCHANGE[name]
    y = np.array(R["y"])
    X = np.reshape(R["X"], (len(y), -1))
    fit = mf.breaks(X, y, min_size=R["min_size"], tests="textbook")
    assert fit.positions.tolist() == R["positions"]
    close(fit.sup_f, R["sup_f"])
    close(fit.pvalue_break, R["pvalue"], 0.25, 1e-6)  # both approximate one limit
    for breaks, partition in enumerate(R["partitions"], 1):
        given = mf.breaks(X, y, breaks, R["min_size"])
        assert given.positions.tolist() == partition
        close(given.rss, R["rss"][breaks], 1e-7)
    counted = len(R["bic"])
    close(fit.bic_by_breaks[:counted] + np.log(len(y)), R["bic"], 1e-7)  # R counts the variance too
    two = mf.breaks(X, y, 2, R["min_size"])
    close(two.regime_coef, np.reshape(R["coef"], (3, -1)))


t = np.arange(36.0)
DESIGNS = {
    "a mean": np.empty((36, 0)),
    "a far trend and a long season": np.c_[t + 1e6, np.sin(t / 25), np.cos(t / 25)],
    "a cubic": np.c_[t, t**2, t**3],
    "a step that most regimes alias": np.c_[t, t > 13],
    "a rare event": np.c_[t % 17 == 3, t % 2],
    "a repeated column": np.c_[t, 0.1 * t + 7],
}


@quiet
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("breaks", [1, 2, 3])
def test_the_partition_is_the_best_of_all(design, breaks):
    rng = np.random.default_rng(breaks)
    X = DESIGNS[design] * 1.0
    y = np.where(rng.random(36) < 0.15, np.nan, rng.normal(size=36) + (t > 20))
    weights = rng.uniform(0.2, 3, 36) * (t != 9)
    positions, rss = best_partition(X, y, breaks, 6, weights)
    fit = mf.breaks(X, y, breaks, 6, weights=weights)
    close(fit.rss, rss, 1e-7)
    assert fit.positions.tolist() == positions.tolist() or design == "a rare event"  # it has ties


@pytest.mark.parametrize("layout", BATCHES + WINDOWS)
@pytest.mark.parametrize("ar1", [None, "estimate"])
def test_every_layout_gives_the_same_breaks(layout, ar1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=90)
    y = x + 3.0 * (np.arange(90) // 30 == 1) + rng.normal(size=90)
    y[[0, 30, 31, 77]] = np.nan
    alone = mf.breaks(x, y, ar1=ar1)
    fit = fit_in(layout, mf.breaks)(x, y, ar1=ar1)
    assert alone.positions.tolist() == [32, 60] and alone.position_bounds[0, 0] <= 30
    for name in "position_bounds", "regime_coef", "regime_stderr", "pvalue_break":
        close(getattr(fit, name), getattr(alone, name))
    close(fit.conf_int(), alone.conf_int())


@quiet
def test_regimes_are_least_squares_with_one_scale():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=60), np.arange(60) > 45]
    y = X.sum(axis=1) + 5 * (np.arange(60) >= 25) + rng.normal(size=60)
    later = (np.arange(60) >= 25)[:, None]
    Z = np.c_[with_ones(X[:, :1]) * ~later, with_ones(X) * later]
    expected = sm.OLS(y, Z).fit()
    fit = mf.breaks(X, y, 1)
    assert fit.status == mf.Status.ALIASED and np.isnan(fit.regime_coef[0, 2])
    close(np.delete(fit.regime_coef, 2), expected.params)
    close(np.delete(fit.regime_stderr, 2), expected.bse)
    close(fit.cov, expected.cov_params()[2:, 2:])
    close([fit.r2, fit.loglik, fit.df_resid], [expected.rsquared, expected.llf, 55])
    close(fit.residuals(X, y), expected.resid)
    band = fit.predict_interval(X)
    close(np.c_[band.lower, band.upper], expected.get_prediction().conf_int(obs=True))
    assert np.isnan(fit.predict(X[-1:], regime=0))  # that regime says nothing of the step


def test_with_one_place_for_a_break_the_test_is_chows():
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    fit = mf.breaks(x, y, 1, 0.5)
    close(fit.pvalue_break, stats.f.sf(fit.sup_f / 2, 2, 16))


def test_the_test_reaches_bonferronis_bound_far_in_the_tail():
    y = np.random.default_rng(0).normal(size=20) + 50 * (np.arange(20) > 8)
    fit = mf.breaks(np.empty((20, 0)), y)
    close(fit.pvalue_break, 15 * stats.f.sf(fit.sup_f, 1, 18), 1e-6)


@pytest.mark.parametrize("rows", [12, 100])
@pytest.mark.parametrize("columns", [0, 1, 3])
def test_the_level_holds_with_a_trend_and_a_season(rows, columns):
    time = np.arange(rows)
    X = np.c_[time, np.sin(time / 3), np.cos(time / 3)][:, :columns]
    y = np.random.default_rng(0).normal(size=(4000, rows))
    pvalue = mf.breaks(*each(X, y), 0).pvalue_break
    assert 0.025 < np.mean(pvalue < 0.05) < 0.065 and np.mean(pvalue < 1e-3) < 3e-3


@pytest.mark.parametrize("rho", [0, 0.7, 0.95])
def test_serial_correlation_across_gaps_is_no_break(rho):
    rng = np.random.default_rng(0)
    y = np.where(rng.random((400, 100)) < 0.25, np.nan, correlated(rng, rho, 400, 100))
    X, y = each(np.arange(100.0)[:, None], y)
    fit = mf.breaks(X, y, max_breaks=2, ar1="estimate")
    assert np.mean(fit.pvalue_break < 0.05) < 0.07 and np.mean(fit.n_breaks > 0) < 0.1
    assert abs(np.median(fit.ar1) - rho) < 0.08
    assert rho == 0 or np.mean(mf.breaks(X, y, max_breaks=2).n_breaks > 0) > 0.5


def test_strong_breaks_are_not_taken_for_serial_correlation():
    y = correlated(np.random.default_rng(0), 0.6, 100, 120) + 10 * (np.arange(120) // 40 == 1)
    fit = mf.breaks(*each(np.empty((120, 0)), y), ar1="estimate")
    assert np.mean(fit.n_breaks == 2) > 0.85 and np.median(fit.pvalue_break) < 1e-6


def test_the_correlation_and_its_criterion_are_those_of_dense_likelihoods():
    rng = np.random.default_rng(1)
    time = np.sort(rng.choice(90, 60, replace=False))
    y = correlated(rng, 0.6, 1, 90)[0, time] + 6 * (time > 40)
    x = rng.normal(size=60)
    fit = mf.breaks(x, y, 1, on=time, ar1="estimate")
    later = (np.arange(60) >= fit.positions[0])[:, None]
    Z = np.c_[with_ones(x), with_ones(x) * later]

    def matrix(rho):
        return rho ** np.abs(time[:, None] - time)

    def deviance(rho, columns):
        lower = np.linalg.cholesky(matrix(rho))
        white, response = np.linalg.solve(lower, Z), np.linalg.solve(lower, y)
        logs = 2 * np.log(np.diag(lower)).sum() + np.linalg.slogdet(white.T @ white)[1]
        return 56 * np.log(squares(white[:, :columns], response)) + logs

    edge = 1 - 0.25 / 60
    broken, unbroken = (
        optimize.minimize_scalar(deviance, bounds=(0, edge), args=(k,)) for k in (4, 2)
    )
    close(fit.ar1, broken.x, 0, 2e-3)
    rise = min(unbroken.fun, deviance(edge, 2) - 2) - broken.fun
    close(np.diff(fit.bic_by_breaks), [3 * np.log(60) - rise], 0, 1e-2)
    last = later[:, 0]
    expected = sm.GLS(y[last], Z[last, :2], matrix(fit.ar1)[np.ix_(last, last)]).fit()
    close(fit.coef, expected.params)
    close(fit.stderr / fit.sigma, expected.bse / np.sqrt(expected.scale))


def test_the_interval_covers_a_break_too_near_the_end_to_be_found():
    y = np.random.default_rng(0).normal(size=100) + 6 * (np.arange(100) >= 94)
    fit = mf.breaks(np.empty((100, 0)), y)
    assert fit.positions.tolist() == [85] and fit.position_bounds.tolist() == [[85, 94]]


@quiet
def test_exact_constant_and_short_series_get_their_own_statuses():
    time = np.arange(60.0)
    Y = np.c_[np.full(60, 3), np.where(time < 40, time, -time), np.where(time < 5, time**2, np.nan)]
    for ar1 in None, "estimate":
        fit = mf.breaks(time, Y, ar1=ar1)
        assert fit.status.tolist() == [mf.Status.PERFECT_FIT] * 2 + [mf.Status.TOO_FEW_ROWS]
        assert fit.positions.tolist() == [[-1], [40], [-1]]
        assert np.isnan(fit.pvalue_break[[0, 2]]).all() and fit.pvalue_break[1] < 1e-100
    assert mf.breaks(time, np.sin(time), 3, 20).status == mf.Status.TOO_FEW_ROWS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"breaks": 1.0}, "breaks is 1.0"),
        ({"breaks": 6}, "7 regimes cannot each"),
        ({"breaks": 1, "max_breaks": 2}, "or max_breaks="),
        ({"max_breaks": 0}, "max_breaks is 0"),
        ({"min_size": 0.6}, "a share of the rows"),
        ({"min_size": 10.0}, "whole number of rows"),
        ({"min_size": 2}, "more rows than its 2 terms"),
        ({"ar1": 0.5}, "pass 'estimate'"),
        ({"ar1": "estimate", "on": np.arange(36) // 2}, "tied times"),
        ({"level": 95}, "level is 95"),
        ({"freq_weights": np.ones(36)}, "takes no freq_weights"),
    ],
)
def test_a_bad_call_is_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.breaks(t, np.sin(t), **arguments)


def test_a_search_that_would_take_hours_is_refused():
    x = np.arange(1e6)
    with pytest.raises(ValueError, match="max_breaks=1"):
        mf.breaks(x, np.sin(x))
