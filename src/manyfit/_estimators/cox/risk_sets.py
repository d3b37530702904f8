"""Sums over risk sets. This is the only arithmetic that knows of strata, ties and late entry.

The rows are in order of their stratum, and then from the latest time to the earliest, with events
after the rows that are censored with them. So a sum over those at risk is a running sum, less the
rows that have yet to enter. By Efron's (1977) rule, the k-th of d tied events, counted from 0,
finds each of those d at risk with the share 1 − k/d. With aₖᵢ for row i's share in event k's set,

    `over_risk_sets` gives Σᵢ aₖᵢvᵢ for each event,    `while_at_risk` gives Σₖ aₖᵢhₖ for each row.
"""

import math
from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, Mask, any_lane, fma, lane_numbers, no_lanes, splat, where
from ..._jit.views import (
    Arena,
    IntegerVector,
    Ints,
    Matrix,
    Vector,
    as_floats,
    copy,
    fill,
    lanes_as_ints,
    new_integers,
    new_ints,
    part,
)
from ..._kernels.batch.problems import lane_total
from ..._kernels.math.elementary import NAN, reciprocal_scale
from .ordering import (
    NO_CELL,
    Keys,
    Sorter,
    all_positions,
    cell_at,
    find_order,
    fits_in_tile,
    gather,
)

# Rows of `RiskSets.given`. An absent row has a weight of 0. Any further columns follow these.
WEIGHT, TIME, EVENT, STRATUM, ENTRY, OFFSET, FURTHER = range(7)
# Rows of `RiskSets.data`. The first two are 1 if the row has the stratum of the one before it, and
# if both are events at one time. Then come k/d; the mean weight of the tied events, and the row's
# own, or 0 if it is no event; and what `shift_risks` leaves.
SAME_STRATUM, TIED, LEFT_SHARE, TIE_WEIGHT, EVENT_WEIGHT, SHIFT, DECAY = range(7)
_FIRST, _SECOND, _PART, _REST, _PRODUCTS, SETS_END = range(7, 13)  # scratch
_MOST_PARTS = 50  # enough to span a float's range
_LOWEST = -1e300  # the shift before a stratum's first row


class Entries(NamedTuple):
    """Cells, or NO_CELL. All are empty without late entry."""

    order: IntegerVector  # each stratum's rows, from the latest entry to the earliest
    last_waiting: IntegerVector  # in that order, the last that has not entered by this row's time
    first_missed: IntegerVector  # the first row whose time is not after this row's entry


class RiskSets(NamedTuple):
    given: Matrix
    data: Matrix
    entries: Entries
    shifted: Ints  # one number: whether SHIFT and DECAY are other than 0 and SAME_STRATUM
    has_ties: bool
    spread: bool


@inlined
def new_entries(arena: Arena, capacity: int) -> Entries:
    return Entries(
        new_integers(arena, capacity), new_integers(arena, capacity), new_integers(arena, capacity)
    )


@inlined
def new_shifted(arena: Arena) -> Ints:
    return new_ints(arena, 1)


@inlined
def has_late_entry(sets: RiskSets) -> bool:
    return sets.entries.order.size > 0


@inlined
def _carried(totals: Lanes, kept: Lanes, first: int, step: int) -> Lanes:
    """What each lane of a spread fit gets from those that a running sum passes first."""
    carried = splat(0.0)
    total = 0.0
    for k in range(WIDTH):
        lane = first + k * step
        carried = where(lane_numbers() == lane, total, carried)
        total = total * kept[lane] + totals[lane]
    return carried


@kernel
def run_down(spread: bool, keep: Vector, values: Vector, sums: Vector) -> None:
    """sums[i] = values[i] + keep[i]·sums[i − 1]. It may be in place."""
    total = splat(0.0)
    if spread:
        kept = splat(1.0)
        for i in range(values.size):
            total = fma(keep[i], total, values[i])
            kept *= keep[i]
        total = _carried(total, kept, 0, 1)
    for i in range(values.size):
        total = sums[i] = fma(keep[i], total, values[i])


