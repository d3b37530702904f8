"""A scan's responses, dense or sparse, with all else that goes with the rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.data import Data
from ..._inputs.containers.sparse import SparseColumns
from ..._inputs.sample import Sample
from .predictors import as_index, fingerprint

_MOST_TOGETHER = 252
_DENSE_CELLS = 1 << 18  # of sparse responses at a time, since a task holds several copies of them
_FEWEST_TOGETHER = 6


class DenseRows(NamedTuple):
    """As floats, with NaN in the gaps. They may be the caller's own."""

    covariates: np.ndarray  # (rows, columns), without the intercept
    responses: np.ndarray  # (responses, rows)
    weights: np.ndarray


def dense_rows(data: Data) -> DenseRows:
    """Of responses that share their weights."""
    covariates = np.hstack([block.floats()[0] for block in data.regressors])
    weights = np.ones(data.rows) if data.weights is None else data.weights.floats()[0, :, 0]
    return DenseRows(covariates, data.response.floats()[..., 0], weights)


def _alike(data: Data) -> list[np.ndarray]:
    count = data.axes[0]
    if data.weights is not None and len(data.weights.values) > 1:
        return list(np.arange(count)[:, None])
    if not data.response.has_gaps():
        return [np.arange(count)]
    patterns = np.packbits(
        np.broadcast_to(data.response.missing()[..., 0], (count, data.rows)), axis=1
    )
    codes = np.unique(patterns, axis=0, return_inverse=True)[1].ravel()
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


class Responses:
    """`sample` has the covariates, and the responses along its one axis."""

    together = _MOST_TOGETHER  # in a task

    def __init__(self, sample: Sample) -> None:
        self.shape = sample.data.axes  # as the caller gave them
        if not self.shape:
            data = sample.data.map(lambda block: block.at(None))
            sample = sample.replace(data=data.replace(axes=(1,)))
        self.sample = sample
        self.count = sample.data.count

    def take(self, numbers: np.ndarray) -> Sample:
        index = as_index(numbers)
        data = self.sample.data.map(lambda own: own.at(index) if len(own.values) > 1 else own)
        return self.sample.replace(data=data.replace(axes=(len(numbers),)))

    def alike(self) -> list[np.ndarray]:
        """Their numbers, in groups with the same gaps and weights."""
        return _alike(self.sample.data) if self.count else []

    def fingerprint(self) -> list[int]:
        values = self.sample.data.response.values[..., 0].T
        return fingerprint(lambda chosen: values[:, chosen], self.count)


class SparseResponses(Responses):
    """`sample` has only the first two. `read` gives that of some, from their values and places."""

    def __init__(self, y: Any, read: Callable[[np.ndarray, Any], Sample]) -> None:
        self._columns = SparseColumns(y, "y")
        self._read = read
        rows, self.count = y.shape
        self.shape = (self.count,)
        self.sample = self.take(np.arange(min(self.count, 2)))
        self.together = min(max(_DENSE_CELLS // max(rows, 1), _FEWEST_TOGETHER), _MOST_TOGETHER)

    def take(self, numbers: np.ndarray) -> Sample:
        index = as_index(numbers)
        return self._read(self._columns.read(index), index)

    def alike(self) -> list[np.ndarray]:
        groups = []
        for first in range(0, self.count, self.together):
            some = np.arange(first, min(first + self.together, self.count))
            groups += [some[own] for own in _alike(self.take(some).data)]
        return groups

    def fingerprint(self) -> list[int]:
        return fingerprint(self._columns.read, self.count)
