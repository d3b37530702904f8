"""Inputs that trip other least-squares tools. Expected values are from exact arithmetic."""

import numpy as np
import pytest
from support import (
    BATCHES,
    I6,
    R2,
    SLOPE,
    SLOPE_ERROR,
    SLOPE_P,
    WINDOWS,
    Y6,
    Z6,
    close,
    fit_in,
    stream,
)

from manyfit import Status


@pytest.fixture(params=[*BATCHES, *WINDOWS, stream])
def ols(request):
    return fit_in(request.param)


def is_base_fit(fit, term=1):
    close(fit.coef[term], SLOPE, 1e-13)
    pvalue = SLOPE_P if fit.estimable[term] else np.nan
    close([fit.stderr[term], fit.pvalue[term], fit.r2], [SLOPE_ERROR, pvalue, R2])
    assert fit.df_resid == 4


def test_textbook(ols):
    fit = ols([5, 15, 25, 35, 45, 55], [5, 20, 14, 32, 22, 38])
    close([*fit.coef, fit.r2, fit.predict([5])[0]], [5.6333, 0.54, 0.71588, 8.3333], 1e-5)


@pytest.mark.parametrize(
    "x",
    [1.7e9 + I6, 1.7e15 + I6, 2**62 + 77 + np.arange(6), 2**64 - 6 + np.arange(6, dtype=np.uint64)],
)
def test_large_offset(ols, x):
    fit = ols(x, Y6)
    is_base_fit(fit)
    assert fit.status == Status.OK
    close(fit.predict(x), 23 / 21 + SLOPE * I6, 1e-12)


def test_large_offset_in_the_response(ols):
    is_base_fit(ols(I6, Y6 + 1e12))
    is_base_fit(ols(I6, Y6.astype(int) + 2**61 + 5))


def test_large_offset_beside_a_column_of_ones(ols):
    is_base_fit(ols(np.column_stack([np.ones(6), 1.7e9 + I6]), Y6, intercept=False))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_mixed_units(ols, dtype):
    fit = ols(np.column_stack([1e6 * I6, Z6]).astype(dtype), (Y6 + 10 * Z6).astype(dtype))
    close(fit.coef[2], 503 / 52, 1e-13)
    assert fit.df_resid == 3


@pytest.mark.parametrize("scale", [2.0**600, 2.0**-600, 2.0**1020, 2.0**-1000])
def test_extreme_scale(ols, scale):
    fit = ols(I6 * scale, Y6 * scale)
    is_base_fit(fit)
    close([fit.coef[0] / scale, fit.sigma / scale], [23 / 21, 1.0976164653])
    close(fit.test("x1 = 1").stat, (SLOPE - 1) / SLOPE_ERROR)


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_extreme_weights(ols, scale):
    is_base_fit(ols(I6, Y6, weights=np.full(6, scale)))


def test_collinear(ols):
    fit = ols(np.column_stack([I6, 2 * I6 + 1]), Y6)
    is_base_fit(fit)
    assert fit.status == Status.ALIASED and fit.rank == 2
    assert np.isnan([fit.coef[2], fit.stderr[2], fit.pvalue[2]]).all()
    assert not fit.estimable.any()
    close(fit.predict([[100, 201], [1, 4]]), [23 / 21 + 100 * SLOPE, np.nan])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_collinear_to_storage_precision(ols, dtype):
    a, b = (np.sqrt(I6 + 2) + 30).astype(dtype), np.cos(I6).astype(dtype)
    fit = ols(np.column_stack([a, b, dtype(0.1) * a - dtype(0.7) * b, Z6.astype(dtype)]), Y6)
    assert np.isnan(fit.coef).tolist() == [False, False, False, True, False]
    assert fit.estimable.tolist() == [True, False, False, False, True]


def test_constant_regressor(ols):
    fit = ols([0.1] * 6, Y6)
    assert fit.status == Status.ALIASED
    close(fit.coef, [Y6.mean(), np.nan])
    assert fit.r2 == 0 and np.isnan(fit.fstat)


def test_column_of_zeros_needs_no_row(ols):
    fit = ols(np.column_stack([np.zeros(2), [1, 3], np.zeros(2)]), [2, 7])
    assert fit.status == Status.ALIASED | Status.NO_RESIDUAL_DF
    close(fit.coef, [-0.5, np.nan, 2.5, np.nan])
    assert fit.estimable.tolist() == [True, False, True, False]


def test_constant_response(ols):
    fit = ols([0, 1, 2, 3, 4, 7], [0.1] * 6)
    assert fit.status == Status.PERFECT_FIT
    close([fit.r2, *fit.pvalue, *fit.stderr, fit.fstat], [np.nan, 0, np.nan, 0, 0, np.nan])


