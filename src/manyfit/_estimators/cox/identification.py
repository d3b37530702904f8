"""What the risk sets leave unidentified, and the basis in which the information is the identity.

A column is *aliased* if it does not vary within any risk set, beyond what the earlier ones do. One
that is constant in each stratum is an example, and least squares cannot know that.

The likelihood is *monotone* along a direction in which every event is the highest of its risk set
(Bryson and Johnson 1981). Newton's method then runs on until the information there has vanished.
That direction is *lost*, and the terms in it are infinite. The others have reached their limits.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, no_lanes, splat, sqrt, where
from ..._jit.views import (
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    columns_of,
    copy,
    dot,
    fill,
    part,
    rescale,
)
from ..._kernels.batch.problems import BLOCK
from ..._kernels.inference.model import STRAY, Model, normalise
from ..._kernels.linalg.triangular import compose, eliminate, invert_row, multiply_lower
from .partial import PIVOT_FLOOR, State, largest_over_rows

_ALIASED = 1e-11  # of Σ Hz², a hundred times the floor of a pivot
_LOST = 1e-6  # of an event's weight: η's standard error at the farthest row is then over 1,000
_STRAY = 1e5  # what a dependence gives at the farthest row. Its own error adds under 0.001


class Basis(NamedTuple):
    """A row x has the coordinates z = T·x − centre. A negative diagonal marks a dependence."""

    inverse: Triangle  # T
    centre: Vector


@inlined
def open_basis(model: Model, state: State, basis: Basis) -> None:
    """From that of least squares, whose first column is the constant."""
    terms = basis.centre.size
    for j in range(terms):
        copy(part(model.inverse[j + 1], 1, j + 2), basis.inverse[j])
        state.in_model[j] = where(basis.inverse[j, j] > 0.0, 1.0, 0.0)
    multiply_lower(basis.inverse, part(model.origin, 1, terms + 1), basis.centre)
    for j in range(terms):
        basis.centre[j] -= model.inverse[j + 1, 0]


@kernel
def _change_columns(change: Triangle, columns: Matrix) -> None:
    for start in range(0, columns.width, BLOCK):
        block = columns_of(columns, start, min(start + BLOCK, columns.width))
        for j in range(change.size - 1, -1, -1):
            rescale(change[j, j], block[j])
            for k in range(j):
                add_multiple(change[j, k], block[k], block[j], block.width)


@kernel
def _change_basis(state: State, change: Triangle, basis: Basis) -> None:
    """Each z becomes change·z, and every η stays as it is. The change is used up."""
    coef = state.coef
    _change_columns(change, state.basis)
    _change_columns(change, state.means)
    multiply_lower(change, basis.centre, basis.centre)
    for j in range(coef.size - 1, -1, -1):
        coef[j] /= change[j, j]
        add_multiple(-coef[j], change[j], coef, j)
    compose(change, basis.inverse)
    for j in range(coef.size):
        copy(change[j], basis.inverse[j])


@kernel
def _find_change(state: State, least: Vector, chosen: Mask) -> Mask:
    """In the solver's inverse: L⁻¹ for J in the chosen lanes, and otherwise the identity.

    A column whose pivot is no more than the least gets its dependence. Returns where any did.
    """
    lower = state.solver.lower
    change = state.solver.inverse
    dropped = no_lanes()
    for j in range(lower.size):
        pivot = eliminate(lower, state.solver.products[j], j)
        counts = chosen & (state.in_model[j] != 0.0)
        is_kept = counts & (pivot > least[j])
        lower[j, j] = where(is_kept, 1.0 / sqrt(pivot), 0.0)
        diagonal = lower[j, j]
        if any_lane(counts & ~is_kept):
            stray = _STRAY / largest_over_rows(state.sets.spread, state.basis[j])
            diagonal = where(is_kept, diagonal, where(stray < 1e300, -stray, -_STRAY))
            dropped |= counts & ~is_kept
        invert_row(lower, j, diagonal, change[j])
        for k in range(j + 1):
            change[j, k] = where(counts, change[j, k], 1.0 if j == k else 0.0)
    return dropped


@inlined
def _leave_out(state: State, j: int, chosen: Mask, basis: Basis) -> None:
    """Add multiples of column j's dependence to the later columns, until none holds that term."""
    inverse = basis.inverse
    state.in_model[j] = where(chosen, 0.0, state.in_model[j])
    for k in range(j + 1, inverse.size):
        multiple = where(chosen, -inverse[k, j] / inverse[j, j], 0.0)
        add_multiple(multiple, inverse[j], inverse[k], j)
        inverse[k, j] = where(chosen, 0.0, inverse[k, j])
        add_multiple(multiple, state.basis[j], state.basis[k], state.basis.width)
        basis.centre[k] += multiple * basis.centre[j]


@inlined
def drop_aliased(state: State, live: Mask, basis: Basis) -> Mask:
    """After `evaluate` at zero. Returns the lanes that it changes, which need that again."""
    aliased = no_lanes()
    least = state.step
    for j in range(least.size):
        least[j] = _ALIASED * state.squares[j]
        aliased |= live & (state.in_model[j] != 0.0) & ~(state.pivots[j] > least[j])
    if any_lane(aliased):
        _find_change(state, least, aliased)
        _change_basis(state, state.solver.inverse, basis)
        for j in range(least.size):
            _leave_out(state, j, (state.in_model[j] != 0.0) & (basis.inverse[j, j] < 0.0), basis)
    return aliased


@kernel
def least_pivots(state: State, least: Vector) -> None:
    """Under which a direction of a monotone likelihood is lost."""
    for j in range(least.size):
        farthest = largest_over_rows(state.sets.spread, state.basis[j])
        least[j] = _LOST * state.unit * farthest * farthest


@inlined
def whiten(state: State, live: Mask, levelled: Mask, basis: Basis) -> Mask:
    """At the optimum. Returns the fits that have lost a direction."""
    least = state.step
    monotone = levelled
    for j in range(least.size):  # one long step may have gone all the way
        is_rounding = ~(state.pivots[j] > PIVOT_FLOOR * state.squares[j])
        monotone |= live & (state.in_model[j] != 0.0) & is_rounding
    fill(least, 0.0)
    if any_lane(monotone):
        least_pivots(state, least)
        for j in range(least.size):
            least[j] = where(monotone, least[j], 0.0)
    separated = _find_change(state, least, live)
    _change_basis(state, state.solver.inverse, basis)
    return separated


@kernel
def term_axis(state: State, basis: Basis, term: int, axis: Vector) -> tuple[Lanes, Mask]:
    """The unit vector a along which a term is measured, so that it is some multiple of aᵀθ.

    Returns that multiple, which is a finite term's standard error, and where the term is infinite.
    """
    inverse = basis.inverse
    for j in range(axis.size):
        axis[j] = inverse[j, term] * state.in_model[j] if j >= term else splat(0.0)
    unit = normalise(inverse, axis)
    squares = splat(0.0)
    strays = splat(0.0)
    for j in range(axis.size):
        is_lost = inverse[j, j] < 0.0
        squares = where(is_lost, squares, fma(axis[j], axis[j], squares))
        strays = where(is_lost, fma(axis[j], axis[j], strays), strays)
    infinite = strays > STRAY * STRAY * squares
    for j in range(axis.size):
        axis[j] = where(infinite | (inverse[j, j] > 0.0), axis[j], 0.0)
    length = sqrt(dot(axis, axis, axis.size))
    rescale(1.0 / length, axis)
    return unit * length, infinite
