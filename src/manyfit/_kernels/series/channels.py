"""Eight problems' series in cache, each held once however many of its lags a model takes.

A *channel* is one series: the constant, the trend, a column of the caller's, or one that a kernel
derives, such as a difference or a residual. A gap is NaN until the channels are standardised.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, is_number, maximum, splat, sqrt, where
from ..._jit.views import Arena, Matrix, Vector, copy, fill, new_matrix, new_vector, part
from ..batch.pack import Tile, pack_block
from ..batch.problems import BLOCK, Batch, Problems
from ..math.elementary import EPSILON, NAN

# X's columns follow the first two, then the response, and then any named columns.
ONES_CHANNEL = 0
TREND_CHANNEL = 1
FIRST_DATA_CHANNEL = 2


class Channels(NamedTuple):
    cells: Matrix  # (channel, reach + row), so that a lag may reach before the first row
    reach: int  # the longest lag
    roots: Vector  # of the rows' weights; empty if there are none
    precision: Vector  # the rounding in a cell is this share of the channel's largest value,
    floor: Vector  # plus this much, which a derived channel has from its source


@inlined
def new_channels(arena: Arena, count: int, reach: int, capacity: int, weighted: bool) -> Channels:
    """`capacity` exceeds the rows of any series."""
    cells = new_matrix(arena, count, reach + capacity)
    roots = new_vector(arena, capacity * weighted)
    return Channels(cells, reach, roots, new_vector(arena, count), new_vector(arena, count))


@inlined
def lagged(channels: Channels, channel: int, lag: int, rows: int) -> Vector:
    """A view whose row t is the channel's row t − lag."""
    start = channels.reach - lag
    return part(channels.cells[channel], start, start + rows)


@inlined
def response_channel(problems: Problems) -> int:
    return FIRST_DATA_CHANNEL + problems.regressors


@inlined
def data_channels(problems: Problems) -> int:
    """The number that `load_channels` and `count_periods` fill. Derived ones come after."""
    return FIRST_DATA_CHANNEL + problems.columns - 1


@kernel
def load_channels(problems: Problems, batch: Batch, tile: Tile, channels: Channels) -> None:
    """The caller's columns, over `batch.longest` rows. A shorter series ends in gaps."""
    for block in range(batch.blocks):
        values = pack_block(problems, batch, block, tile)
        first = block * BLOCK
        for j in range(1, values.size):
            own = lagged(channels, FIRST_DATA_CHANNEL + j - 1, -first, values.width)
            if problems.starts.size:
                for i in range(values.width):
                    own[i] = where(batch.length > first + i, values[j, i], NAN)
            else:
                copy(values[j], own)
        for i in range(values.width * problems.weighted):
            weight = values[0, i]
            present = is_number(weight) & (batch.length > first + i)
            channels.roots[first + i] = where(present, sqrt(weight), 0.0)
    fill(channels.precision, EPSILON)
    fill(channels.floor, 0.0)
    for j in range(1, problems.columns):
        channels.precision[FIRST_DATA_CHANNEL + j - 1] = max(problems.precision[j], EPSILON)
        channels.floor[FIRST_DATA_CHANNEL + j - 1] = problems.floor[j]


@kernel
def count_periods(channels: Channels, channel: int, rows: int) -> None:
    """The trend is 1 at this channel's first value, and has its gaps."""
    values = lagged(channels, channel, 0, rows)
    trend = lagged(channels, TREND_CHANNEL, 0, rows)
    period = splat(0.0)
    for t in range(rows):
        present = is_number(values[t])
        period += where(present | (period > 0.0), 1.0, 0.0)
        trend[t] = where(present, period, NAN)


@inlined
def rounding_in(channels: Channels, channel: int, largest: Lanes) -> Lanes:
    return channels.precision[channel] * largest + channels.floor[channel]


@kernel
def take_differences(channels: Channels, source: int, target: int, rows: int) -> None:
    """The target's row t is the source's less the one before, and has the source's rounding."""
    values = lagged(channels, source, 0, rows)
    differences = lagged(channels, target, 0, rows)
    largest = splat(0.0)
    before = splat(NAN)
    for t in range(rows):
        largest = maximum(largest, abs(values[t]))
        differences[t] = values[t] - before
        before = values[t]
    channels.precision[target] = EPSILON
    channels.floor[target] = rounding_in(channels, source, largest)
