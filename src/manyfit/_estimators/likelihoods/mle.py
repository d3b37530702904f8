"""Maximum likelihood for a user's own row function: θ maximises Σ w·logpdf(y, x, θ).

The function is traced, which gives its exact derivatives. The covariance is the inverse of the
observed information.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from ..._engine.tracing import responses, tangents
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.frozen import Frozen
from ..._engine.tracing.functions import as_argument, trace
from ..._engine.tracing.graph import UntraceableError
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import operate, where
from ..._inputs.containers.frames import library_of
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.indices import Index
from ..._results.rows.matching import read_new_rows
from ..._results.rows.prediction import ScoredRows
from ..._spec import ITERATIONS, Spec
from ..._types import Design, Values
from ..curve_fit.reading import choose_curve_coding, read_model, read_starts
from .calibration import PLAIN_ROOT, calibrate, use_t_tests
from .decorrelation import MOST_PARAMETERS, profile_sheared, refit_correlated, sheared_parameters
from .results import IndexPredictor, LikelihoodTest
from .shared import DEFINED, conclude, maximise, prepared


class _Means(IndexPredictor):
    def apply(self, function: Callable | None, *first: Any) -> np.ndarray:
        """function(*first, x, *parameters) at each row."""
        if function is None:
            raise ValueError("A saved fit holds no code; pass its logpdf to mf.load as model=.")
        self.check_room()
        columns = self.columns(intercept=False)
        parameters = self.per_row(self.statistics.coef)

        def value(*inputs: Any) -> list:
            rest = inputs[len(first) :]
            x = as_argument(rest[: len(columns)])
            return [trace(function, *inputs[: len(first)], x, *rest[len(columns) :])]

        return self.evaluate_symbols(value, *first, *columns, *parameters)[0]

    def predict(self) -> np.ndarray:
        coding: Any = self.statistics.description.coding
        if coding.mean is None:
            raise ValueError("A saved fit holds no code; pass its mean to mf.load as mean=.")
        return self.apply(coding.mean)

    @property
    def loss(self) -> None:
        """A density of the user's own may leave out any constant."""

    def against(self, y: np.ndarray) -> ScoredRows:
        coding: Any = self.statistics.description.coding
        return ScoredRows(y, self.predict(), -2 * self.apply(coding.model, y))

    def indices(self) -> list[Index]:
        return [[x] for x in self.design()] + self.parameters()

    def mean(self, *indices: Any) -> list:
        coding: Any = self.statistics.description.coding
        return [
            trace(coding.mean, as_argument(indices[: coding.inputs]), *indices[coding.inputs :])
        ]


def _predictor(x: Any, y: Any) -> Any:
    """A model without x gets zeros, shaped and labelled as y is."""
    if x is not None:
        return x
    if library_of(y) == "xarray":
        return 0 * y.notnull()  # which keeps a lazy array lazy
    return np.broadcast_to(0.0, np.shape(y))


def score_rows(fit: Fit, x: Design, y: Values, *, by: Values | None = None) -> Any:
    """Each row's log-likelihood under its fit.

    Parameters
    ----------
    x, y
        New rows, as for `mle`. `x` is None if the model has no predictor.
    by : keys, optional
        Each row's group, as for `predict`.

    Returns
    -------
    array
        `logpdf` at each row, shaped and labelled as a prediction is.

    Examples
    --------
    >>> fit = mf.mle(lambda y, x, rate: np.log(rate) - rate * y, None, [1, 2, 3], p0=[1])
    >>> fit.log_density(None, [0, 2]).round(3)
    array([-0.693, -1.693])
    """
    rows = read_new_rows(fit._statistics, _predictor(x, y), y, with_response=True, by=by)
    coding: Any = fit._statistics.description.coding
    return rows.label(_Means(rows).apply(coding.model, rows.as_given(rows.data.response)))


class MLEFit(Fit):
    """What `mf.mle` returns."""

    iterations = Statistic("The steps taken.")

    log_density = score_rows


SPEC = Spec(
    "mle",
    "Maximum likelihood",
    DEFINED,
    (ITERATIONS, PLAIN_ROOT),
    {"p0": "start"},
    without=("intercept",),
    counts=True,
    vector=True,
    predictor=_Means,
    comparison=LikelihoodTest,
    returns=MLEFit,
)


def _traced(
    logpdf: Frozen, builder: LikelihoodBuilder, parameters: list
) -> tuple[Any, tuple[list, list]]:
    """A row's value, and its first and second derivatives."""
    try:
        value = trace(logpdf.function, builder.y, as_argument(builder.x), *parameters)
        first, second = builder.derivatives(value)
    except UntraceableError as error:
        raise TypeError(
            f"mle needs logpdf's derivatives, but {error}. It may use arithmetic, if, and the "
            "elementwise functions of math, NumPy and scipy.special, on one row."
        ) from None
    # A product such as 0·∞, in a row that does not depend on a parameter, must count as zero.
    return value, ([operate("finite", d) for d in first], [operate("finite", d) for d in second])


class _Model(NamedTuple):
    likelihood: Likelihood
    method: Refitting
    has_scale: bool  # or may have one, for all that its logpdf shows


