"""Copies each fit's rows into records, sorted by the factor that has the most levels.

That factor is the primary. The other factors' levels, and then the slopes, are the fit's nodes.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, any_lane, lane_max, maximum, where
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Int32s,
    Ints,
    IntTable,
    Matrix,
    Table,
    Vector,
    as_floats,
    fill,
    new_int32s,
    new_ints,
    new_vector,
    overdrawn,
    submatrix,
)
from ..batch.moments import pack_weighed
from ..batch.pack import Tile, new_tile, pack_block
from ..batch.problems import Batch, Problems, Work, block_rows, locate
from ..math.elementary import INF
from ..ols.scaled import scale_for

# What a row is. A level all of whose rows lie on one bound of the response fits them perfectly.
_ABOVE, _BELOW, _SINGLE, _ABSENT = 1, 2, 4, 8
# What is kept of each level. With one row left, the XOR of its rows' numbers is that row's.
_ROWS, _XOR, _ROWS_ABOVE, _ROWS_BELOW, _TALLIES = range(5)
KEPT, DROPPED, INVALID, PRIMARY, SIZES = range(5)  # a fit's counts, then each effect's levels


class Absorbing(NamedTuple):
    """A tile's last columns are each factor's ids, each slope's values, and any frequencies."""

    numbers: Ints  # the first of each effect's, factors first, and then the end of them all
    owners: Ints  # each slope's factor
    columns: int  # those that are partialled out: the regressors and the response
    lowest: float  # the response's bounds
    highest: float


class Panels(NamedTuple):
    """A record holds those columns, the carried ones, any weight, its nodes and its slopes."""

    records: Table
    weight: int  # its place in a record, or -1
    nodes: int  # the place of the first
    starts: Ints  # each fit's first record, and then the end
    counts: IntTable
    firsts: Ints  # each fit's first level, and then the end. The primary's come before the nodes
    levels: Ints  # each one's number
    ends: Ints  # after the last record of each of the primary's
    scales: Table  # the powers of two by which each fit's columns were multiplied


class _Coded(NamedTuple):
    slots: Int32s  # each number's place among the fit's levels, or -1
    found: Int32s  # and the reverse
    tallies: Int32s
    codes: Int32s  # for each row, its kind and then its factors' places
    stack: Int32s
    factors: int


@inlined
def _count(coded: _Coded, row: int, change: int) -> None:
    at = row * (coded.factors + 1)
    kind = coded.codes[at]
    for a in range(coded.factors):
        level = _TALLIES * coded.codes[at + 1 + a]
        coded.tallies[level + _ROWS] += change
        coded.tallies[level + _XOR] ^= row
        coded.tallies[level + _ROWS_ABOVE] += change * (kind & _ABOVE)
        coded.tallies[level + _ROWS_BELOW] += change * (kind & _BELOW) // _BELOW


@inlined
def _survey(values: Matrix, largest: Vector) -> None:
    """The weights' place in `largest` becomes infinite if a row is invalid."""
    weights = values[0]
    for j in range(values.size):
        top = largest[j]
        for i in range(values.width):
            top = maximum(top, where(weights[i] != 0.0, abs(values[j, i]), 0.0))
        largest[j] = top
    for i in range(values.width):
        largest[0] = where(weights[i] < 0.0, INF, largest[0])


@inlined
def _code_rows(
    problems: Problems,
    absorbing: Absorbing,
    batch: Batch,
    tile: Tile,
    largest: Vector,
    coded: _Coded,
) -> int:
    """Returns the number of levels."""
    ids = problems.columns - problems.counted - absorbing.owners.size - coded.factors
    weights, response = as_floats(tile.values[0]), as_floats(tile.values[absorbing.columns])
    copies, levels = as_floats(tile.values[problems.columns - 1]), 0
    fill(largest, 0.0)
    for block in range(batch.blocks):
        rows = pack_weighed(problems, batch, block, tile).width
        _survey(submatrix(tile.values, 0, problems.columns, rows), largest)
        first, count = block_rows(batch, block)
        for lane in range(WIDTH):
            for i in range(min(count[lane], rows)):
                cell, row = i * WIDTH + lane, first[lane] + i
                at, y = row * (coded.factors + 1), response[cell]
                coded.codes[at] = _ABSENT
                if weights[cell] == 0.0:
                    continue
                single = not problems.counted or copies[cell] == 1.0
                kind = _ABOVE * (y != absorbing.lowest) + _BELOW * (y != absorbing.highest)
                coded.codes[at] = kind + _SINGLE * single
                for a in range(coded.factors):
                    number = absorbing.numbers[a] + int(as_floats(tile.values[ids + a])[cell])
                    if coded.slots[number] < 0:
                        coded.slots[number], coded.found[levels] = levels, number
                        for k in range(_TALLIES):
                            coded.tallies[_TALLIES * levels + k] = 0
                        levels += 1
                    coded.codes[at + 1 + a] = coded.slots[number]
                _count(coded, row, 1)
    return levels


