import numpy as np
from recovery import is_rare, recovery, settles
from scipy.signal import lfilter

import manyfit as mf


def autoregressive(draw, root):
    return lfilter([1], [1, -root], draw.normal())


@recovery(mf.unit_root, rows=(200, 2000), root=[-0.5, 0, 0.6], trend=["c", "ct"])
def test_adf_finds_a_stationary_series(draw, root, trend):
    y = 1e4 + 3 * np.arange(draw.rows) * (trend == "ct") + autoregressive(draw, root)
    fit = mf.unit_root(y, trend=trend)
    assert settles(fit).all()
    assert is_rare(np.sum(fit.pvalue > 0.05), draw.fits, 0.05)


@recovery(mf.unit_root, rows=(200, 2000), trend=["c", "ct"])
def test_kpss_finds_a_random_walk(draw, trend):
    fit = mf.unit_root(autoregressive(draw, 1), "kpss", trend)
    assert is_rare(np.sum(~(fit.pvalue < 0.05)), draw.fits, 0.2)


@recovery(mf.cointegration, rows=(200, 2000), root=[0.3, 0.7], slope=[0.1, -1e4])
def test_a_relation_and_its_half_life(draw, root, slope):
    x = 50 + autoregressive(draw, 1)
    fit = mf.cointegration(x, 2 + slope * x + autoregressive(draw, root))
    assert settles(fit).all()
    assert is_rare(np.sum(fit.pvalue > 0.05), draw.fits, 0.05)
    # The slope's error falls as 1 / n.
    assert np.median(abs(fit.coef[:, 1] - slope)) < 3 / (1 - root) / draw.rows
    np.testing.assert_allclose(np.median(fit.half_life), np.log(0.5) / np.log(root), 0.15)
