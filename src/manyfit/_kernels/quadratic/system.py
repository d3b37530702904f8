"""A fit's cross-products with its columns centred and of length 1, and results from them.

With LLᵀ the products of the standardised [X | y], the residuals of slopes b have the orthonormal
coordinates Lᵀ(−b, 1). So their squares and their gradient need no rows. A *point* is such a b.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    lane_numbers,
    maximum,
    minimum,
    splat,
    splat_int,
    sqrt,
    union,
    where,
)
from ..._jit.memory import load_cells, load_rows, next_eight, store_rows, take_ints
from ..._jit.views import (
    Arena,
    Ints,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    dot,
    fill,
    largest_size,
    new_triangle,
    new_vector,
    part,
    rescale,
)
from ..batch.problems import Work
from ..batch.results import (
    CENTRED,
    DOUBTFUL,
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
from ..inference.model import Model, load_model, recover_lower
from ..linalg.qr import absorb_row
from ..linalg.triangular import eliminate
from ..math.elementary import EPSILON, INF, NAN, reciprocal_scale
from ..ols.verdict import arithmetic_precision
from .recovery import is_lost, judge_recovery

MEAN_ROUNDING = 1e-15  # a column that varies by less than this share of its mean is constant
TRIANGLE_NOISE = 1e-14  # the same, for its distance from the origin
_CANCELLED = 1e-13  # the share of a sum of squares under which a pivot is rounding
_MOST_FOLD_CONDITION = 1e4  # past this the folds' cross-products would keep under 8 digits
_MOST_FOLD_LENGTH = 1e140  # of a column, for its products to stay in range
_LEAST_FOLD_LENGTH = 1e-140

# The places of `Standard.sizes`: Σw, the rows, y's sum of squares, and the last lane in use.
TOTAL_WEIGHT, ROW_COUNT, TOTAL_SQUARES, LAST_LANE = range(4)
R_SQUARED = 0  # the first statistic of every kernel that ends in `store_point`


class Standard(NamedTuple):
    """The standardised system. Its columns are the regressors, and then y."""

    root: Triangle  # L, with LLᵀ the cross-products, and its diagonal as it is
    means: Vector  # zero without an intercept
    units: Vector  # the columns' lengths, or 1 for one of zeros
    sizes: Vector
    lower: Triangle  # of [1 | X | y] as they are, measured from the origin
    origin: Vector  # of those columns
    scratch: Vector
    noise: Vector  # each column's rounding, as a share of its length
    intercept: bool
    stop: Ints  # its one element is set when the caller interrupts


class KernelTables(NamedTuple):
    """The tables that a kernel reads and writes."""

    squares: Results  # of least squares, always with an intercept
    careful: bool  # the fits are those that a first pass left DOUBTFUL
    folds: int
    table: Table  # for each position of the work: its triangles if careful, or its folds' products
    results: Results
    statistics: Table


@inlined
def new_standard(
    arena: Arena, regressors: int, intercept: bool, stop: Ints, has_triangles: bool
) -> Standard:
    size = regressors + 1
    root = new_triangle(arena, size * has_triangles)
    lower = new_triangle(arena, (size + 1) * has_triangles)
    means = new_vector(arena, size)
    units = new_vector(arena, size)
    sizes = new_vector(arena, 4)
    origin = new_vector(arena, size + 1)
    scratch = new_vector(arena, size + 1)
    noise = new_vector(arena, size)
    return Standard(root, means, units, sizes, lower, origin, scratch, noise, intercept, stop)


@inlined
def new_standard_for(arena: Arena, tables: KernelTables, stop: Ints) -> Standard:
    regressors = tables.squares.coef.width - 1
    return new_standard(arena, regressors, tables.results.coef.width > regressors, stop, True)


@inlined
def fits_at(work: Work, position: int) -> Integers:
    """The eight fits from this position of the work."""
    places = next_eight(position, work.stop)
    return take_ints(work.fits, places) if work.fits.size else places


@inlined
def places_at(work: Work, position: int) -> Integers:
    """Their rows in a table of the work alone."""
    return next_eight(position, work.stop) - work.first


@inlined
def last_lane(system: Standard) -> int:
    """Any later lanes only repeat its fit, so work that is done a lane at a time skips them."""
    return int(system.sizes[LAST_LANE][0])


@kernel
def repeat_last_lane(system: Standard, vector: Vector) -> None:
    lane = last_lane(system)
    for j in range(vector.size):
        vector[j] = where(lane_numbers() > lane, vector[j][lane], vector[j])


@inlined
def repeat_last_flags(system: Standard, flags: Integers) -> Integers:
    return choose(lane_numbers() > last_lane(system), flags[last_lane(system)], flags)


@inlined
def _centre_columns(system: Standard, noise: float) -> None:
    """Fill `root`, with columns scaled by powers of two that keep their squares in range.

    Those scales are left in `units`, and the scaled row of means in `scratch`.
    """
    lower = system.lower
    root_weight = lower[0, 0]
    for j in range(system.root.size):
        centred = part(lower[j + 1], 1, j + 2)
        offset = lower[j + 1, 0]
        mean = system.origin[j + 1] + offset / root_weight
        variation = largest_size(centred)
        rounding = fma(noise, abs(offset), MEAN_ROUNDING * abs(mean) * root_weight)
        constant = variation <= rounding
        size = variation if system.intercept else variation + abs(mean) * root_weight
        scale = reciprocal_scale(size)
        for k in range(j + 1):
            system.root[j, k] = where(constant, 0.0, centred[k] * scale)
        system.means[j] = mean if system.intercept else splat(0.0)
        system.scratch[j] = mean * scale * root_weight
        system.noise[j] = EPSILON * abs(system.scratch[j])
        system.units[j] = scale


@kernel
def make_standard(system: Standard, noise: float) -> None:
    """From `lower`. A column is constant if it varies by under `noise` times its offset."""
    root = system.root
    system.sizes[TOTAL_WEIGHT] = system.lower[0, 0] * system.lower[0, 0]
    _centre_columns(system, noise)
    if not system.intercept:  # the means go back in, as one more row
        absorb_row(root, part(system.scratch, 0, root.size), 0)
    arithmetic = arithmetic_precision(system.sizes[ROW_COUNT])
    for j in range(root.size):
        length = sqrt(dot(root[j], root[j], j + 1))
        empty = length == 0.0
        inverse = where(empty, 1.0, 1.0 / length)
        rescale(inverse, root[j])
        system.units[j] = where(empty, 1.0, length / system.units[j])
        system.noise[j] = where(empty, 0.0, system.noise[j] * inverse) + arithmetic
        if j == root.size - 1:
            system.sizes[TOTAL_SQUARES] = where(empty, 0.0, system.units[j] * system.units[j])


@inlined
def _spoils_products(system: Standard, condition: Lanes) -> Mask:
    """Where the folds' plain products would overflow, or lose a column or the residuals."""
    last = system.root.size - 1
    residual = system.root[last, last]
    found = condition > _MOST_FOLD_CONDITION
    found |= (system.sizes[ROW_COUNT] > last + 1) & (residual * _MOST_FOLD_CONDITION < 1.0)
    for j in range(system.units.size):
        found |= (system.units[j] > _MOST_FOLD_LENGTH) | (system.units[j] < _LEAST_FOLD_LENGTH)
    return found


