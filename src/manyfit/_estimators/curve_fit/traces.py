"""Follows a parameter's profile outwards from its estimate, and keeps a few knots of it.

Each step aims at a greater root, along the secant of the last two fits, and then fits the other
parameters again. A parameter that must be positive moves, and has its knots, on a logarithmic
scale. A side ends past the largest critical value, at a bound, or where the profile has flattened.
The data then leave it open, and a knot at infinity keeps the level.

Bates and Watts (1988), Nonlinear Regression Analysis and Its Applications, chapter 6.
"""

import math
from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    fma,
    greatest,
    is_number,
    maximum,
    minimum,
    no_lanes,
    splat,
    where,
)
from ..._jit.memory import load_cells, load_rows, store_cells, take_ints
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Ints,
    Table,
    Vector,
    copy,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)
from ..._kernels.batch.problems import Problems, Work, locate
from ..._kernels.math.elementary import INF, NAN, exp, log
from .conditional import Held, descend_to_root, find_jacobian, modified, solve_linear, try_candidate
from .curvature import Optima, load_optimum, wald_direction
from .marquardt import Fitting, begin, new_state
from .points import Curve, clip, load_points, new_points

EACH_SIDE = 7  # finite knots at most
MOST_KNOTS = 1 + 2 * (EACH_SIDE + 1)  # the estimate, and then the lower and upper sides in turn
FIRST_ROOT = 1.5  # each later step aims at twice the root, which keeps the spline within 2%
_FIRST_LOGARITHM = 0.5  # the longest first step of a positive parameter
_LONG_LOGARITHM = 1.0
LEAST_GAP = 0.3  # between the roots of knots
FAR_ENOUGH = 0.9  # of the largest critical value. The spline goes on from there
_MOST_STEPS = 40
_OVERSHOOT = 1.5  # a step that rises by so many times what the secant foretold is shortened
GROWTH = 3.0  # of a step over the last, at most; and the factor by which it is shortened
_SHORTEST = 0.02  # as a share of the distance. If such a step overshoots, the profile jumps there
FLAT = 0.01  # a profile that changes by less than this share, as the distance doubles, is open
# So is one that a positive parameter has followed this far, where refits lose their digits.
WIDEST_LOGARITHM = 20.0


class Wanted(NamedTuple):
    """Each table has a row for each fit that has some profile."""

    slots: Ints  # each fit's row
    profiled: Table  # 1 for the terms that need one, 0 for r* at zero alone, and NaN for neither
    logarithmic: Table  # 1 for those that are positive
    knots: Table  # as `_kernels/inference/profiles.py` reads them. They start as NaN
    root_at_zero: Table  # and so do these, which counts get where zero is beyond the knots


class _Path(NamedTuple):
    """The parameters along one side of a profile. Distance is in the term's standard errors."""

    logarithmic: Vector
    anchor: Vector  # the last fit that was accepted
    trend: Vector  # each parameter's change, on its own scale, for a unit of distance


class _End(NamedTuple):
    """Of one side."""

    root: Lanes  # |r| at the anchor
    is_open: Mask
    first_shift: Lanes  # |r*| − |r| at the first step


@inlined
def _on_own_scale(path: _Path, k: int, value: Lanes) -> Lanes:
    return where(path.logarithmic[k] > 0.0, log(value), value)


@inlined
def _start_path(held: Held, path: _Path, side: int) -> None:
    """At the estimate, along Wald's line."""
    copy(held.optimum.coef, path.anchor)
    wald_direction(held.optimum, held.term, path.trend)
    for k in range(path.trend.size):
        path.trend[k] *= side * where(path.logarithmic[k] > 0.0, 1.0 / path.anchor[k], 1.0)


@kernel
def _step(held: Held, path: _Path, length: Lanes, active: Mask) -> Lanes:
    """Fit with the term moved so far from the anchor. Returns |r|, or infinity if there is no fit.

    The others start on their trend, or at the anchor if that is better. A long move on a
    logarithmic scale may multiply an amplitude, which no straight trend foretells.
    """
    state = held.fit.state
    for k in range(path.trend.size):
        move = length * path.trend[k]
        moved = where(path.logarithmic[k] > 0.0, path.anchor[k] * exp(move), path.anchor[k] + move)
        state.candidate[k] = clip(held.fit.curve, k, moved)
    deviance = try_candidate(held, splat(INF), active)
    for k in range(path.trend.size):
        if k != held.term:
            state.candidate[k] = path.anchor[k]
    deviance = try_candidate(held, deviance, active)
    is_long = abs(length * path.trend[held.term]) > _LONG_LOGARITHM
    is_long &= active & (path.logarithmic[held.term] > 0.0) & (deviance < INF)
    if any_lane(is_long):
        deviance = solve_linear(held, deviance, is_long)
    return descend_to_root(held, deviance, active)


