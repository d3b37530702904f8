"""The test statistics of eight simulated series at once, from their innovations.

They are written for clean null data, and so are several times quicker than the library's.
"""

import math
from typing import NamedTuple

from manyfit._jit.decorators import inlined, kernel
from manyfit._jit.lanes import Lanes, any_lane, fma, lane_max, minimum, splat, sqrt, where
from manyfit._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    copy,
    dot,
    new_matrix,
    new_triangle,
    new_vector,
    part,
)
from manyfit._kernels.linalg.triangular import eliminate, symmetric

FIXED, AIC, BIC, AUTOMATIC = range(4)  # how the lags are chosen


class Case(NamedTuple):
    """One null distribution."""

    kpss: bool
    trend: int  # the number of deterministic terms
    regressors: int
    rule: int
    rows: int
    lags: int  # the most, unless they are fixed


class Scratch(NamedTuple):
    columns: Matrix  # the powers of time, the regressors, and then the series
    changes: Vector
    products: Triangle
    factor: Triangle
    row: Vector


@kernel
def new_scratch(arena: Arena, case: Case) -> Scratch:
    size = case.trend + case.regressors + case.lags + 2
    return Scratch(
        new_matrix(arena, case.trend + case.regressors + 1, case.rows),
        new_vector(arena, case.rows),
        new_triangle(arena, size),
        new_triangle(arena, size),
        new_vector(arena, size),
    )


@kernel
def write_trend(case: Case, scratch: Scratch) -> None:
    """A constant and a centred line, which are orthogonal."""
    for j in range(case.trend):
        for t in range(case.rows):
            scratch.columns[j, t] = 1.0 if j == 0 else t - (case.rows - 1) / 2


@inlined
def _inner(a: Vector, b: Vector, size: int) -> Lanes:
    """As `dot`, in four chains, so that it does not wait on each sum."""
    first = second = third = fourth = splat(0.0)
    whole = size - size % 4
    for i in range(0, whole, 4):
        first = fma(a[i], b[i], first)
        second = fma(a[i + 1], b[i + 1], second)
        third = fma(a[i + 2], b[i + 2], third)
        fourth = fma(a[i + 3], b[i + 3], fourth)
    for i in range(whole, size):
        first = fma(a[i], b[i], first)
    return (first + second) + (third + fourth)


@inlined
def _accumulate(steps: Vector, walk: Vector) -> None:
    total = splat(0.0)
    for t in range(walk.size):
        total += steps[t]
        walk[t] = total


@kernel
def _factor(factor: Triangle, size: int) -> Lanes:
    """Cholesky's, in place. Returns the last pivot. An empty column is left out."""
    pivot = splat(0.0)
    for j in range(size):
        pivot = eliminate(factor, factor[j], j)
        factor[j, j] = where(pivot > 0.0, 1.0 / sqrt(pivot), 0.0)
    return pivot


@kernel
def _to_residuals(scratch: Scratch) -> None:
    """Of the last column on all the others."""
    columns = scratch.columns
    factor = scratch.factor
    last = columns.size - 1
    for j in range(columns.size):
        for k in range(j + 1):
            factor[j, k] = _inner(columns[j], columns[k], columns.width)
    _factor(factor, columns.size)
    coef = factor[last]
    for j in range(last - 1, -1, -1):
        coef[j] *= factor[j, j]
        add_multiple(-coef[j], factor[j], coef, j)
        add_multiple(-coef[j], columns[j], columns[last], columns.width)


@kernel
def _sum_products(scratch: Scratch, trend: int, lags: int) -> None:
    """Of the trend, the last level, the change and its lags, over the rows that have them all.

    Each lag's sum is the one before, with a row added at one end and dropped at the other.
    """
    columns = scratch.columns
    changes = scratch.changes
    products = scratch.products
    level = columns[columns.size - 1]
    start = lags + 1
    stop = changes.size
    rows = stop - start
    last_level = part(level, start - 1, stop - 1)
    change = trend + 1
    products[trend, trend] = _inner(last_level, last_level, rows)
    for j in range(trend):
        power = part(columns[j], start, stop)
        products[trend, j] = _inner(power, last_level, rows)
        for k in range(j + 1):
            products[j, k] = _inner(power, part(columns[k], start, stop), rows)
    if trend == 2:
        products[change, 1] = _inner(
            part(columns[1], start, stop), part(changes, start, stop), rows
        )
    products[change, trend] = _inner(last_level, part(changes, start, stop), rows)
    for lag in range(lags + 1):
        row = products[change + lag]
        lagged = part(changes, start - lag, stop - lag)
        row[change] = _inner(lagged, part(changes, start, stop), rows)
        if trend:
            row[0] = level[stop - 1 - lag] - level[start - 1 - lag]
        if lag == 0:
            continue
        before = products[change + lag - 1]
        gained = changes[start - lag]
        lost = changes[stop - lag]
        for k in range(1, lag + 1):
            ends = gained * changes[start - k] - lost * changes[stop - k]
            row[change + k] = before[change + k - 1] + ends
        ends = gained * level[start - 1] - lost * level[stop - 1]
        row[trend] = before[trend] + before[change] + ends
        if trend == 2:
            ends = gained * columns[1, start] - lost * (columns[1, stop - 1] + 1.0)
            row[1] = before[1] + before[0] + ends


