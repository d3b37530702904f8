"""Where the rows of each problem lie, and which of them each lane holds."""

from typing import NamedTuple

from .jit import inlined
from .lanes import WIDTH, Integers, Lanes, Mask, any_lane, greatest, lane_numbers, lane_sum, maximum
from .lanes import minimum
from .memory import next_eight, take_ints
from .views import Floats, IntegerVector, Ints, IntTable

# A field is one of the caller's arrays. Its row of `Problems.fields` holds these numbers, then
# its stride along each batch axis. Strides are in bytes.
ADDRESS, KIND, SIZE, SWAPPED, COLUMN, COLUMNS, ROW_STRIDE, COLUMN_STRIDE = range(8)
MULTIPLIER, DIVISOR, FIRST_BYTE, END_BYTE, BATCH_STRIDES = range(8, 13)
FLOAT, SIGNED, UNSIGNED, TIME, MASK = range(5)

BLOCK = 64  # rows packed at a time: enough to amortise loops, few enough to stay in cache
# A problem with more rows, or a wide one with more work, has its rows spread over the lanes.
# The choice depends on the problem alone, so neighbours never change the order of its sums.
_TALL_ROWS, _TALL_WORK = 4096, 1 << 22


class Problems(NamedTuple):
    """Columns are numbered as in a tile: weight, regressors, response, then any extras."""

    fields: IntTable
    axes: Ints  # the batch shape; a fit's number is its flat index in it
    starts: Ints  # fit i owns rows starts[k] to stops[k], k = i // repeats % starts.size
    stops: Ints
    repeats: int
    rows: int  # rows in the fields; with no `starts`, every fit owns them all
    regressors: int
    columns: int
    intercept: bool
    weighted: bool
    long_integers: bool  # some values need more than float64's digits
    powers: bool  # regressors are powers of (first regressor − first extra) × second extra
    min_obs: int  # -1 for the number of terms that are not all zero
    precision: Floats  # relative storage precision of each column
    stop: Ints  # set by another thread to abandon the work


class Work(NamedTuple):
    """Fits first to stop, or with a list of `fits`, those at these positions in it."""

    fits: Ints
    first: int
    stop: int
    spread: bool  # one fit at a time, with its rows spread over the lanes


class Batch(NamedTuple):
    """The fits that share a tile."""

    fits: Integers
    start: Integers
    length: Integers
    blocks: int
    height: int  # rows of a block in each lane
    spread: bool


def tall_rows(regressors: int) -> int:
    """The most rows that a problem may have and still keep to one lane."""
    return max(min(_TALL_ROWS, _TALL_WORK // (regressors + 1) ** 2), BLOCK)


@inlined
def batch_size(work: Work) -> int:
    return 1 if work.spread else WIDTH


@inlined
def locate(problems: Problems, work: Work, position: int, bases: IntegerVector) -> Batch:
    """The batch at this position of the work. `bases` gets each field's address in each lane."""
    fits = next_eight(position, position + 1 if work.spread else work.stop)
    if work.fits.size:
        fits = take_ints(work.fits, fits)
    fields = problems.fields
    for f in range(fields.size):
        bases[f] = fields[f, ADDRESS]
    rest = fits
    for axis in range(problems.axes.size - 1, -1, -1):
        index = rest
        if axis:
            rest = rest // problems.axes[axis]
            index -= rest * problems.axes[axis]
        for f in range(fields.size):
            bases[f] += index * fields[f, BATCH_STRIDES + axis]
    start = fits & 0
    length, longest = start + problems.rows, problems.rows
    if problems.starts.size:
        index = fits if problems.repeats == 1 else fits // problems.repeats
        if any_lane(index >= problems.starts.size):
            index -= index // problems.starts.size * problems.starts.size
        start = take_ints(problems.starts, index)
        length = take_ints(problems.stops, index) - start
        longest = greatest(length)
    if work.spread:
        blocks = max((longest + WIDTH * BLOCK - 1) // (WIDTH * BLOCK), 1)
        return Batch(fits, start, length, blocks, -(-longest // (WIDTH * blocks)), True)
    return Batch(fits, start, length, (longest + BLOCK - 1) // BLOCK, BLOCK, False)


@inlined
def block_rows(batch: Batch, block: int) -> tuple[Integers, Integers]:
    """Each lane's first row in this block, counted from its fit's first, and how many it has."""
    number = lane_numbers() + block * WIDTH if batch.spread else (batch.fits & 0) + block
    first = number * batch.height
    return first, minimum(maximum(batch.length - first, 0), batch.height)


@inlined
def total(batch: Batch, value: Lanes) -> Lanes:
    """Completes a sum over rows. This is all that a spread batch changes in any algorithm."""
    return lane_sum(value) if batch.spread else value


@inlined
def anywhere(batch: Batch, condition: Mask) -> Mask:
    """Completes a search over rows."""
    return condition | (batch.spread and any_lane(condition))
