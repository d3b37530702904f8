"""Fits on Spark. The groups are hashed to as many homes as Spark has shuffle partitions, and each
home is one call. Its fits travel as one pickled row.
"""

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._extras import require
from ..._inputs.containers.frames import library_of, wrap
from ..._inputs.formula.transforms import require_same_in_chunks
from ..._inputs.reading import named_columns
from ..._results.fit import Fit
from .. import parts
from ..assembly import assemble_parts
from ..lazy import LazyFit, with_predictions
from ..parts import Call, Part, as_task
from . import frames
from .frames import HOME_ID, PARTS, PICKLED


@dataclasses.dataclass(frozen=True)
class _Binder:
    """Puts a table into the call, in the frame's place."""

    call: Call
    coding: Any  # a formula's; or else
    regressors: list[str]

    def __call__(self, table: Any) -> Call:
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


def _fit_home(bind: _Binder, names: list[str], windowed: bool, table: Any) -> Any:
    own, rows = frames.in_their_order(table, names)
    return frames.as_part(
        table[HOME_ID][0].as_py(), parts.fit_part(bind(own), {"row": rows} if windowed else {})
    )


def _accumulate(bind: _Binder, batches: Any) -> Iterator:
    streams = (parts.to_accumulator(bind(batch)) for batch in batches)
    if (first := next(streams, None)) is not None:
        number = require("pyspark", "spark").TaskContext.get().partitionId()
        yield frames.as_part(number, functools.reduce(parts.merged, streams, first))


def _fit_accumulated(call: Call, batches: Any) -> Iterator:
    if streams := [own for _, own in sorted(frames.from_parts(batches), key=lambda pair: pair[0])]:
        yield frames.as_part(0, parts.fit_accumulated(call, parts.merged(*streams), {}))


def _examples(coding: Any, batches: Any) -> Iterator:
    return (parts.examples_of(coding, batch) for batch in batches)


def _tables(make: Callable, schema: Any, batches: Any) -> Iterator:
    for _, part in frames.from_parts(batches):
        with as_task():
            table = make(parts.placed(part)).cast(schema)
        yield table


@as_task()
def _predictions(options: dict, schema: Any, fitted: Any, rows: Any) -> Any:
    """A home that has no fits leaves its rows null."""
    own = frames.in_their_order(rows, schema.names[: rows.num_columns - 2])[0]
    if not len(rows) or not len(fitted):
        nulls = [require("pyarrow", "spark").nulls(len(own))] * (len(schema) - own.num_columns)
        return type(own).from_arrays([*own.columns, *nulls], schema.names).cast(schema)
    return with_predictions(options, next(frames.from_parts([fitted]))[1].fit, own).cast(schema)


def _predict_alone(options: dict, schema: Any, batches: Any, part: bytes) -> Iterator:
    fit = pickle.loads(part).fit
    for batch in batches:
        with as_task():
            table = with_predictions(options, fit, batch).cast(schema)
        yield table


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SparkFit(LazyFit):
    _parts: Any
    _trial: Fit
    _source: Any
    _keys: dict[str, Any]
    _homes: int

    def compute(self) -> Fit:  # type: ignore[override]
        found = [part for _, part in frames.from_parts([self._parts.toArrow()])] or [
            Part(self._trial, {"row": np.arange(0)})
        ]
        return assemble_parts(found, (len(found),), [0] * (len(found) > 1), len(found) > 1)

    def persist(self, **options: Any) -> "SparkFit":
        return dataclasses.replace(self, _parts=self._parts.persist(**options))

    def _table(self, make: Callable[[Fit], Any], needs_terms: bool = False) -> Any:
        labels = self._trial._statistics.description.labels
        kept = [
            k.name for k in labels if k.role in ("group", "date") and k.name in self._source.columns
        ]
        schema, arrow = frames.schemas(make(self._trial), self._source, kept)
        return frames.map_batches(self._parts, functools.partial(_tables, make, arrow), schema)

    def predict(self, X: Any = None, **options: Any) -> Any:
        X = self._source if X is None else X
        X = (
            X
            if library_of(X) == "pyspark"
            else self._source.sparkSession.createDataFrame(wrap(X, "X").to_arrow())
        )
        example = with_predictions(options, self._trial, X.limit(0).toArrow())
        schema, arrow = frames.schemas(example, X, X.columns)
        if not self._keys and not parts.needs_neighbours(self._trial):  # one fit serves all rows
            (part,) = self._parts.toArrow()[PICKLED].to_pylist() or [
                pickle.dumps(Part(self._trial, {}))
            ]
            return frames.map_batches(
                X, functools.partial(_predict_alone, options, arrow, part=part), schema
            )
        both = self._parts.groupBy(HOME_ID).cogroup(
            frames.with_homes(X, self._keys, self._homes, False).groupBy(HOME_ID)
        )
        return both.applyInArrow(
            lambda fitted, rows: _predictions(options, arrow, fitted, rows), schema
        )

    def to_parquet(
        self, path: Any, level: float = 0.95, *, wide: bool = False, **options: Any
    ) -> None:
        self.tidy(level, wide=wide).write.parquet(str(path), **options)

    def __repr__(self) -> str:
        return f"<LazyFit: {self._trial._statistics.description.estimator}, on Spark>"