@kernel
def open_system(
    tables: KernelTables, work: Work, position: int, model: Model, system: Standard
) -> Integers:
    """Fill the system for the eight fits from this position.

    Returns 0 for those that can be solved. The others have failed, or are DOUBTFUL because they
    need a triangle from their rows.
    """
    fits = fits_at(work, position)
    squares = tables.squares
    last = model.coef.size
    flags = load_model(squares, fits, True, model) & FAILED
    system.sizes[ROW_COUNT] = load_cells(squares.summary, fits, NOBS)
    system.sizes[LAST_LANE] = min(WIDTH, work.stop - position) - 1
    if tables.careful:
        load_rows(tables.table, places_at(work, position), 0, system.origin)
        load_rows(tables.table, places_at(work, position), last + 1, cells(system.lower))
        make_standard(system, TRIANGLE_NOISE)
        return flags
    residual_norm = load_cells(squares.summary, fits, RESIDUAL_NORM)
    recover_lower(model, 0.0, system.lower)
    system.lower[last, last] = maximum(residual_norm, 0.0)
    copy(model.origin, system.origin)
    system.origin[last] = model.coef[0]
    growth, condition = judge_recovery(model, system.lower, system.scratch)
    make_standard(system, TRIANGLE_NOISE)
    for j in range(last):
        system.noise[j] = fma(EPSILON, growth, system.noise[j])
    # A perfect fit has minus its noise in place of a residual norm.
    system.noise[last - 1] -= minimum(residual_norm, 0.0) / system.units[last - 1]
    doubtful = is_lost(growth, condition)
    if tables.folds:
        doubtful |= _spoils_products(system, condition)
    return choose(doubtful & (flags == 0), DOUBTFUL, flags)


