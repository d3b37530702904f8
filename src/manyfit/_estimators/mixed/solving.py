"""From a mixed model's columns to its tables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.extending import get_cython_function_address

from ..._engine.data import NO_FLOATS, Block, Data
from ..._engine.describe import describe
from ..._engine.grouping import positions_within
from ..._engine.machine import check_memory
from ..._engine.panels.ragged import Ragged
from ..._engine.profiles import as_knots
from ..._engine.runner import Runner, call
from ..._engine.schedule import for_each, members
from ..._engine.solving.iteration import capacity, first_pass
from ..._engine.tables import Tables, allocate
from ..._inputs.keys.effects import Effect, absorbed_of
from ..._inputs.random_terms import COLUMN_OF, LEVELS_OF
from ..._inputs.sample import Sample
from ..._jit.lanes import WIDTH
from ..._kernels.batch.problems import Problems, Work
from ..._kernels.batch.results import NOT_CONVERGED, POSTPONED, STATUS_BITS, Results
from ..._kernels.linalg.dense import Lapack
from ..._kernels.math.families import BINOMIAL, GAUSSIAN, IDENTITY, NEGATIVE_BINOMIAL, Family
from ..._kernels.variance.any_factors import MixedMethod, fit_any_factors
from ..._kernels.variance.components import Pattern
from ..._kernels.variance.integrals.skewness import MOVES
from ..._kernels.variance.one_factor import fit_one_factor
from ..._kernels.variance.report import ICC, PER_TERM, REPORTED, EffectRows
from ..._spec import PROFILE_KNOTS

LINEAR_FAMILY = Family(GAUSSIAN, IDENTITY, 0.0, True)
DEFAULT_POINTS = {1: 25, 2: 13, 3: 7}  # of quadrature along each effect, by their number
# A group whose trials all agree has a likelihood like a step, 1/sd wide. Gauss and Hermite's nodes
# resolve that up to the first of these standard deviations, and the fine grid's up to the second.
_COARSE_SD = 5.0
_FINE_SD = 60.0
_FINE_POINTS = 480
_MOST_CELLS = 210  # of Λ: as for 20 correlated effects
_MARK_PRIME = 1021  # squares modulo this give the rows weights with no pattern


def cell_places(effects: tuple[Effect, ...]) -> list[tuple[Effect, int, int]]:
    """The factor, row and column of each covariance that is estimated."""
    return [
        (e, j, k) for e in effects for j, first in enumerate(e.blocks) for k in range(first, j + 1)
    ]


def has_grid(effects: tuple[Effect, ...]) -> bool:
    """Whether quadrature can integrate over these."""
    return len(effects) == 1 and len(effects[0].slopes) in DEFAULT_POINTS


def pattern_of(
    effects: tuple[Effect, ...], named: Any, reml: bool, max_iter: int
) -> tuple[Pattern, list[str]]:
    """The kernels' description of the random terms, and the named columns in its order."""
    if (cells := len(cell_places(effects))) > _MOST_CELLS:
        raise ValueError(
            f"The random terms have {cells:,} variances and covariances, and {_MOST_CELLS} is the "
            "most. Write || for uncorrelated effects. Is a slope's column a factor by mistake?"
        )
    sizes = [len(effect.slopes) for effect in effects]
    firsts = np.cumsum([0, *sizes])
    factors = np.repeat(np.arange(len(effects)), sizes)
    columns = [COLUMN_OF.format(j) for j in range(firsts[-1])]
    names = [*map(LEVELS_OF.format, range(len(effects))), *(c for c in columns if c in named)]
    pattern = Pattern(
        blocks=np.concatenate([effect.blocks for effect in effects]) + firsts[factors],
        factors=factors,
        sources=np.array([names.index(name) if name in named else -1 for name in columns]),
        numbers=absorbed_of(effects).numbers()[len(effects) :],
        levels=max(effect.levels() for effect in effects),
        reml=reml,
        needs_repeats=True,
        max_iter=max_iter,
    )
    return pattern, names


def less_offset(data: Data) -> Data:
    """A linear model is fitted to what the offset leaves of the response."""
    if "offset" not in data.named:
        return data
    return data.replace(response=Block(data.response.floats() - data.named["offset"].floats()))


def partition_marks(sample: Sample) -> dict[str, Any]:
    """For a fit's memory: a hash of how each factor groups the rows, whatever its keys are."""
    row_weights = np.arange(float(_MARK_PRIME)) ** 2 % _MARK_PRIME
    marks = []
    for k in range(len(sample.effects)):
        levels = sample.data.named[LEVELS_OF.format(k)].values.view(np.int64).ravel()
        sums = np.bincount(levels, np.resize(row_weights, len(levels))).astype(np.uint64)
        marks.append(int(np.sum(sums**3) % np.uint64(2**53)))
    return {"partitions": marks}


@functools.cache
def _lapack() -> Lapack:
    import scipy.linalg.cython_lapack as routines

    return Lapack(
        *(get_cython_function_address(routines.__name__, n) for n in ("dpotrf", "dpotri"))
    )


