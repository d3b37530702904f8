"""A batch of problems as NumPy arrays."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

NO_INTS = np.empty(0, np.int64)
NO_FLOATS = np.empty(0)
NO_TABLE = np.empty((0, 0))
FREQUENCY = "freq_weights"  # the named column that says how many times each row counts


class Block(NamedTuple):
    """Adjacent columns that share a buffer. In `Data` its shape is (*axes, rows, columns)."""

    values: np.ndarray
    mask: np.ndarray | None = None  # true where a cell is missing
    ticks: tuple[int, int] = (1, 1)  # a date's value is its ticks times this fraction

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Block":
        return Block(
            change(self.values), None if self.mask is None else change(self.mask), self.ticks
        )

    def at(self, index: Any) -> "Block":
        return self.map(lambda array: array[index])

    def with_gaps(self, gaps: np.ndarray) -> "Block":
        """Missing in these cells too."""
        shape = np.broadcast_shapes(self.values.shape, gaps.shape)
        mask = np.broadcast_to(gaps, shape) if self.mask is None else self.mask | gaps
        return Block(np.broadcast_to(self.values, shape), mask, self.ticks)

    def of_fit(self, place: tuple, first: int, stop: int) -> "Block":
        """These rows of the fit that has this index. An axis of length 1 serves all along it."""
        return self.at((*map(operator.mod, place, self.values.shape), slice(first, stop)))

    def missing(self) -> np.ndarray:
        gaps = self.values != self.values  # NaN or NaT, in any dtype
        return gaps if self.mask is None else gaps | self.mask

    def has_gaps(self) -> bool:
        if self.mask is None and self.values.dtype.kind == "f" and self.values.size:
            return bool(np.isnan(self.values.max()))  # which makes no copy
        return bool(self.missing().any())

    def floats(self) -> np.ndarray:
        """A plain float64 array with NaN in the gaps. It may be the caller's own."""
        if self.values.dtype.kind in "mM":
            values = self.values.astype(np.int64) * float(self.ticks[0]) / self.ticks[1]
            return np.where(self.missing(), np.nan, values)
        values = np.asarray(self.values, np.float64)
        return values if self.mask is None else np.where(self.mask, np.nan, values)


def as_ids(block: Block) -> Block:
    """Levels that travel as the bits of floats, as their numbers."""
    return block._replace(values=block.values.view(np.int64))