@kernel
def _from_later_lanes(spread: bool, keep: Vector, values: Vector) -> Lanes:
    """What a sum that runs upwards brings to each lane's last row."""
    total = splat(0.0)
    if not spread:
        return total
    kept = splat(1.0)
    for i in range(values.size - 1, -1, -1):
        total = keep[i] * (total + values[i])
        kept *= keep[i]
    return _carried(total, kept, WIDTH - 1, -1)


@kernel
def run_up(spread: bool, keep: Vector, values: Vector, sums: Vector) -> None:
    """sums[i] = values[i] + keep[i + 1]·sums[i + 1]. It may be in place."""
    total = _from_later_lanes(spread, keep, values)
    factor = splat(1.0)
    for i in range(values.size - 1, -1, -1):
        total = sums[i] = fma(factor, total, values[i])
        factor = keep[i]


@kernel
def sum_ties(sets: RiskSets, values: Vector, sums: Vector) -> None:
    """For each event, the sum over those at its time. It may be in place."""
    data = sets.data
    run_down(sets.spread, data[TIED], values, data[_FIRST])
    run_up(sets.spread, data[TIED], values, data[_SECOND])
    for i in range(values.size):
        sums[i] = data[_FIRST, i] + (data[_SECOND, i] - values[i])


@kernel
def average_ties(sets: RiskSets, values: Vector) -> None:
    """In place, so that no event depends on its place among them. Other rows must hold 0."""
    if not sets.has_ties:
        return
    counts = sets.data[_PART]
    for i in range(values.size):
        counts[i] = where(sets.data[TIE_WEIGHT, i] != 0.0, 1.0, 0.0)
    sum_ties(sets, counts, counts)
    sum_ties(sets, values, values)
    for i in range(values.size):
        values[i] = where(sets.data[TIE_WEIGHT, i] != 0.0, values[i] / counts[i], 0.0)


@kernel
def _run_with_entries(sets: RiskSets, down: bool, values: Vector, sums: Vector) -> None:
    """A difference of two running sums, which may cancel. So the values are cut into parts, each on
    a grid so coarse that its sums are exact (Rump, Ogita and Oishi 2008). Two usually hold them.
    """
    data = sets.data
    entries = sets.entries
    keep = data[SAME_STRATUM]
    parts = data[_PART]
    rest = data[_REST]
    copy(values, rest)
    fill(sums, 0.0)
    for _ in range(_MOST_PARTS):
        size = splat(0.0)
        for i in range(values.size):
            size += abs(rest[i])
        if not any_lane(size > 0.0):
            break
        rounder = 4.0 / reciprocal_scale(lane_total(sets.spread, size))
        for i in range(values.size):
            parts[i] = (rest[i] + rounder) - rounder
            rest[i] -= parts[i]
        if down:
            gather(entries.order, parts, 0.0, data[_FIRST])
            run_down(sets.spread, keep, data[_FIRST], data[_FIRST])
            gather(entries.last_waiting, data[_FIRST], 0.0, data[_SECOND])
            run_down(sets.spread, keep, parts, parts)
        else:
            run_up(sets.spread, keep, parts, parts)
            gather(entries.first_missed, parts, 0.0, data[_SECOND])
        for i in range(values.size):
            sums[i] += parts[i] - data[_SECOND, i]


@kernel
def _sum_risk_sets(sets: RiskSets, values: Vector, sums: Vector) -> None:
    data = sets.data
    if has_late_entry(sets):
        _run_with_entries(sets, True, values, sums)
    else:
        run_down(sets.spread, data[DECAY], values, sums)
    if not sets.has_ties:
        return
    run_down(sets.spread, data[TIED], values, data[_FIRST])
    later = _from_later_lanes(sets.spread, data[TIED], values)
    for i in range(values.size - 1, -1, -1):
        sums[i] += fma(-data[LEFT_SHARE, i], data[_FIRST, i] + later, later)
        later = data[TIED, i] * (later + values[i])


