"""One problem of any factors, and its products [X y]ᵀV⁻¹[X y].

For a column c, the effects u = H⁻¹AᵀWc minimise |c − Au|²_W + |u|², and that minimum is cᵀV⁻¹c.
So each product is that of two columns' residuals plus that of their effects, and nothing cancels.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, sqrt, where
from ..._jit.views import (
    Matrix,
    Table,
    Vector,
    add_multiple,
    add_product,
    copy,
    fill,
    subtract_product,
)
from ..linalg.dense import inner
from ..math.families import GAUSSIAN, Family
from ..refit.newton import STATES_END
from ..refit.resident import RESIDUAL, Resident
from .components import REACH_OF_SQUARES, Components, largest_cell, shift_column, weighted_product
from .equations import (
    Equations,
    add_effects,
    clear_floats,
    factor_equations,
    gather_effects,
    scale_columns,
    solve_equations,
    sum_by_effect,
)
from .integrals.dispersion import Dispersion
from .large_effects import factor_by_rotations

# Rows of the resident data, after those of a GLM.
FIXED_PART = STATES_END  # the offset + Xβ
BY_PREDICTOR = STATES_END + 1  # the criterion's derivative by that
MEAN_SCORE = STATES_END + 2  # over the effects' posterior
TEMPORARY = STATES_END + 3
SITE_SHIFT = STATES_END + 4  # the ν of `propagation.py`, whose τ is the system's weight
PRECISION_CHANGE = STATES_END + 5
SCORE_CHANGE = STATES_END + 6
SHRUNK_MEAN = STATES_END + 7  # a negative binomial's μ/(1 + αμ)
ROWS_END = STATES_END + 8

# Rows of `Problem.vectors`.
MODES, MODE_STEP, MODE_SCORE, ADJOINT, PER_EFFECT = range(5)

_REFINEMENTS = 2  # each gains a factor of εΛ
_DEPENDENT = 0.01  # a squared correlation of two columns that is worth removing


class Quadrature(NamedTuple):
    """A grid with its nodes in the lanes, and room for one group. Laplace's method has no nodes."""

    grid: Matrix  # a row for each coordinate of the nodes x, and then their weights × exp(|x|²/2)
    per_node: Matrix
    per_effect: Table


class Problem(NamedTuple):
    system: Equations
    rows: Resident
    family: Family
    residuals: Matrix  # what the effects leave of each column of [X y]
    solved: Table  # each one's effects, negated
    vectors: Table  # with a value for each effect
    unit: float  # of the optimiser's coefficients
    constant: Vector  # a constant's coordinates in the basis
    quadrature: Quadrature
    dispersion: Dispersion
    propagates: bool  # whether a GLM's criterion is that of expectation propagation


@inlined
def has_large_effects(parts: Components) -> bool:
    return largest_cell(parts.root)[0] > REACH_OF_SQUARES


@inlined
def factor_effects(system: Equations, parts: Components) -> float:
    return factor_by_rotations(system) if has_large_effects(parts) else factor_equations(system)


@kernel
def take_out_effects(problem: Problem, parts: Components, j: int) -> None:
    """Replace the column in `residuals[j]` by what its effects, `solved[j]`, leave of it."""
    system = problem.system
    left = problem.residuals[j]
    solved = problem.solved[j]
    step = problem.vectors[MODE_STEP]
    weighted = problem.rows.data[TEMPORARY]
    clear_floats(solved)
    for _ in range(1 + _REFINEMENTS if has_large_effects(parts) else 1):
        # `solved` holds −u, so that adding A times a step takes it from the column.
        for e in range(step.size):
            step[e] = -solved[e]
        fill(weighted, 0.0)
        subtract_product(system.weights, left, weighted)
        sum_by_effect(system, weighted, step)
        solve_equations(system, step)
        add_effects(system, step, left)
        for e in range(step.size):
            solved[e] += step[e]


@kernel
def _product(problem: Problem, parts: Components, j: int, k: int) -> Lanes:
    """Of two columns under V⁻¹, once their effects are taken out."""
    squares = inner(problem.solved[j], problem.solved[k], problem.solved.width)
    left = problem.residuals
    return weighted_product(parts, problem.system.weights, left[j], left[k]) + squares


@inlined
def _column(problem: Problem, j: int) -> Vector:
    """Of [X y]."""
    rows = problem.rows
    return rows.basis[j] if j < rows.basis.size else rows.data[RESIDUAL]


@inlined
def _separate(problem: Problem, parts: Components, j: int) -> None:
    """Large effects leave columns nearly dependent under V⁻¹, and their products would cancel. So
    this column of the basis is made about orthogonal to the earlier ones.
    """
    column = _column(problem, j)
    products = parts.products
    for turn in range(_REFINEMENTS * j):
        k = turn % j
        product = _product(problem, parts, j, k)[0]
        if product**2 > _DEPENDENT * (products[k, k] * _product(problem, parts, j, j))[0]:
            share = -product / products[k, k]
            add_multiple(share, _column(problem, k), column, column.size)
            shift_column(parts, problem.constant, j, k, share)
            copy(column, problem.residuals[j])
            take_out_effects(problem, parts, j)


@kernel
def find_products(problem: Problem, parts: Components, separates: bool) -> None:
    """Fill `products`, once H is factored. A GLM has no column for y, and gets a 1 there."""
    last = problem.residuals.size - 1
    for j in range(last + 1):
        copy(_column(problem, j), problem.residuals[j])
        take_out_effects(problem, parts, j)
        if separates:
            _separate(problem, parts, j)
        for k in range(j + 1):
            parts.products[j, k] = _product(problem, parts, j, k)
    if problem.family.family != GAUSSIAN:
        parts.products[last, last] = 1.0


@kernel
def find_floors(problem: Problem, parts: Components) -> None:
    """How much the other factors' effects add to the noise about a level's, for each column of Z.

    It is √(wᵀw / wᵀV⁻¹w), where V has only the other factors' effects, and w is the column with
    alternate signs at its levels. With one factor the floors stay at 1.
    """
    system = problem.system
    factors = parts.pattern.factors
    crossing = system.crossing
    signs = problem.solved[0]
    column = problem.residuals[0]
    if factors[factors.size - 1] == 0:
        return
    for j in range(factors.size):
        scale_columns(parts, system)
        for k in range(factors.size):
            if factors[k] == factors[j]:
                fill(system.scaled[k], 0.0)
        factor_effects(system, parts)
        sign = 1.0
        for e in range(signs.size):
            sign = -sign if crossing.effect_columns[e] == j else sign
            signs[e] = sign
        gather_effects(system, signs)
        fill(column, 0.0)
        add_product(system.z[j], system.row_effects[j], column)
        whole = weighted_product(parts, system.weights, column, column)
        take_out_effects(problem, parts, 0)
        ratio = whole / _product(problem, parts, 0, 0)
        parts.floors[j] = where(ratio > 1.0, sqrt(ratio), 1.0)
