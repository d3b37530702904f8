"""Breaks, spectra, splines and kernels: against R, SciPy and brute force."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, signal, special
from support import ROOT, close, quiet, read_csv, some_weights, with_ones

import manyfit as mf

pytestmark = quiet
R = json.loads((ROOT / "tests/references/shapes.json").read_text())


def test_affairs_give_what_glmnet_and_pls_give():
    frame = read_csv("affairs")
    X, y = frame[["age", "yearsmarried", "religiousness", "occupation", "rating"]], frame.affairs
    for family, own in ("binomial", y > 0), ("poisson", y):
        fit = mf.lasso(X, own, 0.04, l1_ratio=0.6, standardize=True, family=family)
        close(fit.coef, R[f"net {family}"], 1e-6)
    close([mf.pls(X, y, 2).coef, mf.pcr(X, y, 2).coef], [R["pls"], R["pcr"]])


def test_down_gives_what_segmented_gives():
    fit = mf.segmented("log(cases / births) ~ age", read_csv("down"), weights="cases")
    for name, expected in R["down"].items():
        close(getattr(fit, name), expected, 1e-5)
    assert fit.pvalue_break < 1e-8


@pytest.mark.parametrize(("breaks", "rows"), [(1, 30), (2, 14), (3, 9)])
def test_no_grid_of_breaks_does_better(breaks, rows):
    rng = np.random.default_rng(breaks)
    x, w = rng.uniform(0, 6, (20, rows)), rng.uniform(0.5, 2, rows)
    x[::2] = np.round(x[::2] * 3) / 3
    y = np.sin(x) * rng.integers(0, 3, (20, 1)) + rng.normal(0, 0.3, x.shape)
    fits = mf.segmented(x + 1e6, y, breaks, weights=w)
    close(fits.rss, (w * fits.residuals(x + 1e6, y) ** 2).sum(axis=1), 1e-6, 1e-12)
    for k in np.flatnonzero(fits.status & 3 == 0):
        places = np.union1d(x[k], np.linspace(0, 6, {1: 3000, 2: 90, 3: 18}[breaks]))
        knots = np.array(list(itertools.combinations(places, breaks)))[:, None]
        designs = np.dstack(
            [np.tile(with_ones(x[k]), (len(knots), 1, 1)), np.maximum(x[k, :, None] - knots, 0)]
        )
        designs, own = designs * np.sqrt(w)[:, None], y[k] * np.sqrt(w)
        misses = own - np.vecdot(designs, (np.linalg.pinv(designs, 1e-10) @ own)[:, None])
        assert fits.rss[k] <= np.sum(misses**2, axis=1).min() * (1 + 1e-7) + 1e-12
    assert np.mean(fits.status & 3 == 0) > 0.6


def test_a_break_has_the_errors_and_bands_of_its_curve():
    x = np.linspace(0, 10, 5000)
    y = 1 + x - 3 * np.maximum(x - 6.1, 0) + np.random.default_rng(0).normal(size=5000)
    fit = mf.segmented(x, y)
    curve = mf.curve_fit(lambda x, a, b, c, d: a + b * x + c * np.maximum(x - d, 0), x, y, fit.coef)
    close([fit.coef, fit.stderr], [curve.coef, curve.stderr], 1e-6)
    close(fit.predict_interval(x).upper, curve.predict_interval(x).upper, 1e-6, 1e-8)
    assert mf.segmented(x, 2 * x).status & mf.Status.COV_UNDEFINED
    with pytest.raises(ValueError, match="too many to search"):
        mf.segmented(x, y, 3)


@pytest.mark.parametrize("frequencies", [np.linspace(0.01, 3, 150), np.geomspace(0.01, 3, 61)])
def test_a_spectrum_gives_what_scipy_gives(frequencies):
    rng = np.random.default_rng(0)
    t, w = rng.uniform(0, 20, 30), some_weights(0, 30)
    Y = 5 + 2 * np.cos(2 * np.pi * 0.7 * t - 1)[:, None] + rng.normal(size=(30, 200))
    Y[3, 7] = np.nan
    shared, weighted = (
        mf.spectrum(t, Y, frequencies),
        mf.spectrum(t, Y[:, 9], frequencies, weights=w),
    )
    for fit, y, weights in (
        (shared[199], Y[:, 199], None),
        (shared[7], Y[:, 7], None),
        (weighted, Y[:, 9], w),
    ):
        call, options = (
            (t[y == y], y[y == y], 2 * np.pi * frequencies),
            {"floating_mean": True, "weights": weights},
        )
        close(fit.power, signal.lombscargle(*call, normalize=True, **options), 1e-8)
        waves = signal.lombscargle(*call, normalize="amplitude", **options)
        close(fit.amplitude * np.exp(1j * fit.phase), waves, 1e-8)
        assert fit.frequency == frequencies[fit.power.argmax()]
        close(fit.pvalue_peak, fit.false_alarm.min(), 1e-7)
    lean = mf.spectrum(t, Y, frequencies, keep="peak")
    close(lean.coef, shared.coef)
    assert not hasattr(lean, "power") and not hasattr(lean, "amplitude")


def test_slow_waves_that_nearly_cancel_make_no_false_peak():
    rng = np.random.default_rng(0)
    t, y = rng.uniform(0, 1.5, (300, 7)), rng.normal(size=(300, 7))
    fit = mf.spectrum(t, y, [0.02, 0.03], 2)
    for k in range(300):
        angles = 2 * np.pi * 0.02 * t[k, :, None] * [1, 2]
        basis = np.linalg.qr(with_ones(np.c_[np.cos(angles), np.sin(angles)]))[0]
        assert fit.power[k, 0] < np.sum((y[k] @ basis[:, 1:]) ** 2) / (7 * y[k].var()) + 1e-8


def test_harmonics_and_frequencies_that_the_times_cannot_show():
    t, y = np.arange(24.0), np.random.default_rng(1).normal(size=(24, 99))
    for harmonics in 1, 3:
        fits = mf.spectrum(t, y, grid := [0, 0.07, 0.25, 0.5, 1], harmonics)
        for k, frequency in enumerate(grid):
            angles = 2 * np.pi * frequency * np.outer(t, np.arange(1, harmonics + 1))
            design = with_ones(np.c_[np.cos(angles), np.sin(angles)])
            fitted = design @ np.linalg.lstsq(design, y, 1e-9)[0]
            close(fits.power[:, k], fitted.var(axis=0) / y.var(axis=0), 1e-9, 1e-12)
            close(
                fits.predict(t)[:, fits.frequency == frequency],
                fitted[:, fits.frequency == frequency],
                1e-8,
                1e-10,
            )


@pytest.mark.parametrize(
    ("name", "data", "formula", "family"),
    [
        ("mcycle", "mcycle", "accel ~ s(times, k=20)", "gaussian"),
        ("ozone", "airquality", "Ozone ~ Month + s(Wind) + s(Temp)", "gaussian"),
        ("works", "psid1976", "I(participation == 'yes') ~ youngkids + s(experience)", "binomial"),
        ("kids", "psid1976", "oldkids ~ education + s(age)", "poisson"),
    ],
)
def test_additive_models_give_what_mgcv_gives(name, data, formula, family):
    frame, expected = read_csv(data).dropna(), R[name]
    fit, linear = mf.gam(formula, frame, family), slice(len(expected["coef"]))
    close([fit.coef[linear], fit.stderr[linear]], [expected["coef"], expected["stderr"]], 2e-3)
    close(fit.df_effective, expected["df"], 2e-3)
    band = fit.predict_interval(
        pd.DataFrame({"times": [0, 15, 21, 40, 70]}) if name == "mcycle" else frame[:5],
        "confidence",
    )
    mean, error = np.array([expected["mean"], expected["error"]])
    link = {"binomial": special.expit, "poisson": np.exp}.get(family, np.positive)
    close(band.mean, link(mean), 2e-3)
    close(band.stderr, error * (link(mean + 1e-6) - link(mean)) / 1e-6, 3e-3)
    assert (
        fit.status == 0
        and np.isnan(fit.pvalue[linear.stop :]).all()
        and np.isnan(fit.test(fit.terms[-1]).pvalue)
    )


def test_ozone_reaches_the_better_of_two_reml_optima():
    fit = mf.gam("log(Ozone) ~ s(Temp) + s(Wind)", read_csv("airquality"))
    assert fit.status == 0
    close(fit.df_smooths, R["optima"]["df"], 1e-3)
    close(fit.predict(pd.DataFrame({"Temp": [57, 97], "Wind": 10})), R["optima"]["mean"], 1e-4)


def test_related_smooths_reach_one_optimum_in_either_order_and_any_company():
    rng = np.random.default_rng(0)
    X = special.ndtr(rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], (400, 60)))
    y = 0.6 * np.sin(rng.uniform(2, 16, (400, 1, 2)) * X).sum(axis=2) + rng.normal(size=(400, 60))
    fits = mf.gam(X, y, smooth=[0, 1])
    assert not fits.status.any()
    close(mf.gam(X[..., ::-1], y, smooth=[0, 1]).df_smooths[:, ::-1], fits.df_smooths, 0.02)
    np.testing.assert_array_equal(mf.gam(X[::3], y[::3], smooth=[0, 1]).coef, fits.coef[::3])


def test_a_term_beside_a_smooth_allows_for_its_chosen_shape():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (6000, 12, 2))
    y = np.sin(5 * X[..., 1]) + rng.normal(size=(6000, 12))
    fit, textbook = (mf.gam(X, y, smooth=[1], tests=own) for own in ("calibrated", "textbook"))
    close(textbook.pvalue[:, 1], 2 * special.stdtr(fit.df_resid, -abs(fit.tstat[:, 1])), 1e-8)
    assert 0.04 < np.mean(fit.pvalue[:, 1] < 0.05) < 0.055 < np.mean(textbook.pvalue[:, 1] < 0.05)


@pytest.mark.parametrize(
    ("family", "offset"), [("gaussian", 1e8), ("poisson", -40), ("binomial", 40)]
)
def test_a_constant_offset_moves_only_the_intercept(family, offset):
    rng = np.random.default_rng(0)
    z = rng.uniform(0, 6, 200)
    y = 1.0 * (rng.normal(size=200) < np.sin(z))
    plain = mf.gam(z, y, family, smooth=[0])
    moved = mf.gam(z, y, family, smooth=[0], offset=np.full(200, offset))
    assert moved.status == 0
    close(moved.coef + np.eye(10)[0] * offset, plain.coef, 1e-4, 1e-5)


@pytest.mark.parametrize("events", [0, 1, 9])
def test_a_rare_exposure_beside_a_smooth_has_the_test_of_a_glm(events):
    rng = np.random.default_rng(0)
    z, exposed = rng.uniform(0, 6, 400), np.arange(400) < 12
    y = np.where(exposed, np.arange(400) < events, rng.poisson(0.3 * np.exp(np.sin(z))))
    fit = mf.gam(np.c_[exposed, z], y, "poisson", smooth=[1])
    plain = mf.glm(np.c_[exposed, np.sin(z)], y, "poisson")
    assert fit.status == plain.status == (0 if events else mf.Status.SEPARATED)
    assert np.isnan(fit.coef[1]) == (events == 0) and np.isfinite(fit.predict([[0, 1.0]]))
    close(fit.log_pvalue[1], plain.log_pvalue[1], 0.15)
    close(fit.conf_int()[1], plain.conf_int()[1], 0, 0.1)


def test_the_bands_of_a_smooth_cover_it_and_a_line_stays_straight():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 6, (400, 100, 2))
    truth = np.sin(X[..., 0]) + X[..., 1]
    fits = mf.gam(X, truth + rng.normal(0, 0.3, truth.shape), smooth=[0, "x2"])
    band = fits.predict_interval(X, "confidence")
    assert (
        not fits.status.any() and 0.94 < np.mean((band.lower < truth) & (truth < band.upper)) < 0.98
    )
    assert np.median(fits.df_smooths[:, 0]) > 4 and np.median(fits.df_smooths[:, 1]) < 1.01
    plain, exact = mf.gam(X, truth), mf.ols(X, truth)
    close([plain.coef, plain.stderr], [exact.coef, exact.stderr], 1e-7)
    with pytest.raises(ValueError, match="added by itself"):
        mf.gam("y ~ s(a):b", pd.DataFrame(X[0], columns=["a", "b"]).assign(y=0))


def left_out_error(X, y, metric):
    gaps = X[:, None] - X
    near = special.softmax(-0.5 * np.vecdot(gaps @ metric, gaps) - 1e300 * np.eye(len(y)), axis=1)
    return np.sum((y - near @ y) ** 2)


@pytest.mark.parametrize("metric", ["learn", "diagonal"])
def test_a_learned_metric_is_at_a_minimum(metric):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 70, 2)) * [1, 100]
    y = np.sin(X @ [1.5, 0.01]) + rng.normal(0, 0.15, (12, 70))
    fits = mf.kernel_regression(X, y, metric)
    assert not fits.status.any()
    for k in range(3):
        close(fits.press[k], left_out_error(X[k], y[k], fits.metric[k]))
        for change in np.eye(2) + rng.normal(0, 1e-3, (9, 2, 2)) * (
            [[1, 0.01], [100, 1]] if metric == "learn" else np.eye(2)
        ):
            assert fits.press[k] < left_out_error(X[k], y[k], change @ fits.metric[k] @ change.T)
    if metric == "learn":
        assert abs(np.median(fits.metric[:, 0, 0] / fits.metric[:, 0, 1]) / 150 - 1) < 0.15


def test_a_given_bandwidth_gives_what_statsmodels_gives():
    from statsmodels.nonparametric.kernel_regression import KernelReg

    X, y, new = np.split(np.random.default_rng(1).normal(size=(40, 5)), [2, 3], axis=1)
    expected = KernelReg(y[:, 0], X, "cc", "lc", [0.5, 2]).fit(new)[0]
    close(mf.kernel_regression(X, y[:, 0], [4, 0.25]).predict(new), expected)


@pytest.mark.parametrize("shape", [(5, 3), (40, 1), (300, 8)])
def test_the_narrowest_band_solves_its_linear_program(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(24, *shape)), rng.standard_t(3, (24, shape[0]))
    X[::2], y[::4] = X[::2] > 0, np.rint(y[::4])
    fits = mf.interval_predictor(X, y)
    for k, design in enumerate(map(with_ones, X)):
        rows = np.c_[np.vstack([design, -design]), -np.ones(2 * shape[0])]
        least = optimize.linprog(
            np.eye(shape[1] + 2)[-1], rows, np.r_[y[k], -y[k]], bounds=(None, None)
        ).fun
        close(fits.half_width[k], least, 1e-8, 1e-12)
    close(abs(fits.residuals(X, y)).max(axis=1), fits.half_width, 1e-9, 1e-12)
    assert not (fits.status & ~mf.Status.ALIASED).any()


def test_the_scenario_bound_is_tight():
    x, y = np.random.default_rng(0).normal(size=(2, 1000, 2030, 1))
    fits = mf.interval_predictor(x[:, :30], y[:, :30, 0])
    band = fits.predict_interval(x[:, 30:])
    held = np.mean((band.lower <= y[:, 30:, 0]) & (y[:, 30:, 0] <= band.upper), axis=1)
    assert 0.87 < np.mean(held >= fits.reliability(0.9)) < 0.93


@pytest.mark.parametrize("ceiling", ["ce_fdh", "cr_fdh"])
def test_necessity_matches_areas_on_a_grid_and_all_shuffles(ceiling):
    x, y = np.array([[3, 1, 2, 2, 6, 9], [2, 1, 1, 4, 4.5, 7]])
    grid = np.linspace(1, 9, 4001) + 1e-3

    def ceiling_of(y):
        steps = np.where(x <= grid[:, None], y, -np.inf).max(axis=1)
        corners = np.flatnonzero(np.diff(steps, prepend=-np.inf))
        if ceiling == "ce_fdh" or len(corners) < 2:
            return steps
        return np.polyval(np.polyfit(grid[corners] - 1e-3, steps[corners], 1), grid)

    effects = [
        np.mean(7 - ceiling_of(np.array(own))[:-1].clip(1, 7)) / 6
        for own in itertools.permutations(y)
    ]
    fit = mf.necessity(x, y, ceiling, draws=20_000)
    close([fit.effect_size, *fit.coef], effects[0], 1e-6)
    close(fit.pvalue, np.mean(np.array(effects) > effects[0] - 1e-6), 0.1)
    close(fit.predict(grid), ceiling_of(y))
    close(
        fit.bottlenecks([0.4, 0.7]),
        [grid[ceiling_of(y) >= 1 + 6 * s][0] for s in (0.4, 0.7)],
        0,
        3e-3,
    )
    assert mf.necessity(x, 0 * y).status == mf.Status.ALIASED


def test_mirrors_aliases_and_extreme_units():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 3, (300, 40))
    y = 20 * np.minimum(x, 0.05) + rng.normal(0, 0.2, x.shape)
    for breaks in 1, 2:
        close(mf.segmented(x, y, breaks).rss, mf.segmented(-x, y, breaks).rss, 1e-4)
    t, grid = np.arange(40.0), np.linspace(0, 1, 41)
    shared, own = (mf.spectrum(times, y * 1e170, grid) for times in (t[None], t + 0 * x))
    assert (
        mf.spectrum(t[None], y, grid).frequency == own.frequency
    ).all() and own.frequency.max() <= 0.5
    close(shared.r2, mf.spectrum(t[None], y, grid).r2)
    close(mf.pls(t, 1e170 * y[0]).coef, 1e170 * mf.pls(t, y[0]).coef)
    for estimator in mf.gam, mf.kernel_regression:
        assert estimator(t, 1e170 * y[0]).status == mf.Status.NOT_CONVERGED
    band = mf.interval_predictor(x[..., None], y).predict_interval(x[..., None])
    assert ((band.lower <= y) & (y <= band.upper)).all()
