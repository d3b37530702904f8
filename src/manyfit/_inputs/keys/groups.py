"""Key columns of any type, as sorted group numbers. A null key is a group, and comes last.

A key column is a NumPy array, perhaps masked, or a narwhals Series.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._engine.numbering import (
    Coded,
    ReadWords,
    number_integers,
    number_rows,
    number_words,
    order_of,
)
from ..._engine.runner import Runner
from ..containers.arrays import as_array, masked
from ..containers.dates import calendar_dates
from ..containers.frames import (
    as_arrow,
    category_codes,
    is_frame,
    is_long_number,
    is_tabular,
    library_of,
    narwhals,
    plain_column,
    series_array,
    wrap,
)
from .strings import ArrowWords, numpy_words, order_short_strings

_SAMPLE = 4096  # rows looked at to tell whether keys come in runs
# They do if they change at few of those rows; or at more, so long as no key comes back.
_FEW_RUNS = 0.1
_MOST_RUNS = 0.9
_SEARCH_CYCLES = 24  # for each row, such that a task's words stay in cache


class _Words(NamedTuple):
    """Rows of int64 that are equal just when the keys are."""

    read: ReadWords
    null: np.ndarray | None = None
    sort: Callable[[np.ndarray], np.ndarray] | None = None  # orders rows, if the words do not
    width: int = 1
    integers: np.ndarray | None = None  # the words of all rows, if the caller holds them so
    is_utf8: bool = False  # and it sorts as text

    def order(self, rows: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Of these rows, whose keys are distinct and have these words."""
        if self.sort is None:
            return order_of(words[:, 0])
        order = order_short_strings(words) if self.is_utf8 else None
        return self.sort(rows) if order is None else order


def as_key_column(value: Any, name: str) -> Any:
    if is_tabular(value):
        column = wrap(value, name)
        if not is_frame(column):
            if column.dtype.is_nested():
                raise TypeError(
                    f"{name} holds lists or structs; pass their parts as separate columns."
                )
            return plain_column(column)
    elif isinstance(value, list | tuple) and len(set(map(type, value))) > 1:
        value = np.fromiter(value, object, len(value))  # NumPy would spell a NaN among text "nan"
    if not is_tabular(value):
        array, mask = as_array(value, name, exact=True)
        if array.ndim == 1:
            return masked(array, mask)
    raise ValueError(f"{name} has shape {np.shape(value)}; it needs one value for each row.")