def _bind(call: Call, source: Any) -> tuple[_Binder, Any]:
    """And the frame with only the columns that are used."""
    blank = call.replace({path: None for path, value in call.leaves() if value is source})
    if not blank.names_its_rows():
        raise TypeError(
            "Beside a Spark frame, whatever goes with the rows must name one of its columns."
        )
    if not isinstance(call.arguments[call.design], str):
        given = [value for path, value in blank.leaves() if path[0] in call.with_rows]
        named = {name for value in given for name in named_columns(value, source.columns)}
        if lacking := [v for v in given if isinstance(v, str) and v not in source.columns]:
            raise ValueError(
                f"The frame has no column {lacking[0]!r}. On Spark, an expression needs a formula."
            )
        return _Binder(blank, None, [name for name in source.columns if name not in named]), source
    coding, used = blank.parse(source.limit(0).toArrow())
    require_same_in_chunks(coding, lags=True)
    frame = source.select(*(frames.column(name) for name in source.columns if name in used))
    learned = parts.learn_from(coding, empty := frame.limit(0).toArrow())
    if learned.needs_examples:
        examples = frames.map_batches(frame, functools.partial(_examples, coding), frame.schema)
        learned = parts.learn_from(coding, empty, examples.toArrow())
    return _Binder(blank, learned, []), frame


def fit_on_spark(call: Call, source: Any) -> SparkFit:
    bind, frame = _bind(call, source)
    by = call.arguments.get("by")
    names = [] if by is None else [by] if isinstance(by, str) else list(by)
    if lacking := [name for name in names if name not in source.columns]:
        raise ValueError(f"by names the column {lacking[0]!r}, which the frame lacks.")
    trial = parts.fit_part(bind(frame.limit(0).toArrow()), {}).fit
    if listed := parts.listed_by_position(
        call, len(names), bool(trial._statistics.description.response_axes)
    ):
        raise TypeError(
            f"On Spark, {listed[0]} is one value, or a pandas Series indexed by the keys."
        )
    keys, windowed = (
        {name: source.schema[name].dataType for name in names},
        call.arguments.get("window") is not None,
    )
    homes = int(source.sparkSession.conf.get("spark.sql.shuffle.partitions"))
    if not keys and call.accumulates and not (bind.coding and bind.coding.calls("lag")):
        totals = frames.map_batches(frame, functools.partial(_accumulate, bind), PARTS).repartition(
            1
        )
        fitted = frames.map_batches(totals, functools.partial(_fit_accumulated, bind.call), PARTS)
    else:
        homed, columns = (
            frames.with_homes(frame, keys, homes, windowed).groupBy(HOME_ID),
            frame.columns,
        )
        fitted = homed.applyInArrow(lambda table: _fit_home(bind, columns, windowed, table), PARTS)
    return SparkFit(fitted, trial, source, keys, homes)
