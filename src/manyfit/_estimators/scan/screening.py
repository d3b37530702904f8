"""Rules out the pairs of a logistic or Poisson scan that cannot reach `max_pvalue`, without a fit.

At the fit without the predictor, with means μ and variances v, let g̃ be what the covariates leave
of it under the weights w·v. The score statistic is z = b·‖g̃‖, where b is Newton's first step. If
|b·g̃| < 1 in every row, μ + v·b·g̃ are possible means that solve the larger model's equations. By
duality, the likelihood ratio statistic is then at most twice their Kullback–Leibler distance from
μ. That distance is at most their χ² distance, which is z². So the signed root is at most √2·|z|,
and the estimate is finite.
"""

import numpy as np

from ..._engine import models
from ..._engine.data import Block
from ..._engine.runner import Runner
from ..._inputs.sample import Sample
from ..._kernels.batch.results import STATUS_BITS
from ..._kernels.math.families import BINOMIAL, LOG, LOGIT, POISSON
from ..._kernels.ols.cholesky import MIN_RESIDUAL_SHARE
from .. import glm
from .products import read_panels
from .responses import dense_rows

_ADJUSTMENT = 1.0  # allows for the default test's correction of the signed root
_MOST_STEP = 0.9  # of |b·g̃|


class Screen:
    """For one response."""

    @np.errstate(all="ignore")
    def __init__(self, sample: Sample, settings: dict) -> None:
        runner = Runner(1)
        data = sample.data
        method = glm.method_of(settings)
        tables = glm.solve(sample.replace(runner=runner), method, glm.SPEC, last_only=True)
        self.is_sound = not tables.flags[0] & STATUS_BITS
        eta = models.evaluate_rows(runner, data.using(), tables, ["fitted"])["fitted"][0]
        eta = eta + data.named.get("offset", data.constant(0.0)).floats()[0, :, 0]
        means = models.family_means(runner, method.family, eta)
        covariates, responses, weights = dense_rows(data)
        residuals = responses[0] - means.mean
        usable = (weights > 0) & ~np.isnan(residuals)
        roots = np.sqrt(np.where(usable, weights * means.slope, 0))
        self.is_sound &= bool(roots[usable].all())
        self._intercept = first = int(data.intercept)
        if not self.is_sound:
            return
        X = np.hstack([np.ones((data.rows, first)), covariates])
        X[:, first:] -= X[usable.argmax(), first:] * first
        basis = np.linalg.qr(np.where(usable[:, None], X, 0) * roots[:, None]).Q * usable[:, None]
        scores = np.where(usable, weights * residuals / roots, 0)
        scores -= basis @ (scores @ basis)
        self._design = np.ascontiguousarray(np.vstack([roots, scores, basis.T[first:]]))
        # No row's fitted value of a predictor, less their mean, exceeds this times their length.
        self._reach = np.max(np.linalg.norm(basis[usable, first:], axis=1) / roots[usable])

    @np.errstate(all="ignore")
    def may_pass(self, runner: Runner, predictors: Block, max_pvalue: float) -> np.ndarray:
        from scipy.special import ndtri

        values = predictors.values
        count = values.shape[1]
        if not self.is_sound or values.dtype.kind in "mM":
            return np.ones(count, bool)
        panels = read_panels(runner, predictors, bool(self._intercept))
        weight = np.sum(self._design[0] ** 2)
        products, squares = panels.multiply(self._design, weight, len(self._design) - 1)
        score = np.abs(products[:count, 0])
        explained = np.sum(products[:count, 1:] ** 2, axis=1)
        left = squares[:count] - explained
        highest = np.fmax.reduce(values, axis=0).astype(float)
        lowest = np.fmin.reduce(values, axis=0).astype(float)
        farthest = highest - lowest if self._intercept else np.maximum(highest, -lowest)
        farthest += self._reach * np.sqrt(explained)
        is_bounded = score / left * farthest < _MOST_STEP
        is_weak = score * np.sqrt(2 / left) + _ADJUSTMENT < -ndtri(max_pvalue / 2)
        return ~(is_weak & is_bounded & (left > MIN_RESIDUAL_SHARE * squares[:count]))


def can_screen(sample: Sample, settings: dict | None) -> bool:
    """For the default tests of a canonical link with a known scale, and plain rows."""
    if (
        settings is None
        or not sample.data.rows
        or sample.effects
        or sample.data.named.keys() - {"offset"}
    ):
        return False
    method = glm.method_of(settings)
    is_canonical = (method.family.family, method.family.link) in ((BINOMIAL, LOGIT), (POISSON, LOG))
    is_default = sample.options.calibrated and sample.options.cov == "classical"
    has_terms = sample.data.intercept or sample.data.width > 0
    return is_canonical and is_default and has_terms and not method.family.free