def _has_arbitrary_split(outputs: Mapping[str, Any]) -> np.ndarray:
    """Where the data do not tell a fit's variances apart, and so not its effects either."""
    return np.isnan(outputs["icc"]) & np.isnan(outputs["effect_cov"]).all(axis=1)


def _statistic_widths(pattern: Pattern, start: Tables, is_glm: bool) -> list[int]:
    """Of each that is REPORTED."""
    cells = int(np.sum(np.arange(len(pattern.blocks)) + 1 - pattern.blocks))
    terms = start.regressors + 1
    triangle = terms * (terms + 1) // 2
    changes = cells * (triangle + terms + 1)
    strata = 3 + 3 * cells + (cells + 2 * (pattern.factors[-1] + 1)) * triangle
    width = start.coef.shape[1]
    for_tests = [(cells + 1) * len(pattern.blocks), width * len(MOVES) * is_glm, int(strata)]
    for_tests = for_tests if pattern.calibrated else [0, 0, 0]
    return [*[1] * PER_TERM, width, start.regressors, cells, changes, *for_tests]


def _as_knots(results: Results, shortfalls: np.ndarray) -> np.ndarray:
    """Each term's profile, at its estimate and at the MOVES from it."""
    count, terms = results.coef.shape
    moves = np.array([0, *MOVES])[:, None]
    shares = shortfalls.reshape(count, terms, len(MOVES)).mT
    roots = -moves * np.pad(shares, [(0, 0), (1, 0), (0, 0)])
    return as_knots(results.coef[:, None] + moves * results.stderr[:, None], roots)


def _named_statistics(table: np.ndarray, widths: list[int]) -> dict[str, Any]:
    runs = np.split(table, np.cumsum(widths[:-1]), axis=1)
    columns = [*(run[:, 0] for run in runs[:PER_TERM]), *runs[PER_TERM:]]
    found = dict(zip(REPORTED, columns, strict=True))
    found["iterations"] = np.nan_to_num(found["iterations"]).astype(np.int64)
    if not widths[-1]:
        del found["strata"], found["variance_moves"]
    return found


def _written_effects(effects: EffectRows, arbitrary: np.ndarray) -> Ragged:
    """Without the room that went unused. The `arbitrary` fits keep only their levels' numbers."""
    values = effects.values
    if effects.sizes.sum() < len(values):
        values = values[np.repeat(effects.starts, effects.sizes) + positions_within(effects.sizes)]
    if arbitrary.any():
        values[np.repeat(arbitrary, effects.sizes), 1:] = np.nan
    return Ragged(values, effects.sizes)


def fit_components(
    runner: Runner,
    data: Data,
    pattern: Pattern,
    start: Tables,
    run: Callable[..., int],
    effort: float,
    run_postponed: Callable[..., int] | None = None,
    family: Family = LINEAR_FAMILY,
    fits: np.ndarray | None = None,
) -> Tables:
    """`run(problems, work, *outputs)` calls a kernel on some of the fits. Any that it postpones
    start again together. Given `fits`, the results of all others are left undefined.
    """
    count = data.count
    is_glm = family.family != GAUSSIAN
    widths = _statistic_widths(pattern, start, is_glm)
    room = np.minimum(data.lengths()[:, None], np.diff(pattern.numbers)).sum(axis=1)
    check_memory(8 * (count * sum(widths) + 3 * int(room.sum())), f"The effects of {count:,} fits")
    results = allocate(count, start.regressors, start.has_intercept, data.weights is not None)
    table = np.empty((count, sum(widths)))
    problems = describe(data, runner.stop)
    effects = EffectRows(
        np.empty((room.sum(), 3)), np.cumsum(room) - room, np.zeros(count, np.int64)
    )
    outputs = start.results, results, table, effects
    seen = for_each(runner, data, lambda work: run(problems, work, *outputs), fits, effort)
    if run_postponed and seen & POSTPONED:
        listed = np.arange(count) if fits is None else fits
        fits = listed[results.flags[listed] & POSTPONED != 0]
        seen &= ~POSTPONED
        seen |= for_each(
            runner, data, lambda work: run_postponed(problems, work, *outputs), fits, effort
        )
    found = _named_statistics(table, widths)
    shortfalls = found.pop("shortfalls")
    if family.family != NEGATIVE_BINOMIAL:
        del found["dispersion"]
    if is_glm and pattern.calibrated:
        found[PROFILE_KNOTS.name] = _as_knots(results, shortfalls)
    found["column_marks"] = start.outputs.get("column_marks", found["column_marks"])
    found["effect_values"] = _written_effects(effects, _has_arbitrary_split(found))
    return Tables(results, found, seen)


class Estimation(NamedTuple):
    pattern: Pattern
    names: list[str]
    family: Family = LINEAR_FAMILY
    points: int = 1  # of quadrature, along each effect
    starts_by_laplace: bool = False  # and then the points, or else propagation, where they matter


