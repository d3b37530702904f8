"""Each row's score, and the sandwich of their sums by cluster (Parente and Santos Silva 2016).

A row's score is w·(q − b)·z, where b is 1 below the fit and 0 above it. The rows on the fit all
have the b at which the weighted share below is q. With s the sum of a cluster's scores, Σ s sᵀ
takes the place of q(1 − q)·M in the covariance of `errors.py` or `powell.py`, and J stays.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, minimum, splat, where
from ..._jit.views import Matrix, Triangle, cells, fill, part, submatrix
from ..._kernels.batch.pack import pack_block
from ..._kernels.batch.problems import Batch, Problems, lane_total
from ..._kernels.inference.clusters import (
    add_to_clusters,
    cluster_factor,
    count_clusters,
    open_clusters,
    total_meat,
)
from ..._kernels.linalg.triangular import add_square
from ..._kernels.math.elementary import INF
from ..._kernels.refit.resident import RESIDUAL, WEIGHT, Resident, solve_weighted
from .sparsity import clip
from .workspace import OVER, SCRATCH, UNDER, Workspace, is_off_fit

BELOW = UNDER  # b
_GIVEN_WEIGHT = OVER  # which stays, if a row is later dropped as negligible


class Clustering(NamedTuple):
    ways: int  # their numbers are the columns after the response
    span: int  # and are below this


@kernel
def mark_sides(rows: Resident, q: Lanes, count: Lanes) -> None:
    """Fill BELOW, from the weighted residuals."""
    data = rows.data
    total = splat(0.0)
    for i in range(data.width):
        data[_GIVEN_WEIGHT, i] = data[WEIGHT, i]
        total += data[WEIGHT, i]
    total = lane_total(rows.spread, total)
    mean_weight = total / count
    below = splat(0.0)
    on = splat(0.0)
    for i in range(data.width):
        off_fit = is_off_fit(rows, i, mean_weight)
        data[BELOW, i] = where(off_fit, where(data[RESIDUAL, i] < 0.0, 1.0, 0.0), -1.0)
        below += where(data[BELOW, i] > 0.0, data[WEIGHT, i], 0.0)
        on += where(off_fit, 0.0, data[WEIGHT, i])
    on = lane_total(rows.spread, on)
    share = where(on > 0.0, clip((q * total - lane_total(rows.spread, below)) / on, 0.0, 1.0), q)
    for i in range(data.width):
        data[BELOW, i] = where(data[BELOW, i] < 0.0, share, data[BELOW, i])


@inlined
def _find_scores(rows: Resident, q: Lanes, first: int, scores: Matrix) -> None:
    for j in range(scores.size):
        for i in range(scores.width):
            scores[j, i] = (q - rows.data[BELOW, first + i]) * rows.basis[j, first + i]


@kernel
def _add_squares(space: Workspace, sums: Matrix, factor: Lanes, covariance: Triangle) -> None:
    """Add factor·Σ (J⁻¹s)(J⁻¹s)ᵀ, over the columns s."""
    influence = space.step
    for unit in range(sums.width):
        for j in range(influence.size):
            influence[j] = sums[j, unit]
        solve_weighted(space.solver, influence)
        add_square(factor, influence, covariance)


@kernel
def sandwich_of_rows(space: Workspace, q: Lanes, covariance: Triangle) -> None:
    """With each row as its own cluster. The solver holds J."""
    rows = space.rows
    block = space.solver.block
    fill(cells(covariance), 0.0)
    for first in range(0, rows.data.width, block.width):
        scores = submatrix(block, 0, block.size, min(block.width, rows.data.width - first))
        _find_scores(rows, q, first, scores)
        _add_squares(space, scores, 1.0 / (q * (1.0 - q)), covariance)
    total_meat(rows.spread, covariance)


@kernel
def sandwich_of_clusters(
    problems: Problems,
    batch: Batch,
    space: Workspace,
    q: Lanes,
    clustering: Clustering,
    table: Matrix,
    covariance: Triangle,
) -> Lanes:
    """The solver holds J, and `table` is for the sums. Returns the fewest clusters of a way."""
    rows = space.rows
    tile = space.solver.tile
    fewest = splat(INF)
    fill(cells(covariance), 0.0)
    for way in range(clustering.ways):
        column = problems.regressors + 2 + way
        sums, lowest = open_clusters(problems, batch, tile, column, clustering.span, 0, table)
        first = 0
        for block in range(batch.blocks):
            size = pack_block(problems, batch, block, tile).width
            scores = submatrix(space.solver.block, 0, covariance.size, size)
            _find_scores(rows, q, first, scores)
            weights = part(rows.data[_GIVEN_WEIGHT], first, first + size)
            buffer = rows.data[SCRATCH]
            add_to_clusters(rows.spread, scores, weights, tile.values[column], lowest, buffer, sums)
            first += size
        count = count_clusters(rows.spread, sums)
        fewest = minimum(fewest, count)
        _add_squares(space, sums, cluster_factor(way, count) / (q * (1.0 - q)), covariance)
    total_meat(rows.spread, covariance)
    return fewest
