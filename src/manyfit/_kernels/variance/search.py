"""The search for variance components: Newton's method in a trust region, from several starts.

`searcher` builds it for one criterion. A descent from one start is restarted whenever its Λ has
left the anchor (see `components.py`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, lane_sum, maximum, no_lanes, splat, sqrt, where
from ..._jit.views import Ints, cells, copy, fill, rescale
from ..batch.problems import Problems
from ..math.elementary import INF, NAN
from ..optimise.driver import ARRIVED, STEPS, Goal, advance, start_newton
from .coefficients import chain_coefficients, set_scaling, to_coefficients
from .components import (
    AFRESH,
    DETAILED,
    FIXED_BASIS,
    NO_GRADIENT,
    RESTRICTED,
    ROWS,
    Components,
    chain_slopes,
    largest_cell,
    move_anchor,
    residual_sd,
    set_identity,
    set_root,
)
from .optimum import (
    BEST,
    BEST_BY_ML,
    BEST_PROPAGATED,
    SCALED_UP,
    SETTLED,
    TAKEN,
    Found,
    difference_step,
    keep_if_better,
    keep_information,
    on_edge,
    parameter_unit,
    return_to_best,
)
from .starts import (
    LONE_SIZES,
    STARTS,
    choose_lone_start,
    choose_start,
    has_few_levels,
    leads_nowhere,
    wants_start,
)

_TOLERANCE = 1e-14
_ML_TOLERANCE = 1e-9  # only the value of a restricted fit's plain optimum is kept
_ROUNDING = 2e-15  # of the criterion, as a share of its terms
_TERMS_PER_ROW = 8.0  # about the size of the logarithms that cancel in it
_LARGEST = 38.0  # of a parameter. The noise is then lost in the rounding of the effects
_MOST_REVIEWS = 4

# The anchor first moves when a parameter passes the first of these, where Λ is 100. From then on it
# moves when Λ is ten times as large, or when a variance that it has scaled up is a tenth.
_FIRST_FAR = 5.3
_FAR_ABOVE = 3.0
_FAR_BELOW = 0.1
_LARGEST_ANCHOR = 1e10
_MOST_ANCHORS = 60


class _Attempt(NamedTuple):
    """One descent."""

    number: int  # of its start. Any but 0 is given up where it leads to nothing new
    by_ml: bool  # whether it seeks a restricted fit's plain optimum
    warm: bool  # whether the optimiser has a Hessian to begin with
    afresh: bool  # whether the criterion must first forget its modes


@kernel
def _has_left_anchor(parts: Components) -> Mask:
    """Whether the parameters' scales are now far from 1. A single one needs no scale."""
    point = parts.newton.region.point
    anchor = parts.anchor
    unit = parameter_unit(anchor)
    limit = where(unit == 1.0, _FIRST_FAR, _FAR_ABOVE)
    left = no_lanes()
    cell = 0
    for j in range(anchor.size):
        largest = splat(0.0)
        for _ in range(parts.pattern.blocks[j], j + 1):
            largest = maximum(largest, abs(point[cell]) * unit)
            cell += 1
        scaled_up = anchor[j, j] >= SCALED_UP * parts.floors[j]
        left |= (largest > limit) | (scaled_up & (largest < _FAR_BELOW))
    return left & (largest_cell(anchor) < _LARGEST_ANCHOR) & (anchor.size > 1)


@inlined
def _goal(parts: Components, value: Lanes, by_ml: bool) -> Goal:
    blur = _ROUNDING * (abs(value) + _TERMS_PER_ROW * parts.tallies[ROWS])
    # A residual is the difference of numbers that are Λ times its size.
    blur += _ROUNDING * sqrt(parts.tallies[ROWS]) * (largest_cell(parts.anchor) - 1.0)
    tolerance = splat(_ML_TOLERANCE if by_ml else _TOLERANCE)
    return Goal(tolerance, where(blur < INF, blur, 0.0), splat(1.0), parts.pattern.max_iter)


@inlined
def _few_of(live: Mask, chosen: Mask) -> Mask:
    """The live lanes that are chosen, unless they are the majority."""
    margin = lane_sum(where(live, where(chosen, 1.0, -1.0), 0.0))
    return live & chosen & (margin <= 0.0)


