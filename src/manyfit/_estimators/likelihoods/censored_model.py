"""Censored and truncated regression: y* = xβ + σ·ε, where ε has the density f and the law F.

With z = (y − xβ)/σ, and y moved to the limit if it is beyond one, a row's likelihood is

    f(z)/σ      if it is observed,
    F(z)        if it is censored below,
    1 − F(z)    if it is censored above

(Tobin, 1958). Under truncation every row is observed, and f(z)/σ is divided by the chance of lying
between the limits. The parameters are β and log σ, and they start from least squares.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Block, Data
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
from ..._inputs.containers.frames import narwhals
from ..._inputs.containers.source import Source
from ..._inputs.reading import named_columns
from ..._kernels.likelihood.sums import Likelihood
from .shared import centre_as_intercept, is_unsettled

DISTRIBUTIONS = {"normal": "norm", "logistic": "logistic", "extreme": "gumbel_l"}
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


class Censoring(NamedTuple):
    dist: str
    truncated: bool

    @classmethod
    def of(cls, settings: Any) -> "Censoring":
        return cls(settings["dist"], settings.get("rows") == "truncated")

    def settings(self) -> dict[str, Any]:
        return {"dist": self.dist} | ({"rows": "truncated"} if self.truncated else {})

    def quantile(self, q: float) -> float:
        """Of ε."""
        from scipy import special

        if self.dist == "extreme":
            return float(np.log(-np.log1p(-q)))
        return float(special.ndtri(q) if self.dist == "normal" else special.logit(q))


def rounding_of(blocks: Iterable[Block]) -> float:
    """The share of y by which a row may miss its limit, so that a float32 0.1 is at 0.1."""
    kinds = [block.values.dtype for block in blocks]
    return max((float(np.finfo(k).eps) for k in kinds if k in ("f2", "f4")), default=0.0)


def at_stored_precision(source: Source, limit: Any, block: Block) -> Block:
    """The limit's block. It is float32 if it or the response was computed from such a column."""
    if source.frame is None:
        return block
    texts = [text for text in (source.response_name, limit) if isinstance(text, str)]
    columns = source.frame.columns
    computed = [text for text in texts if text not in columns]
    names = {*named_columns(computed)} & {*columns}
    if any(source.frame[name].dtype == narwhals().Float32 for name in names):
        return Block(block.floats().astype(np.float32))
    return block


def _log_chance(dist: str, low: Any, high: Any) -> Any:
    """log P(low < ε < high), where None is no limit. There is at least one."""
    _, log_cdf, log_survival = LAWS[DISTRIBUTIONS[dist]]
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


def _against_limits(y: Any, lower: Any, upper: Any, rounding: float) -> tuple[Any, Any, Any]:
    """y within its limits; 1 where it is at the lower, −1 at the upper, and otherwise 0; and
    whether it is beyond one.
    """
    slack = rounding * minimum(absolute(y), _NEARLY_INFINITE)
    side = (y - slack <= lower) - (y + slack >= upper)
    return minimum(maximum(y, lower), upper), side, (y + slack < lower) + (y - slack > upper)


def _read_rows(builder: LikelihoodBuilder, truncated: bool, rounding: float) -> tuple[Any, Any]:
    """The first two of `_against_limits`, as columns."""
    lower, upper = _limits(builder)
    clipped, side, is_beyond = _against_limits(builder.y, lower, upper, rounding)
    builder.invalid = builder.any_infinite([*builder.x, clipped]) + (lower >= upper)
    if truncated:
        builder.invalid += is_beyond
    return builder.derive(clipped), builder.derive(side)


def _standard_limits(named: dict, standardise: Callable, derive: Callable) -> list:
    """The lower and the upper, each None if the call has no such limit."""
    return [
        where(derive(absolute(named[name]) < np.inf), standardise(named[name]), far)
        if name in named
        else None
        for name, far in (("lower", -_FAR), ("upper", _FAR))
    ]


def _log_beyond(dist: str, side: Any, z: Any) -> Any:
    """The log-likelihood of a censored row."""
    _, log_cdf, log_survival = LAWS[DISTRIBUTIONS[dist]]
    if dist == "extreme":
        return where(side > 0, log_cdf(z), log_survival(z))
    return log_cdf(side * z)  # by symmetry


