"""The search of each series: its partitions, their number, the test, and the breaks' intervals."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, fma, maximum, splat, to_float, to_integers, where
from ..._jit.memory import own_element, store_rows
from ..._jit.views import ARENA_TOO_SMALL, Arena, new_matrix, new_vector, overdrawn
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.batch.results import FAILED, NOBS, RANK_SHIFT, RESIDUAL_NORM, Results
from ..._kernels.inference.model import new_plain_model
from ..._kernels.math.elementary import EPSILON, INF, NAN
from ..._kernels.refit.resident import (
    RESPONSE,
    WEIGHT,
    Resident,
    has_extra,
    load_resident,
    new_resident,
    new_solver,
    open_fits,
    scale_rows,
)
from ..._kernels.serial.ar1 import measure_distances
from .choosing import choose_breaks, judge_one_break
from .correlation import new_likelihood, per_step
from .extremes import CELLS, load_terms, new_terms, to_units
from .partition import find_tails, new_partitions
from .placing import place_breaks
from .scan import make_independent, new_filter, new_scan
from .series import close_gaps, new_running, new_series
from .workspace import BREAKS, RATE, SHORTEST, SIGN, STATISTICS, Found, Workspace

_NOISE = 16.0 * EPSILON  # residuals under this share of y's length are rounding
_RESOLUTION = 1e-18  # of the search's squares, as a share of those without breaks
_ROUNDING = 1e-9  # by which a share of the rows, such as 0.29·100, may miss a whole number


class Search(NamedTuple):
    breaks: int  # or −1 to choose their number
    share: float  # of the usable rows, which a regime must have
    least_rows: int  # as it must these
    correlated: bool
    level: float


@inlined
def _rounding_noise(rows: Resident, unit: Lanes) -> Lanes:
    squares = splat(0.0)
    for i in range(rows.data.width):
        noise = _NOISE * rows.data[RESPONSE, i] / unit
        squares = fma(rows.data[WEIGHT, i] * noise, noise, squares)
    return maximum(squares, _RESOLUTION)


@inlined
def _shortest(search: Search, count: Lanes, rank: Lanes) -> Lanes:
    """A regime always has a row to spare."""
    one_more = to_integers(search.share * count + (0.5 + _ROUNDING))  # which rounds to the nearest
    of_share = to_float(one_more) - 1.0
    return maximum(maximum(of_share, search.least_rows), rank + 1.0)


@entry
def find_breaks(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    search: Search,
    results: Results,
    found: Found,
) -> int:
    """From the least-squares fits, which stay as they are. The work must not be spread.

    A further column holds each row's time, if some are tied or the errors are correlated.
    """
    terms = problems.regressors + 1
    most = found.positions.width
    room = new_resident(arena, terms, 0, capacity, False)
    solver = new_solver(arena, problems)
    model = new_plain_model(arena, terms)
    closed = new_series(arena, terms, capacity)
    running = new_running(arena, terms)
    whitening = new_filter(arena, capacity)
    partitions = new_partitions(arena, most, capacity)
    scan = new_scan(arena, capacity)
    edges = new_vector(arena, most + 2)
    fewer = new_vector(arena, most + 2)
    own_terms = new_terms(arena, terms)
    extremes = new_matrix(arena, most + 1, CELLS * terms)
    criteria = new_vector(arena, most + 1)
    correlations = new_vector(arena, most + 1)
    out = new_vector(arena, STATISTICS)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    summary = solver.solution.summary
    make_independent(whitening)
    for position in range(work.first, work.stop, WIDTH):
        if problems.stop[0]:
            break
        batch = locate(problems, work, position, solver.tile.places)
        flags = open_fits(results, batch.fits, model, solver.solution)
        failed = (flags & FAILED) != 0
        rows = load_resident(problems, batch, model, failed, solver, room)
        unit = where(abs(summary[RESIDUAL_NORM]) > 0.0, abs(summary[RESIDUAL_NORM]), 1.0)
        scale_rows(rows, True, unit)
        tied, fractional = measure_distances(rows, has_extra(problems))
        series = close_gaps(rows, to_float(flags >> RANK_SHIFT), closed)

        shortest = _shortest(search, summary[NOBS], series.rank)
        shortest = where(failed, capacity, shortest)  # so that it lengthens no loop
        noise = where(summary[RESIDUAL_NORM] > 0.0, _rounding_noise(rows, unit), 1.0)
        likelihood = new_likelihood(series, whitening, running, ~fractional)
        own = Workspace(
            likelihood,
            partitions,
            scan,
            edges,
            fewer,
            own_terms,
            extremes,
            shortest,
            noise,
            search.correlated,
            problems.stop,
        )
        find_tails(series, shortest, running, partitions, problems.stop)
        breaks = choose_breaks(own, search.breaks, criteria, correlations)
        z = own_element(correlations, to_integers(breaks))
        has_room = judge_one_break(own, correlations[1], out)
        load_terms(model, own_terms)
        place_breaks(own, breaks, z, search.level, batch.fits, found)

        out[BREAKS] = where(tied & search.correlated, INF, where(has_room, breaks, NAN))
        out[SHORTEST] = shortest
        out[RATE], out[SIGN] = per_step(likelihood, z)
        store_rows(found.statistics, batch.fits, 0, out)
        store_rows(found.criteria, batch.fits, 0, criteria)
        for regime in range(extremes.size):
            to_units(own_terms, unit, extremes[regime])
            store_rows(found.extremes, batch.fits, regime * extremes.width, extremes[regime])
    return 0