@inlined
def _begin(parts: Components, found: Found, resumes: bool) -> None:
    found.outcome[BEST] = INF
    found.outcome[BEST_BY_ML] = INF
    found.outcome[BEST_PROPAGATED] = NAN
    found.outcome[TAKEN] = 0.0
    found.outcome[SETTLED] = 0.0
    if not resumes:
        copy(found.start, found.point)
        set_identity(found.anchor)
        fill(found.floors, 1.0)
    for cell in range(found.changes.size):
        parts.newton.region.lowest[cell] = -_LARGEST
        parts.newton.region.highest[cell] = _LARGEST


def _evaluator(criterion: Callable, State: Any, scales_coefficients: bool) -> Any:
    @inlined
    def evaluate(
        state: State, parts: Components, found: Found, mode: int, active: Mask, unit: Lanes
    ) -> Lanes:
        """The criterion at the optimiser's trial, with its slope in the optimiser's units."""
        newton = parts.newton
        copy(newton.trial, found.asked)
        rescale(unit, newton.trial)
        if scales_coefficients:
            to_coefficients(found.scaling, newton.trial)
        set_root(parts, newton.trial)
        value = criterion(state, parts, mode, active)
        chain_slopes(parts)
        if scales_coefficients:
            chain_coefficients(found.scaling, newton.gradient)
        rescale(unit, newton.gradient)
        copy(found.asked, newton.trial)
        return value

    return evaluate


def _scaler(criterion: Callable, State: Any) -> Any:
    @kernel
    def scale_coefficients(state: State, parts: Components, found: Found, tried: Mask) -> None:
        """By their information at the trial, once the anchor has moved."""
        far = tried & (largest_cell(parts.anchor) > 1.0)
        if any_lane(far):
            set_root(parts, parts.newton.trial)
            criterion(state, parts, DETAILED, far)
        sd = residual_sd(parts)
        set_scaling(found.scaling, parts, sd, far & (sd > 0.0) & (sd < INF))

    return scale_coefficients


def _descender(
    criterion: Callable, State: Any, find_floors: Callable, scales_coefficients: bool
) -> Any:
    evaluate = _evaluator(criterion, State, scales_coefficients)
    scale_coefficients = _scaler(criterion, State)

    @kernel
    def descend(
        stop: Ints, state: State, parts: Components, found: Found, tried: Mask, attempt: _Attempt
    ) -> None:
        """From the optimiser's trial to an optimum, which is kept if it is the best."""
        newton = parts.newton
        mode = RESTRICTED if parts.pattern.reml and not attempt.by_ml else 0
        first_mode = AFRESH if attempt.afresh else 0
        steps = splat(0.0)
        polished = no_lanes()
        for moves in range(_MOST_ANCHORS):
            if scales_coefficients:
                scale_coefficients(state, parts, found, tried)
            unit = parameter_unit(parts.anchor)
            rescale(1.0 / unit, newton.trial)
            rescale(unit * unit, cells(newton.region.hessian))
            start_newton(newton, 1.0 / unit, attempt.warm and moves == 0)
            active = tried
            left = no_lanes()
            while any_lane(active) and not stop[0]:
                value = evaluate(state, parts, found, mode | first_mode, active, unit)
                first_mode = 0
                going = advance(newton, value, active, _goal(parts, value, attempt.by_ml))
                left |= active & _has_left_anchor(parts)
                active = going & ~left
                if attempt.number:
                    least = found.outcome[BEST_BY_ML if attempt.by_ml else BEST]
                    active &= ~leads_nowhere(parts, found, least)
            if scales_coefficients:
                rescale(unit, newton.region.point)
                to_coefficients(found.scaling, newton.region.point)
                rescale(1.0 / unit, newton.region.point)
                # The differences for degrees of freedom need an anchor that was set at the optimum.
                stale = tried & ~left & ~polished & (unit > 1.0) & (newton.state[ARRIVED] > 0.0)
                polished |= stale
                left |= stale
            steps += newton.state[STEPS]
            left &= (steps < parts.pattern.max_iter) & (moves < _MOST_ANCHORS - 1)
            keep_if_better(parts, found, tried & ~left, attempt.by_ml, steps)
            if not any_lane(left):
                break
            tried = left
            copy(newton.region.point, newton.trial)
            rescale(unit, newton.trial)
            set_root(parts, newton.trial)
            find_floors(state, parts)
            move_anchor(parts, left, newton.trial)

    return descend


