"""Sums and other reductions over each of several series, whose rows lie end to end."""

import numpy as np


class Runs:
    """No series is empty. Each method takes a value for each row."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.edges = np.append(0, np.cumsum(lengths))
        self.firsts = self.edges[:-1]
        self.lasts = self.edges[1:] - 1

    def __len__(self) -> int:
        return len(self.lengths)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each series, to one for each row."""
        return np.repeat(values, self.lengths, axis=0)

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return function.reduceat(values, self.firsts)

    def all(self, condition: np.ndarray) -> np.ndarray:
        return self.reduce(np.logical_and, condition)

    def count(self, condition: np.ndarray) -> np.ndarray:
        return np.add.reduceat(condition, self.firsts, dtype=np.int64)

    def since_first(self, values: np.ndarray) -> np.ndarray:
        return values - self.spread(values[self.firsts])

    def distances(self, values: np.ndarray, first: float = 0) -> np.ndarray:
        """From the row before. A series' `first` row has none."""
        distances = np.diff(values, prepend=values[:1])
        distances[self.firsts] = first
        return distances

    def shortest(self, values: np.ndarray) -> np.ndarray:
        """The least distance between integers."""
        return self.reduce(np.minimum, self.distances(values, np.iinfo(np.int64).max))

    def tally(self, codes: np.ndarray, size: int, counts: np.ndarray | None = None) -> np.ndarray:
        """(series, size): the rows that have each code, among those that it `counts`."""
        cells = self.spread(size * np.arange(len(self))) + codes
        cells = cells if counts is None else cells[counts]
        return np.bincount(cells, minlength=size * len(self)).reshape(-1, size)

    def mode(self, codes: np.ndarray) -> np.ndarray:
        """The commonest of codes from 0, and the greatest of those that are equally common."""
        size = int(codes.max()) + 1
        cells = self.spread(size * np.arange(len(self))) + codes
        cells, counts = np.unique(cells, return_counts=True)
        series, values = np.divmod(cells, size)
        firsts = np.searchsorted(series, np.arange(len(self)))
        return np.maximum.reduceat(counts * size + values, firsts) % size
