"""Entry points of the fast path: pack, accumulate, solve by Cholesky."""

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Integers, union
from ..._jit.lookahead import Lookahead, fetch
from ..._jit.tracing import unrolled
from ..._jit.views import ARENA_TOO_SMALL, Arena, overdrawn
from ..batch.moments import BlockRange, Moments, accumulate, combine_lanes, new_moments
from ..batch.pack import new_tile
from ..batch.problems import Problems, Work, batch_size, locate
from ..batch.results import (
    LOST_ROWS,
    Results,
    Solution,
    expect_fits,
    expect_rows,
    new_solution,
    store_factors,
    store_fits,
)
from .cholesky import Cholesky, factor_design, new_cholesky, solve_response


@inlined
def solve_moments(
    problems: Problems, moments: Moments, cholesky: Cholesky, solution: Solution, ahead: Lookahead
) -> Integers:
    response = problems.regressors + 1
    flags = factor_design(problems, moments, cholesky, solution, ahead)
    fetch(ahead, 1)
    products = moments.products[response]
    origin = moments.origin[response]
    return solve_response(problems, moments, cholesky, products, origin, flags, solution)


solve_unrolled = unrolled(solve_moments, 5, Solution, [fetch, Lookahead])


@entry
def fit_fast(arena: Arena, problems: Problems, work: Work, results: Results) -> int:
    """Returns the union of the fits' flags."""
    terms = problems.regressors + 1
    tile = new_tile(arena, problems)
    moments = new_moments(arena, problems, True)
    cholesky = new_cholesky(arena, terms)
    solution = new_solution(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen = 0
    gaps = False
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, tile.places)
        gaps = accumulate(problems, batch, BlockRange(0, 0, batch.blocks), tile, moments, gaps)
        if batch.spread:
            combine_lanes(batch, moments)
        flags = solve_unrolled(problems, moments, cholesky, solution, tile.ahead)
        fetch(tile.ahead, 1)
        store_fits(results, batch.fits, solution, flags)
        expect_fits(results, batch.fits[WIDTH - 1] + 1)
        fetch(tile.ahead, 1)
        store_factors(results, batch.fits, moments.origin, solution)
        expect_rows(results.factors, batch.fits[WIDTH - 1] + 1)
        seen |= union(flags) | (LOST_ROWS if gaps else 0)
    return seen
