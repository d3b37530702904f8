"""The cross-products of each fold, which add up to those of any set of folds.

Unless a column numbers them, folds are runs of a fit's usable rows, the longer ones first.
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    all_lanes,
    any_lane,
    fma,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)
from ..._jit.lookahead import Lookahead
from ..._jit.memory import load_cells, load_rows, next_eight, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Vector,
    columns_of,
    fill,
    new_matrix,
    new_vector,
    overdrawn,
    part,
    triangle_at,
)
from ..batch.moments import pack_weighed
from ..batch.pack import new_tile
from ..batch.problems import BLOCK, Problems, Work, locate
from ..batch.results import LEVEL, NOBS, Results, factor_slots
from ..linalg.products import add_cross_products
from ..math.ranks import rounded

NO_FOLD = -1.0


@inlined
def _shortest_run(rows: Lanes, folds: int) -> Lanes:
    """rows / folds, rounded down."""
    return rounded((rows - 0.5 * (folds - 1)) / folds)


@inlined
def fold_start(rows: Lanes, fold: int, folds: int) -> Lanes:
    """How many of the usable rows come before this fold."""
    shortest = _shortest_run(rows, folds)
    return fma(shortest, fold, minimum(splat(fold), rows - shortest * folds))


@inlined
def number_runs(roots: Vector, rows: Lanes, folds: int, before: Lanes, numbers: Vector) -> Lanes:
    """Each row's fold, which inverts `fold_start`. A row whose root weight is 0 has none.

    `before` counts the usable rows of earlier blocks. Returns that count after this block.
    """
    shortest = _shortest_run(rows, folds)
    longer = rows - shortest * folds
    per_long_run = 1.0 / (shortest + 1.0)
    per_short_run = 1.0 / maximum(shortest, 1.0)
    place = before + 0.5  # its middle, so that no quotient is near to a whole number
    for i in range(numbers.size):
        is_usable = roots[i] != 0.0
        runs = maximum(place * per_long_run, (place - longer) * per_short_run)
        numbers[i] = where(is_usable, rounded(runs - 0.5), NO_FOLD)
        place += where(is_usable, 1.0, 0.0)
    return place - 0.5


@inlined
def number_by_column(roots: Vector, column: Vector, numbers: Vector) -> None:
    for i in range(numbers.size):
        numbers[i] = where(roots[i] != 0.0, column[i], NO_FOLD)


@inlined
def rows_between(numbers: Vector, low: int, high: int) -> tuple[int, int]:
    """The least range that holds every lane's rows whose number is from `low` up to `high`."""
    first = 0
    stop = numbers.size
    while first < stop and not any_lane((numbers[first] >= low) & (numbers[first] < high)):
        first += 1
    while first < stop and not any_lane((numbers[stop - 1] >= low) & (numbers[stop - 1] < high)):
        stop -= 1
    return first, stop


@kernel
def add_to_folds(
    scaled: Matrix, numbers: Vector, folds: int, sums: Vector, scratch: Matrix, ahead: Lookahead
) -> None:
    """Add a block's rows, which are times their root weights, each to the triangle of its fold."""
    for fold in range(folds):
        first, stop = rows_between(numbers, fold, fold + 1)
        if first == stop:
            continue
        is_whole = True  # in every lane, the range holds no row of another fold
        for i in range(first, stop):
            is_whole &= all_lanes((numbers[i] == fold) | (scaled[0, i] == 0.0))
        for j in range(0 if is_whole else scaled.size):
            for i in range(first, stop):
                scratch[j, i] = where(numbers[i] == fold, scaled[j, i], 0.0)
        own = columns_of(scaled if is_whole else scratch, first, stop)
        add_cross_products(own, 0, triangle_at(sums, fold, scaled.size), ahead)


@inlined
def _scale_about(values: Matrix, origin: Vector) -> None:
    """From weights and rows to root weights, and the rows about the origin times those."""
    for i in range(values.width):
        values[0, i] = sqrt(values[0, i])
    for j in range(1, origin.size):
        for i in range(values.width):
            root = values[0, i]
            values[j, i] = where(root != 0.0, (values[j, i] - origin[j]) * root, 0.0)


@inlined
def count_folds(numbers: Vector, counts: Vector) -> None:
    """Add each fold's rows."""
    for fold in range(counts.size):
        count = counts[fold]
        for i in range(numbers.size):
            count += where(numbers[i] == fold, 1.0, 0.0)
        counts[fold] = count


@inlined
def load_origin(squares: Results, fits: Integers, origin: Vector) -> None:
    """The point about which least squares was fitted."""
    size = origin.size
    load_rows(squares.factors, factor_slots(squares, fits), 0, part(origin, 1, size - 1))
    origin[size - 1] = load_cells(squares.summary, fits, LEVEL)


@entry
def sum_folds(
    arena: Arena, problems: Problems, work: Work, squares: Results, table: Table, sizes: Table
) -> int:
    """About the origins of least squares. `table` has a row for each position of the work, and so
    does `sizes`, for the folds' counts of rows, unless it is empty.

    A column after the response, if there is one, has the rows' folds.
    """
    size = problems.regressors + 2
    tile = new_tile(arena, problems)
    scratch = new_matrix(arena, size, BLOCK)
    numbers = new_vector(arena, BLOCK)
    origin = new_vector(arena, size)
    sums = new_vector(arena, table.width)
    counts = new_vector(arena, sizes.width)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    folds = table.width // (size * (size + 1) // 2)
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, tile.places)
        load_origin(squares, batch.fits, origin)
        rows = load_cells(squares.summary, batch.fits, NOBS)
        before = splat(0.0)
        fill(sums, 0.0)
        fill(counts, 0.0)
        for block in range(batch.blocks):
            values = pack_weighed(problems, batch, block, tile)
            _scale_about(values, origin)
            own = part(numbers, 0, values.width)
            if problems.columns > size:
                number_by_column(values[0], tile.values[size], own)
            else:
                before = number_runs(values[0], rows, folds, before, own)
            count_folds(own, counts)
            add_to_folds(values, own, folds, sums, scratch, tile.ahead)
        places = next_eight(position, work.stop) - work.first
        store_rows(table, places, 0, sums)
        if sizes.size:
            store_rows(sizes, places, 0, counts)
    return 0