@kernel
def _best_lags(scratch: Scratch, trend: int, lags: int, rule: int) -> Lanes:
    """Those with the least rows·log(RSS) + penalty·lags."""
    factor = scratch.factor
    change = trend + 1
    last = change + lags
    for j in range(last + 1):
        source = change if j == last else j + (j >= change)
        for k in range(j):
            factor[j, k] = symmetric(scratch.products, source, k + (k >= change))
        factor[j, j] = scratch.products[source, source]
    rss = _factor(factor, last + 1)

    rows = scratch.changes.size - 1 - lags
    growth = math.exp((2.0 if rule == AIC else math.log(rows)) / rows)
    best = splat(lags)
    least = rss
    for lag in range(lags - 1, -1, -1):
        rss = fma(factor[last, change + lag], factor[last, change + lag], rss)
        least *= growth
        best = where(rss <= least, lag, best)
        least = minimum(least, rss)
    return best


@kernel
def _t_ratio(scratch: Scratch, trend: int, lags: int, chosen: Lanes) -> Lanes:
    """Of the last level, with the chosen lags and all the rows that those allow."""
    factor = scratch.factor
    row = scratch.row
    changes = scratch.changes
    most = int(lane_max(chosen)[0])
    level = trend + most  # the columns are the trend, the lags, the level and the change
    for j in range(level + 2):
        source = j if j < trend else j + 2 if j < level else j - most
        for k in range(j + 1):
            other = k if k < trend else k + 2 if k < level else k - most
            factor[j, k] = symmetric(scratch.products, source, other)

    for t in range(int(-lane_max(-chosen)[0]) + 1, lags + 1):
        for j in range(trend):
            row[j] = scratch.columns[j, t]
        for lag in range(1, most + 1):
            row[trend + lag - 1] = changes[max(t - lag, 0)]
        row[level] = scratch.columns[scratch.columns.size - 1, t - 1]
        row[level + 1] = changes[t]
        for j in range(level + 2):
            add_multiple(where(chosen < t, row[j], 0.0), row, factor[j], j + 1)
    for lag in range(1, most + 1):
        j = trend + lag - 1
        factor[j, j] = where(chosen < lag, 0.0, factor[j, j])

    rss = _factor(factor, level + 2)
    df = changes.size - 2 - trend - 2.0 * chosen
    return factor[level + 1, level] * sqrt(df / rss)


@kernel
def _dickey_fuller(case: Case, innovations: Vector, scratch: Scratch) -> Lanes:
    """Of a random walk, or of its residuals on other walks."""
    columns = scratch.columns
    for j in range(case.regressors + 1):
        steps = part(innovations, j * case.rows, (j + 1) * case.rows)
        _accumulate(steps, columns[case.trend + j])
    trend = case.trend
    if case.regressors:
        _to_residuals(scratch)
        trend = 0
    level = columns[columns.size - 1]
    scratch.changes[0] = 0.0
    for t in range(1, case.rows):
        scratch.changes[t] = level[t] - level[t - 1]
    _sum_products(scratch, trend, case.lags)
    chosen = splat(case.lags)
    if case.rule != FIXED:
        chosen = _best_lags(scratch, trend, case.lags, case.rule)
    return _t_ratio(scratch, trend, case.lags, chosen)


@kernel
def _automatic_lags(residuals: Vector, most: int) -> Lanes:
    """Those of Hobijn, Franses and Ooms (2004)."""
    rows = residuals.size
    total = dot(residuals, residuals, rows)
    moment = splat(0.0)
    for lag in range(1, int(rows ** (2 / 9)) + 1):
        product = 2.0 * _inner(residuals, part(residuals, lag, rows), rows - lag)
        total += product
        moment += lag * product
    cube = 1.1447**3 * rows * (moment / total) * (moment / total)
    chosen = splat(0.0)
    for lag in range(1, most + 1):
        if not any_lane(cube >= lag**3):
            break
        chosen = where(cube >= lag**3, lag, chosen)
    return chosen


@kernel
def _kpss(case: Case, innovations: Vector, scratch: Scratch) -> Lanes:
    """With partial sums S and l lags, Bartlett's variance is 2(ΣSₜ² − ΣSₜSₜ₊ₗ₊₁) / n(l + 1)."""
    rows = case.rows
    residuals = scratch.columns[case.trend]
    copy(innovations, residuals)
    _to_residuals(scratch)
    chosen = splat(case.lags) if case.rule == FIXED else _automatic_lags(residuals, case.lags)
    sums = scratch.changes
    _accumulate(residuals, sums)
    squares = _inner(sums, sums, rows)
    shifted = splat(0.0)
    for lag in range(int(lane_max(chosen)[0]) + 1):
        if any_lane(chosen == lag):
            product = _inner(sums, part(sums, lag + 1, rows), rows - lag - 1)
            shifted = where(chosen == lag, product, shifted)
    return squares * (chosen + 1.0) / (2.0 * rows * (squares - shifted))


@kernel
def statistic(case: Case, innovations: Vector, scratch: Scratch) -> Lanes:
    """Signed so that low values reject."""
    if case.kpss:
        return -_kpss(case, innovations, scratch)
    return _dickey_fuller(case, innovations, scratch)
