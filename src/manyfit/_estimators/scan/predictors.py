"""A scan's predictors, dense or sparse, which are read a few at a time."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine.data import Block
from ..._inputs.containers.arrays import as_block
from ..._inputs.containers.frames import is_frame, is_tabular, wrap
from ..._inputs.containers.source import read_block
from ..._inputs.containers.sparse import SparseColumns, is_sparse

_CHECKED_COLUMNS = 32  # enough to tell two matrices apart, without reading either whole


def as_index(places: np.ndarray) -> slice | np.ndarray:
    """As a slice if they follow each other, which copies nothing."""
    follow = len(places) and places[-1] - places[0] == len(places) - 1
    return slice(places[0], places[-1] + 1) if follow and (np.diff(places) == 1).all() else places


def fingerprint(read: Callable[[np.ndarray], np.ndarray], count: int) -> list[int]:
    """A checksum of some of a matrix's columns, and the number of all."""
    chosen = np.linspace(0, count - 1, min(count, _CHECKED_COLUMNS)).astype(int)
    return [zlib.crc32(read(chosen).tobytes()), count]


@np.errstate(all="ignore")
def _filled(predictors: Block, copies: Block | None) -> Block:
    """With each column's mean in its gaps, in the precision that it had."""
    if not len(gaps := np.flatnonzero(predictors.missing())):
        return predictors
    given = predictors.values
    floats = given if given.dtype.kind == "f" else predictors.floats()
    values = np.array(floats, order="C")
    rows, columns = np.divmod(gaps, values.shape[1])
    values[rows, columns] = 0
    counts = np.ones(len(values))
    if copies is not None:
        counts = np.nan_to_num(copies.floats().ravel(), posinf=0)
    present = counts.sum() - np.bincount(columns, counts[rows], values.shape[1])
    values[rows, columns] = (np.einsum("n,nm->m", counts, values) / present)[columns]
    return Block(values)


class Predictors:
    """`names` are those of a frame's columns, and `missing` says what becomes of a gap. `first` is
    the caller's number for the first column.
    """

    def __init__(self, G: Any, missing: str, first: int) -> None:
        self._missing = missing
        self._first = first
        self.names = None
        if is_tabular(G) and is_frame(frame := wrap(G, "G")):
            self.names = np.array(list(map(str, frame.columns)), object)
        if is_sparse(G):
            reader = SparseColumns(G.reshape(-1, 1) if G.ndim == 1 else G, "G")
            self.rows, self.count = reader.shape
            self._read = lambda index: as_block(reader.read(index), "G")
            return
        block = read_block(G, "G", "D")
        if block.values.ndim not in (1, 2):
            raise ValueError(f"G has shape {block.values.shape}; it must be (rows, predictors).")
        block = block if block.values.ndim == 2 else block.at((..., None))
        self.rows, self.count = block.values.shape
        self._read = lambda index: block.at((slice(None), index))

    def fingerprint(self) -> list[int]:
        return fingerprint(lambda chosen: self._read(chosen).values, self.count)

    def take(self, numbers: np.ndarray, copies: Block | None) -> Block:
        """As (rows, predictors). `copies` are the rows' frequencies, if they have any."""
        predictors = self._read(as_index(numbers))
        if self._missing == "raise" and predictors.has_gaps():
            row, column = np.argwhere(predictors.missing())[0]
            number = self._first + numbers[column]
            raise ValueError(
                f"G has a missing value in row {row} of column {number}, and missing='raise'. "
                "Pass missing='drop' to leave the row out, or 'mean' to fill it."
            )
        if self._missing != "mean":
            return predictors
        if copies is not None and len(copies.values) > 1:
            raise ValueError("missing='mean' needs the same freq_weights for every response.")
        return _filled(predictors, copies)
