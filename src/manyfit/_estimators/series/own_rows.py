"""The rows of a whole table that belong to a fit which was selected from its groups."""

from typing import Any

import numpy as np

from ..._inputs.containers.frames import is_frame, is_tabular, library_of, wrap
from ..._inputs.containers.source import Source, column_resolver
from ..._inputs.formula.coding import as_frame
from ..._inputs.keys.by import read_keys
from ..._inputs.keys.columns import match_keys
from ..._inputs.keys.groups import take
from ..._results.rows.positions import Matcher
from ..._results.statistics import Statistics


def own_rows(statistics: Statistics, table: Any) -> np.ndarray | None:
    """None unless the fits are of one group, and the table has its key and also others."""
    description = statistics.description
    labels = [label for label in description.labels if label.role == "group"]
    is_table = isinstance(table, dict) or (is_tabular(table) and is_frame(wrap(table, "X")))
    if not labels or description.varying("group") or not is_table:
        return None
    frame = as_frame(table)
    runner = statistics.runner()
    source = Source([], None, (), description.coding, resolve=column_resolver(frame), frame=frame)
    try:
        by = Matcher(description, runner, None).need_by(source)
    except ValueError:  # the table has no keys
        return None
    known = [take(label.values, np.reshape(label.codes, 1)) for label in labels]
    columns = read_keys(source, by, len(frame)).columns
    is_own = match_keys(runner, known, columns, [label.name for label in labels]) >= 0
    return is_own if is_own.any() and not is_own.all() else None


def some_rows(value: Any, rows: np.ndarray | None) -> Any:
    """Of a table, a column or an array, where the mask holds. A name stays as it is."""
    if rows is None or value is None or isinstance(value, str):
        return value
    if library_of(value) == "pandas" or not (isinstance(value, dict) or is_tabular(value)):
        return (value if hasattr(value, "shape") else np.asarray(value))[rows]
    table = as_frame(value) if isinstance(value, dict) else wrap(value, "X")
    return table[np.flatnonzero(rows)].to_native()
