"""Whether the triangle can be recovered from least squares, which keeps only its inverse."""

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, fma, maximum, splat, where
from ..._jit.views import Triangle, Vector, largest_size
from ..inference.model import Model
from ..math.elementary import INF

# Recovery loses the digits of the largest coefficients with which earlier columns explain a column
# or y. This bound on their sum leaves 12.
_MOST_GROWTH = 1e4
_MOST_CONDITION = 1e9  # past this, that loss could hide what is left of a column


@inlined
def _worse(growth: Lanes, other: Lanes) -> Lanes:
    """The greater, with NaN as infinity."""
    return where(other < INF, maximum(growth, other), INF)


@kernel
def judge_recovery(model: Model, lower: Triangle, lengths: Vector) -> tuple[Lanes, Lanes]:
    """After `recover_lower`, with y's residual in place. `lengths` is scratch.

    Returns the factor by which the triangle's rounding has grown, and the condition number of the
    columns that are not aliased.
    """
    terms = model.coef.size
    growth = splat(0.0)
    condition = splat(0.0)
    fitted = splat(0.0)
    for j in range(terms):
        lengths[j] = largest_size(lower[j])
        row = model.inverse[j]
        total = splat(0.0)
        for k in range(j + 1):
            total = fma(abs(row[k]), lengths[k], total)
        growth = _worse(growth, where(total == 0.0, 0.0, total / (abs(row[j]) * lengths[j])))
        condition = maximum(condition, where(row[j] > 0.0, total, 0.0))
        if j:
            fitted = fma(abs(model.coef[j]), lengths[j], fitted)
    growth = _worse(growth, where(fitted == 0.0, 0.0, fitted / largest_size(lower[terms])))
    return growth, condition


@inlined
def is_lost(growth: Lanes, condition: Lanes) -> Mask:
    """Where least squares has not kept enough of the triangle."""
    return (growth > _MOST_GROWTH) | (condition > _MOST_CONDITION)
