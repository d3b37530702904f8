"""Censored and truncated regression: y* = xβ + σ·ε, where ε has the density f and the law F.

With z = (y − xβ)/σ, and y moved to the limit if it is beyond one, a row's likelihood is

    f(z)/σ      if it is observed,
    F(z)        if it is censored below,
    1 − F(z)    if it is censored above

(Tobin, 1958). Under truncation every row is observed, and f(z)/σ is divided by the chance of lying
between the limits. The parameters are β and log σ, and they start from least squares.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, Unpack

import numpy as np

from ..._checks import check_choice, check_flag
from ..._engine.tables import Tables
from ..._engine.tracing.builder import Basis, LikelihoodBuilder
from ..._engine.tracing.laws import LAWS
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import (
    absolute,
    exp,
    log,
    log_between,
    maximum,
    minimum,
    operate,
    sqrt,
    summed,
    where,
)
from ..._engine.tracing.tangents import CanonicalPart, continuous, discrete
from ..._inputs.containers.shapes import read_rows
from ..._inputs.options import Keywords, Options
from ..._inputs.parsing import read_sample
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._results.rows.positions import recall_argument
from ..._results.rows.prediction import ScoredRows
from ..._spec import ITERATIONS, Output, Spec
from ..._types import Design, PerRow, Values
from ..arguments import design_names
from .calibration import PLAIN_ROOT, calibrate, df_of_terms, use_t_tests
from .results import IndexPredictor, LikelihoodTest
from .shared import DEFINED, centre_as_intercept, conclude, is_unsettled, maximise, prepared

_LAWS = {"normal": "norm", "logistic": "logistic", "extreme": "gumbel_l"}
# The mean and the standard deviation of each law.
_MOMENTS = {
    "normal": (0, 1),
    "logistic": (0, np.pi / 3**0.5),
    "extreme": (-np.euler_gamma, np.pi / 6**0.5),
}
# The limits beyond which a law's tail is exponential, with the side on which its rows are seen.
_EXPONENTIAL_TAILS = {"normal": {}, "logistic": {"lower": 1, "upper": -1}, "extreme": {"upper": -1}}
# Fisher's information on the location in one observed row, at a scale of 1.
_ROW_INFORMATION = {"normal": 1, "logistic": 1 / 3, "extreme": 1}
_STEEP = 3.0, 30.0  # slopes from which to retry, in scales for each standard deviation of x
_SHARP = 8.0  # rows weighed by exp(this × a standardised column) stand for its largest
_CLEAR = 5.0  # a gain for each parameter over the exponential limit that no hinge comes near
_FAR = 1e3  # a standardised limit that stands for none
_NEARLY_INFINITE = 1e300


class _Latent(IndexPredictor):
    score_keywords = "lower", "upper"

    def predict(self) -> np.ndarray:
        return self.index(self.coef(), self.columns())

    def _limit(self, name: str, default: float) -> Any:
        rows = self.rows
        assert rows.source is not None
        description = self.statistics.description
        given = recall_argument(description, rows.source, name, rows.own.get(name), True)
        if given is None:
            return default
        return rows.as_given(read_rows(rows.source, given, name, rows.shapes))

    def against(self, y: np.ndarray) -> ScoredRows:
        """Nothing is seen beyond a limit, so a prediction is held to the limits too."""
        limits = self._limit("lower", -np.inf), self._limit("upper", np.inf)
        return ScoredRows(np.clip(y, *limits), np.clip(self.predict(), *limits))


class CensoredFit(Fit):
    """What `mf.censored` returns."""

    iterations = Statistic("The steps taken.")
    censored = Statistic("The rows at or beyond a limit.")


SPEC = Spec(
    "censored",
    "Censored regression",
    DEFINED | {"anova", "residuals", "sigma"},
    (ITERATIONS, PLAIN_ROOT, Output("censored", public=True, headline=True)),
    {"lower": "row", "upper": "row"},
    without=(),
    counts=True,
    predictor=_Latent,
    comparison=LikelihoodTest,
    returns=CensoredFit,
)


def _log_chance(dist: str, low: Any, high: Any) -> Any:
    """log P(low < ε < high), where None is no limit. There is at least one."""
    _, log_cdf, log_survival = LAWS[_LAWS[dist]]
    if low is None:
        return log_cdf(high)
    if high is None:
        return log_survival(low)
    if dist == "extreme":  # exp(ε) is exponential, and so forgets that it has passed exp(low)
        return log_survival(low) + log_cdf(log(exp(minimum(high, 700)) - exp(low)))
    return log_between(log_cdf, low, high)


def _hinges(
    builder: LikelihoodBuilder, basis: Basis, intercept: bool, y: Any, sides: list[int]
) -> list[list]:
    """Starts for the coefficients of a truncated law that has an exponential tail.

    Far beyond a limit such a law no longer depends on its location. So a steep plane through one
    outer row, which leaves all the others far beyond, is a peak of its own. There is one for each
    end of each regressor, and one for the row with the largest residual. `sides` has 1 for a lower
    limit and −1 for an upper.
    """
    *columns, residual = basis.columns
    columns = columns[intercept:]
    scale = builder.mean(residual * y)
    starts = []
    for side in sides:
        for lead in [*columns, *(-column for column in columns), side * residual]:
            weight = exp(minimum(_SHARP * lead, 600))
            *place, height = (
                builder.mean(weight * v) / builder.mean(weight) for v in (*columns, y)
            )
            length = sqrt(summed(v * v for v in place))
            for steepness in _STEEP:
                rise = side * steepness * scale
                level = height - builder.mean(y) - rise * length
                slopes = [rise * v / length for v in place]
                starts.append([level, *slopes] if intercept else slopes)
    return starts


def _exponential_limit(builder: LikelihoodBuilder, y: Any, lower: Any, upper: Any) -> Any:
    """A row's mean log-likelihood if the distances from one limit are exponential, or y uniform."""
    sizes = y - lower, upper - y, (upper - lower) / np.e
    return -1 - log(
        functools.reduce(minimum, (builder.mean(minimum(s, _NEARLY_INFINITE)) for s in sizes))
    )


