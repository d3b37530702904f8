"""pandas, Polars and PyArrow columns, through narwhals, as NumPy arrays."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._extras import require
from .arrays import as_array, narrow_objects, to_block
from .lazy_tables import collected, is_lazy_table, require_order

LIBRARIES = ("pandas", "polars", "pyarrow")
_KNOWN = (*LIBRARIES, "narwhals", "xarray", "dask", "pyspark")
_WIDE = 16  # columns, beyond which a frame is worth reading as one matrix


@functools.cache
def _library_of_class(kind: type) -> str | None:
    roots = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((root for root in roots if root in _KNOWN), None)


def library_of(value: Any) -> str | None:
    """The library that a value comes from, found without importing any."""
    return _library_of_class(value.__class__)


def is_tabular(value: Any) -> bool:
    return library_of(value) in (*LIBRARIES, "narwhals")


def narwhals() -> Any:
    return sys.modules.get("narwhals") or require("narwhals", "frames")


def _outgrows_indices(column: Any) -> bool:
    """Whether its chunks' dictionaries together may have more values than an index can count."""
    chunks = getattr(column, "chunks", [])
    bits = column.type.index_type.bit_width
    if bits >= 32 or all(chunk.dictionary.equals(chunks[0].dictionary) for chunk in chunks[1:]):
        return False
    return sum(len(chunk.dictionary) for chunk in chunks) >= 1 << (bits - 1)


def _plain_arrow(column: Any) -> Any:
    """PyArrow can neither take from its views and runs, nor fill or sort them."""
    pa = sys.modules["pyarrow"]
    kind = column.type
    if pa.types.is_run_end_encoded(kind):
        return _plain_arrow(require("pyarrow.compute", "frames").run_end_decode(column))
    if pa.types.is_dictionary(kind) and kind.value_type == pa.string_view():
        spelt = pa.dictionary(kind.index_type, pa.large_string(), kind.ordered)
        return _plain_arrow(column.cast(spelt))
    if pa.types.is_dictionary(kind) and _outgrows_indices(column):
        return column.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    plain = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
    return column.cast(plain[kind.id]) if kind.id in plain else column


def _arrow_for_narwhals(value: Any) -> Any:
    pa = sys.modules["pyarrow"]
    if isinstance(value, pa.RecordBatch):
        return pa.table(value)
    if isinstance(value, pa.Array):
        value = pa.chunked_array([value])
    return _plain_arrow(value) if isinstance(value, pa.ChunkedArray) else value


def _pandas_for_narwhals(value: Any, name: str) -> Any:
    pd = sys.modules["pandas"]
    if isinstance(value, pd.MultiIndex):
        return value.to_frame(index=False)
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(value)
    if isinstance(value, pd.DataFrame) and value.columns.has_duplicates:
        twice = value.columns[value.columns.duplicated()][0]
        raise ValueError(f"{name} has two columns named {twice!r}; rename or drop one.")
    return value


def wrap(value: Any, name: str) -> Any:
    """A narwhals Series or DataFrame."""
    if is_lazy_table(value):
        require_order(value, name)
        value = collected(value)
    nw = narwhals()
    library = library_of(value)
    if library == "pyarrow":
        value = _arrow_for_narwhals(value)
    elif library == "pandas":
        value = _pandas_for_narwhals(value, name)
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; call collect() on it first.")
    if not isinstance(wrapped, nw.DataFrame | nw.Series):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a frame, a column or an array.")
    return wrapped


def is_frame(wrapped: Any) -> bool:
    return hasattr(wrapped, "get_column")


def get_column(frame: Any, column: Any, argument: str) -> Any:
    """By name. An index level of a pandas frame counts as a column."""
    found = None
    # Listing a wide frame's names for each of its columns would take quadratic time.
    with contextlib.suppress(Exception):  # each library has its own for a name that it lacks
        found = frame.get_column(column)
    if found is not None:
        return plain_column(found)
    index = narwhals().maybe_get_index(frame)
    if index is not None and column in index.names:
        return wrap(index.get_level_values(column), argument)
    import difflib

    names = [str(name) for name in frame.columns]
    close = difflib.get_close_matches(str(column), names, 1)
    advice = (
        f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(map(repr, names[:12]))}."
    )
    raise ValueError(
        f"{argument} names the column {column!r:.200}, which the frame lacks. {advice}"
    )


def declared_levels(series: Any) -> list | None:
    """The categories that a column's dtype lists, in their order."""
    native = series.to_native()
    library = library_of(native)
    if library == "pandas" and native.dtype == "category":
        return list(native.cat.categories)
    if library == "pyarrow" and getattr(native.type, "ordered", False):
        return native.combine_chunks().dictionary.to_pylist()
    return list(series.dtype.categories) if series.dtype == narwhals().Enum else None


def as_arrow(native: Any) -> Any:
    """A pandas column that Arrow holds, as Arrow's own. Any other stays as it is."""
    held = getattr(getattr(native, "dtype", None), "storage", None) == "pyarrow"
    return native.array.__arrow_array__() if held else native


def has_numpy_numbers(column: Any) -> bool:
    """Asking narwhals for a column's dtype costs more than a small fit."""
    dtype = getattr(column.to_native(), "dtype", None)
    if library_of(dtype) == "polars":
        return dtype.is_float()  # type: ignore[union-attr]
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def plain_numbers(frame: Any, name: str) -> np.ndarray | None:
    """A pandas or Polars column of floats, without a copy; or None for any other."""
    native = frame.to_native()
    library = library_of(native)
    if library == "polars":
        found = native.get_column(name, default=None)
        return found.to_numpy() if found is not None and found.dtype.is_float() else None
    column: Any = native.get(name) if library == "pandas" else None
    dtype = getattr(column, "dtype", None)
    return column.values if isinstance(dtype, np.dtype) and dtype.kind == "f" else None


