"""Passes over the times of many series. Series k has the rows from edges[k] to edges[k + 1]."""

from ..._jit.decorators import entry
from ..._jit.views import Ints


@entry
def count_falls(times: Ints, edges: Ints, first: int, stop: int) -> int:
    """The rows of these series whose time is before that of the row above."""
    falls = 0
    for k in range(first, stop):
        for i in range(edges[k] + 1, edges[k + 1]):
            falls += int(times[i] < times[i - 1])
    return falls


@entry
def confirm_repeats(times: Ints, edges: Ints, first: int, stop: int, originals: Ints) -> int:
    """A series whose times are not those of its original, which is as long, becomes its own."""
    for k in range(first, stop):
        own = edges[k]
        other = edges[originals[k]]
        differences = 0
        for i in range(edges[k + 1] - own):
            differences |= times[own + i] ^ times[other + i]
        if differences:
            originals[k] = k
    return 0