def _limits(builder: LikelihoodBuilder) -> tuple[Any, Any]:
    return builder.named.get("lower", -np.inf), builder.named.get("upper", np.inf)


def _read_rows(builder: LikelihoodBuilder, truncated: bool, rounding: float) -> tuple[Any, Any]:
    """y within its limits; and 1 where it is at the lower, −1 at the upper, and otherwise 0."""
    lower, upper = _limits(builder)
    clipped = minimum(maximum(builder.y, lower), upper)
    y = builder.derive(clipped)
    slack = rounding * minimum(absolute(builder.y), _NEARLY_INFINITE)  # so a float32 0.1 is at 0.1
    side = builder.derive((builder.y - slack <= lower) - (builder.y + slack >= upper))
    builder.invalid = builder.any_infinite([*builder.x, clipped]) + (lower >= upper)
    if truncated:
        builder.invalid += (builder.y + slack < lower) + (builder.y - slack > upper)
    return y, side


def _standard_limit(builder: LikelihoodBuilder, name: str, standardise: Callable) -> Any:
    """None if the call has no such limit."""
    if name not in builder.named:
        return None
    limit = builder.named[name]
    finite = builder.derive(absolute(limit) < np.inf)
    return where(finite, standardise(limit), -_FAR if name == "lower" else _FAR)


def _log_beyond(dist: str, side: Any, z: Any) -> Any:
    """The log-likelihood of a censored row."""
    _, log_cdf, log_survival = LAWS[_LAWS[dist]]
    if dist == "extreme":
        return where(side > 0, log_cdf(z), log_survival(z))
    return log_cdf(side * z)  # by symmetry


