"""The variance parameters of a mixed model, and the part of its criterion that X gives.

The linear model is y = Xβ + ZΛu + ε, where u and ε are independent N(0, σ²), so y has the
covariance σ²V with V = I + ZΛΛᵀZᵀ. With β and σ at their best, and less a constant, −2 × the
log-likelihood of n rows and p terms is

    ML:    log|V| + n·log(r²)                        r² = min (y − Xβ)ᵀV⁻¹(y − Xβ)
    REML:  log|V| + (n − p)·log(r²) + log|XᵀV⁻¹X|

(Bates, Mächler, Bolker and Walker 2015, Journal of Statistical Software 67(1)). This is the
criterion. All but log|V| come from the Cholesky factor of [X y]ᵀV⁻¹[X y]. Then
σ̂² = r² / (n − p), or r² / n under ML, and cov β̂ = σ̂²(XᵀV⁻¹X)⁻¹.

The rows are multiplied by √weight. X is orthonormal, and y is the least-squares residual over its
length; `report.py` restores the units.

Z's columns are first made orthonormal within each block of correlated effects, with about one unit
of information a level. Λ is the same lower triangle for every level, and Λ = anchor·T, where each
cell of the triangle T is the sinh of a free parameter: a variance of zero is an ordinary minimum,
and a large one is sought on a log scale.

The anchor is the identity until Λ is large. The data measure ΛΛᵀ relative to I + ΛΛᵀ, so the anchor
then becomes a factor of that, and every parameter has a scale near 1 again. Where another factor's
effects are the noise about a level's, as with nesting, their size takes the place of the I.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, fma, maximum, no_lanes, splat, sqrt, where
from ..._jit.views import (
    Arena,
    Ints,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    as_floats,
    cells,
    copy_where,
    fill,
    new_triangle,
    new_vector,
    part,
    rescale,
)
from ..inference.model import Model, new_plain_model
from ..linalg.gram_schmidt import orthogonal_columns, weighted_dot
from ..linalg.triangular import factor_lower, invert_lower
from ..math.elementary import exp, log
from ..optimise.driver import Newton, new_newton

# The places in `Components.tallies`.
ROWS = 0
ROWS_LESS_RANK = 1
RESIDUAL_UNIT = 2  # the length of the least-squares residuals, which is the unit of y
FEWEST_LEVELS = 3  # of any factor
NOISE_SHARE = 4  # a typical row's own variance over σ², times the sum of the weights
_TALLIES = 5

# The bits of a criterion's `mode`.
RESTRICTED = 1  # REML
DETAILED = 2  # it must fill `products`, even if its value does not need them
FIXED_BASIS = 4  # it may not change the basis of X, as it otherwise may to avoid cancellation
AFRESH = 8  # it must forget the modes that earlier evaluations found
ROUGH = 16  # a few digits are enough, since no difference will be taken
NO_GRADIENT = 32  # it may leave the gradient out
DESIGN = 64  # the gradient is of the determinants alone, with any weights held

# Equations that are formed as sums of squares have errors of εΛ², and rotated ones of εΛ. These
# keep each well under the step of the optimiser's differences.
REACH_OF_SQUARES = 2e3
REACH_OF_ROTATIONS = 2e9


class Pattern(NamedTuple):
    """The random part of a model. Each array has a value for each column of Z."""

    blocks: Ints  # the first column of its block
    factors: Ints  # the number of its grouping factor
    sources: Ints  # its place among the loaded columns, or −1 for a constant
    numbers: Ints  # that of its first level, among all the effects
    levels: int  # the most that a factor has
    reml: bool
    needs_repeats: bool  # whether a fit needs a level with two rows
    max_iter: int
    patient: bool = True  # whether a tile waits for the few lanes that want further starts
    calibrated: bool = False  # whether to find the strata


class Components(NamedTuple):
    """The optimiser's parameters are Λ's cells by rows, any dispersion, and any coefficients."""

    pattern: Pattern
    newton: Newton
    model: Model  # the fit without effects, whose basis makes X orthonormal
    basis: Triangle  # takes a row of Z to the orthonormal columns
    root: Triangle  # Λ
    anchor: Triangle
    floors: Vector  # the noise about a level's effect, for each column, when the anchor was set
    cosh: Vector  # each cell of T's derivative by its parameter
    workspace: Triangle  # as large as Λ
    column: Vector  # and as one of its columns
    products: Triangle  # [X y]ᵀV⁻¹[X y], in the least-squares basis or a unit-triangular change
    lower: Triangle  # their Cholesky factor, with a reciprocal diagonal: the last cell is 1/r
    inverse: Triangle  # of that factor
    tallies: Vector
    levels: Vector  # of each column's factor
    spread: bool  # whether the lanes hold one problem's rows, and not eight problems
    reach: float  # the largest Λ at which rounding leaves the criterion its curvature


@inlined
def every_lane() -> Mask:
    return ~no_lanes()


@inlined
def asinh(x: Lanes) -> Lanes:
    """From a cell of T to its parameter."""
    return log(x + sqrt(fma(x, x, splat(1.0))))


@inlined
def count_cells(pattern: Pattern) -> int:
    """The number of Λ's cells that are estimated."""
    count = 0
    for j in range(pattern.blocks.size):
        count += j + 1 - pattern.blocks[j]
    return count


