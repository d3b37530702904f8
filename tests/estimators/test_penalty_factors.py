"""The lasso's `penalty`: against glmnet, the conditions of an optimum, and plainer fits."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import ROOT, close, quiet, same_bits

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/smooths.json").read_text())
FRAME = pd.DataFrame(R["data"])
MEANS = {"gaussian": np.positive, "binomial": special.expit, "poisson": np.exp}
SHAPES = [(60, 8), (25, 30), (40, 200)]  # tall, wide in the lanes, and wide on its rows


def drawn(family, rows, columns, fits=3):
    """With a row of factors for each fit: two are kept and one is barred."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(fits, rows, columns))
    mean = MEANS[family](X[..., :4] @ [0.4, 0, 0.5, 0.7])
    draws = {"gaussian": rng.normal, "binomial": lambda p: rng.binomial(1, p)}
    penalty = rng.uniform(0.5, 2, (fits, columns))
    penalty[:, :3] = 0, 0, np.inf
    return X, 1.0 * draws.get(family, rng.poisson)(mean), penalty


@pytest.mark.parametrize("family", MEANS)
def test_factors_give_what_glmnet_gives(family):
    d, expected = FRAME, R[f"net {family}"]
    X = np.c_[d.x, d.z, d.hour, d.x * d.z, np.sin(5 * d.x), np.cos(d.hour / 4)]
    y = d[{"gaussian": "y", "binomial": "flag", "poisson": "count"}[family]]
    options = {"penalty": [0, 2, 0.5, 1, 0, 3], "family": family, "standardize": True}
    ratio = 1 if family == "gaussian" else 0.6
    close(mf.lasso(X, y, 0.02, l1_ratio=ratio, **options).coef, expected["coef"], 0, 1e-7)
    steps = np.log(mf.lasso(X, y, **options).alpha / expected["first"]) * 99 / np.log(1e-3)
    close(steps, round(steps), 0, 1e-4)  # the grid starts where glmnet's does


@pytest.mark.parametrize("ratio", [1, 0.4, 0])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", MEANS)
def test_each_fit_meets_the_conditions_of_its_own_optimum(family, shape, ratio):
    X, y, penalty = drawn(family, *shape, fits=2)
    for alpha in 0.05, [1, 0.3, 0.1]:
        fit = mf.lasso(X, y, alpha, l1_ratio=ratio, penalty=penalty, family=family)
        assert not fit.status.any() and fit.coef[:, 1:3].all() and not fit.coef[:, 3].any()
        misses = y - MEANS[family](fit.coef[:, :1] + np.vecdot(X, fit.coef[:, None, 1:]))
        scores, slopes = np.vecdot(X.mT, misses[:, None]) / shape[0], fit.coef[:, 1:]
        strength = fit.alpha[:, None] * penalty.clip(0, 1e9)
        pull = strength * (ratio * np.sign(slopes) + (1 - ratio) * slopes)
        close(scores[slopes != 0], pull[slopes != 0], 1e-6, 1e-8)
        is_held = (slopes == 0) & (penalty < np.inf)
        assert (np.abs(scores) <= strength * ratio + 1e-8)[is_held].all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", MEANS)
def test_a_grid_starts_where_only_the_kept_terms_are_left(family, shape):
    X, y, penalty = drawn(family, *shape)
    kept = mf.glm(X[..., :2], y, family)
    scores = np.vecdot(X.mT, (y - kept.predict(X[..., :2]))[:, None]) / shape[0]
    first = np.max(np.abs(scores[:, 2:]) / penalty[:, 2:], axis=1)
    steps = np.log(mf.lasso(X, y, penalty=penalty, family=family).alpha / first) / np.log(1e-3)
    close(99 * steps, np.round(99 * steps), 0, 1e-4)
    barred = mf.lasso(X, y, first * 1.001, penalty=penalty, family=family)
    close(barred.coef, np.pad(kept.coef, [(0, 0), (0, shape[1] - 2)]), 1e-6)
    close(barred.df_effective, 3)


