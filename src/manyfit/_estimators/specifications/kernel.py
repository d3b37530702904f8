"""Every subset of the controls, from the cross-products A of all the columns.

The controls' columns are settled in turn. To keep column j is to eliminate it from the others,

    Aₖₗ ← Aₖₗ − Aₖⱼ·Aⱼₗ / Aⱼⱼ,

which leaves the products of what it does not explain. To drop it only cuts the triangle short.
After the last, what is left gives the formula's terms (Frisch, Waugh and Lovell). Subsets that
agree on the earlier controls share that work, so each costs a few small eliminations. Products
square the condition number, so they are held in 31 digits.

The lanes hold the eight subsets of the first three controls. A counter runs through the others, and
the walk keeps a `Node` for each of its bits. A fit is accepted, or else left DOUBTFUL.
"""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import (
    WIDTH,
    Integers,
    Lanes,
    Mask,
    any_lane,
    choose,
    fma,
    maximum,
    no_lanes,
    splat,
    splat_int,
    sqrt,
    to_integers,
    union,
    where,
)
from ..._jit.memory import load_rows, next_eight, store_cells, take_ints
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Floats,
    Ints,
    IntTable,
    Matrix,
    Table,
    Triangle,
    Vector,
    as_triangle,
    cells,
    copy,
    fill,
    new_matrix,
    new_triangle,
    overdrawn,
    part,
)
from ..._kernels.batch.results import (
    ALIASED,
    CENTRED,
    DOUBTFUL,
    EXPLAINED,
    LEVEL,
    LOG_WEIGHTS,
    NOBS,
    RANK_SHIFT,
    RESIDUAL_NORM,
    Results,
    Solution,
    new_solution,
    store_factors,
    store_fits,
)
from ..._kernels.linalg.triangular import invert_lower, solve_upper, symmetric, unit_variances
from ..._kernels.math.elementary import INF, NAN
from ..._kernels.math.extended import Extended, add, multiply, negate, quotient
from ..._kernels.ols.cholesky import LEAST_SUM, MOST_SUM, NOISE_MULTIPLE
from ..._kernels.ols.scaled import scale_for
from ..._kernels.ols.verdict import arithmetic_precision
from ..._kernels.online.totals import Totals, new_totals
from ..._kernels.quadratic.precise import eliminate_precisely

# The terms' own triangle is rounded to 16 digits. Under this condition number, 11 are left.
MOST_CONDITION = 1e5
# What is left of a column must be this many times its noise, so that it is aliased in no order.
_NOISE_MARGIN = 64.0
# A triangle's columns run backwards: these two, the terms, the controls, and last the ones.
# With an intercept, _EXTRA holds the point at which all columns are zero, so that elimination
# leaves minus each one's fitted value there, and minus the point's leverage. Otherwise it is ones.
_EXTRA, _RESPONSE, _FIRST_TERM = range(3)
_RANK, _COLUMNS, _DOUBTS, _TALLIES = range(4)  # a node's tallies, of the columns so far


class Rules(NamedTuple):
    """Which subsets have a column. Each table has a row for each column.

    Bit i of a subset's *signature* says whether it has any of the controls in the column's i-th
    condition. It has the column if that signature is among those accepted.
    """

    conditions: IntTable  # sets of controls, as bits
    accepted: IntTable  # padded with −1


class Walk(NamedTuple):
    """The order in which the subsets are visited."""

    rules: Rules
    bits: Ints  # the control that each of the counter's bits stands for, from the lowest
    columns: Ints  # for each of a triangle's, its place in [1 | pool | y]
    sizes: Ints  # node d settles the columns from sizes[d] − 1 down to sizes[d + 1]
    subsets: int
    intercept: bool


class Sums(NamedTuple):
    """Of [1 | pool | y]. The tables have a row for each problem."""

    totals: Table
    tallies: Table  # the count of rows, which is 0 if all fits are in doubt, and their log weights
    precision: Floats  # of each column, as in `Problems`
    floor: Floats


class Node(NamedTuple):
    """Some columns are settled."""

    high: Triangle  # the products of what those that were kept leave of the others
    low: Triangle
    gates: Vector  # the length that must be left of each
    tallies: Vector


class _Root(NamedTuple):
    """What all of a problem's subsets share."""

    totals: Totals
    units: Vector  # by which each column of the totals was divided
    noise: Vector  # the length of each one's rounding noise, as `judge_design` finds it
    about_mean: Vector  # y's sum of squares, as a high and a low part
    about_zero: Vector


