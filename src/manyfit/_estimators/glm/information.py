"""The information Σ w·zzᵀ over a fit's rows, for weights w of either sign."""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, any_lane, maximum, no_lanes, splat, sqrt, where
from ..._jit.views import Triangle, Vector, cells, fill, rescale, submatrix
from ..._kernels.batch.problems import BLOCK, lane_total
from ..._kernels.linalg.products import add_cross_products
from ..._kernels.math.families import GAMMA, Family
from ..._kernels.refit.newton import Descent


@inlined
def response_slope(family: Family, y: Lanes, mean: Lanes) -> Lanes:
    """How fast a response moves with its mean, at a fixed deviance residual; otherwise on average.

    It makes a positive response's tests conditional on its residuals (Fraser, Reid and Wu 1999).
    """
    ratio = y / mean
    if family.family == GAMMA:
        return ratio
    return 2.0 * ratio * ratio / (1.0 + ratio) if family.power == 3.0 else splat(1.0)


@inlined
def _add_positive_part(state: Descent, sign: float, weights: Vector, products: Triangle) -> None:
    basis = state.rows.basis
    for start in range(0, weights.size, BLOCK):
        block = submatrix(state.solver.block, 0, basis.size, min(BLOCK, weights.size - start))
        for i in range(block.width):
            block[0, i] = sqrt(maximum(sign * weights[start + i], 0.0))
        for j in range(basis.size - 1, -1, -1):
            for i in range(block.width):
                block[j, i] = basis[j, start + i] * block[0, i]
        add_cross_products(block, 0, products, state.solver.tile.ahead)


@kernel
def sum_information(state: Descent, weights: Vector, products: Triangle) -> None:
    """A term that is left out of the model gets a diagonal of 1."""
    negative = no_lanes()
    for i in range(weights.size):
        negative |= weights[i] < 0.0
    sums = cells(products)
    fill(sums, 0.0)
    for turn in range(0 if any_lane(negative) else 1, 2):
        rescale(-1.0, sums)
        _add_positive_part(state, 1.0 if turn else -1.0, weights, products)
    for k in range(sums.size):
        sums[k] = lane_total(state.rows.spread, sums[k])
    for j in range(products.size):
        products[j, j] = where(state.model.inverse[j, j] > 0.0, products[j, j], 1.0)