@kernel
def _sum_times_at_risk(sets: RiskSets, values: Vector, sums: Vector) -> None:
    data = sets.data
    if has_late_entry(sets):
        _run_with_entries(sets, False, values, sums)
    else:
        run_up(sets.spread, data[DECAY], values, sums)
    if not sets.has_ties:
        return
    for i in range(values.size):
        data[_SECOND, i] = data[LEFT_SHARE, i] * values[i]
        data[_PART, i] = values[i] - data[_SECOND, i]
    run_down(sets.spread, data[TIED], data[_PART], data[_FIRST])
    run_up(sets.spread, data[TIED], data[_SECOND], data[_SECOND])
    for i in range(values.size):
        sums[i] += (data[_FIRST, i] - data[_PART, i]) - data[_SECOND, i]


@inlined
def _is_plain(sets: RiskSets) -> bool:
    """Whether one pass will do, which gives the same bits as several."""
    return not (sets.spread or sets.has_ties or has_late_entry(sets))


@kernel
def over_risk_sets(
    sets: RiskSets, risks: Vector, values: Vector, scales: Vector, sums: Vector
) -> None:
    """Of risk·value, and then times each event's scale. It may be in place.

    Without `values`, it is of the risks alone, has no scale, and may not be in place.
    """
    products = sets.data[_PRODUCTS]
    if not values.size:
        _sum_risk_sets(sets, risks, sums)
    elif _is_plain(sets):
        total = splat(0.0)
        for i in range(sums.size):
            total = fma(sets.data[DECAY, i], total, risks[i] * values[i])
            sums[i] = total * scales[i]
    else:
        for i in range(sums.size):
            products[i] = risks[i] * values[i]
        _sum_risk_sets(sets, products, sums)
        for i in range(sums.size):
            sums[i] *= scales[i]


@kernel
def while_at_risk(
    sets: RiskSets, hazards: Vector, values: Vector, risks: Vector, sums: Vector
) -> None:
    """Of hazard·value, and then times each row's risk. Only events may have a hazard.

    Empty `values` are all 1. It may be in place.
    """
    products = sets.data[_PRODUCTS]
    if _is_plain(sets):
        total = splat(0.0)
        factor = splat(1.0)
        for i in range(sums.size - 1, -1, -1):
            total = fma(factor, total, hazards[i] * values[i] if values.size else hazards[i])
            factor = sets.data[DECAY, i]
            sums[i] = total * risks[i]
        return
    for i in range(values.size):
        products[i] = hazards[i] * values[i]
    _sum_times_at_risk(sets, products if values.size else hazards, sums)
    for i in range(sums.size):
        sums[i] *= risks[i]


@inlined
def _shift_fit(sets: RiskSets, lane: int, etas: Vector) -> None:
    data = sets.data
    positions = all_positions(data.width, sets.spread)
    same_stratum = as_floats(data[SAME_STRATUM])
    shifts = as_floats(data[SHIFT])
    greatest = _LOWEST
    for k in range(positions.count):
        cell = cell_at(positions, lane, k)
        greatest = greatest if same_stratum[cell] else _LOWEST
        if as_floats(sets.given[WEIGHT])[cell] > 0.0:
            greatest = max(greatest, as_floats(etas)[cell])
        shifts[cell] = greatest
    shares_shift = same_stratum if has_late_entry(sets) else as_floats(data[TIED])
    for k in range(positions.count - 1, 0, -1):
        cell = cell_at(positions, lane, k)
        before = cell_at(positions, lane, k - 1)
        if shares_shift[cell]:
            shifts[before] = shifts[cell]
        if same_stratum[cell]:
            as_floats(data[DECAY])[cell] = math.exp(shifts[before] - shifts[cell])


@kernel
def shift_risks(sets: RiskSets, chosen: Mask, etas: Vector) -> None:
    """In the chosen lanes, let each row's risk be measured as exp(η − SHIFT), which cannot
    overflow: SHIFT is the greatest η so far, and the sums DECAY as it rises.

    With late entry it is the greatest in the stratum.
    """
    if sets.shifted[0]:
        fill(sets.data[SHIFT], 0.0)
        copy(sets.data[SAME_STRATUM], sets.data[DECAY])
    sets.shifted[0] = any_lane(chosen)
    for lane in range(1 if sets.spread else WIDTH):
        if chosen[lane]:
            _shift_fit(sets, lane, etas)


@inlined
def _before_first(spread: bool, values: Vector) -> Lanes:
    """What precedes each lane's first row, or NaN."""
    before = splat(NAN)
    for lane in range(1, WIDTH if spread else 0):
        before = where(lane_numbers() == lane, values[values.size - 1][lane - 1], before)
    return before


