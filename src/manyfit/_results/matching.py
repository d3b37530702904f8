"""Reads the rows given to a fit's methods, and finds the model of each."""

import warnings
from typing import Any

import numpy as np

from .._engine.data import NO_INTS, Block, Data
from .._engine.runner import Runner
from .._inputs.columns import concatenate_columns, match_keys
from .._inputs.formulas import FormulaCoding
from .._inputs.keys import as_key_column, find_groups, plain_keys, take
from .._inputs.ordering import read_keys
from .._inputs.reading import read_source
from .._inputs.shapes import Shapes, broadcast, design_shape, fit_rows, read_rows
from .._inputs.source import Source
from .._status import FitWarning, user_stacklevel
from .description import Description, RowOrder
from .new_rows import NewRows
from .selection import along_keyed_axis
from .statistics import Statistics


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


def _check_same_rows(description: Description, source: Source, chosen: np.ndarray) -> None:
    """A frame that has the fit's keys and dates must have them in the same rows."""
    for label in description.varying("group") + description.varying("date"):
        try:
            column = as_key_column(source.resolve(label.name, "X"), "X")
            both = [along_keyed_axis(description, label), take(column, chosen)]
        except (TypeError, ValueError):
            continue
        named = description.used.get("on") if label.role == "date" else description.used.get("by")
        codes = (
            find_groups(Runner(), [concatenate_columns(both, label.name)]).codes()
            if named
            else NO_INTS
        )
        if not np.array_equal(*np.split(codes, 2)):
            raise ValueError(
                f"X's {label.name!r} differs from the fitted rows'. Pass those rows in the same "
                "order, since each has its own window."
            )


def _one_step_ahead(row_order: RowOrder, positions: np.ndarray) -> np.ndarray:
    """For each row, the last window that ended strictly before it."""
    rows, order, edges, tied = row_order
    if edges is None:
        raise ValueError("ahead=True needs windows in time, and these are neighbourhoods.")
    order = (np.arange(rows) if order is None else order)[: edges[-1]]
    steps = np.arange(len(order))
    latest = np.concatenate(
        [[-1], np.maximum.accumulate(np.where(positions[order] >= 0, steps, -1))]
    )
    earlier, ahead = latest[steps if tied is None else tied], np.full(rows, -1)
    in_series = earlier >= np.repeat(edges[:-1], np.diff(edges))
    ahead[order] = np.where(in_series, positions[order[earlier]], -1)
    return ahead


def _window_positions(
    description: Description, source: Source, rows: int, ahead: bool
) -> np.ndarray:
    """The rows are all those of the input, or just those of the fit's windows."""
    assert description.row_order is not None
    count = description.row_order.rows
    fitted = along_keyed_axis(description, description.varying("row")[0])
    if rows not in (count, len(fitted)):
        raise ValueError(
            f"X has {rows} rows, but this fit has windows for {len(fitted)} of {count} rows. Pass "
            "those rows, or select one window, as in fit[-1], to predict others."
        )
    _check_same_rows(description, source, fitted if rows == count else np.arange(rows))
    positions = np.full(count, -1)
    positions[fitted] = np.arange(len(fitted))
    if np.count_nonzero(positions >= 0) < len(fitted):
        raise ValueError("Some windows occur twice among these fits, so a row has no one model.")
    positions = _one_step_ahead(description.row_order, positions) if ahead else positions
    return positions if rows == count else positions[fitted]


def _chosen_responses(description: Description, source: Source) -> None:
    """Of a frame's responses, keep those that the fits have, in their order."""
    labels = [k for k in description.labels if k.role == "response" and k.values is not None]
    if source.response is None or source.responses is None or len(labels) != 1:
        return
    codes = labels[0].code_array(description.shape)
    known = {name: k for k, name in enumerate(source.responses)}
    places = np.array([known.get(name, -1) for name in plain_keys(labels[0].values)])[
        codes.ravel() if codes.ndim else codes
    ]
    if places.min(initial=0) >= 0 and not np.array_equal(places, np.arange(len(source.responses))):
        source.response = source.response.at((..., places))
        source.responses = np.atleast_1d(source.responses[places])


def _without_infinities(block: Block) -> Block:
    """A formula marks a value outside a transform's domain as infinite."""
    infinite = np.isinf(block.values)
    return (
        block._replace(values=np.where(infinite, np.nan, block.values)) if infinite.any() else block
    )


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
    _chosen_responses(description, source)
    regressors = description.settings.get("inputs", statistics.tables.regressors)
    shapes = _match_shapes(description, source, windowed or grouped, regressors)
    positions = None
    if windowed:
        positions = _window_positions(description, source, shapes.rows, ahead)
    elif grouped:
        positions = _group_positions(runner, description, source, by, shapes.rows)
    _warn_unseen(source, positions < 0 if positions is not None and not windowed else None)
    weights = _recall(description, source, "weights", weights, needs_weights)
    offset = _recall(description, source, "offset", offset, True)
    if isinstance(description.coding, FormulaCoding):
        source.regressors = list(map(_without_infinities, source.regressors))
    blocks = [shapes.beside_responses(block) for block in source.regressors]
    data = Data(
        blocks, blocks[0], shapes.batch + shapes.responses, shapes.rows, description.intercept
    )
    if source.response is not None and description.varying("setting") and source.labels is None:
        source.response = source.response.at((..., None))  # one y serves each quantile
    data.response = (
        data.constant(0.0) if source.response is None else fit_rows(source.response, "y", shapes)
    )
    if weights is not None and needs_weights:
        data.weights = read_rows(source, weights, "weights", shapes)
    offset = None if offset is None else read_rows(source, offset, "offset", shapes)
    return NewRows(statistics, data, shapes, offset, positions, source.wrap_rows)
