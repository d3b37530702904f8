"""The forms of the visits' covariance Σ = LLᵀ, and its derivatives by their parameters.

An unstructured one is measured from the best L so far, its anchor: L = anchor·(I + F)·exp(Δ/2),
where the parameters are the cells of a diagonal Δ and of an F below it. Each evaluation's
derivatives are taken as if it were the anchor, so its directions (`criterion.py`) are cells.

An autoregressive one has Σ[a, b] = sₐ·s_b·ρ^|a − b|. Its parameters are atanh ρ, and then the
logarithm of one s or of each.
"""

from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, fma, splat
from ...._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    cells,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
)
from ...linalg.triangular import compose, solve_lower
from ...math.elementary import exp
from ...optimise.driver import Newton
from .criterion import direction_row, trace_with

STRUCTURES = "unstructured", "ar1", "heterogeneous_ar1"
UNSTRUCTURED, AR1, HETEROGENEOUS_AR1 = range(len(STRUCTURES))
_NONE = -1  # in place of a parameter to differentiate by
_ORDERS = 3  # of derivatives, from 0


class ErrorCov(NamedTuple):
    structure: int
    root: Triangle  # L
    anchor: Triangle
    directions: Matrix  # each Dₖ, by rows
    deviations: Vector  # s
    powers: Matrix  # ρ to each lag, and its two derivatives by atanh ρ
    factor: Triangle  # workspace, as is the next
    derivative: Vector


@inlined
def new_covariance(arena: Arena, structure: int, visits: int, parameters: int) -> ErrorCov:
    return ErrorCov(
        structure=structure,
        root=new_triangle(arena, visits),
        anchor=new_triangle(arena, visits),
        directions=new_matrix(arena, parameters, visits * visits),
        deviations=new_vector(arena, visits),
        powers=new_matrix(arena, _ORDERS, visits),
        factor=new_triangle(arena, visits),
        derivative=new_vector(arena, visits * visits),
    )


@inlined
def scale_parameter(cov: ErrorCov, visit: int) -> int:
    """The place of an autoregression's log s at this visit."""
    return 1 if cov.structure == AR1 else 1 + visit


@inlined
def _set_unstructured(cov: ErrorCov, newton: Newton) -> None:
    """The anchor belongs to the optimiser's best point."""
    move = cov.factor
    for k in range(newton.trial.size):
        cells(move)[k] = newton.trial[k] - newton.region.point[k]
    for b in range(move.size):
        move[b, b] = exp(0.5 * move[b, b])
        for a in range(b + 1, move.size):
            move[a, b] *= move[b, b]
    copy(cells(cov.anchor), cells(cov.root))
    compose(cov.root, move)
    for a in range(move.size):
        for b in range(a + 1):
            direction = cov.directions[a * (a + 1) // 2 + b]
            fill(direction, 0.0)
            direction[a * move.size + b] = direction[b * move.size + a] = 1.0


@inlined
def _set_autoregressive(cov: ErrorCov, parameters: Vector) -> None:
    powers = cov.powers
    up = exp(parameters[0])
    innovation = 2.0 / (up + 1.0 / up)  # √(1 − ρ²)
    rho = 0.5 * (up - 1.0 / up) * innovation
    slope = innovation * innovation
    bend = -2.0 * rho * slope
    for order in range(_ORDERS):
        powers[order, 0] = 0.0 if order else 1.0
    for lag in range(powers.width - 1):
        powers[0, lag + 1] = rho * powers[0, lag]
        powers[1, lag + 1] = rho * powers[1, lag] + slope * powers[0, lag]
        powers[2, lag + 1] = (
            rho * powers[2, lag] + 2.0 * slope * powers[1, lag] + bend * powers[0, lag]
        )
    for a in range(cov.root.size):
        cov.deviations[a] = exp(parameters[scale_parameter(cov, a)])
        for b in range(a + 1):
            cov.root[a, b] = (
                cov.deviations[a] * powers[0, a - b] * (innovation if b else splat(1.0))
            )


@inlined
def _exponent(cov: ErrorCov, parameter: int, a: int, b: int) -> int:
    """By which a derivative multiplies Σ[a, b]: how often that has the parameter's s."""
    if parameter <= 0:
        return 1
    return int(scale_parameter(cov, a) == parameter) + int(scale_parameter(cov, b) == parameter)


@kernel
def _differentiate(cov: ErrorCov, first: int, second: int, target: Vector) -> None:
    """An autoregression's Σ, by one or two parameters."""
    visits = cov.root.size
    powers = cov.powers[int(first == 0) + int(second == 0)]
    for a in range(visits):
        for b in range(visits):
            multiple = _exponent(cov, first, a, b) * _exponent(cov, second, a, b)
            target[a * visits + b] = (
                multiple * cov.deviations[a] * cov.deviations[b] * powers[abs(a - b)]
            )


@kernel
def _whiten_square(cov: ErrorCov, square: Vector) -> None:
    """Overwrite a symmetric M with L⁻¹ML⁻ᵀ. The `factor` is L, with its diagonal's reciprocals."""
    visits = cov.root.size
    for _ in range(2):
        for a in range(visits):
            row = direction_row(square, a, visits)
            solve_lower(cov.factor, row, row, visits)
        for a in range(visits):
            for b in range(a):
                above = square[b * visits + a]
                square[b * visits + a] = square[a * visits + b]
                square[a * visits + b] = above


@kernel
def set_covariance(cov: ErrorCov, newton: Newton) -> None:
    """L and the directions, at the optimiser's trial."""
    if cov.structure == UNSTRUCTURED:
        _set_unstructured(cov, newton)
        return
    _set_autoregressive(cov, newton.trial)
    copy(cells(cov.root), cells(cov.factor))
    for a in range(cov.root.size):
        cov.factor[a, a] = 1.0 / cov.root[a, a]
    for k in range(cov.directions.size):
        _differentiate(cov, k, _NONE, cov.directions[k])
        _whiten_square(cov, cov.directions[k])


@kernel
def add_own_curvature(cov: ErrorCov, slope: Matrix, hessian: Triangle) -> None:
    """Add tr(G·L⁻¹Σ″L⁻ᵀ) for each second derivative Σ″, where G is the criterion's slope."""
    if cov.structure != UNSTRUCTURED:
        for k in range(hessian.size):
            for m in range(k + 1):
                _differentiate(cov, k, m, cov.derivative)
                _whiten_square(cov, cov.derivative)
                hessian[k, m] += trace_with(slope, cov.derivative)
        return
    for a in range(slope.size):  # only cells of one column b meet
        for c in range(a + 1):
            for b in range(c + 1):
                multiple = 1.0 if a == b else 2.0
                hessian[a * (a + 1) // 2 + b, c * (c + 1) // 2 + b] += multiple * slope[a, c]


@inlined
def covariance_cell(cov: ErrorCov, a: int, b: int) -> Lanes:
    return dot(cov.root[a], cov.root[b], min(a, b) + 1)


@inlined
def variance_slope(cov: ErrorCov, parameter: int, visit: int) -> Lanes:
    """The derivative of Σ[visit, visit]."""
    row = cov.root[visit]
    total = splat(0.0)
    for a in range(visit + 1):
        along = direction_row(cov.directions[parameter], a, cov.root.size)
        total = fma(row[a], dot(along, row, visit + 1), total)
    return total
