"""The triangle of [1 | X | y] with no column judged aliased, from the rows or a stream's totals.

Least squares keeps only its inverse, and drops what it cannot tell from rounding. A penalty or a
constraint may need all of that. A fit's row of the table has y's scale and the origin of the other
columns; the triangle; and for each fold the triangle of the other rows, and of its own.
"""

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, any_lane, splat, sqrt, where
from ..._jit.memory import load_rows, next_eight, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    rescale,
    submatrix,
)
from ..batch.problems import BLOCK, Batch, Problems, Work, locate
from ..batch.results import LOG_WEIGHTS, NOBS
from ..linalg.qr import absorb
from ..ols.scaled import ScaledRows, load_scaled, new_scaled_rows, scale_for, survey
from ..online.totals import factor_definite, new_totals, totals_size
from ..validation.folds import fold_start


@inlined
def _to_units(scales: Vector, lower: Triangle) -> None:
    """Undo the scaling of the weights, which is first, and of each column."""
    for j in range(lower.size):
        rescale(1.0 / scales[0], lower[j])
        if j:
            rescale(1.0 / scales[j], lower[j])


@kernel
def _factor_run(
    problems: Problems,
    batch: Batch,
    rows: ScaledRows,
    run: tuple[Lanes, Lanes],
    inside: bool,
    columns: Matrix,
    lower: Triangle,
) -> None:
    """Of a run of the usable rows, or of all the others."""
    fill(cells(lower), 0.0)
    place = splat(0.0)
    for block in range(batch.blocks):
        if problems.stop[0]:
            break
        values = load_scaled(problems, batch, block, rows)
        has_rows = False
        for i in range(values.width):
            within = (place >= run[0]) & (place < run[1])
            root = where(within if inside else ~within, sqrt(values[0, i]), 0.0)
            place += where(values[0, i] != 0.0, 1.0, 0.0)
            has_rows |= any_lane(root != 0.0)
            columns[0, i] = root
            for j in range(1, lower.size):
                columns[j, i] = values[j, i] * root
        if has_rows:
            weighted = submatrix(columns, 0, lower.size, values.width)
            absorb(lower, weighted, 0 if problems.intercept else 1, lower.size, False)
    _to_units(rows.scales, lower)


@entry
def factor_rows(arena: Arena, problems: Problems, work: Work, folds: int, table: Table) -> int:
    """`table` has a row for each position of the work."""
    size = problems.regressors + 2
    rows = new_scaled_rows(arena, problems)
    columns = new_matrix(arena, size, BLOCK)
    lower = new_triangle(arena, size)
    summary = new_vector(arena, LOG_WEIGHTS + 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, rows.tile.places)
        places = next_eight(position, work.stop) - work.first
        survey(problems, batch, rows, summary)
        store_rows(table, places, 0, rows.origin)
        store_cells(table, places, 0, rows.scales[size - 1])
        count = summary[NOBS]
        for number in range(1 + 2 * folds):  # all rows; then each fold's others, and its own
            run = splat(0.0), count
            if number:
                fold = (number - 1) >> 1
                run = fold_start(count, fold, folds), fold_start(count, fold + 1, folds)
            inside = number & 1 == 0
            _factor_run(problems, batch, rows, run, inside, columns, lower)
            store_rows(table, places, size + number * cells(lower).size, cells(lower))
    return 0


@entry
def factor_totals(arena: Arena, sums: Table, table: Table) -> int:
    """Both have a row for each fit."""
    size = 2  # the columns of [1 | X | y], from the length of their totals
    while totals_size(size) < sums.width:
        size += 1
    totals = new_totals(arena, size)
    lower = new_triangle(arena, size)
    low = new_triangle(arena, size)
    scales = new_vector(arena, size)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(0, sums.size, WIDTH):
        places = next_eight(position, sums.size)
        load_rows(sums, places, 0, totals.whole)
        for j in range(size):
            scales[j] = scale_for(totals.largest[j])
        factor_definite(totals, lower, low)
        _to_units(scales, lower)
        store_rows(table, places, 0, totals.origin)
        store_rows(table, places, size, cells(lower))
    return 0
