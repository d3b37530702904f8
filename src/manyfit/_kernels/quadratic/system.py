"""A fit's cross-products with its columns centred and of length 1, and results from them."""

import math
from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Integers,
    Lanes,
    Mask,
    choose,
    fma,
    maximum,
    splat,
    splat_int,
    sqrt,
    union,
    where,
)
from ..._jit.memory import load_cells, load_rows, next_eight, store_rows, take_ints
from ..._jit.views import (
    Arena,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    dot,
    fill,
    new_triangle,
    new_vector,
    part,
    rescale,
)
from ..batch.problems import Work
from ..batch.results import (
    CENTRED,
    EXPLAINED,
    FAILED,
    LEVEL,
    NOBS,
    NOT_CONVERGED,
    RANK_SHIFT,
    RESIDUAL_NORM,
    Results,
    Solution,
    store_fits,
)
from ..inference.model import Model, bilinear, load_model, recover_lower
from ..linalg.qr import absorb_row
from ..linalg.triangular import solve_lower
from ..math.elementary import INF, NAN, log, reciprocal_scale

_ROUNDING = 1e-15  # of a column's mean: a spread under that is none
_CANCELLED = 1e-13  # the share of a sum of squares under which a pivot is rounding


class Standard(NamedTuple):
    """Each has a place for every regressor, and then for y."""

    root: Triangle  # L, with LLᵀ the cross-products, and its diagonal as it is
    means: Vector  # zero without an intercept
    units: Vector  # the columns' lengths, or 1 for one of zeros
    sizes: Vector  # the sum of the weights, the number of rows, and y's sum of squares
    lower: Triangle  # of [1 | X | y], before any of that
    origin: Vector  # of those
    spare: Vector
    intercept: bool


class Ledger(NamedTuple):
    """Least squares with an intercept, and where the results go."""

    squares: Results
    folds: Table  # for each position of the work, each fold's products; or no columns
    results: Results
    statistics: Table


TOTAL_WEIGHT, ROW_COUNT, TOTAL_SQUARES = range(3)


@inlined
def new_standard(arena: Arena, regressors: int, intercept: bool) -> Standard:
    size = regressors + 1
    root, lower = new_triangle(arena, size), new_triangle(arena, size + 1)
    means, units, sizes = new_vector(arena, size), new_vector(arena, size), new_vector(arena, 3)
    origin, spare = new_vector(arena, size + 1), new_vector(arena, size + 1)
    return Standard(root, means, units, sizes, lower, origin, spare, intercept)


@inlined
def fits_at(work: Work, position: int) -> Integers:
    places = next_eight(position, work.stop)
    return take_ints(work.fits, places) if work.fits.size else places


@kernel
def make_standard(system: Standard, noise: float) -> None:
    """From `lower`. A spread under `noise` times the distance from the origin is none."""
    root, lower, first = system.root, system.lower, system.lower[0, 0]
    system.sizes[TOTAL_WEIGHT] = first * first
    for j in range(root.size):
        row, mean = part(lower[j + 1], 1, j + 2), system.origin[j + 1] + lower[j + 1, 0] / first
        least = fma(noise, abs(lower[j + 1, 0]), _ROUNDING * abs(mean) * first)
        varies = ~(_length(row) <= least)
        for k in range(j + 1):
            root[j, k] = where(varies, row[k], 0.0)
        system.means[j], system.spare[j] = mean if system.intercept else splat(0.0), mean * first
    if not system.intercept:
        absorb_row(root, part(system.spare, 0, root.size), 0)
    for j in range(root.size):
        length = _length(root[j])
        system.units[j], system.sizes[TOTAL_SQUARES] = (
            where(length == 0.0, 1.0, length),
            length * length,
        )
        rescale(1.0 / system.units[j], root[j])


@inlined
def _length(row: Vector) -> Lanes:
    largest, total = splat(1e-300), splat(0.0)
    for k in range(row.size):
        largest = maximum(largest, abs(row[k]))
    scale = reciprocal_scale(largest)
    for k in range(row.size):
        total = fma(row[k] * scale, row[k] * scale, total)
    return sqrt(total) / scale


@kernel
def open_system(squares: Results, fits: Integers, model: Model, system: Standard) -> Integers:
    """Returns the flags of the fits that have failed."""
    flags, last = load_model(squares, fits, True, model), model.coef.size
    recover_lower(model, 0.0, system.lower)
    system.lower[last, last] = maximum(load_cells(squares.summary, fits, RESIDUAL_NORM), 0.0)
    copy(model.origin, system.origin)
    system.origin[last], system.sizes[ROW_COUNT] = (
        model.coef[0],
        load_cells(squares.summary, fits, NOBS),
    )
    make_standard(system, 1e-14)
    return flags & FAILED


@kernel
def factor_semidefinite(products: Triangle) -> None:
    """In place, with the diagonal as it is. A column that the earlier ones explain gets a zero."""
    for j in range(products.size):
        row, diagonal = products[j], products[j, j]
        pivot = diagonal - solve_lower(products, row, row, j)
        row[j] = where(pivot > _CANCELLED * diagonal, 1.0 / sqrt(pivot), 0.0 * pivot)
    for j in range(products.size):
        products[j, j] = where(products[j, j] > 0.0, 1.0 / products[j, j], products[j, j])


