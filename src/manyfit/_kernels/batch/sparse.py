"""Some columns of a matrix that is stored by compressed rows, in each of which the columns ascend.

Values are copied as bits, so they may have any dtype.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lookahead import prefetch
from ..._jit.raw import read_integer, write_integer
from ..._jit.views import Ints

_AHEAD = 12  # rows, whose entries are fetched meanwhile: each row's lie far from the last one's
_HALF_LINE = 32  # bytes


class Packed(NamedTuple):
    """A contiguous array of any dtype."""

    address: int
    size: int  # of an element, in bytes


class CompressedRows(NamedTuple):
    edges: Ints  # of each row's entries
    columns: Packed
    values: Packed


class ChosenColumns(NamedTuple):
    """Column `first + k` goes to column `places[k]` of the result, unless that is negative."""

    first: int
    places: Ints
    width: int
    out: int  # the result's address


@inlined
def _read(array: Packed, k: int) -> int:
    return read_integer(array.address + k * array.size, array.size)


@inlined
def _expect(array: Packed, k: int) -> None:
    prefetch(array.address + (k - 1) * array.size)
    prefetch(array.address + k * array.size + _HALF_LINE)


@inlined
def _seek(columns: Packed, low: int, high: int, guess: int, first: int) -> int:
    """The first of a row's entries whose column is at least `first`."""
    is_not_late = guess == low or _read(columns, guess - 1) < first
    if is_not_late and (guess == high or _read(columns, guess) >= first):
        return guess
    while low < high:
        middle = (low + high) >> 1
        if _read(columns, middle) < first:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _copy(
    edges: Ints, columns: Packed, values: Packed, cursors: Ints, wanted: ChosenColumns
) -> None:
    for row in range(cursors.size):
        coming = cursors[min(row + _AHEAD, cursors.size - 1)]
        _expect(columns, coming)
        _expect(values, coming)
        stop = edges[row + 1]
        k = _seek(columns, edges[row], stop, cursors[row], wanted.first)
        while k < stop:
            column = _read(columns, k) - wanted.first
            if not 0 <= column < wanted.places.size:
                break
            place = wanted.places[column]
            if place >= 0:
                cell = wanted.out + (row * wanted.width + place) * values.size
                write_integer(cell, values.size, _read(values, k))
            k += 1
        cursors[row] = k


@entry
def copy_columns(matrix: CompressedRows, cursors: Ints, wanted: ChosenColumns) -> None:
    """Into zeros. Each row's cursor is a guess at where they begin, and is left where they end."""
    edges, columns, values = matrix
    if columns.size == values.size == 4:  # the usual sizes, for which the loop has no other cases
        _copy(edges, Packed(columns.address, 4), Packed(values.address, 4), cursors, wanted)
    else:
        _copy(edges, columns, values, cursors, wanted)
