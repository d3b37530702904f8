"""Tables that are read on demand in this process: Polars', DuckDB's and Arrow's."""

import functools
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ..._extras import require

_BATCH_ROWS = 1 << 18


class LazyTable(NamedTuple):
    """The functions take the names of columns, and give frames in memory."""

    empty: Callable[[], Any]
    whole: Callable[[list[str]], Any]
    batches: Callable[[list[str]], Iterable]
    names: list[str]
    repeats: bool = True  # it can be read again

    def among(self, wanted: Collection) -> list[str]:
        """At least one, to keep the number of rows."""
        return [name for name in self.names if name in wanted] or self.names[:1]


def _of_polars(frame: Any) -> LazyTable:
    polars, schema = sys.modules["polars"], frame.collect_schema()

    def select(names: list[str]) -> Any:
        """By place, since a name such as * would be a pattern."""
        return frame.select(polars.nth(list(map(schema.names().index, names))))

    return LazyTable(
        lambda: polars.DataFrame(schema=schema),
        lambda names: select(names).collect(),
        lambda names: select(names).collect_batches(chunk_size=_BATCH_ROWS),
        schema.names(),
    )


def _of_duckdb(relation: Any) -> LazyTable:
    pa = require("pyarrow", "frames")

    def read(query: Any) -> Any:
        """Its dictionaries are enums, whose order counts."""
        reader = pa.RecordBatchReader.from_stream(query)
        fields = [
            field.with_type(pa.dictionary(kind.index_type, kind.value_type, True))
            if pa.types.is_dictionary(kind := field.type)
            else field
            for field in reader.schema
        ]
        return reader.cast(pa.schema(fields))

    def batches(names: list[str]) -> Any:
        return read(
            relation.project(", ".join('"{}"'.format(name.replace('"', '""')) for name in names))
        )

    return LazyTable(
        lambda: read(relation.limit(0)).read_all(),
        lambda names: batches(names).read_all(),
        batches,
        relation.columns,
    )


def _of_dataset(dataset: Any) -> LazyTable:
    def batches(names: list[str]) -> Any:
        """With threads, Arrow reads on however slowly its batches are taken."""
        parquet = getattr(getattr(dataset, "format", None), "default_extname", "") == "parquet"
        unbuffered = sys.modules["pyarrow.dataset"].ParquetFragmentScanOptions(pre_buffer=False)
        return dataset.to_batches(
            names,
            batch_size=_BATCH_ROWS,
            batch_readahead=1,
            fragment_readahead=1,
            fragment_scan_options=unbuffered if parquet else None,
            use_threads=False,
        )

    return LazyTable(dataset.schema.empty_table, dataset.to_table, batches, dataset.schema.names)


def _of_reader(reader: Any) -> LazyTable:
    def batches(names: list[str]) -> Iterable:
        return (batch.select(names) for batch in reader)

    def whole(names: list[str]) -> Any:
        return sys.modules["pyarrow"].Table.from_batches(
            batches(names), reader.schema.empty_table().select(names).schema
        )

    return LazyTable(reader.schema.empty_table, whole, batches, reader.schema.names, False)


_KINDS: dict[tuple[str, str], Callable[[Any], LazyTable]] = {
    ("polars", "LazyFrame"): _of_polars,
    ("duckdb", "DuckDBPyRelation"): _of_duckdb,
    ("pyarrow", "Dataset"): _of_dataset,
    ("pyarrow", "Scanner"): lambda scanner: _of_reader(scanner.to_reader()),
    ("pyarrow", "RecordBatchReader"): _of_reader,
}


@functools.cache
def _opener(kind: type) -> Callable[[Any], LazyTable] | None:
    keys = ((base.__module__.partition(".")[0].lstrip("_"), base.__name__) for base in kind.__mro__)
    return next((_KINDS[key] for key in keys if key in _KINDS), None)


def is_lazy_table(value: Any) -> bool:
    return _opener(value.__class__) is not None


def as_lazy_table(value: Any) -> LazyTable | None:
    opener = _opener(value.__class__)
    return None if opener is None else opener(value)


def collected(value: Any, wanted: Callable[[LazyTable], Collection] | None = None) -> Any:
    """A lazy table in memory, with the wanted columns or all. Anything else stays as it is."""
    if (table := as_lazy_table(value)) is None:
        return value
    return table.whole(table.names if wanted is None else table.among(wanted(table)))
