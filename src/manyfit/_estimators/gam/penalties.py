"""The search for the penalties' logarithms ρ that minimise a working model's `criterion`.

REML can have several optima: a curve may be nearly as likely straight as bent. So Newton's method
starts from the best of a coarse grid. That can miss a narrow optimum, and so at the end each ρ is
swept again. The criterion's slope shows its other dips, and Newton's method is tried from there.
Smooths of related variables may gain only by moving together, so those get further starts.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, minimum, no_lanes, splat, where
from ..._jit.views import Vector, copy, copy_where, fill
from ..._kernels.math.elementary import INF
from ..._kernels.optimise.driver import ARRIVED, LEAST, Goal, Newton, advance, start_newton
from .criterion import MOST_LOG_PENALTY, Smooths, WorkingModel, criterion, penalised_df

_GRID_START = -18.0
_GRID_STEP = 3.0
_GRID_POINTS = 9  # and one more, for a straight line
_CLEAR_GAIN = 1e-6  # in the criterion, for a point of the grid to replace the present one
# For the search over ρ from there.
_FIRST_RADIUS = 2.0
_REML_TOLERANCE = 1e-12
_REML_ROUNDING = 1e-13
_REML_UNIT = 1e3
_MOST_REML_STEPS = 200
# For the sweep.
_SWEEP_STEP = 1.5
_STRAIGHT = 0.02  # degrees of freedom beyond a line's, with which it ends
_PROMISING = 4.0  # a dip this far above the optimum may fall below it, once the other ρ follow
_BENT = -6.0  # the ρ of a curve with about half of ten splines' degrees of freedom
_BARELY_BENT = 0.0  # and of one with about half of one beyond a line's
_RELATED = 0.04  # degrees of freedom that each other smooth takes over when one is straightened
_BETTER = 1e-3  # the gain that tells another optimum from the same one, found again


class _Best(NamedTuple):
    logs: Vector
    value: Lanes  # of the criterion


@inlined
def search_grid(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask
) -> None:
    """Move each ρ of the trial in turn."""
    logs = newton.trial
    for block in range(logs.size):
        best = logs[block]
        least = criterion(method, model, logs, count, newton.gradient)[0]
        for k in range(_GRID_POINTS + 1):
            logs[block] = _GRID_START + _GRID_STEP * k if k < _GRID_POINTS else MOST_LOG_PENALTY
            value = criterion(method, model, logs, count, newton.gradient)[0]
            best = where(active & (value < least - _CLEAR_GAIN), logs[block], best)
            least = minimum(least, value)
        logs[block] = best


@kernel
def choose_penalties(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask
) -> Mask:
    """From the trial, into it, with the model solved there. Returns where that is an optimum."""
    logs = newton.trial
    start_newton(newton, _FIRST_RADIUS, False)
    while any_lane(active) and logs.size and not model.stop[0]:
        value = criterion(method, model, logs, count, newton.gradient)[0]
        rounding = _REML_ROUNDING * (abs(value) + count)
        goal = Goal(splat(_REML_TOLERANCE), rounding, splat(_REML_UNIT), _MOST_REML_STEPS)
        active = advance(newton, value, active, goal)
    criterion(method, model, logs, count, newton.gradient)
    return (newton.state[ARRIVED] > 0.0) | (logs.size == 0)


@inlined
def _find_other_dip(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask, block: int
) -> tuple[Lanes, Lanes]:
    """Along one ρ of the trial, the place and the value of the lowest minimum but the trial's own.

    One lies wherever the slope turns upwards, and is placed by a parabola. Either end may be one.
    """
    logs = newton.trial
    own = logs[block]
    best = own
    least = splat(INF)
    last_value = splat(INF)
    last_slope = splat(0.0)
    place = _GRID_START
    while any_lane(active) and place < MOST_LOG_PENALTY and not model.stop[0]:
        logs[block] = place
        value = criterion(method, model, logs, count, newton.gradient)[0]
        slope = newton.gradient[block]
        if place == _GRID_START:
            is_dip = (slope >= 0.0) & (own > place)
            bottom = splat(place)
            depth = value
        else:
            last_place = place - _SWEEP_STEP
            is_dip = (last_slope < 0.0) & (slope >= 0.0) & ((own <= last_place) | (own > place))
            run = _SWEEP_STEP * last_slope / (last_slope - slope)
            bottom = last_place + run
            depth = last_value + 0.5 * last_slope * run
        is_straight = ~(penalised_df(method, model, block) > _STRAIGHT)
        falls_to_line = is_straight & (slope < 0.0) & (own <= place)
        bottom = where(falls_to_line, MOST_LOG_PENALTY, bottom)
        depth = where(falls_to_line, value, depth)
        is_lowest = active & (is_dip | falls_to_line) & (depth < least)
        best = where(is_lowest, bottom, best)
        least = where(is_lowest, depth, least)
        active &= ~is_straight
        last_value = value
        last_slope = slope
        place += _SWEEP_STEP
    logs[block] = own
    return best, least


@inlined
def _descend(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask, best: _Best
) -> _Best:
    """From the trial to an optimum, which replaces the best if it is better."""
    better = active
    if any_lane(active):
        choose_penalties(method, model, newton, count, active)
        better &= newton.state[LEAST] < best.value - _BETTER
        copy_where(better, newton.trial, best.logs)
    return _Best(best.logs, where(better, newton.state[LEAST], best.value))


@inlined
def _try_other_dips(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask, best: _Best
) -> _Best:
    logs = newton.trial
    for block in range(logs.size):
        copy(best.logs, logs)
        place, depth = _find_other_dip(method, model, newton, count, active, block)
        logs[block] = place
        promising = active & (depth < best.value + _PROMISING)
        best = _descend(method, model, newton, count, promising, best)
    return best


@inlined
def _df_of_others(method: Smooths, model: WorkingModel, block: int) -> Lanes:
    """Their mean."""
    df = splat(0.0)
    for other in range(method.blocks):
        if other != block:
            df += penalised_df(method, model, other)
    return df / (method.blocks - 1)


@inlined
def _try_other_shares(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask, best: _Best
) -> _Best:
    """Where smooths can stand in for one another, start with all but one bent, and then all."""
    logs = newton.trial
    any_related = no_lanes()
    for block in range(logs.size):
        fill(logs, _BENT)
        all_bent = criterion(method, model, logs, count, newton.gradient)[0]
        df = _df_of_others(method, model, block)
        logs[block] = MOST_LOG_PENALTY
        value = criterion(method, model, logs, count, newton.gradient)[0]
        related = active & (_df_of_others(method, model, block) > df + _RELATED)
        promising = related & (value < all_bent) & (best.logs[block] < _BARELY_BENT)
        best = _descend(method, model, newton, count, promising, best)
        any_related |= related
    fill(logs, _BENT)
    return _descend(method, model, newton, count, any_related, best)


@kernel
def find_better_optimum(
    method: Smooths, model: WorkingModel, newton: Newton, count: Lanes, active: Mask, room: Vector
) -> Mask:
    """Than the trial, and into it. Returns where there is one. `room` has the trial's size."""
    logs = newton.trial
    copy(logs, room)
    first = criterion(method, model, logs, count, newton.gradient)[0]
    best = _try_other_dips(method, model, newton, count, active, _Best(room, first))
    if logs.size > 1:
        best = _try_other_shares(method, model, newton, count, active, best)
    copy(best.logs, logs)
    return best.value < first
