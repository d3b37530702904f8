"""Tails and quantiles of t, where each statistic has degrees of freedom of its own."""

import numpy as np
import pytest
import scipy.stats

from manyfit._engine.pvalues import critical_values, tails
from manyfit._engine.runner import Runner


def test_each_terms_tail_matches_scipy():
    rng = np.random.default_rng(0)
    df = np.exp(rng.uniform(-4, 16, (3001, 3)))
    t = np.exp(rng.uniform(-5, 5, df.shape)) * rng.choice([-1, 1], df.shape)
    expected = 2 * scipy.stats.t.sf(abs(t), df)
    found = tails(Runner(), 3 * t, df.ravel(), errors=np.full(t.shape, 3.0))
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-300)


def test_the_ends_of_each_terms_tail():
    t = np.array([[0, np.inf, 1e200, np.nan, 1, 0, 1, 2]])
    df = np.array([3.5, 3.5, 0.5, 3.5, np.nan, np.nan, 0, np.inf])
    cauchy_like = 2 * scipy.stats.t.sf(1e100, 0.5) * 1e-50
    expected = [1, 0, cauchy_like, *[np.nan] * 4, 2 * scipy.stats.norm.sf(2)]
    np.testing.assert_allclose(tails(Runner(), t, df)[0], expected, rtol=1e-11)


@pytest.mark.parametrize("level", [0.5, 0.95, 1 - 1e-6])
def test_many_quantiles_match_scipy(level):
    df = np.append(np.exp(np.random.default_rng(0).uniform(-1, 12, 9000)), [1, np.inf, np.nan])
    expected = scipy.stats.t.isf((1 - level) / 2, df)
    accuracy = 2e-10 if scipy.__version__.startswith("1.16.") else 1e-11  # of SciPy's own quantiles
    np.testing.assert_allclose(critical_values(Runner(), df, level), expected, rtol=accuracy)
