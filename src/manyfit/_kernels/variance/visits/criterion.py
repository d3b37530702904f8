"""The criterion of repeated measures, and its first two derivatives.

Subjects are independent, and the errors of one have the rows and columns of Σ = LLᵀ for the visits
that it has. With V for the covariance of all rows, and r for the residuals at the best β, −2 × the
log-likelihood is a constant plus

    ML:    log|V| + rᵀV⁻¹r            REML:  that + log|XᵀV⁻¹X|

Gram and Schmidt's method makes a subject's rows of L orthonormal, as R, and the same steps whiten
its rows of [X y]. Those are then changed to the basis in which XᵀV⁻¹X = I and the last column is r,
and multiplied by Rᵀ, which gives U = [Uₓ u]. Let A = RᵀR and B = UₓUₓᵀ. If Σ changes by LDₖLᵀ along
parameter k, then with sums over the subjects (Jennrich and Schluchter 1986, Biometrics 42, 805–820)

    gradient   tr(GDₖ)                               G = Σ (A − B − uuᵀ)
    Hessian    Σ tr(ADₖKDₗ) − tr(EₖEₗ) − 2eₖᵀeₗ       K = 2B + 2uuᵀ − A

where Eₖ = Σ UₓᵀDₖUₓ and eₖ = Σ UₓᵀDₖu. ML has no terms in B or E. Without those in u, the Hessian
is minus the J of `strata.py`. Σ's own curvature is added by `structures.py`.

All of these are near 1 in size, however highly the visits are correlated.
"""

from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, any_lane, fma, maximum, splat, sqrt, where
from ...._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    add_product,
    as_triangle,
    cells,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    part,
    rescale,
    subtract_product,
)
from ...batch.problems import lane_total
from ...inference.model import Model
from ...linalg.products import add_cross_products
from ...linalg.qr import long_dot
from ...linalg.triangular import factor_lower, invert_lower
from ...math.elementary import log, log_of_product, multiply_in
from ...refit.resident import Solver
from ..components import DESIGN, DETAILED, RESTRICTED
from .subjects import Subjects, at_visit, over_subjects, response_at

# A bit of the `mode`, beside RESTRICTED and DETAILED, which asks for E even under ML.
EXPECTED = DESIGN  # −J takes the Hessian's place


class Sums(NamedTuple):
    """Over the subjects."""

    products: Triangle  # [X y]ᵀV⁻¹[X y]
    lower: Triangle  # their factor
    inverse: Triangle  # and its inverse
    slope: Matrix  # G
    changes: Matrix  # for each parameter a triangle: Eₖ, and then eₖ as its last row
    square: Matrix  # workspace, as large as G


