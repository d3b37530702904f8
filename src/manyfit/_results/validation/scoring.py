"""From rows and their predictions to each fit's scores."""

from typing import Any

import numpy as np

from ..._engine.data import FREQUENCY, Block, Data
from ..._engine.grouping import gather_groups
from ..._engine.runner import Runner
from ..._engine.validation.scores import COVERED, ROW_COPIES, ROW_DEVIANCE, areas, tally
from ..._inputs.containers.source import as_columns
from ..._inputs.further import read_frequencies
from ..._kernels.validation.scores import MAE, R2, RMSE, SCORED
from ..description import Description
from ..rows.matching import read_new_rows
from ..rows.new_rows import NewRows
from ..rows.positions import missing_argument
from ..rows.prediction import Predictor, ScoredRows, predictor_of
from ..selection import keyed_axis
from ..series import window_series
from ..statistics import Statistics
from .kept_rows import KeptRows, RowLayout
from .scores import Scores


def _as_batch(runner: Runner, description: Description, rows: RowLayout, found: ScoredRows) -> Data:
    """With a problem for each of the scores, whose one regressor is the prediction."""
    batch, count, responses = rows.shapes

    def column(values: np.ndarray) -> Block:
        values = np.asarray(values, np.float64)
        values = np.broadcast_to(values, np.broadcast_shapes(values.shape, whole_rows))
        return as_columns(Block(np.moveaxis(values, len(batch), -1)))

    whole_rows = (*[1] * len(batch), count, *[1] * len(responses))
    further = {ROW_DEVIANCE: found.deviance, COVERED: found.covered, **(found.further or {})}
    named = {name: column(values) for name, values in further.items() if values is not None}
    if rows.copies is not None:
        named[ROW_COPIES] = rows.copies
    predicted = [column(found.predicted)]
    data = Data(predicted, column(found.observed), batch + responses, count, False, rows.weights)
    data = data.adding(named)
    if rows.groups is not None:
        data = _in_groups(runner, data, len(batch), rows.groups, description)
    if data.axes != description.shape:
        raise ValueError(
            f"These rows make {data.axes} problems, and the fits have the shape "
            f"{description.shape}. Pass one set of rows for all fits, or one for each."
        )
    return data


def _in_groups(
    runner: Runner, data: Data, axis: int, groups: np.ndarray, description: Description
) -> Data:
    count = description.shape[keyed_axis(description)]
    codes = np.where(groups < 0, count, groups)  # a last group, which is not scored
    if (codes[1:] >= codes[:-1]).all():
        edges = np.searchsorted(codes, np.arange(count + 1))
    else:
        data, edges = gather_groups(runner, data, codes, count + 1)
    return data.with_ranges(axis, edges[:count], edges[1 : count + 1])


def _of_outcome(found: ScoredRows, outcome: int) -> ScoredRows:
    fields = found._asdict().items()
    own: dict = {name: v[..., outcome] for name, v in fields if isinstance(v, np.ndarray)}
    return found._replace(**own)


def _summarise(
    runner: Runner, description: Description, rows: RowLayout, found: ScoredRows
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's table of scores, and the AUC. Responses that are fitted jointly are averaged."""
    parts = [found]
    if description.spec.joint:
        parts = [_of_outcome(found, k) for k in range(found.predicted.shape[-1])]
    tables = []
    aucs = []
    for part in parts:
        data = _as_batch(runner, description, rows, part)
        tables.append(tally(runner, data))
        if found.jointly is not None:
            aucs.append(found.jointly(runner, data, tables[-1]))
        else:
            aucs.append(areas(runner, data, tables[-1], found.are_shares))
    table = tables[0]
    auc = aucs[0]
    if len(parts) > 1:
        table = np.mean(tables, axis=0)
        table[:, SCORED] = np.min(tables, axis=0)[:, SCORED]
        table[:, RMSE] = np.sqrt(np.mean(np.square(tables), axis=0)[:, RMSE])
        auc = np.mean(aucs, axis=0)
    if not found.has_errors:
        table[:, [RMSE, MAE, R2]] = np.nan
    if not (found.has_errors or found.jointly):
        auc[:] = np.nan
    return table, auc


def scores_of(
    description: Description,
    new: NewRows,
    layout: RowLayout,
    found: ScoredRows,
    status: np.ndarray,
    loss: str | None,
) -> Scores:
    """`found` are the predictions of the `new` rows, and `status` is that of the fits."""
    table, auc = _summarise(new.statistics.runner(), description, layout, found)
    predictions = new.label(found.predictions)
    kept = (
        None if found.jointly else KeptRows(layout, found.observed, found.predicted, found.deviance)
    )
    return Scores._of(
        description, table, auc, status, predictions=predictions, _loss=loss, _rows=kept
    )


def read_scored_rows(statistics: Statistics, X: Any, y: Any, **given: Any) -> NewRows:
    """As `read_new_rows`, with the response, the weights and the keywords that only scores take."""
    spec = statistics.description.spec
    predictor: Any = spec.predictor or Predictor
    own = {name: given.pop(name) for name in predictor.score_keywords if name in given}
    y, labels = predictor.read_labels(y)
    rows = read_new_rows(statistics, X, y, with_response=True, needs_weights=True, **given)
    rows.own |= own
    assert rows.source is not None
    if labels is not None:
        rows.source.levels = labels
    return rows


def read_copies(rows: NewRows, given: Any) -> Block | None:
    """As given now, or else the column that the fit named."""
    memory = rows.statistics.description.memory
    assert rows.source is not None
    if given is None and FREQUENCY in memory:
        if memory[FREQUENCY] is None or rows.source.frame is None:
            raise missing_argument(FREQUENCY, memory[FREQUENCY])
        given = memory[FREQUENCY]
    return None if given is None else read_frequencies(rows.source, given, rows.shapes)


def score(statistics: Statistics, X: Any, y: Any, copies: Any, **given: Any) -> Scores:
    """The arguments are those of `Fit.score`."""
    description = statistics.description
    new = read_scored_rows(statistics, X, y, **given)
    groups = new.positions
    status = statistics.status
    if description.varying("row"):
        series = window_series(description)
        description = series.description
        status = np.zeros(len(series.latest), np.uint16)
        assert groups is not None
        groups = np.append(series.numbers, -1)[groups] if description.varying("group") else None
    rows = RowLayout(new.shapes, new.data.weights, read_copies(new, copies), groups)
    predictor = predictor_of(new)
    return scores_of(description, new, rows, predictor.score_rows(), status, predictor.loss)