@inlined
def overflows(system: Standard) -> Mask:
    """Where the folds' plain products would."""
    found = system.units[0] < 0.0
    for j in range(system.units.size):
        found |= (system.units[j] > 1e140) | (system.units[j] < 1e-140)
    return found


@inlined
def count_folds(ledger: Ledger, system: Standard) -> int:
    return ledger.folds.width // cells(system.lower).size


@kernel
def hold_out(folds: Table, places: Integers, fold: int, system: Standard, held: Triangle) -> None:
    """The system of all other folds, and this one's products. They are about the same origin."""
    sums, size = cells(system.lower), cells(held).size
    fill(sums, 0.0)
    for other in range(folds.width // size):
        if other != fold:
            load_rows(folds, places, other * size, cells(held))
            add_multiple(1.0, cells(held), sums, size)
    load_rows(folds, places, fold * size, cells(held))
    factor_semidefinite(system.lower)
    make_standard(system, 1e-6)


@inlined
def to_terms(system: Standard, point: Vector, coef: Vector) -> None:
    """The intercept, or zero, and the slopes."""
    last = system.root.size - 1
    coef[0] = system.means[last]
    for j in range(last):
        coef[j + 1] = point[j] * (system.units[last] / system.units[j])
        coef[0] = fma(-coef[j + 1], system.means[j], coef[0])


@kernel
def held_out_error(system: Standard, point: Vector, held: Triangle) -> Lanes:
    """The mean squared error in a fold; 0 if it is empty."""
    miss, last = system.spare, held.size - 1
    to_terms(system, point, miss)
    miss[0], miss[last] = system.means[last - 1] - system.origin[last], -1.0
    for j in range(1, last):
        miss[0] = fma(miss[j], system.origin[j] - system.means[j - 1], miss[0])
    return where(held[0, 0] > 0.0, bilinear(held, miss, miss) / held[0, 0], 0.0)


@inlined
def find_misses(root: Triangle, point: Vector, misses: Vector) -> Lanes:
    """The residuals' orthonormal coordinates. Returns their sum of squares."""
    last = root.size - 1
    copy(root[last], misses)
    for j in range(last):
        add_multiple(-point[j], root[j], misses, j + 1)
    return dot(misses, misses, last + 1)


@kernel
def find_gradient(system: Standard, point: Vector, gradient: Vector) -> Lanes:
    """Xᵀ(y − Xb). Returns the share of y's squares that is left."""
    squares = find_misses(system.root, point, system.spare)
    for j in range(system.root.size - 1):
        gradient[j] = dot(system.root[j], system.spare, j + 1)
    return squares


@kernel
def store_point(
    system: Standard,
    point: Vector,
    solution: Solution,
    results: Results,
    fits: Integers,
    flags: Integers,
    values: Vector,
    statistics: Table,
) -> int:
    """A fit with no errors, whose rank counts the terms that are not zero."""
    last, summary = system.root.size - 1, solution.summary
    left = find_misses(system.root, point, system.spare)
    to_terms(system, point, solution.coef)
    fill(solution.stderr, NAN)
    summary[NOBS], summary[LEVEL] = system.sizes[ROW_COUNT], solution.coef[0]
    summary[RESIDUAL_NORM], summary[EXPLAINED] = sqrt(left) * system.units[last], NAN
    values[0] = where(system.sizes[TOTAL_SQUARES] == 0.0, NAN, 1.0 - left)
    rank = splat_int(int(system.intercept))
    for j in range(last):
        rank += choose(point[j] != 0.0, 1, 0)
    flags = choose(
        (flags & FAILED) != 0,
        flags & FAILED,
        flags | (rank << RANK_SHIFT) | CENTRED * system.intercept,
    )
    flags |= choose(~(left < INF) & ((flags & FAILED) == 0), NOT_CONVERGED, 0)
    for vector in (solution.coef, values, part(summary, LEVEL, EXPLAINED)):
        for k in range(vector.size):
            vector[k] = where((flags & FAILED) != 0, NAN, vector[k])
    store_fits(results, fits, solution, flags)
    store_rows(statistics, fits, 0, values)
    return union(flags)


@inlined
def information_criterion(system: Standard, deviance: Lanes, df: Lanes, bayesian: bool) -> Lanes:
    """With no spare rows the plain criteria would choose a saturated fit. The extended BIC is
    then used, up to half as many terms as rows.
    """
    rows, width = system.sizes[ROW_COUNT], system.root.size - 1
    wide, price = rows <= width + system.intercept, log(rows) if bayesian else splat(2.0)
    price += where(wide, 2.0 * math.log(max(width, 1)), 0.0)
    return where(wide & (2.0 * df > rows), INF, fma(price, df, deviance))


@inlined
def normal_deviance(system: Standard, left: Lanes) -> Lanes:
    """Fits that are perfect but for rounding tie."""
    return system.sizes[ROW_COUNT] * log(maximum(left, 100 * _CANCELLED))
