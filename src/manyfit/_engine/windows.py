"""Fits on moving windows and on weighted neighbourhoods."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from .._kernels.problems import BLOCK, Work
from .._kernels.results import DOUBTFUL, NO_RESIDUAL_DF, TOO_FEW_ROWS
from .._kernels.summary import Clock, Rows, merge_summaries, summarise, summary_size
from .._kernels.windows import (
    CORE,
    DIRECT_ROWS,
    HEAD,
    RUN_FIELDS,
    TAIL,
    Plan,
    fit_windows,
    plan_runs,
    search_starts,
)
from .covariance import assume_equal_variance
from .data import NO_FLOATS, NO_INTS, NO_TABLE, Block, Data
from .describe import describe
from .least_squares import fit_separately
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each
from .tables import Tables, allocate, concatenate

Neighbours = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
_FADED_AGE = 85.0  # in units of 1/rate: an older row weighs under 2e-37, and hides a 1e12 spike
_GATHERED_CELLS = 1 << 20
_STATE_VECTORS = 1 << 14  # a head's or a tail's summaries should stay in cache


@dataclasses.dataclass
class Windows:
    """Windows in the order of the sorted rows that they end at."""

    rows: int  # in the input
    order: np.ndarray | None  # the input row at each sorted row; None if they are the same
    edges: np.ndarray  # series k is the sorted rows from edges[k] to edges[k + 1]
    starts: np.ndarray
    stops: np.ndarray
    anchored: bool = False  # each starts with its series
    ends: np.ndarray | None = None  # the sorted row of each, if not all rows have one
    tied: np.ndarray | None = None  # for each sorted row, the first with its date, if dates repeat
    clock: np.ndarray | None = None  # each sorted row's time, for decay at `rate`
    rate: float = 0.0
    neighbours: Neighbours | None = None  # sorted rows -> their neighbours and weights

    def keep(self, ends: np.ndarray) -> "Windows":
        return dataclasses.replace(
            self, starts=self.starts[ends], stops=self.stops[ends], ends=ends
        )

    def with_undated(self) -> "Windows":
        """Give the rows that are in no series an empty window."""
        if len(self.starts) == self.rows:
            return self
        empty = np.full(self.rows - len(self.starts), len(self.starts))
        return dataclasses.replace(
            self, starts=np.append(self.starts, empty), stops=np.append(self.stops, empty)
        )

    def _input_rows(self) -> np.ndarray | None:
        if self.ends is None:
            return self.order
        return self.ends if self.order is None else self.order[self.ends]

    def result_rows(self) -> np.ndarray | None:
        """The input row of each result, or None if every row has one."""
        return None if self.ends is None else np.sort(self._input_rows())  # type: ignore[arg-type]

    def targets(self) -> np.ndarray | None:
        """Each window's place among the results, which keep the input's order."""
        if self.ends is None or self.order is None:
            return self.order
        return np.argsort(np.argsort(self.order[self.ends]))

    def by_result(self, per_window: np.ndarray) -> np.ndarray:
        targets = self.targets()
        if targets is None:
            return per_window
        arranged = np.empty_like(per_window)
        arranged[targets] = per_window
        return arranged

    def ranges_by_result(self) -> tuple[np.ndarray, np.ndarray]:
        return self.by_result(self.starts), self.by_result(self.stops)

    def first_windows(self) -> np.ndarray:
        """Of each series, then of the undated rows, then the end."""
        edges = self.edges if self.ends is None else np.searchsorted(self.ends, self.edges)
        return np.append(edges, len(self.starts))

    def decayed(self, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that still weigh something at these sorted rows, oldest first, and their
        weights.
        """
        assert self.clock is not None
        clock, stops = self.clock if len(self.clock) else np.zeros(1, np.int64), self.stops[ends]
        now, starts = clock[(stops - 1).clip(0, len(clock) - 1)], self.starts[ends]
        low, high = starts, stops
        while (open_ := low < high).any():  # a binary search in each series
            middle = (low + high) // 2
            old = open_ & ((now - clock[middle.clip(max=len(clock) - 1)]) * self.rate > _FADED_AGE)
            low, high = np.where(old, middle + 1, low), np.where(old | ~open_, high, middle)
        rows = low[:, None] + np.arange(max((stops - low).max(initial=0), 1))
        inside, rows = rows < stops[:, None], rows.clip(max=len(clock) - 1)
        return rows, np.exp(-self.rate * np.where(inside, now[:, None] - clock[rows], 0)) * inside

    def warming_up(self, flags: np.ndarray, repeats: int) -> np.ndarray:
        """The fits that lack rows before the first of their series that does not."""
        count, targets = len(self.starts), self.targets()
        fits = np.flatnonzero(flags & (TOO_FEW_ROWS | NO_RESIDUAL_DF) != 0)
        windows = fits // repeats % max(count, 1)
        if targets is not None and len(fits):
            windows = self.by_result(np.arange(count))[windows]
        firsts = self.first_windows()
        first = firsts[np.searchsorted(firsts, windows, "right") - 1]
        # In the order of (batch, response, window), the warm-up is an unbroken run from the first.
        line = (fits // (repeats * max(count, 1)) * repeats + fits % repeats) * count
        order = np.argsort(line + windows, kind="stable")
        rank = np.arange(len(fits)) - np.searchsorted(
            (line + windows)[order], (line + first)[order]
        )
        return fits[order[(rank == (windows - first)[order]) | (windows[order] >= firsts[-2])]]


def search_back(times: np.ndarray, edges: np.ndarray, reach: int) -> np.ndarray:
    """For each row, the first of its series that is at most `reach` earlier."""
    starts = np.empty(len(times), np.int64)
    search_starts(times, np.ascontiguousarray(edges), reach, starts)
    return starts


def _merge(
    runner: Runner,
    regressors: int,
    earlier: Rows,
    later: Rows,
    merged: Rows,
    fades: np.ndarray = NO_FLOATS,
) -> None:
    columns = regressors + 2
    runner.split(
        lambda i, j: call(merge_summaries, columns, earlier, fades, later, i, j, merged),
        len(merged.rows),
        60 + columns**3 / 4,
    )


def _grow_tree(
    runner: Runner, data: Data, axis: int, edges: np.ndarray, clock: Clock
) -> tuple[np.ndarray, int]:
    """Summaries of each series' blocks, and of each aligned run of 2, 4, 8... of them."""
    nodes, width = 2 * (data.rows // BLOCK) + 1, summary_size(data.width + 2, len(clock.times) > 0)
    lines = np.arange(math.prod(data.axes[:axis]))[:, None, None] * nodes
    check_memory(8 * lines.size * nodes * data.repeats * width, "The summaries of the windows")
    tree = np.empty((lines.size * nodes * data.repeats, width))

    def level(size: int) -> tuple[np.ndarray, np.ndarray]:
        """The place and the first row of each node of this many blocks."""
        counts = np.diff(edges) // (BLOCK * size)
        series = np.repeat(edges[:-1], counts)
        blocks = size * (np.arange(len(series)) - np.repeat(np.cumsum(counts) - counts, counts))
        return 2 * (series // BLOCK + blocks) + size - 1, series + BLOCK * blocks

    def rows_of(places: np.ndarray) -> Rows:
        return Rows(
            tree, ((lines + places[:, None]) * data.repeats + np.arange(data.repeats)).ravel()
        )

    places, firsts = level(1)
    starts = np.zeros(nodes, np.int64)
    starts[places] = firsts
    leaves = data.with_ranges_along(axis, starts, starts + BLOCK)
    problems = describe(leaves, runner.stop)
    for_each(
        runner,
        leaves,
        lambda work: call(summarise, problems, work, clock, tree),
        rows_of(places).rows,
        3,
    )
    for half in (1 << k for k in range(data.rows.bit_length())):
        places, firsts = level(2 * half)
        if not len(places):
            break
        fades = NO_FLOATS
        if len(clock.times):
            ages = (
                clock.times[firsts + 2 * half * BLOCK - 1] - clock.times[firsts + half * BLOCK - 1]
            )
            fades = np.tile(np.repeat(np.exp(-0.5 * clock.rate * ages), data.repeats), lines.size)
        _merge(
            runner,
            data.width,
            rows_of(places - half),
            rows_of(places + half),
            rows_of(places),
            fades,
        )
    return tree, nodes


def _plan(runner: Runner, data: Data, axis: int, windows: Windows, clock: Clock) -> Plan:
    targets, size = windows.targets(), summary_size(data.width + 2, windows.clock is not None)
    depth = min(max(_STATE_VECTORS // size, 4), BLOCK)
    plan = Plan(
        windows.starts,
        windows.stops,
        NO_INTS if targets is None else targets,
        len(windows.starts),
        np.empty((RUN_FIELDS, 0), np.int64),
        depth,
        windows.anchored,
        NO_TABLE,
        0,
    )
    edges, firsts = np.append(windows.edges, windows.edges[-1]), windows.first_windows()
    plan = plan._replace(runs=np.empty((RUN_FIELDS, plan_runs(plan, edges, firsts)), np.int64))
    plan_runs(plan, edges, firsts)
    if (plan.runs[TAIL] - plan.runs[CORE]).max(initial=0) <= DIRECT_ROWS:
        return plan
    tree, nodes = _grow_tree(runner, data, axis, windows.edges, clock)
    return plan._replace(tree=tree, nodes=nodes)


def moving_least_squares(runner: Runner, data: Data, axis: int, windows: Windows) -> Tables:
    """`data` has each window's rows as its range, along this axis.

    Under decay, fits may be left DOUBTFUL.
    """
    decaying, terms = windows.clock is not None, data.width + 1
    clock = Clock(NO_INTS if windows.clock is None else windows.clock, windows.rate)
    tables = Tables(
        allocate(data.count, data.width, data.intercept, data.weights is not None), {}, 0
    )
    meats = np.empty((data.count * decaying, terms * (terms + 1) // 2))
    sums = np.empty((data.count * decaying, 2))
    if data.count:
        plan = _plan(runner, data, axis, windows, clock)
        runs = data.with_ranges_along(axis, plan.runs[HEAD], plan.runs[CORE])
        problems = describe(runs, runner.stop)
        cycles = data.count / runs.count * (150 + terms**3) + 100 * terms**2

        def fit_runs(first: int, stop: int) -> int:
            return call(
                fit_windows,
                problems,
                Work(NO_INTS, first, stop, False),
                plan,
                clock,
                tables.results,
                meats,
                sums,
            )

        tables.seen = int(np.bitwise_or.reduce(runner.split(fit_runs, runs.count, cycles)))
    doubtful = (
        np.flatnonzero(tables.results.flags & DOUBTFUL != 0) if tables.seen & DOUBTFUL else NO_INTS
    )
    if decaying:
        tables.extras["meat"] = meats
        assume_equal_variance(runner, tables, sums)
    elif len(doubtful):
        tables.seen |= fit_separately(
            runner, data, describe(data, runner.stop), tables.results, doubtful
        )
    return tables


def _gather(data: Data, axis: int, rows: np.ndarray, kernel: np.ndarray) -> Data:
    """A stack of neighbourhoods, with the kernel weights as its last extra column."""

    def take(array: np.ndarray) -> np.ndarray:
        taken = np.take(array.squeeze(axis), rows, axis=-2)
        return np.moveaxis(taken, -3, axis)

    stack = data.map(lambda block: block.map(take))
    shaped = Block(
        kernel.reshape((1,) * axis + (len(rows),) + (1,) * (len(data.axes) - axis - 1) + (-1, 1))
    )
    with np.errstate(invalid="ignore"):
        weights = (
            shaped
            if stack.weights is None
            else Block(np.where(shaped.values > 0, stack.weights.floats() * shaped.values, 0))
        )
    axes = (*data.axes[:axis], len(rows), *data.axes[axis + 1 :])
    return stack.replace(
        axes=axes,
        rows=rows.shape[1],
        starts=None,
        stops=None,
        weights=weights,
        extras=(*stack.extras, shaped),
    )


def on_neighbourhoods(
    data: Data,
    axis: int,
    windows: Windows,
    solve: Callable[[Data, np.ndarray], Tables],
    chosen: np.ndarray | None = None,
) -> Tables:
    """Fit these results or all from their gathered rows. `solve` also gets the fits' numbers."""
    ends = windows.by_result(np.arange(len(windows.starts)))
    chosen = np.arange(len(ends)) if chosen is None else chosen
    find = windows.neighbours or windows.decayed
    grid = np.arange(math.prod(data.axes[:axis]))[:, None, None] * len(ends)
    parts: list[Tables] = []
    numbers, first, step = [], 0, 8
    while first < len(chosen) or not parts:
        places = chosen[first : first + step]
        rows, kernel = find(ends[places])
        numbers.append(((grid + places[:, None]) * data.repeats + np.arange(data.repeats)).ravel())
        stack = (
            _gather(data, axis, rows, kernel)
            if len(places)
            else data.with_ranges_along(axis, NO_INTS, NO_INTS)
        )
        parts.append(solve(stack, numbers[-1]))
        cells = rows.shape[1] * (data.width + 3) * max(grid.size * data.repeats, 1)
        first, step = first + step, max(min(_GATHERED_CELLS // cells, 2 * step), 1)
    tables = concatenate(parts)
    return tables.take(np.argsort(np.concatenate(numbers))) if grid.size > 1 else tables
