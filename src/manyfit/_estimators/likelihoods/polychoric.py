"""The polychoric correlation ρ, of two normals that are seen only as ordered levels.

With thresholds a for x and b for y, a row in the cell (j, k) has the likelihood

    Φ₂(aⱼ, bₖ; ρ) − Φ₂(aⱼ₋₁, bₖ; ρ) − Φ₂(aⱼ, bₖ₋₁; ρ) + Φ₂(aⱼ₋₁, bₖ₋₁; ρ),

which is maximised over ρ and the thresholds together (Olsson, 1979).
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from ..._engine.data import FREQUENCY, Block, Data
from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._engine.solving.iteration import for_each_resident
from ..._engine.tables import Tables
from ..._engine.tracing.builder import LikelihoodBuilder
from ..._engine.tracing.likelihood import Maximised
from ..._engine.tracing.programs import assemble, evaluate_program
from ..._engine.tracing.refits import Refitting
from ..._engine.tracing.symbols import (
    exp,
    log,
    log_bivariate_ndtr,
    log_density,
    maximum,
    ndtr,
    summed,
    symbol,
)
from ..._engine.tracing.tangents import CanonicalPart, discrete
from ..._inputs.containers.frames import get_column, is_tabular, wrap
from ..._inputs.containers.labels import Label
from ..._inputs.containers.source import array_names
from ..._inputs.options import Keywords, Options
from ..._inputs.sample import Sample
from ..._kernels.batch.results import BOUNDARY, FAILED, INVALID_DATA, NOT_CONVERGED
from ..._kernels.likelihood.sums import Likelihood
from ..._pipelines.dispatch import estimator
from ..._results.fit import Fit, Statistic
from ..._spec import ITERATIONS, Spec
from ..._types import Design, Values
from ..arguments import require_one_regressor
from .calibration import PLAIN_ROOT
from .cells import tabulate
from .ordered import cut_indices, marginal_cuts, within_cuts
from .outcomes import Outcome, as_numbers, read_levels, read_outcome
from .own_levels import calibrate_on_own_levels
from .results import WithCorrelations
from .shared import (
    DEFINED,
    NEARLY_ONE,
    conclude,
    is_at_edge,
    maximise,
    prepared,
    read_covariance,
    settle_correlation,
)
from .thresholds import THRESHOLDS, gaps_to_cuts, lacks_a_level, report_thresholds

_MOST_LEVELS = 24
_MOST_ENUMERATED = 5  # levels. The cells' derivatives grow as their fourth power
_LEAST_ROWS = 3
_LEAST_CHANCE = 1e-14  # a cell's is a difference, in which less is rounding
_BOLDEST_START = 0.95
_FAR = 40.0  # stands for an infinite threshold, since Φ(−40) is below the least float
_FAR_END = 5.0  # an interval's middle is taken as if it ended here


def cell_probabilities(fit: Fit) -> np.ndarray:
    """The fitted table.

    Returns
    -------
    (*shape, x's levels, y's levels) array
        The chance of each pair of levels.

    Examples
    --------
    >>> fit = mf.polychoric([0, 0, 1, 1], [0, 1, 0, 1], freq_weights=[40, 10, 10, 40])
    >>> fit.probabilities().round(2)
    array([[0.4, 0.1],
           [0.1, 0.4]])
    """
    statistics = fit._statistics
    cuts = np.pad(statistics.thresholds, [(0, 0), (0, 0), (1, 1)], constant_values=(-_FAR, _FAR))
    cuts = np.nan_to_num(cuts, nan=_FAR).clip(-_FAR, _FAR)
    rho = statistics.coef[..., None].clip(-NEARLY_ONE, NEARLY_ONE)
    program = assemble([exp(log_bivariate_ndtr(*map(symbol, range(3))))], 3)
    corners = [cuts[:, 0, :, None], cuts[:, 1, None], rho]
    (below,) = evaluate_program(statistics.runner(), program, corners)
    sizes = statistics.description.settings["sizes"]
    cells = np.diff(np.diff(below, axis=1), axis=2).clip(0)[:, : sizes[0], : sizes[1]]
    return cells.reshape(*fit.shape, *sizes)


def correlation_matrix(fit: Fit) -> np.ndarray:
    """The correlations of all pairs, from `mf.polychoric(frame)`.

    Returns
    -------
    (columns, columns) array
        In the order of the columns. Each pair is fitted alone, so it may not be positive definite.

    Examples
    --------
    >>> table = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [2, 1, 1, 2], axis=0)
    >>> mf.polychoric(table).matrix().round(3)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    columns = fit._statistics.description.memory.get("columns")
    if not columns or fit.shape != (len(columns) * (len(columns) - 1) // 2,):
        raise ValueError("matrix needs the fits of all pairs, from mf.polychoric(frame).")
    matrix = np.eye(len(columns))
    j, k = np.triu_indices(len(columns), 1)
    matrix[j, k] = matrix[k, j] = fit.coef[:, 0]
    return matrix


class PolychoricFit(Fit):
    """What `mf.polychoric` returns."""

    iterations = Statistic("The steps taken.")
    thresholds = Statistic("The cuts of each ordered variable's standard normal.")

    probabilities = cell_probabilities
    matrix = correlation_matrix


SPEC = Spec(
    "polychoric",
    "Polychoric correlation",
    DEFINED - {"compare", "predict", "marginal_effects"},
    (ITERATIONS, PLAIN_ROOT, THRESHOLDS),
    without=("intercept",),
    counts=True,
    vector=True,
    derives=WithCorrelations,
    response_range=lambda _: (np.isfinite, "x or y has a value that is not among levels="),
    returns=PolychoricFit,
)


def _rough_correlation(builder: LikelihoodBuilder, cuts: list[list]) -> Any:
    """Of the ranks, less the attenuation of each: its covariance with its normal is Σ φ(cut)."""
    (a,) = builder.x
    b = builder.y
    covariance = builder.mean(a * b) - builder.mean(a) * builder.mean(b)
    first, second = (summed(exp(log_density(cut)) for cut in row) for row in cuts)
    return np.clip(covariance / (first * second), -_BOLDEST_START, _BOLDEST_START)


def _log_rectangle(first: tuple, second: tuple, rho: Any) -> Any:
    """The log of the chance that two standard normals are within these (low, high) intervals.

    It is a signed sum of Φ₂ at the four corners. Each variable is first reflected, if need be, to
    lie below its mean given the other. The highest corner's Φ₂ is then mostly the rectangle's own,
    and little cancels.
    """
    middles = [
        np.clip(low, -_FAR_END, _FAR_END) + np.clip(high, -_FAR_END, _FAR_END)
        for low, high in (first, second)
    ]
    signs = [1 - 2 * (a - rho * b > 0) for a, b in (middles, middles[::-1])]
    a, b = (
        [np.minimum(sign * low, sign * high), maximum(sign * low, sign * high)]
        for sign, (low, high) in zip(signs, (first, second), strict=True)
    )
    *others, highest = (log_bivariate_ndtr(p, q, signs[0] * signs[1] * rho) for p in a for q in b)
    lowest, one_side, other_side = (exp(corner - highest) for corner in others)
    return highest + log(1 - one_side - other_side + lowest)


def _cells(parameters: list, rows: int, columns: int) -> list[CanonicalPart]:
    """The outcomes, for r*. With many levels the parameters count as canonical."""
    if max(rows, columns) > _MOST_ENUMERATED:
        return []
    rho = parameters[0]
    first = list(itertools.accumulate(parameters[1:rows]))
    second = list(itertools.accumulate(parameters[rows:]))
    below = [[0] * (columns + 1)]
    for a in first:
        below.append([0, *(exp(log_bivariate_ndtr(a, b, rho)) for b in second), ndtr(a)])
    below.append([0, *map(ndtr, second), 1])
    chances = [
        (upper[k + 1] - upper[k]) - (lower[k + 1] - lower[k])
        for lower, upper in itertools.pairwise(below)
        for k in range(columns)
    ]
    return discrete([log(maximum(chance, _LEAST_CHANCE)) for chance in chances], parameters)


@functools.lru_cache(64)
def _likelihood(of_x: Outcome, of_y: Outcome, named: tuple) -> tuple[Likelihood, Refitting]:
    """Its parameters are ρ, x's cuts and y's. Its closing means are the marginal cuts."""
    builder = LikelihoodBuilder(1, named)
    chosen = [of_x.indicators(builder, builder.x[0]), of_y.indicators(builder, builder.y)]
    rows, columns = map(len, chosen)
    cuts = [marginal_cuts(builder, indicators, "probit") for indicators in chosen]
    rho = builder.parameter(_rough_correlation(builder, cuts), -NEARLY_ONE, NEARLY_ONE)
    first, second = (
        within_cuts(builder, indicators, *cut_indices(builder, indicators, starts), "probit")
        for indicators, starts in zip(chosen, cuts, strict=True)
    )
    value = _log_rectangle(first, second, rho)
    to_terms = gaps_to_cuts(builder, slice(1, rows), slice(rows, None))
    model = builder.build(value, to_terms=to_terms, closing=[*cuts[0], *cuts[1]])
    parameters = [rho, *map(builder.value_of, range(1, len(builder.starts)))]
    tangent = builder.tangent(model, _cells(parameters, rows, columns), parameters)
    return model, Refitting(tangent, bounded=True, chances=rows + columns - 2)


def _ranked(block: Block, outcome: Outcome) -> Block:
    """Each row's place among the levels. Any other value is infinite."""
    values = block.floats()
    places = np.where(
        np.isnan(values) | (values == outcome.null), np.float32("nan"), np.float32("inf")
    )
    for place, value in enumerate(outcome.values):
        places[values == value] = place
    return Block(places)


def _tabulated(runner: Runner, data: Data, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's weights and copies, as (fits, cells). They are infinite if it is invalid."""
    check_memory(16 * data.count * levels**2, f"The tables of {data.count:,} fits")
    cells = np.zeros((data.count, 2 * levels**2))
    invalid = np.zeros(data.count, np.int64)
    for_each_resident(runner, data, tabulate, levels, cells, invalid, effort=2, spreads=False)
    cells[invalid > 0] = np.inf
    return cells[:, : levels**2], cells[:, levels**2 :]


def _as_cells(data: Data, weights: np.ndarray, copies: np.ndarray, levels: int) -> Data:
    """With a weighted row for each cell of the table."""
    a, b = (Block(grid.reshape(1, -1, 1)) for grid in np.indices((levels, levels), float))
    counted = {FREQUENCY: Block(copies[..., None])}
    weighted = Block(weights[..., None])
    return Data([a], b, (data.count,), levels**2, False, weighted, counted, data.min_obs)


def _has_concordant_pair(filled: np.ndarray) -> np.ndarray:
    """Whether one filled cell of (fits, a, b) is higher than another in both variables."""
    reached = np.logical_or.accumulate(np.logical_or.accumulate(filled, axis=1), axis=2)
    return (reached[:, :-1, :-1] & filled[:, 1:, 1:]).any(axis=(1, 2))


def _staircase_signs(tables: Tables, weights: np.ndarray) -> np.ndarray:
    """±1 for the fits whose pairs are all of one kind, which is their ρ, and otherwise 0.

    With its marginal cuts ρ = 1 reproduces a table that has no discordant pair, and gives any other
    a likelihood of zero. The likelihood is too flat there for an iteration to tell.
    """
    filled = weights > 0
    signs = 1.0 * _has_concordant_pair(filled) - _has_concordant_pair(filled[:, ::-1])
    return np.where(tables.has(FAILED), 0, signs)


def _settle_staircases(tables: Tables, weights: np.ndarray, signs: np.ndarray) -> None:
    from scipy.special import xlogy

    edge = signs != 0
    cells = weights[edge]
    shares = cells / cells.sum(axis=1, keepdims=True)
    tables.coef[edge, 0] = signs[edge]
    tables.stderr[edge] = np.nan
    tables.outputs["loglik"][edge] = xlogy(cells, shares).sum(axis=1)
    tables.flags[edge] = tables.flags[edge] & ~NOT_CONVERGED | BOUNDARY
    if edge.any():
        tables.seen |= BOUNDARY


def _fit_pairs(sample: Sample, levels: int, max_iter: Any) -> Tables:
    if levels > _MOST_LEVELS:
        raise ValueError(
            f"A variable has {levels} levels, and {_MOST_LEVELS} is the most. Use mf.polyserial."
        )
    data = prepared(sample)
    if data.min_obs is None:
        data = data.replace(min_obs=_LEAST_ROWS)
    weights, copies = _tabulated(sample.runner, data, levels)
    if read_covariance(sample) is None:  # a sandwich needs the rows themselves
        data = _as_cells(data, weights, copies, levels)

    def fit(sample: Sample, data: Data, *outcomes: Outcome) -> tuple[Maximised, Refitting]:
        model, method = _likelihood(*outcomes, tuple(data.named))
        return maximise(sample, data, model, 1, max_iter), method

    outcomes = [Outcome((), tuple(range(levels)))] * 2
    found, method = fit(sample, data, *outcomes)
    tables = found.tables
    signs = _staircase_signs(tables, weights.reshape(data.count, levels, levels))
    edge = signs != 0
    shape = data.count, 2, levels - 1
    lacking = lacks_a_level(found.closing.reshape(shape))
    extreme = (edge | is_at_edge(tables, 0))[:, None]
    calibrate_on_own_levels(sample, found, method, lacking, outcomes, fit, extreme)
    _settle_staircases(tables, weights, signs)
    settle_correlation(tables, 0)
    cuts = np.where(edge[:, None], found.closing, found.further)
    report_thresholds(tables, cuts.reshape(shape), found.closing.reshape(shape))
    return tables


def _take_named_columns(frame: Any, settings: Options) -> tuple[list, Options]:
    """The frame's variables, and the options with its weights and clusters in place of names."""
    names = list(frame.columns)

    def resolved(holder: Any, *fields: str) -> Any:
        found = {}
        for field in fields:
            if isinstance(name := getattr(holder, field, None), str):
                found[field] = get_column(frame, name, field).to_native()
                names[:] = [other for other in names if other != name]
        return dataclasses.replace(holder, **found) if found else holder

    settings = resolved(settings, "weights", FREQUENCY)
    settings = dataclasses.replace(settings, cov=resolved(settings.cov, "ids", "ids2"))
    if len(names) < 2:
        raise ValueError("For all pairs, the frame needs two or more columns beside its weights.")
    return names, settings


def _all_pairs(
    table: Any, levels: Sequence | None, max_iter: Any, settings: Options
) -> PolychoricFit:
    has_pairs = np.ndim(table) == 2 and np.shape(table)[1] >= 2
    if settings.by is not None or settings.window is not None or not has_pairs:
        raise ValueError(
            "For all pairs, pass a frame or a matrix of two or more columns, with no by= or "
            "window=."
        )
    frame = wrap(table, "x") if is_tabular(table) else None
    if frame is None:
        names = list(array_names(np.shape(table)[1]))
    else:
        names, settings = _take_named_columns(frame, settings)
    ranks = []
    sizes = []
    for k, name in enumerate(names):
        column = np.asarray(table)[:, k] if frame is None else frame[name].to_native()
        sample, outcome = read_levels(np.zeros(len(column)), column, settings, levels, ordered=True)
        ranks.append(_ranked(sample.data.response, outcome).values)
        sizes.append(len(outcome.labels))
    first, second = np.triu_indices(len(names), 1)
    check_memory(8 * len(first) * sample.data.rows, f"The rows of {len(first):,} pairs")
    stack = np.array(ranks)
    data = sample.data.map(lambda block: block.at(None))
    data = data.replace(
        regressors=[Block(stack[first])], response=Block(stack[second]), axes=(len(first),)
    )
    spelt = np.array(list(map(str, names)), object)
    labels = [Label("a", "group", 0, spelt[first]), Label("b", "group", 0, spelt[second])]
    sample = sample.replace(data=data, labels=labels)
    tables = _fit_pairs(sample, max(sizes), max_iter)
    if tables.seen & INVALID_DATA:  # the warning must not blame the infinities of `_ranked`
        data = data.replace(
            regressors=[Block(np.minimum(stack[first], _MOST_LEVELS))],
            response=Block(np.minimum(stack[second], _MOST_LEVELS)),
        )
        sample = sample.replace(data=data)
    memory = {"columns": spelt.tolist()}
    return conclude(sample, tables, ["rho"], memory=memory, sizes=[max(sizes)] * 2)


@estimator(SPEC)
def polychoric(
    x: Design,
    y: Values | None = None,
    *,
    levels: Sequence | None = None,
    max_iter: int = 200,
    **options: Unpack[Keywords],
) -> PolychoricFit:
    """The correlation of two normals, each of which is seen only as ordered levels.

    Parameters
    ----------
    x, y : (*batch, n) arrays or columns, of numbers or ordered categories
        A frame or a matrix alone gives a fit for each pair of its columns, on the rows that the
        pair has. Its `keys` name them, and `matrix()` sets them out. A column that is named
        as weights or clusters is in no pair.
    levels : list, optional
        Those of both, from lowest to highest.
    max_iter, **options
        As for `ordered`.

    Returns
    -------
    PolychoricFit
        As from `polyserial`. `thresholds` has a row for x and one for y, and `probabilities()` is
        the fitted table. A table with no discordant pair of rows gives 1, one with no concordant
        pair −1, and both are `BOUNDARY`.

    References
    ----------
    Olsson, U. (1979). Maximum likelihood estimation of the polychoric correlation coefficient.
    Psychometrika, 44, 443–460.

    Examples
    --------
    >>> mf.polychoric([0, 0, 1, 1], [0, 1, 0, 1], freq_weights=[20, 10, 10, 20]).coef.round(3)
    array([0.5])
    """
    settings = Options.of(SPEC, options)
    if y is None:
        return _all_pairs(x, levels, max_iter, settings)
    if isinstance(x, str) and settings.dim is None:
        raise TypeError("polychoric takes two columns or one frame, and no formula.")
    x, labels = as_numbers(x, "x")
    sample, second = read_levels(x, y, settings, levels, ordered=True)
    require_one_regressor(sample)
    (column,) = sample.data.regressors
    data = sample.data
    first = read_outcome(sample, column, labels, levels, ordered=True, name="x")
    data = data.replace(
        regressors=[_ranked(column, first)], response=_ranked(data.response, second)
    )
    sizes = [len(first.labels), len(second.labels)]
    tables = _fit_pairs(sample.replace(data=data), max(sizes), max_iter)
    return conclude(sample, tables, ["rho"], sizes=sizes)
