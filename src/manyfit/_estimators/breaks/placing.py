"""The chosen breaks' rows as they were given, with their intervals."""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Integers, Lanes, any_lane, maximum, minimum, sqrt, to_integers, where
from ..._jit.memory import own_element, store_cells
from ..._jit.views import fill
from ..._kernels.math.elementary import INF, NAN
from .correlation import fit_partition, set_correlation
from .extremes import find_extremes
from .scan import Stretch, scan_stretch
from .significance import plausible_rows
from .workspace import Found, Workspace, choose_edges, residual_df


@inlined
def _bound_break(
    work: Workspace, k: int, squares: Lanes, df: Lanes, level: float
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
    terms = work.terms
    kept = scan.plausible
    for regime in range(k - 1, k + 1):
        is_later = regime < k
        extremes = work.extremes[regime]
        find_extremes(series, whitening, stretch, kept, is_later, terms, scale, running, extremes)
    return minimum(edges[k], first), maximum(edges[k], last)


@kernel
def place_breaks(
    work: Workspace, breaks: Lanes, z: Lanes, level: float, fits: Integers, found: Found
) -> None:
    likelihood = work.likelihood
    edges = work.edges
    choose_edges(work, breaks)
    df = residual_df(work, breaks)
    if work.correlated:
        set_correlation(likelihood, z)
        df -= 1.0
    squares = fit_partition(likelihood, edges)[0]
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
