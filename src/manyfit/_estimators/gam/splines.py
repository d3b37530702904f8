"""Cubic B-splines with equal steps between their knots."""

from ..._jit.decorators import entry
from ..._jit.views import Floats, Table


@entry
def mix_splines(places: Floats, mixing: Table, out: Table) -> int:
    """`out` has a row for each column of `mixing`. Beyond 0 and 1 they go straight on."""
    steps = mixing.size - 3
    for i in range(places.size):
        place = places[i] * steps
        inside = min(place, float(steps)) if place > 0.0 else 0.0
        k = min(int(inside), steps - 1)
        t, beyond = inside - k, place - inside
        first, last = (
            (1.0 - t) * (1.0 - t) * ((1.0 - t) / 6 - beyond / 2),
            t * t * (t / 6 + beyond / 2),
        )
        second = 2 / 3 + t * t * (t / 2 - 1.0) + beyond * t * (1.5 * t - 2.0)
        third = 1.0 - first - second - last
        for j in range(out.size):
            left = first * mixing[k, j] + second * mixing[k + 1, j]
            out[j, i] = left + third * mixing[k + 2, j] + last * mixing[k + 3, j]
    return 0
