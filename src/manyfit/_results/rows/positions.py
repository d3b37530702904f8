"""Which group or window each new row belongs to, as its place on that axis of the fits."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from ..._engine.machine import check_memory
from ..._engine.runner import Runner
from ..._inputs.containers.labels import Label
from ..._inputs.containers.source import Source
from ..._inputs.formula.layout import Layout
from ..._inputs.keys.by import read_keys
from ..._inputs.keys.columns import match_keys
from ..._inputs.keys.groups import as_key_column, find_groups, take
from ..._inputs.recall import UNCHECKED, check_zones, is_shuffled, recall_key, same_keys
from ..description import Description, RowOrder
from ..selection import along_keyed_axis, learned_by

_SAME_ORDER = "Pass those rows in the same order, since each has its own window."
_COMPUTED = (
    "The fit's groups seem to have been computed from the column of their name, and these rows' "
    "cannot be worked out from it. Pass by=, computed in the same way."
)


def recall_argument(
    description: Description, source: Source, name: str, given: Any, needed: bool
) -> Any:
    """An argument that the fit used: as given now, or else the column that it named then."""
    if given is not None or name not in description.used or not needed:
        return given
    if (column := description.used[name]) is not None:
        with contextlib.suppress(TypeError, ValueError):
            return source.resolve(column, name)
    raise missing_argument(name, column)


def missing_argument(name: str, column: Any) -> ValueError:
    found_by = f", or a frame with the column {column!r}" if column is not None else ""
    return ValueError(
        f"The fit used {name}=, and this answer needs it too: pass {name}={found_by}."
    )


@dataclasses.dataclass
class Matcher:
    """Finds the fits of new rows. A formula may ask before its columns are made."""

    description: Description
    runner: Runner
    by: Any
    unseen: np.ndarray | None = None  # the rows of groups that the fit lacks
    found: np.ndarray | None = None  # each row's group

    def __post_init__(self) -> None:
        self._recipes = [] if self.by is not None else self.description.memory.get("keys", [])
        self._periods = getattr(self.description.coding, "period_keys", None)

    def _find_by(self, source: Source) -> Any:
        """The keys as given now, or else from the frame, if it has them."""
        names = self.description.used.get("by")
        if "by" not in self.description.used:  # its groups were periods
            names = self.description.memory.get("periods")
        if self.by is None and names is not None:
            recipes = self._recipes or [True] * len(names)
            found = [recall_key(source, *pair) for pair in zip(names, recipes, strict=True)]
            self.by = None if any(key is None for key in found) else found
        return self.by

    def need_by(self, source: Source) -> Any:
        if self._find_by(source) is not None:
            return self.by
        if any(isinstance(recipe, list) for recipe in self._recipes):
            raise ValueError(_COMPUTED)
        raise missing_argument(
            "by", self.description.used.get("by", self.description.memory.get("periods"))
        )

    def _match(self, source: Source, rows: int, known: list, names: list) -> np.ndarray:
        keys = read_keys(source, self.need_by(source), rows)
        if len(keys.columns) != len(names):
            raise ValueError(
                f"by has {len(keys.columns)} keys, and the fit's groups are by {names}."
            )
        columns = keys.columns
        if set(names) == set(keys.names):
            columns = [keys.columns[keys.names.index(name)] for name in names]
        for pair in zip(known, columns, names, strict=True):
            check_zones(*pair)
        positions = match_keys(self.runner, known, columns, names)
        if UNCHECKED in self._recipes and (unseen := positions < 0).any():
            strangers = len(
                find_groups(self.runner, [take(c, np.flatnonzero(unseen)) for c in columns])
            )
            if strangers > max(len(np.unique(positions[~unseen])), 1):
                raise ValueError(_COMPUTED)
        return positions

    def group_positions(self, source: Source, rows: int) -> np.ndarray:
        if self.found is None:
            labels = self.description.varying("group")
            known = [along_keyed_axis(self.description, label) for label in labels]
            self.found = self._match(source, rows, known, [label.name for label in labels])
            self.unseen = self.found < 0
        return self.found

    def check_same_rows(self, source: Source, chosen: np.ndarray, rows: int) -> None:
        """A frame that has the fit's keys and dates must have them in the same rows."""
        description = self.description
        pairs = []
        if description.varying("group") and (by := self._find_by(source)) is not None:
            labels = description.varying("group")
            keys = read_keys(source, by, rows)
            own = dict(zip(keys.names, keys.columns, strict=True))
            pairs += [(k, own.get(k.name, c)) for k, c in zip(labels, keys.columns, strict=False)]
        for label in description.varying("date") if description.used.get("on") else ():
            with contextlib.suppress(TypeError, ValueError):
                pairs.append((label, as_key_column(source.resolve(label.name, "X"), "X")))
        for label, column in pairs:
            known = along_keyed_axis(description, label)
            check_zones(known, column, label.name)
            if not same_keys(self.runner, known, take(column, chosen), label.name):
                raise ValueError(f"X's {label.name!r} differs from the fitted rows'. {_SAME_ORDER}")

    def _owners(self, source: Source, rows: int) -> np.ndarray:
        """Each row's place in what the formula has learned per group."""
        if self._periods is not None:
            places = self._match(source, rows, [self._periods.values], [self._periods.name])
            self.unseen = places < 0
            return places
        owners = learned_by(self.description)
        assert owners is not None
        if not self.description.varying("group"):
            return np.full(rows, owners.flat[0] if owners.size else -1)
        # Along the responses every fit has learned the same.
        first: Any = (..., *[slice(1)] * self.description.response_axes) if owners.ndim else ...
        line = along_keyed_axis(self.description, Label("group", "group", owners[first]))
        if self.description.varying("row"):
            return np.append(line, -1)[_window_positions(self, source, rows, 0)]
        return np.append(line, -1)[self.group_positions(source, rows)]

    def _argument(self, source: Source, name: str) -> Any:
        if name != "by":
            return recall_argument(self.description, source, name, None, True)
        return self.need_by(source) if self.description.varying("group") else self._find_by(source)

    def layout(self, source: Source, rows: int) -> Layout:
        order = self.description.row_order
        coding = self.description.coding
        kind: Any = "windows" if order is not None and order.edges is not None else "groups"
        settles = getattr(coding, "settled", False) and None not in self.description.used.values()
        return Layout(self.runner, source, rows, self._argument, kind, self._owners, settles)


