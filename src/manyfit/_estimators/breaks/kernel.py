"""The search of each series: its partitions, their number, the test, and the breaks' intervals.

The number of breaks m has the least of Schwarz's criterion, with their places counted (Yao 1988):

    n·log(squares) + m·(rank + 1)·log n.

Under AR(1) errors the partitions are still those of least squares, and the first term falls with
each further break by the rise in `correlation.py`. The plain likelihood would not do: more breaks
drag its ρ down, which makes them look better still.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    is_number,
    maximum,
    minimum,
    splat,
    sqrt,
    to_float,
    to_integers,
    where,
)
from ..._jit.memory import own_element, store_cells, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Table,
    Vector,
    copy,
    fill,
    new_matrix,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.batch.results import FAILED, NOBS, RANK_SHIFT, RESIDUAL_NORM, Results
from ..._kernels.inference.model import new_plain_model
from ..._kernels.math.elementary import EPSILON, INF, NAN, exp, log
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
from .correlation import (
    Likelihood,
    compare_partitions,
    find_peak,
    fit_regimes,
    new_likelihood,
    per_step,
    set_correlation,
)
from .extremes import CELLS, Terms, find_extremes, load_terms, new_terms, to_units
from .partition import Partitions, find_edges, find_tails, new_partitions
from .scan import Scan, Stretch, make_independent, new_filter, new_scan, scan_stretch
from .series import close_gaps, new_running, new_series
from .significance import plausible_rows, search_pvalue

# The columns of `Found.statistics`. BREAKS is NaN if there is no room, and infinite if the times
# allow no AR(1) errors. SHORTEST is in rows, and SUP_F on TESTED degrees of freedom.
BREAKS, PVALUE, SUP_F, TESTED, SHORTEST, RATE, SIGN, STATISTICS = range(8)
_NOISE = 16.0 * EPSILON  # residuals under this share of y's length are rounding
_RESOLUTION = 1e-18  # of the search's squares, as a share of those without breaks
_ROUNDING = 1e-9  # by which a share of the rows, such as 0.29·100, may miss a whole number


class Search(NamedTuple):
    breaks: int  # or −1 to choose their number
    share: float  # of the usable rows, which a regime must have
    least_rows: int  # as it must these
    correlated: bool
    level: float


class Found(NamedTuple):
    """Each has a row for each fit. Breaks are listed from the last, by their rows as given."""

    statistics: Table
    criteria: Table  # for each number of breaks, up to a constant
    positions: Table
    before: Table  # the last usable row before each break's interval
    latest: Table  # the interval's last row
    extremes: (
        Table  # for each regime from the last, as in `extremes.py`, with the intercept's place
    )


class _Work(NamedTuple):
    likelihood: Likelihood
    partitions: Partitions
    scan: Scan
    edges: Vector  # as `find_edges` leaves them
    fewer: Vector  # those of the partition before
    terms: Terms
    extremes: Matrix  # a row for each regime, from the last
    shortest: Lanes
    noise: Lanes  # in the squares
    correlated: bool
    stop: Ints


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
    of_share = to_float(to_integers(search.share * count + (_ROUNDING - 0.5 + 1.0))) - 1.0
    return maximum(maximum(of_share, search.least_rows), rank + 1.0)


@kernel
def _choose_edges(work: _Work, breaks: Lanes) -> None:
    series, _, running, _, _, _ = work.likelihood
    find_edges(series, work.shortest, breaks, running, work.partitions, work.edges)


@inlined
def _residual_df(work: _Work, breaks: Lanes) -> Lanes:
    series = work.likelihood.series
    return series.count - (breaks + 1.0) * series.rank


@inlined
def _correlated_gain(work: _Work, breaks: int) -> tuple[Lanes, Lanes]:
    """What this many breaks gain on one fewer, whose edges are at hand; and their z."""
    copy(work.edges, work.fewer)
    _choose_edges(work, splat(breaks))
    df = _residual_df(work, splat(breaks))
    found = compare_partitions(work.likelihood, work.edges, work.fewer, df)
    return found.rise, found.z


@kernel
def _choose_breaks(work: _Work, wanted: int, criteria: Vector, correlations: Vector) -> Lanes:
    """Fill the criterion and the z of each number of breaks. Returns the one chosen, or NaN."""
    series = work.likelihood.series
    tails = work.partitions.tails
    penalty = (series.rank + 1.0) * log(series.count)
    criteria[0] = least = splat(0.0)
    fill(correlations, 0.0)
    if work.correlated:
        _choose_edges(work, splat(0.0))
        none = part(work.edges, 0, 0)
        df = _residual_df(work, splat(0.0))
        z = find_peak(work.likelihood, work.edges, none, df).z
        correlations[0] = where(tails[0, 0] > work.noise, z, 0.0)
    chosen = splat(0.0)
    for breaks in range(1, criteria.size):
        before = maximum(tails[breaks - 1, 0], work.noise)
        squares = maximum(tails[breaks, 0], work.noise)
        gain = series.count * log(before / squares)
        if work.correlated and any_lane(squares < INF) and not work.stop[0]:
            rise, z = _correlated_gain(work, breaks)
            noisy = (squares > work.noise) & (before > work.noise)
            gain = where(noisy, rise, gain)
            correlations[breaks] = where(squares > work.noise, z, 0.0)
        criteria[breaks] = where(squares < INF, criteria[breaks - 1] - gain + penalty, NAN)
        chosen = where(criteria[breaks] < least, breaks, chosen)
        least = minimum(least, criteria[breaks])
    if wanted >= criteria.size:
        return splat(NAN)
    return chosen if wanted < 0 else where(is_number(criteria[wanted]), wanted, NAN)


@kernel
def _test(work: _Work, one_break_z: Lanes, out: Vector) -> Mask:
    """Of no break against the best single one. Returns where there is room for one."""
    likelihood = work.likelihood
    series, whitening, running, _, _, _ = likelihood
    stretch = Stretch(splat(0.0), series.count, work.shortest)
    if work.correlated:
        set_correlation(likelihood, one_break_z)
    best = scan_stretch(series, whitening, stretch, running, work.scan)
    df = series.count - series.rank - best.tested
    odds = (best.unbroken - best.squares) / maximum(best.squares, work.noise)
    out[SUP_F] = where(best.squares > work.noise, df * odds, INF)
    out[TESTED] = best.tested
    if work.correlated:
        edges = part(work.edges, 0, 2)
        edges[0] = series.count
        edges[1] = best.row
        found = compare_partitions(likelihood, edges, part(edges, 0, 1), df)
        odds = minimum(exp(found.rise / df) - 1.0, 1.0 / work.noise)
        df -= 1.0  # which ρ takes
        set_correlation(likelihood, found.z_with_fewer)
        scan_stretch(series, whitening, stretch, running, work.scan)
    out[PVALUE] = search_pvalue(series, stretch, work.scan, odds, best.tested, df)
    return best.squares < INF


@inlined
def _bound_break(
    work: _Work, k: int, squares: Lanes, df: Lanes, level: float
) -> tuple[Lanes, Lanes]:
    """The first and last rows of the k-th from the end, with the others held still. Its regimes'
    extremes are widened too. `squares` and `df` are the whole partition's.

    The rows may pass the limit on a regime's size, so that they cover a break that is too near an
    end to be found.
    """
    series, whitening, running, _, _, _ = work.likelihood
    edges = work.edges
    scan = work.scan
    stretch = Stretch(edges[k + 1], edges[k - 1], series.rank + 1.0)
    best = scan_stretch(series, whitening, stretch, running, scan)
    inside = own_element(scan.squares, to_integers(edges[k]))
    elsewhere = maximum(squares - inside, work.noise)
    first, last = plausible_rows(series, stretch, scan, best, elsewhere, df, level)

    stretch = Stretch(stretch.first, stretch.stop, where(edges[k] > 0.0, work.shortest, INF))
    scale = sqrt(squares / df)
    for regime in range(k - 1, k + 1):
        is_later = regime < k
        extremes = work.extremes[regime]
        find_extremes(
            series,
            whitening,
            stretch,
            scan.plausible,
            is_later,
            work.terms,
            scale,
            running,
            extremes,
        )
    return minimum(edges[k], first), maximum(edges[k], last)


@kernel
def _place_breaks(
    work: _Work, breaks: Lanes, z: Lanes, level: float, fits: Integers, found: Found
) -> None:
    likelihood = work.likelihood
    edges = work.edges
    _choose_edges(work, breaks)
    df = _residual_df(work, breaks)
    if work.correlated:
        set_correlation(likelihood, z)
        df -= 1.0
    squares = fit_regimes(likelihood, edges)[0]
    for regime in range(work.extremes.size):
        fill(work.extremes[regime], NAN)
    for k in range(1, found.positions.width + 1):
        exists = breaks >= k
        first = last = edges[k]
        if any_lane(exists):
            first, last = _bound_break(work, k, squares, df, level)
        for table, row in (
            (found.positions, edges[k]),
            (found.before, first - 1.0),
            (found.latest, last),
        ):
            place = own_element(likelihood.series.places, to_integers(where(exists, row, 0.0)))
            store_cells(table, fits, k - 1, where(exists, place, NAN))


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
        own = _Work(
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
        breaks = _choose_breaks(own, search.breaks, criteria, correlations)
        z = own_element(correlations, to_integers(breaks))
        has_room = _test(own, correlations[1], out)
        load_terms(model, own_terms)
        _place_breaks(own, breaks, z, search.level, batch.fits, found)

        out[BREAKS] = where(tied & search.correlated, INF, where(has_room, breaks, NAN))
        out[SHORTEST] = shortest
        out[RATE], out[SIGN] = per_step(likelihood, z)
        store_rows(found.statistics, batch.fits, 0, out)
        store_rows(found.criteria, batch.fits, 0, criteria)
        for regime in range(extremes.size):
            to_units(own_terms, unit, extremes[regime])
            store_rows(found.extremes, batch.fits, regime * extremes.width, extremes[regime])
    return 0
