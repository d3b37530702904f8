"""The kernel of regression on a few directions: principal components, or partial least squares."""

from typing import NamedTuple

from ..._jit.decorators import entry, inlined
from ..._jit.lanes import WIDTH, Lanes, any_lane, choose, maximum, splat, splat_int, sqrt, where
from ..._jit.memory import next_eight
from ..._jit.views import (
    ARENA_TOO_SMALL,
    Arena,
    Ints,
    Matrix,
    Triangle,
    Vector,
    add_multiple,
    copy,
    copy_where,
    dot,
    fill,
    new_matrix,
    new_triangle,
    new_vector,
    overdrawn,
    part,
    rescale,
)
from ..._kernels.batch.problems import Work
from ..._kernels.batch.results import NOT_CONVERGED, new_solution
from ..._kernels.inference.model import new_plain_model
from ..._kernels.linalg.qr import column_norm
from ..._kernels.linalg.triangular import multiply_lower, multiply_upper
from ..._kernels.math.elementary import INF
from ..._kernels.ols.svd import orthogonalise
from ..._kernels.quadratic.system import (
    Ledger,
    Standard,
    count_folds,
    fits_at,
    held_out_error,
    hold_out,
    new_standard,
    open_system,
    overflows,
    store_point,
)

_SPENT = 1e-24  # the share of its squares under which a new direction is rounding


class Directions(NamedTuple):
    counts: Ints  # rising; the folds choose among them
    partial: bool
    standardised: bool


class _Room(NamedTuple):
    design: Triangle  # the root of X, in the units that the directions are found in
    scales: Vector  # its rows' lengths
    rows: Matrix
    weights: Matrix
    point: Vector
    misses: Vector


@inlined
def _prepare(system: Standard, method: Directions, room: _Room) -> None:
    size, largest = room.scales.size, splat(0.0)
    for j in range(size):
        largest = maximum(largest, where(column_norm(system.root, j) > 0.0, system.units[j], 0.0))
    for j in range(size):
        room.scales[j] = (
            splat(1.0) if method.standardised else system.units[j] / maximum(largest, 1e-300)
        )
        for k in range(j + 1):
            room.design[j, k] = where(
                system.root[j, k] == 0.0, 0.0, system.root[j, k] * room.scales[j]
            )
    fill(room.point, 0.0)
    copy(part(system.root[size], 0, size), room.misses)
    if not method.partial:
        for i in range(size):
            for j in range(size):
                room.rows[i, j] = room.design[j, i] if j >= i else splat(0.0)
            room.rows[i, size] = room.misses[i]
        orthogonalise(room.rows)
        for i in range(size):
            room.misses[i] = dot(room.rows[i], room.rows[i], size)


@inlined
def _add_component(room: _Room) -> Lanes:
    """The largest that is left. Returns 1 where there was one."""
    size, most, best = room.scales.size, splat(_SPENT), splat_int(-1)
    for i in range(size):
        most, best = maximum(most, room.misses[i]), choose(room.misses[i] > most, i, best)
    for i in range(size):
        if any_lane(best == i):
            share, room.misses[i] = room.rows[i, size] / most, where(best == i, 0.0, room.misses[i])
            for j in range(size):
                room.point[j] += where(best == i, share * room.rows[i, j] * room.scales[j], 0.0)
    return where(best >= 0, 1.0, 0.0)


@inlined
def _add_partial(room: _Room, number: int) -> Lanes:
    """The direction of the residuals' covariances, whose scores are made orthogonal twice."""
    size, scores, weights = room.scales.size, room.rows[number], room.weights[number]
    multiply_lower(room.design, room.misses, weights)
    multiply_upper(room.design, weights, scores)
    before = dot(scores, scores, size)
    for turn in range(2 * number):
        share = -dot(scores, room.rows[turn % number], size)
        add_multiple(share, room.rows[turn % number], scores, size)
        add_multiple(share, room.weights[turn % number], weights, size)
    squares = dot(scores, scores, size)
    new = (squares > _SPENT * before) & (squares > _SPENT * dot(weights, weights, size))
    scale = where(new & (squares > 1e-200), 1.0 / sqrt(squares), 0.0)
    rescale(scale, part(scores, 0, size))
    rescale(scale, weights)
    along = dot(scores, room.misses, size)
    add_multiple(-along, scores, room.misses, size)
    for j in range(size):
        room.point[j] += where(weights[j] == 0.0, 0.0, along * weights[j] * room.scales[j])
    return where(scale > 0.0, 1.0, 0.0)


@entry
def fit_directions(arena: Arena, ledger: Ledger, work: Work, stop: Ints, method: Directions) -> int:
    """After R², its statistic is the number of directions."""
    size, counts = ledger.squares.coef.width - 1, method.counts
    system, most = (
        new_standard(arena, size, ledger.results.coef.width > size),
        counts[counts.size - 1],
    )
    model, solution = new_plain_model(arena, size + 1), new_solution(arena, size + 1)
    held, errors, out = (
        new_triangle(arena, size + 2),
        new_vector(arena, counts.size),
        new_vector(arena, 2),
    )
    rows, v = (
        new_matrix(arena, most if method.partial else size, size + 1),
        new_matrix(arena, 4, size),
    )
    room, best = (
        _Room(new_triangle(arena, size), v[0], rows, new_matrix(arena, most, size), v[1], v[2]),
        v[3],
    )
    if overdrawn(arena):
        return ARENA_TOO_SMALL
    seen, folds = 0, count_folds(ledger, system)
    for position in range(work.first, work.stop, WIDTH):
        fits, least = fits_at(work, position), splat(INF)
        flags = open_system(ledger.squares, fits, model, system)
        flags |= choose(overflows(system) & (folds > 0), NOT_CONVERGED, 0)
        fill(errors, 0.0)
        for fold in range(0 if stop[0] else folds + 1):
            if fold < folds:
                hold_out(
                    ledger.folds, next_eight(position, work.stop) - work.first, fold, system, held
                )
            elif folds:
                open_system(ledger.squares, fits, model, system)
            _prepare(system, method, room)
            found = splat(0.0)
            for k in range(counts.size):
                for number in range(counts[k - 1] if k else 0, counts[k]):
                    found += _add_partial(room, number) if method.partial else _add_component(room)
                if fold < folds:
                    errors[k] += held_out_error(system, room.point, held)
                    continue
                better = (errors[k] < (1.0 - 1e-9) * least) | (k == 0)
                copy_where(better, room.point, best)
                least, out[1] = where(better, errors[k], least), where(better, found, out[1])
        seen |= store_point(
            system, best, solution, ledger.results, fits, flags, out, ledger.statistics
        )
    return seen
