"""Sets of curves recover their parameters, with no start given."""

import numpy as np
import pytest
from scipy.special import expit

import manyfit as mf

pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")

DOSES = np.logspace(-9, -4, 11)


def simulate(fits, groups, noise, flat=0):
    """Rising and falling curves with one baseline and one slope. The last few are flat."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), len(DOSES))
    dose = np.tile(DOSES, groups)
    plateau = np.resize([0.0, 180.0], groups)
    plateau[groups - flat :] = 100
    ec50 = np.geomspace(3e-8, 3e-6, groups)
    mean = mf.curves.hill(dose, 100, plateau[group], ec50[group], 1.2)
    y = mean + rng.normal(0, noise, (fits, len(dose)))
    return dose[None], y, group, np.r_[plateau, ec50, 100, 1.2], ((y - mean) ** 2).sum(axis=1)


@pytest.mark.parametrize(("groups", "noise"), [(2, 8), (6, 1e-4), (40, 5)])
def test_the_optimum_is_found_and_intervals_cover(groups, noise, request):
    fits = (2000 if request.config.getoption("--long") else 80) // groups
    dose, y, group, truth, rss = simulate(fits, groups, noise)
    fit = mf.curve_fit(mf.curves.hill, dose, y, groups=group, shared=["baseline", "slope"])
    assert (fit.rss <= rss).all()
    lower, upper = np.moveaxis(fit.conf_int(), -1, 0)
    assert 0.89 < np.mean((lower < truth) & (truth < upper)) < 0.995


def least_on_a_grid(x, y):
    """Of logistic curves with one left level: y is (curves, rows). The right levels are exact."""
    slopes = np.outer([-1, 1], np.geomspace(0.3, 40, 25)).reshape(-1, 1, 1)
    shapes = expit(slopes * (x - np.arange(-10, -3, 0.03)[:, None])).reshape(-1, len(x))
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    rises = (y - left for left in np.arange(94, 106, 0.25))
    return min((own**2).sum() - ((own @ shapes.T) ** 2).max(axis=1).sum() for own in rises)


def test_a_plate_with_a_flat_curve_reaches_the_best_of_its_optima():
    """These plates also have a poorer optimum, at which every curve converges."""
    rng = np.random.default_rng(1)
    x = np.repeat(np.linspace(-9, -4, 11), 2)
    middle = rng.uniform(-8, -5, (200, 2, 1))
    y = mf.curves.logistic4(x, 100, np.c_[[10, 100]], middle, 2.5)
    y = (y + 4 * rng.normal(size=y.shape))[[114, 174, 177, 192]]
    options = {"groups": np.repeat([0, 1], 22), "shared": "left", "tests": "textbook"}
    fit = mf.curve_fit(mf.curves.logistic4, np.tile(x, (1, 2)), y.reshape(4, 44), **options)
    assert (fit.rss < [least_on_a_grid(x, own) + 0.1 for own in y]).all()


def test_curves_that_are_unlike_the_strongest_are_found():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 100, 80)
    centres = rng.uniform(10, 90, (12, 1))
    mean = mf.curves.gaussian(x, rng.choice([-9, 3, 20], (12, 1)), centres, 3, 1)
    y = mean + rng.normal(0, 0.2, mean.shape)
    options = {"groups": np.repeat(range(12), 80), "shared": "width"}
    fit = mf.curve_fit(mf.curves.gaussian, np.tile(x, 12), y.ravel(), **options)
    assert fit.status == 0 and fit.rss < ((y - mean) ** 2).sum()


@pytest.mark.parametrize(
    ("model", "lowest", "highest", "shared", "groups"),
    [
        (mf.curves.biexponential, [2, 0.3, 2, 1.5], [9, 0.3, 9, 6], "rate1", 5),
        (mf.curves.biexponential, [2, 0.1, 2, 3], [9, 0.7, 9, 3], "rate1", 40),
        (mf.curves.logistic5, [10, 0, 2, 0.5, 0.5], [10, 3, 8, 1.5, 0.5], ["left", "skew"], 5),
    ],
)
def test_curves_that_can_be_written_in_two_ways_are_matched(model, lowest, highest, shared, groups):
    """The rate that is shared may be the slow one or the fast one."""
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, 30)
    truth = rng.uniform(lowest, highest, (4 * groups, len(lowest)))
    mean = model(x, *truth.T[..., None]).reshape(4, -1)
    y = mean + rng.normal(0, 0.03, mean.shape)
    options = {"groups": np.repeat(range(groups), 30), "shared": shared, "tests": "textbook"}
    fit = mf.curve_fit(model, np.tile(x, (1, groups)), y, **options)
    assert (fit.rss < ((y - mean) ** 2).sum(axis=1)).all()


def test_the_level_that_is_named_is_shared_though_the_other_would_fit_better():
    rng = np.random.default_rng(0)
    y = mf.curves.hill(DOSES, np.c_[[90, 100, 110]], 10, 3e-7, 1.2) + rng.normal(0, 1, (3, 11))
    options = {"groups": np.repeat(range(3), 11), "shared": "baseline", "tests": "textbook"}
    fit = mf.curve_fit(mf.curves.hill, np.tile(DOSES, 3), y.ravel(), **options)
    assert fit.term("baseline").coef == pytest.approx(100, abs=5)


def test_flat_curves_do_not_narrow_the_interval_of_a_baseline():
    dose, y, group, _, _ = simulate(1, 12, 4, flat=9)
    fit, active = (
        mf.curve_fit(
            mf.curves.hill, dose[:, kept], y[:, kept], groups=group[kept], shared="baseline"
        )
        for kept in (group >= 0, group < 3)
    )
    widths = [np.diff(own.conf_int()[0, -1])[0] / own.sigma[0] for own in (fit, active)]
    assert widths[0] == pytest.approx(widths[1], rel=0.15)