class _Terms(NamedTuple):
    """The fit of the formula's terms. Place 0 is the intercept's, as in a `Solution`."""

    factor: Triangle
    origin: Vector  # their fitted values where the controls are zero
    floors: Vector  # the squares that the earlier terms must leave of each
    variances: Vector


@inlined
def _has_column(rules: Rules, j: int, subsets: Integers) -> Mask:
    signature = splat_int(0)
    for i in range(rules.conditions.width):
        signature |= choose((subsets & rules.conditions[j, i]) != 0, 1 << i, 0)
    found = no_lanes()
    for i in range(rules.accepted.width):
        found |= signature == rules.accepted[j, i]
    return found


@entry
def mark_columns(rules: Rules, subsets: Ints, marks: Table) -> int:
    """A row for each subset, with 1 for each column that it has."""
    for first in range(0, subsets.size, WIDTH):
        places = next_eight(first, subsets.size)
        own = take_ints(subsets, places)
        for j in range(marks.width):
            store_cells(marks, places, j, where(_has_column(rules, j, own), 1.0, 0.0))
    return 0


@inlined
def _node_size(size: int) -> int:
    return _TALLIES + size + size * (size + 1)


@inlined
def _node(walk: Walk, nodes: Matrix, depth: int) -> Node:
    size = walk.sizes[depth] if depth else walk.columns.size  # the root has the ones as well
    whole = nodes[depth]
    start = _TALLIES + size
    high = as_triangle(part(whole, start, whole.size), size)
    low = as_triangle(part(whole, start + cells(high).size, whole.size), size)
    return Node(high, low, part(whole, _TALLIES, start), part(whole, 0, _TALLIES))


@inlined
def _cell(node: Node, j: int, k: int) -> Extended:
    return node.high[j, k], node.low[j, k]


@inlined
def _inherit(parent: Node, node: Node) -> None:
    size = node.gates.size
    copy(parent.tallies, node.tallies)
    copy(part(parent.gates, 0, size), node.gates)
    copy(part(cells(parent.high), 0, cells(node.high).size), cells(node.high))
    copy(part(cells(parent.low), 0, cells(node.low).size), cells(node.low))


@inlined
def _keep(node: Node, j: int, kept: Mask) -> None:
    """Eliminate column j, and raise the others' gates by its part in them."""
    row = node.high[j]
    gate = node.gates[j] / row[j]
    for k in range(j):
        node.gates[k] += where(kept, abs(row[k]) * gate, 0.0)
    high = as_triangle(cells(node.high), j + 1)
    eliminate_precisely(high, as_triangle(cells(node.low), j + 1), j, kept)
    node.tallies[_RANK] += where(kept, 1.0, 0.0)


@inlined
def _passes(node: Node, j: int) -> Mask:
    return node.high[j, j] > node.gates[j] * node.gates[j]


@inlined
def _load_products(walk: Walk, root: _Root, node: Node) -> None:
    """In the data's units."""
    totals = root.totals
    for j in range(node.high.size):
        own = walk.columns[j]
        root.units[j] = 1.0 / scale_for(totals.largest[0])
        if own:
            root.units[j] /= scale_for(totals.largest[own])
        for k in range(j + 1):
            unit = root.units[j] * root.units[k]
            node.high[j, k] = symmetric(totals.high, own, walk.columns[k]) * unit
            node.low[j, k] = symmetric(totals.low, own, walk.columns[k]) * unit


@inlined
def _set_gates(walk: Walk, sums: Sums, count: float, root: _Root, node: Node) -> None:
    """A column whose products may have left a float's range passes no test."""
    ones = sqrt(node.high[_EXTRA, _EXTRA])
    for j in range(node.high.size):
        own = walk.columns[j]
        squares = node.high[j, j]
        offset = root.totals.origin[own] * ones
        about_zero = fma(offset, 2.0 * node.high[j, _EXTRA] / ones + offset, squares)
        stored = sqrt(maximum(about_zero, 0.0))
        given = maximum(sums.precision[own] * stored, sums.floor[own] * ones) if own else splat(0.0)
        arithmetic = arithmetic_precision(count) * sqrt(squares)
        noise = fma(NOISE_MULTIPLE, given, arithmetic)
        in_range = (squares > LEAST_SUM) & (squares < MOST_SUM)
        is_constant = root.totals.high[own, own] == 0.0
        node.gates[j] = where(
            in_range, maximum(MOST_CONDITION * arithmetic, _NOISE_MARGIN * noise), INF
        )
        root.noise[j] = where(in_range | is_constant, noise, NAN)