def _with_tests(
    builder: LikelihoodBuilder, model: Likelihood, value: Any, parameters: list
) -> _Model:
    """By the best form of r* that the logpdf allows."""
    y = builder.y
    indices = builder.indices
    if responses.is_linear(value, y, indices):
        part = tangents.linear_in_response(value, y, indices)
        is_count = operate("floor", y) == y
        steps = [where(is_count, s, np.nan) for s in tangents.gradient(part.canonical, parameters)]
        return _Model(model, Refitting(builder.tangent(model, [part], steps=steps)), False)
    if (pivot := responses.find_pivot(value, y, indices)) is not None:
        with contextlib.suppress(UntraceableError):
            part = tangents.continuous(value, pivot, y, indices)
            return _Model(model, Refitting(builder.tangent(model, [part]), continuous=True), True)
    part = tangents.empirical(value, indices)
    return _Model(model, Refitting(builder.tangent(model, [part]), empirical=True), True)


@functools.lru_cache(64)
def _likelihood(logpdf: Frozen, inputs: int, bounds: tuple, named: tuple) -> _Model:
    builder = LikelihoodBuilder(inputs, named)
    parameters = [builder.parameter(None, *limits) for limits in bounds]
    value, derivatives = _traced(logpdf, builder, parameters)
    return _with_tests(builder, builder.build(value, derivatives), value, parameters)


@functools.lru_cache(16)
def _sheared_likelihood(logpdf: Frozen, inputs: int, count: int, named: tuple) -> _Model:
    builder = LikelihoodBuilder(inputs, named)
    parameters = sheared_parameters(builder, count)
    value, derivatives = _traced(logpdf, builder, parameters)
    model = builder.build(
        value, derivatives, to_terms=np.eye(count, builder.coefficients), closing=derivatives[1]
    )
    return _with_tests(builder, model, value, [])


@estimator(SPEC)
def mle(
    logpdf: Callable,
    x: Design | None,
    y: Values,
    p0: Values | Mapping[str, float],
    bounds: tuple[Any, Any] | None = None,
    *,
    mean: Callable | None = None,
    max_iter: int = 500,
    **options: Unpack[Keywords],
) -> MLEFit:
    """Maximise any likelihood of independent rows, with exact derivatives.

    Parameters
    ----------
    logpdf : function
        ``logpdf(y, x, a, b, ...)`` of one row. It may use arithmetic, `if`, the elementwise
        functions of `math`, NumPy and `scipy.special`, and the commonest laws of `scipy.stats`.
    x, y, p0, bounds
        As for `curve_fit`. With `x` None, each fit is a last axis of `y`.
    mean : function, optional
        ``mean(x, a, b, ...)``, for `predict`.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.
    **options
        Those of `ols`, without `intercept`. Weights multiply the rows' log-likelihoods, and `cov`
        is "classical", "HC0", "HC1" or a `Cluster`.

    Returns
    -------
    MLEFit
        Its terms are named after the parameters, and `log_density(x, y)` scores rows. The optimum
        is the one that `p0` leads to. A parameter that has no finite estimate, or that the data do
        not determine, is NaN, and its fit `SEPARATED`. Tests are by r*, as for `glm`.

    Examples
    --------
    >>> def logpdf(y, x, rate):
    ...     return np.log(rate) - rate * y
    >>> mf.mle(logpdf, None, [[1, 2, 3], [2, 4, 6]], p0=[1], bounds=(0, np.inf)).coef.round(3)
    array([[0.5 ],
           [0.25]])
    """
    if p0 is None:
        raise TypeError("mle needs p0, a start at which the likelihood is positive.")
    if mean is not None and not callable(mean):
        raise TypeError(f"mean is {mean!r:.60}; pass a function of (x, a, b, ...).")
    settings = Options.of(SPEC, options)
    coding, names = read_model(logpdf, p0, bounds, None, settings, takes_y=True)
    coding.mean = mean
    x = _predictor(x, y)
    if settings.dim is None and isinstance(y, str):  # the column that it names is no predictor
        x, y = choose_curve_coding(coding, x, y, settings)
    sample = read_sample(x, y, settings, coding)
    data = prepared(sample)
    starts = read_starts(sample, p0, coding.bounds, names)
    starts = np.where(np.isinf(starts), np.nan, starts)  # the kernel reads ∞ as aliased
    frozen = Frozen.of(logpdf)
    named = tuple(data.named)
    model = _likelihood(frozen, coding.inputs, tuple(map(tuple, coding.bounds.T)), named)
    found = maximise(sample, data, model.likelihood, len(names), max_iter, starts)
    tables = found.tables

    def refit(given: np.ndarray, fits: np.ndarray) -> tuple[Maximised, Refitting]:
        sheared, method, _ = _sheared_likelihood(frozen, coding.inputs, len(names), named)
        return maximise(sample, data, sheared, len(names), max_iter, given, fits), method

    refits = []
    if len(names) <= MOST_PARAMETERS:
        refits = refit_correlated(sample.runner, found, coding.bounds, refit)
    if model.has_scale:
        use_t_tests(sample, tables, tables.nobs)
    replaced = sum((own.taken for own in refits), np.zeros(len(tables), bool))
    if profiled := calibrate(sample.runner, found, model.method, left_out=replaced[:, None]):
        for own in refits:
            profile_sheared(sample.runner, own, tables, profiled)
    return conclude(sample, tables, names, undefined=["predict"] if mean is None else [])
