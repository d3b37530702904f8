"""Puts each fit's rows in order, by two keys and a flag. Rows that are equal keep their order.

A *cell* is one lane of one row, and is numbered row·WIDTH + lane. A fit's k-th *position* is row k
of its lane. If it is spread, its positions run down one lane and then down the next.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Lanes,
    Mask,
    all_lanes,
    choose,
    from_bits,
    lane_numbers,
    maximum,
    minimum,
    no_lanes,
    splat,
    to_bits,
    where,
)
from ..._jit.memory import take_floats
from ..._jit.views import (
    Arena,
    IntegerVector,
    Ints,
    IntTable,
    Vector,
    as_floats,
    lanes_as_ints,
    new_int_table,
    new_vector,
    part,
)
from ..._kernels.math.elementary import INF
from ..._kernels.math.sorting import sort_lanes, sort_plainly

NO_CELL = -1


class Positions(NamedTuple):
    count: int  # of each fit
    height: int  # a spread fit's come in blocks of so many rows
    spread: bool


class Keys(NamedTuple):
    major: Vector  # whole numbers, or INF for a row that goes last
    minor: Vector  # finite
    flag: Vector  # 0 or 1; it may be empty


class Sorter(NamedTuple):
    packed: Vector
    lists: IntTable  # two of a fit's cells


@inlined
def new_sorter(arena: Arena, capacity: int, spread: bool) -> Sorter:
    lists = new_int_table(arena, 2, capacity * (WIDTH if spread else 1))
    return Sorter(new_vector(arena, capacity + 1), lists)


@inlined
def all_positions(rows: int, spread: bool) -> Positions:
    """Those of rows that have been put in order."""
    return Positions(rows * WIDTH if spread else rows, rows, spread)


@inlined
def fits_in_tile(positions: Positions) -> int:
    return 1 if positions.spread else WIDTH


@inlined
def cell_at(positions: Positions, lane: int, k: int) -> int:
    """Of position k of the fit in this lane."""
    if not positions.spread:
        return k * WIDTH + lane
    run = k // positions.height
    row = k - run * positions.height
    return ((run >> 3) * positions.height + row) * WIDTH + (run & 7)


@inlined
def position_of(ordered: Positions, cell: int) -> int:
    """The inverse of `cell_at`, for rows that are in order."""
    return (cell >> 3) + ((cell & 7) * ordered.height if ordered.spread else 0)


@inlined
def _extent(values: Vector, major: Vector) -> tuple[Lanes, Lanes]:
    low = splat(INF)
    high = splat(-INF)
    for i in range(values.size):
        low = minimum(low, where(major[i] < INF, values[i], INF))
        high = maximum(high, where(major[i] < INF, values[i], -INF))
    return low, high


@inlined
def _sort_in_lanes(keys: Keys, packed: Vector, sources: IntegerVector) -> Mask:
    """By one number that holds both keys, with the flag and the row in its last bits.

    Returns the lanes in which that rounded two different keys to one.
    """
    rows = keys.major.size
    first, last = _extent(keys.major, keys.major)
    low, high = _extent(keys.minor, keys.major)
    scale = 1.0 / (high - low)
    flag_bit = 1
    while flag_bit < rows:
        flag_bit *= 2
    for i in range(rows):
        share = (keys.minor[i] - low) * scale
        value = 2.0 * (keys.major[i] - first) + where(share <= 1.0, share, 0.0)
        value = where(keys.major[i] < INF, value, maximum(2.0 * (last - first), 0.0) + 2.0)
        bits = (to_bits(value + 2.0) & (-2 * flag_bit)) | i
        if keys.flag.size:
            bits |= choose(keys.flag[i] != 0.0, flag_bit, 0)
        packed[i] = from_bits(bits)
    sort_lanes(part(packed, 0, rows + 1))
    confused = no_lanes()
    before = splat(0.0)
    for i in range(rows):
        bits = to_bits(packed[i])
        sources[i] = ((bits & (flag_bit - 1)) << 3) + lane_numbers()
        minor = take_floats(as_floats(keys.minor), sources[i])
        if i:
            is_same = ((bits ^ to_bits(packed[i - 1])) & (-2 * flag_bit)) == 0
            confused |= is_same & (minor != before)
        before = minor
    return confused


@inlined
def _place(cells: Ints, count: int, lane: int, ordered: Positions, sources: IntegerVector) -> None:
    for k in range(ordered.count):
        lanes_as_ints(sources)[cell_at(ordered, lane, k)] = cells[k] if k < count else NO_CELL


@kernel
def find_order(keys: Keys, given: Positions, sorter: Sorter, sources: IntegerVector) -> None:
    """Write the cell that belongs at each position."""
    pending = ~no_lanes() if given.spread else _sort_in_lanes(keys, sorter.packed, sources)
    cells = sorter.lists[0]
    for lane in range(fits_in_tile(given)):
        if not pending[lane]:
            continue
        for k in range(given.count):
            cells[k] = cell_at(given, lane, k)
        for key in (keys.flag, keys.minor, keys.major):
            sort_plainly(as_floats(key), cells, sorter.lists[1], 0, given.count if key.size else 0)
        _place(cells, given.count, lane, all_positions(keys.major.size, given.spread), sources)


@kernel
def take_order(
    order: Ints, given: Positions, rows: int, sorter: Sorter, sources: IntegerVector
) -> None:
    """As `find_order`, from the numbers of the rows in an order that all fits share."""
    if not given.spread:
        for k in range(order.size):
            sources[k] = lane_numbers() + order[k] * WIDTH
        return
    for k in range(order.size):
        sorter.lists[0, k] = cell_at(given, 0, order[k])
    _place(sorter.lists[0], order.size, 0, all_positions(rows, True), sources)


@kernel
def gather(sources: IntegerVector, given: Vector, padding: float, ordered: Vector) -> None:
    for i in range(ordered.size):
        source = sources[i]
        row = source[0] >> 3
        if all_lanes(source == lane_numbers() + row * WIDTH):  # as when the times are shared
            ordered[i] = given[row]
        else:
            values = take_floats(as_floats(given), maximum(source, 0))
            ordered[i] = where(source == NO_CELL, padding, values)