def _log_likelihood(censoring: Censoring, points: tuple, side: Any, log_scale: Any) -> Any:
    """A row's. `points` are its standardised lower limit, y and upper limit."""
    low, z, high = points
    value = LAWS[DISTRIBUTIONS[censoring.dist]][0](z) - log_scale
    if low is None and high is None:
        return value
    if censoring.truncated:
        return value - _log_chance(censoring.dist, low, high)
    return where(side, _log_beyond(censoring.dist, side, z), value)


def row_deviance(
    censoring: Censoring, rounding: float, y: Any, location: Any, log_scale: Any, limits: dict
) -> Any:
    """−2 times a new row's log-likelihood, on symbols. NaN for one that a fit would refuse."""
    lower, upper = limits.get("lower", -np.inf), limits.get("upper", np.inf)
    y, side, is_beyond = _against_limits(y, lower, upper, rounding)

    def standardise(value: Any) -> Any:
        return (value - location) * exp(-log_scale)

    low, high = _standard_limits(limits, standardise, lambda column: column)
    value = _log_likelihood(censoring, (low, standardise(y), high), side, log_scale)
    return where((lower >= upper) + censoring.truncated * is_beyond, np.nan, -2 * value)


def _stages(
    builder: LikelihoodBuilder, dist: str, y: Any, points: tuple, side: Any, truncated: bool
) -> list[CanonicalPart]:
    """Whether a row is beyond a limit, and if not then where it lies between them.

    The pivot is the row's share of the chance between the limits, from the nearer end.
    """
    low, z, high = points
    log_density, log_cdf, log_survival = LAWS[DISTRIBUTIONS[dist]]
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
    regressors: int,
    intercept: bool,
    censoring: Censoring,
    rounding: float,
    named: tuple,
    shift: float,
) -> tuple[Likelihood, Refitting]:
    dist, truncated = censoring
    builder = LikelihoodBuilder(regressors, named)
    lower, upper = _limits(builder)
    y, side = _read_rows(builder, truncated, rounding)

    # With y as the basis's last column, these means are least squares' coefficients and its scale.
    basis = builder.basis([None, *builder.x, y] if intercept else [*builder.x, y])
    *starts, scale = (builder.mean(column * y) for column in basis.columns)
    law_mean, law_sd = _MOMENTS[dist]
    if intercept:
        starts[0] = (shift - law_mean) * scale / law_sd
    index = builder.linear(basis, starts)
    log_scale = builder.parameter(log(scale / law_sd))
    origin = builder.fixed(builder.mean(y)) if intercept else 0  # a far y would drown the index

    def standardise(value: Any) -> Any:
        return (value - origin - index) * exp(-log_scale) + shift

    z = standardise(y)
    low, high = _standard_limits(builder.named, standardise, builder.derive)
    value = _log_likelihood(censoring, (low, z, high), side, log_scale)
    retries = []
    gain = []
    sides = [sign for name, sign in _EXPONENTIAL_TAILS[dist].items() if name in named]
    if truncated and sides and regressors:
        rest = builder.starts[len(starts) :]
        retries = [[*coef, *rest] for coef in _hinges(builder, basis, intercept, y, sides)]
        gain = [value - _exponential_limit(builder, y, lower, upper)]

    # The checksum is of `builder.y`, and `compare` must see from it when the limits differ.
    builder.y = y + (operate("finite", lower) + operate("finite", upper) if truncated else side)
    builder.mean(1 if intercept or not regressors else builder.x[0] * builder.x[0])
    builder.count(absolute(side))
    to_terms = centre_as_intercept(builder) if intercept else None
    model = builder.build(value, to_terms=to_terms, retries=retries, closing=gain)
    stages = _stages(builder, dist, y, (low, z, high), side, truncated)
    return model, Refitting(builder.tangent(model, stages), continuous=True)


def likelihood_of(
    data: Data, censoring: Censoring, shift: float = 0.0
) -> tuple[Likelihood, Refitting]:
    """Its intercept is that of xβ + shift·σ. Its last means are the first term's square and the
    count of censored rows.
    """
    rounding = rounding_of([data.response, *data.using("lower", "upper").named.values()])
    return _likelihood(data.width, data.intercept, censoring, rounding, tuple(data.named), shift)


def in_doubt(tables: Tables) -> np.ndarray:
    """A truncated fit that is little better than the exponential limit may lose to a hinge."""
    gain = tables.outputs["closing"][:, 0] * tables.nobs
    return is_unsettled(tables) | (gain < _CLEAR * tables.coef.shape[1])


@np.errstate(all="ignore")
def observed_share(found: Maximised, observed: np.ndarray, dist: str) -> np.ndarray:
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