@pytest.mark.parametrize("shape", SHAPES[::2])
@pytest.mark.parametrize("family", MEANS)
def test_folds_choose_as_refits_do(family, shape):
    X, y, penalty = (own[0] for own in drawn(family, *shape))
    grid, options = [0.4, 0.2, 0.1, 0.05], {"penalty": penalty, "family": family}
    errors = [mf.cross_validate(mf.lasso, X, y, alpha, **options).deviance for alpha in grid]
    assert mf.lasso(X, y, grid, select="cv", **options).alpha == grid[np.argmin(errors)]


@pytest.mark.parametrize("select", ["bic", "cv"])
@pytest.mark.parametrize("family", MEANS)
def test_a_factor_is_a_change_of_units_and_ones_change_nothing(family, select):
    X, y, _ = drawn(family, 50, 5, fits=9)
    factors, options = np.array([1, 2, 0.25, 8, 0.5]), {"family": family, "select": select}
    fit, scaled = mf.lasso(X, y, penalty=factors, **options), mf.lasso(X / factors, y, **options)
    close([fit.alpha, *(fit.coef[:, 1:] * factors).T], [scaled.alpha, *scaled.coef[:, 1:].T], 1e-6)
    same_bits(mf.lasso(X, y, penalty=[1] * 5, **options), mf.lasso(X, y, **options), ["coef"])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_kept_term_with_no_finite_estimate_is_separated(family, shape):
    X, y, penalty = drawn(family, *shape)
    X[1, :, 0] = (y[1] == 0) & (np.arange(shape[0]) % 2 == 0)
    fit = mf.lasso(X, y, 0.1, penalty=penalty, family=family)
    assert fit.status.tolist() == [0, mf.Status.SEPARATED, 0] and np.isnan(fit.coef[1]).all()
    assert not mf.lasso(X, y, 0.1, family=family).status.any()


def test_kept_terms_do_not_make_a_crowded_bic_take_noise():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 30, 20)), rng.normal(size=(300, 30))
    fit = mf.lasso(X, y + X[..., :10].sum(axis=2) / 2, penalty=np.arange(20) >= 10)
    assert np.mean(fit.coef[:, 11:].any(axis=1)) < 0.3


def test_names_streams_and_windows_give_the_same_fit():
    formula = "y ~ arm + x + z"
    fit = mf.lasso(formula, FRAME, 0.05, penalty=[0, 0, 1, 0.5])
    named = {"z": 0.5, "arm": 0}
    for penalty in (
        named,
        pd.Series(named),
        named | {"intercept": 0},
        {"arm[T.b]": 0, "arm[T.c]": 0, "z": 0.5},
    ):
        same_bits(mf.lasso(formula, FRAME, 0.05, penalty=penalty), fit, ["coef"])
    stream = mf.Accumulator(formula).update(FRAME[:70]).update(FRAME[70:])
    close(stream.fit(mf.lasso, alpha=0.05, penalty=named).coef, fit.coef)
    close(mf.lasso(formula, FRAME, 0.05, penalty=named, window=150)[-1].coef, fit.coef)


def test_a_table_of_factors_is_matched_to_the_groups_and_terms():
    table = pd.DataFrame([[0, 9], [9, 0], [9, 9]], ["c", "a", "b"], ["z", "x"])
    fit = mf.lasso("y ~ x + z", FRAME, 1.0, by="arm", penalty=table)
    assert (fit.coef[:, 1:] != 0).tolist() == [[True, False], [False, False], [False, True]]


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        ("l1", "l1_ratio="),
        (0.5, "alpha="),
        ([1], "each of the 2 slopes"),
        ([[1, 1]] * 2, "row of them for each fit"),
        ([1, 1, 1], "never penalised"),
        ([0, 1, 1], "each of the 2 slopes"),
        ({"intercept": 1}, "never penalised"),
        ([1, -1], "0 or more"),
        ({"x": None}, "0 or more"),
        ({"age": 0}, "the terms are"),
        ({"x": 0, "`x`": 1}, "twice"),
    ],
)
def test_bad_factors_are_explained(penalty, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.lasso("y ~ x + z", FRAME, penalty=penalty)
