"""Small chunks, held back until there are enough rows to pay for a pass over all the groups."""

from typing import Any

import numpy as np

from .._engine.data import Data
from .._inputs.columns import column_type, concatenate_columns
from .._inputs.keys import key_array, take


def _arrays(data: Data) -> list[np.ndarray]:
    return [array for _, block in data.columns() for array in block[:2] if array is not None]


def layout_of(data: Data, keys: list[Any]) -> list:
    """Chunks with equal layouts can share a backlog, and if one can be added so can the others."""
    blocks = [
        (k, b.values.shape[:-2], b.values.shape[-1], b.values.dtype, b.ticks, b.mask is None)
        for k, b in data.columns()
    ]
    types = [column_type(key) for key in keys]
    objects = [
        key for key, (_, dtype) in zip(keys, types, strict=True) if str(dtype).lower() == "object"
    ]
    return [
        blocks,
        [(library, str(dtype)) for library, dtype in types],
        [set(map(type, key_array(key)[0])) for key in objects],
    ]


class Backlog:
    def __init__(self, like: Data, layout: list, capacity: int) -> None:
        def room(array: np.ndarray) -> np.ndarray:
            return np.empty((*array.shape[:-2], capacity, array.shape[-1]), array.dtype)

        self._room = like.map(lambda block: block.map(room))
        self._keys: list[list[Any]] = []
        self.layout, self.capacity, self.rows = layout, capacity, 0

    def append(self, data: Data, keys: list[Any]) -> None:
        """Copies, since the caller may refill its buffers."""
        for target, source in zip(_arrays(self._room), _arrays(data), strict=True):
            target[..., self.rows : self.rows + data.rows, :] = source
        every = np.arange(data.rows)
        copies = [take(key, every) for key in keys]
        self._keys, self.rows = [*self._keys, copies], self.rows + data.rows

    def contents(self) -> tuple[Data, list[Any]]:
        data = self._room.map(lambda block: block.at((..., slice(self.rows), slice(None))))
        keys = [concatenate_columns(parts, "by") for parts in zip(*self._keys, strict=True)]
        return data.replace(rows=self.rows), keys

    def clear(self) -> None:
        self._keys, self.rows = [], 0