@inlined
def _meets_bound(held: Held, path: _Path) -> Mask:
    """Whether a step has brought another parameter to a bound, where the profile turns sharply."""
    bounds = held.fit.curve.bounds
    meets = no_lanes()
    for k in range(path.anchor.size):
        found = held.fit.state.parameters[k]
        if k != held.term:
            meets |= ((found == bounds[0, k]) | (found == bounds[1, k])) & (found != path.anchor[k])
    return meets


@inlined
def _advance(held: Held, path: _Path, length: Lanes, accepted: Mask) -> None:
    """Make the fit that a step has found the anchor."""
    for k in range(path.trend.size):
        found = held.fit.state.parameters[k]
        if k != held.term:
            move = _on_own_scale(path, k, found) - _on_own_scale(path, k, path.anchor[k])
            path.trend[k] = where(accepted, move / length, path.trend[k])
        path.anchor[k] = where(accepted, found, path.anchor[k])


@kernel
def _keep(knots: Floats, terms: int, term: int, side: int, value: float, size: float) -> None:
    """Add a knot whose root has this size. A profile that falls again has found another valley,
    and loses the knots that are above it. A value of NaN only removes those.
    """
    stride = 4 * terms
    first = 2 * (terms * (1 + (side > 0)) + term)
    place = first
    highest = 0.0
    for at in range(first, first + EACH_SIDE * stride, stride):
        if abs(knots[at + 1]) < size:
            highest = abs(knots[at + 1])
            place = at + stride
        else:
            knots[at] = NAN
            knots[at + 1] = NAN
    if math.isnan(value):
        return
    if abs(value) < INF:
        if size < highest + LEAST_GAP:
            return
        place = min(place, first + (EACH_SIDE - 1) * stride)
    knots[place] = value
    knots[place + 1] = -side * size


@kernel
def _keep_each(
    held: Held, knots: Table, slots: Integers, side: int, value: Lanes, size: Lanes, chosen: Mask
) -> None:
    for lane in range(WIDTH):
        if chosen[lane]:
            _keep(knots[slots[lane]], held.square.size, held.term, side, value[lane], size[lane])


@kernel
def _follow(
    held: Held, path: _Path, side: int, knots: Table, slots: Integers, wanted: Mask
) -> _End:
    """One side of the profile."""
    term = held.term
    reach = held.optimum.reach
    _start_path(held, path, side)
    positive = path.logarithmic[term] > 0.0
    unit = abs(path.trend[term])
    centre = _on_own_scale(path, term, path.anchor[term])
    bound = splat(held.fit.curve.bounds[int(side > 0), term])
    room = abs(where(positive, log(maximum(bound, 0.0)), bound) - centre) / unit
    farthest = where(positive, WIDEST_LOGARITHM / unit, INF)

    distance = root = shift = first_shift = splat(0.0)
    slope = splat(1.0)  # of the root, against the distance
    longest = where(positive, _FIRST_LOGARITHM / unit, INF)
    active = is_open = wanted
    for _ in range(_MOST_STEPS):
        if not any_lane(active):
            break
        aim = maximum(minimum(2.0 * root, reach + LEAST_GAP), root + FIRST_ROOT)
        length = minimum((aim - root) / maximum(slope, 0.0), longest)
        length = minimum(length, farthest - distance)
        reaches_bound = length >= room - distance
        length = where(reaches_bound, room - distance, length)
        found = _step(held, path, length, active)

        overshot = found > root + _OVERSHOOT * maximum(slope, 0.0) * length + LEAST_GAP
        overshot |= _meets_bound(held, path) & (found > root + 2.0 * LEAST_GAP)
        jumps = active & overshot & (length < _SHORTEST * distance)
        accepted = active & (~overshot | jumps)
        found = where(jumps, minimum(found, 2.0 * reach), found)
        foot = fma(side * unit, distance, centre)  # of a jump, where the spline needs a knot
        _keep_each(held, knots, slots, side, foot, root + shift + LEAST_GAP, jumps)
        if held.poisson:
            shift = where(accepted & ~jumps, modified(held, found, accepted) - found, shift)
            first_shift = where(accepted & (distance == 0.0), shift, first_shift)
        flat = accepted & (length >= distance) & (abs(found - root) <= FLAT * root)
        longest = where(accepted, length * GROWTH, length / GROWTH)
        slope = where(accepted, (found - root) / length, slope)
        root = where(accepted, found, root)
        distance = where(accepted, distance + length, distance)
        _advance(held, path, length, accepted)
        value = fma(side * unit, distance, centre)
        # The knot on a bound replaces any that is too near it.
        room_made = root + shift - LEAST_GAP
        _keep_each(held, knots, slots, side, splat(NAN), room_made, accepted & reaches_bound)
        _keep_each(held, knots, slots, side, value, root + shift, accepted)

        is_open &= ~(
            accepted & ((root >= FAR_ENOUGH * reach) | (reaches_bound & (root > LEAST_GAP)))
        )
        active &= is_open & ~flat & ~(accepted & reaches_bound) & (distance < farthest)

    # Zero is infinitely far on a logarithmic scale. Its test goes on along the last tangent in θ.
    to_zero = wanted & positive & (side < 0)
    level = root + shift + where(is_open, 0.0, maximum(slope, 0.0) / unit)
    _keep_each(held, knots, slots, side, splat(side * INF), level, is_open | to_zero)
    return _End(root, is_open, first_shift)


