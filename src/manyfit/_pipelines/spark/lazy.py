"""Fits on Spark. The groups are hashed to as many homes as Spark has shuffle partitions, and each
home is one call. Its fits travel pickled, in rows that each hold a piece.
"""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._extras import require
from ..._inputs.containers.frames import library_of, wrap
from ..._inputs.folds import column_of
from ..._inputs.formula.transforms import require_same_in_chunks
from ..._inputs.reading import named_columns
from ..._options import Forward
from ..._results.fit import Fit
from .. import parts
from ..assembly import assemble_parts
from ..lazy import LazyFit, check_prediction, with_predictions
from ..parts import Apply, Call, Part, as_task
from ..validation.on_workers import check_lazy_folds, no_scores, validate_part, with_scores
from . import dtypes, frames
from .frames import HOME_ID, PICKLED


@dataclasses.dataclass(frozen=True)
class _Binder:
    """Puts a table into the call, in the frame's place."""

    call: Call
    coding: Any  # a formula's; or else
    regressors: list[str]
    columns: list[str]  # all that it uses
    zone: str  # the session's

    def __call__(self, table: Any) -> Call:
        table = table.select(self.columns)
        if self.coding is not None:
            return self.call.replace({("X", None): copy.deepcopy(self.coding), ("y", None): table})
        named = {
            path: wrap(table[v], "").alias(v)
            for path, v in self.call.leaves()
            if path[0] in self.call.with_rows and isinstance(v, str) and v in table.column_names
        }
        design = wrap(table, "").select(self.regressors)
        single = self.call.design == "x" and len(self.regressors) == 1
        return self.call.replace(
            named | {(self.call.design, None): design[self.regressors[0]] if single else design}
        )


def _fit_home(bind: _Binder, windowed: bool, table: Any) -> Any:
    own, rows = frames.in_their_order(table, bind.columns, bind.zone)
    part = parts.fit_part(bind(own), {"row": rows} if windowed else {})
    return frames.as_pieces(table[HOME_ID][0].as_py(), part)


def _partition() -> int:
    return require("pyspark", "spark").TaskContext.get().partitionId()


def _accumulate(bind: _Binder, batches: Any) -> Iterator:
    streams = (parts.to_accumulator(bind(batch)) for batch in batches)
    if (first := next(streams, None)) is not None:
        yield frames.as_pieces(_partition(), functools.reduce(parts.merged, streams, first))


def _fit_accumulated(call: Call, batches: Any) -> Iterator:
    if streams := dict(frames.from_pieces(batches)):
        whole = parts.merged(*(streams[number] for number in sorted(streams)))
        yield frames.as_pieces(0, parts.fit_accumulated(call, whole, {}))


def _examples(coding: Any, batches: Any) -> Iterator:
    return (parts.examples_of(coding, batch) for batch in batches)


def _times(fit: Fit, batches: Any) -> Iterator:
    found = [parts.times_in(fit, batch) for batch in batches]
    yield frames.as_pieces(_partition(), parts.united_times(*found))


def _tables(make: Callable, batches: Any) -> Iterator:
    for _, part in frames.from_pieces(batches):
        with as_task():
            table = make(parts.placed(part))
        yield table


@as_task()
def _on_home(apply: Apply, unfitted: Callable, times: dict, fitted: Any, rows: Any) -> Any:
    """`unfitted` makes the table of a home that has no fits."""
    if not len(fitted):
        return unfitted(rows)
    ((_, part),) = frames.from_pieces([fitted])
    return apply(parts.knowing_times(part.fit, times), rows)


def _with_nulls(width: int, rows: Any) -> Any:
    nulls = [require("pyarrow", "spark").nulls(len(rows))] * (width - rows.num_columns)
    return type(rows).from_arrays([*rows.columns, *nulls], list(map(str, range(width))))


def _predict_home(options: dict, width: int, fit: Fit, rows: Any) -> Any:
    return with_predictions(options, fit, rows) if len(rows) else _with_nulls(width, rows)


@as_task()
def _fit_and_apply(apply: Apply, bind: _Binder, names: list[str], table: Any) -> Any:
    rows = frames.in_their_order(table, names, bind.zone)[0]
    return apply(parts.fit_part(bind(rows), {}).fit, rows)