@kernel
def new_components(
    arena: Arena, pattern: Pattern, terms: int, searched: int, spread: bool, reach: float
) -> Components:
    """The optimiser has `searched` parameters after Λ's."""
    size = pattern.blocks.size
    newton = new_newton(arena, count_cells(pattern) + searched, False)
    return Components(
        pattern=pattern,
        newton=newton,
        model=new_plain_model(arena, terms),
        basis=new_triangle(arena, size),
        root=new_triangle(arena, size),
        anchor=new_triangle(arena, size),
        floors=new_vector(arena, size),
        cosh=new_vector(arena, count_cells(pattern)),
        workspace=new_triangle(arena, size),
        column=new_vector(arena, size),
        products=new_triangle(arena, terms + 1),
        lower=new_triangle(arena, terms + 1),
        inverse=new_triangle(arena, terms + 1),
        tallies=new_vector(arena, _TALLIES),
        levels=new_vector(arena, size),
        spread=spread,
        reach=reach,
    )


@inlined
def weighted_product(parts: Components, weights: Vector, a: Vector, b: Vector) -> Lanes:
    return weighted_dot(weights, a, b, parts.spread)


@kernel
def standardise(parts: Components, weights: Vector, z: Matrix) -> Mask:
    """Make Z's columns orthogonal within each block, with squares that sum to their `levels`.

    A dependent column becomes zero. Returns where a value is infinite.
    """
    basis = parts.basis
    none = as_floats(part(weights, 0, 0))
    invalid = orthogonal_columns(
        weights, z, parts.pattern.blocks, parts.levels, none, basis, parts.spread
    )
    for j in range(z.size):
        rescale(where(basis[j, j] > 0.0, 1.0, 0.0), basis[j])
    return invalid


