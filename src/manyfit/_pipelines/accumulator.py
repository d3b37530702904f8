"""Least squares on rows that come a chunk at a time."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._engine import streams
from .._engine.data import Data
from .._engine.describe import describe
from .._engine.grouping import gather_groups
from .._engine.runner import Runner
from .._inputs.columns import concatenate_columns
from .._inputs.formulas import FormulaCoding
from .._inputs.keys import find_groups, take
from .._inputs.labels import Label
from .._inputs.options import Options
from .._inputs.reading import parse_formula
from .._inputs.sample import Sample, axis_labels, read_columns, refuse_gaps, with_ranges
from .._inputs.transforms import require_same_in_chunks
from .._results import storage
from .._results.combine import check_alike
from .._results.description import Description
from .._results.finish import describe_sample, finish_tables
from .._results.fit import Fit
from .backlog import Backlog, layout_of

_BACKLOG_ROWS = 16  # for each group: about twice the memory of its totals


class Stream(NamedTuple):
    """All that is kept of the rows so far. It is replaced, never changed."""

    description: Description  # with no axis of groups in its shape
    keys: list[Any]
    table: Any
    precision: np.ndarray
    dated: list[bool]  # whether each regressor, and then y, holds dates
    floor: np.ndarray | None = None  # the rounding noise of computed columns
    seen: dict[int, np.ndarray] | None = None  # as `Source.seen`

    def with_seen(self, more: dict[int, np.ndarray] | None) -> "Stream":
        known = self.seen or {}
        return self._replace(seen={k: known.get(k, False) | new for k, new in (more or {}).items()})

    def narrowed(self) -> "Stream":
        """As a fit in memory would be, which has no columns for unused levels."""
        old: Any = self.description
        if not self.seen or self.table is None or all(map(np.all, self.seen.values())):
            return self
        coding = old.coding.narrowed(self.seen)
        names, before = [column.name for column in coding.columns], old.terms[old.intercept :]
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
        shape, groups = self.description.shape, len(self.keys[0]) if self.keys else 1
        return (*shape[: self.axis], groups, *shape[self.axis :])


def _unite(
    runner: Runner, old: list[Any], new: list[Any], names: list[Any]
) -> tuple[list[Any], np.ndarray]:
    """The distinct keys of both, sorted, and the place of each among the old and the new, or −1."""
    if not new:
        return [], np.zeros((2, 1), np.int64)
    joined = [concatenate_columns(pair, name) for *pair, name in zip(old, new, names, strict=True)]
    groups, count = find_groups(runner, joined), len(old[0])
    places, codes = np.full((2, len(groups)), -1), groups.codes()
    places[0, codes[:count]], places[1, codes[count:]] = np.arange(count), np.arange(len(new[0]))
    return [take(column, groups.rows) for column in joined], places


def _key_names(description: Description) -> list[Any]:
    return [label.name for label in description.labels if label.role == "group"]


def _add(runner: Runner, stream: Stream, data: Data, keys: list[Any]) -> Stream:
    starts, stops = np.array([[0], [data.rows]])
    if keys:
        groups = find_groups(runner, keys)
        keys, starts, stops = [take(key, groups.rows) for key in keys], groups.starts, groups.stops
        if starts is None:
            data, edges = gather_groups(runner, data, groups.codes(), len(groups))
            starts, stops = edges[:-1], edges[1:]
    keys, (old, new) = _unite(runner, stream.keys, keys, _key_names(stream.description))
    data = with_ranges(data, stream.axis, np.append(starts, 0)[new], np.append(stops, 0)[new])
    table = streams.add_rows(
        runner, data, stream.axis, stream.table, old if stream.table is not None else 0 * old - 1
    )
    return _with_rounding_of(runner, stream._replace(keys=keys, table=table), data)


def _with_rounding_of(runner: Runner, stream: Stream, data: Data) -> Stream:
    problems = describe(data, runner.stop)
    return stream.with_rounding(problems.precision, None if data.noise is None else problems.floor)


def _outline(sample: Sample) -> Stream:
    """A stream for this model with no rows, and as yet no columns of keys."""
    keys, axis = sample.keys, len(sample.shapes.batch)
    middle = [] if keys is None else [Label(name, "group", axis) for name in keys.names]
    description = describe_sample(sample, "ols").replace(
        labels=axis_labels(sample.source, sample.shapes, middle)
    )
    data = sample.data
    dated = [
        b.values.dtype.kind == "M"
        for b in (*data.regressors, data.response)
        for _ in range(b.values.shape[-1])
    ]
    return Stream(description, [], None, np.zeros(data.width + 2), dated)


class Accumulator:
    """Least squares for more rows than memory holds: feed it chunks in any order, then `fit`.

    Its memory depends on the groups and terms, not on the rows. It has classical errors only, since
    the others need the rows again. Give each thread its own, and merge them.

    Parameters
    ----------
    formula : str, optional
        A factor's levels are those in the first chunk, unless its dtype declares them or they are
        given as ``C(x, levels=[...])``. Transforms that learn from the data or read other rows are
        refused.
    by, weights : column names, optional
        For chunks that are frames. Otherwise pass them to `update`.
    intercept, missing, min_obs, dim, time_unit, threads
        As for `ols`.

    Examples
    --------
    >>> stream = mf.Accumulator()
    >>> for x, y in ([5, 15, 25], [5, 20, 14]), ([35, 45, 55], [32, 22, 38]):
    ...     stream = stream.update(x, y)
    >>> stream.fit().coef.round(4)
    array([5.6333, 0.54  ])
    """

    def __init__(
        self,
        formula: Any = None,
        by: Any = None,
        *,
        intercept: bool = True,
        weights: Any = None,
        missing: str = "drop",
        min_obs: int | None = None,
        dim: Any = None,
        time_unit: str = "D",
        threads: int | None = None,
    ) -> None:
        if not isinstance(formula, str | FormulaCoding | None):
            raise TypeError("formula must be text such as 'y ~ x', or None. Pass data to update().")
        for name, value in ("by", by), ("weights", weights):
            names = value if isinstance(value, list | tuple) else [value]
            if value is not None and not all(isinstance(item, str) for item in names):
                raise TypeError(
                    f"{name} must name columns here. Pass a chunk's own {name}= to update()."
                )
        options = {
            "intercept": intercept,
            "weights": weights,
            "missing": missing,
            "min_obs": min_obs,
        }
        options |= {"by": by, "dim": dim, "time_unit": time_unit, "threads": threads}
        Options(**options), Runner(threads)
        self.__setstate__({"formula": formula, "options": options, "stream": None})

    def __getstate__(self) -> dict[str, Any]:
        stream = self._current()
        return {
            "formula": self._formula,
            "options": self._options,
            "stream": stream and stream._asdict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._formula, self._options = state["formula"], state["options"]
        self._stream: Stream | None = state["stream"] and Stream(**state["stream"])
        self._backlog: Backlog | None = None

    def _runner(self) -> Runner:
        return Runner(self._options["threads"])

    def _current(self) -> Stream | None:
        if self._stream is not None and self._backlog is not None and self._backlog.rows:
            self._stream = _add(self._runner(), self._stream, *self._backlog.contents())
            self._backlog.rows = 0
        return self._stream

    def _read(self, X: Any, y: Any, given: dict[str, Any]) -> Sample:
        options = Options(**self._options | {k: v for k, v in given.items() if v is not None})
        if self._formula is not None and y is not None:
            raise TypeError("This accumulator has a formula; pass one frame, with no separate y.")
        if self._stream is not None and self._stream.table is not None:
            sample = read_columns(X, y, options, self._stream.description.coding)
        elif self._formula is None:
            sample = read_columns(X, y, options)
        else:
            coding = parse_formula(self._formula, X, options)
            require_same_in_chunks(coding)
            for factor in coding.factors if isinstance(self._formula, str) else ():
                factor.awaits_levels = True
            sample = read_columns(X, None, options, coding)
        if sample.source.unseen is not None and sample.source.unseen.any():
            raise ValueError(
                f"Row {sample.source.unseen.argmax()} has a factor level that the first chunk "
                "lacked, or that levels= leaves out. List them all, as in C(x, levels=[...])."
            )
        refuse_gaps(sample)
        return sample

    def _check(self, more: Stream) -> None:
        if self._stream is None or self._stream.table is None:
            return
        own, other = self._stream.description, more.description
        if own.shape != other.shape or own.response_axes != other.response_axes:
            raise ValueError(
                f"These rows are for fits of shape {other.shape}, and the earlier ones for "
                f"{own.shape}."
            )
        check_alike(own, other, "These rows cannot join the earlier ones")
        names = *own.terms[own.intercept :], own.response_name
        for name, before, now in zip(names, self._stream.dated, more.dated, strict=True):
            if before != now:
                raise TypeError(f"{name} holds dates in some chunks and numbers in others.")

    def update(
        self, X: Any, y: Any = None, *, by: Any = None, weights: Any = None
    ) -> "Accumulator":
        """Add a chunk, as for `ols`, or one frame after a formula.

        If it raises, nothing changes.
        """
        sample = self._read(X, y, {"by": by, "weights": weights})
        data = sample.data
        keys = sample.keys.columns if sample.keys else []
        outline = _outline(sample)
        self._check(outline)
        if not data.rows and self._stream is not None:
            return self
        self._add_chunk(sample, outline, keys)
        assert self._stream is not None
        self._stream = self._stream.with_seen(sample.source.seen)
        return self

    def _add_chunk(self, sample: Sample, outline: Stream, keys: list[Any]) -> None:
        data = sample.data
        backlog, layout = self._backlog, layout_of(data, keys)
        if backlog is not None and backlog.layout == layout and 2 * data.rows <= backlog.capacity:
            if backlog.rows + data.rows > backlog.capacity:
                self._current()
                backlog = self._make_room(data, keys, layout)
            backlog.append(sample.runner, data, keys)
            if data.noise is not None and self._stream is not None:  # the backlog forgets it
                self._stream = _with_rounding_of(sample.runner, self._stream, data)
            return
        stream = self._current()
        if stream is None or stream.table is None:
            stream = outline._replace(keys=[take(key, np.arange(0)) for key in keys])
        self._stream = _add(sample.runner, stream, data, keys) if data.rows else stream
        if data.rows:
            self._make_room(data, keys, layout)

    def _make_room(self, like: Data, keys: list[Any], layout: list) -> Backlog:
        assert self._stream is not None
        capacity = _BACKLOG_ROWS * self._stream.axes()[self._stream.axis]
        if (
            self._backlog is None
            or self._backlog.layout != layout
            or self._backlog.capacity < 0.9 * capacity
        ):
            self._backlog = Backlog(like, keys, layout, capacity)
        return self._backlog

    def _adopt(self, other: "Accumulator", stream: Stream) -> None:
        models = [
            (
                "".join(str(getattr(a._formula, "formula", a._formula)).split()),
                a._options["intercept"],
            )
            for a in (self, other)
        ]
        if models[0] != models[1]:
            raise ValueError(
                f"The formula and intercept must agree, and are {models[0]} and {models[1]}."
            )
        self._stream = stream

    def merge(self, other: "Accumulator") -> "Accumulator":
        """Add the rows of another accumulator of the same model, which stays as it is."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"merge takes an Accumulator, and got a {type(other).__name__}.")
        own, theirs, runner = self._current(), other._current(), self._runner()
        if own is None or own.table is None or theirs is None or theirs.table is None:
            if theirs is not None and (own is None or own.table is None):
                self._adopt(other, theirs)
            return self
        self._check(theirs)
        keys, places = _unite(runner, own.keys, theirs.keys, _key_names(own.description))
        sides = (own.table, places[0]), (theirs.table, places[1])
        table = streams.merge_tables(runner, len(own.precision) - 2, own.axis, *sides)
        whole = own._replace(keys=keys, table=table).with_seen(theirs.seen or own.seen)
        self._stream = whole.with_rounding(theirs.precision, theirs.floor)
        self._backlog = None
        return self

    def fit(self) -> Fit:
        """The fit of all rows so far, as `ols` would give it. More rows may follow."""
        stream = self._current()
        if stream is None:
            raise ValueError("This accumulator has had no chunk; call update() first.")
        stream = stream.narrowed()
        description, keys = stream.description, iter(stream.keys)
        labels = [
            dataclasses.replace(k, values=next(keys)) if k.role == "group" else k
            for k in description.labels
        ]
        description = description.replace(
            shape=stream.axes() if stream.keys else description.shape, labels=labels
        )
        table = (
            streams.empty_table(stream.axes(), len(stream.precision) - 2)
            if stream.table is None
            else stream.table
        )
        tables = streams.solve_totals(
            self._runner(),
            table,
            stream.precision,
            description.intercept,
            self._options["min_obs"],
            stream.floor,
        )
        return finish_tables(tables, description, self._options["threads"])

    def save(self, path: Any) -> None:
        """Write a checkpoint for `mf.load`, atomically."""
        storage.write(path, "Accumulator", self.__getstate__())

    def __repr__(self) -> str:
        if self._stream is None:
            return "<Accumulator: empty>"
        return f"<Accumulator: terms [{', '.join(self._stream.description.terms[:8])}]>"