@inlined
def _fits_perfectly(coded: _Coded, level: int) -> bool:
    tallies, at = coded.tallies, _TALLIES * level
    if tallies[at + _ROWS] == 1:
        if coded.codes[tallies[at + _XOR] * (coded.factors + 1)] & _SINGLE:
            return True
    return (
        tallies[at + _ROWS] > 0 and min(tallies[at + _ROWS_ABOVE], tallies[at + _ROWS_BELOW]) == 0
    )


@inlined
def _drop(coded: _Coded, first: int) -> int:
    """A row, and then those that it leaves alone in a level. Returns how many."""
    coded.stack[0], height, dropped = first, 1, 0
    while height:
        height -= 1
        row = int(coded.stack[height])
        at = row * (coded.factors + 1)
        if coded.codes[at] == _ABSENT:
            continue
        _count(coded, row, -1)
        coded.codes[at], dropped = _ABSENT, dropped + 1
        for a in range(coded.factors):
            level = int(coded.codes[at + 1 + a])
            if coded.tallies[_TALLIES * level + _ROWS] == 1 and _fits_perfectly(coded, level):
                coded.stack[height] = coded.tallies[_TALLIES * level + _XOR]
                height += 1
    return dropped


@inlined
def _drop_perfect(problems: Problems, coded: _Coded, rows: int, levels: int) -> int:
    dropped, level = 0, 0
    while level < levels and not problems.stop[0]:
        if not _fits_perfectly(coded, level):
            level += 1
            continue
        for row in range(rows):
            at = row * (coded.factors + 1)
            for a in range(coded.factors):
                if coded.codes[at] != _ABSENT and _fits_perfectly(coded, coded.codes[at + 1 + a]):
                    dropped += _drop(coded, row)
        level = 0
    return dropped


@inlined
def _factor_of(absorbing: Absorbing, number: int) -> int:
    factor = 0
    while number >= absorbing.numbers[factor + 1]:
        factor += 1
    return factor


@inlined
def first_level(counts: Ints, effect: int) -> int:
    """The place of an effect's among its fit's levels."""
    first = 0 if effect == counts[PRIMARY] else counts[SIZES + counts[PRIMARY]]
    for earlier in range(0 if effect == counts[PRIMARY] else effect):
        first += 0 if earlier == counts[PRIMARY] else counts[SIZES + earlier]
    return first


@inlined
def _place_levels(
    absorbing: Absorbing, coded: _Coded, levels: int, k: int, panels: Panels, bases: Ints
) -> None:
    """A level's _XOR becomes its place in its effect, and _ROWS_ABOVE its next record."""
    counts, tallies, factors, first = (
        panels.counts[k],
        coded.tallies,
        coded.factors,
        panels.firsts[k],
    )
    for level in range(levels):
        if tallies[_TALLIES * level + _ROWS]:
            size = SIZES + _factor_of(absorbing, coded.found[level])
            tallies[_TALLIES * level + _XOR] = counts[size]
            counts[size] += 1
    for e in range(bases.size):
        if e >= factors:
            counts[SIZES + e] = counts[SIZES + absorbing.owners[e - factors]]
        elif counts[SIZES + e] > counts[SIZES + counts[PRIMARY]]:
            counts[PRIMARY] = e
    panels.firsts[k + 1], end = first, 0
    for e in range(bases.size):
        bases[e] = first_level(counts, e)
        panels.firsts[k + 1] += counts[SIZES + e]
    for level in range(levels):
        number, at = int(coded.found[level]), _TALLIES * level
        coded.slots[number], factor, place = -1, _factor_of(absorbing, number), tallies[at + _XOR]
        if not tallies[at + _ROWS]:
            continue
        for e in range(bases.size):
            if factor == (e if e < factors else absorbing.owners[e - factors]):
                shift = absorbing.numbers[e] - absorbing.numbers[factor]
                panels.levels[first + bases[e] + place] = number + shift
        if factor == counts[PRIMARY]:
            tallies[at + _ROWS_ABOVE], end = end, end + tallies[at + _ROWS]
            panels.ends[first + place] = panels.starts[k] + end


