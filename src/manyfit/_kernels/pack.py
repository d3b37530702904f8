"""Packing: the only code that knows about dtypes, strides, masks and ragged lengths."""

from typing import NamedTuple

from .elementary import INF, NAN
from .extended import Extended, divide, multiply, two_sum
from .jit import inlined, kernel
from .lanes import (
    WIDTH,
    Integers,
    all_lanes,
    choose,
    from_bits,
    greatest,
    lane_numbers,
    minimum,
    splat,
    to_bits,
    to_float,
    where,
)
from .memory import (
    from_float32_bits,
    read_adjacent,
    read_bits,
    read_float,
    read_pair,
    require,
    swap_bytes,
)
from .problems import (
    BATCH_STRIDES,
    BLOCK,
    COLUMN,
    COLUMN_STRIDE,
    COLUMNS,
    DIVISOR,
    END_BYTE,
    FIRST_BYTE,
    FLOAT,
    KIND,
    MASK,
    MULTIPLIER,
    ROW_STRIDE,
    SIZE,
    SWAPPED,
    TIME,
    UNSIGNED,
    Batch,
    Problems,
    block_rows,
)
from .views import (
    Arena,
    IntegerVector,
    Ints,
    Matrix,
    fill,
    new_integers,
    new_matrix,
    prefetch,
    submatrix,
)

_SIGN_BIT = -(1 << 63)  # also the bits of NaT


class Tile(NamedTuple):
    """One block of rows of eight problems, as (column, row, lane). A missing cell is NaN."""

    values: Matrix
    low: Matrix  # what float64 could not hold of 64-bit integers
    bases: IntegerVector


@inlined
def new_tile(arena: Arena, problems: Problems) -> Tile:
    values = new_matrix(arena, problems.columns, BLOCK)
    low = new_matrix(arena, problems.columns if problems.long_integers else 0, BLOCK)
    return Tile(values, low, new_integers(arena, problems.fields.size))


@inlined
def clear_low(tile: Tile) -> None:
    """Needed once, before the first block: float fields never write there."""
    for j in range(tile.low.size):
        fill(tile.low[j], 0.0)


@inlined
def _decode(bits: Integers, field: Ints) -> Extended:
    kind, spare = field[KIND], 64 - 8 * field[SIZE]
    if field[SWAPPED]:
        bits = swap_bytes(bits) >> spare
    if kind == FLOAT:
        value = from_bits(bits) if spare == 0 else from_float32_bits(bits)
        if spare == 48:
            value = from_bits((bits & 0x7FFF) << 42) * 2.0**1008
            value = where(value < 65536.0, value, where(value == 65536.0, INF, NAN))
            value = from_bits(to_bits(value) | ((bits >> 15) << 63))
        return value, splat(0.0)
    # Flipping the sign bit adds a known bias and leaves an unsigned number.
    sign = 0 if kind == UNSIGNED else 1 << (63 - spare)
    biased = bits ^ sign
    upper = to_float(biased >> 32) * 2.0**32 - abs(float(sign))
    number = two_sum(upper, to_float(biased & 0xFFFFFFFF))
    if kind != TIME:
        return number
    number = multiply(number, (splat(field[MULTIPLIER]), splat(0.0)))
    high, low = divide(number, field[DIVISOR])
    return where(bits == _SIGN_BIT, NAN, high), low


@kernel
def _copy_coded(field: Ints, addresses: Integers, values: Matrix, low: Matrix, at: int) -> None:
    """Any dtype, one cell at a time."""
    for j in range(values.size):
        for i in range(at, values.width):
            offset = (i - at) * field[ROW_STRIDE] + j * field[COLUMN_STRIDE]
            bits = read_bits(addresses, offset, field[SIZE])
            if field[KIND] == MASK:
                values[j, i] = where(bits != 0, NAN, values[j, i])
                continue
            values[j, i], remainder = _decode(bits, field)
            if low.size:
                low[j, i] = remainder


@inlined
def _copy_floats(field: Ints, addresses: Integers, values: Matrix, at: int, size: int) -> None:
    """Native floats, by the widest reads that the strides allow."""
    down, across = field[ROW_STRIDE], field[COLUMN_STRIDE]
    rows, paired = values.width - at, 0
    if all_lanes(addresses == lane_numbers() * size + addresses[0]):
        for i in range(rows):
            for j in range(values.size):
                values[j, at + i] = read_adjacent(addresses[0] + i * down + j * across, size)
        return
    if across == size and values.size > 1:
        paired = values.size & -2
        for i in range(rows):
            for j in range(0, paired, 2):
                pair = read_pair(addresses, i * down + j * size, size)
                values[j, at + i], values[j + 1, at + i] = pair
    done = rows & -2 if down == size else 0
    for j in range(paired, values.size):
        for i in range(0, done, 2):
            pair = read_pair(addresses, i * size + j * across, size)
            values[j, at + i], values[j, at + i + 1] = pair
        for i in range(done, rows):
            values[j, at + i] = read_float(addresses, i * down + j * across, size)


@kernel
def copy_field(field: Ints, addresses: Integers, values: Matrix, low: Matrix, at: int) -> None:
    """Fill each column of `values`, from row `at` on, with the cells that start at `addresses`."""
    down = (values.width - at - 1) * field[ROW_STRIDE]
    across = (values.size - 1) * field[COLUMN_STRIDE]
    require(addresses + (min(down, 0) + min(across, 0)) >= field[FIRST_BYTE])
    require(addresses + (max(down, 0) + max(across, 0) + field[SIZE]) <= field[END_BYTE])
    if field[KIND] != FLOAT or field[SWAPPED] or field[SIZE] == 2:
        _copy_coded(field, addresses, values, low, at)
    elif field[SIZE] == 8:
        _copy_floats(field, addresses, values, at, 8)
    else:
        _copy_floats(field, addresses, values, at, 4)


@inlined
def _raise_powers(problems: Problems, tile: Tile, rows: int) -> None:
    values, extras = tile.values, problems.regressors + 2
    for i in range(rows):
        x = values[1, i] - values[extras, i]
        if tile.low.size:
            x += tile.low[1, i]
            tile.low[1, i] = 0.0
        values[1, i] = x * values[extras + 1, i]
        for j in range(2, problems.regressors + 1):
            values[j, i] = values[j - 1, i] * values[1, i]


@kernel
def pack(problems: Problems, batch: Batch, block: int, tile: Tile) -> tuple[int, bool]:
    """Copy one block into the tile. Returns its rows, and whether some lane has fewer.

    A lane that has fewer reads on into other problems' rows, and gets NaN responses there.
    """
    if problems.stop[0]:
        return 0, False
    first, count = block_rows(batch, block)
    rows = greatest(count)
    first = choose(count > 0, first + batch.start, 0)
    inside = min(rows, problems.rows - greatest(first))
    for f in range(problems.fields.size):
        field = problems.fields[f]
        start, stop = field[COLUMN], field[COLUMN] + field[COLUMNS]
        low = submatrix(tile.low, start, stop, BLOCK) if tile.low.size else tile.low
        at, width = 0, inside
        while at < rows:  # rows that would pass the end of the field go one by one, held back
            addresses = tile.bases[f] + minimum(first + at, problems.rows - 1) * field[ROW_STRIDE]
            copy_field(field, addresses, submatrix(tile.values, start, stop, width), low, at)
            at, width = width, width + 1
    if problems.powers:
        _raise_powers(problems, tile, rows)
    if all_lanes(count == rows):
        return rows, False
    response = tile.values[problems.regressors + 1]
    for i in range(rows):
        response[i] = where(count > i, response[i], NAN)
    return rows, True
