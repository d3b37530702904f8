"""A very tall fit in parts, for threads: their moments share an origin, so they simply add."""

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import any_lane, splat_int, union
from ..._jit.memory import load_rows, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Table,
    Vector,
    add_multiple,
    cells,
    fill,
    overdrawn,
)
from ..batch.moments import BlockRange, Moments, accumulate, combine_lanes, new_moments
from ..batch.pack import new_tile
from ..batch.problems import Problems, Work, locate
from ..batch.results import Results, new_solution, store_factors, store_fits
from .cholesky import new_cholesky
from .fast import solve_moments


def table_width(regressors: int) -> int:
    size = regressors + 2
    return size * (size + 1) // 2 + 2 + 2 * size


@inlined
def _pieces(moments: Moments) -> tuple[Vector, Vector, Vector, Vector]:
    """A row of the table. All but the origin, which comes last, are sums."""
    return cells(moments.products), moments.tallies, moments.varies, moments.origin


@entry
def accumulate_part(
    arena: Arena, problems: Problems, work: Work, part: int, empty: Ints, parts: Table
) -> int:
    """Write the moments of one part of one fit to its row of `parts`.

    Every part must find the fit's first usable row. So they share a count of the blocks that are
    `empty` before it. A count that is out of date costs only time.
    """
    tile = new_tile(arena, problems)
    moments = new_moments(arena, problems, True)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    batch = locate(problems, work, work.first, tile.places)
    first = batch.blocks * part // parts.size
    stop = batch.blocks * (part + 1) // parts.size
    fill(moments.varies, 0.0)
    accumulate(problems, batch, BlockRange(empty[0], first, stop), tile, moments, False)
    if not any_lane(moments.anchor[0] != 0.0):
        empty[0] = max(empty[0], stop)
    combine_lanes(batch, moments)
    column = 0
    for piece in _pieces(moments):
        store_rows(parts, splat_int(part), column, piece)
        column += piece.size
    return 0


@entry
def fit_parts(arena: Arena, problems: Problems, work: Work, parts: Table, results: Results) -> int:
    terms = problems.regressors + 1
    tile = new_tile(arena, problems)
    moments = new_moments(arena, problems, True)
    other = new_moments(arena, problems, True)
    cholesky = new_cholesky(arena, terms)
    solution = new_solution(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fits = locate(problems, work, work.first, tile.places).fits
    sums = _pieces(moments)
    column = 0
    for k, piece in enumerate(_pieces(other)):
        fill(sums[k], 0.0)
        for part in range(parts.size - 1 if k == len(sums) - 1 else 0, parts.size):
            load_rows(parts, splat_int(part), column, piece)
            add_multiple(1.0, piece, sums[k], piece.size)
        column += piece.size
    flags = solve_moments(problems, moments, cholesky, solution, tile.ahead)
    store_fits(results, fits, solution, flags)
    store_factors(results, fits, moments.origin, solution)
    return union(flags)
