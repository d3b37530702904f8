"""Each fold's least squares from merged sums, for the estimators that go on from there."""

import functools
from collections.abc import Callable

import numpy as np

from ..._kernels.batch.problems import Work, tall_rows
from ..._kernels.batch.results import DOUBTFUL
from ..._kernels.validation.folds import sum_folds
from ..._kernels.validation.least_squares import Segments, SegmentSums, fit_merged
from ..data import NO_INTS, Data
from ..describe import describe
from ..runner import Runner, all_flags, call
from ..schedule import fit_cycles
from ..solving.least_squares import fit_separately, least_squares
from ..tables import Tables, allocate
from .segments import FoldPlan

_LEAST_SAVING = 2  # the rows must take this many times the room of their sums


class MergedFolds:
    def __init__(self, runner: Runner, plan: FoldPlan, read: Callable[[], Data]) -> None:
        """`read` gives all the rows, arranged, with their segments as the one named column."""
        self._runner = runner
        self._plan = plan
        self._read = read

    @functools.cached_property
    def _summed(self) -> SegmentSums:
        data = self._read().replace(intercept=True, min_obs=1)
        runner = self._runner
        squares = least_squares(runner, data).results
        segments = int(self._plan.edges[-1])
        size = data.width + 2
        sums = np.empty((data.count, segments * size * (size + 1) // 2))
        counts = np.empty((data.count, segments))
        problems = describe(data, runner.stop)

        def add(first: int, stop: int) -> None:
            work = Work(NO_INTS, first, stop, False)
            call(sum_folds, problems, work, squares, sums[first:stop], counts[first:stop])

        runner.split(add, data.count, fit_cycles(data.lengths().max(initial=0), size))
        return SegmentSums(squares, sums, counts)

    def _pays(self, data: Data) -> bool:
        """Sums are about an origin, and keep a problem to one lane."""
        lengths = data.lengths()
        room = _LEAST_SAVING * self._plan.edges[-1] * (data.width + 3) / 2
        keep_to_lanes = lengths.max(initial=0) <= tall_rows(data.width)
        return data.intercept and keep_to_lanes and lengths.sum() > room * data.count

    def least_squares(self, fold: int, data: Data) -> Tables:
        """Of `data`, in which only this fold's training rows are left. It has no log weights."""
        runner = self._runner
        if not self._pays(data):
            return least_squares(runner, data)
        problems = describe(data, runner.stop)
        results = allocate(data.count, data.width, True, problems.weighted)
        arguments = Segments(*self._plan), fold, self._summed, results

        def solve(first: int, stop: int) -> int:
            return call(fit_merged, problems, Work(NO_INTS, first, stop, False), *arguments)

        seen = all_flags(runner.split(solve, data.count, fit_cycles(0, data.width)))
        if seen & DOUBTFUL:
            doubtful = np.flatnonzero(results.flags & DOUBTFUL)
            seen |= fit_separately(runner, data, problems, results, doubtful)
        return Tables(results, {}, seen)
