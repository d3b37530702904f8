"""Weighted cross-products of [1 | X | y], taken about each problem's first usable row.

Measuring from a row of the data removes any offset in one pass, and lets partial sums merge by
addition. The first step of the Cholesky factorisation does the rest of the centring.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, all_lanes, any_lane, first_lane, fma, is_nan, splat, sqrt, where
from ..._jit.lookahead import fetch
from ..._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    cells,
    fill,
    new_triangle,
    new_vector,
    submatrix,
)
from ..linalg.products import add_cross_products, add_shifted_products
from ..math.elementary import LOG_2, log, split_exponent
from .pack import Tile, pack, pack_block
from .problems import Batch, Problems, lane_total

COUNT, SUM_OF_LOGS = range(2)


class BlockRange(NamedTuple):
    """Those of a fit's rows that are to be summed."""

    empty: int  # so many at the fit's start are known to have no usable row
    first: int
    stop: int


class Moments(NamedTuple):
    origin: Vector  # zero without an intercept
    products: Triangle
    tallies: Vector  # rows used, and the sum of their log weights
    anchor: Vector  # the first usable row, whose element 0 is 1 once it is found
    varies: Vector  # without an intercept: positive if the column is not constant
    sums: Vector  # of a masked block


@inlined
def new_moments(arena: Arena, problems: Problems, with_products: bool) -> Moments:
    size = problems.regressors + 2
    anchor = new_vector(arena, size)
    origin = anchor if problems.intercept else new_vector(arena, size)
    products = new_triangle(arena, size * with_products)
    tallies = new_vector(arena, 2)
    return Moments(
        origin, products, tallies, anchor, new_vector(arena, size), new_vector(arena, size)
    )


@inlined
def clear(problems: Problems, moments: Moments) -> None:
    fill(cells(moments.products), 0.0)
    moments.tallies[COUNT] = moments.tallies[SUM_OF_LOGS] = moments.anchor[0] = 0.0
    if not problems.intercept:
        fill(moments.origin, 0.0)
        fill(moments.varies, 0.0)


@inlined
def weigh_rows(values: Matrix, weighted: bool) -> Lanes:
    """Set column 0 to each row's weight, zero if a cell is missing, and count the rows left."""
    count = splat(0.0)
    for i in range(values.width):
        weight = values[0, i] if weighted else splat(1.0)
        for j in range(0 if weighted else 1, values.size):
            weight = where(is_nan(values[j, i]), 0.0, weight)
        values[0, i] = weight
        count += where(weight != 0.0, 1.0, 0.0)
    return count


@kernel
def pack_weighed(problems: Problems, batch: Batch, block: int, tile: Tile) -> Matrix:
    """A block's weights, regressors and response."""
    values = submatrix(
        tile.values, 0, problems.regressors + 2, pack_block(problems, batch, block, tile).width
    )
    weigh_rows(values, problems.weighted)
    return values


@inlined
def take_roots(weights: Vector) -> Lanes:
    """Replace a block's weights by their square roots. Returns the sum of their logarithms."""
    product = splat(1.0)
    exponents = splat(0.0)
    for i in range(weights.size):
        root = weights[i] = sqrt(weights[i])
        mantissa, exponent = split_exponent(where(root > 0.0, root, 1.0))
        product = product * mantissa
        exponents = exponents + exponent
    return 2.0 * fma(exponents, LOG_2, log(product))


@inlined
def find_anchor(values: Matrix, spread: bool, anchor: Vector) -> None:
    """Lanes that have no anchor yet take their first row of non-zero weight."""
    for i in range(values.width):
        wanted = anchor[0] == 0.0
        if not any_lane(wanted):
            break
        present = values[0, i] != 0.0
        anchor[0] = where(present, 1.0, anchor[0])
        for j in range(1, values.size):
            anchor[j] = where(wanted, values[j, i], anchor[j])
    if spread:
        lane = first_lane(anchor[0] != 0.0)
        for j in range(values.size):
            anchor[j] = anchor[j][lane]


@inlined
def _note_variation(values: Matrix, masked: bool, moments: Moments) -> None:
    for j in range(1, values.size - 1):
        for i in range(values.width):
            if all_lanes(moments.varies[j] > 0.0):
                break
            differs = abs(values[j, i] - moments.anchor[j]) > 0.0
            if masked:
                differs &= values[0, i] != 0.0
            moments.varies[j] = where(differs, 1.0, moments.varies[j])


