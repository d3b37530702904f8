"""The multivariate probit."""

import functools
from typing import Unpack

import numpy as np

from ..._engine.tracing.laws import log_orthant
from ..._engine.tracing.likelihood import Sketch, check_parameters
from ..._engine.tracing.symbols import maximum, minimum, ndtri
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import read_sample
from ..._kernels.optimise.likelihood import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit
from ..._results.statistics import derived
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, Values
from ..arguments import design_names
from .results import IndexPredictor, LikelihoodTest, WithCorrelations
from .shared import (
    DEFINED,
    NEARLY_ONE,
    check_simulation,
    conclude,
    maximise,
    prepared,
    quasi_random,
    settle_correlation,
)

_MOST_RESPONSES = 8


class _ProbitStatistics(WithCorrelations):
    @derived
    def correlation(self) -> np.ndarray:
        size = len(self.description.settings["outcomes"])
        matrices, (j, k) = (
            np.eye(size) + 0 * self.error_scale[:, None, None],
            np.tril_indices(size, -1),
        )
        matrices[:, j, k] = matrices[:, k, j] = self.coef[:, -len(j) :]
        return matrices


class _Margins(IndexPredictor):
    def predict(self) -> np.ndarray:
        from scipy.special import ndtr

        columns, coef = self.columns(), self.coef()
        count = len(self.statistics.description.settings["outcomes"])
        return ndtr(
            np.stack([self.index(coef[k * len(columns) :], columns) for k in range(count)], -1)
        )


SPEC = Spec(
    "multivariate_probit",
    "Multivariate probit",
    DEFINED | {"anova"},
    (ITERATIONS, Output("correlation", "The matrix of the latent errors' correlations.", "any")),
    without=(),
    counts=True,
    joint=True,
    derives=_ProbitStatistics,
    predictor=_Margins,
    comparison=LikelihoodTest,
)


@functools.lru_cache(16)
def _likelihood(
    regressors: int, intercept: bool, count: int, draws: int, seed: int, named: tuple
) -> Likelihood:
    sketch = Sketch(regressors, named)
    basis, limits, signs = sketch.basis([None] * intercept + sketch.x), [], []
    for y in (sketch.named[f"response {k}"] for k in range(count)):
        sketch.invalid = sketch.invalid + (y * (1 - y) != 0)
        level = ndtri(minimum(maximum(sketch.mean(y), 1e-13), 1 - 1e-13))
        signs.append(sketch.derive(2 * y - 1))
        limits.append(signs[-1] * sketch.linear(basis, [level] * intercept + [0] * regressors))
    rho = {
        (j, k): sketch.parameter(0, -NEARLY_ONE, NEARLY_ONE) for j in range(count) for k in range(j)
    }
    value = log_orthant(
        limits, lambda j, k: 1 if j == k else signs[j] * signs[k] * rho[j, k], sketch.draw
    )
    return sketch.build(value, draws=quasi_random(draws, seed, (count - 1) * (count > 2)))


@estimator(SPEC)
def multivariate_probit(
    X: Design,
    y: Values | None = None,
    *,
    draws: int = 256,
    seed: int = 0,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> Fit:
    """Probits of several yes-or-no responses, whose latent errors are correlated.

    Parameters
    ----------
    X, **options
        As for `multinomial`. A formula is "y1 + y2 ~ x".
    y : (*batch, n, responses) array or frame, of 0 and 1
        From two to eight. A row with a gap in any is dropped.
    draws, seed : int
        Two responses are exact. More are simulated by GHK, at these quasi-random points.
    max_iter : int

    Returns
    -------
    Fit
        Its terms are "response:term" and then "rho:a:b", and `correlation` is their matrix.
        `predict` gives each response's probability on a last axis.

    Examples
    --------
    >>> Y = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [2, 1, 1, 2], axis=0)
    >>> mf.multivariate_probit(np.empty((6, 0)), Y).correlation.round(3)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    sample, outcomes = read_sample(X, y, Options.of(SPEC, options)).with_joint_responses()
    if not 2 <= (count := len(outcomes)) <= _MOST_RESPONSES:
        raise ValueError(f"y has {count} responses; pass from 2 to {_MOST_RESPONSES}.")
    check_simulation(draws, seed)
    names, data = design_names(sample), prepared(sample, *(f"response {k}" for k in range(count)))
    terms = [f"{outcome}:{name}" for outcome in outcomes for name in names]
    terms += [f"rho:{a}:{b}" for j, b in enumerate(outcomes) for a in outcomes[:j]]
    check_parameters(len(terms))
    model = _likelihood(data.width, data.intercept, count, int(draws), int(seed), tuple(data.named))
    tables = maximise(sample, data, model, len(terms), max_iter).tables
    for term in range(count * len(names), len(terms)):
        settle_correlation(tables, term)
    return conclude(sample, tables, terms, names * count, outcomes=outcomes)
