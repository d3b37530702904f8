"""Harrell's concordance: among the pairs of an event and a row that outlasts it in its stratum,
the share in which the event has the higher η. A tie in η counts as half, and a pair has the product
of its weights. Two events at one time are no pair (Therneau and Watson 2017).

The rows at risk are kept in a tree over the ranks of η. A node has eight children, and holds for
each the weight of the children after it, so that one vector operation updates it.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, lane_numbers, splat, where
from ..._jit.views import (
    Arena,
    Floats,
    IntegerVector,
    Vector,
    as_floats,
    fill,
    lanes_as_ints,
    new_floats,
    new_integers,
    new_vector,
    part,
)
from .ordering import (
    NO_CELL,
    Keys,
    Positions,
    Sorter,
    all_positions,
    cell_at,
    find_order,
    fits_in_tile,
    position_of,
)
from .risk_sets import EVENT_WEIGHT, SAME_STRATUM, STRATUM, TIED, WEIGHT, RiskSets, has_late_entry

_MOST_LEVELS = 20


class Ranking(NamedTuple):
    order: IntegerVector
    ranks: IntegerVector  # each cell's
    nodes: Vector  # the tree's, from its leaves up
    equal: Floats  # the weight that has each rank


@inlined
def new_ranking(arena: Arena, capacity: int, spread: bool) -> Ranking:
    most = capacity * (WIDTH if spread else 1)
    return Ranking(
        new_integers(arena, capacity),
        new_integers(arena, capacity),
        new_vector(arena, most // (WIDTH - 1) + _MOST_LEVELS),
        new_floats(arena, most),
    )


@inlined
def _add(ranking: Ranking, count: int, rank: int, weight: float) -> None:
    ranking.equal[rank] += weight
    first = 0
    while count:
        count >>= 3
        ranking.nodes[first + (rank >> 3)] += where(lane_numbers() < rank & 7, weight, 0.0)
        first += count + 1
        rank >>= 3


@inlined
def _weight_above(ranking: Ranking, count: int, rank: int) -> float:
    """With half of that at the rank itself."""
    total = 0.5 * ranking.equal[rank]
    first = 0
    while count:
        count >>= 3
        total += as_floats(ranking.nodes)[first * WIDTH + rank]
        first += count + 1
        rank >>= 3
    return total


@inlined
def _rank_rows(
    sets: RiskSets, etas: Vector, positions: Positions, lane: int, ranking: Ranking
) -> None:
    """By stratum first, so that the rows of earlier strata are never above an event."""
    order = lanes_as_ints(ranking.order)
    rank = 0
    before = 0.0
    for k in range(positions.count):
        place = cell_at(positions, lane, k)
        eta = as_floats(etas)[order[place]]
        is_same = (eta == before) & (as_floats(sets.data[SAME_STRATUM])[place] != 0.0)
        rank = rank if is_same else k
        lanes_as_ints(ranking.ranks)[order[place]] = rank
        before = eta
        ranking.equal[k] = 0.0


@inlined
def _sweep(sets: RiskSets, positions: Positions, lane: int, ranking: Ranking) -> float:
    count = positions.count
    ranks = lanes_as_ints(ranking.ranks)
    weights = as_floats(sets.given[WEIGHT])
    fill(ranking.nodes, 0.0)
    added = 0
    removed = 0
    at_risk = 0.0
    pairs = 0.0
    discordant = 0.0
    for k in range(count):
        cell = cell_at(positions, lane, k)
        while added < k and not as_floats(sets.data[TIED])[cell]:
            row = cell_at(positions, lane, added)
            _add(ranking, count, ranks[row], weights[row])
            at_risk += weights[row]
            added += 1
        if not as_floats(sets.data[SAME_STRATUM])[cell]:
            at_risk = 0.0
            removed = k
        last = lanes_as_ints(sets.entries.last_waiting)[cell] if has_late_entry(sets) else NO_CELL
        while last != NO_CELL and removed <= position_of(positions, last):
            row = lanes_as_ints(sets.entries.order)[cell_at(positions, lane, removed)]
            _add(ranking, count, ranks[row], -weights[row])
            at_risk -= weights[row]
            removed += 1
        weight = as_floats(sets.data[EVENT_WEIGHT])[cell]
        pairs += weight * at_risk
        discordant += weight * _weight_above(ranking, count, ranks[cell])
    return 1.0 - discordant / pairs


@kernel
def find_concordance(sets: RiskSets, etas: Vector, sorter: Sorter, ranking: Ranking) -> Lanes:
    """η must be finite."""
    positions = all_positions(etas.size, sets.spread)
    find_order(Keys(sets.given[STRATUM], etas, part(etas, 0, 0)), positions, sorter, ranking.order)
    found = splat(0.0)
    for lane in range(fits_in_tile(positions)):
        _rank_rows(sets, etas, positions, lane, ranking)
        share = _sweep(sets, positions, lane, ranking)
        found = where((lane_numbers() == lane) | sets.spread, share, found)
    return found