def _stages(
    builder: LikelihoodBuilder, dist: str, y: Any, points: tuple, side: Any, truncated: bool
) -> list[CanonicalPart]:
    """Whether a row is beyond a limit, and if not then where it lies between them.

    `points` are the standardised lower limit, y and upper limit. The pivot is the row's share of
    the chance between the limits, from the nearer end.
    """
    low, z, high = points
    log_density, log_cdf, log_survival = LAWS[_LAWS[dist]]
    if low is None and high is None:
        return [continuous(log_density(z), z, y, builder.indices)]
    log_seen = _log_chance(dist, low, high)
    below = _log_chance(dist, low, z)
    above = _log_chance(dist, z, high)
    pivot = where(below < above, below, above) - log_seen
    if truncated:
        return [continuous(log_density(z), pivot, y, builder.indices)]
    outcomes = [log_seen]
    outcomes += [] if low is None else [log_cdf(low)]
    outcomes += [] if high is None else [log_survival(high)]
    position = continuous(log_density(z), pivot, y, builder.indices, side == 0)
    return [*discrete(outcomes, builder.indices), position]


@functools.lru_cache(16)
def _likelihood(
    regressors: int, intercept: bool, dist: str, truncated: bool, rounding: float, named: tuple
) -> tuple[Likelihood, Refitting]:
    """Its last means are the first term's square and the count of censored rows."""
    builder = LikelihoodBuilder(regressors, named)
    lower, upper = _limits(builder)
    y, side = _read_rows(builder, truncated, rounding)

    # With y as the basis's last column, these means are least squares' coefficients and its scale.
    basis = builder.basis([None, *builder.x, y] if intercept else [*builder.x, y])
    *starts, scale = (builder.mean(column * y) for column in basis.columns)
    law_mean, law_sd = _MOMENTS[dist]
    if intercept:
        starts[0] = -law_mean * scale / law_sd
    index = builder.linear(basis, starts)
    log_scale = builder.parameter(log(scale / law_sd))
    origin = builder.fixed(builder.mean(y)) if intercept else 0  # a far y would drown the index

    def standardise(value: Any) -> Any:
        return (value - origin - index) * exp(-log_scale)

    z = standardise(y)
    low = _standard_limit(builder, "lower", standardise)
    high = _standard_limit(builder, "upper", standardise)
    log_density = LAWS[_LAWS[dist]][0]
    value = log_density(z) - log_scale
    retries = []
    gain = []
    if truncated:
        value -= _log_chance(dist, low, high)
        sides = [sign for name, sign in _EXPONENTIAL_TAILS[dist].items() if name in named]
        if sides and regressors:
            rest = builder.starts[len(starts) :]
            retries = [[*coef, *rest] for coef in _hinges(builder, basis, intercept, y, sides)]
            gain = [value - _exponential_limit(builder, y, lower, upper)]
    elif "lower" in named or "upper" in named:
        value = where(side, _log_beyond(dist, side, z), value)

    # The checksum is of `builder.y`, and `compare` must see from it when the limits differ.
    builder.y = y + (operate("finite", lower) + operate("finite", upper) if truncated else side)
    builder.mean(1 if intercept or not regressors else builder.x[0] * builder.x[0])
    builder.count(absolute(side))
    to_terms = centre_as_intercept(builder) if intercept else None
    model = builder.build(value, to_terms=to_terms, retries=retries, closing=gain)
    stages = _stages(builder, dist, y, (low, z, high), side, truncated)
    return model, Refitting(builder.tangent(model, stages), continuous=True)


def _in_doubt(tables: Tables) -> np.ndarray:
    """A truncated fit that is little better than the exponential limit may lose to a hinge."""
    gain = tables.outputs["closing"][:, 0] * tables.nobs
    return is_unsettled(tables) | (gain < _CLEAR * tables.coef.shape[1])


@np.errstate(all="ignore")
def _observed_share(found: Maximised, observed: np.ndarray, dist: str) -> np.ndarray:
    """The observed rows' share of the information on the location.

    Those rows measure the scale, and a coefficient costs them this share of a degree of freedom. A
    censored row near its limit bears some of the cost, and a far one none. The information is that
    on the first term, 1 / T₁₁², over what one observed row would give.
    """
    tables = found.tables
    error = tables.results.factors[:, tables.regressors + 2] / np.exp(tables.coef[:, -1])
    first_square = found.means[:, -2]
    per_row = _ROW_INFORMATION[dist] * first_square * found.weight / tables.nobs
    rows = np.fmin(np.fmax(1 / (error**2 * per_row), observed), tables.nobs)
    return np.where(rows > 0, observed / rows, 1)