@inlined
def _go_on_to_zero(held: Held, path: _Path, end: _End, tested: Mask) -> Lanes:
    """|r*| there, if it lies ahead of the anchor; or else NaN."""
    term = held.term
    length = -path.anchor[term] / path.trend[term]
    ahead = tested & ~end.is_open & (length > 0.0) & (path.logarithmic[term] == 0.0)
    ahead &= clip(held.fit.curve, term, splat(0.0)) == 0.0
    if not any_lane(ahead):
        return splat(NAN)
    found = _step(held, path, length, ahead)
    return where(ahead & (found > end.root) & (found < INF), modified(held, found, ahead), NAN)


@inlined
def _profile(held: Held, path: _Path, wanted: Wanted, slots: Integers, present: Mask) -> None:
    """At the estimate r* has no formula, and is taken from the knots to each side."""
    term = held.term
    need = load_cells(wanted.profiled, slots, term)
    profiled = present & (need > 0.0)
    at_estimate = splat(0.0)
    at_zero = splat(NAN)
    for side in range(-1, 2, 2):
        end = _follow(held, path, side, wanted.knots, slots, profiled)
        at_estimate -= 0.5 * side * end.first_shift
        if held.poisson:
            size = _go_on_to_zero(held, path, end, present & is_number(need))
            at_zero = where(is_number(size), -side * size, at_zero)
    store_cells(wanted.root_at_zero, slots, term, at_zero)
    centre = _on_own_scale(path, term, held.optimum.coef[term])
    store_cells(wanted.knots, slots, 2 * term, where(profiled, centre, NAN))
    store_cells(wanted.knots, slots, 2 * term + 1, where(profiled, at_estimate, NAN))


@entry
def follow_profiles(
    arena: Arena,
    problems: Problems,
    work: Work,
    capacity: int,
    curve: Curve,
    optima: Optima,
    wanted: Wanted,
) -> int:
    """The work must not be spread."""
    count = wanted.profiled.width
    points = new_points(arena, problems, curve, capacity)
    state = new_state(arena, count, capacity)
    coef = new_vector(arena, count)
    inverse = new_triangle(arena, count + 1)
    at_optimum = new_matrix(arena, count + 1, capacity if optima.poisson else 0)
    square = new_matrix(arena, count, count)
    path = _Path(new_vector(arena, count), new_vector(arena, count), new_vector(arena, count))
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, points.tile.places)
        counts, _ = load_points(problems, batch, points)
        fit = Fitting(curve, points, greatest(counts), state)
        optimum = load_optimum(optima, batch.fits, coef, inverse)
        slots = take_ints(wanted.slots, batch.fits)
        load_rows(wanted.logarithmic, slots, 0, path.logarithmic)

        present = is_number(optimum.scale)
        copy(coef, state.parameters)
        begin(fit, present)
        if optima.poisson:
            find_jacobian(fit, present)
            for k in range(count):
                copy(part(state.columns[k], 0, fit.rows), at_optimum[k])
            copy(part(state.fitted, 0, fit.rows), at_optimum[count])
        for term in range(count):
            if not problems.stop[0]:
                held = Held(fit, optimum, optima.poisson, term, at_optimum, square)
                _profile(held, path, wanted, slots, present)
    return 0
