"""Average slopes and contrasts of any estimator's predictions.

They are differences of predictions at changed rows. Their errors come from the same differences at
coefficients that are moved along each row of T, where the covariance is well conditioned.
"""

import ast
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import FREQUENCY, Block
from ..._engine.tables import Tables, unpack
from ..._inputs.containers import frames
from ..._inputs.containers.lazy_tables import collected
from ..._inputs.containers.shapes import read_rows
from ..._inputs.formula.coding import FormulaCoding
from ..._inputs.formula.expressions import called, column_name, is_text
from ..._inputs.formula.factors import Factor, find_levels
from ..._inputs.further import single_columns
from ..._kernels.batch.results import COV_UNDEFINED
from ..._status import FitWarning
from ..inference.functions import Estimate, as_estimate
from ..statistics import Statistics
from .matching import read_new_rows
from .new_rows import NewRows
from .prediction import Predictor, predictor_of

_STEP, _LEAST_STEP = 1e-4, 1e-8  # of a variable's spread
_NUDGE = 1e-2  # of a standard error
_JUMPS = "C floor ceil trunc rint round sign digitize isin heaviside astype".split()


class _Change(NamedTuple):
    name: str
    before: NewRows
    after: NewRows
    size: Any  # of each row's, as given


def _steps(values: np.ndarray) -> np.ndarray:
    """A positive variable may be under a logarithm, so its steps keep clear of zero."""
    finite = values[np.isfinite(values)]
    spread = (finite.std() or np.abs(finite[0]) or 1.0) if finite.size else 1.0
    near = np.clip(_STEP * values, _LEAST_STEP * spread, _STEP * spread)
    return np.maximum(near if (finite > 0).all() else _STEP * spread, 1e-13 * np.abs(values))


def _of_columns(rows: NewRows, wanted: Callable[[list], list]) -> Iterator[_Change]:
    assert rows.source is not None
    columns, names = single_columns(rows.data.regressors), list(rows.source.names)
    for name in wanted(names):
        k = names.index(name)
        values = columns[k].floats()
        ends = [Block(values + sign * _steps(values)) for sign in (-1, 1)]
        sides = [
            dataclasses.replace(
                rows, data=rows.data.replace(regressors=[*columns[:k], end, *columns[k + 1 :]])
            )
            for end in ends
        ]
        yield _Change(name, *sides, rows.as_given(ends[1]) - rows.as_given(ends[0]))  # type: ignore[call-arg]


def _is_bare(tree: ast.AST) -> bool:
    """A column, or C of one."""
    return column_name(tree.args[0] if isinstance(tree, ast.Call) else tree) is not None


def _levels(rows: NewRows, column: Any, factors: list[Factor]) -> list | None:
    """Those that the fit saw, if it kept them. None for a number."""
    nw = frames.narwhals()
    if column.dtype == nw.Boolean:
        return [False, True]
    coded = [
        f.levels for f in factors if f.levels is not None and (f.is_column or _is_bare(f.tree()))
    ]
    if coded and not column.dtype.is_temporal():
        return coded[0].tolist()
    if not coded and not is_text(column):
        return None
    levels, groups = find_levels(rows.statistics.runner(), column)
    return column[groups.rows[: len(levels)]].to_list()


def _may_jump(factor: Factor, name: str) -> bool:
    return not factor.is_column and any(
        isinstance(getattr(node, "op", node), ast.Compare | ast.FloorDiv | ast.Mod)
        or called(node) in _JUMPS
        for node in ast.walk(factor.tree())
        if name in map(column_name, ast.walk(node))
    )


