"""Each lane's usable rows side by side, for algorithms that take one problem at a time."""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Mask
from ..._jit.views import Arena, Floats, Ints, Table, as_floats, new_ints, new_table
from ..math.elementary import INF
from .moments import pack_weighed
from .pack import Tile, new_tile
from .problems import Batch, Problems


class Lines(NamedTuple):
    tile: Tile
    cells: Table  # a row for each lane and column, in a tile's order
    counts: Ints


@inlined
def new_lines(arena: Arena, problems: Problems, capacity: int) -> Lines:
    cells = new_table(arena, WIDTH * problems.columns, capacity)
    return Lines(new_tile(arena, problems), cells, new_ints(arena, WIDTH))


@inlined
def line(lines: Lines, lane: int, column: int) -> Floats:
    return lines.cells[column * WIDTH + lane]


@kernel
def load_lines(problems: Problems, batch: Batch, lines: Lines) -> Mask:
    """The work must not be spread. Returns where a value is infinite or a weight negative."""
    invalid, tile = batch.fits < 0, lines.tile
    for lane in range(WIDTH):
        lines.counts[lane] = 0
    for block in range(batch.blocks):
        values = pack_weighed(problems, batch, block, tile)
        weights, whole = as_floats(values[0]), batch.fits >= 0
        for i in range(values.width):
            invalid, whole = invalid | (values[0, i] < 0.0), whole & (values[0, i] != 0.0)
            for j in range(values.size):
                invalid |= (values[0, i] != 0.0) & (abs(values[j, i]) == INF)
        for lane in range(WIDTH):
            count = lines.counts[lane]
            for j in range(problems.columns):
                source, target, count = (
                    as_floats(tile.values[j]),
                    line(lines, lane, j),
                    lines.counts[lane],
                )
                for i in range(lane, values.width * WIDTH, WIDTH):
                    target[count] = source[i]
                    count += whole[lane] or weights[i] != 0.0
            lines.counts[lane] = count
    return invalid
