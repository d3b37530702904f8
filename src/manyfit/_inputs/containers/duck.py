"""DuckDB's relations, as Arrow batches that mean what DuckDB means."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._extras import require

# The operators of a plan that do not keep the order of their input. Even a sort leaves tied rows
# in any order.
_REORDERS = re.compile(
    r'(?:"name": "|│ +)'
    r"\w*(?:_JOIN|CROSS_PRODUCT|GROUP_BY|ORDER_BY|TOP_N|(?<!STREAMING_)WINDOW|_SAMPLE|REC_CTE)\b"
)
_WITHOUT_FORMATS = re.compile(r"explain\((?!.*format)")  # its signature
_BOX_TITLES = re.compile("┌.*\n(.*)")
_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_DAYS_IN_MONTH = 30  # as DuckDB compares intervals, and gives them to pandas
_MICROSECONDS_IN_DAY = 86_400_000_000


def reordering(relation: Any) -> str | None:
    """The last operator of the plan that changes the order of the rows."""
    # An older version has only the drawing. Asked for more, it runs the query to word its error.
    if _WITHOUT_FORMATS.match(relation.explain.__doc__ or ""):
        plan = "".join(_BOX_TITLES.findall(relation.explain()))  # columns' names stand below them
    else:
        plan = relation.explain(format="json")  # the drawing leaves out parts of a wide plan
    found = _REORDERS.search(plan)
    return found and found[0]


def ends_sorted(relation: Any) -> bool:
    return (reordering(relation) or "").endswith(("ORDER_BY", "TOP_N"))


def column_names(relation: Any) -> list[str]:
    """A name that a join repeats gets a number, as in `relation.df()`."""
    given = set(relation.columns)
    names = []
    for name in relation.columns:
        own = name
        number = 0
        while own in names or (number and own in given):
            number += 1
            own = f"{name}_{number}"
        names.append(own)
    return names


def _durations(intervals: Any) -> Any:
    pa = require("pyarrow", "frames")
    if not len(intervals):
        return pa.array([], pa.duration("us"))
    fields = np.frombuffer(intervals.buffers()[1], _INTERVAL, intervals.offset + len(intervals))
    fields = fields[intervals.offset :]
    days = fields["months"].astype(np.int64) * _DAYS_IN_MONTH + fields["days"]
    microseconds = days * _MICROSECONDS_IN_DAY + fields["nanoseconds"] // 1000
    null = intervals.is_null().to_numpy(zero_copy_only=False)
    return pa.array(microseconds, pa.duration("us"), mask=null)


def _plain(column: Any, name: str, declared: str) -> Any:
    pa = require("pyarrow", "frames")
    kind = column.type
    if pa.types.is_dictionary(kind):  # an enum, whose order counts
        return column.cast(pa.dictionary(kind.index_type, kind.value_type, True))
    if pa.types.is_interval(kind):
        return _durations(column)
    if declared == "UHUGEINT" and pa.types.is_decimal(kind):
        least = require("pyarrow.compute", "frames").min(column).as_py()
        if least is not None and least < 0:
            raise ValueError(
                f"The column {name!r} has a UHUGEINT of 2**127 or more, which DuckDB hands over as "
                "a negative number. Cast it to VARCHAR for a key, or to DOUBLE."
            )
    return column


def _as_table(batch: Any, names: list[str], declared: list) -> Any:
    columns = map(_plain, batch.columns, names, map(str, declared))
    return require("pyarrow", "frames").table(list(columns), names)


def _selected(relation: Any, names: list[str]) -> Any:
    """By place, since DuckDB takes `t` and `T` for one name."""
    places = map(column_names(relation).index, names)
    return relation.project(", ".join(f"#{place + 1} as c{place}" for place in places))


def no_rows(relation: Any, names: list[str]) -> Any:
    pa = require("pyarrow", "frames")
    query = _selected(relation, names).limit(0)
    schema = pa.RecordBatchReader.from_stream(query).read_all().schema
    batch = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema.names)
    return _as_table(batch, names, query.types)


def read_batches(relation: Any, names: list[str]) -> Iterator:
    query = _selected(relation, names)
    declared = query.types
    for batch in require("pyarrow", "frames").RecordBatchReader.from_stream(query):
        yield _as_table(batch, names, declared)
