"""Newton's method on a profile's signed root r, for the place where r has a wanted value.

Places are distances from the estimate. A step that would leave the bracket halves it instead.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, Mask, where
from ..math.elementary import log


class Bracket(NamedTuple):
    inner: Lanes  # r falls short here
    outer: Lanes  # and is too great here; infinite until such a place is found


@inlined
def narrowed(bracket: Bracket, distance: Lanes, share: Lanes) -> Bracket:
    """At this distance, r is that share of the wanted value."""
    is_short = share < 1.0
    inner = where(is_short, distance, bracket.inner)
    outer = where(is_short, bracket.outer, distance)
    return Bracket(inner, outer)


@inlined
def next_distance(
    bracket: Bracket, distance: Lanes, share: Lanes, reach: Lanes, infinite: Mask
) -> Lanes:
    """`reach` is the wanted r over r's slope. From an `infinite` estimate r grows exponentially."""
    gap = where(infinite & (share < 1.0), -share * log(share), 1.0 - share)
    stepped = distance + gap * abs(reach)
    is_inside = (stepped > bracket.inner) & (stepped < bracket.outer)
    return where(is_inside, stepped, 0.5 * (bracket.inner + bracket.outer))
