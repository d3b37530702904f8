"""Negative binomial mixed models, against glmmTMB and a direct integral."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import manyfit as mf

REFERENCE = json.loads((Path(__file__).parent.parent / "references/repeated.json").read_text())
CELLS = pd.DataFrame(REFERENCE["cells"])
FAMILY = "negative_binomial"
pytestmark = pytest.mark.filterwarnings("ignore::manyfit.FitWarning")


@pytest.mark.parametrize("random", REFERENCE["counts"])
def test_values_are_those_of_glmmtmb(random):
    fit = mf.mixed(f"y ~ x + {random}", CELLS, offset="size", family=FAMILY, points=1)
    expected = dict(REFERENCE["counts"][random])
    assert_allclose(fit.variances["sd"].dropna(), expected.pop("sd"), 1e-4)
    for name, value in expected.items():
        assert_allclose(getattr(fit, name), value, 1e-4, err_msg=name)


def sparse_pairs(groups):
    rng = np.random.default_rng(1)
    g = np.arange(2 * groups) // 2
    x = rng.normal(size=len(g))
    means = np.exp(x / 2 - 1.5 + 2 * rng.normal(size=groups)[g]) * rng.gamma(2, 0.5, len(g))
    return x, rng.poisson(means), g


def test_quadrature_maximises_the_integral():
    x, y, g = sparse_pairs(100)
    nodes = np.linspace(-8, 8, 321)

    def loglik(level, slope, sd, dispersion):
        means = np.exp((level + slope * x)[:, None] + sd * nodes)
        rows = stats.nbinom.logpmf(y[:, None], 1 / dispersion, 1 / (1 + dispersion * means))
        pairs = rows[::2] + rows[1::2] + stats.norm.logpdf(nodes)
        return special.logsumexp(pairs, axis=1, b=nodes[1] - nodes[0]).sum()

    fit = mf.mixed(x, y, groups=g, family=FAMILY, points=60)
    best = np.array([*fit.coef, fit.variances["sd"][0], fit.dispersion])
    assert_allclose(fit.loglik, loglik(*best), atol=1e-5)
    for step in 1e-4 * np.eye(4):
        assert abs(loglik(*best + step) - loglik(*best - step)) < 2e-7


def test_propagation_is_near_quadrature():
    x, y, g = sparse_pairs(200)
    exact = mf.mixed(x, y, groups=g, family=FAMILY, points=40)
    mended, laplace = (
        mf.mixed(x, y, groups=[g, g % 2], family=FAMILY, points=points) for points in (None, 1)
    )
    assert abs(mended.dispersion - exact.dispersion) < abs(laplace.dispersion - exact.dispersion)
    assert_allclose(mended.coef[1], exact.coef[1], atol=exact.stderr[1] / 5)


def test_counts_that_are_not_overdispersed_get_the_poisson_fit():
    rng = np.random.default_rng(0)
    y = rng.binomial(20, special.expit(rng.normal(size=12)[CELLS["donor"] - 1]))
    fit, poisson = (
        mf.mixed("y ~ x + (1 | donor)", CELLS.assign(y=y), family=own)
        for own in (FAMILY, "poisson")
    )
    assert fit.dispersion == 0 and not hasattr(poisson, "dispersion")
    for name in "coef", "stderr", "loglik", "icc":
        assert_allclose(getattr(fit, name), getattr(poisson, name), 1e-4, err_msg=name)


def test_a_bad_gene_spoils_no_other():
    y = CELLS["y"].to_numpy(float)
    Y = np.column_stack([y - 1e3, 0 * y, y * 1e6, y])
    fits = mf.mixed("~ x + (1 | donor)", CELLS, y=Y, family=FAMILY)
    alone = mf.mixed("y ~ x + (1 | donor)", CELLS, family=FAMILY)
    assert fits.status[0] == mf.Status.INVALID_DATA and fits.status[1] and not fits.status[2]
    assert_allclose(fits.pvalue[3], alone.pvalue, 1e-6)


def test_scores_use_the_fitted_dispersion():
    fit = mf.mixed("y ~ x + (1 | donor)", CELLS, family=FAMILY)
    y = CELLS["y"].to_numpy()
    saturated, fitted = (
        stats.nbinom.logpmf(y, 1 / fit.dispersion, 1 / (1 + fit.dispersion * means))
        for means in (y, np.asarray(fit.predict(CELLS)))
    )
    assert_allclose(fit.score(CELLS).deviance, 2 * np.mean(saturated - fitted))