def _reviser(descend: Callable, State: Any, review: Callable) -> Any:
    @kernel
    def revise(stop: Ints, state: State, parts: Components, found: Found, live: Mask) -> None:
        """Search again wherever the review mends the criterion. The first review also brings
        further starts, to the fits that it doubts and to those with few levels.
        """
        outcome = found.outcome
        for turn in range(_MOST_REVIEWS):
            return_to_best(parts, found)
            set_root(parts, parts.newton.trial)
            doubtful, mended = review(state, parts, live, turn > 0)
            if turn == 1:  # the criterion has since followed the other starts
                mended = live
            if any_lane(mended):
                outcome[BEST] = where(mended, INF, outcome[BEST])
                outcome[SETTLED] = where(mended, 0.0, outcome[SETTLED])
                descend(stop, state, parts, found, mended, _Attempt(0, False, False, False))
            doubtful |= mended
            live = mended if turn else doubtful | (live & has_few_levels(parts))
            if not any_lane(live):
                break
            if turn:
                continue
            for column in range(parts.root.size):
                for size in LONE_SIZES:
                    choose_lone_start(parts, column, size)
                    descend(stop, state, parts, found, live, _Attempt(STARTS, False, False, True))
            for number in range(1, STARTS):
                choose_start(parts, found, number)
                descend(stop, state, parts, found, doubtful, _Attempt(number, False, False, True))

    return revise


def _finisher(criterion: Callable, State: Any) -> Any:
    @inlined
    def finish(state: State, parts: Components, found: Found, live: Mask) -> None:
        """Evaluate a step from the best point along each variance parameter, and last at it."""
        mode = (RESTRICTED if parts.pattern.reml else 0) | DETAILED
        for cell in range(found.changes.size + 1):
            return_to_best(parts, found)
            if cell < found.changes.size:
                parts.newton.trial[cell] += difference_step(found)
            set_root(parts, parts.newton.trial)
            is_step = cell < found.changes.size
            found.outcome[BEST] = criterion(state, parts, mode | NO_GRADIENT * is_step, live)
            mode |= FIXED_BASIS
            if is_step:
                keep_information(parts, found.changes[cell])

    return finish


def searcher(
    criterion: Callable,
    State: Any,
    find_floors: Callable | None = None,
    review: Callable | None = None,
    scales_coefficients: bool = False,
) -> Any:
    """A kernel that minimises `criterion(state, parts, mode, active)`, whose last evaluation is at
    the optimum. A restricted fit also finds the greatest plain likelihood, for comparisons.

    The criterion reads Λ, and leaves its derivatives by Λ's cells in the optimiser's gradient.
    `find_floors(state, parts)` is for a model of several factors.

    `review(state, parts, live, again)` is for a criterion that has searches of its own. At the best
    point, it returns where all the starts are worth trying, and where it has mended the criterion.

    With `scales_coefficients`, a detailed evaluation must factor their information, and their part
    of the Hessian that is found has no meaning.
    """

    def keep_floors(state: State, parts: Components) -> None:
        """With one factor they stay at 1."""

    def accept(stop: Ints, state: State, parts: Components, found: Found, live: Mask) -> None:
        """There is nothing to review."""

    descend = _descender(criterion, State, find_floors or kernel(keep_floors), scales_coefficients)
    revise = _reviser(descend, State, review) if review else kernel(accept)
    finish = _finisher(criterion, State)

    @kernel
    def search(
        problems: Problems, state: State, parts: Components, found: Found, live: Mask, resumes: bool
    ) -> Mask:
        """If it `resumes`, its one start is what the last search found.

        Returns the lanes that it has postponed, which need a patient search.
        """
        postponed = no_lanes()
        reml = parts.pattern.reml
        _begin(parts, found, resumes)
        attempts = 2 * STARTS if reml else STARTS
        for turn in range(1 if resumes else attempts):
            by_ml = turn >= STARTS
            number = turn % STARTS
            tried = live & wants_start(parts, found, number, by_ml) if number else live
            if not any_lane(tried):
                continue
            warm = resumes or turn == STARTS
            if warm:
                return_to_best(parts, found)
                copy(cells(found.hessian), cells(parts.newton.region.hessian))
            else:
                choose_start(parts, found, number)
            descend(problems.stop, state, parts, found, tried, _Attempt(number, by_ml, warm, False))
            if turn == 0 and not parts.pattern.patient:
                postponed = _few_of(live, wants_start(parts, found, STARTS - 1, False))
                live &= ~postponed
        revise(problems.stop, state, parts, found, live)
        on_edge(parts, found)
        if not problems.stop[0]:
            finish(state, parts, found, live)
        if not reml:
            found.outcome[BEST_BY_ML] = found.outcome[BEST]
        return postponed

    return search