def _validate_home(folds: Any, bind: _Binder, table: Any) -> Any:
    rows = frames.in_their_order(table, bind.columns, bind.zone)[0]
    column = column_of(folds)
    if bind.coding is None and column is not None:  # X then holds the regressors alone
        values = wrap(rows[column], "").alias(column)
        folds = dataclasses.replace(folds, on=values) if isinstance(folds, Forward) else values
    return validate_part(folds, bind(rows))


def _predict_alone(options: dict, fit: Fit, batches: Any) -> Iterator:
    for batch in batches:
        with as_task():
            table = with_predictions(options, fit, batch)
        yield table


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SparkFit(LazyFit):
    _parts: Any
    _trial: Fit
    _source: Any
    _bind: _Binder
    _keys: dict[str, Any]
    _homes: int

    def _collect(self) -> list[Part]:
        found = dict(frames.from_pieces([self._parts.toArrow()]))
        nothing = Part(self._trial, {"row": np.arange(0)})
        return [found[home] for home in sorted(found)] or [nothing]

    def compute(self) -> Fit:  # type: ignore[override]
        found = self._collect()
        return assemble_parts(found, (len(found),), [0] * (len(found) > 1), len(found) > 1)

    def persist(self, **options: Any) -> "SparkFit":
        return dataclasses.replace(self, _parts=self._parts.persist(**options))

    def _schema(self, example: Any) -> Any:
        """Of a table of the fits."""
        labels = self._trial._statistics.description.labels
        keys = [label.name for label in labels if label.role in ("group", "date")]
        kept = [name for name in keys if name in self._source.columns]
        return dtypes.schema_like(example, self._source, kept)

    def _table(self, make: Callable[[Fit], Any], needs_terms: bool = False) -> Any:
        task = functools.partial(_tables, make)
        schema = self._schema(make(self._trial))
        return frames.map_batches(self._parts, task, schema, self._bind.zone)

    def _times_in(self, X: Any) -> dict[str, np.ndarray]:
        if X is self._source or not (self._keys and parts.steps_through_times(self._trial)):
            return {}
        found = frames.map_batches(
            X, functools.partial(_times, self._trial), PICKLED, self._bind.zone
        )
        return parts.united_times(*(times for _, times in frames.from_pieces([found.toArrow()])))

    def _new_rows(self, X: Any, options: dict) -> Any:
        check_prediction(options)
        X = self._source if X is None else X
        X = X if library_of(X) == "pyspark" else dtypes.to_spark(X, self._source)
        dtypes.check_used(X, [name for name in self._bind.columns if name in X.columns])
        return X

    def _beside_fits(self, X: Any, apply: Apply, unfitted: Callable, schema: Any) -> Any:
        """The rows go to the homes of their fits."""
        names = X.columns
        zone = self._bind.zone
        homed = frames.with_homes(X, self._keys, self._homes, False)
        if X is self._source and parts.has_windows(self._trial):
            task = functools.partial(_fit_and_apply, apply, self._bind, names)
            return frames.map_homes(homed, task, schema)
        times = self._times_in(X)
        output = frames.Output(X.sparkSession, schema)

        def run(fitted, table):  # type: ignore[no-untyped-def]
            rows = frames.in_their_order(table, names, zone)[0]
            return output.conform(_on_home(apply, unfitted, times, fitted, rows))

        both = self._parts.groupBy(HOME_ID).cogroup(homed.groupBy(HOME_ID))
        return output.restore(both.applyInArrow(run, output.schema))

    def predict(self, X: Any = None, **options: Any) -> Any:
        X = self._new_rows(X, options)
        example = with_predictions(options, self._trial, frames.no_rows(X))
        schema = dtypes.schema_like(example, X, X.columns)
        if not self._keys and not parts.needs_neighbours(self._trial):  # one fit serves all rows
            task = functools.partial(_predict_alone, options, self._collect()[0].fit)
            return frames.map_batches(X, task, schema, self._bind.zone)
        apply = functools.partial(_predict_home, options, len(schema))
        return self._beside_fits(X, apply, functools.partial(_with_nulls, len(schema)), schema)

    def score(self, X: Any = None, **options: Any) -> Any:
        X = self._new_rows(X, options)
        nothing = no_scores(self._trial)
        apply = functools.partial(with_scores, options)
        apply(self._trial, frames.no_rows(X))  # to raise a mistake now
        return self._beside_fits(X, apply, lambda _: nothing, self._schema(nothing))

    def _cross_validate(self, folds: Any) -> Any:
        check_lazy_folds(self._trial, folds, self._source.columns)
        bind = self._bind
        if (column := column_of(folds)) is not None:
            dtypes.check_used(self._source, [column])
            bind = dataclasses.replace(
                bind,
                columns=list(dict.fromkeys([*bind.columns, column])),
                regressors=[name for name in bind.regressors if name != column],
            )
        frame = frames.select(self._source, bind.columns)
        homed = frames.with_homes(frame, self._keys, self._homes, False)
        task = functools.partial(_validate_home, folds, bind)
        return frames.map_homes(homed, task, self._schema(no_scores(self._trial)))

    def to_parquet(
        self, path: Any, level: float = 0.95, *, wide: bool = False, **options: Any
    ) -> None:
        self.tidy(level, wide=wide).write.parquet(os.fsdecode(path), **options)

    def __repr__(self) -> str:
        return f"<LazyFit: {self._trial._statistics.description.estimator}, on Spark>"


