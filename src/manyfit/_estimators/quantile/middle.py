"""Where many fits share the least loss, finds the one in their middle.

They form a polytope, on which some rows are held on the fit and the free ones keep their sides.
The search starts at its analytic centre, the least of the barrier −Σ log |residual| over the free
rows. It then takes the free row that most confines the fit, moves to the middle of the chord along
which that row's residual changes, and holds the row there. Each such move takes one dimension from
the polytope. So each group of an even count gets its textbook median.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    Lanes,
    Mask,
    any_lane,
    first_lane,
    fma,
    lane_numbers,
    maximum,
    splat,
    sqrt,
    where,
)
from ..._jit.views import Vector, cells, copy, copy_where, dot
from ..._kernels.batch.problems import lane_total
from ..._kernels.refit.leverage import leverage_of
from ..._kernels.refit.resident import RESIDUAL, Resident, Solver, factor_weighted
from .workspace import (
    DUAL,
    DUAL_STEP,
    ROOT_WEIGHT,
    SCRATCH,
    SLACK,
    Workspace,
    check_loss,
    factor_rows,
    is_present,
    lane_greatest,
    solve_step,
    step_on_rows,
    total_loss,
)

_HELD = DUAL_STEP  # 1 for a row whose residual must not change
_NEXT_HELD = SLACK  # 1 for the row that joins those after this move

_STIFFNESS = 1e7  # a held row's root weight over the others': it then moves 1e-14 as far
_SINGULAR = 1e10  # the held rows' condition number, past which they may not fix the fit
_LOSS_ROUNDING = 1e-11  # the share by which a move may raise the loss
_CENTRING_STEPS = 60
_CENTRED = 1e-5  # Newton's decrement at the analytic centre


@inlined
def _is_free(rows: Resident, i: int) -> Mask:
    return is_present(rows, i) & (rows.data[_HELD, i] == 0.0)


@kernel
def _factor_barrier(space: Workspace, active: Mask) -> None:
    """The barrier's curvature, with a far greater one for the held rows."""
    rows = space.rows
    data = rows.data
    largest = splat(0.0)
    for i in range(data.width):
        data[ROOT_WEIGHT, i] = where(_is_free(rows, i), 1.0 / abs(data[RESIDUAL, i]), 0.0)
        largest = maximum(largest, data[ROOT_WEIGHT, i])
    stiff = _STIFFNESS * lane_greatest(rows, largest)
    for i in range(data.width):
        data[ROOT_WEIGHT, i] = fma(data[_HELD, i], stiff, data[ROOT_WEIGHT, i])
    factor_rows(space, active)


@kernel
def _mark_nearest_row(rows: Resident, solver: Solver, scratch: Vector) -> Lanes:
    """Put 1 in SCRATCH for the first free row of greatest leverage, and 0 for all others.

    Returns the sum of the free rows' leverages: to rounding, the polytope's dimension.
    """
    data = rows.data
    most = splat(0.0)
    dimension = splat(0.0)
    for i in range(data.width):
        root_weight = data[ROOT_WEIGHT, i] * (1.0 - data[_HELD, i])
        data[SCRATCH, i] = leverage_of(rows, solver, i, root_weight, scratch)
        most = maximum(most, data[SCRATCH, i])
        dimension += data[SCRATCH, i]
    unmarked = most == lane_greatest(rows, most)
    if rows.spread:
        unmarked &= lane_numbers() == first_lane(unmarked)
    for i in range(data.width):
        found = unmarked & (data[SCRATCH, i] == most)
        data[SCRATCH, i] = where(found, 1.0, 0.0)
        unmarked &= ~found
    return lane_total(rows.spread, dimension)


@kernel
def _try_move(
    rows: Resident, q: Lanes, length: Lanes, active: Mask, step: Vector, coef: Vector
) -> Mask:
    """Along the step, whose effect on the rows is in SCRATCH, wherever that keeps the least loss.

    Returns where it has moved.
    """
    data = rows.data
    for i in range(data.width):
        data[SCRATCH, i] = fma(-length, data[SCRATCH, i], data[RESIDUAL, i])
    active &= check_loss(rows, data[SCRATCH], q) <= (1.0 + _LOSS_ROUNDING) * total_loss(rows, q)
    copy_where(active, data[SCRATCH], data[RESIDUAL])
    for j in range(coef.size):
        coef[j] += where(active, length * step[j], 0.0)
    return active


@inlined
def _move_to_analytic_centre(space: Workspace, q: Lanes, active: Mask) -> None:
    """By damped Newton steps. The order of the rows cannot change this start."""
    rows = space.rows
    data = rows.data
    for _ in range(_CENTRING_STEPS):
        if not any_lane(active):
            break
        _factor_barrier(space, active)
        for i in range(data.width):
            data[SCRATCH, i] = where(_is_free(rows, i), -1.0 / data[RESIDUAL, i], 0.0)
        decrement = sqrt(solve_step(rows, space.solver, space.step))
        step_on_rows(rows, space.step)
        moved = _try_move(rows, q, 1.0 / (1.0 + decrement), active, space.step, space.coef)
        active = moved & (decrement > _CENTRED)


@inlined
def _half_way(rows: Resident) -> Lanes:
    """The multiple of SCRATCH that is midway between the first free row met in each direction."""
    data = rows.data
    ahead = splat(0.0)
    behind = splat(0.0)
    for i in range(data.width):
        rate = where(_is_free(rows, i), data[SCRATCH, i] / data[RESIDUAL, i], 0.0)
        ahead = maximum(ahead, rate)
        behind = maximum(behind, -rate)
    return 0.5 / lane_greatest(rows, ahead) - 0.5 / lane_greatest(rows, behind)


@inlined
def _halve_chord(space: Workspace, q: Lanes, active: Mask) -> Mask:
    """That of the row marked in SCRATCH, which is then held. Returns where it has moved."""
    rows = space.rows
    data = rows.data
    solve_step(rows, space.solver, space.step)
    copy(data[SCRATCH], data[_NEXT_HELD])
    step_on_rows(rows, space.step)
    moved = _try_move(rows, q, _half_way(rows), active, space.step, space.coef)
    for i in range(data.width):
        data[_HELD, i] += data[_NEXT_HELD, i]
    return moved


@inlined
def _hold_rows_on_fit(space: Workspace) -> Mask:
    """Returns where those rows fix the fit, so that the optimum is unique.

    At the interior-point method's end, either a row's residual or its a·s has vanished.
    """
    rows = space.rows
    solver = space.solver
    data = rows.data
    for i in range(data.width):
        on_fit = abs(data[RESIDUAL, i]) < data[DUAL, i] * data[SLACK, i]
        data[_HELD, i] = where(on_fit & is_present(rows, i), 1.0, 0.0)
    factor_weighted(rows, data[_HELD], space.model, False, solver)
    largest = splat(0.0)
    for j in range(space.coef.size):
        largest = maximum(largest, solver.products[j, j])
    inverse = cells(solver.inverse)
    return largest * dot(inverse, inverse, inverse.size) < _SINGULAR


@kernel
def move_to_middle(space: Workspace, q: Lanes, active: Mask) -> None:
    """From the interior-point method's end."""
    active &= ~_hold_rows_on_fit(space)
    for move in range(space.coef.size + 1):
        if not any_lane(active):
            break
        _factor_barrier(space, active)
        dimension = _mark_nearest_row(space.rows, space.solver, space.step)
        active &= dimension > 0.5
        beyond_a_line = dimension > 1.5
        if move == 0:
            _move_to_analytic_centre(space, q, active & beyond_a_line)
        else:
            active = _halve_chord(space, q, active) & beyond_a_line
