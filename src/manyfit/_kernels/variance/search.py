"""The search for variance components, from several starts where there may be several optima."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, maximum, minimum, splat, where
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
)
from ..batch.problems import Problems
from ..math.elementary import INF
from ..optimise.driver import (
    ARRIVED,
    DECREMENT,
    LEAST,
    PROBE_STEP,
    STEPS,
    Goal,
    advance,
    start_newton,
)
from .components import DETAILED, FEWEST_LEVELS, ROWS, Components, count_cells

BEST, BEST_BY_ML, TAKEN, SETTLED, _FINDINGS = range(5)
_TOLERANCE, _ML_TOLERANCE = 1e-14, 1e-9  # only the value of the second optimum is kept
_NEARLY_ZERO = 1e-4  # a parameter that ends below this is zero
_LARGEST = 38.0  # the noise is then lost in the rounding of the effects
# A second optimum is found in up to 2% of awkward fits with 4 levels, 0.3% with 16 and 0.1% with
# 40. All the starts are tried with few levels, and three with a moderate number.
_STARTS, _FEW, _MODERATE = 6, 14.0, 48.0
_MANY_ROWS = 1000.0  # with more, even a few levels are each well measured
_SAME_PLACE = 0.25  # a later start that comes so near to the best point is given up


class Found(NamedTuple):
    point: Vector
    hessian: Triangle
    changes: Matrix  # for each cell of Λ, the information once its parameter has moved
    notes: Vector


@inlined
def new_found(arena: Arena, parts: Components) -> Found:
    size, terms = parts.newton.trial.size, parts.products.size
    changes = new_matrix(arena, count_cells(parts.pattern), terms * (terms + 1) // 2)
    return Found(
        new_vector(arena, size), new_triangle(arena, size), changes, new_vector(arena, _FINDINGS)
    )


@kernel
def _choose_start(parts: Components, found: Found, number: int) -> None:
    """Middling, large and small variances; then mixtures of those, with correlations."""
    newton, cell = parts.newton, 0
    copy(found.point, newton.trial)
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            turn = (number + j) % 2
            own = (
                1.2
                if number == 0
                else 3.5
                if number == 1
                else 0.2
                if number == 2
                else 0.3 + 2.5 * turn
            )
            across = 0.0 if number < 3 else 1.5 * (1 - 2 * ((number // 2 + j + k) % 2))
            newton.trial[cell], cell = own if j == k else across, cell + 1


@kernel
def _keep(parts: Components, found: Found, tried: Mask, second: bool) -> None:
    """An optimum that is confirmed beats a point that is barely lower."""
    newton, notes = parts.newton, found.notes
    value, settled = newton.notes[LEAST], newton.notes[ARRIVED] > 0.0
    if second:
        notes[BEST_BY_ML] = where(tried, minimum(notes[BEST_BY_ML], value), notes[BEST_BY_ML])
        return
    margin = where(notes[SETTLED] > 0.0, where(settled, 1e-9, 1e-6), where(settled, -1e-6, 0.0))
    better = tried & (value < notes[BEST] - margin)
    copy_where(better, newton.region.point, found.point)
    copy_where(better, cells(newton.region.hessian), cells(found.hessian))
    notes[BEST], notes[TAKEN] = (
        where(better, value, notes[BEST]),
        where(better, newton.notes[STEPS], notes[TAKEN]),
    )
    notes[SETTLED] = where(better, where(settled, 1.0, 0.0), notes[SETTLED])


@kernel
def on_edge(parts: Components, found: Found) -> Mask:
    """Also sets to zero the parameters that nearly are."""
    edge, cell = splat(0.0) != 0.0, 0
    for j in range(parts.root.size):
        for k in range(parts.pattern.blocks[j], j + 1):
            small = abs(found.point[cell]) < _NEARLY_ZERO
            if j == k:
                edge |= small
            found.point[cell] = where(small & edge, 0.0, found.point[cell])
            cell += 1
    return edge


@inlined
def probe_step(found: Found, cell: int) -> Lanes:
    """At zero the derivative says nothing, so the probe goes to where Λ is 1."""
    return where(found.point[cell] == 0.0, math.asinh(1.0), PROBE_STEP)


@inlined
def keep_information(parts: Components, information: Vector) -> None:
    last = parts.products.size - 1
    scale = parts.lower[last, last] * parts.lower[last, last]
    for k in range(information.size):
        information[k] = cells(parts.products)[k] * scale


@inlined
def _is_doubtful(parts: Components, found: Found, number: int, second: bool) -> Mask:
    levels, several = parts.tallies[FEWEST_LEVELS], found.changes.size > 1
    wanted = (levels < _FEW) & (several or number < 3)
    wanted |= (levels < _MODERATE) & (number < 3 and not second)
    return (wanted & (parts.tallies[ROWS] < _MANY_ROWS)) | (found.notes[SETTLED] == 0.0)


@kernel
def _leads_nowhere(parts: Components, found: Found, least: Lanes) -> Mask:
    """Whether a later start is on its way to the best point, or to a worse one."""
    newton, distance, count = parts.newton, splat(0.0), found.changes.size
    for cell in range(count):
        distance = maximum(distance, abs(abs(newton.region.point[cell]) - abs(found.point[cell])))
    value, ahead = newton.notes[LEAST], abs(found.point[0]) - abs(newton.region.point[0])
    homing = (ahead * newton.region.gradient[0] < 0.0) & (parts.tallies[FEWEST_LEVELS] >= _FEW)
    homing &= newton.notes[STEPS] == 0.0
    beaten = (newton.notes[DECREMENT] < 1e-3) & (value > least + 0.1)
    known = (distance < _SAME_PLACE) | beaten | (homing & (count == 1))
    return known & (value >= least) & (found.notes[SETTLED] > 0.0)


def searcher(criterion: Callable, State: Any) -> Any:
    """A kernel that minimises `criterion(state, parts, mode, active)`, whose last evaluation is at
    the optimum. A restricted fit also finds the greatest plain likelihood, for comparisons.
    """

    def search(
        problems: Problems, state: State, parts: Components, found: Found, live: Mask
    ) -> None:
        newton, notes, reml = parts.newton, found.notes, parts.pattern.reml
        notes[BEST], notes[BEST_BY_ML], notes[TAKEN], notes[SETTLED] = INF, INF, 0.0, 0.0
        fill(found.point, 0.0)
        for cell in range(found.changes.size):
            newton.region.lowest[cell], newton.region.highest[cell] = -_LARGEST, _LARGEST
        for turn in range(_STARTS * (1 + reml)):
            second, number = turn >= _STARTS, turn % _STARTS
            tried = active = live & _is_doubtful(parts, found, number, second) if number else live
            if not any_lane(active):
                continue
            if turn == _STARTS:
                copy(found.point, newton.trial)
                copy(cells(found.hessian), cells(newton.region.hessian))
            else:
                _choose_start(parts, found, number)
            start_newton(newton, 1.0, turn == _STARTS)
            while any_lane(active) and not problems.stop[0]:
                value = criterion(state, parts, int(reml and not second), active)
                blur = 2e-15 * (abs(value) + 8.0 * parts.tallies[ROWS])
                tolerance = splat(_ML_TOLERANCE if second else _TOLERANCE)
                goal = Goal(
                    tolerance, where(blur < INF, blur, 0.0), splat(1.0), parts.pattern.max_iter
                )
                active = advance(newton, value, active, goal)
                if number:
                    active &= ~_leads_nowhere(parts, found, notes[BEST_BY_ML if second else BEST])
            _keep(parts, found, tried, second)
        on_edge(parts, found)
        for cell in range(0 if problems.stop[0] else found.changes.size + 1):
            copy(found.point, newton.trial)
            if cell < found.changes.size:
                newton.trial[cell] += probe_step(found, cell)
            notes[BEST] = criterion(state, parts, int(reml) | DETAILED, live)
            if cell < found.changes.size:
                keep_information(parts, found.changes[cell])

    return kernel(search)
