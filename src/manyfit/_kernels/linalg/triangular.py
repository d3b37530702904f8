"""Solves and products with a lower triangle, in every lane.

A factor L keeps the reciprocals of its diagonal. A zero there drops that term from every solve,
which is how an aliased term or an absent intercept leaves the fit.
"""

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, fma, splat
from ..._jit.views import Triangle, Vector, add_multiple, dot


@inlined
def solve_lower(factor: Triangle, rhs: Vector, solution: Vector, size: int) -> Lanes:
    """solution = L⁻¹ rhs over the first `size` terms. Returns its squared length."""
    squares = splat(0.0)
    for j in range(size):
        row = factor[j]
        value = solution[j] = (rhs[j] - dot(row, solution, j)) * row[j]
        squares = fma(value, value, squares)
    return squares


@inlined
def solve_upper(factor: Triangle, rhs: Vector, size: int) -> None:
    """Overwrite rhs with L⁻ᵀ rhs over the first `size` terms."""
    for j in range(size - 1, -1, -1):
        row = factor[j]
        value = rhs[j] = rhs[j] * row[j]
        add_multiple(-value, row, rhs, j)


@inlined
def invert_row(factor: Triangle, j: int, diagonal: Lanes, row: Vector) -> None:
    """row = diagonal·(−b, 1), where b regresses term j on the earlier ones.

    With the factor's own diagonal this is row j of L⁻¹.
    """
    for k in range(j):
        row[k] = -diagonal * factor[j, k]
    solve_upper(factor, row, j)
    row[j] = diagonal


@inlined
def multiply_lower(triangle: Triangle, vector: Vector, product: Vector) -> Lanes:
    """product = T·vector, which may be in place. Returns its squared length."""
    squares = splat(0.0)
    for j in range(triangle.size - 1, -1, -1):
        value = product[j] = dot(triangle[j], vector, j + 1)
        squares = fma(value, value, squares)
    return squares


@inlined
def multiply_upper(triangle: Triangle, vector: Vector, product: Vector) -> None:
    """product = Tᵀ·vector, which may be in place."""
    for j in range(triangle.size):
        row, value = triangle[j], vector[j]
        add_multiple(value, row, product, j)
        product[j] = value * row[j]


@inlined
def compose(left: Triangle, right: Triangle) -> None:
    """Overwrite left with left·right."""
    for j in range(left.size):
        row = left[j]
        for k in range(j + 1):
            value = row[k]
            add_multiple(value, right[k], row, k)
            row[k] = value * right[k, k]


@inlined
def unit_variances(inverse: Triangle, origin: Vector, variances: Vector) -> Lanes:
    """The diagonal of TᵀT, for terms measured from the origin.

    Returns the same for the fitted value at zero, which is the intercept.
    """
    at_zero = splat(0.0)
    for j in range(inverse.size):
        row = inverse[j]
        value = row[0]
        variances[j] = 0.0
        variances[0] = fma(value, value, variances[0])
        for k in range(1, j + 1):
            variances[k] = fma(row[k], row[k], variances[k])
            value = fma(-origin[k], row[k], value)
        at_zero = fma(value, value, at_zero)
    return at_zero
