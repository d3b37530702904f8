"""How many breaks a series has, and the test of whether it has any.

The number of breaks m has the least of Schwarz's criterion, with their places counted (Yao 1988):

    n·log(squares) + m·(rank + 1)·log n.

Under AR(1) errors the partitions are still those of least squares, and the first term falls with
each further break by the rise in `correlation.py`. The plain likelihood would not do: more breaks
drag its ρ down, which makes them look better still.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, is_number, maximum, minimum, splat, where
from ..._jit.views import Vector, copy, fill, part
from ..._kernels.math.elementary import INF, NAN, exp, log
from .correlation import compare_partitions, find_peak, set_correlation
from .scan import Stretch, scan_stretch
from .significance import search_pvalue
from .workspace import PVALUE, SUP_F, TESTED, Workspace, choose_edges, residual_df


@inlined
def _correlated_gain(work: Workspace, breaks: int) -> tuple[Lanes, Lanes]:
    """What this many breaks gain on one fewer, whose edges are at hand; and their z."""
    copy(work.edges, work.fewer)
    choose_edges(work, splat(breaks))
    df = residual_df(work, splat(breaks))
    found = compare_partitions(work.likelihood, work.edges, work.fewer, df)
    return found.rise, found.z


@kernel
def choose_breaks(work: Workspace, wanted: int, criteria: Vector, correlations: Vector) -> Lanes:
    """Fill the criterion and the z of each number of breaks. Returns the one chosen, or NaN."""
    series = work.likelihood.series
    tails = work.partitions.tails
    penalty = (series.rank + 1.0) * log(series.count)
    criteria[0] = least = splat(0.0)
    fill(correlations, 0.0)
    if work.correlated:
        choose_edges(work, splat(0.0))
        none = part(work.edges, 0, 0)
        df = residual_df(work, splat(0.0))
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
def judge_one_break(work: Workspace, one_break_z: Lanes, out: Vector) -> Mask:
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