def _bind(call: Call, source: Any) -> tuple[_Binder, Any]:
    """And the frame with only the columns that are used."""
    blank = call.replace({path: None for path, value in call.leaves() if value is source})
    if not blank.names_its_rows():
        raise TypeError(
            "Beside a Spark frame, whatever goes with the rows must name one of its columns."
        )
    zone = dtypes.session_zone(source.sparkSession)
    if not isinstance(call.arguments[call.design], str):
        given = [value for path, value in blank.leaves() if path[0] in call.with_rows]
        named = {name for value in given for name in named_columns(value, source.columns)}
        if lacking := [v for v in given if isinstance(v, str) and v not in source.columns]:
            raise ValueError(
                f"The frame has no column {lacking[0]!r}. On Spark, an expression needs a formula."
            )
        dtypes.check_used(source, source.columns)
        regressors = [name for name in source.columns if name not in named]
        return _Binder(blank, None, regressors, source.columns, zone), source
    coding, used = blank.parse(frames.no_rows(source))
    require_same_in_chunks(coding, lags=True)
    names = [name for name in source.columns if name in used]
    dtypes.check_used(source, names)
    frame = frames.select(source, names)
    learned = parts.learn_from(coding, empty := frames.no_rows(frame))
    if learned.needs_examples:
        task = functools.partial(_examples, coding)
        examples = frames.numbered_columns(frames.map_batches(frame, task, frame.schema, zone))
        learned = parts.learn_from(coding, empty, examples.toArrow().rename_columns(names))
    return _Binder(blank, learned, [], names, zone), frame


def _distinct(source: Any, name: Any) -> Any:
    if not isinstance(name, str) or name not in source.columns:
        raise ValueError(f"{name!r:.60} names none of the Spark frame's columns.")
    return frames.numbered_columns(frames.select(source, [name])).distinct().toArrow()[0]


def fit_on_spark(call: Call, source: Any) -> SparkFit:
    parts.refuse_progress(call)
    call = parts.with_shared_keys(call, functools.partial(_distinct, source))
    bind, frame = _bind(call, source)
    by = call.arguments.get("by")
    names = [] if by is None else [by] if isinstance(by, str) else list(by)
    if lacking := [name for name in names if name not in source.columns]:
        raise ValueError(f"by names the column {lacking[0]!r}, which the frame lacks.")
    trial = parts.fit_part(bind(frames.no_rows(frame)), {}).fit
    if listed := parts.listed_by_position(
        call, len(names), bool(trial._statistics.description.response_axes)
    ):
        raise TypeError(
            f"On Spark, {listed[0]} is one value, or a pandas Series indexed by the keys."
        )
    keys = {name: source.schema[name].dataType for name in names}
    windowed = call.arguments.get("window") is not None
    homes = int(source.sparkSession.conf.get("spark.sql.shuffle.partitions"))
    if not keys and call.accumulates and not (bind.coding and bind.coding.calls("lag")):
        totals = frames.map_batches(frame, functools.partial(_accumulate, bind), PICKLED, bind.zone)
        task = functools.partial(_fit_accumulated, bind.call)
        fitted = frames.map_batches(totals.repartition(1), task, PICKLED, bind.zone)
    else:
        homed = frames.with_homes(frame, keys, homes, windowed)
        fitted = frames.map_homes(homed, functools.partial(_fit_home, bind, windowed), PICKLED)
    return SparkFit(fitted, trial, source, bind, keys, homes)
