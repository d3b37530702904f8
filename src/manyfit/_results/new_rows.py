"""Rows given to a fit's methods, each paired with its model."""

import dataclasses
import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from .._engine import models
from .._engine.data import NO_INTS, Block, Data
from .._engine.iteration import apply_curves
from .._engine.runner import Runner
from .._inputs.curves import CurveCoding
from .._inputs.keys import match_keys
from .._inputs.ordering import read_keys
from .._inputs.sample import read_source
from .._inputs.shapes import Shapes, broadcast, design_shape, fit_rows, read_rows
from .._inputs.source import Source
from .._status import FitWarning, user_stacklevel
from .description import Description
from .selection import along_keyed_axis, keyed_axis
from .statistics import Statistics


@dataclasses.dataclass
class NewRows:
    statistics: Statistics
    data: Data  # as (*batch, *responses, rows, columns); a prediction's response is zero
    shapes: Shapes
    offset: Block | None
    positions: np.ndarray | None  # with groups or windows, each row's place on their axis, or -1
    wrap_rows: Any

    def fits(self) -> np.ndarray:
        """Each row's fit or -1, as an array that broadcasts to (*batch, rows, *responses)."""
        shape, axis = self.statistics.description.shape, len(self.shapes.batch)
        numbers = np.arange(math.prod(shape)).reshape(shape)
        if self.positions is None:
            numbers = numbers.reshape((1,) * (len(self.data.axes) - len(shape)) + shape)
            return np.expand_dims(numbers, axis)
        padded = np.pad(
            numbers,
            [(0, k == keyed_axis(self.statistics.description)) for k in range(len(shape))],
            constant_values=-1,
        )
        chosen = np.take(padded, self.positions, axis=keyed_axis(self.statistics.description))
        return chosen.reshape((1,) * (len(self.data.axes) + 1 - len(shape)) + chosen.shape)

    def per_row(self, per_fit: np.ndarray) -> np.ndarray:
        return np.concatenate([per_fit, np.full((1, *per_fit.shape[1:]), np.nan)])[self.fits()]

    def as_given(self, block: Block) -> np.ndarray:
        """A one-column block as (*batch, rows, *responses)."""
        return np.moveaxis(block.floats()[..., 0], -1, len(self.shapes.batch))

    def label(self, values: np.ndarray) -> Any:
        return values if self.wrap_rows is None else self.wrap_rows(values)

    def evaluate(self, wanted: Collection[str], interval: Any = None) -> dict[str, np.ndarray]:
        """Arrays of (*batch, rows, *responses), by the names in `models.ROW_OUTPUTS`."""
        statistics, data, axis = self.statistics, self.data, len(self.shapes.batch)
        tables, fits = statistics.tables, NO_INTS
        if self.positions is not None:  # each row is a problem of its own
            data = data.map(
                lambda block: block.map(lambda a: np.moveaxis(a, -2, axis)[..., None, :])
            )
            data = data.replace(axes=(*data.axes[:axis], data.rows, *data.axes[axis:]), rows=1)
            fits = np.broadcast_to(self.fits(), data.axes).ravel()
        elif data.count != len(tables):
            fits = np.broadcast_to(self.fits().squeeze(axis), data.axes).ravel()
        if isinstance(coding := statistics.description.coding, CurveCoding):
            found = _evaluate_curves(statistics, coding, data, wanted, fits, interval)
        else:
            basis = tables.extras.get("basis") if len(tables) else None
            data = data.as_fitted(
                tables.regressors, basis[fits] if basis is not None and len(fits) else basis
            )
            found = models.evaluate_rows(statistics.runner(), data, tables, wanted, fits, interval)
        if self.positions is not None:
            return {name: values[..., 0] for name, values in found.items()}
        return {name: np.moveaxis(values, -1, axis) for name, values in found.items()}


def _evaluate_curves(
    statistics: Statistics,
    coding: CurveCoding,
    data: Data,
    wanted: Collection[str],
    fits: np.ndarray,
    interval: Any,
) -> dict[str, np.ndarray]:
    """Errors are those of the linear model whose regressors are the curve's derivatives."""
    runner = statistics.runner()
    tables = statistics.tables
    blind = data.replace(response=data.constant(0.0), weights=None)
    chosen = fits if len(fits) else np.arange(data.count)
    columns = apply_curves(
        runner, blind, coding.curve(), tables.results.coef, chosen, interval is not None
    )
    found = {"fitted": columns[..., 0, :]}
    if "residual" in wanted:
        found["residual"] = data.response.floats()[..., 0] - found["fitted"]
    if interval is not None:
        linear = data.replace(regressors=[Block(columns[..., 1:, :].mT)])
        found |= models.evaluate_rows(
            runner, linear, tables, ["stderr", "leverage"], fits, interval
        )
        margin = found["stderr"] * np.append(interval[1], np.nan)[chosen].reshape(*data.axes, 1)
        found |= {"lower": found["fitted"] - margin, "upper": found["fitted"] + margin}
    return found


def _recall(description: Description, source: Source, name: str, given: Any, needed: bool) -> Any:
    """An argument that the fit used: as given now, or else the column that it named then."""
    if given is not None or name not in description.used or not needed:
        return given
    column = description.used[name]
    try:
        if column is not None:
            return (
                [source.resolve(c, name) for c in column]
                if isinstance(column, list)
                else source.resolve(column, name)
            )
    except (TypeError, ValueError):
        pass
    found_by = f", or a frame with the column {column!r}" if column is not None else ""
    raise ValueError(f"The fit used {name}=, and this answer needs it too: pass {name}={found_by}.")