@inlined
def _copy_rows(
    problems: Problems,
    absorbing: Absorbing,
    batch: Batch,
    tile: Tile,
    coded: _Coded,
    k: int,
    panels: Panels,
    bases: Ints,
) -> int:
    """Returns how many."""
    factors, slopes, counts = coded.factors, absorbing.owners.size, panels.counts[k]
    last, primary, kept = problems.columns - problems.counted, counts[PRIMARY], 0
    carried, before = last - slopes - factors - 1, counts[SIZES + primary] if factors else 0
    for block in range(batch.blocks):
        values = pack_block(problems, batch, block, tile)
        for j in range(absorbing.columns):
            for i in range(values.width):
                values[j + 1, i] *= panels.scales[k, j]
        first, count = block_rows(batch, block)
        for lane in range(WIDTH):
            for i in range(min(count[lane], values.width)):
                cell, at = i * WIDTH + lane, (first[lane] + i) * (factors + 1)
                if coded.codes[at] == _ABSENT:
                    continue
                place, kept = kept, kept + 1
                if factors:
                    cursor = _TALLIES * coded.codes[at + 1 + primary] + _ROWS_ABOVE
                    place = int(coded.tallies[cursor])
                    coded.tallies[cursor] = place + 1
                record, node = panels.records[panels.starts[k] + place], panels.nodes
                for j in range(carried):
                    record[j] = as_floats(values[j + 1])[cell]
                if problems.counted:
                    record[carried] = as_floats(values[last])[cell]
                if panels.weight >= 0:
                    record[panels.weight] = as_floats(values[0])[cell] if problems.weighted else 1.0
                for e in range(bases.size):
                    if e != primary:
                        factor = e if e < factors else absorbing.owners[e - factors]
                        level = _TALLIES * coded.codes[at + 1 + factor]
                        record[node], node = (
                            bases[e] - before + coded.tallies[level + _XOR],
                            node + 1,
                        )
                for s in range(slopes):
                    record[node + s] = as_floats(values[last - slopes + s])[cell]
    return kept


@entry
def arrange(
    arena: Arena, problems: Problems, work: Work, absorbing: Absorbing, longest: int, panels: Panels
) -> int:
    """The work is spread. The panels' counts, first start and first level must be zeros."""
    effects, tile = absorbing.numbers.size - 1, new_tile(arena, problems)
    factors = effects - absorbing.owners.size
    span = absorbing.numbers[factors]
    most = min(span, factors * longest)
    coded = _Coded(
        new_int32s(arena, span),
        new_int32s(arena, most),
        new_int32s(arena, _TALLIES * most),
        new_int32s(arena, (factors + 1) * longest),
        new_int32s(arena, most + 1),
        factors,
    )
    largest, bases = new_vector(arena, problems.columns), new_ints(arena, effects)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for number in range(span):
        coded.slots[number] = -1
    for k in range(work.stop - work.first):
        batch, counts = locate(problems, work, work.first + k, tile.places), panels.counts[k]
        levels = _code_rows(problems, absorbing, batch, tile, largest, coded)
        if problems.stop[0]:
            break
        for j in range(largest.size):
            counts[INVALID] |= any_lane(largest[j] == INF)
        for j in range(absorbing.columns):
            panels.scales[k, j] = scale_for(lane_max(largest[j + 1]))[0]
        counts[DROPPED] = _drop_perfect(problems, coded, batch.longest, levels)
        _place_levels(absorbing, coded, levels, k, panels, bases)
        counts[KEPT] = _copy_rows(problems, absorbing, batch, tile, coded, k, panels, bases)
        panels.starts[k + 1] = panels.starts[k] + counts[KEPT]
    return 0
