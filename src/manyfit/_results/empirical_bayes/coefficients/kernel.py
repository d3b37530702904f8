"""The small matrices of pooling, for eight fits or families at a time.

A fit says that z = Lᵀβ + e, where e is standard normal. If β varies with covariance Σ, then z has
covariance G = I + LᵀΣL, and the fit's weight is W = LG⁻¹Lᵀ. That is (V + Σ)⁻¹ for an estimate of
covariance V, but it needs no V. Every table of matrices holds lower triangles, packed by rows.
"""

from typing import NamedTuple

from ...._jit.decorators import entry, inlined
from ...._jit.lanes import WIDTH, fma, splat, where
from ...._jit.memory import load_rows, next_eight, put_floats, store_rows, take_ints
from ...._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Ints,
    Matrix,
    Table,
    Triangle,
    Vector,
    add_multiple,
    cells,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ...._kernels.linalg.triangular import (
    factor_independent,
    factor_lower,
    multiply_upper,
    solve_factored,
    solve_lower,
    solve_upper,
)

_DEPENDENT = 1e-11  # of a term's square: a smaller pivot is the rounding of a sum over many fits


class Weighed(NamedTuple):
    weights: Table  # W
    scores: Table  # LG⁻¹z
    squares: Floats  # zᵀG⁻¹z
    log_determinants: Floats  # of G


class Solved(NamedTuple):
    """Of Px = h. A term that depends on the earlier ones has zeros throughout."""

    roots: Table  # L, with LLᵀ = P
    values: Table  # L⁻¹h
    solutions: Table
    inverses: Table


class Priors(NamedTuple):
    """The first two have a row for each family."""

    spreads: Table  # Σ
    mean_covs: Table  # C, the mean squared error of the family's mean
    from_spread: Table  # the linear map from W to 2·E[DWD], where D is the error of Σ


class Updated(NamedTuple):
    moves: Table  # from the family's mean
    covs: Table
    borrowed: Table  # the part of those that is in proportion to Σ


@inlined
def _multiply_symmetric(matrix: Triangle, vector: Vector, product: Vector) -> None:
    for j in range(matrix.size):
        product[j] = dot(matrix[j], vector, j + 1)
        add_multiple(vector[j], matrix[j], product, j)


@inlined
def _unpack_symmetric(triangle: Triangle, square: Matrix) -> None:
    for j in range(triangle.size):
        for k in range(j + 1):
            square[j, k] = square[k, j] = triangle[j, k]


@inlined
def _find_covariance(root: Triangle, spread: Triangle, square: Matrix, total: Triangle) -> None:
    """G = I + LᵀΣL. It leaves ΣL in the square."""
    _unpack_symmetric(spread, square)
    for j in range(root.size):
        multiply_upper(root, square[j], square[j])
        fill(total[j], 0.0)
        total[j, j] = 1.0
        for k in range(j + 1):
            add_multiple(root[j, k], square[j], total[k], k + 1)


@inlined
def _find_weight(root: Triangle, factor: Triangle, whitened: Matrix, weight: Triangle) -> None:
    """W, from G's Cholesky factor F. It leaves LF⁻ᵀ in `whitened`."""
    for j in range(root.size):
        row = whitened[j]
        fill(row, 0.0)
        copy(root[j], row)
        solve_lower(factor, row, row, root.size)
        for k in range(j + 1):
            weight[j, k] = dot(row, whitened[k], root.size)


@entry
def weigh_each(
    arena: Arena,
    roots: Table,
    values: Table,
    spreads: Table,
    families: Ints,
    first: int,
    stop: int,
    out: Weighed,
) -> int:
    """`spreads` has a Σ for each family."""
    terms = values.width
    root = new_triangle(arena, terms)
    spread = new_triangle(arena, terms)
    factor = new_triangle(arena, terms)
    weight = new_triangle(arena, terms)
    whitened = new_matrix(arena, terms, terms)
    value = new_vector(arena, terms)
    score = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        load_rows(roots, fits, 0, cells(root))
        load_rows(values, fits, 0, value)
        load_rows(spreads, take_ints(families, fits), 0, cells(spread))
        _find_covariance(root, spread, whitened, factor)
        put_floats(out.log_determinants, fits, factor_lower(factor, factor))
        put_floats(out.squares, fits, solve_lower(factor, value, value, terms))
        _find_weight(root, factor, whitened, weight)
        for j in range(terms):
            score[j] = dot(whitened[j], value, terms)
        store_rows(out.weights, fits, 0, cells(weight))
        store_rows(out.scores, fits, 0, score)
    return 0


