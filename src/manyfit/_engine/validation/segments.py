"""Each fit's rows are cut into *segments*. A fold tests some of them and trains on others, so the
sums of a segment serve every fold that trains on it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..data import NO_INTS

NO_SEGMENT = -1
# From the usable rows or times of each series, to those of each of its segments, on a last axis.
Sizes = Callable[[np.ndarray], np.ndarray]


class FoldPlan(NamedTuple):
    edges: np.ndarray  # fold k tests the segments from edges[k] to edges[k + 1]
    # How many segments each fold trains on, from the first. Empty for all that it does not test.
    earlier: np.ndarray = NO_INTS

    @classmethod
    def each_in_turn(cls, segments: int) -> "FoldPlan":
        return cls(np.arange(segments + 1))

    @property
    def folds(self) -> int:
        return len(self.edges) - 1

    def tests(self, fold: int, segments: np.ndarray) -> np.ndarray:
        first, stop = self.edges[fold : fold + 2].tolist()
        return (segments >= first) & (segments < stop)

    def trains(self, fold: int, segments: np.ndarray) -> np.ndarray:
        if len(self.earlier):
            return (segments != NO_SEGMENT) & (segments < int(self.earlier[fold]))
        return (segments != NO_SEGMENT) & ~self.tests(fold, segments)


def span_of(wanted: np.ndarray) -> slice:
    """The least run of rows that holds all those in this mask."""
    if not wanted.any():
        return slice(0, 0)
    return slice(int(wanted.argmax()), len(wanted) - int(wanted[::-1].argmax()))


def as_index(wanted: np.ndarray) -> np.ndarray | slice:
    """The rows in this mask: a slice if they lie together, which spares a copy."""
    span = span_of(wanted)
    return span if wanted[span].all() else np.flatnonzero(wanted)


def run_sizes(folds: int, counts: np.ndarray) -> np.ndarray:
    """Runs of nearly equal length, the longer ones first. A series that is too short has none."""
    shortest, longer = np.divmod(counts[..., None], folds)
    return np.where(shortest > 0, shortest + (np.arange(folds) < longer), 0)


def number_segments(usable: np.ndarray, edges: np.ndarray, cut: Sizes) -> np.ndarray:
    """For places in order along the last axis, where series k runs from edges[k] to edges[k + 1].

    Only the usable places count. Another goes with the next usable one, or else with the last.
    """
    is_whole = usable.all()
    lines = usable.reshape(np.prod(usable.shape[:-1], dtype=int), usable.shape[-1])
    if is_whole:
        counts = np.broadcast_to(np.diff(edges), (len(lines), len(edges) - 1))
    else:
        before = np.cumsum(np.pad(lines, [(0, 0), (1, 0)]), axis=1)
        counts = np.diff(before[:, edges], axis=1)
    sizes = cut(counts)
    uncut = counts - sizes.sum(axis=-1)
    sizes = np.concatenate([uncut[..., None], sizes], axis=-1)
    numbers = np.arange(NO_SEGMENT, sizes.shape[-1] - 1, dtype=np.int16)
    of_usable = np.repeat(np.broadcast_to(numbers, sizes.shape), sizes.ravel())
    if is_whole:
        return of_usable.reshape(usable.shape)
    in_earlier_lines = np.cumsum(before[:, -1:]).reshape(-1, 1) - before[:, -1:]
    lasts = np.where(counts > 0, in_earlier_lines + before[:, edges[1:]] - 1, -1)
    places = np.minimum(in_earlier_lines + before[:, :-1], np.repeat(lasts, np.diff(edges), axis=1))
    return np.append(of_usable, np.int16(NO_SEGMENT))[places].reshape(usable.shape)
