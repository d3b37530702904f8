"""The multivariate probit: yⱼ = 1 where xβⱼ + εⱼ > 0, and ε is normal with the correlations R.

With sⱼ = 2yⱼ − 1, a row's likelihood is P(Zⱼ < sⱼ·xβⱼ for all j), where Z has the correlations
sⱼsₖRⱼₖ. That is exact for two responses, and simulated by GHK for more (Cappellari and Jenkins,
2003). R is estimated through partial correlations, which keeps it positive definite.
"""

import functools
from typing import Any, Unpack

import numpy as np

from ..._engine.runner import Runner
from ..._engine.tables import Tables
from ..._engine.tracing import symbols
from ..._engine.tracing.builder import LikelihoodBuilder, check_parameters
from ..._engine.tracing.laws import log_orthant
from ..._engine.tracing.programs import assemble, evaluate_program, slopes
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import log_bivariate_ndtr, ndtri, sqrt, symbol
from ..._engine.tracing.tangents import discrete
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.prediction import ScoredRows
from ..._results.statistics import derived
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, Values
from ..arguments import design_names
from .calibration import PLAIN_ROOT, calibrate
from .results import IndexPredictor, LikelihoodTest, WithCorrelations
from .shared import (
    DEFINED,
    DRAWS,
    NEARLY_ONE,
    change_terms,
    check_simulation,
    conclude,
    inside_unit,
    is_at_edge,
    is_unsettled,
    maximise,
    prepared,
    quasi_random,
    settle_correlation,
)

_MOST_RESPONSES = 8
# Nearer to a singular matrix GHK's average becomes a step function, with a peak at every draw.
_SIMULATED_ONE = 0.995
_NEAR_EDGE = 0.95  # beyond it the exact likelihood can be flat, and the simulated one rough
_RETRIED = -0.3, 0.3, 0.7  # for simulated partial correlations, with the signs of the responses'
_CLEAR = 2.0  # a ρ with fewer standard errors between it and ±1 leaves its fit in doubt


class _ProbitStatistics(WithCorrelations):
    @derived
    def correlation(self) -> np.ndarray:
        size = len(self.description.settings["outcomes"])
        matrices = np.where(np.isnan(self.error_scale)[:, None, None], np.nan, np.eye(size))
        j, k = np.tril_indices(size, -1)
        matrices[:, j, k] = matrices[:, k, j] = self.coef[:, -len(j) :]
        return matrices


class _Margins(IndexPredictor):
    def predict(self) -> np.ndarray:
        from scipy.special import ndtr

        count = len(self.statistics.description.settings["outcomes"])
        columns = self.columns()
        coef = self.coef(count)
        return ndtr(
            np.stack([self.index(coef[k * len(columns) :], columns) for k in range(count)], -1)
        )

    def indices(self) -> list[Index]:
        return self.equations(len(self.statistics.description.settings["outcomes"]))

    def mean(self, *indices: Any) -> list:
        return [symbols.ndtr(index) for index in indices]

    @property
    def loss(self) -> str:
        return "binomial deviance"

    def against(self, y: np.ndarray) -> ScoredRows:
        """Each response by its own margin. A row needs them all, as it does to be fitted."""
        source = self.rows.source
        assert source is not None and source.response is not None
        chances = self.predict()
        y = source.response.floats()
        if y.shape[-1] != chances.shape[-1] or y.ndim < 2:
            raise ValueError(f"y has shape {y.shape}; its last axis needs each fitted response.")
        y = np.where(np.isnan(y).any(axis=-1, keepdims=True), np.nan, y)
        own = np.select([y == 1, y == 0], [chances, 1 - chances], np.nan)
        return ScoredRows(np.broadcast_to(y, own.shape), chances, -2 * np.log(own))


class ProbitsFit(Fit):
    """What `mf.multivariate_probit` returns."""

    iterations = Statistic("The steps taken.")
    correlation = Statistic("The matrix of the latent errors' correlations.")


SPEC = Spec(
    "multivariate_probit",
    "Multivariate probit",
    DEFINED | {"anova"},
    (ITERATIONS, PLAIN_ROOT, Output("correlation", per="any", public=True)),
    without=(),
    counts=True,
    joint=True,
    derives=_ProbitStatistics,
    predictor=_Margins,
    comparison=LikelihoodTest,
    returns=ProbitsFit,
)


def _pairs(count: int) -> list[tuple[int, int]]:
    return [(j, k) for j in range(count) for k in range(j)]


def _from_partials(partials: list, count: int) -> list:
    """The correlations, from each pair's partial correlation given all later responses.

    Any partials within ±1 give a valid matrix, so its edge is a bound on each (the C-vine of
    Lewandowski, Kurowicka and Joe, 2009).
    """
    partial = dict(zip(_pairs(count), partials, strict=True))
    correlations = []
    for j, k in _pairs(count):
        rho = partial[j, k]
        for later in range(j + 1, count):
            a = partial[later, j]
            b = partial[later, k]
            rho = a * b + rho * sqrt((1 - a * a) * (1 - b * b))
        correlations.append(rho)
    return correlations