def _steps_ahead(row_order: RowOrder, positions: np.ndarray, steps: int) -> np.ndarray:
    """For each row, the last window that ended so many of its series' times before, or more."""
    rows, order, edges, tied = row_order
    if edges is None:
        raise ValueError("ahead= needs windows in time, and these are neighbourhoods.")
    order = (np.arange(rows) if order is None else order)[: edges[-1]]
    places = np.arange(len(order))
    # In time order: where each distinct time begins, each row's time, and the last window so far.
    firsts, times = (places, places) if tied is None else np.unique(tied, return_inverse=True)
    latest = np.maximum.accumulate(np.where(positions[order] >= 0, places, -1))
    earlier = np.append(-1, latest)[firsts[np.maximum(times - (steps - 1), 0)]]
    in_series = earlier >= np.repeat(edges[:-1], np.diff(edges))
    ahead = np.full(rows, -1)
    ahead[order] = np.where(in_series, positions[order[earlier]], -1)
    return ahead


def _window_positions(matcher: Matcher, source: Source, rows: int, ahead: int) -> np.ndarray:
    """The rows are all those of the input, or just those of the fit's windows."""
    description = matcher.description
    assert description.row_order is not None
    count = description.row_order.rows
    fitted = along_keyed_axis(description, description.varying("row")[0])
    if rows not in (count, len(fitted)):
        raise ValueError(
            f"X has {rows} rows, but this fit has windows for {len(fitted)} of {count} rows. Pass "
            "those rows. For others, use each series' last window, fit.latest(), or select one."
        )
    matcher.check_same_rows(source, fitted if rows == count else np.arange(rows), rows)
    check_memory(8 * count, "The places of these windows' rows")
    positions = np.full(count, -1)
    positions[fitted] = np.arange(len(fitted))
    if np.count_nonzero(positions >= 0) < len(fitted):
        raise ValueError("Some windows occur twice among these fits, so a row has no one model.")
    positions = _steps_ahead(description.row_order, positions, ahead) if ahead else positions
    return positions if rows == count else positions[fitted]


def _windows_by_key(matcher: Matcher, source: Source, rows: int, ahead: int) -> np.ndarray:
    """For rows in any order: the window that ends at each one's time, in its group."""
    description = matcher.description
    assert description.row_order is not None
    fitted = along_keyed_axis(description, description.varying("row")[0])
    if not description.used.get("on") or (ahead and len(fitted) < description.row_order.rows):
        raise ValueError(
            "X is a query that keeps no order, so its rows need a window's on= to find their "
            "fits, and ahead= needs every window. Collect it once, and fit and predict that table."
        )
    labels = [*description.varying("group"), *description.varying("date")]
    known = [along_keyed_axis(description, label) for label in labels]
    new = read_keys(source, matcher.need_by(source), rows).columns if labels[:-1] else []
    new = [*new, as_key_column(source.resolve(description.used["on"], "on"), "on")]
    found = match_keys(matcher.runner, new, known, [label.name for label in labels], reverse=True)
    if not ahead:
        return found
    positions = np.empty(len(fitted), np.int64)
    positions[fitted] = np.arange(len(fitted))
    earlier = _steps_ahead(description.row_order, positions, ahead)[fitted]
    return np.append(earlier, -1)[found]


def find_positions(
    matcher: Matcher, source: Source, rows: int, ahead: int, in_any_order: bool
) -> np.ndarray | None:
    """Each row's place on the axis of windows or groups, if there is one."""
    description = matcher.description
    if not description.varying("row"):
        return matcher.group_positions(source, rows) if description.varying("group") else None
    if in_any_order:
        return _windows_by_key(matcher, source, rows, ahead)
    positions = _window_positions(matcher, source, rows, ahead)
    has_all_rows = rows == getattr(description.row_order, "rows", 0)
    if has_all_rows and is_shuffled(description.memory, source):
        raise ValueError(f"X has the fitted rows in another order. {_SAME_ORDER}")
    return positions