class Data(NamedTuple):
    """A block's batch axes have the lengths in `axes`, or length 1."""

    regressors: list[Block]
    response: Block
    axes: tuple[int, ...]
    rows: int
    intercept: bool = True
    weights: Block | None = None
    named: Mapping[str, Block] = MappingProxyType({})  # further columns
    min_obs: int | None = None
    starts: np.ndarray | None = None  # with `stops`, the rows of fit (i // repeats) % len(starts)
    stops: np.ndarray | None = None
    repeats: int = 1
    degree: int = 0  # if set, the one regressor stands for this many powers
    basis: np.ndarray | None = None  # their centre and scale, for equal runs of fits
    # If a formula computed columns: the relative, then the absolute noise of the regressors and y.
    noise: np.ndarray | None = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.axes)

    @property
    def width(self) -> int:
        """The number of regressors."""
        return self.degree or sum([block.values.shape[-1] for block in self.regressors])

    def replace(self, **changes: Any) -> "Data":
        return self._replace(**changes)

    def map(self, change: Callable[[Block], Block]) -> "Data":
        return self.replace(
            regressors=[change(block) for block in self.regressors],
            response=change(self.response),
            weights=None if self.weights is None else change(self.weights),
            named={name: change(block) for name, block in self.named.items()},
        )

    def using(self, *names: str) -> "Data":
        """With only those of these named columns that it has. A tile holds them in this order."""
        if tuple(self.named) == names:
            return self
        return self.replace(named={name: self.named[name] for name in names if name in self.named})

    def without(self, *names: str) -> "Data":
        return self.using(*(name for name in self.named if name not in names))

    def adding(self, columns: Mapping[str, Block]) -> "Data":
        return self.replace(named={**self.named, **columns})

    def without_rows(self, gaps: Any) -> "Data":
        """With the response missing in these."""
        return self.replace(response=self.response.with_gaps(gaps))

    def with_ranges(self, axis: int, starts: np.ndarray, stops: np.ndarray) -> "Data":
        """Add a batch axis whose fits own these ranges of rows."""
        data = self.map(lambda block: block.at((*[slice(None)] * axis, None)))
        axes = (*self.axes[:axis], len(starts), *self.axes[axis:])
        repeats = max(math.prod(self.axes[axis:]), 1)
        return data.replace(axes=axes, starts=starts, stops=stops, repeats=repeats)

    def with_ranges_along(self, axis: int, starts: np.ndarray, stops: np.ndarray) -> "Data":
        """Other ranges of rows, along the axis that has them."""
        axes = (*self.axes[:axis], len(starts), *self.axes[axis + 1 :])
        return self.replace(axes=axes, starts=starts, stops=stops)

    def slab(self, axis: int, first: int, stop: int) -> "Data":
        """Some of the first axis that is longer than 1, with only the rows that it needs."""
        index = (*[slice(None)] * axis, slice(first, stop))
        axes = (*self.axes[:axis], stop - first, *self.axes[axis + 1 :])
        part = self.map(lambda block: block.at(index) if block.values.shape[axis] > 1 else block)
        count = 0 if self.starts is None else len(self.starts)
        if count <= 1 or count * self.repeats < self.count:  # the ranges are not along this axis
            return part.replace(axes=axes, repeats=min(self.repeats, math.prod(axes)))
        assert self.starts is not None and self.stops is not None
        starts = self.starts[first:stop]
        stops = self.stops[first:stop]
        low = int(starts.min())
        high = int(stops.max())
        part = part.map(lambda block: block.at((..., slice(low, high), slice(None))))
        return part.replace(axes=axes, rows=high - low, starts=starts - low, stops=stops - low)

    def as_fitted(self, regressors: int, basis: np.ndarray | None) -> "Data":
        """With a polynomial's x expanded to the powers that its fit has."""
        if basis is not None:
            return self.replace(degree=regressors, basis=basis)
        if regressors:
            return self
        return self.replace(regressors=[self.regressors[0].at((..., slice(0)))])  # of degree 0

    def lengths(self) -> np.ndarray:
        """Each fit's rows, usable or not."""
        if self.starts is None or self.stops is None:
            return np.broadcast_to(self.rows, self.count)
        return self.per_fit(self.stops - self.starts)

    def ranges_of(self, fits: Any) -> Any:
        """These fits' places in `starts` and `stops`."""
        assert self.starts is not None
        return fits if len(self.starts) == self.count else fits // self.repeats % len(self.starts)

    def place_of(self, fit: int) -> tuple[tuple, int, int]:
        """A fit's index in the axes, and where its rows start and stop."""
        place = np.unravel_index(fit, self.axes)
        if self.starts is None or self.stops is None:
            return place, 0, self.rows
        own = self.ranges_of(fit)
        return place, int(self.starts[own]), int(self.stops[own])

    def per_fit(self, per_range: np.ndarray) -> np.ndarray:
        if len(per_range) == self.count:
            return per_range
        return np.resize(np.repeat(per_range, self.repeats), self.count)

    def constant(self, value: float) -> Block:
        """A column that holds one value throughout, and takes no memory."""
        shape = (1,) * len(self.axes) + (self.rows, 1)
        return Block(np.ndarray(shape, np.float64, np.array([value], float), 0, (0,) * len(shape)))

    def columns(self) -> Iterator[tuple[int, Block]]:
        """Each block with the number of its first column in a tile."""
        if self.weights is not None:
            yield 0, self.weights
        column = 1
        for block in self.regressors:
            yield column, block
            column += self.degree or block.values.shape[-1]
        for block in (self.response, *self.named.values()):
            yield column, block
            column += block.values.shape[-1]
