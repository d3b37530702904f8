"""The restricted likelihood of an AR(1) correlation, from sums that are taken once.

With Σ the errors' correlation matrix and rss the whitened residuals' sum of squares, its log is
    −½ (df_resid·log rss + log |Σ| + log |XᵀΣ⁻¹X|)  and a constant.

With r the correlation of a row z and the one before it, the whitened cross-products are
    ½(zzᵀ at both ends) + ¼ Σ (k·ddᵀ + ssᵀ/k),  k = (1 + r) / (1 − r),
where d and s are the pair's difference and sum. No term cancels another, and pairs at one distance
share their k, so the rows need not be visited again.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, fma, minimum, splat, sqrt, where
from ..._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    as_triangle,
    cells,
    copy,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    part,
)
from ..._kernels.linalg.triangular import add_square, eliminate
from ..._kernels.math.elementary import INF, LOG_2, log, multiply_in
from ..._kernels.refit.resident import EXTRA, RESIDUAL, Resident
from ..._kernels.serial.ar1 import correlation_across

_MOST_POOLS = 12  # distinct distances that are summed; pairs further apart are rare, and stay apart


class Pairs(NamedTuple):
    """Neighbouring rows of [basis | residual], singly or pooled by their distance."""

    distances: Vector
    counts: Vector  # 0 where a lane has no such pair
    differences: Matrix  # (pair, column), or for a pool (pool, cell of Σ ddᵀ)
    sums: Matrix


class Likelihood(NamedTuple):
    pooled: Pairs
    single: Pairs
    ends: Triangle
    lower: Triangle  # the factor of the cross-products at the last correlation tried


@inlined
def _new_pairs(arena: Arena, count: int, width: int) -> Pairs:
    distances = new_vector(arena, count)
    counts = new_vector(arena, count)
    return Pairs(
        distances, counts, new_matrix(arena, count, width), new_matrix(arena, count, width)
    )


@inlined
def new_likelihood(arena: Arena, terms: int, capacity: int) -> Likelihood:
    size = terms + 1
    pooled = _new_pairs(arena, _MOST_POOLS, size * (size + 1) // 2)
    single = _new_pairs(arena, capacity, size)
    return Likelihood(pooled, single, new_triangle(arena, size), new_triangle(arena, size))


@inlined
def _leading(pairs: Pairs, count: int) -> Pairs:
    return Pairs(part(pairs.distances, 0, count), pairs.counts, pairs.differences, pairs.sums)


@inlined
def _pair_rows(rows: Resident, room: Likelihood) -> Pairs:
    """Pair each row with the one before it, and sum the two ends. The first has no pair."""
    distances = rows.data[EXTRA]
    pairs = room.single
    size = room.ends.size
    first, last = room.pooled.sums[0], room.pooled.sums[1]  # borrowed, before any pool is filled
    for j in range(size):
        column = rows.basis[j] if j < size - 1 else rows.data[RESIDUAL]
        start = before = splat(0.0)
        for i in range(column.size):
            pairs.differences[i, j] = column[i] - before
            pairs.sums[i, j] = column[i] + before
            start = where(distances[i] == INF, column[i], start)
            before = where(distances[i] > 0.0, column[i], before)
        first[j] = start
        last[j] = before
    fill(cells(room.ends), 0.0)
    add_square(splat(0.5), first, room.ends)
    add_square(splat(0.5), last, room.ends)
    for i in range(distances.size):
        pairs.distances[i] = where(distances[i] > 0.0, distances[i], INF)
    return _leading(pairs, distances.size)


@inlined
def _pool_nearest(pairs: Pairs, pooled: Pairs, k: int, size: int) -> bool:
    """Move the nearest pairs into pool k, leaving infinite distances. False if none is left."""
    nearest = splat(INF)
    count = splat(0.0)
    for i in range(pairs.distances.size):
        nearest = minimum(nearest, pairs.distances[i])
    pooled.distances[k] = nearest
    if not any_lane(nearest < INF):
        return False
    fill(pooled.differences[k], 0.0)
    fill(pooled.sums[k], 0.0)
    for i in range(pairs.distances.size):
        member = (pairs.distances[i] == nearest) & (nearest < INF)
        if any_lane(member):
            weight = where(member, 1.0, 0.0)
            add_square(weight, pairs.differences[i], as_triangle(pooled.differences[k], size))
            add_square(weight, pairs.sums[i], as_triangle(pooled.sums[k], size))
            pairs.distances[i] = where(member, INF, pairs.distances[i])
            count += weight
    pooled.counts[k] = count
    return True


@kernel
def reduce_rows(rows: Resident, room: Likelihood) -> Likelihood:
    """The rows are scaled by their weights' roots, and EXTRA holds their distances."""
    pairs = _pair_rows(rows, room)
    pools = 0
    left = 0
    while pools < _MOST_POOLS and _pool_nearest(pairs, room.pooled, pools, room.ends.size):
        pools += 1
    for i in range(pairs.distances.size):
        distance = pairs.distances[i]
        if any_lane(distance < INF):
            pairs.distances[left] = distance
            pairs.counts[left] = where(distance < INF, 1.0, 0.0)
            copy(pairs.differences[i], pairs.differences[left])
            copy(pairs.sums[i], pairs.sums[left])
            left += 1
    return Likelihood(_leading(room.pooled, pools), _leading(pairs, left), room.ends, room.lower)


@inlined
def _weigh(pairs: Pairs, i: int, rate: Lanes, sign: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """k/4, 1/4k, and the pairs' part of the log determinant."""
    correlation, share = correlation_across(pairs.distances[i], rate, sign)
    larger = (1.0 + abs(correlation)) * (1.0 + abs(correlation)) / share
    large = 0.25 * larger
    small = 0.25 / larger
    used = pairs.counts[i] > 0.0
    return (
        where(used, where(correlation < 0.0, small, large), 0.0),
        where(used, where(correlation < 0.0, large, small), 0.0),
        where(used, pairs.counts[i] * log(share), 0.0),
    )


@kernel
def log_likelihood(
    sums: Likelihood, basis: Triangle, df_resid: Lanes, rate: Lanes, sign: Lanes
) -> tuple[Lanes, Lanes]:
    """Up to a constant, with the whitened residuals' sum of squares.

    `basis` is the model's triangle, whose diagonal says which terms are in the fit.
    """
    lower = sums.lower
    total = cells(sums.lower)
    log_det = splat(0.0)
    copy(cells(sums.ends), total)
    for k in range(sums.pooled.distances.size):
        apart, together, logs = _weigh(sums.pooled, k, rate, sign)
        add_multiple(apart, sums.pooled.differences[k], total, total.size)
        add_multiple(together, sums.pooled.sums[k], total, total.size)
        log_det += logs
    for i in range(sums.single.distances.size):
        apart, together, logs = _weigh(sums.single, i, rate, sign)
        add_square(apart, sums.single.differences[i], lower)
        add_square(together, sums.single.sums[i], lower)
        log_det += logs
    pivots = (splat(1.0), splat(0.0))
    terms = basis.size
    for j in range(terms):
        fitted = basis[j, j] > 0.0
        pivot = eliminate(lower, lower[j], j)
        lower[j, j] = where(fitted, 1.0 / sqrt(pivot), 0.0)
        pivots = multiply_in(pivots, where(fitted, pivot, 1.0))
    rss = eliminate(lower, lower[terms], terms)
    log_det += fma(pivots[1], LOG_2, log(pivots[0]))
    return -0.5 * fma(df_resid, log(rss), log_det), rss
