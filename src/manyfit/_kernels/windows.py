"""Moving windows at constant cost each, with no row ever subtracted.

Consecutive windows form a run, and each lane takes one run. All its windows hold the run's core.
A window is the core with the last rows of the head before it, merged with the first rows of the
tail after it, so no value outside a window can reach it. A long core is put together from a
binary tree of summaries of blocks.
"""

from typing import NamedTuple

from .conclude import conclude, new_conclusion
from .jit import entry, inlined, kernel
from .lanes import (
    WIDTH,
    Integers,
    all_lanes,
    any_lane,
    choose,
    fma,
    greatest,
    minimum,
    splat,
    splat_int,
    union,
    where,
)
from .memory import load_rows, store_rows, take_ints
from .moments import pack_weighed
from .pack import Tile, new_tile, select_rows
from .problems import BLOCK, Batch, Problems, Work, locate
from .results import Results, store_factors, store_fits
from .summary import (
    DECAY,
    DECAY_SQUARED,
    Clock,
    Summary,
    add_row,
    add_rows,
    fade,
    merge,
    new_summary,
    recentre,
    root_decay,
)
from .views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    IntTable,
    Matrix,
    Table,
    Triangle,
    Vector,
    cells,
    copy,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
)

# The rows of the table of runs. HEAD, CORE, TAIL and END are rows of the data, in that order.
SERIES, HEAD, CORE, TAIL, END, FIRST_WINDOW, STOP_WINDOW, RUN_FIELDS = range(8)
DIRECT_ROWS = 4 * BLOCK  # a longer core comes from the tree
REFIT_ROWS = 4096  # a longer window is too costly to refit, and keeps QR's accuracy


class Plan(NamedTuple):
    starts: Ints  # each window's rows
    stops: Ints
    targets: Ints  # its place along the axis of results; empty if that is its number
    results: int  # the length of that axis
    runs: IntTable
    depth: int  # a head or a tail has fewer rows than this
    anchored: bool  # every window starts with its series, so there are no heads
    tree: Table  # as (*batch, nodes, *responses); a series' nodes run from 2·(start // BLOCK)
    nodes: int


@entry
def search_starts(times: Ints, edges: Ints, reach: int, starts: Ints) -> int:
    """For each row, the first of its series that is at most `reach` earlier."""
    for series in range(edges.size - 1):
        start = edges[series]
        for i in range(start, edges[series + 1]):
            while not 0 <= times[i] - times[start] <= reach:  # it wraps round if over 2⁶³
                start += 1
            starts[i] = start
    return 0


@entry
def plan_runs(plan: Plan, edges: Ints, first_windows: Ints) -> int:
    """Fill `plan.runs` as far as it goes, and return the number of runs.

    A run's first window sets its shape, so later rows never change how earlier ones are summed.
    """
    count, runs = 0, plan.runs
    for series in range(edges.size - 1):
        window, last = first_windows[series], first_windows[series + 1]
        while window < last:
            first, head, tail = window, plan.starts[window], plan.stops[window]
            core = head if plan.anchored else min(head + plan.depth - 1, tail)
            while (
                window < last
                and plan.starts[window] <= core
                and plan.stops[window] < tail + plan.depth
            ):
                window += 1
                if plan.stops[window - 1] == head and window - first == plan.depth:
                    break
            if count < runs.width:
                runs[SERIES, count] = edges[series]
                runs[HEAD, count] = head
                runs[CORE, count] = core
                runs[TAIL, count], runs[END, count] = tail, plan.stops[window - 1]
                runs[FIRST_WINDOW, count], runs[STOP_WINDOW, count] = first, window
            count += 1
    return count


class _Scratch(NamedTuple):
    tile: Tile
    spare: Matrix
    row: Vector
    summary: Summary
    other: Summary
    heads: Matrix  # the core with the last 0, 1, 2... rows of the head
    tails: Matrix  # the first 0, 1, 2... rows of the tail; if anchored, with the core


@inlined
def _new_scratch(arena: Arena, problems: Problems, plan: Plan, decaying: bool) -> _Scratch:
    columns = problems.regressors + 2
    summary, other = new_summary(arena, columns, decaying), new_summary(arena, columns, decaying)
    heads = new_matrix(arena, plan.depth, summary.whole.size)
    tails = new_matrix(arena, plan.depth, summary.whole.size)
    spare, row = new_matrix(arena, columns + 1, BLOCK), new_vector(arena, columns)
    return _Scratch(new_tile(arena, problems), spare, row, summary, other, heads, tails)


