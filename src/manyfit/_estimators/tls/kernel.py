"""Total least squares from the least-squares triangle, with Fuller's large-sample covariance.

The model is y = α + ξᵀβ + e and x = ξ + u, where each regressor's error u has variance σ², and e
has ratio·σ². With Λ the least squared singular value of the centred [X | y/√ratio],

    (XᵀX − Λ)·β = Xᵀy       σ² = Λ / (n − rank)       s² = σ²·(ratio + |β|²)

With A = (XᵀX − Λ)⁻¹, the slopes' covariance is (Fuller 1987, Measurement Error Models)

    s²·[A + (n − 1)·σ²·A·(I − ββᵀ / (ratio + |β|²))·A]

with n for n − 1 if there is no intercept. In the orthonormal basis XᵀX − Λ is I − Λ·TTᵀ.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    choose,
    fma,
    is_number,
    maximum,
    minimum,
    splat,
    sqrt,
    to_float,
    where,
)
from ..._jit.memory import next_eight, store_rows
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    dot,
    largest_size,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Problems
from ..._kernels.batch.results import (
    FAILED,
    NO_RESIDUAL_DF,
    NOBS,
    NOT_CONVERGED,
    PERFECT_FIT,
    RANK_SHIFT,
    RESIDUAL_NORM,
    Results,
    Solution,
)
from ..._kernels.inference.model import Model, bilinear, new_plain_model, recover_lower, whiten_term
from ..._kernels.linalg.triangular import multiply_lower
from ..._kernels.math.elementary import INF, NAN, reciprocal_scale
from ..._kernels.ols.cholesky import decompose
from ..._kernels.ols.svd import diagonalise
from ..._kernels.refit.resident import (
    Solver,
    close_fits,
    new_solver,
    open_fits,
    rebase,
    solve_weighted,
)

STATISTICS = "error_scale", "tilt", "turn"
_EXACT = 1e16  # a column this many times the shortest has, to rounding, no error at all
_DISTINCT = 1e-12  # how far X's own least singular value must exceed the joint one, squared


class _Space(NamedTuple):
    model: Model  # the least-squares fit
    lower: Triangle  # of [1 | X | y]
    centred: Triangle  # of [X | y/√ratio]
    axes: Matrix  # its singular vectors, each as long as its singular value; later, contrasts
    meat: Triangle
    scratch: Vector
    units: Vector
    tilts: Vector
    turns: Vector
    out: Vector  # the statistics


@inlined
def _is_exact(flags: Integers) -> Mask:
    """Where least squares passes through every row, and so is the answer."""
    return (flags & (PERFECT_FIT | NO_RESIDUAL_DF)) != 0


@inlined
def _shorten_exact(centred: Triangle, terms: int) -> Lanes:
    """Cut columns to _EXACT times the shortest, which keeps the least singular value from
    underflowing beside them, and does not change it. Returns the largest element.
    """
    shortest = splat(INF)
    largest = splat(0.0)
    for j in range(terms):
        size = largest_size(centred[j])
        shortest = minimum(shortest, where(size > 0.0, size, INF))
    for j in range(terms):
        size = largest_size(centred[j])
        long = size > _EXACT * shortest
        for k in range(j + 1):
            centred[j, k] = where(long, centred[j, k] / size * _EXACT * shortest, centred[j, k])
        largest = maximum(largest, minimum(size, _EXACT * shortest))
    return largest


@inlined
def _least_singular_value(space: _Space, ratio: float) -> Lanes:
    """√Λ. An aliased column is replaced by one that is orthogonal to the rest, and longer."""
    centred = space.centred
    inverse = space.model.inverse
    size = centred.size
    y = size - 1
    for j in range(y):
        aliased = inverse[j + 1, j + 1] < 0.0
        for k in range(j + 1):
            centred[j, k] = where(aliased, 0.0, space.lower[j + 1, k + 1])
    for k in range(size):
        centred[y, k] = space.lower[y + 1, k + 1] / ratio**0.5
    scale = reciprocal_scale(_shorten_exact(centred, size))
    rescale(scale, cells(centred))
    for j in range(y):
        centred[j, j] = where(inverse[j + 1, j + 1] < 0.0, 4.0 * size, centred[j, j])
    diagonalise(centred, space.axes)
    least = dot(space.axes[0], space.axes[0], size)
    for j in range(1, size):
        least = minimum(least, dot(space.axes[j], space.axes[j], size))
    return sqrt(least) / scale


@inlined
def _slope_products(inverse: Triangle, root: Lanes, j: int, k: int) -> Lanes:
    """An element of root²·TTᵀ over the slopes' columns, with aliased rows left out."""
    total = splat(0.0)
    for i in range(1, k + 1):
        total = fma(inverse[j, i] * root, inverse[k, i] * root, total)
    return where((inverse[j, j] > 0.0) & (inverse[k, k] > 0.0), total, 0.0)


