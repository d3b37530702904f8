"""Rows given to a fit's methods, each paired with its model."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..._engine import models
from ..._engine.data import NO_INTS, Block, Data
from ..._engine.grouping import order_by_group, take_rows
from ..._engine.machine import check_memory
from ..._inputs.containers.shapes import Shapes
from ..._inputs.containers.source import Source
from ..._inputs.further import single_columns
from ..._kernels.inference.model import DEPENDENT
from ..selection import keyed_axis
from ..statistics import Statistics

_SLICE_CELLS = 1 << 15


@dataclasses.dataclass
class NewRows:
    statistics: Statistics
    data: Data  # as (*batch, *responses, rows, columns); a prediction's response is zero
    shapes: Shapes
    offset: Block | None
    positions: np.ndarray | None  # with groups or windows, each row's place on their axis, or -1
    wrap_rows: Any
    source: Source | None = None  # in which to look up further columns
    own: dict[str, Any] = dataclasses.field(default_factory=dict)  # keywords for the predictor

    def fits(self) -> np.ndarray:
        """Each row's fit or -1, as an array that broadcasts to (*batch, rows, *responses)."""
        shape = self.statistics.description.shape
        axis = len(self.shapes.batch)
        if self.positions is not None and len(shape) == 1:
            return self.positions.reshape((1,) * len(self.data.axes) + (-1,))
        numbers = np.arange(math.prod(shape)).reshape(shape)
        if self.positions is None:
            numbers = numbers.reshape((1,) * (len(self.data.axes) - len(shape)) + shape)
            return np.expand_dims(numbers, axis)
        padded = np.pad(
            numbers,
            [(0, k == keyed_axis(self.statistics.description)) for k in range(len(shape))],
            constant_values=-1,
        )
        chosen = np.take(padded, self.positions, axis=keyed_axis(self.statistics.description))
        return chosen.reshape((1,) * (len(self.data.axes) + 1 - len(shape)) + chosen.shape)

    def by_group(self) -> tuple[np.ndarray, np.ndarray] | None:
        """With groups: their rows in turn, and the edges."""
        if self.positions is None:
            return None
        description = self.statistics.description
        groups = description.shape[keyed_axis(description)]
        codes = np.where(self.positions < 0, groups, self.positions)
        order, edges = order_by_group(self.statistics.runner(), codes, groups + 1)
        return order, edges[:-1]

    def as_fitted(self, data: Data) -> Data:
        """A batch of these rows, with a problem for each group if the fit has any."""
        if (groups := self.by_group()) is None:
            return data
        order, edges = groups
        return take_rows(data, order).with_ranges(len(self.shapes.batch), edges[:-1], edges[1:])

    def per_row(self, per_fit: np.ndarray) -> np.ndarray:
        fits = self.fits()
        if fits.size < len(per_fit) and (fits >= 0).all():  # so as not to copy all fits' values
            return per_fit[fits].astype(np.float64)
        return np.concatenate([per_fit, np.full((1, *per_fit.shape[1:]), np.nan)])[fits]

    def as_given(self, block: Block) -> np.ndarray:
        """A one-column block as (*batch, rows, *responses)."""
        return np.moveaxis(block.floats()[..., 0], -1, len(self.shapes.batch))

    def pointwise(self, compute: Callable[..., np.ndarray], cost: float = 1) -> np.ndarray:
        """A NumPy expression of the fits' numbers and the regressors, on slices that stay in cache.

        `cost` is the cells that it makes of each row.
        """
        columns = map(self.as_given, single_columns(self.data.regressors))
        arrays = np.broadcast_arrays(self.fits(), *columns)
        shape = arrays[0].shape
        compute = np.errstate(all="ignore")(compute)
        if not len(self.statistics.tables):
            return np.full(shape, np.nan)
        check_memory(8 * math.prod(shape), "These predictions")
        found = np.empty(shape)
        most_cells = max(int(_SLICE_CELLS / max(cost, 1)), 1)
        axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= most_cells)
        step = most_cells // max(math.prod(shape[axis + 1 :]), 1)

        def fill(place: tuple) -> None:
            index = (*place[:-1], slice(place[-1], place[-1] + step))
            found[index] = compute(*(array[index] for array in arrays))
            if self.positions is not None:
                found[index][arrays[0][index] < 0] = np.nan

        places = itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step))
        self.statistics.runner().map(fill, list(places))
        return found

    def take(self, rows: np.ndarray | slice) -> "NewRows":
        """Some of them, without their source."""

        def of(block: Block) -> Block:
            if isinstance(rows, slice):
                return block.at((..., rows, slice(None)))
            return block.map(lambda array: np.take(array, rows, axis=-2))

        data = self.data.map(of)
        count = data.response.values.shape[-2]
        return NewRows(
            self.statistics,
            data.replace(rows=count),
            self.shapes._replace(rows=count),
            self.offset and of(self.offset),
            None if self.positions is None else self.positions[rows],
            None,
        )

    def label(self, values: np.ndarray) -> Any:
        return values if self.wrap_rows is None else self.wrap_rows(values)

    def without_response(self) -> Data:
        return self.data.replace(response=self.data.constant(0.0))

    def evaluate(
        self, wanted: Collection[str], interval: Any = None, data: Data | None = None
    ) -> dict[str, np.ndarray]:
        """Arrays of (*batch, rows, *responses), by the names in `models.ROW_OUTPUTS`."""
        data = data or self.data
        axis = len(self.shapes.batch)
        tables = self.statistics.tables
        fits = NO_INTS
        if "absorb" in self.statistics.description.used and tables.seen & DEPENDENT:
            tables = tables.without_dependences()  # the effects have judged the rows
        if self.positions is not None:  # each row is a problem of its own
            last = len(data.axes)
            order = *range(axis), last, *range(axis, last), last + 1
            data = data.map(lambda block: block.map(lambda a: a.transpose(order)[..., None, :]))
            data = data.replace(axes=(*data.axes[:axis], data.rows, *data.axes[axis:]), rows=1)
            fits = self.fits()
            fits = (fits if fits.shape == data.axes else np.broadcast_to(fits, data.axes)).ravel()
        elif data.count != len(tables):
            fits = np.broadcast_to(self.fits().squeeze(axis), data.axes).ravel()
        basis = tables.power_basis if len(tables) else None
        data = data.as_fitted(
            tables.regressors, basis[fits] if basis is not None and len(fits) else basis
        )
        found = models.evaluate_rows(self.statistics.runner(), data, tables, wanted, fits, interval)
        if self.positions is not None:
            return {name: values[..., 0] for name, values in found.items()}
        return {name: np.moveaxis(values, -1, axis) for name, values in found.items()}
