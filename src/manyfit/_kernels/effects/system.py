"""The system S that the nodes' effects solve once the primary factor is removed exactly.

Few nodes are solved directly. Many go by conjugate gradients, preconditioned by S's diagonal or,
where levels are poorly connected, by the factors of the graph that moving rows make.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, any_lane, fma, splat, where
from ..._jit.views import (
    Int32s,
    Ints,
    Matrix,
    Vector,
    add_multiple,
    as_floats,
    copy,
    dot,
    fill,
    part,
)
from ..math.elementary import INF
from .elimination import (
    Graph,
    clear_graph,
    clear_square,
    connect,
    factor_graph,
    factor_square,
    graph_entries,
    solve_graph,
)
from .panel import Columns, Panel, add_group, group_mean, node_of, rows_of, weight_of

_TOLERANCE = 1e-12  # on a column's error, as a share of its spread within the groups
_PATIENCE = 40  # steps on the diagonal alone, before the graph is worth building
_MOST_STEPS = 20_000
_LARGEST_CLIQUE = 4  # a group in more nodes joins them in a star, which conducts about as well


class System(NamedTuple):
    graph: Graph
    moving: Int32s  # the groups whose rows differ in their nodes; no other group bears on S
    touched: Int32s  # one group's nodes
    shares: Vector  # its weighted sum in each node's column, a lane at a time; zero between uses
    vectors: Matrix
    block: tuple[int, int]  # the nodes of the largest factor after the primary


class Outcome(NamedTuple):
    moving: int
    exact: bool  # the graph holds the factors of S itself
    connected: bool  # it holds more than the diagonal
    converged: bool


@inlined
def moves(panel: Panel, group: int) -> bool:
    start, stop = rows_of(panel, group)
    for row in range(start + 1, stop):
        for k in range(panel.nodes, panel.records.width):
            if panel.records[row, k] != panel.records[start, k]:
                return True
    return False


@inlined
def gather_group(panel: Panel, group: int, system: System) -> tuple[int, float]:
    """Fill `touched` and `shares`, and add to the masses. Returns their count and its weight."""
    (start, stop), graph, shares = rows_of(panel, group), system.graph, as_floats(system.shares)
    count, weight = 0, 0.0
    for row in range(start, stop):
        own = weight_of(panel, row)
        weight += own
        for k in range(panel.plain + panel.slopes if own > 0.0 else 0):
            node, x = node_of(panel, row, k)
            system.touched[count] = node
            count += graph.marks[node] < 0
            graph.marks[node] = 0
            shares[node] += own * x
            graph.masses[node] += own * x * x
    return count, weight


@inlined
def release_group(system: System, count: int) -> None:
    for a in range(count):
        system.graph.marks[system.touched[a]], as_floats(system.shares)[system.touched[a]] = -1, 0.0


@kernel
def _factor_whole(panel: Panel, system: System, moving: int) -> None:
    """The square gets half of S, anywhere, and is then added to its transpose."""
    graph, square, shares = system.graph, system.graph.square, as_floats(system.shares)
    vectors, nodes = (panel.size + WIDTH - 1) // WIDTH, panel.plain + panel.slopes
    clear_graph(graph, panel.size)
    clear_square(graph, panel.size)
    for m in range(moving):
        count, weight = gather_group(panel, system.moving[m], system)
        for a in range(count):
            node = system.touched[a]
            share, row = -shares[node] / weight, square[node]
            if count > 4 * vectors:
                add_multiple(0.5 * share, system.shares, row, vectors)
                continue
            as_floats(row)[node] += 0.5 * share * shares[node]
            for b in range(a):
                as_floats(row)[system.touched[b]] += share * shares[system.touched[b]]
        release_group(system, count)
        start, stop = rows_of(panel, system.moving[m])
        for i in range(start, stop if nodes > 1 else 0):
            for k in range(1, nodes):
                node, x = node_of(panel, i, k)
                for other in range(k):
                    near, z = node_of(panel, i, other)
                    as_floats(square[node])[near] += weight_of(panel, i) * x * z
    for j in range(panel.size):
        for k in range(j, panel.size):
            both = as_floats(square[j])[k] + as_floats(square[k])[j]
            as_floats(square[j])[k] = both + (graph.masses[j] if j == k else 0.0)
    factor_square(graph, 0.0)


@inlined
def _connect_group(system: System, count: int, weight: float) -> bool:
    """The first `count` of the touched are in the block. Returns whether their joins are exact."""
    touched, shares, hub = system.touched, as_floats(system.shares), 0
    for a in range(count):
        hub = a if shares[touched[a]] > shares[touched[hub]] else hub
    for a in range(count):
        own = shares[touched[a]] / weight
        for b in range(a if count <= _LARGEST_CLIQUE else 0):
            connect(system.graph, touched[a], touched[b], own * shares[touched[b]])
        if count > _LARGEST_CLIQUE and a != hub:
            connect(system.graph, touched[a], touched[hub], own * (weight - shares[touched[a]]))
    return count <= _LARGEST_CLIQUE


@kernel
def _factor_part(panel: Panel, system: System, moving: int, connected: bool) -> tuple[bool, int]:
    """Returns whether the factors are exact, and the joins that the block has."""
    graph, touched, shares = system.graph, system.touched, as_floats(system.shares)
    exact, joins = connected and panel.plain == 1 and not panel.slopes, 0
    clear_graph(graph, panel.size)
    for m in range(moving):
        (count, weight), inside = gather_group(panel, system.moving[m], system), 0
        for a in range(count):
            node = touched[a]
            in_block = system.block[0] <= node < system.block[1]
            if not (in_block and connected):
                graph.diagonal[node] -= shares[node] * shares[node] / weight
            if in_block:
                touched[a], touched[inside], inside = touched[inside], node, inside + 1
        joins += max(inside - 1, 0)
        if connected:
            exact &= _connect_group(system, inside, weight)
        release_group(system, count)
    for node in range(panel.size):
        if not (connected and system.block[0] <= node < system.block[1]):
            graph.diagonal[node] += graph.masses[node]
    room = graph_entries(rows_of(panel, panel.groups - 1)[1] - panel.start, panel.size)
    return factor_graph(graph, panel.size, room) and exact, joins


@kernel
def prepare(panel: Panel, system: System) -> Outcome:
    moving = 0
    fill(system.shares, 0.0)
    for group in range(panel.groups if panel.size else 0):
        system.moving[moving] = group
        moving += moves(panel, group)
    if panel.size <= system.graph.square.size:
        _factor_whole(panel, system, moving)
        return Outcome(moving, True, True, True)
    exact, joins = _factor_part(panel, system, moving, False)
    connected = joins < 8 * (system.block[1] - system.block[0])  # sparse, and so cheap and needed
    if connected:
        exact = _factor_part(panel, system, moving, True)[0]
    return Outcome(moving, exact, connected, True)


@kernel
def _descend(
    panel: Panel, system: System, moving: int, goal: Lanes, steps: int, stop: Ints, effects: Vector
) -> bool:
    """Each lane stops at its own step. Returns whether all did."""
    size, none = panel.size, Columns(0, 0)
    residual, direction, image = system.vectors[0], system.vectors[1], system.vectors[2]
    before, active = splat(INF), goal >= 0.0
    fill(part(direction, 0, size), 0.0)
    for _ in range(steps):
        copy(part(residual, 0, size), image)
        solve_graph(system.graph, image)
        error = dot(residual, image, size)
        active &= error > goal
        if not any_lane(active) or stop[0]:
            break
        turn = where(active, error / before, 0.0)
        for node in range(size):
            direction[node], image[node] = fma(turn, direction[node], image[node]), 0.0
        for m in range(moving):
            base, offset, _ = group_mean(panel, none, direction, system.moving[m])
            add_group(panel, none, direction, system.moving[m], (base, offset), image)
        length, before = where(active, -error / dot(direction, image, size), 0.0), error
        for node in range(size):
            effects[node] = fma(length, direction[node], effects[node])
            residual[node] = fma(length, image[node], residual[node])
    return not any_lane(active)


@inlined
def solve_effects(
    panel: Panel, system: System, outcome: Outcome, squares: Lanes, stop: Ints, effects: Vector
) -> Outcome:
    """Improve the effects, whose residual is the first of the system's vectors."""
    moving, exact, connected, converged = outcome
    goal = _TOLERANCE * _TOLERANCE * squares
    if not connected and not _descend(panel, system, moving, goal, _PATIENCE, stop, effects):
        exact, connected = _factor_part(panel, system, moving, True)[0], True
    if exact:
        solve_graph(system.graph, system.vectors[0])
        add_multiple(1.0, system.vectors[0], effects, panel.size)
    elif connected:
        converged &= _descend(panel, system, moving, goal, _MOST_STEPS, stop, effects)
    return Outcome(moving, exact, connected, converged)
