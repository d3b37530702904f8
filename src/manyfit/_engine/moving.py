"""Least squares on moving windows, at constant cost for each."""

import math

import numpy as np

from .._kernels.problems import BLOCK, Work
from .._kernels.results import DOUBTFUL
from .._kernels.runs import CORE, DIRECT_ROWS, HEAD, RUN_FIELDS, TAIL, Plan, plan_runs
from .._kernels.summary import Clock, Rows, merge_summaries, summarise, summary_size
from .._kernels.windows import REFIT_ROWS, fit_windows
from .covariance import assume_equal_variance
from .data import NO_FLOATS, NO_INTS, NO_TABLE, Data
from .describe import describe
from .grouping import positions_within
from .least_squares import fit_separately
from .machine import check_memory
from .runner import Runner, call
from .schedule import for_each
from .streams import solve_totals, total_long_ranges
from .tables import Tables, allocate
from .windows import Windows

_STATE_VECTORS = 1 << 14  # a head's or a tail's summaries should stay in cache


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
    runner: Runner, data: Data, axis: int, edges: np.ndarray, clock: Clock, longest: int
) -> tuple[np.ndarray, int]:
    """Summaries of each series' blocks, and of each aligned run of 2, 4, 8...

    of them up to `longest` rows.
    """
    nodes, width = 2 * (data.rows // BLOCK) + 1, summary_size(data.width + 2, len(clock.times) > 0)
    lines = np.arange(math.prod(data.axes[:axis]))[:, None, None] * nodes
    check_memory(8 * lines.size * nodes * data.repeats * width, "The summaries of the windows")
    tree = np.empty((lines.size * nodes * data.repeats, width))

    def level(size: int) -> tuple[np.ndarray, np.ndarray]:
        """The place and the first row of each node of this many blocks."""
        counts = np.diff(edges) // (BLOCK * size)
        series = np.repeat(edges[:-1], counts)
        blocks = size * positions_within(counts)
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
    for half in (1 << k for k in range((longest // BLOCK).bit_length() - 1)):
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
    count = 2 * (len(windows.starts) // depth + len(edges))  # a guess
    while count > plan.runs.shape[1]:
        plan = plan._replace(runs=np.empty((RUN_FIELDS, count), np.int64))
        count = plan_runs(plan, edges, firsts)
    plan = plan._replace(runs=plan.runs[:, :count])
    longest = int((plan.runs[TAIL] - plan.runs[CORE]).max(initial=0))
    if longest <= DIRECT_ROWS:
        return plan
    tree, nodes = _grow_tree(runner, data, axis, windows.edges, clock, longest)
    return plan._replace(tree=tree, nodes=nodes)


def _refit(runner: Runner, data: Data, axis: int, tables: Tables, fits: np.ndarray) -> None:
    """From their rows or, where that would take quadratic time, from totals that scale
    themselves.
    """
    problems, long = describe(data, runner.stop), data.lengths()[fits] > REFIT_ROWS
    tables.seen |= fit_separately(runner, data, problems, tables.results, fits[~long])
    if long.any():
        wanted = np.zeros((math.prod(data.axes[:axis]), data.axes[axis], data.repeats), bool)
        wanted.flat[fits[long]] = True
        chosen = np.flatnonzero(wanted.any(axis=(0, 2)))
        totals = total_long_ranges(runner, data.replace(extras=()), axis, chosen)
        solved = solve_totals(
            runner,
            totals,
            problems.precision[: data.width + 2],
            data.intercept,
            data.min_obs,
            floor=problems.floor[: data.width + 2],
        )
        tables.put(fits[long], solved.take(np.flatnonzero(wanted[:, chosen])))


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
        _refit(runner, data, axis, tables, doubtful)
    return tables
