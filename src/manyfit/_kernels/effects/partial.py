"""The entry that replaces columns by what the effects leave of them."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, fma, lane_numbers, maximum, minimum, splat, sqrt, where
from ..._jit.memory import take_floats
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Int32s,
    Ints,
    Table,
    Vector,
    as_floats,
    fill,
    new_int32s,
    new_matrix,
    new_vector,
    overdrawn,
    part,
)
from ..batch.grouping import mix
from ..math.elementary import NAN
from ..ols.scaled import scale_for
from .arrange import KEPT, PRIMARY, SIZES, Absorbing, Panels, first_level
from .elimination import graph_entries, new_graph, nulls
from .panel import Columns, Panel, add_group, group_mean, left_over, open_panel, rows_of
from .structure import connect_levels, find_leverage, is_nested, set_references
from .system import Outcome, System, prepare, solve_effects

# A column is scaled so that its noise is about this, and the solvers are told so.
NOISE_FLOOR = 2.0**-40
_EXACT_NOISE, _ITERATED_NOISE = 1e-12, 1e-9  # as shares of its spread within the groups
RANK, NESTED, CONVERGED, TOTAL_NORM, FINDINGS = range(5)


class Partialled(NamedTuple):
    values: Table  # it may be the records themselves
    noise: Table  # each column's, as a share of its size and in the data's units
    scales: Table  # written: the further powers of two in `values`
    solved: Table  # written: each level's effect on each column, and on the probe
    findings: Table  # written. The norm is of the response about its mean
    leverage: Floats  # written, unless empty
    clusters: Ints  # the records' columns in which to look for nesting
    centres: Table
    dense: int  # the most nodes that are solved directly
    final: bool  # otherwise only the values and scales are wanted


@inlined
def _largest_block(panels: Panels, k: int, panel: Panel) -> tuple[int, int]:
    counts, start, stop = panels.counts[k], 0, 0
    for e in range(panel.plain + 1):
        if e != counts[PRIMARY] and counts[SIZES + e] > stop - start:
            start = first_level(counts, e) - panel.groups
            stop = start + counts[SIZES + e]
    return start, stop


@inlined
def _survey(
    panel: Panel, columns: Columns, effects: Vector, sums: Vector
) -> tuple[Lanes, Lanes, Lanes, float]:
    """Fill the nodes' sums. Returns the mean, the squares within and between the groups, and the
    weight.
    """
    mean, within, between, total = splat(0.0), splat(0.0), splat(0.0), 0.0
    fill(part(sums, 0, panel.size), 0.0)
    for group in range(panel.groups):
        base, offset, weight = group_mean(panel, columns, effects, group)
        within += add_group(panel, columns, effects, group, (base, offset), sums)
        total, gap = total + weight, (base - mean) + offset
        share = weight / total if weight > 0.0 else 0.0
        mean, between = fma(share, gap, mean), fma(gap * (weight - weight * share), gap, between)
    return mean, within, between, total


@inlined
def _store(row: Floats, first: int, count: int, value: Lanes, spare: Vector) -> None:
    spare[0] = value
    for j in range(count):
        row[first + j] = as_floats(spare)[j]


@inlined
def _write(
    panel: Panel, columns: Columns, effects: Vector, scale: Lanes, out: Partialled, spare: Vector
) -> None:
    solved = min(out.solved.width - columns.first, WIDTH) if out.final else 0
    for group in range(panel.groups):
        (start, stop), mean = rows_of(panel, group), group_mean(panel, columns, effects, group)
        for row in range(start, stop):
            value = ((left_over(panel, columns, effects, row) - mean[0]) - mean[1]) * scale
            _store(out.values[row], columns.first, columns.count, value, spare)
        value = mean[0] + mean[1] if mean[2] > 0.0 else splat(NAN)
        _store(out.solved[panel.first + group], columns.first, solved, value, spare)
    for node in range(panel.size):
        row = out.solved[panel.first + panel.groups + node]
        _store(row, columns.first, solved, effects[node], spare)


@inlined
def _partial_out(
    panel: Panel, system: System, k: int, panels: Panels, out: Partialled, stop: Ints, spare: Vector
) -> Outcome:
    outcome, effects, width = prepare(panel, system), system.vectors[3], out.scales.width
    for first in range(0, width + out.final, WIDTH):
        columns, own = (
            Columns(first, min(width - first, WIDTH)),
            minimum(lane_numbers() + first, width - 1),
        )
        probe = (lane_numbers() + first == width) & out.final
        for node in range(panel.size):
            effects[node] = where(probe, 1.0 + (mix(node + 1) & 0xFFFFFF) / 0x1000000, 0.0)
        mean, within, between, weight = _survey(panel, columns, effects, system.vectors[0])
        outcome = solve_effects(panel, system, outcome, within, stop, effects)
        size = sqrt(fma(mean, mean, (within + between) / weight))
        noise = maximum(take_floats(out.noise[0], own) * size, 0.0)
        noise = maximum(noise, take_floats(out.noise[1], own) * take_floats(panels.scales[k], own))
        inexact = _EXACT_NOISE if outcome.exact else _ITERATED_NOISE
        scale = scale_for(maximum(noise, inexact * sqrt(within / weight)) / NOISE_FLOOR)
        _write(panel, columns, effects, scale, out, spare)
        _store(out.scales[k], first, columns.count, scale, spare)
        if columns.count and first + columns.count == width:
            out.findings[k, TOTAL_NORM] = (sqrt(within + between) * scale)[columns.count - 1]
    return outcome


@inlined
def _uncentre(absorbing: Absorbing, panel: Panel, counts: Ints, out: Partialled) -> None:
    for s in range(panel.slopes):
        slopes = panel.first + first_level(counts, panel.plain + 1 + s)
        levels = panel.first + first_level(counts, absorbing.owners[s])
        for level in range(counts[SIZES + absorbing.owners[s]]):
            own, centre = out.solved[slopes + level], out.centres[slopes + level]
            for j in range(own.size):
                own[j] /= centre[2] if centre[2] else 1.0
                out.solved[levels + level, j] -= own[j] * (centre[0] + centre[1])


@inlined
def _describe(
    panel: Panel, system: System, k: int, panels: Panels, out: Partialled, parents: Int32s
) -> tuple[int, int]:
    """Set the reference levels. Returns the redundant levels, and those nested in the clusters.

    The first factor comes last, since it takes the constant over from the primary.
    """
    counts, redundant, nested = panels.counts[k], 0, 0
    for e in range(panel.plain, -1, -1):
        other = -1 if e == counts[PRIMARY] else e - (e > counts[PRIMARY])
        for way in range(out.clusters.size):
            if is_nested(panel, other, out.clusters[way], system.graph.masses):
                nested += counts[SIZES + e] - 1
                break
        if other >= 0:
            redundant += connect_levels(panel, other, parents)
            own = first_level(counts, e), first_level(counts, e) + counts[SIZES + e]
            for node in range(own[0] - panel.groups, own[1] - panel.groups):
                if parents[node] < 0:
                    redundant, out.solved[panel.first + panel.groups + node, 0] = redundant + 1, NAN
            sides = (own, (0, panel.groups)) if e else ((0, panel.groups), own)
            set_references(panel, other, sides, panels.levels, parents, system.touched, out.solved)
    return redundant, nested


@entry
def partial_out(
    arena: Arena, absorbing: Absorbing, panels: Panels, fits: Ints, stop: Ints, out: Partialled
) -> int:
    nodes, groups, rows = 0, 0, 0
    for position in range(fits.size):
        panel = open_panel(absorbing, panels, fits[position])
        nodes, groups = max(nodes, panel.size), max(groups, panel.groups)
        rows = max(rows, panels.counts[fits[position], KEPT])
    dense, vectors = min(nodes, out.dense), (nodes + WIDTH - 1) // WIDTH
    graph = new_graph(arena, nodes, graph_entries(rows, nodes) if nodes > dense else 0, dense)
    moving, touched = new_int32s(arena, groups), new_int32s(arena, nodes + 1)
    shares, work = new_vector(arena, vectors), new_matrix(arena, 4, nodes)
    inverse = new_matrix(arena, nodes if out.leverage.size else 0, vectors)
    parents, spare = new_int32s(arena, nodes), new_vector(arena, 1)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    for position in range(fits.size):
        k = fits[position]
        panel, found = open_panel(absorbing, panels, k), out.findings[k]
        system = System(graph, moving, touched, shares, work, _largest_block(panels, k, panel))
        outcome = _partial_out(panel, system, k, panels, out, stop, spare)
        found[CONVERGED] = outcome.converged
        if not out.final:
            continue
        if out.leverage.size:
            find_leverage(panel, system, inverse, as_floats(work[1]), out.leverage)
        live, flat = panel.groups, 0
        for group in range(panel.groups):
            live -= out.solved[panel.first + group, 0] != out.solved[panel.first + group, 0]
        if panel.slopes:
            _uncentre(absorbing, panel, panels.counts[k], out)
            for node in range(
                first_level(panels.counts[k], panel.plain + 1), panel.groups + panel.size
            ):
                flat += graph.diagonal[node - panel.groups] == 0.0
        redundant, found[NESTED] = _describe(panel, system, k, panels, out, parents)
        by_pivots = outcome.exact and panel.plain + panel.slopes > 1
        found[RANK] = live + panel.size - (nulls(graph) if by_pivots else redundant + flat)
    return 0