@kernel
def factor_semidefinite(products: Triangle) -> None:
    """In place, with the diagonal as it is. A column that the earlier ones explain gets a zero."""
    for j in range(products.size):
        least = _CANCELLED * products[j, j]
        pivot = eliminate(products, products[j], j)
        dropped = where(abs(pivot) < INF, 0.0, NAN)  # an overflow must not pass for dependence
        products[j, j] = where(pivot > least, 1.0 / sqrt(pivot), dropped)
    for j in range(products.size):
        products[j, j] = where(products[j, j] > 0.0, 1.0 / products[j, j], products[j, j])


@inlined
def to_terms(system: Standard, point: Vector, coef: Vector) -> None:
    """The intercept, or zero, and the slopes, in the units of the data."""
    last = system.units.size - 1
    coef[0] = system.means[last]
    for j in range(last):
        coef[j + 1] = where(point[j] == 0.0, 0.0, point[j] * (system.units[last] / system.units[j]))
        coef[0] = fma(-coef[j + 1], system.means[j], coef[0])


@inlined
def find_residuals(root: Triangle, point: Vector, misses: Vector) -> Lanes:
    """The residuals' orthonormal coordinates. Returns their sum of squares."""
    last = root.size - 1
    copy(root[last], misses)
    for j in range(last):
        add_multiple(-point[j], root[j], misses, j + 1)
    return dot(misses, misses, last + 1)


@kernel
def find_gradient(system: Standard, point: Vector, gradient: Vector) -> Lanes:
    """gradient = Xᵀ(y − Xb), which points downhill. Returns the share of y's squares left.

    Leaves the residuals' coordinates in `scratch`.
    """
    squares = find_residuals(system.root, point, system.scratch)
    for j in range(system.root.size - 1):
        gradient[j] = dot(system.root[j], system.scratch, j + 1)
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
    """Store fits with no errors, whose rank counts the terms that are not zero.

    `values` are their statistics, of which this fills R². Returns the union of the flags.
    """
    last = system.root.size - 1
    summary = solution.summary
    left = find_residuals(system.root, point, system.scratch)
    to_terms(system, point, solution.coef)
    fill(solution.stderr, NAN)
    summary[NOBS] = system.sizes[ROW_COUNT]
    summary[LEVEL] = solution.coef[0]
    summary[RESIDUAL_NORM] = sqrt(left) * system.units[last]
    summary[EXPLAINED] = NAN
    values[R_SQUARED] = where(largest_size(system.root[last]) == 0.0, NAN, 1.0 - left)
    rank = splat_int(int(system.intercept))
    for j in range(last):
        rank += choose(point[j] != 0.0, 1, 0)
    failed = (flags & FAILED) != 0
    centred = CENTRED if system.intercept else 0
    flags = choose(failed, flags & FAILED, flags | (rank << RANK_SHIFT) | centred)
    finite = (left < INF) & (abs(solution.coef[0]) < INF)  # it takes any slope's overflow
    flags |= choose(~finite & ~failed, NOT_CONVERGED, 0)
    if any_lane(failed | ~finite):
        for vector in (solution.coef, values, part(summary, LEVEL, EXPLAINED)):
            for k in range(vector.size):
                vector[k] = where(failed | ~finite, NAN, vector[k])
    flags = choose((flags & DOUBTFUL) != 0, DOUBTFUL, flags)
    store_fits(results, fits, solution, flags)
    store_rows(statistics, fits, 0, values)
    return union(flags)