@inlined
def _solve(space: _Space, solver: Solver, singular_value: Lanes) -> Mask:
    """Fill the solution's coefficients, and its inverse factor with A's.

    In the basis, the step from least squares c solves (I − Λ·TTᵀ)·step = Λ·TTᵀ·c. Returns where
    that matrix is not singular, so that one plane is best.
    """
    step = space.scratch
    terms = step.size
    least_squares = space.lower[terms]
    for j in range(terms):
        step[j] = 0.0
        for k in range(j + 1):
            product = _slope_products(space.model.inverse, singular_value, j, k)
            solver.products[j, k] = (1.0 if j == k else 0.0) - product
            step[j] = fma(product, least_squares[k], step[j])
            if k < j:
                step[k] += product * least_squares[j]
    decompose(solver.products, 0, solver.lower, solver.inverse, solver.tile.ahead)
    distinct = solver.solution.summary[NOBS] > 0.0
    for j in range(terms):
        distinct &= solver.lower[j, j] * solver.lower[j, j] * _DISTINCT < 1.0
    solve_weighted(solver, step)
    rebase(space.model, solver, True, step, NAN)
    return distinct


@inlined
def _load_slopes(solution: Solution, ratio: float, slopes: Vector) -> Lanes:
    """With 0 for the intercept and for aliased terms. Returns ratio + |β|²."""
    variance_ratio = splat(ratio)
    slopes[0] = 0.0
    for j in range(1, slopes.size):
        slopes[j] = where(solution.inverse[j, j] > 0.0, solution.coef[j], 0.0)
        variance_ratio = fma(slopes[j], slopes[j], variance_ratio)
    return variance_ratio


@inlined
def _fill_meat(
    space: _Space, inverse: Triangle, sigma: Lanes, variance_ratio: Lanes, rows: Lanes
) -> None:
    """I + rows·σ²·(TTᵀ − Tβ·(Tβ)ᵀ / variance_ratio), where TᵀT = A. Uses up β in the scratch."""
    slopes = space.scratch
    multiply_lower(inverse, slopes, slopes)
    for j in range(slopes.size):
        slopes[j] = where(inverse[j, j] > 0.0, slopes[j] * sigma, 0.0)
        for k in range(j + 1):
            excess = _slope_products(inverse, sigma, j, k) - slopes[j] * slopes[k] / variance_ratio
            space.meat[j, k] = fma(rows, excess, 1.0 if j == k else 0.0)


@inlined
def _fill_errors(space: _Space, solution: Solution, scale: Lanes) -> None:
    """Leaves each term's contrast in the axes, and its unit."""
    for j in range(space.units.size):
        term = space.axes[j]
        unit = space.units[j] = whiten_term(solution.inverse, space.model.origin, j, term)
        error = scale * unit * sqrt(bilinear(space.meat, term, term))
        estimated = is_number(solution.coef[j])
        solution.stderr[j] = where(estimated, error, NAN)


