"""The scale of a quantile fit's residuals, where it changes with the regressors.

If all quantiles are linear in x, so is the scale: y = xᵀβ + (xᵀγ)·e, the location–scale model of
Koenker and Zhao (1994). γ is fitted to the absolute residuals, clipped to between a third of
and three times their scale, with weights 1 / (xᵀγ)².

The first step from a constant is Glejser's (1969) test, in Koenker's (1981) form n·R², and says
whether to go on. It holds only for residuals from the middle of the noise (Godfrey 1996): those
from a tail nearly all have one sign, so any error in the slopes passes for a trend in their size.

Here the residuals are unweighted, while the basis still carries the caller's weights. Each
regression divides those out. `typical` is the median size of the residuals that are not 0.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import copy, fill
from ..._kernels.batch.problems import lane_total
from ..._kernels.math.elementary import INF
from ..._kernels.math.ranks import order_statistic
from ..._kernels.refit.leverage import leverage_of
from ..._kernels.refit.resident import EXTRA, RESIDUAL, WEIGHT, Resident
from .workspace import (
    DUAL_STEP,
    ROOT_WEIGHT,
    SCRATCH,
    Workspace,
    factor_rows,
    is_present,
    solve_step,
    step_on_rows,
)

LOCAL_SCALE = EXTRA  # each row's xᵀγ, over the typical residual, but kept positive
_DEVIATION = DUAL_STEP  # the residuals whose sizes are modelled

_QUARTILE = 0.25  # a fit further out than this is not in the middle of the noise
_HUBER_STEPS = 3
_ROUNDING = 1e-9  # of the typical residual
# A residual counts as within this factor of its row's scale. So up to a third of a level's rows
# may be outliers, and a step lowers a scale by no more than that factor.
_MOST_RATIO = 3.0
_SCALE_STEPS = 6  # enough for scales that differ by several hundred times
_EVIDENCE = 2.0  # standard deviations of the test's χ², which is about its 5% point
# A chance trend in the scale also tilts a tail's fit, so there false alarms fall on the very fits
# whose slopes stand out, and cost power. This is about the 2% point.
_TAIL_EVIDENCE = 3.0
_ON_THE_FIT = 1e-3  # the root weight of a row whose residual is 0 by design; it only keeps the rank


@inlined
def _misfit(rows: Resident, i: int, typical: Lanes) -> Lanes:
    """By what share a row's absolute deviation exceeds its scale."""
    deviation = rows.data[_DEVIATION, i]
    ratio = abs(deviation) / (typical * rows.data[LOCAL_SCALE, i])
    ratio = minimum(maximum(ratio, 1.0 / _MOST_RATIO), _MOST_RATIO)
    return where(deviation != 0.0, ratio - 1.0, 0.0)


@kernel
def _regress_misfits(space: Workspace, typical: Lanes, centre: Lanes, active: Mask) -> Lanes:
    """Less their `centre`, into the step. Returns the sum of squares that is explained."""
    rows = space.rows
    data = rows.data
    for i in range(data.width):
        root = where(is_present(rows, i), 1.0 / (data[WEIGHT, i] * data[LOCAL_SCALE, i]), 0.0)
        off_fit = data[_DEVIATION, i] != 0.0
        data[ROOT_WEIGHT, i] = where(off_fit, root, _ON_THE_FIT * root)
        data[SCRATCH, i] = where(off_fit, root * (_misfit(rows, i, typical) - centre), 0.0)
    factor_rows(space, active)
    return solve_step(rows, space.solver, space.step)


