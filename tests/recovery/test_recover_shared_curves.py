"""Sets of curves recover their parameters, with no start given."""

import numpy as np
import pytest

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