@inlined
def _fill_paths(space: _Space, solution: Solution, ratio: float, scale: Lanes) -> None:
    """How the plane moves as each term does: `tilt` and `turn` of `angles.py`.

    For each of a term's standard errors the slopes move by d, their covariance with it over that
    error. With v = ratio + |β|², tilt = βᵀd / v and turn² = |d|² / v − tilt².
    """
    terms = space.scratch.size
    variance_ratio = _load_slopes(solution, ratio, space.scratch)
    for j in range(terms):
        along = splat(0.0)
        squares = splat(0.0)
        length = sqrt(bilinear(space.meat, space.axes[j], space.axes[j]))
        for k in range(1, terms):
            product = bilinear(space.meat, space.axes[j], space.axes[k])
            move = where(
                solution.inverse[k, k] > 0.0, scale * space.units[k] * product / length, 0.0
            )
            along = fma(space.scratch[k], move, along)
            squares = fma(move, move, squares)
        tilt = along / variance_ratio
        space.tilts[j] = tilt
        space.turns[j] = sqrt(maximum(squares / variance_ratio - tilt * tilt, 0.0))


@inlined
def _report(
    space: _Space,
    solution: Solution,
    ratio: float,
    intercept: bool,
    flags: Integers,
    singular_value: Lanes,
    distinct: Mask,
) -> None:
    """After `_solve`: fill the residual norm, the meat, the errors and the statistics."""
    summary = solution.summary
    terms = space.scratch.size
    count = summary[NOBS]
    variance_ratio = _load_slopes(solution, ratio, space.scratch)  # s² / σ²
    df_resid = count - to_float(flags >> RANK_SHIFT)
    sigma = singular_value / sqrt(df_resid)
    scale = where(distinct, sigma * sqrt(variance_ratio), NAN)
    residual_norm = singular_value * sqrt(variance_ratio)
    summary[RESIDUAL_NORM] = where(_is_exact(flags), summary[RESIDUAL_NORM], residual_norm)
    _fill_meat(space, solution.inverse, sigma, variance_ratio, count - float(intercept))
    for j in range(terms):
        solution.coef[j] = where(distinct, solution.coef[j], NAN)
    _fill_errors(space, solution, scale)

    _fill_paths(space, solution, ratio, scale)
    first = int(not intercept)
    reported = terms - first
    space.out[0] = scale
    copy(part(space.tilts, first, terms), part(space.out, 1, 1 + reported))
    copy(part(space.turns, first, terms), part(space.out, 1 + reported, 1 + 2 * reported))


@entry
def fit_tls(
    arena: Arena,
    problems: Problems,
    ratio: float,
    first: int,
    stop: int,
    results: Results,
    statistics: Table,
    meats: Table,
) -> int:
    terms = problems.regressors + 1
    solver = new_solver(arena, problems)
    space = _Space(
        model=new_plain_model(arena, terms),
        lower=new_triangle(arena, terms + 1),
        centred=new_triangle(arena, terms),
        axes=new_matrix(arena, terms, terms),
        meat=new_triangle(arena, terms),
        scratch=new_vector(arena, terms),
        units=new_vector(arena, terms),
        tilts=new_vector(arena, terms),
        turns=new_vector(arena, terms),
        out=new_vector(arena, statistics.width),
    )
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    solution = solver.solution
    seen = 0
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        flags = open_fits(results, fits, space.model, solution)
        recover_lower(space.model, 0.0, space.lower)
        space.lower[terms, terms] = maximum(solution.summary[RESIDUAL_NORM], 0.0)
        singular_value = where(_is_exact(flags), 0.0, _least_singular_value(space, ratio))
        distinct = _solve(space, solver, singular_value)
        _report(space, solution, ratio, problems.intercept, flags, singular_value, distinct)
        flags |= choose(distinct | ((flags & FAILED) != 0), 0, NOT_CONVERGED)
        store_rows(meats, fits, 0, cells(space.meat))
        seen |= close_fits(results, fits, space.model, flags, solution, space.out, statistics)
    return seen