def _of_formula(
    rows: NewRows, coding: FormulaCoding, read: Callable, wanted: Callable[[list], list]
) -> Iterator[_Change]:
    assert rows.source is not None
    frame, nw = rows.source.frame, frames.narwhals()
    if frame is None:
        raise TypeError(
            "The marginal effects of a formula need a frame. Fit the Dataset's to_dataframe(), "
            "with by= its other dimensions."
        )
    factors = [coding.factors[k] for k in dict.fromkeys(k for term in coding.terms for k in term)]
    uses = [(name, f) for f in factors for name in ([f.text] if f.is_column else f.columns)]

    def rows_with(column: Any, name: str) -> NewRows:
        column = column if len(column) == len(frame) else column[np.zeros(len(frame), int)]
        return read(frame.with_columns(column.alias(name)).to_native())

    for name in wanted(list(dict.fromkeys(name for name, _ in uses))):
        column = frames.get_column(frame, name, "The formula")
        own = [f for used, f in uses if used == name]
        if (levels := _levels(rows, column, own)) is not None:
            sides = (
                rows_with(nw.new_series(name, [level], backend=frame.implementation), name)
                for level in levels
            )
            base = next(sides, rows)
            for level, side in zip(levels[1:], sides, strict=True):
                yield _Change(f"{name}[{level} - {levels[0]}]", base, side, 1.0)
        elif jumpy := [f.text for f in own if _may_jump(f, name)]:
            raise ValueError(
                f"{name} has no slope, since {jumpy[0]} may jump. Compute that as a column, or "
                f"leave {name} out of variables=."
            )
        elif column.dtype.is_temporal():
            before, after = (rows_with(column.dt.offset_by(by), name) for by in ("-1d", "1d"))
            yield _Change(name, before, after, 2.0)
        else:
            values = frames.series_block(column, name, "D").floats()
            low, high = (values + sign * _steps(values) for sign in (-1, 1))
            before, after = (
                rows_with(nw.new_series(name, own, backend=frame.implementation), name)
                for own in (low, high)
            )
            yield _Change(
                name, before, after, (high - low).reshape(-1, *[1] * len(rows.shapes.responses))
            )


def _nudged(statistics: Statistics, direction: np.ndarray) -> Statistics:
    """`direction` moves the level at the origin, and then the slopes."""
    tables = statistics.tables
    results = tables.results._replace(
        coef=tables.coef.copy(), summary=tables.results.summary.copy()
    )
    moved, first = Tables(results, tables.outputs, tables.seen), int(tables.has_intercept)
    moved.coef[:, first:] += direction[:, 1:]
    if first:
        moved.level[:] += direction[:, 0]
        moved.coef[:, 0] += direction[:, 0] - np.vecdot(tables.origins(), direction[:, 1:])
    return type(statistics)(moved, statistics.description, statistics.threads)


def _average(change: _Change, statistics: Statistics, weights: Any) -> np.ndarray:
    """As (fits, outcomes)."""
    before, after = (
        predictor_of(dataclasses.replace(rows, statistics=statistics)).predict()
        for rows in change[1:3]
    )
    fits = change.before.fits()
    gains = (after - before).reshape(
        *after.shape[: fits.ndim], math.prod(after.shape[fits.ndim :])
    ) / np.expand_dims(change.size, -1)
    shares = np.where(np.isfinite(gains[..., 0]) & (fits >= 0), np.nan_to_num(weights), 0)
    owners, count = (
        np.broadcast_to(np.maximum(fits, 0), shares.shape).ravel(),
        len(statistics.tables),
    )
    sums = [
        np.bincount(owners, np.where(shares > 0, shares * own, 0).ravel(), count)
        for own in np.moveaxis(gains, -1, 0)
    ]
    return np.column_stack(sums) / np.bincount(owners, shares.ravel(), count)[:, None]


def _differ(before: Block | None, after: Block | None) -> bool:
    if before is None or after is None:
        return False
    return bool((np.abs(after.floats() - before.floats()) > 0).any())


def _degrees(change: _Change, statistics: Statistics) -> np.ndarray:
    """Those of the terms whose columns change."""
    before, after = (single_columns(rows.data.regressors) for rows in change[1:3])
    first = int(statistics.description.intercept)
    moved = [first + k for k, pair in enumerate(zip(before, after, strict=True)) if _differ(*pair)]
    is_design = first + len(before) == len(statistics.description.terms)
    is_design &= not statistics.description.spec.vector
    return statistics.df_involving(moved) if moved and is_design else statistics.df_test