@kernel
def _load_root(walk: Walk, sums: Sums, problem: int, root: _Root, node: Node) -> None:
    """With the intercept kept, if there is one."""
    load_rows(sums.totals, splat_int(problem), 0, root.totals.whole)
    _load_products(walk, root, node)
    _set_gates(walk, sums, sums.tallies[problem, 0], root, node)
    fill(node.tallies, 0.0)

    about_zero = _cell(node, _RESPONSE, _RESPONSE)
    total = _cell(node, _RESPONSE, _EXTRA)
    of_mean = multiply(total, quotient(total, _cell(node, _EXTRA, _EXTRA)))
    root.about_mean[0], root.about_mean[1] = add(about_zero, negate(of_mean))
    root.about_zero[0], root.about_zero[1] = about_zero

    ones = node.high.size - 1
    if walk.intercept:
        for j in range(ones + 1):
            node.high[j, _EXTRA] = -root.totals.origin[walk.columns[j]]
            node.low[j, _EXTRA] = 0.0
        node.high[_EXTRA, _EXTRA] = 0.0
        node.high[ones, _EXTRA] = 1.0
        node.tallies[_COLUMNS] = 1.0
        _keep(node, ones, _passes(node, ones))
    node.tallies[_DOUBTS] = where(node.gates[ones] < INF, 0.0, 1.0)  # the weights may be extreme


@inlined
def _settle(walk: Walk, node: Node, j: int, wanted: Mask, noise: Lanes) -> None:
    """A column that the earlier ones explain is dropped, if the intercept stays identified."""
    kept = wanted & _passes(node, j)
    node.tallies[_COLUMNS] += where(wanted, 1.0, 0.0)
    if any_lane(wanted & ~kept):
        is_harmless = abs(node.high[j, j]) <= noise * noise
        if walk.intercept:
            is_harmless &= abs(node.high[j, _EXTRA]) <= noise * sqrt(-node.high[_EXTRA, _EXTRA])
        node.tallies[_DOUBTS] += where(wanted & ~kept & ~is_harmless, 1.0, 0.0)
    if any_lane(kept):
        _keep(node, j, kept)


@inlined
def _column_of(terms: _Terms, place: int) -> int:
    return _FIRST_TERM + terms.factor.size - 1 - place


@inlined
def _factor_terms(node: Node, terms: _Terms, coef: Vector) -> Mask:
    """Eliminate them, and leave y's coordinates as `coef`. Returns the lanes that pass."""
    passes = node.tallies[_DOUBTS] == 0.0
    for i in range(1, coef.size):
        j = _column_of(terms, i)
        terms.floors[i] = node.high[j, j] / (MOST_CONDITION * MOST_CONDITION)
    for i in range(1, coef.size):
        j = _column_of(terms, i)
        row = node.high[j]
        passes &= _passes(node, j) & (row[j] > terms.floors[i])
        reciprocal = 1.0 / sqrt(row[j])
        terms.factor[i, 0] = 0.0
        terms.factor[i, i] = reciprocal
        for later in range(i + 1, coef.size):
            terms.factor[later, i] = row[_column_of(terms, later)] * reciprocal
        coef[i] = row[_RESPONSE] * reciprocal
        node.tallies[_COLUMNS] += 1.0
        _keep(node, j, passes)
    coef[0] = 0.0
    return passes & _passes(node, _RESPONSE)


@inlined
def _place_origin(walk: Walk, node: Node, terms: _Terms, solution: Solution) -> None:
    """The level there is uncorrelated with the slopes."""
    places = terms.origin.size
    terms.factor[0, 0] = sqrt(-node.high[_EXTRA, _EXTRA]) if walk.intercept else splat(0.0)
    solution.summary[LEVEL] = -node.high[_RESPONSE, _EXTRA] if walk.intercept else splat(0.0)
    for i in range(1, places):
        j = _column_of(terms, i)
        terms.origin[i] = -node.high[j, _EXTRA] if walk.intercept else splat(0.0)


@inlined
def _solve_terms(node: Node, terms: _Terms, sigma: Lanes, solution: Solution) -> None:
    places = solution.coef.size
    solve_upper(terms.factor, solution.coef, places)
    invert_lower(terms.factor, solution.inverse, places)
    at_zero = unit_variances(solution.inverse, terms.origin, terms.variances)
    for i in range(1, places):
        solution.stderr[i] = sigma * sqrt(terms.variances[i])
    solution.coef[0] = -node.high[_RESPONSE, _EXTRA]
    solution.stderr[0] = sigma * sqrt(at_zero)