def _report_correlations(runner: Runner, tables: Tables, count: int) -> None:
    """In place of the partial ones, which are the last terms."""
    size = len(_pairs(count))
    terms = tables.coef.shape[1]
    inputs = list(map(symbol, range(size)))
    values = _from_partials(inputs, count)
    derivatives = [d for partial in inputs for d in slopes(values, partial)]
    partials = tables.coef[:, -size:].T
    coef = tables.coef.copy()
    coef[:, -size:] = evaluate_program(runner, assemble(values, size), partials).T
    inside = partials.clip(-NEARLY_ONE, NEARLY_ONE)
    found = evaluate_program(runner, assemble(derivatives, size), inside)
    jacobian = np.tile(np.eye(terms), (len(tables), 1, 1))
    jacobian[:, -size:, -size:] = found.reshape(size, size, len(tables)).T
    change_terms(runner, tables, coef, jacobian)


def _in_doubt(count: int, tables: Tables) -> np.ndarray:
    size = len(_pairs(count))
    partials = np.abs(tables.coef[:, -size:])
    errors = tables.stderr[:, -size:]
    near = (partials + _CLEAR * errors > 1) | ((partials > _NEAR_EDGE) & (count > 2))
    return is_unsettled(tables) | near.any(axis=1)


def _retried_partials(builder: LikelihoodBuilder, signs: list) -> list[list]:
    """`signs` are the responses, as ±1."""
    if len(signs) == 2:
        return [[-_NEAR_EDGE], [_NEAR_EDGE]]
    means = [builder.mean(sign) for sign in signs]
    directions = [
        np.sign(builder.mean(signs[j] * signs[k]) - means[j] * means[k])
        for j, k in _pairs(len(signs))
    ]
    return [[size * direction for direction in directions] for size in _RETRIED]


@functools.lru_cache(16)
def _likelihood(
    regressors: int, intercept: bool, count: int, draws: int, seed: int, named: tuple
) -> tuple[Likelihood, Refitting]:
    builder = LikelihoodBuilder(regressors, named)
    basis = builder.basis([None, *builder.x] if intercept else builder.x)
    indices = []
    signs = []
    for y in (builder.named[f"response {k}"] for k in range(count)):
        builder.invalid = builder.invalid + (y * (1 - y) != 0)
        level = ndtri(inside_unit(builder.mean(y)))
        starts = [level] if intercept else []
        signs.append(builder.derive(2 * y - 1))
        indices.append(builder.linear(basis, starts + [0] * regressors))
    first = len(builder.starts)
    bound = NEARLY_ONE if count == 2 else _SIMULATED_ONE
    partials = [builder.parameter(0, -bound, bound) for _ in _pairs(count)]
    rho = dict(zip(_pairs(count), _from_partials(partials, count), strict=True))

    def covariance(j: int, k: int) -> Any:
        return 1 if j == k else signs[j] * signs[k] * rho[j, k]

    limits = [sign * index for sign, index in zip(signs, indices, strict=True)]
    model = builder.build(
        log_orthant(limits, covariance, builder.draw),
        draws=quasi_random(draws, seed, count - 1 if count > 2 else 0),
        retries=[[*builder.starts[:first], *retry] for retry in _retried_partials(builder, signs)],
        held_first=range(first, len(builder.starts)),
    )
    outcomes = []
    if count == 2:
        outcomes = [
            log_bivariate_ndtr(a * indices[0], b * indices[1], a * b * partials[0])
            for a in (-1, 1)
            for b in (-1, 1)
        ]
    return model, Refitting(
        builder.tangent(model, discrete(outcomes, builder.indices)), bounded=True, chances=count
    )


@estimator(SPEC)
def multivariate_probit(
    X: Design,
    y: Values | None = None,
    *,
    draws: int = DRAWS,
    seed: int = 0,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> ProbitsFit:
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
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    ProbitsFit
        Its terms are "response:term" and then "rho:a:b", and `correlation` is their matrix.
        `predict` gives each response's probability on a last axis. A fit whose matrix is
        singular is `BOUNDARY`.

    References
    ----------
    Cappellari, L. and Jenkins, S. (2003). Multivariate probit regression using simulated maximum
    likelihood. Stata Journal, 3, 278–294.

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
    check_simulation(draws, seed, "A probit of two responses" if count == 2 else None)
    names = design_names(sample)
    data = prepared(sample, *(f"response {k}" for k in range(count)))
    terms = [f"{outcome}:{name}" for outcome in outcomes for name in names]
    terms += [f"rho:{a}:{b}" for j, b in enumerate(outcomes) for a in outcomes[:j]]
    check_parameters(len(terms))
    model, method = _likelihood(
        data.width, data.intercept, count, int(draws), int(seed), tuple(data.named)
    )
    doubt = functools.partial(_in_doubt, count)
    found = maximise(sample, data, model, len(terms), max_iter, in_doubt=doubt)
    tables = found.tables
    is_rho = np.arange(len(terms)) >= count * len(names)
    if count == 2:
        calibrate(sample.runner, found, method, extreme=is_at_edge(tables, -1)[:, None] & is_rho)
    else:  # the kernel's terms are partial correlations
        calibrate(sample.runner, found, method, left_out=is_rho)
    for term in range(count * len(names), len(terms)):
        settle_correlation(tables, term)
    if count > 2:
        _report_correlations(sample.runner, tables, count)
    return conclude(sample, tables, terms, names * count, outcomes=outcomes)