@inlined
def _link_rows(given: Matrix, spread: bool, data: Matrix) -> bool:
    """Returns whether any events are tied."""
    stratum = _before_first(spread, given[STRATUM])
    time = _before_first(spread, given[TIME])
    event = _before_first(spread, given[EVENT])
    any_tied = no_lanes()
    for i in range(data.width):
        same_stratum = given[STRATUM, i] == stratum
        tied = same_stratum & (given[TIME, i] == time) & (given[EVENT, i] * event == 1.0)
        any_tied |= tied
        data[SAME_STRATUM, i] = where(same_stratum, 1.0, 0.0)
        data[TIED, i] = where(tied, 1.0, 0.0)
        data[EVENT_WEIGHT, i] = data[TIE_WEIGHT, i] = given[EVENT, i] * given[WEIGHT, i]
        stratum = given[STRATUM, i]
        time = given[TIME, i]
        event = given[EVENT, i]
    return any_lane(any_tied)


@inlined
def _share_ties(sets: RiskSets) -> None:
    """A row that is absent may lie among the tied events, and does not count."""
    data = sets.data
    counts = data[_PART]
    for i in range(data.width):
        counts[i] = where(data[EVENT_WEIGHT, i] != 0.0, 1.0, 0.0)
    run_down(sets.spread, data[TIED], counts, data[LEFT_SHARE])
    sum_ties(sets, counts, counts)
    sum_ties(sets, data[TIE_WEIGHT], data[TIE_WEIGHT])
    for i in range(data.width):
        is_event = data[EVENT_WEIGHT, i] != 0.0
        data[LEFT_SHARE, i] = where(is_event, (data[LEFT_SHARE, i] - 1.0) / counts[i], 0.0)
        data[TIE_WEIGHT, i] = where(is_event, data[TIE_WEIGHT, i] / counts[i], 0.0)


@inlined
def _match_entries(sets: RiskSets, lane: int) -> None:
    """Walk down the times and the entries together. A stratum has the same positions in both."""
    positions = all_positions(sets.data.width, sets.spread)
    order = lanes_as_ints(sets.entries.order)
    last_waiting = lanes_as_ints(sets.entries.last_waiting)
    first_missed = lanes_as_ints(sets.entries.first_missed)
    for k in range(positions.count):
        first_missed[cell_at(positions, lane, k)] = NO_CELL
    strata = as_floats(sets.given[STRATUM])
    entries = as_floats(sets.given[ENTRY])
    times = as_floats(sets.given[TIME])
    waiting = 0
    last = NO_CELL
    for k in range(positions.count):
        cell = cell_at(positions, lane, k)
        if not as_floats(sets.data[SAME_STRATUM])[cell]:
            waiting = k
            last = NO_CELL
        while waiting < positions.count:
            place = cell_at(positions, lane, waiting)
            if strata[place] != strata[cell] or entries[order[place]] < times[cell]:
                break
            first_missed[order[place]] = cell
            last = place
            waiting += 1
        last_waiting[cell] = last


@inlined
def _place_entries(sets: RiskSets, sorter: Sorter) -> None:
    positions = all_positions(sets.data.width, sets.spread)
    minus_entry = sets.data[_FIRST]
    for i in range(minus_entry.size):
        minus_entry[i] = -sets.given[ENTRY, i]
    keys = Keys(sets.given[STRATUM], minus_entry, part(minus_entry, 0, 0))
    find_order(keys, positions, sorter, sets.entries.order)
    for lane in range(fits_in_tile(positions)):
        _match_entries(sets, lane)


@kernel
def lay_out(room: RiskSets, sorter: Sorter) -> RiskSets:
    """From given rows that are in order."""
    has_ties = _link_rows(room.given, room.spread, room.data)
    sets = RiskSets(room.given, room.data, room.entries, room.shifted, has_ties, room.spread)
    if has_ties:
        _share_ties(sets)
    if has_late_entry(sets):
        _place_entries(sets, sorter)
    sets.shifted[0] = 1
    shift_risks(sets, no_lanes(), sets.data[SHIFT])
    return sets
