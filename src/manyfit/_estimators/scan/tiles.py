"""Which pairs a scan tests, and how they are cut into tiles of predictors by responses."""

from typing import NamedTuple

import numpy as np

_MOST_WASTE = 1.5  # a tile may have this many cells for each pair that is wanted


class Tile(NamedTuple):
    predictors: np.ndarray  # their numbers
    wanted: np.ndarray  # as (predictors, responses)


class AllPairs:
    label_bytes = 0  # that the result takes to say which pair each is

    def __init__(self, predictors: int, responses: int) -> None:
        self.shape = predictors, responses
        self.count = predictors * responses

    def blocks(self, responses: np.ndarray, most: int, spare: int) -> list[np.ndarray]:
        """Runs of at most so many, which share their tiles. Those of a run may have `spare` cells
        that are not wanted, which cost less than another run would.
        """
        return [responses[k : k + most] for k in range(0, len(responses), most)]

    def height(self, responses: np.ndarray) -> int:
        """The number of predictors that any of a block's responses is tested against."""
        return self.shape[0]

    def tile(self, responses: np.ndarray, first: int, stop: int) -> Tile:
        """With some of those."""
        predictors = np.arange(first, min(stop, self.shape[0]))
        return Tile(predictors, np.ones((len(predictors), len(responses)), bool))

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictor and the response of each pair, in the order of the result."""
        return np.divmod(np.arange(self.count), max(self.shape[1], 1))

    def places(self, predictors: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """Of these pairs in the result."""
        return predictors * self.shape[1] + responses


def _ranks(order: np.ndarray) -> np.ndarray:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks


class Windows(NamedTuple):
    """With both kinds sorted by position, the k-th response is near the predictors from
    `starts[k]` to `stops[k]`. Neither of those ever falls.
    """

    predictors: np.ndarray  # their numbers, in that order
    responses: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class NearbyPairs(AllPairs):
    """The result is sorted by predictor, and then by the response's position."""

    label_bytes = 16

    def __init__(self, windows: Windows) -> None:
        self.shape = len(windows.predictors), len(windows.responses)
        self.count = int(np.sum(windows.stops - windows.starts))
        self._windows = windows
        self._response_ranks = _ranks(windows.responses)
        self._starts = windows.starts[self._response_ranks]
        self._stops = windows.stops[self._response_ranks]

        # A predictor's responses are adjacent too.
        predictor_ranks = _ranks(windows.predictors)
        first_responses = np.searchsorted(windows.stops, predictor_ranks, "right")
        self._counts = np.searchsorted(windows.starts, predictor_ranks, "right") - first_responses
        self._offsets = np.cumsum(self._counts) - self._counts - first_responses

    def blocks(self, responses: np.ndarray, most: int, spare: int) -> list[np.ndarray]:
        responses = responses[self._stops[responses] > self._starts[responses]]
        responses = responses[np.argsort(self._response_ranks[responses])]
        windows = np.column_stack([self._starts[responses], self._stops[responses]]).tolist()
        edges = [0]
        height = wanted = reached = 0
        for k, (start, stop) in enumerate(windows):
            height += stop - max(start, reached)
            wanted += stop - start
            reached = stop
            width = k + 1 - edges[-1]
            if width > most or height * width > _MOST_WASTE * wanted + spare:
                edges.append(k)
                height = wanted = stop - start
        return np.split(responses, edges[1:]) if windows else []

    def _union(self, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The windows' stops, and how many predictors the block has up to each."""
        stops = self._stops[responses]
        starts = np.maximum(self._starts[responses], np.append(0, stops[:-1]))
        return stops, np.cumsum(stops - starts)

    def height(self, responses: np.ndarray) -> int:
        return int(self._union(responses)[1][-1])

    def tile(self, responses: np.ndarray, first: int, stop: int) -> Tile:
        stops, heights = self._union(responses)
        places = np.arange(first, min(stop, heights[-1]))
        ranks = places + (stops - heights)[np.searchsorted(heights, places, "right")]
        wanted = (ranks[:, None] >= self._starts[responses]) & (ranks[:, None] < stops)
        return Tile(self._windows.predictors[ranks], wanted)

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        predictors = np.repeat(np.arange(self.shape[0]), self._counts)
        ranks = np.arange(self.count)
        ranks -= np.repeat(self._offsets, self._counts)
        return predictors, self._windows.responses[ranks]

    def places(self, predictors: np.ndarray, responses: np.ndarray) -> np.ndarray:
        return self._offsets[predictors] + self._response_ranks[responses]