def key_array(column: Any, exact: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and where they are null if anywhere. Numbers that NumPy lacks are objects."""
    is_array = isinstance(column, np.ndarray)
    values, null = as_array(column, "", exact) if is_array else series_array(column, exact)
    if values.ndim > 1 and not is_array:  # an extension type, such as pandas' intervals in Polars
        raise TypeError("A key holds lists or structs; pass their parts as separate columns.")
    if values.dtype.kind == "T":
        values, null = as_array(values.astype(object), "")
    if values.dtype.kind in "fmM":
        undefined = np.isnan(values)
        null = undefined if null is None else null | undefined
    return values, null if null is not None and null.any() else None


def quantity_array(column: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """As `key_array`, but every kind of number or date is in one of NumPy's dtypes."""
    values, null = key_array(column, exact=False)
    return calendar_dates(values, null)[0] if values.dtype == object else values, null


def take(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    native = plain_column(column).to_native()
    if library_of(native) == "pandas":  # the index would be gathered too
        return wrap(type(native)(native.array.take(rows), name=native.name, dtype=native.dtype), "")
    return wrap(native.gather(rows) if library_of(native) == "polars" else native.take(rows), "")


def _argsort_objects(values: np.ndarray) -> np.ndarray:
    cells = values.tolist()
    try:
        return np.array(sorted(range(len(cells)), key=cells.__getitem__), np.int64)
    except TypeError:
        kinds = " and ".join(sorted({type(cell).__name__ for cell in cells}))
        raise TypeError(
            f"Keys mix {kinds}, which cannot be sorted; convert them to one type."
        ) from None


def _as_integers(values: np.ndarray) -> np.ndarray:
    """Numbers or dates, as int64 that sort as they do."""
    if values.dtype.kind == "f":
        bits = (values.astype(np.float64) + 0.0).view(np.int64)  # −0 becomes 0
        return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)  # a negative one's other bits flip
    if values.dtype.kind == "u" and values.itemsize == 8:
        return values.astype(np.int64) ^ np.iinfo(np.int64).min
    return np.ascontiguousarray(values.astype(np.int64, copy=False))


def _number_words(values: np.ndarray, null: np.ndarray | None, sort: Any = None) -> _Words:
    integers = values if values.dtype == np.int64 else None
    return _Words(lambda i, j: _as_integers(values[i:j])[:, None], null, sort, 1, integers)


def _array_words(values: np.ndarray, null: np.ndarray | None) -> _Words:
    kind = values.dtype.kind
    if kind in "US":
        return _Words(
            lambda i, j: numpy_words(values[i:j]), null, lambda rows: np.argsort(values[rows]), 2
        )
    if kind in "iubmM" or (kind == "f" and values.itemsize <= 8):
        return _number_words(values, null)
    numbers: dict = {}
    cells = values.tolist() if null is None else np.where(null, None, values).tolist()  # type: ignore
    words = np.array([numbers.setdefault(cell, len(numbers)) for cell in cells], np.int64)
    return _number_words(words, null, lambda rows: _argsort_objects(values[rows]))


def _argsort_column(column: Any) -> np.ndarray:
    nw = narwhals()
    column = column if is_long_number(column.dtype) else column.cast(nw.String)
    native = column.to_native()
    if len(column) < 2 or (column[1:] > column[:-1]).all():
        return np.arange(len(column))
    if library_of(native) == "polars":
        return native.arg_sort().to_numpy().astype(np.int64)
    return sys.modules["pyarrow.compute"].sort_indices(native).to_numpy().astype(np.int64)


def _series_words(column: Any) -> _Words:
    nw = narwhals()
    native = column.to_native()
    if library_of(native) == "pandas" and native.dtype == "category":
        return _array_words(*category_codes(native))
    spelt = column.dtype == nw.String or is_long_number(column.dtype)
    native = as_arrow(native)
    if library_of(native) == "pandas" or not (spelt or column.dtype in (nw.Categorical, nw.Enum)):
        return _array_words(*key_array(column))
    column = wrap(native, "")
    native = column.to_native()
    null = column.is_null().to_numpy() if column.null_count() else None

    def sort(rows: np.ndarray) -> np.ndarray:
        return _argsort_column(take(column, rows))

    if spelt:  # a column's decimals share a scale, so equal ones have equal text
        text = column if column.dtype == nw.String else column.cast(nw.String)
        filled = text if null is None else text.fill_null("")
        return _Words(
            ArrowWords(filled.to_native()), null, sort, 2, None, column.dtype == nw.String
        )
    if library_of(native) == "polars":
        codes = native.to_physical()
        declared = column.dtype == nw.Enum
    else:
        chunk = native.combine_chunks()
        if not chunk.type.ordered:  # its dictionary may repeat a value, or hold a null
            return _series_words(wrap(chunk.dictionary_decode(), ""))
        codes = chunk.indices
        declared = True
    return _number_words(codes.fill_null(0).to_numpy(), null, None if declared else sort)


def _words(column: Any, sort: bool) -> _Words:
    is_array = isinstance(column, np.ndarray)
    words = _array_words(*key_array(column)) if is_array else _series_words(column)
    if sort or words.sort is None:
        return words
    return words._replace(sort=lambda rows: np.arange(len(rows)), is_utf8=False)


def _side_by_side(columns: list[_Words]) -> ReadWords:
    """Each column's words, and after all of those a word for each that has nulls."""
    nulls = [column.null for column in columns if column.null is not None]
    if len(columns) == 1 and not nulls:
        return columns[0].read

    def read(first: int, stop: int) -> np.ndarray:
        parts = [word for column in columns for word in column.read(first, stop).T]
        return np.stack([*parts, *(null[first:stop] for null in nulls)], axis=1)

    return read


def _number(runner: Runner, column: _Words, rows: np.ndarray, words: np.ndarray) -> Coded:
    """Number one column's keys at these rows, which have these words."""
    if column.null is not None and (null := column.null[rows]).any():
        present = np.flatnonzero(~null)
        coded = _number(runner, column._replace(null=None), rows[present], words[present])
        codes = np.full(len(null), len(coded.rows))
        codes[present] = coded.codes
        return Coded(codes, np.append(present[coded.rows], null.argmax()))
    if column.sort is None:
        return number_integers(runner, words[:, 0])
    distinct = number_rows(runner, words)
    return distinct.in_order(runner, column.order(rows[distinct.rows], distinct.words))


def _number_jointly(
    runner: Runner, columns: list[_Words], rows: np.ndarray, words: np.ndarray
) -> Coded:
    """As `_number`, by the first column and then by the next."""
    coded = _number(runner, columns[0], rows, words[:, : columns[0].width])
    first = columns[0].width
    for column in columns[1:]:
        more = _number(runner, column, rows, words[:, first : first + column.width])
        coded = number_integers(runner, coded.codes * len(more.rows) + more.codes)
        first += column.width
    return coded


def _run_heads(runner: Runner, read: ReadWords, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, among the first `count`, at which a run of equal keys starts; and their words."""

    def search(first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        words = read(first, stop + 1)
        differs = words[1:, 0] != words[:-1, 0]
        for word in words.T[1:]:
            differs |= word[1:] != word[:-1]
        heads = np.flatnonzero(differs) + 1
        return heads + first, words.take(heads, axis=0)

    start = min(count, 1)
    found = runner.split(search, count - start, _SEARCH_CYCLES)
    rows, words = zip((np.arange(start), read(0, start)), *found, strict=True)
    return np.concatenate(rows), np.concatenate(words)


@dataclasses.dataclass
class Groups:
    rows: np.ndarray  # a row of each group
    starts: np.ndarray | None = None  # with `stops`, if each group's rows lie together
    stops: np.ndarray | None = None
    coded: Coded | None = None  # always, if they do not

    def __len__(self) -> int:
        return len(self.rows)

    def codes(self) -> np.ndarray:
        """Each row's group. It may be the caller's own key array."""
        if self.coded is None:
            assert self.starts is not None and self.stops is not None
            order = np.argsort(self.starts, kind="stable")
            self.coded = Coded(np.repeat(order, (self.stops - self.starts)[order]), self.rows)
        return self.coded.codes

    def if_scattered(self) -> Coded | None:
        """None if each group's rows lie together."""
        return self.coded if self.starts is None else None


def _groups_of_runs(runner: Runner, columns: list[_Words], count: int) -> Groups:
    """Only the head of each run needs numbering."""
    heads, words = _run_heads(runner, _side_by_side(columns), count)
    coded = _number_jointly(runner, columns, heads, words)
    rows = heads[coded.rows]
    ends = np.append(heads[1:], count)
    if len(rows) == len(heads):  # each group is one run
        return Groups(rows, rows, ends[coded.rows])
    return Groups(rows, coded=Coded(np.repeat(coded.codes, ends - heads), rows))


def _number_scattered(runner: Runner, columns: list[_Words], count: int) -> Coded:
    """All columns are hashed together, and only the distinct keys are sorted."""
    column = columns[0]
    is_alone = len(columns) == 1 and column.null is None
    if is_alone and column.integers is not None and column.sort is None:
        return number_integers(runner, column.integers)
    distinct = number_words(runner, _side_by_side(columns), count)
    if is_alone:
        return distinct.in_order(runner, column.order(distinct.rows, distinct.words))
    coded = _number_jointly(runner, columns, distinct.rows, distinct.words)
    return Coded(distinct.numbers, distinct.rows[coded.rows], coded.codes, 0, runner)


def _are_few_or_distinct(words: np.ndarray, sample: int) -> bool:
    """Of the heads of a sample's runs: whether it is worth looking for the runs in all rows."""
    if len(words) <= _FEW_RUNS * sample:
        return True
    if len(words) > _MOST_RUNS * sample:
        return False
    return len(number_rows(Runner(1), words).rows) == len(words)


def find_groups(runner: Runner, keys: Sequence[Any], sort: bool = True) -> Groups:
    """Without `sort` the groups come in any order, which for text is much quicker."""
    columns = [_words(key, sort) for key in keys]
    count = len(keys[0])
    sample = min(count, _SAMPLE)
    _, words = _run_heads(runner, _side_by_side(columns), sample)
    if _are_few_or_distinct(words, sample):
        return _groups_of_runs(runner, columns, count)
    coded = _number_scattered(runner, columns, count)
    return Groups(coded.rows, coded=coded)


class FoundKeys(list):
    """The distinct keys of a whole lazy table, for its parts. No caller has chosen their order."""


def has_null_group(column: Any, groups: Groups) -> bool:
    """If so, it is the last of this column's groups."""
    return key_array(take(column, groups.rows))[1] is not None


def plain_keys(column: Any) -> np.ndarray:
    """As one NumPy array: of objects, with None, if the dtype has no null of its own."""
    values, null = key_array(column)
    if null is None:
        return values
    if values.dtype.kind in "fmM":
        gap = np.array("nan" if values.dtype.kind == "f" else "NaT", values.dtype)
        return np.where(null, gap, values)
    return np.where(null, None, values.astype(object))  # type: ignore
