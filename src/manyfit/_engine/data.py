"""A batch of problems as NumPy arrays, and its translation into the kernels' descriptors."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._kernels import problems as layout
from .._kernels.compiler import BOUNDSCHECK
from .._kernels.problems import Problems

NO_INTS, NO_FLOATS, NO_TABLE = np.empty(0, np.int64), np.empty(0), np.empty((0, 0))
_KINDS = {
    "f": layout.FLOAT,
    "i": layout.SIGNED,
    "u": layout.UNSIGNED,
    "b": layout.UNSIGNED,
    "M": layout.TIME,
    "m": layout.TIME,
}
_FLOAT_PRECISION = {2: 2.0**-10, 4: 2.0**-23, 8: 2.0**-52}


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

    def missing(self) -> np.ndarray:
        gaps = self.values != self.values
        return gaps if self.mask is None else gaps | self.mask

    def floats(self) -> np.ndarray:
        """A plain float64 array with NaN in the gaps. It may be the caller's own."""
        if self.values.dtype.kind in "mM":
            values = self.values.astype(np.int64) * float(self.ticks[0]) / self.ticks[1]
            return np.where(self.missing(), np.nan, values)
        values = np.asarray(self.values, np.float64)
        return values if self.mask is None else np.where(self.mask, np.nan, values)


@dataclasses.dataclass(slots=True)
class Data:
    """A block's batch axes have the lengths in `axes`, or length 1."""

    regressors: list[Block]
    response: Block
    axes: tuple[int, ...]
    rows: int
    intercept: bool = True
    weights: Block | None = None
    extras: tuple[Block, ...] = ()
    min_obs: int | None = None
    starts: np.ndarray | None = None  # with `stops`, the rows of fit (i // repeats) % len(starts)
    stops: np.ndarray | None = None
    repeats: int = 1
    degree: int = 0  # if set, the one regressor stands for this many powers
    basis: np.ndarray | None = None  # their centre and scale, for equal runs of fits

    @property
    def count(self) -> int:
        return math.prod(self.axes)

    @property
    def width(self) -> int:
        """The number of regressors."""
        return self.degree or sum([block.values.shape[-1] for block in self.regressors])

    def replace(self, **changes: Any) -> "Data":
        return dataclasses.replace(self, **changes)

    def map(self, change: Callable[[Block], Block]) -> "Data":
        return self.replace(
            regressors=[change(block) for block in self.regressors],
            response=change(self.response),
            weights=None if self.weights is None else change(self.weights),
            extras=tuple(change(block) for block in self.extras),
        )

    def as_fitted(self, regressors: int, basis: np.ndarray | None) -> "Data":
        """With a polynomial's x expanded to the powers that its fit has."""
        if basis is not None:
            return self.replace(degree=regressors, basis=basis)
        return (
            self
            if regressors
            else self.replace(regressors=[self.regressors[0].at((..., slice(0)))])
        )

    def lengths(self) -> np.ndarray:
        """Each fit's rows, usable or not."""
        if self.starts is None or self.stops is None:
            return np.broadcast_to(self.rows, self.count)
        return self.per_fit(self.stops - self.starts)

    def per_fit(self, per_range: np.ndarray) -> np.ndarray:
        if len(per_range) == self.count:
            return per_range
        return np.resize(np.repeat(per_range, self.repeats), self.count)

    def constant(self, value: float) -> Block:
        """A column that holds one value throughout, and takes no memory."""
        shape = (1,) * len(self.axes) + (self.rows, 1)
        return Block(np.ndarray(shape, np.float64, np.array([value]), 0, (0,) * len(shape)))

    def columns(self) -> Iterator[tuple[int, Block]]:
        """Each block with the number of its first column in a tile."""
        if self.weights is not None:
            yield 0, self.weights
        column = 1
        for block in self.regressors:
            yield column, block
            column += self.degree or block.values.shape[-1]
        for block in (self.response, *self.extras):
            yield column, block
            column += block.values.shape[-1]


class Described(Problems):
    """Keeps the arrays alive for as long as any thread holds their addresses."""

    data: Data


def _field(array: np.ndarray, kind: int, column: int, ticks: tuple[int, int]) -> list[int]:
    *axes, _, width = array.shape
    *strides, down, across = array.strides
    size = array.itemsize
    return [
        array.ctypes.data, kind, size, not array.dtype.isnative, column, width, down,
        across if width > 1 else size, *ticks, *(byte_bounds(array) if BOUNDSCHECK else (0, 0)),
        *[stride if length > 1 else 0 for length, stride in zip(axes, strides, strict=True)],
    ]  # fmt: skip


def _merge_axes(axes: tuple[int, ...], fields: list[list[int]]) -> list[int]:
    """Join the axes that every field walks as one, since each further axis costs a division."""
    merged, first = list(axes), layout.BATCH_STRIDES
    for axis in range(len(axes) - 1, 0, -1):
        outer, inner = first + axis - 1, first + axis
        if merged[axis] == 1:
            dropped = inner
        elif merged[axis - 1] == 1 or all(f[outer] == f[inner] * merged[axis] for f in fields):
            dropped = outer
        else:
            continue
        merged[axis - 1 : axis + 1] = [merged[axis - 1] * merged[axis]]
        for field in fields:
            del field[dropped]
    return merged


def describe(data: Data, stop: np.ndarray) -> Problems:
    fields, precision, long_integers, end = [], [0.0], False, 0
    for column, (values, mask, ticks) in data.columns():
        dtype, end = values.dtype, column + values.shape[-1]
        if end == column:
            continue
        fields.append(_field(values, _KINDS[dtype.kind], column, ticks))
        if mask is not None:
            fields.append(_field(mask, layout.MASK, column, ticks))
        exact = dtype.kind != "f"
        long_integers |= exact and dtype.itemsize == 8
        precision += [_FLOAT_PRECISION[8]] * (column - len(precision))
        precision[column:end] = [0.0 if exact else _FLOAT_PRECISION[dtype.itemsize]] * (
            end - column
        )
    axes = _merge_axes(data.axes, fields) if len(data.axes) > 1 else data.axes
    ranged = data.starts is not None
    problems = Described(
        np.array(fields, np.int64),
        np.array(axes, np.int64) if axes else NO_INTS,
        data.starts if ranged else NO_INTS,
        data.stops if ranged else NO_INTS,
        data.repeats,
        data.rows,
        data.width,
        end,
        data.intercept,
        data.weights is not None,
        long_integers,
        NO_TABLE if data.basis is None else data.basis,
        1 if data.basis is None else max(data.count // max(len(data.basis), 1), 1),
        -1 if data.min_obs is None else data.min_obs,
        np.array(precision),
        stop,
    )
    problems.data = data
    return problems