@inlined
def _add_nodes(
    plan: Plan,
    clock: Clock,
    run: Integers,
    base: Integers,
    repeats: int,
    blocks: tuple[Integers, Integers],
    scratch: _Scratch,
) -> None:
    """Merge the fewest nodes that cover these blocks of each lane's series."""
    (block, stop), series = blocks, take_ints(plan.runs[SERIES], run)
    while any_lane(block < stop):
        size, active = splat_int(1), block < stop
        for _ in range(64):
            grows = ((block & size) == 0) & (block + 2 * size <= stop)
            if not any_lane(grows):
                break
            size = choose(grows, 2 * size, size)
        node = 2 * (series // BLOCK + block) + size - 1
        load_rows(plan.tree, choose(active, base + node * repeats, 0), 0, scratch.other.whole)
        for k in range(scratch.other.whole.size):
            scratch.other.whole[k] = where(active, scratch.other.whole[k], 0.0)
        block += size
        if clock.times.size:
            fade(
                scratch.other,
                root_decay(clock, series + block * BLOCK - 1, take_ints(plan.runs[TAIL], run) - 1),
            )
        merge(scratch.summary, scratch.other)


@kernel
def _summarise_runs(
    problems: Problems,
    batch: Batch,
    plan: Plan,
    clock: Clock,
    run: Integers,
    base: Integers,
    scratch: _Scratch,
) -> None:
    """Fill the scratch's `heads` and `tails`."""
    tile, summary, runs = scratch.tile, scratch.summary, plan.runs
    series, head = take_ints(runs[SERIES], run), take_ints(runs[HEAD], run)
    core, tail = take_ints(runs[CORE], run), take_ints(runs[TAIL], run)
    direct = tail - core <= DIRECT_ROWS
    first, stop = (core - series + (BLOCK - 1)) // BLOCK, (tail - series) // BLOCK
    fill(summary.whole, 0.0)
    for start, end in (
        (core, choose(direct, tail, series + first * BLOCK)),
        (choose(direct, tail, series + stop * BLOCK), tail),
    ):
        batch = select_rows(problems, batch, start, end, tile)
        add_rows(problems, batch, tile, clock, tail - 1, summary, scratch.spare)
    _add_nodes(
        plan, clock, run, base, problems.repeats, (first, choose(direct, first, stop)), scratch
    )
    if not plan.anchored:
        batch = select_rows(problems, batch, head, core, tile)
        rows = pack_weighed(problems, batch, 0, tile).width
        for i in range(rows, -1, -1):
            if i < rows:
                add_row(summary, tile, i, problems.weighted, scratch.row)
            copy(summary.whole, scratch.heads[i])
        fill(summary.whole, 0.0)
    batch = select_rows(problems, batch, tail, take_ints(runs[END], run), tile)
    for i in range(-1, pack_weighed(problems, batch, 0, tile).width):
        if i >= 0:
            if clock.times.size:
                recentre(summary)
                fade(summary, root_decay(clock, tail + (i - 1), tail + i))
            add_row(summary, tile, i, problems.weighted, scratch.row)
        copy(summary.whole, scratch.tails[i + 1])


@inlined
def _pick(states: Matrix, chosen: Integers, target: Vector) -> None:
    """Each lane's own row of `states`."""
    copy(states[chosen[0]], target)
    if not all_lanes(chosen == chosen[0]):
        for lane in range(1, WIDTH):
            if chosen[lane] != chosen[lane - 1]:
                state, own = states[chosen[lane]], chosen == chosen[lane]
                for k in range(target.size):
                    target[k] = where(own, state[k], target[k])


@inlined
def _decay_meat(summary: Summary, inverse: Triangle, spare: Matrix, meat: Triangle) -> None:
    """M = T·(Σ κ² z zᵀ)·Tᵀ, from the second triangle."""
    for j in range(inverse.size):
        for k in range(inverse.size):
            total = splat(0.0)
            for i in range(k, j + 1):
                total = fma(inverse[j, i], summary.squared[i, k], total)
            spare[j, k] = where(inverse[j, j] < 0.0, 0.0, total)
        for k in range(j + 1):
            meat[j, k] = dot(spare[j], spare[k], k + 1)


@entry
def fit_windows(
    arena: Arena,
    problems: Problems,
    work: Work,
    plan: Plan,
    clock: Clock,
    results: Results,
    meats: Table,
    decay_sums: Table,
) -> int:
    """The problems are runs, as (*batch, runs, *responses). The last two tables are for decay."""
    scratch = _new_scratch(arena, problems, plan, clock.times.size > 0)
    conclusion = new_conclusion(arena, problems)
    summary = scratch.summary
    solution = conclusion.solution
    runs = plan.runs
    terms = problems.regressors + 1
    meat, square = new_triangle(arena, terms), new_matrix(arena, terms, terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, repeats = 0, problems.repeats
    for position in range(work.first, work.stop, WIDTH):
        batch = locate(problems, work, position, scratch.tile.places)
        outer = batch.fits // (repeats * runs.width)
        response = batch.fits - batch.fits // repeats * repeats
        run = batch.fits // repeats - outer * runs.width
        _summarise_runs(
            problems, batch, plan, clock, run, outer * (plan.nodes * repeats) + response, scratch
        )
        head, tail = take_ints(runs[HEAD], run), take_ints(runs[TAIL], run)
        first, last = take_ints(runs[FIRST_WINDOW], run), take_ints(runs[STOP_WINDOW], run) - 1
        start = stop = flags = splat_int(-1)
        for k in range(greatest(last - first) + 1):
            window = minimum(first + k, last)
            new_start, new_stop = take_ints(plan.starts, window), take_ints(plan.stops, window)
            if any_lane((new_start != start) | (new_stop != stop)):
                start, stop = new_start, new_stop
                _pick(scratch.tails, stop - tail, summary.whole)
                if not plan.anchored:
                    _pick(scratch.heads, start - head, scratch.other.whole)
                    merge(summary, scratch.other)
                flags = conclude(problems, summary, REFIT_ROWS, conclusion)
                if meats.size:
                    _decay_meat(summary, solution.inverse, square, meat)
                seen |= union(flags)
            target = take_ints(plan.targets, window) if plan.targets.size else window
            fits = (outer * plan.results + target) * repeats + response
            store_fits(results, fits, solution, flags)
            store_factors(results, fits, summary.origin, solution)
            if meats.size:
                store_rows(meats, fits, 0, cells(meat))
                store_rows(decay_sums, fits, 0, part(summary.whole, DECAY, DECAY_SQUARED + 1))
    return seen
