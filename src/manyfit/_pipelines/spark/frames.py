"""Moves a Spark frame's rows to where they are fitted, and tables back."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._extras import require

# Names that no caller's column has.
ROW_ID, HOME_ID, PICKLED = "manyfit row", "manyfit home", "manyfit part"
PARTS = f"`{HOME_ID}` long, `{PICKLED}` binary"
_PARTITION_BITS = 33  # of Spark's increasing ids, below the partition's number


def functions() -> Any:
    return require("pyspark.sql.functions", "spark")


def column(name: str) -> Any:
    """A dot in a name would otherwise mean a field."""
    return functions().col("`{}`".format(name.replace("`", "``")))


def numbered_columns(frame: Any) -> Any:
    """Spark's own Arrow functions fail on a name with a dot, so tasks put the names back."""
    return frame.toDF(*(f"c{k}" for k in range(len(frame.columns))))


def with_homes(frame: Any, keys: dict[str, Any], homes: int, dense: bool) -> Any:
    """With each row's order and its group's home. `keys` has the types that they were fitted in.
    If `dense`, the rows are numbered from 0, for which Spark counts them now.
    """
    f, hashed, names, frame = functions(), [], frame.columns, numbered_columns(frame)
    for name, kind in keys.items():
        key = frame[names.index(name)].try_cast(kind)
        # A NaN is a null key, and −0 is 0.
        hashed.append(
            f.when(~f.isnan(key), key + 0.0) if kind.typeName() in ("float", "double") else key
        )
    number = f.monotonically_increasing_id()
    if dense:
        counts = dict(frame.groupBy(f.spark_partition_id()).count().collect())
        starts = np.cumsum([0, *(counts.get(k, 0) for k in range(max(counts, default=0)))])
        shifts = f.lit((starts - (np.arange(len(starts)) << _PARTITION_BITS)).tolist())
        number = number + f.get(shifts, f.spark_partition_id())
    home = f.pmod(f.xxhash64(*hashed), f.lit(homes)) if hashed else f.lit(0).cast("long")
    return frame.withColumns({ROW_ID: number, HOME_ID: home})


def in_their_order(table: Any, names: list[str]) -> tuple[Any, np.ndarray]:
    """The caller's columns, and the rows' numbers."""
    rows = table[ROW_ID].to_numpy()
    order, table = np.argsort(rows, kind="stable"), table.drop_columns([ROW_ID, HOME_ID])
    return table.take(order).rename_columns(names), rows[order]


def as_part(home: int, value: Any) -> Any:
    pa = require("pyarrow", "spark")
    return pa.table(
        {
            HOME_ID: pa.array([home], pa.int64()),
            PICKLED: pa.array([pickle.dumps(value)], pa.binary()),
        }
    )


def from_parts(batches: Any) -> Iterator[tuple[int, Any]]:
    for batch in batches:
        yield from zip(
            batch[HOME_ID].to_pylist(), map(pickle.loads, batch[PICKLED].to_pylist()), strict=True
        )


def map_batches(frame: Any, task: Callable[[Any], Iterator], schema: Any) -> Any:
    """The task takes a partition's rows as tables, and yields tables."""
    names, table = frame.columns, require("pyarrow", "spark").Table

    def run(batches: Any) -> Iterator:
        for found in task(table.from_batches([batch]).rename_columns(names) for batch in batches):
            yield from found.to_batches()

    return numbered_columns(frame).mapInArrow(run, schema)


def schemas(example: Any, source: Any, kept: Sequence[str]) -> tuple[Any, Any]:
    """Spark's and Arrow's, for tables like this one. The `kept` columns have the source's types."""
    pa, types = require("pyarrow", "spark"), require("pyspark.sql.pandas.types", "spark")

    def kind(field: Any) -> Any:
        if field.name in kept:
            return source.schema[field.name].dataType
        plain = pa.types.is_floating(field.type) or pa.types.is_boolean(field.type)
        return types.from_arrow_type(
            field.type if plain else pa.int64() if pa.types.is_integer(field.type) else pa.string()
        )

    schema = type(source.schema)()
    for field in example.schema:
        schema.add(field.name, kind(field))
    return schema, source.sparkSession.createDataFrame([], schema).toArrow().schema
