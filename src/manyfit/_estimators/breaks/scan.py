"""One break at each row of a stretch: the squares that it leaves, and how alike its neighbours are.

The errors may be AR(1). Whitening then takes s·(row − r·last row), so a break's first row belongs
to both regimes. With e and h that row's error and leverage under the later rows' fit, and e′ and h′
those of the row before it under the earlier rows' fit, it adds to the squares of those two fits

    s²·(e − r·e′)² / (1 + s²·(h + r²·h′)).

Moving the break past a row turns the space that it fits by one angle θ. Its step is −log cos²θ,
which is log(1 + d·h) summed over the row's leverages on the two sides. Here d is the squared length
of the row's whitened indicator. That is exact for independent errors, and else to first order.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, fma, maximum, splat, where
from ..._jit.views import Arena, Vector, copy, fill, new_vector
from ..._kernels.math.elementary import INF, log
from .series import Running, Series, added_squares, rank_so_far, restart, try_row


class Filter(NamedTuple):
    """For each row. They are 0 and 1 for independent errors."""

    links: Vector  # r, its correlation with the row before
    scales: Vector  # s = 1/√(1 − r²)


class Scan(NamedTuple):
    """For a break at each row."""

    squares: Vector
    steps: Vector  # to the next row
    ranks: Vector  # of the two regimes together
    errors: Vector  # e′
    leverages: Vector  # h′
    plausible: Vector  # 1 where `plausible_rows` keeps it, and else 0


class Stretch(NamedTuple):
    """The rows from `first` up to `stop`, of which a break must leave `shortest` on each side."""

    first: Lanes
    stop: Lanes
    shortest: Lanes


class Best(NamedTuple):
    row: Lanes
    squares: Lanes
    unbroken: Lanes  # the squares without a break
    tested: Lanes  # the most coefficients that a break adds


@inlined
def new_filter(arena: Arena, capacity: int) -> Filter:
    return Filter(new_vector(arena, capacity), new_vector(arena, capacity))


@inlined
def new_scan(arena: Arena, capacity: int) -> Scan:
    return Scan(
        squares=new_vector(arena, capacity),
        steps=new_vector(arena, capacity),
        ranks=new_vector(arena, capacity),
        errors=new_vector(arena, capacity),
        leverages=new_vector(arena, capacity),
        plausible=new_vector(arena, capacity),
    )


@inlined
def make_independent(whitening: Filter) -> None:
    fill(whitening.links, 0.0)
    fill(whitening.scales, 1.0)


@inlined
def may_break(series: Series, stretch: Stretch, i: int) -> Mask:
    has_room = (stretch.first + stretch.shortest <= i) & (stretch.stop - stretch.shortest >= i)
    return has_room & (series.distances[i] > 0.0)


@inlined
def whiten(series: Series, i: int, neighbour: int, link: Lanes, scale: Lanes, row: Vector) -> None:
    for j in range(row.size):
        row[j] = scale * fma(-link, series.rows[neighbour, j], series.rows[i, j])


@kernel
def add_whitened(
    series: Series, whitening: Filter, stretch: Stretch, i: int, by_next: bool, running: Running
) -> Lanes:
    """Row i, whitened by the row before it, or by the next: AR(1) errors are the same in reverse.

    A row outside the stretch has no weight, and is no neighbour. Returns the squares' growth.
    """
    neighbour = min(i + 1, series.rows.size - 1) if by_next else max(i - 1, 0)
    pair = max(i, neighbour)
    is_paired = stretch.stop > i + 1 if by_next else stretch.first < i
    link = where(is_paired, whitening.links[pair], 0.0)
    whiten(series, i, neighbour, link, where(is_paired, whitening.scales[pair], 1.0), running.row)
    return added_squares(running, where((stretch.first <= i) & (stretch.stop > i), 1.0, 0.0))


@kernel
def _try_unwhitened(series: Series, i: int, running: Running) -> tuple[Lanes, Lanes]:
    copy(series.rows[i], running.row)
    return try_row(running)


@inlined
def _indicator_squares(series: Series, whitening: Filter, i: int) -> Lanes:
    following = min(i + 1, series.rows.size - 1)
    spill = whitening.links[following] * whitening.scales[following]
    return fma(spill, spill, whitening.scales[i] * whitening.scales[i])


@kernel
def scan_stretch(
    series: Series, whitening: Filter, stretch: Stretch, running: Running, scan: Scan
) -> Best:
    """A pass forwards leaves the earlier regime's part, and one backwards completes it."""
    restart(running)
    unbroken = splat(0.0)
    for i in range(series.rows.size):
        scan.squares[i] = unbroken
        scan.ranks[i] = rank_so_far(running)
        scan.errors[i], scan.leverages[i] = _try_unwhitened(series, max(i - 1, 0), running)
        scan.steps[i] = _try_unwhitened(series, i, running)[1]
        unbroken += add_whitened(series, whitening, stretch, i, False, running)
    rank = rank_so_far(running)

    restart(running)
    later = splat(0.0)
    row = splat(0.0)
    least = splat(INF)
    tested = splat(1.0)
    for i in range(series.rows.size - 1, -1, -1):
        error, leverage = _try_unwhitened(series, i, running)
        link = whitening.links[i]
        precision = whitening.scales[i] * whitening.scales[i]
        jump = fma(-link, scan.errors[i], error)
        variance = fma(precision, fma(link * link, scan.leverages[i], leverage), 1.0)
        scan.squares[i] += later + precision * jump * jump / variance
        length = _indicator_squares(series, whitening, i)
        scan.steps[i] = log(fma(length, scan.steps[i], 1.0) * fma(length, leverage, 1.0))
        later += add_whitened(series, whitening, stretch, i, False, running)

        allowed = may_break(series, stretch, i)
        better = allowed & (scan.squares[i] <= least)
        row = where(better, i, row)
        least = where(better, scan.squares[i], least)
        added = scan.ranks[i] + rank_so_far(running) - rank
        tested = maximum(tested, where(allowed, added, 0.0))
    return Best(row, least, unbroken, tested)