def _window_positions(description: Description, rows: int, ahead: bool) -> np.ndarray:
    assert description.row_order is not None
    count, order, edges, tied = description.row_order
    if rows != count:
        raise ValueError(
            f"X has {rows} rows, but this fit has a window for each of {count}. Pass those rows, "
            "or "
            "select one window, as in fit[-1], to predict others."
        )
    fitted = along_keyed_axis(description, description.varying("row")[0])
    positions = np.full(rows, -1)
    positions[fitted] = np.arange(len(fitted))
    if np.count_nonzero(positions >= 0) < len(fitted):
        raise ValueError("Some windows occur twice among these fits, so a row has no one model.")
    if not ahead:
        return positions
    if edges is None:
        raise ValueError("ahead=True needs windows in time, and these are neighbourhoods.")
    order = (np.arange(rows) if order is None else order)[: edges[-1]]
    steps = np.arange(len(order))
    latest = np.concatenate(
        [[-1], np.maximum.accumulate(np.where(positions[order] >= 0, steps, -1))]
    )
    earlier, ahead_positions = latest[steps if tied is None else tied], np.full(rows, -1)
    ahead_positions[order] = np.where(
        earlier >= np.repeat(edges[:-1], np.diff(edges)), positions[order[earlier]], -1
    )
    return ahead_positions


def _group_positions(
    runner: Runner, description: Description, source: Source, by: Any, rows: int
) -> np.ndarray:
    labels = description.varying("group")
    keys = read_keys(source, _recall(description, source, "by", by, True), rows)
    names = [label.name for label in labels]
    if len(keys.columns) != len(labels):
        raise ValueError(f"by has {len(keys.columns)} keys, and the fit's groups are by {names}.")
    columns = (
        [keys.columns[keys.names.index(n)] for n in names]
        if set(names) == set(keys.names)
        else keys.columns
    )
    return match_keys(
        runner, [along_keyed_axis(description, label) for label in labels], columns, names
    )


def _warn_unseen(source: Source, unknown_group: np.ndarray | None) -> None:
    masks = {"a group key": unknown_group, "a factor level": source.unseen}
    counts = {what: np.count_nonzero(mask) for what, mask in masks.items() if mask is not None}
    if found := [f"{count:,} rows have {what}" for what, count in counts.items() if count]:
        message = f"{' and '.join(found)} that the fit has not seen. Their results are NaN."
        warnings.warn(message, FitWarning, stacklevel=user_stacklevel())


def _match_shapes(description: Description, source: Source, keyed: bool, regressors: int) -> Shapes:
    (given, rows), shape = design_shape(source), description.shape
    split = len(shape) - description.response_axes
    batch, width = shape[: split - keyed], len(source.names)
    if width != regressors:
        hint = "; for one row, pass X[None, :]" if width == 1 and rows == regressors else ""
        raise ValueError(f"X has {width} columns, but the fit has {regressors} regressors{hint}.")
    if source.response is not None and not batch and not keyed:
        batch = (1,) * len(given)
    joint = None
    if not given or not batch or len(given) == len(batch):
        joint = broadcast(given or (1,) * len(batch), batch or (1,) * len(given))
    if joint is None:
        raise ValueError(
            f"X has batch axes {given}, but the fits have {batch}. Pass (rows, {regressors}) for "
            "all fits, or rows for each."
        )
    extra = (None,) * (len(joint) - len(given))
    source.regressors = [block.at(extra) if extra else block for block in source.regressors]
    return Shapes(joint, rows, shape[split:])


def read_new_rows(
    statistics: Statistics,
    X: Any,
    y: Any = None,
    *,
    with_response: bool = False,
    weights: Any = None,
    needs_weights: bool = False,
    offset: Any = None,
    by: Any = None,
    ahead: bool = False,
) -> NewRows:
    description, runner = statistics.description, statistics.runner()
    windowed, grouped = bool(description.varying("row")), bool(description.varying("group"))
    if ahead and not windowed:
        raise ValueError("ahead=True needs a fit made with window=.")
    if by is not None and "by" not in description.used:
        raise ValueError("by= was passed, but the fit has no groups.")
    if offset is not None and description.family is None:
        raise ValueError(f"offset= was passed, but mf.{description.estimator} takes none.")
    source = read_source(
        runner,
        description.coding,
        X,
        y,
        with_response,
        description.used if by is None else description.used | {"by": by},
    )
    regressors = description.settings.get("inputs", statistics.tables.regressors)
    shapes = _match_shapes(description, source, windowed or grouped, regressors)
    positions = None
    if windowed:
        positions = _window_positions(description, shapes.rows, ahead)
    elif grouped:
        positions = _group_positions(runner, description, source, by, shapes.rows)
    _warn_unseen(source, positions < 0 if positions is not None and not windowed else None)
    weights = _recall(description, source, "weights", weights, needs_weights)
    offset = _recall(description, source, "offset", offset, True)
    blocks = [shapes.beside_responses(block) for block in source.regressors]
    data = Data(
        blocks, blocks[0], shapes.batch + shapes.responses, shapes.rows, description.intercept
    )
    if source.response is not None and description.varying("setting"):  # one y serves each quantile
        source.response = source.response.at((..., None))
    data.response = (
        data.constant(0.0) if source.response is None else fit_rows(source.response, "y", shapes)
    )
    if weights is not None and needs_weights:
        data.weights = read_rows(source, weights, "weights", shapes)
    offset = None if offset is None else read_rows(source, offset, "offset", shapes)
    return NewRows(statistics, data, shapes, offset, positions, source.wrap_rows)