@inlined
def shifted(tile: Tile, j: int, i: int, origin: Lanes) -> Lanes:
    value = tile.values[j, i] - origin
    return value + tile.low[j, i] if tile.low.size else value


@inlined
def _shift_weighted(tile: Tile, values: Matrix, moments: Moments) -> None:
    """Subtract the origin and scale by the root weights. Weights of 1 give the plain rows' bits."""
    roots = values[0]
    weight = splat(0.0)
    for i in range(values.width):
        weight = fma(roots[i], roots[i], weight)
    moments.sums[0] = weight
    for j in range(1, values.size):
        fetch(tile.ahead, 1 + (values.width >> 5))
        origin = moments.origin[j]
        column_sum = splat(0.0)
        for i in range(values.width):
            root = roots[i]
            value = values[j, i] = where(root != 0.0, shifted(tile, j, i, origin) * root, 0.0)
            column_sum = fma(root, value, column_sum)
        moments.sums[j] = column_sum


@inlined
def tally_block(
    problems: Problems, batch: Batch, block: int, tile: Tile, moments: Moments, masked: bool
) -> tuple[Matrix, bool, bool]:
    """Pack and tally a block. Returns it, whether it was masked, and whether some lane has a gap.

    A masked block holds the root weights and the shifted, weighted rows. Otherwise its rows are
    taken to be complete, and are left for `add_shifted_products`.
    """
    rows, ragged = pack(problems, batch, block, tile)
    values = submatrix(tile.values, 0, problems.regressors + 2, rows)
    masked |= ragged or rows == 0 or problems.weighted or problems.long_integers
    count = splat(rows)
    if masked:
        count = weigh_rows(values, problems.weighted)
        find_anchor(values, batch.spread, moments.anchor)
    elif block == 0:
        for j in range(1, values.size):
            moments.anchor[j] = values[j, 0]
        if batch.spread:
            for j in range(1, values.size):
                moments.anchor[j] = moments.anchor[j][0]
        moments.anchor[0] = 1.0
    if not problems.intercept:
        _note_variation(values, masked, moments)
    moments.tallies[COUNT] += count
    if not masked:
        return values, False, False
    if problems.weighted:
        moments.tallies[SUM_OF_LOGS] += take_roots(values[0])
    _shift_weighted(tile, values, moments)
    return values, True, any_lane(count != rows)


@inlined
def add_block(
    problems: Problems, batch: Batch, block: int, tile: Tile, moments: Moments, masked: bool
) -> tuple[int, bool]:
    """Returns the block's rows, and whether it had gaps. Unless `masked`, a gap leaves NaN."""
    values, masked, gaps = tally_block(problems, batch, block, tile, moments, masked)
    if masked:
        for j in range(values.size):
            moments.products[j, 0] += moments.sums[j]
        add_cross_products(values, 1, moments.products, tile.ahead)
    else:
        moments.products[0, 0] += values.width
        add_shifted_products(values, moments.origin, moments.products, tile.ahead)
    return values.width, gaps


@inlined
def accumulate(
    problems: Problems, batch: Batch, blocks: BlockRange, tile: Tile, moments: Moments, masked: bool
) -> bool:
    """The moments of these blocks, about the fit's first usable row. Returns whether it met gaps.

    `masked` says whether to expect any, which changes only the time taken.
    """
    empty, first, stop = blocks
    clear(problems, moments)
    block = empty
    masked |= empty > 0  # a later block finds the origin only if it is masked
    gaps = False
    while block < stop:
        gaps |= add_block(problems, batch, block, tile, moments, masked or gaps)[1]
        block = block + 1
        check = splat(0.0)
        for j in range(1, 0 if masked else moments.products.size):
            check += moments.products[j, 0]
        if any_lane(is_nan(check)):
            clear(problems, moments)
            block = empty
            masked = True
        elif block <= first and all_lanes(moments.anchor[0] != 0.0):  # it was read for the origin
            fill(cells(moments.products), 0.0)
            fill(moments.tallies, 0.0)
            block = first
    return gaps


@kernel
def combine_lanes(batch: Batch, moments: Moments) -> None:
    for vector in (cells(moments.products), moments.tallies, moments.varies):
        for k in range(vector.size):
            vector[k] = lane_total(batch.spread, vector[k])