@kernel
def set_root(parts: Components, point: Vector) -> None:
    """Λ and `cosh`, from the optimiser's parameters."""
    root = parts.root
    anchor = parts.anchor
    fill(cells(root), 0.0)
    cell = 0
    for j in range(root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            up = exp(point[cell])
            down = 1.0 / up
            used = parts.basis[j, j] * parts.basis[k, k] != 0.0
            sinh = where(used, 0.5 * (up - down), 0.0)
            for m in range(j, root.size):
                root[m, k] = fma(anchor[m, j], sinh, root[m, k])
            parts.cosh[cell] = where(used, 0.5 * (up + down), 0.0)
            cell += 1


@inlined
def cell_of(pattern: Pattern, j: int, k: int) -> int:
    """The place of Λ[j, k] among the parameters."""
    cell = k - pattern.blocks[j]
    for m in range(j):
        cell += m + 1 - pattern.blocks[m]
    return cell


@kernel
def chain_slopes(parts: Components) -> None:
    """Turn the optimiser's slope from derivatives by Λ's cells into those by its parameters."""
    slope = parts.newton.gradient
    blocks = parts.pattern.blocks
    cell = 0
    for j in range(blocks.size):
        for k in range(blocks[j], j + 1):
            total = parts.anchor[j, j] * slope[cell]
            for m in range(j + 1, blocks.size):
                if blocks[m] == blocks[j]:
                    total = fma(parts.anchor[m, j], slope[cell_of(parts.pattern, m, k)], total)
            slope[cell] = total * parts.cosh[cell]
            cell += 1


@inlined
def largest_cell(triangle: Triangle) -> Lanes:
    largest = splat(0.0)
    for k in range(cells(triangle).size):
        largest = maximum(largest, abs(cells(triangle)[k]))
    return largest


@kernel
def set_identity(triangle: Triangle) -> None:
    fill(cells(triangle), 0.0)
    for j in range(triangle.size):
        triangle[j, j] = 1.0


@kernel
def add_outer_product(factor: Triangle, column: Vector) -> None:
    """From a factor of some matrix to one of that plus the column's square. Uses up the column.

    Givens rotations keep small cells that a sum of squares would round away.
    """
    for j in range(factor.size):
        length = sqrt(fma(factor[j, j], factor[j, j], column[j] * column[j]))
        cosine = where(length > 0.0, factor[j, j] / length, 1.0)
        sine = where(length > 0.0, column[j] / length, 0.0)
        for m in range(j, factor.size):
            old = factor[m, j]
            factor[m, j] = fma(cosine, old, sine * column[m])
            column[m] = fma(cosine, column[m], -sine * old)


@kernel
def factor_with_floors(parts: Components, factor: Triangle) -> None:
    """A factor of diag(floors²) + ΛΛᵀ, which is about the covariance of a level's own estimates."""
    fill(cells(factor), 0.0)
    for j in range(factor.size):
        factor[j, j] = parts.floors[j]
    for k in range(factor.size):
        for j in range(factor.size):
            parts.column[j] = parts.root[j, k] if j >= k else splat(0.0)
        add_outer_product(factor, parts.column)


@kernel
def move_anchor(parts: Components, moved: Mask, point: Vector) -> None:
    """Make the anchor `factor_with_floors`, and rewrite the point to keep Λ."""
    root = parts.root
    factor = parts.workspace
    set_root(parts, point)
    factor_with_floors(parts, factor)
    copy_where(moved, cells(factor), cells(parts.anchor))
    # Solve anchor·T = Λ for T, in Λ's place.
    cell = 0
    for j in range(root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            for m in range(k, j):
                root[j, k] -= factor[j, m] * root[m, k]
            sinh = root[j, k] = root[j, k] / factor[j, j]
            point[cell] = where(moved, asinh(sinh), point[cell])
            cell += 1


@inlined
def shift_column(parts: Components, constant: Vector, j: int, k: int, share: Lanes) -> None:
    """Keep the model in step when column j of [X y] gains a share of column k."""
    model = parts.model
    if j < model.coef.size:
        add_multiple(share, model.inverse[k], model.inverse[j], k + 1)
        constant[k] -= share * constant[j]
    else:
        add_multiple(-share * parts.tallies[RESIDUAL_UNIT], model.inverse[k], model.coef, k + 1)


@inlined
def counted_rows(parts: Components, mode: int) -> Lanes:
    """The divisor of σ²: n − p under REML, and otherwise n."""
    return parts.tallies[ROWS_LESS_RANK if mode & RESTRICTED else ROWS]


@inlined
def residual_sd(parts: Components) -> Lanes:
    """σ, in the units of the `products`."""
    last = parts.lower.size - 1
    return 1.0 / (parts.lower[last, last] * sqrt(counted_rows(parts, int(parts.pattern.reml))))


@kernel
def profile(parts: Components, mode: int) -> Lanes:
    """Factor the products. Returns the criterion less log|V|.

    An aliased term, and the y of a perfect fit, get a square of 1 and so add nothing.
    """
    products = parts.products
    last = parts.products.size - 1
    for j in range(last):
        products[j, j] = where(parts.model.inverse[j, j] > 0.0, products[j, j], 1.0)
    products[last, last] = where(parts.tallies[RESIDUAL_UNIT] > 0.0, products[last, last], 1.0)
    whole = factor_lower(products, parts.lower)
    invert_lower(parts.lower, parts.inverse, last + 1)
    log_r2 = -2.0 * log(parts.lower[last, last])
    return fma(
        counted_rows(parts, mode), log_r2, whole - log_r2 if mode & RESTRICTED else splat(0.0)
    )


@inlined
def column_weight(parts: Components, mode: int, column: int) -> Lanes:
    """With which the square of a whitened column of [X y] enters the gradient."""
    if column < parts.products.size - 1:
        return splat(1.0)
    return splat(0.0) if mode & DESIGN else counted_rows(parts, mode)


@inlined
def first_weighted_column(parts: Components, mode: int) -> int:
    """X's columns enter the gradient only under REML."""
    return 0 if mode & RESTRICTED else parts.products.size - 1
