"""The rows behind some scores, by which models can be compared on those that they share."""

import math
from typing import NamedTuple

import numpy as np

from ..._engine.data import Block
from ..._inputs.containers.shapes import Shapes
from ..._inputs.keys.groups import Groups
from ..description import Description


class RowLayout(NamedTuple):
    """What scores need of some rows, besides their predictions. Blocks are as in `Data`."""

    shapes: Shapes
    weights: Block | None
    copies: Block | None
    groups: np.ndarray | None  # each one's place on the scores' axis of groups, or -1


class RowLosses(NamedTuple):
    """Flat arrays, with a value for each row of each response."""

    fits: np.ndarray  # the number of its scores, or -1
    observed: np.ndarray
    losses: np.ndarray
    weights: np.ndarray  # 0 if it was not scored


class KeptRows(NamedTuple):
    """Nothing here is a copy. Arrays are as in `ScoredRows`."""

    layout: RowLayout
    observed: np.ndarray | Block
    predicted: np.ndarray
    deviance: np.ndarray | None = None
    groups: Groups | None = None  # in place of the layout's, if the rows were never numbered

    def _as_given(self, values: np.ndarray | Block) -> np.ndarray:
        if not isinstance(values, Block):
            return np.asarray(values, np.float64)
        return np.moveaxis(values.floats()[..., 0], -1, len(self.layout.shapes.batch))

    def _fits(self, shape: tuple[int, ...]) -> np.ndarray:
        axis = len(self.layout.shapes.batch)
        numbers = np.arange(math.prod(shape)).reshape(shape)
        groups = self.layout.groups if self.groups is None else self.groups.codes()
        if groups is None:
            return np.expand_dims(numbers, axis)
        padded = np.pad(numbers, [(0, k == axis) for k in range(numbers.ndim)], constant_values=-1)
        return np.take(padded, groups, axis)

    def losses(self, description: Description, by_deviance: bool) -> RowLosses:
        """Their deviances, or else their squared errors. Joint responses are averaged."""
        observed = self._as_given(self.observed)
        losses = (observed - self.predicted) ** 2
        if by_deviance and self.deviance is not None:
            losses = np.where(np.isnan(losses), np.nan, self.deviance)
        if description.spec.joint:
            observed = observed.mean(axis=-1)
            losses = losses.mean(axis=-1)
        fits = self._fits(description.shape)
        weights = 1.0 * (~np.isnan(losses) & (fits >= 0))
        for block in filter(None, [self.layout.weights, self.layout.copies]):
            weights = np.fmax(weights * self._as_given(block), 0)  # which is 0 for a gap
        return RowLosses(*map(np.ravel, np.broadcast_arrays(fits, observed, losses, weights)))
