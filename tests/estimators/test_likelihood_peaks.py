"""The likelihoods reach their highest peak or have a status, and misread no argument."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats
from support import close, quiet

import manyfit as mf
from manyfit._engine.data import Block, Data
from manyfit._engine.runner import Runner
from manyfit._engine.tracing.builder import LikelihoodBuilder
from manyfit._engine.tracing.likelihood import fit_likelihood
from manyfit._engine.tracing.programs import assemble, evaluate_program
from manyfit._engine.tracing.symbols import log_bivariate_ndtr, symbol

pytestmark = quiet
X, Z, U, E = np.random.default_rng(1).normal(size=(4, 120))
LEVELS = np.digitize(X + E, [-1, 0, 1])
WAGES = np.where(Z + U > 0, X + U / 2 + E, np.nan)
CASES = np.arange(120) // 3
CHOSEN = (np.arange(3) == (X + E).reshape(-1, 3).argmax(axis=1)[:, None]).ravel()


def normal(y, x, level, slope, scale):
    return stats.norm.logpdf(y, level + slope * x, scale)


def of_table(table, **options):
    i, j = np.indices(np.shape(table))
    return mf.polychoric(i.ravel(), j.ravel(), freq_weights=np.ravel(table), **options)


@pytest.mark.parametrize(
    ("a", "b", "rho"),
    [(-1.5, -0.5, -0.999), (-200, 200, -0.97), (-30, -6, 0.999999), (-3, 3.001, -0.9999)],
)
def test_the_bivariate_normal_near_perfect_correlation(a, b, rho):
    program = assemble([log_bivariate_ndtr(*map(symbol, range(3)))], 3)
    (found,) = evaluate_program(Runner(1), program, [a, b, rho])

    def share(x):
        rest = special.log_ndtr((b - rho * x) / np.sqrt(1 - rho**2))
        return np.exp(stats.norm.logpdf(x) + rest - found)

    close(integrate.quad(share, a - 5, a, points=a - np.geomspace(1e-5, 1, 9))[0], 1, 1e-7)


@pytest.mark.parametrize(
    ("table", "rho", "loglik"),
    [
        ([[21, 1, 0, 0], [6, 4, 0, 0], [21, 33, 32, 53]], 0.888, -299.5),
        ([[88, 0, 0], [74, 24, 3], [9, 33, 31]], 0.90, -426.2),
    ],
)
def test_strong_correlations_in_tables_with_empty_cells(table, rho, loglik):
    for sign in 1, -1:
        fit = of_table(table[::sign])
        assert fit.status == 0
        close([sign * fit.coef[0], fit.loglik], [rho, loglik], 1e-3)


@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_a_table_without_discordant_pairs_is_reproduced_at_one(cov):
    table = np.array([[30, 5, 0], [0, 20, 0], [0, 7, 11]])
    for sign in 1, -1:
        fit = of_table(table[::sign], cov=cov)
        assert fit.coef == sign and fit.status == mf.Status.BOUNDARY and np.isnan(fit.stderr)
        close(fit.probabilities(), table[::sign] / table.sum(), 0, 1e-3)
    table[2, 0] = 1
    assert of_table(table, cov=cov).status == 0


def test_polyserial_is_one_where_x_separates_the_levels_but_for_ties():
    x, y = np.repeat([0, 1], [7, 5]), [0] * 7 + [1, 2, 2, 2, 2]
    for sign in 1, -1:
        fit = mf.polyserial(sign * x, y)
        assert fit.coef == sign and fit.status == mf.Status.BOUNDARY and np.isnan(fit.stderr)
        assert 1 / 792 < fit.pvalue < 0.01  # there are 792 ways to choose the rows with x = 1


def test_a_correlations_tests_agree_with_its_interval():
    for fit in (
        of_table([[8, 2], [2, 8]]),
        mf.polyserial(X, LEVELS),
        mf.heckman(X, WAGES, selection=Z),
        mf.multivariate_probit(X, np.c_[X + E > 0, U + E > 0]),
    ):
        k = next(k for k, term in enumerate(fit.terms) if term.startswith("rho"))
        close(fit.test(fit.terms[k]).pvalue, fit.pvalue[k])
        weights, upper = -2 * np.eye(len(fit.terms))[k], fit.conf_int()[k, 1]
        close(fit.test(weights, -2 * upper, alternative="greater").pvalue, 0.025, 1e-7)


def test_two_probits_leave_the_plateau_at_one():
    x, a, b = np.random.default_rng(9).normal(size=(3, 100))
    fit = mf.multivariate_probit(x, np.c_[2 * x + a > 0, 0.5 + 0.85 * a + 0.527 * b > 0])
    assert fit.status == 0
    close([*fit.coef, fit.loglik], [-0.024, 1.699, 0.594, -0.109, 0.900, -82.986], 0, 1e-3)


def test_four_probits_agree_with_their_pairs():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(1500, 1)) * [1, -0.8, 0.5, 1.2] + rng.normal(size=(1500, 4))
    fit = mf.multivariate_probit(np.empty((1500, 0)), errors > 0.2, draws=64)
    for j, k in zip(*np.tril_indices(4, -1), strict=True):
        pair = mf.multivariate_probit(np.empty((1500, 0)), errors[:, [k, j]] > 0.2)
        term = fit.terms.index(f"rho:y{k + 1}:y{j + 1}")
        close(fit.coef[term], pair.coef[-1], 0, 0.01)
        close([fit.stderr[term], fit.cov[term, term] ** 0.5], pair.stderr[-1], 0.03)


def test_heckman_finds_the_peak_at_the_edge():
    x, z, u, e = np.random.default_rng(0).normal(size=(4, 60))
    y = np.where(0.3 + x + z + u > 0, 1 + 2 * x + u + 1.3 * e, np.nan)
    fit = mf.heckman(x, y, selection=np.c_[x, z])
    a, b, *chooser, _, sigma = fit.coef
    chance, residual = np.c_[np.ones(60), x, z] @ chooser, (y - a - b * x) / sigma
    assert fit.rho == 1 and (chance + residual)[y == y].min() > 0
    rows = np.where(y == y, stats.norm.logpdf(residual) - np.log(sigma), special.log_ndtr(-chance))
    assert rows.sum() > -86.6  # the interior peak, at ρ = 0.958, has −87.2


@pytest.mark.parametrize("side", [1, -1])
def test_no_point_of_a_grid_beats_a_truncated_logistic_fit(side):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 8))
    y = 0.5 + x + stats.logistic.isf(stats.logistic.sf(-0.5 - x) * rng.random(x.shape))
    limit = {"lower" if side > 0 else "upper": 0}
    fit = mf.censored(x[..., None], side * y, dist="logistic", truncated=True, **limit)
    best = np.full(len(x), -np.inf)
    for slope in -100, -30, -10, 10, 30, 100:
        outer = np.argmax(slope * x, axis=1)[:, None]
        mean = np.take_along_axis(y - slope * x, outer, axis=1) + slope * x
        law = stats.logistic(
            mean, np.linspace(0.5, 1.2, 8)[:, None, None] * y.mean(axis=1)[:, None]
        )
        best = np.maximum(best, (law.logpdf(y) - law.logsf(0)).sum(axis=2).max(axis=0))
    assert (fit.status == 0).mean() > 0.8
    assert (fit.loglik >= best - 1e-6)[fit.status == 0].all()


def test_a_mixed_logit_ignores_its_choosers_labels():
    rng = np.random.default_rng(0)
    x, person = rng.normal(size=(400, 3)), np.arange(1200) // 15
    utility = x * rng.normal(1, 1, 80).repeat(5)[:, None] + rng.gumbel(size=x.shape)
    rows = x.ravel(), (utility == utility.max(axis=1, keepdims=True)).ravel()
    first, second = (
        mf.choice(*rows, case=np.arange(1200) // 3, panel=labels[person], random="x1")
        for labels in (np.arange(80), rng.permutation(80))
    )
    close([first.coef, first.stderr], [second.coef, second.stderr], 1e-9)


@pytest.mark.parametrize("offset", [1e6, 1e9])
@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_mle_of_an_x_far_from_zero(offset, cov):
    near = mf.mle(normal, X, X + E, [0, 0, 1], cov=cov)
    both = mf.mle(normal, np.stack([X, X + offset]), np.stack([X + E] * 2), [0, 0, 1], cov=cov)
    assert both.status.tolist() == [0, 0]
    close([both.coef[1, 1:], both.stderr[1, 1:]], [near.coef[1:], near.stderr[1:]], 1e-5)
    close(both.test([1, offset, 0]).stderr[1], near.stderr[0], 1e-4)


def test_mle_does_not_tell_columns_apart_by_their_rounding():
    def twice(y, x, a, b):
        return -((y - a * x[0] - b * x[1]) ** 2)

    assert mf.mle(twice, (X, 0.1 * X), X + E, [0, 0]).status & mf.Status.SEPARATED


def test_a_response_far_from_zero():
    for fit_of in (
        lambda far: mf.censored(X, X + E + far, lower=far),
        lambda far: mf.heckman(X, WAGES + far, selection=Z),
    ):
        near, far = fit_of(0.0), fit_of(1e10)
        assert far.status == 0
        close([far.coef[1:], far.stderr[1:]], [near.coef[1:], near.stderr[1:]], 1e-4, 1e-5)


@pytest.mark.parametrize(
    "fit_of",
    [
        lambda x: mf.multinomial(x, LEVELS),
        lambda x: mf.ordered(x, LEVELS),
        lambda x: mf.polyserial(x, LEVELS),
        lambda x: mf.censored(x, X + E, lower=0),
        lambda x: mf.heckman(x, WAGES, selection=Z),
        lambda x: mf.heckman(x, WAGES, selection=Z, method="twostep"),
        lambda x: mf.multivariate_probit(x, np.c_[X + E > 0, U + E > 0]),
        lambda x: mf.choice(x, CHOSEN, case=CASES),
        lambda x: mf.mle(normal, x, X + E, [0, 0, 1]),
    ],
)
def test_an_extreme_x_is_fitted_or_has_a_status(fit_of):
    plain = fit_of(X)
    for unit in 1e150, 1e-150, 1e200, 1e-200, 1e-310:
        if (fit := fit_of(X * unit)).status == 0:
            close(fit.pvalue, plain.pvalue, 1e-5)
    fit = fit_of(np.where(X == X[WAGES == WAGES][0], 1e300, X))
    assert fit.status or np.isfinite([fit.coef, fit.stderr]).all()


@pytest.mark.parametrize("function", [mf.multinomial, mf.ordered, mf.polyserial, mf.polychoric])
def test_a_value_outside_the_levels_spoils_only_its_fit(function):
    x, Y = np.digitize(X, [-1, 0, 1]), np.c_[LEVELS, LEVELS]
    Y[3, 1] = 9
    with pytest.warns(mf.FitWarning, match="not among levels"):
        fits = function(x, Y, levels=range(4))
    assert fits.status.tolist() == [0, mf.Status.INVALID_DATA]
    close(fits.coef[0], function(x, LEVELS).coef)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_multinomial_fit_without_its_base_level_predicts_the_others(intercept):
    x, y = np.c_[np.exp(X), Z], np.maximum(LEVELS, 1)
    fit = mf.multinomial(x, y, levels=range(4), intercept=intercept)
    assert fit.status == mf.Status.SEPARATED
    expected = mf.multinomial(x, y, intercept=intercept).predict(x)
    close(fit.predict(x), np.insert(expected, 0, 0, axis=1), 0, 1e-6)


@pytest.mark.parametrize("function", [mf.multinomial, mf.ordered, mf.polyserial])
def test_predictions_of_levels_that_memory_cannot_hold_are_refused(function):
    fits = function(X, np.tile(LEVELS[:, None], 3000))
    with pytest.raises(MemoryError, match="These predictions"):
        fits.predict(np.broadcast_to(0.0, 30_000_000))


def test_heckman_refuses_only_the_gaps_that_it_would_drop():
    frame = pd.DataFrame({"x": X + 0 * WAGES, "z": Z, "wage": WAGES, "works": WAGES == WAGES})
    call = {"selection": "works ~ z", "missing": "raise"}
    close(mf.heckman("wage ~ x", frame, **call).coef, mf.heckman(X, WAGES, selection=Z).coef)
    with pytest.raises(ValueError, match="'x' has a missing value"):
        mf.heckman("wage ~ x", frame.assign(works=Z > -1), **call)


def test_several_successes_in_a_case_get_their_cause():
    frame = pd.DataFrame({"x": X, "e": E, "y": E > 0, "case": CASES})
    with pytest.warns(mf.FitWarning, match="several chosen rows"):
        mixed = mf.choice("y ~ x", frame, case="case", random="x")
    assert mixed.status == mf.Status.INVALID_DATA
    assert mf.choice("y ~ x", frame, case="case").status == mf.Status.OK  # as matched sets
    for formula in "y ~ x", "I(e > 0) ~ x", "I(1 * y) ~ x":
        with pytest.raises(ValueError, match="exact conditional logit"):
            mf.choice(formula, frame, case="case", counts=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.choice(X, CHOSEN, case=CASES, random={"x1": "lognormal"}), "random is"),
        (lambda: mf.choice(X, CHOSEN, case=CASES, draws=999), "computed exactly"),
        (lambda: mf.choice(X, CHOSEN, case=CASES).predict(X, case=CASES, panel=CASES), "not use"),
        (lambda: mf.multivariate_probit(X, np.c_[E > 0, U > 0], seed=3), "computed exactly"),
        (lambda: mf.censored(X, E, truncated=True), "needs the limits"),
        (lambda: mf.censored(X, E, lower=True), "lower is True"),
        (lambda: mf.censored(X, E, upper=np.nan), "upper is nan"),
        (lambda: mf.censored(X, E, lower=np.inf), "not less than upper"),
        (lambda: mf.ordered(X, LEVELS, levels={0, 1, 2, 3}), "pass a list"),
        (lambda: mf.ordered(X, LEVELS, levels=dict.fromkeys(range(4))), "pass a list"),
        (lambda: mf.multinomial(X, LEVELS, levels=4), "pass a list"),
        (lambda: mf.multinomial(X, LEVELS, levels=[0, 1, np.nan]), "none may be missing"),
        (lambda: mf.heckman(X, WAGES, selection=Z).predict(X, selection=Z), "is for kind="),
        (lambda: mf.mle(normal, X, E, [0, 0, 1], mean=0), "pass a function"),
    ],
)
def test_an_argument_that_would_be_ignored_or_misread_is_an_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("unit", [1e-150, 1e-110, 1e110, 1e150])
@pytest.mark.parametrize(
    "fit_in",
    [
        lambda unit: mf.choice(X * unit, CHOSEN, case=CASES),
        lambda unit: mf.mle(normal, X * unit, X + E, [0, 0, 1]),
        lambda unit: mf.censored(X, np.maximum(X + E, 0) * unit, lower=0),
        lambda unit: mf.heckman(X, WAGES * unit, selection=Z),
    ],
    ids=["choice", "mle", "censored", "heckman"],
)
def test_extreme_units_change_no_test_of_a_slope(fit_in, unit):
    fit, plain = fit_in(unit), fit_in(1.0)
    assert fit.status == 0
    slope = plain.terms.index("slope" if "slope" in plain.terms else "x1")
    close(fit.tstat[slope], plain.tstat[slope], 1e-5)


def test_mle_leaves_a_named_response_out_of_a_frame():
    frame = pd.DataFrame({"y": X + E, "x": X})
    fit, expected = mf.mle(normal, frame, "y", [0, 0, 1]), mf.mle(normal, X, X + E, [0, 0, 1])
    close(fit.coef, expected.coef)
    close(fit.log_density(frame, frame.y), expected.log_density(X, X + E))


@pytest.mark.parametrize("intercept", [True, False])
def test_far_censored_rows_add_no_degrees_of_freedom(intercept):
    x = np.r_[5 + X[:15], -100 + X[15:]]
    fit = mf.censored(x, np.maximum(10 * x + E, 0), lower=0, intercept=intercept)
    seen = mf.censored(x[:15], 10 * x[:15] + E[:15], intercept=intercept)
    close(fit.df_terms, seen.df_terms, 1e-6)
    close(fit.conf_int(), seen.conf_int(), 1e-4)  # at the outer knots the far rows count a little


def of_builder(model, x, y, terms):
    data = Data([Block(x[..., None])], Block(y[..., None]), (len(y),), y.shape[1], False)
    return fit_likelihood(Runner(1), data, model, terms, 100)


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_the_better_start_of_a_sum_of_squares_wins_in_any_unit(unit):
    builder = LikelihoodBuilder(1)
    rate = builder.parameter(0.3)
    residual = builder.y - unit * np.sin(rate * builder.x[0])
    model = builder.build(-0.5 * residual**2, starts=[[2.9]], squares=True)
    x = np.linspace(0, 6, 40)[None]
    found = of_builder(model, x, unit * (np.sin(3 * x) + 0.01 * E[:40]), 1)
    close(found.tables.coef, [[3]], 0.01)


@pytest.mark.parametrize(("rescales", "settles"), [(1, False), (50, True)])
def test_a_robust_scale_that_still_moves_has_not_converged(rescales, settles):
    builder = LikelihoodBuilder(1)
    residual = builder.y - builder.parameter(0) - builder.parameter(0) * builder.x[0]
    scale = builder.fixed(100)
    loss = np.sqrt(1 + (residual / scale) ** 2)
    model = builder.build(-loss, residual=residual, rescales=rescales)
    x, y = np.random.default_rng(0).standard_t(2, (2, 2000, 7))
    unconverged = of_builder(model, x, y, 2).tables.has(mf.Status.NOT_CONVERGED)
    assert not unconverged.any() if settles else unconverged.mean() > 0.99
