"""Fama–MacBeth regression when periods differ in what they can estimate."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support import I6, Y6, close, quiet

import manyfit as mf

PANEL = pd.DataFrame({
    "y": np.r_[Y6, 2 * Y6, 6 * Y6], "x": np.tile(I6, 3), "s": list("ab" * 6 + "bc" * 3),
    "t": np.repeat([1, 2, 3], 6),
})  # fmt: skip


def test_a_period_counts_for_each_term_that_it_can_estimate():
    with pytest.warns(mf.FitWarning, match="counts only for the terms"):
        fit = mf.fama_macbeth("y ~ x + s", PANEL, "t")
    slopes = scipy.stats.ttest_1samp(0.875 * np.array([1, 2, 6]), 0)
    close(fit.coef, [0.875, 2.625, 2.6875, np.nan])
    close([fit.pvalue[1], fit.test("x").pvalue], slopes.pvalue)
    close(fit.conf_int()[1], slopes.confidence_interval())
    close(fit.df_terms, [1, 2, 1, np.nan])
    close(np.diag(fit.cov), fit.stderr**2)
    close(fit.predict(PANEL[12:14]), [3.5625, np.nan])
    assert (fit.status, fit.periods, fit.nobs) == (mf.Status.ALIASED, 3, 18)
    assert "periods" in fit.summary()


@quiet
def test_a_regressor_that_is_constant_in_each_period_spoils_only_the_intercept():
    fit = mf.fama_macbeth("y ~ x + rate", PANEL.assign(rate=PANEL["t"] / 7), "t")
    slope = mf.fama_macbeth("y ~ x", PANEL, "t").pvalue[1]
    close([*fit.pvalue, fit.test("x").pvalue], [np.nan, slope, np.nan, slope])
    assert np.isnan(fit.predict({"x": [1.0], "rate": [0.0]}))


@quiet
def test_a_term_of_one_period_has_no_error():
    fit = mf.fama_macbeth("y ~ x + z", PANEL.assign(z=PANEL["x"] ** 2 * (PANEL["t"] == 1)), "t")
    assert fit.status == mf.Status.COV_UNDEFINED and np.isfinite(fit.coef).all()
    assert np.isnan([*fit.stderr, fit.test("x + z").pvalue]).tolist() == [False, False, True, True]


@quiet
@pytest.mark.parametrize("periods", [5, 12])
def test_null_p_values_are_calibrated(periods):
    rng = np.random.default_rng(0)
    time, X = np.repeat(np.arange(periods), 8), rng.lognormal(size=(8 * periods, 3))
    X[time == 1, 2] = 0
    fit = mf.fama_macbeth(X, rng.normal(size=(8 * periods, 6000)), time)
    for p in *fit.pvalue.T, fit.f_pvalue, fit.test("x1, x2").pvalue, fit.test("x1 = x3").pvalue:
        assert np.mean(p < 0.05) < 0.065 and np.mean(p < 0.001) < 0.004
    assert np.mean(fit.pvalue < 0.05) > 0.03
