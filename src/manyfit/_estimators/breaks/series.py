"""Each lane's usable rows without their gaps, and least squares that takes them one at a time.

The rows are in the orthonormal basis of the fit without breaks, with its residuals as the response.
That changes no regime's sum of squares, and leaves every series with a total of 1.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import WIDTH, Lanes, Mask, fma, greatest, splat, to_integers, where
from ..._jit.views import (
    Arena,
    Matrix,
    Vector,
    add_multiple,
    as_floats,
    fill,
    new_matrix,
    new_vector,
    part,
    submatrix,
)
from ..._kernels.refit.resident import EXTRA, RESIDUAL, WEIGHT, Resident

# A stretch of rows may leave a column aliased, so each pivot starts from this. It is far above the
# squared rounding noise of a column of length 1, and far below the square of any real direction.
_RIDGE = 1e-22
_LEAST_PIVOT = 1e3 * _RIDGE  # of a column that counts in the rank


class Series(NamedTuple):
    """Beyond a lane's `count`, all is zero."""

    rows: Matrix  # (row, column), with the response last
    places: Vector  # each row's number in the series as it was given
    distances: Vector  # its steps from the row before: infinite for the first, and 0 for a tie
    count: Lanes
    rank: Lanes  # of the design


class Running(NamedTuple):
    """The fit of the rows so far, as XᵀX = UᵀDU with a unit triangle U."""

    upper: Matrix  # U, with D on its diagonal and a last column for the response
    row: Vector  # the next one, which each use overwrites


@inlined
def new_series(arena: Arena, terms: int, capacity: int) -> Series:
    rows = new_matrix(arena, capacity, terms + 1)
    places = new_vector(arena, capacity)
    distances = new_vector(arena, capacity)
    return Series(rows, places, distances, splat(0.0), splat(0.0))


@inlined
def new_running(arena: Arena, terms: int) -> Running:
    return Running(new_matrix(arena, terms, terms + 1), new_vector(arena, terms + 1))


@kernel
def close_gaps(given: Resident, rank: Lanes, room: Series) -> Series:
    """`given` is scaled by its weights' roots, and has its distances in EXTRA."""
    data = given.data
    terms = given.basis.size
    count = splat(0.0)
    for i in range(data.width):
        fill(room.rows[i], 0.0)
        room.places[i] = room.distances[i] = 0.0
        at = to_integers(count)
        present = data[WEIGHT, i] != 0.0
        for lane in range(WIDTH):
            if present[lane]:
                row = as_floats(room.rows[at[lane]])
                for j in range(terms):
                    row[j * WIDTH + lane] = given.basis[j, i][lane]
                row[terms * WIDTH + lane] = data[RESIDUAL, i][lane]
                as_floats(room.places)[at[lane] * WIDTH + lane] = i
                as_floats(room.distances)[at[lane] * WIDTH + lane] = data[EXTRA, i][lane]
        count += where(present, 1.0, 0.0)
    longest = greatest(to_integers(count))
    rows = submatrix(room.rows, 0, longest, terms + 1)
    return Series(rows, room.places, part(room.distances, 0, longest), count, rank)


@inlined
def restart(running: Running) -> None:
    for k in range(running.upper.size):
        fill(running.upper[k], 0.0)
        running.upper[k, k] = _RIDGE


@inlined
def restart_where(chosen: Mask, running: Running) -> None:
    upper = running.upper
    for k in range(upper.size):
        for j in range(k, upper.width):
            upper[k, j] = where(chosen, _RIDGE if j == k else 0.0, upper[k, j])


@inlined
def add_row(running: Running, weight: Lanes) -> tuple[Lanes, Lanes]:
    """By Givens' rotations without square roots (Gentleman 1973). A weight of 0 changes no bit.

    Returns the row's error e under the fit before it, and the weight that is left to it, w. The sum
    of squares grows by w·e².
    """
    upper, row = running
    for k in range(upper.size):
        pivot = upper[k]
        x = row[k]
        pull = weight * x
        before = pivot[k]
        pivot[k] = fma(pull, x, before)
        reciprocal = 1.0 / pivot[k]
        cosine = where(pull == 0.0, 1.0, before * reciprocal)
        sine = pull * reciprocal
        weight *= cosine
        for j in range(k + 1, row.size):
            value = row[j]
            row[j] = fma(-x, pivot[j], value)
            pivot[j] = fma(cosine, pivot[j], sine * value)
    return row[upper.size], weight


@kernel
def added_squares(running: Running, weight: Lanes) -> Lanes:
    """Add the row. Returns the growth of the sum of squares."""
    error, left = add_row(running, weight)
    return left * error * error


@kernel
def try_row(running: Running) -> tuple[Lanes, Lanes]:
    """The row's error under the fit so far, and its leverage xᵀ(XᵀX)⁻¹x. It is not added."""
    upper, row = running
    leverage = splat(0.0)
    for k in range(upper.size):
        x = row[k]
        leverage += x * x / upper[k, k]
        rest = part(row, k + 1, row.size)
        add_multiple(-x, part(upper[k], k + 1, row.size), rest, rest.size)
    return row[upper.size], leverage


@inlined
def rank_so_far(running: Running) -> Lanes:
    rank = splat(0.0)
    for k in range(running.upper.size):
        rank += where(running.upper[k, k] > _LEAST_PIVOT, 1.0, 0.0)
    return rank
