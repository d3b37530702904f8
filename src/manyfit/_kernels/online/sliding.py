"""The fast path for windows: sums of products over a run's heads and tails, for Cholesky.

All of a run's windows are measured from its core's origin, so a window's sums are simply those of
the core with its part of the head, plus those of its part of the tail.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Mask,
    all_lanes,
    any_lane,
    choose,
    fma,
    splat,
    sqrt,
    where,
)
from ..._jit.views import (
    Arena,
    Matrix,
    Vector,
    as_triangle,
    copy,
    dot,
    fill,
    new_matrix,
    new_vector,
    part,
)
from ..batch.moments import (
    COUNT,
    SUM_OF_LOGS,
    BlockRange,
    Moments,
    accumulate,
    new_moments,
    pack_weighed,
    shifted,
)
from ..batch.pack import Tile, select_rows
from ..batch.problems import Batch, Problems
from ..batch.results import TOO_FEW_ROWS, Solution
from ..math.elementary import NAN, log
from ..ols.cholesky import Cholesky, new_cholesky
from ..ols.fast import solve_unrolled
from ..ols.verdict import blank
from .conclude import needs_scaling
from .runs import Run
from .summary import Summary, move_origin

_TALLIES = 2  # the count and the log weights, which come first in a `Summary` too


class Slider(NamedTuple):
    """A state is the tallies of `Moments`, then its products."""

    heads: Matrix  # the core with the head's rows from the 0th, 1st, 2nd... on
    tails: Matrix  # the first 0, 1, 2... rows of the tail
    state: Vector
    other: Vector  # scratch for a second state
    row: Vector
    moments: Moments  # its tallies and products are the `state`
    cholesky: Cholesky


@inlined
def new_slider(arena: Arena, problems: Problems, depth: int) -> Slider:
    columns = problems.regressors + 2
    plain = new_moments(arena, problems, False)
    size = _TALLIES + columns * (columns + 1) // 2
    state = new_vector(arena, size)
    other = new_vector(arena, size)
    row = new_vector(arena, columns)
    products = as_triangle(part(state, _TALLIES, size), columns)
    tallies = part(state, 0, _TALLIES)
    moments = Moments(plain.origin, products, tallies, plain.anchor, plain.varies, plain.sums)
    heads = new_matrix(arena, depth, size)
    tails = new_matrix(arena, depth, size)
    return Slider(heads, tails, state, other, row, moments, new_cholesky(arena, columns - 1))


@inlined
def pick(states: Matrix, chosen: Integers, scratch: Vector) -> Vector:
    """Each lane's own row of `states`, in `scratch` if the lanes differ."""
    if all_lanes(chosen == chosen[0]):
        return states[chosen[0]]
    copy(states[chosen[0]], scratch)
    for lane in range(1, WIDTH):
        if chosen[lane] != chosen[lane - 1]:
            state = states[chosen[lane]]
            alike = chosen == chosen[lane]
            for k in range(scratch.size):
                scratch[k] = where(alike, state[k], scratch[k])
    return scratch


@kernel
def _start_from_rows(problems: Problems, core: Batch, tile: Tile, moments: Moments) -> None:
    accumulate(problems, core, BlockRange(0, 0, core.blocks), tile, moments, False)
    for j in range(1, moments.origin.size):
        moments.origin[j] = where(moments.tallies[COUNT] > 0.0, moments.origin[j], 0.0)
    fill(moments.varies, 1.0)  # so that Cholesky leaves a constant column to QR


@kernel
def _start_from_summary(problems: Problems, wanted: Mask, core: Summary, moments: Moments) -> None:
    """Uses up the core. One that needs scaling gives NaN, which leaves every window to QR."""
    extreme = needs_scaling(core)
    for j in range(1, core.origin.size):
        if not problems.intercept:
            move_origin(core, j, 0.0)
        moments.origin[j] = where(wanted, core.origin[j], moments.origin[j])
    for k in range(_TALLIES):
        moments.tallies[k] = where(wanted, core.whole[k], moments.tallies[k])
    for j in range(core.lower.size):
        for k in range(j + 1):
            product = where(extreme, NAN, dot(core.lower[j], core.lower[k], k + 1))
            moments.products[j, k] = where(wanted, product, moments.products[j, k])


@inlined
def _extend(
    problems: Problems, tile: Tile, i: int, before: Vector, after: Vector, slider: Slider
) -> None:
    """The state `after` is that `before`, with row i of a weighed block."""
    row = slider.row
    weight = tile.values[0, i]
    present = weight != 0.0
    root = sqrt(weight) if problems.weighted else weight
    log_weight = where(present, log(weight), 0.0) if problems.weighted else splat(0.0)
    after[COUNT] = before[COUNT] + where(present, 1.0, 0.0)
    after[SUM_OF_LOGS] = before[SUM_OF_LOGS] + log_weight
    cell = _TALLIES
    for j in range(row.size):
        value = root
        if j:
            value = where(present, shifted(tile, j, i, slider.moments.origin[j]) * root, 0.0)
        row[j] = value
        for k in range(j + 1):
            after[cell + k] = fma(value, row[k], before[cell + k])
        cell += j + 1


@inlined
def pack_between(
    problems: Problems, batch: Batch, start: Integers, stop: Integers, tile: Tile
) -> tuple[Batch, int]:
    """A head or a tail. Returns the batch as it now stands, and the rows of the longest lane."""
    batch = select_rows(problems, batch, start, stop, tile)
    return batch, pack_weighed(problems, batch, 0, tile).width


@kernel
def sum_ends(
    problems: Problems, batch: Batch, run: Run, long_cores: Summary, tile: Tile, slider: Slider
) -> Batch:
    """Fill `heads` and `tails`. Uses up the long cores, and returns the batch as it now stands."""
    heads = slider.heads
    tails = slider.tails
    batch = select_rows(problems, batch, run.core, choose(run.long, run.core, run.tail), tile)
    _start_from_rows(problems, batch, tile, slider.moments)
    if any_lane(run.long):
        _start_from_summary(problems, run.long, long_cores, slider.moments)

    batch, rows = pack_between(problems, batch, run.head, run.core, tile)
    copy(slider.state, heads[rows])
    for i in range(rows - 1, -1, -1):
        _extend(problems, tile, i, heads[i + 1], heads[i], slider)

    batch, rows = pack_between(problems, batch, run.tail, run.end, tile)
    fill(tails[0], 0.0)
    for i in range(rows):
        _extend(problems, tile, i, tails[i], tails[i + 1], slider)
    return batch


@inlined
def solve_window(
    problems: Problems,
    start: Integers,
    stop: Integers,
    slider: Slider,
    tile: Tile,
    solution: Solution,
) -> Integers:
    """It starts so far into the head, and stops so far into the tail.

    Returns the flags, which are DOUBTFUL for a window that is left to QR.
    """
    state = slider.state
    head = pick(slider.heads, start, slider.other)
    tail = pick(slider.tails, stop, state)
    for k in range(state.size):
        state[k] = head[k] + tail[k]
    flags = solve_unrolled(problems, slider.moments, slider.cholesky, solution, tile.ahead)
    empty = state[COUNT] == 0.0
    if any_lane(empty):
        blank(solution, empty)
    return choose(empty, TOO_FEW_ROWS, flags)
