"""The scores of predictions p of responses y, over rows of weight w that each count f times.

rmse       √(Σ fw·(y − p)² / Σ fw)
mae        Σ fw·|y − p| / Σ fw
r2         1 − Σ fw·(y − p)² / Σ fw·(y − ȳ)²
deviance   Σ fw·d / Σ fw, for each row's own deviance d
coverage   Σ f·(y is inside its interval) / Σ f, over the rows that have an interval
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import Integers, Lanes, fma, is_nan, is_number, splat, sqrt, where
from ..._jit.memory import store_cells
from ..._jit.views import ARENA_TOO_SMALL, Arena, Floats, Ints, Table, new_ints, overdrawn
from ..batch.pack import new_tile, pack_block
from ..batch.problems import Problems, Work, batch_size, lane_total, locate
from ..math.elementary import INF, NAN
from ..math.sorting import number_rows, sort_plainly

# The columns of a table of scores. SCORED is NaN for invalid data; GRADED is 0 for a binary y.
SCORED, RMSE, MAE, R2, MEAN_DEVIANCE, COVERAGE, GRADED, SCORE_COLUMNS = range(8)
_WEIGHT, _PREDICTED, _OBSERVED, _DEVIANCE, _COVERED, _COPIES = range(6)  # of a tile


class Tally(NamedTuple):
    """Sums over the rows so far."""

    count: Lanes
    weight: Lanes
    anchor: Lanes  # the first y, from which the next two are measured
    total: Lanes
    squares: Lanes
    squared_errors: Lanes
    absolute_errors: Lanes
    deviance: Lanes
    bounded: Lanes  # the rows that have an interval
    covered: Lanes
    graded: Lanes  # Σ w·|y·(1 − y)|


@inlined
def empty_tally() -> Tally:
    zero = splat(0.0)
    return Tally(zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero)


@inlined
def with_row(
    tally: Tally,
    copies: Lanes,
    weight: Lanes,
    y: Lanes,
    error: Lanes,
    deviance: Lanes,
    covered: Lanes,
) -> Tally:
    """A lane that skips the row has zeros. `covered` is 1, 0, or NaN if there is no interval."""
    anchor = where(tally.count == 0.0, y, tally.anchor)
    from_anchor = y - anchor
    has_interval = is_number(covered)
    return Tally(
        tally.count + copies,
        tally.weight + weight,
        anchor,
        fma(weight, from_anchor, tally.total),
        fma(weight * from_anchor, from_anchor, tally.squares),
        fma(weight * error, error, tally.squared_errors),
        fma(weight, abs(error), tally.absolute_errors),
        fma(weight, deviance, tally.deviance),
        tally.bounded + where(has_interval, copies, 0.0),
        tally.covered + where(has_interval, copies * covered, 0.0),
        fma(weight, abs(fma(-y, y, y)), tally.graded),
    )


@inlined
def _squares_about_mean(tally: Tally, spread: bool, weight: Lanes) -> Lanes:
    """Those within each lane and, if the rows are spread, those between the lanes' means."""
    has_rows = tally.weight > 0.0
    shift = where(has_rows, tally.total / tally.weight, 0.0)
    within = fma(-shift, tally.total, tally.squares)
    if not spread:
        return within
    mean = tally.anchor + shift
    apart = mean - lane_total(True, tally.weight * mean) / weight
    return lane_total(True, fma(tally.weight * apart, apart, within))


@inlined
def store_scores(tally: Tally, spread: bool, fits: Integers, table: Table) -> None:
    weight = lane_total(spread, tally.weight)
    squared_errors = lane_total(spread, tally.squared_errors)
    deviance = lane_total(spread, tally.deviance)
    squares = _squares_about_mean(tally, spread, weight)
    is_valid = (squared_errors < INF) & (weight < INF) & is_number(deviance)
    store_cells(table, fits, SCORED, where(is_valid, lane_total(spread, tally.count), NAN))
    store_cells(table, fits, RMSE, sqrt(squared_errors / weight))
    store_cells(table, fits, MAE, lane_total(spread, tally.absolute_errors) / weight)
    store_cells(table, fits, R2, where(squares > 0.0, 1.0 - squared_errors / squares, NAN))
    store_cells(table, fits, MEAN_DEVIANCE, deviance / weight)
    covered = lane_total(spread, tally.covered)
    store_cells(table, fits, COVERAGE, covered / lane_total(spread, tally.bounded))
    store_cells(table, fits, GRADED, lane_total(spread, tally.graded) / weight)


@entry
def score_rows(arena: Arena, problems: Problems, work: Work, table: Table) -> int:
    """The one regressor is the prediction. A row without one, or with a gap, is not scored."""
    tile = new_tile(arena, problems)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(work.first, work.stop, batch_size(work)):
        batch = locate(problems, work, position, tile.places)
        tally = empty_tally()
        for block in range(batch.blocks):
            values = pack_block(problems, batch, block, tile)
            for i in range(values.width):
                copies = values[_COPIES, i]
                weight = values[_WEIGHT, i] * copies
                y = values[_OBSERVED, i]
                predicted = values[_PREDICTED, i]
                skipped = is_nan(weight) | (weight == 0.0) | is_nan(y) | is_nan(predicted)
                tally = with_row(
                    tally,
                    where(skipped, 0.0, copies),
                    where(skipped, 0.0, where(weight < 0.0, INF, weight)),
                    where(skipped, 0.0, y),
                    where(skipped, 0.0, y - predicted),
                    where(skipped, 0.0, values[_DEVIANCE, i]),
                    values[_COVERED, i],
                )
        store_scores(tally, batch.spread, batch.fits, table)
    return 0


@entry
def areas_under_curves(
    arena: Arena,
    predicted: Floats,
    successes: Floats,
    failures: Floats,
    starts: Ints,
    stops: Ints,
    areas: Floats,
) -> int:
    """For each range of rows, the chance that a success has a greater prediction than a failure.

    A tie counts half, which makes it the area under the ROC curve (Hanley and McNeil 1982).
    """
    longest = 0
    for k in range(starts.size):
        longest = max(longest, stops[k] - starts[k])
    order = new_ints(arena, longest)
    scratch = new_ints(arena, longest)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for k in range(starts.size):
        count = stops[k] - starts[k]
        number_rows(order, count)
        for i in range(count):
            order[i] += starts[k]
        sort_plainly(predicted, order, scratch, 0, count)
        pairs = 0.0
        all_successes = 0.0
        failures_below = 0.0
        i = 0
        while i < count:
            value = predicted[order[i]]
            tied_successes = 0.0
            tied_failures = 0.0
            while i < count and predicted[order[i]] == value:
                tied_successes += successes[order[i]]
                tied_failures += failures[order[i]]
                i += 1
            pairs += tied_successes * (failures_below + 0.5 * tied_failures)
            all_successes += tied_successes
            failures_below += tied_failures
        both = all_successes * failures_below
        areas[k] = pairs / both if both > 0.0 else NAN
    return 0
