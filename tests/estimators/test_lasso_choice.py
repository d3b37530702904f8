"""The lasso's choice of alpha and its start, where neighbours, ties or offsets could sway them."""

import numpy as np
import pytest
from support import close

import manyfit as mf


@pytest.mark.parametrize(
    ("rows", "own"),
    [
        (60, {"alpha": 1e-9, "l1_ratio": 0.0}),
        (60, {"alpha": 0.01, "l1_ratio": 0.5}),
        (60, {"l1_ratio": 0.5}),
        (8, {}),
    ],
)
def test_a_logistic_net_is_the_same_beside_slower_fits(rows, own):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8, rows, 9))
    X[0, :, 8] = X[0, :, 0]
    strengths = np.linspace(0.5, 8, 8)[:, None]
    y = strengths * X[..., 1] + rng.logistic(size=(8, rows)) > 0
    together = mf.lasso(X, y, family="binomial", **own)
    for k in range(8):
        alone = mf.lasso(X[k], y[k], family="binomial", **own)
        for name in "coef", "alpha", "df_effective":
            np.testing.assert_array_equal(getattr(together, name)[k], getattr(alone, name))


@pytest.mark.parametrize("regressors", [10, 30])
@pytest.mark.parametrize("noise", [0, 1e-5])
def test_of_alphas_with_the_same_terms_the_least_shrunk_is_chosen(regressors, noise):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 15, regressors))
    fits = mf.lasso(X, X[..., 0] + noise * rng.normal(size=(20, 15)))
    errors = np.abs(fits.coef[:, 1] - 1)
    assert np.median(errors) < 3e-5
    assert errors.max() < 1e-3  # a column that is much like the first joins it sooner


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("shift", [-300, -40, 40, 300])
def test_a_shift_of_the_offset_moves_only_the_intercept(family, shift):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 3))
    offset = rng.normal(size=80)
    eta = 0.7 * X[:, 0] + offset
    y = rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.logistic(size=80) > 0
    plain = mf.lasso(X, y, family=family, offset=offset)
    shifted = mf.lasso(X, y, family=family, offset=offset + shift)
    assert plain.status == shifted.status == mf.Status.OK
    close(shifted.coef + np.array([shift, 0, 0, 0]), plain.coef, 1e-8, 1e-8)
    close(shifted.alpha, plain.alpha, 1e-8)


def test_each_of_very_many_fits_gets_its_own_alpha_and_factors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60_000, 8, 4)), rng.normal(size=(60_000, 8))
    alpha, penalty = rng.uniform(50, 99, 60_000), rng.random((60_000, 4)) < 0.5
    assert (mf.lasso(X, y, alpha, threads=1).alpha == alpha).all()
    assert ((mf.lasso(X, y, 99, penalty=penalty, threads=1).coef[:, 1:] == 0) == penalty).all()