@entry
def solve_each(
    arena: Arena, products: Table, sums: Table, first: int, stop: int, out: Solved
) -> int:
    """P is in `products` and h in `sums`. Without `solutions`, only the roots are written."""
    terms = sums.width
    factor = new_triangle(arena, terms)
    inverse = new_triangle(arena, terms)
    column = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(first, stop, WIDTH):
        rows = next_eight(position, stop)
        load_rows(products, rows, 0, cells(factor))
        factor_independent(factor, factor, terms, _DEPENDENT, splat(0.0))
        if out.solutions.size:
            load_rows(sums, rows, 0, column)
            solve_lower(factor, column, column, terms)
            store_rows(out.values, rows, 0, column)
            solve_upper(factor, column, terms)
            store_rows(out.solutions, rows, 0, column)
            for j in range(terms):
                fill(column, 0.0)
                column[j] = 1.0
                solve_factored(factor, column)
                copy(part(column, 0, j + 1), inverse[j])
            store_rows(out.inverses, rows, 0, cells(inverse))
        for j in range(terms):
            factor[j, j] = where(factor[j, j] > 0.0, 1.0 / factor[j, j], 0.0)
        store_rows(out.roots, rows, 0, cells(factor))
    return 0


@entry
def project_each(
    arena: Arena,
    weighed: Weighed,
    means: Solved,
    families: Ints,
    first: int,
    stop: int,
    projected: Table,
) -> int:
    """Take out each family's mean μ, which has covariance C.

    The scores lose Wμ, in place, and `projected` gets their covariance W − WCW.
    """
    terms = weighed.scores.width
    triangle = new_triangle(arena, terms)
    inverse = new_triangle(arena, terms)
    weight = new_matrix(arena, terms, terms)
    mean = new_vector(arena, terms)
    score = new_vector(arena, terms)
    product = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        family = take_ints(families, fits)
        load_rows(weighed.weights, fits, 0, cells(triangle))
        load_rows(weighed.scores, fits, 0, score)
        load_rows(means.solutions, family, 0, mean)
        load_rows(means.inverses, family, 0, cells(inverse))
        _unpack_symmetric(triangle, weight)
        for j in range(terms):
            score[j] -= dot(weight[j], mean, terms)
            _multiply_symmetric(inverse, weight[j], product)
            for k in range(j + 1):
                triangle[j, k] -= dot(product, weight[k], terms)
        store_rows(weighed.scores, fits, 0, score)
        store_rows(projected, fits, 0, cells(triangle))
    return 0


@inlined
def _transform(outer: Matrix, inner: Triangle, row: Vector, product: Triangle) -> None:
    """product = outer·inner·outerᵀ."""
    for j in range(inner.size):
        _multiply_symmetric(inner, outer[j], row)
        for k in range(j + 1):
            product[j, k] = dot(row, outer[k], inner.size)


@inlined
def _add_mapped(mapping: Table, source: Vector, target: Vector) -> None:
    for j in range(target.size):
        for k in range(source.size):
            target[j] = fma(splat(mapping[j, k]), source[k], target[j])


@entry
def update_each(
    arena: Arena,
    roots: Table,
    values: Table,
    priors: Priors,
    families: Ints,
    first: int,
    stop: int,
    out: Updated,
) -> int:
    """The values are about each family's mean.

    With the gain K = ΣLG⁻¹ and B = I − KLᵀ, a fit moves by Kz. Its mean squared error is
    KKᵀ + B(Σ + C + 2·E[DWD])Bᵀ, which as a sum of squares cannot cancel.
    """
    terms = values.width
    root = new_triangle(arena, terms)
    prior = new_triangle(arena, terms)
    factor = new_triangle(arena, terms)
    weight = new_triangle(arena, terms)
    cov = new_triangle(arena, terms)
    borrowed = new_triangle(arena, terms)
    gains = new_matrix(arena, terms, terms)
    shrinkage = new_matrix(arena, terms, terms)
    value = new_vector(arena, terms)
    row = new_vector(arena, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(first, stop, WIDTH):
        fits = next_eight(position, stop)
        family = take_ints(families, fits)
        load_rows(roots, fits, 0, cells(root))
        load_rows(values, fits, 0, value)
        load_rows(priors.spreads, family, 0, cells(prior))
        _find_covariance(root, prior, gains, factor)
        factor_lower(factor, factor)
        _find_weight(root, factor, shrinkage, weight)
        for j in range(terms):
            solve_factored(factor, gains[j])

        for j in range(terms):
            row[j] = dot(gains[j], value, terms)
            for k in range(terms):
                shrinkage[j, k] = -dot(gains[j], root[k], k + 1)
            shrinkage[j, j] += 1.0
        store_rows(out.moves, fits, 0, row)

        _transform(shrinkage, prior, row, borrowed)
        load_rows(priors.mean_covs, family, 0, cells(prior))
        _add_mapped(priors.from_spread, cells(weight), cells(prior))
        _transform(shrinkage, prior, row, cov)
        for j in range(terms):
            for k in range(j + 1):
                cov[j, k] += borrowed[j, k] + dot(gains[j], gains[k], terms)
        store_rows(out.covs, fits, 0, cells(cov))
        store_rows(out.borrowed, fits, 0, cells(borrowed))
    return 0
