"""What every criterion for variance components shares.

The effects' columns Z are first made orthonormal within each block of correlated ones, with
about one unit of information a level. A level's effects then have the covariance σ²ΛΛᵀ, and each
cell of the triangle Λ is the sinh of a free parameter: a variance of zero is an ordinary minimum,
and a large one is sought on a log scale.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, fma, splat, where
from ..._jit.views import (
    Arena,
    Ints,
    Matrix,
    Triangle,
    Vector,
    as_floats,
    as_triangle,
    cells,
    fill,
    new_matrix,
    new_vector,
    part,
    rescale,
)
from ..inference.model import Model, new_plain_model
from ..linalg.gram_schmidt import orthogonal_columns, weighted_dot
from ..linalg.triangular import factor_lower, invert_lower
from ..math.elementary import exp, log
from ..optimise.driver import Newton, new_newton

# NOISE_SHARE is a typical row's own variance over σ², times the sum of the weights.
ROWS, SPARE, RESIDUAL_UNIT, FEWEST_LEVELS, NOISE_SHARE, _TALLIES = range(6)
RESTRICTED, DETAILED = 1, 2  # bits of a criterion's mode. In detail, it must fill `products`


class Pattern(NamedTuple):
    """The random part of a model. Each of these has a value for each column of Z."""

    blocks: Ints  # the first column of its block
    factors: Ints
    sources: Ints  # its place among the loaded columns, or −1 for a constant
    numbers: Ints  # that of its first level, among all the effects
    levels: int  # the most that a factor has
    reml: bool
    judges: bool  # whether a fit needs a level with two rows
    max_iter: int


class Components(NamedTuple):
    """The optimiser's parameters are Λ's cells by rows, and then any coefficients."""

    pattern: Pattern
    newton: Newton
    model: Model
    basis: Triangle  # takes a row of Z to the orthonormal columns
    root: Triangle  # Λ
    pull: Triangle  # room for the criterion's derivatives
    products: Triangle  # [X y]ᵀV⁻¹[X y], in the least-squares basis
    lower: Triangle
    inverse: Triangle
    tallies: Vector
    levels: Vector  # of each column's factor
    spread: bool


@inlined
def count_cells(pattern: Pattern) -> int:
    count = 0
    for j in range(pattern.blocks.size):
        count += j + 1 - pattern.blocks[j]
    return count


@kernel
def new_components(
    arena: Arena, pattern: Pattern, terms: int, searched: int, spread: bool
) -> Components:
    """`searched` coefficients join the optimiser's parameters."""
    size, newton = pattern.blocks.size, new_newton(arena, count_cells(pattern) + searched, False)
    small, large = (
        new_matrix(arena, 3, size * size),
        new_matrix(arena, 3, (terms + 1) * (terms + 2) // 2),
    )
    return Components(
        pattern,
        newton,
        new_plain_model(arena, terms),
        as_triangle(small[0], size),
        as_triangle(small[1], size),
        as_triangle(small[2], size),
        as_triangle(large[0], terms + 1),
        as_triangle(large[1], terms + 1),
        as_triangle(large[2], terms + 1),
        new_vector(arena, _TALLIES),
        new_vector(arena, size),
        spread,
    )


@inlined
def weighted_product(parts: Components, weights: Vector, a: Vector, b: Vector) -> Lanes:
    return weighted_dot(weights, a, b, parts.spread)


@kernel
def standardise(parts: Components, weights: Vector, z: Matrix) -> Mask:
    """Needs `levels`. Returns where a value is infinite. A dependent column becomes zero."""
    basis, none = parts.basis, as_floats(part(weights, 0, 0))
    invalid = orthogonal_columns(
        weights, z, parts.pattern.blocks, parts.levels, none, basis, parts.spread
    )
    for j in range(z.size):
        rescale(where(basis[j, j] > 0.0, 1.0, 0.0), basis[j])
    return invalid


@kernel
def set_root(parts: Components) -> None:
    """From the optimiser's trial. Its slope is left holding each cell's derivative."""
    newton, cell = parts.newton, 0
    fill(cells(parts.root), 0.0)
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            up = exp(newton.trial[cell])
            down, used = 1.0 / up, parts.basis[j, j] * parts.basis[k, k] != 0.0
            parts.root[j, k] = where(used, 0.5 * (up - down), 0.0)
            newton.slope[cell], cell = where(used, 0.5 * (up + down), 0.0), cell + 1


@inlined
def counted_rows(parts: Components, mode: int) -> Lanes:
    return parts.tallies[SPARE if mode & RESTRICTED else ROWS]


@kernel
def profile(parts: Components, mode: int) -> Lanes:
    """Factor the products. Returns their share of the criterion, less a constant."""
    products, last = parts.products, parts.products.size - 1
    for j in range(last):
        products[j, j] = where(parts.model.inverse[j, j] > 0.0, products[j, j], 1.0)
    products[last, last] = where(parts.tallies[RESIDUAL_UNIT] > 0.0, products[last, last], 1.0)
    whole = factor_lower(products, parts.lower)
    invert_lower(parts.lower, parts.inverse, last + 1)
    residual = -2.0 * log(parts.lower[last, last])
    return fma(
        counted_rows(parts, mode), residual, whole - residual if mode & RESTRICTED else splat(0.0)
    )


@inlined
def column_weight(parts: Components, mode: int, column: int) -> Lanes:
    """With which the square of a whitened column of [X y] enters the gradient."""
    return counted_rows(parts, mode) if column == parts.products.size - 1 else splat(1.0)


@inlined
def first_weighted_column(parts: Components, mode: int) -> int:
    return 0 if mode & RESTRICTED else parts.products.size - 1