@inlined
def _misfit_moments(rows: Resident, typical: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The count, the mean and the variance, over the rows that are off the fit."""
    count = splat(0.0)
    total = splat(0.0)
    squares = splat(0.0)
    for i in range(rows.data.width):
        misfit = _misfit(rows, i, typical)
        count += where(rows.data[_DEVIATION, i] != 0.0, 1.0, 0.0)
        total += misfit
        squares = fma(misfit, misfit, squares)
    count = lane_total(rows.spread, count)
    mean = lane_total(rows.spread, total) / count
    return count, mean, lane_total(rows.spread, squares) / count - mean * mean


@inlined
def _typical_leverage(space: Workspace) -> Lanes:
    """Σh² / Σh in the scale's regression: that of the rows on which its slopes rest."""
    rows = space.rows
    total = splat(0.0)
    squares = splat(0.0)
    for i in range(rows.data.width):
        h = leverage_of(rows, space.solver, i, rows.data[ROOT_WEIGHT, i], space.step)
        total += h
        squares = fma(h, h, squares)
    return lane_total(rows.spread, squares) / lane_total(rows.spread, total)


@kernel
def _is_unequal(
    space: Workspace, typical: Lanes, rank: Lanes, evidence: float, active: Mask
) -> Mask:
    """Glejser's test of the deviations: n·R² against a χ² with a degree for each slope."""
    _, mean, variance = _misfit_moments(space.rows, typical)
    explained = _regress_misfits(space, typical, mean, active)
    has_intercept = space.model.inverse[0, 0] > 0.0
    slopes = rank - where(has_intercept, 1.0, 0.0)
    limit = fma(evidence, sqrt(2.0 * slopes), slopes)
    return active & (slopes > 0.0) & (variance > 0.0) & (explained > limit * variance)


@inlined
def _take_huber_step(space: Workspace, typical: Lanes, active: Mask) -> None:
    """Take from the deviations their regression with weights min(typical / |deviation|, 1)."""
    rows = space.rows
    data = rows.data
    for i in range(data.width):
        huber_weight = minimum(typical / abs(data[_DEVIATION, i]), 1.0)
        unweight = where(is_present(rows, i), 1.0 / data[WEIGHT, i], 0.0)
        data[ROOT_WEIGHT, i] = unweight * sqrt(huber_weight)
        data[SCRATCH, i] = unweight * huber_weight * data[_DEVIATION, i]
    factor_rows(space, active)
    solve_step(rows, space.solver, space.step)
    step_on_rows(rows, space.step)
    for i in range(data.width):
        moves = active & is_present(rows, i)
        data[_DEVIATION, i] -= where(moves, data[SCRATCH, i] / data[WEIGHT, i], 0.0)


@kernel
def _centre_deviations(space: Workspace, typical: Lanes, active: Mask) -> Lanes:
    """Take them from Huber's fit, over √(1 − h) so that leverage does not shrink them.

    Returns their median size.
    """
    rows = space.rows
    data = rows.data
    for _ in range(_HUBER_STEPS):
        _take_huber_step(space, typical, active)
    count = splat(0.0)
    for i in range(data.width):
        left = 1.0 - leverage_of(rows, space.solver, i, data[ROOT_WEIGHT, i], space.step)
        off_fit = (left > _ROUNDING) & (abs(data[_DEVIATION, i]) > _ROUNDING * typical)
        deviation = where(off_fit, data[_DEVIATION, i] / sqrt(left), 0.0)
        data[_DEVIATION, i] = where(active, deviation, data[_DEVIATION, i])
        data[SCRATCH, i] = where(off_fit, abs(deviation), INF)
        count += where(off_fit, 1.0, 0.0)
    count = lane_total(rows.spread, count)
    active &= count > 0.0
    middle = 0.5 * (count - 1.0)
    median = order_statistic(data[SCRATCH], count, middle, typical, active, rows.spread)
    return where(active, median, typical)


@kernel
def fit_local_scale(
    space: Workspace, typical: Lanes, tail: Lanes, rank: Lanes, active: Mask
) -> Lanes:
    """Fill LOCAL_SCALE, with ones if there is no evidence that it changes. `tail` is min(q, 1 − q).

    Returns what its own error adds to 1 / df, by Satterthwaite's rule: twice the relative variance
    of a fitted scale, 2·var(misfit)·Σh² / Σh.
    """
    rows = space.rows
    data = rows.data
    fill(data[LOCAL_SCALE], 1.0)
    copy(data[RESIDUAL], data[_DEVIATION])
    unequal = _is_unequal(space, typical, rank, _EVIDENCE, active)
    in_tail = unequal & (tail < _QUARTILE)
    if any_lane(in_tail):
        typical = _centre_deviations(space, typical, in_tail)
        unequal &= _is_unequal(space, typical, rank, _TAIL_EVIDENCE, in_tail) | ~in_tail
    if not any_lane(unequal):
        return splat(0.0)
    for _ in range(_SCALE_STEPS):
        _regress_misfits(space, typical, splat(0.0), unequal)
        step_on_rows(rows, space.step)
        for i in range(data.width):
            scale = data[LOCAL_SCALE, i]
            moved = maximum(scale + data[SCRATCH, i] / data[WEIGHT, i], scale / _MOST_RATIO)
            data[LOCAL_SCALE, i] = where(unequal & is_present(rows, i), moved, scale)
    count, _, variance = _misfit_moments(rows, typical)
    variance *= count / maximum(count - rank, 1.0)
    return where(unequal, 2.0 * variance * _typical_leverage(space), 0.0)
