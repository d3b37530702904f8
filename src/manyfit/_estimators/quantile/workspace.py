"""The buffers that the stages of a quantile fit share, and the small steps that they all take."""

from typing import NamedTuple

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, Mask, fma, lane_max, minimum, splat, where
from ..._jit.views import Vector, part
from ..._kernels.batch.problems import lane_total
from ..._kernels.inference.model import Model
from ..._kernels.refit.resident import (
    RESIDUAL,
    STATE,
    WEIGHT,
    Resident,
    Solver,
    combine,
    factor_weighted,
    project,
    solve_weighted,
)

# What `Resident.data` holds for each row. The first seven are the interior-point method's, and the
# later stages use them again under names of their own.
DUAL = STATE  # a, between 0 and 1
SLACK = STATE + 1  # s = 1 − a
UNDER = STATE + 2  # u, the residual's negative part
OVER = STATE + 3  # v, its positive part
DUAL_STEP = STATE + 4
UNDER_STEP = STATE + 5
OVER_STEP = STATE + 6
ROOT_WEIGHT = STATE + 7  # the root of its weight in the next least-squares solve
SCRATCH = STATE + 8
STATE_COUNT = 9

_ZERO = 1e-9  # in units of the mean residual: a row this close is on the fit


class Workspace(NamedTuple):
    """The rows' basis Z and their residuals have been multiplied by the caller's weights."""

    rows: Resident
    model: Model  # the least-squares fit
    solver: Solver
    coef: Vector  # how far the fit has moved from that, in the basis
    step: Vector


@inlined
def is_present(rows: Resident, i: int) -> Mask:
    return rows.data[WEIGHT, i] != 0.0


@inlined
def is_off_fit(rows: Resident, i: int, mean_weight: Lanes) -> Mask:
    """A light row's weighted residual is small wherever it lies."""
    return abs(rows.data[RESIDUAL, i]) > _ZERO * minimum(rows.data[WEIGHT, i] / mean_weight, 1.0)


@inlined
def lane_greatest(rows: Resident, value: Lanes) -> Lanes:
    """Completes a maximum over rows, as `lane_total` does a sum."""
    return lane_max(value) if rows.spread else value


@inlined
def check_loss(rows: Resident, residuals: Vector, q: Lanes) -> Lanes:
    """Σ ρ(r), where ρ(r) is q·r above the fit and (q − 1)·r below it."""
    loss = splat(0.0)
    for i in range(residuals.size):
        loss = fma(residuals[i], where(residuals[i] < 0.0, q - 1.0, q), loss)
    return lane_total(rows.spread, loss)


@inlined
def total_loss(rows: Resident, q: Lanes) -> Lanes:
    return check_loss(rows, rows.data[RESIDUAL], q)


@inlined
def factor_rows(space: Workspace, active: Mask) -> None:
    """Leave H = Σ ROOT_WEIGHT²·zzᵀ factored in the solver."""
    factor_weighted(space.rows, space.rows.data[ROOT_WEIGHT], space.model, active, space.solver)


@inlined
def solve_step(rows: Resident, solver: Solver, step: Vector) -> Lanes:
    """step = H⁻¹g, where g = Zᵀ·SCRATCH. Returns gᵀH⁻¹g."""
    project(rows, rows.data[SCRATCH], step)
    return solve_weighted(solver, step)


@inlined
def step_on_rows(rows: Resident, step: Vector) -> None:
    """SCRATCH = Z·step, the change in each fitted value."""
    combine(rows, step, part(step, 0, 0), rows.data[SCRATCH])