@inlined
def _explained_norm(root: _Root, node: Node, centred: Mask) -> Lanes:
    high = where(centred, root.about_mean[0], root.about_zero[0])
    low = where(centred, root.about_mean[1], root.about_zero[1])
    high, low = add((high, low), negate(_cell(node, _RESPONSE, _RESPONSE)))
    explains = node.tallies[_RANK] > where(centred, 1.0, 0.0)
    return where(explains, sqrt(maximum(high + low, 0.0)), 0.0)


@inlined
def _conclude(walk: Walk, root: _Root, node: Node, terms: _Terms, solution: Solution) -> Integers:
    """Once all the controls are settled. The summary holds the count. Returns the fits' flags."""
    tallies = node.tallies
    summary = solution.summary
    _place_origin(walk, node, terms, solution)
    accepted = _factor_terms(node, terms, solution.coef)
    accepted &= tallies[_COLUMNS] < summary[NOBS]
    centred = accepted
    if not walk.intercept:
        centred = abs(node.high[_EXTRA, _EXTRA]) <= root.noise[_EXTRA] * root.noise[_EXTRA]
        accepted &= centred | _passes(node, _EXTRA)
    rss = node.high[_RESPONSE, _RESPONSE]
    summary[RESIDUAL_NORM] = sqrt(rss)
    summary[EXPLAINED] = _explained_norm(root, node, centred)
    _solve_terms(node, terms, sqrt(rss / (summary[NOBS] - tallies[_RANK])), solution)
    flags = (to_integers(tallies[_RANK]) << RANK_SHIFT) | choose(centred, CENTRED, 0)
    flags |= choose(tallies[_RANK] < tallies[_COLUMNS], ALIASED, 0)
    return choose(accepted, flags, DOUBTFUL)


@inlined
def _subsets_at(walk: Walk, counter: int) -> Integers:
    subsets = next_eight(0, walk.subsets)
    for k in range(walk.bits.size):
        subsets |= ((counter >> k) & 1) << walk.bits[k]
    return subsets


@inlined
def _first_changed(walk: Walk, counter: int) -> int:
    """The depth of the first node that differs from the previous count's."""
    depth = walk.bits.size
    while depth and not counter & 1:
        counter >>= 1
        depth -= 1
    return depth


@entry
def fit_subsets(
    arena: Arena, walk: Walk, sums: Sums, first: int, stop: int, results: Results
) -> int:
    """The steps run through each problem's counter in turn. Returns the union of the flags."""
    size = walk.columns.size
    deepest = walk.bits.size
    places = walk.sizes[deepest + 1] - _FIRST_TERM + 1
    nodes = new_matrix(arena, deepest + 1, _node_size(size))
    of_columns = new_matrix(arena, 2, size)
    squares = new_matrix(arena, 2, 2)
    of_terms = new_matrix(arena, 3, places)
    root = _Root(
        new_totals(arena, sums.precision.size), of_columns[0], of_columns[1], squares[0], squares[1]
    )
    terms = _Terms(new_triangle(arena, places), of_terms[0], of_terms[1], of_terms[2])
    solution = new_solution(arena, places)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    fill(solution.constant, 0.0)
    seen = 0
    for step in range(first, stop):
        problem = step >> deepest
        subsets = _subsets_at(walk, step)
        for depth in range(0 if step == first else _first_changed(walk, step), deepest + 1):
            node = _node(walk, nodes, depth)
            if depth:
                _inherit(_node(walk, nodes, depth - 1), node)
            else:
                _load_root(walk, sums, problem, root, node)
            for j in range(walk.sizes[depth] - 1, walk.sizes[depth + 1] - 1, -1):
                wanted = _has_column(walk.rules, walk.columns[j] - 1, subsets)
                _settle(walk, node, j, wanted, root.noise[j])
        solution.summary[NOBS] = sums.tallies[problem, 0]
        solution.summary[LOG_WEIGHTS] = sums.tallies[problem, 1]
        flags = _conclude(walk, root, _node(walk, nodes, deepest), terms, solution)
        fits = subsets + problem * walk.subsets
        store_fits(results, fits, solution, flags)
        store_factors(results, fits, terms.origin, solution)
        seen |= union(flags)
    return seen