def plain_column(column: Any) -> Any:
    """A frame's column, without the layouts that `wrap` replaces in a column of its own."""
    if has_numpy_numbers(column):
        return column
    native = column.to_native()
    arrow = as_arrow(native)
    if library_of(arrow) != "pyarrow" or (plain := _plain_arrow(arrow)) is arrow:
        return column
    if library_of(native) == "pandas":
        plain = type(native)(sys.modules["pandas"].arrays.ArrowExtensionArray(plain), native.index)
    return wrap(plain, "").alias(column.name)


def is_long_number(dtype: Any) -> bool:
    """Whether NumPy has no dtype that holds it."""
    nw = narwhals()
    return dtype in (nw.Decimal, nw.Int128, nw.UInt128)


def category_codes(native: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Those of a pandas categorical, and its nulls if it has any."""
    codes = native.array.codes
    return codes, codes < 0 if codes.min(initial=0) < 0 else None


def _category_array(native: Any, exact: bool) -> tuple[np.ndarray, np.ndarray | None]:
    levels = series_array(wrap(native.cat.categories, ""), exact)[0]
    codes, null = category_codes(native)
    return levels[codes] if len(levels) else np.zeros(len(codes)), null


def series_array(series: Any, exact: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """A column's values and nulls. Plain numbers and dates in one chunk are not copied."""
    nw = narwhals()
    native = series.to_native()
    dtype = series.dtype
    if isinstance(getattr(native, "dtype", None), np.dtype):
        return as_array(native.to_numpy(), "", exact)
    if dtype.is_float():
        return as_array(series.to_numpy(), "")
    if dtype == nw.Categorical and library_of(arrow := as_arrow(native)) == "pyarrow":
        arrow = _plain_arrow(arrow)  # NumPy would lose a dictionary's nulls
        return series_array(wrap(arrow.cast(arrow.type.value_type), ""), exact)
    if library_of(native) == "pandas" and native.dtype == "category":
        return _category_array(native, exact)
    if is_long_number(dtype):
        if exact:
            return narrow_objects(np.array(series.to_list(), object), exact)
        return series.cast(nw.Float64).to_numpy(), None
    if dtype == nw.Datetime and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    whole = dtype.is_integer() or dtype == nw.Boolean
    if whole and series.null_count():  # NaN would turn them into floats, and round the long ones
        filled = series.fill_null(0 if dtype.is_integer() else False)
        return filled.to_numpy(), np.asarray(series.is_null().to_numpy(), bool)
    return as_array(series.to_numpy(), "", exact)


def series_block(series: Any, name: str, time_unit: str) -> Block:
    if has_numpy_numbers(series):
        native = series.to_native()
        values = native.values if library_of(native) == "pandas" else native.to_numpy()
        return to_block(values, None, name, time_unit)
    if isinstance(series.dtype, narwhals().Categorical | narwhals().Enum):
        raise TypeError(
            f"{name} is categorical, where numbers or dates are needed. Convert it, or use a "
            "formula, which codes categories."
        )
    if str(getattr(native := series.to_native(), "dtype", "")).startswith("period"):
        series = wrap(native.array.to_timestamp(), name)  # without an object for each row
    return to_block(*series_array(series), name, time_unit)


def stack_columns(blocks: list[Block]) -> Block:
    """1-D blocks as the columns of one, which is a copy."""
    if len({(block.values.dtype, block.ticks) for block in blocks}) == 1:
        masks = [np.zeros(len(b.values), bool) if b.mask is None else b.mask for b in blocks]
        mask = np.stack(masks).T if any(block.mask is not None for block in blocks) else None
        return Block(np.stack([block.values for block in blocks]).T, mask, blocks[0].ticks)
    return Block(np.stack([block.floats() for block in blocks]).T)


def plain_matrix(frame: Any) -> Block | None:
    """A wide pandas frame of one numeric dtype is one buffer, and slow to read by columns."""
    native = frame.to_native()
    if library_of(native) != "pandas" or native.shape[1] <= _WIDE:
        return None
    dtype, *others = set(native.dtypes)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "fiu" and dtype.itemsize <= 8
    return Block(native.to_numpy()) if is_plain and not others else None


def frame_blocks(frame: Any, columns: Iterable, argument: str, time_unit: str) -> list[Block]:
    """One 1-D block for each of these columns."""
    columns = list(columns)
    named = (get_column(frame, column, argument) for column in columns)
    found = frame.iter_columns() if columns == frame.columns else named
    return [
        series_block(series, f"{argument}'s column {column!r}", time_unit)
        for series, column in zip(found, columns, strict=True)
    ]


def check_indexes(named: Iterable[tuple[str, Any]]) -> None:
    """Rows are matched by position, which is wrong if pandas' labels disagree."""
    first = None
    for name, value in named:
        if library_of(value) != "pandas" or not hasattr(value, "iloc"):
            continue
        first = first or (name, value.index)
        if len(value) == len(first[1]) and not value.index.equals(first[1]):
            raise ValueError(
                f"The index of {name} differs from the index of {first[0]}, so their rows may not "
                "match. Align them with .reindex(), or pass one as .to_numpy() to match them by "
                "position."
            )


def has_own_index(value: Any) -> bool:
    """Whether it is a pandas object whose index holds labels, rather than numbering its rows.

    pandas keeps any evenly spaced integers as a range, such as the keys 20 and 10.
    """
    if library_of(value) != "pandas" or not hasattr(value, "iloc"):
        return False
    index = value.index
    is_range = type(index).__name__ == "RangeIndex"
    return not (is_range and index.name is None and (index.start, index.step) == (0, 1))