def _errors(
    change: _Change, statistics: Statistics, weights: Any, values: np.ndarray
) -> np.ndarray:
    tables, linear = statistics.tables, type(predictor_of(change.before)) is Predictor
    if statistics.description.lacks("stderr"):
        return np.nan * values
    if "absorb" in statistics.description.used:  # the effects' own errors are not known
        if not linear or _differ(change.before.offset, change.after.offset):
            return np.nan * values
    inverse, scale = tables.inverse_factors(), statistics.error_scale
    inverse = np.nan_to_num(
        inverse * (np.diagonal(inverse, 0, 1, 2) > 0)[..., None] * scale[:, None, None]
    )
    moves = np.zeros((*values.shape, inverse.shape[1]))
    for j in np.flatnonzero(inverse.any(axis=(0, 2))):
        if linear:
            moves[..., j] = _average(change, _nudged(statistics, inverse[:, j]), weights) - values
        else:
            up, down = (
                _average(change, _nudged(statistics, side * inverse[:, j]), weights)
                for side in (_NUDGE, -_NUDGE)
            )
            moves[..., j] = (up - down) / (2 * _NUDGE)
    weighed = moves
    if "meat" in tables.outputs:
        meat = unpack(tables.outputs["meat"], inverse.shape[1])
        weighed = moves @ (meat + np.tril(meat, -1).mT)
    known = ~statistics.has(COV_UNDEFINED) & (scale >= 0) & ~statistics.untestable(slice(None))  # type: ignore[arg-type]
    return np.where(
        (known | (statistics.shrinks and scale >= 0))[:, None],
        np.sqrt(np.vecdot(weighed, moves)),
        np.nan,
    )


@np.errstate(all="ignore")
def marginal_effects(
    statistics: Statistics, X: Any, variables: Sequence[str] | str | None, weights: Any, **own: Any
) -> Estimate:
    description = statistics.description
    X = collected(X)
    rows = read_new_rows(statistics, X, weights=weights, needs_weights=weights is not None, **own)
    shares = 1.0 if rows.data.weights is None else rows.as_given(rows.data.weights)
    frame, copies = rows.source and rows.source.frame, description.memory.get(FREQUENCY)
    if weights is None and copies and frame is not None:
        with contextlib.suppress(ValueError):  # new rows need not have them
            shares = rows.as_given(read_rows(rows.source, copies, FREQUENCY, rows.shapes))  # type: ignore[arg-type]

    def wanted(names: list) -> list:
        listed = (
            names
            if variables is None
            else [variables]
            if isinstance(variables, str)
            else list(variables)
        )
        if not listed or not {*listed} <= {*names}:
            raise ValueError(
                f"variables is {variables!r}; pass some of the model's: {', '.join(names[:20])}."
            )
        return listed

    def read(frame: Any) -> NewRows:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return read_new_rows(statistics, frame, **own)

    coding, terms = description.coding, []
    values, errors, degrees = ([np.empty((len(statistics.tables), 0))] for _ in range(3))
    for change in (
        _of_formula(rows, coding, read, wanted)
        if isinstance(coding, FormulaCoding)
        else _of_columns(rows, wanted)
    ):
        values.append(_average(change, statistics, shares))
        errors.append(_errors(change, statistics, shares, values[-1]))
        degrees.append(np.broadcast_to(_degrees(change, statistics)[:, None], values[-1].shape))
        labels = description.settings.get("levels") or description.settings.get("outcomes")
        terms += (
            [f"{label}:{change.name}" for label in labels]
            if labels and values[-1].shape[1] > 1
            else [change.name]
        )
    return as_estimate(
        statistics, np.hstack(values), np.hstack(errors), np.hstack(degrees), tuple(terms)
    )
