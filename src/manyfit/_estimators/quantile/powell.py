"""The textbook's errors: Powell's kernel sandwich, as `summary.rq(se = "ker")` has it in quantreg.

The covariance is q(1 − q)·J⁻¹MJ⁻¹, where each row's density in J is φ(r/h)/h at its weighted
residual r. The bandwidth h is a window of the normal law, times the lesser of the residuals'
standard deviation and their interquartile range over 1.34.
"""

from ..._jit.decorators import kernel
from ..._jit.lanes import Lanes, Mask, fma, minimum, splat, sqrt, where
from ..._jit.views import fill
from ..._kernels.batch.problems import lane_total
from ..._kernels.math.elementary import INF, exp
from ..._kernels.math.normal import DENSITY_AT_ZERO
from ..._kernels.math.ranks import order_statistic
from ..._kernels.refit.resident import RESIDUAL
from .errors import Sandwich, factor_scores, multiply_out
from .workspace import ROOT_WEIGHT, SCRATCH, Workspace, is_present

_NORMAL_RANGE = 1.34  # between the quartiles, as quantreg rounds it
_ROUNDING = 1e-9  # of the mean residual


@kernel
def powell_errors(
    space: Workspace, q: Lanes, count: Lanes, window: Lanes, active: Mask, sandwich: Sandwich
) -> Lanes:
    """Fill the sandwich. Returns its scale, which is 0 if most residuals are."""
    rows = space.rows
    data = rows.data
    total = splat(0.0)
    squares = splat(0.0)
    for i in range(data.width):
        total += data[RESIDUAL, i]
        squares = fma(data[RESIDUAL, i], data[RESIDUAL, i], squares)
        data[SCRATCH, i] = where(is_present(rows, i), data[RESIDUAL, i], INF)
    total = lane_total(rows.spread, total)
    deviation = sqrt((lane_total(rows.spread, squares) - total * total / count) / (count - 1.0))
    lower = order_statistic(data[SCRATCH], count, 0.25 * (count - 1.0), -1.0, active, rows.spread)
    upper = order_statistic(data[SCRATCH], count, 0.75 * (count - 1.0), 1.0, active, rows.spread)
    bandwidth = window * minimum(deviation, (upper - lower) / _NORMAL_RANGE)
    active &= upper - lower > _ROUNDING

    fill(data[ROOT_WEIGHT], 1.0)
    factor_scores(space, active, sandwich)
    for i in range(data.width):
        u = data[RESIDUAL, i] / bandwidth
        data[ROOT_WEIGHT, i] = exp(-0.25 * u * u)
    multiply_out(space, active, sandwich)
    return where(active, sqrt(q * (1.0 - q)) * bandwidth / DENSITY_AT_ZERO, 0.0)
