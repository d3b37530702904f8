"""The intervals of breaks and of their regimes cover, however faint or strong the change."""

import numpy as np
from recovery import covers, is_no_worse, recovery, settles

import manyfit as mf


def trend_and_season(draw):
    time = np.arange(draw.rows) / draw.rows
    return np.broadcast_to(np.c_[time, np.sin(25 * time)], (draw.fits, draw.rows, 2))


def covers_all(fit, positions, levels):
    """Each regime has only an intercept."""
    covers(fit.position_bounds, positions)
    table = fit.tidy_regimes()
    truth = np.c_[levels, np.zeros((len(levels), len(fit.terms) - 1))]
    covers(table[["lower", "upper"]].to_numpy().reshape(len(fit), *truth.shape, 2), truth)


@recovery(mf.breaks, change=[0.3, 2, 1e4], place=[0.5, 0.8])
def test_one_break(draw, change, place):
    first = int(place * draw.rows)
    noise = draw.normal()
    fit = mf.breaks(trend_and_season(draw), change * (np.arange(draw.rows) >= first) + noise, 1)
    is_no_worse(fit.rss, (noise**2).sum(axis=1), settles(fit))
    covers_all(fit, [first], [0, change])


@recovery(mf.breaks, rows=(40, 200), changes=[(3, -3), (100, 2)])
def test_two_breaks_among_gaps(draw, changes):
    firsts = np.array([0.35, 0.7]) * draw.rows
    levels = np.cumsum([0, *changes])
    y = levels[np.searchsorted(firsts, np.arange(draw.rows), "right")] + draw.normal()
    y[draw.rng.random(y.shape) < 0.2] = np.nan
    covers_all(mf.breaks(draw.normal(1), y, 2), firsts, levels)


@recovery(mf.breaks, rows=(40, 200), change=[0.5, 3, 1e4])
def test_a_break_in_correlated_errors(draw, change):
    noise = draw.normal()
    for i in range(1, draw.rows):
        noise[:, i] = 0.6 * noise[:, i - 1] + 0.8 * noise[:, i]
    y = change * (np.arange(draw.rows) >= draw.rows // 2) + noise
    fit = mf.breaks(trend_and_season(draw), y, 1, ar1="estimate")
    settles(fit)
    covers_all(fit, [draw.rows // 2], [0, change])
