"""Totals of rows that come a chunk at a time.

A table of them is (*batch, groups, *responses, size).
"""

import math

import numpy as np

from .._kernels.summary import Rows
from .._kernels.totals import TALLIES, add_to_totals, fit_totals, merge_totals, totals_size
from .data import Block, Data
from .describe import describe
from .grouping import positions_within
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each
from .tables import Tables, allocate

_LEAF_ROWS = 128
_PIECE_ROWS = 1 << 16  # a taller group is cut into pieces, for threads


def empty_table(axes: tuple[int, ...], regressors: int) -> np.ndarray:
    size = totals_size(regressors + 2)
    check_memory(8 * math.prod(axes) * size, f"The totals of {math.prod(axes):,} fits")
    return np.zeros((*axes, size))


def _rows(table: np.ndarray, axis: int, groups: np.ndarray) -> Rows:
    """The rows of these groups' fits. Group −1 has none."""
    repeats = math.prod(table.shape[axis + 1 : -1])
    lines = np.arange(math.prod(table.shape[:axis]))[:, None, None] * table.shape[axis]
    rows = (lines + groups[:, None]) * repeats + np.arange(repeats)
    return Rows(table.reshape(-1, table.shape[-1]), np.where(groups[:, None] < 0, -1, rows).ravel())


def _merge(runner: Runner, regressors: int, left: Rows, right: Rows, merged: Rows) -> None:
    columns = regressors + 2
    runner.split(
        lambda i, j: call(merge_totals, columns, left, right, i, j, merged),
        len(merged.rows),
        30 * columns**2,
    )


def add_rows(
    runner: Runner, data: Data, axis: int, earlier: np.ndarray | None, places: np.ndarray
) -> np.ndarray:
    """A new table for the data's ranges, which have these `places` among the `earlier` groups."""
    assert data.starts is not None and data.stops is not None
    groups, more = len(places), np.maximum(data.stops - data.starts - 1, 0) // _PIECE_ROWS
    owners = np.repeat(np.arange(groups), more)
    turns = positions_within(more) + 1
    starts = np.append(data.starts, data.starts[owners] + turns * _PIECE_ROWS)
    stops = np.minimum(np.append(data.stops, data.stops[owners]), starts + _PIECE_ROWS)
    pieces = data.with_ranges_along(axis, starts, stops)
    table, problems = empty_table(pieces.axes, data.width), describe(pieces, runner.stop)
    before = _rows(
        table if earlier is None else earlier, axis, np.append(places, np.full(len(owners), -1))
    )
    flat = table.reshape(-1, table.shape[-1])
    for_each(
        runner, pieces, lambda work: call(add_to_totals, problems, work, before, flat), effort=4
    )
    for turn in range(1, int(more.max(initial=0)) + 1):
        chosen = np.flatnonzero(turns == turn)
        whole = _rows(table, axis, owners[chosen])
        _merge(runner, data.width, whole, _rows(table, axis, groups + chosen), whole)
    return np.ascontiguousarray(table[(*[slice(None)] * axis, slice(groups))])


def merge_tables(
    runner: Runner, regressors: int, axis: int, *sides: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Each of the two sides is a table, and the place in it of each merged group."""
    (first, places), _ = sides
    table = empty_table((*first.shape[:axis], len(places), *first.shape[axis + 1 : -1]), regressors)
    left, right = (_rows(side, axis, groups) for side, groups in sides)
    _merge(runner, regressors, left, right, _rows(table, axis, np.arange(len(places))))
    return table


def select_columns(table: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The totals of some of [1 | X | y]'s columns, which must be in order and include its ends."""
    size, (j, k) = columns[-1] + 1, (columns[side] for side in np.tril_indices(len(columns)))
    products, first = j * (j + 1) // 2 + k, TALLIES + 2 * size
    starts = TALLIES + columns, TALLIES + size + columns, first + products
    places = np.concatenate([np.arange(TALLIES), *starts, starts[-1] + size * (size + 1) // 2])
    return np.ascontiguousarray(table[..., places])


def solve_totals(
    runner: Runner,
    table: np.ndarray,
    precision: np.ndarray,
    intercept: bool,
    min_obs: int | None,
    floor: np.ndarray | None = None,
) -> Tables:
    """`precision` is that of each column's storage: the weights', the regressors' and y's.

    `floor` is the rounding noise of those that were computed.
    """
    flat, regressors = table.reshape(-1, table.shape[-1]), len(precision) - 2
    no_rows = Data(
        [Block(np.empty((0, regressors)))],
        Block(np.empty((0, 1))),
        (),
        0,
        intercept,
        min_obs=min_obs,
    )
    problems = describe(no_rows, runner.stop)._replace(
        precision=precision, floor=0 * precision if floor is None else floor
    )
    results = allocate(len(flat), regressors, intercept, weighted=True)
    seen = runner.split(
        lambda i, j: call(fit_totals, problems, flat, i, j, results),
        len(flat),
        200 + 4 * regressors**3,
    )
    return Tables(results, {}, int(np.bitwise_or.reduce([0, *seen])))


def total_long_ranges(runner: Runner, data: Data, axis: int, chosen: np.ndarray) -> np.ndarray:
    """For ranges that overlap: the rows at each one's ends, and the fewest aligned blocks
    between.
    """
    assert data.starts is not None and data.stops is not None

    def totals(
        starts: np.ndarray, stops: np.ndarray, earlier: np.ndarray | None = None
    ) -> np.ndarray:
        places = np.full(len(starts), -1) if earlier is None else np.arange(len(starts))
        return add_rows(runner, data.with_ranges_along(axis, starts, stops), axis, earlier, places)

    starts, stops, own = data.starts[chosen], data.stops[chosen], np.arange(len(chosen))
    low = -(-starts // _LEAF_ROWS)
    high = stops // _LEAF_ROWS
    firsts = np.arange(data.rows // _LEAF_ROWS) * _LEAF_ROWS
    table = totals(high * _LEAF_ROWS, stops, totals(starts, low * _LEAF_ROWS))
    level = totals(firsts, firsts + _LEAF_ROWS)
    while (open_ := low < high).any():
        for odd, block in (low % 2 == 1, low), (high % 2 == 1, high - 1):
            table = merge_tables(
                runner, data.width, axis, (table, own), (level, np.where(open_ & odd, block, -1))
            )
        low, high, pairs = (low + 1) // 2, high // 2, 2 * np.arange(level.shape[axis] // 2)
        level = merge_tables(runner, data.width, axis, (level, pairs), (level, pairs + 1))
    return table
