"""Local polynomials on a line. Each lane takes one point, and all lanes share the rows.

A tricube weight moves with its point, so nothing carries over from one window to the next, and
the time goes into sums of powers. Those are the moments that the Cholesky solver takes.
"""

from typing import NamedTuple

from .elementary import NAN
from .jit import entry, inlined
from .lanes import WIDTH, Lanes, fma, greatest, maximum, splat, sqrt, where
from .memory import next_eight, put_floats, take_floats, take_ints
from .model import bilinear
from .triangular import solve_lower, solve_upper
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Matrix,
    Table,
    Triangle,
    new_ints,
    new_matrix,
    new_table,
    new_triangle,
    overdrawn,
)

_X, _Y, _WEIGHT, _VARIANCE = range(4)
_RESOLVED = 1e-11  # a power is dropped if the lower ones leave less than this share of it


class Smoothing(NamedTuple):
    """Tables have a row per series, or one for all. `x` and `at` ascend, with NaN last."""

    x: Table
    y: Table
    weights: Table  # precisions
    trust: Table  # robustness weights
    at: Table
    span: float
    degree: int


class Smoothed(NamedTuple):
    value: Table
    variance: Table  # per unit of residual variance
    influence: Table  # on the value, of a row of unit weight at the point itself


@inlined
def _own(table: Table, series: int) -> Floats:
    return table[series if table.size > 1 else 0]


@inlined
def _usable_rows(job: Smoothing, series: int, rows: Table) -> int:
    x = _own(job.x, series)
    y = job.y[series]
    weights = _own(job.weights, series)
    trust = _own(job.trust, series)
    count = 0
    for i in range(x.size):
        if x[i] == x[i] and y[i] == y[i] and weights[i] > 0.0:
            rows[_X, count], rows[_Y, count] = x[i], y[i]
            rows[_WEIGHT, count] = weights[i] * trust[i]
            rows[_VARIANCE, count] = weights[i] * trust[i] ** 2
            count += 1
    return count


@inlined
def _nearest(x: Floats, count: int, size: int, point: float) -> int:
    """The first of the `size` rows nearest the point."""
    low, high = 0, count - size
    while low < high:
        middle = (low + high) >> 1
        low, high = (
            (middle + 1, high) if point - x[middle] > x[middle + size] - point else (low, middle)
        )
    return low


@inlined
def _sum_powers(
    rows: Table,
    start: int,
    stop: int,
    point: Lanes,
    radius: Lanes,
    centre: Lanes,
    scale: Lanes,
    level: Lanes,
    sums: Matrix,
) -> None:
    """Σ w uᵏ, Σ w uᵏ y, and Σ uᵏ times the variance of w y."""
    zero, reach = splat(0.0), 1.0 / radius
    w0 = w1 = w2 = w3 = w4 = y0 = y1 = y2 = v0 = v1 = v2 = v3 = v4 = zero
    for i in range(start, stop):
        distance, u = abs(rows[_X, i] - point) * reach, (rows[_X, i] - centre) * scale
        room = maximum(fma(-distance * distance, distance, 1.0), 0.0)
        kernel = room * room * room
        u = where(kernel > 0.0, u, 0.0)
        w = kernel * rows[_WEIGHT, i]
        v = kernel * kernel * rows[_VARIANCE, i]
        y = rows[_Y, i] - level
        square = u * u
        wu, wuu, vuu = w * u, w * square, v * square
        w0, w1, w2, w3, w4 = w0 + w, w1 + wu, w2 + wuu, fma(wuu, u, w3), fma(wuu, square, w4)
        y0, y1, y2 = fma(w, y, y0), fma(wu, y, y1), fma(wuu, y, y2)
        v0, v1, v2, v3, v4 = v0 + v, fma(v, u, v1), v2 + vuu, fma(vuu, u, v3), fma(vuu, square, v4)
    for k, value in enumerate((w0, w1, w2, w3, w4, y0, y1, y2, zero, zero, v0, v1, v2, v3, v4)):
        sums[k // 5, k % 5] = value


@inlined
def _solve(sums: Matrix, u: Lanes, lower: Triangle, spread: Triangle) -> tuple[Lanes, Lanes, Lanes]:
    """The value at u, its variance and its influence."""
    point = sums[3]
    for j in range(lower.size):
        row, point[j] = lower[j], point[j - 1] * u if j else splat(1.0)
        for k in range(j + 1):
            row[k], spread[j, k] = sums[0, j + k], sums[2, j + k]
        pivot = row[j] - solve_lower(lower, row, row, j)
        row[j] = where(pivot > _RESOLVED * row[j], 1.0 / sqrt(pivot), 0.0 if j else NAN)
    influence, value = solve_lower(lower, point, point, lower.size), splat(0.0)
    solve_upper(lower, point, lower.size)
    for j in range(lower.size):
        value = fma(point[j], sums[1, j], value)
    return value, bilinear(spread, point, point), influence


@entry
def smooth(
    arena: Arena,
    job: Smoothing,
    first_series: int,
    stop_series: int,
    first: int,
    stop: int,
    out: Smoothed,
) -> int:
    """Points `first` to `stop` of these series. The outputs start as NaN."""
    rows = new_table(arena, 4, job.x.width)
    sums = new_matrix(arena, 4, 5)
    starts = new_ints(arena, WIDTH)
    lower, spread = new_triangle(arena, job.degree + 1), new_triangle(arena, job.degree + 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for series in range(first_series, stop_series):
        count, x, at = _usable_rows(job, series, rows), rows[_X], _own(job.at, series)
        size = min(max(int(job.span * count + 1e-10), job.degree + 2), count)
        for position in range(first, stop if count > job.degree else first, WIDTH):
            places = next_eight(position, stop)
            point = take_floats(at, places)
            for lane in range(WIDTH):
                starts[lane] = _nearest(x, count, size, point[lane])
            start = take_ints(starts, places - position)
            low, high = take_floats(x, start), take_floats(x, start + (size - 1))
            radius = maximum(maximum(point - low, high - point) * max(job.span, 1.0), 1e-300)
            begin, end = -greatest(0 - start), greatest(start) + size
            while begin > 0 and x[begin - 1] == x[begin]:  # ties at the point itself all count
                begin -= 1
            while end < count and x[end] == x[end - 1]:
                end += 1
            centre, scale = 0.5 * low + 0.5 * high, where(high > low, 2.0 / (high - low), 0.0)
            level = take_floats(rows[_Y], start + size // 2)
            _sum_powers(rows, begin, end, point, radius, centre, scale, level, sums)
            value, variance, influence = _solve(sums, (point - centre) * scale, lower, spread)
            put_floats(out.value[series], places, value + level)
            put_floats(out.variance[series], places, variance)
            put_floats(out.influence[series], places, influence)
    return 0
