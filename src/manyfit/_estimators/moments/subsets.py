"""The kernel that chooses a subset of the terms, by steps or by trying every one."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, Mask, any_lane, choose, fma, splat, splat_int, where
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    IntTable,
    Matrix,
    Triangle,
    Vector,
    as_triangle,
    cells,
    copy,
    fill,
    new_matrix,
    new_pairs,
    new_vector,
    overdrawn,
)
from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import TOO_FEW_ROWS, new_solution
from ..._kernels.inference.model import new_plain_model
from ..._kernels.linalg.triangular import symmetric
from ..._kernels.math.elementary import INF
from ..._kernels.quadratic.system import (
    ROW_COUNT,
    Ledger,
    Standard,
    find_gradient,
    fits_at,
    information_criterion,
    new_standard,
    normal_deviance,
    open_system,
    store_point,
)
from ..._kernels.quadratic.tableau import (
    DEPENDENT_PIVOT,
    Tableau,
    load_tableau,
    new_tableau,
    newton_step,
    sweep,
)

DIRECTIONS = "both", "forward", "backward", "exhaustive"
_BOTH, _FORWARD, _BACKWARD, _EXHAUSTIVE = range(4)
_NEW = 100 * DEPENDENT_PIVOT  # the least of its own that a column needs, to enter
_IDLE = 1e-7  # what a term costs beyond its rank, so that one that adds nothing stays out
_BETTER = 1e-9  # ties go to the earlier term, whatever the rounding


class Subsets(NamedTuple):
    edges: Ints  # of each term's columns
    needs: IntTable  # pairs: the second term enters only after the first
    direction: int
    bayesian: bool


class _Search(NamedTuple):
    tableau: Tableau  # with y last
    trial: Tableau
    chosen: Vector  # 1 for each term that is in
    stack: Matrix  # for the exhaustive search: a triangle for each depth, with y first
    depths: IntTable  # for each: the triangle in use, and whether its term is in
    ranks: Vector


@inlined
def _merit(system: Standard, method: Subsets, left: Lanes, rank: Lanes) -> Lanes:
    return information_criterion(system, normal_deviance(system, left), rank, method.bayesian)


@kernel
def _toggle(method: Subsets, term: int, wanted: Mask, leaves: Mask, tableau: Tableau) -> Lanes:
    """Returns the change of rank."""
    change = splat(0.0)
    for j in range(method.edges[term], method.edges[term + 1]):
        swept = tableau.swept[j] != 0.0
        moves = wanted & ((leaves & swept) | (~leaves & ~swept & (tableau.matrix[j, j] > _NEW)))
        sweep(tableau, choose(moves, j, -1))
        change += where(moves, where(swept, -1.0, 1.0), 0.0)
    return change


@inlined
def _try_term(method: Subsets, term: int, search: _Search) -> tuple[Lanes, Lanes]:
    """What would be left of y, and the change of rank."""
    matrix, j, last = search.tableau.matrix, method.edges[term], search.tableau.swept.size - 1
    leaves = search.chosen[term] != 0.0
    if method.edges[term + 1] == j + 1:
        moves = (search.tableau.swept[j] != 0.0) | (~leaves & (matrix[j, j] > _NEW))
        gain = where(moves, matrix[last, j] * matrix[last, j] / matrix[j, j], 0.0)
        return matrix[last, last] - gain, where(moves, where(leaves, -1.0, 1.0), 0.0)
    copy(cells(matrix), cells(search.trial.matrix))
    copy(search.tableau.swept, search.trial.swept)
    change = _toggle(method, term, leaves | ~leaves, leaves, search.trial)
    return search.trial.matrix[last, last], change


@inlined
def _take_steps(
    system: Standard, method: Subsets, active: Mask, search: _Search, stop: Ints
) -> None:
    chosen, tableau, rank = search.chosen, search.tableau, splat(0.0)
    last, backward = tableau.swept.size - 1, method.direction == _BACKWARD
    fill(chosen, float(backward))
    for term in range(chosen.size if backward else 0):
        rank += _toggle(method, term, active, active & ~active, tableau)
    for _ in range(10 * chosen.size):
        least, best = _merit(system, method, tableau.matrix[last, last], rank), splat_int(-1)
        for term in range(chosen.size):
            inside = chosen[term] != 0.0
            allowed = active & (
                (inside & (method.direction != _FORWARD)) | (~inside & (not backward))
            )
            for k in range(method.needs.size):
                if method.needs[k, 1] == term:
                    allowed &= chosen[method.needs[k, 0]] != 0.0
                if method.needs[k, 0] == term:
                    allowed &= chosen[method.needs[k, 1]] == 0.0
            if any_lane(allowed):
                left, change = _try_term(method, term, search)
                merit = _merit(system, method, left, rank + change)
                merit = where(inside & (change == 0.0), -INF, merit)  # it adds nothing
                better = allowed & (merit < least - _BETTER)
                least, best = where(better, merit, least), choose(better, term, best)
        active &= best >= 0
        if not any_lane(active) or stop[0]:
            break
        for term in range(chosen.size):
            if any_lane(best == term):
                rank += _toggle(method, term, best == term, chosen[term] != 0.0, tableau)
                chosen[term] = where(best == term, 1.0 - chosen[term], chosen[term])
        for term in range(chosen.size):  # a column that only the one that left explained
            rank += _toggle(method, term, active & (chosen[term] != 0.0), active & ~active, tableau)


@inlined
def _eliminate(source: Triangle, target: Triangle) -> Lanes:
    """Its last column, which may be in place. Returns 1 where that was a new one."""
    row = source[target.size]
    inverse = where(row[target.size] > _NEW, 1.0 / row[target.size], 0.0)
    for j in range(target.size):
        share, old, new = -row[j] * inverse, source[j], target[j]
        for k in range(j + 1):
            new[k] = fma(share, row[k], old[k])
    return where(inverse > 0.0, 1.0, 0.0)


@inlined
def _try_all(system: Standard, method: Subsets, search: _Search, stop: Ints) -> None:
    """Depth first. The columns are in reverse, so that leaving a term out only cuts a triangle."""
    stack, depths, ranks, count = search.stack, search.depths, search.ranks, search.chosen.size
    size = search.tableau.swept.size
    first, least = as_triangle(stack[0], size), splat(INF)
    for j in range(size):
        for k in range(j + 1):
            first[j, k] = symmetric(
                search.tableau.matrix,
                (size - 1 - j) if j else size - 1,
                (size - 1 - k) if k else size - 1,
            )
    depth, ranks[0], depths[0, 0], fresh = 0, 0.0, 0, True
    while not stop[0]:
        if fresh:  # the subset with no later term
            merit = _merit(system, method, stack[depths[depth, 0], 0], ranks[depth])
            better, fresh = merit < least - _BETTER, False
            for term in range(count if any_lane(better) else 0):
                inside = float(term < depth and depths[term, 1] == 1)
                search.chosen[term] = where(better, inside, search.chosen[term])
            least = where(better, merit, least)
        if depth < count:
            fresh = True
            for k in range(method.needs.size):
                fresh = fresh and (
                    method.needs[k, 1] != depth or depths[method.needs[k, 0], 1] == 1
                )
            source, ranks[depth + 1], depths[depth, 1] = (
                depths[depth, 0],
                ranks[depth] + _IDLE * fresh,
                int(fresh),
            )
            for j in range(method.edges[depth], method.edges[depth + 1] if fresh else 0):
                old, new = (
                    as_triangle(stack[source], size - j),
                    as_triangle(stack[depth + 1], size - j - 1),
                )
                ranks[depth + 1], source = ranks[depth + 1] + _eliminate(old, new), depth + 1
            depths[depth + 1, 0], depth = source, depth + 1
            continue
        while depth and not depths[depth - 1, 1]:
            depth -= 1
        if not depth:
            return
        depths[depth - 1, 1], depths[depth, 0], ranks[depth] = (
            0,
            depths[depth - 1, 0],
            ranks[depth - 1],
        )


@entry
def choose_subsets(arena: Arena, ledger: Ledger, work: Work, stop: Ints, method: Subsets) -> int:
    """After R², its statistics are 1 for each coefficient that is chosen."""
    size, terms, count = (
        ledger.squares.coef.width - 1,
        ledger.results.coef.width,
        method.edges.size - 1,
    )
    system, exhaustive = new_standard(arena, size, terms > size), method.direction == _EXHAUSTIVE
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    tableau, trial, chosen = (
        new_tableau(arena, size + 1),
        new_tableau(arena, size + 1),
        new_vector(arena, count),
    )
    stack = new_matrix(arena, (count + 1) * exhaustive, cells(tableau.matrix).size)
    search = _Search(
        tableau, trial, chosen, stack, new_pairs(arena, count + 1), new_vector(arena, count + 1)
    )
    v, out = new_matrix(arena, 3, size + 1), new_vector(arena, 1 + terms)
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, point, gradient, step = 0, v[0], v[1], v[2]
    for position in range(work.first, work.stop, WIDTH):
        fits = fits_at(work, position)
        flags = open_system(ledger.squares, fits, model, system)
        if method.direction == _BACKWARD:
            flags = choose((flags == 0) & (system.sizes[ROW_COUNT] <= terms), TOO_FEW_ROWS, flags)
        load_tableau(system.root, size + 1, tableau)
        live = flags == 0
        if exhaustive:
            _try_all(system, method, search, stop)
        else:
            _take_steps(system, method, live, search, stop)
        fill(out, 1.0)
        for term in range(count):
            _toggle(method, term, live & (chosen[term] != 0.0), live & ~live, tableau)
            for j in range(method.edges[term], method.edges[term + 1]):
                out[1 + terms - size + j] = chosen[term]
        fill(point, 0.0)
        for _ in range(3):  # the later ones refine
            find_gradient(system, point, gradient)
            newton_step(tableau, gradient, step)
            for j in range(size):
                point[j] += where(tableau.swept[j] != 0.0, step[j], 0.0)
        seen |= store_point(
            system, point, solution, ledger.results, fits, flags, out, ledger.statistics
        )
    return seen
