"""What the choice of the penalties adds to the covariance of a faint smooth.

By the law of total variance it is the mean, over ρ's posterior, of V(ρ) + ddᵀ with
d = β(ρ) − β(ρ̂). Wood, Pya and Säfken (2016) expand that about ρ̂, which gives nothing where a
faint curve is fitted as a line: there dβ/dρ is 0. So it is summed over a grid, for one smooth at a
time, under a flat prior on the smooth's degrees of freedom (Hodges and Sargent 2001). V is never
taken below V(ρ̂), so that the smooths' additions cannot cancel.
"""

from typing import NamedTuple

from ..._jit.decorators import inlined, kernel
from ..._jit.lanes import Lanes, Mask, any_lane, fma, maximum, splat, where
from ..._jit.views import Arena, Triangle, Vector, cells, copy, fill, new_triangle, new_vector
from ..._kernels.linalg.triangular import add_square
from ..._kernels.math.elementary import exp
from ..._kernels.math.families import IDENTITY
from .criterion import MOST_LOG_PENALTY, Smooths, WorkingModel, criterion, penalised_df

_FAINT = 1.0  # degrees of freedom beyond a line's: a curve with fewer is less than a parabola
_NEGLIGIBLE = 20.0  # a rise in the criterion at which the likelihood is under 1 in 20,000
_SPACING = 2.0  # of the grid of ρ
_ROUNDING = 1e-9  # a posterior's mass below it means that the rows cannot show any curve


class Mixture(NamedTuple):
    """In the coordinates in which V(ρ̂) is the identity."""

    meat: Triangle  # the covariance
    added: Triangle  # by one smooth
    lower: Triangle  # the factor of V(ρ̂)⁻¹, with its reciprocal diagonal
    whitened: Vector


@inlined
def new_mixture(arena: Arena, terms: int) -> Mixture:
    return Mixture(
        new_triangle(arena, terms),
        new_triangle(arena, terms),
        new_triangle(arena, terms),
        new_vector(arena, terms),
    )


@kernel
def _add_square(weight: Lanes, vector: Vector, mixture: Mixture) -> None:
    """Of Lᵀ·vector. The vector's missing last places are zeros."""
    lower = mixture.lower
    whitened = mixture.whitened
    fill(whitened, 0.0)
    for j in range(vector.size):
        total = vector[j] / lower[j, j]
        for k in range(j + 1, vector.size):
            total = fma(lower[k, j], vector[k], total)
        whitened[j] = where((lower[j, j] > 0.0) & (weight > 0.0), total, 0.0)
    add_square(weight, whitened, mixture.added)


@inlined
def _prior(method: Smooths, model: WorkingModel, block: int) -> Lanes:
    """−d(df)/dρ = tr(A − A²), where A is λ times the smooth's own block of V."""
    terms = model.coef.size
    total = splat(0.0)
    for j in range(terms):
        if method.owners[j] != block:
            continue
        for k in range(j + 1):
            if method.owners[k] != block:
                continue
            cell = splat(0.0)
            for m in range(j, terms):
                cell = fma(model.inverse[m, j], model.inverse[m, k], cell)
            cell *= model.ridges[j]
            total += cell - cell * cell if j == k else -2.0 * cell * cell
    return maximum(total, 0.0)


@inlined
def _add_grid_point(
    weight: Lanes, rougher: Lanes, precision: Lanes, model: WorkingModel, mixture: Mixture
) -> None:
    """Add ddᵀ over the scale with the first weight, and V(ρ) with the second."""
    _add_square(where(weight != 0.0, weight * precision, 0.0), model.step, mixture)
    for j in range(model.coef.size):
        if not model.stop[0]:
            _add_square(rougher, model.inverse[j], mixture)


@inlined
def _add_mean_excess(mass: Lanes, rougher_mass: Lanes, mixture: Mixture) -> None:
    """To the meat: one smooth's sum, less V(ρ̂) wherever V(ρ) was added, over the total mass."""
    added = mixture.added
    for j in range(added.size):
        added[j, j] -= where(mixture.lower[j, j] > 0.0, rougher_mass, 0.0)
        for k in range(j + 1):
            mixture.meat[j, k] += where(mass > _ROUNDING, added[j, k] / mass, 0.0)


@kernel
def allow_for_penalties(
    method: Smooths,
    model: WorkingModel,
    logs: Vector,
    count: Lanes,
    active: Mask,
    gradient: Vector,
    mixture: Mixture,
) -> None:
    """Fill the meat. The model is left as `criterion` leaves it at these logarithms."""
    terms = model.coef.size
    least, squares = criterion(method, model, logs, count, gradient)
    copy(cells(model.lower), cells(mixture.lower))
    fill(cells(mixture.meat), 0.0)
    df_resid = count
    for j in range(terms):
        mixture.meat[j, j] = 1.0
        df_resid -= where((model.lower[j, j] > 0.0) & (method.owners[j] < 0), 1.0, 0.0)
    precision = df_resid / squares if method.link == IDENTITY else splat(1.0)
    for block in range(logs.size):
        chosen = logs[block]
        faint = active & (penalised_df(method, model, block) < _FAINT)
        if not any_lane(faint):
            continue
        fill(cells(mixture.added), 0.0)
        mass = splat(0.0)
        rougher_mass = splat(0.0)
        for place in range(int(2 * MOST_LOG_PENALTY / _SPACING)):
            logs[block] = place * _SPACING - MOST_LOG_PENALTY
            rise = criterion(method, model, logs, count, gradient)[0] - least
            likely = faint & (abs(rise) < _NEGLIGIBLE)
            if not any_lane(likely) or model.stop[0]:
                continue
            weight = where(likely, exp(-0.5 * rise) * _prior(method, model, block), 0.0)
            rougher = where(logs[block] < chosen, weight, 0.0)  # only there does V(ρ) exceed V(ρ̂)
            _add_grid_point(weight, rougher, precision, model, mixture)
            mass += weight
            rougher_mass += rougher
        logs[block] = chosen
        _add_mean_excess(mass, rougher_mass, mixture)
        criterion(method, model, logs, count, gradient)
