"""A curve's area, and the test that it is not flat."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import manyfit as mf
from manyfit.curves import exponential, gaussian, hill, logistic4, power_law

pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")

DOSE = np.repeat(np.logspace(-9, -4, 11), 2)
T = np.linspace(0, 4, 12)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def line(x, a, b):
    return a + b * x


def flat(x, level):
    return level + 0 * x


def logistic_area(low, high, left, right, middle, slope):
    rise = np.logaddexp(0, slope * (high - middle)) - np.logaddexp(0, slope * (low - middle))
    return left * (high - low) + (right - left) * rise / slope


def unfitted(model, x, y):
    """For the test of activity, which needs no optimum."""
    return mf.curve_fit(model, x, y, np.ones(model.__code__.co_argcount - 1), max_iter=1)


@pytest.mark.parametrize("slope", [0.3, 3, 300, 1e7])
def test_an_area_has_many_digits_however_steep_the_curve(slope):
    def shifted(x, left, right, middle, slope):  # no parameter is at the step
        return logistic4(x, left, right, middle + 0.777, slope)

    fit = mf.curve_fit(shifted, T, shifted(T, 9, 2, 1, slope), fixed={"middle": 1, "slope": slope})
    assert_allclose(fit.area(-1, 5).estimate, logistic_area(-1, 5, 9, 2, 1.777, slope), 1e-10)


def test_areas_of_peaks_poles_and_tails():
    peak = mf.curve_fit(gaussian, T, gaussian(T, 3, 2, 0.5, 1) + noise(12) / 99)
    height, _, width, _ = peak.coef
    for reach in 1e6, np.inf:
        found = peak.area(-reach, reach, above="baseline").estimate
        assert_allclose(found, height * width * np.sqrt(2 * np.pi), 1e-10)
    decay = mf.curve_fit(exponential, T, exponential(T, 5, 1, 1) + noise(12) / 9)
    found = decay.area(0, np.inf, above="floor")
    ratio = decay.derive(lambda height, rate: height / rate)
    assert_allclose([found.estimate, found.stderr], [ratio.estimate, ratio.stderr], 1e-9)
    with pytest.warns(mf.FitWarning, match="1 of 1 areas are NaN, since the integral diverges"):
        assert np.isnan(decay.area(0, np.inf).estimate)
    poles = mf.curve_fit(power_law, T[1:], power_law(T[1:, None], 2, np.array([-0.5, -1.5])))
    with pytest.warns(mf.FitWarning, match="1 of 2 areas"):
        assert_allclose(poles.area(0, 1).estimate, [4, np.nan], 1e-8)


def test_an_area_over_log_doses_is_that_of_the_logistic():
    y = hill(DOSE, 100, 0, 3e-7, 1) + 4 * noise(22)
    found = mf.curve_fit(hill, DOSE, y).area(1e-9, 1e-4, log=True, above=100, average=True)
    other = mf.curve_fit(logistic4, np.log10(DOSE), y).area(-9, -4)
    assert_allclose(found.conf_int(), other.conf_int() / 5 - 100, 1e-7)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_a_lines_area_is_a_contrast(cov):
    y = T + noise(12)
    found = mf.curve_fit(line, T, y, cov=cov, tests="textbook").area(0, 2)
    expected = mf.ols(T, y, cov=cov, tests="textbook").test([2, 2])
    assert_allclose(
        [*found.conf_int(), found.pvalue], [*expected.conf_int(), expected.pvalue], 1e-7
    )


@pytest.mark.parametrize(
    "truth", [(100, 3e-7, 1), (0, 3e-4, 1), (0, 5e-7, 6), (0, 4e-7, 100)], ids=str
)
def test_intervals_cover_for_flat_partial_and_steep_curves(truth):
    plateau, ec50, slope = truth
    fit = mf.curve_fit(hill, DOSE[None], hill(DOSE, 100, *truth) + 4 * noise(48, 22))
    lower, upper = fit.area(1e-9, 1e-4, log=True).conf_int().T
    area = logistic_area(-9, -4, 100, plateau, np.log10(ec50), slope * np.log(10))
    assert np.mean((lower < area) & (area < upper)) > 0.85
    assert np.median(upper - lower) < 70


def test_a_saved_fit_needs_the_rows_again(tmp_path):
    y = 100 + noise(8, 22)
    fit = mf.curve_fit(hill, DOSE[None], y)
    fit.save(tmp_path / "fit.mf")
    saved = mf.load(tmp_path / "fit.mf", model=hill)
    with pytest.warns(mf.FitWarning, match="no limits"):
        assert np.isnan(saved.area(0, 1e-5).conf_int()).any()
    assert_allclose(saved.area(0, 1e-5, X=DOSE, y=y).conf_int(), fit.area(0, 1e-5).conf_int())
    assert_allclose(saved.test_activity(DOSE, y).pvalue, fit.test_activity().pvalue)
    with pytest.warns(mf.FitWarning, match="no limits"):
        mf.concat([fit, mf.curve_fit(hill, DOSE[None], y + 1)]).area(0, 1e-5)
    with pytest.raises(ValueError, match="not kept"):
        saved.test_activity()
    with pytest.raises(ValueError, match="not the rows"):
        saved.test_activity(DOSE, y + 1)


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ((2, 1), {}),
        ((np.nan, 1), {}),
        (([0, 1], 2), {}),
        ((0, 1), {"log": True}),
        ((0, 1), {"above": "c"}),
        ((0, np.inf), {"average": True}),
    ],
)
def test_bad_areas_are_refused(limits, options):
    with pytest.raises(ValueError, match=r"low|above"):
        mf.curve_fit(line, T, T + noise(12)).area(*limits, **options)


def test_a_lines_activity_is_its_slopes_test():
    y, weights = T / 2 + noise(12), 1 + T
    found = mf.curve_fit(line, T, y, weights=weights).test_activity()
    assert_allclose(found.pvalue, mf.ols(T, y, weights=weights).pvalue[1], 1e-6)
    known = mf.curve_fit(line, T, y, weights=weights, absolute_weights=True)
    assert_allclose(known.test_activity().pvalue, 2 * stats.norm.sf(abs(known.tstat[1])), 1e-6)


@pytest.mark.parametrize(("model", "x"), [(hill, DOSE), (hill, DOSE[::4]), (gaussian, T)])
def test_activity_holds_its_level_without_wasting_it(model, x):
    y = 100 + noise(20_000, len(x))
    pvalue = unfitted(model, x[None], y).test_activity().pvalue
    assert 0.01 < np.mean(pvalue < 0.05) < 0.055
    assert 0.0002 < np.mean(pvalue < 0.001) < 0.0016


def test_activity_is_the_same_alone_in_any_order_and_in_any_units():
    y = hill(DOSE, 100, 90, 1e-6, 2) + 4 * noise(6, 22)
    y[1, 3] = y[2, 7] = y[3, 2:] = np.nan
    y[4] = 7
    together = unfitted(hill, DOSE[None], y).test_activity().pvalue
    alone = [unfitted(hill, 1e6 * DOSE[::-1], own[::-1] / 9).test_activity().pvalue for own in y]
    assert_allclose(together, alone, 1e-6)
    assert np.isnan(together).tolist() == [False, False, False, True, True, False]


def test_a_comparison_with_a_flat_line_allows_for_the_search():
    y = noise(12, 5)
    fit = mf.curve_fit(gaussian, T, y)
    level = mf.curve_fit(flat, T, y)
    assert_allclose(mf.compare(level, fit, nested=True).pvalue, fit.test_activity().pvalue)
    assert_allclose(mf.compare(level, mf.curve_fit(line, T, y)).pvalue, mf.ols(T, y).f_pvalue)
    counts = [mf.curve_fit(model, T, np.arange(12), family="poisson") for model in (flat, hill)]
    with pytest.raises(ValueError, match="without meaning"):
        mf.compare(*counts)
    with pytest.raises(ValueError, match="normal and independent"):
        counts[1].test_activity()