def _check_limits(lower: Any, upper: Any) -> None:
    """Those that are one number for all rows."""
    for name, limit in ("lower", lower), ("upper", upper):
        if isinstance(limit, bool | np.bool_) or (isinstance(limit, float) and np.isnan(limit)):
            raise ValueError(f"{name} is {limit}; pass a number, one for each row, or None.")
    low = lower if isinstance(lower, numbers.Real) else -np.inf
    high = upper if isinstance(upper, numbers.Real) else np.inf
    if not float(low) < float(high):
        raise ValueError(f"lower is {low}, which is not less than upper, {high}.")


@estimator(SPEC)
def censored(
    X: Design,
    y: Values | None = None,
    *,
    lower: PerRow | None = None,
    upper: PerRow | None = None,
    dist: Literal["normal", "logistic", "extreme"] = "normal",
    truncated: bool = False,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> CensoredFit:
    """Tobit and its kin: y = xβ + scale·ε, of which only the limit is seen beyond a limit.

    Parameters
    ----------
    X, y, **options
        As for `ols`. Weights multiply the rows' log-likelihoods, and `cov` is "classical",
        "HC0", "HC1" or a `Cluster`.
    lower, upper : number, shaped like `weights`, or a column's name
        A row at or beyond one is censored there. An infinite one is no limit, and NaN is a gap.
    dist : {"normal", "logistic", "extreme"}
        The law of ε. With the last, and log times as y, this is Weibull regression.
    truncated : bool
        Rows beyond the limits were never seen at all. One that is there makes its fit invalid.
    max_iter : int
        The most steps of Newton's method from each start. A fit that needs more is `NOT_CONVERGED`.

    Returns
    -------
    CensoredFit
        Its last term is "log_scale", and `sigma` is the scale. `predict` gives xβ. A fit with
        every row censored, or too few that are not, has a status and no errors.

    References
    ----------
    Tobin, J. (1958). Estimation of relationships for limited dependent variables. Econometrica,
    26, 24–36.

    Examples
    --------
    >>> mf.censored([0, 1, 2, 3, 4, 5], [0, 0, 1, 3, 2, 5], lower=0).coef.round(3)
    array([-1.851,  1.288, -0.202])
    """
    check_choice(dist, "dist", _LAWS)
    check_flag(truncated, "truncated")
    if truncated and lower is None and upper is None:
        raise ValueError("truncated=True needs the limits: pass lower=, upper= or both.")
    _check_limits(lower, upper)
    sample = read_sample(X, y, Options.of(SPEC, options, lower=lower, upper=upper))
    names = design_names(sample)
    data = prepared(sample, "lower", "upper")
    kinds = [b.values.dtype for b in (data.response, *data.using("lower", "upper").named.values())]
    rounding = max((float(np.finfo(k).eps) for k in kinds if k in ("f2", "f4")), default=0.0)
    model, method = _likelihood(
        data.width, data.intercept, dist, bool(truncated), rounding, tuple(data.named)
    )
    found = maximise(sample, data, model, len(names) + 1, max_iter, in_doubt=_in_doubt)
    tables = found.tables
    hidden = np.rint(found.means[:, -1] * found.weight)
    if truncated:  # a row at a limit is seen; a fit that has failed has no count
        hidden = np.where(np.isnan(hidden), np.nan, 0.0)
    observed = tables.nobs - hidden
    use_t_tests(sample, tables, observed, _observed_share(found, observed, dist))
    if found.optimum is not None:  # the log scale's profile is straighter as z than as t
        is_coefficient = np.arange(len(names) + 1) < len(names)
        tables.outputs["df_terms"] = np.where(is_coefficient, df_of_terms(tables), np.inf)
    calibrate(sample.runner, found, method)
    with np.errstate(all="ignore"):
        tables.outputs |= {"censored": hidden, "sigma": np.exp(tables.coef[:, -1])}
    settings: dict[str, Any] = {"dist": dist} | ({"rows": "truncated"} if truncated else {})
    return conclude(sample, tables, [*names, "log_scale"], names, **settings)
