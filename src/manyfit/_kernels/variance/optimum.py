"""The best point that the search for variance components has found."""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, minimum, no_lanes, sqrt, where
from ..._jit.views import (
    Arena,
    Matrix,
    Triangle,
    Vector,
    cells,
    copy,
    copy_where,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    rescale,
)
from ..optimise.driver import ARRIVED, DIFFERENCE_STEP, LEAST
from .coefficients import Scaling, new_scaling
from .components import Components, count_cells, largest_cell

# The places in `Found.outcome`.
BEST = 0  # the least criterion
BEST_BY_ML = 1  # that of the plain likelihood, or of Laplace's, for comparing fits
TAKEN = 2  # steps
SETTLED = 3  # 1 if the best point is a confirmed optimum, and otherwise 0
BEST_PROPAGATED = 4  # the least by expectation propagation, where quadrature gives the criterion
_OUTCOMES = 5

NEARLY_ZERO = 1e-4  # a parameter that ends below this is zero
SCALED_UP = 2.0  # times its floor: a cell of the anchor's diagonal that is no longer about that
_SAME_OPTIMUM = 1e-9  # two optima whose criteria differ by less are one
_BARELY_LOWER = 1e-6


class Found(NamedTuple):
    start: Vector  # of the parameters after Λ's
    point: Vector
    anchor: Triangle
    floors: Vector
    hessian: Triangle
    changes: Matrix  # for each cell of Λ, the information once its parameter has moved
    outcome: Vector
    asked: Vector  # the optimiser's trial, while the criterion has its place
    scaling: Scaling


@inlined
def new_found(arena: Arena, parts: Components) -> Found:
    size = parts.newton.trial.size
    variances = count_cells(parts.pattern)
    start = new_vector(arena, size)
    if not overdrawn(arena):
        fill(start, 0.0)
    return Found(
        start=start,
        point=new_vector(arena, size),
        anchor=new_triangle(arena, parts.root.size),
        floors=new_vector(arena, parts.root.size),
        hessian=new_triangle(arena, size),
        changes=new_matrix(arena, variances, cells(parts.products).size),
        outcome=new_vector(arena, _OUTCOMES),
        asked=new_vector(arena, size),
        scaling=new_scaling(arena, size - variances),
    )


@inlined
def parameter_unit(anchor: Triangle) -> Lanes:
    """The optimiser's unit of a parameter. Rounding grows as Λ, and a difference's best step as the
    root of the rounding.
    """
    return sqrt(largest_cell(anchor))


@kernel
def keep_if_better(parts: Components, found: Found, tried: Mask, by_ml: bool, steps: Lanes) -> None:
    """Compare where the optimiser has ended with the best point.

    An optimum that is confirmed beats a point that is barely lower.
    """
    newton = parts.newton
    outcome = found.outcome
    value = newton.state[LEAST]
    settled = newton.state[ARRIVED] > 0.0
    if by_ml:
        outcome[BEST_BY_ML] = where(tried, minimum(outcome[BEST_BY_ML], value), outcome[BEST_BY_ML])
        return
    margin = where(
        outcome[SETTLED] > 0.0,
        where(settled, _SAME_OPTIMUM, _BARELY_LOWER),
        where(settled, -_BARELY_LOWER, 0.0),
    )
    better = tried & (value < outcome[BEST] - margin)
    copy_where(better, newton.region.point, found.point)
    copy_where(better, parts.floors, found.floors)
    copy_where(better, cells(parts.anchor), cells(found.anchor))
    copy_where(better, cells(newton.region.hessian), cells(found.hessian))
    unit = where(better, parameter_unit(parts.anchor), 1.0)
    rescale(unit, found.point)
    rescale(1.0 / (unit * unit), cells(found.hessian))
    outcome[BEST] = where(better, value, outcome[BEST])
    outcome[TAKEN] = where(better, steps, outcome[TAKEN])
    outcome[SETTLED] = where(better, where(settled, 1.0, 0.0), outcome[SETTLED])


@inlined
def return_to_best(parts: Components, found: Found) -> None:
    copy(found.point, parts.newton.trial)
    copy(cells(found.anchor), cells(parts.anchor))
    copy(found.floors, parts.floors)


@kernel
def on_edge(parts: Components, found: Found) -> Mask:
    """Where Λ is singular. Also sets to zero the parameters that nearly are."""
    edge = no_lanes()
    cell = 0
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            small = abs(found.point[cell]) < NEARLY_ZERO
            if j == k:
                edge |= small
            else:
                small &= found.anchor[k, k] < SCALED_UP
            found.point[cell] = where(small & edge, 0.0, found.point[cell])
            cell += 1
    return edge


@inlined
def difference_step(found: Found) -> Lanes:
    """For the information's derivative by a parameter."""
    return DIFFERENCE_STEP * parameter_unit(found.anchor)


@inlined
def keep_information(parts: Components, information: Vector) -> None:
    """The products over r², which go as the coefficients' information; and last, 1/r²."""
    last = parts.products.size - 1
    scale = parts.lower[last, last] * parts.lower[last, last]
    for k in range(information.size):
        information[k] = cells(parts.products)[k] * scale
    information[information.size - 1] = scale  # y's own cell would say nothing
