"""Where to refit next, so that a side of a profile gets knots near |r*| = 2 and 5.

A step is Newton's, for |r| as a function of the distance d from the estimate. If |r| grows more
slowly than d it is taken in the logarithms of both, and otherwise in their reciprocals, which suits
a profile that rises to a pole. That of a location does so at the limit beyond which most rows are
censored, and flattens again behind it. So each goal also has a bracket, which is halved where
Newton's step cannot be trusted.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, Mask, fma, is_nan, maximum, minimum, splat, where
from ..._jit.views import Vector, copy_where, part
from ..math.elementary import INF, exp, log

KNOTS_A_SIDE = 4
# A point has ψ − ψ̂, r, r* and log(q/r).
DISPLACEMENT, PLAIN_ROOT, MODIFIED_ROOT, LOG_RATIO, POINT_SIZE = range(5)
# The state of a search: |ψ − ψ̂|, |r|, the slope of |r| by that distance, and r* with |r|'s sign.
DISTANCE, PLAIN_SIZE, RATE, MODIFIED_SIZE, STATE_SIZE = range(5)

# The |r*| that is aimed at and the range that will do: near a 95% limit, and near one in a million.
INNER, LEAST_INNER, MOST_INNER = 2.1, 1.6, 2.7
OUTER, LEAST_OUTER, MOST_OUTER = 5.0, 4.0, 7.0
# A spline is least sure near a pole, so there the inner range is narrower.
_CLOSE_TO_INNER = 0.25
_STEEP = 1.2  # the ratio of |r| to Wald's statistic that shows one
TOWARDS_BOUND = 0.9  # the greatest share of the way to a bound that a step goes
_MOST_STRETCH = 2.0  # the change in r that is expected for each unit of r*
_LEAST_HEIGHT = 0.2  # the least share of |r| that a step aims to keep
_LONGEST_STEP = 3.5  # in the distance's logarithm


class GoalBracket(NamedTuple):
    """The distances between which a goal lies."""

    low: Lanes
    high: Lanes


@inlined
def narrowed(bracket: GoalBracket, distance: Lanes, is_short: Mask, is_beyond: Mask) -> GoalBracket:
    return GoalBracket(
        where(is_short, maximum(bracket.low, distance), bracket.low),
        where(is_beyond, minimum(bracket.high, distance), bracket.high),
    )


@inlined
def newton_distance(last: Vector, goal: Lanes, room: Lanes) -> Lanes:
    """At which |r*| should reach the goal, from the last state."""
    distance = last[DISTANCE]
    height = last[PLAIN_SIZE]
    stretch = where(
        height < _MOST_STRETCH * last[MODIFIED_SIZE], height / last[MODIFIED_SIZE], _MOST_STRETCH
    )
    aim = maximum(
        fma(goal - last[MODIFIED_SIZE], maximum(stretch, 1.0), height), _LEAST_HEIGHT * height
    )
    elasticity = last[RATE] * distance / height
    step = where(elasticity > 0.0, log(aim / height) / elasticity, _LONGEST_STEP)
    step = where(elasticity > 1.0, -log(1.0 + (height / aim - 1.0) / elasticity), step)
    further = distance * exp(minimum(maximum(step, -_LONGEST_STEP), _LONGEST_STEP))
    further = where(distance > 0.0, further, goal / last[RATE])
    return minimum(further, fma(TOWARDS_BOUND, room - distance, distance))


@inlined
def must_halve(bracket: GoalBracket, last: Vector, proposed: Lanes) -> Mask:
    """Whether the proposal leaves the bracket, or falls back over its middle from the far end."""
    middle = 0.5 * (bracket.low + bracket.high)
    least = where(last[DISTANCE] >= bracket.high, middle, bracket.low)
    return (bracket.high < INF) & ~((proposed > least) & (proposed < bracket.high))


@inlined
def is_inner(last: Vector, origin: Vector, has_halved: Mask) -> Mask:
    """Whether the last point will do as the inner knot."""
    level = last[MODIFIED_SIZE]
    near_pole = has_halved | (last[PLAIN_SIZE] > _STEEP * origin[RATE] * last[DISTANCE])
    is_close = abs(level - INNER) <= _CLOSE_TO_INNER
    return is_close | (~near_pole & (level > LEAST_INNER) & (level < MOST_INNER))


@inlined
def keep_knot(point: Vector, found: Mask, knots: Vector) -> None:
    """In the first empty place among a side's knots, or else over the furthest from both goals."""
    worst = splat(-1.0)
    place = splat(0.0)
    for k in range(KNOTS_A_SIDE):
        level = abs(knots[k * POINT_SIZE + MODIFIED_ROOT])
        miss = where(is_nan(level), INF, minimum(abs(level - INNER), abs(level - OUTER)))
        place = where(miss > worst, float(k), place)
        worst = maximum(worst, miss)
    for k in range(KNOTS_A_SIDE):
        copy_where(found & (place == k), point, part(knots, k * POINT_SIZE, (k + 1) * POINT_SIZE))
