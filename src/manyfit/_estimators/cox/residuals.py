"""Each row's part in the score, and the sandwich that those make (Lin and Wei 1989).

In the notation of `partial.py`, an event's Schoenfeld residual is c = z − m, and a row's *exposure*
is the part of the score that it was expected to give while at risk:

    Rᵢ = rᵢ·Σₖ (zᵢ − mₖ)·ωₖ/Sₖ.

Its score is δc − R. In the basis where J is the identity, the meat is the sum of the squares of
those, or of each cluster's sum.
"""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, fma, minimum, splat, where
from ..._jit.views import Matrix, Triangle, Vector, cells, copy, fill, submatrix
from ..._kernels.inference.clusters import (
    add_row_to_clusters,
    cluster_factor,
    count_clusters,
    total_meat,
)
from ..._kernels.linalg.triangular import add_square
from ..._kernels.math.elementary import INF
from .partial import EXPECTED, State, expected_sums
from .risk_sets import EVENT_WEIGHT, FURTHER, WEIGHT, average_ties


@kernel
def find_exposures(state: State, exposures: Matrix) -> None:
    for j in range(exposures.size):
        expected_sums(state, state.means[j], exposures[j])
        for i in range(exposures.width):
            exposures[j, i] = fma(state.rows[EXPECTED, i], state.basis[j, i], -exposures[j, i])


@kernel
def schoenfeld(state: State, values: Vector, means: Vector, residuals: Vector) -> None:
    """Of a column that has these means over the risk sets. They are 0 but for events."""
    if state.sets.has_ties:
        copy(means, residuals)
        average_ties(state.sets, residuals)
        means = residuals
    for i in range(residuals.size):
        is_event = state.sets.data[EVENT_WEIGHT, i] != 0.0
        residuals[i] = where(is_event, values[i] - means[i], 0.0)


@inlined
def to_scores(state: State, work: Vector, exposures: Matrix) -> None:
    """In place."""
    for j in range(exposures.size):
        schoenfeld(state, state.basis[j], state.means[j], work)
        for i in range(exposures.width):
            exposures[j, i] = fma(state.sets.data[EVENT_WEIGHT, i], work[i], -exposures[j, i])


@inlined
def _column(matrix: Matrix, i: int, column: Vector) -> None:
    for j in range(column.size):
        column[j] = matrix[j, i]


@inlined
def _add_squares(scores: Matrix, factor: Lanes, score: Vector, meat: Triangle) -> None:
    for i in range(scores.width):
        _column(scores, i, score)
        add_square(factor, score, meat)


@kernel
def sum_clusters(state: State, scores: Matrix, way: int, sums: Matrix) -> Lanes:
    """The ways of clustering are the first further columns. Returns the number of clusters."""
    given = state.sets.given
    score = state.proposal
    for j in range(sums.size):
        fill(sums[j], 0.0)
    for i in range(scores.width):
        _column(scores, i, score)
        cluster = where(given[WEIGHT, i] != 0.0, given[FURTHER + way, i], -1.0)
        add_row_to_clusters(state.sets.spread, score, cluster, sums)
    return count_clusters(state.sets.spread, sums)


@inlined
def find_meat(state: State, scores: Matrix, ways: int, sums: Matrix, meat: Triangle) -> Lanes:
    """`sums` is a table for one way's clusters. Returns the fewest that a way has."""
    score = state.proposal
    fewest = splat(INF)
    fill(cells(meat), 0.0)
    for way in range(max(ways, 1)):
        units = scores
        factor = splat(1.0)
        if ways:
            count = sum_clusters(state, scores, way, sums)
            fewest = minimum(fewest, count)
            factor = cluster_factor(way, count)
            units = submatrix(sums, 0, score.size, sums.width)
        _add_squares(units, factor, score, meat)
    total_meat(state.sets.spread, meat)
    return fewest
