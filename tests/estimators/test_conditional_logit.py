"""`choice` with several successes in a case, against R's clogit and a sum over all sets."""

import itertools

import numpy as np
import pytest
from scipy import special
from support import close, quiet, same_bits
from test_cox import PATIENTS, R

import manyfit as mf


def matched_sets(seed, fits, cases=12, size=5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(fits, cases * size, 1))
    case = np.arange(cases * size) // size
    y = 0.8 * X[..., 0] + rng.normal(size=cases)[case] + rng.logistic(size=X.shape[:2]) > 0
    return X, y, case


def test_it_is_the_exact_method_of_clogit():
    expected = R["clogit"]["family"]
    fit = mf.choice("died ~ age + dose + arm", PATIENTS, case="family")
    for name in "coef", "stderr", "loglik":
        close(getattr(fit, name), expected[name], 1e-8)
    with pytest.raises(ValueError, match="several successes"):
        fit.score(PATIENTS)


def test_its_likelihood_sums_over_every_set_of_successes():
    X, y, case = matched_sets(0, 1, 6, 10)
    fit = mf.choice(X[0], y[0], case=case)
    total = 0
    for eta, chosen in zip((X[0] @ fit.coef).reshape(6, 10), y.reshape(6, 10), strict=True):
        sets = list(map(sum, itertools.combinations(eta, chosen.sum())))
        total += eta[chosen].sum() - special.logsumexp(sets)
    close(fit.loglik, total)
    assert fit.nobs == np.sum(y.reshape(6, 10).std(axis=1) > 0)


@quiet
def test_a_fit_of_single_choices_is_the_same_beside_others():
    X, y, case = matched_sets(1, 3)
    y[1] = np.arange(60) % 5 == case % 5
    y[2] = X[2, :, 0] > 0
    fits = mf.choice(X, y, case=case)
    same_bits(fits[1], mf.choice(X[1], y[1], case=case), ["coef", "stderr", "nobs"])
    assert fits.status[2] == mf.Status.SEPARATED and fits.pvalue[2, 0] < 1e-6


def test_the_response_is_refused_as_the_case():
    for case in "died", PATIENTS.died.to_numpy():
        with pytest.raises(ValueError, match="which matched set"):
            mf.choice("died ~ age + dose + arm", PATIENTS, case=case)


def test_a_matching_variable_is_said_not_to_vary():
    frame = PATIENTS.assign(size=PATIENTS.groupby("family").age.transform("mean"))
    with pytest.warns(mf.FitWarning, match="size does not vary among the rows") as caught:
        fit = mf.choice("died ~ age + size + dose", frame, case="family")
    assert len(caught) == 1 and fit.status == mf.Status.ALIASED
    with pytest.warns(mf.FitWarning, match="size depends on the terms before it"):
        mf.choice("died ~ age + size + dose", frame.assign(size=2 * frame.age), case="family")


def test_cases_too_large_are_refused_at_once():
    X, y, case = matched_sets(2, 1, 2, 2000)
    with pytest.raises(ValueError, match="ordinary logit"):
        mf.choice(X[0], y[0], case=case)
