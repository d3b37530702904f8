"""Entry points of the fast path: pack, accumulate, solve by Cholesky."""

from .cholesky import Cholesky, factor_design, new_cholesky, solve_response
from .jit import entry, inlined
from .lanes import Integers, union
from .lookahead import fetch
from .moments import Moments, add_block, clear, combine_lanes, new_moments
from .pack import clear_low, new_tile
from .problems import Problems, Work, batch_size, locate
from .results import Results, Solution, new_solution, store_factors, store_fits
from .views import ARENA_TOO_SMALL, Arena, overdrawn


@inlined
def solve_moments(
    problems: Problems, moments: Moments, cholesky: Cholesky, solution: Solution
) -> Integers:
    response = problems.regressors + 1
    flags = factor_design(problems, moments, cholesky, solution)
    products, origin = moments.products[response], moments.origin[response]
    return solve_response(problems, moments, cholesky, products, origin, flags, solution)


@entry
def fit_fast(arena: Arena, problems: Problems, work: Work, results: Results) -> int:
    """Returns the union of the fits' flags."""
    terms = problems.regressors + 1
    tile, moments = new_tile(arena, problems), new_moments(arena, problems)
    cholesky, solution = new_cholesky(arena, terms), new_solution(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    clear_low(tile)
    seen, gaps = 0, False
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, tile.places)
        clear(problems, moments)
        for block in range(batch.blocks):
            _, gaps = add_block(problems, batch, block, tile, moments, gaps)
        if batch.spread:
            combine_lanes(batch, moments)
        fetch(tile.ahead, 3)
        flags = solve_moments(problems, moments, cholesky, solution)
        fetch(tile.ahead, 3)
        store_fits(results, batch.fits, solution, flags)
        store_factors(results, batch.fits, moments.origin, solution)
        seen |= union(flags)
    return seen
