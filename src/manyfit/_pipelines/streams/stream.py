"""What is kept of the rows that have passed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine import streams
from ..._engine.data import FREQUENCY, Data
from ..._engine.describe import describe
from ..._engine.numbering import Coded
from ..._engine.runner import Runner
from ..._engine.solving.scattered import count_parts
from ..._engine.tables import Tables
from ..._inputs.arranging import axis_labels, with_groups
from ..._inputs.containers.dates import holds_dates
from ..._inputs.containers.labels import Label
from ..._inputs.keys.columns import concatenate_columns
from ..._inputs.keys.groups import Groups, find_groups, take
from ..._inputs.sample import Sample
from ..._kernels.online.totals import totals_size
from ..._results.description import Description
from ..._results.finish import describe_sample
from ..._results.saving.schema import expect_array


class Stream(NamedTuple):
    """All that is kept of the rows so far. It is replaced, never changed."""

    description: Description  # with no axis of groups in its shape
    keys: list[Any]
    table: Any
    precision: np.ndarray
    dated: list[bool]  # whether each regressor, and then y, holds dates
    floor: np.ndarray | None = None  # the rounding noise of computed columns
    seen: dict[int, np.ndarray] | None = None  # as `Source.seen`

    def state(self) -> dict[str, Any]:
        fields = self._asdict()
        table = fields.pop("table")
        regressors = len(self.precision) - 2
        return fields | {
            "totals": None if table is None else streams.totals_by_name(table, regressors)
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Stream":
        fields = dict(state)
        description = state["description"]
        totals = fields.pop("totals")
        regressors = len(description.terms) - description.intercept
        stream = cls(table=totals and streams.totals_from_names(totals, regressors), **fields)
        for array in stream.precision, stream.precision if stream.floor is None else stream.floor:
            expect_array(array, (regressors + 2,))
        if totals:
            expect_array(stream.table, (*stream.axes(), totals_size(regressors + 2)))
        return stream

    def with_seen(self, more: dict[int, np.ndarray] | None) -> "Stream":
        known = self.seen or {}
        return self._replace(seen={k: known.get(k, False) | new for k, new in (more or {}).items()})

    def narrowed(self) -> "Stream":
        """As a fit in memory would be, which has no columns for unused levels."""
        old: Any = self.description
        if not self.seen or self.table is None or all(map(np.all, self.seen.values())):
            return self
        coding = old.coding.narrowed(self.seen)
        names = [column.name for column in coding.columns]
        before = old.terms[old.intercept :]
        columns = np.array([0, *(1 + before.index(name) for name in names), len(before) + 1])
        return self._replace(
            description=old.replace(coding=coding, terms=(*old.terms[: old.intercept], *names)),
            table=streams.select_columns(self.table, columns),
            precision=self.precision[columns],
            floor=None if self.floor is None else self.floor[columns],
        )

    def with_rounding(self, precision: np.ndarray, floor: np.ndarray | None) -> "Stream":
        """With the coarser precision and the lower floor, of its own and these."""
        floors = [own for own in (self.floor, floor) if own is not None]
        return self._replace(
            precision=np.maximum(self.precision, precision),
            floor=np.min(floors, axis=0) if floors else None,
        )

    @property
    def axis(self) -> int:
        return len(self.description.shape) - self.description.response_axes

    def axes(self) -> tuple[int, ...]:
        """With an axis of groups, of length 1 if there are no keys."""
        shape = self.description.shape
        groups = len(self.keys[0]) if self.keys else 1
        return (*shape[: self.axis], groups, *shape[self.axis :])


class Summed(NamedTuple):
    """Stands for the rows in a call of an estimator that streams."""

    runner: Runner
    description: Description
    solve: Callable[[], Tables]  # least squares with an intercept, for which one row is enough


def unite_keys(
    runner: Runner, old: list[Any], new: list[Any], names: list[Any]
) -> tuple[list[Any], np.ndarray]:
    """The distinct keys of both, sorted, and the place of each among the old and the new, or −1."""
    if not new:
        return [], np.zeros((2, 1), np.int64)
    joined = [concatenate_columns(pair, name) for *pair, name in zip(old, new, names, strict=True)]
    groups = find_groups(runner, joined)
    count = len(old[0])
    places = np.full((2, len(groups)), -1)
    codes = groups.codes()
    places[0, codes[:count]], places[1, codes[count:]] = np.arange(count), np.arange(len(new[0]))
    return [take(column, groups.rows) for column in joined], places


def key_names(description: Description) -> list[Any]:
    return [label.name for label in description.labels if label.role == "group"]


def _add_in_one_pass(
    runner: Runner, stream: Stream, data: Data, coded: Coded, parts: int, places: np.ndarray
) -> np.ndarray:
    old, new = places
    more = streams.total_scattered(runner, data, coded, parts)
    earlier = more if stream.table is None else stream.table  # then no group has a place in it
    return streams.merge_tables(runner, data.width, 0, (earlier, old), (more, new))


def _add_gathered(
    runner: Runner, stream: Stream, data: Data, groups: Groups | None, places: np.ndarray
) -> np.ndarray:
    old, new = places
    starts, stops = np.array([[0], [data.rows]])
    if groups is not None:
        data, starts, stops = with_groups(runner, data, groups)
    data = data.with_ranges(stream.axis, np.append(starts, 0)[new], np.append(stops, 0)[new])
    table = streams.total_rows(runner, data.using(), stream.axis, stream.table, old)
    if FREQUENCY in data.named:
        streams.count_copies(data, table)
    return table


def add_chunk(runner: Runner, stream: Stream, data: Data, keys: list[Any]) -> Stream:
    groups = find_groups(runner, keys) if keys else None
    keys = [take(key, groups.rows) for key in keys] if groups is not None else []
    keys, places = unite_keys(runner, stream.keys, keys, key_names(stream.description))
    coded = None if groups is None else groups.if_scattered()
    if coded is not None and data.intercept and (parts := count_parts(data, len(coded.rows))):
        table = _add_in_one_pass(runner, stream, data, coded, parts, places)
    else:
        table = _add_gathered(runner, stream, data, groups, places)
    return with_rounding_of(runner, stream._replace(keys=keys, table=table), data)


def with_rounding_of(runner: Runner, stream: Stream, data: Data) -> Stream:
    problems = describe(data.using(), runner.stop)
    return stream.with_rounding(problems.precision, None if data.noise is None else problems.floor)


def outline_of(sample: Sample) -> Stream:
    """A stream for this model with no rows, and as yet no columns of keys."""
    keys = sample.keys
    axis = len(sample.shapes.batch)
    middle = [] if keys is None else [Label(name, "group", axis) for name in keys.names]
    description = describe_sample(sample).replace(
        labels=axis_labels(sample.source, sample.shapes, middle)
    )
    data = sample.data
    dated = [
        holds_dates(b) for b in (*data.regressors, data.response) for _ in range(b.values.shape[-1])
    ]
    return Stream(description, [], None, np.zeros(data.width + 2), dated)
