"""The partitions with the least squares of all, by dynamic programming (Bai and Perron 2003).

With S(i, j) the squares about the fit of rows i to j − 1 alone, the least for the rows from i on is

    T₀(i) = S(i, n)      Tₘ(i) = min over j of S(i, j) + Tₘ₋₁(j)

with m more breaks. Each S(i, ·) takes one pass and is used at once, so memory grows only as n.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, fma, lane_max, minimum, splat, where
from ..._jit.views import Arena, Ints, Matrix, Vector, copy, fill, new_matrix, new_vector
from ..._kernels.math.elementary import INF
from .series import Running, Series, add_row, added_squares, restart


class Partitions(NamedTuple):
    tails: Matrix  # T. It is infinite where no regime may start, or there is no room
    squares: Vector  # S(i, ·) for one i. It is infinite where a regime would be too short


@inlined
def new_partitions(arena: Arena, most: int, capacity: int) -> Partitions:
    return Partitions(new_matrix(arena, most + 1, capacity), new_vector(arena, capacity))


@inlined
def _least(values: Lanes) -> int:
    return int(-lane_max(-values)[0])


@kernel
def _fit_from(
    series: Series, first: Lanes, stop: int, shortest: Lanes, running: Running, squares: Vector
) -> None:
    """S(first, j), for j up to `stop`."""
    restart(running)
    total = splat(0.0)
    for i in range(_least(first), stop):
        copy(series.rows[i], running.row)
        error, weight = add_row(running, where(first <= i, 1.0, 0.0))
        total = fma(weight * error, error, total)
        squares[i + 1] = where(first + shortest <= i + 1, total, INF)


@inlined
def _fit_to_end(series: Series, shortest: Lanes, running: Running, tails: Vector) -> None:
    restart(running)
    total = splat(0.0)
    for i in range(series.rows.size - 1, -1, -1):
        copy(series.rows[i], running.row)
        total += added_squares(running, splat(1.0))
        may_start = (series.distances[i] > 0.0) & (series.count - shortest >= i)
        tails[i] = where(may_start, total, INF)


@kernel
def find_tails(
    series: Series, shortest: Lanes, running: Running, found: Partitions, stop: Ints
) -> None:
    """Regimes have at least `shortest` rows. Tₘ(0) is then the least squares with m breaks."""
    tails, squares = found
    most = tails.size - 1
    rows = series.rows.size
    for breaks in range(tails.size):
        fill(tails[breaks], INF)
    _fit_to_end(series, shortest, running, tails[0])
    margin = _least(shortest)
    for first in range(rows - 2 * margin, -1, -1):
        levels = most if first == 0 else most - 1
        if stop[0] or not levels > 0 or 0 < first < margin:
            continue
        _fit_from(series, splat(first), rows - margin, shortest, running, squares)
        for breaks in range(1, levels + 1):
            later = tails[breaks - 1]
            least = splat(INF)
            for j in range(first + margin, rows - breaks * margin + 1):
                least = minimum(least, squares[j] + later[j])
            tails[breaks, first] = where(series.distances[first] > 0.0, least, INF)


@kernel
def find_edges(
    series: Series,
    shortest: Lanes,
    breaks: Lanes,
    running: Running,
    found: Partitions,
    edges: Vector,
) -> None:
    """The best partition with so many breaks, from its end: the count, each break, then zeros."""
    tails, squares = found
    last = series.rows.size - _least(shortest)
    first = splat(0.0)
    fill(edges, 0.0)
    edges[0] = series.count
    for level in range(tails.size - 1, 0, -1):
        wanted = breaks >= level
        if not any_lane(wanted):
            continue
        _fit_from(series, first, last, shortest, running, squares)
        least = splat(INF)
        for j in range(_least(first) + 1, last + 1):
            total = squares[j] + tails[level - 1, j]
            better = wanted & (total < least)
            least = where(better, total, least)
            edges[level] = where(better, j, edges[level])
        first = edges[level]
