"""Reads back a table of scores, as `Scores.tidy`, Dask and Spark give it."""

import math
from typing import Any

import numpy as np

from ..._engine.runner import Runner
from ..._inputs.containers.frames import is_frame, is_tabular, wrap
from ..._inputs.containers.labels import free_name
from ..._inputs.keys.columns import match_keys
from ..._inputs.keys.groups import as_key_column, find_groups, plain_keys, quantity_array, take
from ..._kernels.batch.results import TOO_FEW_ROWS
from ..._status import Status
from ..description import Description
from ..rows.prediction import Predictor
from ..statistics import Statistics
from ..validation.scores import Scores
from .alignment import gather

_NUMBERS = "nobs", "rmse", "r2", "deviance"  # those that a choice rests on


def _as_frame(table: Any, argument: str) -> Any:
    is_lazy = hasattr(table, "compute") or hasattr(table, "toPandas")
    if not is_lazy and is_tabular(table) and is_frame(frame := wrap(table, argument)):
        return frame
    hint = " Collect it first, with compute() or toPandas()." if is_lazy else ""
    raise TypeError(
        f"{argument} is a {type(table).__name__}; pass the Scores of fit.score or "
        f"mf.cross_validate, or their table.{hint}"
    )


def _key_columns(description: Description) -> dict[Any, Any]:
    """Those that tell the fits apart, with a value for each."""
    shape = description.shape
    columns = {}
    for label in description.labels:
        if label.axes():
            codes = np.broadcast_to(label.code_array(shape), shape).flatten()
            columns[label.name] = codes if label.values is None else take(label.values, codes)
    return columns


def _rows_of_fits(runner: Runner, frame: Any, keys: dict[Any, Any], argument: str) -> np.ndarray:
    """Or -1 for a fit that the table lacks."""
    known = [as_key_column(frame[name], argument) for name in keys]
    distinct = len(find_groups(runner, known, sort=False)) if keys else 1
    if distinct != len(frame):
        raise ValueError(
            f"{argument} has {len(frame):,} rows for {distinct:,} keys of {list(keys)}; pass one "
            "row of scores for each fit."
        )
    if not keys:
        return np.zeros(1, np.int64)
    names = [f"The key {name!r} in {argument}" for name in keys]
    return match_keys(runner, known, [*keys.values()], names)


def _floats(column: Any) -> np.ndarray:
    values, null = quantity_array(column)
    return np.where(False if null is None else null, np.nan, values).astype(np.float64)


def _statuses(runner: Runner, column: Any, argument: str) -> np.ndarray:
    groups = find_groups(runner, [column], sort=False)
    codes = []
    for text in plain_keys(take(column, groups.rows)).tolist():
        names = str(text).split("|")
        if not Status.__members__.keys() >= {*names}:
            raise ValueError(f"{argument} has the status {text!r}, which is no name of mf.Status.")
        codes.append(sum(Status[name] for name in names))
    return np.array(codes, np.uint16)[groups.codes()]


def _loss(statistics: Statistics) -> str | None:
    """A table does not name its deviance. The fits alone determine that, so no rows are read."""
    predictor: Any = object.__new__(statistics.description.spec.predictor or Predictor)
    predictor.statistics = statistics
    return predictor.loss


def read_table(statistics: Statistics, table: Any, argument: str) -> Scores:
    """As the scores of these fits."""
    runner = statistics.runner()
    description = statistics.description
    frame = _as_frame(table, argument)
    keys = _key_columns(description)
    names = {name: free_name(name, keys) for name in (*_NUMBERS, "status")}
    if lacking := [name for name in (*keys, *names.values()) if name not in frame.columns]:
        raise ValueError(f"{argument} lacks the columns {lacking}; pass the whole table of scores.")
    if not len(frame):
        raise ValueError(f"{argument} has no rows.")
    rows = _rows_of_fits(runner, frame, keys, argument)
    columns = {name: as_key_column(frame[own], argument) for name, own in names.items()}
    fields: dict = {name: gather(_floats(columns[name]), rows) for name in _NUMBERS}
    fields["status"] = gather(_statuses(runner, columns["status"], argument), rows, TOO_FEW_ROWS)
    fields |= dict.fromkeys(
        ("mae", "coverage", "auc"), np.full(math.prod(description.shape), np.nan)
    )
    return Scores(**fields, predictions=None, _description=description, _loss=_loss(statistics))