def test_perfect_fit(ols):
    fit = ols(np.column_stack([I6 / 3, Z6]), 0.7 * (I6 / 3) + 0.1)
    assert fit.status == Status.PERFECT_FIT
    close([fit.r2, fit.f_pvalue, *fit.pvalue, fit.rss], [1, 0, 0, 0, np.nan, 0])
    close([fit.test("x1 = 0.7").pvalue, fit.test("x1 = 1").pvalue], [np.nan, 0])


def test_nearly_exact(ols):
    fit = ols(I6, 2 * I6 + 1 + 2.0**-30 * np.array([1, -1, 0, 0, -1, 1]))
    assert fit.status == Status.OK
    close(fit.stderr[1], 2.226286771e-10)


def test_no_spare_rows(ols):
    fit = ols([1, 3], [2, 7])
    assert fit.status == Status.NO_RESIDUAL_DF
    close(fit.coef, [-0.5, 2.5])
    assert np.isnan(
        [*fit.pvalue, *fit.stderr, fit.sigma, fit.fstat, fit.aic, *fit.conf_int()[0]]
    ).all()


def test_too_few_rows(ols):
    for fit in ols(np.column_stack([I6, Z6 + 1])[:2], Y6[:2]), ols(I6, Y6, min_obs=7):
        assert fit.status == Status.TOO_FEW_ROWS
        assert np.isnan([*fit.coef, *fit.pvalue, fit.r2, fit.df_resid, fit.loglik]).all()


@pytest.mark.parametrize("where", ["X", "y", "weights", "negative"])
def test_invalid_data(ols, where):
    given = {"X": I6.copy(), "y": Y6.copy(), "weights": np.ones(6)}
    given["weights" if where == "negative" else where][3] = -1 if where == "negative" else np.inf
    fit = ols(**given)
    assert fit.status == Status.INVALID_DATA
    assert np.isnan([*fit.coef, *fit.stderr, fit.r2]).all()


def test_zero_weights(ols):
    fit = ols(np.append(I6[:5], np.inf), Y6, weights=[1, 1, 1, 1, 0, 0])
    assert fit.df_resid == 2 and fit.nobs == 4
    close(fit.pvalue[1], 0.1684781594)


def test_weighted_r2(ols):
    close(ols(I6, Y6 + 100, weights=[1, 4, 1, 9, 1, 16]).r2, 0.9213488714)


def test_no_intercept(ols):
    close(ols(I6 + 1, Y6 + 10, intercept=False).r2, 0.8935775763)


@pytest.mark.parametrize("columns", [[np.full(6, 3.0)], [Z6, 1 - Z6]])
def test_r2_is_centred_when_the_columns_span_a_constant(ols, columns):
    fit = ols(np.column_stack([I6, *columns]), Y6, intercept=False)
    usual = ols(np.column_stack([I6, *columns[1:]]), Y6)
    close([fit.r2, fit.r2_adj, fit.fstat], [usual.r2, usual.r2_adj, usual.fstat])


@pytest.mark.parametrize(
    "y",
    [
        np.ma.array(Y6, mask=I6 == 2),
        np.where(I6 == 2, np.nan, Y6),
        np.ma.array(Y6.astype(int), mask=I6 == 2),
    ],
)
def test_missing_cell(ols, y):
    fit = ols(I6, y)
    close([*fit.coef, fit.stderr[1]], [123 / 86, 85 / 86, 0.2489386159])


def test_missing_first_rows(ols):
    is_base_fit(ols(np.append(np.full(90, np.nan), I6 + 1e9), np.append(np.ones(90), Y6)))


def test_far_tail(ols):
    j = np.arange(200.0)
    fit = ols(j, j + (-1) ** j / 8)
    close(fit.log_pvalue[1], -1217.663393)
    assert fit.pvalue[1] == 0


@pytest.mark.parametrize("unit", ["D", "s", "us", "ns"])
def test_dates(ols, unit):
    days = np.arange("2024-02-27", "2024-03-04", dtype="M8[D]").astype(f"M8[{unit}]")
    fit = ols(days, Y6)
    is_base_fit(fit)
    close(fit.coef[0], 23 / 21 - SLOPE * 19780)
    close(fit.predict(days.astype("M8[ms]")), 23 / 21 + SLOPE * I6)
    days[2] = "NaT"
    close(ols(days, Y6).coef[1], 85 / 86)


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_short_intervals(ols, unit):
    times = np.datetime64("2024-05-05T12:00:00.123456789") + np.arange(6).astype(f"m8[{unit}]")
    is_base_fit(ols(times, Y6, time_unit=unit))