@functools.cache
def _grid(points: int, effects: int) -> np.ndarray:
    """A row for each coordinate of the nodes x, and then their weights × exp(|x|²/2).

    Nodes of no weight fill the last lanes. One point is Laplace's method, which needs no nodes.
    """
    if points == 1:
        return np.empty((effects + 1, 0))
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    weights *= np.exp(nodes**2 / 2) / weights.sum()
    places = np.indices((points,) * effects).reshape(effects, -1)
    grid = np.vstack([nodes[places], weights[places].prod(axis=0)])
    return np.pad(grid, [(0, 0), (0, -grid.shape[1] % WIDTH)])


@functools.cache
def _fine_grid() -> np.ndarray:
    """As `_grid`, for one effect: the trapezoid rule in t, where x = 3·sinh t reaches ±30."""
    t, step = np.linspace(-3, 3, _FINE_POINTS, retstep=True)
    return np.vstack([3 * np.sinh(t), 3 * np.cosh(t) * step / np.sqrt(2 * np.pi)])


def _exceeds(icc: np.ndarray, sd: float) -> np.ndarray:
    """Whether a logit's effects have a greater standard deviation."""
    return icc > sd**2 / (sd**2 + np.pi**2 / 3)


def _give_up_unresolved(tables: Tables) -> Tables:
    """Past what the fine grid resolves, the likelihood is still rising with the variance."""
    lost = _exceeds(tables.outputs["icc"], _FINE_SD)
    if lost.any():
        tables.flags[lost] = tables.flags[lost] & ~STATUS_BITS | NOT_CONVERGED
        tables.stderr[lost] = np.nan
        for name in "error_scale", "df_terms", "loglik", "loglik_ml", "loglik_propagated":
            tables.outputs[name][lost] = np.nan
        if PROFILE_KNOTS.name in tables.outputs:
            tables.outputs[PROFILE_KNOTS.name][lost] = np.nan
        tables.seen |= NOT_CONVERGED
    return tables


def solve(
    runner: Runner,
    data: Data,
    how: Estimation,
    start: Tables | None = None,
    only: np.ndarray | None = None,
) -> Tables:
    """A GLM `start`s from its fit without effects, and may solve `only` some of the fits."""
    pattern = how.pattern
    linear = start is None
    if linear:
        data = data.using(*how.names)
    else:
        data = data.adding({"offset": data.named.get("offset", data.constant(0.0))})
        data = data.using("offset", *how.names)
    start = start or first_pass(runner, data)
    effort = 20 * (1 + len(pattern.blocks)) ** 2  # roughly, in fits by least squares
    grid = _grid(how.points, len(pattern.blocks))
    dispersions = np.ascontiguousarray(start.outputs.get("dispersion", NO_FLOATS))

    def one_by_one(problems: Problems, work: Work, *outputs: Any, finely: bool = False) -> int:
        work = work._replace(spread=True)
        integral = (_fine_grid(), False) if finely else (grid, how.starts_by_laplace)
        method = MixedMethod(how.family, *integral, _lapack(), dispersions)
        return call(
            fit_any_factors, problems, work, capacity(data, work), pattern, method, *outputs
        )

    def in_lanes(problems: Problems, work: Work, *outputs: Any, patient: bool = True) -> int:
        own = pattern._replace(patient=patient)
        seen = call(fit_one_factor, problems, work, capacity(data, work), own, *outputs)
        if not seen & NOT_CONVERGED or len(pattern.blocks) == 1:
            return seen
        # The other kernel reaches larger effects.
        fits = members(work)
        flags = outputs[1].flags
        fits = fits[flags[fits] & POSTPONED == 0]
        unsettled = fits[flags[fits] & NOT_CONVERGED != 0]
        one_by_one(problems, Work(unsettled, 0, len(unsettled), True), *outputs)
        return int(np.bitwise_or.reduce(flags[fits])) | (seen & POSTPONED)

    def postponing_large_effects(problems: Problems, work: Work, *outputs: Any) -> int:
        one_by_one(problems, work, *outputs)
        _, results, table, _ = outputs
        fits = members(work)
        results.flags[fits[_exceeds(table[fits, ICC], _COARSE_SD)]] = POSTPONED
        return int(np.bitwise_or.reduce(results.flags[fits]))

    if how.starts_by_laplace and how.family.family == BINOMIAL and len(pattern.blocks) == 1:
        first, again = postponing_large_effects, functools.partial(one_by_one, finely=True)
        return _give_up_unresolved(
            fit_components(runner, data, pattern, start, first, 5 * effort, again, how.family, only)
        )
    one_factor = pattern.factors[-1] == 0
    if linear and one_factor:
        hurried = functools.partial(in_lanes, patient=False)
        return fit_components(runner, data, pattern, start, hurried, effort / WIDTH, in_lanes)
    return fit_components(
        runner, data, pattern, start, one_by_one, 5 * effort, family=how.family, fits=only
    )