@inlined
def new_sums(arena: Arena, visits: int, columns: int, parameters: int) -> Sums:
    return Sums(
        products=new_triangle(arena, columns),
        lower=new_triangle(arena, columns),
        inverse=new_triangle(arena, columns),
        slope=new_matrix(arena, visits, visits),
        changes=new_matrix(arena, parameters, columns * (columns + 1) // 2),
        square=new_matrix(arena, visits, visits),
    )


@inlined
def _multiply(factors: Vector, values: Vector) -> None:
    for i in range(values.size):
        values[i] *= factors[i]


@kernel
def _row_product(a: Matrix, b: Matrix, size: int, products: Vector) -> None:
    """For each subject, that of two rows of its small matrices, over their first cells."""
    fill(products, 0.0)
    for j in range(size):
        add_product(a[j], b[j], products)


@kernel
def _whiten(subjects: Subjects, root: Triangle) -> Lanes:
    """Find R, and whiten [X y]. Returns log|V|."""
    visits = root.size
    width = subjects.columns
    shares = subjects.row[0]
    determinant = (splat(1.0), splat(0.0))
    for a in range(visits):
        present = subjects.present[a]
        axis = at_visit(subjects.rotation, a, visits)
        row = at_visit(subjects.whitened, a, width)
        for c in range(a + 1):
            copy(present, axis[c])
            rescale(root[a, c], axis[c])
        for j in range(width):
            copy(subjects.given[a * width + j], row[j])
        for b in range(a):
            earlier = at_visit(subjects.rotation, b, visits)
            _row_product(axis, earlier, b + 1, shares)
            for c in range(b + 1):
                subtract_product(shares, earlier[c], axis[c])
            for j in range(width):
                subtract_product(shares, subjects.whitened[b * width + j], row[j])
        _row_product(axis, axis, a + 1, shares)
        for i in range(shares.size):
            variance = where(present[i] > 0.0, shares[i], 1.0)
            determinant = multiply_in(determinant, variance)
            shares[i] = 1.0 / sqrt(variance)
        for c in range(a + 1):
            _multiply(shares, axis[c])
        for j in range(width):
            _multiply(shares, row[j])
    return lane_total(subjects.spread, log_of_product(determinant))


@kernel
def find_criterion(
    subjects: Subjects, root: Triangle, model: Model, solver: Solver, sums: Sums, reml: bool
) -> Lanes:
    """At this L. An aliased term, and the y of a perfect fit, get a square of 1."""
    products = sums.products
    last = products.size - 1
    value = _whiten(subjects, root)
    fill(cells(products), 0.0)
    for a in range(root.size):
        add_cross_products(at_visit(subjects.whitened, a, last + 1), 0, products, solver.tile.ahead)
    for k in range(cells(products).size):
        cells(products)[k] = lane_total(subjects.spread, cells(products)[k])
    for j in range(last):
        products[j, j] = where(model.inverse[j, j] > 0.0, products[j, j], 1.0)
    products[last, last] = where(products[last, last] == 0.0, 1.0, products[last, last])
    logs = factor_lower(products, sums.lower)
    invert_lower(sums.lower, sums.inverse, last + 1)
    squares = 1.0 / (sums.lower[last, last] * sums.lower[last, last])
    rescale(sqrt(squares), sums.inverse[last])  # so that it gives r itself
    return value + squares + (logs - log(squares) if reml else 0.0 * logs)


@inlined
def cancellation(sums: Sums) -> Lanes:
    """The most that a square of [X y] exceeds what the earlier columns leave of it."""
    most = splat(1.0)
    for j in range(sums.lower.size):
        most = maximum(most, sums.products[j, j] * sums.lower[j, j] * sums.lower[j, j])
    return most


@inlined
def _change_basis(subjects: Subjects, inverse: Triangle) -> None:
    """From the whitened rows to U."""
    visits = subjects.present.size
    width = subjects.columns
    for a in range(visits):
        row = at_visit(subjects.whitened, a, width)
        for j in range(width - 1, -1, -1):
            rescale(inverse[j, j], row[j])
            for k in range(j):
                add_multiple(inverse[j, k], row[k], row[j], row.width)
    for c in range(visits):
        for j in range(width):
            target = subjects.whitened[c * width + j]
            _multiply(subjects.rotation[c * visits + c], target)
            for a in range(c + 1, visits):
                add_product(
                    subjects.rotation[a * visits + c], subjects.whitened[a * width + j], target
                )


@kernel
def find_slope(subjects: Subjects, sums: Sums, reml: bool) -> None:
    """U, A, B and G, after `find_criterion`. Under ML, B is zero."""
    visits = subjects.present.size
    width = subjects.columns
    whitened = subjects.whitened
    rotation = subjects.rotation
    _change_basis(subjects, sums.inverse)
    for c in range(visits):
        for d in range(c + 1):
            precision = subjects.precision[c * visits + d]
            leverage = subjects.leverage[c * visits + d]
            fill(precision, 0.0)
            for a in range(c, visits):
                add_product(rotation[a * visits + c], rotation[a * visits + d], precision)
            copy(precision, subjects.precision[d * visits + c])
            terms = width - 1 if reml else 0
            _row_product(
                at_visit(whitened, c, width), at_visit(whitened, d, width), terms, leverage
            )
            slope = over_subjects(subjects, precision) - over_subjects(subjects, leverage)
            slope -= long_dot(
                response_at(subjects, whitened, c),
                response_at(subjects, whitened, d),
                subjects.spread,
            )
            sums.slope[c, d] = sums.slope[d, c] = slope


@inlined
def direction_row(direction: Vector, a: int, visits: int) -> Vector:
    return part(direction, a * visits, (a + 1) * visits)


@kernel
def trace_with(matrix: Matrix, direction: Vector) -> Lanes:
    """tr(MD), for a symmetric D that is held by rows."""
    total = splat(0.0)
    for a in range(matrix.size):
        total += dot(matrix[a], direction_row(direction, a, matrix.size), matrix.size)
    return total


@kernel
def mix_visits(subjects: Subjects, weights: Vector, table: Matrix) -> bool:
    """Fill `subjects.row` with this mix of the rows of the small matrices, unless it is zero.

    An unstructured direction has only one or two cells, so skipping zeros saves most of the work.
    """
    width = table.size // weights.size
    found = False
    for b in range(weights.size):
        if not any_lane(weights[b] != 0.0):
            continue
        for j in range(width):
            if not found:
                fill(subjects.row[j], 0.0)
            add_multiple(weights[b], table[b * width + j], subjects.row[j], table.width)
        found = True
    return found


@kernel
def add_row_products(subjects: Subjects, visit: int, first: int, sums: Triangle) -> None:
    """Add those of one row of U with `subjects.row`, to the rows of the sums from `first` on."""
    own = at_visit(subjects.whitened, visit, subjects.columns)
    for j in range(first, sums.size):
        for k in range(j + 1):
            sums[j, k] += long_dot(own[j], subjects.row[k], subjects.spread)


@inlined
def _fill_middle(subjects: Subjects, observed: bool) -> None:
    """K, in `subjects.square`."""
    visits = subjects.present.size
    weight = 2.0 if observed else 0.0
    for c in range(visits):
        for d in range(visits):
            cell = max(c, d) * visits + min(c, d)
            u_c = response_at(subjects, subjects.whitened, c)
            u_d = response_at(subjects, subjects.whitened, d)
            for i in range(u_c.size):
                rest = fma(subjects.leverage[cell, i], 2.0, -subjects.precision[cell, i])
                subjects.square[c * visits + d, i] = fma(weight * u_c[i], u_d[i], rest)


@inlined
def _follow_direction(
    subjects: Subjects, direction: Vector, mode: int, change: Triangle, square: Matrix
) -> None:
    """Its E and e, and ΣADK in the square."""
    visits = square.size
    first = 0 if mode & (RESTRICTED | DETAILED) else change.size - 1
    fill(cells(change), 0.0)
    for c in range(visits):
        fill(square[c], 0.0)
    for a in range(visits):
        weights = direction_row(direction, a, visits)
        if not mix_visits(subjects, weights, subjects.whitened):
            continue
        add_row_products(subjects, a, first, change)
        mix_visits(subjects, weights, subjects.square)
        for c in range(visits):
            for d in range(visits):
                square[c, d] += long_dot(
                    subjects.precision[a * visits + c], subjects.row[d], subjects.spread
                )


@inlined
def _trace_of_changes(a: Triangle, b: Triangle, mode: int) -> Lanes:
    """tr(EₖEₗ) + 2eₖᵀeₗ, or what the mode has of that."""
    terms = a.size - 1
    total = splat(0.0)
    if mode & RESTRICTED:
        for j in range(terms):
            total += fma(a[j, j], b[j, j], 2.0 * dot(a[j], b[j], j))
    return total if mode & EXPECTED else total + 2.0 * dot(a[terms], b[terms], terms)


@kernel
def find_curvature(
    subjects: Subjects, directions: Matrix, sums: Sums, mode: int, hessian: Triangle
) -> None:
    """The Hessian, after `find_slope`. It also fills the `changes`."""
    _fill_middle(subjects, not mode & EXPECTED)
    for k in range(directions.size):
        change = as_triangle(sums.changes[k], subjects.columns)
        _follow_direction(subjects, directions[k], mode, change, sums.square)
        for m in range(k + 1):
            other = as_triangle(sums.changes[m], subjects.columns)
            shared = _trace_of_changes(change, other, mode)
            hessian[k, m] = trace_with(sums.square, directions[m]) - shared
