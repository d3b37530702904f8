"""A problem's bits depend on nothing but the problem."""

import numpy as np
import pytest
from support import close, problem, quiet, same_bits, some_weights

import manyfit as mf

pytestmark = quiet


def awkward(count, rows, regressors):
    """A stack in which many problems need the careful path, or fail."""
    X, y = problem(0, count, rows, regressors)
    X[1::7, :, -1] = X[1::7, :, 0] * (1 + 1e-6 * X[1::7, :, -1])
    X[2::11, :, -1] = 3 * X[2::11, :, 0]
    y[3::5, ::4] = np.nan
    y[4::13] = X[4::13].sum(axis=2)
    y[5::17, 0] = np.inf
    return X, y


@pytest.mark.parametrize("cov", ["classical", "HC3", mf.HAC(2)])
@pytest.mark.parametrize("shape", [(3000, 20, 3), (300, 101, 9), (20, 4500, 2)])
def test_threads_and_neighbours(shape, cov):
    X, y = awkward(*shape)
    names, whole = ("coef", "stderr", "status", "r2", "pvalue"), mf.ols(X, y, cov=cov, threads=1)
    same_bits(mf.ols(X, y, cov=cov, threads=5), whole, names)
    order = np.random.default_rng(0).permutation(len(X))
    same_bits(mf.ols(X[order], y[order], cov=cov), whole[order], names)
    for k in range(7):
        same_bits(mf.ols(X[k], y[k], cov=cov), whole[k], names)


@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"weights": True}, {"gaps": 0.9}, {"correlated": True}]
)
@pytest.mark.parametrize(
    ("rows", "regressors", "count"), [(30, 2, 20_001), (101, 11, 53), (5000, 3, 19)]
)
def test_a_shared_design_changes_no_bits(rows, regressors, count, options):
    options, rng = dict(options), np.random.default_rng(1)
    X, Y = problem(0, rows, regressors)[0], rng.normal(size=(rows, count))
    X[0, 0] = np.nan if "weights" in options else X[0, 0]
    X[:, 1] += 1e4 * X[:, 0] * options.pop("correlated", 0)
    Y[1, rng.random(count) < options.pop("gaps", 0.1)] = np.nan
    Y[:, 2], Y[5, 3] = X[:, 1], np.inf
    options |= {"weights": some_weights(0, rows)} if "weights" in options else {}
    separate = mf.ols(np.repeat(X[None], count, axis=0), Y.T, **options)
    for order in "CF":
        same_bits(
            mf.ols(X, np.asarray(Y, order=order), **options),
            separate,
            ("coef", "stderr", "status", "r2", "cov"),
        )


def test_a_very_tall_fit_on_any_number_of_threads():
    X, y = problem(0, 500_000, 3, gaps=1e-5)
    same_bits(mf.ols(X, y, threads=1), mf.ols(X, y, threads=3))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("late", [65_280, 65_600, 300_001, 524_200, 524_288])
def test_a_very_tall_fit_whose_rows_begin_late(late, intercept):
    X, y = problem(0, 524_288, 2)
    y[:late] = np.nan
    fit = mf.ols(X, y, intercept=intercept, threads=1)
    same_bits(fit, mf.ols(X, y, intercept=intercept, threads=3))
    expected = mf.ols(X[late:], y[late:], intercept=intercept)
    assert fit.status == expected.status
    close(fit.coef, expected.coef)
    close(fit.stderr, expected.stderr)


@pytest.mark.parametrize("cov", ["classical", "HC2", mf.HAC(3)])
def test_a_group_equals_its_rows_alone(cov):
    rng = np.random.default_rng(2)
    keys = rng.permutation(np.repeat(np.arange(60), [*rng.integers(1, 130, 58), 5000, 140_000]))
    X, y = problem(0, len(keys), 2, gaps=0.05)
    order = np.argsort(keys, kind="stable")
    shuffled = mf.ols(X, y, by=keys, cov=cov)
    same_bits(mf.ols(X, y, by=keys, cov=cov, threads=1), shuffled)
    together = mf.ols(X[order], y[order], by=keys[order], cov=cov, threads=1)
    if cov == "classical":  # one pass over the shuffled rows adds them in another order
        close([shuffled.coef, shuffled.stderr], [together.coef, together.stderr], 1e-12)
        shuffled = mf.ols(X[order], y[order], by=keys[order])
    same_bits(together, shuffled)
    for k in range(60):
        same_bits(shuffled[k], mf.ols(X[keys == k], y[keys == k], cov=cov))
