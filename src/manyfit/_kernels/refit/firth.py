"""Firth's (1993) penalty for a logit or a Poisson log link: Jeffreys's prior.

The loss is the deviance less log|H|, where H is the information. With hᵢ the leverage of row i
under H, the penalty adds hᵢ(½ − μᵢ) to a logit's score by ηᵢ, and hᵢ/2 to a Poisson's.
"""

from ..._jit.decorators import inlined
from ..._jit.lanes import Lanes, fma, maximum, minimum, splat, sqrt, where
from ..._jit.views import Vector, dot
from ..inference.model import Model
from ..math.elementary import log
from ..math.families import BINOMIAL
from .leverage import leverage_of
from .resident import RESPONSE, WEIGHT, Resident, Solver

# A secant is a rough guide, so it may shorten or lengthen a step by no more than these factors.
_LEAST_MULTIPLE = 0.25
_MOST_MULTIPLE = 64.0


@inlined
def log_information(model: Model, solver: Solver) -> Lanes:
    """log|H|, over the terms that are in the model."""
    total = splat(0.0)
    for j in range(solver.inverse.size):
        total -= where(model.inverse[j, j] > 0.0, 2.0 * log(solver.inverse[j, j]), 0.0)
    return total


@inlined
def add_jeffreys_prior(
    family: int, rows: Resident, solver: Solver, roots: Vector, scores: Vector, scratch: Vector
) -> None:
    """Add the prior to each row's score and, for a logit, to the root of its weight.

    There it amounts to hᵢ/2 more successes and as many failures.
    """
    data = rows.data
    for i in range(data.width):
        leverage = leverage_of(rows, solver, i, roots[i], scratch)
        if family == BINOMIAL:
            per_trial = where(data[WEIGHT, i] != 0.0, leverage / data[WEIGHT, i], 0.0)
            scores[i] += fma(per_trial, scores[i], leverage * (0.5 - data[RESPONSE, i]))
            roots[i] *= sqrt(1.0 + per_trial)
        else:
            scores[i] += 0.5 * leverage


@inlined
def secant_multiple(step: Vector, proposal: Vector, before: Lanes) -> Lanes:
    """H leaves out some of the penalty's curvature, so a secant through the last step scales the
    proposal. `before` is the multiple of its own proposal that the last step was.
    """
    length = dot(step, step, step.size)
    curvature = length - before * dot(step, proposal, step.size)
    multiple = where(curvature > 0.0, before * length / curvature, 2.0 * before)
    return where(length > 0.0, minimum(maximum(multiple, _LEAST_MULTIPLE), _MOST_MULTIPLE), 1.0)
